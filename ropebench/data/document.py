"""What a corpus is made of."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

IDENTIFYING_CHARACTERS = 4096


@dataclass(frozen=True)
class Document:
    name: str
    read: Callable[[], Iterable[str]]
    """Yields the whole text from its start, so that a reader can stop as soon as it has enough."""
    start: int = 0
    stop: int | None = None
    """The characters of it that this object stands for."""

    @cached_property
    def identity(self) -> str:
        """A hash of the whole text's opening, which finds it again under any name or path."""
        opening = Document(self.name, self.read).opening(IDENTIFYING_CHARACTERS)
        return hashlib.sha256(opening.encode()).hexdigest()[:16]

    def part(self, start: int, stop: int | None) -> "Document":
        """Counted from the start of the whole text."""
        return replace(self, start=start, stop=stop)

    def pieces(self) -> Iterator[str]:
        offset = 0
        for piece in self.read():
            yield piece[max(0, self.start - offset) : None if self.stop is None else max(0, self.stop - offset)]
            offset += len(piece)
            if self.stop is not None and offset >= self.stop:
                return

    def opening(self, characters: int) -> str:
        """The first characters, or all if there are fewer."""
        kept, size = [], 0
        for piece in self.pieces():
            kept.append(piece)
            size += len(piece)
            if size >= characters:
                break
        return "".join(kept)[:characters]
