"""The text task: the same last tokens are scored at every length, so only the context differs."""

import numpy as np

from ropebench.data.samples import Sample
from ropebench.models.model import LEAD_IN
from ropebench.tasks.task import Probe, Task


class Text(Task):
    def minimum_length(self, sample: Sample) -> int:
        return self.targets + 1

    def probe(self, sample: Sample, length: int) -> Probe:
        tokens = self.window(sample, length)
        before, scored = np.split(sample.tokens, [-self.targets])
        size = len(self.model.text_after(before[-LEAD_IN:].tolist(), scored.tolist()).encode())
        return Probe(tokens, [np.arange(length - self.targets, length)], max(1, size))
