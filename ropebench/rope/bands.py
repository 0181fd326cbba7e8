"""Methods whose position maps have more than two bands, or differ by pair, head and layer."""

import math
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ropebench.errors import UsageError
from ropebench.files import read_json
from ropebench.options import parse_length
from ropebench.rope.encoding import Band, Encoding, PositionMap
from ropebench.rope.geometry import Geometry
from ropebench.rope.method import Method, require_above


@dataclass(frozen=True)
class DualChunk(Method):
    """Positions start again in each chunk, and earlier chunks stand just before it (DCA, An et al. 2024)."""

    takes_factor = False
    chunk: int | None = None
    local: int | None = None
    temperature: bool = False

    def scale(self, geometry: Geometry, factor: float, length: int) -> Encoding:
        trained = geometry.trained_length
        chunk, local = self.chunk or 3 * trained // 4, self.local or trained // 16
        require_above(chunk=chunk, local=local)
        period = chunk - local
        key = PositionMap(period=period)
        previous = Band(1, PositionMap(offset=period, period=period, limit=chunk), key, chunk=period)
        older = Band(2, PositionMap(rate=0, offset=min(2 * period - 1, chunk)), key, chunk=period)
        changes_nothing = length <= min(chunk + 1, 2 * period)
        magnitude = max(1, 1 + 0.1 * math.log(length / trained)) if self.temperature else 1
        return Encoding(tuple(geometry.frequencies), magnitude, bands=() if changes_nothing else (previous, older))


@dataclass(frozen=True)
class LaMpe(Method):
    """The nearest and farthest keys keep their spacing, and the middle is compressed (LaMPE, Zhang et al. 2025)."""

    takes_factor = False
    span: int | None = None
    head: int | None = None
    tail: int | None = None
    attention_factor: float | None = None

    def scale(self, geometry: Geometry, factor: float, length: int) -> Encoding:
        trained, frequencies = geometry.trained_length, tuple(geometry.frequencies)
        span, head, tail = (
            self.span or 3 * trained // 4,
            self.head or trained // 16,
            self.tail or max(1, trained // 256),
        )
        require_above(**{"span": span, "head + tail": head + tail})
        if length <= span:
            return Encoding(frequencies)
        rate = (span - head - tail) / (length - head - tail)
        middle = Band(head + 1, PositionMap(rate, head * (1 - rate), floor=True), PositionMap(rate, floor=True))
        farthest = Band(length - tail, PositionMap(offset=span - length))
        # The authors' code takes YaRN's attention factor for a factor of 2.
        return Encoding(frequencies, self.attention_factor or 1 + 0.1 * math.log(2), bands=(middle, farthest))


# How far each eighth of the pairs reaches in trained lengths, as the authors found for Llama 3 8B at 16 of them.
LLAMA3_REACH = (8, 2, 8, 2, 0.5, 0.5, 0.5, 4)


@dataclass(frozen=True)
class Dpe(Method):
    """Self-Extend with its own group size for each range of pairs, on chosen pairs (DPE, Lu et al. 2025)."""

    takes_factor = False
    window: int | None = None
    groups: str | None = None
    file: Path | None = None

    def __post_init__(self) -> None:
        self._given_groups()

    def _given_groups(self) -> list[int]:
        return [parse_length(size, "dpe:groups") for size in self.groups.split("+")] if self.groups else []

    @cached_property
    def _content(self) -> dict[str, Any]:
        return {"pairs": read_json(self.file).get("pairs")} if self.file else {}

    def source(self) -> dict[str, Any]:
        return self._content

    def scale(self, geometry: Geometry, factor: float, length: int) -> Encoding:
        trained, pairs = geometry.trained_length, len(geometry.pairs)
        window = self.window or max(1, trained // 8)
        derived = [math.ceil(length / (reach * trained)) if length > trained else 1 for reach in LLAMA3_REACH]
        sizes = np.array(self._given_groups() or derived)
        by_pair = sizes[np.arange(pairs) * len(sizes) // pairs]

        @cache
        def grouped(chosen: tuple[int, ...]) -> Encoding:
            groups = np.where(np.isin(geometry.pairs, chosen), by_pair, 1)
            rate, offset = tuple(1 / groups), tuple(window - window // groups)
            band = Band(window, PositionMap(rate, offset, floor=True), PositionMap(rate, floor=True))
            return Encoding(tuple(geometry.frequencies), bands=(band,) if window < length and groups.max() > 1 else ())

        if not self.file:
            return grouped(tuple(range(pairs)))
        return Encoding.by_layer(
            Encoding.by_head(grouped(tuple(head)) for head in layer) for layer in self._chosen(pairs)
        )

    def _chosen(self, pairs: int) -> list[list[list[int]]]:
        """The file's pairs, for each layer and query head."""

        def holds(value: Any, depth: int) -> bool:
            if depth == 0:
                return type(value) is int and 0 <= value < pairs
            return isinstance(value, list) and all(holds(item, depth - 1) for item in value)

        if not holds(chosen := self._content["pairs"], 3):
            raise UsageError(f'{self.file}: "pairs" must list, for each layer and head, pairs from 0 to {pairs - 1}.')
        return chosen
