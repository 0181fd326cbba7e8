"""cos and sin for any method, for people who write their own attention."""

import torch
from torch import Tensor, nn

from ropebench.errors import UsageError
from ropebench.kernels.rotation import Angles, angle_device
from ropebench.rope.catalog import parse_method
from ropebench.rope.geometry import Geometry
from ropebench.rope.method import Method


class RotaryEmbedding(nn.Module):
    """Tables with one column per rotated pair, times the method's attention factor.

    The module has no buffers, so casting a model cannot round its frequencies, and no call affects a later one.
    `factor=None` scales by length / trained length. A `length` fixes the encoding, as decoding with a cache needs;
    without one, each call takes its largest position + 1.
    """

    def __init__(
        self,
        rotary_dim: int,
        base: float = 1e4,
        trained_length: int = 2048,
        method: str | Method = "none",
        *,
        factor: float | None = None,
        length: int | None = None,
    ) -> None:
        super().__init__()
        if factor is not None and not factor >= 1:
            raise UsageError(f"A factor must be 1 or more, not {factor}.")
        self.geometry = Geometry(rotary_dim, base, trained_length)
        self.method = parse_method(method) if isinstance(method, str) else method
        self.factor, self.length = factor, length

    def forward(self, position_ids: Tensor, dtype: torch.dtype = torch.float32) -> tuple[Tensor, Tensor]:
        """cos and sin, each of shape (*position_ids.shape, pairs)."""
        if position_ids.dtype in (torch.float16, torch.bfloat16):
            raise UsageError(f"Positions in {position_ids.dtype} are already rounded. Pass integers.")
        length = self.length or (int(position_ids.max()) + 1 if position_ids.numel() else 1)
        encoding = self.method.encode(self.geometry, length, self.factor)
        if not encoding.is_table or encoding.softmax_multiplier != 1:
            raise UsageError("This method is more than a table of cos and sin. Use ropebench.attention for it.")
        positions = position_ids.to(angle_device(position_ids.device))
        frequencies = torch.tensor(encoding.frequencies, dtype=torch.float64, device=positions.device)
        tables = Angles(positions.reshape(1, -1), frequencies, encoding.attention_factor).cos_sin(dtype)
        cos, sin = (table.view(*positions.shape, len(frequencies)).to(position_ids.device) for table in tables)
        return cos, sin

    def complex_table(self, position_ids: Tensor) -> Tensor:
        """cos + i sin, in complex64."""
        return torch.complex(*self(position_ids))
