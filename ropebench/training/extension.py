"""One run of `extend`'s training: what is refused before it starts, and the way from there to a checkpoint."""

import hashlib
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ropebench.data.held_out import held_out_samples, split_corpus
from ropebench.data.samples import Sample
from ropebench.distributed import on_rank_zero, world
from ropebench.engines.formats import runs_checkpoint
from ropebench.errors import UsageError
from ropebench.evaluation.prepare import DataOptions, prepare
from ropebench.files import write_json
from ropebench.models import configs, hardware, memory, sources
from ropebench.models.checks import Unsupported
from ropebench.models.loading import ModelOptions, describe_model
from ropebench.models.model import Model
from ropebench.options import format_length
from ropebench.results.training import TRAINING, describe_training
from ropebench.rope.config import RopeConfig
from ropebench.terminal import log
from ropebench.training import extended_folder
from ropebench.training.distillation import WARM_UP_STEPS, Budget, Distillation, default_steps
from ropebench.training.scalings import SCALINGS, starting_points, with_table
from ropebench.training.short_inputs import MIN_SIZE, SCORED_SHARE, SIZE
from ropebench.training.student import check_architecture, load_student, needed_bytes
from ropebench.training.trainer import SNAPSHOT, Diverged, Trainer

# Training needs little text, and the verdict needs many documents.
HELD_OUT_EVERY, ENOUGH_CHARACTERS = 2, 1 << 24
# Tokenizing is slow, so of more text only evenly spread blocks are taken. A block is long enough for about two spans.
TOKENIZED_BLOCKS, MIN_BLOCK_CHARACTERS, BLOCK_CHARACTERS_PER_TOKEN = 64, 1 << 16, 8
# With fewer, the learning rate would begin to fall before it has risen.
MIN_TIMED_STEPS = 2 * WARM_UP_STEPS
UNTRAINABLE_FORMATS = {
    "gguf": "is a GGUF file. Extend the checkpoint that it was converted from.",
    "peft": "is an adapter. Merge it into its base model first.",
}


@dataclass(frozen=True)
class Extension:
    model: Model
    original: Path
    config: Any
    """Transformers' config of the original."""
    rope: RopeConfig
    """The scaling at the first step."""
    text: NDArray[np.int32]
    held_out: Sample
    """The first sample of the check."""
    budget: Budget
    steps_given: bool
    device: torch.device
    dtype: torch.dtype
    record: dict[str, Any]
    """The start of its training.json. Its `settings` identify the run."""

    def train(self, folder: Path) -> None:
        if steps := on_rank_zero(lambda: extended_folder.trained_steps(folder, self.record, self.steps_given)):
            log(f"{folder} is already trained, for {steps:,} steps. To train for another time, choose another --out.")
            return
        seed, size, length = (self.record["settings"][key] for key in ("seed", "input_tokens", "length"))
        with _refusing(self.model):
            student = load_student(self.original, self.config, self.rope, self.device, self.dtype, seed)
        learns_table = self.rope.kind == "longrope"
        student.table.requires_grad_(learns_table)
        distillation = Distillation(student, self.text, self.model.bos, size, length, self.budget, seed)
        trainer = Trainer(distillation, folder / SNAPSHOT)
        self._announce(trainer)
        on_rank_zero(lambda: write_json(folder / TRAINING, self.record))
        try:
            trainer.run(folder.resolve().name)
        except Diverged as divergence:
            advice = "" if self.dtype == torch.float32 else " Try --dtype float32."
            raise UsageError(f"Training diverged {divergence}, so no checkpoint was written.{advice}") from None
        rope = with_table(self.rope, student.table.encoding()) if learns_table else self.rope
        facts = {"steps": len(trainer.curve), "ranks": world.size, "seconds": round(trainer.curve[-1][-1])}
        record = self.record | facts | {"device": hardware.describe(self.device), "versions": hardware.versions()}
        on_rank_zero(lambda: extended_folder.finish(folder, student, rope, self.original, record, trainer.curve))

    def _announce(self, trainer: Trainer) -> None:
        trainer.gradients(0)  # The first pass is slow, while kernels are chosen.
        started = time.monotonic()
        trainer.gradients(0)
        step_seconds = on_rank_zero(lambda: time.monotonic() - started)
        steps = min(self.budget.steps, self.budget.seconds / step_seconds)
        if steps < min(self.budget.steps, MIN_TIMED_STEPS):
            raise UsageError(
                f"A step takes {step_seconds:.2g} seconds, so training would end before step {MIN_TIMED_STEPS}. "
                f"Multiply --minutes by {math.ceil(MIN_TIMED_STEPS / steps):,} or more, or leave it out."
            )
        settings, duration = self.record["settings"], timedelta(seconds=round(steps * step_seconds))
        log(
            f"Training under {settings['scaling']} takes about {duration} in all, "
            f"for {round(steps):,} steps in which {settings['input_tokens']:,} tokens stand for up to "
            f"{format_length(settings['length'])}. The check follows."
        )


