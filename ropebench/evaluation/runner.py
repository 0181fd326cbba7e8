"""Running the passes that a folder does not hold yet, shared among the ranks."""

import hashlib
import json
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch

from ropebench.data.samples import Sample
from ropebench.distributed import on_rank_zero, world
from ropebench.errors import UsageError, is_out_of_memory
from ropebench.evaluation.plan import Job
from ropebench.evaluation.store import ResultStore
from ropebench.kernels import dispatch
from ropebench.models import chunking
from ropebench.results.records import Cell, Result, Run
from ropebench.terminal import log, progress

OUT_OF_MEMORY, NOT_FINITE = "out-of-memory", "not-finite"

T = TypeVar("T")


def execute(run: Run | None, planned: list[tuple[Cell, list[Job]]], samples: list[Sample], kernel: str) -> None:
    """Only the leader has the run."""
    keys = _keys([job for _, jobs in planned for job in jobs], samples)
    passes = {key: (job, sample) for job in keys for key, sample in zip(keys[job], samples, strict=True)}
    store = ResultStore(run, planned, keys) if run else None
    missing = on_rank_zero(lambda: list(store.waiting if store else ()))
    if not passes.keys() >= set(missing):
        raise UsageError(f"Rank {world.rank} reads other weights or text than rank 0. Give every machine the same.")
    if world.size > 1:  # The dearest first, so that no rank is left alone with one at the end.
        missing.sort(key=lambda key: -passes[key][0].work)
    log(f"{len(planned)} cells, {len(missing)} forward passes to run.")
    hopeless: set[Job] = set()

    def compute(key: str) -> tuple[Result | str, list[str]]:
        job, sample = passes[key]
        with dispatch.recording() as used:
            outcome = OUT_OF_MEMORY if job in hopeless else _run_pass(job, sample, key, kernel)
        if outcome == OUT_OF_MEMORY:
            hopeless.add(job)
        return outcome, sorted(used)

    with progress(sum(passes[key][0].work for key in missing)) as advance:
        try:
            for key, outcome in shared_out(missing, compute):
                assert store is not None
                advance(passes[key][0].work, store.enter(key, *outcome))
        finally:
            if store:
                store.save()


def _keys(jobs: list[Job], samples: list[Sample]) -> dict[Job, list[str]]:
    """Equal keys mean equal results, whichever cell or command asks. Jobs with one input build it once."""
    alike: dict[object, list[Job]] = {}
    keys: dict[Job, list[str]] = {job: [] for job in jobs}
    for job in keys:
        alike.setdefault((job.task, job.length, job.shown), []).append(job)
    for group in alike.values():
        for sample in samples:
            probe = group[0].probe(sample)
            arrays = probe.tokens, *probe.groups
            content = np.concatenate([[len(array) for array in arrays], *arrays]).astype("<i8").tobytes()
            for job in group:
                keys[job].append(hashlib.sha256(job.context.encode() + content).hexdigest()[:32])
    return keys


def within_memory(work: Callable[[], T]) -> T | None:
    """The result of `work`, retried in smaller pieces if it runs out of memory; or None if it does so again."""
    for attempt in (work, chunking.low_memory()(work)):
        try:
            return attempt()
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        torch.cuda.empty_cache()  # Only here has the error let go of the failed attempt's tensors.
    return None


def _run_pass(job: Job, sample: Sample, key: str, kernel: str) -> Result | str:
    probe = job.probe(sample)
    scored = np.concatenate(probe.groups)
    outcome = within_memory(lambda: job.task.model.score(probe.tokens, scored, job.encoding, kernel))
    if outcome is None:
        return OUT_OF_MEMORY
    losses, hits = outcome
    if not torch.isfinite(losses).all():
        return NOT_FINITE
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


POLL_SECONDS = 0.02
# Beyond twice its own longest pass, how long the leader waits for another rank's before it runs that itself.
GRACE_SECONDS = 60


def shared_out(keys: list[str], compute: Callable[[str], Any]) -> Iterator[tuple[str, Any]]:
    """Yield (key, compute(key)) once for every key, on the leader alone. Outcomes travel as JSON."""
    if world.size == 1:
        yield from ((key, compute(key)) for key in keys)
        return
    store, awaited, received, longest = world.fresh_store(), set(keys if world.is_rank_zero else ()), 0, 0.0

    def arrived() -> Iterator[tuple[str, Any]]:
        nonlocal received
        while awaited and store.check([name := f"outcome-{received + 1}"]):
            received += 1
            key, outcome = json.loads(store.get(name))
            store.delete_key(name)
            awaited.remove(key)
            yield key, outcome

    while (index := store.add("taken", 1) - 1) < len(keys):
        started = time.monotonic()
        outcome = json.dumps([keys[index], compute(keys[index])])
        store.set(f"outcome-{store.add('finished', 1)}", outcome)
        longest = max(longest, time.monotonic() - started)
        yield from arrived()
    # torchrun notices a lost process, but not always a lost machine.
    deadline = time.monotonic() + GRACE_SECONDS + 2 * longest
    while awaited and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
        yield from arrived()
    yield from ((key, compute(key)) for key in keys if key in awaited)
