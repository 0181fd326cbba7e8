"""The passkey task: sentences in the text each give a code, and the input ends by asking for them."""

import numpy as np

from ropebench.data.samples import Sample
from ropebench.models.backend import Request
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
        exact = [int(hits == size) for hits, size in zip(response.hits, response.tokens, strict=True)]
        return super().score(sample, request, response) | {"passkey": (exact, [1] * len(exact))}

    def draw_needles(self, rng: np.random.Generator, length: int) -> list[Needle]:
        places, codes = rng.choice(PLACES, DEPTHS, replace=False), rng.choice(90_000, DEPTHS, replace=False) + 10_000
        return [self._needle(place, code) for place, code in zip(places, codes, strict=True)]

    def _needle(self, place: str, code: int) -> Needle:
        claim = f"The passkey for the {place} is"
        hidden = self.model.encode(f"\n\nKeep this in mind. {claim} {code}. You will be asked for it.\n\n")
        question = f"\n\nWhich passkey opens the {place}? {claim}"
        asked = self.model.encode(f"{question} {code}")
        return Needle(np.array(hidden), np.array(asked), len(asked) - len(self.model.encode(question)))
