"""Two-window methods: true positions for near keys, compressed positions for far ones."""

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from ropebench.errors import UsageError
from ropebench.rope.encoding import Encoding, FarPositions
from ropebench.rope.geometry import Geometry
from ropebench.rope.method import Method


@dataclass(frozen=True)
class TwoWindow(Method):
    takes_factor = False
    windows_per_trained_length: ClassVar[int]
    window: int | None = None

    @abstractmethod
    def far(self, window: int, trained: int, length: int) -> FarPositions: ...

    def scale(self, geometry: Geometry, factor: float, length: int) -> Encoding:
        window = self.window or max(1, geometry.trained_length // self.windows_per_trained_length)
        far = self.far(window, geometry.trained_length, length)
        changes_nothing = window >= length or far == FarPositions(window)
        return Encoding(tuple(geometry.frequencies), far=None if changes_nothing else far)


def _room(window: int, limit: float, option: str) -> float:
    """The distances below `limit` that the window leaves for far keys."""
    if window >= limit:
        raise UsageError(f"window={window} leaves no room for far keys. Keep it below {limit:.0f}, or set {option}.")
    return limit - window


@dataclass(frozen=True)
class ReRope(TwoWindow):
    """Every key beyond the window stands at the window's edge (ReRoPE, Su 2023)."""

    windows_per_trained_length = 2

    def far(self, window: int, trained: int, length: int) -> FarPositions:
        return FarPositions(window, rate=0.0, query_offset=float(window))


@dataclass(frozen=True)
class LeakyReRope(TwoWindow):
    """Beyond the window, distance grows k times more slowly (Leaky ReRoPE, Su 2023)."""

    windows_per_trained_length = 2
    k: float | None = None

    def far(self, window: int, trained: int, length: int) -> FarPositions:
        k = self.k or max(16, (length - window) / _room(window, trained, "k"))
        return FarPositions(window, rate=1 / k, query_offset=window - window / k)


@dataclass(frozen=True)
class SelfExtend(TwoWindow):
    """Beyond the window, groups of tokens share a position (Self-Extend, Jin et al. 2024)."""

    windows_per_trained_length = 4
    group: int | None = None

    def far(self, window: int, trained: int, length: int) -> FarPositions:
        group = self.group or 1
        if self.group is None and length > trained:
            # In thirds, so that the ratio is of whole numbers and an exact one is not rounded up.
            group = math.ceil(3 * (length - window) / round(3 * _room(window, 2 * trained / 3, "group")))
        return FarPositions(window, group, query_offset=float(window - window // group))


@dataclass(frozen=True)
class JetLong(TwoWindow):
    """A small window, and groups just large enough to fit the trained length (Jet-Long, arXiv 2607.07740)."""

    windows_per_trained_length = 16

    def far(self, window: int, trained: int, length: int) -> FarPositions:
        return FarPositions(window, math.ceil(length / trained))
