"""What a sweep of one model will compute, checked before any of it is. Planning needs no weights."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from ropebench.data.samples import Sample
from ropebench.errors import UsageError
from ropebench.models.backend import Request
from ropebench.models.model import Model
from ropebench.results.records import Cell, Response
from ropebench.rope.catalog import format_method
from ropebench.rope.encoding import Encoding
from ropebench.rope.settings import AS_PUBLISHED, CONTROLS, Setting
from ropebench.tasks.task import Task

DEFAULT_TARGETS = 512


@dataclass(frozen=True)
class Job:
    """One task of one cell, over all samples."""

    task: Task
    length: int
    shown: int
    """How many of the input's last tokens the model sees."""
    encoding: Encoding

    def request(self, sample: Sample) -> Request:
        return _request(self.task, sample, self.length, self.shown)

    def scores(self, sample: Sample, response: Response) -> dict[str, list[list[float]]]:
        scores = self.task.score(sample, self.request(sample), response)
        return {name: [np.atleast_1d(part).tolist() for part in pair] for name, pair in scores.items()}

    @property
    def work(self) -> float:
        return work(self.task.model, self.shown)


Plan = list[tuple[Cell, list[Job]]]


@lru_cache(maxsize=64)  # Many settings ask the same.
def _request(task: Task, sample: Sample, length: int, shown: int) -> Request:
    return task.probe(sample, length).checked(task.name, length, shown).cropped(shown, task.model.bos)


def work(model: Model, length: int) -> float:
    """In proportion to the time of a pass: attention overtakes the other layers near twelve times the width."""
    return length * (1 + length / (12 * model.config.hidden_size))


def reference_length(model: Model, span: int) -> int:
    return min(model.geometry.trained_length, span)


def default_targets(model: Model, shortest: int) -> int:
    return max(1, min(DEFAULT_TARGETS, reference_length(model, shortest) // 2))


def plan_cells(
    model: Model, settings: list[Setting], lengths: list[int], tasks: list[Task], samples: list[Sample]
) -> Plan:
    """The reference first, then both controls and every setting at each length."""
    reference = reference_length(model, len(samples[0].tokens))
    shortest = min(reference, lengths[0])
    for task in tasks:
        if (needed := max(map(task.minimum_length, samples))) > shortest:
            fix = "fewer --targets" if needed == task.targets + 1 else "other --tasks"
            raise UsageError(
                f"The {task.name} task needs {needed} tokens or more, not {shortest}. Use longer lengths or {fix}."
            )
    settings = [*CONTROLS, *(setting.canonical(model) for setting in settings)]
    grid = dict.fromkeys([(AS_PUBLISHED, reference), *((setting, n) for n in lengths for setting in settings)])
    short_tasks = [short for task in tasks if (short := task.short_task())]
    plan: Plan = []
    for setting, length in grid:
        cell = plan_cell(model, setting, length, reference)
        jobs = [Job(task, length, setting.visible(model, length), cell.encoding) for task in tasks]
        jobs += [Job(task, reference, reference, cell.short_encoding) for task in short_tasks]
        if status := setting.unsupported_reason(model, length):
            cell.failures, jobs = {job.task.name: status for job in jobs}, []
        plan.append((cell, jobs))
    return plan


def plan_cell(model: Model, setting: Setting, length: int, reference: int) -> Cell:
    geometry = setting.rebased(model.geometry)
    return Cell(
        model=model.name,
        setting=setting.label,
        length=length,
        method=format_method(setting.method),
        base=geometry.base,
        factor=setting.method.resolve_factor(geometry, length, setting.factor),
        fixed_factor=setting.factor is not None,
        encoding=setting.encoding(model, setting.visible(model, length)),
        short_encoding=setting.encoding(model, reference, chosen_for=length),
    )
