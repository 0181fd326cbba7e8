"""The measurements of `extend`. Each is a checkpoint with its check under --out, so repeating a command resumes it.

python -m benchmarks.extend NAME... --books FOLDER [--seeds 0,1,2] [--out checkpoints/extend]

A name is MODEL-LENGTH, and then perhaps a variant: pythia-8k, smollm2-16k, bundled-16k-unweighted, pythia-8k-full.
`unweighted` leaves out the key weights. `full` is ordinary LoRA fine-tuning at the full length under YaRN, on the same
drills; give it five times the recipe's time with --minutes. The bundled model reads SymPy's source, not the books.
"""

import argparse
import resource
import time
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import ropebench
from ropebench import tables
from ropebench.training import extension
from ropebench.training.distillation import REPEAT_WEIGHT, Distillation
from ropebench.training.model_card import verdict_section
from ropebench.training.short_inputs import ShortInput, draw_short_input

MODELS = {"bundled": None, "pythia": "EleutherAI/pythia-70m", "smollm2": "HuggingFaceTB/SmolLM2-135M"}


class Unweighted(Distillation):
    def draw(self, step: int) -> ShortInput:
        short = super().draw(step)
        return replace(short, unique=np.ones_like(short.unique))


class FullLength(Distillation):
    """Next-token loss on a whole span of text, into which a short input's runs and repeats are written."""

    def __init__(self, *arguments: object) -> None:
        super().__init__(*arguments)
        self.network.table.requires_grad_(False)

    def forward(self, step: int) -> Tensor:
        rng, device = np.random.default_rng([self.seed, step]), self.network.table.frequencies.device
        span = self.text[rng.integers(len(self.text) - self.length + 1) :][: self.length].astype(np.int64)
        short = draw_short_input(rng, span, self.size, self.length, self.bos)
        span[short.positions] = short.tokens
        tokens, rows = torch.from_numpy(span).to(device), torch.arange(self.length, device=device)
        losses = F.cross_entropy(self.network(tokens, rows, None, rows[:-1]), tokens[1:], reduction="none")
        return losses.mean() + REPEAT_WEIGHT * losses[short.positions[short.repeat_rows]].mean()


VARIANTS = {"": Distillation, "unweighted": Unweighted, "full": FullLength}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="+")
    parser.add_argument("--books")
    parser.add_argument("--seeds", default="0")
    parser.add_argument("--out", type=Path, default=Path("checkpoints/extend"))
    for name, kind in {"minutes": float, "steps": int, "samples": int, "methods": str}.items():
        parser.add_argument(f"--{name}", type=kind, default=argparse.SUPPRESS)
    options = vars(parser.parse_args())
    names, books, seeds, out = (options.pop(name) for name in ("names", "books", "seeds", "out"))
    for name in names:
        model, length, variant = [*name.split("-"), ""][:3]
        if MODELS[model] and not books:
            parser.error(f"{name} needs --books.")
        for seed in map(int, seeds.split(",")):
            folder, started = out / f"{name}-seed{seed}", time.process_time()
            with patch.object(extension, "Distillation", VARIANTS[variant]):
                corpus = MODELS[model] and books
                ropebench.extend(model=MODELS[model], corpus=corpus, length=length, seed=seed, out=folder, **options)
            tables.show([verdict_section(folder)])
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
            print(f"{folder}: {time.process_time() - started:.0f} CPU seconds in this command; {peak:.1f} GB at most.")


if __name__ == "__main__":
    main()
