"""The keys and values that one layer keeps between steps of decoding."""

from torch import Tensor

from ropebench.errors import UsageError


class KVCache:
    """Room for `capacity` tokens, allocated at the first append.

    `attention` stores keys rotated, except under a two-window encoding, where a key's angle depends on the query.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.length = 0
        self._buffers: list[Tensor] = []

    def append(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Store (batch, heads, tokens, head_dim) keys and values, and return all so far."""
        stop = self.length + k.shape[2]
        if stop > self.capacity:
            raise UsageError(f"This cache has room for {self.capacity} tokens, not {stop}.")
        if not self._buffers:
            self._buffers = [x.new_empty(*x.shape[:2], self.capacity, x.shape[3]) for x in (k, v)]
        keys, values = self._buffers
        keys[:, :, self.length : stop], values[:, :, self.length : stop] = k, v
        self.length = stop
        return keys[:, :, :stop], values[:, :, :stop]
