"""A long input fed through a model's own cache a chunk at a time, so that any attention needs only linear memory.

The gradient is backpropagation through time. The forward pass keeps the cache as it was before each chunk, and the
backward pass runs the chunks again from the last to the first.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ropebench.models import chunking
from ropebench.models.caches import Path, mapped, tensors

# A chunk's scores are (heads, chunk, keys). With gradients, those of all layers are alive at once.
TOKENS, GRADIENT_TOKENS = 512, 128

Step = Callable[[slice, Any], Tensor]
"""The final states of some of the tokens, given the cache of those before them, which it updates."""


def prefill(step: Step, length: int, last: int, cache: Any) -> Tensor:
    """The final states of the `last` tokens."""
    return _run(step, _chunks(length, TOKENS), last, cache)


def prefill_with_gradients(
    step: Step, length: int, last: int, cache: Any, leaves: Sequence[Tensor], sources: Sequence[Tensor]
) -> Tensor:
    """The same, where `step` reads `leaves`. The gradient of each is passed to its source."""
    return _ThroughTime.apply(step, _chunks(length, GRADIENT_TOKENS), last, cache, leaves, *sources)


def _chunks(length: int, usual: int) -> list[slice]:
    size = chunking.size(usual)
    return [slice(start, min(start + size, length)) for start in range(0, length, size)]


def _run(step: Step, chunks: list[slice], last: int, cache: Any) -> Tensor:
    first = chunks[-1].stop - last
    states = (step(chunk, cache) for chunk in chunks)
    return torch.cat([part for chunk, part in zip(chunks, states, strict=True) if chunk.stop > first], 1)[:, -last:]


@dataclass(frozen=True)
class _Prefix:
    """Stands for keys or values that the next chunk only added to. Keeping each would take quadratic memory."""

    index: tuple[slice, ...]


def _shortened(later: dict[Path, Tensor], path: Path, tensor: Tensor) -> Tensor | _Prefix:
    index, grown = tuple(map(slice, tensor.shape)), later.get(path)
    kept = grown is not None and grown.ndim == tensor.ndim and torch.equal(grown[index], tensor)
    return _Prefix(index) if kept else tensor


def _restored(later: dict[Path, Tensor], path: Path, prefix: _Prefix) -> Tensor:
    return later[path][prefix.index]


class _ThroughTime(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, step: Step, chunks: list[slice], last: int, cache: Any, leaves: Sequence[Tensor], *sources: Tensor
    ) -> Tensor:
        ctx.step, ctx.chunks, ctx.leaves, ctx.before = step, chunks, leaves, []

        def remembering(chunk: slice, cache: Any) -> Tensor:
            before = mapped(cache, lambda _, tensor: tensor.clone())
            states = step(chunk, cache)
            ctx.before.append(mapped(before, partial(_shortened, tensors(cache))))
            return states

        states = _run(remembering, chunks, last, cache)
        ctx.final = tensors(cache)
        return states

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        later, first = ctx.final, ctx.chunks[-1].stop - grad.shape[1]
        totals, cache_grads = [torch.zeros_like(leaf) for leaf in ctx.leaves], dict[Path, Tensor]()
        for chunk, before in zip(reversed(ctx.chunks), reversed(ctx.before), strict=True):
            cache = mapped(before, partial(_restored, later), _Prefix)
            later = tensors(cache)
            scored = grad[:, max(chunk.start - first, 0) : max(chunk.stop - first, 0)]
            grads, cache_grads = _chunk_gradients(partial(ctx.step, chunk), cache, ctx.leaves, scored, cache_grads)
            totals = [total if part is None else total + part for total, part in zip(totals, grads, strict=True)]
        return None, None, None, None, None, *totals


def _chunk_gradients(
    step: Callable[[Any], Tensor], cache: Any, leaves: Sequence[Tensor], scored: Tensor, later: dict[Path, Tensor]
) -> tuple[Sequence[Tensor | None], dict[Path, Tensor]]:
    """The gradients of the leaves and of the cache before a chunk, from those of its states and the cache after it."""
    held = {path: x.detach().requires_grad_() for path, x in tensors(cache).items() if x.is_floating_point()}
    with torch.enable_grad(), torch.autograd.graph.allow_mutation_on_saved_tensors():  # Recurrent state is overwritten.
        cache = mapped(cache, lambda path, tensor: held.get(path, tensor).clone())
        states, after = step(cache), tensors(cache)
        pairs = [(states[:, states.shape[1] - scored.shape[1] :], scored), *((after[p], later[p]) for p in later)]
        outputs, weights = zip(*(pair for pair in pairs if pair[0].requires_grad), strict=True)
        grads = torch.autograd.grad(outputs, [*leaves, *held.values()], weights, allow_unused=True)
    of_cache = zip(held, grads[len(leaves) :], strict=True)
    return grads[: len(leaves)], {path: grad for path, grad in of_cache if grad is not None}
