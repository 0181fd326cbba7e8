"""Which setting is best at each length, and how far each one holds."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from ropebench.options import format_length
from ropebench.report.grid import Grid
from ropebench.report.metrics import METRICS
from ropebench.report.statistics import paired_sign
from ropebench.runs import CROP, Cell

PERPLEXITY_MARGIN = math.log(1.1)
KEPT_RETRIEVAL = 0.8
# Below this, differences in retrieval are noise.
MIN_REFERENCE_RETRIEVAL = 0.1
# Each retrieval metric, and the loss that ranks by it.
RETRIEVAL_LOSSES = {"retrieval": "retrieval_nll", "passkey": "passkey_nll"}


@dataclass(frozen=True)
class Ranking:
    order: list[Cell]
    tied: list[Cell]
    """The leader, then those whose paired interval against it holds zero."""


class Verdict:
    def __init__(self, grid: Grid) -> None:
        self.grid = grid
        measured = [name for name in RETRIEVAL_LOSSES if grid.has(name)]
        usable = (name for name in measured if self._reference_mean(name) >= MIN_REFERENCE_RETRIEVAL)
        self.retrieval = next(usable, None if grid.has("perplexity") else next(iter(measured), None))
        self.cannot_retrieve = bool(measured) and self.retrieval is None
        self.deciding = RETRIEVAL_LOSSES[self.retrieval] if self.retrieval else "perplexity"
        self.metrics = [name for name in ("perplexity", self.retrieval) if name and grid.has(name)]

    def _mean(self, metric: str, cell: Cell) -> float:
        """NaN, which fails every comparison, if the cell has no result."""
        return float(self.grid.per_sample(metric, cell).mean()) if METRICS[metric].task in cell.results else math.nan

    def _reference_mean(self, metric: str) -> float:
        return self._mean(metric, self.grid.reference) if self.grid.reference else math.nan

    def _complete(self, cell: Cell) -> bool:
        return bool(self.metrics) and not any(isinstance(self.grid.estimate(name, cell), str) for name in self.metrics)

    def compare(self, metric: str, first: Cell, second: Cell) -> int:
        """1 if the first is surely better, -1 if it is surely worse, and 0 if the samples cannot tell."""
        sign = paired_sign(self.grid.per_sample(metric, first) - self.grid.per_sample(metric, second))
        return sign if METRICS[metric].higher_is_better else -sign

    def rank(self, cells: Iterable[Cell]) -> Ranking | None:
        """Those within 10% of the lowest perplexity come first, by retrieval loss; and so on for the rest."""
        left = [cell for cell in cells if cell.setting != CROP and self._complete(cell)]
        loss = {id(cell): self._mean("perplexity", cell) if "perplexity" in self.metrics else 0 for cell in left}
        tiers = []
        while left:
            limit = min(loss[id(cell)] for cell in left) + PERPLEXITY_MARGIN
            tiers.append(sorted((c for c in left if loss[id(c)] <= limit), key=lambda c: self._mean(self.deciding, c)))
            left = [cell for cell in left if loss[id(cell)] > limit]
        if not tiers:
            return None
        leader = tiers[0][0]

        def ties(cell: Cell) -> bool:
            if self.grid.samples == 1:
                return self._mean(self.deciding, cell) == self._mean(self.deciding, leader)
            return self.compare(self.deciding, leader, cell) == 0

        return Ranking([cell for tier in tiers for cell in tier], list(filter(ties, tiers[0])))

    def holds(self, cell: Cell) -> bool:
        """Whether a cell is nearly as good as the reference."""
        return bool(self.metrics) and all(
            self._mean(name, cell) <= self._reference_mean(name) + PERPLEXITY_MARGIN
            if name == "perplexity"
            else self._mean(name, cell) >= KEPT_RETRIEVAL * self._reference_mean(name)
            for name in self.metrics
        )

    def effective_length(self, setting: str) -> int | None:
        """The longest tested length at which, and at every shorter one, the setting holds."""
        longest = None
        for length, cell in self.grid.settings[setting].items():
            if not self.holds(cell):
                break
            longest = length
        return longest

    def sentence(self, length: int) -> str:
        cells = self.grid.at(length)
        ranking, prefix = self.rank(cells), f"{format_length(length)}:"
        if ranking is None:
            return f"{prefix} no setting has a result."
        leader, *others = ranking.tied
        if len(ranking.order) == len(ranking.tied) > 1:
            text = f"{prefix} all settings tie, with {leader.setting} first."
        else:
            tie = f", tied with {', '.join(cell.setting for cell in others)}" if others else ""
            text = f"{prefix} {leader.setting} is best{tie}."
        crop = self.grid.crop(length)
        if crop and self._complete(crop) and length > self.grid.geometry.trained_length:
            outcomes = (f"{self._outcome(name, leader, crop)} on {name}" for name in self.metrics)
            text += f" Against crop it is {' and '.join(outcomes)}."
        if self.grid.reference and not any(map(self.holds, ranking.order)):
            text += " No setting keeps the reference's quality here."
        return text

    def _outcome(self, metric: str, leader: Cell, crop: Cell) -> str:
        if self.grid.samples == 1:
            gain = (self._mean(metric, leader) - self._mean(metric, crop)) * (
                1 if METRICS[metric].higher_is_better else -1
            )
            return "ahead" if gain > 0 else "behind" if gain < 0 else "level"
        return ("worse", "tied", "better")[self.compare(metric, leader, crop) + 1]
