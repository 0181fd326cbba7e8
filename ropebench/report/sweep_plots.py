"""Plots of what a sweep measured. Each function returns None if the run has nothing for it."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure

from ropebench.options import format_length, format_number
from ropebench.report import style
from ropebench.results.model_results import ModelResults
from ropebench.results.records import CROP, PUBLISHED, Cell, Metric
from ropebench.results.statistics import Estimate, format_value, relative_change
from ropebench.results.verdict import Verdict
from ropebench.rope.geometry import Floats

MAX_SETTINGS = 18
MAX_LABELLED_CELLS, MAX_PANELS_IN_A_ROW, MAX_DEPTHS = 10, 3, 8
MAX_PERPLEXITY = 1e30
AXIS_NOTES = {"perplexity": " (lower is better)", "gain": " (nats per token, paired)"}


def drawn_settings(results: ModelResults) -> dict[str, dict[str, Any]]:
    """The settings to draw, each with its look. Of too many: the controls, and the best at the longest length."""
    labels = list(results.settings)
    if len(labels) > MAX_SETTINGS:
        ranked = Verdict(results).rank(results.at(results.lengths[-1]))
        best = [PUBLISHED, CROP, *(cell.setting for cell in ranked), *labels]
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


def against_length(results: ModelResults, metrics: list[Metric]) -> Figure | None:
    """The metrics' own values."""

    def finish(axes: Axes, metric: Metric) -> None:
        dress(axes, metric, results.lengths, results.info.geometry.trained_length)

    title = f"{results.model}: {results.samples} samples, 95% intervals"
    return _lines(results, metrics, title, partial(_estimates, results), finish)


def differences(results: ModelResults) -> Figure | None:
    """What the verdict judges: each paired difference from the reference, with its interval and its margin."""
    verdict, reference = Verdict(results), results.reference
    if reference is None:
        return None

    def shown(metric: Metric, difference: float) -> float:
        return 100 * relative_change(difference) if metric.kind == "perplexity" else difference

    def changes(metric: Metric, cells: list[Cell | None]) -> Floats:
        found = (verdict.check(metric, c, reference).change if c and metric.task in c.results else "" for c in cells)
        return as_table(e if isinstance(e, str) else Estimate(*(shown(metric, x) for x in e)) for e in found)

    def finish(axes: Axes, metric: Metric) -> None:
        trained, margin = results.info.geometry.trained_length, verdict.check(metric, reference, reference).margin
        style.length_axis(axes, [*results.lengths, trained])
        style.mark(axes, trained, "trained length")
        if metric in verdict.metrics:
            axes.axhline(shown(metric, margin), color="0.3", linestyle="--", linewidth=1, label="margin", zorder=1)
        axes.set_ylabel(f"{metric.name}, {'% above' if metric.kind == 'perplexity' else 'minus'} the reference's")
        values = np.concatenate(
            [np.asarray(line.get_ydata(), dtype=float) for line in axes.lines if str(line.get_label())[0] != "_"]
        )
        low, high = np.nanmin(values), np.nanmax(values)
        if metric.kind == "perplexity":
            axes.set_yscale("symlog", linthresh=20, linscale=1.5)
            axes.set_yticks([-50, -20, -10, 0, 10, 20, 50, *(10**power for power in range(2, 7))])
            style.plain_numbers(axes.yaxis)
            axes.set_ylim(min(low, 0) - 10, max(2 * high, 20))  # A wide interval may run off the panel.
        else:
            axes.set_ylim(low - 0.15 * (high - low or 1), high + 0.15 * (high - low or 1))

    title = f"{results.model} against itself at {format_length(reference.length)}, with intervals of 99% or more"
    return _lines(results, [m for m in results.judged if m.task in reference.results], title, changes, finish)


def _lines(
    results: ModelResults,
    metrics: list[Metric],
    title: str,
    values: Callable[[Metric, list[Cell | None]], Floats],
    finish: Callable[[Axes, Metric], None],
) -> Figure | None:
    """A panel for each metric, with a line for each setting."""
    if not metrics:
        return None
    looks, columns = drawn_settings(results), min(len(metrics), MAX_PANELS_IN_A_ROW)
    rows = -(-len(metrics) // columns)
    figure = Figure((3.8 * columns + 0.9 + 0.06 * min(40, max(map(len, looks))), 3.1 * rows + 0.3))
    for place, metric in enumerate(metrics, 1):
        axes = figure.add_subplot(rows, columns, place)
        for number, (label, look) in enumerate(looks.items()):
            cells = results.settings[label]
            value, low, high = values(metric, list(cells.values()))
            # A small sideways shift keeps the settings' intervals from hiding one another.
            x = np.array(list(cells)) * 2 ** ((number - (len(looks) - 1) / 2) * min(0.03, 0.25 / len(looks)))
            axes.plot(x, value, **look)
            axes.vlines(x, low, high, color=look["color"], alpha=0.45, linewidth=1)
        finish(axes, metric)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right center", fontsize=8)
    figure.suptitle(title)
    return figure


def heat_maps(panels: list[Axes], tables: list[Floats], lengths: list[int], rows: list[str], metric: Metric) -> None:
    """A (rows, lengths) table in each panel, on one scale of colours."""
    values = np.array(tables)
    higher_is_better, known = metric.higher_is_better, values[np.isfinite(values)]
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
    groups = next(
        len(c.results[metric.task][0].scores[metric.name][0]) for c in results.cells if metric.task in c.results
    )
    depths = math.gcd(groups, MAX_DEPTHS) if groups > MAX_DEPTHS else groups
    rows = [f"{depth / depths:.0%} to {(depth + 1) / depths:.0%}" for depth in range(depths)]
    figure, panels = style.panels(len(labels), 2.5, 2.4)
    tables = [np.full((depths, len(results.lengths)), math.nan) for _ in labels]
    for axes, label, values in zip(panels, labels, tables, strict=True):
        for length, cell in results.settings[label].items():
            if scores := [result.scores[metric.name] for result in cell.results.get(metric.task, ())]:
                values[:, results.lengths.index(length)] = np.divide(*np.sum(scores, 0).reshape(2, depths, -1).sum(2))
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
