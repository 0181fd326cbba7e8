"""The CPU time to reach a standard error on multikey-2: many questions on each prefill, against one on each.

    OMP_NUM_THREADS=1 python benchmarks/branching.py --model HuggingFaceTB/SmolLM2-135M-Instruct --length 2k

A haystack is one cluster, so each standard error comes from the spread of the haystacks' mean scores. The time to
reach any given one is in proportion to seconds x standard error squared. The two ways take turns, and use different
haystacks.
"""

import argparse
import math
import time
from dataclasses import dataclass, field

import numpy as np
from scipy import stats

from ropebench.data.samples import Sample
from ropebench.models.loading import ModelOptions, open_model
from ropebench.models.local import LocalBackend
from ropebench.options import parse_length
from ropebench.tasks.catalog import parse_tasks
from ropebench.tasks.task import Task

TARGET_ERROR = 0.02
SINGLES_PER_TURN = 4


@dataclass
class Way:
    task: Task
    means: list[float] = field(default_factory=list)
    questions: int = 0
    seconds: float = 0

    def add_haystack(self, backend: LocalBackend, length: int) -> None:
        started, sample = time.process_time(), Sample(len(self.means), "", np.zeros(0, dtype=np.int64))
        request = self.task.probe(sample, length)
        response, _ = backend.answer(request, backend.model.published.encoding(length))
        ((marks, _),) = self.task.score(sample, request, response).values()
        self.seconds += time.process_time() - started
        self.means.append(float(np.mean(marks)))
        self.questions += len(marks)

    @property
    def seconds_to_target(self) -> float:
        return self.seconds * (stats.sem(self.means) / TARGET_ERROR) ** 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model")
    parser.add_argument("--length", type=parse_length, default="2k")
    parser.add_argument("--turns", type=int, default=16)
    parser.add_argument("--dtype")
    options = parser.parse_args()
    backend = open_model(options.model, ModelOptions(device="cpu", dtype=options.dtype))
    specs = parse_tasks("ruler:tasks=multikey-2,ruler:tasks=multikey-2:questions=1")
    branched, single = (Way(spec.build(backend.model, seed, 1)) for seed, spec in enumerate(specs))
    Way(single.task).add_haystack(backend, options.length)  # To warm up.
    for _ in range(options.turns):
        for way in (branched, *[single] * SINGLES_PER_TURN):
            way.add_haystack(backend, options.length)

    print(f"{backend.model.name} at {options.length} tokens, {backend.precision} on {backend.machine.device}")
    for name, way in (("branched", branched), ("one each", single)):
        print(
            f"{name}: {len(way.means)} prefills, {way.questions} questions, score {np.mean(way.means):.3f} with a "
            f"standard error of {stats.sem(way.means):.3f}, {way.seconds:.0f} CPU seconds; "
            f"{way.seconds_to_target:.0f} to reach {TARGET_ERROR}"
        )
    ratio = single.seconds_to_target / branched.seconds_to_target
    low, high = ratio / stats.f.ppf([0.975, 0.025], len(single.means) - 1, len(branched.means) - 1)
    gap = np.mean(branched.means) - np.mean(single.means)
    gap_error = math.hypot(stats.sem(branched.means), stats.sem(single.means))
    print(f"Branching is {ratio:.1f} times as fast (about {low:.1f} to {high:.1f}, at 95%).")
    print(f"The scores differ by {gap:.3f}, with a standard error of {gap_error:.3f}.")


if __name__ == "__main__":
    main()
