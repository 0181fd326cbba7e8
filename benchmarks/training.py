"""Training steps beside the same model, optimizers, batches and precision in Transformers. The two take turns.

python -m benchmarks.training [--preset quick] [--length 2k] [--size small]
"""

import argparse
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
import torch
from tokenizers import Tokenizer, models

from benchmarks import peers
from ropebench.models import checkpoint, hardware
from ropebench.models.positions import Position
from ropebench.models.small import Transformer
from ropebench.options import parse_length
from ropebench.rope.config import RopeConfig
from ropebench.training.batches import make_batch
from ropebench.training.loop import NextToken, make_optimizers
from ropebench.training.recipe import make_recipe, make_shape
from ropebench.training.trainer import Trainer

WARM_UP, TIMED = 3, 12


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"preset": "standard", "length": "2k", "size": "small"}.items():
        parser.add_argument(f"--{name}", default=default)
    options, device = parser.parse_args(), hardware.pick_device(None)
    length, shape = parse_length(options.length), make_shape(options.size, None)
    recipe = make_recipe(options.preset, length, None)
    rope = RopeConfig({"rope_type": "default", "rope_theta": 1e4}, shape.head_dim, length, length)
    network = Transformer(shape, Position(), rope.geometry)
    network.initialise(0)
    with tempfile.TemporaryDirectory() as folder:
        checkpoint.save(Path(folder), checkpoint.Checkpoint(network, rope, Tokenizer(models.BPE())))
        theirs = peers.load(folder, {}, torch.float32, device).train()
    text = np.random.default_rng(0).zipf(1.5, 1 << 20).clip(max=2047).astype(np.uint16)
    objective = NextToken(network.to(device), rope.encoding(length), recipe, "auto", text, shape.vocab_size, 0)
    trainer = Trainer(objective, Path(folder, "none"))
    optimizers = make_optimizers(theirs, recipe)

    def our_step(step: int) -> float:
        loss, _ = trainer.gradients(step)
        trainer.update(1)
        return loss

    def their_step(step: int) -> float:
        inputs, targets = make_batch(text, shape.vocab_size, recipe.stage_at(step), 0, step)
        ids, labels = (torch.from_numpy(part).contiguous().to(device) for part in (inputs, targets))
        with torch.autocast(device.type, torch.bfloat16, enabled=objective.narrow):
            loss = theirs(ids, labels=labels, shift_labels=labels, use_cache=False).loss
        theirs.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1.0, foreach=True)
        for optimizer in optimizers:
            optimizer.step()
        return loss.item()

    print(f"{hardware.describe(device)}, {hardware.versions()}\n")
    print(f"| length | rows | our tokens/s | Transformers' | ratio | our loss | Transformers' |\n{'| --- ' * 7}|")
    first, totals = 0, np.zeros(2)
    for stage in recipe.stages:
        seconds, losses = ([], []), [0.0, 0.0]
        for step in range(first, first + WARM_UP + TIMED):
            for side, work in enumerate((our_step, their_step)):
                started = time.perf_counter()
                losses[side] = work(step)
                if device.type == "cuda":
                    torch.cuda.synchronize()
                seconds[side].append(time.perf_counter() - started)
        typical = np.array([median(side[WARM_UP:]) for side in seconds])
        totals += stage.steps * typical
        first += stage.steps
        ours, peer = stage.batch * stage.length / typical
        print(
            f"| {stage.length} | {stage.batch} | {ours:,.0f} | {peer:,.0f} | {ours / peer:.2f} "
            f"| {losses[0]:.3f} | {losses[1]:.3f} |",
            flush=True,
        )
    print(f"\nWeighted by the stages' steps, the ratio is {totals[1] / totals[0]:.2f}.")


if __name__ == "__main__":
    main()
