"""Running the passes that a folder does not hold yet, shared among the ranks."""

import json
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from itertools import accumulate, pairwise
from typing import Any

from ropebench.data.samples import Sample
from ropebench.distributed import on_rank_zero, world
from ropebench.errors import UsageError
from ropebench.evaluation.plan import Job
from ropebench.evaluation.store import ResultStore, request_key
from ropebench.models.backend import NOT_FINITE, Probe
from ropebench.models.model import Tokens
from ropebench.models.server import ServerBackend
from ropebench.results.excerpt import KEPT_LOSSES
from ropebench.results.records import Cell, Response, Run
from ropebench.tasks.text import ShortText, Text
from ropebench.terminal import log, progress

POLL_SECONDS = 0.02
# Beyond twice its own longest pass, how long rank 0 waits for another rank's before it runs that itself.
GRACE_SECONDS = 60


def execute(
    run: Run | None, orders: list[tuple[Cell, dict[Job, int]]], samples: list[Sample], title: str, deadline: float
) -> bool:
    """Give each job its number of samples, and return False if the deadline came first. Only rank 0 has the run."""
    counts: dict[Job, int] = {}
    for job, count in (pair for _, jobs in orders for pair in jobs.items()):
        counts[job] = max(count, counts.get(job, 0))
    keys: dict[Job, list[str]] = {job: [] for job in counts}
    for number, sample in enumerate(samples):
        for job in (job for job, count in counts.items() if number < count):
            keys[job].append(request_key(job, sample))
    requests = {key: (job, sample) for job in keys for key, sample in zip(keys[job], samples, strict=False)}
    if store := ResultStore(run) if run else None:
        for cell, jobs in orders:
            store.expect(cell, {job: keys[job][:count] for job, count in jobs.items()}, samples)
        store.save()
    missing = on_rank_zero(lambda: list(store.waiting if store else ()))
    if not requests.keys() >= set(missing):
        raise UsageError(f"Rank {world.rank} reads other weights or text than rank 0. Give every machine the same.")
    if world.size > 1:  # The most expensive first, so that no rank is left alone with one at the end.
        missing.sort(key=lambda key: -requests[key][0].work)
    passes = _passes({key: requests[key] for key in missing})
    log(f"{title}, {len(passes)} forward passes to run.")
    given_up: dict[Job, str] = {}

    def compute(first: str) -> tuple[list[Any], list[str]] | None:
        job, its = requests[first][0], [requests[key] for key in passes[first]]
        if time.monotonic() > deadline:
            return None
        outcomes, kernels = ([given_up[job]] * len(its), []) if job in given_up else _answer(its)
        if isinstance(status := outcomes[0], str) and status != NOT_FINITE:  # Its other samples would fare no better.
            given_up[job] = status
        return [outcome if isinstance(outcome, str) else vars(outcome) for outcome in outcomes], kernels

    def answers() -> Iterator[tuple[str, Any]]:
        threads = {first: _threads(requests[first][0]) for first in passes}
        yield from shared_out([first for first in passes if threads[first] == 1], compute)
        if at_once := [first for first in passes if threads[first] > 1]:
            yield from in_threads(at_once, compute, threads[at_once[0]])

    with progress(sum(requests[first][0].work for first in passes)) as advance:
        try:
            for first, answer in answers():
                if store and answer:
                    for key, found in zip(passes[first], answer[0], strict=True):
                        label = store.enter(key, found if isinstance(found, str) else Response(**found), answer[1])
                    advance(requests[first][0].work, label)
        finally:
            if store:
                store.save()
    return on_rank_zero(lambda: not (store and store.waiting))


def _threads(job: Job) -> int:
    return job.backend.concurrency if isinstance(job.backend, ServerBackend) else 1


def _passes(requests: dict[str, tuple[Job, Sample]]) -> dict[str, list[str]]:
    """The keys that each forward pass answers, under the first of them. Tasks that score one input share its pass."""
    groups: dict[object, list[str]] = {}
    for key, (job, sample) in requests.items():
        request = job.request(sample)
        shared = (job.backend, job.encoding, hash(request.tokens.tobytes())) if isinstance(request, Probe) else key
        groups.setdefault(shared, []).append(key)
    return {keys[0]: keys for keys in groups.values()}


def _answer(asked: list[tuple[Job, Sample]]) -> tuple[Sequence[Response | str], list[str]]:
    job, requests = asked[0][0], [job.request(sample) for job, sample in asked]
    probes = [request for request in requests if isinstance(request, Probe)]
    if not probes:
        outcome, kernels = job.backend.answer(requests[0], job.encoding)
        return [outcome], kernels
    kept = [_kept_singly(*pair, probe) for pair, probe in zip(asked, probes, strict=True)]
    parts = [*(probe.groups for probe in probes), *kept]
    whole, kernels = job.backend.answer(Probe(probes[0].tokens, [g for part in parts for g in part]), job.encoding)
    if isinstance(whole, str):
        return [whole] * len(probes), kernels
    spans = [slice(*edges) for edges in pairwise(accumulate(map(len, parts), initial=0))]
    responses = [
        Response(whole.loss[own], whole.hits[own], whole.tokens[own], [], [round(x, 4) for x in whole.loss[singly]])
        for own, singly in zip(spans, spans[len(probes) :], strict=False)
    ]
    return responses, kernels


def _kept_singly(job: Job, sample: Sample, probe: Probe) -> list[Tokens]:
    """Groups of one token each, whose losses the run keeps for `verify`. They cost no pass of their own."""
    if sample.index or not isinstance(job.task, Text | ShortText) or isinstance(job.backend, ServerBackend):
        return []
    return list(probe.groups[0][-KEPT_LOSSES:, None])


def in_threads(keys: list[str], compute: Callable[[str], Any], threads: int) -> Iterator[tuple[str, Any]]:
    """Yield (key, compute(key)) for every key, as each is ready."""
    pool = ThreadPoolExecutor(threads)
    try:
        futures = {pool.submit(compute, key): key for key in keys}
        yield from ((futures[future], future.result()) for future in as_completed(futures))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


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
