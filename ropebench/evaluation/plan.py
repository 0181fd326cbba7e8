"""What a sweep of one model will compute, checked before any of it is. Planning needs no weights."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from ropebench.data.samples import Sample
from ropebench.errors import UsageError
from ropebench.files import evolve
from ropebench.models.backend import Backend, Request
from ropebench.models.model import Model
from ropebench.models.server import ServerBackend
from ropebench.results.model_config import ModelConfig
from ropebench.results.records import SERVED, Cell, Response
from ropebench.rope.catalog import format_method
from ropebench.rope.encoding import Encoding
from ropebench.rope.settings import AS_PUBLISHED, CONTROLS, Setting
from ropebench.tasks.needle import DEPTHS, NeedleTask
from ropebench.tasks.task import Task

# By default the scored text is half of the shortest input, and there is a set of needles for so many of its tokens.
MAX_TARGETS, TOKENS_PER_NEEDLE_SET, MAX_NEEDLE_SETS = 4096, 1024, 16


@dataclass(frozen=True)
class Job:
    """One task of one cell, over all samples."""

    backend: Backend
    task: Task
    length: int
    shown: int
    """How many of the input's last tokens the model sees."""
    encoding: Encoding
    sampled_with: str
    """The task whose number of samples it takes: itself, or the one that it is the short task of."""

    def request(self, sample: Sample) -> Request:
        return _request(self.task, sample, self.length, self.shown)

    def scores(self, sample: Sample, response: Response) -> dict[str, list[list[float]]]:
        scores = self.task.score(sample, self.request(sample), response)
        return {name: [np.atleast_1d(part).tolist() for part in pair] for name, pair in scores.items()}

    @property
    def work(self) -> float:
        return work(self.task.model, self.shown) * self.task.cost(self.shown)


Plan = list[tuple[Cell, list[Job]]]


@lru_cache(maxsize=64)  # Many settings ask the same.
def _request(task: Task, sample: Sample, length: int, shown: int) -> Request:
    return task.probe(sample, length).checked(task.name, length, shown).cropped(shown, task.model.bos)


def work(model: Model, length: int) -> float:
    return operations(model.config, length)


def operations(config: ModelConfig, length: int) -> float:
    """About how many floating-point operations a pass takes: the layers' matmuls, then attention."""
    width = config.hidden_size
    return config.num_hidden_layers * length * (24 * width**2 + 2 * width * length)


def reference_length(model: Model, span: int) -> int:
    return min(model.geometry.trained_length, span)


def default_targets(model: Model, shortest: int) -> int:
    return max(1, min(MAX_TARGETS, reference_length(model, shortest) // 2))


def default_needles(model: Model, shortest: int) -> int:
    return DEPTHS * min(max(reference_length(model, shortest) // TOKENS_PER_NEEDLE_SET, 1), MAX_NEEDLE_SETS)


def plan_cells(
    backend: Backend,
    settings: list[Setting],
    lengths: list[int],
    tasks: list[Task],
    samples: list[Sample],
    guests: Mapping[str, Backend],
) -> Plan:
    """The reference first, then both controls and every setting at each length, then each guest as it is published."""
    model = backend.model
    reference = reference_length(model, len(samples[0].tokens))
    shortest = min(reference, lengths[0])
    for task in tasks:
        if (needed := max(map(task.minimum_length, samples))) > shortest:
            fix = "fewer --needles, or other --tasks" if isinstance(task, NeedleTask) else "other --tasks"
            fix = "fewer --targets" if needed == task.targets + 1 else fix
            raise UsageError(
                f"The {task.name} task needs {needed} tokens or more, not {shortest}. Use longer lengths or {fix}."
            )
    short_tasks = {task.name: short for task in tasks if (short := task.short_task())}
    if isinstance(backend, ServerBackend):  # It is its own reference, so its cost on short inputs would always be 0.
        short_tasks = {}

    def planned(runner: Backend, setting: Setting, length: int) -> tuple[Cell, list[Job]]:
        cell, shown = plan_cell(runner.model, setting, length, reference), setting.visible(runner.model, length)
        if isinstance(runner, ServerBackend):  # What a server runs is unknown, and the same for every request.
            cell = evolve(cell, encoding=Encoding(()), short_encoding=Encoding(()))
            cell = evolve(cell, setting=SERVED, method=SERVED) if setting == AS_PUBLISHED else cell
        jobs = [Job(runner, task, length, shown, cell.encoding, task.name) for task in tasks]
        jobs += [
            Job(runner, task, reference, reference, cell.short_encoding, name) for name, task in short_tasks.items()
        ]
        if status := setting.unsupported_reason(runner.model, length):
            cell.failures, jobs = {job.task.name: status for job in jobs}, []
        return cell, jobs

    settings = [*CONTROLS, *(setting.canonical(model) for setting in settings)]
    grid = dict.fromkeys([(AS_PUBLISHED, reference), *((setting, n) for n in lengths for setting in settings)])
    plan = [planned(backend, setting, length) for setting, length in grid]
    for label, guest in guests.items():
        for cell, jobs in (planned(guest, AS_PUBLISHED, length) for length in lengths):
            plan.append((evolve(cell, model=model.name, setting=label, method=label), jobs))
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
