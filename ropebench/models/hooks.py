"""Where a Transformers model calls us: its rotary modules, its attention function, and the body under its head.

None of its code is copied. Outside `HookedModel.states`, the model behaves as Transformers made it.
"""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from ropebench.kernels import dispatch
from ropebench.models import rotary_modules
from ropebench.models.checks import Unsupported
from ropebench.models.configs import HFConfig
from ropebench.rope.config import RopeConfig, same_in_float32

IMPLEMENTATION = "ropebench"


@dataclass(frozen=True, eq=False)
class Table:
    """One table of one rotary module."""

    rope: RopeConfig
    format: rotary_modules.TableFormat
    gains: tuple[float, ...] | None
    """What the model has learned to multiply each frequency by."""


class Answers(NamedTuple):
    cos_sin: Callable[[Table, Tensor], tuple[Tensor, Tensor]]
    """For positions of (batch, length), each (batch, length, pairs)."""
    attend: Callable[..., Tensor] | None = None


_answers: ContextVar[Answers | None] = ContextVar("answers", default=None)
_head_input: ContextVar[Tensor | None] = ContextVar("head_input", default=None)


def attention_interface(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    answers = _answers.get()
    assert answers is not None and answers.attend is not None
    return answers.attend(module, query, key, value, attention_mask, options).transpose(1, 2).contiguous(), None


AttentionInterface.register(IMPLEMENTATION, attention_interface)


@contextmanager
def watching(model: nn.Module) -> Iterator[list[tuple[nn.Module, Any, Any, type]]]:
    """Collect the module and arguments of each call to a rotary module or a whole model, and its output's type."""
    calls: list[tuple[nn.Module, Any, Any, type]] = []

    def note(module: nn.Module, args: Any, options: Any, output: Any) -> None:
        is_body = getattr(output, "last_hidden_state", None) is not None and not hasattr(output, "logits")
        if is_body or rotary_modules.is_rotary(type(module)):
            calls.append((module, args, options, type(output)))

    with ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_hook(note, with_kwargs=True))
        yield calls


class HookedModel:
    """`calls` are those of one ordinary pass, which shows the parts of the model that text goes through."""

    def __init__(self, model: Any, resolved: HFConfig, calls: list[tuple[nn.Module, Any, Any, type]]) -> None:
        self.model, self.resolved = model, resolved
        self.tables: dict[tuple[nn.Module, str | None], Table] = {}
        self.bodies: list[Any] = []
        """What gives the head its states; then, if that is an image-text model, its language model alone."""
        for module, args, options, output_type in calls:
            if not rotary_modules.is_rotary(type(module)):
                self.bodies, self._output_type = [module, *self.bodies[:1]], output_type  # The outermost returns last.
            elif (key := (module, _arguments(*args, **options)[2])) not in self.tables:
                self.tables[key] = _table(resolved, *key)
        if not any(table.rope is resolved.swept for table in self.tables.values()):
            raise Unsupported("has no RoPE: no layer uses a rotary embedding")
        self.body = self.bodies[0]
        for module in {module for module, _ in self.tables}:
            module.forward = partial(self._rotary, module, module.forward)
        self._cache_keyword = (
            "cache" if "cache" in inspect.signature(self.body.forward).parameters else "past_key_values"
        )
        self.body.forward = partial(self._body, self.body.forward)

    def _rotary(self, module: nn.Module, forward: Callable[..., Any], *args: Any, **options: Any) -> Any:
        if (answers := _answers.get()) is None:
            return forward(*args, **options)
        x, positions, layer_type = _arguments(*args, **options)
        table = self.tables[module, layer_type]
        # Multimodal RoPE has an axis for time, height and width. For text, they are equal.
        cos, sin = answers.cos_sin(table, positions[0] if positions.ndim == 3 else positions)
        return table.format.arrange(cos.to(x.device), sin.to(x.device), x.dtype)

    def _body(self, forward: Callable[..., Any], *args: Any, **options: Any) -> Any:
        states = _head_input.get()
        return forward(*args, **options) if states is None else self._output_type(last_hidden_state=states)

    def states(self, answers: Answers, tokens: Tensor, positions: Tensor, cache: Any = None) -> Tensor:
        """The final states of the tokens, with the rotary modules and any attention answered by us."""
        options = {"use_cache": cache is not None, self._cache_keyword: cache}
        with dispatch.holding(_answers, answers):
            positions = positions.expand(len(tokens), -1)
            return self.body(input_ids=tokens, position_ids=positions, **options).last_hidden_state

    def logits(self, states: Tensor) -> Tensor:
        """The model's own head, with any cap or scale, on given states."""
        rows = states.reshape(1, -1, states.shape[-1])
        with dispatch.holding(_head_input, rows):
            unread = torch.zeros(rows.shape[:2], dtype=torch.int64, device=rows.device)
            return self.model(input_ids=unread, use_cache=False).logits.reshape(*states.shape[:-1], -1)


def _arguments(x: Tensor, position_ids: Tensor, layer_type: str | None = None) -> tuple[Tensor, Tensor, str | None]:
    return x, position_ids, layer_type


def _table(resolved: HFConfig, module: nn.Module, layer_type: str | None) -> Table:
    """The part of the config that this module follows. It must do so on short inputs and on long ones."""
    rope = next((layer for layer in resolved.layers if layer.layer_type in (layer_type, None)), None)
    if rope is None:
        raise Unsupported(f"has a rotary table for {layer_type} that its config does not describe")
    untrained = type(module)(getattr(module, "config", resolved.text))
    for length in (2, 2 * max(rope.trained_length, rope.claimed_length)):
        (own, layout), ours = rotary_modules.read(copy.deepcopy(untrained), layer_type, length), rope.encoding(length)
        if not same_in_float32(own, ours):
            raise Unsupported("has a rotary table other than the one that its rope_parameters describe")
    if not module.state_dict():
        return Table(rope, layout, None)
    trained = copy.deepcopy(untrained)
    trained.load_state_dict(module.state_dict())
    learned, plain = (rotary_modules.read(each, layer_type, 2)[0].frequencies for each in (trained, untrained))
    return Table(rope, layout, tuple(np.divide(learned, plain).tolist()))
