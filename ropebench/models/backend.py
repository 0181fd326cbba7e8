"""What a task can ask of a model, and the backends that answer. Nothing here imports torch."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol, Self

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

    @property
    def length(self) -> int:
        return len(self.tokens)

    def checked(self, task: str, length: int, shown: int) -> "Probe":
        """With plain arrays, whatever sequences a user's task gave."""
        tokens, *groups = (np.asarray(part, dtype=np.int64) for part in (self.tokens, *self.groups))
        inside = (((length - shown < group) & (group < length)).all() for group in groups)
        if len(tokens) != length or not groups or not all(inside):
            raise UsageError(f"The {task} task must give {length} tokens, and groups among the last {shown - 1}.")
        return replace(self, tokens=tokens, groups=groups)

    def cropped(self, length: int, bos: int | None) -> "Probe":
        """Only the last `length` tokens, with the BOS restored."""
        cut = max(0, len(self.tokens) - length)
        return replace(self, tokens=window(self.tokens, length, bos), groups=[group - cut for group in self.groups])

    def content(self) -> bytes:
        """All that the response depends on, for its key."""
        return _packed([self.tokens, *self.groups])


@dataclass(frozen=True, eq=False)
class Questions:
    """A request to continue prompts greedily. Each is the prefix and then one branch, so one prefill serves all."""

    prefix: Tokens
    branches: list[Tokens]
    new_tokens: list[int]
    """The most that each answer may have. It ends earlier at one of the model's stop tokens."""
    stop: tuple[str, ...] = ()
    """An answer also ends before the first of these strings."""
    kept: int = 0
    """How many of the prefix's first tokens cropping must keep, such as the opening of a chat template."""

    @property
    def length(self) -> int:
        """That of the longest prompt with its answer."""
        return len(self.prefix) + max(len(b) + new for b, new in zip(self.branches, self.new_tokens, strict=True))

    def prompt(self, index: int) -> list[int]:
        return self.prefix.tolist() + self.branches[index].tolist()

    def before_stop(self, text: str) -> str:
        return min((text.partition(stop)[0] for stop in self.stop), key=len, default=text)

    def checked(self, task: str, length: int, shown: int) -> Self:
        """With plain arrays, whatever sequences a user's task gave."""
        prefix, *branches = (np.asarray(part, dtype=np.int64) for part in (self.prefix, *self.branches))
        counts, stop = list(map(int, self.new_tokens)), (self.stop,) if isinstance(self.stop, str) else self.stop
        if not branches or len(counts) != len(branches) or min(len(prefix), *map(len, branches), *counts) < 1:
            raise UsageError(f"The {task} task must give a prefix, and branches that each have tokens and new tokens.")
        plain = replace(self, prefix=prefix, branches=branches, new_tokens=counts, stop=tuple(filter(None, stop)))
        if plain.length != length:
            raise UsageError(
                f"The {task} task must give {length} tokens, not {plain.length}, counting the prefix and the longest "
                "branch with its new tokens."
            )
        if (needed := length - len(prefix) + max(1, self.kept)) > shown:
            raise UsageError(f"The {task} task needs {needed} tokens for its questions, and only {shown} are shown.")
        return plain

    def cropped(self, length: int, bos: int | None) -> Self:
        """Without the tokens that follow the kept ones and the BOS, as far as is needed to fit `length`."""
        cut, kept = max(0, self.length - length), max(self.kept, int(self.prefix[0] == bos))
        return replace(self, prefix=np.concatenate([self.prefix[:kept], self.prefix[kept + cut :]]))

    def content(self) -> bytes:
        """All that the response depends on, for its key."""
        return json.dumps(["questions", self.new_tokens, self.stop]).encode() + _packed([self.prefix, *self.branches])


Request = Probe | Questions


def _packed(arrays: Sequence[Tokens]) -> bytes:
    return np.concatenate([[len(array) for array in arrays], *arrays]).astype("<i8").tobytes()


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
