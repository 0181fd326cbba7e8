"""What the checks against plain Transformers share: that on loading, and that before `extend` trains."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from ropebench.errors import is_out_of_memory
from ropebench.models.configs import one_line


class Unsupported(Exception):
    """The message completes the sentence "It ..."."""


@contextmanager
def failure_means(reason: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Architectures fail in ways of their own.
        if isinstance(error, Unsupported) or is_out_of_memory(error):
            raise
        raise Unsupported(f"{reason} ({type(error).__name__}: {one_line(error)})") from error


def row_errors(logits: Tensor, expected: Tensor) -> Tensor:
    """Each token's error, relative to the spread of its logits. Rounding can send one to another expert."""
    ours, theirs = (x - x.mean(-1, keepdim=True) for x in (logits, expected))
    return (ours - theirs).norm(dim=-1) / theirs.norm(dim=-1)
