"""A run folder while a command fills it. Unlike results are kept out."""

from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Self

import pandas as pd

from ropebench import outputs
from ropebench.data.samples import Sample
from ropebench.distributed import on_rank_zero
from ropebench.errors import UsageError
from ropebench.evaluation.plan import reference_length
from ropebench.files import digest, evolve, slug
from ropebench.models import configs
from ropebench.models.backend import Backend
from ropebench.models.model import Model
from ropebench.models.server import ServerBackend
from ropebench.options import format_length
from ropebench.results import migration, records, summary
from ropebench.results.excerpt import keep_excerpt, private_path, public_path
from ropebench.results.records import ModelInfo, RunConfig, SampleInfo, ServerInfo
from ropebench.results.training import describe_training
from ropebench.tasks.task import Task
from ropebench.tasks.text import Text

DEFAULT_ROOT = Path("results")


def describe_model(model: Model, samples: list[Sample], server: ServerInfo | None = None) -> ModelInfo:
    folder = configs.local_path(model.source)
    return ModelInfo(
        source=model.source,
        hash=model.fingerprint,
        geometry=model.geometry,
        reference_length=reference_length(model, len(samples[0].tokens)),
        published=model.published,
        config=model.config,
        samples=[SampleInfo(sample.document, sample.hash) for sample in samples],
        training=describe_training(folder) if folder and model.training else None,
        tokenizer=digest(model.tokenizer.get_vocab()),
        server=server,
    )


def known_servers(out: Path | None) -> list[ServerInfo]:
    """Those of the runs that a sweep of a server could go on with."""
    folders = [out] if out else sorted(DEFAULT_ROOT.glob(f"{records.SERVED}-*"))
    headers = [records.read_header(folder) for folder in folders if (folder / records.RUN).is_file()]
    return [info.server for each in headers for info in (*each.models.values(), *each.guests.values()) if info.server]


class RunFolder:
    """Holds the folder from the first `enter` on, and writes its summary on leaving, however that comes about."""

    def __init__(self, out: Path | None, kind: str = "", identity: object = None, files: Collection[str] = ()) -> None:
        """With no `out`, the folder is named after the first model, the `kind` of command and its `identity`.

        `files` are those that the command writes beside the summary.
        """
        self.out, self.kind, self.identity, self.files = out, kind, identity, (*summary.FILES, *files)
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
                self.summary = summary.write_summary(self.run)
                self.summary.attrs["folder"] = str(self.run.folder)

    def settle(self, model: Model, samples: list[Sample], config: RunConfig, given: Mapping[str, int]) -> RunConfig:
        """`config` with the `given` targets and needles. A run that exists keeps its own for those not given."""

        def find() -> RunConfig:
            if self.run:
                return evolve(
                    config, targets=self.run.header.settings.targets, needles=self.run.header.settings.needles
                )
            released = evolve(config, targets=min(config.targets, migration.TARGETS), needles=migration.NEEDLES)
            for each in (config, released):
                folder = self.path(model, samples, evolve(each, **given))
                if (folder / records.RUN).exists():
                    held = records.read_header(folder).settings
                    return evolve(config, targets=held.targets, needles=held.needles)
            return config

        return evolve(on_rank_zero(find), **given)

    def enter(
        self,
        backend: Backend,
        samples: list[Sample],
        config: RunConfig,
        tasks: list[Task],
        guests: Mapping[str, Backend],
        *,
        public_text: bool = False,
    ) -> Path:
        """Name a model, its samples and the tasks' metrics in the header, and return the folder."""
        metrics = [
            evolve(metric, task=each.name, clustered=each.reads_corpus)
            for task in tasks
            for each in filter(None, (task, task.short_task()))
            for metric in each.metrics()
        ]

        def described(each: Backend) -> ModelInfo:
            return describe_model(each.model, samples, each.info if isinstance(each, ServerBackend) else None)

        def write() -> Path:
            info, shared = described(backend), config
            if self.run and config.dtype != self.run.header.settings.dtype:  # A later model of the same command.
                info, shared = evolve(info, dtype=config.dtype), evolve(config, dtype=self.run.header.settings.dtype)
            run = self.run or self._open(self.path(backend.model, samples, config), config)
            _admit_config(run, shared)
            _admit_model(run, run.header.models, backend.model.name, info)
            for label, guest in guests.items():
                _admit_model(run, run.header.guests, label, described(guest))
            _set_aside_old_passkeys(run, metrics)
            _admit_metrics(run, metrics)
            for machine in (each.machine for each in (backend, *guests.values())):
                run.header.machines += [] if machine in run.header.machines else [machine]
            run.save_header()
            for each in (backend, *guests.values()):
                if not isinstance(each, ServerBackend) and any(isinstance(task, Text) for task in tasks):
                    weights = each.model.fingerprint
                    path = public_path(run.folder, weights) if public_text else private_path(weights, samples[0].hash)
                    keep_excerpt(path, samples[0], each.model.tokenizer, each.model.bos)
            self.run = run
            return run.folder

        return on_rank_zero(write)

    def add_samples(self, model: str, samples: list[Sample]) -> None:
        def write() -> None:
            assert self.run is not None
            models, drawn = self.run.header.models, [SampleInfo(sample.document, sample.hash) for sample in samples]
            if drawn != models[model].samples[: len(drawn)]:
                _admit_model(self.run, models, model, evolve(models[model], samples=drawn))
                self.run.save_header()

        on_rank_zero(write)

    def drop(self, unwanted: Callable[[records.Cell], bool]) -> None:
        assert self.run is not None
        for cell in list(filter(unwanted, self.run.cells.values())):
            self.run.delete_cell(cell)

    def path(self, model: Model, samples: list[Sample], config: RunConfig) -> Path:
        words = self.kind, slug(model.name.rpartition("/")[2]), slug(config.corpus), format_length(config.span)
        # A field that has a default enters the name only where it differs, so a name outlives the adding of one.
        plain = vars(RunConfig("", 0, 0, -1, 0, ""))
        named = {key: value for key, value in vars(config).items() if value != plain[key]}
        facts = [named, model.fingerprint, model.geometry, samples[0].hash]
        mark = digest([*facts, self.identity] if self.identity else facts)[:6]
        return self.out or DEFAULT_ROOT / "-".join(filter(None, [*words, mark]))

    def _open(self, folder: Path, config: RunConfig) -> records.Run:
        if (folder / records.RUN).exists():
            _admit_config(records.Run(folder, records.read_header(folder), {}), config)
        elif (folder / records.CELLS).exists():
            raise UsageError(f"{folder / records.CELLS} is not a sweep's. Choose another --out.")
        self._stack.enter_context(outputs.claim(folder, records.JOB, self.files, records.is_ours))
        if (folder / records.RUN).exists():
            return records.load_run(folder)
        return records.Run(folder, records.RunHeader(records.FORMAT, config), {})


