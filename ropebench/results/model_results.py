"""One model's cells, arranged for comparison."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from ropebench.errors import UsageError
from ropebench.files import evolve
from ropebench.results.records import CROP, PUBLISHED, RUN, SERVED, Cell, Metric, ModelInfo, Run, find_runs, load_run
from ropebench.results.statistics import Estimate, Statistic, Total, format_estimate, on_scale, weighted_ratios
from ropebench.rope.catalog import METHODS, format_method, parse_method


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
    samples: int
    """How many samples every cell of the run has. Values that stand side by side use only those."""
    guests: dict[str, ModelInfo] = field(default_factory=dict)
    _totals: dict[tuple[str, str, int], list[Total]] = field(default_factory=dict, init=False)

    @cached_property
    def cells(self) -> list[Cell]:
        return [cell for by_length in self.settings.values() for cell in by_length.values()]

    @cached_property
    def reference(self) -> Cell | None:
        """The unscaled model at its trained length or, where only a server was measured, that."""
        return (self.settings.get(PUBLISHED) or self.settings.get(SERVED, {})).get(self.info.reference_length)

    @cached_property
    def lengths(self) -> list[int]:
        return sorted({cell.length for cell in self.cells})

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

    def find(self, cells: Iterable[Cell], text: str) -> list[Cell]:
        """The cell with this very label, or else those of the method at any base, factor and options."""
        cells, text = list(cells), " ".join(text.split())
        labelled = [cell for cell in cells if cell.setting.lower() == text.lower() != cell.method.lower()]
        matches = labelled or [cell for cell in cells if cell.method.lower() == text.lower()]
        matches = matches or [cell for cell in cells if cell.method.partition(":")[0] == text.lower()]
        if not matches and " x" not in text and " base=" not in text:
            matches = [cell for cell in cells if cell.method == format_method(parse_method(text))]
        if not matches:
            known = ", ".join(dict.fromkeys(cell.setting for cell in cells))
            raise UsageError(f"The run has no {text} here, only: {known}.")
        return matches

    def exportable(self, cell: Cell) -> tuple[ModelInfo, Cell]:
        """The model and the cell to tell an engine of. A guest is another checkpoint, run as it is published."""
        if guest := self.guests.get(cell.setting):
            return guest, evolve(cell, setting=PUBLISHED, method=PUBLISHED)
        return self.info, cell

    @cached_property
    def _documents(self) -> list[str]:
        """Each sample's document. Copies of a span count as the first's."""
        first: dict[str, str] = {}
        return [first.setdefault(sample.hash, sample.document) for sample in self.info.samples]

    @property
    def has_one_document(self) -> bool:
        """Samples come from each document in turn, so if two share the only one, no other is long enough."""
        return len(self._documents) > 1 and len(set(self._documents)) == 1

    def _clusters(self, metric: Metric, samples: int) -> Sequence[Hashable]:
        known = self._documents[:samples] if metric.clustered else []
        return [*known, *range(len(known), samples)]

    def totals(self, metric: Metric, cell: Cell) -> list[Total]:
        if (key := (metric.name, cell.setting, cell.length)) not in self._totals:
            scores = (result.scores.get(metric.name, [[], []]) for result in cell.results.get(metric.task, ()))
            self._totals[key] = [(sum(sums), sum(counts)) for sums, counts in scores]
        return self._totals[key]

    def statistic(self, metric: Metric, cell: Cell, samples: int | None = None) -> Statistic:
        """Of the loss, for a perplexity. Its value is NaN, which fails every comparison, if there is no result."""
        totals = self.totals(metric, cell)[:samples]
        return weighted_ratios([(1, totals)], self._clusters(metric, len(totals)), metric.kind == "accuracy")

    def difference(self, metric: Metric, cell: Cell, other: Cell, share: float = 1.0) -> Statistic:
        """The cell's value minus `share` times the other's, on the samples that both have."""
        pairs = list(zip(cell.results.get(metric.task, ()), other.results.get(metric.task, ()), strict=False))
        terms = [(1, self.totals(metric, cell)), (-share, self.totals(metric, other))]
        found = weighted_ratios(terms, self._clusters(metric, len(pairs)), metric.kind == "accuracy")
        if pairs and all(ours.key == theirs.key for ours, theirs in pairs):  # One computation has no sampling error.
            return Statistic(found.value, 0, 0, found.samples, found.clusters)
        return found

    def measure(self, metric: Metric, cell: Cell, samples: int | None = None) -> tuple[Estimate, int] | str:
        """The estimate with its 95% interval and its number of samples, or the reason that there is none."""
        if metric.task not in cell.results:
            return cell.failures.get(metric.task, "not-run")
        if metric.baseline:
            baseline, sign = self.metrics[metric.baseline], -1 if metric.kind == "gain" else 1
            if self.reference is None or baseline.task not in self.reference.results:
                return "no-reference"
            totals = self.totals(metric, cell)[:samples]
            terms = [(sign, totals), (-sign, self.totals(baseline, self.reference))]
            statistic = weighted_ratios(terms, self._clusters(metric, len(totals)), binomial=False)
        else:
            statistic = self.statistic(metric, cell, samples)
        found = on_scale(metric, statistic.interval())
        return found if isinstance(found, str) else (found, statistic.samples)

    def estimate(self, metric: Metric, cell: Cell) -> Estimate | str:
        """On the samples that all cells share, unless it is a difference from the reference anyway."""
        found = self.measure(metric, cell, None if metric.baseline else self.samples)
        return found if isinstance(found, str) else found[0]

    def formatted(self, metric: Metric, cell: Cell, interval: bool = True) -> str:
        return format_estimate(metric, self.estimate(metric, cell), interval)


def model_results(run: Run) -> list[ModelResults]:
    def order(cell: Cell) -> tuple[object, ...]:
        family = cell.setting not in (PUBLISHED, CROP), method_index(cell.method), cell.method
        return *family, cell.factor if cell.fixed_factor else 0, cell.base, cell.length

    header = run.header
    found: dict[str, dict[str, dict[int, Cell]]] = {name: {} for name in header.models}
    for cell in sorted(run.cells.values(), key=order):
        if cell.model in found and (cell.results or cell.failures):
            found[cell.model].setdefault(cell.setting, {})[cell.length] = cell
    metrics = {metric.name: metric for metric in header.metrics}
    shared = min((len(results) for cell in run.cells.values() for results in cell.results.values()), default=0)
    return [
        ModelResults(name, header.models[name], metrics, cells, shared, header.guests)
        for name, cells in found.items()
        if cells
    ]


def open_results(folder: Path, model: str | None) -> ModelResults:
    """One model's results, from a run folder or from a folder with one run below it."""
    below = [] if (folder / RUN).exists() else find_runs(folder)
    if len(below) > 1:
        raise UsageError(f"{folder} holds several runs. Name one: {', '.join(map(str, below[:10]))}.")
    found = model_results(load_run(below[0] if below else folder))
    chosen = [results for results in found if model in (None, results.model)]
    if len(chosen) != 1:
        names = ", ".join(results.model for results in found)
        raise UsageError(
            f"Choose a model of the run with --model: {names}." if found else "The run has no results yet."
        )
    return chosen[0]
