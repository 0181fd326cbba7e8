"""Short inputs that stand in for long ones.

Pieces of a long input keep their true positions, as in PoSE (Zhu et al. 2024). That shows a model every distance, but
not the crowd of keys that a long input puts into each softmax. So each kept key is weighted for those dropped.
"""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from ropebench.models.model import Tokens

SIZE, MIN_SIZE = 1024, 128
# A far piece is an eighth of the input, and the last piece is the rest.
FAR_PIECES, PIECES_IN_INPUT = 5, 8
# Attention rests on the first tokens whatever the length, so they stand for no others.
SINK_TOKENS = 4
RUNS_PER_PIECE = 2
# At the full size. Smaller inputs get shorter runs.
SHORTEST_RUN, LONGEST_RUN = 8, 17
PHRASE_SHARE = 0.3
# A quarter of the input is scored, and none of the first quarter of a far piece's length after a gap.
SCORED_SHARE = UNSCORED_LEAD = 0.25
GAPLESS_SHARE = 0.25
# Of the inputs with gaps, this share is cut from a shorter span, of at least that share of the length.
SHORTER_SPAN_SHARE, SHORTEST_SPAN = 0.4, 0.3


@dataclass(frozen=True)
class ShortInput:
    tokens: Tokens
    positions: Tokens
    """Where each token stands in the long input."""
    planted: NDArray[np.bool_]
    """The tokens that were written into the text, and so stand only for themselves."""
    text_rows: Tokens
    repeat_rows: Tokens
    """The indexes whose predictions are scored, in the text and in the repeats of the planted runs."""

    def attention_bias(self) -> NDArray[np.float32]:
        """(queries, keys), to add to the attention logits: the causal mask, and the logarithm of each key's weight.

        For a query, the text that is kept before its own piece shares the weight of all that was dropped before it.
        """
        size, is_text = len(self.tokens), ~self.planted & (self.positions >= SINK_TOKENS)
        bias = np.triu(np.full((size, size), -np.inf, dtype=np.float32), 1)
        for start, stop in pairwise([*np.flatnonzero(np.diff(self.positions) > 1) + 1, size]):
            dropped, kept = self.positions[start] - start, max(1, np.count_nonzero(is_text[:start]))
            bias[start:stop, :start] = is_text[:start] * np.float32(math.log1p(dropped / kept))
        return bias


def draw_span(rng: np.random.Generator, size: int, length: int) -> int:
    """The length of the long input that a step's short one stands for."""
    if rng.random() < GAPLESS_SHARE:
        return size
    shorter = rng.random() < SHORTER_SPAN_SHARE
    return max(size, round(length * rng.uniform(SHORTEST_SPAN, 1))) if shorter else length


def draw_short_input(
    rng: np.random.Generator, text: NDArray[np.integer], size: int, span: int, bos: int | None
) -> ShortInput:
    """`size` tokens from a random `span` of the text. Each far piece holds runs that the input's end repeats."""
    piece = size // PIECES_IN_INPUT
    starts = piece * np.arange(FAR_PIECES + 1)
    dropped_before = np.array([0, *np.sort(rng.integers(span - size + 1, size=FAR_PIECES - 1)), span - size])
    piece_of = np.minimum(np.arange(size) // piece, FAR_PIECES)
    positions = np.arange(size) + dropped_before[piece_of]
    tokens = text[rng.integers(len(text) - span + 1) + positions].astype(np.int64)
    if bos is not None:
        tokens[0] = bos

    planted, runs = np.zeros(size, dtype=bool), []
    slot = (piece - SINK_TOKENS) // RUNS_PER_PIECE
    for slot_start in (starts[:-1, None] + SINK_TOKENS + slot * np.arange(RUNS_PER_PIECE)).flat:
        run = _draw_run(rng, text, size)
        first = slot_start + rng.integers(slot - len(run) + 1)
        tokens[first : first + len(run)], planted[first : first + len(run)] = run, True
        runs.append(run)
    repeats = [runs[index] for index in rng.permutation(len(runs))]
    end = size - sum(map(len, repeats))
    tokens[end:] = np.concatenate(repeats)

    # Nothing tells which run comes next, so the row that would predict a run's first token is not scored.
    repeat_rows = np.setdiff1d(np.arange(end, size), end - 1 + np.cumsum([len(run) for run in repeats]))
    settled = np.arange(size) - starts[piece_of] >= UNSCORED_LEAD * piece
    text_rows = np.sort(rng.choice(np.flatnonzero((settled & ~planted)[:end]), int(SCORED_SHARE * size), replace=False))
    return ShortInput(tokens, positions, planted, text_rows, repeat_rows)


def _draw_run(rng: np.random.Generator, text: NDArray[np.integer], size: int) -> NDArray[np.integer]:
    """A phrase from anywhere in the text, or as many of its tokens in random order."""
    count = max(2, int(rng.integers(SHORTEST_RUN, LONGEST_RUN + 1)) * size // SIZE)
    if rng.random() < PHRASE_SHARE:
        return text[rng.integers(len(text) - count + 1) :][:count]
    return text[rng.integers(len(text), size=count)]
