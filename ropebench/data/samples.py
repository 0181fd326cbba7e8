"""Documents, and how they are cut into distinct spans of tokens, reading no more of them than the spans need."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, islice

import numpy as np
from numpy.typing import NDArray

from ropebench.data.fingerprints import window_hashes

# The last tokens of a text that was cut short may differ from those of the whole, so they are never used.
MARGIN = 256
CHARACTERS_PER_TOKEN = 4
# How much text that gives no sample is read before the search for more documents stops.
MAX_UNUSED_CHARACTERS, MAX_UNUSED_DOCUMENTS = 1 << 25, 200_000
MAX_REPEATED_TOKENS = 1 << 18
# A document is known by its opening. Release 0.2.0 took the short one.
OPENING, SHORT_OPENING = 1 << 16, 1 << 12
# A document is a copy if earlier ones hold this share of its opening.
COPIED_SHARE = 0.95
SKETCH_SIZE = 16
MAX_NAMED_DOCUMENTS = 12
PACK_SEPARATOR = "\n\n"

Encode = Callable[[str], list[int]]
Tokens = NDArray[np.int64]


@dataclass(frozen=True)
class Document:
    name: str
    read: Callable[[], Iterable[str]]
    """Yields the whole text from its start, so that a reader can stop as soon as it has enough."""
    start: int = 0
    stop: int | None = None
    """The characters of it that this object stands for."""
    packed: bool = False
    """Whether it was joined from short documents, which are then its pieces."""

    @cached_property
    def identities(self) -> tuple[str, str]:
        """Hashes of the whole text's short and long opening, which find it again under any name or path."""
        opening = self.part(0, None).opening(OPENING)
        short, long = (hashlib.sha256(text.encode()).hexdigest()[:16] for text in (opening[:SHORT_OPENING], opening))
        return short, long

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


@dataclass(frozen=True, eq=False)
class Sample:
    index: int
    document: str
    """Samples with the same document are not independent."""
    tokens: Tokens

    @property
    def hash(self) -> str:
        return _hash(self.tokens)


def _hash(tokens: Tokens) -> str:
    return hashlib.sha256(tokens.astype("<i8").tobytes()).hexdigest()[:32]


@dataclass(frozen=True)
class Stretch:
    """Unbroken text of a document, which may be sampled."""

    start: int
    text: str
    ended: bool
    """If not, `text` is only its opening."""


# A document's stretches, up to the first that has more than the given number of characters.
Stretches = Callable[[Document, int], Iterator[Stretch]]


def whole(document: Document, characters: int) -> Iterator[Stretch]:
    text = document.opening(characters)
    yield Stretch(document.start, text, len(text) < characters)


@dataclass
class _Copies:
    """Tells whether a document repeats earlier ones, even with another title or other line breaks."""

    owners: dict[int, Document] = field(default_factory=dict)
    """The smallest hashes of each opening (MinHash), which say what to compare a new one with."""

    def is_new(self, document: Document) -> bool:
        hashes = window_hashes(document.opening(OPENING))
        ordered = np.sort(hashes)
        sketch = ordered[np.concatenate([[True], ordered[1:] != ordered[:-1]])][:SKETCH_SIZE].tolist()
        similar = [self.owners[value] for value in sketch if value in self.owners]
        if 2 * len(similar) > len(sketch):
            others = {id(other): other for other in similar}.values()
            known = np.sort(np.concatenate([window_hashes(other.opening(OPENING)) for other in others]))
            if np.mean(known[np.searchsorted(known, ordered).clip(max=len(known) - 1)] == ordered) >= COPIED_SHARE:
                return False
        for value in sketch:
            self.owners.setdefault(value, document)
        return True


