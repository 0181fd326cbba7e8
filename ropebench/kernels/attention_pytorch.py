"""Attention in PyTorch: SDPA where it applies, and tiles of logits for everything else, in linear memory.

Each query sees a range of keys, which a position map cuts into bands, each with its own rotation of q and k.
`_Tiles` computes masked logits for the forward pass, for the backward pass, which recomputes them, and for plots.
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import pairwise, product, starmap
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from ropebench.kernels import compat, dispatch
from ropebench.kernels.inputs import AttentionInputs
from ropebench.kernels.matmul import has_fast_matmul, linear

# Queries in a tile. With gradients, inputs shorter than two blocks take MIN_BLOCK, to waste less above the diagonal.
MIN_BLOCK, CPU_BLOCK, GPU_BLOCK = 64, 256, 2048
# Heads share a tile while it has no more bytes than this on a CPU, or keys in all its heads on a GPU.
SHARED_BYTES, GPU_SHARED_KEYS = 1 << 20, 1 << 15
# Fewer heads than this are quicker one at a time, through oneDNN.
MIN_SHARING = 4
# A larger tile leaves a CPU's cache, and the allocator gives it fresh pages.
TILE_BYTES = 1 << 24
SAMPLED_LOGITS = 1 << 22
Edges = NDArray[np.int64]


def suits_sdpa(inputs: AttentionInputs) -> bool:
    """Whether SDPA computes these inputs in linear memory, once any grouped heads are repeated."""
    q, k, v = inputs.q, inputs.k, inputs.v
    if not inputs.is_plain or q.shape[2] not in (1, k.shape[2]) or any(x.stride(3) != 1 for x in (q, k, v)):
        return False
    return q.is_cpu or _has_sdpa_kernel(q, *(x[:, :1].expand(-1, q.shape[1], -1, -1) for x in (k, v)))


def _has_sdpa_kernel(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """With no fused kernel, as for bfloat16 on a T4 or grouped heads in float32, SDPA forms every score at once."""
    if q.is_cpu:
        return True
    cuda = torch.backends.cuda
    params = cuda.SDPAParams(q, k, v, None, 0.0, q.shape[2] > 1, q.shape[1] != k.shape[1])
    checks = cuda.can_use_flash_attention, cuda.can_use_efficient_attention, cuda.can_use_cudnn_attention
    return any(check(params) for check in checks)


def sdpa(inputs: AttentionInputs) -> Tensor:
    """Rotate, then call PyTorch. For inputs that suit SDPA."""
    (q, k), v = inputs.near(), inputs.v
    group = q.shape[1] // k.shape[1]
    if q.shape[2] == 1 and q.is_cpu:  # As rows of their key head, a group's queries share one pass over the cache.
        rows = q.reshape(*k.shape[:2], group, -1)
        return F.scaled_dot_product_attention(rows, k, v, scale=inputs.scale).reshape(q.shape)
    if group > 1 and not _has_sdpa_kernel(q, k, v):
        k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    grouped = q.shape[1] != k.shape[1]
    return F.scaled_dot_product_attention(q, k, v, is_causal=q.shape[2] > 1, scale=inputs.scale, enable_gqa=grouped)


def blocked(inputs: AttentionInputs) -> Tensor:
    """Any inputs, with or without gradients."""
    tiles = _tiles(inputs)
    out = OPERATOR(*vars(tiles).values()) if inputs.needs_grad else tiles.forward()
    return out.unflatten(0, inputs.q.shape[:2]).to(inputs.q.dtype)


def sampled_logits(inputs: AttentionInputs, positions: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """For a few of the queries at `positions` at a time: their logits (heads, queries, keys), and each key's distance.

    A key that a query cannot see has the logit minus infinity. The batch is one row, with no padding.
    """
    parts, (_, heads, queries, _), keys = list(map(_tiles, inputs.prepared())), inputs.q.shape, inputs.k.shape[2]
    for some in positions.cpu().split(max(1, SAMPLED_LOGITS // (heads * keys))):
        rows = some - keys + queries
        chosen = (replace(part, q=[x[:, rows] for x in part.q], edges=part.edges[..., rows]) for part in parts)
        logits = torch.cat([tiles.logits(slice(0, len(tiles.reach)), slice(None), slice(0, keys)) for tiles in chosen])
        yield logits, (some[:, None] - torch.arange(keys)).to(logits.device)


def _tiles(inputs: AttentionInputs) -> "_Tiles":
    def flat(x: Tensor) -> Tensor:
        return (x if x[0, 0].is_contiguous() else x.contiguous()).flatten(0, 1)

    # Logits are formed in float32, as inside SDPA: in bfloat16, one of 300 could be off by 1.
    wide = torch.promote_types(inputs.q.dtype, torch.float32)
    operands, keys = replace(inputs, q=inputs.q.to(wide), k=inputs.k.to(wide)).bands(), inputs.k.shape[2]
    scale = inputs.scale / (inputs.softcap or 1)
    q, k = [(q * scale).flatten(0, 1) for q, _ in operands], [flat(k) for _, k in operands]
    v = inputs.v if inputs.v.is_cpu and has_fast_matmul(inputs.v.dtype) else inputs.v.to(wide)
    slopes, reach = None, torch.full((len(q[0]),), keys)
    if inputs.placement.encoding.slopes:
        slopes, reach = inputs.placement.slopes.repeat(len(inputs.q)), inputs.alibi_reach().flatten()
    cpu_block = MIN_BLOCK if inputs.needs_grad and keys < 2 * CPU_BLOCK else CPU_BLOCK
    sinks = None if inputs.sinks is None else inputs.sinks.to(wide).repeat(len(inputs.q))[:, None, None]
    block = cpu_block if inputs.q.is_cpu else dispatch.size(GPU_BLOCK)
    if (bias := inputs.placement.bias) is not None:
        bias = bias[keys - q[0].shape[1] : keys].to(v.device, wide)
    return _Tiles(q, k, flat(v), sinks, inputs.edges(), bias, slopes, reach, inputs.softcap, block)


@dataclass
class _Tiles:
    """Tensors are (batch * heads, tokens, head_dim). `q` and `k` have one for each band.

    `q` is already multiplied by the scale, and divided by any softcap. Logits and their gradients have its dtype.
    Every other matmul takes `v`'s, which may be narrower.
    """

    q: list[Tensor]
    k: list[Tensor]
    v: Tensor
    sinks: Tensor | None
    edges: Tensor
    bias: Tensor | None
    slopes: Tensor | None
    reach: Tensor
    softcap: float | None
    block: int

    def __iter__(self) -> Iterator[tuple[slice, slice, slice]]:
        """Each tile's heads, its queries, and the keys that they see. Queries in the padding are left out."""
        (heads, queries, _), (key_heads, keys, _) = self.q[0].shape, self.v.shape
        block, group, alike = min(self.block, queries), heads // key_heads, heads // len(self.edges)
        logits = SHARED_BYTES // self.q[0].element_size() if self.v.is_cpu else GPU_SHARED_KEYS * self.block
        fitting = logits // (block * keys) if logits >= MIN_SHARING * block * keys else 0
        together, past, reach = fitting // group * group or 1, keys - queries, self.reach.tolist()
        for row, first_keys in enumerate(self.edges[:, -1].tolist()):
            blocks, stop = [], queries
            while stop > (first_query := max(0, first_keys[0] - past)):
                # A block also ends where a chunk does, so that its queries see nearly the same keys.
                start = max(first_query, stop - block, bisect_right(first_keys, first_keys[stop - 1] - block))
                blocks.append(slice(start, stop))
                stop = start
            for head, rows in product(range(row * alike, (row + 1) * alike, together), blocks):
                some = slice(head, min((row + 1) * alike, head + together))
                low = max(first_keys[rows.start], past + rows.start - max(reach[some]) + 1)
                yield some, rows, slice(low, past + rows.stop)

    def shared(self, heads: slice) -> slice:
        """The key heads of these query heads."""
        group = self.reach.shape[0] // self.v.shape[0]
        return slice(heads.start // group, (heads.stop - 1) // group + 1)

    def edges_in(self, heads: slice, rows: slice, keys: slice) -> Edges:
        """(bands + 1, rows), as columns of the tile."""
        return self.edges.numpy()[heads.start * self.edges.shape[0] // self.reach.shape[0], :, rows] - keys.start

    def bands(self, edges: Edges, width: int) -> Iterator[tuple[int, int, Tensor | None]]:
        """A tile's bands, nearest first, each with its first column and a mask from there. The last takes the rest."""
        for band, edge in enumerate(edges[1:]):
            if edge[-1] <= 0 or band == len(self.q) - 1:
                yield band, 0, None
                return
            if (first := max(0, edge[0])) < width:
                yield band, first, _mask((edge - first).tobytes(), width - first, self.v.device)

    def scores(self, heads: slice, rows: slice, keys: slice, edges: Edges) -> Tensor:
        """(heads, rows, keys): q times k as each band rotates them, under any cap."""
        for band, first, mask in reversed(list(self.bands(edges, keys.stop - keys.start))):
            part = _matmul(self.q[band][heads, rows], self.k[band][self.shared(heads), keys.start + first : keys.stop])
            if mask is None:
                scores = part
            else:
                torch.where(mask, part, scores[..., first:], out=scores[..., first:])
        return scores.tanh_().mul_(self.softcap) if self.softcap else scores

    def mask_(self, scores: Tensor, heads: slice, rows: slice, keys: slice, edges: Edges) -> Tensor:
        """Add any bias, ALiBi's penalty, and minus infinity for each key that its query cannot see."""
        starts, stops, width, bias = edges[-1], edges[0], scores.shape[2], partial(_bias, scores.dtype, scores.device)
        if self.bias is not None:
            scores.add_(self.bias[rows, keys])
        if self.slopes is not None:
            tokens = torch.arange(1.0, width + 1, device=scores.device)
            scores.addcmul_(self.slopes[heads, None, None], tokens - tokens.new_tensor(stops[:, None]))
        if (first := max(0, stops[0])) < width:
            scores[..., first:].add_(bias((stops - first).tobytes(), width - first, hide_after=True))
        if (expired := min(width, starts[-1])) > 0:
            scores[..., :expired].add_(bias(starts.tobytes(), expired, hide_after=False))
        return scores

    def logits(self, heads: slice, rows: slice, keys: slice) -> Tensor:
        edges = self.edges_in(heads, rows, keys)
        return self.mask_(self.scores(heads, rows, keys, edges), heads, rows, keys, edges)

    def forward(self) -> Tensor:
        q = self.q[0]
        out = torch.zeros_like(q) if q.shape[2] == self.v.shape[2] else q.new_zeros(*q.shape[:2], self.v.shape[2])
        width = max(TILE_BYTES // (min(self.block, q.shape[1]) * q.element_size()), 2 * self.block)
        with torch.autocast(out.device.type, enabled=False):
            for heads, rows, keys in self:
                # No span is narrower than a block, so each query sees some key in each.
                cuts = range(keys.stop - width, keys.start + width // 2, -width)[::-1] if out.is_cpu else ()
                if cuts or self.sinks is not None:
                    out[heads, rows] = self.merge(heads, rows, starmap(slice, pairwise([keys.start, *cuts, keys.stop])))
                else:
                    out[heads, rows] = self.weigh(_softmax_(self.logits(heads, rows, keys)), heads, keys)
        return out

    def weigh(self, weights: Tensor, heads: slice, keys: slice) -> Tensor:
        return _matmul(weights.to(self.v.dtype), self.v[self.shared(heads), keys].mT)

    def merge(self, heads: slice, rows: slice, spans: Iterable[slice]) -> Tensor:
        """One softmax over several spans of keys and any sink, with one span's logits in memory at a time."""

        def attend(keys: slice) -> tuple[Tensor, Tensor]:
            weights, lse = _softmax_with_lse_(self.logits(heads, rows, keys))
            return self.weigh(weights, heads, keys), lse

        means, lses = map(torch.stack, zip(*map(attend, spans), strict=True))
        total = lses.logsumexp(0) if self.sinks is None else lses.logsumexp(0).logaddexp(self.sinks[heads])
        return ((lses - total).exp() * means).sum(0)

    def backward(self, grad: Tensor) -> tuple[list[Tensor], list[Tensor], Tensor, Tensor | None]:
        # With the keys' and values' gradients transposed, no tile of weights needs a copy.
        *k_grads, v_grad = (grad.new_zeros(x.mT.shape) for x in (*self.k, self.v))
        q_grads, sink_grad = [torch.zeros_like(q) for q in self.q], grad.new_zeros(len(grad), 1, 1)
        narrow, v = self.v.dtype, self.v.to(grad.dtype)
        q, k = ([x.to(narrow) for x in operand] for operand in (self.q, self.k))
        for heads, rows, keys in self:
            shared, edges = self.shared(heads), self.edges_in(heads, rows, keys)
            scores = self.scores(heads, rows, keys, edges)
            cap_slope = self.softcap - scores.square().div_(self.softcap) if self.softcap else None
            rest = _matmul(grad[heads, rows], v[shared, keys])
            if self.sinks is None:
                weights = _softmax_(self.mask_(scores, heads, rows, keys, edges))
            else:
                weights, lse = _softmax_with_lse_(self.mask_(scores, heads, rows, keys, edges))
                sunk = (self.sinks[heads] - lse).sigmoid()
                weights.mul_((lse - self.sinks[heads]).sigmoid())
                sink_grad[heads] -= (sunk * (weights * rest).sum(2, keepdim=True)).sum(1, keepdim=True)
            _add_outer(v_grad[shared, :, keys], grad[heads, rows].to(narrow), weights.to(narrow))
            rest = compat.softmax_backward_(rest, weights)
            rest = (rest if cap_slope is None else rest.mul_(cap_slope)).to(narrow)
            for band, first, mask in self.bands(edges, keys.stop - keys.start):
                logit_grad, seen = rest[..., first:], slice(keys.start + first, keys.stop)
                if mask is not None:
                    logit_grad = logit_grad * mask
                    rest[..., first:].sub_(logit_grad)
                q_grads[band][heads, rows] = _matmul(logit_grad, k[band][shared, seen].mT)
                _add_outer(k_grads[band][shared, :, seen], q[band][heads, rows], logit_grad)
        return q_grads, [x.mT for x in k_grads], v_grad.mT.to(narrow), None if self.sinks is None else sink_grad


def _softmax_(logits: Tensor) -> Tensor:
    return torch.softmax(logits, -1, out=logits)


def _softmax_with_lse_(logits: Tensor) -> tuple[Tensor, Tensor]:
    """The weights, which overwrite the logits, and each row's log-sum-exp. The largest weight is exp(row_max - lse)."""
    row_max = logits.amax(-1, keepdim=True)
    return _softmax_(logits), row_max - logits.amax(-1, keepdim=True).log()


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
    q, k, v, sinks, *ctx.rest = inputs
    ctx.save_for_backward(*q, *k, v, sinks)


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    *operands, v, sinks = ctx.saved_tensors
    bands = len(operands) // 2
    with torch.autocast(v.device.type, enabled=False):
        grads = _Tiles(operands[:bands], operands[bands:], v, sinks, *ctx.rest).backward(grad.contiguous())
    return *grads, *(None for _ in ctx.rest)


# An operator, so that activation checkpointing can keep its result and skip it when it recomputes a layer.
torch.library.custom_op(
    "ropebench::attend",
    lambda *fields: _Tiles(*fields).forward(),
    mutates_args=(),
    schema="(Tensor[] q, Tensor[] k, Tensor v, Tensor? sinks, Tensor edges, Tensor? bias, Tensor? slopes, "
    "Tensor reach, float? softcap, int block) -> Tensor",
).register_autograd(_backward, setup_context=_save)
OPERATOR = torch.ops.ropebench.attend.default
