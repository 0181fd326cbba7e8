"""Text files as people save them, read from the start and only as far as needed."""

import gzip
import io
import math
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from charset_normalizer import from_bytes

from ropebench.errors import UsageError

# The first of these that fits is taken. Judging by how the text looks would misread some valid UTF-8.
ENCODINGS = ["utf_8", "utf_32", "utf_16", "cp1252"]
HEAD_BYTES = 1 << 20
PIECE = 1 << 16


class NotText(UsageError):
    pass


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """The file, gzipped or not, with no BOM and with every line ending as a newline."""
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            head = file.read(HEAD_BYTES)
            end = len(head)
            while end > 0 and head[end - 1] >= 0x80:  # Never judge by a character that was cut in two.
                end -= 4
            matches = from_bytes(
                head[: max(end, 0)], cp_isolation=ENCODINGS, threshold=math.inf, preemptive_behaviour=False
            )
            match = min(matches, key=lambda match: ENCODINGS.index(match.encoding), default=None)
            if match is None or "\0" in str(match):
                raise NotText(f"{path} is binary, or text in none of UTF-8, UTF-16 with a BOM, and Windows-1252.")
            file.seek(0)
            yield io.TextIOWrapper(file, "utf-8-sig" if match.encoding == "utf_8" else match.encoding)
    except UnicodeDecodeError as error:
        raise UsageError(
            f"{path} starts as {error.encoding} text, but is cut short or changes later. Save it as UTF-8."
        ) from error
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from error


def read_text(path: Path) -> Iterator[str]:
    with open_text(path) as file:
        while piece := file.read(PIECE):
            yield piece
