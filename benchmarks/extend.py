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
from matplotlib.figure import Figure
from torch import Tensor

import ropebench
from ropebench import tables
from ropebench.options import format_length
from ropebench.report import style
from ropebench.results.model_results import open_results
from ropebench.results.records import CROP, PUBLISHED
from ropebench.results.statistics import relative_change
from ropebench.results.verdict import ALLOWED_RISE, KEPT_SHARE, Verdict
from ropebench.training import extension
from ropebench.training.distillation import REPEAT_WEIGHT, Distillation
from ropebench.training.extended_folder import CHECK
from ropebench.training.model_card import LABEL, verdict_section
from ropebench.training.short_inputs import ShortInput, draw_short_input

MAX_DRAWN_RISE = 100
MODELS = {"bundled": None, "pythia": "EleutherAI/pythia-70m", "smollm2": "HuggingFaceTB/SmolLM2-135M"}


class Unweighted(Distillation):
    def draw(self, step: int) -> ShortInput:
        short = super().draw(step)
        return replace(short, planted=np.ones_like(short.planted))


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


def draw_before_and_after(folder: Path) -> None:
    """The perplexity and retrieval of each setting at the full length, on the samples that it was judged on."""
    verdict = Verdict(open_results(folder, None))
    results, length = verdict.results, verdict.results.lengths[-1]
    cells, short = [cell for cell in results.at(length) if cell.setting != CROP], format_length(results.lengths[0])
    names = {PUBLISHED: "as published", LABEL: "ropebench extend"}
    rows = [f"{names.get(cell.setting, cell.setting)}: {verdict.judge(cell).verdict}" for cell in cells]
    colours = [style.COLOURS[2] if verdict.works(cell) else style.COLOURS[1] for cell in cells]
    with style.paper():
        figure = Figure((8, 2.3))
        text, needle = figure.subplots(1, 2, sharey=True)
        for axes, metric in ((text, results.metrics["perplexity"]), (needle, results.metrics["retrieval"])):
            checks = [verdict.check(metric, cell, results.reference) for cell in cells]
            if axes is text:
                values = [100 * relative_change(check.change.value) for check in checks]
                labels, margin = [f"{value:+,.{0 if value > 10 else 1}f}%" for value in values], 100 * ALLOWED_RISE
                axes.set(xlim=(min(0, *values), MAX_DRAWN_RISE), title=f"Perplexity, % above the original's at {short}")
            else:
                references = [check.margin / (KEPT_SHARE - 1) for check in checks]
                values = [100 * (1 + check.change.value / own) for check, own in zip(checks, references, strict=True)]
                labels, margin = [f"{value:.0f}%" for value in values], 100 * KEPT_SHARE
                axes.set(xlim=(0, 110), title=f"Retrieval, % of the original's at {short}")
            axes.barh(rows, values, color=colours, height=0.6)
            for row, (value, label) in enumerate(zip(values, labels, strict=True)):
                if value > (edge := axes.get_xlim()[1]):
                    axes.text(edge - 1, row, f"{label} →", ha="right", va="center")
                else:  # Clear of the margin's line.
                    axes.text(2 + (margin if margin - 15 < value < margin else value), row, label, va="center")
            axes.axvline(margin, color="0.3", linestyle="--", linewidth=1)
            axes.grid(visible=False)
        text.invert_yaxis()
        figure.suptitle(f"{results.model} at {format_length(length)}, on held-out text. Dashes mark the margins.")
        style.save(figure, folder / CHECK / "before-and-after")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="+")
    parser.add_argument("--books")
    parser.add_argument("--seeds", default="0")
    parser.add_argument("--out", type=Path, default=Path("checkpoints/extend"))
    for name, kind in {
        "minutes": float,
        "steps": int,
        "samples": int,
        "methods": str,
        "dtype": str,
        "tasks": str,
    }.items():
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
            if "tasks" not in options:
                draw_before_and_after(folder)
            tables.show([verdict_section(folder)])
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
            print(f"{folder}: {time.process_time() - started:.0f} CPU seconds in this command; {peak:.1f} GB at most.")


if __name__ == "__main__":
    main()
