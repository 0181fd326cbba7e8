"""Bounding a layer's memory: a few tokens at a time, and activation checkpointing."""

from collections.abc import Callable
from contextvars import copy_context
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from ropebench.kernels import attention_pytorch, compat
from ropebench.kernels.dispatch import low_memory as low_memory
from ropebench.kernels.dispatch import size as size

# On a CPU, chunks keep the wide activations in the cache. On a GPU they only bound the memory.
CPU_TOKENS, GPU_TOKENS = 2048, 32768


def chunked(layer: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """`layer(x)` for x of (batch, length, width)."""
    tokens = size(CPU_TOKENS if x.is_cpu else GPU_TOKENS)
    return layer(x) if x.shape[1] <= tokens else torch.cat([layer(chunk) for chunk in x.split(tokens, 1)], 1)


def activation_checkpoint(layer: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """`layer(...)`, run again in the backward pass. Attention is slow and its result is small, so that is kept."""
    contexts = partial(create_selective_checkpoint_contexts, [attention_pytorch.OPERATOR, *compat.sdpa_operators()])
    # On a GPU the backward pass has a thread of its own, which would not see this one's chunk sizes.
    variables = copy_context()

    def run(*inputs: Any) -> Any:
        return variables.copy().run(layer, *inputs, **options)

    return checkpoint(run, *args, use_reentrant=False, context_fn=contexts, preserve_rng_state=False)
