"""What `search` and `recommend` both work with: a model, its three sets of samples, and a folder."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ropebench.errors import UsageError
from ropebench.evaluation.folder import RunFolder
from ropebench.evaluation.plan import default_targets, plan_cells
from ropebench.evaluation.prepare import DataOptions, prepare
from ropebench.evaluation.runner import execute
from ropebench.factor_search.cache import JOURNAL, EvalCache
from ropebench.factor_search.objective import Objective, TextAndNeedle
from ropebench.factor_search.splits import Splits, draw_splits
from ropebench.files import check_writable
from ropebench.models import memory
from ropebench.models.loading import ModelOptions
from ropebench.models.model import Model
from ropebench.options import parse_length
from ropebench.results.model_results import ModelResults, model_results
from ropebench.results.records import BEST
from ropebench.rope.settings import Setting
from ropebench.tasks.catalog import TASKS
from ropebench.tasks.task import Task
from ropebench.terminal import log


@dataclass(frozen=True, kw_only=True)
class SearchOptions:
    length: str | int
    model: str | Path | None
    run_with: ModelOptions
    data: DataOptions
    out: str | Path | None


@dataclass(frozen=True)
class SearchContext:
    objective: Objective
    splits: Splits
    tasks: list[Task]
    run: RunFolder
    folder: Path

    @property
    def model(self) -> Model:
        return self.objective.model

    @property
    def length(self) -> int:
        return self.objective.length

    def measure(self, settings: list[Setting], lengths: list[int], count: int | None = None) -> ModelResults:
        """Sweep on the report's samples, or on the first `count` of them."""
        samples = self.splits.test[:count]
        plan = plan_cells(self.model, settings, lengths, self.tasks, samples)
        execute(self.run.run, self.objective.backend, plan, samples)
        return self.results()

    def results(self) -> ModelResults:
        assert self.run.run is not None
        return next(results for results in model_results(self.run.run) if results.model == self.model.name)


@contextmanager
def open_context(
    kind: str, options: SearchOptions, settings: dict[str, Any], starts: Sequence[Setting] = ()
) -> Iterator[SearchContext]:
    """`settings` are whatever else decides the result. A folder that holds others is refused."""
    length = parse_length(options.length, "--length")
    check_writable(Path("results" if options.out is None else options.out))
    if options.out and Path(options.out, BEST).exists() and not Path(options.out, JOURNAL).exists():
        raise UsageError(f"{options.out} has a {BEST} that this would replace. Choose another --out.")
    prepared = prepare(options.model, options.run_with, options.data, [start.method.source() for start in starts])
    backend, model, corpus = prepared.backend, prepared.backend.model, prepared.corpus
    if not model.rotates:
        raise UsageError(f"{model.name} has no rotary table, so there is no setting to find.")
    memory.check_length(backend, length, gradients=True)
    splits = draw_splits(corpus, model.encode, length, options.data.samples, prepared.records)
    task = TextAndNeedle(model, options.data.seed, default_targets(model, length))
    tasks = [TASKS[name](model, task.seed, task.targets, name=name) for name in ("text", "needle")]
    if (needed := task.minimum_length(splits.test[0])) > min(length, model.geometry.trained_length):
        raise UsageError(f"Needles and text need {needed} tokens or more, in both --length and the trained length.")
    log(f"{corpus.name}: {splits}")
    hashes = [sample.hash for sample in (*splits.train, *splits.validation)]
    settings = {"command": kind, "model": model.fingerprint, "text": hashes} | settings
    with RunFolder(options.out, kind, settings) as run:
        folder = run.enter(backend, splits.test, corpus.name, tasks)
        cache = EvalCache(folder, settings)
        try:
            yield SearchContext(Objective(backend, task, length, cache), splits, tasks, run, folder)
        finally:
            cache.save()
