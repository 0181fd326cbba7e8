"""The attention logits of a few queries, for looking at. Memory is linear in the length."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ropebench.kernels.inputs import AttentionInputs

LOGITS_PER_CHUNK = 1 << 22


def sampled_logits(inputs: AttentionInputs, positions: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """For a few of the queries at `positions` at a time: their logits (heads, queries, keys), and each key's distance.

    A key that a query cannot see has the logit minus infinity. The batch is one row, with no padding.
    """
    encoding, (_, heads, queries, _), keys = inputs.placement.encoding, inputs.q.shape, inputs.k.shape[2]
    operands = [inputs.near(), *([inputs.far()] if encoding.far else [])]
    for some in positions.to(inputs.q.device).split(max(1, LOGITS_PER_CHUNK // (heads * keys))):
        distances = some[:, None] - torch.arange(keys, device=some.device)
        near, *far = (
            (q[0, :, some - keys + queries].float().reshape(k.shape[1], -1, q.shape[3]) @ k[0].float().mT).view(
                heads, -1, keys
            )
            for q, k in operands
        )
        logits = inputs.scale * (torch.where(distances < encoding.far.window, near, far[0]) if encoding.far else near)
        if encoding.slopes:
            logits -= inputs.placement.slopes[:, None, None] * distances
        hidden = (distances < 0) | (distances >= (inputs.sliding_window or keys))
        yield logits.masked_fill_(hidden, -torch.inf), distances
