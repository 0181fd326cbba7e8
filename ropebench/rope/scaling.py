"""Methods that slow some or all of the pairs by a formula."""

import math
from dataclasses import dataclass, replace

import numpy as np

from ropebench.errors import UsageError
from ropebench.rope.encoding import Encoding
from ropebench.rope.geometry import Floats, Geometry
from ropebench.rope.method import Method, require_above


def _blend(geometry: Geometry, factor: float, share: Floats, attention_factor: float = 1.0) -> Encoding:
    """Move each pair by `share` (clipped to 0..1) of the way from its own frequency to 1/factor of it."""
    return Encoding(tuple(geometry.frequencies * (1 - np.clip(share, 0, 1) * (1 - 1 / factor))), attention_factor)


def log_attention_factor(factor: float, trained_length: int) -> float:
    return math.sqrt(1 + math.log(max(factor, 1), trained_length))


@dataclass(frozen=True)
class Unscaled(Method):
    """No scaling. As a control, the model as published."""

    takes_factor = False

    def scale(self, geometry: Geometry, factor: float, length: int) -> Encoding:
        return Encoding(tuple(geometry.frequencies))


@dataclass(frozen=True)
class Crop(Unscaled):
    """Control: the model sees only the last trained-length tokens."""


@dataclass(frozen=True)
class Linear(Method):
    """Slow every pair by the factor (Position Interpolation, Chen et al. 2023)."""

    def scale(self, geometry: Geometry, factor: float, length: int) -> Encoding:
        return Encoding(tuple(geometry.frequencies / factor))


@dataclass(frozen=True)
class Ntk(Method):
    """Raise the base until the slowest pair is slowed by the factor (NTK-aware scaling)."""

    def base(self, geometry: Geometry, factor: float) -> float:
        if geometry.rotary_dim == 2:
            raise UsageError("NTK scaling needs 4 or more rotary dimensions: the base has no effect on a single pair.")
        return geometry.base * factor ** (geometry.rotary_dim / (geometry.rotary_dim - 2))

    def scale(self, geometry: Geometry, factor: float, length: int) -> Encoding:
        return Encoding(tuple(replace(geometry, base=self.base(geometry, factor)).frequencies))


@dataclass(frozen=True)
class DynamicNtk(Ntk):
    """NTK scaling that follows the input's length, and is off within the trained length."""

    def resolve_factor(self, geometry: Geometry, length: int, factor: float | None) -> float:
        return 1.0 if factor is None else factor

    def scale(self, geometry: Geometry, factor: float, length: int) -> Encoding:
        excess = max(length / geometry.trained_length - 1, 0)
        return super().scale(geometry, 1 + factor * excess, length)


@dataclass(frozen=True)
class NtkByParts(Method):
    """Slow the pairs that turn little in training, on a ramp in turns (YaRN paper's equations)."""

    low: float = 1.0
    high: float = 32.0

    def __post_init__(self) -> None:
        if self.high != self.low:  # A ramp may have no width.
            require_above(high=self.high, low=self.low)

    def scale(self, geometry: Geometry, factor: float, length: int) -> Encoding:
        if self.high == self.low:  # A ramp of no width is a step, as in Llama 4 Scout.
            return _blend(geometry, factor, (geometry.turns < self.low).astype(np.float64))
        return _blend(geometry, factor, (self.high - geometry.turns) / (self.high - self.low))


@dataclass(frozen=True)
class Llama3(NtkByParts):
    """The same ramp between 1 and 4 turns (Llama 3.1)."""

    high: float = 4.0


@dataclass(frozen=True)
class Yarn(Method):
    """A ramp in pair index, and sharper attention (YaRN, Peng et al. 2023, as engines run it)."""

    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True
    attention_factor: float | None = None

    def __post_init__(self) -> None:
        if self.beta_fast != self.beta_slow:  # As in Kimi K2, a ramp may have no width.
            require_above(beta_fast=self.beta_fast, beta_slow=self.beta_slow)

    def bounds(self, geometry: Geometry) -> tuple[float, float]:
        """The pairs at which the ramp starts and ends."""
        low, high = geometry.pair_with_turns(self.beta_fast), geometry.pair_with_turns(self.beta_slow)
        if self.truncate:
            low, high = math.floor(low), math.ceil(high)
        # Engines clamp to the number of dimensions, not of pairs, and widen an empty ramp by 0.001.
        low, high = max(low, 0), min(high, geometry.rotary_dim - 1)
        return low, high + 0.001 if high == low else high

    def magnitude(self, factor: float) -> float:
        return self.attention_factor or 0.1 * math.log(factor) + 1

    def scale(self, geometry: Geometry, factor: float, length: int) -> Encoding:
        low, high = self.bounds(geometry)
        return _blend(geometry, factor, (geometry.pairs - low) / (high - low), self.magnitude(factor))


@dataclass(frozen=True)
class MrRope(Yarn):
    """YaRN's bounds, with a slowdown whose logarithm grows quadratically between them (MrRoPE)."""

    def scale(self, geometry: Geometry, factor: float, length: int) -> Encoding:
        low, high = self.bounds(geometry)
        width = high - low
        steps = np.clip(geometry.pairs - low, 0, width)
        slowdown = factor ** (steps * (steps + 1) / (width * (width + 1)))
        return Encoding(tuple(geometry.frequencies / slowdown), self.magnitude(factor))


@dataclass(frozen=True)
class YarnBand(Method):
    """A narrow ramp in wavelength that tutorials call YaRN. It is not the published method."""

    def scale(self, geometry: Geometry, factor: float, length: int) -> Encoding:
        longest = geometry.trained_length
        shortest = longest / factor**0.1
        share = (math.tau / geometry.frequencies - shortest) / (longest - shortest or 1)
        return _blend(geometry, factor, share, log_attention_factor(factor, longest))
