"""`ropebench train`: from options to a checkpoint folder."""

import hashlib
import shlex
from dataclasses import asdict
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from ropebench.corpus.sources import open_corpus
from ropebench.corpus.split import split_corpus
from ropebench.corpus.tokenizer import train_tokenizer
from ropebench.errors import UsageError
from ropebench.files import check_writable, claim, digest, read_json, write_atomically, write_json
from ropebench.kernels import dispatch
from ropebench.models import checkpoint, hardware
from ropebench.models.configs import CONFIG
from ropebench.models.small import Transformer
from ropebench.options import format_length, format_number, parse_base, parse_length
from ropebench.rope.geometry import Geometry
from ropebench.rope.scaling import Unscaled
from ropebench.terminal import say
from ropebench.training.loop import CURVE_COLUMNS, Trainer
from ropebench.training.recipe import make_recipe, make_shape

MIN_LENGTH, MAX_LENGTH = 32, 128 * 1024
MAX_STEPS = 10**7
SNAPSHOT = "snapshot.safetensors"


def train(
    *,
    out: str | Path | None = None,
    size: str = "small",
    preset: str = "standard",
    base: str | float = "1e4",
    length: str | int = "2k",
    corpus: str | Path | None = None,
    field: str = "text",
    key_heads: int | None = None,
    steps: int | None = None,
    kernel: str = "auto",
    device: str | None = None,
    seed: int = 0,
) -> Path:
    """Train a small transformer, or finish an interrupted run of the same settings, and return its folder."""
    length, base = parse_length(length, "--length"), parse_base(base, "--base")
    if not MIN_LENGTH <= length <= MAX_LENGTH:
        raise UsageError(f"--length must be from {MIN_LENGTH} to {format_length(MAX_LENGTH)}, not {length}.")
    if seed < 0 or (steps is not None and not 1 <= steps <= MAX_STEPS):
        raise UsageError(f"--steps must be from 1 to {MAX_STEPS:,}, and --seed 0 or more.")
    shape, recipe = make_shape(size, key_heads), make_recipe(preset, length, steps)
    kernel, target, _ = hardware.pick(kernel, device, None)
    check_writable(Path("checkpoints" if out is None else out))
    source = open_corpus(corpus, field)
    pieces, trained_on = split_corpus(source)
    text_hash = hashlib.sha256("".join(pieces).encode()).hexdigest()[:32]
    settings = {"shape": asdict(shape), "recipe": asdict(recipe), "base": base, "seed": seed, "text": text_hash}
    name = f"{size}-{preset}-{format_length(length)}-{digest(settings)[:6]}".lower()
    folder = Path(out) if out is not None else Path("checkpoints", name)
    options = {"size": size, "preset": preset, "base": format_number(base), "length": format_length(length)}
    optional: dict[str, object] = {"corpus": corpus and source.name, "field": None if field == "text" else field}
    optional |= {"key-heads": key_heads, "steps": steps, "seed": seed}
    words = (word for key, value in (options | optional).items() if value is not None for word in (f"--{key}", value))
    command = shlex.join(["ropebench", "train", *map(str, words)])

    if _holds_this_run(folder, settings) and (folder / CONFIG).exists():
        say(f"{folder} is already trained.")
        return folder
    say(f"Tokenizing {sum(map(len, pieces)):,} characters of {source.name}.")
    tokenizer = train_tokenizer(pieces, shape.vocab_size)
    text = _tokenize(tokenizer, pieces)
    if len(text) <= length:
        raise UsageError(f"The training text has {len(text):,} tokens, too few for --length {length}. Add text.")
    with claim(folder):
        _holds_this_run(folder, settings)
        record = {"command": command, "settings": settings, "corpus": source.name, "trained_on": trained_on}
        write_json(folder / checkpoint.TRAINING, record)
        geometry = Geometry(shape.head_dim, base, length)
        network = Transformer(shape)
        network.initialise(seed)
        trainer = Trainer(network.to(target), recipe, folder / SNAPSHOT)
        say(f"Training {sum(p.numel() for p in network.parameters()):,} parameters on {len(text):,} tokens.")
        with dispatch.recording() as kernels:
            trainer.run(text, tokenizer.get_vocab_size(), Unscaled().encode(geometry, length), kernel, seed)
        rows = (
            ",".join(f"{value:.{digits}f}" for value, digits in zip(row, (0, 0, 4, 3, 1), strict=True))
            for row in trainer.curve
        )
        write_atomically(folder / "curve.csv", "\n".join([",".join(CURVE_COLUMNS), *rows, ""]))
        provenance = {"device": hardware.describe(target), "kernels": sorted(kernels), "versions": hardware.versions()}
        write_json(folder / checkpoint.TRAINING, record | provenance | {"seconds": round(trainer.curve[-1][-1])})
        checkpoint.save(folder, network, geometry, tokenizer)
        (folder / SNAPSHOT).unlink(missing_ok=True)
    return folder


def _holds_this_run(folder: Path, settings: object) -> bool:
    """True if the folder holds this very run, and False if it holds no model. Any other model is refused."""
    record = folder / checkpoint.TRAINING
    if record.exists() and digest(read_json(record).get("settings")) == digest(settings):
        return True
    taken = (checkpoint.TRAINING, CONFIG, checkpoint.WEIGHTS, checkpoint.TOKENIZER, SNAPSHOT, "curve.csv")
    if any((folder / name).exists() for name in taken):
        raise UsageError(f"{folder} holds a model with other settings or text. Choose another --out.")
    return False


def _tokenize(tokenizer: Tokenizer, pieces: list[str]) -> NDArray[np.uint16]:
    batches = (tokenizer.encode_batch_fast(pieces[start : start + 64]) for start in range(0, len(pieces), 64))
    parts = [np.array(encoded.ids, dtype=np.uint16) for batch in batches for encoded in batch]
    return np.concatenate(parts or [np.empty(0, dtype=np.uint16)])
