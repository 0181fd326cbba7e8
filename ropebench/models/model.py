"""What tasks and plans know of a model: its description and its tokenizer, but not its weights."""

import hashlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from ropebench.files import digest
from ropebench.options import format_length, format_number
from ropebench.results.model_config import ModelConfig
from ropebench.rope.config import METHOD_NAMES, RopeConfig
from ropebench.rope.encoding import Encoding
from ropebench.rope.geometry import Geometry

if TYPE_CHECKING:
    from ropebench.models.positions import Positions

LEAD_IN = 8

Tokens = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class Model:
    name: str
    source: str
    """Opens it from any folder: `bundled`, an absolute path, or a name on the Hub."""
    geometry: Geometry
    published: RopeConfig
    """What the model ships with, and a method replaces."""
    tokenizer: Tokenizer
    config: ModelConfig
    fingerprint: str
    bos: int | None = None
    stop_tokens: tuple[int, ...] = ()
    chat_template: str | None = None
    special_tokens: dict[str, str] = field(default_factory=dict)
    """The text of `bos_token`, `eos_token` and the like, which a chat template may use."""
    training: dict[str, Any] = field(default_factory=dict)
    """What `ropebench train` recorded, if it made the model."""
    positions: "Positions | None" = None
    """Set for a small transformer that was trained with something other than plain RoPE."""

    @property
    def layers(self) -> int:
        return self.config.num_hidden_layers

    @property
    def heads(self) -> int:
        return self.config.num_attention_heads

    @property
    def rotates(self) -> bool:
        return self.positions is None or self.positions.position.rotates

    @property
    def position_limit(self) -> int | None:
        return self.positions.limit if self.positions else None

    @property
    def tables_only(self) -> bool:
        return self.config.attention_reason is not None

    def adapt(self, encoding: Encoding) -> Encoding:
        """What this model runs where a plain RoPE model would run `encoding`."""
        return self.positions.adapt(encoding) if self.positions else self.published.with_still_pairs(encoding)

    @cached_property
    def ordinary_tokens(self) -> Tokens:
        """Every token of the vocabulary but the special and added ones."""
        known = set(self.tokenizer.get_vocab(with_added_tokens=False).values())
        return np.array(sorted(known - set(self.tokenizer.get_added_tokens_decoder()) - {self.bos}))

    def introduction(self, place: str) -> str:
        """What is assumed of the model, and where it runs."""
        geometry, shipped = self.geometry, self.published
        facts = [f"trained length {format_length(geometry.trained_length)}"]
        facts += [f"{self.positions.position.label} positions"] if self.positions else []
        if self.rotates:
            facts.append(f"base {format_number(geometry.base)}, {geometry.rotary_dim} rotary dimensions")
        text = f"{self.name}: {', '.join(facts)}; {place}."
        if shipped.kind != "default":
            text += f" It ships with {METHOD_NAMES[shipped.kind]} scaling at factor {format_number(shipped.factor)}: "
            text += "the controls keep that, and every method replaces it."
        if shipped.layer_type:
            text += f" Methods act on its {shipped.layer_type} layers; the others keep their own table."
        if self.config.base_model:
            text += f" It is an adapter, applied to {self.config.base_model}."
        if self.config.quantization:
            text += f" Its weights are quantized ({self.config.quantization})."
        if self.config.attention_reason:
            text += f" Only tables can be measured on it, through its own attention: it {self.config.attention_reason}."
        if unused := self.bos is None and self.special_tokens.get("bos_token"):
            text += f" {unused_bos(unused)}"
        return text

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids

    def text_after(self, before: list[int], tokens: list[int]) -> str:
        """The text of `tokens` where they follow others. Alone, some tokenizers drop a first word's space."""
        lead_in = before[-LEAD_IN:]
        return self.tokenizer.decode(lead_in + tokens, False)[len(self.tokenizer.decode(lead_in, False)) :]


def unused_bos(token: str) -> str:
    return f"Its tokenizer declares the BOS {token} but does not add it, so inputs start without one."


def fingerprint(files: Iterable[Path]) -> str:
    """A hash of the files' contents."""

    def hash_file(path: Path) -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    with ThreadPoolExecutor() as pool:
        return digest(list(pool.map(hash_file, sorted(files))))
