"""Bounding a layer's memory: a few tokens at a time, and activation checkpointing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from ropebench.kernels import attention_gradient  # noqa: F401  It registers its operator.

# On a CPU, pieces keep the wide activations in the cache. On a GPU they only bound the memory.
CPU_TOKENS, GPU_TOKENS = 2048, 32768
LOW_MEMORY_DIVISOR = 16

_shrinkage = ContextVar("shrinkage", default=1)


@contextmanager
def low_memory() -> Iterator[None]:
    """Within the block, pieces are smaller: slower, with the same result."""
    token = _shrinkage.set(LOW_MEMORY_DIVISOR)
    try:
        yield
    finally:
        _shrinkage.reset(token)


def size(usual: int) -> int:
    return max(1, usual // _shrinkage.get())


def chunked(layer: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """`layer(x)` for x of (batch, length, width)."""
    tokens = size(CPU_TOKENS if x.is_cpu else GPU_TOKENS)
    return layer(x) if x.shape[1] <= tokens else torch.cat([layer(piece) for piece in x.split(tokens, 1)], 1)


# Attention is most of a long input's time, and its result is small.
_KEPT = [
    torch.ops.ropebench.attend.default,
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default,
    torch.ops.aten._scaled_dot_product_flash_attention.default,
    torch.ops.aten._scaled_dot_product_efficient_attention.default,
    torch.ops.aten._scaled_dot_product_cudnn_attention.default,
]


def activation_checkpoint(layer: Callable[..., Any], *args: Any, **options: Any) -> Any:
    contexts = partial(create_selective_checkpoint_contexts, _KEPT)
    return checkpoint(
        partial(layer, **options), *args, use_reentrant=False, context_fn=contexts, preserve_rng_state=False
    )
