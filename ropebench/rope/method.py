"""What every method has in common."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from ropebench.errors import UsageError
from ropebench.rope.encoding import Encoding
from ropebench.rope.geometry import Geometry


@dataclass(frozen=True, kw_only=True)
class Method(ABC):
    """A rule that turns a geometry, a factor and an input length into an encoding.

    A subclass's fields are its options, and the first line of its docstring is its summary.
    """

    takes_factor: ClassVar[bool] = True
    logn: bool = False

    @abstractmethod
    def scale(self, geometry: Geometry, factor: float, length: int) -> Encoding: ...

    def source(self) -> dict[str, Any]:
        """The contents of the file that the method reads, if it reads one. A search notes its text there."""
        return {}

    def resolve_factor(self, geometry: Geometry, length: int, factor: float | None) -> float:
        """The factor in force, where None is `auto`."""
        if not self.takes_factor:
            return 1.0
        return max(1.0, length / geometry.trained_length) if factor is None else factor

    def encode(self, geometry: Geometry, length: int, factor: float | None = None) -> Encoding:
        encoding = self._checked_scale(geometry, self.resolve_factor(geometry, length, factor), length)
        if self.logn and length > geometry.trained_length:
            return replace(encoding, logn_length=geometry.trained_length)
        return encoding

    def _checked_scale(self, geometry: Geometry, factor: float, length: int) -> Encoding:
        """An option can be extreme enough to overflow, and a user's own method can return anything."""
        failed, pairs = f"The method {self} gives no encoding at length {length}", geometry.rotary_dim // 2
        try:
            with np.errstate(all="ignore"):
                encoding = self.scale(geometry, factor, length)
        except UsageError:
            raise
        except ArithmeticError as error:
            raise UsageError(f"{failed}: its numbers overflow. Use less extreme options.") from error
        except (TypeError, ValueError) as error:
            raise UsageError(
                f"{failed} ({error}). Check its options; it must give {pairs} finite frequencies."
            ) from error
        if not isinstance(encoding, Encoding):
            raise UsageError(f"{type(self).__name__}.scale must return an Encoding, not {type(encoding).__name__}.")
        if len(encoding.frequencies) not in (0, pairs):
            raise UsageError(f"{failed}: it has {len(encoding.frequencies)} frequencies, and the model {pairs} pairs.")
        if not all(map(math.isfinite, _numbers(encoding.as_dict()))):
            raise UsageError(f"{failed}: some of its numbers are not finite. Use less extreme options.")
        return encoding


def _numbers(value: Any) -> Iterator[float]:
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _numbers(item)
    elif isinstance(value, float):
        yield value


def require_above(**values: float) -> None:
    """Refuse two options unless the first is above the second."""
    (high_name, high), (low_name, low) = values.items()
    if high <= low:
        raise UsageError(f"{high_name} ({high:g}) must be above {low_name} ({low:g}).")
