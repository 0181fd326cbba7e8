"""A run folder while a command fills it. Unlike results are kept out."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Self

import pandas as pd

from ropebench.data.samples import Sample
from ropebench.distributed import on_rank_zero
from ropebench.errors import UsageError
from ropebench.evaluation.plan import reference_length
from ropebench.evaluation.store import PROTOCOL
from ropebench.files import claim, digest, evolve, slug
from ropebench.models import configs
from ropebench.models.backend import Backend
from ropebench.models.model import Model
from ropebench.options import format_length
from ropebench.results import records
from ropebench.results.records import ModelInfo, RunConfig, SampleInfo
from ropebench.results.summary import write_summary
from ropebench.results.training import describe_training
from ropebench.tasks.task import Task


def describe_model(model: Model, samples: list[Sample]) -> ModelInfo:
    folder = configs.local_path(model.source) if model.training else None
    return ModelInfo(
        source=model.source,
        hash=model.fingerprint,
        geometry=model.geometry,
        reference_length=reference_length(model, len(samples[0].tokens)),
        published=model.published,
        config=model.config,
        samples=[SampleInfo(sample.document, sample.hash) for sample in samples],
        training=describe_training(folder) if folder else None,
    )


class RunFolder:
    """Holds the folder from the first `enter` on, and writes its summary on leaving, however that comes about."""

    def __init__(self, out: str | Path | None, kind: str = "", identity: object = None) -> None:
        """With no `out`, the folder is named after the first model, the `kind` of command and its `identity`."""
        self.out, self.kind, self.identity = out, kind, identity
        self.run: records.Run | None = None
        self.summary = pd.DataFrame()
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        with self._stack:
            if self.run:
                self.run.header.kernels = sorted({name for cell in self.run.cells.values() for name in cell.kernels})
                self.run.save_header()
                self.summary = write_summary(self.run)
                self.summary.attrs["folder"] = str(self.run.folder)

    def enter(self, backend: Backend, samples: list[Sample], corpus: str, tasks: list[Task]) -> Path:
        """Name a model, its samples and the tasks' metrics in the header, and return the folder."""
        name, info = backend.model.name, describe_model(backend.model, samples)
        span, targets, seed = len(samples[0].tokens), tasks[0].targets, tasks[0].seed
        settings = RunConfig(corpus, span, targets, seed, PROTOCOL, backend.precision)
        tasks = [each for task in tasks for each in (task, task.short_task()) if each]

        def write() -> Path:
            run = self.run or self._open(name, info, settings)
            _admit(run, name, info, settings)
            declared = (evolve(metric, task=task.name) for task in tasks for metric in task.metrics())
            run.header.metrics = list({metric.name: metric for metric in (*run.header.metrics, *declared)}.values())
            if backend.machine not in run.header.machines:
                run.header.machines.append(backend.machine)
            run.save_header()
            self.run = run
            return run.folder

        return on_rank_zero(write)

    def drop(self, unwanted: Callable[[records.Cell], bool]) -> None:
        assert self.run is not None
        for cell in list(filter(unwanted, self.run.cells.values())):
            self.run.delete_cell(cell)

    def _open(self, name: str, info: ModelInfo, settings: RunConfig) -> records.Run:
        words = self.kind, slug(name.rpartition("/")[2]), slug(settings.corpus), format_length(settings.span)
        facts = [settings, info.hash, info.geometry, info.samples[0].hash]
        mark = digest([*facts, self.identity] if self.identity else facts)[:6]
        folder = Path("results", "-".join(filter(None, [*words, mark]))) if self.out is None else Path(self.out)
        self._stack.enter_context(claim(folder))
        if (folder / records.RUN).exists():
            return records.load_run(folder)
        for file in ("summary.csv", "summary.md", records.CELLS):
            if (folder / file).exists():
                raise UsageError(f"{folder} has a {file} that is not a sweep's. Choose another --out.")
        return records.Run(folder, records.RunHeader(records.FORMAT, settings), {})


def _admit(run: records.Run, name: str, info: ModelInfo, settings: RunConfig) -> None:
    def refuse(difference: str) -> UsageError:
        return UsageError(
            f"{run.folder} holds a run with {difference}. Unlike results never share a table: choose another --out."
        )

    for key, value in vars(settings).items():
        if (held := getattr(run.header.settings, key)) != value:
            hint = f" (--{key} {held} would match it)" if key in ("span", "targets") else ""
            raise refuse(f"{key} {held}, not {value}{hint}")
    stored = run.header.models.get(name, info)
    if stored.hash != info.hash:
        raise refuse(f"other weights under the name {name}")
    if stored.geometry != info.geometry:
        raise refuse(f"the trained length {stored.geometry.trained_length}")
    if any(old.hash != new.hash for old, new in zip(stored.samples, info.samples, strict=False)):
        raise refuse("other text in its samples")
    run.header.models[name] = evolve(info, samples=max(stored.samples, info.samples, key=len))
