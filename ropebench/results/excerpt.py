"""The one sample of text that a sweep keeps, so that `verify` needs no corpus, tokenizer or weights.

Run folders get shared, so they hold only text of the default corpus. A user's own text goes to that user's cache.
"""

import os
from itertools import accumulate
from pathlib import Path

from attrs import field
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from ropebench.data.samples import Sample
from ropebench.files import digest, read_record, record, write_json
from ropebench.terminal import log

FOLDER = "verify"
# A run keeps the losses of this many of the excerpt's last tokens.
KEPT_LOSSES = 256
# Digits, spacing, punctuation and other scripts are where two tokenizers of one family part.
TOKENIZER_TEST = (
    "In 1987 the harbour's 4,096 lamps weren't lit until 21:30.\n\ndef area(r):\n    return 3.14159 * r**2\n"
    "Naïve café-goers read Толстой, 源氏物語 and UTF-8 (see #12)."
)


@record
class Excerpt:
    sample: str
    """The hash of the sample."""
    ids: list[int]
    text: str
    ends: list[int]
    """Where each token ends in the text."""
    bos: int | None
    test_text: str
    test_ids: list[int]
    computed: dict[str, list[float]] = field(factory=dict)
    """The losses that `verify` computed from the weights because no cell held them, by length and encoding."""

    def __attrs_post_init__(self) -> None:
        if len(self.ids) != len(self.ends):
            raise ValueError("Each token needs its place in the text.")

    def window(self, length: int) -> list[int]:
        """The input of this length, as the text task makes it."""
        return self.ids[-length:] if self.bos is None else [self.bos, *self.ids[1 - length :]]

    def window_text(self, length: int, start: int, stop: int) -> str:
        """The text of `window(length)[start:stop]`, without the BOS."""
        before = len(self.ids) - length - 1
        first, last = before + max(start, int(self.bos is not None)), before + stop
        return self.text[self.ends[first] if first >= 0 else 0 : self.ends[last]]


def make_excerpt(sample: str, ids: list[int], tokenizer: Tokenizer, bos: int | None) -> Excerpt:
    stream = DecodeStream(skip_special_tokens=False)
    pieces = [stream.step(tokenizer, token) or "" for token in ids]
    test_ids = tokenizer.encode(TOKENIZER_TEST, add_special_tokens=False).ids
    return Excerpt(sample, ids, "".join(pieces), list(accumulate(map(len, pieces))), bos, TOKENIZER_TEST, test_ids)


def keep_excerpt(path: Path, sample: Sample, tokenizer: Tokenizer, bos: int | None) -> None:
    stored = load_excerpt(path)
    if stored is None or stored.sample != sample.hash:
        save_excerpt(path, make_excerpt(sample.hash, sample.tokens.tolist(), tokenizer, bos))


def load_excerpt(path: Path) -> Excerpt | None:
    exists = os.path.isfile(path)  # noqa: PTH113  Path.is_file raises where a home folder may not be read.
    return read_record(path, Excerpt, "Delete it, and repeat the command.") if exists else None


def save_excerpt(path: Path, excerpt: Excerpt) -> None:
    try:
        path.parent.mkdir(0o700 if path.parent == _cache() else 0o777, parents=True, exist_ok=True)
        write_json(path, excerpt, indent=None)
    except OSError as error:
        log(f"What verify needs cannot be kept in {path.parent}: {error.strerror}. It will need the weights.")


def public_path(folder: Path, model_hash: str) -> Path:
    return folder / FOLDER / f"{digest(model_hash)[:16]}.json"


def private_path(model_hash: str, sample_hash: str) -> Path:
    return _cache() / f"{digest([model_hash, sample_hash])[:16]}.json"


def _cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ropebench", FOLDER)
