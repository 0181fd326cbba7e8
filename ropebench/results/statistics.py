"""Metrics as ratios of per-sample sums, with their intervals."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from ropebench.results.records import SHORT_TEXT, Cell, Result
from ropebench.rope.geometry import Floats


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


@cache
def _t(samples: int) -> float:
    from scipy.special import stdtrit  # Slow to import, and `decay` does not need it.

    return float(stdtrit(samples - 1, 0.975))


def estimate(sums: Floats, counts: Floats) -> Estimate:
    """The ratio of the totals, with Student's interval from the per-sample ratios. One sample gives NaN bounds."""
    value, samples, ratios = float(sums.sum() / counts.sum()), len(sums), sums / counts
    spread = math.hypot(*(ratios - ratios.sum() / samples).tolist())
    margin = _t(samples) * spread / math.sqrt(samples * (samples - 1)) if samples > 1 else math.nan
    return Estimate(value, value - margin, value + margin)


def paired_sign(differences: Floats) -> int:
    """1 or -1 if the interval of the paired differences lies wholly above or below zero, else 0."""
    _, low, high = estimate(differences, np.ones_like(differences))
    return (low > 0) - (high < 0)


MAX_EXPONENT = math.log(np.finfo(np.float64).max)


def _loss(result: Result) -> tuple[float, float]:
    return sum(result["loss"]), sum(result["tokens"])


def _bits(result: Result) -> tuple[float, float]:
    return sum(result["loss"]) / math.log(2), result["bytes"]


def _hits(result: Result) -> tuple[float, float]:
    return sum(result["hits"]), sum(result["tokens"])


def _exact(result: Result) -> tuple[float, float]:
    return sum(hits == size for hits, size in zip(result["hits"], result["tokens"], strict=True)), len(result["tokens"])


@dataclass(frozen=True)
class Metric:
    task: str
    ratio: Callable[[Result], tuple[float, float]]
    bounds: tuple[float, float] = (0, math.inf)
    higher_is_better: bool = False
    against_reference: int = 0
    """1 for this cell's loss minus the reference's, and -1 for the reverse."""
    exponentiated: bool = False

    def sums(self, cell: Cell, samples: int | None = None) -> tuple[Floats, Floats]:
        sums, counts = np.array([self.ratio(result) for result in cell.results[self.task][:samples]], dtype=float).T
        return sums, counts

    def per_sample(self, cell: Cell, samples: int) -> Floats:
        """On the scale of the loss, for perplexity."""
        sums, counts = self.sums(cell, samples)
        return sums / counts

    def measure(self, cell: Cell, reference: Cell | None, samples: int | None = None) -> tuple[Estimate, int] | str:
        """The estimate and its number of samples, or the reason that there is none."""
        if self.task not in cell.results:
            return cell.failures.get(self.task, "not-run")
        sums, counts = self.sums(cell, samples)
        if self.against_reference:
            if reference is None or "text" not in reference.results:
                return "no-reference"
            baseline, _ = METRICS["perplexity"].sums(reference, len(sums))
            sums, counts = self.against_reference * (sums[: len(baseline)] - baseline), counts[: len(baseline)]
        low, high = self.bounds
        values = [min(max(x, low), high) + 0.0 for x in estimate(sums, counts)]  # Adding zero clears a negative zero.
        if self.exponentiated:
            if values[0] > MAX_EXPONENT:
                return "overflow"
            values = [math.inf if x > MAX_EXPONENT else math.exp(x) for x in values]
        return Estimate(*values), len(sums)


class _Metrics(dict[str, Metric]):
    """A user's own task T has the metrics T_accuracy and T_nll, whether or not this process knows the task."""

    def __missing__(self, name: str) -> Metric:
        task, _, kind = name.rpartition("_")
        return {"accuracy": Metric(task, _hits, (0, 1), higher_is_better=True), "nll": Metric(task, _loss)}[kind]


def own_metrics(tasks: Iterable[str], kinds: tuple[str, ...] = ("accuracy", "nll")) -> list[str]:
    built_in = {metric.task for metric in METRICS.values()}
    return [f"{task}_{kind}" for task in tasks if task not in built_in for kind in kinds]


UNBOUNDED = (-math.inf, math.inf)
METRICS = _Metrics(
    {
        "perplexity": Metric("text", _loss, exponentiated=True),
        "bits_per_byte": Metric("text", _bits),
        "context_gain": Metric("text", _loss, UNBOUNDED, higher_is_better=True, against_reference=-1),
        "short_context_cost": Metric(SHORT_TEXT, _loss, UNBOUNDED, against_reference=1),
        "retrieval": Metric("needle", _hits, (0, 1), higher_is_better=True),
        "retrieval_nll": Metric("needle", _loss),
        "passkey": Metric("passkey", _exact, (0, 1), higher_is_better=True),
        "passkey_nll": Metric("passkey", _loss),
    }
)


def format_value(metric: str, value: float) -> str:
    if METRICS[metric].against_reference:
        return f"{value:+.3f}"
    return format(value, ".2f" if value < 10 else ".1f" if value < 1000 else ".0f" if value < 1e6 else ".1e")


def format_estimate(metric: str, estimate: Estimate | str, interval: bool = True) -> str:
    if isinstance(estimate, str):
        return estimate
    value, low, high = (format_value(metric, number) for number in estimate)
    return f"{value} ({low}, {high})" if interval and not math.isnan(estimate.low) else value
