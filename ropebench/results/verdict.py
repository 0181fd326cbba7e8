"""Which setting is best at each length, and how far each one holds."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeVar

from ropebench.options import format_length
from ropebench.results.model_results import ModelResults
from ropebench.results.records import CROP, Cell, Metric
from ropebench.results.statistics import paired_sign
from ropebench.rope.settings import NOT_APPLICABLE

PERPLEXITY_RISE = 10
PERPLEXITY_MARGIN = math.log(1 + PERPLEXITY_RISE / 100)
KEPT_RETRIEVAL = 0.8
# Below this, differences in retrieval are noise.
MIN_REFERENCE_RETRIEVAL = 0.1

T = TypeVar("T")


@dataclass(frozen=True)
class Ranking:
    order: list[Cell]
    tied: list[Cell]
    """The leader, then those whose paired interval against it holds zero."""


def in_tiers(scored: Iterable[tuple[float, float, T]]) -> list[list[T]]:
    """Of (text loss, deciding loss, item): those within 10% of the lowest perplexity, by deciding loss; and so on."""
    tiers: list[list[tuple[float, int, T]]] = []
    limit = -math.inf
    for number, (text, deciding, item) in sorted(enumerate(scored), key=lambda pair: pair[1][0]):
        if text > limit:
            limit = text + PERPLEXITY_MARGIN
            tiers.append([])
        tiers[-1].append((deciding, number, item))
    return [[item for *_, item in sorted(tier)] for tier in tiers]


class Verdict:
    def __init__(self, results: ModelResults) -> None:
        self.results = results
        others = [metric for metric in results.judged if metric.kind != "perplexity"]
        usable = [metric for metric in others if self._reference_mean(metric) >= MIN_REFERENCE_RETRIEVAL]
        self.text = results.of_kind("perplexity")
        usable = usable if usable or self.text else others
        self.cannot_retrieve = bool(others) and not usable
        self.metrics = [metric for metric in (self.text, *usable) if metric]

    @property
    def deciding(self) -> Metric:
        first = next((metric for metric in self.metrics if metric is not self.text), self.metrics[0])
        return self.results.metrics[first.ranked_by or first.name]

    def _reference_mean(self, metric: Metric) -> float:
        return self.results.mean(metric, self.results.reference) if self.results.reference else math.nan

    def _complete(self, cell: Cell) -> bool:
        return bool(self.metrics) and not any(isinstance(self.results.estimate(m, cell), str) for m in self.metrics)

    def _loss(self, metric: Metric | None, cell: Cell) -> float:
        return self.results.mean(metric, cell) * (-1 if metric.higher_is_better else 1) if metric else 0

    def compare(self, metric: Metric, first: Cell, second: Cell) -> int:
        """1 if the first is surely better, -1 if it is surely worse, and 0 if the samples cannot tell."""
        sign = paired_sign(self.results.per_sample(metric, first) - self.results.per_sample(metric, second))
        return sign if metric.higher_is_better else -sign

    def rank(self, cells: Iterable[Cell]) -> Ranking | None:
        left = [cell for cell in cells if cell.setting != CROP and self._complete(cell)]
        tiers = in_tiers([(self._loss(self.text, cell), self._loss(self.deciding, cell), cell) for cell in left])
        if not tiers:
            return None
        leader = tiers[0][0]

        def ties(cell: Cell) -> bool:
            if self.results.samples == 1:
                return self.results.mean(self.deciding, cell) == self.results.mean(self.deciding, leader)
            return self.compare(self.deciding, leader, cell) == 0

        return Ranking([cell for tier in tiers for cell in tier], list(filter(ties, tiers[0])))

    def pick(self, cells: Iterable[Cell]) -> Cell | None:
        """Of those that tie for the lead, the one that costs least on short inputs."""

        def cost(cell: Cell) -> float:
            estimate = self.results.estimate(metric, cell) if (metric := self.results.of_kind("cost")) else ""
            return math.inf if isinstance(estimate, str) else estimate.value

        ranking = self.rank(cells)
        return min(ranking.tied, key=cost) if ranking else None

    def holds(self, cell: Cell) -> bool:
        """Whether a cell is nearly as good as the reference."""
        return bool(self.metrics) and all(self._within_margin(metric, cell) for metric in self.metrics)

    def _within_margin(self, metric: Metric, cell: Cell) -> bool:
        value, reference = self.results.mean(metric, cell), self._reference_mean(metric)
        if metric.higher_is_better:
            return value >= KEPT_RETRIEVAL * reference
        return value <= (
            reference + PERPLEXITY_MARGIN if metric is self.text else reference * math.exp(PERPLEXITY_MARGIN)
        )

    def _judged(self, length: int) -> bool:
        """A shorter input than the reference's has less context, so no setting is at fault if it scores worse."""
        return self.results.reference is not None and length >= self.results.reference.length

    def effective_length(self, setting: str) -> int | None:
        """The longest tested length at which the setting holds, as it does at each from the reference's up to there."""
        longest = None
        for length, cell in self.results.settings[setting].items():
            if self.holds(cell):
                longest = length
            elif self._judged(length):
                break
        return longest

    def reach(self, setting: str) -> str:
        """The effective length, in words."""
        longest, cells = self.effective_length(setting), self.results.settings[setting]
        if all(NOT_APPLICABLE in cell.failures.values() for cell in cells.values()):
            return NOT_APPLICABLE
        if longest is None:
            return f"below {format_length(min(filter(self._judged, cells), default=min(cells)))}"
        return f"{format_length(longest)}{' or more' if longest == max(cells) else ''}"

    def sentence(self, length: int) -> str:
        cells = self.results.at(length)
        ranking, prefix = self.rank(cells), f"{format_length(length)}:"
        if ranking is None:
            return f"{prefix} no setting has a result."
        leader, *others = ranking.tied
        if len(ranking.order) == len(ranking.tied) > 1:
            text = f"{prefix} all settings tie, with {leader.setting} first."
        else:
            tie = f", tied with {', '.join(cell.setting for cell in others)}" if others else ""
            text = f"{prefix} {leader.setting} is best{tie}."
        text += self.against_crop(leader)
        if self._judged(length) and not any(map(self.holds, ranking.order)):
            text += " No setting keeps the reference's quality here."
        return text

    def against_crop(self, cell: Cell) -> str:
        """A sentence with a leading space, or nothing where cropping changes nothing."""
        crop = self.results.crop(cell.length)
        if not (crop and self._complete(crop) and cell.length > self.results.info.geometry.trained_length):
            return ""
        outcomes = (f"{self._outcome(name, cell, crop)} on {name.name}" for name in self.metrics)
        return f" Against crop it is {' and '.join(outcomes)}."

    def _outcome(self, metric: Metric, leader: Cell, crop: Cell) -> str:
        if self.results.samples == 1:
            gain = self._loss(metric, crop) - self._loss(metric, leader)
            return "ahead" if gain > 0 else "behind" if gain < 0 else "level"
        return ("worse", "tied", "better")[self.compare(metric, leader, crop) + 1]
