"""Attention in plain PyTorch: SDPA where it applies, and blocks of queries for everything else."""

import itertools
from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from ropebench.kernels.inputs import AttentionInputs
from ropebench.kernels.matmul import linear

CPU_BLOCK = 256
GPU_BLOCK = 2048
# Larger tiles of scores leave a CPU's cache, and the allocator gives each of them fresh pages.
TILE_BYTES = 1 << 24


def sdpa(inputs: AttentionInputs) -> Tensor:
    """Rotate, then call PyTorch. For plain problems with one query, or as many as keys."""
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
    """Any inputs, one head and one block of queries at a time, so memory is linear in the length."""
    placement, v = inputs.placement, inputs.v
    encoding = placement.encoding
    batch, heads, queries, _ = inputs.q.shape
    keys, group = v.shape[2], heads // v.shape[1]

    def operands(q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        return (q * inputs.scale).contiguous(), k if k[0, 0].is_contiguous() else k.contiguous()

    q, k = operands(*inputs.near())
    if encoding.far:
        far_q, far_k = operands(*inputs.far())
    v = v if v[0, 0].is_contiguous() else v.contiguous()
    limit = inputs.sliding_window or keys
    reaches = inputs.alibi_reach().tolist() if encoding.slopes else [[limit] * heads] * batch

    # Every block ends at its own last query, so each mask or bias is the lower right corner of one table.
    block = min(queries, CPU_BLOCK if v.is_cpu else GPU_BLOCK)
    future = torch.full((block, block), -torch.inf, dtype=v.dtype, device=v.device).triu_(1)
    if encoding.far:
        is_near = _distances(block, min(keys, block + encoding.far.window - 1), v.device) < encoding.far.window
    if encoding.slopes:
        distances = _distances(block, min(keys, block + max(map(max, reaches))), v.device).to(v.dtype)

    def scores(row: int, head: int, own: slice, stop: int, low: int, high: int) -> Tensor:
        """The logits of a block of queries, the last of which is token stop - 1, for keys low..high."""
        rows, shared = own.stop - own.start, head // group

        def corner(table: Tensor, first: int) -> Tensor:
            return table[-rows:, first - stop : high - stop or None]

        if encoding.far:
            logits = linear(far_q[row, head, own], far_k[row, shared, low:high])
            if (first := max(low, stop - is_near.shape[1])) < high:
                near = linear(q[row, head, own], k[row, shared, first:high])
                logits[:, first - low :] = torch.where(corner(is_near, first), near, logits[:, first - low :])
        else:
            logits = linear(q[row, head, own], k[row, shared, low:high])
        if encoding.slopes:
            logits.add_(corner(distances, low), alpha=-encoding.slopes[head])
        if high == stop:
            logits[:, -rows:] += future[:rows, :rows]
        if (expired := stop - limit - low) > 0:
            logits[:, :expired] += future.T[:rows, rows - 1 - expired : rows - 1]
        return logits

    out = torch.zeros_like(inputs.q)
    tile = max(TILE_BYTES // (block * v.element_size()), 2 * block) if v.is_cpu else keys
    for row, head in itertools.product(range(batch), range(heads)):
        first_key = placement.padding[row] if placement.padding else 0
        first_query = max(first_key, keys - queries)
        for stop in range(keys, first_query, -block):
            start = max(stop - block, first_query)
            own = slice(start - keys + queries, stop - keys + queries)
            lowest = max(first_key, start - reaches[row][head] + 1)
            # No tile is narrow, so each query sees some key in each.
            spans = list(itertools.pairwise([lowest, *range(stop - tile, lowest + tile // 2, -tile)[::-1], stop]))
            tiles = ((scores(row, head, own, stop, a, b), v[row, head // group, a:b]) for a, b in spans)
            out[row, head, own] = _average(tiles) if len(spans) > 1 else _weigh(*next(tiles))[0]
    return out


def _weigh(logits: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """The values' weighted mean, and the weights, which overwrite the logits."""
    weights = torch.softmax(logits, -1, out=None if logits.requires_grad else logits)
    return linear(weights, values.T), weights


def _average(tiles: Iterable[tuple[Tensor, Tensor]]) -> Tensor:
    """One softmax over several tiles of (logits, values), with only one tile in memory at a time."""
    means, log_totals = [], []
    for logits, values in tiles:
        peak = logits.amax(-1, keepdim=True)
        mean, weights = _weigh(logits, values)
        wide = torch.promote_types(mean.dtype, torch.float32)
        means.append(mean)
        # The largest weight is exp(peak) over the tile's total.
        log_totals.append(peak.to(wide) - weights.amax(-1, keepdim=True).to(wide).log())
    return (torch.stack(log_totals).softmax(0) * torch.stack(means)).sum(0)


def _distances(rows: int, columns: int, device: torch.device) -> Tensor:
    """How far each of the last `rows` of `columns` tokens lies after each of them."""
    tokens = torch.arange(columns, dtype=torch.int32, device=device)
    return tokens[-rows:, None] - tokens
