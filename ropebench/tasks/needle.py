"""The needle task: runs of random tokens are hidden in the text, and repeated at its end."""

from dataclasses import dataclass

import numpy as np

from ropebench.data.samples import Sample
from ropebench.models.backend import Probe
from ropebench.models.model import Tokens
from ropebench.results.records import Metric
from ropebench.tasks.task import Task

DEPTHS, RUN, CUE = 8, 12, 4


@dataclass(frozen=True, eq=False)
class Needle:
    hidden: Tokens
    asked: Tokens
    """What stands at the input's end. Its last `answer` tokens are scored."""
    answer: int


class NeedleTask(Task):
    """One pass tests every depth: each needle lies within its own equal part of the text."""

    def draw_needles(self, rng: np.random.Generator, length: int) -> list[Needle]:
        return self.runs(rng, self.needles)

    def runs(self, rng: np.random.Generator, count: int) -> list[Needle]:
        return [Needle(run, run, RUN - CUE) for run in rng.choice(self.model.ordinary_tokens, (count, RUN))]

    def metrics(self) -> list[Metric]:
        loss = Metric("retrieval_nll", "loss", judged=False)
        about = "the share of tokens that the model copies correctly from random runs hidden throughout the input"
        return [Metric("retrieval", about=about, ranked_by=loss.name, by_depth=True), loss]

    def minimum_length(self, sample: Sample) -> int:
        needles = self.draw_needles(self.generator(sample), 0)
        hidden = len(needles) * max(len(needle.hidden) for needle in needles)
        return (self.model.bos is not None) + hidden + sum(len(needle.asked) for needle in needles)

    def probe(self, sample: Sample, length: int) -> Probe:
        rng = self.generator(sample)
        needles = self.draw_needles(rng, length)
        places, order = rng.random(len(needles)), rng.permutation(len(needles))
        tokens = self.window(sample, length)
        first, end = int(self.model.bos is not None), length - sum(len(needle.asked) for needle in needles)
        edges = first + np.arange(len(needles) + 1) * (end - first) // len(needles)
        for needle, place, low, high in zip(needles, places, edges[:-1], edges[1:], strict=True):
            start = low + int(place * (high - low - len(needle.hidden) + 1))
            tokens[start : start + len(needle.hidden)] = needle.hidden
        tokens[end:] = np.concatenate([needles[depth].asked for depth in order])
        stops = end + np.cumsum([len(needles[depth].asked) for depth in order])[np.argsort(order)]
        return Probe(tokens, [np.arange(stop - s.answer, stop) for s, stop in zip(needles, stops, strict=True)])
