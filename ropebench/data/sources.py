"""From what `--corpus` names to its documents."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from ropebench.data import records
from ropebench.data.document import Document
from ropebench.data.text_files import NotText, read_text
from ropebench.errors import UsageError
from ropebench.terminal import log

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


RECORD_READERS = dict.fromkeys((".jsonl", ".ndjson", ".json"), records.json_lines) | {".parquet": records.parquet}
# owner/name, with no file extension, and perhaps a config and a split.
HUB_NAME = re.compile(r"\w[\w-]*/[\w-]+(\.\d[\w-]*)*(:[\w.-]+)?(@\w+)?")


@dataclass(frozen=True)
class Corpus:
    name: str
    documents: Callable[[], Iterator[Document]]
    """Reads lazily, in path order."""

    @property
    def is_default(self) -> bool:
        return self.documents is documents


def open_corpus(source: str | Path | None, field: str = "text") -> Corpus:
    if source is None:
        return Corpus(NAME, documents)
    text, path = str(source), Path(source).expanduser()
    if text and path.exists():
        name = path.resolve().name
        if path.is_dir() and records.is_saved_data_set(path):
            return Corpus(name, partial(records.data_set, str(path), field))
        return Corpus(name, partial(_documents, path, field))
    if text == NAME:
        return open_corpus(None)
    if text.startswith("hf:") or (HUB_NAME.fullmatch(text) and not path.parent.exists()):
        spec = text.removeprefix("hf:")
        return Corpus(Path(spec).name, partial(records.data_set, spec, field))
    raise UsageError(f"--corpus {text}: there is no such file or folder. For a Hugging Face data set, write hf:NAME.")


def _documents(root: Path, field: str) -> Iterator[Document]:
    found = False
    for document in _folder(root, root, field) if root.is_dir() else _file(root, root.name, field):
        found = True
        yield document
    if not found:
        raise UsageError(f"{root} is empty: it holds no text.")


def _folder(folder: Path, root: Path, field: str, above: tuple[Path, ...] = ()) -> Iterator[Document]:
    for path in sorted(
        (path for path in folder.iterdir() if not path.name.startswith(".")), key=lambda path: path.name
    ):
        if path.is_dir() and path.resolve() not in (*above, folder.resolve()):
            yield from _folder(path, root, field, (*above, folder.resolve()))
        elif path.is_file():
            try:
                yield from _file(path, path.relative_to(root).as_posix(), field)
            except NotText as reason:
                log(f"Skipped: {reason}")


def _file(path: Path, name: str, field: str) -> Iterator[Document]:
    if reader := RECORD_READERS.get(Path(path.name.lower().removesuffix(".gz")).suffix):
        yield from reader(path, name, field)
    elif (document := Document(name, partial(read_text, path))).opening(1):
        yield document
