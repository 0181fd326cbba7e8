"""What attention works on: an encoding laid over tokens, the KV cache, and the inputs of one call."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ropebench.errors import UsageError
from ropebench.kernels.rotation import Angles, angle_device, rotate
from ropebench.rope.encoding import Encoding
from ropebench.rope.geometry import Floats

# The tables of layers and heads that have encodings of their own are kept for up to this many tokens in all.
KEPT_TOKENS = 1 << 19


class Placement:
    """The tensors that an encoding needs for `length` tokens, made once and shared by every layer.

    `padding` gives, for each row of a left-padded batch, the number of tokens before its first real one.
    Real tokens count from 0. `bias` is (length, length), and is added to every head's logits. It gets no gradient.
    """

    def __init__(
        self,
        encoding: Encoding,
        length: int,
        device: torch.device,
        padding: tuple[int, ...] | None = None,
        bias: Tensor | None = None,
    ) -> None:
        if padding and not all(0 <= count < length for count in padding):
            raise UsageError(f"Each row's padding must be from 0 to {length - 1}; it is {padding}.")
        self.encoding, self.length, self.device, self.bias = encoding, length, device, bias
        self.padding = padding if padding and any(padding) else None
        self.first_real = torch.tensor(self.padding or (0,), dtype=torch.int32, device=device)
        home = angle_device(device)
        first_real = torch.tensor(self.padding or (0,), device=home)
        self._counts = (torch.arange(length, device=home) - first_real[:, None]).clamp_(min=0)
        self.positions = self._counts.to(device)
        self._frequencies = torch.tensor(encoding.frequencies, dtype=torch.float64, device=home)
        self.near = self._angles(self._counts)
        self.logit_scale: Tensor | None = None
        self._others: dict[tuple[Encoding, torch.device], Placement] = {}
        self._parts: dict[Encoding, Placement] = {}
        self._room = KEPT_TOKENS // length

    def vary(self, frequencies: Tensor, attention_factor: Tensor | None = None) -> None:
        """Let tensors stand in for the encoding's numbers, so that gradients reach them. Call it before any use."""
        self._frequencies = frequencies
        self.near = self._angles(self._counts)
        if attention_factor is not None:
            self.logit_scale = (attention_factor / self.encoding.attention_factor) ** 2

    def under(self, encoding: Encoding | None, device: torch.device) -> "Placement":
        """The same tokens for a layer that keeps its own encoding (None is this one), or lies on another device."""
        if encoding is None and device == self.positions.device:
            return self
        if encoding is None and self._frequencies.requires_grad:
            moved = Placement(self.encoding, self.length, device, self.padding, self.bias)
            moved.vary(self._frequencies.to(device))
            moved.logit_scale = None if self.logit_scale is None else self.logit_scale.to(device)
            return moved
        key = encoding or self.encoding, device
        if key not in self._others:
            self._others[key] = Placement(key[0], self.length, device, self.padding, self.bias)
        return self._others[key]

    def for_layer(self, index: int) -> "Placement":
        """What the model's layer with this index passes to `attention`. Layers count from 0."""
        layers = self.encoding.layers
        if layers and index >= len(layers):
            raise UsageError(f"The encoding has {len(layers)} layers, and the model has more.")
        return self._part(layers, index) if layers else self

    def for_head(self, index: int) -> "Placement":
        return self._part(self.encoding.heads, index)

    def _part(self, parts: tuple[Encoding, ...], index: int) -> "Placement":
        if (placement := self._parts.get(parts[index])) is None:
            encoding = self.encoding.passed_to(parts[index])
            placement = Placement(encoding, self.length, self.device, self.padding, self.bias)
            placement._room = self._room // len(parts)
            if len(self._parts) < self._room:
                self._parts[parts[index]] = placement
        return placement

    def _angles(self, positions: Tensor) -> Angles:
        return Angles(positions, self._frequencies, self.encoding.attention_factor)

    @cached_property
    def far_bands(self) -> list[tuple[Angles, Angles]]:
        """The angles of queries and of keys in each band beyond the nearest."""

        def angles(positions: Floats) -> Angles:
            return self._angles(torch.from_numpy(positions).squeeze(2).to(self._counts.device))

        tokens = (np.arange(float(self.length)) - np.array(self.padding or (0,))[:, None]).clip(min=0)
        placed = (band.positions(tokens) for band in self.encoding.far_bands)
        return [(angles(queries), angles(keys)) for queries, keys in placed]

    @cached_property
    def query_scale(self) -> Tensor:
        """The `logn` multiplier of each query, (batch or 1, 1, length, 1)."""
        assert self.encoding.logn_length is not None
        ratio = self._counts.double().log1p() / math.log(self.encoding.logn_length)
        return ratio.clamp_(min=1).float().to(self.device)[:, None, :, None]

    @cached_property
    def slopes(self) -> Tensor:
        return torch.tensor(self.encoding.slopes, dtype=torch.float32, device=self.device)


