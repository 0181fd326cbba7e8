"""Several models side by side. The seeds of one recipe are pooled."""

import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ropebench.options import format_length
from ropebench.results.model_results import ModelResults
from ropebench.results.records import NOT_APPLICABLE
from ropebench.results.statistics import METRICS, Estimate, format_value, own_metrics
from ropebench.results.verdict import MIN_REFERENCE_RETRIEVAL, Verdict
from ropebench.tables import Block, Section

POOLED_COLUMNS = ["recipe", "setting", "length", "metric", "value", "least", "most", "seeds", "retrieving", "status"]


@dataclass(frozen=True, eq=False)
class Pool:
    """One model, or several that differ only in their seeds."""

    name: str
    grids: list[ModelResults]

    @property
    def training(self) -> dict[str, Any]:
        return self.grids[0].entry.get("training", {})

    @cached_property
    def verdicts(self) -> list[Verdict]:
        return [Verdict(grid) for grid in self.grids]

    @property
    def retrieving(self) -> int:
        """How many of the seeds retrieve at their trained length, as far as was measured."""
        return sum(not verdict.cannot_retrieve for verdict in self.verdicts)

    @property
    def label(self) -> str:
        if self.retrieving == len(self.grids):
            return self.name
        some = f" in {len(self.grids) - self.retrieving} of {len(self.grids)} seeds" * bool(self.retrieving)
        return f"{self.name} (never learned to retrieve{some})"

    @cached_property
    def settings(self) -> dict[str, list[int]]:
        """Each setting's lengths."""
        found: dict[str, set[int]] = {}
        for cell in (cell for grid in self.grids for cell in grid.cells):
            found.setdefault(cell.setting, set()).add(cell.length)
        return {setting: sorted(lengths) for setting, lengths in found.items()}

    def values(self, metric: str, setting: str, length: int) -> list[Estimate | str]:
        cells = ((grid, grid.settings.get(setting, {}).get(length)) for grid in self.grids)
        return [grid.estimate(metric, cell) for grid, cell in cells if cell]

    def pooled(self, metric: str, setting: str, length: int) -> Estimate | str:
        """The mean over the seeds (of the loss, for perplexity), the least and the most; or why a seed has no value."""
        found = self.values(metric, setting, length) or ["not-run"]
        values = np.array([item.value for item in found if not isinstance(item, str)])
        if len(values) < len(found):
            return next(item for item in found if isinstance(item, str))
        mean = np.exp(np.log(values).mean()) if METRICS[metric].exponentiated else values.mean()
        return Estimate(float(mean), float(values.min()), float(values.max()))

    def reach(self, setting: str) -> str:
        reaches = [verdict.reach(setting) for verdict in self.verdicts if setting in verdict.grid.settings]
        return reaches[0] if len(set(reaches)) == 1 else ", ".join(reaches)


def pools(grids: list[ModelResults]) -> list[Pool]:
    groups: dict[object, list[ModelResults]] = {}
    copies = Counter[object]()
    for grid in grids:
        training = grid.entry.get("training", {})
        recipe = training.get("recipe_id"), grid.entry["geometry"]["trained_length"]
        # A second model with the same seed is a copy, or has been changed since. It is no independent run.
        copies[recipe, training.get("seed")] += 1
        groups.setdefault(recipe if training and copies[recipe, training["seed"]] == 1 else grid.model, []).append(grid)
    names = [group[0].entry["training"]["recipe"] if len(group) > 1 else group[0].model for group in groups.values()]
    return [
        Pool(name if names.count(name) == 1 else f"{name} [{group[0].model}]", group)
        for name, group in zip(names, groups.values(), strict=True)
    ]


def compared_metrics(grids: list[ModelResults]) -> list[str]:
    """Perplexity compares only on the same tokens."""
    text = "perplexity" if len({grid.entry["samples"][0]["hash"] for grid in grids}) == 1 else "bits_per_byte"
    own = own_metrics(sorted({task for grid in grids for task in grid.tasks}), ("accuracy",))
    return [name for name in (text, "retrieval", "passkey", *own) if any(grid.has(name) for grid in grids)]


def pooled_table(grids: list[ModelResults]) -> pd.DataFrame:
    """pooled.csv: one row for each recipe, setting, length and metric."""
    rows = []
    for pool in pools(grids):
        for metric in pool.grids[0].metrics:
            for setting, length in ((setting, n) for setting, lengths in pool.settings.items() for n in lengths):
                found, seeds = pool.pooled(metric, setting, length), len(pool.values(metric, setting, length))
                numbers, status = ([math.nan] * 3, found) if isinstance(found, str) else (list(found), "ok")
                rows.append((pool.name, setting, length, metric, *numbers, seeds, pool.retrieving, status))
    return pd.DataFrame(rows, columns=POOLED_COLUMNS)


def section(grids: list[ModelResults], corpus: str) -> Section:
    metrics, rows, inapplicable = compared_metrics(grids), [], []
    for pool in pools(grids):
        for setting, lengths in pool.settings.items():
            if pool.reach(setting) == NOT_APPLICABLE:
                inapplicable.append((pool.name, setting))
                continue
            for length in lengths:
                row = {
                    "model": pool.label,
                    "seeds": len(pool.grids),
                    "setting": setting,
                    "length": format_length(length),
                }
                row |= {metric: _format(pool, metric, setting, length) for metric in metrics}
                rows.append(row | {"effective length": pool.reach(setting) if length == lengths[0] else ""})
    notes: list[Block] = [
        f"Samples: {min(grid.samples for grid in grids)}. In brackets: over several seeds, the least and the most; "
        "for one, the 95% interval. Each model is judged against itself at its own trained length, and has never "
        f"learned to retrieve if it gets less than {MIN_REFERENCE_RETRIEVAL} there. Then perplexity alone counts."
    ]
    if inapplicable:
        names, settings = (", ".join(dict.fromkeys(column)) for column in zip(*inapplicable, strict=True))
        notes.append(f"With no rotary table to change, {settings} is {NOT_APPLICABLE} to: {names}.")
    return Section(f"{len(grids)} models on {corpus}", [pd.DataFrame(rows), *notes])


def spread(pool: Pool, metric: str, setting: str, length: int) -> Estimate | str:
    """Over the seeds if there are several, and else over the samples."""
    found = pool.values(metric, setting, length)
    return found[0] if len(found) == 1 else pool.pooled(metric, setting, length)


def _format(pool: Pool, metric: str, setting: str, length: int) -> str:
    found = spread(pool, metric, setting, length)
    if isinstance(found, str):
        return found
    value, low, high = (format_value(metric, number) for number in found)
    return value if math.isnan(found.low) else f"{value} ({low}{' to' if len(pool.grids) > 1 else ','} {high})"
