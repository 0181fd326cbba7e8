"""Cutting documents into spans of tokens, reading no more of them than the spans need."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ropebench.data.document import Document
from ropebench.errors import UsageError

# The last tokens of a text that was cut short may differ from those of the whole, so they are never used.
MARGIN = 256
CHARACTERS_PER_TOKEN = 4
MAX_SHORT_CHARACTERS = 1 << 25
MAX_SHORT_DOCUMENTS = 200_000

Encode = Callable[[str], list[int]]


@dataclass(frozen=True, eq=False)
class Sample:
    index: int
    document: str
    tokens: NDArray[np.int64]

    @property
    def hash(self) -> str:
        return hashlib.sha256(self.tokens.astype("<i8").tobytes()).hexdigest()[:32]


class _Reader:
    """The first tokens of a document, extended on demand."""

    def __init__(self, document: Document, encode: Encode) -> None:
        self.document, self.encode = document, encode
        self.tokens = np.empty(0, dtype=np.int64)
        self.text, self.ended = "", False

    def reaches(self, count: int) -> bool:
        while len(self.tokens) < count and not self.ended:
            size = max((count + MARGIN) * CHARACTERS_PER_TOKEN, 2 * len(self.text))
            self.text = self.document.opening(size)
            self.ended = len(self.text) < size
            # A token is at least a byte, so some documents are plainly too short to be worth tokenizing.
            if len(self.text.encode()) + 1 >= count:
                self.tokens = np.array(self.encode(self.text)[: None if self.ended else -MARGIN], dtype=np.int64)
        return len(self.tokens) >= count


def draw_samples(documents: Iterable[Document], encode: Encode, span: int, count: int) -> tuple[list[Sample], str]:
    """The first span of each document, then the second of each, up to `count`; and a sentence on what was read."""
    readers: list[_Reader] = []
    short = short_characters = most_tokens = 0
    longest_text, gave_up = "", False
    for document in documents:
        reader = _Reader(document, encode)
        if reader.reaches(span):
            readers.append(reader)
        else:
            short, short_characters = short + 1, short_characters + len(reader.text)
            longest_text, most_tokens = max(longest_text, reader.text, key=len), max(most_tokens, len(reader.tokens))
            gave_up = short_characters > MAX_SHORT_CHARACTERS or short >= MAX_SHORT_DOCUMENTS
        if len(readers) == count or gave_up:
            break
    if not readers:
        if not short:
            raise UsageError("The corpus has no document that the model was not trained on. Give another --corpus.")
        raise UsageError(
            f"No document reaches {span:,} tokens: the longest of the {'first ' * gave_up}{short:,} has "
            f"{max(most_tokens, len(encode(longest_text))):,}. Use shorter --lengths, or longer documents."
        )

    used, samples, stop = len(readers), list[Sample](), span
    while readers and len(samples) < count:
        earlier, readers = readers, []
        for reader in earlier:
            if len(samples) < count and reader.reaches(stop):
                samples.append(Sample(len(samples), reader.document.name, reader.tokens[stop - span : stop].copy()))
                readers.append(reader)
        stop += span
    report = f"{len(samples)} x {span:,} tokens. Documents: {used} used, {short:,} too short."
    if len(samples) < count:
        report += f" {'Reading stopped there' if gave_up else 'The corpus holds no more'}; {count} were asked for."
    return samples, report
