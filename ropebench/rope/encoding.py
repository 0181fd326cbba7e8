"""Everything that attention needs to know about position, as one immutable value."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from itertools import pairwise
from typing import Any, ClassVar, Self

import numpy as np

from ropebench.errors import UsageError
from ropebench.rope.geometry import Floats

# Added before rounding down, so that 49 * (1 / 49) is 1.
NUDGE = 1e-8


def _floats(name: str, values: Any) -> tuple[float, ...]:
    """Equal encodings must hash and serialise alike, whatever number types they were given."""
    try:
        return tuple(map(float, values))
    except (TypeError, ValueError):
        raise UsageError(f"An encoding's {name} has the wrong shape or type: {str(values)[:60]}") from None


@dataclass(frozen=True)
class PositionMap:
    """Token x stands at rate * x + offset. `rate` and `offset` are each a number, or one for every rotated pair."""

    rate: float | tuple[float, ...] = 1.0
    offset: float | tuple[float, ...] = 0.0
    floor: bool = False
    """Round the position down, so that groups of tokens share one."""
    period: int | None = None
    """Take x modulo this first."""
    limit: float | None = None
    """The largest position."""

    def __post_init__(self) -> None:
        for name in ("rate", "offset"):
            value = getattr(self, name)
            object.__setattr__(self, name, _floats(name, value) if np.ndim(value) else _floats(name, [value])[0])

    def __call__(self, tokens: Floats) -> Floats:
        """The positions of these tokens, with a last axis of one entry, or of one for each pair."""
        positions = (tokens % self.period if self.period else tokens)[..., None] * self.rate + np.array(self.offset)
        return (np.floor(positions + NUDGE) if self.floor else positions).clip(max=self.limit)


@dataclass(frozen=True)
class Band:
    """Where a query and a key stand once they are `start` or more apart, until the next band starts."""

    start: int
    query: PositionMap = PositionMap()
    key: PositionMap = PositionMap()
    chunk: int = 1
    """Distance counts in chunks of this many tokens: query p and key j are p // chunk - j // chunk apart."""

    def positions(self, tokens: Floats) -> tuple[Floats, Floats]:
        """Of these tokens as queries, and as keys."""
        return self.query(tokens), self.key(tokens)


@dataclass(frozen=True)
class FarPositions:
    """The one band of a two-window method, for a query and a key that are `window` or more tokens apart.

    Key j stands at (j // group) * rate, and query p at (p // group) * rate + query_offset.
    """

    window: int
    group: int = 1
    rate: float = 1.0
    query_offset: float = 0.0
    chunk: ClassVar[int] = 1

    @property
    def start(self) -> int:
        return self.window

    def positions(self, tokens: Floats) -> tuple[Floats, Floats]:
        keys = tokens[..., None] // self.group * self.rate
        return keys + self.query_offset, keys


