"""The table of tasks, and their spelling on the command line. A new task is one file in this package, and one row."""

from dataclasses import dataclass, fields
from typing import Any

from ropebench.errors import UsageError, choose
from ropebench.models.model import Model
from ropebench.options import Listed, split
from ropebench.rope.catalog import parse_options
from ropebench.tasks.key_tokens import KeyTokens
from ropebench.tasks.needle import DEPTHS, NeedleTask
from ropebench.tasks.passkey import Passkey
from ropebench.tasks.qa import QA
from ropebench.tasks.ruler import Ruler
from ropebench.tasks.task import Task
from ropebench.tasks.text import Text

TASKS: dict[str, type[Task]] = {
    "text": Text,
    "needle": NeedleTask,
    "passkey": Passkey,
    "key-tokens": KeyTokens,
    "ruler": Ruler,
    "qa": QA,
}


@dataclass(frozen=True)
class TaskSpec:
    """A task as `--tasks` names it, before there is a model."""

    name: str
    kind: type[Task]
    options: dict[str, Any]

    def build(self, model: Model, seed: int, targets: int, *, needles: int = DEPTHS, chat: bool = True) -> Task:
        """Results are stored under the task's own name, which also says if the chat template was turned off."""
        name = f"{self.name} no-chat" if self.kind.uses_chat and not chat else self.name
        return self.kind(model, seed, targets, name=name, needles=needles, chat=chat, **self.options)


def parse_tasks(listed: Listed) -> list[TaskSpec]:
    """The distinct tasks of a list such as `text,ruler:tasks=single-1+multikey-2`, in the table's order."""
    specs: dict[str, TaskSpec] = {}
    for text in split(listed):
        name, _, written = text.partition(":")
        name = choose("task", name.replace("_", "-"), TASKS)
        kind = TASKS[name]
        not_options = [field.name for field in fields(kind) if field in fields(Task) or not field.repr]
        options = parse_options(kind, name, written, skip=not_options)
        for spelling, values in kind.variants(options).items():
            specs[name + spelling] = TaskSpec(name + spelling, kind, values)
    if not specs:
        raise UsageError(f"--tasks needs at least one of {', '.join(TASKS)}.")
    return sorted(specs.values(), key=lambda spec: list(TASKS.values()).index(spec.kind))
