"""Running a Transformers model under an encoding, in one of two ways.

`OurAttention` is the fast way, and the only one for methods that remap positions. The rotary modules give cos = 1 and
sin = 0, so the layers hand unrotated q and k to our attention function. `OwnAttention` suits any architecture, but
only methods that are a table: the rotary modules give that table, and the model's own attention runs in chunks.

`equivalence.adapt` takes the first that is shown to reproduce the model.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from ropebench.errors import UsageError
from ropebench.kernels import dispatch
from ropebench.kernels.attention import attention
from ropebench.kernels.inputs import KVCache, Placement
from ropebench.kernels.rotation import LAYOUTS, Angles
from ropebench.models import chunked_prefill, probing
from ropebench.models.caches import BranchingCache, ModelCache
from ropebench.models.hooks import Answers, HookedModel, Table
from ropebench.models.probing import AttentionLayer
from ropebench.rope.encoding import Encoding


class Adapter(ABC):
    layout = LAYOUTS[0]
    takes_padding = False
    """Whether rows of unlike lengths can share a batch."""
    caches_exactly = True
    """If not, decoding reads the whole input again for each token."""

    def __init__(self, hooked: HookedModel) -> None:
        self.hooked, self.model, self.resolved = hooked, hooked.model, hooked.resolved
        self.logits = hooked.logits

    def __call__(
        self, tokens: Tensor, last: int, placement: Placement, kernel: str, caches: Sequence[KVCache]
    ) -> Tensor:
        if not caches:
            return self.run(tokens, 0, last, placement, kernel, None)
        assert isinstance(caches, ModelCache)
        caches.tokens = tokens if caches.tokens is None else torch.cat([caches.tokens, tokens], 1)
        if not self.caches_exactly:
            return self.run(caches.tokens, 0, last, placement, kernel, None)
        return self.run(tokens, caches.tokens.shape[1] - tokens.shape[1], last, placement, kernel, caches)

    @abstractmethod
    def run(
        self, tokens: Tensor, past: int, last: int, placement: Placement, kernel: str, cache: ModelCache | None
    ) -> Tensor:
        """The final states of the `last` of the tokens, which follow `past` cached ones."""


class _CountingCache(DynamicCache):  # type: ignore[misc]
    """Keeps recurrent state and counts tokens, but leaves keys and values to our own caches."""

    def update(self, keys: Tensor, values: Tensor, *args: Any, **options: Any) -> tuple[Tensor, Tensor]:
        super().update(keys[:, :1, :, :1], values[:, :1, :, :1], *args, **options)
        return keys, values


class OurAttention(Adapter):
    def __init__(self, hooked: HookedModel, calls: list[tuple[nn.Module, AttentionLayer]]) -> None:
        super().__init__(hooked)
        self.layers = dict(calls)
        self.layout = next(layer.layout for layer in self.layers.values() if layer.rope is self.resolved.swept)
        kinds = {type(layer) for layer in DynamicCache(config=self.model.config).layers}
        only_keys = all(kind in (DynamicLayer, DynamicSlidingWindowLayer) or "Dummy" in kind.__name__ for kind in kinds)
        only_attention = only_keys and len(self.layers) == len(calls) == self.resolved.text.num_hidden_layers
        # Llama 4, which has chunks, counts a query's position from the length of the cache.
        self.takes_padding = only_attention and not any(layer.mask.chunk for layer in self.layers.values())
        self._top = calls[-1][0] if only_attention else None

    def run(
        self, tokens: Tensor, past: int, last: int, placement: Placement, kernel: str, cache: ModelCache | None
    ) -> Tensor:
        if cache and cache.state is None and not self.takes_padding:
            cache.state = _CountingCache(config=self.model.config)
        attend = partial(self._attend, last, placement, kernel, _each(cache) if cache else itertools.repeat(None))
        positions, state = placement.positions[:, past : past + tokens.shape[1]], cache.state if cache else None
        return self.hooked.states(Answers(probing.unrotated, attend), tokens, positions, state)[:, -last:]

    def _attend(
        self,
        last: int,
        placement: Placement,
        kernel: str,
        caches: Iterator[KVCache | None],
        module: nn.Module,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: None,
        options: dict[str, Any],
    ) -> Tensor:
        layer, swept = self.layers[module], self.resolved.swept
        if layer.rope is swept:
            placement = placement.for_layer(layer.index).under(None, q.device)
        else:
            own = layer.rope.encoding(placement.length) if layer.rope else Encoding(())
            placement = placement.under(
                replace(own, softmax_multiplier=placement.encoding.softmax_multiplier), q.device
            )
        skipped = q.shape[2] - last if module is self._top else 0  # Nothing reads those results.
        q, scale = q[:, :, skipped:], (options.get("scaling") or q.shape[-1] ** -0.5) / swept.softmax_multiplier
        if layer.rope and layer.trailing:
            q, k = (x.roll(layer.rope.rotary_dim, -1) for x in (q, k))
        if layer.normalised:
            scale /= placement.encoding.attention_factor**2
            q = q if placement.logit_scale is None else (q / placement.logit_scale.float()).to(q.dtype)
        out = attention(
            q,
            k,
            v,
            placement,
            layout=layer.layout,
            kernel=kernel,
            scale=scale,
            sliding_window=layer.mask.window,
            cache=next(caches),
            softcap=options.get("softcap"),
            sinks=options.get("s_aux"),
            chunk=layer.mask.chunk,
        )
        return F.pad(out, (0, 0, skipped, 0)) if skipped else out


def _each(cache: ModelCache) -> Iterator[KVCache]:
    """A model that loops over its layers calls attention more often than it has them."""
    for index in itertools.count():
        if index == len(cache):
            cache.append(BranchingCache(cache.capacity))
        yield cache[index]


class OwnAttention(Adapter):
    def __init__(self, hooked: HookedModel, reason: str) -> None:
        super().__init__(hooked)
        self.reason = reason
        """Why ours cannot run. It completes the sentence "It ..."."""
        latent = (module for module in self.model.modules() if hasattr(module, "kv_lora_rank"))
        multiplier = self.resolved.swept.softmax_multiplier
        self._scales = {module: module.scaling / multiplier for module in latent if hasattr(module, "scaling")}

    def _new_cache(self) -> Any:
        """With no keys dropped, so that the mask alone decides the window, as it does with no cache."""
        cache = DynamicCache(config=self.model.config)
        cache.layers = [DynamicLayer() if type(layer) is DynamicSlidingWindowLayer else layer for layer in cache.layers]
        return cache

    def run(
        self, tokens: Tensor, past: int, last: int, placement: Placement, kernel: str, cache: ModelCache | None
    ) -> Tensor:
        encoding, length = placement.encoding, tokens.shape[1]
        if not encoding.is_table:
            raise UsageError(f"This model can run only methods that are a table, since it {self.reason}.")
        dispatch.record("attention:transformers")
        frequencies = placement.near.frequencies
        magnitude = frequencies.new_tensor(encoding.attention_factor)
        magnitude = magnitude if placement.logit_scale is None else magnitude * placement.logit_scale.sqrt()
        leaves = [x.detach().requires_grad_(torch.is_grad_enabled()) for x in (frequencies, magnitude)]
        answers = Answers(partial(self._cos_sin, placement.length, leaves[0], leaves[1]))

        def step(chunk: slice, state: Any) -> Tensor:
            for module, scale in self._scales.items():
                module.scaling = scale * encoding.softmax_multiplier
            return self.hooked.states(answers, tokens[:, chunk], placement.positions[:, past:][:, chunk], state)

        if cache and cache.state is None:
            cache.state = self._new_cache()
        state = cache.state if cache else self._new_cache()
        if not torch.is_grad_enabled():
            return chunked_prefill.prefill(step, length, last, state)
        trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        sources = [frequencies, magnitude, *trained]
        return chunked_prefill.prefill_with_gradients(step, length, last, state, [*leaves, *trained], sources)

    def _cos_sin(
        self, length: int, frequencies: Tensor, magnitude: Tensor, table: Table, positions: Tensor
    ) -> tuple[Tensor, Tensor]:
        if table.rope is not self.resolved.swept:
            own = table.rope.encoding(length)
            frequencies, magnitude = map(frequencies.new_tensor, (own.frequencies, own.attention_factor))
        if table.gains:
            frequencies = frequencies * frequencies.new_tensor(table.gains)
        cos, sin = Angles(positions.to(frequencies.device), frequencies).cos_sin(torch.float64)
        return cos * magnitude, sin * magnitude
