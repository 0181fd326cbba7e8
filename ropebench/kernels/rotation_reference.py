"""Rotation in plain PyTorch, with as few passes over memory as its operators allow."""

import torch
from torch import Tensor

from ropebench.kernels.angles import Angles

CACHED_ELEMENTS = 1 << 18


def rotate(tensors: tuple[Tensor, ...], angles: Angles, interleaved: bool, inverse: bool) -> tuple[Tensor, ...]:
    """Rotate each (batch, heads, length, head_dim) tensor into a new one, working in float32 or better."""
    dtype = torch.promote_types(tensors[0].dtype, torch.float32)
    cos, sin = (table[:, None] for table in angles.cos_sin(dtype))
    if inverse:
        sin = -sin
    turn, tables = (_turn_adjacent, [torch.complex(cos, sin)]) if interleaved else (_turn_halves, [cos, sin])
    width = 2 * cos.shape[-1]
    results = tuple(torch.empty_like(x) for x in tensors)
    for x, result in zip(tensors, results, strict=True):
        if width < x.shape[-1]:
            result[..., width:] = x[..., width:]
            x, result = x[..., :width], result[..., :width]
        if x.dtype == dtype and (not interleaved or (_pairs_aligned(x) and _pairs_aligned(result))):
            turn(x, result, *tables)
            continue
        # Widen a few tokens at a time, so that on a CPU the wide copies never leave the cache.
        length = x.shape[2]
        step = max(1, CACHED_ELEMENTS * length // max(1, x.numel()) if x.is_cpu else length)
        for source, target, *parts in zip(*(t.split(step, 2) for t in (x, result, *tables)), strict=True):
            wide = source.to(dtype, memory_format=torch.contiguous_format, copy=True)
            target.copy_(turn(wide, wide if interleaved else torch.empty_like(wide), *parts))
    return results


def _pairs_aligned(x: Tensor) -> bool:
    """Whether adjacent dimensions can be viewed as complex numbers."""
    return x.stride(-1) == 1 and not any(step % 2 for step in (*x.stride()[:-1], x.storage_offset()))


def _turn_adjacent(x: Tensor, out: Tensor, *tables: Tensor) -> Tensor:
    (phase,) = tables
    torch.mul(x.view(phase.dtype), phase, out=out.view(phase.dtype))
    return out


def _turn_halves(x: Tensor, out: Tensor, *tables: Tensor) -> Tensor:
    cos, sin = tables
    torch.mul(x, torch.cat((cos, cos), -1), out=out)
    (first, second), (new_first, new_second) = x.chunk(2, -1), out.chunk(2, -1)
    new_first.addcmul_(second, sin, value=-1)
    new_second.addcmul_(first, sin)
    return out
