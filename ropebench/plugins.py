"""Adding one's own method or task from Python."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from ropebench.errors import UsageError
from ropebench.rope.catalog import METHODS
from ropebench.rope.method import Method

Kind = TypeVar("Kind", bound=type)


def register(name: str) -> Callable[[Kind], Kind]:
    """Decorate a subclass of `Method` or `Task`, to use it under this name. A method's fields are its options."""
    if not re.fullmatch(r"[a-z][a-z0-9]*(-[a-z0-9]+)*", name):
        raise UsageError(f"{name!r} cannot name a method or task. Use lower-case letters, digits and hyphens.")

    def add(kind: Kind) -> Kind:
        table: dict[str, Any] = METHODS
        if issubclass(kind, Method):
            if "__dataclass_params__" not in vars(kind):
                dataclass(frozen=True)(kind)
        else:
            from ropebench.tasks.catalog import TASKS
            from ropebench.tasks.task import Task

            if not issubclass(kind, Task):
                raise UsageError(f"{kind.__name__} must derive from ropebench.Method or ropebench.Task.")
            table = TASKS
        # One's own may be replaced, as a notebook does on each run of a cell.
        if name in ("short-text", "retrieval") or (name in table and table[name].__module__.startswith("ropebench.")):
            raise UsageError(f"The name {name} is built in. Choose another.")
        table[name] = kind
        return kind

    return add
