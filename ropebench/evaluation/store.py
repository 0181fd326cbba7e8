"""Filing each pass under the cells that wait for it, and saving a cell as soon as it is finished."""

import time
from collections import defaultdict
from dataclasses import dataclass

from ropebench.evaluation.plan import Job
from ropebench.files import digest
from ropebench.options import format_length
from ropebench.results.records import Cell, Result, Run
from ropebench.terminal import log

SECONDS_BETWEEN_SAVES = 1


@dataclass(eq=False)
class _Entry:
    """One job of one cell."""

    cell: Cell
    task: str
    keys: list[str]
    missing: set[str]

    @property
    def label(self) -> str:
        return f"{self.cell.setting} at {format_length(self.cell.length)}, {self.task}"


class ResultStore:
    def __init__(self, run: Run, planned: list[tuple[Cell, list[Job]]], keys: dict[Job, list[str]]) -> None:
        self.run, self.saved = run, time.monotonic()
        self.known = {result["key"]: result for cell in run.cells.values() for result in cell.passes()}
        self.waiting: dict[str, list[_Entry]] = defaultdict(list)
        self.changed: dict[int, Cell] = {}
        for fresh, jobs in planned:
            cell = run.cells.get(fresh.identity)
            if cell is None or _differs(cell, fresh, {job.name: keys[job] for job in jobs}):
                cell = fresh
            if not jobs and not fresh.failures.items() <= (cell.failures if cell is not fresh else {}).items():
                cell.failures |= fresh.failures
                self.changed[id(cell)] = cell
            for job in (job for job in jobs if len(cell.results.get(job.name, ())) < len(keys[job])):
                entry = _Entry(cell, job.name, keys[job], {key for key in keys[job] if key not in self.known})
                for key in dict.fromkeys(key for key in entry.keys if key in entry.missing):
                    self.waiting[key].append(entry)
                if not entry.missing:
                    self._finish(entry)
        self.save()

    def enter(self, key: str, outcome: Result | str, kernels: list[str]) -> str:
        """File a pass's result, or the reason that it has none. Return a label for it."""
        entries = self.waiting.pop(key)
        first, ended = entries[0], False
        if not isinstance(outcome, str):
            self.known[key] = outcome
            first.cell.unfinished.append(outcome)
            first.cell.kernels = sorted({*first.cell.kernels, *kernels})
            self.changed[id(first.cell)] = first.cell
        for entry in (entry for entry in entries if key in entry.missing):
            if isinstance(outcome, str):
                log(f"{entry.label}: {outcome}.")
                entry.missing.clear()
                if entry.task not in entry.cell.results:
                    entry.cell.failures[entry.task] = outcome
                    self.changed[id(entry.cell)] = entry.cell
            else:
                entry.missing.remove(key)
                if not entry.missing:
                    self._finish(entry)
            ended = ended or not entry.missing
        if ended or time.monotonic() - self.saved >= SECONDS_BETWEEN_SAVES:
            self.save()
        return first.label

    def _finish(self, entry: _Entry) -> None:
        cell, finished = entry.cell, set(entry.keys)
        cell.results[entry.task] = [self.known[key] for key in entry.keys]
        cell.unfinished = [result for result in cell.unfinished if result["key"] not in finished]
        cell.failures.pop(entry.task, None)
        self.changed[id(cell)] = cell

    def save(self) -> None:
        while self.changed:
            self.run.save_cell(self.changed.popitem()[1])
        self.saved = time.monotonic()


def _differs(cell: Cell, fresh: Cell, keys: dict[str, list[str]]) -> bool:
    """Whether a stored cell was computed from something else, as after a change to the method's formula."""
    stored = ((result["key"] for result in cell.results.get(task, ())) for task in keys)
    pairs = (pair for old, new in zip(stored, keys.values(), strict=True) for pair in zip(old, new, strict=False))
    return digest(cell.encoding) != digest(fresh.encoding) or any(old != new for old, new in pairs)
