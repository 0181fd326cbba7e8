"""How the spread of the paired differences falls as one pass scores more tokens and more needles.

python -m benchmarks.variance [--model NAME] [--corpus PATH] [--method yarn] [--length 8k] [--samples 40]
"""

import argparse

import numpy as np

from ropebench.data.held_out import held_out_samples
from ropebench.data.sources import open_corpus
from ropebench.models.loading import ModelOptions, open_model
from ropebench.options import parse_length
from ropebench.rope.settings import AS_PUBLISHED, parse_setting
from ropebench.tasks.needle import NeedleTask
from ropebench.tasks.text import Text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"model": "bundled", "corpus": None, "method": "yarn", "length": "8k"}.items():
        parser.add_argument(f"--{name}", default=default)
    parser.add_argument("--samples", type=int, default=40)
    asked = parser.parse_args()
    backend, length = open_model(asked.model, ModelOptions()), parse_length(asked.length)
    model, trained = backend.model, backend.model.geometry.trained_length
    samples, _ = held_out_samples(open_corpus(asked.corpus), model.encode, length, asked.samples, [model.training])
    cells = (parse_setting(asked.method, None, "auto"), length), (AS_PUBLISHED, trained)

    def paired(task: Text | NeedleTask, part: int) -> np.ndarray:
        """(2, samples, scored tokens): the setting's losses or hits, then the reference's."""
        probes = ((task.probe(s, n), setting.encoding(model, n)) for setting, n in cells for s in samples)
        scores = [backend.score(p.tokens, np.concatenate(p.groups), encoding)[part].numpy() for p, encoding in probes]
        return np.reshape(scores, (2, len(samples), -1)).astype(float)

    print(f"{model.name}, {asked.method} at {asked.length}, {len(samples)} samples\n")
    print("| scored | reference | mean difference | standard deviation |\n" + "| --- " * 4 + "|")

    def row(label: str, scores: np.ndarray) -> None:
        ours, theirs = scores.mean(2)
        print(
            f"| {label} | {theirs.mean():.3f} | {(ours - theirs).mean():+.3f} | {np.std(ours - theirs, ddof=1):.4f} |"
        )

    losses = paired(Text(model, 0, trained * 3 // 4), 0)
    for eighths in (1, 2, 4, 6):
        row(f"{trained * eighths // 8} tokens", losses[..., -trained * eighths // 8 :])
    for needles in (8, 16, 32):
        row(f"{needles} needles", paired(NeedleTask(model, 0, 1, needles=needles), 1))


if __name__ == "__main__":
    main()
