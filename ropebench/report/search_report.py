"""What a search found, as a plot."""

from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ropebench.options import format_length
from ropebench.report import style
from ropebench.results.records import SearchRecord, TrailPoint


def draw_trails(axes: Axes, trails: Mapping[str, list[TrailPoint]], cost: str, lowest: bool = True) -> None:
    """The lowest loss so far, or each loss, against `passes` or `seconds`."""
    for number, (label, trail) in enumerate(trails.items()):
        losses = np.array([step.loss for step in trail])
        shown = np.minimum.accumulate(losses) if lowest else losses
        look = style.look((7, 4, 2)[number % 3])
        axes.plot([getattr(step, cost) for step in trail], shown, drawstyle="steps-post", label=label, **look)
    axes.set_xlabel("forward passes (a gradient counts as 4)" if cost == "passes" else "seconds")


def progress_plot(record: SearchRecord) -> Figure:
    figure = Figure((9.2, 3.4))
    progress, factors = figure.subplots(1, 2)
    draw_trails(progress, {record.strategy: record.trail}, "passes")
    progress.set_ylabel("best text + needle loss (validation set)")
    for (name, table), index in zip(record.tables.items(), (1, 7), strict=True):
        label = f"{record.start if name == 'start' else 'searched'}, attention factor {table['attention_factor']:.3f}"
        factors.plot(table["long_factor"], label=label, **style.look(index))
    factors.set(xlabel="pair (0 is the fastest)", ylabel="times slower than in training")
    style.log_axis(factors)
    figure.legend(*factors.get_legend_handles_labels(), loc="outside lower right", ncols=2, fontsize=8)
    seconds = record.trail[-1].seconds
    figure.suptitle(f"{record.model} at {format_length(record.length)}: {record.strategy}, {seconds:,.0f} s")
    return figure
