"""Causal attention with a backward pass, in blocks of queries whose weights are recomputed, not kept.

On a CPU with fast products it is quicker than SDPA's two passes. It also takes what SDPA cannot in
linear memory: ALiBi, a sliding window, and fewer queries than keys.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ropebench.kernels.inputs import AttentionInputs
from ropebench.kernels.matmul import linear

# Short inputs share a tile of this size among heads. Long ones take a head at a time.
TILE_BYTES = 1 << 20
MIN_BLOCK, MAX_BLOCK = 64, 256


def attend(inputs: AttentionInputs) -> Tensor:
    """For problems with no far positions and no padding."""
    (q, k), v = inputs.near(), inputs.v
    batch, heads = q.shape[:2]
    if (group := heads // k.shape[1]) > 1:
        k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    slopes = inputs.placement.slopes.repeat(batch) if inputs.placement.encoding.slopes else None
    operands = (x.contiguous().flatten(0, 1) for x in (q * inputs.scale, k, v))
    return forward(*operands, slopes, inputs.sliding_window or k.shape[2]).view(q.shape)


def _product(a: Tensor, b: Tensor) -> Tensor:
    """a (heads, m, d) times the transpose of b (heads, n, d)."""
    return linear(a[0], b[0])[None] if len(a) == 1 else a @ b.mT


def _blocks(q: Tensor, k: Tensor, slopes: Tensor | None, limit: int) -> Iterator[tuple[slice, slice, slice, Tensor]]:
    """For each tile: its heads, its queries, the keys that they see, and their weights."""
    (heads, queries, _), keys = q.shape, k.shape[1]
    block = min(queries, max(MIN_BLOCK, min(MAX_BLOCK, keys // 16)) if q.is_cpu else 4 * MAX_BLOCK)
    together = max(1, (TILE_BYTES if q.is_cpu else 256 * TILE_BYTES) // (block * keys * q.element_size()))
    future = torch.full((block, block), -torch.inf, dtype=q.dtype, device=q.device).triu_(1)
    if slopes is not None:
        tokens = torch.arange(keys, device=q.device)
        distances = (tokens[-block:, None] - tokens).to(q.dtype)
    for first in range(0, heads, together):
        some = slice(first, first + together)
        for end in range(queries, 0, -block):
            rows, stop = min(block, end), keys - queries + end
            own, seen = slice(end - rows, end), slice(max(0, stop - rows - limit + 1), stop)
            logits = _product(q[some, own], k[some, seen])
            if slopes is not None:
                logits.addcmul_(slopes[some, None, None].to(q.dtype), distances[-rows:, seen.start - stop :], value=-1)
            logits[..., -rows:] += future[:rows, :rows]
            if (expired := stop - limit - seen.start) > 0:
                logits[..., :expired] += future.T[:rows, rows - 1 - expired : rows - 1]
            yield some, own, seen, torch.softmax(logits, -1, out=logits)


# An operator, so that activation checkpointing can keep its result and skip it when it recomputes a layer.
@torch.library.custom_op("ropebench::attend", mutates_args=())
def forward(q: Tensor, k: Tensor, v: Tensor, slopes: Tensor | None, limit: int) -> Tensor:
    """q (heads, queries, head_dim) is scaled and rotated, and k and v have as many heads. A query sees `limit` keys."""
    out = torch.empty_like(q)
    with torch.autocast(q.device.type, enabled=False):
        for some, own, seen, weights in _blocks(q, k, slopes, limit):
            out[some, own] = _product(weights, v[some, seen].mT)
    return out


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.limit = inputs
    ctx.save_for_backward(*tensors)


@torch.autograd.function.once_differentiable
def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    q, k, v, slopes = ctx.saved_tensors
    grad, q_grad = grad.contiguous(), torch.empty_like(q)
    # These two are summed over the blocks, so they are wide. Transposed, no tile of weights needs a copy.
    wide = torch.promote_types(k.dtype, torch.float32)
    k_grad, v_grad = (k.new_zeros(k.mT.shape, dtype=wide) for _ in range(2))
    for some, own, seen, weights in _blocks(q, k, slopes, ctx.limit):
        v_grad[some, :, seen] += _product(grad[some, own].mT, weights.mT)
        logit_grad = _product(grad[some, own], v[some, seen])
        torch.ops.aten._softmax_backward_data.out(logit_grad, weights, -1, q.dtype, grad_input=logit_grad)
        q_grad[some, own] = _product(logit_grad, k[some, seen].mT)
        k_grad[some, :, seen] += _product(q[some, own].mT, logit_grad.mT)
    return q_grad, k_grad.mT.to(k.dtype), v_grad.mT.to(v.dtype), None, None


forward.register_autograd(_backward, setup_context=_keep)
