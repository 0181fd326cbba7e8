"""Whether a 16-bit type spoils a model, found by running it in float32 one layer at a time."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ropebench.errors import UsageError
from ropebench.kernels.inputs import Placement
from ropebench.models.local import LocalBackend
from ropebench.models.model import Model
from ropebench.terminal import log

# In nats per token. Past the first, a default type gives way to float32. Past the second, which is about the
# verdict's margin of 10% in perplexity, a type is refused.
NOTICEABLE, RUINOUS = 0.01, 0.1
TOKENS = 384
TEXT = (
    "The keeper climbed the stairs at dusk, as he had for thirty years, and lit the lamp. From the gallery he counted "
    "four boats coming home, though five had gone out that morning. He wrote the number in his book, trimmed the wick, "
    "and counted again: four boats coming home, though five had gone out. Then he climbed down to ring the bell.\n\n"
    "By the time he reached the harbour, half the village was standing on the quay. Nobody had seen the fifth boat "
    "since noon, when the wind had turned to the north and the fog had come in behind it. The baker said that they "
    "should wait for the morning. The doctor said that a man could not live through a night in that water, and that "
    "if anyone meant to go, it had better be now. So they took the largest of the four boats, with a lantern at each "
    "end, and rowed out past the rocks, calling the names of the two brothers every few minutes and then stopping to "
    "listen.\n\nIt was nearly three o'clock when they heard an answer. The brothers had lost their mast and one of "
    "their oars, and had been drifting towards the open sea for most of the day. They were too cold to climb across, "
    "and had to be lifted. When the older one was able to speak, he said that they had seen the light of the tower all "
    "night, and had known exactly where they were, and that this had been the worst part of it.\n\nThe keeper went "
    "back up the stairs as the sky was getting grey. He put out the lamp, cleaned the glass, and opened his book at "
    "the page for the day before. He crossed out the number four, wrote five above it, and went to bed."
)


def sample_tokens(model: Model, count: int, device: torch.device) -> Tensor:
    """A batch of one row, for the checks on loading."""
    return torch.tensor([(([] if model.bos is None else [model.bos]) + model.encode(TEXT))[:count]], device=device)


def stays_quantized(network: nn.Module) -> bool:
    """Whether some weights are in a packed or 8-bit type, and so cannot be widened."""
    unpacked = (type(x) is nn.Parameter and x.is_floating_point() and x.itemsize > 1 for x in network.parameters())
    dequantized = getattr(getattr(network.config, "quantization_config", None), "dequantize", False)
    return bool(getattr(network, "is_quantized", False)) and not (dequantized and all(unpacked))


@contextmanager
def in_float32(network: nn.Module) -> Iterator[None]:
    """Within the block, each layer's weights are widened while it runs, so no float32 copy of the model is held."""
    with ExitStack() as hooks:
        for module, whole in _parts(network):
            if isinstance(module, nn.Embedding):  # A lookup rounds nothing, and the table can be huge.
                hooks.enter_context(module.register_forward_hook(lambda _, args, output: output.float()))
            elif narrow := {x: x.data for x in (*module.parameters(whole), *module.buffers(whole)) if _is_narrow(x)}:
                hooks.enter_context(module.register_forward_pre_hook(partial(_widen, narrow)))
                hooks.enter_context(module.register_forward_hook(partial(_restore, narrow), always_call=True))
        yield


def _parts(module: nn.Module) -> Iterator[tuple[nn.Module, bool]]:
    """Each module that is widened at once, and whether with its children, whose weights it may read directly."""
    holds_lookup = any(isinstance(inner, nn.Embedding) for inner in module.modules())
    whole = not (holds_lookup or isinstance(module, nn.ModuleList | nn.ModuleDict))
    yield module, whole
    for child in () if whole else module.children():
        yield from _parts(child)


def _is_narrow(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16)


def _widen(narrow: dict[Tensor, Tensor], module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    for tensor, stored in narrow.items():
        tensor.data = stored.float()
    return tuple(arg.float() if _is_narrow(arg) else arg for arg in args)


def _restore(narrow: dict[Tensor, Tensor], *call: Any) -> None:
    for tensor, stored in narrow.items():
        tensor.data = stored


@torch.no_grad()
def predictions(backend: LocalBackend) -> Tensor:
    """The published model's log probabilities after each token of a short text."""
    model = backend.model
    tokens = sample_tokens(model, min(TOKENS, model.geometry.trained_length), backend.device)
    length = tokens.shape[1]
    placement = Placement(model.adapt(model.published.encoding(length)), length, backend.device)
    states = backend.network(tokens, length, placement, "reference", ())[0]
    return backend.network.logits(states).to(backend.device).float().log_softmax(-1)


@dataclass(frozen=True)
class Rounding:
    """What a backend's 16-bit type does to its predictions on a short text."""

    divergence: float
    """The mean KL divergence from those of float32: the loss that rounding adds, without the noise of one text."""
    perplexity: float
    float32_perplexity: float

    @classmethod
    def measure(cls, backend: LocalBackend, exact: Tensor) -> "Rounding":
        rounded, targets = predictions(backend), sample_tokens(backend.model, len(exact), backend.device)[0, 1:]
        divergence = (exact.exp() * (exact - rounded)).where(exact.exp() > 0, 0).sum(-1).mean().item()
        ours, theirs = (F.nll_loss(log_probs[:-1], targets).exp().item() for log_probs in (rounded, exact))
        return cls(divergence if math.isfinite(divergence) else math.inf, ours, theirs)

    def describe(self, backend: LocalBackend) -> str:
        narrow = f"{self.perplexity:,.1f}" if math.isfinite(self.perplexity) else "not finite"
        return (
            f"On a short text, the perplexity of {backend.model.name} is {narrow} in {backend.precision} and "
            f"{self.float32_perplexity:,.1f} in float32 (a KL divergence of {self.divergence:.2f} nats a token)."
        )

    def check(self, backend: LocalBackend) -> None:
        if self.divergence > RUINOUS:
            other = "float16" if backend.dtype == torch.bfloat16 else "bfloat16"
            raise UsageError(
                f"{self.describe(backend)} A run would measure rounding, not the model. "
                f"Use --dtype float32, or try {other}."
            )
        if self.divergence > NOTICEABLE:
            log(self.describe(backend))
