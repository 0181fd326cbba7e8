"""Running a Transformers model under an encoding, in one of two ways.

`OurAttention` is the fast way, and the only one for methods that remap positions. The rotary modules give cos = 1 and
sin = 0, so the layers hand unrotated q and k to our attention function. `OwnAttention` suits any architecture, but
only methods that are a table: the rotary modules give that table, and the model's own attention runs in chunks.

`adapt` takes the first that is shown to reproduce the model.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer
from transformers.modeling_layers import GradientCheckpointingLayer

from ropebench.errors import UsageError, is_out_of_memory
from ropebench.kernels import dispatch
from ropebench.kernels.attention import attention
from ropebench.kernels.inputs import KVCache, Placement
from ropebench.kernels.rotation import LAYOUTS, Angles
from ropebench.models import chunked_prefill, probing
from ropebench.models.caches import BranchingCache, ModelCache
from ropebench.models.chunking import activation_checkpoint, chunked
from ropebench.models.configs import HFConfig, one_line
from ropebench.models.hooks import IMPLEMENTATION, Answers, HookedModel, Table, Unsupported, watching
from ropebench.models.precision import in_float32, stays_quantized
from ropebench.models.probing import AttentionLayer
from ropebench.rope.encoding import Encoding

# The check on loading feeds a prefill, several tokens at once, and then single ones.
CHECKED_STEPS = (22, 8, 1, 1)
CHECKED_TOKENS = sum(CHECKED_STEPS)
# Of the logits' spread. Quantized weights cannot be widened to float32, and may round their inputs too.
TOLERANCE, QUANTIZED_TOLERANCE = 1e-3, 0.15
# Layers of these kinds may start to drop keys only on a long input, which no short check would show.
SPARSE_KINDS = ("index", "sparse", "compress")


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


@torch.no_grad()
def adapt(model: Any, resolved: HFConfig, tokens: Tensor, name: str) -> Adapter:
    """Take over a model, and refuse it unless its own logits on `tokens` (1, CHECKED_TOKENS) are reproduced.

    The check runs in float32 whatever the model's type, since 16-bit rounding would hide a small fault.
    """
    quantized = stays_quantized(model)
    if getattr(resolved.text, "attn_logit_softcapping", None):  # SDPA would drop the cap.
        model.set_attn_implementation("eager")
    own_implementation = resolved.text._attn_implementation or model.config._attn_implementation
    try:
        with nullcontext() if quantized else in_float32(model):
            with _failing("fails in Transformers itself"), watching(model) as calls, _token_wise(model) as mlps:
                expected = model(input_ids=tokens, use_cache=False).logits[0].float()
            if len(expected) != tokens.shape[1]:
                raise Unsupported("is not a causal language model: it does not predict a token after each one")
            if not expected.isfinite().all():
                raise Unsupported("gives logits that are not finite in Transformers itself")
            check = _Check(tokens, expected, QUANTIZED_TOLERANCE if quantized else TOLERANCE)
            with _failing("has a rotary module of a kind that cannot be set"):
                hooked = HookedModel(model, resolved, calls)
            try:
                return _with_our_attention(hooked, check, mlps)
            except Unsupported as reason:
                model.set_attn_implementation(own_implementation)
                return _with_own_attention(hooked, check, str(reason))
    except Unsupported as reason:
        raise UsageError(f"{name} ({resolved.text.model_type}) cannot be measured. It {reason}.") from None


def _with_our_attention(hooked: HookedModel, check: "_Check", mlps: list[nn.Module]) -> Adapter:
    kinds = getattr(hooked.resolved.text, "layer_types", None) or ()
    if any(word in kind for kind in kinds for word in SPARSE_KINDS):
        raise Unsupported(probing.SELECTS_KEYS)
    with _failing("does not leave its attention to Transformers' attention interface"):
        calls = probing.probe(hooked, check.tokens)
        if not any(layer.rope is hooked.resolved.swept for _, layer in calls):
            raise Unsupported("rotates nothing that reaches Transformers' attention interface")
        hooked.model.set_attn_implementation(IMPLEMENTATION)
        adapter = OurAttention(hooked, calls)
        if not check.whole(adapter):
            raise Unsupported("computes attention in a way that ours does not reproduce")
    adapter.caches_exactly = check.cached(adapter)
    layers = [module for module in hooked.body.modules() if isinstance(module, GradientCheckpointingLayer)]
    for modules, wrapper in ((mlps, chunked), (layers, _checkpointed)):
        for module in modules:
            module.forward = partial(wrapper, module.forward)
    return adapter


def _with_own_attention(hooked: HookedModel, check: "_Check", reason: str) -> Adapter:
    if hasattr(hooked.resolved.text, "keep_window_size"):  # Doge. Only a long input would show this.
        raise Unsupported("keeps its best keys, and which of equal ones it keeps depends on how an input is chunked")
    adapter = OwnAttention(hooked, reason)
    if not check.cached(adapter):
        if not check.causal(adapter):
            raise Unsupported("lets a token attend to later ones")
        raise Unsupported(f"{reason}, and gives other logits when it reads an input in chunks through its cache")
    if not check.responds(adapter):
        raise Unsupported("has no RoPE: no layer uses its rotary embedding")
    return adapter


def _checkpointed(forward: Callable[..., Any], *args: Any, **options: Any) -> Any:
    return activation_checkpoint(forward, *args, **options) if torch.is_grad_enabled() else forward(*args, **options)


@contextmanager
def _failing(reason: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Architectures fail in ways of their own.
        if isinstance(error, Unsupported) or is_out_of_memory(error):
            raise
        raise Unsupported(f"{reason} ({type(error).__name__}: {one_line(error)})") from error


@contextmanager
def _token_wise(model: nn.Module) -> Iterator[list[nn.Module]]:
    """Collect the MLPs that treat each token alone, and so can run a few at a time. One of each class is tried."""
    found, tried = list[nn.Module](), dict[type, bool]()

    def note(module: nn.Module, args: Any, options: Any, result: Any) -> None:
        if len(args) == 1 and not options and isinstance(result, Tensor) and result.shape == args[0].shape:
            if type(module) not in tried:
                tail = slice(CHECKED_TOKENS // 2, None)
                alone, together = module.forward(args[0][:, tail]).float(), result[:, tail].float()
                tried[type(module)] = result.ndim == 3 and bool((alone - together).norm() < 0.01 * together.norm())
            found.extend([module] if tried[type(module)] and module not in found else [])

    with ExitStack() as hooks:
        for layer in model.modules():
            if isinstance(layer, GradientCheckpointingLayer) and isinstance(getattr(layer, "mlp", None), nn.Module):
                hooks.enter_context(layer.mlp.register_forward_hook(note, with_kwargs=True))
        yield found


class _Check:
    """Compares an adapter with the model's own logits, under the table that the model ships with."""

    def __init__(self, tokens: Tensor, expected: Tensor, tolerance: float) -> None:
        self.tokens, self.expected, self.tolerance = tokens, expected, tolerance

    def _placement(self, adapter: Adapter) -> Placement:
        return Placement(adapter.resolved.swept.encoding(CHECKED_TOKENS), CHECKED_TOKENS, self.tokens.device)

    def _agrees(self, logits: Tensor, stop: int) -> bool:
        """By the median token, since rounding alone can send one to another expert. Only a row's spread counts."""
        logits, expected = logits.to(self.expected), self.expected[stop - len(logits) : stop]
        ours, theirs = (x - x.mean(-1, keepdim=True) for x in (logits, expected))
        return bool(((ours - theirs).norm(dim=-1) / theirs.norm(dim=-1)).median() <= self.tolerance)

    def whole(self, adapter: Adapter) -> bool:
        states = adapter(self.tokens, CHECKED_STEPS[1], self._placement(adapter), "reference", ())
        return self._agrees(adapter.logits(states[0]), CHECKED_TOKENS)

    def cached(self, adapter: Adapter) -> bool:
        """Through a cache that then branches into two rows."""
        prefix, several, *singles = self.tokens.split(CHECKED_STEPS, 1)
        placement, cache = self._placement(adapter), ModelCache(1, CHECKED_TOKENS)
        try:
            with _failing("cannot decode"):
                adapter(prefix, 1, placement, "reference", cache)
                cache = cache.branch(2)
                together, *alone = (
                    adapter(step.expand(2, -1), step.shape[1], placement, "reference", cache)[1]
                    for step in (several, *singles)
                )
        except Unsupported:
            return False
        steps = (together, CHECKED_TOKENS - len(alone)), (torch.cat(alone), CHECKED_TOKENS)
        return all(self._agrees(adapter.logits(states), stop) for states, stop in steps)

    def causal(self, adapter: Adapter) -> bool:
        """Whether the model itself predicts the same for the first tokens when the rest are left out."""
        logits = adapter.model(input_ids=self.tokens[:, : CHECKED_STEPS[0]], use_cache=False).logits[0]
        return self._agrees(logits, CHECKED_STEPS[0])

    def responds(self, adapter: Adapter) -> bool:
        """Whether another table changes anything."""
        shipped = self._placement(adapter)
        other = Placement(Encoding((1.0,) * len(shipped.encoding.frequencies)), CHECKED_TOKENS, self.tokens.device)
        return not torch.equal(*(adapter(self.tokens, 1, placement, "reference", ()) for placement in (shipped, other)))
