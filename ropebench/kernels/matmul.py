"""Which dtypes a device multiplies natively, and the fastest matmul that PyTorch has for a CPU."""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ropebench.kernels import compat

# With fewer rows, oneDNN's repacking of the weights costs more than it saves.
MIN_ROWS = 16
# The names on x86, then on ARM.
NATIVE_FEATURES = {torch.bfloat16: ("avx512_bf16", "bf16"), torch.float16: ("avx512_fp16", "fp16_arith")}


def _cpu_has(*features: str) -> bool:
    """Whether PyTorch uses any of these. `get_capabilities` alone would ignore ATEN_CPU_CAPABILITY."""
    cpu = torch.cpu.get_capabilities()
    held_back = cpu.get("avx512_f") and torch.backends.cpu.get_cpu_capability() != "AVX512"
    return not held_back and any(map(cpu.get, features))


def is_emulated(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the device has no instructions to multiply in this dtype."""
    if device.type == "cuda":
        return dtype == torch.bfloat16 and not torch.cuda.is_bf16_supported(including_emulation=False)
    return dtype in NATIVE_FEATURES and not _cpu_has(*NATIVE_FEATURES[dtype])


@cache
def has_fast_matmul(dtype: torch.dtype) -> bool:
    """Whether oneDNN's matmuls on this CPU are much faster than those inside SDPA."""
    # PyTorch multiplies float32 with MKL, which leaves AVX-512 unused on AMD processors.
    is_amd = "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
    fast = {torch.bfloat16: _cpu_has("avx512_bf16"), torch.float32: is_amd and _cpu_has("avx512_f")}
    return torch.backends.mkldnn.is_available() and fast.get(dtype, False)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, through oneDNN where that is faster."""
    trains = torch.is_grad_enabled() and (weight.requires_grad or (bias is not None and bias.requires_grad))
    if trains or not (x.is_cpu and has_fast_matmul(x.dtype) and x.numel() >= MIN_ROWS * x.shape[-1]):
        return F.linear(x, weight, bias)
    if torch.is_grad_enabled() and x.requires_grad:
        return _FrozenLinear.apply(x, weight, bias)
    return compat.onednn_linear(x, weight, bias)


class _FrozenLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight = weight
        return linear(x, weight, bias).detach()  # Or it would be a view, which a model may not change in place.

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return linear(grad, ctx.weight.T), None, None


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)
