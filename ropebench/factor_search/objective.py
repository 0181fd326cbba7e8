"""What every strategy minimises: the loss on text plus the loss on needles, both from one forward pass."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ropebench import terminal
from ropebench.data.samples import Sample
from ropebench.errors import UsageError
from ropebench.factor_search.cache import EvalCache
from ropebench.kernels.inputs import Placement
from ropebench.models.backend import Probe
from ropebench.models.local import LocalBackend, within_memory
from ropebench.models.model import Model
from ropebench.rope.encoding import Encoding
from ropebench.rope.geometry import Floats, Geometry
from ropebench.tasks.needle import DEPTHS, RUN, Needle, NeedleTask

# Enough to repeat any score, and few enough to paste.
DIGITS = 5


@dataclass(frozen=True)
class Table:
    factors: tuple[float, ...]
    """How many times slower than in training each pair turns."""
    attention_factor: float

    @classmethod
    def rounded(cls, factors: ArrayLike, attention_factor: float) -> Self:
        *pairs, magnitude = (float(f"{value:.{DIGITS}g}") for value in np.append(factors, attention_factor))
        return cls(tuple(pairs), magnitude)

    @classmethod
    def of(cls, encoding: Encoding, geometry: Geometry) -> Self:
        return cls(tuple((geometry.frequencies / encoding.frequencies).tolist()), encoding.attention_factor)

    def encoding(self, geometry: Geometry) -> Encoding:
        return Encoding(tuple(geometry.frequencies / self.factors), self.attention_factor)

    def as_json(self) -> dict[str, object]:
        """As `longrope:file=` reads it."""
        return {"long_factor": list(self.factors), "attention_factor": self.attention_factor}


# What a gradient counts as, in forward passes.
GRADIENT_COST = 4
# One set of needles, and at most so many tokens of scored text, for this many tokens of input.
OBJECTIVE_TARGETS = 512
TOKENS_PER_SET, MAX_SETS = 4096, 4


class Losses(NamedTuple):
    text: float
    needle: float

    @property
    def total(self) -> float:
        return _total(*torch.tensor(self, dtype=torch.float64)).item()


def _total(text: Tensor, needle: Tensor) -> Tensor:
    """Above one nat, needles count by their logarithm.

    Where they are out of reach, their loss is ten nats or more, and its noise would drown the text's.
    """
    return text + needle.clamp(max=1) + needle.clamp(min=1).log()


class TextAndNeedle(NeedleTask):
    """The needle task's input, in which the last text tokens before the questions are scored too.

    A long input has room for more needles and more scored text, which steady the loss at almost no cost.
    """

    def draw_needles(self, rng: np.random.Generator, length: int) -> list[Needle]:
        return self.runs(rng, DEPTHS * _plenty(length))

    def minimum_length(self, sample: Sample) -> int:
        return super().minimum_length(sample) + 2 * DEPTHS

    def probe(self, sample: Sample, length: int) -> Probe:
        needles, plenty = super().probe(sample, length), _plenty(length)
        intact = np.flatnonzero((needles.tokens == self.window(sample, length))[1 : -plenty * DEPTHS * RUN]) + 1
        return Probe(needles.tokens, [intact[-plenty * self.targets :], np.concatenate(needles.groups)])


def _plenty(length: int) -> int:
    return min(max(length // TOKENS_PER_SET, 1), MAX_SETS)


class Objective:
    def __init__(self, backend: LocalBackend, task: TextAndNeedle, length: int, cache: EvalCache) -> None:
        self.backend, self.task, self.length, self.cache = backend, task, length, cache
        self.passes, self.seconds = 0, 0.0
        self._advance: Callable[[float, str], None] | None = None
        self._label = ""

    @property
    def model(self) -> Model:
        return self.task.model

    @contextmanager
    def progress(self, passes: int, label: str) -> Iterator[None]:
        """Show the evaluations inside the block as one stage."""
        with terminal.progress(passes) as self._advance:
            self._label = label
            yield
        self._advance = None

    def losses(self, encoding: Encoding, samples: list[Sample]) -> Losses:
        """Means over the samples. `encoding` is a plain RoPE model's. A result that is not finite is infinite."""
        adapted = self.model.adapt(encoding)

        def compute(probe: Probe) -> list[float]:
            losses, _ = self.backend.score(probe.tokens, np.concatenate(probe.groups), adapted)
            return [mean.item() for mean in _means(losses, probe)]

        means = np.mean([self._evaluate("losses", encoding, sample, 1, compute) for sample in samples], 0)
        return Losses(*means.tolist()) if np.isfinite(means).all() else Losses(math.inf, math.inf)

    def loss(self, table: Table, samples: list[Sample]) -> float:
        return self.losses(table.encoding(self.model.geometry), samples).total

    def gradient(self, table: Table, sample: Sample) -> Floats:
        """With respect to the logarithm of each pair's factor, and last that of the attention factor."""
        encoding = table.encoding(self.model.geometry)

        @torch.enable_grad()
        def compute(probe: Probe) -> list[float]:
            placement = Placement(self.model.adapt(encoding), self.length - 1, self.backend.device)
            frequencies = placement.near.frequencies
            logs = frequencies.new_zeros(len(frequencies) + 1, requires_grad=True)
            placement.vary(frequencies / logs[:-1].exp(), table.attention_factor * logs[-1].exp())
            losses, _ = self.backend.losses(probe.tokens, np.concatenate(probe.groups), placement)
            return torch.autograd.grad(_total(*_means(losses, probe)), logs)[0].tolist()

        return np.array(self._evaluate("gradient", encoding, sample, GRADIENT_COST, compute))

    def _evaluate(
        self, kind: str, encoding: Encoding, sample: Sample, cost: int, compute: Callable[[Probe], list[float]]
    ) -> Any:
        def attempt() -> list[float]:
            if (values := within_memory(lambda: compute(self.task.probe(sample, self.length)))) is None:
                advice = "--strategy evolution, which needs no gradients" if cost > 1 else "a shorter --length"
                raise UsageError(f"The search ran out of memory. Try a 16-bit --dtype, or {advice}.")
            return values

        values, seconds = self.cache.recall([kind, encoding, sample.hash, sample.index], attempt)
        self.passes, self.seconds = self.passes + cost, self.seconds + seconds
        if self._advance:
            self._advance(cost, self._label)
        return values


def _means(losses: Tensor, probe: Probe) -> list[Tensor]:
    return [part.mean() for part in losses.split([len(group) for group in probe.groups])]
