"""Records and their text, streamed from JSON, Parquet, Arrow and Hugging Face data sets."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from ropebench.data.text_files import PIECE, File, NotText
from ropebench.errors import UsageError, require

DEFAULT_FIELD = "text"
# Where a chat keeps its turns, and where a turn or a part of one keeps its text.
CHAT_FIELDS = ("messages", "conversations", "conversation")
TURN_FIELDS = ("content", "value", "text")
MAX_RECORD_CHARACTERS = 1 << 28


@dataclass(frozen=True)
class Row:
    number: int
    """Rises through a file. In JSON Lines it is the line's."""
    where: str
    record: object


class NoField(UsageError):
    pass


def find_field(keys: Iterable[str], *names: str) -> str | None:
    """The first of `names` that a record has, in any letter case, as the record spells it."""
    known = list(keys)
    for name in names:
        matches = [name] if name in known else [key for key in known if key.strip().lower() == name.strip().lower()]
        if len(matches) == 1:
            return matches[0]
    return None


def _text_field(keys: Iterable[str], field: str, where: str) -> str:
    known = list(keys)
    if (key := find_field(known, field, *(CHAT_FIELDS if field == DEFAULT_FIELD else ()))) is None:
        choices = ", ".join(name[:40] for name in known[:20])
        raise NoField(f"{where} has no field {field!r}. Choose one with --field: {choices}.")
    return key


def record_text(row: Row, field: str) -> str:
    """The text in a record's field. That of a chat is its turns, with a blank line between them."""
    key, value = field, row.record
    if isinstance(value, Mapping):
        key = _text_field(value, field, row.where)
        value = value[key]
    elif not isinstance(value, str):
        raise NoField(f"{row.where} is not an object. Each record must look like {json.dumps({field: '...'})}.")
    is_chat = find_field([key], *CHAT_FIELDS) is not None
    if is_chat and isinstance(value, str) and re.match(r"\[\s*\{", value):
        try:  # A table's cell can hold a chat only as JSON.
            value = json.loads(value)
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{row.where}: the chat in the field {key!r} is not valid JSON.") from error
    if isinstance(value, list) and (is_chat or all(isinstance(turn, Mapping) for turn in value)):
        value = _join_turns(value)
    if not isinstance(value, str | None):
        raise UsageError(
            f"{row.where}: the field {key!r} holds {type(value).__name__}, not text. Choose another --field."
        )
    # JSON can spell half of a surrogate pair, which no tokenizer takes.
    return (value or "").encode(errors="replace").decode()


def _join_turns(turns: list[object]) -> str | list[object]:
    """Or the list itself, if it is not a chat."""

    def content(item: object) -> object:
        return item.get(find_field(item, *TURN_FIELDS)) if isinstance(item, Mapping) else item

    # A turn's content may be a list of parts. Parts that are images, and turns that only call a tool, have no text.
    parts = [part for turn in map(content, turns) for part in (map(content, turn) if type(turn) is list else [turn])]
    texts = [part for part in parts if isinstance(part, str)]
    if turns and not (texts and all(isinstance(part, str | None) for part in parts)):
        return turns
    return "\n\n".join(filter(None, texts))


# JSON: one value a line, pretty-printed values, or an array of them.

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson", ".jsonlines", ".ldjson")
# Files that were joined with `cat` keep their byte order marks.
BETWEEN_RECORDS = re.compile(r"[\s,\ufeff]*")
_decoder = json.JSONDecoder()


def _is_cut_short(error: json.JSONDecodeError) -> bool:
    longest_token = len(r"\ud83d\ude00")
    return error.msg.startswith("Unterminated string") or error.pos >= len(error.doc) - longest_token


def looks_like_json(head: str) -> bool:
    """Whether a file starts with a record that is followed by another, or by nothing."""
    start = re.match(r'\s*(?:\[\s*(?=\{\s*"|")|(?=\{\s*"))', head)
    if start is None:
        return False
    try:
        rest = head[_decoder.raw_decode(head, start.end())[1] :]
    except json.JSONDecodeError as error:  # A damaged first record must not turn the others into prose.
        return (len(head) == PIECE and _is_cut_short(error)) or re.match(r'\s*\{.*\n\s*\{"', head) is not None
    except (ValueError, RecursionError):
        return True
    return re.match(r'[\s,\ufeff]*([{"]|\]?\s*\Z)' if "[" in start[0] else r"[\s,\ufeff]*(\{|\Z)", rest) is not None


