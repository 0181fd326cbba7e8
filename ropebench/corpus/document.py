"""What a corpus is made of."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Document:
    name: str
    pieces: Callable[[], Iterable[str]]
    """Yields the text from its start, so that a reader can stop as soon as it has enough."""

    def text(self) -> str:
        return "".join(self.pieces())
