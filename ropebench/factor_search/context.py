"""What `search` and `recommend` both work with: a model, its three sets of samples, and a folder."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from ropebench import outputs
from ropebench.data.samples import Sample
from ropebench.errors import UsageError
from ropebench.evaluation.folder import RunFolder, describe_model
from ropebench.evaluation.plan import default_targets, plan_cells
from ropebench.evaluation.prepare import DataOptions, Prepared, prepare
from ropebench.evaluation.rounds import FIRST_ROUND, Budget, measure
from ropebench.factor_search.cache import EvalCache, stored_settings
from ropebench.factor_search.objective import OBJECTIVE_TARGETS, Objective, TextAndNeedle
from ropebench.factor_search.splits import Splits, draw_splits
from ropebench.files import check_writable, read_json
from ropebench.models import memory
from ropebench.models.loading import ModelOptions
from ropebench.models.local import LocalBackend
from ropebench.models.model import Model
from ropebench.options import parse_length
from ropebench.results.model_results import ModelResults, model_results
from ropebench.results.records import BEST, RECOMMEND, SEARCH, ModelInfo, RunConfig
from ropebench.rope.settings import Setting
from ropebench.tasks.catalog import parse_tasks
from ropebench.tasks.task import Task
from ropebench.terminal import log

# How many documents are left for the test set. It is no option, so that --samples does not change what is searched on.
TEST_DOCUMENTS = {"search": 6, "recommend": 8}
PICTURES = ("search.png", "search.svg", "search.pdf")


@dataclass(frozen=True, kw_only=True)
class SearchOptions:
    length: str | int
    model: str | Path | None
    run_with: ModelOptions
    data: DataOptions
    out: str | Path | None

    def flags(self) -> list[str]:
        """The options by which another command gets the same model and text."""
        data, corpus = self.data, self.data.corpus
        pairs = [
            ("model", self.model),
            *(("corpus", each) for each in ([corpus] if isinstance(corpus, str | Path) else corpus or ())),
        ]
        pairs += [("field", None if data.field == "text" else data.field), ("encoding", data.encoding)]
        pairs += [(name.replace("_", "-"), vars(self.run_with)[name]) for name in ("trained_length", "device", "dtype")]
        return [f"--{name}={value}" for name, value in pairs if value is not None] + (["--pack"] if data.pack else [])


@dataclass(frozen=True)
class SearchContext:
    objective: Objective
    splits: Splits
    draw: Callable[[int], list[Sample]]
    """The first n samples of the test set."""
    config: RunConfig
    tasks: list[Task]
    run: RunFolder
    folder: Path

    @property
    def backend(self) -> LocalBackend:
        return self.objective.backend

    @property
    def model(self) -> Model:
        return self.objective.model

    @property
    def length(self) -> int:
        return self.objective.length

    @cached_property
    def info(self) -> ModelInfo:
        return describe_model(self.model, self.splits.validation)

    def measure(self, settings: list[Setting], lengths: list[int], budget: Budget) -> None:
        """Sweep on the test set."""
        measure(self.run, plan_cells(self.backend, settings, lengths, self.tasks, self.draw(1), {}), self.draw, budget)

    def results(self) -> ModelResults | None:
        assert self.run.run is not None
        return next((results for results in model_results(self.run.run) if results.model == self.model.name), None)


@contextmanager
def open_context(
    kind: str, options: SearchOptions, settings: dict[str, Any], starts: Sequence[Setting] = ()
) -> Iterator[SearchContext]:
    """`settings` are whatever else decides the result. A folder that holds others is refused."""
    length, out = parse_length(options.length, "--length"), outputs.folder_option(options.out)
    check_writable(out or Path("results"))
    prepared = prepare(options.model, options.run_with, options.data, [start.method.source() for start in starts])
    backend, model = prepared.backend, prepared.backend.model
    if not model.rotates:
        raise UsageError(f"{model.name} has no rotary table, so there is no setting to find.")
    memory.check_length(backend, length, gradients=settings.get("strategy") == "gradient")
    splits = _splits(prepared, length, (TEST_DOCUMENTS[kind], options.data.samples), out)
    task = TextAndNeedle(model, options.data.seed, min(OBJECTIVE_TARGETS, default_targets(model, length)))
    if (needed := task.minimum_length(splits.test[0])) > min(length, model.geometry.trained_length):
        raise UsageError(f"Needles and text need {needed} tokens or more, in both --length and the trained length.")
    log(f"{prepared.corpus.name}: {splits}")
    draw = replace(prepared, records=[*prepared.records, splits.record]).sampler(
        length, options.data.samples or FIRST_ROUND
    )
    settings = {"command": kind, "model": model.fingerprint, "text": _hashes(splits)} | settings
    with RunFolder(out, kind, settings, (BEST, SEARCH, RECOMMEND, *PICTURES)) as run:
        config = run.settle(model, draw(1), prepared.config(length, length, task.seed), {})
        cache = EvalCache(run.path(model, draw(1), config), settings)
        tasks = [
            spec.build(model, task.seed, config.targets, needles=config.needles) for spec in parse_tasks("text,needle")
        ]
        folder = run.enter(backend, draw(1), config, tasks, {}, public_text=prepared.corpus.is_default)
        cache.save()
        try:
            yield SearchContext(Objective(backend, task, length, cache), splits, draw, config, tasks, run, folder)
        finally:
            cache.save()


def _hashes(splits: Splits) -> list[str]:
    return [sample.hash for sample in (*splits.train, *splits.validation)]


def _splits(prepared: Prepared, length: int, counts: tuple[int, int | None], out: Path | None) -> Splits:
    """For the first count, unless `out` holds a search whose --samples once chose its text, and its record of it."""
    draw = partial(draw_splits, prepared.corpus, prepared.backend.model.encode, length, records=prepared.records)
    splits = draw(counts[0])
    if out and counts[1] and stored_settings(out).get("text", _hashes(splits)) != _hashes(splits):
        splits = draw(counts[1])
    if out and stored_settings(out) and (out / BEST).is_file():
        stored = read_json(out / BEST)
        splits = replace(splits, record={key: stored[key] for key in splits.record if key in stored})
    return splits
