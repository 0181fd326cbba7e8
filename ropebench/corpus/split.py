"""Which text a model trains on, and which is kept from it for sweeps."""

import hashlib
from collections.abc import Iterator
from functools import partial
from typing import Any

from ropebench.corpus import sympy_source
from ropebench.corpus.document import Document
from ropebench.corpus.sources import Corpus
from ropebench.errors import UsageError

MAX_CHARACTERS = 1 << 30
HELD_OUT_EVERY = 8
OPENING = 4096


def _identity(document: Document) -> str:
    """A hash of a document's opening, which finds it again under any name or path."""
    return hashlib.sha256(document.opening(OPENING).encode()).hexdigest()[:16]


def split_corpus(corpus: Corpus) -> tuple[list[str], dict[str, int]]:
    """The text to train on, in pieces, and how many opening characters of each document that is (-1 for all).

    The default corpus has its fixed split. Of another, every eighth document is held out, from the first;
    a lone document keeps its last eighth back.
    """
    if corpus.documents is sympy_source.documents:
        kept = (document for document in corpus.documents() if document.name not in sympy_source.HELD_OUT)
        return [piece for document in kept for piece in document.pieces()], {}
    texts: dict[str, list[str]] = {}
    size = 0
    for document in corpus.documents():
        pieces = texts.setdefault(_identity(document), [])
        for piece in document.pieces():
            size += len(piece)
            if size > MAX_CHARACTERS:
                raise UsageError(f"Training reads at most {MAX_CHARACTERS:,} characters. Give a part of the corpus.")
            pieces.append(piece)
    if len(texts) == 1:
        ((identity, pieces),) = texts.items()
        cut = size - size // HELD_OUT_EVERY
        text = "".join(pieces)[:cut]
        return [text[start : start + (1 << 16)] for start in range(0, cut, 1 << 16)], {identity: cut}
    trained = [identity for index, identity in enumerate(texts) if index % HELD_OUT_EVERY]
    return [piece for identity in trained for piece in texts[identity]], dict.fromkeys(trained, -1)


def unseen(corpus: Corpus, training: dict[str, Any]) -> Iterator[Document]:
    """The documents that a sweep may read, given the record of the model's training (empty if there is none)."""
    trained = training.get("trained_on", {})
    for document in corpus.documents():
        if corpus.documents is sympy_source.documents and document.name not in sympy_source.HELD_OUT:
            continue
        seen = trained.get(_identity(document), 0) if trained else 0
        if seen >= 0:
            yield Document(document.name, partial(_after, document, seen))


def _after(document: Document, characters: int) -> Iterator[str]:
    for piece in document.pieces():
        yield piece[characters:]
        characters = max(0, characters - len(piece))
