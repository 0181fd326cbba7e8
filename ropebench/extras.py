"""Importing the packages of the extra `hf`."""

from importlib import import_module
from typing import Any

from ropebench.errors import UsageError


def require(module: str, purpose: str) -> Any:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise UsageError(
            f"{purpose} needs the package {error.name}. Install the extra: pip install '.[hf]' in ropebench's checkout."
        ) from error
