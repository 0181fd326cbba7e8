"""Rotation angles for a run of tokens, and their cos and sin."""

from dataclasses import dataclass, field

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Angles:
    """positions (batch or 1, length) times float64 frequencies (pairs,).

    Angles are always formed in float64: float32 is wrong in the second digit at position 1,000,000.
    """

    positions: Tensor
    frequencies: Tensor
    magnitude: float = 1.0
    _whole: "tuple[Angles, slice] | None" = None
    _tables: dict[torch.dtype, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def between(self, start: int, stop: int) -> "Angles":
        """The angles of tokens start..stop, sharing this object's tables."""
        if stop - start == self.positions.shape[1]:
            return self
        return Angles(self.positions[:, start:stop], self.frequencies, self.magnitude, (self, slice(start, stop)))

    def cos_sin(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Each (batch or 1, length, pairs), times the magnitude. Computed once for each dtype."""
        if self._whole is not None:
            whole, tokens = self._whole
            cos, sin = whole.cos_sin(dtype)
            return cos[:, tokens], sin[:, tokens]
        if dtype not in self._tables:
            angles = self.positions.to(torch.float64).contiguous()[..., None] * self.frequencies
            cos, sin = angles.cos(), angles.sin()
            if self.magnitude != 1:
                cos, sin = cos * self.magnitude, sin * self.magnitude
            self._tables[dtype] = cos.to(dtype), sin.to(dtype)
        return self._tables[dtype]
