"""A small record of some text, by which any passage of it is found again within other text.

The scheme is rsync's. The record keeps the hash of one short window in every `stride` bytes, and a search hashes the
window at every position. So a shared passage of `stride + WINDOW` bytes is always found, wherever it lies.
Lengths count the bytes of UTF-8 that are not white space, so line endings and wrapping change nothing.
"""

import base64
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, pairwise
from typing import Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

WINDOW, MIN_STRIDE = 64, 128
HASH_BYTES = 6  # Eight characters of base64.
# Most windows are ruled out by the first bits of their hashes, in a table that fits a processor's cache.
FILTER_BITS = 23
ROWS_AT_ONCE = 1 << 14
WHITE_SPACE = b" \t\n\r\f\v"

Hashes = NDArray[np.uint64]


def _squeeze(text: str) -> bytes:
    return text.encode().translate(None, WHITE_SPACE).lower()


def _hash(windows: NDArray[np.uint8]) -> Hashes:
    """One hash for each row. Checkpoints store these, so the function can never change."""
    words, hashes = windows.view("<u8"), np.zeros(len(windows), np.uint64)
    for start in range(0, len(words), ROWS_AT_ONCE):
        state = hashes[start : start + ROWS_AT_ONCE]
        for column in words[start : start + ROWS_AT_ONCE].T:
            state ^= column
            state *= np.uint64(0x9E3779B97F4A7C15)  # 2^64 over the golden ratio.
            state ^= state >> np.uint64(32)
    return hashes >> np.uint64(64 - 8 * HASH_BYTES)


def window_hashes(text: str) -> Hashes:
    """The hash at every position. A text shorter than a window is one window."""
    return _hash(sliding_window_view(np.frombuffer(_squeeze(text).ljust(WINDOW, b"\0"), np.uint8), WINDOW))


def fingerprint(texts: Sequence[str], budget: int) -> dict[str, str]:
    """{stride: hashes in base64}. There are about `budget` hashes at most, and one more for each text."""
    stride = MIN_STRIDE
    while stride * budget < sum(map(len, texts)):
        stride *= 2
    windows, tiny = bytearray(), bytearray()

    def add(data: bytes | bytearray) -> None:
        # None is kept at the start, so that the stride before the first window ends exactly there.
        for start in (*range(stride, len(data) - WINDOW, stride), max(0, len(data) - WINDOW)):
            windows.extend(data[start : start + WINDOW].ljust(WINDOW, b"\0"))

    for data in filter(None, map(_squeeze, texts)):
        add(data)
        if len(data) < WINDOW:  # Such texts cannot be found within a longer one, but a run of them can.
            tiny += data
    if tiny:
        add(tiny)
    if not windows:
        return {}
    return {str(stride): _to_text(_hash(np.frombuffer(windows, np.uint8).reshape(-1, WINDOW)))}


def is_valid(record: Mapping[str, str]) -> bool:
    return all(
        re.fullmatch(r"[1-9][0-9]{0,8}", stride) and len(text) % 8 == 0 and re.fullmatch(r"[A-Za-z0-9+/]*", text)
        for stride, text in record.items()
    )


def merge(records: Iterable[Mapping[str, str]]) -> dict[str, str]:
    by_stride: dict[str, list[Hashes]] = {}
    for record in records:
        for stride, text in record.items():
            by_stride.setdefault(stride, []).append(_from_text(text))
    return {stride: _to_text(np.concatenate(parts)) for stride, parts in sorted(by_stride.items())}


def _to_text(hashes: Hashes) -> str:
    ordered = np.sort(hashes).astype("<u8")
    distinct = np.concatenate([ordered[:1], ordered[1:][ordered[1:] != ordered[:-1]]])
    return base64.b64encode(distinct.view(np.uint8).reshape(-1, 8)[:, :HASH_BYTES].tobytes()).decode()


def _from_text(text: str) -> Hashes:
    rows = np.frombuffer(base64.b64decode(text, validate=True), np.uint8).reshape(-1, HASH_BYTES)
    return np.pad(rows, ((0, 0), (0, 8 - HASH_BYTES))).view("<u8").ravel()


