"""What a benchmark case is: a shape, and the contenders that run it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

Results = Tensor | tuple[Tensor, ...]
Run = Callable[[], Results]


class LeftOut(Exception):
    """A contender cannot run here. The message is its status."""


@dataclass(frozen=True)
class Shape:
    length: int
    head_dim: int
    heads: int
    key_heads: int
    dtype: torch.dtype
    device: torch.device

    def random(self, heads: int, length: int | None = None) -> Tensor:
        """(1, heads, length, head_dim), laid out as a model's projections give it."""
        return torch.randn(
            1, length or self.length, heads, self.head_dim, dtype=self.dtype, device=self.device
        ).transpose(1, 2)

    def require_gpu(self) -> None:
        if self.device.type != "cuda":
            raise LeftOut("needs-gpu")


@dataclass(frozen=True)
class Case:
    contenders: dict[str, Callable[[], Run]]
    """Each prepares what its users would have ready, such as tables, and returns the call to time."""
    error: Callable[[Results], float]
    """The relative error of a contender's results against float64."""
    flops: float | None = None
    """Set for work that is limited by arithmetic. Work limited by memory has the contender COPY instead."""


COPY = "copy"


def relative_error(got: Tensor, truth: Tensor) -> float:
    return ((got.double() - truth).norm() / truth.norm()).item()


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compile` for one fixed shape, which is its best case."""
    return torch.compile(function, dynamic=False, fullgraph=True)
