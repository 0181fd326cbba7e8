"""The text task: the same last tokens are scored at every length, so only the context differs."""

import math

import numpy as np

from ropebench.data.samples import Sample
from ropebench.models.backend import Probe, Request
from ropebench.models.model import LEAD_IN
from ropebench.results.records import Metric, Response
from ropebench.tasks.task import Scores, Task

SHORT_TEXT = "short-text"


class Text(Task):
    def minimum_length(self, sample: Sample) -> int:
        return self.targets + 1

    def probe(self, sample: Sample, length: int) -> Probe:
        return Probe(self.window(sample, length), [np.arange(length - self.targets, length)])

    def metrics(self) -> list[Metric]:
        gain = Metric("context_gain", "gain", judged=False, baseline="perplexity")
        bits = Metric("bits_per_byte", "loss", judged=False)
        about = "the exponential of the mean loss on the input's last tokens, which are the same at every length"
        return [Metric("perplexity", "perplexity", about=about, across_tokenizers=bits.name), bits, gain]

    def score(self, sample: Sample, request: Request, response: Response) -> Scores:
        before, scored = np.split(sample.tokens, [-self.targets])
        size = len(self.model.text_after(before[-LEAD_IN:].tolist(), scored.tolist()).encode())
        bits = sum(response.loss) / math.log(2)
        return super().score(sample, request, response) | {"bits_per_byte": (bits, max(1, size))}

    def short_task(self) -> Task:
        return ShortText(self.model, self.seed, self.targets, name=SHORT_TEXT)


class ShortText(Task):
    probe = Text.probe

    def metrics(self) -> list[Metric]:
        return [Metric("short_context_cost", "cost", judged=False, baseline="perplexity")]
