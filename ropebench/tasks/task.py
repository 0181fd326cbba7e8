"""What every task has in common: it turns a sample into an input, and says which of its tokens are scored."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

import numpy as np

from ropebench.data.samples import Sample
from ropebench.errors import UsageError
from ropebench.models.model import Model, Tokens


@dataclass(frozen=True, eq=False)
class Probe:
    tokens: Tokens
    groups: list[Tokens]
    """The scored positions, in groups that are summed apart: one for text, one for each depth of a needle."""
    bytes: int | None = None

    def checked(self, task: str, length: int, shown: int) -> "Probe":
        """With plain arrays, whatever sequences a user's task gave."""
        tokens, *groups = (np.asarray(part, dtype=np.int64) for part in (self.tokens, *self.groups))
        inside = (len(group) and length - shown < group.min() and group.max() < length for group in groups)
        if len(tokens) != length or not groups or not all(inside):
            raise UsageError(
                f"The {task} task must give {length} tokens, and score some of the last {shown - 1} in each group."
            )
        return replace(self, tokens=tokens, groups=groups)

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

    def minimum_length(self, sample: Sample) -> int:
        return 2

    @abstractmethod
    def probe(self, sample: Sample, length: int) -> Probe: ...

    def window(self, sample: Sample, length: int) -> Tokens:
        """The input at this length, as a copy that the task may overwrite."""
        return window(sample.tokens, length, self.model.bos)

    def generator(self, sample: Sample) -> np.random.Generator:
        """Depends on the seed and the sample alone, so every method and length meets the same draws."""
        return np.random.default_rng([self.seed, sample.index])
