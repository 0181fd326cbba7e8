"""The files within a folder, a glob or an archive, in path order, without those that are no part of a corpus."""

import glob
import io
import json
import re
import tarfile
import weakref
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice, takewhile
from pathlib import Path, PurePosixPath
from typing import IO, Any

from ropebench.data.text_files import File, NotText
from ropebench.errors import UsageError
from ropebench.outputs import MANIFEST

# Is told why a file or folder was left out.
Skip = Callable[[UsageError], None]
Members = Iterator[tuple[str, File]]

# README.md, LICENSE-MIT and README_zh.md, but not license.py or notice-0001.txt.
ABOUT_THE_CORPUS = re.compile(
    r"(read_?me|(un)?licen[cs]es?|copying|copyright|notice|citation|data(set)?[_-]?(card|sheet|infos?))"
    r"([._-](?!py$|js$|go$|rs$|rb$|ts$)([a-z]{2}([_-][a-z]{2})?|mit|bsd|l?gpl|apache|lesser|cc-by)[\d.-]*)?"
    r"(\.(md|markdown|txt|rst|cff|json|ya?ml))?",
    re.IGNORECASE,
)
# Folders from before the manifest are known by their files: a run, a checkpoint, `decay` and `kernel-bench`.
OUTPUT_MARKS = (
    {"run.json", "cells"},
    {"run.json", ".lock"},
    {"training.json", "curve.csv"},
    {"training.json", ".lock"},
    {"decay.md", "decay.csv"},
    {"attention.md", "attention.csv"},
    {"kernels.json", "kernels.csv"},
)
OUTPUT_NAMES = re.compile(
    r"cells|last-good|(run|best|search|journal|training|config|tokenizer|tokenizer_config)\.json|curve\.csv"
    r"|samples\.jsonl|(summary|verdict|report|recommendation|decay|attention|kernels)\.(csv|md|tex|html|json)"
)
# A tar file has no index, so only this much of it at a time is put in path order.
TAR_BATCH_BYTES = 1 << 24


def _is_hidden(name: str) -> bool:
    return (name.startswith(".") and name not in (".", "..")) or name in ("__MACOSX", "__pycache__")


def _belongs(name: str, path: str, skip: Skip) -> bool:
    parts = PurePosixPath(name).parts
    if not parts or any(map(_is_hidden, parts)):
        return False
    if ABOUT_THE_CORPUS.fullmatch(parts[-1]):
        skip(NotText(f"{path} is a README, a licence or a data set card. To read it, give it its own --corpus."))
        return False
    return True


def _names_in(folder: Path) -> set[str]:
    try:
        return {path.name for path in folder.iterdir()}
    except OSError as error:
        raise UsageError(f"Cannot read {folder}: {error.strerror}.") from error


def _is_output(names: set[str]) -> bool:
    return MANIFEST in names or any(marks <= names for marks in OUTPUT_MARKS)


def _own_files(folder: Path, names: set[str]) -> set[str]:
    """Those that ropebench wrote, in a folder that it may share with the corpus."""
    if not _is_output(names):
        return set()
    listed = (folder / MANIFEST).read_text("utf-8", "replace") if (folder / MANIFEST).is_file() else ""
    return {name for name in names if OUTPUT_NAMES.fullmatch(name) or json.dumps(name) in listed}


def folder_members(root: Path, encoding: str | None, skip: Skip) -> Members:
    def walk(folder: Path, above: tuple[Path, ...]) -> Members:
        names = _names_in(folder)
        if folder != root and _is_output(names):
            skip(NotText(f"{folder} is ropebench's own output."))
            return
        above, own = (*above, folder.resolve()), _own_files(folder, names)
        for path in (folder / name for name in sorted(names) if not _is_hidden(name)):
            if path.name in own:
                skip(NotText(f"{path} is ropebench's own output."))
            elif path.is_dir() and path.resolve() not in above:
                yield from walk(path, above)
            elif path.is_file() and _belongs(path.name, str(path), skip):
                yield path.relative_to(root).as_posix(), File.at(path, encoding)

    return walk(root, ())


def is_glob(text: str) -> bool:
    return re.search(r"[*?]|\[.+\]", text) is not None


def glob_root(pattern: Path) -> Path:
    return Path(*takewhile(lambda part: not is_glob(part), pattern.parts))


