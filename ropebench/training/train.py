"""`ropebench train`: from options to checkpoint folders."""

import hashlib
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from functools import partial
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from ropebench import outputs, terminal
from ropebench.data.held_out import split_corpus
from ropebench.data.sources import Source, open_corpus
from ropebench.distributed import on_rank_zero, world
from ropebench.errors import UsageError, choose
from ropebench.files import check_writable, digest
from ropebench.models import hardware
from ropebench.options import Listed, format_length, parse_length, split
from ropebench.terminal import log
from ropebench.training.recipe import FINE_TUNE, PRESETS, VOCABULARY, make_recipe, make_shape
from ropebench.training.train_run import TrainRun
from ropebench.training.variants import DEFAULT_BASE, Parent, command, new_models

MIN_LENGTH, MAX_LENGTH = 32, 128 * 1024
MAX_STEPS = 10**7
MAX_BATCH = 4096
MAX_MEMBERS = 1000


def train(
    *,
    out: str | Path | None = None,
    size: str | None = None,
    preset: str | None = None,
    position: Listed | None = None,
    base: Listed | None = None,
    length: str | int = "2k",
    from_: str | Path | None = None,
    method: Listed | None = None,
    factor: Listed | None = None,
    corpus: Source | None = None,
    field: str = "text",
    encoding: str | None = None,
    key_heads: int | None = None,
    head_dim: int | None = None,
    steps: int | None = None,
    batch: int | None = None,
    learning_rate: float | None = None,
    kernel: str = "auto",
    device: str | None = None,
    seed: Listed = "0",
    jobs: int = 1,
) -> Path:
    """Train what the folder lacks, and return it. Where lists ask for several models, each gets a folder within it."""
    length, seeds = parse_length(length, "--length"), _parse_seeds(seed)
    _check_sizes(length, steps, batch, learning_rate, jobs)
    if from_ is None:
        _refuse_given("go with --from", method=method, factor=factor)
        size, preset, parent = size or "small", choose("preset", preset or "standard", PRESETS), None
        bases = DEFAULT_BASE if base is None else base
        variants = list(new_models(make_shape(size, key_heads, head_dim), length, position or "rope", bases))
    else:
        _refuse_given(
            "are fixed by --from", size=size, preset=preset, position=position, key_heads=key_heads, head_dim=head_dim
        )
        parent = Parent(from_)
        variants = list(parent.fine_tunings(length, method or "yarn", base, factor or "auto"))
    if not 0 < len(variants) * len(seeds) <= MAX_MEMBERS:
        raise UsageError(f"The lists ask for {len(variants) * len(seeds):,} models. Ask for 1 to {MAX_MEMBERS:,}.")
    recipe = make_recipe(preset or FINE_TUNE, length, steps, batch, learning_rate)
    kernel, target, _ = hardware.pick(kernel, device, None)
    out = outputs.folder_option(out)
    on_rank_zero(partial(check_writable, out or Path("checkpoints")))
    source = open_corpus(corpus, field, encoding)
    pieces, seen = split_corpus(source, parent.record if parent else {})

    common = {"recipe": asdict(recipe), "text": hashlib.sha256("".join(pieces).encode()).hexdigest()[:32]}
    grid = [(variant, number, variant.settings | common | {"seed": number}) for variant in variants for number in seeds]
    identity = digest(grid[0][2] if len(grid) == 1 else [settings for *_, settings in grid])[:6]
    name = f"{'tuned' if parent else f'{size}-{preset}'}-{format_length(length)}-{identity}".lower()
    folder = out or Path("checkpoints", name)
    options: dict[str, object] = {"length": format_length(length), "corpus": corpus and source.name}
    options |= {"field": None if field == "text" else field, "encoding": encoding}
    options |= {"key-heads": key_heads, "head-dim": head_dim, "steps": steps, "batch": batch}
    members = []
    for variant, number, settings in grid:
        words = {"size": size, "preset": preset} | variant.options | options
        record = {"command": command(words | {"learning-rate": learning_rate, "seed": number}), "settings": settings}
        record |= {"corpus": source.name} | seen
        own = folder if len(grid) == 1 else folder / f"{variant.name}-seed{number}"
        members.append(TrainRun(own, record, recipe, variant.rope, variant.start))

    missing = on_rank_zero(lambda: [member for member in members if not member.is_trained()])
    if not missing:
        log(f"{folder} is already trained.")
        return folder
    log(f"Tokenizing {sum(map(len, pieces)):,} characters of {source.name}.")
    tokenizer = parent.checkpoint.tokenizer if parent else on_rank_zero(partial(_train_tokenizer, pieces))
    text = _tokenize(tokenizer, pieces)
    if len(text) <= length:
        raise UsageError(f"The training text has {len(text):,} tokens, too few for --length {length}. Add text.")
    log(f"Training {len(missing)} of {len(members)} models on {len(text):,} tokens, {recipe.steps:,} steps each.")
    if world.size > (rows := recipe.stages[-1].batch):
        log(f"A step has {rows} rows at the full length, so {world.size - rows} ranks will idle. --batch raises that.")
    work = partial(TrainRun.train, tokenizer=tokenizer, text=text, kernel=kernel, device=target)
    if (jobs := min(jobs, len(missing))) == 1:
        outcomes = list(map(work, missing))
    else:
        threads, context = max(1, torch.get_num_threads() // jobs), multiprocessing.get_context("spawn")
        with ProcessPoolExecutor(jobs, context, _start_worker, (threads,)) as pool:
            outcomes = list(pool.map(work, missing))
    on_rank_zero(partial(_refuse_diverged, outcomes))
    return folder


def _start_worker(threads: int) -> None:
    torch.set_num_threads(threads)
    terminal.share_with_other_processes()


def _refuse_diverged(outcomes: list[str | None]) -> None:
    if any(outcomes):
        raise UsageError("\n".join(filter(None, outcomes)))


def _parse_seeds(seeds: Listed) -> list[int]:
    if not all(text.isdecimal() for text in split(seeds)):
        raise UsageError(f"--seed takes whole numbers, 0 or more, such as 0,1,2; not {seeds}.")
    return list(dict.fromkeys(map(int, split(seeds))))


def _check_sizes(length: int, steps: int | None, batch: int | None, rate: float | None, jobs: int) -> None:
    if not MIN_LENGTH <= length <= MAX_LENGTH:
        raise UsageError(f"--length must be from {MIN_LENGTH} to {format_length(MAX_LENGTH)}, not {length}.")
    for name, value, most in (("steps", steps, MAX_STEPS), ("batch", batch, MAX_BATCH), ("jobs", jobs, MAX_MEMBERS)):
        if value is not None and not 1 <= value <= most:
            raise UsageError(f"--{name} must be from 1 to {most:,}, not {value}.")
    if rate is not None and not 0 < rate <= 1000:
        raise UsageError(f"--learning-rate must be above 0 and at most 1,000, not {rate}.")
    if jobs > 1 and world.size > 1:
        raise UsageError("Under torchrun all ranks train one model at a time. Leave out --jobs.")


def _refuse_given(reason: str, **options: object) -> None:
    if given := [f"--{name.replace('_', '-')}" for name, value in options.items() if value is not None]:
        raise UsageError(f"These options {reason}: {', '.join(given)}.")


def _train_tokenizer(pieces: list[str]) -> Tokenizer:
    """Byte-level BPE with no special tokens, so that any text has an exact encoding."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=VOCABULARY, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(pieces, trainer)
    return tokenizer


def _tokenize(tokenizer: Tokenizer, pieces: list[str]) -> NDArray[np.uint16]:
    batches = (tokenizer.encode_batch_fast(pieces[start : start + 64]) for start in range(0, len(pieces), 64))
    parts = [np.array(encoded.ids, dtype=np.uint16) for batch in batches for encoded in batch]
    return np.concatenate(parts or [np.empty(0, dtype=np.uint16)])
