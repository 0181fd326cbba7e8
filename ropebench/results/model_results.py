"""One model's cells, arranged for comparison."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ropebench.results.records import CROP, PUBLISHED, Cell, Run
from ropebench.results.statistics import METRICS, Estimate, own_metrics
from ropebench.rope.catalog import METHODS
from ropebench.rope.geometry import Floats, Geometry


def method_index(method: str) -> int:
    """A method's place in the table of methods, which fixes its order and colour everywhere."""
    name = method.partition(":")[0]
    return list(METHODS).index(name) if name in METHODS else len(METHODS)


@dataclass(frozen=True, eq=False)
class ModelResults:
    model: str
    entry: dict[str, Any]
    settings: dict[str, dict[int, Cell]]
    """For each setting's label, its cells by length, both in order."""
    _estimates: dict[tuple[str, str, int], Estimate | str] = field(default_factory=dict)
    _per_sample: dict[tuple[str, str, int], Floats] = field(default_factory=dict)

    @cached_property
    def cells(self) -> list[Cell]:
        return [cell for by_length in self.settings.values() for cell in by_length.values()]

    @property
    def geometry(self) -> Geometry:
        return Geometry(**self.entry["geometry"])

    @cached_property
    def reference(self) -> Cell | None:
        return self.settings.get(PUBLISHED, {}).get(self.entry["reference_length"])

    @cached_property
    def lengths(self) -> list[int]:
        return sorted({cell.length for cell in self.cells})

    @cached_property
    def samples(self) -> int:
        """How many samples every cell has. Comparisons use only those, so that all stand on the same text."""
        return min((len(results) for cell in self.cells for results in cell.results.values()), default=0)

    @cached_property
    def tasks(self) -> list[str]:
        return sorted({task for cell in self.cells for task in (*cell.results, *cell.failures)})

    @cached_property
    def metrics(self) -> list[str]:
        return [name for name, metric in METRICS.items() if metric.task in self.tasks] + own_metrics(self.tasks)

    def has(self, metric: str) -> bool:
        return any(METRICS[metric].task in cell.results for cell in self.cells)

    def at(self, length: int) -> list[Cell]:
        return [by_length[length] for by_length in self.settings.values() if length in by_length]

    def crop(self, length: int) -> Cell | None:
        return self.settings.get(CROP, {}).get(length)

    def estimate(self, metric: str, cell: Cell) -> Estimate | str:
        if (key := (metric, cell.setting, cell.length)) not in self._estimates:
            measured = METRICS[metric].measure(cell, self.reference, self.samples)
            self._estimates[key] = measured if isinstance(measured, str) else measured[0]
        return self._estimates[key]

    def mean(self, metric: str, cell: Cell) -> float:
        """On the scale of the loss, for perplexity. NaN, which fails every comparison, if the cell has no result."""
        return float(self.per_sample(metric, cell).mean()) if METRICS[metric].task in cell.results else math.nan

    def per_sample(self, metric: str, cell: Cell) -> Floats:
        if (key := (metric, cell.setting, cell.length)) not in self._per_sample:
            self._per_sample[key] = METRICS[metric].per_sample(cell, self.samples)
        return self._per_sample[key]


def grids(run: Run) -> list[ModelResults]:
    def order(cell: Cell) -> tuple[object, ...]:
        factor = cell.factor if cell.fixed_factor else 0
        return (
            cell.setting not in (PUBLISHED, CROP),
            method_index(cell.method),
            cell.method,
            factor,
            cell.base,
            cell.length,
        )

    found: dict[str, dict[str, dict[int, Cell]]] = {name: {} for name in run.header["models"]}
    for cell in sorted(run.cells.values(), key=order):
        if cell.model in found and (cell.results or cell.failures):
            found[cell.model].setdefault(cell.setting, {})[cell.length] = cell
    return [ModelResults(name, run.header["models"][name], settings) for name, settings in found.items() if settings]
