"""How often the verdict's whole procedure makes a false claim, on real per-sample results that are drawn again.

    python -m benchmarks.false_claims [--trials 2000]

One metric of a measured cell is shifted so that its true difference from the reference lies on or near the margin.
Samples are then drawn with replacement and judged after each round, as a sweep judges them.
"""

import argparse
import math
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from ropebench.evaluation.rounds import FIRST_ROUND, MOST_SAMPLES
from ropebench.results.model_results import ModelResults, open_results
from ropebench.results.verdict import ALLOWED_RISE, FAILS, KEPT_SHARE, UNDECIDED, WORKS, Verdict

RUN = Path(__file__).parents[1] / "results" / "published" / "all-spans-16k"
# For each metric, a real cell that lies near its margin.
CELLS = {"perplexity": ("yarn", 16384), "retrieval": ("ntk", 8192)}


class Tally(NamedTuple):
    wrong: int
    claims: int
    in_the_first_round: int
    trials: int


def simulate(run: ModelResults, name: str, inside: float, clustered: bool, trials: int, seed: int = 0) -> Tally:
    """The truth lies `inside` standard deviations of one sample within the margin. On the margin, any claim is wrong.

    If `clustered`, eight documents are drawn and then spans of those in turn. Otherwise each span is its own document.
    """
    metric, (setting, length), rng = run.metrics[name], CELLS[name], np.random.default_rng(seed)
    ours, theirs = (np.array(run.totals(metric, cell)) for cell in (run.settings[setting][length], run.reference))
    count, ours, theirs = ours[0, 1], ours[:, 0] / ours[:, 1], theirs[:, 0] / theirs[:, 1]
    names = np.array([sample.document for sample in run.info.samples[: len(ours)]])
    documents = [np.flatnonzero(names == each) for each in dict.fromkeys(names)]
    slack = ours - KEPT_SHARE * theirs if metric.higher_is_better else theirs + math.log1p(ALLOWED_RISE) - ours
    mean = np.mean([slack[spans].mean() for spans in documents]) if clustered else slack.mean()
    ours = ours + (inside * slack.std() - mean) * (1 if metric.higher_is_better else -1)

    def cell(label: str, values: np.ndarray) -> Any:
        results = [SimpleNamespace(key=label, scores={name: [[value * count], [count]]}) for value in values.tolist()]
        return SimpleNamespace(setting=label, length=0, results={metric.task: results})

    outcomes = Counter[tuple[str, bool]]()
    for _ in range(trials):
        chosen = rng.integers(len(documents), size=8)
        picks = rng.integers(len(ours), size=MOST_SAMPLES)
        if clustered:
            picks = np.array([rng.choice(documents[chosen[n % 8]]) for n in range(MOST_SAMPLES)])
        samples = [SimpleNamespace(document=n % 8 if clustered else n, hash=n) for n in range(MOST_SAMPLES)]
        info: Any = SimpleNamespace(samples=samples, reference_length=0)
        size, verdict = FIRST_ROUND, UNDECIDED
        while verdict == UNDECIDED and size <= MOST_SAMPLES:
            reference, other = cell("none", theirs[picks[:size]]), cell(setting, ours[picks[:size]])
            verdict = (
                Verdict(ModelResults("", info, {name: metric}, {"none": {0: reference}}, size)).judge(other).verdict
            )
            size *= 2
        outcomes[verdict, size == 2 * FIRST_ROUND] += 1
    claims = {key: number for key, number in outcomes.items() if key[0] != UNDECIDED}
    right = WORKS if inside > 0 else FAILS if inside < 0 else None
    wrong = sum(number for (verdict, _), number in claims.items() if verdict != right)
    return Tally(wrong, sum(claims.values()), sum(number for (_, first), number in claims.items() if first), trials)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=2000)
    run, trials = open_results(RUN, None), parser.parse_args().trials
    print("| metric | samples | inside the margin by | wrong | claims | in the first round |\n" + "| --- " * 6 + "|")
    for name, clustered in ((name, clustered) for name in CELLS for clustered in (False, True)):
        for inside in (-10, -1, -0.25, 0, 0.25, 1, 10):
            shares = (f"{number / trials:.1%}" for number in simulate(run, name, inside, clustered, trials)[:3])
            kind = "of 8 documents" if clustered else "independent"
            print(f"| {name} | {kind} | {inside} s.d. | {' | '.join(shares)} |")


if __name__ == "__main__":
    main()
