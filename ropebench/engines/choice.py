"""Which measured setting `export` and `verify` are about."""

import shlex
from dataclasses import dataclass
from pathlib import Path

from ropebench.errors import UsageError
from ropebench.files import evolve
from ropebench.models.configs import BUNDLED_NAME, CONFIG
from ropebench.options import format_length, parse_length
from ropebench.results.model_results import ModelResults, open_results
from ropebench.results.records import CROP, RUN, SERVED, Cell, ModelInfo, find_runs
from ropebench.results.verdict import Verdict
from ropebench.rope.config import same_table
from ropebench.rope.longrope import LongRope


@dataclass(frozen=True)
class Choice:
    folder: Path
    results: ModelResults
    verdict: Verdict
    cell: Cell

    @property
    def settings(self) -> list[Cell]:
        """All that an engine might be told at this length."""
        return _settings(self.results, self.cell.length)

    def for_engine(self, cell: Cell) -> tuple[ModelInfo, Cell]:
        """The model, named so that it is found from any folder, and the cell as that model runs it."""
        info, own = self.results.exportable(cell)
        return evolve(info, source=_locate(info.source, self.results.model, self.folder)), own


def choose_setting(path: str | Path, length: str | int, method: str | None, model: str | None) -> Choice:
    """The best at this length, or that method's. `path` is a run folder, or a file of factors in one."""
    path, size = Path(path).expanduser(), parse_length(length, "--length")
    is_table = path.is_file() and path.name != RUN
    folder = (path.parent if path.is_file() else path).absolute()
    if is_table and not (folder / RUN).is_file():
        raise UsageError(
            f"{path} is not in a run folder, and factors alone name neither a model's config nor a result. "
            f"Name the search's folder instead, or measure the file with: {_sweep_command(path, size)}"
        )
    results = open_results(folder, model)
    verdict, cells = Verdict(results), results.at(size)
    if not cells:
        measured = ", ".join(map(format_length, results.lengths))
        raise UsageError(f"The run measured {measured}, not {format_length(size)}. Sweep it first.")
    if method is not None and (cells := results.find(cells, method))[0].setting in (CROP, SERVED):
        raise UsageError(
            "crop is a control, not a setting of an engine. To get it, truncate your inputs."
            if cells[0].setting == CROP
            else f"{SERVED} is whatever a server ran, so the run holds no setting for it."
        )
    if not (cells := [cell for cell in cells if cell.setting not in (CROP, SERVED)]):
        raise UsageError("The run measured only a server, whose setting is unknown. Sweep the model with --methods.")
    if is_table:
        cells = _running_table(path, results, cells, size)
    if (best := verdict.best(cells)) is None:
        raise UsageError(f"No such setting has a result at {format_length(size)}. See the run's summary.md.")
    return Choice(folder if (folder / RUN).exists() else find_runs(folder)[0], results, verdict, best)


def _settings(results: ModelResults, length: int) -> list[Cell]:
    return [cell for cell in results.at(length) if cell.setting not in (CROP, SERVED)]


def _running_table(file: Path, results: ModelResults, cells: list[Cell], length: int) -> list[Cell]:
    """The cells that measured what the file holds now, whatever it held or was called then."""
    table, info = LongRope(file), results.info
    factor = table.resolve_factor(info.geometry, length, None)
    tables = (table.encode(info.geometry, size, factor) for size in (length, info.reference_length))
    long, short = map(info.published.with_still_pairs, tables)
    if found := [cell for cell in cells if same_table(cell.encoding, long) and same_table(cell.short_encoding, short)]:
        return found
    raise UsageError(
        f"The run did not measure the factors that {file} holds now, at {format_length(length)}. If the file was "
        f"edited, measure it, and export the folder that this prints: {_sweep_command(file, length, info)}"
    )


def _sweep_command(file: Path, length: int, info: ModelInfo | None = None) -> str:
    words = ["ropebench", "sweep", "--methods", f"longrope:file={file.absolute()}", "--lengths", format_length(length)]
    if info is None:
        return f"{shlex.join(words)} (and --model, unless it is the bundled one)"
    return shlex.join([*words, "--model", info.source, "--trained-length", str(info.geometry.trained_length)])


def _locate(source: str, name: str, folder: Path) -> str:
    """Old runs hold a checkpoint's path as it was typed, and a checkpoint may have moved together with its run."""
    path = Path(source).expanduser()
    if source == BUNDLED_NAME or (path.is_absolute() and path.exists()):
        return source if source == BUNDLED_NAME else str(path)
    around = [*folder.resolve().parents, Path.cwd()]
    if path.is_absolute():
        places = [parent / tail for parent in around for tail in (Path(*path.parts[-n:]) for n in (3, 2, 1))]
        name = path.name
    else:
        places = [parent / path for parent in around]
    found = (place.resolve() for place in places if (place / CONFIG).is_file())
    return next((str(place) for place in found if place.name == name), str(path) if path.is_absolute() else source)
