"""One model's cells, arranged for comparison."""

import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from ropebench.results.records import CROP, PUBLISHED, Cell, Metric, ModelInfo, Run
from ropebench.results.statistics import Estimate, estimate, format_estimate, on_scale
from ropebench.rope.catalog import METHODS
from ropebench.rope.geometry import Floats


def method_index(method: str) -> int:
    """A method's place in the table of methods, which fixes its order and colour everywhere."""
    name = method.partition(":")[0]
    return list(METHODS).index(name) if name in METHODS else len(METHODS)


@dataclass(frozen=True, eq=False)
class ModelResults:
    model: str
    info: ModelInfo
    metrics: dict[str, Metric]
    settings: dict[str, dict[int, Cell]]
    """For each setting's label, its cells by length, both in order."""
    _sums: dict[tuple[str, str, int], Floats] = field(default_factory=dict)

    @cached_property
    def cells(self) -> list[Cell]:
        return [cell for by_length in self.settings.values() for cell in by_length.values()]

    @cached_property
    def reference(self) -> Cell | None:
        return self.settings.get(PUBLISHED, {}).get(self.info.reference_length)

    @cached_property
    def lengths(self) -> list[int]:
        return sorted({cell.length for cell in self.cells})

    @cached_property
    def samples(self) -> int:
        """How many samples every cell has. Comparisons use only those, so that all stand on the same text."""
        return min((len(results) for cell in self.cells for results in cell.results.values()), default=0)

    @cached_property
    def measured(self) -> list[Metric]:
        """The metrics of which some cell has a value."""
        tasks = {task for cell in self.cells for task in cell.results}
        return [metric for metric in self.metrics.values() if metric.task in tasks]

    @property
    def judged(self) -> list[Metric]:
        return [metric for metric in self.measured if metric.judged]

    def of_kind(self, kind: str) -> Metric | None:
        return next((metric for metric in self.measured if metric.kind == kind), None)

    def at(self, length: int) -> list[Cell]:
        return [by_length[length] for by_length in self.settings.values() if length in by_length]

    def crop(self, length: int) -> Cell | None:
        return self.settings.get(CROP, {}).get(length)

    def sums(self, metric: Metric, cell: Cell) -> Floats:
        """(2, samples): each sample's sum, then its count."""
        if (key := (metric.name, cell.setting, cell.length)) not in self._sums:
            scores = (result.scores[metric.name] for result in cell.results[metric.task])
            self._sums[key] = np.array([[sum(sums), sum(counts)] for sums, counts in scores], dtype=float).T
        return self._sums[key]

    def measure(self, metric: Metric, cell: Cell, samples: int | None = None) -> tuple[Estimate, int] | str:
        """The estimate and its number of samples, or the reason that there is none."""
        if metric.task not in cell.results:
            return cell.failures.get(metric.task, "not-run")
        sums, counts = self.sums(metric, cell)[:, :samples]
        if metric.baseline:
            baseline = self.metrics[metric.baseline]
            if self.reference is None or baseline.task not in self.reference.results:
                return "no-reference"
            theirs = self.sums(baseline, self.reference)[0, : len(sums)]
            sums, counts = (sums[: len(theirs)] - theirs) * (-1 if metric.kind == "gain" else 1), counts[: len(theirs)]
        found = on_scale(metric, estimate(sums, counts))
        return found if isinstance(found, str) else (found, len(sums))

    def estimate(self, metric: Metric, cell: Cell) -> Estimate | str:
        found = self.measure(metric, cell, self.samples)
        return found if isinstance(found, str) else found[0]

    def formatted(self, metric: Metric, cell: Cell, interval: bool = True) -> str:
        return format_estimate(metric, self.estimate(metric, cell), interval)

    def per_sample(self, metric: Metric, cell: Cell) -> Floats:
        return np.divide(*self.sums(metric, cell)[:, : self.samples])

    def mean(self, metric: Metric, cell: Cell) -> float:
        """On the scale of the loss, for perplexity. NaN, which fails every comparison, if the cell has no result."""
        return float(self.per_sample(metric, cell).mean()) if metric.task in cell.results else math.nan


def model_results(run: Run) -> list[ModelResults]:
    def order(cell: Cell) -> tuple[object, ...]:
        family = cell.setting not in (PUBLISHED, CROP), method_index(cell.method), cell.method
        return *family, cell.factor if cell.fixed_factor else 0, cell.base, cell.length

    found: dict[str, dict[str, dict[int, Cell]]] = {name: {} for name in run.header.models}
    for cell in sorted(run.cells.values(), key=order):
        if cell.model in found and (cell.results or cell.failures):
            found[cell.model].setdefault(cell.setting, {})[cell.length] = cell
    metrics = {metric.name: metric for metric in run.header.metrics}
    return [ModelResults(name, run.header.models[name], metrics, cells) for name, cells in found.items() if cells]
