"""Ratios of sums, their paired differences, and intervals that count the samples of one document as a cluster."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cache
from statistics import NormalDist
from typing import NamedTuple

from ropebench.results.records import Metric

MAX_EXPONENT = 709
# Each side of a 95% interval.
USUAL_TAIL = 0.025

# One sample's sum, and its count.
Total = tuple[float, float]


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


@cache
def t_quantile(clusters: int, tail: float) -> float:
    from scipy.special import stdtrit  # Slow to import, and `decay` does not need it.

    return float(stdtrit(clusters - 1, 1 - tail))


@dataclass(frozen=True)
class Statistic:
    value: float
    error: float
    """The standard error, from the spread between clusters. NaN with fewer than two."""
    floor: float
    """The standard error that counting right answers has by itself. A few samples can agree by chance."""
    samples: int
    clusters: int

    def half_width(self, tail: float, clusters: int | None = None) -> float:
        """Of the interval that leaves out `tail` on each side; or what it would be with so many `clusters`."""
        if self.error == self.floor == 0 or math.isnan(self.error):
            return self.error
        clusters = clusters or self.clusters
        widest = max(t_quantile(clusters, tail) * self.error, NormalDist().inv_cdf(1 - tail) * self.floor)
        return widest * math.sqrt(self.clusters / clusters)

    def interval(self, tail: float = USUAL_TAIL) -> Estimate:
        half = self.half_width(tail)
        return Estimate(self.value, self.value - half, self.value + half)

    @property
    def p_value(self) -> float:
        """Two-sided, against a true value of 0. It is below 0.05 just where the 95% interval leaves 0 out."""
        from scipy.special import stdtr

        if math.isnan(self.error) or self.value == 0:
            return math.nan if math.isnan(self.error) else 1.0
        by_clusters = stdtr(self.clusters - 1, -abs(self.value) / self.error) if self.error else 0
        return 2 * float(max(by_clusters, NormalDist(0, self.floor).cdf(-abs(self.value)) if self.floor else 0))


def weighted_ratios(
    terms: Sequence[tuple[float, Sequence[Total]]], clusters: Sequence[Hashable], binomial: bool
) -> Statistic:
    """A weighted sum of ratios of totals, on the samples that all terms have. Two terms give a paired difference.

    The error is the jackknife's, leaving out one cluster at a time. For equal samples from separate documents that is
    Student's. `binomial` says that the sums count right answers.
    """
    samples = min(len(totals) for _, totals in terms)
    numbers: dict[Hashable, int] = {}
    members = [
        (n, numbers.setdefault(clusters[n], len(numbers))) for n in range(samples) if any(t[n][1] for _, t in terms)
    ]
    value, floor, left_out = 0.0, 0.0, [0.0] * len(numbers)
    for weight, totals in terms:
        sums, counts = [0.0] * len(numbers), [0.0] * len(numbers)
        for sample, cluster in members:
            sums[cluster] += totals[sample][0]
            counts[cluster] += totals[sample][1]
        total, count = math.fsum(sums), math.fsum(counts)
        value += weight * _divide(total, count)
        left_out = [x + weight * _divide(total - s, count - c) for x, s, c in zip(left_out, sums, counts, strict=True)]
        if binomial:
            share = min(max((total + 2) / (count + 4), 0), 1)  # Agresti and Coull's, which is never 0 or 1.
            floor += weight**2 * share * (1 - share) / (count + 4)
    size = len(left_out)
    mean = _divide(math.fsum(left_out), size)
    error = math.hypot(*(x - mean for x in left_out)) * math.sqrt((size - 1) / size) if size > 1 else math.nan
    return Statistic(value, error, math.sqrt(floor), samples, size)


def _divide(total: float, count: float) -> float:
    return total / count if count else math.nan


def on_scale(metric: Metric, found: Estimate) -> Estimate | str:
    """Clipped to the metric's range, and as a perplexity if it is one."""
    if math.isnan(found.value):
        return "nothing-scored"
    low, high = -math.inf if metric.baseline else 0, 1 if metric.kind == "accuracy" else math.inf
    values = [min(max(x, low), high) + 0.0 for x in found]  # Adding zero clears a negative zero.
    if metric.kind != "perplexity":
        return Estimate(*values)
    if values[0] > MAX_EXPONENT:
        return "overflow"
    return Estimate(*(math.inf if x > MAX_EXPONENT else math.exp(x) for x in values))


def format_value(metric: Metric, value: float) -> str:
    if metric.baseline:
        return f"{value:+.3f}"
    return format(value, ".2f" if value < 10 else ".1f" if value < 1000 else ".0f" if value < 1e6 else ".1e")


def relative_change(difference: float) -> float:
    """By what share a perplexity rises when its loss rises by this."""
    return math.expm1(min(difference, MAX_EXPONENT))


def format_difference(metric: Metric, difference: float) -> str:
    """For a perplexity, the difference of the losses becomes a percentage."""
    if metric.kind != "perplexity":
        return f"{difference:+.3f}"
    change = relative_change(difference)
    return f"{change:+.1%}" if change < 1 else f"{change:+,.0%}" if change < 1e4 else f"x{change:.1e}"


def format_estimate(metric: Metric, estimate: Estimate | str, interval: bool = True) -> str:
    if isinstance(estimate, str):
        return estimate
    value, low, high = (format_value(metric, number) for number in estimate)
    return f"{value} ({low}, {high})" if interval and not math.isnan(estimate.low) else value


def format_change(metric: Metric, estimate: Estimate) -> str:
    value, low, high = (format_difference(metric, number) for number in estimate)
    return f"{value} ({low} to {high})" if estimate.low < estimate.high else value
