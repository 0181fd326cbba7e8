"""Ratios of per-sample sums, their intervals, and how they are written."""

import math
from functools import cache
from typing import NamedTuple

import numpy as np

from ropebench.results.records import Metric
from ropebench.rope.geometry import Floats

MAX_EXPONENT = math.log(np.finfo(np.float64).max)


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


def on_scale(metric: Metric, found: Estimate) -> Estimate | str:
    """Clipped to the metric's range, and as a perplexity if it is one."""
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


def format_estimate(metric: Metric, estimate: Estimate | str, interval: bool = True) -> str:
    if isinstance(estimate, str):
        return estimate
    value, low, high = (format_value(metric, number) for number in estimate)
    return f"{value} ({low}, {high})" if interval and not math.isnan(estimate.low) else value
