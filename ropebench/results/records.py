"""The records of a run folder: run.json, one file for each cell, and what a search adds."""

import json
import math
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from attrs import field

from ropebench.errors import UsageError
from ropebench.files import digest, read_json, read_record, record, write_json
from ropebench.results import migration
from ropebench.results.model_config import ModelConfig
from ropebench.rope.config import RopeConfig
from ropebench.rope.encoding import Encoding
from ropebench.rope.geometry import Geometry

FORMAT = 2
RUN, CELLS = "run.json", "cells"
BEST, SEARCH, RECOMMEND = "best.json", "search.json", "recommend.json"
SCREENING, JOURNAL, SAMPLES = "screening", "journal.json", "samples.jsonl"
# For `outputs`, all that a run folder holds is one job: run.json keeps unlike results out.
JOB = "run"
PICTURE_MARK = "ropebench, from a run folder"
# The labels of the two controls.
PUBLISHED, CROP = "none", "crop"
# The label of a model behind a URL.
SERVED = "served"


@record
class Metric:
    """What a task measures, as a sum over a count. Runs store this, so tables and verdicts need no task's code."""

    name: str
    kind: Literal["accuracy", "score", "loss", "perplexity", "gain", "cost"] = "accuracy"
    """An accuracy lies from 0 to 1 and a score is any positive number; for both, higher is better. A perplexity is a
    loss that is shown as its exponential. A gain is the reference's `baseline` minus this, and a cost the reverse."""
    judged: bool = True
    """Whether it counts in the verdict, and stands in the tables and the overview."""
    about: str = ""
    ranked_by: str | None = None
    """A finer metric of the same task, which orders the settings."""
    baseline: str | None = None
    across_tokenizers: str | None = None
    """A metric that stands in for this one where models have different tokens."""
    by_depth: bool = False
    """Whether its groups are equal parts of the input, in order."""
    task: str = ""
    clustered: bool = True
    """Whether the samples of one document count as one cluster. The run fills in these last two from the task."""

    @property
    def higher_is_better(self) -> bool:
        return self.kind in ("accuracy", "score", "gain")


@record
class Response:
    """A backend's answer to one request. Each list has a sum for each group of scored tokens."""

    loss: list[float] = field(factory=list)
    hits: list[int] = field(factory=list)
    """How many tokens were ranked first."""
    tokens: list[int] = field(factory=list)
    outputs: list[str] = field(factory=list)
    """The text that was generated for each question."""
    token_losses: list[float] = field(factory=list)
    """The losses of the last scored tokens. A run keeps these for the first sample's text alone, for `verify`."""

    def __attrs_post_init__(self) -> None:
        if not (len(self.loss) == len(self.hits) == len(self.tokens) and math.isfinite(sum(self.loss))):
            raise ValueError("Each group needs a finite loss, hits and a count.")


@record
class Result:
    """One sample of one task."""

    key: str
    response: Response
    scores: dict[str, list[list[float]]]
    """For each metric: the sums of its groups, then their counts."""


@record
class Cell:
    """One setting of one model at one length."""

    model: str
    setting: str
    length: int
    method: str
    base: float
    factor: float
    fixed_factor: bool
    encoding: Encoding
    short_encoding: Encoding
    results: dict[str, list[Result]] = field(factory=dict)
    """For each task, one result for each sample. Only finished sets of samples stand here."""
    failures: dict[str, str] = field(factory=dict)
    """For each task that has no results, the reason."""
    unfinished: dict[str, Response] = field(factory=dict)
    """The responses of an interrupted set by key, kept so that they need not be computed again."""
    kernels: list[str] = field(factory=list)

    def __attrs_post_init__(self) -> None:
        if not all(self.results.values()):
            raise ValueError("A task's results cannot be empty.")

    @property
    def identity(self) -> tuple[str, str, int]:
        return self.model, self.setting, self.length

    def responses(self) -> Iterator[tuple[str, Response]]:
        yield from ((result.key, result.response) for results in self.results.values() for result in results)
        yield from self.unfinished.items()


@record
class FineTuning:
    parent: str
    """The `recipe_id` of the model that it started from."""
    scaling: str
    length: int


@record
class TrainingInfo:
    recipe: str
    recipe_id: str
    seed: int
    position: str
    base: float | None
    curve: dict[str, list[float]]
    tuned: FineTuning | None = None


@record
class SampleInfo:
    document: str
    hash: str


@record
class ServerInfo:
    """What tells one served model from another. It holds no address."""

    engine: str
    model: str
    context: int | None
    losses: list[float]
    """Of a fixed probe, where the server gives any."""
    continuation: str
    """Of that probe, where it gives none."""
    weight_bits: float | None


@record
class ModelInfo:
    source: str
    hash: str
    geometry: Geometry
    reference_length: int
    published: RopeConfig
    config: ModelConfig
    samples: list[SampleInfo]
    training: TrainingInfo | None = None
    tokenizer: str | None = None
    """A hash of its vocabulary."""
    server: ServerInfo | None = None
    dtype: str | None = None
    """If it is not the run's. With no --dtype, a GPU runs each checkpoint in its own."""


@record
class RunConfig:
    """What all cells of a run share."""

    corpus: str
    span: int
    targets: int
    seed: int
    protocol: int
    dtype: str
    needles: int = 8
    pack: bool = False


