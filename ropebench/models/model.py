"""A loaded model, whatever its origin, as the tasks see it."""

import hashlib
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from tokenizers import Tokenizer
from torch import Tensor

from ropebench.files import digest
from ropebench.kernels.inputs import KVCache, Placement
from ropebench.models import chunking, hardware
from ropebench.models.positions import Positions
from ropebench.options import format_length, format_number
from ropebench.rope.config import METHOD_NAMES, RopeConfig
from ropebench.rope.encoding import Encoding
from ropebench.rope.geometry import Geometry

LOGITS_PER_CHUNK = 1 << 24
LEAD_IN = 8

Tokens = NDArray[np.int64]


class Network(Protocol):
    def __call__(
        self, tokens: Tensor, last: int, placement: Placement, kernel: str, caches: Sequence[KVCache]
    ) -> Tensor:
        """Final states (batch, last, width) of the `last` tokens of (batch, length)."""

    def logits(self, states: Tensor) -> Tensor: ...


@dataclass(frozen=True, eq=False)
class Model:
    name: str
    source: str
    """As the user gave it."""
    network: Network
    geometry: Geometry
    published: RopeConfig
    """What the model ships with, and a method replaces."""
    tokenizer: Tokenizer
    config: dict[str, Any]
    """The fields of its config that position depends on, and its size."""
    fingerprint: str
    device: torch.device
    dtype: torch.dtype
    bos: int | None = None
    stop_tokens: tuple[int, ...] = ()
    training: dict[str, Any] = field(default_factory=dict)
    """What `ropebench train` recorded, if it made the model."""
    positions: Positions | None = None
    """Set for a small transformer that was trained with something other than plain RoPE."""

    @property
    def rotates(self) -> bool:
        return self.positions is None or self.positions.position.rotates

    @property
    def position_limit(self) -> int | None:
        return self.positions.limit if self.positions else None

    def adapt(self, encoding: Encoding) -> Encoding:
        """What this model runs where a plain RoPE model would run `encoding`."""
        return self.positions.adapt(encoding) if self.positions else encoding

    @cached_property
    def ordinary_tokens(self) -> Tokens:
        """Every token of the vocabulary but the special and added ones."""
        known = set(self.tokenizer.get_vocab(with_added_tokens=False).values())
        return np.array(sorted(known - set(self.tokenizer.get_added_tokens_decoder()) - {self.bos}))

    def introduction(self) -> str:
        """What is assumed of the model, and where it runs."""
        geometry, shipped = self.geometry, self.published
        facts = [f"trained length {format_length(geometry.trained_length)}"]
        facts += [f"{self.positions.position.label} positions"] if self.positions else []
        facts += [f"base {format_number(geometry.base)}, {geometry.rotary_dim} rotary dimensions"] * self.rotates
        text = (
            f"{self.name}: {', '.join(facts)}; {hardware.dtype_name(self.dtype)} on {hardware.describe(self.device)}."
        )
        if shipped.kind != "default":
            text += f" It ships with {METHOD_NAMES[shipped.kind]} scaling at factor {format_number(shipped.factor)}: "
            text += "the controls keep that, and every method replaces it."
        if shipped.layer_type:
            text += f" Methods act on its {shipped.layer_type} layers; the others keep their own table."
        return text

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids

    def text_after(self, before: list[int], tokens: list[int]) -> str:
        """The text of `tokens` where they follow others. Alone, some tokenizers drop a first word's space."""
        lead_in = before[-LEAD_IN:]
        return self.tokenizer.decode(lead_in + tokens, False)[len(self.tokenizer.decode(lead_in, False)) :]

    @torch.inference_mode()
    def score(self, tokens: Tokens, scored: Tokens, encoding: Encoding, kernel: str) -> tuple[Tensor, Tensor]:
        """The loss of the token at each scored position, and whether it was ranked first."""
        losses, hits = self.losses(tokens, scored, Placement(encoding, len(tokens) - 1, self.device), kernel)
        return losses.cpu().double(), hits.cpu()

    def losses(self, tokens: Tokens, scored: Tokens, placement: Placement, kernel: str) -> tuple[Tensor, Tensor]:
        """`score` on the device, with gradients for whatever the placement varies."""
        ids, positions = torch.from_numpy(tokens).to(self.device), torch.from_numpy(scored).to(self.device)
        first = int(scored.min())
        states = self.network(ids[None, :-1], len(tokens) - first, placement, kernel, ())[0]
        states = states[(positions - first).to(states.device)]
        rows = chunking.size(LOGITS_PER_CHUNK // self.config["vocab_size"])
        losses, hits = [], []
        for chunk, targets in zip(states.split(rows), ids[positions].split(rows), strict=True):
            logits = self.network.logits(chunk).to(self.device, torch.promote_types(self.dtype, torch.float32))
            losses.append(F.cross_entropy(logits, targets, reduction="none"))
            hits.append(logits.argmax(-1) == targets)
        return torch.cat(losses), torch.cat(hits)


def fingerprint(files: Iterable[Path]) -> str:
    """A hash of the files' contents."""

    def hash_file(path: Path) -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    with ThreadPoolExecutor() as pool:
        return digest(list(pool.map(hash_file, sorted(files))))
