"""Sampling in rounds: a few samples for every cell, then twice as many wherever more could change the answer.

What a round asks for depends only on the results of the rounds before it, and its cost is counted as if nothing were
stored. So a repeated or resumed command makes the same decisions, and finds the finished ones answered.
"""

import copy
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from ropebench.data.samples import Sample
from ropebench.distributed import on_rank_zero
from ropebench.errors import UsageError
from ropebench.evaluation.folder import RunFolder
from ropebench.evaluation.plan import Job, Plan
from ropebench.evaluation.prepare import MAX_SAMPLES
from ropebench.evaluation.runner import execute
from ropebench.files import evolve
from ropebench.results.model_results import model_results
from ropebench.results.records import CROP, Cell, Run
from ropebench.results.verdict import FAILS, UNDECIDED, Verdict
from ropebench.terminal import log

FIRST_ROUND = 3
# With no time limit, later rounds may cost this share of the first, or so many operations if that is more (about
# twenty seconds of two cores), and a cell gets at most so many samples.
LATER_SHARE, LEAST_WORK, MOST_SAMPLES = 0.75, 4e12, 48
# A checkpoint that is judged against its original took long to train, so its verdict is worth more.
CHECKPOINT_SHARE = 3
# A smaller step than this would be one more look at the data for little more evidence.
LEAST_GROWTH = 1.25

# The cells that want more samples, the most urgent first, each with the tasks that do.
Policy = Callable[[Verdict], list[tuple[Cell, set[str]]]]
# For each cell of the plan and each of its jobs, a number of samples.
Counts = list[list[int]]


@dataclass(frozen=True)
class Budget:
    samples: int | None = None
    """Exactly so many for every cell, with no later rounds."""
    deadline: float = math.inf
    """By `time.monotonic`. It takes the place of the limit on work."""
    first_round: int = FIRST_ROUND
    later_share: float = LATER_SHARE


def deadline_after(minutes: float | None) -> float:
    if minutes is not None and not 0 < minutes < math.inf:
        raise UsageError(f"--minutes must be a number above 0, not {minutes}.")
    return time.monotonic() + 60 * (minutes or math.inf)


def undecided(verdict: Verdict) -> list[tuple[Cell, set[str]]]:
    """The policy of a sweep. Cells that could extend an effective length come first, and of those the shortest."""
    results, wanted = verdict.results, []
    shortest = min(results.info.reference_length + 1, results.lengths[-1])
    for setting, cells in results.settings.items():
        past_a_failure = False
        for cell in (cell for cell in cells.values() if cell.length >= shortest and setting != CROP):
            judgement = verdict.judge(cell)
            if judgement.verdict == UNDECIDED:
                metrics = (check.metric for check in judgement.checks if check.verdict == UNDECIDED)
                tasks = {metric.task for metric in metrics if not (metric.clustered and results.has_one_document)}
                wanted.append(((past_a_failure, cell.length), cell, tasks))
            past_a_failure = past_a_failure or judgement.verdict == FAILS
    return [(cell, tasks) for _, cell, tasks in sorted(wanted, key=lambda item: item[0])]


def measure(
    folder: RunFolder,
    plan: Plan,
    draw: Callable[[int], list[Sample]],
    budget: Budget,
    policy: Policy = undecided,
    prepare: Callable[[int], object] = int,
) -> None:
    """Fill the plan's cells. Every rank calls this.

    `draw(n)` gives the first n samples, or all that the corpus has. `prepare(n)` is called before they are used.
    """
    done: Counts = [[0] * len(jobs) for _, jobs in plan]

    def run(counts: Counts, title: str) -> bool:
        """False if the time ran out."""
        samples = draw(max((count for its in counts for count in its), default=1))
        folder.add_samples(plan[0][0].model, samples)
        prepare(len(samples))
        orders = []
        for (cell, jobs), its, before in zip(plan, counts, done, strict=True):
            grown = {job: count for job, count, earlier in zip(jobs, its, before, strict=True) if count > earlier}
            orders += [(cell, grown)] if grown or not jobs else []
        done[:] = counts
        return execute(folder.run, orders, samples, title, budget.deadline)

    first = len(draw(budget.samples or budget.first_round))
    # Against a clock, even the first round goes in steps, so that all cells have some result when the time is up.
    steps = [1 << power for power in range((first - 1).bit_length())] if budget.deadline < math.inf else []
    in_time = all(run([[step] * len(jobs) for _, jobs in plan], f"{len(plan)} cells") for step in (*steps, first))
    if in_time and budget.samples is None:
        scheduler, number = _Scheduler(folder, plan, draw, budget, policy, first), 1
        while in_time and (counts := on_rank_zero(lambda: scheduler.next_round(done))):
            in_time = run(counts, f"Round {(number := number + 1)}")
    if not in_time:
        log("The time is up. Repeat the command to go on from here.")


