"""Plots of the encodings themselves, at the longest length of a run."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from ropebench.options import format_length
from ropebench.report import style
from ropebench.report.grid import Grid
from ropebench.report.sweep_plots import drawn_settings
from ropebench.rope import decay
from ropebench.rope.encoding import Encoding
from ropebench.runs import CROP

BINS, POINTS_PER_BIN = 30, 128


def _encodings(grid: Grid) -> Iterator[tuple[Encoding, dict[str, Any]]]:
    for number, (label, look) in enumerate(drawn_settings(grid).items()):
        if label != CROP and (cell := grid.settings[label].get(grid.lengths[-1])):
            # Staggered markers show a line that lies under another.
            yield Encoding.from_dict(cell.encoding), look | {"markevery": (0.04 * (number % 5), 0.2)}


def _figure(grid: Grid, title: str) -> Figure:
    figure = Figure((9.2, 3.4))
    figure.subplots(1, 2)
    figure.suptitle(f"{grid.model}: {title}, as encoded for {format_length(grid.lengths[-1])}")
    return figure


def decay_curves(grid: Grid) -> Figure:
    figure = _figure(grid, "scores against distance")
    bound, score = figure.axes
    # The curves oscillate faster than a page can show, so each point is the mean of a narrow band of distances.
    distances = np.geomspace(1, grid.lengths[-1], BINS * POINTS_PER_BIN)
    x = distances.reshape(BINS, -1).mean(1)
    for encoding, look in _encodings(grid):
        for axes, curve in ((bound, decay.roformer_bound), (score, decay.aligned_score)):
            axes.plot(x, curve(encoding, distances).reshape(BINS, -1).mean(1), **look)
    spread = grid.geometry.rotary_dim**-0.5
    score.axhspan(-spread, spread, color="0.88", zorder=0, label="independent q, k:\nmean 0, ± 1 s.d.")
    for axes, label in ((bound, "RoFormer's bound"), (score, "mean score for k = q (1 at distance 0)")):
        axes.set(xscale="log", xlabel="distance (tokens; local means)", ylabel=label)
        style.plain_numbers(axes.xaxis)
        style.mark(axes, grid.geometry.trained_length, "trained length")
    figure.legend(*score.get_legend_handles_labels(), loc="outside right center", fontsize=8)
    return figure


def spectrum(grid: Grid) -> Figure:
    figure = _figure(grid, "frequency spectrum")
    wavelength, slowdown = figure.axes
    geometry = grid.geometry
    for encoding, look in _encodings(grid):
        frequencies = np.array(encoding.frequencies)
        wavelength.plot(math.tau / frequencies, **look)
        slowdown.plot(geometry.frequencies / frequencies, **look)
    wavelength.axhline(geometry.trained_length, color="0.4", linestyle=":", linewidth=1, label="trained length")
    wavelength.set_ylabel("wavelength (tokens)")
    style.log_axis(wavelength)
    slowdown.set_ylabel("times slower than in training")
    style.log_axis(slowdown)
    style.mark(slowdown, min(max(geometry.pair_with_turns(1), 0), len(geometry.pairs)), "one turn in training")
    for axes in figure.axes:
        axes.set_xlabel("pair (0 is the fastest)")
    figure.legend(*wavelength.get_legend_handles_labels(), loc="outside right center", fontsize=8)
    return figure
