"""What `search` and `recommend` both work with: a model, its three sets of samples, and a folder."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ropebench.data.sources import open_corpus
from ropebench.errors import UsageError
from ropebench.evaluation.folder import RunFolder
from ropebench.evaluation.plan import TASKS, default_targets, plan_cells
from ropebench.evaluation.sweep import check_sampling
from ropebench.factor_search.cache import JOURNAL, EvalCache
from ropebench.factor_search.objective import Objective, TextAndNeedle
from ropebench.factor_search.splits import Splits, draw_splits
from ropebench.files import check_writable
from ropebench.models import hardware, memory
from ropebench.models.loading import load_model
from ropebench.models.model import Model
from ropebench.options import parse_length
from ropebench.results.model_results import ModelResults, grids
from ropebench.results.records import BEST
from ropebench.rope.settings import Setting
from ropebench.terminal import log


@dataclass(frozen=True)
class Options:
    """Those that the two commands share."""

    length: str | int
    model: str | Path | None
    corpus: str | Path | None
    field: str
    samples: int
    trained_length: str | int | None
    kernel: str
    device: str | None
    dtype: str | None
    seed: int
    out: str | Path | None


@dataclass(frozen=True)
class SearchContext:
    objective: Objective
    splits: Splits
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
        task, samples = self.objective.task, self.splits.test[:count]
        tasks = {name: TASKS[name](self.model, task.seed, task.targets) for name in ("text", "needle")}
        self.run.fill(plan_cells(self.model, settings, lengths, tasks, samples), samples, self.objective.kernel)
        return self.grid()

    def grid(self) -> ModelResults:
        assert self.run.run is not None
        return next(grid for grid in grids(self.run.run) if grid.model == self.model.name)


@contextmanager
def open_context(
    kind: str, options: Options, settings: dict[str, Any], starts: Sequence[Setting] = ()
) -> Iterator[SearchContext]:
    """`settings` are whatever else decides the result. A folder that holds others is refused."""
    length = parse_length(options.length, "--length")
    check_sampling(options.samples, options.seed)
    kernel, device, dtype = hardware.pick(options.kernel, options.device, options.dtype)
    check_writable(Path("results" if options.out is None else options.out))
    if options.out and Path(options.out, BEST).exists() and not Path(options.out, JOURNAL).exists():
        raise UsageError(f"{options.out} has a {BEST} that this would replace. Choose another --out.")
    corpus, model = (
        open_corpus(options.corpus, options.field),
        load_model(options.model, device, dtype, options.trained_length),
    )
    if not model.rotates:
        raise UsageError(f"{model.name} has no rotary table, so there is no setting to find.")
    log(model.introduction())
    memory.check_length(model, length, gradients=True)
    splits = draw_splits(
        corpus, model.encode, length, options.samples, [model.training, *(s.method.source() for s in starts)]
    )
    task = TextAndNeedle(model, options.seed, default_targets(model, length))
    if (needed := task.minimum_length(splits.test[0])) > min(length, model.geometry.trained_length):
        raise UsageError(f"Needles and text need {needed} tokens or more, in both --length and the trained length.")
    log(f"{corpus.name}: {splits}")
    hashes = [sample.hash for sample in (*splits.train, *splits.validation)]
    settings = {"command": kind, "model": model.fingerprint, "text": hashes} | settings
    with RunFolder(options.out, kind, settings) as run:
        folder = run.enter(model, splits.test, corpus.name, task.targets, options.seed)
        cache = EvalCache(folder, settings)
        try:
            yield SearchContext(Objective(task, length, kernel, cache), splits, run, folder)
        finally:
            cache.save()