class _JsonStream:
    """A window onto a file, which grows until it holds the next value."""

    def __init__(self, text: IO[str], path: str) -> None:
        self.text, self.path = text, path
        self.window, self.position, self.line = "", 0, 1

    def advance(self, position: int) -> None:
        self.line += self.window.count("\n", self.position, position)
        self.position = position

    def _read_more(self) -> bool:
        rest = self.window[self.position :]
        if len(rest) >= MAX_RECORD_CHARACTERS:
            raise UsageError(
                f"{self.path}, line {self.line}: a record has at most {MAX_RECORD_CHARACTERS:,} characters. "
                "Save the documents as JSON Lines, or as one array."
            )
        if more := self.text.read(max(PIECE, len(rest))):
            self.window, self.position = rest + more, 0
        return bool(more)

    def peek(self) -> str:
        """The first character of what comes next, which is empty at the end of the file."""
        while True:
            gap = BETWEEN_RECORDS.match(self.window, self.position)
            self.advance(gap.end() if gap else self.position)
            if self.position < len(self.window) or not self._read_more():
                return self.window[self.position : self.position + 1]

    def value(self) -> object:
        while True:
            try:
                value, end = _decoder.raw_decode(self.window, self.position)
            except json.JSONDecodeError as error:
                if _is_cut_short(error) and self._read_more():
                    continue
                line = self.line + self.window.count("\n", self.position, error.pos)
                within = f", in the record from line {self.line}" if line > self.line else ""
                problem = f"{error.msg.removesuffix(' at')} at {self.window[error.pos : error.pos + 20]!r}"
                raise UsageError(f"{self.path}, line {line} is not valid JSON ({problem}{within}).") from error
            except RecursionError:
                raise UsageError(f"{self.path}, line {self.line} is nested too deeply to be a record.") from None
            except ValueError as error:
                raise UsageError(f"{self.path}, line {self.line} is not valid JSON ({error}).") from error
            self.advance(end)
            return value


def json_rows(file: File) -> Iterator[Row]:
    with file.open_text() as text:
        stream, number, in_array = _JsonStream(text, file.path), 0, False
        while character := stream.peek():
            if character == ("]" if in_array else "["):
                in_array = not in_array
                stream.advance(stream.position + 1)
                continue
            number = number + 1 if in_array else max(number + 1, stream.line)
            where = f"{file.path}, record {number}" if in_array else f"{file.path}, line {stream.line}"
            record = stream.value()
            if isinstance(record, dict) and "nbformat" in record:
                raise NotText(f"{file.path} is a notebook. Export it as Markdown or as a script first.")
            yield Row(number, where, record)
    if in_array:
        raise UsageError(f"{file.path} is cut short: its JSON array has no closing bracket.")


# Parquet and Arrow.

PARQUET, ARROW_FILE, ARROW_STREAM = b"PAR1\x15", b"ARROW1\0\0", b"\xff\xff\xff\xff"
COLUMNAR_SUFFIXES = (".parquet", ".arrow", ".feather")
BATCH_ROWS = 16


def columnar_rows(file: File, field: str | None) -> Iterator[Row]:
    """Of only the column that holds the text, or of all columns if no `field` is given."""
    head = file.head()
    kind = "Arrow" if head.startswith((ARROW_FILE, ARROW_STREAM)) else "Parquet"
    arrow, parquet = (require(module, f"Reading {kind}") for module in ("pyarrow", "pyarrow.parquet"))

    def columns(names: list[str]) -> list[str]:
        return names if field is None else [_text_field(names, field, file.path)]

    def batches(source: Any) -> Iterator[Any]:
        if kind == "Parquet":
            reader = parquet.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False)
            yield from reader.iter_batches(BATCH_ROWS, columns=columns(reader.schema_arrow.names), use_threads=False)
            return
        if head.startswith(ARROW_STREAM):
            whole = reader = arrow.ipc.open_stream(source)
        else:
            reader = arrow.ipc.open_file(source)
            whole = map(reader.get_batch, range(reader.num_record_batches))
        for batch in whole:
            batch.validate()
            batch = batch.select(columns(batch.schema.names))
            yield from (batch.slice(start, BATCH_ROWS) for start in range(0, len(batch), BATCH_ROWS))

    with file.open() as stream:
        try:
            number = 0
            # One batch of Arrow may be the whole file, so that is mapped into memory where it can be.
            for batch in batches(stream if file.layers else arrow.memory_map(file.path)):
                batch.validate(full=True)  # Offsets that point astray would crash the process.
                for record in batch.to_pylist():
                    number += 1
                    yield Row(number, f"{file.path}, row {number}", record)
        except UsageError:
            raise
        except (arrow.ArrowException, OSError, ValueError, KeyError, OverflowError) as error:
            raise UsageError(f"Cannot read {file.path} as {kind}: {error}") from error


# Hugging Face data sets.

PREFERRED_SPLITS = ("test", "validation", "train")


def is_saved_data_set(folder: Path) -> bool:
    return (folder / "dataset_dict.json").is_file() or all(
        (folder / f).is_file() for f in ("state.json", "dataset_info.json")
    )


def data_set_rows(spec: str) -> Iterator[tuple[str, Row]]:
    """The split and each row of NAME[:CONFIG][@SPLIT]. With no split, the first of test, validation and train."""
    datasets = require("datasets", "Reading a Hugging Face data set")
    rest, _, split = (spec, "", "") if Path(spec).exists() else spec.partition("@")
    name, _, config = (rest, "", "") if Path(rest).exists() else rest.partition(":")
    try:
        if is_saved_data_set(Path(name)):
            data = datasets.load_from_disk(name)
        else:
            data = datasets.load_dataset(name, config or None, streaming=True)
        if isinstance(data, dict):
            split = split or next(choice for choice in (*PREFERRED_SPLITS, *data) if choice in data)
            if split not in data:
                raise UsageError(f"it has no split {split!r}, only {', '.join(data)}.")
            data = data[split]
        for number, record in enumerate(data, 1):
            yield split or "row", Row(number, f"{name}, row {number}", record)
    except Exception as error:  # The library's failures, of network, format and access, share no base class.
        raise UsageError(f"Cannot read the data set {name}: {error}") from error
