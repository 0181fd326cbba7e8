"""What attention really does against distance and position, from a sample of a model's queries."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter
from torch import Tensor

from ropebench.analysis.theory import Picture
from ropebench.data.samples import Sample
from ropebench.errors import UsageError
from ropebench.evaluation.prepare import Prepared
from ropebench.kernels import dispatch
from ropebench.kernels.attention_pytorch import sampled_logits
from ropebench.kernels.inputs import AttentionInputs
from ropebench.models.backend import window
from ropebench.models.local import LocalBackend
from ropebench.options import format_length
from ropebench.report import style
from ropebench.rope.catalog import format_method
from ropebench.rope.encoding import Encoding
from ropebench.rope.settings import Setting
from ropebench.tables import Section
from ropebench.terminal import progress

MIN_LENGTH = 64
POSITION_BINS, QUERIES_PER_BIN, LOSSES_PER_BIN = 32, 8, 256
# Against distance, only queries from this last share of the input count, so that all see nearly the same distances.
LATE_SHARE = 1 / 8


class _Tally:
    """Sums and counts, for each (layer, quantity), in bins of distance or position."""

    def __init__(self, length: int) -> None:
        self.length, self.layer = length, 0
        self.sums: dict[tuple[int, str], Tensor] = {}

    def spread(self, per_bin: int) -> Tensor:
        """Evenly spaced positions that have a token before and after them."""
        return torch.linspace(1, self.length - 2, min(per_bin * POSITION_BINS, self.length - 2)).round().long()

    def add(self, layer: int, quantity: str, bins: Tensor, sums: Tensor, counts: Tensor) -> None:
        table = self.sums.setdefault((layer, quantity), torch.zeros(2, POSITION_BINS, dtype=torch.float64))
        table += torch.stack([torch.bincount(bins, part.double(), POSITION_BINS).cpu() for part in (sums, counts)])

    def by_position(self, layer: int, quantity: str, positions: Tensor, values: Tensor) -> None:
        self.add(layer, quantity, positions * POSITION_BINS // self.length, values, torch.ones_like(values))

    def observe(self, problem: AttentionInputs) -> None:
        self.layer += 1
        for logits, distances in sampled_logits(problem, self.spread(QUERIES_PER_BIN)):
            weights, positions = logits.softmax(-1), distances[:, 0]
            self.by_position(self.layer, "entropy", positions, torch.special.entr(weights).sum(-1).mean(0))
            seen = (positions >= (1 - LATE_SHARE) * self.length)[:, None] & (logits[0] > -torch.inf)
            # Bin 0 is distance 0, and bin n runs from 2^(n - 1) to just below 2^n.
            octaves = torch.frexp(distances[seen].double()).exponent.long()
            # A constant added to a query's logits changes nothing, so each is given relative to its own token's.
            own = logits.gather(2, positions.expand(len(logits), -1)[..., None])
            self.add(self.layer, "logit", octaves, (logits - own).mean(0)[seen], torch.ones_like(octaves))
            self.add(self.layer, "mass", octaves, weights.mean(0)[seen], torch.zeros_like(octaves))
            self.sums[self.layer, "mass"][1] += int(seen.any(1).sum())

    def rows(self) -> list[tuple[int, str, int, float]]:
        """(layer, quantity, x, value). x is where a bin of distance starts, or the middle of one of position."""
        distances = [0, *(1 << n for n in range((self.length - 2).bit_length()))]
        positions = [(2 * n + 1) * self.length // (2 * POSITION_BINS) for n in range(POSITION_BINS)]
        return [
            (layer, quantity, x, total / count)
            for (layer, quantity), table in self.sums.items()
            for x, (total, count) in zip(
                distances if quantity in ("logit", "mass") else positions, table.T.tolist(), strict=False
            )
            if count
        ]


def measure(backend: LocalBackend, encoding: Encoding, samples: list[Sample]) -> pd.DataFrame:
    """Layers count from 1. The loss belongs to no layer, and has the number 0."""
    tally = _Tally(len(samples[0].tokens))
    scored = tally.spread(LOSSES_PER_BIN)
    for sample in samples:
        tally.layer = 0
        with dispatch.observing(tally.observe):
            losses, _ = backend.score(window(sample.tokens, tally.length, backend.model.bos), scored.numpy(), encoding)
        tally.by_position(0, "loss", scored, losses)
    return pd.DataFrame(tally.rows(), columns=["layer", "quantity", "x", "value"])


def picture(prepared: Prepared, settings: list[Setting], length: int, count: int) -> Picture:
    model, text = prepared.backend.model, prepared.corpus
    if model.tables_only:
        raise UsageError(f"The attention of {model.name} cannot be observed, since it {model.config.attention_reason}.")
    if length < MIN_LENGTH:
        raise UsageError(f"With --model, --length must be {MIN_LENGTH} or more.")
    skipped = [f"{s.label}: {status}." for s in settings if (status := s.unsupported_reason(model, length))]
    if not (settings := [setting for setting in settings if not setting.unsupported_reason(model, length)]):
        raise UsageError(f"{model.name} can run none of these at {format_length(length)}. {' '.join(skipped)}")
    samples, tables = prepared.sampler(length, count)(count), []
    with progress(len(settings)) as advance:
        for setting in settings:
            tables.append(
                measure(prepared.backend, setting.encoding(model, length), samples).assign(setting=setting.label)
            )
            advance(1, setting.label)
    curves = pd.concat(tables, ignore_index=True)[["setting", "layer", "quantity", "x", "value"]]
    trained, title = model.geometry.trained_length, f"{model.name} on {text.name} at {format_length(length)}"
    note = (
        f"Samples: {len(samples)}. Loss and entropy are in nats, over all layers: within the trained length, and "
        "in the input's last eighth. Far mass is the share of those last queries' attention from the octave of "
        "distance that holds the trained length on."
    )
    looks = style.setting_looks({setting.label: format_method(setting.method) for setting in settings})
    section = Section(title, [_overview(curves, trained, length), note, *skipped])
    return curves, section, partial(draw, curves, looks, trained, title)


def _overview(curves: pd.DataFrame, trained: int, length: int) -> pd.DataFrame:
    rows = []
    for setting, its in curves.groupby("setting", sort=False):
        row = {"setting": setting}
        for quantity in ("loss", "entropy"):
            x, values = its[its.quantity == quantity][["x", "value"]].to_numpy().T
            early, late = values[x <= max(trained, x.min())], values[x >= (1 - LATE_SHARE) * length]
            row |= {f"early {quantity}": f"{np.mean(early):.2f}", f"late {quantity}": f"{np.mean(late):.2f}"}
        far = its[(its.quantity == "mass") & (2 * its.x > trained)]
        rows.append(row | {"far mass": f"{far.value.sum() / its.layer.max():.2f}"})
    return pd.DataFrame(rows)


MAX_LAYERS = 6
LABELS = {
    "logit": "mean logit minus own token's",
    "mass": "attention mass per octave",
    "entropy": "attention entropy (nats)",
    "loss": "loss (nats)",
}


def draw(curves: pd.DataFrame, looks: dict[str, dict[str, Any]], trained: int, title: str) -> Figure:
    """A column for each of a few evenly spaced layers, and the loss beneath them."""
    layers = np.unique(np.linspace(1, curves.layer.max(), MAX_LAYERS).round().astype(int))
    figure = Figure((2.5 * max(2, len(layers)) + 1.8, 9.0))
    names = [[f"{quantity} {layer}" for layer in layers] for quantity in LABELS if quantity != "loss"]
    mosaic: Any = [*names, ["loss 0"] * len(layers)]
    for name, axes in figure.subplot_mosaic(mosaic).items():
        quantity, layer = str(name).split()
        _panel(axes, curves[(curves.quantity == quantity) & (curves.layer == int(layer))], quantity, looks, trained)
        if int(layer) <= 1:
            axes.set_ylabel(LABELS[quantity])
        if quantity == "logit":
            axes.set_title(f"layer {layer}", pad=12)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center", fontsize=8)
    figure.suptitle(title)
    return figure


def _panel(axes: Axes, rows: pd.DataFrame, quantity: str, looks: dict[str, dict[str, Any]], trained: int) -> None:
    by_distance = quantity in ("logit", "mass")
    for setting, its in rows[rows.x > 0].groupby("setting", sort=False):
        # An octave is drawn at its middle.
        axes.plot(its.x * (2**0.5 if by_distance else 1), its.value, markersize=2.5, **looks[setting])
    axes.set_xlabel("distance" if by_distance else "position")
    if by_distance:
        axes.set_xscale("log")
        style.plain_numbers(axes.xaxis)
    else:
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.0f}"))
        axes.locator_params("x", nbins=4)
    style.mark(axes, trained, "trained length")
