"""What a task can ask of a model, and the backends that answer. Nothing here imports torch."""

from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from ropebench.errors import UsageError
from ropebench.models.model import Model, Tokens
from ropebench.results.records import Machine, Response
from ropebench.rope.encoding import Encoding

OUT_OF_MEMORY, NOT_FINITE = "out-of-memory", "not-finite"


@dataclass(frozen=True, eq=False)
class Probe:
    """A request to score some of an input's tokens."""

    tokens: Tokens
    groups: list[Tokens]
    """The scored positions, in groups that are summed apart: one for text, one for each depth of a needle."""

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

    def content(self) -> bytes:
        """All that the response depends on, for its key."""
        arrays = self.tokens, *self.groups
        return np.concatenate([[len(array) for array in arrays], *arrays]).astype("<i8").tobytes()


Request = Probe


def window(tokens: Tokens, length: int, bos: int | None) -> Tokens:
    """A copy of the last `length` tokens, with the BOS, if there is one, in place of the first."""
    kept = tokens[-length:].copy()
    if bos is not None:
        kept[0] = bos
    return kept


class Backend(Protocol):
    @property
    def model(self) -> Model: ...

    @property
    def precision(self) -> str:
        """The name of the dtype. With the model's fingerprint, it says whose responses these are."""

    @property
    def machine(self) -> Machine: ...

    def answer(self, request: Request, encoding: Encoding) -> tuple[Response | str, list[str]]:
        """The response, or a status that says why there is none; and the kernels that ran."""
