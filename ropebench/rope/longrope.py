"""Per-pair factors that someone searched for, from a JSON file or a model's config."""

import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from ropebench.errors import UsageError
from ropebench.files import read_json
from ropebench.rope.encoding import Encoding
from ropebench.rope.geometry import Geometry
from ropebench.rope.method import Method
from ropebench.rope.scaling import log_attention_factor


@dataclass(frozen=True)
class LongRope(Method):
    """Divide each pair by its own factor, from a JSON file or a model's config (LongRoPE, Ding et al. 2024)."""

    file: Path
    attention_factor: float | None = None

    @classmethod
    def holding(cls, file: Path, table: dict[str, Any]) -> Self:
        """As it will be once `table` is written to `file`."""
        method = cls(file)
        vars(method)["_table"] = table
        return method

    @cached_property
    def _table(self) -> dict[str, Any]:
        content = read_json(self.file)
        nested = content.get("rope_scaling") or content.get("rope_parameters")
        return content | (nested if isinstance(nested, dict) else {})

    def source(self) -> dict[str, Any]:
        return self._table

    def scale(self, geometry: Geometry, factor: float, length: int) -> Encoding:
        table = self._table | ({"attention_factor": self.attention_factor} if self.attention_factor else {})
        return table_encoding(table, str(self.file), geometry, factor, length)


def table_encoding(table: dict[str, Any], source: str, geometry: Geometry, factor: float, length: int) -> Encoding:
    """`long_factor` applies past the trained length, and within it too unless there is a `short_factor`."""

    def positive(key: str, value: object) -> float:
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
            raise UsageError(f"{source}: {key} must be positive and finite, but holds {value!r}.")
        return value

    def stated(key: str) -> float | None:
        return None if table.get(key) is None else positive(key, table[key])

    def listed(key: str) -> list[float]:
        factors, pairs = table.get(key), geometry.rotary_dim // 2
        if not isinstance(factors, list) or len(factors) != pairs:
            found = len(factors) if isinstance(factors, list) else "none"
            raise UsageError(f"{source}: {key} must list {pairs} factors, one for each pair, but has {found}.")
        return [positive(key, factor) for factor in factors]

    factors = listed("long_factor")
    if length <= geometry.trained_length and table.get("short_factor") is not None:
        factors = listed("short_factor")
    # A config fixes its own factor, outright or as the ratio of its two lengths.
    claimed, original = stated("max_position_embeddings"), stated("original_max_position_embeddings")
    factor = stated("factor") or (claimed / original if claimed and original else factor)
    magnitude = stated("attention_factor") or log_attention_factor(factor, geometry.trained_length)
    return Encoding(tuple(geometry.frequencies / np.array(factors)), magnitude)