def glob_members(pattern: Path, encoding: str | None, skip: Skip) -> Members:
    """Named from the last folder that the pattern spells out. A folder that matches is read whole."""
    root = glob_root(pattern)
    own, is_output, whole = _own_files(root, _names_in(root)), dict[Path, bool](), set[Path]()
    for path in sorted(map(Path, glob.iglob(str(pattern), recursive=True))):  # noqa: PTH207 - It skips hidden files.
        name = path.relative_to(root)
        if not whole.isdisjoint(path.parents):
            continue
        folders = [root / part for part in (name, *name.parents) if part.parts and (root / part).is_dir()]
        is_output |= {folder: _is_output(_names_in(folder)) for folder in folders if folder not in is_output}
        if outputs := [folder for folder in folders if is_output[folder]] or (own & set(name.parts[:1]) and [path]):
            skip(NotText(f"{outputs[-1]} is ropebench's own output."))
        elif path.is_dir():
            whole.add(path)
            yield from (((name / inner).as_posix(), file) for inner, file in folder_members(path, encoding, skip))
        elif path.is_file() and _belongs(name.as_posix(), str(path), skip):
            yield name.as_posix(), File.at(path, encoding)


def archive_members(file: File, skip: Skip) -> Members | None:
    """None if the file is not an archive."""
    head = file.head()
    if head.startswith((b"PK\3\4", b"PK\5\6")):
        members = _zip_members(file)
    elif head[257:265] in (b"ustar\x0000", b"ustar  \0"):
        members = _tar_members(file)
    else:
        return None

    def kept() -> Members:
        counts = Counter[str]()  # An archive can hold two files under one name.
        for name, member in members:
            if _belongs(name, member.path, skip):
                counts[name := PurePosixPath(name).as_posix()] += 1
                yield name if counts[name] == 1 else f"{name} ({counts[name]})", member

    return kept()


@contextmanager
def _zip_errors() -> Iterator[None]:
    """zipfile reports a password, an unknown compression and a bad name with errors of general types."""
    try:
        yield
    except (RuntimeError, ValueError) as error:
        raise zipfile.BadZipFile(error) from error


def _zip_members(file: File) -> Members:
    def open_member(info: zipfile.ZipInfo) -> IO[bytes]:
        with _zip_errors():
            return archive.open(info)

    # Reading the index again for each member would take quadratic time, so it stays open while any member lives.
    with ExitStack() as stack:
        stream = stack.enter_context(file.open())
        with _zip_errors():
            archive = zipfile.ZipFile(stream)
        weakref.finalize(archive, stack.pop_all().close)
    if any(name in ("[Content_Types].xml", "mimetype") or name.endswith("/data.pkl") for name in archive.namelist()):
        raise NotText(f"{file.path} is an office file, an e-book or a model's weights. Export any text in it first.")
    for info in sorted(archive.infolist(), key=lambda info: PurePosixPath(info.filename).parts):
        if not info.filename.endswith("/"):
            yield info.filename, file.inner(f"{file.path}/{info.filename}", partial(open_member, info))


@contextmanager
def _open_tar(file: File) -> Iterator[Iterator[tuple[tarfile.TarInfo, Any]]]:
    with file.open() as stream, tarfile.open(fileobj=stream, mode="r:") as archive:
        yield ((info, archive.extractfile(info)) for info in archive if info.isfile())


def _tar_members(file: File) -> Members:
    """Small members are held in memory, since finding one again means reading the archive from its start."""

    @contextmanager
    def find_again(index: int) -> Iterator[IO[bytes]]:
        with _open_tar(file) as members:
            yield next(islice(members, index, None))[1]

    def in_order() -> Members:
        for name in sorted(batch, key=lambda name: PurePosixPath(name).parts):
            yield name, file.inner(f"{file.path}/{name}", batch.pop(name))

    batch: dict[str, Callable[[], Any]] = {}
    size = 0
    with _open_tar(file) as members:
        for index, (info, content) in enumerate(members):
            small = info.size < TAR_BATCH_BYTES
            batch[info.name] = partial(io.BytesIO, content.read()) if small else partial(find_again, index)
            if (size := size + tarfile.BLOCKSIZE + info.size) >= TAR_BATCH_BYTES:
                yield from in_order()
                size = 0
    yield from in_order()
