"""Run folders: run.json, and one record for each cell. `evaluation` writes them and `report` reads them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from ropebench.errors import UsageError
from ropebench.files import digest, read_json, write_json

FORMAT = 1
RUN, CELLS = "run.json", "cells"
# What a search adds: its table and the trail that led there. `recommend` also notes what it was asked.
BEST, SEARCH, RECOMMEND = "best.json", "search.json", "recommend.json"
# The text task at the reference length, under the cell's encoding.
SHORT_TEXT = "short-text"
# The labels of the two controls.
PUBLISHED, CROP = "none", "crop"
# The statuses of cells that no pass could fill.
NOT_APPLICABLE, NO_POSITIONS = "not-applicable", "beyond-learned-positions"


class Result(TypedDict):
    """One forward pass on one sample. Each list has a sum for each group of scored tokens."""

    key: str
    loss: list[float]
    hits: list[int]
    tokens: list[int]
    bytes: NotRequired[int]


@dataclass
class Cell:
    """One setting of one model at one length."""

    model: str
    setting: str
    length: int
    method: str
    base: float
    factor: float
    fixed_factor: bool
    encoding: dict[str, Any]
    short_encoding: dict[str, Any]
    results: dict[str, list[Result]] = field(default_factory=dict)
    """For each task, one result for each sample. Only finished sets of samples stand here."""
    failures: dict[str, str] = field(default_factory=dict)
    """For each task that has no results, the reason."""
    unfinished: list[Result] = field(default_factory=list)
    """Passes of an interrupted set, kept so that they need not run again."""
    kernels: list[str] = field(default_factory=list)

    @property
    def identity(self) -> tuple[str, str, int]:
        return self.model, self.setting, self.length

    def passes(self) -> Iterator[Result]:
        for results in (*self.results.values(), self.unfinished):
            yield from results


@dataclass
class Run:
    folder: Path
    header: dict[str, Any]
    cells: dict[tuple[str, str, int], Cell]

    def save_header(self) -> None:
        write_json(self.folder / RUN, self.header)

    def save_cell(self, cell: Cell) -> None:
        self.cells[cell.identity] = cell
        (self.folder / CELLS).mkdir(exist_ok=True)
        write_json(self._path(cell), vars(cell), indent=None)

    def delete_cell(self, cell: Cell) -> None:
        self._path(self.cells.pop(cell.identity)).unlink()

    def _path(self, cell: Cell) -> Path:
        return self.folder / CELLS / f"{digest(cell.identity)[:16]}.json"


def load_run(folder: Path) -> Run:
    if not (folder / RUN).is_file():
        raise UsageError(f"{folder} is not a run folder: it has no {RUN}. `ropebench sweep` prints the one it writes.")
    header = read_json(folder / RUN)
    if header.get("format") != FORMAT or not {"settings", "models"} <= header.keys():
        raise UsageError(f"{folder / RUN} is not of format {FORMAT}. If a newer ropebench wrote it, upgrade.")
    cells = [_load_cell(path) for path in sorted((folder / CELLS).glob("*.json"))]
    return Run(folder, header, {cell.identity: cell for cell in cells})


def read_search(folder: Path) -> dict[str, Any]:
    record = read_json(folder / SEARCH)
    if not record.keys() >= {"strategy", "start", "trail", "improved", "setting", "length", "held_out", "tables"}:
        raise UsageError(f"{folder / SEARCH} is damaged. Repeat the search to write it again.")
    return record


def _is_whole(cell: Cell) -> bool:
    named = isinstance(cell.model, str) and isinstance(cell.setting, str) and cell.length > 0
    encoded = cell.encoding.keys() == cell.short_encoding.keys() and "frequencies" in cell.encoding
    return named and encoded and all(cell.results.values()) and all(map(_adds_up, cell.passes()))


def _adds_up(result: Result) -> bool:
    alike = len(result["loss"]) == len(result["hits"]) == len(result["tokens"]) > 0 and len(result["key"]) > 0
    return alike and math.isfinite(sum(result["loss"])) and 0 <= sum(result["hits"]) <= sum(result["tokens"]) > 0


def _load_cell(path: Path) -> Cell:
    try:
        cell = Cell(**read_json(path))
        if not _is_whole(cell):
            raise TypeError
        return cell
    except (UsageError, TypeError, KeyError, AttributeError) as error:
        raise UsageError(
            f"The record {path} is damaged. Delete it, and repeat the sweep to compute it again."
        ) from error
