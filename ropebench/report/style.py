"""How every plot looks, and how it is saved."""

import io
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from ropebench.files import write_atomically
from ropebench.options import format_length
from ropebench.results.model_results import method_index
from ropebench.results.records import PICTURE_MARK
from ropebench.rope.catalog import METHODS
from ropebench.terminal import printable

# Okabe and Ito's palette, then Paul Tol's muted one. Markers tell series apart where colour cannot.
COLOURS = (
    *("#000000", "#999999", "#009E73", "#E69F00", "#D55E00", "#56B4E9", "#CC79A7", "#0072B2"),
    *("#999933", "#332288", "#882255", "#117733", "#44AA99", "#AA4499", "#CC6677", "#661100", "#6699CC", "#B8A020"),
)
# For what has no row of its own in the table of methods: plug-ins, extended checkpoints and servers.
OWN_LOOKS = (("#EE3377", "H"), ("#7B2FF7", "+"), ("#66A61E", "1"), ("#8C510A", "2"), ("#00B8D4", "3"), ("#FF7043", "4"))
MARKERS = "oxvs^<>D*hPXp8dvs^"
DASHES = ("-", "--", ":", "-.", (0, (5, 1, 1, 1, 1, 1)), (0, (8, 3)))
MAX_LENGTH_TICKS = 9
MAX_COLUMNS = 4
# The formats of a picture, each with its metadata. A run's pictures say what wrote them.
PLAIN: dict[str, dict[str, Any]] = {"png": {}, "svg": {"Date": None}}
OF_A_RUN: dict[str, dict[str, Any]] = {
    "png": {"Software": PICTURE_MARK},
    "svg": {"Creator": PICTURE_MARK, "Date": None},
    "pdf": {"Creator": PICTURE_MARK, "CreationDate": None},
}


def look(index: int) -> dict[str, Any]:
    return {"color": COLOURS[index % len(COLOURS)], "marker": MARKERS[index % len(MARKERS)]}


def setting_looks(methods: dict[str, str]) -> dict[str, dict[str, Any]]:
    """For each setting's label, given its method: the method's colour and marker, and dashes to tell variants apart."""
    looks, variants, own = {}, Counter[str](), list[str]()
    for label, method in methods.items():
        name = method.partition(":")[0]
        if name in METHODS and METHODS[name].__module__.startswith("ropebench."):
            base = look(method_index(name))
        else:
            own += [] if name in own else [name]
            base = dict(zip(("color", "marker"), OWN_LOOKS[own.index(name) % len(OWN_LOOKS)], strict=True))
        looks[label] = base | {"linestyle": DASHES[variants[name] % len(DASHES)], "label": label}
        variants[name] += 1
    return looks


def paper() -> AbstractContextManager[None]:
    return matplotlib.rc_context(
        {
            "font.size": 9,
            "axes.titlesize": 10,
            "axes.spines.top": False,
            "axes.spines.right": False,
            "axes.grid": True,
            "grid.alpha": 0.25,
            "grid.linewidth": 0.5,
            "lines.linewidth": 1.5,
            "lines.markersize": 4.5,
            "legend.frameon": False,
            "legend.handlelength": 3.2,
            "figure.constrained_layout.use": True,
            "text.parse_math": False,  # A name with dollar signs is not a formula.
            "text.usetex": False,
            "svg.fonttype": "none",
            "svg.hashsalt": "ropebench",
            "pdf.fonttype": 42,  # Publishers refuse Matplotlib's default, Type 3.
        }
    )


def panels(count: int, width: float, height: float) -> tuple[Figure, list[Axes]]:
    columns = min(count, MAX_COLUMNS)
    rows = -(-count // columns)
    figure = Figure((columns * width + 1.6, rows * height + 0.6))
    return figure, [figure.add_subplot(rows, columns, number + 1) for number in range(count)]


def mark(axes: Axes, x: float, label: str) -> None:
    """A dotted vertical line, named above the axes."""
    axes.axvline(x, color="0.4", linestyle=":", linewidth=1)
    axes.text(x, 1.01, label, transform=axes.get_xaxis_transform(), ha="center", va="bottom", fontsize=7, color="0.4")


def length_axis(axes: Axes, lengths: Iterable[int]) -> None:
    ticks = sorted(set(lengths))
    ticks = ticks[:: -(-len(ticks) // MAX_LENGTH_TICKS)]
    axes.set_xscale("log", base=2)
    axes.set_xticks(ticks, [format_length(tick) for tick in ticks])
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_xlabel("length (tokens)")


def log_axis(axes: Axes) -> None:
    """A logarithmic y axis with plain numbers. Call it after drawing."""
    axes.set_yscale("log")
    low, high = axes.get_ylim()
    axes.yaxis.set_major_locator(
        MaxNLocator(5) if high < 4 * low else LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,))
    )
    plain_numbers(axes.yaxis)


def plain_numbers(axis: Axis) -> None:
    """Matplotlib would label a logarithmic axis with formulas, which are switched off."""
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}".replace("e+0", "e").replace("e+", "e")))
    axis.set_minor_formatter(NullFormatter())


def save(figure: Figure, stem: Path, formats: Mapping[str, Mapping[str, Any]] = PLAIN) -> list[Path]:
    for text in (
        *figure.texts,
        *(text for legend in figure.legends for text in legend.texts),
        *(a.title for a in figure.axes),
    ):
        text.set_text(printable(text.get_text()))  # SVG cannot hold control characters.
    paths = [stem.with_name(f"{stem.name}.{kind}") for kind in formats]
    for path in paths:
        buffer = io.BytesIO()
        figure.savefig(buffer, format=path.suffix[1:], dpi=200, metadata=dict(formats[path.suffix[1:]]))
        figure.set_layout_engine("none")  # Laid out once is enough.
        write_atomically(path, buffer.getvalue())
    return paths
