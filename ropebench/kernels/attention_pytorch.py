"""Attention in PyTorch: SDPA where it applies, and tiles of logits for everything else, in linear memory.

Each query sees a range of keys, which a position map cuts into bands, each with its own rotation of q and k.
`_Tiles.logits` is the one place that computes masked logits. The backward pass recomputes them.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import pairwise, starmap
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from ropebench.kernels import compat
from ropebench.kernels.inputs import AttentionInputs
from ropebench.kernels.matmul import linear

# Queries in a tile. With gradients, short inputs take as few as MIN_BLOCK, to waste less above the diagonal.
MIN_BLOCK, CPU_BLOCK, GPU_BLOCK = 64, 256, 2048
# Heads share a tile up to the first size. Past the second, a tile leaves a CPU's cache and gets fresh pages.
SHARED_BYTES, TILE_BYTES, GPU_BYTES = 1 << 20, 1 << 24, 1 << 28
SAMPLED_LOGITS = 1 << 22
Edge = NDArray[np.int64]


def sdpa(inputs: AttentionInputs) -> Tensor:
    """Rotate, then call PyTorch. For plain inputs with one query, or as many as keys."""
    (q, k), v = inputs.near(), inputs.v
    group = q.shape[1] // k.shape[1]
    if q.shape[2] == 1 and q.is_cpu:  # As rows of their key head, a group's queries share one pass over the cache.
        rows = q.reshape(*k.shape[:2], group, -1)
        return F.scaled_dot_product_attention(rows, k, v, scale=inputs.scale).reshape(q.shape)
    if group > 1 and q.is_cuda and q.element_size() > 2:
        # CUDA's only float32 kernel in linear memory does not take grouped heads.
        k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    grouped = q.shape[1] != k.shape[1]
    return F.scaled_dot_product_attention(q, k, v, is_causal=q.shape[2] > 1, scale=inputs.scale, enable_gqa=grouped)


def blocked(inputs: AttentionInputs) -> Tensor:
    """Any inputs, with or without gradients."""
    tiles = _tiles(inputs)
    out = OPERATOR(*vars(tiles).values()) if inputs.needs_grad else tiles.forward()
    return out.unflatten(0, inputs.q.shape[:2])


def sampled_logits(inputs: AttentionInputs, positions: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """For a few of the queries at `positions` at a time: their logits (heads, queries, keys), and each key's distance.

    A key that a query cannot see has the logit minus infinity. The batch is one row, with no padding.
    """
    whole, (_, heads, queries, _), keys = _tiles(inputs), inputs.q.shape, inputs.k.shape[2]
    k = [x.float() for x in whole.k]
    for some in positions.cpu().split(max(1, SAMPLED_LOGITS // (heads * keys))):
        rows = some - keys + queries
        tiles = replace(whole, q=[x[:, rows].float() for x in whole.q], k=k, edges=whole.edges[..., rows])
        logits = tiles.logits(slice(0, heads), slice(None), slice(0, keys))
        yield logits, (some[:, None] - torch.arange(keys)).to(logits.device)


def _tiles(inputs: AttentionInputs) -> "_Tiles":
    def flat(x: Tensor) -> Tensor:
        return (x if x[0, 0].is_contiguous() else x.contiguous()).flatten(0, 1)

    operands, keys = inputs.bands(), inputs.k.shape[2]
    q, k = [(q * inputs.scale).flatten(0, 1) for q, _ in operands], [flat(k) for _, k in operands]
    slopes, reach = None, torch.full((len(q[0]),), keys)
    if inputs.placement.encoding.slopes:
        slopes, reach = inputs.placement.slopes.repeat(len(inputs.q)), inputs.alibi_reach().flatten()
    cpu_block = min(CPU_BLOCK, max(MIN_BLOCK, keys // 16)) if inputs.needs_grad else CPU_BLOCK
    return _Tiles(q, k, flat(inputs.v), inputs.edges(), slopes, reach, cpu_block if inputs.q.is_cpu else GPU_BLOCK)


@dataclass
class _Tiles:
    """Tensors are (batch * heads, tokens, head_dim). `q`, which is scaled, and `k` have one for each band."""

    q: list[Tensor]
    k: list[Tensor]
    v: Tensor
    edges: Tensor
    slopes: Tensor | None
    reach: Tensor
    block: int

    def __iter__(self) -> Iterator[tuple[slice, slice, slice]]:
        """Each tile's heads, its queries, and the keys that they see. Queries in the padding are left out."""
        (heads, queries, _), (key_heads, keys, _) = self.q[0].shape, self.v.shape
        block, group, alike = min(self.block, queries), heads // key_heads, heads // len(self.edges)
        fitting = (SHARED_BYTES if self.v.is_cpu else GPU_BYTES) // (block * keys * self.v.element_size())
        together, past, reach = fitting // group * group or 1, keys - queries, self.reach.tolist()
        for row, first_keys in enumerate(self.edges[:, -1].tolist()):
            first_query = max(0, first_keys[0] - past)
            for head in range(row * alike, (row + 1) * alike, together):
                some = slice(head, min((row + 1) * alike, head + together))
                for stop in range(queries, first_query, -block):
                    start = max(first_query, stop - block)
                    low = max(first_keys[start], past + start - max(reach[some]) + 1)
                    yield some, slice(start, stop), slice(low, past + stop)

    def shared(self, heads: slice) -> slice:
        """The key heads of these query heads."""
        group = self.reach.shape[0] // self.v.shape[0]
        return slice(heads.start // group, (heads.stop - 1) // group + 1)

    def bands(self, heads: slice, rows: slice, keys: slice) -> tuple[Edge, Edge, list[tuple[int, int, Tensor | None]]]:
        """Where each query's keys start and stop in a tile, and the tile's bands, nearest first.

        Each band comes with its first column, and a mask from there on. The last takes all that the others leave.
        """
        edges = self.edges.numpy()[heads.start * self.edges.shape[0] // self.reach.shape[0], :, rows] - keys.start
        width, found = keys.stop - keys.start, []
        last = next((band for band, edge in enumerate(edges[1:]) if edge[-1] <= 0), len(self.q) - 1)
        for band, edge in enumerate(edges[1 : last + 1]):
            if (first := max(0, edge[0])) < width:
                found.append((band, first, _mask((edge - first).tobytes(), width - first, self.v.device)))
        return edges[-1], edges[0], [*found, (last, 0, None)]

    def logits(self, heads: slice, rows: slice, keys: slice) -> Tensor:
        """(heads, rows, keys), with minus infinity for a key that the query cannot see."""
        (starts, stops, bands), shared = self.bands(heads, rows, keys), self.shared(heads)
        for band, first, mask in reversed(bands):
            scores = _matmul(self.q[band][heads, rows], self.k[band][shared, keys.start + first : keys.stop])
            if mask is None:
                logits = scores
            else:
                torch.where(mask, scores, logits[..., first:], out=logits[..., first:])
        width, bias = logits.shape[2], partial(_bias, logits.dtype, logits.device)
        if self.slopes is not None:
            tokens = torch.arange(1.0, width + 1, device=logits.device)
            logits.addcmul_(self.slopes[heads, None, None], tokens - tokens.new_tensor(stops[:, None]))
        if (first := max(0, stops[0])) < width:
            logits[..., first:].add_(bias((stops - first).tobytes(), width - first, hide_after=True))
        if (expired := min(width, starts[-1])) > 0:
            logits[..., :expired].add_(bias(starts.tobytes(), expired, hide_after=False))
        return logits

    def forward(self) -> Tensor:
        out = torch.zeros_like(self.q[0])
        width = max(TILE_BYTES // (min(self.block, out.shape[1]) * self.v.element_size()), 2 * self.block)
        with torch.autocast(out.device.type, enabled=False):
            for heads, rows, keys in self:
                # No span is narrower than a block, so each query sees some key in each.
                cuts = range(keys.stop - width, keys.start + width // 2, -width)[::-1] if out.is_cpu else ()
                if not cuts:
                    out[heads, rows] = self.weigh(heads, keys, self.logits(heads, rows, keys))
                    continue
                spans = starmap(slice, pairwise([keys.start, *cuts, keys.stop]))
                means, lses = map(torch.stack, zip(*(self.part(heads, rows, span) for span in spans), strict=True))
                out[heads, rows] = (lses.softmax(0) * means).sum(0)
        return out

    def weigh(self, heads: slice, keys: slice, logits: Tensor) -> Tensor:
        """The values' weighted mean. The weights overwrite the logits."""
        return _matmul(torch.softmax(logits, -1, out=logits), self.v[self.shared(heads), keys].mT)

    def part(self, heads: slice, rows: slice, keys: slice) -> tuple[Tensor, Tensor]:
        """The result over some of the keys, and their log-sum-exp: the largest weight is exp(row_max - lse)."""
        row_max = (tile := self.logits(heads, rows, keys)).amax(-1, keepdim=True)
        return self.weigh(heads, keys, tile), row_max.double() - tile.amax(-1, keepdim=True).double().log()

    def backward(self, grad: Tensor) -> tuple[list[Tensor], list[Tensor], Tensor]:
        # The keys' and values' gradients are sums over tiles, so they are wide. Transposed, no tile needs a copy.
        dtype, wide = self.v.dtype, torch.promote_types(self.v.dtype, torch.float32)
        *k_grads, v_grad = (x.new_zeros(x.mT.shape, dtype=wide) for x in (*self.k, self.v))
        q_grads = [torch.zeros_like(q) for q in self.q]
        for heads, rows, keys in self:
            shared, logits = self.shared(heads), self.logits(heads, rows, keys)
            weights = torch.softmax(logits, -1, out=logits)
            _add_outer(v_grad[shared, :, keys], grad[heads, rows], weights)
            rest = compat.softmax_backward_(_matmul(grad[heads, rows], self.v[shared, keys]), weights)
            for band, first, mask in self.bands(heads, rows, keys)[2]:
                logit_grad, seen = rest[..., first:], slice(keys.start + first, keys.stop)
                if mask is not None:
                    logit_grad = logit_grad * mask
                    rest[..., first:].sub_(logit_grad)
                q_grads[band][heads, rows] = _matmul(logit_grad, self.k[band][shared, seen].mT)
                _add_outer(k_grads[band][shared, :, seen], self.q[band][heads, rows], logit_grad)
        return q_grads, [x.mT.to(dtype) for x in k_grads], v_grad.mT.to(dtype)


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    """a (heads, m, d) times the transpose of b (key heads, n, d). A group of heads reads its key head once."""
    (heads, rows, width), key_heads = a.shape, b.shape[0]
    if key_heads == 1:
        return linear(a, b[0])
    return a.bmm(b.mT) if heads == key_heads else a.reshape(key_heads, -1, width).bmm(b.mT).view(heads, rows, -1)


def _add_outer(total: Tensor, a: Tensor, b: Tensor) -> None:
    """Add aᵀb to `total` (key heads, d, n), for a (heads, m, d) and b (heads, m, n)."""
    if a.shape[0] > total.shape[0]:
        a, b = (x.reshape(total.shape[0], -1, x.shape[2]) for x in (a, b))
    total += _matmul(a.mT, b.mT)


# Most tiles have the same few masks, so these two take an edge as bytes, and remember.
@lru_cache(maxsize=4)
def _mask(edge: bytes, width: int, device: torch.device) -> Tensor:
    """Whether each of `width` columns lies at or after its row's edge."""
    return torch.arange(width, device=device) >= torch.tensor(np.frombuffer(edge, np.int64), device=device)[:, None]


@lru_cache(maxsize=4)
def _bias(dtype: torch.dtype, device: torch.device, edge: bytes, width: int, hide_after: bool) -> Tensor:
    """Minus infinity on one side of each row's edge. Adding it is faster than a masked fill."""
    return torch.where(_mask(edge, width, device) == hide_after, -torch.inf, 0.0).to(dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    q, k, v, *ctx.rest = inputs
    ctx.save_for_backward(*q, *k, v)


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    *operands, v = ctx.saved_tensors
    bands = len(operands) // 2
    with torch.autocast(v.device.type, enabled=False):
        grads = _Tiles(operands[:bands], operands[bands:], v, *ctx.rest).backward(grad.contiguous())
    return *grads, *(None for _ in ctx.rest)


# An operator, so that activation checkpointing can keep its result and skip it when it recomputes a layer.
torch.library.custom_op(
    "ropebench::attend",
    lambda *fields: _Tiles(*fields).forward(),
    mutates_args=(),
    schema="(Tensor[] q, Tensor[] k, Tensor v, Tensor edges, Tensor? slopes, Tensor reach, int block) -> Tensor",
).register_autograd(_backward, setup_context=_save)
OPERATOR = torch.ops.ropebench.attend.default