class _Scheduler:
    def __init__(
        self,
        folder: RunFolder,
        plan: Plan,
        draw: Callable[[int], list[Sample]],
        budget: Budget,
        policy: Policy,
        first: int,
    ) -> None:
        self.folder, self.plan, self.draw, self.policy = folder, plan, draw, policy
        self.places = {(cell.setting, cell.length): index for index, (cell, _) in enumerate(plan)}
        # Cells share a job where they have one encoding, and it is paid for once.
        self.paid: dict[Job, int] = {job: first for _, jobs in plan for job in jobs}
        timed, spent = budget.deadline < math.inf, first * sum(job.work for job in self.paid)
        self.work_left = math.inf if timed else max(budget.later_share * spent, LEAST_WORK)
        self.most = MAX_SAMPLES if timed else MOST_SAMPLES

    def next_round(self, done: Counts) -> Counts | None:
        counts, limits = copy.deepcopy(done), set()
        for index, task, count in self._wanted(done):
            most = len(self.draw(min(2 * count, self.most)))
            least = most if most < min(2 * count, self.most) else math.ceil(LEAST_GROWTH * count)
            jobs = self._jobs(index, task)
            sizes = (
                size for size in range(most, max(least, count + 1) - 1, -1) if self._cost(jobs, size) <= self.work_left
            )
            if size := next(sizes, None):
                self.work_left -= self._cost(jobs, size)
                for (cell, place), job in jobs.items():
                    counts[cell][place], self.paid[job] = max(counts[cell][place], size), max(self.paid[job], size)
            elif most == count < self.most:
                limits.add(
                    f"The corpus holds only {count} samples of this span. More documents would settle more cells."
                )
            else:
                limits.add("The default budget is spent. --minutes would settle more cells.")
        if counts != done:
            return counts
        for limit in sorted(limits):
            log(limit)
        return None

    def _jobs(self, index: int, task: str) -> dict[tuple[int, int], Job]:
        """Those of a cell's task, and those that it is compared with: the reference's, which is first, and crop's."""
        cells = {index, 0, self.places.get((CROP, self.plan[index][0].length), 0)}
        found = ((cell, place, job) for cell in cells for place, job in enumerate(self.plan[cell][1]))
        return {(cell, place): job for cell, place, job in found if job.sampled_with == task}

    def _cost(self, jobs: dict[tuple[int, int], Job], size: int) -> float:
        return sum(job.work * max(0, size - self.paid[job]) for job in set(jobs.values()))

    def _wanted(self, done: Counts) -> list[tuple[int, str, int]]:
        """Each open task: its cell's place in the plan, its name, and how many samples it has."""
        run = self.folder.run
        assert run is not None
        wanted: dict[tuple[int, str, int], None] = {}
        # A folder may hold more samples than these rounds have reached. What those leave open is open too.
        for limits in (done, None):
            for results in model_results(self._view(run, limits)):
                for cell, tasks in self.policy(Verdict(results)):
                    index = self.places[cell.setting, cell.length]
                    for job, count in zip(self.plan[index][1], done[index], strict=True):
                        # A task with fewer results than were asked for has failed, and would fail again.
                        if job.task.name in tasks and len(cell.results[job.task.name]) >= count:
                            wanted[index, job.task.name, count] = None
        return list(wanted)

    def _view(self, run: Run, limits: Counts | None) -> Run:
        """The run as far as the plan goes."""
        cells = {}
        for index, (fresh, jobs) in enumerate(self.plan):
            if jobs and (stored := run.cells.get(fresh.identity)):
                sizes = {job.task.name: limits[index][place] if limits else None for place, job in enumerate(jobs)}
                results = {task: its[: sizes[task]] for task, its in stored.results.items() if task in sizes}
                cells[stored.identity] = evolve(stored, results=results)
        tasks = {job.task.name for _, jobs in self.plan for job in jobs}
        return Run(run.folder, evolve(run.header, metrics=[m for m in run.header.metrics if m.task in tasks]), cells)
