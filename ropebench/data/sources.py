"""From what `--corpus` names to its documents: which kind of source it is, and which format each file is in."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ropebench.data import csv_files, folders, records
from ropebench.data.records import DEFAULT_FIELD, NoField, Row
from ropebench.data.samples import Document
from ropebench.data.text_files import PIECE, File, NotText, check_encoding, expand_home
from ropebench.errors import UsageError
from ropebench.terminal import log

Source = str | Path | Sequence[str | Path]

NAME = "sympy"
# Never seen by the tokenizer or in training. Sweeps read only these.
HELD_OUT = ("assumptions", "concrete", "geometry", "logic", "ntheory", "series", "sets", "vector")
SKIPPED_FOLDERS = {"tests", "test-examples", "_antlr"}

# owner/name, with no file extension, and perhaps a config and a split.
HUB_NAME = re.compile(r"\w[\w-]*/[\w-]+(\.\d[\w-]*)*(:[\w.-]+)?(@\w+)?")
MAX_NAMED_SOURCES, MAX_NAMED_SKIPS = 3, 20

MARKUP_SUFFIXES = (".html", ".htm", ".xhtml", ".mhtml", ".xml", ".svg", ".rtf", ".ipynb")
MARKUP_OPENING = re.compile(r"\s*(<!doctype\s|<\?xml\s|<html[\s>]|\{\\rtf\d|WARC/\d)", re.IGNORECASE)
# Prose and source code that may well start with a tag.
TAGGED_SUFFIXES = (".md", ".markdown", ".mdx", ".vue", ".svelte", ".jsx", ".tsx", ".php")
TAG = re.compile(r"<!--|</?[A-Za-z][\w:.-]*(?:\s[^<>]*)?/?>")
# A file that starts with a tag is markup if it ends with one, or has more than one in this many characters.
CHARACTERS_PER_TAG = 500


@dataclass(frozen=True)
class Corpus:
    name: str
    documents: Callable[[], Iterator[Document]]
    """Reads lazily, in path order."""
    pack: bool = False
    """Whether documents that are shorter than a span are joined."""
    draws: list[Any] = field(default_factory=list, compare=False, repr=False)
    """Where `held_out_samples` keeps its place."""

    @property
    def is_default(self) -> bool:
        return self.documents is default_documents


def open_corpus(
    source: Source | None, field: str = DEFAULT_FIELD, encoding: str | None = None, pack: bool = False
) -> Corpus:
    reader = _Reader(field, encoding)
    parts = [_locate(each) for each in _distinct(source)]
    check_encoding(encoding)
    if all(part.kind == "default" for part in parts):
        return Corpus(NAME, default_documents, pack)
    names = [part.name for part in parts]
    if len(parts) == 1:
        return Corpus(names[0], partial(reader.documents, parts[0]), pack)

    def documents() -> Iterator[Document]:
        for index, part in enumerate(parts):
            repeats = names[:index].count(part.name)
            label = f"{part.name} ({repeats + 1})" if repeats else part.name
            for document in reader.documents(part):
                within = document.name.removeprefix(part.path.name) if part.kind == "file" else f"/{document.name}"
                yield replace(document, name=label + within)

    more = [f"{len(names) - MAX_NAMED_SOURCES} more"] if len(names) > MAX_NAMED_SOURCES else []
    return Corpus("+".join(names[:MAX_NAMED_SOURCES] + more), documents, pack)


def read_records(source: Source, encoding: str | None = None) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Each record, after the words for where it lies, such as "qa.jsonl, line 3"."""
    check_encoding(encoding)
    for each in _distinct(source):
        for row in _Reader(DEFAULT_FIELD, encoding).rows(_locate(each)):
            if not isinstance(row.record, Mapping):
                raise UsageError(f'{row.where} is not an object. Each record must look like {{"name": "value"}}.')
            yield row.where, row.record


def default_documents() -> Iterator[Document]:
    """The subpackages of SymPy."""

    def files(package: Path) -> Iterator[str]:
        for parts in sorted(path.relative_to(package).parts for path in package.rglob("*.py")):
            if SKIPPED_FOLDERS.isdisjoint(parts):
                yield package.joinpath(*parts).read_text(encoding="utf-8")

    spec = find_spec("sympy")
    assert spec is not None and spec.origin is not None, "SymPy is a dependency"
    markers = Path(spec.origin).parent.glob("*/__init__.py")
    for package in sorted((marker.parent for marker in markers), key=lambda path: path.name):
        yield Document(package.name, partial(files, package))


def default_training_documents() -> list[Document]:
    return [document for document in default_documents() if document.name not in HELD_OUT]


@dataclass(frozen=True)
class _Part:
    """One source of a corpus."""

    kind: str
    """default, file, folder, glob or data set."""
    name: str
    path: Path
    spec: str = ""
    """What to ask the library `datasets` for."""


def _distinct(source: Source | None) -> list[str]:
    given = [] if source is None else [source] if isinstance(source, str | os.PathLike) else source
    return list(dict.fromkeys(map(str, given)))


def _locate(text: str) -> _Part:
    path, exists = expand_home(text), os.path.exists  # Path.exists raises for a name that is too long.
    if text and exists(path):
        kind = "file" if not path.is_dir() else "data set" if records.is_saved_data_set(path) else "folder"
        return _Part(kind, path.resolve().name, path, str(path))
    if text == NAME:
        return _Part("default", NAME, path)
    if text.startswith("hf:") or (HUB_NAME.fullmatch(text) and not exists(path.parent)):
        spec = text.removeprefix("hf:")
        return _Part("data set", Path(spec).name, path, str(expand_home(spec)) if spec.startswith("~") else spec)
    if folders.is_glob(text) and exists(root := folders.glob_root(path)):
        return _Part("glob", f"{root.resolve().name}/{path.relative_to(root).as_posix()}", path)
    hint = " Give each source its own --corpus." if "," in text else ""
    raise UsageError(f"There is no such file or folder: {text}.{hint} For a Hugging Face data set, write hf:NAME.")


