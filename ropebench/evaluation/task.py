"""What every task has in common: it turns a sample into an input, and says which of its tokens are scored."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

import numpy as np

from ropebench.corpus.samples import Sample
from ropebench.models.model import Model, Tokens


@dataclass(frozen=True, eq=False)
class Probe:
    tokens: Tokens
    groups: list[Tokens]
    """The scored positions, in groups that are summed apart: one for text, one for each depth of a needle."""
    bytes: int | None = None

    def cropped(self, length: int, bos: int | None) -> "Probe":
        """Only the last `length` tokens, with the BOS restored."""
        cut = max(0, len(self.tokens) - length)
        return replace(self, tokens=window(self.tokens, length, bos), groups=[group - cut for group in self.groups])


def window(tokens: Tokens, length: int, bos: int | None) -> Tokens:
    """A copy of the last `length` tokens, with the BOS, if there is one, in place of the first."""
    kept = tokens[-length:].copy()
    if bos is not None:
        kept[0] = bos
    return kept


@dataclass(frozen=True)
class Task(ABC):
    model: Model
    seed: int
    targets: int

    @abstractmethod
    def minimum_length(self, sample: Sample) -> int: ...

    @abstractmethod
    def probe(self, sample: Sample, length: int) -> Probe: ...

    def generator(self, sample: Sample) -> np.random.Generator:
        """Depends on the seed and the sample alone, so every method and length meets the same draws."""
        return np.random.default_rng([self.seed, sample.index])
