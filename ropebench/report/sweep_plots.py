"""Plots of what a sweep measured. Each function returns None if the run has nothing for it."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure

from ropebench.options import format_length, format_number
from ropebench.report import style
from ropebench.results.model_results import ModelResults
from ropebench.results.records import CROP, PUBLISHED, Cell, Metric
from ropebench.results.statistics import Estimate, format_value
from ropebench.results.verdict import Verdict
from ropebench.rope.geometry import Floats

MAX_SETTINGS = 18
MAX_LABELLED_CELLS = 10
MAX_PERPLEXITY = 1e30
AXIS_NOTES = {"perplexity": " (lower is better)", "gain": " (nats per token, paired)"}


def drawn_settings(results: ModelResults) -> dict[str, dict[str, Any]]:
    """The settings to draw, each with its look. Of too many: the controls, and the best at the longest length."""
    labels = list(results.settings)
    if len(labels) > MAX_SETTINGS:
        ranking = Verdict(results).rank(results.at(results.lengths[-1]))
        best = [PUBLISHED, CROP, *(cell.setting for cell in (ranking.order if ranking else ())), *labels]
        kept = list(dict.fromkeys(best))[:MAX_SETTINGS]
        labels = [label for label in labels if label in kept]
    return style.setting_looks({label: next(iter(results.settings[label].values())).method for label in labels})


def as_table(found: Iterable[Estimate | str]) -> Floats:
    """(3, items): value, low and high, with NaN where there is none."""
    table = np.array([[math.nan] * 3 if isinstance(item, str) else item for item in found])
    return np.minimum(table.T, MAX_PERPLEXITY)


def _estimates(results: ModelResults, metric: Metric, cells: list[Cell | None]) -> Floats:
    return as_table(results.estimate(metric, cell) if cell else "" for cell in cells)


def dress(axes: Axes, metric: Metric, lengths: Iterable[int], trained: int) -> None:
    """The axes of a metric against length. Call it after drawing."""
    style.length_axis(axes, [*lengths, trained])
    style.mark(axes, trained, "trained length")
    axes.set_ylabel(metric.name + AXIS_NOTES.get(metric.kind, ""))
    if metric.kind == "perplexity":
        style.log_axis(axes)
    elif metric.baseline:
        axes.set_yscale("symlog", linthresh=0.1)
        style.plain_numbers(axes.yaxis)
    elif metric.kind == "accuracy":
        axes.set_ylim(-0.03, 1.03)


def against_length(results: ModelResults, present: list[Metric]) -> Figure | None:
    if not present:
        return None
    looks = drawn_settings(results)
    figure = Figure((3.8 * len(present) + 0.9 + 0.06 * min(40, max(map(len, looks))), 3.4))
    for axes, metric in zip(figure.subplots(1, len(present), squeeze=False)[0], present, strict=True):
        for number, (label, look) in enumerate(looks.items()):
            cells = results.settings[label]
            value, low, high = _estimates(results, metric, list(cells.values()))
            # A small sideways shift keeps the settings' intervals from hiding one another.
            x = np.array(list(cells)) * 2 ** ((number - (len(looks) - 1) / 2) * min(0.03, 0.25 / len(looks)))
            axes.plot(x, value, **look)
            axes.vlines(x, low, high, color=look["color"], alpha=0.45, linewidth=1)
        dress(axes, metric, results.lengths, results.info.geometry.trained_length)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right center", fontsize=8)
    figure.suptitle(f"{results.model}: {results.samples} samples, 95% intervals")
    return figure


def heat_maps(panels: list[Axes], tables: list[Floats], lengths: list[int], rows: list[str], metric: Metric) -> None:
    """A (rows, lengths) table in each panel, on one scale of colours."""
    higher_is_better, known = metric.higher_is_better, np.array(tables)[np.isfinite(tables)]
    is_loss = metric.kind != "accuracy" and known.size
    norm = LogNorm(known.min(), known.max() * 1.01) if is_loss else Normalize(0, 1)
    for axes, values in zip(panels, tables, strict=True):
        image = axes.imshow(values, cmap="viridis" if higher_is_better else "viridis_r", norm=norm, aspect="auto")
        step = -(-len(lengths) // 6)
        axes.set_xticks(range(0, len(lengths), step), map(format_length, lengths[::step]))
        step = -(-len(rows) // MAX_LABELLED_CELLS)
        axes.set_yticks(range(0, len(rows), step), rows[::step])
        axes.grid(False)
        for (row, column), value in np.ndenumerate(values) if max(values.shape) <= MAX_LABELLED_CELLS else ():
            if not math.isnan(value):
                colour = "black" if (norm(value) > 0.55) == higher_is_better else "white"
                axes.text(column, row, format_value(metric, value), ha="center", va="center", size=6.5, color=colour)
    bar = panels[0].figure.colorbar(image, ax=panels, label=metric.name, aspect=20)
    if is_loss:
        style.log_axis(bar.ax)


def by_depth(results: ModelResults) -> Figure | None:
    metric = next((metric for metric in results.measured if metric.by_depth), None)
    if metric is None:
        return None
    labels = list(drawn_settings(results))
    depths = next(
        len(c.results[metric.task][0].scores[metric.name][0]) for c in results.cells if metric.task in c.results
    )
    rows = [f"{depth / depths:.0%} to {(depth + 1) / depths:.0%}" for depth in range(depths)]
    figure, panels = style.panels(len(labels), 2.5, 2.4)
    tables = [np.full((depths, len(results.lengths)), math.nan) for _ in labels]
    for axes, label, values in zip(panels, labels, tables, strict=True):
        for length, cell in results.settings[label].items():
            if scores := [result.scores[metric.name] for result in cell.results.get(metric.task, ())]:
                values[:, results.lengths.index(length)] = np.divide(*np.sum(scores, 0))
        axes.set_title(label)
        axes.tick_params(labelleft=panels.index(axes) % style.MAX_COLUMNS == 0)
    heat_maps(panels, tables, results.lengths, rows, metric)
    figure.supxlabel("length (tokens)", fontsize=9)
    figure.supylabel("depth (0% is the input's start)", fontsize=9)
    figure.suptitle(f"{results.model}: {metric.name} by depth")
    return figure


def by_base(results: ModelResults) -> Figure | None:
    families: dict[str, dict[tuple[float, int], Cell]] = {}
    for cell in results.cells:
        family = f"{cell.method} x{format_number(cell.factor)}" if cell.fixed_factor else cell.method
        families.setdefault(family, {})[cell.base, cell.length] = cell
    bases = sorted({cell.base for cell in results.cells})
    swept = {name: cells for name, cells in families.items() if len({base for base, _ in cells}) > 1}
    metrics = results.judged
    if not swept or not metrics:
        return None
    names = list(swept)[: 2 * style.MAX_COLUMNS]
    figure = Figure((2.6 * len(names) + 1.6, (0.3 * min(len(bases), 12) + 0.9) * len(metrics) + 0.7))
    for panels, metric in zip(figure.subplots(len(metrics), len(names), squeeze=False), metrics, strict=True):
        rows = ([[swept[name].get((base, n)) for n in results.lengths] for base in bases] for name in names)
        tables = [np.array([_estimates(results, metric, row)[0] for row in table]) for table in rows]
        heat_maps(list(panels), tables, results.lengths, list(map(format_number, bases)), metric)
        for axes, name in zip(panels, names, strict=True):
            axes.set_title(name)
        panels[0].set_ylabel("base")
    figure.supxlabel("length (tokens)", fontsize=9)
    figure.suptitle(f"{results.model}: base against length")
    return figure
