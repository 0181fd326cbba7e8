"""Which text a model trains on, how that is recorded, and how sweeps keep clear of it.

training.json and best.json say in two ways what was read:

- `trained_on` and `searched_on` name documents by a hash of their opening. The first gives how many characters were
  trained on (-1 for all), and the second the character from which a search read.
- `fingerprints` holds `windows`, which find the same text wherever else it lies. In best.json its own `searched_on`
  replaces the other, whose short openings cannot tell apart documents that share a header.
"""

import hashlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from inspect import ismethod
from itertools import chain
from typing import Any, Self

from ropebench.data import fingerprints, sources
from ropebench.data.samples import OPENING, Document, Encode, Sample, Sampler, Stretch, whole
from ropebench.data.sources import Corpus
from ropebench.data.text_files import PIECE
from ropebench.errors import UsageError

MAX_CHARACTERS = 1 << 30
HELD_OUT_EVERY = 8
# Where only a part of a corpus is needed, it is spread over at least this many documents.
MIN_DOCUMENTS = 8
# At eight characters of JSON each, these make 4 MB and 32 kB.
TRAINING_FINGERPRINTS, SEARCH_FINGERPRINTS = 1 << 19, 1 << 12
# A shared passage up to this long is taken for a quotation or a licence notice, if it is a small part of a span.
MAX_TOLERATED_BYTES = 2048
ALL = -1
MAX_DRAWS = 8
LEFT_OUT = "Text that was trained or searched on is left out."

# The contents of a checkpoint's training.json, or of a search's best.json.
Record = Mapping[str, Any]


def split_corpus(
    corpus: Corpus, parent: Record, *, held_out_every: int = HELD_OUT_EVERY, enough: int | None = None
) -> tuple[list[str], dict[str, Any]]:
    """The text to train on, in pieces, and what training.json notes of it and of the text that `parent` read.

    The default corpus has its fixed split. Of another, every eighth document is held out, from the first, and a lone
    document keeps its last eighth back. Reading stops at about `enough` characters to train on, if that is given.
    """
    seen = Seen.of([parent])
    if corpus.is_default:
        pieces = [piece for document in sources.default_training_documents() for piece in document.pieces()]
        texts, extents = list[str](), dict[str, int]()
    else:
        pieces, texts, extents = _split_documents(corpus, held_out_every, enough)
    windows = fingerprints.merge([*seen.windows, fingerprints.fingerprint(texts, TRAINING_FINGERPRINTS)])
    record: dict[str, Any] = {"trained_on": _furthest([seen.trained, extents])}
    if windows or seen.default_corpus:
        record["fingerprints"] = {"windows": windows, "default_corpus": seen.default_corpus or corpus.is_default}
    return pieces, record


