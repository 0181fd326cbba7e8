"""The table of tasks. A new task is one file in this package, and one row here."""

from ropebench.tasks.needle import NeedleTask
from ropebench.tasks.passkey import Passkey
from ropebench.tasks.task import Task
from ropebench.tasks.text import Text

TASKS: dict[str, type[Task]] = {"text": Text, "needle": NeedleTask, "passkey": Passkey}