@dataclass(frozen=True)
class Encoding:
    frequencies: tuple[float, ...]
    """Radians per token for each rotated pair. Dimensions beyond these pass through."""
    attention_factor: float = 1.0
    """Multiplies cos and sin, so the logits of the rotated dimensions grow by its square."""
    logn_length: int | None = None
    """If set, the query at position p is multiplied by max(1, ln(p + 1) / ln(logn_length))."""
    far: FarPositions | None = None
    slopes: tuple[float, ...] | None = None
    """ALiBi: for each query head, what one token of distance takes from a logit."""
    softmax_multiplier: float = 1.0
    """Multiplies the whole logit, where `attention_factor` reaches only the rotated dimensions. DeepSeek has one."""
    bands: tuple[Band, ...] = ()
    """In place of `far`, any number of bands, nearest first. Before the first, tokens keep their true positions."""
    heads: tuple["Encoding", ...] = ()
    layers: tuple["Encoding", ...] = ()
    """`by_head` and `by_layer` set these two. The other fields then show the first head's table, for plots."""

    def __post_init__(self) -> None:
        fields = vars(self)
        fields["frequencies"] = _floats("frequencies", self.frequencies)
        fields["slopes"] = None if self.slopes is None else _floats("slopes", self.slopes)
        fields |= {name: _floats(name, [fields[name]])[0] for name in ("attention_factor", "softmax_multiplier")}
        fields |= {name: tuple(fields[name]) for name in ("bands", "heads", "layers")}
        if self.far and self.bands:
            raise UsageError("An encoding takes `far` or `bands`, not both.")
        starts = [band.start * band.chunk if band.chunk > 0 else 0 for band in self.bands]
        if any(nearer >= farther for nearer, farther in pairwise([0, *starts])):
            raise UsageError(f"Bands must start at 1 or more, each beyond the one before; they start at {starts}.")
        maps = (place for band in self.bands for place in (band.query, band.key))
        if {np.size(x) for place in maps for x in (place.rate, place.offset)} - {1, len(self.frequencies)}:
            raise UsageError(
                f"A position map needs one rate and offset, or one for each of {len(self.frequencies)} pairs."
            )

    @staticmethod
    def by_head(encodings: Iterable["Encoding"]) -> "Encoding":
        """One encoding for each query head."""
        parts = tuple(encodings)
        if any(getattr(part, "heads", ()) or getattr(part, "layers", ()) for part in parts):
            raise UsageError("A head's encoding cannot differ by head or layer. Put by_head inside by_layer.")
        return _joined("heads", parts)

    @staticmethod
    def by_layer(encodings: Iterable["Encoding"]) -> "Encoding":
        """One encoding for each layer, which may itself differ by head."""
        return _joined("layers", tuple(encodings))

    def passed_to(self, part: "Encoding") -> "Encoding":
        """One of the heads or layers, with the `logn_length` and `softmax_multiplier` that were set on the whole."""
        logn_length, multiplier = (
            part.logn_length or self.logn_length,
            part.softmax_multiplier * self.softmax_multiplier,
        )
        same = (logn_length, multiplier) == (part.logn_length, part.softmax_multiplier)
        return part if same else replace(part, logn_length=logn_length, softmax_multiplier=multiplier)

    def slowed(self, multipliers: Floats) -> "Encoding":
        """With each pair's frequency multiplied, in every layer and head."""
        heads, layers = (tuple(part.slowed(multipliers) for part in parts) for parts in (self.heads, self.layers))
        return replace(self, frequencies=tuple(self.frequencies * multipliers), heads=heads, layers=layers)

    @property
    def far_bands(self) -> tuple[Band | FarPositions, ...]:
        """The bands in which tokens leave their true positions, nearest first."""
        return (self.far,) if self.far else self.bands

    @property
    def is_table(self) -> bool:
        """Whether one table of frequencies and its factors, for all layers and heads, are the whole of it."""
        return not (self.far_bands or self.logn_length or self.slopes or self.heads or self.layers)

    def as_dict(self) -> dict[str, Any]:
        """Result keys hash this, so the fields that older releases lack are left out while they have their defaults."""
        fields: dict[str, Any] = vars(self) | {
            "far": self.far and asdict(self.far),
            "bands": list(map(asdict, self.bands)),
        }
        fields |= {name: [part.as_dict() for part in fields[name]] for name in ("heads", "layers")}
        unused = {"softmax_multiplier": 1.0, "bands": [], "heads": [], "layers": []}
        return {name: value for name, value in fields.items() if name not in unused or value != unused[name]}

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Self:
        """The inverse of `as_dict`."""
        built: dict[str, Any] = {name: map(cls.from_dict, fields.get(name, ())) for name in ("heads", "layers")}
        built["far"] = fields["far"] and FarPositions(**fields["far"])
        built["bands"] = [
            Band(band["start"], PositionMap(**band["query"]), PositionMap(**band["key"]), band["chunk"])
            for band in fields.get("bands", ())
        ]
        return cls(**fields | built)


def _joined(axis: str, parts: tuple[Encoding, ...]) -> Encoding:
    if not parts or not all(isinstance(part, Encoding) and not part.layers for part in parts):
        raise UsageError(f"Give one Encoding for each of the {axis}.")
    if len(set(parts)) == 1 and not (axis == "heads" and parts[0].slopes):
        return parts[0]
    own: dict[str, Any] = {"heads": (), axis: parts}
    return replace(parts[0], logn_length=None, softmax_multiplier=1.0, **own)


def alibi(heads: int) -> Encoding:
    """ALiBi (Press et al. 2022): no rotation, and a penalty that grows linearly with distance."""

    def ladder(count: int) -> list[float]:
        return [2 ** (-8 * head / count) for head in range(1, count + 1)]

    power = 1 << (heads.bit_length() - 1)
    return Encoding((), slopes=tuple((ladder(power) + ladder(2 * power)[::2])[:heads]))
