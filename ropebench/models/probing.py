"""What each attention layer of a Transformers model does, found by running it on a few tokens.

Attention answers with zeros, so a layer's q and k depend on the rotary tables and on nothing that came before.
Comparing them with and without rotation shows the table, the rotary dimensions and the layout. The mask is read from
the function that makes it, at positions past any window or chunk, so a short input proves a long one.
"""

import itertools
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from ropebench.kernels import dispatch
from ropebench.kernels.rotation import LAYOUTS, Angles, rotate
from ropebench.models.checks import Unsupported
from ropebench.models.hooks import Answers, HookedModel, Table, attention_interface
from ropebench.rope.config import RopeConfig

PROBING = "ropebench_probe"
TOKENS = 6
MAGNITUDE = 1.5
# Where a mask names no window or chunk, it is read this far out.
FAR = 1 << 18
SELECTS_KEYS = "chooses or weights its keys in a way of its own"


@dataclass(frozen=True)
class Mask:
    window: int | None = None
    chunk: int | None = None

    def allows(self, query: Tensor, key: Tensor) -> Tensor:
        allowed = key <= query
        if self.window:
            allowed = allowed & (query - key < self.window)
        return allowed & (query // self.chunk == key // self.chunk) if self.chunk else allowed


@dataclass(frozen=True)
class AttentionLayer:
    index: int
    mask: Mask
    rope: RopeConfig | None
    """None for a layer with no positions."""
    layout: str = LAYOUTS[0]
    trailing: bool = False
    """Whether the rotary dimensions are a head's last, as in latent attention."""
    normalised: bool = False
    """Whether q and k are normalised after rotation, which cancels the attention factor."""


class _Call(NamedTuple):
    module: nn.Module
    q: Tensor
    k: Tensor
    v: Tensor
    mask: Mask


_masks: ContextVar[list[tuple[Tensor, Mask | None]]] = ContextVar("masks")


def _mask_interface(*, mask_function: Callable[..., Tensor], local_size: int | None = None, **options: Any) -> Tensor:
    size, device = local_size or FAR, options.get("device")
    query = torch.tensor([0, 1, size - 1, size, size + 1, 2 * size - 1, 2 * size + 1], device=device)[:, None]
    key, first = torch.arange(2 * size + 2, device=device), torch.zeros((), dtype=torch.int64, device=device)
    allowed = mask_function(first, first, query, key)
    if (allowed & (key > query)).any():
        raise Unsupported("lets a token attend to later ones")
    candidates = Mask(), Mask(window=local_size), Mask(chunk=local_size)
    mask = AttentionMaskInterface()["eager"](mask_function=mask_function, local_size=local_size, **options)
    # A layer may be handed a copy, and on a short input all masks are alike. So each gets a mark of its own.
    mask = mask - len(_masks.get()) - 1
    _masks.get().append((mask, next((each for each in candidates if (each.allows(query, key) == allowed).all()), None)))
    return mask


AttentionInterface.register(PROBING, attention_interface)
AttentionMaskInterface.register(PROBING, _mask_interface)


def probe(hooked: HookedModel, tokens: Tensor) -> list[tuple[nn.Module, AttentionLayer]]:
    """Each call of the attention function in one pass, in order."""
    if any(table.gains for table in hooked.tables.values()):
        raise Unsupported("has learned frequencies")
    hooked.model.set_attn_implementation(PROBING)
    tokens, ropes = tokens[:, :TOKENS], hooked.resolved.layers
    positions = torch.arange(tokens.shape[1], device=tokens.device)[None]

    def angles(rope: RopeConfig, magnitude: float) -> Angles:
        """Every pair turns fast, and no two tables or pairs alike."""
        speeds = torch.linspace(0.5, 1.5, rope.rotary_dim // 2, dtype=torch.float64) + ropes.index(rope) / 2
        return Angles(positions, speeds.to(tokens.device), magnitude)

    plain = _calls(hooked, tokens, unrotated)
    turned = _calls(hooked, tokens, lambda table, _: angles(table.rope, MAGNITUDE).cos_sin(torch.float32))
    if not plain:
        raise Unsupported("does not use Transformers' attention interface")
    return [(one.module, _layer(one, other, ropes, angles)) for one, other in zip(plain, turned, strict=True)]


def unrotated(table: Table, positions: Tensor) -> tuple[Tensor, Tensor]:
    """cos = 1 and sin = 0, under which layers hand q and k to the attention function as they are."""
    shape = *positions.shape, table.rope.rotary_dim // 2
    return torch.ones(shape, device=positions.device), torch.zeros(shape, device=positions.device)


def _calls(hooked: HookedModel, tokens: Tensor, cos_sin: Callable[..., tuple[Tensor, Tensor]]) -> list[_Call]:
    calls, masks = list[_Call](), list[tuple[Tensor, Mask | None]]()

    def note(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, given: Any, options: dict[str, Any]) -> Tensor:
        same = [kind for mask, kind in masks if isinstance(given, Tensor) and torch.equal(mask.to(given), given)]
        extras = {name for name, value in options.items() if isinstance(value, Tensor)} - {"s_aux", "position_ids"}
        if not same or same[0] is None or extras or q.shape[2] != k.shape[2]:
            raise Unsupported(SELECTS_KEYS)
        calls.append(_Call(module, q, k, v, same[0]))
        return q.new_zeros(*q.shape[:-1], v.shape[-1])

    with dispatch.holding(_masks, masks):
        hooked.states(Answers(cos_sin, note), tokens, torch.arange(tokens.shape[1], device=tokens.device)[None])
    return calls


def _layer(
    plain: _Call, turned: _Call, ropes: list[RopeConfig], angles: Callable[[RopeConfig, float], Angles]
) -> AttentionLayer:
    index = getattr(plain.module, "layer_idx", None) or 0
    tolerance = max(1e-3, 3 * torch.finfo(plain.q.dtype).eps)

    def close(ours: tuple[Tensor, ...], theirs: tuple[Tensor, ...]) -> bool:
        pairs = ((x.float().cpu(), y.float().cpu()) for x, y in zip(ours, theirs, strict=True))
        return all((x - y).norm() <= tolerance * y.norm() for x, y in pairs)

    if close(plain[1:4], turned[1:4]):
        return AttentionLayer(index, plain.mask, None)
    for rope, normalised, trailing, layout in itertools.product(ropes, (False, True), (False, True), LAYOUTS):
        table, width = angles(rope, 1 if normalised else MAGNITUDE), plain.q.shape[-1]
        if rope.rotary_dim > width or (normalised and rope.rotary_dim < width):
            continue
        shift = rope.rotary_dim if trailing else 0
        before, after = ([x.roll(shift, -1).to(table.positions.device) for x in call[1:3]] for call in (plain, turned))
        if close((*rotate(tuple(before), table, layout, "reference"), plain.v), (*after, turned.v)):
            return AttentionLayer(index, plain.mask, rope, layout, trailing, normalised)
    raise Unsupported("does more to its queries and keys than rotate them in the usual way")
