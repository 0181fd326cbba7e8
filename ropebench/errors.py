"""Errors that users are meant to read."""

from collections.abc import Iterable
from difflib import get_close_matches
from importlib import import_module
from typing import Any


class UsageError(ValueError):
    """A mistake in what was asked for. The message names the cause and the fix."""


def is_out_of_memory(error: Exception) -> bool:
    """Known without importing torch, whose CPU allocator raises a plain RuntimeError."""
    return type(error).__name__.endswith("MemoryError") or "DefaultCPUAllocator" in str(error)


def unknown(kind: str, name: str, known: Iterable[str]) -> UsageError:
    """The error for a misspelt name, with the nearest known one as a suggestion."""
    choices = list(known)
    nearest = get_close_matches(name, choices, n=1)
    suggestion = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return UsageError(f"Unknown {kind} {name!r}.{suggestion} Choose from: {', '.join(choices)}.")


def choose(kind: str, name: str, known: Iterable[str]) -> str:
    """`name` in its canonical spelling, if it is one of `known`."""
    choices = list(known)
    name = name.strip().lower()
    if name not in choices:
        raise unknown(kind, name, choices)
    return name


def require(module: str, purpose: str) -> Any:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise UsageError(
            f"{purpose} needs the package {error.name}. Install the extra: pip install '.[hf]' in ropebench's checkout."
        ) from error
