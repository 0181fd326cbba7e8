"""Per-pair factors that someone searched for, kept in a JSON file."""

import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ropebench.errors import UsageError
from ropebench.files import digest, read_json
from ropebench.rope.encoding import Encoding
from ropebench.rope.geometry import Geometry
from ropebench.rope.method import Method
from ropebench.rope.scaling import log_attention_factor


@dataclass(frozen=True)
class LongRope(Method):
    """Divide each pair by its own factor, from a JSON file or a model's config (LongRoPE, Ding et al. 2024)."""

    file: Path
    attention_factor: float | None = None

    @cached_property
    def _table(self) -> dict[str, Any]:
        content = read_json(self.file)
        nested = content.get("rope_parameters") or content.get("rope_scaling")
        return content | (nested if isinstance(nested, dict) else {})

    def source_hash(self) -> str:
        return digest(self._table)

    def _positive(self, key: str, value: object) -> float:
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
            raise UsageError(f"{self.file}: {key} must be positive and finite, but holds {value!r}.")
        return value

    def _stated(self, key: str) -> float | None:
        return None if self._table.get(key) is None else self._positive(key, self._table[key])

    def _factors(self, key: str, geometry: Geometry) -> list[float]:
        factors, pairs = self._table.get(key), geometry.rotary_dim // 2
        if not isinstance(factors, list) or len(factors) != pairs:
            found = len(factors) if isinstance(factors, list) else "none"
            raise UsageError(f"{self.file}: {key} must list {pairs} factors, one for each pair, but has {found}.")
        return [self._positive(key, factor) for factor in factors]

    def scale(self, geometry: Geometry, factor: float, length: int) -> Encoding:
        factors = self._factors("long_factor", geometry)
        if length <= geometry.trained_length and self._table.get("short_factor") is not None:
            factors = self._factors("short_factor", geometry)
        # A config fixes its own factor, outright or as the ratio of its two lengths.
        claimed, original = self._stated("max_position_embeddings"), self._stated("original_max_position_embeddings")
        factor = self._stated("factor") or (claimed / original if claimed and original else factor)
        magnitude = self.attention_factor or self._stated("attention_factor")
        return Encoding(
            tuple(geometry.frequencies / np.array(factors)),
            magnitude or log_attention_factor(factor, geometry.trained_length),
        )
