"""The fastest matrix product that PyTorch has for a CPU."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# With fewer rows, oneDNN's repacking of the weights costs more than it saves.
MIN_ROWS = 16


@cache
def has_fast_matmul(dtype: torch.dtype) -> bool:
    """Whether oneDNN's products on this CPU are much faster than those inside SDPA."""
    if not torch.backends.mkldnn.is_available():
        return False
    cpu = torch.cpu.get_capabilities()
    if dtype == torch.bfloat16:
        return bool(cpu.get("avx512_bf16"))
    # PyTorch multiplies float32 with MKL, which leaves AVX-512 unused on AMD processors.
    return dtype == torch.float32 and bool(cpu.get("avx512_f")) and "AMD" in cpu.get("cpu_name", "")


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, through oneDNN where that is faster. The operator is private, and has no gradient."""
    needs_grad = torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad)
    if x.is_cpu and has_fast_matmul(x.dtype) and x.numel() >= MIN_ROWS * x.shape[-1] and not needs_grad:
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return F.linear(x, weight, bias)


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)