class KVCache:
    """Room for `capacity` tokens, allocated at the first append.

    `attention` stores keys rotated, unless a key's angle depends on the query or on its head.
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

    def truncate(self, length: int) -> None:
        """Forget all but the first `length` tokens, so that another continuation can follow them. Nothing is copied."""
        if not 0 <= length <= self.length:
            raise UsageError(f"This cache holds {self.length} tokens, so it cannot be cut to {length}.")
        self.length = length


@dataclass(frozen=True, eq=False)
class AttentionInputs:
    """q is (batch, heads, queries, head_dim); k and v are (batch, key heads, keys, head_dim).

    v may have another head_dim. The queries are the last tokens of the keys' sequence.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    placement: Placement
    scale: float
    layout: str = "half"
    kernel: str = "auto"
    sliding_window: int | None = None
    keys_rotated: bool = False
    softcap: float | None = None
    sinks: Tensor | None = None
    chunk: int | None = None

    @property
    def is_plain(self) -> bool:
        """Whether causal SDPA on rotated q and k is the whole of it."""
        encoding = self.placement.encoding
        masked = self.placement.padding or self.placement.bias is not None or self.sliding_window or self.chunk
        reweighted = encoding.far_bands or encoding.slopes or self.softcap or self.sinks is not None
        return not (masked or reweighted) and self.v.shape == self.k.shape

    @property
    def is_banded_by_distance(self) -> bool:
        """Whether there are at most two bands, and a key's distance alone says which it is in, if any."""
        bands = self.placement.encoding.far_bands
        return not self.chunk and len(bands) <= 1 and all(band.chunk == 1 for band in bands)

    @property
    def needs_grad(self) -> bool:
        tensors = self.q, self.k, self.v, self.sinks, self.placement.near.frequencies
        return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)

    def prepared(self) -> Iterator["AttentionInputs"]:
        """What the backends take: the heads that share an encoding, with its multipliers applied to q and the scale."""
        encodings, group = self.placement.encoding.heads, self.q.shape[1] // self.k.shape[1]
        if not encodings:
            yield self._multiplied()
            return
        alike = all(own == encodings[head - head % group] and not own.slopes for head, own in enumerate(encodings))
        step = group if alike else 1
        for head in range(0, len(encodings), step):
            heads, shared = slice(head, head + step), slice(head // group, head // group + 1)
            q, k, v = self.q[:, heads], self.k[:, shared], self.v[:, shared]
            sinks = None if self.sinks is None else self.sinks[heads]
            yield replace(self, q=q, k=k, v=v, sinks=sinks, placement=self.placement.for_head(head))._multiplied()

    def _multiplied(self) -> "AttentionInputs":
        q, placement, encoding, keys = self.q, self.placement, self.placement.encoding, self.k.shape[2]
        if encoding.logn_length:
            q = (q * placement.query_scale[:, :, keys - q.shape[2] : keys]).to(q.dtype)
        if placement.logit_scale is not None:
            rotated = torch.arange(q.shape[-1], device=q.device) < 2 * len(encoding.frequencies)
            q = (q * torch.where(rotated, placement.logit_scale.float(), 1)).to(q.dtype)
        return replace(self, q=q, scale=self.scale * encoding.softmax_multiplier)

    def rotated(self, x: Tensor, angles: Angles) -> Tensor:
        """q or k, turned by the angles of its own tokens."""
        keys = self.k.shape[2]
        return rotate((x,), angles.between(keys - x.shape[2], keys), self.layout, self.kernel)[0]

    def near_keys(self) -> Tensor:
        return self.k if self.keys_rotated else self.rotated(self.k, self.placement.near)

    def near(self) -> tuple[Tensor, ...]:
        """q and k at their true positions."""
        near, keys = self.placement.near, self.k.shape[2]
        if self.keys_rotated or self.q.shape[2] != keys:
            return self.rotated(self.q, near), self.near_keys()
        return rotate((self.q, self.k), near.between(0, keys), self.layout, self.kernel)

    def bands(self) -> list[tuple[Tensor, ...]]:
        """q and k as each band rotates them, nearest first."""
        return [self.near(), *(tuple(map(self.rotated, (self.q, self.k), far)) for far in self.placement.far_bands)]

    def edges(self) -> Tensor:
        """(batch or 1, bands + 1, queries), on the CPU. Band b of a query runs from key edges[b + 1] up to edges[b]."""
        keys, padding = self.k.shape[2], np.array(self.placement.padding or (0,))[:, None]
        tokens = np.arange(keys - self.q.shape[2], keys) - padding
        lowest = np.maximum(tokens + 1 - (self.sliding_window or keys), 0)
        if self.chunk:
            lowest = np.maximum(lowest, tokens // self.chunk * self.chunk)
        stops = [(tokens // band.chunk - band.start + 1) * band.chunk for band in self.placement.encoding.far_bands]
        edges = np.minimum.accumulate(np.stack([tokens + 1, *stops, lowest], 1).clip(min=lowest[:, None]), 1)
        return torch.from_numpy(edges + padding[:, None])

    def alibi_reach(self) -> Tensor:
        """For each row and head, a distance from which all keys together weigh less than rounding error.

        By Cauchy-Schwarz no logit, before its penalty, exceeds that of the query's own key by more than
        gap = 2 * scale * max|q| * max|k|. Relative to that key, those at distance r or more thus weigh at most
        exp(gap - slope * r) / (1 - exp(-slope)), which the reach keeps below a sixteenth of the dtype's epsilon.
        """
        wide = torch.promote_types(self.q.dtype, torch.float32)
        q_norm, k_norm = (torch.linalg.vector_norm(x.detach(), dim=-1, dtype=wide).amax(-1) for x in (self.q, self.k))
        stretch = max(1.0, self.placement.encoding.attention_factor) ** 2
        gap = 2 * abs(self.scale) * stretch * q_norm * k_norm.repeat_interleave(self.q.shape[1] // self.k.shape[1], 1)
        slopes = self.placement.slopes
        reach = (gap - math.log(torch.finfo(self.q.dtype).eps / 16) - torch.log(-torch.expm1(-slopes))) / slopes
        limit = self.sliding_window or self.k.shape[2]
        return reach.nan_to_num(limit).clamp(1, limit).ceil().int()
