"""Attention in plain PyTorch: SDPA where it applies, and blocks of queries for everything else."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from ropebench.kernels.matmul import linear
from ropebench.kernels.problem import Problem

CPU_BLOCK = 256
GPU_BLOCK = 2048


def sdpa(problem: Problem) -> Tensor:
    """Rotate, then call PyTorch. For plain problems with one query, or as many as keys."""
    (q, k), v = problem.near(), problem.v
    group = q.shape[1] // k.shape[1]
    if group > 1 and q.is_cuda and q.element_size() > 2:
        # CUDA's only float32 kernel in linear memory does not take grouped heads.
        k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    grouped = q.shape[1] != k.shape[1]
    return F.scaled_dot_product_attention(q, k, v, is_causal=q.shape[2] > 1, scale=problem.scale, enable_gqa=grouped)


def blocked(problem: Problem) -> Tensor:
    """Any problem, one head and one block of queries at a time, so memory is linear in the length."""
    placement, v = problem.placement, problem.v
    encoding = placement.encoding
    batch, heads, queries, _ = problem.q.shape
    keys, group = v.shape[2], heads // v.shape[1]

    def operands(q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        return (q * problem.scale).contiguous(), k if k[0, 0].is_contiguous() else k.contiguous()

    q, k = operands(*problem.near())
    if encoding.far:
        far_q, far_k = operands(*problem.far())
    v = v if v[0, 0].is_contiguous() else v.contiguous()
    limit = problem.sliding_window or keys
    reaches = problem.alibi_reach().tolist() if encoding.slopes else [[limit] * heads] * batch

    # Every block ends at its own last query, so each mask or bias is the lower right corner of one table.
    block = min(queries, CPU_BLOCK if v.is_cpu else GPU_BLOCK)
    future = torch.full((block, block), -torch.inf, dtype=v.dtype, device=v.device).triu_(1)
    if encoding.far:
        is_near = _distances(block, min(keys, block + encoding.far.window - 1), v.device) < encoding.far.window
    if encoding.slopes:
        distances = _distances(block, min(keys, block + max(map(max, reaches))), v.device).to(v.dtype)

    out = torch.zeros_like(problem.q)
    for row, head in itertools.product(range(batch), range(heads)):
        first_key, shared = placement.padding[row] if placement.padding else 0, head // group
        first_query = max(first_key, keys - queries)
        for stop in range(keys, first_query, -block):
            start = max(stop - block, first_query)
            low, rows = max(first_key, start - reaches[row][head] + 1), stop - start
            own = row, head, slice(start - keys + queries, stop - keys + queries)
            if encoding.far:
                scores = linear(far_q[own], far_k[row, shared, low:stop])
                near = min(stop - low, is_near.shape[1])
                near_scores = linear(q[own], k[row, shared, stop - near : stop])
                scores[:, -near:] = torch.where(is_near[-rows:, -near:], near_scores, scores[:, -near:])
            else:
                scores = linear(q[own], k[row, shared, low:stop])
            if encoding.slopes:
                scores.add_(distances[-rows:, low - stop :], alpha=-encoding.slopes[head])
            scores[:, -rows:] += future[:rows, :rows]
            if (expired := stop - limit - low) > 0:
                scores[:, :expired] += future.T[:rows, rows - 1 - expired : rows - 1]
            weights = torch.softmax(scores, -1, out=None if scores.requires_grad else scores)
            out[own] = linear(weights, v[row, shared, low:stop].T)
    return out


def _distances(rows: int, columns: int, device: torch.device) -> Tensor:
    """How far each of the last `rows` of `columns` tokens lies after each of them."""
    tokens = torch.arange(columns, dtype=torch.int32, device=device)
    return tokens[-rows:, None] - tokens
