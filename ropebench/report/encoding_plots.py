"""Plots of the encodings themselves. A run's are those at its longest length."""

from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ropebench.options import format_length
from ropebench.report import style
from ropebench.report.sweep_plots import drawn_settings
from ropebench.results.model_results import ModelResults
from ropebench.results.records import CROP
from ropebench.rope import decay
from ropebench.rope.encoding import Encoding
from ropebench.rope.geometry import Floats, Geometry

BINS, POINTS_PER_BIN = 30, 128

Drawn = list[tuple[Encoding, dict[str, Any]]]


def _staggered(drawn: Drawn) -> Drawn:
    """Staggered markers show a line that lies under another."""
    return [(encoding, look | {"markevery": (0.04 * (n % 5), 0.2)}) for n, (encoding, look) in enumerate(drawn)]


def draw_against_distance(
    axes: Axes,
    drawn: Drawn,
    geometry: Geometry,
    length: int,
    curve: Callable[[Encoding, Floats], Floats | tuple[Floats, Floats]],
    label: str,
) -> None:
    """`curve` gives values, or means and spreads."""
    # The curves oscillate faster than a page can show, so each point is the mean of a narrow band of distances.
    distances = np.geomspace(1, length, BINS * POINTS_PER_BIN)
    x = distances.reshape(BINS, -1).mean(1)
    for encoding, look in _staggered(drawn):
        mean, *spread = np.reshape(curve(encoding, distances), (-1, BINS, POINTS_PER_BIN)).mean(2)
        axes.plot(x, mean, **look)
        if spread:
            axes.fill_between(x, mean - spread[0], mean + spread[0], color=look["color"], alpha=0.1, linewidth=0)
    axes.set(xscale="log", xlabel="distance (tokens; local means)", ylabel=label)
    axes.minorticks_off()
    style.plain_numbers(axes.xaxis)
    style.mark(axes, geometry.trained_length, "trained length")


def draw_wavelengths(axes: Axes, drawn: Drawn, geometry: Geometry) -> None:
    for encoding, look in _staggered(drawn):
        axes.plot(decay.wavelengths(encoding), **look)
    axes.axhline(geometry.trained_length, color="0.4", linestyle=":", linewidth=1, label="trained length")
    axes.set(xlabel="pair (0 is the fastest)", ylabel="wavelength (tokens)")
    style.log_axis(axes)
    axes.minorticks_off()


def _start(results: ModelResults, title: str) -> tuple[Figure, Drawn]:
    cells = (
        (results.settings[label].get(results.lengths[-1]), look) for label, look in drawn_settings(results).items()
    )
    drawn = [(cell.encoding, look) for cell, look in cells if cell and cell.setting != CROP]
    figure = Figure((9.2, 3.4))
    figure.subplots(1, 2)
    figure.suptitle(f"{results.model}: {title}, as encoded for {format_length(results.lengths[-1])}")
    return figure, [(encoding, look) for encoding, look in drawn if any(encoding.frequencies)]


def decay_curves(results: ModelResults) -> Figure | None:
    figure, drawn = _start(results, "scores against distance")
    bound, score = figure.axes
    draw_against_distance(
        bound, drawn, results.info.geometry, results.lengths[-1], decay.roformer_bound, "RoFormer's bound"
    )
    label = "mean score for k = q (1 at distance 0)"
    draw_against_distance(score, drawn, results.info.geometry, results.lengths[-1], decay.aligned_score, label)
    spread = results.info.geometry.rotary_dim**-0.5
    score.axhspan(-spread, spread, color="0.88", zorder=0, label="independent q, k:\nmean 0, ± 1 s.d.")
    figure.legend(*score.get_legend_handles_labels(), loc="outside right center", fontsize=8)
    return figure if drawn else None


def spectrum(results: ModelResults) -> Figure | None:
    figure, drawn = _start(results, "frequency spectrum")
    wavelength, slowdown = figure.axes
    geometry = results.info.geometry
    draw_wavelengths(wavelength, drawn, geometry)
    for encoding, look in _staggered(drawn):
        slowdown.plot(decay.wavelengths(encoding) * geometry.frequencies / (2 * np.pi), **look)
    slowdown.set(xlabel="pair (0 is the fastest)", ylabel="times slower than plain RoPE")
    style.log_axis(slowdown)
    style.mark(slowdown, min(max(geometry.pair_with_turns(1), 0), len(geometry.pairs)), "one turn in training")
    figure.legend(*wavelength.get_legend_handles_labels(), loc="outside right center", fontsize=8)
    return figure if drawn else None
