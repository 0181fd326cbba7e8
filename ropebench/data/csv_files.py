"""CSV and its relatives, as spreadsheets and scripts save them: finding the delimiter and the header."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from ropebench.data.records import MAX_RECORD_CHARACTERS, Row, find_field
from ropebench.data.text_files import PIECE, File
from ropebench.errors import UsageError

# The keywords of csv.reader.
Dialect = dict[str, Any]

TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".psv")
DIALECTS: tuple[Dialect, ...] = (
    *({"delimiter": delimiter} for delimiter in ",\t;|"),
    *({"delimiter": delimiter, "skipinitialspace": True} for delimiter in ",;"),
    # Tab-separated files often have no quoting, so a cell may start with a quotation mark that never closes.
    {"delimiter": "\t", "quoting": csv.QUOTE_NONE},
)
MAX_TITLE_ROWS, ROWS_COMPARED = 20, 50
MAX_COLUMN_NAME = 200


@dataclass(frozen=True)
class Header:
    """A row that may be a table's header, if the file is in this dialect."""

    dialect: Dialect
    index: int
    names: list[str]
    has_field: bool
    rows_below: int
    regular: bool
    """Whether those rows are all as wide."""

    @property
    def rank(self) -> tuple[int, ...]:
        several = sum(1 for name in self.names if name.strip()) > 1
        unpadded = not all(name.startswith(" ") for name in self.names[1:])
        return self.has_field, several and self.regular, self.regular or several, -self.index, len(self.names), unpadded

    @property
    def is_evident(self) -> bool:
        """Whether the file is a table whatever its name. In prose and code, a space follows a comma."""
        names = self.names[1:] if self.names[:1] == [""] else self.names  # pandas leaves its index unnamed.
        labels = all(re.fullmatch(r"\w([\w .-]{0,30}\w)?", name) and not name.isdigit() for name in names)
        if not (labels and len(self.names) > 1 and self.regular) or "skipinitialspace" in self.dialect:
            return False
        return self.has_field or (self.index == 0 and self.rows_below > 1)


def _cells(lines: Iterable[str], dialect: Dialect) -> Iterator[list[str]]:
    """The rows that are not empty."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))
    rows = csv.reader(lines, strict=True, **dialect)
    return (row for row in rows if any(map(str.strip, row)))


def find_header(head: str, field: str) -> Header | None:
    """The likeliest header in a file's opening: the first row that names the field and is as wide as those below."""
    complete = len(head) < PIECE
    head = head if complete else head[: head.rfind("\n") + 1]
    candidates = []
    for dialect in DIALECTS:
        rows, parses = list[list[str]](), True
        try:
            rows.extend(islice(_cells(io.StringIO(head), dialect), MAX_TITLE_ROWS + ROWS_COMPARED))
        except csv.Error as error:
            parses = not complete and "end of data" in str(error)
        for index, names in enumerate(rows[:MAX_TITLE_ROWS]):
            below = rows[index + 1 :]
            if max(map(len, names)) <= MAX_COLUMN_NAME and (below or index == 0 or not complete):
                regular = parses and all(len(row) == len(names) for row in below)
                has_field = find_field(names, field) is not None
                candidates.append(Header(dialect, index, names, has_field, len(below), regular))
    return max(candidates, key=lambda header: header.rank, default=None)


def table_rows(file: File, header: Header, field: str | None) -> Iterator[Row]:
    """Without those in which `field` is empty, such as a row of totals."""
    key = field and find_field(header.names, field)
    with file.open_text() as text:
        rows = islice(_cells(text, header.dialect), header.index + 1, None)
        for number, cells in enumerate((cells for cells in rows if cells != header.names), 1):
            where, width = f"{file.path}, row {number}", len(header.names)
            if any(map(str.strip, cells[width:])):
                raise UsageError(
                    f"{where} has {len(cells)} cells, and the header has {width}. "
                    f"Put quotation marks around cells that hold {header.dialect['delimiter']!r}."
                )
            record = dict(zip(header.names, cells + [""] * (width - len(cells)), strict=False))
            if not key or record[key]:
                yield Row(number, where, record)
