"""Running a Transformers model through our attention function, with none of its code copied or changed.

The model's rotary module is hooked to give cos = 1 and sin = 0, so its layers hand unrotated q and k to the
attention implementation, which is ours, registered through Transformers' public interface.
"""

import copy
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.modeling_layers import GradientCheckpointingLayer

from ropebench.errors import UsageError
from ropebench.kernels.attention import attention
from ropebench.kernels.inputs import KVCache, Placement
from ropebench.kernels.rotation import LAYOUTS
from ropebench.models.chunking import activation_checkpoint, chunked
from ropebench.models.configs import FULL, SLIDING, HFConfig
from ropebench.rope.encoding import Encoding

IMPLEMENTATION = "ropebench"
CHECKED_TOKENS = 96
FLOAT32_TOLERANCE = 1e-3
# Arguments by which a layer asks for something that plain attention does not do.
UNSUPPORTED = {"softcap": "caps its attention logits", "s_aux": "has learned attention sinks"}

_handler: ContextVar[Callable[..., Tensor]] = ContextVar("handler")


class Unsupported(Exception):
    """The message completes the sentence "It ..."."""


def _attention(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, **options: Any) -> tuple[Tensor, None]:
    return _handler.get()(module.layer_idx, q, k, v, options).transpose(1, 2), None


AttentionInterface.register(IMPLEMENTATION, _attention)


def _handled(handler: Callable[..., Tensor], work: Callable[..., Any], *args: Any, **options: Any) -> Any:
    token = _handler.set(handler)
    try:
        return work(*args, **options)
    finally:
        _handler.reset(token)


def _recomputing(forward: Callable[..., Any], *args: Any, **options: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **options)
    # The backward pass runs the layer again, after the call that set the handler has ended.
    return activation_checkpoint(partial(_handled, _handler.get(), forward), *args, **options)


def _note_token_wise(found: list[nn.Module], module: nn.Module, args: Any, options: Any, result: Any) -> None:
    if len(args) == 1 and not options and isinstance(result, Tensor) and result.shape == args[0].shape:
        found.append(module)


class _Passthrough(nn.Module):
    """Stands in for the layers, so that the model's own head, with any cap or scale, runs on given states."""

    def __init__(self, output_type: type) -> None:
        super().__init__()
        self.output_type = output_type

    def forward(self, *args: Any, inputs_embeds: Tensor, **options: Any) -> Any:
        return self.output_type(last_hidden_state=inputs_embeds)