@dataclass
class _Pack:
    """Short documents, gathered until together they fill a span."""

    names: list[str] = field(default_factory=list)
    pieces: list[str] = field(default_factory=list)
    characters: int = 0
    needed: int = 0
    """The characters at which it is next worth tokenizing."""

    def add(self, name: str, texts: list[str]) -> None:
        self.names.append(name)
        self.pieces += [text + PACK_SEPARATOR for text in texts]
        self.characters += sum(len(text) + len(PACK_SEPARATOR) for text in texts)

    def fills(self, span: int, encode: Encode) -> bool:
        if self.characters < self.needed:
            return False
        tokens = len(encode("".join(self.pieces)))
        self.needed = (self.characters + self.characters * span // max(1, tokens)) // 2
        return tokens >= span

    def document(self) -> Document:
        return Document(f"{self.names[0]} to {self.names[-1]}", lambda: self.pieces, packed=True)


@dataclass
class Sampler:
    """Draws the first span of each document, then the second of each, and goes on from where it stopped."""

    documents: Iterable[Document]
    encode: Encode
    span: int
    pack: bool = False
    stretches: Stretches = whole
    hashes: set[str] = field(default_factory=set)
    """Of the spans that were drawn, none of which is drawn again."""

    def __post_init__(self) -> None:
        self.used: dict[str, Document] = {}
        """By name, each from the stretch that gave its first sample."""
        self.texts: dict[tuple[str, int], str] = {}
        """What was read of each stretch that gave a sample."""
        self._samples: list[Sample] = []
        self._rounds = self._draw()
        self._copies = _Copies()
        self._short = self._copied = self._packed = self._unused_characters = 0
        self._longest, self._gave_up = "", False

    def take(self, count: int) -> list[Sample]:
        """The first `count` samples, or all if there are fewer."""
        for name, tokens in islice(self._rounds, max(0, count - len(self._samples))):
            self._samples.append(Sample(len(self._samples), name, tokens))
        return self._samples[:count]

    def _draw(self) -> Iterator[tuple[str, Tokens]]:
        unfinished = []
        for name, first, spans in self._first_spans():
            unfinished.append((name, spans))
            yield name, first
        while unfinished:
            earlier, unfinished = unfinished, []
            for name, spans in earlier:
                if (tokens := self._next_new(spans)) is not None:
                    unfinished.append((name, spans))
                    yield name, tokens

    def _first_spans(self) -> Iterator[tuple[str, Tokens, Iterator[Tokens]]]:
        pack, packed = _Pack(), set[bytes]()
        for document in self.documents:
            short_texts: list[str] = []
            yield from self._begin(document, short_texts)
            if short_texts and not self.pack:
                self._short += 1
                self._unused_characters += sum(map(len, short_texts))
                self._longest = max(self._longest, *short_texts, key=len)
            elif short_texts and (text := "".join(short_texts).strip()):
                if (digest := hashlib.sha256(text.encode()).digest()) in packed:
                    self._copied += 1
                else:
                    packed.add(digest)
                    self._packed += 1
                    pack.add(document.name, short_texts)
                    if pack.fills(self.span, self.encode):
                        yield from self._begin(pack.document(), [])
                        pack = _Pack()
            if self._unused_characters > MAX_UNUSED_CHARACTERS or self._short + self._copied >= MAX_UNUSED_DOCUMENTS:
                self._gave_up = True
                break
        self._longest = max(self._longest, "".join(pack.pieces), key=len)

    def _begin(self, document: Document, short_texts: list[str]) -> Iterator[tuple[str, Tokens, Iterator[Tokens]]]:
        """The document's first span and its later ones, unless it is a copy or has only `short_texts`."""
        spans = self._spans(document, short_texts)
        if (first := next(spans, None)) is None:
            return
        short_texts.clear()
        is_new = self._copies.is_new(self.used[document.name])
        if is_new and (new := self._next_new(chain([first], spans))) is not None:
            yield document.name, new, spans
        else:
            self._copied += 1
            self._unused_characters += len(self.texts.pop((document.name, self.used.pop(document.name).start)))

    def _next_new(self, spans: Iterator[Tokens]) -> Tokens | None:
        for tokens in islice(spans, 1 + MAX_REPEATED_TOKENS // self.span):
            if (digest := _hash(tokens)) not in self.hashes:
                self.hashes.add(digest)
                return tokens
        return None

    def _spans(self, document: Document, short_texts: list[str]) -> Iterator[Tokens]:
        """Reads again, twice as far, whenever it needs more. So no file stays open between two spans."""
        start, given, size = document.start, 0, 0
        while True:
            size = max((given + self.span + MARGIN) * CHARACTERS_PER_TOKEN, 2 * size)
            for stretch in self.stretches(document.part(start, document.stop), size):
                start, given = stretch.start, given if stretch.start == start else 0
                # A token is at least a byte, so some texts are plainly too short to be worth tokenizing.
                ids = self.encode(stretch.text) if len(stretch.text.encode()) + 1 >= self.span else []
                tokens = np.array(ids if stretch.ended else ids[:-MARGIN], dtype=np.int64)
                if len(tokens) >= given + self.span or not stretch.ended:
                    break
                short_texts.append(stretch.text)
            else:
                return
            del ids
            while given + self.span <= len(tokens):
                self.used.setdefault(document.name, document.part(start, document.stop))
                self.texts[document.name, start] = stretch.text
                given += self.span
                yield tokens[given - self.span : given].copy()
            if stretch.ended:
                start, given, size = start + len(stretch.text), 0, 0

    def report(self, count: int) -> str:
        """What `take(count)` read, in a few sentences."""
        samples = self.take(count)
        names = list(dict.fromkeys(sample.document for sample in samples))
        counts = [f"{len(names):,} used", f"{self._packed:,} packed" if self.pack else f"{self._short:,} too short"]
        counts += [f"{self._copied:,} left out as copies"] if self._copied else []
        report = f"{len(samples)} x {self.span:,} tokens. Documents: {', '.join(counts)}."
        if len(names) <= MAX_NAMED_DOCUMENTS:
            report += f" Used: {', '.join(names)}."
        if len(samples) < count:
            reason = "Reading stopped there" if self._gave_up else "The corpus holds no more"
            report += f" {reason}; {count} were asked for."
        return report

    def shortfall(self) -> str | None:
        """Why there is no sample, if the reason is that the documents are too short."""
        tokens = len(self.encode(self._longest))
        if self._packed:
            return (
                f"Even packed together, the {self._packed:,} documents have {tokens:,} tokens, not {self.span:,}. "
                "Use a shorter length, or more text."
            )
        if not self._short:
            return None
        which = f"first {self._short:,}" if self._gave_up else f"{self._short:,}"
        return (
            f"No document reaches {self.span:,} tokens: the longest of the {which} has {tokens:,}. "
            "Use a shorter length or longer documents, or join short documents with --pack."
        )
