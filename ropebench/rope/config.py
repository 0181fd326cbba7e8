"""RoPE as a Transformers config states it: reading `rope_parameters`, and writing a method as them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ropebench.errors import UsageError
from ropebench.rope import scaling
from ropebench.rope.encoding import Encoding
from ropebench.rope.geometry import Geometry
from ropebench.rope.longrope import table_encoding
from ropebench.rope.method import Method

# Transformers' rope_type: our name for it.
METHOD_NAMES = {
    "default": "none",
    "linear": "linear",
    "dynamic": "dynamic-ntk",
    "yarn": "yarn",
    "llama3": "llama3",
    "longrope": "longrope",
    "proportional": "p-rope",
}
FLOAT32_TABLE_TOLERANCE = 1e-4
# A config cannot divide by infinity, so a pair that stands still is written as one that turns at most this fast.
STILL = 1e-24


def yarn_scale(factor: float, weight: float = 1.0) -> float:
    return 0.1 * weight * math.log(max(factor, 1)) + 1


@dataclass(frozen=True)
class RopeConfig:
    """One kind of layer."""

    parameters: dict[str, Any]
    rotary_dim: int
    trained_length: int
    claimed_length: int
    """max_position_embeddings."""
    layer_type: str | None = None
    latent: bool = False
    """Whether the model has DeepSeek's latent attention, which folds part of YaRN into its softmax scale."""

    def __post_init__(self) -> None:
        if self.kind not in METHOD_NAMES:
            raise UsageError(f"The rope_type {self.kind!r} is none of {', '.join(METHOD_NAMES)}.")

    @property
    def kind(self) -> str:
        return self.parameters["rope_type"]

    @property
    def geometry(self) -> Geometry:
        return Geometry(self.rotary_dim, float(self.parameters["rope_theta"]), self.trained_length)

    @property
    def factor(self) -> float:
        """As stated. Only where it is not does the ratio of the two lengths stand in."""
        derived = self.claimed_length / self.trained_length if self.kind in ("yarn", "longrope") else 1
        return 1.0 if self.kind == "default" else float(self.parameters.get("factor") or derived)

    @property
    def softmax_multiplier(self) -> float:
        """What DeepSeek's attention multiplies its softmax scale by, apart from the factor on cos and sin."""
        return yarn_scale(self.factor, self.parameters.get("mscale_all_dim") or 0) ** 2 if self.latent else 1.0

    @property
    def turning(self) -> int:
        """How many pairs rotate at all. Under `proportional`, the slower ones stand still."""
        share = self.parameters.get("partial_rotary_factor", 1) if self.kind == "proportional" else 1
        return int(share * self.rotary_dim // 2)

    def with_still_pairs(self, encoding: Encoding) -> Encoding:
        """A pair that never turned in training stays still under every method."""
        turning, pairs = self.turning, len(encoding.frequencies)
        if turning >= pairs:
            return encoding
        return encoding.slowed((np.arange(pairs) < turning).astype(np.float64))

    def encoding(self, length: int) -> Encoding:
        table = replace(self._table(length), softmax_multiplier=self.softmax_multiplier)
        stated = self.parameters.get("long_mscale" if length > self.trained_length else "short_mscale")  # PhiMoE's.
        return replace(table, attention_factor=stated) if stated and self.kind != "default" else table

    def _table(self, length: int) -> Encoding:
        geometry, get = self.geometry, self.parameters.get
        method: Method = scaling.Linear()  # With a factor of 1 this is no scaling.
        if self.kind == "longrope":
            return table_encoding(self.parameters, "The config", geometry, self.factor, length)
        if self.kind == "proportional":
            return self.with_still_pairs(method.encode(geometry, length, self.factor))
        if self.kind == "dynamic":  # Its threshold is max_position_embeddings, whatever else the config says.
            method, geometry = scaling.DynamicNtk(), replace(geometry, trained_length=self.claimed_length)
        elif self.kind == "llama3":
            method = scaling.Llama3(self.parameters["low_freq_factor"], self.parameters["high_freq_factor"])
        elif self.kind == "yarn":
            magnitude = yarn_scale(self.factor)
            if get("mscale") and get("mscale_all_dim"):
                rotary, whole = (yarn_scale(self.factor, self.parameters[key]) for key in ("mscale", "mscale_all_dim"))
                magnitude = rotary / whole
            options = get("beta_fast") or 32, get("beta_slow") or 1, get("truncate", True)
            method = scaling.Yarn(*options, get("attention_factor") or magnitude)
        return method.encode(geometry, length, self.factor)


def close_frequencies(ours: Encoding, theirs: Encoding) -> bool:
    """Equal, as far as a table that was worked out in float32 can show."""
    same_size = len(ours.frequencies) == len(theirs.frequencies)
    return same_size and bool(np.allclose(ours.frequencies, theirs.frequencies, rtol=FLOAT32_TABLE_TOLERANCE, atol=0))


def same_in_float32(ours: Encoding, theirs: Encoding) -> bool:
    same_factor = math.isclose(ours.attention_factor, theirs.attention_factor, rel_tol=FLOAT32_TABLE_TOLERANCE)
    return same_factor and close_frequencies(ours, theirs)


def same_table(ours: Encoding, theirs: Encoding) -> bool:
    first, second = [(*e.frequencies, e.attention_factor, e.softmax_multiplier) for e in (ours, theirs)]
    return ours.is_table and len(first) == len(second) and bool(np.allclose(first, second, rtol=1e-9, atol=STILL))


def candidates(
    method: Method | None, geometry: Geometry, factor: float, encoding: Encoding, short: Encoding
) -> Iterator[dict[str, Any]]:
    """Parameters that may give `encoding` on long inputs and `short` on short ones, the plainest first. Check each."""
    scaled = {"rope_theta": geometry.base, "factor": factor}
    ramped = scaled | {"original_max_position_embeddings": geometry.trained_length}
    yield {
        "rope_type": "default",
        "rope_theta": method.base(geometry, factor) if type(method) is scaling.Ntk else geometry.base,
    }
    if isinstance(method, scaling.Linear):
        yield {"rope_type": "linear", **scaled}
    if (turning := np.count_nonzero(encoding.frequencies)) < len(encoding.frequencies):
        base = method.base(geometry, factor) if type(method) is scaling.Ntk else geometry.base
        stretch = {"factor": factor} if isinstance(method, scaling.Linear) else {}
        share = int(turning) / len(encoding.frequencies)
        yield {"rope_type": "proportional", "rope_theta": base, "partial_rotary_factor": share, **stretch}
    if isinstance(method, scaling.DynamicNtk):
        yield {"rope_type": "dynamic", **scaled}
    if isinstance(method, scaling.NtkByParts):
        yield {"rope_type": "llama3", **ramped, "low_freq_factor": method.low, "high_freq_factor": method.high}
    if isinstance(method, scaling.Yarn):
        options = {key: getattr(method, key) for key in ("beta_fast", "beta_slow", "truncate")}
        yield {"rope_type": "yarn", **ramped, **options, "attention_factor": encoding.attention_factor}
    # Any table fits longrope. A method whose table follows the length is not a table, though.
    whole = len(encoding.frequencies) == len(short.frequencies) == len(geometry.pairs)
    if whole and not isinstance(method, scaling.DynamicNtk):
        short_factor, long_factor = (
            [float(f"{x:.12g}") for x in geometry.frequencies / np.maximum(e.frequencies, STILL / 2)]
            for e in (short, encoding)
        )
        tables = {"short_factor": short_factor, "long_factor": long_factor}
        yield {"rope_type": "longrope", **ramped, "attention_factor": encoding.attention_factor, **tables}
