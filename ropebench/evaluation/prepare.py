"""The one way in which a command opens a model and a corpus."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ropebench.data.held_out import Record, held_out_samples
from ropebench.data.samples import Sample
from ropebench.data.sources import Corpus, open_corpus
from ropebench.errors import UsageError
from ropebench.models import memory
from ropebench.models.loading import ModelOptions, open_model
from ropebench.models.local import LocalBackend
from ropebench.terminal import log

MAX_SAMPLES = 10_000


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    corpus: str | Path | None = None
    field: str = "text"
    samples: int
    seed: int = 0

    def __post_init__(self) -> None:
        if not 1 <= self.samples <= MAX_SAMPLES:
            raise UsageError(f"--samples must be from 1 to {MAX_SAMPLES:,}, not {self.samples}.")
        if self.seed < 0:
            raise UsageError(f"--seed must be 0 or more, not {self.seed}.")


@dataclass(frozen=True)
class Prepared:
    backend: LocalBackend
    corpus: Corpus
    records: list[Record]
    """What the model and the settings have read, which samples must avoid."""

    def draw(self, span: int, count: int) -> list[Sample]:
        memory.check_length(self.backend, span)
        samples, report = held_out_samples(self.corpus, self.backend.model.encode, span, count, self.records)
        log(f"{self.corpus.name}: {report}")
        return samples


def prepare(source: str | Path | None, options: ModelOptions, data: DataOptions, records: Sequence[Record]) -> Prepared:
    corpus, backend = open_corpus(data.corpus, data.field), open_model(source, options)
    log(backend.model.introduction(f"{backend.precision} on {backend.machine.device}"))
    return Prepared(backend, corpus, [backend.model.training, *records])
