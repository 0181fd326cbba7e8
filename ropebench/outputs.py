"""The one rule for output folders: a command replaces only what ropebench wrote there for the same job."""

import hashlib
import os
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from attrs import field

from ropebench import files
from ropebench.errors import UsageError
from ropebench.files import read_record, record, write_json

MANIFEST = ".ropebench.json"

Recognise = Callable[[Path], bool]


@record
class _Written:
    job: str
    sha256: str | None = None
    """None while the job may be writing the file."""


@record
class _Manifest:
    files: dict[str, _Written] = field(factory=dict)


def folder_option(out: str | Path | None) -> Path | None:
    """`--out`, whose `~` a shell leaves alone after an equals sign."""
    return None if out is None else Path(out).expanduser()


def _read(folder: Path) -> _Manifest:
    path = folder / MANIFEST
    return read_record(path, _Manifest, "Delete it.") if path.exists() else _Manifest()


def _hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def check(folder: Path, job: str, names: Collection[str], recognise: Recognise | None = None) -> None:
    """Refuse if any of the files exists and is not this job's. `recognise` knows its files that no manifest lists."""
    listed = _read(folder).files
    for path in (folder / name for name in names if os.path.lexists(folder / name)):
        written, fault = listed.get(path.name), None
        if not path.is_file() or not (written or (recognise and recognise(path))):
            fault = "was not written by this job"
        elif written and written.job != job:
            fault = "holds the results of another job"
        elif written and written.sha256 not in (None, _hash(path)):
            fault = "has been changed since ropebench wrote it"
        if fault:
            raise UsageError(f"{path} {fault}, and would be replaced. Move it away, or choose another folder.")


@contextmanager
def writing(folder: Path, job: str, names: Collection[str], recognise: Recognise | None = None) -> Iterator[None]:
    """Check the files, and list them as this job's. The block may write any of them."""
    check(folder, job, names, recognise)
    write_json(folder / MANIFEST, _Manifest(_read(folder).files | dict.fromkeys(names, _Written(job))))
    try:
        yield
    finally:
        others = {name: written for name, written in _read(folder).files.items() if name not in names}
        ours = {name: _Written(job, _hash(folder / name)) for name in names if (folder / name).is_file()}
        write_json(folder / MANIFEST, _Manifest(others | ours))


@contextmanager
def claim(folder: Path, job: str, names: Collection[str], recognise: Recognise | None = None) -> Iterator[None]:
    """As `writing`, but it also makes the folder and keeps other commands out of it. A refusal leaves no trace."""
    check(folder, job, names, recognise)
    with files.claim(folder), writing(folder, job, names, recognise):
        yield