@record
class Machine:
    device: str
    versions: dict[str, str]


@record
class RunHeader:
    format: int
    settings: RunConfig
    models: dict[str, ModelInfo] = field(factory=dict)
    guests: dict[str, ModelInfo] = field(factory=dict)
    """By label, the settings that are other weights or a server, and are judged against the model's reference."""
    metrics: list[Metric] = field(factory=list)
    machines: list[Machine] = field(factory=list)
    kernels: list[str] = field(factory=list)


@record
class TrailPoint:
    passes: int
    seconds: float
    loss: float


@record
class SearchRecord:
    strategy: str
    start: str
    budget: int
    trail: list[TrailPoint]
    improved: bool
    setting: str
    model: str
    length: int
    held_out: list[float]
    """The loss of the start on the test set, then that of the selected table."""
    tables: dict[str, dict[str, Any]]


@record
class Screened:
    """A setting that `recommend` tried on the validation set."""

    setting: str
    samples: int
    changes: dict[str, str]
    """Each metric's difference from the reference, as it is printed."""
    kept: bool


@record
class RecommendRecord:
    model: str
    length: int
    engine: str | None
    samples: int | None = None
    minutes: float | None = None
    screened: list[Screened] = field(factory=list)


@dataclass
class Run:
    folder: Path
    header: RunHeader
    cells: dict[tuple[str, str, int], Cell]

    def save_header(self) -> None:
        write_json(self.folder / RUN, self.header)

    def save_cell(self, cell: Cell) -> None:
        self.cells[cell.identity] = cell
        (self.folder / CELLS).mkdir(exist_ok=True)
        write_json(self._path(cell), cell, indent=None)

    def delete_cell(self, cell: Cell) -> None:
        self._path(self.cells.pop(cell.identity)).unlink()

    def _path(self, cell: Cell) -> Path:
        return self.folder / CELLS / f"{digest(cell.identity)[:16]}.json"


def read_header(folder: Path, tasks: Collection[str] = ()) -> RunHeader:
    """Format 1 declares no metrics, so there they follow from the `tasks` that its cells have."""
    if not (folder / RUN).is_file():
        raise UsageError(f"{folder} is not a run folder: it has no {RUN}. `ropebench sweep` prints the one it writes.")
    if read_json(folder / RUN).get("format") not in range(1, FORMAT + 1):
        raise UsageError(
            f"{folder / RUN} is not a run of format 1 to {FORMAT}. If a newer ropebench wrote it, upgrade; "
            "if something else did, choose another folder."
        )
    return read_record(folder / RUN, lambda **fields: RunHeader(**migration.header(fields, tasks)), "Restore it.")


def load_run(folder: Path) -> Run:
    read_header(folder)
    advice = "Delete it, and repeat the sweep to compute it again."
    paths = sorted((folder / CELLS).glob("*.json"))
    cells = [read_record(path, lambda **fields: Cell(**migration.cell(fields)), advice) for path in paths]
    header = read_header(folder, {task for cell in cells for task in (*cell.results, *cell.failures)})
    return Run(folder, header, {cell.identity: cell for cell in cells})


# What each of a run's files holds, if ropebench wrote it.
_SIGNATURES = {
    ".csv": rb"\A(model,corpus,method,base|recipe,setting,length|model,setting,length,verdict),",
    ".md": rb"(?s)\A## .*(The reference is |Each model is judged)|\A\n\Z",
    ".tex": rb"\A% Needs \\usepackage\{booktabs",
    ".html": rb"<title>ropebench: ",
    ".json": rb'"(searched_on|trail|engine)": ',
    ".jsonl": rb'\A\{"task": .*"prompt_tokens": ',
    **dict.fromkeys((".png", ".svg", ".pdf"), PICTURE_MARK.encode()),
}


def is_ours(path: Path) -> bool:
    """Whether a file that no manifest lists, as in an old or a partly copied folder, was written for its run."""
    if not (path.parent / RUN).is_file() or (path.suffix == ".json" and not (path.parent / JOURNAL).exists()):
        return False
    return bool(re.search(_SIGNATURES[path.suffix], path.read_bytes())) or migration.is_picture(path)


def find_runs(root: Path) -> list[Path]:
    """The run folders in or below a folder, without the screening that `recommend` keeps inside its own."""
    folders = [path.parent for path in sorted(root.rglob(RUN))]
    return [folder for folder in folders if not (folder.name == SCREENING and folder.parent in folders)]


def read_transcripts(folder: Path) -> Iterator[dict[str, Any]]:
    """The lines of samples.jsonl, if the run has one."""
    if (folder / SAMPLES).exists():
        with (folder / SAMPLES).open("rb") as file:
            try:
                yield from (json.loads(line) for line in file if line.strip())
            except ValueError as error:
                raise UsageError(f"{folder / SAMPLES} is damaged. Delete it, and repeat the sweep.") from error


def read_search(folder: Path) -> SearchRecord:
    return read_record(folder / SEARCH, SearchRecord, "Repeat the search to write it again.")


def read_recommend(folder: Path) -> RecommendRecord:
    return read_record(folder / RECOMMEND, RecommendRecord, "Delete it, and repeat the command.")
