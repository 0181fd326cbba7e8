"""Which text a model trains on, and which is kept from it for sweeps."""

from collections.abc import Iterator, Mapping
from typing import Any

from ropebench.data import sources
from ropebench.data.document import Document
from ropebench.data.sources import Corpus
from ropebench.errors import UsageError

MAX_CHARACTERS = 1 << 30
HELD_OUT_EVERY = 8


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


def unseen(corpus: Corpus, training: dict[str, Any], searched: Mapping[str, int] | None = None) -> Iterator[Document]:
    """The documents that a sweep may read, given the record of the model's training (empty if there is none).

    `searched` gives, for each document that a search read, the character from which it did.
    """
    trained = training.get("trained_on", {})
    for document in corpus.documents():
        if corpus.is_default and document.name not in sources.HELD_OUT:
            continue
        start = trained.get(document.identity, 0) if trained else 0
        stop = searched.get(document.identity) if searched else None
        if start >= 0 and (stop is None or stop > start):
            yield document.part(start, stop)
