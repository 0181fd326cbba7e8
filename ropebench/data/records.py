"""Documents that are records: JSON Lines, Parquet, and Hugging Face data sets."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from ropebench.data.document import Document
from ropebench.data.text_files import open_text
from ropebench.errors import UsageError, require

PARQUET_ROWS = 16
PREFERRED_SPLITS = ("test", "validation", "train")


def _key(keys: Iterable[str], field: str, where: str) -> str:
    """The field as this record spells it."""
    known = list(keys)
    matches = [field] if field in known else [key for key in known if key.strip().lower() == field.lower()]
    if len(matches) != 1:
        raise UsageError(f"{where} has no field {field!r}. Choose one with --field: {', '.join(known[:20])}.")
    return matches[0]


def _document(record: object, field: str, name: str, where: str) -> Document:
    if not isinstance(record, Mapping):
        raise UsageError(f"{where} is not an object. Each record must look like {json.dumps({field: '...'})}.")
    value = record[_key(record, field, where)]
    if not isinstance(value, str | None):
        raise UsageError(
            f"{where}: the field {field!r} holds {type(value).__name__}, not text. Choose another --field."
        )
    # JSON can spell half of a surrogate pair, which no tokenizer takes.
    return Document(name, lambda: [(value or "").encode(errors="replace").decode()])


def json_lines(path: Path, name: str, field: str) -> Iterator[Document]:
    with open_text(path) as file:
        for number, line in enumerate(file, 1):
            if not line.strip():
                continue
            try:
                record = json.loads(line)
            except ValueError as error:
                problem = getattr(error, "msg", error)
                raise UsageError(
                    f"{path}, line {number} is not valid JSON ({problem}). Each line must be one record."
                ) from error
            yield _document(record, field, f"{name}:{number}", f"{path}, line {number}")


def parquet(path: Path, name: str, field: str) -> Iterator[Document]:
    arrow, library = (require(module, "Reading Parquet") for module in ("pyarrow", "pyarrow.parquet"))
    try:
        with library.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            batches = file.iter_batches(PARQUET_ROWS, columns=[_key(file.schema_arrow.names, field, str(path))])
            for number, record in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
                yield _document(record, field, f"{name}:{number}", f"{path}, row {number}")
    except (arrow.ArrowException, OSError) as error:
        raise UsageError(f"Cannot read {path} as Parquet: {error}") from error


def is_saved_data_set(folder: Path) -> bool:
    return (folder / "dataset_dict.json").is_file() or all(
        (folder / f).is_file() for f in ("state.json", "dataset_info.json")
    )


def data_set(spec: str, field: str) -> Iterator[Document]:
    """NAME[:CONFIG][@SPLIT], streamed. With no split, the first of test, validation and train that exists."""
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
            yield _document(record, field, f"{split or 'row'}:{number}", f"row {number}")
    except Exception as error:  # The library's failures, of network, format and access, share no base class.
        raise UsageError(f"Cannot read the data set {name}: {error}") from error
