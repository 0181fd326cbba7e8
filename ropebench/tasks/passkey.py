"""The passkey task: sentences in the text each give a code, and the input ends by asking for them."""

import numpy as np

from ropebench.data.samples import Sample
from ropebench.models.backend import Probe, Request
from ropebench.results.records import Metric, Response
from ropebench.tasks.needle import Needle, NeedleTask
from ropebench.tasks.task import Scores

PLACES = ("cellar", "garden", "harbour", "library", "stable", "tower", "kitchen", "market")
DEPTHS = 4


class Passkey(NeedleTask):
    def metrics(self) -> list[Metric]:
        about = "the share of five-digit codes, stated earlier in the input, that the model recalls exactly"
        return [Metric("passkey", about=about, ranked_by="passkey_nll"), Metric("passkey_nll", "loss", judged=False)]

    def score(self, sample: Sample, request: Request, response: Response) -> Scores:
        whole = [hits == size for hits, size in zip(response.hits, response.tokens, strict=True)]
        exact = [int(code and stop) for code, stop in zip(whole[:DEPTHS], whole[DEPTHS:], strict=True)]
        return {"passkey": (exact, [1] * DEPTHS), "passkey_nll": (response.loss[:DEPTHS], response.tokens[:DEPTHS])}

    def probe(self, sample: Sample, length: int) -> Probe:
        """The codes' groups, then their full stops'. A model that would add a digit has not recalled the code."""
        probe = super().probe(sample, length)
        return Probe(probe.tokens, [group[:-1] for group in probe.groups] + [group[-1:] for group in probe.groups])

    def draw_needles(self, rng: np.random.Generator, length: int) -> list[Needle]:
        places, codes = rng.choice(PLACES, DEPTHS, replace=False), rng.choice(90_000, DEPTHS, replace=False) + 10_000
        return [self._needle(place, int(code)) for place, code in zip(places, codes, strict=True)]

    def _needle(self, place: str, code: int) -> Needle:
        claim = f"The passkey for the {place} is"
        hidden = self.model.encode(f"\n\nKeep this in mind. {claim} {code}. You will be asked for it.\n\n")
        question = f"\n\nWhich passkey opens the {place}? {claim}"
        asked = self.model.encode(f"{question} {code}.")
        return Needle(np.array(hidden), np.array(asked), len(asked) - len(self.model.encode(question)))