def _refusal(run: records.Run, difference: str) -> UsageError:
    return UsageError(
        f"{run.folder} holds a run with {difference}. Unlike results never share a table: choose another --out."
    )


def _admit_config(run: records.Run, config: RunConfig) -> None:
    for key, value in vars(config).items():
        if (held := getattr(run.header.settings, key)) != value:
            if key == "dtype" and records.SERVED in (held, value):
                raise _refusal(
                    run, "a server alone" if held == records.SERVED else "local weights (give --methods too)"
                )
            hint = f" (--{key} {held} would match it)" if key in ("span", "targets", "needles") else ""
            raise _refusal(run, f"{key} {held}, not {value}{hint}")


def _admit_model(run: records.Run, models: dict[str, ModelInfo], name: str, info: ModelInfo) -> None:
    stored = models.get(name, info)
    if stored.server != info.server:
        raise _refusal(run, "another server, or one that was started with other options")
    if stored.hash != info.hash:
        raise _refusal(run, f"other weights under the name {name}")
    if stored.dtype != info.dtype:
        raise _refusal(run, f"{name} in {stored.dtype or run.header.settings.dtype}")
    if stored.geometry != info.geometry:
        raise _refusal(run, f"the trained length {stored.geometry.trained_length}")
    for other_name, other in models.items():
        same_tokens = other is stored or other.tokenizer == info.tokenizer
        if same_tokens and any(old.hash != new.hash for old, new in zip(other.samples, info.samples, strict=False)):
            raise _refusal(
                run, "other text in its samples" if other is stored else f"other text, which {other_name} read"
            )
    models[name] = evolve(info, samples=max(stored.samples, info.samples, key=len))


def _admit_metrics(run: records.Run, metrics: list[records.Metric]) -> None:
    known = {metric.name: metric for metric in run.header.metrics}
    for metric in metrics:
        if (task := known.get(metric.name, metric).task) != metric.task:
            raise UsageError(f"The tasks {task} and {metric.task} both measure {metric.name}. Give each its own --out.")
        known[metric.name] = metric
    run.header.metrics = list(known.values())


def _set_aside_old_passkeys(run: records.Run, metrics: list[records.Metric]) -> None:
    """Format 1 did not check that a code ends. Those results are kept, under another name, when the task runs again."""
    task, aside = migration.OLD_PASSKEY
    if any(metric.task == task for metric in metrics) and any(
        metric.name == task and not metric.about for metric in run.header.metrics
    ):
        names = {metric.name: metric.name.replace(task, aside) for metric in run.header.metrics if metric.task == task}
        for cell in [cell for cell in run.cells.values() if task in cell.results]:
            results = cell.results.pop(task)
            cell.results[aside] = [evolve(r, scores={names[name]: x for name, x in r.scores.items()}) for r in results]
            run.save_cell(cell)
        run.header.metrics = [
            evolve(m, name=names[m.name], task=aside, judged=False, ranked_by=None) if m.task == task else m
            for m in run.header.metrics
        ]
