"""The default corpus: the Python source of SymPy, which torch installs. One subpackage is one document."""

from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from ropebench.corpus.document import Document

NAME = "sympy"
# Never seen by the tokenizer or in training. Sweeps read only these.
HELD_OUT = ("assumptions", "concrete", "geometry", "logic", "ntheory", "series", "sets", "vector")
SKIPPED_FOLDERS = {"tests", "test-examples", "_antlr"}


def documents() -> Iterator[Document]:
    spec = find_spec("sympy")
    assert spec is not None and spec.origin is not None, "SymPy is a dependency"
    markers = Path(spec.origin).parent.glob("*/__init__.py")
    for package in sorted((marker.parent for marker in markers), key=lambda path: path.name):
        yield Document(package.name, partial(_files, package))


def _files(package: Path) -> Iterator[str]:
    for parts in sorted(path.relative_to(package).parts for path in package.rglob("*.py")):
        if SKIPPED_FOLDERS.isdisjoint(parts):
            yield package.joinpath(*parts).read_text(encoding="utf-8")
