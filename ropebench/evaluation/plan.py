"""What a sweep of one model will compute, checked before any of it is."""

from dataclasses import dataclass
from functools import cached_property

from ropebench.data.samples import Sample
from ropebench.errors import UsageError
from ropebench.files import digest
from ropebench.models.model import Model
from ropebench.results.records import SHORT_TEXT, Cell
from ropebench.rope.catalog import format_method
from ropebench.rope.encoding import Encoding
from ropebench.rope.settings import CONTROLS, PUBLISHED, Setting
from ropebench.tasks.needle import NeedleTask
from ropebench.tasks.passkey import Passkey
from ropebench.tasks.task import Probe, Task
from ropebench.tasks.text import Text

# Raise this when the same tokens, weights and encoding come to give another result.
PROTOCOL = 1
DEFAULT_TARGETS = 512
TASKS: dict[str, type[Task]] = {"text": Text, "needle": NeedleTask, "passkey": Passkey}


@dataclass(frozen=True)
class Job:
    """One task of one cell, over all samples."""

    name: str
    task: Task
    length: int
    shown: int
    """How many of the input's last tokens the model sees."""
    encoding: Encoding

    def probe(self, sample: Sample) -> Probe:
        probe = self.task.probe(sample, self.length)
        return probe.checked(self.name, self.length, self.shown).cropped(self.shown, self.task.model.bos)

    @cached_property
    def context(self) -> str:
        """A hash of all that a result depends on, but for the input."""
        model = self.task.model
        return digest([PROTOCOL, model.fingerprint, str(model.dtype), self.encoding.as_dict()])

    @property
    def work(self) -> float:
        return work(self.task.model, self.shown)


def work(model: Model, length: int) -> float:
    """In proportion to the time of a pass: attention overtakes the other layers near twelve times the width."""
    return length * (1 + length / (12 * model.config["hidden_size"]))


def reference_length(model: Model, span: int) -> int:
    return min(model.geometry.trained_length, span)


def default_targets(model: Model, shortest: int) -> int:
    return max(1, min(DEFAULT_TARGETS, reference_length(model, shortest) // 2))


def plan_cells(
    model: Model, settings: list[Setting], lengths: list[int], tasks: dict[str, Task], samples: list[Sample]
) -> list[tuple[Cell, list[Job]]]:
    """The reference first, then both controls and every setting at each length."""
    reference = reference_length(model, len(samples[0].tokens))
    shortest = min(reference, lengths[0])
    for name, task in tasks.items():
        if (needed := max(map(task.minimum_length, samples))) > shortest:
            fix = "fewer --targets" if name == "text" else "other --tasks"
            raise UsageError(
                f"The {name} task needs {needed} tokens or more, not {shortest}. Use longer lengths or {fix}."
            )
    settings = [*CONTROLS, *(setting.canonical(model) for setting in settings)]
    grid = dict.fromkeys([(PUBLISHED, reference), *((setting, length) for length in lengths for setting in settings)])
    return [plan_cell(model, setting, length, reference, tasks) for setting, length in grid]


def plan_cell(
    model: Model, setting: Setting, length: int, reference: int, tasks: dict[str, Task]
) -> tuple[Cell, list[Job]]:
    shown = setting.visible(model, length)
    encoding, short = setting.encoding(model, shown), setting.encoding(model, reference, chosen_for=length)
    jobs = [Job(name, task, length, shown, encoding) for name, task in tasks.items()]
    if "text" in tasks:
        jobs.append(Job(SHORT_TEXT, tasks["text"], reference, reference, short))
    geometry = setting.rebased(model.geometry)
    cell = Cell(
        model=model.name,
        setting=setting.label,
        length=length,
        method=format_method(setting.method),
        base=geometry.base,
        factor=setting.method.resolve_factor(geometry, length, setting.factor),
        fixed_factor=setting.factor is not None,
        encoding=encoding.as_dict(),
        short_encoding=short.as_dict(),
    )
    if status := setting.unsupported_reason(model, length):
        cell.failures = {job.name: status for job in jobs}
        return cell, []
    return cell, jobs