def _split_documents(corpus: Corpus, every: int, enough: int | None) -> tuple[list[str], list[str], dict[str, int]]:
    """The pieces to train on, the distinct texts that they make, and the extents of the long ones."""
    copies: dict[bytes, list[list[str]]] = {}
    size = trained_size = 0
    for document in corpus.documents():
        pieces, digest = [], hashlib.sha256()
        for piece in document.part(0, enough and -(-enough // MIN_DOCUMENTS)).pieces():
            if (size := size + len(piece)) > MAX_CHARACTERS:
                raise UsageError(f"Training reads at most {MAX_CHARACTERS:,} characters. Give a part of the corpus.")
            pieces.append(piece)
            digest.update(piece.encode())
        if digest.digest() not in copies and len(copies) % every:
            trained_size += sum(map(len, pieces))
        copies.setdefault(digest.digest(), []).append(pieces)
        if enough and (trained_size >= enough or size >= MIN_DOCUMENTS * enough):
            break

    def identity(text: str) -> str:
        return Document("", lambda: [text]).identities[1]

    if len(copies) == 1:
        text = next(corpus.documents()).opening(max(OPENING, 2 * enough) if enough else MAX_CHARACTERS)
        kept = text[: len(text) - len(text) // every][:enough]
        return [kept[at : at + PIECE] for at in range(0, len(kept), PIECE)], [kept], {identity(text): len(kept)}
    trained = [group for index, group in enumerate(copies.values()) if index % every]
    texts = ["".join(group[0]) for group in trained]
    # An extent lets a sweep pass over a long document without hashing it. Of equal openings, the shortest is kept.
    long = sorted((text for text in texts if len(text) >= OPENING), key=len, reverse=True)
    pieces = [piece for group in trained for copy in group for piece in copy]
    return pieces, texts, {identity(text): len(text) for text in long}


def search_record(parts: Sequence[Document], texts: Sequence[str], records: Sequence[Record]) -> dict[str, Any]:
    """What best.json notes of the `parts` set aside for a search, the `texts` that it read, and earlier searches."""
    searches = [record for record in records if "searched_on" in record]
    seen = Seen.of(searches)
    short, long = ({part.identities[which]: part.start for part in parts} for which in (0, 1))
    record: dict[str, Any] = {"searched_on": _earliest([short, *(search["searched_on"] for search in searches)])}
    if windows := fingerprints.merge([*seen.windows, fingerprints.fingerprint(texts, SEARCH_FINGERPRINTS)]):
        record["fingerprints"] = {"windows": windows, "searched_on": _earliest([long, seen.searched])}
        record["fingerprints"]["default_corpus"] = seen.default_corpus or not parts
    return record


def _furthest(extents: Iterable[Mapping[str, int]]) -> dict[str, int]:
    pairs = (pair for each in extents for pair in each.items())
    return dict(sorted(pairs, key=lambda pair: (pair[1] == ALL, pair[1])))


def _earliest(starts: Iterable[Mapping[str, int]]) -> dict[str, int]:
    return dict(sorted((pair for each in starts for pair in each.items()), reverse=True))


@cache
def _default_corpus_windows() -> dict[str, str]:
    texts = [piece for document in sources.default_training_documents() for piece in document.pieces()]
    return fingerprints.fingerprint(texts, TRAINING_FINGERPRINTS)


@dataclass(frozen=True)
class Seen:
    """All that some records say was trained or searched on."""

    trained: dict[str, int]
    searched: dict[str, int]
    windows: list[dict[str, str]]
    default_corpus: bool
    """Whether that includes the default corpus's training text. It is at hand, so no record lists it."""

    @classmethod
    def of(cls, records: Sequence[Record]) -> Self:
        def checked(holder: Record, key: str, kind: type) -> dict[str, Any]:
            content = holder.get(key, {})
            if not isinstance(content, dict) or not all(isinstance(value, kind) for value in content.values()):
                raise _damaged(key)
            return content

        prints = [checked(record, "fingerprints", object) for record in records]
        trained = _furthest(checked(record, "trained_on", int) for record in records)
        searched = _earliest(
            checked(record, "searched_on", int) and checked(own or record, "searched_on", int)
            for record, own in zip(records, prints, strict=True)
        )
        default_corpus = any(own.get("default_corpus") for own in prints) or any(
            record.get("corpus") == sources.NAME or record.get("searched_on") == {} for record in records
        )
        windows = [checked(own, "windows", str) for own in prints if own]
        if not all(map(fingerprints.is_valid, windows)):
            raise _damaged("fingerprints")
        return cls(trained, searched, windows, default_corpus)


def _damaged(key: str) -> UsageError:
    return UsageError(f"The {key} of a training.json or best.json is damaged. Restore the file, or repeat its command.")


@dataclass
class Unseen:
    """The text of a corpus that was not trained or searched on."""

    corpus: Corpus
    seen: Seen
    span: int
    left_out: bool = False
    """Whether any other text has been met."""

    @cached_property
    def _index(self) -> fingerprints.Index | None:
        elsewhere = self.seen.default_corpus and not self.corpus.is_default
        return fingerprints.Index.of([*self.seen.windows, *([_default_corpus_windows()] if elsewhere else [])])

    def documents(self) -> Iterator[Document]:
        """Without the parts that a record names outright."""
        trained, searched = self.seen.trained, self.seen.searched
        for document in self.corpus.documents():
            if self.corpus.is_default and document.name not in sources.HELD_OUT:
                continue
            identities = document.identities if trained or searched else ()
            extents = [trained[identity] for identity in identities if identity in trained]
            stop = min((searched[identity] for identity in identities if identity in searched), default=None)
            start = max(extents, default=0)
            self.left_out |= bool(extents) or stop is not None
            if ALL not in extents and (stop is None or stop > start):
                yield document.part(start, stop)

    def stretches(self, document: Document, characters: int) -> Iterator[Stretch]:
        """What lies between a document's known passages, up to the first stretch of more than `characters`."""
        if self._index is None:
            yield from (stretch for stretch in whole(document, characters) if stretch.text or not document.start)
            return
        # A token is about four bytes, so a passage counts from an eighth of a span, or a quarter of its document.
        shortest = min(self.span // 2, len(document.part(0, None).opening(4 * MAX_TOLERATED_BYTES)) // 4)
        start, text, in_passage, wanted = document.start, "", False, characters
        for piece in chain(document.pieces(), [None]):
            final, text = piece is None, text + (piece or "")
            if not final and len(text) < wanted:
                continue
            scan, begin = self._index.scan(text, shortest, in_passage, final), 0
            for first, stop in scan.passages:
                self.left_out = True
                if first > begin:
                    yield Stretch(
                        start + begin, text[begin : min(first, begin + characters)], first - begin < characters
                    )
                    if first - begin >= characters:
                        return
                begin = stop
            if scan.settled - begin >= characters or (final and begin < len(text)):
                yield Stretch(start + begin, text[begin : begin + characters], scan.settled - begin < characters)
                return
            start, text, in_passage = start + begin, text[begin:], scan.in_passage
            wanted = max(characters, 2 * len(text))

    def sampler(self, encode: Encode) -> Sampler:
        return Sampler(self.documents(), encode, self.span, self.corpus.pack, self.stretches)

    def take(self, sampler: Sampler, count: int) -> list[Sample]:
        """At least one sample, or an error that says why there is none."""
        if samples := sampler.take(count):
            return samples
        if shortfall := sampler.shortfall():
            cause = "Too little of the corpus was not trained or searched on. " if self.left_out else ""
            raise UsageError(cause + shortfall)
        if self.left_out:
            raise UsageError("The corpus has no document that was not trained or searched on. Give another --corpus.")
        raise UsageError(f"{self.corpus.name} holds no text.")


def unseen(corpus: Corpus, records: Sequence[Record]) -> Iterator[Document]:
    return Unseen(corpus, Seen.of(records), 0).documents()


@dataclass(frozen=True)
class _Draw:
    """A sampler that is kept between calls. It holds `encode` weakly, since that may hold a model's weights."""

    encode: Callable[[], Encode | None]
    unseen: Unseen
    sampler: Sampler

    @classmethod
    def begin(cls, unseen: Unseen, encode: Encode) -> Self:
        reference: Callable[[], Any] = weakref.WeakMethod(encode) if ismethod(encode) else weakref.ref(encode)
        return cls(reference, unseen, unseen.sampler(lambda text: reference()(text)))

    def serves(self, encode: Encode, span: int, seen: Seen) -> bool:
        return self.encode() == encode and self.unseen.span == span and self.unseen.seen == seen


def held_out_samples(
    corpus: Corpus, encode: Encode, span: int, count: int, records: Sequence[Record] = ()
) -> tuple[list[Sample], str]:
    """Up to `count` samples, and a few sentences on what was read. A larger count gives the same first ones."""
    seen = Seen.of(records)
    draw = next((draw for draw in corpus.draws if draw.serves(encode, span, seen)), None)
    # A sampler that fails or is interrupted cannot go on, so it is put back only afterwards.
    corpus.draws[:] = [other for other in corpus.draws[-MAX_DRAWS:] if other is not draw and other.encode()]
    draw = draw or _Draw.begin(Unseen(corpus, seen, span), encode)
    samples = draw.unseen.take(draw.sampler, count)
    corpus.draws.append(draw)
    return samples, draw.sampler.report(count) + (f" {LEFT_OUT}" if draw.unseen.left_out else "")
