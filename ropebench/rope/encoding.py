"""Everything that attention needs to know about position, as one immutable value."""

from dataclasses import dataclass
from typing import Any, Self


@dataclass(frozen=True)
class FarPositions:
    """The positions that a query and a key take once they are `window` or more tokens apart.

    Key j stands at (j // group) * rate, and query p at (p // group) * rate + query_offset.
    """

    window: int
    group: int = 1
    rate: float = 1.0
    query_offset: float = 0.0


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

    def __post_init__(self) -> None:
        # Equal encodings must hash and serialise alike, whatever number types they were given.
        object.__setattr__(self, "frequencies", tuple(map(float, self.frequencies)))
        object.__setattr__(self, "attention_factor", float(self.attention_factor))
        object.__setattr__(self, "softmax_multiplier", float(self.softmax_multiplier))

    def as_dict(self) -> dict[str, Any]:
        """Result keys hash this, so a field that older releases lack is left out while it has its default."""
        fields = vars(self) | {"far": self.far and dict(vars(self.far))}
        if self.softmax_multiplier == 1:
            del fields["softmax_multiplier"]
        return fields

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Self:
        """The inverse of `as_dict`."""
        far = fields["far"] and FarPositions(**fields["far"])
        slopes = fields["slopes"] and tuple(fields["slopes"])
        converted: dict[str, Any] = {"far": far, "slopes": slopes}
        return cls(**fields | converted)


def alibi(heads: int) -> Encoding:
    """ALiBi (Press et al. 2022): no rotation, and a penalty that grows linearly with distance."""

    def ladder(count: int) -> list[float]:
        return [2 ** (-8 * head / count) for head in range(1, count + 1)]

    power = 1 << (heads.bit_length() - 1)
    return Encoding((), slopes=tuple((ladder(power) + ladder(2 * power)[::2])[:heads]))
