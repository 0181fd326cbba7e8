"""The one way in which a command opens a model and a corpus."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from ropebench.data.held_out import Record, held_out_samples
from ropebench.data.samples import Sample
from ropebench.data.sources import Corpus, open_corpus
from ropebench.errors import UsageError
from ropebench.evaluation.plan import default_needles, default_targets
from ropebench.evaluation.store import PROTOCOL
from ropebench.models import memory
from ropebench.models.backend import Backend
from ropebench.models.loading import ModelOptions, open_model, training_record
from ropebench.models.local import LocalBackend
from ropebench.models.server import ServerBackend
from ropebench.results.records import RunConfig
from ropebench.terminal import log

MAX_SAMPLES = 10_000


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    corpus: str | Path | Sequence[str | Path] | None = None
    field: str = "text"
    encoding: str | None = None
    pack: bool = False
    samples: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        if self.samples is not None and not 1 <= self.samples <= MAX_SAMPLES:
            raise UsageError(f"--samples must be from 1 to {MAX_SAMPLES:,}, not {self.samples}.")
        if self.seed < 0:
            raise UsageError(f"--seed must be 0 or more, not {self.seed}.")


@dataclass(frozen=True)
class Sampling:
    """A model, here or behind a server, and the text to measure it on."""

    backend: Backend
    corpus: Corpus
    records: list[Record]
    """What the models and the settings have read, which samples must avoid."""

    def sampler(self, span: int, count: int) -> Callable[[int], list[Sample]]:
        """A function that gives the first n samples, or as many as there are. `count` are drawn and reported now."""
        if isinstance(self.backend, LocalBackend):
            memory.check_length(self.backend, span)
        draw = cache(partial(held_out_samples, self.corpus, self.backend.model.encode, span, records=self.records))
        log(f"{self.corpus.name}: {draw(count)[1]}")
        return lambda number: draw(number)[0]

    def config(self, span: int, shortest: int, seed: int) -> RunConfig:
        """That of a new run, with the default targets and needles."""
        targets, needles = (default(self.backend.model, shortest) for default in (default_targets, default_needles))
        return RunConfig(
            self.corpus.name, span, targets, seed, PROTOCOL, self.backend.precision, needles, self.corpus.pack
        )


@dataclass(frozen=True)
class Prepared(Sampling):
    backend: LocalBackend


def prepare(source: str | Path | None, options: ModelOptions, data: DataOptions, records: Sequence[Record]) -> Prepared:
    corpus, backend = open_corpus(data.corpus, data.field, data.encoding, data.pack), open_model(source, options)
    log(backend.model.introduction(f"{backend.precision} on {backend.machine.device}"))
    for other in {record["model"] for record in records if isinstance(record.get("model"), str)} - {backend.model.name}:
        log(f"A longrope table here was searched on {other}, not on {backend.model.name}. It may not suit this model.")
    base = backend.model.config.base_model  # What an adapter's base was trained on is not held out either.
    return Prepared(backend, corpus, [backend.model.training, *([training_record(base)] if base else []), *records])


def prepare_served(backend: ServerBackend, data: DataOptions, records: Sequence[Record]) -> Sampling:
    corpus = open_corpus(data.corpus, data.field, data.encoding, data.pack)
    return Sampling(backend, corpus, [backend.model.training, *records])
