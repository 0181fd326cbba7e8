"""Which text a model trains on, and which is kept from it for sweeps."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ropebench.data import sources
from ropebench.data.document import Document
from ropebench.data.samples import Encode, Sample, draw_samples
from ropebench.data.sources import Corpus
from ropebench.errors import UsageError

MAX_CHARACTERS = 1 << 30
HELD_OUT_EVERY = 8

# The contents of a checkpoint's training.json, or of a search's best.json.
Record = Mapping[str, Any]


def split_corpus(corpus: Corpus, earlier: dict[str, int]) -> tuple[list[str], dict[str, int]]:
    """The text to train on, in pieces, and how many opening characters of each document that is (-1 for all).

    The default corpus has its fixed split. Of another, every eighth document is held out, from the first;
    a lone document keeps its last eighth back. `earlier` is what the model has been trained on already.
    """
    if corpus.is_default:
        kept = (document for document in corpus.documents() if document.name not in sources.HELD_OUT)
        return [piece for document in kept for piece in document.pieces()], earlier
    texts: dict[str, list[str]] = {}
    size = 0
    for document in corpus.documents():
        pieces = texts.setdefault(document.identity, [])
        for piece in document.pieces():
            size += len(piece)
            if size > MAX_CHARACTERS:
                raise UsageError(f"Training reads at most {MAX_CHARACTERS:,} characters. Give a part of the corpus.")
            pieces.append(piece)
    if len(texts) == 1:
        ((identity, pieces),) = texts.items()
        cut = size - size // HELD_OUT_EVERY
        text = "".join(pieces)[:cut]
        return [text[start : start + (1 << 16)] for start in range(0, cut, 1 << 16)], {identity: cut} | earlier
    trained = [identity for index, identity in enumerate(texts) if index % HELD_OUT_EVERY]
    return [piece for identity in trained for piece in texts[identity]], earlier | dict.fromkeys(trained, -1)


def searched_text(records: Sequence[Record]) -> dict[str, int]:
    """For each document that a search read, the first character that it did."""
    found = [record.get("searched_on", {}) for record in records]
    if not all(isinstance(starts, dict) and all(isinstance(n, int) for n in starts.values()) for starts in found):
        raise UsageError("A table's searched_on is damaged. Repeat the search to write it again.")
    return dict(sorted((pair for starts in found for pair in starts.items()), reverse=True))


def unseen(corpus: Corpus, records: Sequence[Record]) -> Iterator[Document]:
    """The parts of the documents that none of the records says were trained or searched on."""
    trained = {identity: end for record in records for identity, end in record.get("trained_on", {}).items()}
    searched = searched_text(records)
    for document in corpus.documents():
        if corpus.is_default and document.name not in sources.HELD_OUT:
            continue
        start = trained.get(document.identity, 0) if trained else 0
        stop = searched.get(document.identity) if searched else None
        if start >= 0 and (stop is None or stop > start):
            yield document.part(start, stop)


def held_out_samples(
    corpus: Corpus, encode: Encode, span: int, count: int, records: Sequence[Record] = ()
) -> tuple[list[Sample], str]:
    """Up to `count` samples, and a sentence on what was read. A larger count gives the same first ones."""
    samples, report = draw_samples(unseen(corpus, records), encode, span, count)
    return samples, report + (" Any text that a table was searched on is left out." if searched_text(records) else "")
