"""Rotation in plain PyTorch, with one allocation and as few passes over memory as its operators allow."""

import torch
from torch import Tensor

from ropebench.kernels.angles import Angles

CACHED_ELEMENTS = 1 << 19


def rotate(tensors: tuple[Tensor, ...], angles: Angles, interleaved: bool, inverse: bool) -> tuple[Tensor, ...]:
    """Rotate each (batch, heads, length, head_dim) tensor into a new one."""
    dtype = torch.promote_types(tensors[0].dtype, torch.float32) if interleaved else tensors[0].dtype
    cos, sin = (table[:, None] for table in angles.cos_sin(dtype))
    if inverse:
        sin = -sin
    if interleaved:
        phase = torch.complex(cos, sin)
        return tuple(_turn_adjacent(x, phase, dtype) for x in tensors)
    cos, sin = torch.cat((cos, cos), -1), torch.cat((-sin, sin), -1)
    return tuple(_turn_halves(x, cos, sin) for x in tensors)


def _turn_halves(x: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
    width = cos.shape[-1]
    # Heads and tokens keep their order in memory, which makes the swap a few plain copies.
    axes = (1, 2) if x.stride(1) < x.stride(2) else (1, 1)
    first, second, rest = x.transpose(*axes).tensor_split((width // 2, width), -1)
    out = torch.cat((second, first, rest) if rest.shape[-1] else (second, first), -1).transpose(*axes)
    out[..., :width].mul_(signed_sin).addcmul_(x[..., :width], cos)
    return out


def _turn_adjacent(x: Tensor, phase: Tensor, real: torch.dtype) -> Tensor:
    """One complex product."""
    width, out = 2 * phase.shape[-1], torch.empty_like(x)
    out[..., width:] = x[..., width:]
    x, turned = x[..., :width], out[..., :width]
    if x.dtype == real and _pairs_aligned(x) and _pairs_aligned(turned):
        torch.mul(x.view(phase.dtype), phase, out=turned.view(phase.dtype))
        return out
    # Widen a few tokens at a time, so that on a CPU the wide copies never leave the cache.
    step = max(1, CACHED_ELEMENTS * x.shape[2] // max(1, x.numel()) if x.is_cpu else x.shape[2])
    for source, target, part in zip(x.split(step, 2), turned.split(step, 2), phase.split(step, 2), strict=True):
        batch, heads, tokens, _ = source.shape
        wide = phase.new_empty(batch, tokens, heads, width // 2).transpose(1, 2)
        wide.view(real).copy_(source)
        target.copy_(wide.mul_(part).view(real))
    return out


def _pairs_aligned(x: Tensor) -> bool:
    """Whether adjacent dimensions can be viewed as complex numbers."""
    return x.stride(-1) == 1 and not any(step % 2 for step in (*x.stride()[:-1], x.storage_offset()))