def plan_extension(
    source: str | Path | None, options: ModelOptions, data: DataOptions, length: int, engine: str, budget: Budget
) -> Extension:
    """Open the model and read the text. Whatever would stop the training or the check is refused now."""
    source = configs.BUNDLED_NAME if source is None else source
    original = sources.locate(source, weights=False)
    model, resolved = describe_model(source, options.trained_length), configs.resolve(original.config, source)
    trained = model.geometry.trained_length
    if length <= trained:
        raise UsageError(
            f"{model.name} was trained at {format_length(trained)}, so --length {format_length(length)} would not "
            "extend it. Give a longer one or, if its config overstates its length, --trained-length."
        )
    with _refusing(model):
        if original.format in UNTRAINABLE_FORMATS:
            raise Unsupported(UNTRAINABLE_FORMATS[original.format])
        if trained < MIN_SIZE:
            raise Unsupported(f"was trained at {trained} tokens, and a training input needs {MIN_SIZE}.")
        check_architecture(resolved, length)

    prepared = prepare(source, options, data, [])
    backend, model = prepared.backend, prepared.backend.model
    runnable = (
        r for r in starting_points(model.published, model.geometry, length) if runs_checkpoint(engine, model.config, r)
    )
    if (rope := next(runnable, None)) is None:
        raise UsageError(f"{engine} runs no scaling that {model.name} could be trained under. Choose another --engine.")

    steps_given = math.isfinite(budget.steps)
    if not steps_given and math.isinf(budget.seconds):
        budget = Budget(default_steps(length / trained), math.inf)
    size = min(SIZE, trained)
    dtype = torch.float32 if backend.dtype == torch.float16 else backend.dtype  # Gradients underflow in float16.
    memory.check_length(backend, length)
    needed = needed_bytes(resolved.config, dtype, size, int(SCORED_SHARE * size))
    if needed > (room := memory.capacity(backend.device)):
        advice = (
            "Use --dtype bfloat16, or more memory." if dtype == torch.float32 else "Each rank holds the whole model."
        )
        raise UsageError(
            f"Extending {model.name} needs at least {needed / 1e9:,.2f} GB, "
            f"and {backend.device} has {room / 1e9:,.2f} GB. {advice}"
        )

    pieces, seen = split_corpus(
        prepared.corpus, model.training, held_out_every=HELD_OUT_EVERY, enough=ENOUGH_CHARACTERS
    )
    whole = "".join(pieces)
    text = _tokenize(model, whole, length)
    if len(text) < length:
        raise UsageError(
            f"{prepared.corpus.name} is too short. Half of it is kept for the check, which leaves {len(text):,} tokens "
            f"to train on, and --length {format_length(length)} needs {length:,}. Add text."
        )
    (sample,), _ = held_out_samples(prepared.corpus, model.encode, length, 1, [model.training, seen])

    parent = describe_training(original.folder)
    origin = {"recipe": parent.recipe if parent else model.name, "weights": model.fingerprint}
    settings: dict[str, Any] = {"from": origin | {"recipe_id": parent.recipe_id if parent else model.fingerprint}}
    settings |= {"scaling": SCALINGS[rope.kind], "base": model.geometry.base, "trained_length": trained}
    settings |= {"length": length, "input_tokens": size, "dtype": hardware.dtype_name(dtype), "seed": data.seed}
    settings |= {name: limit if math.isfinite(limit) else None for name, limit in asdict(budget).items()}
    settings["text"] = hashlib.sha256(whole.encode()).hexdigest()[:32]
    record = {extended_folder.ORIGINAL: model.name, "settings": settings, "corpus": prepared.corpus.name} | seen
    return Extension(
        model, original.folder, resolved.config, rope, text, sample, budget, steps_given, backend.device, dtype, record
    )


def _tokenize(model: Model, text: str, length: int) -> NDArray[np.int32]:
    block = max(MIN_BLOCK_CHARACTERS, BLOCK_CHARACTERS_PER_TOKEN * length)
    stride = block * max(1, math.ceil(len(text) / block / TOKENIZED_BLOCKS))
    blocks = [text[start : start + block] for start in range(0, len(text), stride)]
    encoded = model.tokenizer.encode_batch_fast(blocks, add_special_tokens=False)
    return np.fromiter((token for each in encoded for token in each.ids), np.int32)


@contextmanager
def _refusing(model: Model) -> Iterator[None]:
    try:
        yield
    except Unsupported as reason:
        sentence = f"It {str(reason).removesuffix('.')}."
        raise UsageError(f"{model.name} ({model.config.model_type}) cannot be extended. {sentence}") from None
