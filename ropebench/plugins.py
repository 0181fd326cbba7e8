"""Adding one's own method or task, from Python or from a file that the command line names."""

import re
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass, fields
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import module_from_spec
from pathlib import Path
from typing import Any

from ropebench.errors import UsageError
from ropebench.files import digest
from ropebench.rope.catalog import METHODS
from ropebench.rope.method import Method


def register[Kind: type](name: str) -> Callable[[Kind], Kind]:
    """Decorate a subclass of `Method` or `Task`, to use it under this name. Its own fields are its options."""
    if not isinstance(name, str) or not re.fullmatch(r"[a-z][a-z0-9]*(-[a-z0-9]+)*", name):
        raise UsageError(
            f'{name!r} cannot name a method or task. Use lower-case letters, digits and hyphens: @register("my-name").'
        )

    def add(kind: Kind) -> Kind:
        table: dict[str, Any] = METHODS
        if not issubclass(kind, Method):
            table = _task_table(kind)
        elif "__dataclass_params__" not in vars(kind):
            dataclass(frozen=True)(kind)
        # One's own may be replaced, as a notebook does on each run of a cell.
        if name in ("short-text", "retrieval") or (name in table and table[name].__module__.startswith("ropebench.")):
            raise UsageError(f"The name {name} is built in. Choose another.")
        table[name] = kind
        return kind

    return add


def _task_table(kind: type) -> dict[str, Any]:
    """The table of tasks, once `kind` is fit to stand in it."""
    from ropebench.tasks.catalog import TASKS
    from ropebench.tasks.task import Task

    if not issubclass(kind, Task):
        raise UsageError(f"{kind.__name__} must derive from ropebench.Method or ropebench.Task.")
    if missing := sorted(kind.__abstractmethods__):
        raise UsageError(f"The task {kind.__name__} must define {' and '.join(missing)}.")
    if taken := [field.name for field in fields(Task) if field.name in kind.__annotations__]:
        raise UsageError(f"Every task has the field {taken[0]}. Give the option of {kind.__name__} another name.")
    if kind.__annotations__ and "__dataclass_params__" not in vars(kind):
        dataclass(frozen=True, eq=False, kw_only=True)(kind)
    return TASKS


def load_plugin(path: str | Path) -> None:
    """Run a Python file that registers methods or tasks. As in a script, it can import the modules beside it."""
    file = Path(path).expanduser().resolve()
    if not file.is_file() or file.suffix.lower() != ".py":
        raise UsageError(f"--plugin takes a Python file, and {path} is not one.")
    name = f"ropebench_plugin_{digest(str(file))[:8]}"
    # Dataclasses and type hints look a class's module up by its name.
    module = sys.modules[name] = module_from_spec(ModuleSpec(name, SourceFileLoader(name, str(file))))
    module.__file__ = str(file)
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))
    try:
        exec(compile(file.read_bytes(), file, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)]
        place = f"{path}, line {lines[-1]}" if lines else path
        cause = error if isinstance(error, UsageError) else f"{type(error).__name__}: {error}"
        raise UsageError(f"Cannot load the plug-in {place}. {cause}") from error
