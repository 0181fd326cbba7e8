"""Whether a setting works, fails or is undecided; which setting is best; and how far each one reaches."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby

from ropebench.options import format_length
from ropebench.results.model_results import ModelResults
from ropebench.results.records import CROP, Cell, Metric
from ropebench.results.statistics import Estimate, Statistic, format_change, format_difference, relative_change
from ropebench.rope.settings import NOT_APPLICABLE, TABLES_ONLY

# The best first.
WORKS, UNDECIDED, FAILS, NOT_MEASURED = VERDICTS = "works", "undecided", "fails", "not-measured"

# The margins: by what share a perplexity or a loss may rise, and what share of an accuracy must be kept.
ALLOWED_RISE, KEPT_SHARE = 0.1, 0.8
# A reference with less accuracy than this cannot do the task, and differences in it are noise.
MIN_REFERENCE_ACCURACY = 0.1
# Two settings tie if their difference is shown to be within this share of each margin.
TIE_SHARE = 0.25
# Each side of the verdict's intervals. Five looks at two tasks then give a false claim at most once in twenty.
TAIL, TASKS_AT_TAIL, SAMPLES_AT_TAIL = 0.005, 2, 48
# A rare document gains greatly from its far context. Samples that miss it agree too well on too high a loss, so on the
# low side of a perplexity, documents are taken to differ by at least this many nats.
LEAST_SPREAD_BELOW = 0.07
MAX_FORECAST_CLUSTERS = 10_000


@dataclass(frozen=True)
class Check:
    """One metric of one cell, against the reference on the samples that both have."""

    metric: Metric
    difference: Statistic
    margin: float
    """The difference at which the setting stops working: above 0 for a loss, and below 0 for an accuracy."""
    tail: float
    least_spread_below: float = 0

    @property
    def _below(self) -> Statistic:
        """What sets the interval's low end."""
        found = self.difference
        floor = self.least_spread_below / math.sqrt(found.clusters) if found.error > 0 else 0
        return replace(found, floor=max(found.floor, floor))

    @cached_property
    def change(self) -> Estimate:
        low, high = self._below.interval(self.tail).low, self.difference.interval(self.tail).high
        limit = 1 if self.metric.kind == "accuracy" else math.inf
        return Estimate(self.difference.value, max(low, -limit), min(high, limit))

    @property
    def _towards_margin(self) -> Statistic:
        return self._below if self.difference.value > self.margin else self.difference

    @property
    def slack(self) -> float:
        """How far inside the margin the estimate lies."""
        return (self.difference.value - self.margin) * (1 if self.metric.higher_is_better else -1)

    @cached_property
    def verdict(self) -> str:
        half = self._towards_margin.half_width(self.tail)  # NaN, with no interval, passes neither test.
        return WORKS if self.slack >= half else FAILS if -self.slack > half else UNDECIDED

    @property
    def clusters_needed(self) -> float:
        """With how many the interval would clear the margin, if the estimate and the spread stayed as they are."""
        clusters = self.difference.clusters + 1
        while self._towards_margin.half_width(self.tail, clusters) > abs(self.slack):
            if (clusters := math.ceil(1.1 * clusters)) > MAX_FORECAST_CLUSTERS:
                return math.inf
        return clusters

    @property
    def reason(self) -> str:
        metric, found = self.metric, self.difference
        text, margin = f"{metric.name} {format_change(metric, self.change)}", format_difference(metric, self.margin)
        if self.verdict == WORKS:
            return f"{text} is within its margin of {margin}"
        if self.verdict == FAILS:
            excess = f"{-self.slack:.3f}"
            if metric.kind == "perplexity":
                points = 100 * (relative_change(found.value) - relative_change(self.margin))
                excess = f"{points:,.{0 if points >= 100 else 1}f} points"
            return f"{text} misses its margin of {margin} by {excess}"
        if math.isnan(found.error):
            source = "one document" if found.samples > 1 else "one sample"
            return f"{text} has no interval from {source}; about 3 samples from separate documents would give one"
        if (needed := self.clusters_needed) == math.inf:
            return f"{text} lies so near its margin of {margin} that over {MAX_FORECAST_CLUSTERS:,} samples are needed"
        samples = math.ceil(needed * found.samples / found.clusters)
        documents = f" from {needed:,} documents" if samples > needed else ""
        return f"{text} straddles its margin of {margin}; about {samples:,} samples{documents} would settle it"


