"""What a corpus is made of."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Document:
    name: str
    pieces: Callable[[], Iterable[str]]
    """Yields the text from its start, so that a reader can stop as soon as it has enough."""

    def opening(self, characters: int) -> str:
        """The first characters, or the whole text if it is shorter."""
        kept, size = [], 0
        for piece in self.pieces():
            kept.append(piece)
            size += len(piece)
            if size >= characters:
                break
        return "".join(kept)[:characters]
