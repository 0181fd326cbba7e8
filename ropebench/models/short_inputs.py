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

# Attention rests on the first tokens whatever the length, so they stand for no others.
SINK_TOKENS = 4


@dataclass(frozen=True)
class ShortInput:
    tokens: Tokens
    positions: Tokens
    """Where each token stands in the long input."""
    planted: NDArray[np.bool_]
    """The tokens that were written into the text, and so stand only for themselves."""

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
