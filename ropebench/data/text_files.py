"""From a file to its bytes and its text: decompressed, decoded, and read only as far as needed."""

import bz2
import codecs
import csv
import gzip
import io
import lzma
import os
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Any, Self

from ropebench.errors import UsageError, require

PIECE = 1 << 16
# How many compressions and archives may lie around one file.
MAX_LAYERS = 8

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
READ_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile, csv.Error)


class _PyArrowStream(io.RawIOBase):
    """Decompression by pyarrow, which seeks forward by reading, as a tar file needs."""

    def __init__(self, codec: str, stream: IO[bytes]) -> None:
        self.stream, self.position = require("pyarrow", f"Reading {codec}").CompressedInputStream(stream, codec), 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self.position += (count := self.stream.readinto(buffer))
        return count

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        target = offset + (self.position if whence == os.SEEK_CUR else 0)
        if whence == os.SEEK_END or target < self.position:
            raise OSError("its format cannot be read while it is compressed. Decompress it first")
        while self.position < target and self.read(min(PIECE, target - self.position)):
            pass
        return self.position


# By the bytes that each format starts with.
DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P\x90)": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
    rb"\x28\xb5\x2f\xfd|\x50\x2a\x4d\x18": lambda stream: io.BufferedReader(_PyArrowStream("zstd", stream)),
    rb"\x04\x22\x4d\x18": lambda stream: io.BufferedReader(_PyArrowStream("lz4", stream)),
}
COMPRESSED_SUFFIXES = re.compile(r"(\.(gz|gzip|bz2|xz|zst|zstd|lz4))+$")


class NotText(UsageError):
    """A file of a kind that holds no documents. Among other files it is left out, with a message."""


@dataclass(frozen=True)
class File:
    """A file on disk or in an archive. It can be opened again and again, so no reader has to keep it open."""

    path: str
    """For messages."""
    opener: Callable[[], AbstractContextManager[IO[bytes]]]
    encoding: str | None = None
    layers: int = 0
    """The compressions and archives that `opener` undoes. With none, `path` is on disk."""

    @classmethod
    def at(cls, path: Path, encoding: str | None = None) -> Self:
        if os.path.exists(path) and not (path.is_file() or path.is_dir()):  # noqa: PTH110 - Path.exists can raise.
            raise UsageError(f"{path} is a pipe or a device, which can be read only once. Save it as a file.")
        return cls(str(path), lambda: path.open("rb"), encoding)

    @property
    def suffix(self) -> str:
        """In lower case, and without that of a compression."""
        return PurePosixPath(COMPRESSED_SUFFIXES.sub("", self.path.lower())).suffix

    def inner(self, path: str, opener: Callable[[], AbstractContextManager[IO[bytes]]]) -> Self:
        if self.layers == MAX_LAYERS:
            raise UsageError(f"{path} lies within more than {MAX_LAYERS} archives or compressions. Unpack it.")
        return replace(self, path=path, opener=opener, layers=self.layers + 1)

    def decompressed(self) -> Self:
        head = self.head()
        for signature, decompress in DECOMPRESSORS.items():
            if re.match(signature, head):
                return self.inner(self.path, partial(self._open_through, decompress)).decompressed()
        return self

    @contextmanager
    def _open_through(self, decompress: Callable[[IO[bytes]], Any]) -> Iterator[IO[bytes]]:
        with self.opener() as packed, decompress(packed) as stream:
            yield stream

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        try:
            with self.opener() as stream:
                yield stream
        except READ_ERRORS as error:
            raise UsageError(f"Cannot read {self.path}: {getattr(error, 'strerror', None) or error}.") from error

    def head(self, size: int = 512) -> bytes:
        with self.open() as stream:
            return stream.read(size)

    @contextmanager
    def open_text(self, errors: str = "strict") -> Iterator[IO[str]]:
        """With no byte order mark, and with every line ending as a newline."""
        head = self.head()
        marked = next((name for mark, name in BYTE_ORDER_MARKS.items() if head.startswith(mark)), None)
        encoding = marked or self.encoding or "UTF-8"
        try:
            with self.open() as stream, io.TextIOWrapper(stream, encoding, errors) as text:
                yield text
        except UnicodeError as error:
            raise UsageError(
                f"{self.path} is not valid {encoding.removesuffix('-sig')}: {_describe(error)}. Repair it, or "
                "if it is in another encoding, name that with --encoding, such as cp1252, gbk or utf-16-le."
            ) from error

    def text_head(self) -> str:
        """The first PIECE characters, by which to tell the format. A binary file is refused."""
        with self.open_text(errors="replace") as text:
            head = text.read(PIECE)
        if head.startswith(("%PDF-", "%!PS")):
            raise NotText(f"{self.path} is a PDF or PostScript file. Extract its text first, as pdftotext does.")
        if "\0" in head:
            raise NotText(f"{self.path} is binary: it holds a NUL byte. If it is UTF-16, give --encoding utf-16-le.")
        if self.encoding and _garbles_utf8(self.head(PIECE), head):
            raise UsageError(
                f"{self.path} is UTF-8, which --encoding {self.encoding} would garble. "
                "Leave the option out, and convert any files that need it to UTF-8."
            )
        return head

    def pieces(self) -> Iterator[str]:
        with self.open_text() as text:
            while piece := text.read(PIECE):
                yield piece


def _garbles_utf8(data: bytes, decoded: str) -> bool:
    """Whether bytes that are valid UTF-8, and more than ASCII, were decoded as something else."""
    try:
        text = codecs.getincrementaldecoder("utf-8-sig")().decode(data)
    except UnicodeDecodeError:
        return False
    return not text.isascii() and "\0" not in text and not set(text) - {"\r"} <= set(decoded)


def _describe(error: UnicodeError) -> str:
    if not isinstance(error, UnicodeDecodeError):
        return str(error)
    if error.reason in ("unexpected end of data", "truncated data"):
        return "it is cut short within a character"
    before = error.object[: error.start][-30:].decode(error.encoding, "ignore")
    return f"it has the byte {error.object[error.start]:#04x} " + (f"after {before!r}" if before else "at its start")


def check_encoding(encoding: str | None) -> None:
    try:
        io.TextIOWrapper(io.BytesIO(), "utf-8" if encoding is None else encoding)
    except (LookupError, ValueError) as error:
        raise UsageError(f"--encoding {encoding} is unknown. Give a name such as cp1252, gbk or shift_jis.") from error


def read_text(path: str | Path, encoding: str | None = None) -> Iterator[str]:
    """A file's text, in pieces."""
    check_encoding(encoding)
    file = File.at(expand_home(path), encoding).decompressed()
    file.text_head()
    return file.pieces()


def expand_home(path: str | Path) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 - Path.expanduser raises for a name such as ~draft.txt.