@dataclass
class _Reader:
    text_field: str
    encoding: str | None
    logged: set[str] = field(default_factory=set)

    def documents(self, part: _Part) -> Iterator[Document]:
        if part.kind == "default":
            return default_documents()
        if part.kind == "data set":
            return (self._record_document(split, row) for split, row in records.data_set_rows(part.spec))
        return self._read(part, self._file_documents)

    def rows(self, part: _Part) -> Iterator[Row]:
        def file_rows(name: str, file: File) -> Iterator[Row]:
            if (rows := _rows(file, self.text_field, all_columns=True)) is None:
                raise NotText(f"{file.path} holds no records. Give JSON, JSON Lines, CSV, TSV, Parquet or Arrow.")
            return rows

        if part.kind == "data set":
            return (row for _, row in records.data_set_rows(part.spec))
        return self._read(part, file_rows)

    def _record_document(self, name: str, row: Row) -> Document:
        text = records.record_text(row, self.text_field)
        return Document(f"{name}:{row.number}", lambda: [text])

    def _file_documents(self, name: str, file: File) -> Iterator[Document]:
        if (rows := _rows(file, self.text_field, all_columns=False)) is None:
            if (document := Document(name, file.pieces)).opening(1):
                yield document
            return
        for index, row in enumerate(rows):
            try:
                document = self._record_document(name, row)
            except NoField as error:
                # Beside a corpus, such files are most often its metadata.
                if index == 0 and (file.suffix in (".json", *csv_files.TABLE_SUFFIXES) or next(rows, None) is None):
                    raise NotText(str(error)) from error
                raise
            yield document

    def _read[Item](self, part: _Part, read: Callable[[str, File], Iterator[Item]]) -> Iterator[Item]:
        """What `read` finds in each file. Files that are left out are named once anything else has been found."""
        skipped: list[UsageError] = []

        def among(members: folders.Members, prefix: str) -> Iterator[Item]:
            for name, file in members:
                try:
                    yield from within(prefix + name, file)
                except NotText as reason:
                    skipped.append(reason)

        def within(name: str, file: File) -> Iterator[Item]:
            file = file.decompressed()
            members = folders.archive_members(file, skipped.append)
            return read(name, file) if members is None else among(members, f"{name}/")

        if part.kind == "file":
            items = within(part.path.name, File.at(part.path, self.encoding))
        else:
            walk = folders.glob_members if part.kind == "glob" else folders.folder_members
            items = among(walk(part.path, self.encoding, skipped.append), "")
        found = False
        for item in items:
            found = True
            self._log(skipped)
            yield item
        if found:
            self._log(skipped)
        elif skipped:
            reasons = " ".join(map(str, skipped[:MAX_NAMED_SOURCES]))
            raise UsageError(f"{part.path} has no file to read. {reasons}")
        else:
            empty = f"is empty: it holds no text, and no record with any in the field {self.text_field!r}"
            raise UsageError(f"{part.path} {'matches no text' if part.kind == 'glob' else empty}.")

    def _log(self, skipped: list[UsageError]) -> None:
        """A corpus is read more than once, and each file is named only the first time."""
        for reason in map(str, skipped):
            if reason not in self.logged and len(self.logged) <= MAX_NAMED_SKIPS:
                self.logged.add(reason)
                log(f"Left out: {reason}" if len(self.logged) <= MAX_NAMED_SKIPS else "More files were left out.")
        skipped.clear()


def _rows(file: File, field: str, all_columns: bool) -> Iterator[Row] | None:
    """A file's records, or None if it is plain text. Its content decides, and its name only where that cannot."""
    columnar = (records.PARQUET, records.ARROW_FILE, records.ARROW_STREAM)
    if file.head().startswith(columnar):
        return records.columnar_rows(file, None if all_columns else field)
    head = file.text_head()
    if head.startswith("version https://git-lfs"):
        raise UsageError(f"{file.path} is only a Git LFS pointer. Fetch its content with `git lfs pull`.")
    if file.suffix in MARKUP_SUFFIXES or _is_markup(head, file.suffix):
        raise NotText(f"{file.path} is markup, such as HTML, XML, RTF or a notebook. Extract its text first.")
    if file.suffix in records.JSON_SUFFIXES or records.looks_like_json(head):
        return records.json_rows(file)
    header = csv_files.find_header(head, field)
    if header and (file.suffix in csv_files.TABLE_SUFFIXES or header.is_evident):
        return csv_files.table_rows(file, header, None if all_columns else field)
    if file.suffix in csv_files.TABLE_SUFFIXES and head.strip():
        raise NotText(f"{file.path} has no header. Its first row must name the columns, one of them {field!r}.")
    if file.suffix in records.COLUMNAR_SUFFIXES:
        raise UsageError(f"Cannot read {file.path} as Parquet or Arrow: it starts as neither does.")
    return None


def _is_markup(head: str, suffix: str) -> bool:
    if suffix in TAGGED_SUFFIXES:
        return False
    if MARKUP_OPENING.match(head):
        return True
    if not TAG.match(head.lstrip()) or (len(head) < PIECE and "</" not in head):
        return False
    ends_with_tag = re.search(r"</[\w:.-]+>\Z", head.rstrip()) is not None
    return ends_with_tag or ("</" in head and len(TAG.findall(head)) * CHARACTERS_PER_TAG > len(head))