class Adapter:
    def __init__(self, model: Any, resolved: HFConfig, tokens: Tensor, source: str) -> None:
        """Take over a model, and refuse it unless its own logits on `tokens` (1, length) are reproduced."""
        self.model, self.resolved = model, resolved
        self.layer_types = getattr(resolved.text, "layer_types", None) or [None] * resolved.text.num_hidden_layers
        self.layout, self._cos = LAYOUTS[0], 1.0
        self._rotates: dict[int, bool] = {}
        try:
            with torch.inference_mode():
                self._take_over(tokens)
        except (Unsupported, UsageError) as reason:
            raise UsageError(f"{source} ({resolved.text.model_type}) cannot be measured exactly. It {reason}") from None

    def _take_over(self, tokens: Tensor) -> None:
        if odd := set(self.layer_types) - {None, FULL, SLIDING}:
            raise Unsupported(f"has layers of the kind {odd.pop()}.")
        if self.resolved.swept.kind == "proportional":
            raise Unsupported("uses proportional RoPE, for which the methods are not defined.")
        layers = [module for module in self.model.modules() if isinstance(module, GradientCheckpointingLayer)]
        token_wise: list[nn.Module] = []
        note = partial(_note_token_wise, token_wise)
        hooks = [layer.mlp.register_forward_hook(note, with_kwargs=True) for layer in layers if hasattr(layer, "mlp")]
        expected = self.model(tokens, use_cache=False).logits.float()
        for hook in hooks:
            hook.remove()
        for modules, wrapper in ((token_wise, chunked), (layers, _recomputing)):
            for module in modules:
                module.forward = partial(wrapper, module.forward)
        rotaries = [module for name, module in self.model.get_decoder().named_modules() if "rotary_emb" in name]
        for module in rotaries:
            module.register_forward_hook(self._constant_tables)
        self.model.set_attn_implementation(IMPLEMENTATION)
        self._find_rotating_layers(tokens)

        placement = Placement(self.resolved.swept.encoding(tokens.shape[1]), tokens.shape[1], tokens.device)
        errors = {}
        for self.layout in LAYOUTS:
            logits = self.logits(self(tokens, tokens.shape[1], placement, "reference", ())).to(expected)
            errors[self.layout] = _difference(logits, expected)
        self.layout = min(errors, key=errors.__getitem__)
        # In 16 bits, rounding alone can be large. The wrong layout then shows what a true fault would look like.
        rounding = max(2 * torch.finfo(self.model.dtype).eps, min(max(errors.values()) / 1.5, 0.1))
        if not errors[self.layout] <= (rounding if self.model.dtype.itemsize == 2 else FLOAT32_TOLERANCE):
            advice = " Try --dtype float32." if self.model.dtype.itemsize == 2 else ""
            raise Unsupported(
                f"gives logits that differ from ours by {errors[self.layout]:.1e} of their spread.{advice}"
            )

    def _constant_tables(self, module: nn.Module, inputs: Any, tables: Any) -> tuple[Tensor, Tensor]:
        if not isinstance(tables, tuple) or len(tables) != 2:
            raise Unsupported("does not rotate by tables of cos and sin.")
        return tables[0].fill_(self._cos), tables[1].zero_()

    def _find_rotating_layers(self, tokens: Tensor) -> None:
        """With cos = sin = 0, the dimensions that a layer rotates arrive as zeros. A position-free layer has none."""

        def note(index: int, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Tensor:
            for option, meaning in UNSUPPORTED.items():
                if options.get(option) is not None:
                    raise Unsupported(f"{meaning}.")
            if v.shape != k.shape:
                raise Unsupported("has values of another size than its keys.")
            self._rotates[index] = not q[..., :2].any()
            return torch.zeros_like(q)

        self._cos = 0.0
        output = self._run(note, tokens, None)
        self._cos = 1.0
        if len(self._rotates) != len(self.layer_types):
            raise Unsupported("does not use Transformers' attention interface in every layer.")
        if not any(self._rotates.values()):
            raise Unsupported("has no RoPE on the leading dimensions of its heads.")
        self._head = copy.copy(self.model)
        vars(self._head).pop("forward", None)  # Accelerate's wrapper is bound to the whole model.
        body = next(name for name, child in self.model.named_children() if child is self.model.base_model)
        self._head._modules = self.model._modules | {body: _Passthrough(type(output))}

    def _run(self, handler: Callable[..., Tensor], tokens: Tensor, positions: Tensor | None) -> Any:
        return _handled(handler, self.model.base_model, input_ids=tokens, position_ids=positions, use_cache=False)

    def __call__(
        self, tokens: Tensor, last: int, placement: Placement, kernel: str, caches: Sequence[KVCache]
    ) -> Tensor:
        past = caches[0].length if caches else 0
        positions = placement.positions[:, past : past + tokens.shape[1]]
        handler = partial(self._attend, last, placement, kernel, caches)
        return self._run(handler, tokens, positions).last_hidden_state[:, -last:]

    def _attend(
        self,
        last: int,
        placement: Placement,
        kernel: str,
        caches: Sequence[KVCache],
        index: int,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        options: dict[str, Any],
    ) -> Tensor:
        layer_type = self.layer_types[index]
        own = next((layer for layer in self.resolved.layers if layer.layer_type == layer_type), self.resolved.swept)
        kept = None if own is self.resolved.swept else own.encoding(placement.length)
        placement = placement.under(kept if self._rotates[index] else Encoding(()), q.device)
        window = options.get("sliding_window") or (self.resolved.text.sliding_window if layer_type == SLIDING else None)
        skipped = q.shape[2] - last if index == len(self.layer_types) - 1 else 0  # Nothing reads those results.
        out = attention(
            q[:, :, skipped:],
            k,
            v,
            placement,
            layout=self.layout,
            kernel=kernel,
            scale=options.get("scaling"),
            sliding_window=window,
            cache=caches[index] if caches else None,
        )
        return F.pad(out, (0, 0, skipped, 0)) if skipped else out

    def logits(self, states: Tensor) -> Tensor:
        rows = states.reshape(1, -1, states.shape[-1])
        return self._head(inputs_embeds=rows, use_cache=False).logits.reshape(*states.shape[:-1], -1)


def _difference(logits: Tensor, expected: Tensor) -> float:
    """Relative to the logits' spread, since adding a constant to a row of them changes nothing."""
    ours, theirs = (x - x.mean(-1, keepdim=True) for x in (logits, expected))
    return ((ours - theirs).norm() / theirs.norm()).item()
