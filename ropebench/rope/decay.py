"""How attention scores depend on distance under an encoding, with no model involved."""

import math

import numpy as np

from ropebench.rope.encoding import Encoding
from ropebench.rope.geometry import Floats, Geometry


def _angles(encoding: Encoding, distances: Floats) -> Floats:
    """(distances, pairs) between a query at each distance and a key at position 0."""
    apart = distances[:, None]
    for band in encoding.far_bands:
        query, key = band.positions(distances)[0], band.positions(np.zeros(1))[1]
        apart = np.where(distances[:, None] // band.chunk < band.start, apart, query - key)
    return apart * encoding.frequencies


def roformer_bound(encoding: Encoding, distances: Floats) -> Floats:
    """RoFormer's relative upper bound on a score: the mean size of the partial sums of the pairs' phases."""
    return np.abs(np.exp(1j * _angles(encoding, distances)).cumsum(1)).mean(1)


def aligned_score(encoding: Encoding, distances: Floats) -> Floats:
    """The mean score of a random q with k = q, as a share of its value at distance 0.

    Only such correlated pairs decay. For independent q and k the mean is 0 and the variance d at every distance.
    """
    return np.cos(_angles(encoding, distances)).mean(1)


def score_moments(encoding: Encoding, distances: Floats, correlation: float) -> tuple[Floats, Floats]:
    """The mean and standard deviation of q·k, where each entry of q and k is standard normal with this correlation.

    With k = cq + noise, a pair turned by a gives c|q|² cos a, of mean 2c cos a and variance 4c² cos² a. The noise adds
    a variance of 2(1 - c²).
    """
    cos, gain = np.cos(_angles(encoding, distances)), encoding.attention_factor**2
    variance = (4 * correlation**2 * cos**2 + 2 * (1 - correlation**2)).sum(1)
    return gain * 2 * correlation * cos.sum(1) + 0.0, gain * np.sqrt(variance)


def wavelengths(encoding: Encoding) -> Floats:
    """Tokens for one turn of each pair. NaN for a pair that stands still."""
    speeds = np.abs(encoding.frequencies)
    return math.tau / np.where(speeds > 0, speeds, np.nan)


def critical_dimension(geometry: Geometry) -> int:
    """How many dimensions complete a turn within the trained length."""
    return min(max(2 * math.ceil(geometry.pair_with_turns(1)), 0), geometry.rotary_dim)


MAX_LENGTH = 1024 * 1024
WHOLE_BASES, MAX_EXPONENT = 100_000, 15
# How many of the next bases a distance at which one base fails is tried on.
LOOK_AHEAD = 96


def smallest_safe_base(rotary_dim: int, length: int) -> float | None:
    """The least b with sum(cos(distance * w)) >= 0 at every distance below `length`, or None if none to 1e15 has it.

    A larger base can fail where a smaller one holds, so all are tried in order: every whole number up to 100,000,
    and beyond that every number of three significant digits.
    """
    rounded = (np.arange(100, 1000) * 10.0 ** (exponent - 2) for exponent in range(5, MAX_EXPONENT))
    bases = np.concatenate([np.arange(2.0, WHOLE_BASES), *rounded])
    exponents, failed = -np.arange(0, rotary_dim, 2) / rotary_dim, np.zeros(len(bases), dtype=bool)
    for index in range(len(bases)):
        if failed[index]:
            continue
        if (distance := _failing_distance(bases[index] ** exponents, length)) is None:
            return float(bases[index])
        # Neighbours mostly fail at the same distance, and that is far cheaper to see.
        ahead = slice(index, index + (LOOK_AHEAD if bases[index] < WHOLE_BASES else 1))
        failed[ahead] |= np.cos(distance * bases[ahead, None] ** exponents).sum(1) < 0
    return None


def _failing_distance(frequencies: Floats, length: int) -> int | None:
    """Looks at the farthest distances first, and then at ever more."""
    side = 4
    while True:
        # cos(a + b) = cos a cos b - sin a sin b turns a square of distances into one matrix product.
        first = max(0, length - side * side)
        coarse, fine = (np.outer(steps, frequencies) for steps in (np.arange(first, length, side), np.arange(side)))
        sums = (np.cos(coarse) @ np.cos(fine).T - np.sin(coarse) @ np.sin(fine).T).ravel()[: length - first]
        if sums.min() < 0:
            return first + int(sums.argmin())
        if first == 0:
            return None
        side = min(4 * side, math.isqrt(length) + 1)
