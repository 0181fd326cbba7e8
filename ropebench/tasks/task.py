"""What every task has in common: it turns a sample into a request, and the response into sums and counts."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from ropebench.data.samples import Sample
from ropebench.models.backend import Request, window
from ropebench.models.model import Model, Tokens
from ropebench.results.records import Metric, Response
from ropebench.rope.catalog import format_option

if TYPE_CHECKING:
    from ropebench.models.loading import ModelOptions

# For each metric, a sum and a count. Both may be sequences, with an entry for each group.
Scores = dict[str, tuple[float | Sequence[float], float | Sequence[float]]]


@dataclass(frozen=True, eq=False)
class Task(ABC):
    """Unless a subclass says otherwise, it measures accuracy and loss per token.

    Its own fields are its options, but for those with `repr=False`.
    """

    model: Model
    seed: int
    targets: int
    name: str = field(default="", kw_only=True)
    """As in `--tasks`, with any options."""
    needles: int = field(default=8, kw_only=True)
    chat: bool = field(default=True, kw_only=True)
    uses_chat: ClassVar[bool] = False
    """Whether `chat` changes its requests."""

    @classmethod
    def variants(cls, options: dict[str, Any]) -> dict[str, dict[str, Any]]:
        """The tasks that these options stand for: the options of each, under the one spelling that follows its name."""
        changed = (f.name for f in fields(cls) if f.name in options and options[f.name] != f.default)
        return {"".join(f":{key}={format_option(options[key])}" for key in changed): options}

    @property
    def reads_corpus(self) -> bool:
        """If not, its samples are independent, whichever documents they are named after."""
        return True

    def prepare(self, samples: list[Sample], folder: Path, options: "ModelOptions") -> None:  # noqa: B027
        """Called on every rank before these samples' requests are made, for work that the run folder should keep."""

    @abstractmethod
    def probe(self, sample: Sample, length: int) -> Request: ...

    def metrics(self) -> list[Metric]:
        loss = Metric(f"{self.name}_nll", "loss", judged=False)
        about = f"the share of the tokens scored by the {self.name} task that the model ranks first"
        return [Metric(f"{self.name}_accuracy", about=about, ranked_by=loss.name), loss]

    def score(self, sample: Sample, request: Request, response: Response) -> Scores:
        sums = {"accuracy": response.hits}
        return {metric.name: (sums.get(metric.kind, response.loss), response.tokens) for metric in self.metrics()}

    def transcript(self, sample: Sample, request: Request, response: Response) -> list[dict[str, Any]]:
        """For each question, its `prompt_tokens`, `output`, `expected` and `score`."""
        return []

    def cost(self, length: int) -> float:
        """About how many forward passes of this length one request is worth."""
        return 1

    def short_task(self) -> "Task | None":
        """A task that runs beside this one at the reference's length, under the encoding of the long input."""
        return None

    def minimum_length(self, sample: Sample) -> int:
        return 2

    def window(self, sample: Sample, length: int) -> Tokens:
        """The input at this length, as a copy that the task may overwrite."""
        return window(sample.tokens, length, self.model.bos)

    def generator(self, sample: Sample) -> np.random.Generator:
        """Depends on the seed and the sample alone, so every method and length meets the same draws."""
        return np.random.default_rng([self.seed, sample.index])