@dataclass(frozen=True)
class Judgement:
    verdict: str
    checks: list[Check]
    missing: dict[str, str]
    """For each task that has no result to compare, its status."""

    @property
    def samples(self) -> int:
        """The most that any task was compared on."""
        return max((check.difference.samples for check in self.checks), default=0)

    @property
    def reason(self) -> str:
        if self.verdict == NOT_MEASURED:
            statuses = (f"{task} has no result ({status})" for task, status in self.missing.items())
            return "; ".join(statuses) or "the reference can do none of the tasks"
        return "; ".join(check.reason for check in self.checks if check.verdict == self.verdict)


class Verdict:
    """The one rule by which every command judges cells and chooses among them."""

    def __init__(self, results: ModelResults) -> None:
        self.results = results
        asked = [metric for metric in results.metrics.values() if metric.judged and not metric.baseline]
        self.left_out = [metric for metric in asked if self._reference_cannot(metric)]
        self.metrics = [metric for metric in asked if metric not in self.left_out]
        self._judged: dict[tuple[str, int], Judgement] = {}

    def _reference_cannot(self, metric: Metric) -> bool:
        reference = self.results.reference
        if reference is None or metric.task not in reference.results:
            return False
        value = self.results.statistic(metric, reference).value
        return not value >= (MIN_REFERENCE_ACCURACY if metric.kind == "accuracy" else 0)

    def check(self, metric: Metric, cell: Cell, other: Cell) -> Check:
        """The cell against another, which is usually the reference."""
        difference, margin = self.results.difference(metric, cell, other), math.log1p(ALLOWED_RISE)
        if metric.kind != "perplexity":
            share = KEPT_SHARE if metric.higher_is_better else 1 + ALLOWED_RISE
            margin = (share - 1) * self.results.statistic(metric, other, difference.samples).value
            # This margin is itself measured, so the interval must also cover the distance from it.
            distance = self.results.difference(metric, cell, other, share)
            difference = replace(difference, error=max(difference.error, distance.error))
        # More tasks, and more rounds of samples, are more chances of a false claim.
        chances = max(1, len(self.metrics) / TASKS_AT_TAIL) * max(1, difference.samples / SAMPLES_AT_TAIL)
        is_skewed = metric.kind == "perplexity" and other is self.results.reference
        return Check(metric, difference, margin, TAIL / chances, LEAST_SPREAD_BELOW if is_skewed else 0)

    def judge(self, cell: Cell) -> Judgement:
        if (key := (cell.setting, cell.length)) not in self._judged:
            self._judged[key] = self._judge(cell)
        return self._judged[key]

    def _judge(self, cell: Cell) -> Judgement:
        reference, checks, missing = self.results.reference, [], {}
        for metric in self.metrics:
            if metric.task not in cell.results:
                missing[metric.task] = cell.failures.get(metric.task, "not-run")
            elif reference is None or metric.task not in reference.results:
                missing[metric.task] = "no-reference"
            else:
                checks.append(self.check(metric, cell, reference))
        found = {check.verdict for check in checks} | ({NOT_MEASURED} if missing or not checks else set())
        return Judgement(next(v for v in (FAILS, NOT_MEASURED, UNDECIDED, WORKS) if v in found), checks, missing)

    def works(self, cell: Cell) -> bool:
        return self.judge(cell).verdict == WORKS

    def rank(self, cells: Iterable[Cell]) -> list[Cell]:
        """By verdict, and among the undecided those that lean towards working first. `crop` is not ranked."""

        def standing(cell: Cell) -> tuple[int, bool, int]:
            judgement = self.judge(cell)
            outside = any(check.slack < 0 for check in judgement.checks)
            return VERDICTS.index(judgement.verdict), outside, len(judgement.missing)

        ranked = sorted((cell for cell in cells if cell.setting != CROP and cell.results), key=standing)
        return [cell for _, equals in groupby(ranked, standing) for cell in self._by_scores(list(equals))]

    def _by_scores(self, cells: list[Cell]) -> list[Cell]:
        """Those within the margin of the lowest perplexity, by how well they use the context; then the next such."""
        metrics = [metric for metric in self.metrics if all(metric.task in cell.results for cell in cells)]
        text = next((metric for metric in metrics if metric.kind == "perplexity"), None)
        deciding = next((metric for metric in metrics if metric is not text), text)
        first = self._losses(text, cells)
        second = self._losses(deciding and self.results.metrics[deciding.ranked_by or deciding.name], cells)
        tiers, limit = {}, -math.inf
        for index in sorted(range(len(cells)), key=first.__getitem__):
            tiers[index] = limit = limit if first[index] <= limit else first[index] + math.log1p(ALLOWED_RISE)
        return [cells[index] for index in sorted(tiers, key=lambda index: (tiers[index], second[index], index))]

    def _losses(self, metric: Metric | None, cells: list[Cell]) -> list[float]:
        """Lower is better. All are on the samples that the cells share."""
        if metric is None:
            return [0.0] * len(cells)
        shared, sign = min(len(cell.results[metric.task]) for cell in cells), -1 if metric.higher_is_better else 1
        return [sign * self.results.statistic(metric, cell, shared).value for cell in cells]

    def _against(self, cell: Cell, other: Cell) -> list[Check]:
        shared = (m for m in self.metrics if m.task in cell.results and m.task in other.results)
        return [self.check(metric, cell, other) for metric in shared]

    def tied(self, cell: Cell, other: Cell) -> bool:
        """Whether the two have one verdict, and are shown to be close on every task."""
        return self.judge(cell).verdict == self.judge(other).verdict and all(map(_is_close, self._against(cell, other)))

    def best(self, cells: Iterable[Cell]) -> Cell | None:
        """The first in rank or, of those that tie with it, the one that costs least on short inputs."""
        ranked, cost = self.rank(cells), self.results.of_kind("cost")
        tied = [cell for cell in ranked if cell is ranked[0] or self.tied(cell, ranked[0])]
        if not tied or cost is None or not all(cost.task in cell.results for cell in tied):
            return next(iter(tied), None)
        costs = self._losses(cost, tied)
        return tied[costs.index(min(costs))]

    def against_crop(self, cell: Cell) -> str:
        """A sentence, or nothing where cropping changes nothing."""
        crop = self.results.crop(cell.length)
        checks = self._against(cell, crop) if crop and cell.length > self.results.info.geometry.trained_length else []
        outcomes = [f"{outcome} on {check.metric.name}" for check in checks if (outcome := _outcome(check))]
        return f"Against crop it is {' and '.join(outcomes)}." if outcomes else ""

    def effective_length(self, setting: str) -> int | None:
        """The longest length at which the setting works, with no failure between the reference's and there."""
        longest = None
        for length, cell in self.results.settings[setting].items():
            if self.works(cell):
                longest = length
            elif self.judge(cell).verdict == FAILS and length > self.results.info.reference_length:
                break
        return longest

    def reach(self, setting: str) -> str:
        """The effective length in words, such as "8k (16k undecided)"."""
        longest, cells = self.effective_length(setting), self.results.settings[setting]
        if all({NOT_APPLICABLE, TABLES_ONLY} & set(cell.failures.values()) for cell in cells.values()):
            return NOT_APPLICABLE
        if longest == max(cells):
            return f"{format_length(max(cells))} or more"
        beyond = [length for length in cells if length > max(longest or 0, self.results.info.reference_length)]
        following = min(beyond, default=max(cells))
        state, name = self.judge(cells[following]).verdict.replace("-", " "), format_length(following)
        if longest is None:
            return f"below {name}" if state == FAILS else f"{state} at {name}"
        return format_length(longest) if state == FAILS else f"{format_length(longest)} ({name} {state})"


def _is_close(check: Check) -> bool:
    return abs(check.change.value) + check.change.high - check.change.value <= TIE_SHARE * abs(check.margin)


def _outcome(check: Check) -> str | None:
    if _is_close(check):
        return "tied"
    if check.change.low > 0 or check.change.high < 0:
        return "better" if (check.change.value > 0) == check.metric.higher_is_better else "worse"
    return None
