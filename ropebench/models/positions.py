"""The position encodings that the small transformer can be trained with."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from ropebench.errors import UsageError, choose
from ropebench.options import format_number, parse_number
from ropebench.rope.encoding import Encoding, alibi
from ropebench.rope.geometry import Geometry

NAMES = ("rope", "p-rope", "learnable-rope", "alibi", "nope", "drope", "sinusoidal", "learned")
ROTARY = ("rope", "p-rope", "learnable-rope")
DEFAULT_SHARE = 0.75
SINUSOID_BASE = 1e4
# About the size that embeddings grow to, as in Vaswani et al. Much weaker waves are drowned, and copying does not form.
SINUSOID_AMPLITUDE = 0.25


@dataclass(frozen=True)
class Position:
    name: str = "rope"
    share: float = DEFAULT_SHARE
    """For p-rope, the share of the pairs that rotate."""

    @property
    def label(self) -> str:
        return self.name if self.share == DEFAULT_SHARE else f"{self.name}:p={format_number(self.share)}"

    @property
    def rotates(self) -> bool:
        """Whether the trained model has a table of frequencies for a method to scale."""
        return self.name in ROTARY

    @property
    def takes_base(self) -> bool:
        return self.rotates or self.name == "drope"


def parse_position(text: str) -> Position:
    name, colon, option = "".join(text.lower().split()).partition(":")
    name = choose("position", name.replace("_", "-"), NAMES)
    if not colon:
        return Position(name)
    if name != "p-rope" or not option.startswith("p="):
        raise UsageError(f"--position {text}: the only option is p-rope's share, as in p-rope:p=0.5.")
    share = parse_number(option.removeprefix("p="), "p-rope:p")
    if not 0 < share <= 1:
        raise UsageError(f"p-rope:p must be above 0 and at most 1, not {share:g}.")
    return Position(name, share)


class Positions(nn.Module):
    """One encoding's parameters, and its effect on the embeddings and on attention. Plain RoPE has neither."""

    def __init__(self, position: Position, geometry: Geometry, width: int, heads: int) -> None:
        """`geometry` is that of the first training, whatever scaling came later."""
        super().__init__()
        self.position, self.geometry, self.heads = position, geometry, heads
        if position.name == "learnable-rope":
            self.gamma = nn.Parameter(torch.ones(len(geometry.pairs)))
            self.beta = nn.Parameter(torch.zeros(len(geometry.pairs)))
        elif position.name == "learned":
            self.table = nn.Parameter(torch.zeros(geometry.trained_length, width))

    @property
    def limit(self) -> int | None:
        """The longest input that has positions, if there is one."""
        return self.geometry.trained_length if self.position.name == "learned" else None

    def forward(self, x: Tensor, positions: Tensor) -> Tensor:
        """Embeddings (batch, length, width), plus any absolute positions (batch or 1, length)."""
        if self.position.name == "learned":
            return x + self.table[positions].to(x.dtype)
        if self.position.name != "sinusoidal":
            return x
        width = x.shape[-1]
        angles = positions[..., None] * torch.from_numpy(Geometry(width, SINUSOID_BASE, 2).frequencies).to(x.device)
        return x + (torch.stack((angles.sin(), angles.cos()), -1).flatten(-2) * SINUSOID_AMPLITUDE).to(x.dtype)

    def multipliers(self) -> Tensor:
        """Each pair's frequency over plain RoPE's, in float64."""
        if self.position.name == "learnable-rope":
            plain = torch.from_numpy(self.geometry.frequencies).to(self.beta.device)
            return self.gamma.double() + self.beta.double() / plain
        pairs = len(self.geometry.pairs)
        turning = int(self.position.share * pairs) if self.position.name == "p-rope" else pairs
        return (torch.arange(pairs) < turning).double()

    def adapt(self, encoding: Encoding) -> Encoding:
        """What this model runs, where a plain RoPE model would run `encoding`: each pair is slowed as it is there."""
        if not self.position.rotates:
            own = alibi(self.heads) if self.position.name == "alibi" else Encoding(())
            return replace(own, logn_length=encoding.logn_length)
        multipliers = self.multipliers().detach().cpu().numpy()
        return encoding.slowed(multipliers)
