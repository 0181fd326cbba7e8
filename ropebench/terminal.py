"""Messages and progress, on standard error."""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

SECONDS_BETWEEN_LOG_LINES = 20

# No markup: names of models and files are users' text.
_console = partial(Console, stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
stderr = _console()


def printable(text: str) -> str:
    """`text` with control characters, which could drive a terminal, spelt out."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)


@contextmanager
def silenced(quiet: bool) -> Iterator[None]:
    before, stderr.quiet = stderr.quiet, quiet or stderr.quiet
    try:
        yield
    finally:
        stderr.quiet = before


def share_with_other_processes() -> None:
    """Show progress as lines, since bars from several processes would overwrite one another."""
    global stderr
    stderr = _console(force_terminal=False)


def log(message: str) -> None:
    stderr.print(printable(message))


@contextmanager
def progress(total: float) -> Iterator[Callable[[float, str], None]]:
    """Yield `advance(work, label)`, which shows the time left: as a bar on a terminal, else as occasional lines."""
    started = logged = time.monotonic()
    done = 0.0
    columns = (BarColumn(), TaskProgressColumn(), TextColumn("{task.description}", markup=False))
    with Progress(*columns, console=stderr, transient=True, disable=stderr.quiet or not stderr.is_terminal) as bar:
        task = bar.add_task("starting", total=total)

        def advance(work: float, label: str) -> None:
            nonlocal done, logged
            done += work
            now = time.monotonic()
            left = timedelta(seconds=round((now - started) * max(total - done, 0) / done))
            text = printable(f"{left} left  {label}")
            bar.update(task, completed=done, description=text)
            if not stderr.is_terminal and now - logged >= SECONDS_BETWEEN_LOG_LINES:
                log(f"{min(done / total, 1):4.0%}  {text}")
                logged = now

        yield advance
