"""What every method has in common."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar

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
        encoding = self.scale(geometry, self.resolve_factor(geometry, length, factor), length)
        if self.logn and length > geometry.trained_length:
            return replace(encoding, logn_length=geometry.trained_length)
        return encoding


def require_above(**values: float) -> None:
    """Refuse two options unless the first is above the second."""
    (high_name, high), (low_name, low) = values.items()
    if high <= low:
        raise UsageError(f"{high_name} ({high:g}) must be above {low_name} ({low:g}).")
