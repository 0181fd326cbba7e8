"""Running the passes that a folder does not hold yet, and saving them as they finish."""

import time
from collections.abc import Iterator

import numpy as np
import torch

from ropebench.corpus.samples import Sample
from ropebench.errors import is_out_of_memory
from ropebench.evaluation.plan import Job
from ropebench.kernels import dispatch
from ropebench.options import format_length
from ropebench.runs import Cell, Result, Run
from ropebench.terminal import progress, say

SECONDS_BETWEEN_SAVES = 1


class _Failure(Exception):
    """A pass that gave no number. The message is its status."""


def execute(run: Run, planned: list[tuple[Cell, list[Job]]], samples: list[Sample], kernel: str) -> None:
    known = {result["key"]: result for cell in run.cells.values() for result in cell.passes()}
    keys = {job: [job.key(job.probe(sample)) for sample in samples] for _, jobs in planned for job in jobs}
    missing = {key: job.work for job, its_keys in keys.items() for key in its_keys if key not in known}
    say(f"{len(planned)} cells, {len(missing)} forward passes to run.")
    with progress(sum(missing.values())) as advance:
        for fresh, jobs in planned:
            cell = run.cells.get(fresh.identity)
            if cell is None or any(_differs(cell, job, keys[job]) for job in jobs):
                cell = fresh
            saved = time.monotonic()
            for job in (job for job in jobs if len(cell.results.get(job.name, ())) < len(samples)):
                label = f"{cell.setting} at {format_length(cell.length)}, {job.name}"
                try:
                    for _ in _fill(cell, job, keys[job], samples, known, kernel):
                        advance(job.work, label)
                        if time.monotonic() - saved >= SECONDS_BETWEEN_SAVES:
                            run.save_cell(cell)
                            saved = time.monotonic()
                except _Failure as failure:
                    say(f"{label}: {failure}.")
                    if job.name not in cell.results:
                        cell.failures[job.name] = str(failure)
                finally:
                    run.save_cell(cell)


def _differs(cell: Cell, job: Job, keys: list[str]) -> bool:
    """Whether a stored cell was computed from something else, as after a change to the method's formula."""
    return any(result["key"] != key for result, key in zip(cell.results.get(job.name, ()), keys, strict=False))


def _fill(
    cell: Cell, job: Job, keys: list[str], samples: list[Sample], known: dict[str, Result], kernel: str
) -> Iterator[None]:
    """Give the cell this job's results, yielding after each pass that had to run."""
    for key, sample in zip(keys, samples, strict=True):
        if key not in known:
            with dispatch.recording() as used:
                known[key] = _run_pass(job, sample, key, kernel)
            cell.kernels = sorted({*cell.kernels, *used})
            cell.unfinished.append(known[key])
            yield
    cell.results[job.name], finished = [known[key] for key in keys], set(keys)
    cell.unfinished = [result for result in cell.unfinished if result["key"] not in finished]
    cell.failures.pop(job.name, None)


def _run_pass(job: Job, sample: Sample, key: str, kernel: str) -> Result:
    probe = job.probe(sample)
    try:
        losses, hits = job.task.model.score(probe.tokens, np.concatenate(probe.groups), job.encoding, kernel)
    except Exception as error:
        if is_out_of_memory(error):
            raise _Failure("out-of-memory") from None
        raise
    if not torch.isfinite(losses).all():
        raise _Failure("not-finite")
    sizes = [len(group) for group in probe.groups]
    result = Result(
        key=key,
        loss=[float(part.sum()) for part in losses.split(sizes)],
        hits=[int(part.sum()) for part in hits.split(sizes)],
        tokens=sizes,
    )
    if probe.bytes is not None:
        result["bytes"] = probe.bytes
    return result
