"""The one sample of text that a run folder keeps, so that `verify` needs no corpus, tokenizer or weights."""

from itertools import accumulate
from pathlib import Path

from attrs import field
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from ropebench.data.samples import Sample
from ropebench.files import digest, read_record, record, write_json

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


def keep_excerpt(folder: Path, model_hash: str, sample: Sample, tokenizer: Tokenizer, bos: int | None) -> None:
    stored = load_excerpt(folder, model_hash)
    if stored is None or stored.sample != sample.hash:
        save_excerpt(folder, model_hash, make_excerpt(sample.hash, sample.tokens.tolist(), tokenizer, bos))


def load_excerpt(folder: Path, model_hash: str) -> Excerpt | None:
    path = _path(folder, model_hash)
    return read_record(path, Excerpt, "Delete it, and repeat the command.") if path.is_file() else None


def save_excerpt(folder: Path, model_hash: str, excerpt: Excerpt) -> None:
    (folder / FOLDER).mkdir(exist_ok=True)
    write_json(_path(folder, model_hash), excerpt, indent=None)


def _path(folder: Path, model_hash: str) -> Path:
    return folder / FOLDER / f"{digest(model_hash)[:16]}.json"
