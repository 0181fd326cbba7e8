"""Filing each response under the cells that wait for it, and saving a cell as soon as it is finished."""

import hashlib
import time
from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache

from ropebench.data.samples import Sample
from ropebench.evaluation.plan import Job
from ropebench.files import digest, rounded
from ropebench.options import format_length
from ropebench.results.records import Cell, Response, Result, Run
from ropebench.rope.encoding import Encoding
from ropebench.terminal import log

# Raise this when the same tokens, weights and encoding come to give another response.
PROTOCOL = 1
SECONDS_BETWEEN_SAVES = 1

_rounded = lru_cache(maxsize=1024)(rounded)


def request_key(job: Job, sample: Sample, unrounded: Encoding | None = None) -> str:
    """Equal keys mean equal responses, on any processor. Format 1 hashed the stored encoding `unrounded`."""
    backend = job.backend
    context = [PROTOCOL, backend.model.fingerprint, f"torch.{backend.precision}", unrounded or _rounded(job.encoding)]
    return hashlib.sha256(digest(context).encode() + job.request(sample).content()).hexdigest()[:32]


@dataclass(eq=False)
class _Order:
    """One job of one cell, on the first samples."""

    cell: Cell
    job: Job
    samples: list[Sample]
    keys: list[str]
    missing: set[str]

    @property
    def label(self) -> str:
        return f"{self.cell.setting} at {format_length(self.cell.length)}, {self.job.task.name}"


class ResultStore:
    def __init__(self, run: Run) -> None:
        self.run, self._saved = run, time.monotonic()
        self.known = {key: response for cell in run.cells.values() for key, response in cell.responses()}
        self.waiting: dict[str, list[_Order]] = defaultdict(list)
        self._changed: dict[int, Cell] = {}

    def expect(self, fresh: Cell, keys: dict[Job, list[str]], samples: list[Sample]) -> None:
        """Note what a cell lacks of these keys, which are those of each job's first samples."""
        cell = self.run.cells.get(fresh.identity)
        if cell is None or (cell.encoding != fresh.encoding and rounded(cell.encoding) != rounded(fresh.encoding)):
            cell = fresh  # As after a change to the method's formula.
        if not keys and (cell is fresh or not fresh.failures.items() <= cell.failures.items()):
            cell.failures |= fresh.failures
            self._changed[id(cell)] = cell
        for job, its in keys.items():
            self._adopt(
                cell, job, its, samples, cell.encoding if job.encoding == fresh.encoding else cell.short_encoding
            )
            order = _Order(cell, job, samples[: len(its)], its, {key for key in its if key not in self.known})
            for key in dict.fromkeys(key for key in its if key in order.missing):
                self.waiting[key].append(order)
            if not order.missing:
                self._finish(order)

    def _adopt(self, cell: Cell, job: Job, keys: list[str], samples: list[Sample], stored: Encoding) -> None:
        """Take up a task's stored results, or drop them if they answered other requests, as after a change to it."""
        for result, key, sample in zip(cell.results.get(job.task.name, ()), keys, samples, strict=False):
            if result.key != key and result.key != request_key(job, sample, stored):
                del cell.results[job.task.name]
                return
            self.known.setdefault(key, result.response)

    def enter(self, key: str, outcome: Response | str, kernels: list[str]) -> str:
        """File a response, or the reason that there is none. Return a label for it."""
        orders = self.waiting.pop(key)
        first, ended = orders[0], False
        if isinstance(outcome, Response):
            self.known[key] = first.cell.unfinished[key] = outcome
            first.cell.kernels = sorted({*first.cell.kernels, *kernels})
            self._changed[id(first.cell)] = first.cell
        for order in (order for order in orders if key in order.missing):
            if isinstance(outcome, str):
                log(f"{order.label}: {outcome}.")
                order.missing.clear()
                if order.job.task.name not in order.cell.results:
                    order.cell.failures[order.job.task.name] = outcome
                    self._changed[id(order.cell)] = order.cell
            else:
                order.missing.remove(key)
                if not order.missing:
                    self._finish(order)
            ended = ended or not order.missing
        if ended or time.monotonic() - self._saved >= SECONDS_BETWEEN_SAVES:
            self.save()
        return first.label

    def _finish(self, order: _Order) -> None:
        """Responses are scored anew each time, so a change to a task's scoring costs no pass."""
        cell, task = order.cell, order.job.task.name
        pairs = zip(order.keys, order.samples, strict=True)
        results = [Result(key, self.known[key], order.job.scores(sample, self.known[key])) for key, sample in pairs]
        if results != (stored := cell.results.get(task, []))[: len(results)]:
            cell.results[task] = results + stored[len(results) :]
            for key in order.keys:
                cell.unfinished.pop(key, None)
            cell.failures.pop(task, None)
            self._changed[id(cell)] = cell

    def save(self) -> None:
        while self._changed:
            self.run.save_cell(self._changed.popitem()[1])
        self._saved = time.monotonic()
