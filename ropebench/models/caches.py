"""What a model remembers of the tokens so far: our KV caches, and any cache of Transformers' own."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ropebench.kernels.inputs import KVCache

Path = tuple[object, ...]


class BranchingCache(KVCache):
    _held: tuple[Tensor, ...] = ()

    def append(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        self._held = super().append(k, v)
        return self._held

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in self._held)

    def branch(self, rows: int) -> "BranchingCache":
        if rows == 1 or not self._held:  # It writes only past this cache's length, so it can share the memory.
            return copy.copy(self)
        branched = BranchingCache(self.capacity)
        branched.append(*(x.expand(rows, -1, -1, -1) for x in self._held))
        return branched


class ModelCache(list[BranchingCache]):
    """A KV cache for each call of our attention function, and what a Transformers model keeps beside them."""

    def __init__(self, layers: int, capacity: int) -> None:
        super().__init__(BranchingCache(capacity) for _ in range(layers))
        self.capacity = capacity
        self.tokens: Tensor | None = None
        """All that a Transformers model has read."""
        self.state: Any = None
        """Its own cache, with the recurrent state of a hybrid."""

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in (*self, *tensors([self.tokens, self.state]).values()))

    def branch(self, rows: int) -> "ModelCache":
        """A batch whose rows all continue this cache's one. It is valid until the next branch is made."""
        branched = ModelCache(0, self.capacity)
        branched.extend(cache.branch(rows) for cache in self)
        branched.tokens = None if self.tokens is None else self.tokens.expand(rows, -1)
        branched.state = mapped(self.state, lambda _, tensor: tensor.clone())
        if self.state is not None and rows > 1:
            branched.state.reorder_cache(torch.zeros(rows, dtype=torch.int64))
        return branched


def mapped(state: Any, change: Callable[[Path, Any], Any], leaves: Any = Tensor, path: Path = ()) -> Any:
    """A copy of a Transformers cache, with each of its `leaves` changed. A path says where in the cache one lies."""
    if isinstance(state, leaves):
        return change(path, state)
    if type(state) in (list, tuple):
        return type(state)(mapped(item, change, leaves, (*path, index)) for index, item in enumerate(state))
    if type(state) is dict:
        return {key: mapped(item, change, leaves, (*path, key)) for key, item in state.items()}
    if any("Cache" in kind.__name__ for kind in type(state).__mro__):
        copied = copy.copy(state)
        vars(copied).update(mapped(vars(state), change, leaves, path))
        return copied
    return state


def tensors(state: Any) -> dict[Path, Tensor]:
    found: dict[Path, Tensor] = {}
    mapped(state, found.setdefault)
    return found
