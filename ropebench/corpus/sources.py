"""A corpus by name or path."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ropebench.corpus import sympy_source
from ropebench.corpus.document import Document


@dataclass(frozen=True)
class Corpus:
    name: str
    documents: Callable[[], Iterator[Document]]


def open_corpus(source: str | None, field: str = "text") -> Corpus:
    return Corpus(sympy_source.NAME, sympy_source.documents)
