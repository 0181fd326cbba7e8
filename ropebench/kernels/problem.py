"""One call of attention, as every implementation receives it."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ropebench.kernels.angles import Angles
from ropebench.kernels.placement import Placement
from ropebench.kernels.rotation import rotate


@dataclass(frozen=True, eq=False)
class Problem:
    """q is (batch, heads, queries, head_dim); k and v are (batch, key heads, keys, head_dim).

    The queries are the last tokens of the keys' sequence.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    placement: Placement
    scale: float
    layout: str = "half"
    kernel: str = "auto"
    sliding_window: int | None = None
    keys_rotated: bool = False

    @property
    def is_plain(self) -> bool:
        """Whether causal SDPA on rotated q and k is the whole of it."""
        encoding = self.placement.encoding
        return not (encoding.far or encoding.slopes or self.placement.padding or self.sliding_window)

    @property
    def needs_grad(self) -> bool:
        tensors = self.q, self.k, self.v, self.placement.near.frequencies
        return torch.is_grad_enabled() and any(x.requires_grad for x in tensors)

    def rotated(self, x: Tensor, angles: Angles) -> Tensor:
        """q or k, turned by the angles of its own tokens."""
        keys = self.k.shape[2]
        return rotate((x,), angles.between(keys - x.shape[2], keys), self.layout, self.kernel)[0]

    def near_keys(self) -> Tensor:
        return self.k if self.keys_rotated else self.rotated(self.k, self.placement.near)

    def near(self) -> tuple[Tensor, ...]:
        """q and k at their true positions."""
        near, keys = self.placement.near, self.k.shape[2]
        if self.keys_rotated or self.q.shape[2] != keys:
            return self.rotated(self.q, near), self.near_keys()
        return rotate((self.q, self.k), near.between(0, keys), self.layout, self.kernel)

    def far(self) -> tuple[Tensor, ...]:
        """q and k at the positions that they take when far apart."""
        return tuple(map(self.rotated, (self.q, self.k), self.placement.far))

    def alibi_reach(self) -> Tensor:
        """For each row and head, a distance from which all keys together weigh less than rounding error.

        By Cauchy-Schwarz no logit, before its penalty, exceeds that of the query's own key by more than
        gap = 2 * scale * max|q| * max|k|. Relative to that key, those at distance r or more thus weigh at most
        exp(gap - slope * r) / (1 - exp(-slope)), which the reach keeps below a sixteenth of the dtype's epsilon.
        """
        wide = torch.promote_types(self.q.dtype, torch.float32)
        q_norm, k_norm = (torch.linalg.vector_norm(x.detach(), dim=-1, dtype=wide).amax(-1) for x in (self.q, self.k))
        stretch = max(1.0, self.placement.encoding.attention_factor) ** 2
        gap = 2 * abs(self.scale) * stretch * q_norm * k_norm.repeat_interleave(self.q.shape[1] // self.k.shape[1], 1)
        slopes = self.placement.slopes
        reach = (gap - math.log(torch.finfo(self.q.dtype).eps / 16) - torch.log(-torch.expm1(-slopes))) / slopes
        limit = self.sliding_window or self.k.shape[2]
        return reach.nan_to_num(limit).clamp(1, limit).ceil().int()
