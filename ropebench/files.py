"""Writing files so that a crash never leaves half of one, and reading JSON back as validated records."""

import hashlib
import json
import math
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any, Literal, dataclass_transform, get_args, get_origin

import attrs
from attrs import validators
from filelock import FileLock, Timeout

from ropebench.errors import UsageError


def write_atomically(path: Path, content: str | bytes) -> None:
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with draft.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:  # A full disk names no file, and any other fault names the draft.
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        draft.unlink(missing_ok=True)


def _fields(record: Any) -> dict[str, Any]:
    return record.as_dict() if hasattr(record, "as_dict") else vars(record)


def write_json(path: Path, value: object, *, indent: int | None = 1) -> None:
    write_atomically(path, json.dumps(value, indent=indent, default=_fields) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    """The JSON object in a file, in UTF-8, -16 or -32, with or without a BOM."""
    try:
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    except ValueError as error:
        raise UsageError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(value, dict):
        raise UsageError(f"{path} must hold a JSON object.")
    return value


@dataclass_transform(field_specifiers=(attrs.field,))
def record[T](kind: type[T]) -> type[T]:
    """A stored record. attrs checks each field against its annotation, and builds nested records from JSON objects."""

    def typed(_: type, fields: list[Any]) -> list[Any]:
        rules = ((field, *_rules(field.type)) for field in fields)
        return [field.evolve(validator=check, converter=build) for field, check, build in rules]

    return attrs.define(kind, slots=False, field_transformer=typed)


def _rules(kind: Any) -> tuple[Any, Callable[[Any], Any] | None]:
    """The validator of an annotation, and its converter if it holds records."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Literal:
        return validators.in_(arguments), None
    if origin is None:
        make = getattr(kind, "from_dict", lambda fields: kind(**fields))
        nested = attrs.has(kind) or is_dataclass(kind)
        check = validators.instance_of(int | float if kind is float else object if kind is Any else kind)
        return check, (lambda value: make(value) if isinstance(value, dict) else value) if nested else None
    check, build = _rules(arguments[-1 if origin is dict else 0])
    if origin is list:
        return validators.deep_iterable(check, validators.instance_of(list)), build and (lambda x: list(map(build, x)))
    if origin is dict:
        mapping = validators.deep_mapping(validators.instance_of(str), check, validators.instance_of(dict))
        return mapping, build and (lambda items: {key: build(value) for key, value in items.items()})
    return validators.optional(check), build and attrs.converters.optional(build)


def evolve[T](stored: T, **changes: Any) -> T:
    """A checked copy of a record, with some fields changed."""
    return type(stored)(**vars(stored) | changes)


def read_record[T](path: Path, kind: Callable[..., T], advice: str) -> T:
    """`advice` says what to do if the file is damaged."""
    try:
        return kind(**read_json(path))
    except (TypeError, ValueError, KeyError, AttributeError) as error:
        raise UsageError(f"{path} is damaged. {advice}") from error


def digest(value: object) -> str:
    """A stable 128-bit hash of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=_fields).encode()).hexdigest()[:32]


def rounded(value: object) -> object:
    """JSON data with each float cut to 32 significant bits, since processors differ in the last bit of a power."""

    def cut(text: str) -> float:
        mantissa, exponent = math.frexp(float(text))
        return math.ldexp(round(mantissa * 2**32), exponent - 32)

    return json.loads(json.dumps(value, default=_fields), parse_float=cut)


def slug(name: str) -> str:
    """A short piece of a file name, made from any text."""
    return "-".join(re.findall(r"[a-z0-9]+(?:\.[a-z0-9]+)*", name.lower()))[:48]


def check_writable(folder: Path) -> None:
    """Refuse an output folder that could not be made or written, without making it."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise UsageError(f"Cannot write to {folder}: {nearest} is not a writable folder. Choose another --out.")


@contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Make an output folder, and keep other commands out of it meanwhile."""
    lock = FileLock(folder / ".lock", blocking=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise UsageError(f"Another command is writing to {folder}. Wait for it, or choose another --out.") from None
    except OSError as error:
        raise UsageError(f"Cannot write to {folder}: {error.strerror}. Choose another --out.") from error
    try:
        yield
    finally:
        lock.release()
