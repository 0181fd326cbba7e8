"""Every private call into PyTorch. Each has a public fallback, so a renamed operator costs speed and nothing else."""

from functools import cache
from operator import attrgetter
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

SDPA_KERNELS = ("flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention")
BUSY_CYCLES, BUSY_MATMUL_SIZE = 10**7, 4096


@cache
def find(name: str) -> Any:
    """The attribute of `torch` with this dotted name, or None."""
    try:
        return attrgetter(name)(torch)
    except AttributeError:
        return None


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear` on a CPU, with no gradient."""
    operator = find("ops.mkldnn._linear_pointwise")
    return operator(x, weight, bias, "none", [], "") if operator else F.linear(x, weight, bias)


def softmax_backward_(grad: Tensor, weights: Tensor) -> Tensor:
    """Overwrite the gradient of a softmax's result with that of its logits."""
    if operator := find("ops.aten._softmax_backward_data.out"):
        return operator(grad, weights, -1, weights.dtype, grad_input=grad)
    return grad.sub_((grad * weights).sum(-1, keepdim=True)).mul_(weights)


def sdpa_operators() -> list[Any]:
    """The operators behind SDPA, whose results activation checkpointing keeps. A missing one is recomputed."""
    return list(filter(None, (find(f"ops.aten._scaled_dot_product_{name}.default") for name in SDPA_KERNELS)))


def keep_busy(device: torch.device) -> None:
    """Queue a few milliseconds of work on the current GPU."""
    if sleep := find("cuda._sleep"):
        sleep(BUSY_CYCLES)
    else:
        torch.ones(BUSY_MATMUL_SIZE, BUSY_MATMUL_SIZE, device=device).matrix_power(2)
