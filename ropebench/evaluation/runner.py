"""Running the passes that a folder does not hold yet, shared among the ranks."""

import json
import time
from collections.abc import Callable, Iterator
from typing import Any

from ropebench.data.samples import Sample
from ropebench.distributed import on_rank_zero, world
from ropebench.errors import UsageError
from ropebench.evaluation.plan import Job, Plan
from ropebench.evaluation.store import ResultStore, request_key
from ropebench.models.backend import OUT_OF_MEMORY, Backend
from ropebench.results.records import Response, Run
from ropebench.terminal import log, progress

POLL_SECONDS = 0.02
# Beyond twice its own longest pass, how long rank 0 waits for another rank's before it runs that itself.
GRACE_SECONDS = 60


def execute(run: Run | None, backend: Backend, plan: Plan, samples: list[Sample]) -> None:
    """Only rank 0 has the run."""
    keys: dict[Job, list[str]] = {job: [] for _, jobs in plan for job in jobs}
    for sample in samples:
        for job, its in keys.items():
            its.append(request_key(backend, job, sample))
    passes = {key: (job, sample) for job in keys for key, sample in zip(keys[job], samples, strict=True)}
    if store := ResultStore(run, backend) if run else None:
        for cell, jobs in plan:
            store.expect(cell, {job: keys[job] for job in jobs}, samples)
        store.save()
    missing = on_rank_zero(lambda: list(store.waiting if store else ()))
    if not passes.keys() >= set(missing):
        raise UsageError(f"Rank {world.rank} reads other weights or text than rank 0. Give every machine the same.")
    if world.size > 1:  # The most expensive first, so that no rank is left alone with one at the end.
        missing.sort(key=lambda key: -passes[key][0].work)
    log(f"{len(plan)} cells, {len(missing)} forward passes to run.")
    too_large: set[Job] = set()

    def compute(key: str) -> tuple[Any, list[str]]:
        job, sample = passes[key]
        outcome, kernels = (
            (OUT_OF_MEMORY, []) if job in too_large else backend.answer(job.request(sample), job.encoding)
        )
        if outcome == OUT_OF_MEMORY:
            too_large.add(job)
        return outcome if isinstance(outcome, str) else vars(outcome), kernels

    with progress(sum(passes[key][0].work for key in missing)) as advance:
        try:
            for key, (outcome, kernels) in shared_out(missing, compute):
                assert store is not None
                label = store.enter(key, outcome if isinstance(outcome, str) else Response(**outcome), kernels)
                advance(passes[key][0].work, label)
        finally:
            if store:
                store.save()


def shared_out(keys: list[str], compute: Callable[[str], Any]) -> Iterator[tuple[str, Any]]:
    """Yield (key, compute(key)) once for every key, on rank 0 alone. Outcomes travel as JSON."""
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
