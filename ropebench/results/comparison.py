"""Several models side by side. The seeds of one recipe are pooled."""

import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from ropebench.options import format_length
from ropebench.results.model_results import ModelResults
from ropebench.results.records import Metric, TrainingInfo
from ropebench.results.statistics import Estimate, format_value
from ropebench.results.verdict import MIN_REFERENCE_ACCURACY, Verdict
from ropebench.rope.settings import NOT_APPLICABLE
from ropebench.tables import Block, Section

POOLED_COLUMNS = ["recipe", "setting", "length", "metric", "value", "least", "most", "seeds", "retrieving", "status"]


@dataclass(frozen=True, eq=False)
class Pool:
    """One model, or several that differ only in their seeds."""

    name: str
    verdicts: list[Verdict]

    @property
    def models(self) -> list[ModelResults]:
        return [verdict.results for verdict in self.verdicts]

    @property
    def training(self) -> TrainingInfo | None:
        return self.models[0].info.training

    @property
    def retrieving(self) -> int:
        """How many of the seeds retrieve at their trained length, as far as was measured."""
        return sum(not v.left_out or any(m.higher_is_better for m in v.metrics) for v in self.verdicts)

    @property
    def label(self) -> str:
        if self.retrieving == len(self.models):
            return self.name
        some = f" in {len(self.models) - self.retrieving} of {len(self.models)} seeds" if self.retrieving else ""
        return f"{self.name} (never learned to retrieve{some})"

    @cached_property
    def settings(self) -> dict[str, list[int]]:
        """Each setting's lengths."""
        found: dict[str, set[int]] = {}
        for cell in (cell for results in self.models for cell in results.cells):
            found.setdefault(cell.setting, set()).add(cell.length)
        return {setting: sorted(lengths) for setting, lengths in found.items()}

    def values(self, metric: Metric, setting: str, length: int) -> list[Estimate | str]:
        cells = ((results, results.settings.get(setting, {}).get(length)) for results in self.models)
        return [results.estimate(metric, cell) for results, cell in cells if cell]

    def pooled(self, metric: Metric, setting: str, length: int) -> Estimate | str:
        """The mean over the seeds (of the loss, for perplexity), the least and the most; or why a seed has no value."""
        found = self.values(metric, setting, length) or ["not-run"]
        values = np.array([item.value for item in found if not isinstance(item, str)])
        if len(values) < len(found):
            return next(item for item in found if isinstance(item, str))
        mean = np.exp(np.log(values).mean()) if metric.kind == "perplexity" else values.mean()
        return Estimate(float(mean), float(values.min()), float(values.max()))

    def verdict(self, setting: str, length: int) -> str:
        cells = ((verdict, verdict.results.settings.get(setting, {}).get(length)) for verdict in self.verdicts)
        counts = Counter(verdict.judge(cell).verdict for verdict, cell in cells if cell)
        return ", ".join(name if len(counts) == 1 else f"{count} {name}" for name, count in counts.items())

    def reach(self, setting: str) -> str:
        reaches = [verdict.reach(setting) for verdict in self.verdicts if setting in verdict.results.settings]
        return reaches[0] if len(set(reaches)) == 1 else ", ".join(reaches)


def pools(verdicts: list[Verdict]) -> list[Pool]:
    groups: dict[object, list[Verdict]] = {}
    copies = Counter[object]()
    for verdict in verdicts:
        results = verdict.results
        key: object = results.model
        if training := results.info.training:
            recipe = training.recipe_id, results.info.geometry.trained_length
            # A second model with the same seed is a copy, or has been changed since. It is no independent run.
            copies[recipe, training.seed] += 1
            key = recipe if copies[recipe, training.seed] == 1 else key
        groups.setdefault(key, []).append(verdict)
    firsts = [(group[0].results, len(group)) for group in groups.values()]
    names = [
        first.info.training.recipe if seeds > 1 and first.info.training else first.model for first, seeds in firsts
    ]
    return [
        Pool(name if names.count(name) == 1 else f"{name} [{group[0].results.model}]", group)
        for name, group in zip(names, groups.values(), strict=True)
    ]


def compared_metrics(models: list[ModelResults]) -> list[Metric]:
    """A model with other tokens is compared by the stand-in of a metric that has one."""
    same_tokens = len({results.info.samples[0].hash for results in models}) == 1
    judged = {metric.name: metric for results in models for metric in results.judged}.values()
    return [metric if same_tokens else models[0].metrics[metric.across_tokenizers or metric.name] for metric in judged]


def pooled_table(verdicts: list[Verdict]) -> pd.DataFrame:
    """pooled.csv: one row for each recipe, setting, length and metric."""
    rows = []
    for pool in pools(verdicts):
        for metric in pool.models[0].metrics.values():
            for setting, length in ((setting, n) for setting, lengths in pool.settings.items() for n in lengths):
                found, seeds = pool.pooled(metric, setting, length), len(pool.values(metric, setting, length))
                numbers, status = ([math.nan] * 3, found) if isinstance(found, str) else (list(found), "ok")
                rows.append((pool.name, setting, length, metric.name, *numbers, seeds, pool.retrieving, status))
    return pd.DataFrame(rows, columns=POOLED_COLUMNS)


def section(verdicts: list[Verdict], corpus: str) -> Section:
    models = [verdict.results for verdict in verdicts]
    metrics, rows, inapplicable = compared_metrics(models), [], []
    for pool in pools(verdicts):
        for setting, lengths in pool.settings.items():
            if pool.reach(setting) == NOT_APPLICABLE:
                inapplicable.append((pool.name, setting))
                continue
            for length in lengths:
                row = {
                    "model": pool.label,
                    "seeds": len(pool.models),
                    "setting": setting,
                    "length": format_length(length),
                    "verdict": pool.verdict(setting, length),
                }
                row |= {metric.name: _format(pool, metric, setting, length) for metric in metrics}
                rows.append(row | {"effective length": pool.reach(setting) if length == lengths[0] else ""})
    notes: list[Block] = [
        f"Values are on the {models[0].samples} samples that all cells share. In brackets: over several seeds, the "
        "least and the most; for one, the 95% interval. Each model is judged against itself at its own trained "
        f"length, and has never learned to retrieve if it gets less than {MIN_REFERENCE_ACCURACY} there. Then "
        "perplexity alone counts."
    ]
    if inapplicable:
        names, settings = (", ".join(dict.fromkeys(column)) for column in zip(*inapplicable, strict=True))
        notes.append(f"{settings} is {NOT_APPLICABLE} to these models, whose positions it cannot change: {names}.")
    return Section(f"{len(models)} models on {corpus}", [pd.DataFrame(rows), *notes])


def spread(pool: Pool, metric: Metric, setting: str, length: int) -> Estimate | str:
    """Over the seeds if there are several, and else over the samples."""
    found = pool.values(metric, setting, length)
    return found[0] if len(found) == 1 else pool.pooled(metric, setting, length)


def _format(pool: Pool, metric: Metric, setting: str, length: int) -> str:
    found = spread(pool, metric, setting, length)
    if isinstance(found, str):
        return found
    value, low, high = (format_value(metric, number) for number in found)
    return value if math.isnan(found.low) else f"{value} ({low}{' to' if len(pool.models) > 1 else ','} {high})"
