"""Scores against distance for random queries and keys, with no model."""

from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from ropebench.errors import UsageError
from ropebench.options import format_length, format_number, parse_length
from ropebench.report import encoding_plots, style
from ropebench.rope import decay
from ropebench.rope.catalog import format_method
from ropebench.rope.encoding import Encoding
from ropebench.rope.geometry import Geometry
from ropebench.rope.settings import Setting
from ropebench.tables import Section

DEFAULT_HEAD_DIM, MAX_HEAD_DIM = 128, 1024
DEFAULT_BASE, DEFAULT_TRAINED_LENGTH = 1e4, 4096
DEFAULT_CORRELATION = 0.5
POINTS = 512
# The table gives RoFormer's bound at these distances.
SHOWN_DISTANCES = (0, 10, 100, 250)

Picture = tuple[pd.DataFrame, Section, Callable[[], Figure]]


def make_geometry(head_dim: int | None, trained_length: str | int | None) -> Geometry:
    if head_dim is not None and head_dim > MAX_HEAD_DIM:
        raise UsageError(f"--head-dim must be at most {MAX_HEAD_DIM}, not {head_dim}.")
    trained = parse_length(DEFAULT_TRAINED_LENGTH if trained_length is None else trained_length, "--trained-length")
    return Geometry(DEFAULT_HEAD_DIM if head_dim is None else head_dim, DEFAULT_BASE, trained)


def picture(geometry: Geometry, settings: list[Setting], length: int, correlation: float | None) -> Picture:
    correlation = DEFAULT_CORRELATION if correlation is None else correlation
    if not -1 <= correlation <= 1 or length < 2:
        raise UsageError("--correlation must be from -1 to 1, and --length 2 or more.")
    encodings = {s: s.method.encode(s.rebased(geometry), length, s.factor) for s in settings}
    rows = [_row(setting, setting.rebased(geometry), encoding) for setting, encoding in encodings.items()]
    title = f"{geometry.rotary_dim} rotary dimensions, trained at {format_length(geometry.trained_length)}"
    title += f", encoded for {format_length(length)}"
    notes = [
        "The critical dimension counts the dimensions that complete a turn in training. The others meet unseen angles "
        "past the trained length, unless they are slowed.",
        *(_safe_base(geometry, size) for size in sorted({geometry.trained_length, length})),
    ]
    curves = pd.concat([_curves(s.label, encoding, length, correlation) for s, encoding in encodings.items()])
    looks = style.setting_looks({setting.label: format_method(setting.method) for setting in settings})
    drawn = [(encoding, looks[setting.label]) for setting, encoding in encodings.items()]
    draw = partial(_figure, drawn, geometry, length, correlation, title)
    return curves.reset_index(drop=True), Section(title, [pd.DataFrame(rows), *notes]), draw


def _row(setting: Setting, geometry: Geometry, encoding: Encoding) -> dict[str, object]:
    bounds = decay.roformer_bound(encoding, np.array(SHOWN_DISTANCES, dtype=float))
    row: dict[str, object] = {"setting": setting.label, "base": format_number(geometry.base)}
    row["critical dimension"] = str(decay.critical_dimension(geometry))
    row["longest wavelength"] = f"{decay.wavelengths(encoding).max():,.0f}"
    return row | {f"bound at {distance}": f"{x:.4f}" for distance, x in zip(SHOWN_DISTANCES, bounds, strict=True)}


def _safe_base(geometry: Geometry, length: int) -> str:
    text = f"Smallest safe base for {format_length(length)}:"
    if length > decay.MAX_LENGTH:
        return f"{text} not computed above {format_length(decay.MAX_LENGTH)}."
    if (base := decay.smallest_safe_base(geometry.rotary_dim, length)) is None:
        return f"{text} none below 1e{decay.MAX_EXPONENT}."
    return f"{text} {format_number(base)}. A larger one is not always safe."


def _curves(label: str, encoding: Encoding, length: int, correlation: float) -> pd.DataFrame:
    distances = np.unique(np.append(np.geomspace(1, length - 1, POINTS).round(), SHOWN_DISTANCES))
    columns = {"roformer_bound": decay.roformer_bound(encoding, distances)}
    for name, value in (("independent", 0.0), ("correlated", correlation)):
        columns[f"{name}_mean"], columns[f"{name}_spread"] = decay.score_moments(encoding, distances, value)
    table = pd.DataFrame(columns | {"x": distances.astype(int)}).melt("x", var_name="quantity")
    wavelengths = pd.DataFrame({"quantity": "wavelength", "value": decay.wavelengths(encoding)}).reset_index(names="x")
    return pd.concat([table, wavelengths]).assign(setting=label)[["setting", "quantity", "x", "value"]]


def _figure(drawn: encoding_plots.Drawn, geometry: Geometry, length: int, correlation: float, title: str) -> Figure:
    figure = Figure((9.6, 6.0))
    # Fixed margins: a layout engine would take as long as all the rest of the command.
    figure.set_layout_engine("none")
    margins = {"left": 0.07, "right": 0.8, "top": 0.9, "bottom": 0.08, "wspace": 0.3, "hspace": 0.35}
    (bound, wavelength), (independent, correlated) = figure.subplots(2, 2, gridspec_kw=margins)
    encoding_plots.draw_wavelengths(wavelength, drawn, geometry)
    encoding_plots.draw_against_distance(bound, drawn, geometry, length, decay.roformer_bound, "RoFormer's bound")
    correlated.sharey(independent)
    for axes, value, label in (
        (independent, 0.0, "independent"),
        (correlated, correlation, f"correlation {correlation:g}"),
    ):
        moments = partial(decay.score_moments, correlation=value)
        encoding_plots.draw_against_distance(axes, drawn, geometry, length, moments, f"q·k, {label} (mean ± s.d.)")
    figure.legend(*wavelength.get_legend_handles_labels(), loc="center right", fontsize=8)
    figure.suptitle(title)
    return figure
