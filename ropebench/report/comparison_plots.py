"""Plots of several models. Each function returns None if the run has nothing for it."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ropebench.options import format_number
from ropebench.report import style, sweep_plots
from ropebench.results import comparison
from ropebench.results.comparison import Pool
from ropebench.results.model_results import ModelResults, method_index
from ropebench.results.records import CROP, PUBLISHED, FineTuning, Metric, TrainingInfo
from ropebench.results.verdict import Verdict
from ropebench.rope.geometry import Floats
from ropebench.rope.settings import NOT_APPLICABLE

MAX_POOLS, MAX_LINES = 24, 6
MAX_COLUMNS = 4

Rows = list[tuple[Metric, list[Axes]]]


def _pools(models: list[ModelResults]) -> list[Pool]:
    return comparison.pools(list(map(Verdict, models)))


def _table(pool: Pool, metric: Metric, setting: str, lengths: list[int]) -> Floats:
    return sweep_plots.as_table(comparison.spread(pool, metric, setting, length) for length in lengths)


def _line(axes: Axes, pool: Pool, metric: Metric, setting: str, look: dict[str, Any]) -> None:
    if lengths := pool.settings.get(setting):
        value, low, high = _table(pool, metric, setting, lengths)
        axes.plot(lengths, value, **look)
        axes.fill_between(lengths, low, high, color=look["color"], alpha=0.15, linewidth=0)


def _panels(models: list[ModelResults], titles: list[str], title: str, labels: list[str]) -> tuple[Figure, Rows]:
    """A row for each metric, and a column for each title."""
    metrics = comparison.compared_metrics(models)[:3]
    figure = Figure((2.9 * len(titles) + 1.4 + 0.058 * min(60, max(map(len, labels))), 2.6 * len(metrics) + 0.7))
    rows = figure.subplots(len(metrics), len(titles), squeeze=False, sharex=True, sharey="row")
    for axes, text in zip(rows[0], titles, strict=True):
        axes.set_title(text, pad=12)
    figure.suptitle(title)
    return figure, list(zip(metrics, map(list, rows), strict=True))


def _finish(figure: Figure, rows: Rows, drawn: list[Pool]) -> Figure:
    lengths = {length for pool in drawn for its in pool.settings.values() for length in its}
    handles: dict[str, Any] = {}
    for metric, row in rows:
        for axes in row:
            sweep_plots.dress(axes, metric, lengths, min(pool.models[0].info.geometry.trained_length for pool in drawn))
            axes.label_outer()
            handles |= dict(zip(*reversed(axes.get_legend_handles_labels()), strict=True))
    figure.legend(handles.values(), handles, loc="outside right center", fontsize=8, handlelength=3)
    return figure


def _fine_tunings(pools: list[Pool]) -> list[tuple[Pool, Pool, FineTuning]]:
    """Each fine-tuned pool whose parent is in the run, after that parent."""
    parents = {pool.training.recipe_id: pool for pool in pools if pool.training}
    tunings = ((pool, pool.training and pool.training.tuned) for pool in pools)
    return [(parents[tuned.parent], pool, tuned) for pool, tuned in tunings if tuned and tuned.parent in parents]


def by_model(models: list[ModelResults]) -> Iterator[Figure]:
    """Every model as it was trained, and under each method that several were swept with, a few to a figure."""
    every = _pools(models)
    tuned = [pool for _, pool, _ in _fine_tunings(every)]
    pools = [pool for pool in every if pool not in tuned][:MAX_POOLS] if comparison.compared_metrics(models) else []
    families: dict[object, list[Pool]] = {}
    for pool in sorted(pools, key=lambda pool: (pool.training and pool.training.base) or math.inf):
        # Too many lines for one figure part into plain RoPE's bases, its variants, and the other encodings.
        family = pool.training and (pool.training.position == "rope", pool.training.base is None)
        families.setdefault(family if len(pools) > MAX_LINES else None, []).append(pool)
    title = "Bands span the seeds" if len(every) < len(models) else "Bands are 95% intervals"
    for drawn in (
        its[start : start + MAX_LINES] for its in families.values() for start in range(0, len(its), MAX_LINES)
    ):
        counts = Counter(name for pool in drawn for name in pool.settings if pool.reach(name) != NOT_APPLICABLE)
        settings = [name for name, count in counts.items() if name == PUBLISHED or (count > 1 and name != CROP)]
        titles = ["as trained" if name == PUBLISHED else name for name in settings[:MAX_COLUMNS]]
        figure, rows = _panels(models, titles, title, [pool.label for pool in drawn])
        for number, pool in enumerate(drawn):
            for metric, row in rows:
                for axes, setting in zip(row, settings, strict=False):
                    _line(axes, pool, metric, setting, style.look(number + (number > 0)) | {"label": pool.label})
        yield _finish(figure, rows, drawn)


def by_trained_base(models: list[ModelResults]) -> Figure | None:
    trained = ((pool.training, pool) for pool in _pools(models) if pool.training)
    plain = {info.base: pool for info, pool in trained if info.base and info.position == "rope" and not info.tuned}
    by_base = dict(sorted(plain.items()))
    metrics = comparison.compared_metrics(models)
    if len(by_base) < 2 or not metrics:
        return None
    lengths = sorted({length for pool in by_base.values() for length in pool.settings.get(PUBLISHED, ())})
    figure = Figure((4.2 * len(metrics), 0.35 * min(len(by_base), 12) + 1.4))
    for axes, metric in zip(figure.subplots(1, len(metrics), squeeze=False)[0], metrics, strict=True):
        values = np.array([_table(pool, metric, PUBLISHED, lengths)[0] for pool in by_base.values()])
        sweep_plots.heat_maps([axes], [values], lengths, list(map(format_number, by_base)), metric)
        axes.set(xlabel="length (tokens)", ylabel="base in training")
    figure.suptitle("Trained base against length, with no scaling")
    return figure


def fine_tuning(models: list[ModelResults]) -> Figure | None:
    """Each fine-tuned model beside the one that it came from, under the same scaling."""
    pairs = _fine_tunings(_pools(models))[: 2 * MAX_COLUMNS]
    if not pairs or not comparison.compared_metrics(models):
        return None
    scalings = [tuned.scaling for *_, tuned in pairs]
    names = ", ".join(dict.fromkeys(parent.name for parent, *_ in pairs))
    figure, rows = _panels(models, scalings, f"{names}: zero-shot and fine-tuned", ["fine-tuned"])
    for metric, row in rows:
        for axes, (parent, pool, tuned) in zip(row, pairs, strict=True):
            _line(axes, parent, metric, PUBLISHED, style.look(method_index(PUBLISHED)) | {"label": "no scaling"})
            _line(axes, parent, metric, tuned.scaling, style.look(3) | {"linestyle": "--", "label": "zero-shot"})
            _line(axes, pool, metric, PUBLISHED, style.look(7) | {"label": "fine-tuned"})
            style.mark(axes, tuned.length, "tuned")
    return _finish(figure, rows, [pool for pair in pairs for pool in pair[:2]])


def training_curves(trainings: list[TrainingInfo]) -> Figure | None:
    """Loss and gradient norm by step: a column for plain RoPE's bases, one for other encodings, one for fine-tuning."""
    columns: dict[str, dict[str, list[TrainingInfo]]] = {}
    for training in sorted(trainings, key=lambda training: (bool(training.tuned), training.base or math.inf)):
        kind = "fine-tuning" if training.tuned else "rope" if training.position == "rope" else "other encodings"
        if training.curve["step"]:
            columns.setdefault(kind, {}).setdefault(training.recipe_id, []).append(training)
    if not columns:
        return None
    figure = Figure((4.2 * len(columns) + 0.6, 6.4))
    for (top, bottom), (kind, recipes) in zip(
        figure.subplots(2, len(columns), squeeze=False).T, columns.items(), strict=True
    ):
        for number, seeds in enumerate(list(recipes.values())[:MAX_POOLS]):
            for training in seeds:
                label = training.recipe if training is seeds[0] else None
                look = {"color": style.look(number + (number > 0))["color"], "linewidth": 0.9, "label": label}
                for axes, name in ((top, "loss"), (bottom, "gradient_norm")):
                    axes.plot(training.curve["step"], training.curve[name], **look)
        top.set(title=kind, ylabel="loss (local mean)")
        bottom.set(xlabel="step", ylabel="gradient norm (local maximum)")
        style.log_axis(bottom)
        bottom.legend(loc="upper center", bbox_to_anchor=(0.5, -0.22), ncols=1 + (kind != "fine-tuning"), fontsize=7)
    figure.suptitle("Training, with one line for each seed")
    return figure