@dataclass(frozen=True)
class Scan:
    """What a search found in a text. Positions are characters."""

    passages: list[tuple[int, int]]
    """Known text, with margins wide enough to hold all of it."""
    settled: int
    """Text that follows cannot change the result before this position. A later search should go on from it."""
    in_passage: bool
    """Whether that position lies within a passage."""


@dataclass(frozen=True)
class Index:
    """Fingerprints, ready to be searched for."""

    hashes: Hashes
    strides: NDArray[np.int64]
    filter: NDArray[np.bool_]

    @classmethod
    def of(cls, records: Iterable[Mapping[str, str]]) -> Self | None:
        """None if there are no fingerprints."""
        parts = [(_from_text(text), int(stride)) for record in records for stride, text in record.items()]
        if not any(len(part) for part, _ in parts):
            return None
        parts.sort(key=lambda part: -part[1])  # Of equal hashes, that with the widest margin is found.
        hashes = np.concatenate([part for part, _ in parts])
        strides = np.concatenate([np.full(len(part), stride) for part, stride in parts])
        order, table = np.argsort(hashes, kind="stable"), np.zeros(1 << FILTER_BITS, np.bool_)
        table[_filter_slots(hashes)] = True
        return cls(hashes[order], strides[order], table)

    def scan(self, text: str, shortest: int, in_passage: bool, final: bool) -> Scan:
        """Find the known passages of `shortest` bytes or more.

        `in_passage` says that the text starts within one, and `final` that no more text follows.
        """
        hashes = window_hashes(text)
        maybe = np.flatnonzero(self.filter[_filter_slots(hashes)])
        slots = np.searchsorted(self.hashes, hashes[maybe]).clip(max=len(self.hashes) - 1)
        found = self.hashes[slots] == hashes[maybe]
        hits, strides = maybe[found], self.strides[slots[found]]
        if final and not len(hits):
            return Scan([], len(text), False)

        # Known text may reach a stride to either side of a hit. Hits that are close belong to one passage.
        slack = shortest // 2
        starts, stops = hits - strides, np.maximum.accumulate(hits + WINDOW + strides)
        firsts = np.flatnonzero(starts > np.concatenate([[-np.inf], stops[:-1] + slack]))
        known = np.minimum(np.diff(hits, prepend=-np.inf), strides)
        undecided = len(hashes) - slack - self.widest_stride
        passages, settled, is_open = [], undecided, False
        for first, end in pairwise([*firsts, len(hits)]):
            start, stop = int(starts[first:end].min()), int(stops[end - 1])
            counts = known[first:end].sum() > shortest or (in_passage and first == 0)
            if not final and stop >= undecided:  # Hits in the text that follows may join this passage.
                settled, is_open = (hits[end - 1], True) if counts else (min(start, undecided), False)
                passages += [(start, settled)] if counts else []
                break
            if counts:
                passages.append((start, stop))
        *edges, settled = _to_characters(text, [*chain(*passages), settled])
        return Scan(list(zip(edges[::2], edges[1::2], strict=True)), len(text) if final else settled, is_open)

    @cached_property
    def widest_stride(self) -> int:
        return int(self.strides.max())


def _filter_slots(hashes: Hashes) -> NDArray[np.int64]:
    return (hashes >> np.uint64(8 * HASH_BYTES - FILTER_BITS)).view(np.int64)


def _to_characters(text: str, positions: list[int]) -> list[int]:
    """From positions among the bytes that are not white space, to the characters that hold those bytes."""
    data = np.frombuffer(text.encode(), np.uint8)
    kept = np.flatnonzero(~((data == ord(" ")) | ((data >= ord("\t")) & (data <= ord("\r")))))
    offsets = [0 if at <= 0 else len(data) if at >= len(kept) else int(kept[at]) for at in positions]
    if len(data) == len(text):
        return offsets
    first_bytes = np.flatnonzero(data & 0xC0 != 0x80)
    return [len(text) if at == len(data) else int(np.searchsorted(first_bytes, at, "right")) - 1 for at in offsets]
