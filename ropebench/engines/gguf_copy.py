"""Copying a GGUF file with other RoPE keys and tensors. The weights pass through a small buffer, unchanged."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ropebench.engines.architectures import FREQUENCY_FACTORS, LONG_AND_SHORT_FACTORS
from ropebench.engines.llama_cpp import GGUFChanges
from ropebench.errors import UsageError, require
from ropebench.files import check_writable
from ropebench.results.records import ModelInfo
from ropebench.terminal import progress

CHUNK_BYTES = 1 << 23
# The rest of a file's scaling is replaced. Granite reads the first as "uses RoPE", and Ministral 3 needs the second.
KEPT_SCALING_KEYS = ("rope.scaling.finetuned", "rope.scaling.original_context_length")


def copy_gguf(source: Path, out: Path, info: ModelInfo, changes: GGUFChanges) -> None:
    """No file is ever replaced. If `out` is already this very copy, there is nothing to do."""
    reader = open_gguf(source, info, changes.architecture)
    if out.exists() and out.samefile(source):
        raise UsageError(f"--out names the original, {source}, which is never changed. Choose another --out.")
    kept = [tensor for tensor in reader.tensors if tensor.name not in FREQUENCY_FACTORS + LONG_AND_SHORT_FACTORS]
    chunks = _chunks(source, reader, kept, changes)
    if os.path.lexists(out):
        if not (out.is_file() and _holds(out, chunks)):
            raise UsageError(f"{out} exists, and is not this export. Delete it, or choose another --out.")
        return
    check_writable(out.parent)
    out.parent.mkdir(parents=True, exist_ok=True)
    if (size := source.stat().st_size) > (free := shutil.disk_usage(out.parent).free):
        raise UsageError(f"The copy needs {size / 1e9:.1f} GB, and {out.parent} has {free / 1e9:.1f} GB free.")
    draft = out.with_name(f".{out.name}.{os.getpid()}.tmp")
    try:
        with draft.open("wb") as file, progress(size) as advance:
            for chunk in filter(None, chunks):
                file.write(chunk)
                advance(len(chunk), out.name)
            file.flush()
            os.fsync(file.fileno())
        if os.path.lexists(out):
            raise UsageError(f"Something else wrote {out} meanwhile. Choose another --out.")
        draft.rename(out)
    finally:
        draft.unlink(missing_ok=True)


def open_gguf(path: Path, info: ModelInfo, architecture: str) -> Any:
    """A reader of the file, if it is a whole conversion of a model of this shape."""
    gguf = require("gguf", "Reading a GGUF file")
    if not path.is_file():
        raise UsageError(f"--from: there is no file {path}.")
    try:
        reader = gguf.GGUFReader(path)
    except (ValueError, LookupError, OverflowError) as error:
        raise UsageError(f"{path} is not a GGUF file, or is damaged or cut short: {error}.") from error

    def stated(key: str) -> Any:
        return reader.fields[key].contents() if key in reader.fields else None

    if reader.byte_order != "I":
        raise UsageError(f"{path} was written for a processor of the other byte order. Convert it first.")
    if (found := stated("general.architecture")) != architecture:
        raise UsageError(f"{path} is not the measured model: its architecture is {found}, not {architecture}.")
    sizes = {"embedding_length": info.config.hidden_size, "rope.dimension_count": info.geometry.rotary_dim}
    if f"{architecture}.nextn_predict_layers" not in reader.fields:  # Those would count as blocks.
        sizes["block_count"] = info.config.num_hidden_layers
    for key, size in sizes.items():
        if size and (found := stated(f"{architecture}.{key}")) not in (None, size):
            raise UsageError(f"{path} is not the measured model: its {key} is {found}, not {size}.")
    return reader


def _chunks(source: Path, reader: Any, kept: list[Any], changes: GGUFChanges) -> Iterator[bytes]:
    """The bytes of the copy."""
    if "split.count" in reader.fields and reader.fields["split.count"].contents() > 1:
        raise UsageError(f"{source} is one part of several. Join them first, with llama-gguf-split --merge.")
    tables = {name: np.array(divisors, np.float32) for name, divisors in changes.tensors.items()}

    def padding(size: int) -> bytes:
        return bytes(-size % int(reader.alignment))

    header = _header(reader, kept, tables, changes)
    yield header + padding(len(header))
    with source.open("rb") as file:
        for tensor in kept:
            file.seek(tensor.data_offset)
            for done in range(0, tensor.n_bytes, CHUNK_BYTES):
                yield file.read(min(CHUNK_BYTES, tensor.n_bytes - done))
            yield padding(tensor.n_bytes)
    yield from (table.tobytes() + padding(table.nbytes) for table in tables.values())


def _header(reader: Any, kept: list[Any], tables: dict[str, Any], changes: GGUFChanges) -> bytes:
    """All that comes before the tensors' data."""
    gguf, prefix = require("gguf", "Writing a GGUF file"), f"{changes.architecture}."
    kinds = gguf.GGUFValueType
    writer = gguf.GGUFWriter(None, changes.architecture)
    writer.data_alignment = int(reader.alignment)
    for name, field in reader.fields.items():
        key = name.removeprefix(prefix)
        replaced = key in changes.keys or (key.startswith("rope.scal") and key not in KEPT_SCALING_KEYS)
        empty = not field.data  # The writer takes no empty list, which means the same as none.
        if not (replaced or empty or name.startswith("GGUF.") or name == "general.architecture"):
            is_list, value = field.types[0] == kinds.ARRAY, None
            if is_list and field.types[-1] == kinds.STRING:  # A token need not be valid UTF-8.
                value = [field.parts[index].tobytes() for index in field.data]
            writer.add_key_value(name, value or field.contents(), field.types[0], field.types[-1] if is_list else None)
    for key, new in changes.keys.items():
        writer.add_key_value(prefix + key, new, {str: kinds.STRING, int: kinds.UINT32, float: kinds.FLOAT32}[type(new)])
    for tensor in kept:
        writer.add_tensor_info(tensor.name, tensor.data.shape, tensor.data.dtype, tensor.n_bytes, tensor.tensor_type)
    for name, table in tables.items():
        writer.add_tensor_info(name, table.shape, table.dtype, table.nbytes)
    with tempfile.TemporaryDirectory() as folder:
        writer.write_header_to_file(path := Path(folder, "header"))
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        writer.close()
        return path.read_bytes()


def _holds(path: Path, chunks: Iterable[bytes]) -> bool:
    with path.open("rb") as file:
        return all(file.read(len(chunk)) == chunk for chunk in chunks) and not file.read(1)
