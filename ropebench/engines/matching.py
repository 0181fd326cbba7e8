"""Which setting a server's losses belong to.

Means say little: two settings can agree in the mean and differ by several nats in single tokens. So a gap here is the
root mean square of the tokens' differences. Rounding and quantization also open a gap, but one that is unrelated to
any change of setting, while a wrong factor moves the same tokens that other factors move.
docs/serving.md has the measurements behind these limits.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.stats import spearmanr

from ropebench.rope.geometry import Floats

# For each length of input, the losses of its last tokens. NaN stands where a server gave none.
Losses = dict[int, Floats]

# The largest gaps, in nats, that are put down to 16-bit arithmetic, to 8-bit weights and to fewer bits.
ROUNDING_GAP, EIGHT_BIT_GAP, LOW_BIT_GAP = 0.06, 0.15, 1.0
# Below this a gap is float32's or the stored digits', and two settings count as one.
NO_GAP = 0.002
# Another setting fits better if its gap is at most this share of the chosen one's.
BETTER_FIT = 0.6
# The rank correlation with another setting's effect that quantization may have, and how many standard errors more
# it takes to call the server's setting wrong.
UNRELATED, STANDARD_ERRORS = 0.2, 3.5
# From this correlation on, a server does not pass as a quantized copy.
SUSPICIOUS = 0.35
# To put a gap down to quantization, this many other settings must have been ruled out.
MIN_NEIGHBOURS = 3
MIN_TOKENS = 32


@dataclass(frozen=True)
class Neighbour:
    """Another setting, on the tokens that it, the chosen one and the server have all scored."""

    name: str
    residual: Floats
    """The server's losses minus the chosen setting's."""
    effect: Floats
    """This setting's losses minus the chosen setting's."""

    @property
    def gap(self) -> float:
        return rms(self.residual - self.effect)

    @property
    def relative_gap(self) -> float:
        return self.gap / max(rms(self.residual), NO_GAP)

    @property
    def correlation(self) -> float:
        return abs(spearmanr(self.residual, self.effect)[0]) if np.ptp(self.residual) and np.ptp(self.effect) else 0

    @property
    def is_related(self) -> bool:
        """Whether the server surely differs in the way that this setting does, if not by as much."""
        is_large = rms(self.residual) > ROUNDING_GAP / 2 and rms(self.effect) > ROUNDING_GAP
        return is_large and self.correlation > UNRELATED + STANDARD_ERRORS / len(self.effect) ** 0.5

    @property
    def is_ruled_out(self) -> bool:
        """Whether the server stands less than halfway from the chosen setting to this, by three standard errors."""
        size = self.effect @ self.effect
        share = self.residual @ self.effect / size
        return share + 3 * np.linalg.norm(self.effect * (self.residual - share * self.effect)) / size < 0.5


@dataclass(frozen=True)
class Match:
    kind: Literal["same", "quantized", "other", "nearer", "unknown", "undecided"]
    """`other` is the named setting itself, `nearer` something like it, and `unknown` no setting at hand."""
    gap: float
    rise: float
    """Of the mean loss."""
    tokens: int
    neighbour: Neighbour | None = None


def rms(values: Floats) -> float:
    return float(np.sqrt(np.mean(np.square(values))))


def match(served: Losses, chosen: Losses, others: dict[str, Losses], allowed_gap: float) -> Match:
    """`allowed_gap` is what the server's precision can explain."""
    ours, expected = _aligned(served, chosen)
    if len(ours) < MIN_TOKENS:
        return Match("undecided", np.nan, np.nan, len(ours))
    found = rms(ours - expected), float(np.mean(ours - expected)), len(ours)
    neighbours = _neighbours(served, chosen, others)
    fitting = [each for each in neighbours if each.relative_gap <= BETTER_FIT and rms(each.residual) > 5 * NO_GAP]
    if best := min(fitting, key=lambda each: each.relative_gap, default=None):
        return Match("other" if best.gap <= allowed_gap else "nearer", *found, best)
    if any(each.is_related for each in neighbours):
        return Match("unknown", *found)
    if found[0] <= ROUNDING_GAP:
        return Match("same", *found)
    if found[0] > allowed_gap or len(neighbours) < MIN_NEIGHBOURS:
        return Match("undecided", *found)
    doubt = next((each for each in neighbours if each.correlation >= SUSPICIOUS or not each.is_ruled_out), None)
    return Match("undecided" if doubt else "quantized", *found, doubt)


def _neighbours(served: Losses, chosen: Losses, others: dict[str, Losses]) -> list[Neighbour]:
    """Those that differ from the chosen setting, and from one another."""
    found: dict[bytes, Neighbour] = {}
    for name, losses in others.items():
        ours, expected, theirs = _aligned(served, chosen, losses)
        if len(ours) >= MIN_TOKENS and rms(theirs - expected) > NO_GAP:
            found.setdefault(theirs.tobytes(), Neighbour(name, ours - expected, theirs - expected))
    return list(found.values())


def _aligned(*settings: Losses) -> Floats:
    """A row for each, over the tokens that all have."""
    parts = [np.empty((len(settings), 0))]
    for length in sorted(set.intersection(*map(set, settings))):
        count = min(len(losses[length]) for losses in settings)
        parts.append(np.array([losses[length][-count:] for losses in settings]))
    table = np.hstack(parts)
    return table[:, ~np.isnan(table).any(axis=0)]
