"""What a model's rotary embedding was in training."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ropebench.errors import UsageError

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Geometry:
    rotary_dim: int
    base: float
    trained_length: int
    # A method that is given a model gets a ModelGeometry, with that model's own numbers.
    layers = 1
    heads = 1

    def __post_init__(self) -> None:
        if self.rotary_dim < 2 or self.rotary_dim % 2:
            raise UsageError(f"The number of rotary dimensions must be even and positive, not {self.rotary_dim}.")
        if not 1 < self.base < math.inf:
            raise UsageError(f"The base must be above 1, not {self.base}.")
        if self.trained_length < 2:
            raise UsageError(f"The trained length must be 2 or more, not {self.trained_length}.")

    @property
    def pairs(self) -> Floats:
        """The index of each rotated pair. Pair 0 is the fastest."""
        return np.arange(self.rotary_dim // 2, dtype=np.float64)

    @property
    def frequencies(self) -> Floats:
        """Radians per token, for each pair."""
        return self.base ** (-2 * self.pairs / self.rotary_dim)

    @property
    def turns(self) -> Floats:
        """The turns that each pair makes within the trained length."""
        return self.trained_length * self.frequencies / math.tau

    def pair_with_turns(self, turns: float) -> float:
        """The fractional index of the pair that makes this many turns within the trained length."""
        return self.rotary_dim / 2 * math.log(self.trained_length / (math.tau * turns), self.base)


@dataclass(frozen=True, kw_only=True)
class ModelGeometry(Geometry):
    """With the model's numbers of layers and query heads, for methods that differ by them. It is never stored."""

    layers: int = 1
    heads: int = 1
