"""The check on loading: an adapter runs a model only after it has reproduced that model's own logits."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from ropebench.errors import UsageError
from ropebench.kernels.inputs import Placement
from ropebench.models import probing
from ropebench.models.adapter import Adapter, OurAttention, OwnAttention
from ropebench.models.caches import ModelCache
from ropebench.models.checks import Unsupported, failure_means, row_errors
from ropebench.models.chunking import activation_checkpoint, chunked
from ropebench.models.configs import HFConfig
from ropebench.models.hooks import IMPLEMENTATION, HookedModel, watching
from ropebench.models.precision import in_float32, stays_quantized
from ropebench.rope.encoding import Encoding

# The check on loading feeds a prefill, several tokens at once, and then single ones.
CHECKED_STEPS = (22, 8, 1, 1)
CHECKED_TOKENS = sum(CHECKED_STEPS)
# Of the logits' spread. Quantized weights cannot be widened to float32, and may round their inputs too.
TOLERANCE, QUANTIZED_TOLERANCE = 1e-3, 0.15
# Layers of these kinds may start to drop keys only on a long input, which no short check would show.
SPARSE_KINDS = ("index", "sparse", "compress")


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
            with failure_means("fails in Transformers itself"), watching(model) as calls, _token_wise(model) as mlps:
                expected = model(input_ids=tokens, use_cache=False).logits[0].float()
            if len(expected) != tokens.shape[1]:
                raise Unsupported("is not a causal language model: it does not predict a token after each one")
            if not expected.isfinite().all():
                raise Unsupported("gives logits that are not finite in Transformers itself")
            check = _Check(tokens, expected, QUANTIZED_TOLERANCE if quantized else TOLERANCE)
            with failure_means("has a rotary module of a kind that cannot be set"):
                hooked = HookedModel(model, resolved, calls)
            reasons = []
            for body in hooked.bodies:  # Gemma 4's wrapper makes masks that cannot be read past the input.
                hooked.body = body
                try:
                    return _with_our_attention(hooked, check, mlps)
                except Unsupported as reason:
                    reasons.append(str(reason))
            hooked.body = hooked.bodies[0]
            model.set_attn_implementation(own_implementation)
            return _with_own_attention(hooked, check, reasons[0])
    except Unsupported as reason:
        raise UsageError(f"{name} ({resolved.text.model_type}) cannot be measured. It {reason}.") from None


def _with_our_attention(hooked: HookedModel, check: "_Check", mlps: list[nn.Module]) -> Adapter:
    kinds = getattr(hooked.resolved.text, "layer_types", None) or ()
    indexed = any("Indexer" in type(module).__name__ for module in hooked.body.modules())
    if indexed or any(word in kind for kind in kinds for word in SPARSE_KINDS):
        raise Unsupported(probing.SELECTS_KEYS)
    with failure_means("does not leave its attention to Transformers' attention interface"):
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
        raise Unsupported(f"{reason}, and its own attention, run in chunks, does not reproduce its logits")
    if not check.responds(adapter):
        raise Unsupported("has no RoPE: no layer uses its rotary embedding")
    return adapter


def _checkpointed(forward: Callable[..., Any], *args: Any, **options: Any) -> Any:
    return activation_checkpoint(forward, *args, **options) if torch.is_grad_enabled() else forward(*args, **options)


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
        """By the median token."""
        errors = row_errors(logits.to(self.expected), self.expected[stop - len(logits) : stop])
        return bool(errors.median() <= self.tolerance)

    def whole(self, adapter: Adapter) -> bool:
        states = adapter(self.tokens, CHECKED_STEPS[1], self._placement(adapter), "reference", ())
        return self._agrees(adapter.logits(states[0]), CHECKED_TOKENS)

    def cached(self, adapter: Adapter) -> bool:
        """Through a cache that then branches into two rows."""
        prefix, several, *singles = self.tokens.split(CHECKED_STEPS, 1)
        placement, cache = self._placement(adapter), ModelCache(1, CHECKED_TOKENS)
        try:
            with failure_means("cannot decode"):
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
