"""Filler of an exact number of tokens, and hiding needles in it."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import repeat

import numpy as np

from ropebench.data.samples import Sample
from ropebench.models.chat import encode_inside
from ropebench.models.model import Model

NOISE = "The tide comes in. The tide goes out. The wind is light. The day is long. Nothing else happens.\n"
SENTENCE_END = re.compile(r"""[.!?]["'\u2019\u201d)]*\s*$""")
OTHER_ENDS = ("\u3002", "\n\n")
# A needle moves at most these many tokens from its depth, to stand between sentences.
MAX_SHIFT = 128


@dataclass(frozen=True)
class Filler:
    tokens: list[int]
    breaks: list[int]
    """The positions between its sentences or lines."""

    def hiding(self, needles: Sequence[list[int]], depths: Iterable[float]) -> list[int]:
        """The tokens, with each needle put in at its depth. Depths rise, from 0 at the start to 1 at the end."""
        breaks, tokens, done = np.array([0, *self.breaks, len(self.tokens)]), [], 0
        for needle, depth in zip(needles, depths, strict=True):
            place = round(depth * len(self.tokens))
            nearest = int(breaks[np.abs(breaks - place).argmin()])
            place = nearest if abs(nearest - place) <= MAX_SHIFT else place
            tokens += self.tokens[done:place] + needle
            done = place
        return tokens + self.tokens[done:]


def spread_depths(rng: np.random.Generator, count: int) -> list[float]:
    """One depth in each of `count` equal parts."""
    return ((np.arange(count) + rng.random(count)) / count).tolist()


def padding(model: Model, size: int) -> list[int]:
    """Noise that ends with a line's end."""
    line = encode_inside(model, NOISE)
    repeated = line * (size // len(line) + 1)
    return repeated[len(repeated) - size :]


def lines(model: Model, source: Iterable[list[int]], size: int) -> Filler:
    """As many whole lines as fit, after the padding that makes up the size."""
    tokens, starts = list[int](), list[int]()
    for line in source:
        if len(tokens) + len(line) > size:
            break
        starts.append(len(tokens))
        tokens += line
    missing = size - len(tokens)
    return Filler(padding(model, missing) + tokens, [missing + start for start in starts])


def noise(model: Model, size: int) -> Filler:
    return lines(model, repeat(encode_inside(model, NOISE)), size)


def prose(model: Model, sample: Sample, size: int) -> Filler:
    """The end of the sample, as in the other tasks."""
    tokens, lead_in = sample.tokens[len(sample.tokens) - size :].tolist(), model.encode("a")
    spelling = {token: model.text_after(lead_in, [token]) for token in set(tokens)}
    pieces, breaks = [spelling[token] for token in tokens], []
    for place in range(2, size):
        before = pieces[place - 2] + pieces[place - 1]
        if before.endswith(OTHER_ENDS) or (pieces[place][:1].isspace() and SENTENCE_END.search(before)):
            breaks.append(place)
    return Filler(tokens, breaks)
