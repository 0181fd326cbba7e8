"""Three ways to improve a table. Each yields its current choice as it goes, and keeps within the budget."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from ropebench.data.samples import Sample
from ropebench.factor_search.objective import GRADIENT_COST, Objective, Table
from ropebench.factor_search.splits import TRAIN_INDEX
from ropebench.rope.geometry import Floats

PAIR_RATE, MAGNITUDE_RATE = 0.12, 0.015
MOMENTUM, SQUARES_MOMENTUM = 0.7, 0.95
# Pairs of a shorter wavelength tell neighbouring tokens apart, which is easily upset. Their steps shrink in proportion.
FREE_WAVELENGTH = 256

# LongRoPE's figures.
DOCUMENTS, POPULATION, PARENTS, CHILDREN, MUTATION_RATE = 5, 64, 32, 16, 0.3
MAGNITUDE_SPREAD = 0.05
GRID_POINTS = 50


@dataclass(frozen=True)
class Search:
    objective: Objective
    samples: list[Sample]
    start: Table
    budget: int
    """In forward passes."""
    vary_pairs: bool
    rng: np.random.Generator

    @property
    def evaluations(self) -> int:
        """How many tables the budget can compare on the same few samples."""
        return self.budget // len(self.samples[:DOCUMENTS])

    def fitness(self, table: Table) -> float:
        return self.objective.loss(table, self.samples[:DOCUMENTS])

    @property
    def ceiling(self) -> float:
        """The largest factor: LongRoPE's s + 1, where s is at least the start's."""
        return max(self.objective.length / self.objective.model.geometry.trained_length, *self.start.factors) + 1


def gradient(search: Search) -> Iterator[Table]:
    """Adam on the logarithms. Each step has one sample, and needles that no step had before."""
    wavelengths, steps = math.tau / search.objective.model.geometry.frequencies, search.budget // GRADIENT_COST
    rates = np.append(PAIR_RATE * np.minimum(1, wavelengths / FREE_WAVELENGTH) * search.vary_pairs, MAGNITUDE_RATE)
    table, logs = search.start, np.log([*search.start.factors, search.start.attention_factor])
    mean, square = np.zeros((2, len(logs)))
    order = itertools.cycle(search.rng.permutation(len(search.samples)))
    for step in range(1, steps + 1):
        sample = replace(search.samples[next(order)], index=TRAIN_INDEX + step)
        slope = search.objective.gradient(table, sample)
        if np.isfinite(slope).all():
            mean += (1 - MOMENTUM) * (slope - mean)
            square += (1 - SQUARES_MOMENTUM) * (slope**2 - square)
            direction = mean / (1 - MOMENTUM**step) / (np.sqrt(square / (1 - SQUARES_MOMENTUM**step)) + 1e-12)
            logs -= rates * min(1, 2 * (steps + 1 - step) / steps) * direction
            table = Table.rounded(np.exp(logs[:-1]), np.exp(logs[-1]))
        yield table


def evolution(search: Search) -> Iterator[Table]:
    """LongRoPE's search (Ding et al. 2024): factors never decrease with the pair, and the fittest breed."""
    rng, scores = search.rng, dict[Table, float]()

    def mutant(parents: list[Table]) -> Table:
        parent = parents[rng.integers(len(parents))]
        bounded = np.array([1, *np.clip(np.sort(parent.factors), 1, search.ceiling), search.ceiling])
        for pair in np.flatnonzero(rng.random(len(parent.factors)) < MUTATION_RATE * search.vary_pairs):
            bounded[pair + 1] = rng.uniform(bounded[pair], bounded[pair + 2])
        change = rng.normal(0, MAGNITUDE_SPREAD) * (rng.random() < MUTATION_RATE)
        factors = bounded[1:-1] if search.vary_pairs else parent.factors
        return Table.rounded(factors, parent.attention_factor * np.exp(change))

    def cross(parents: list[Table]) -> Table:
        first, second = ([*parents[n].factors, parents[n].attention_factor] for n in rng.integers(len(parents), size=2))
        mixed = np.where(rng.random(len(first)) < MUTATION_RATE, second, first)
        return Table.rounded(np.sort(mixed[:-1]) if search.vary_pairs else mixed[:-1], mixed[-1])

    def offspring() -> Iterator[Table]:
        yield search.start
        parents, breeding = [search.start], [mutant] * (POPULATION - 1)
        while True:
            for breed in breeding:
                child = breed(parents)
                while child in scores:
                    child = mutant([child])
                yield child
            parents, breeding = sorted(scores, key=scores.__getitem__)[:PARENTS], [mutant, cross] * CHILDREN

    best = search.start
    for table in itertools.islice(offspring(), search.evaluations):
        scores[table] = search.fitness(table)
        best = min(best, table, key=scores.__getitem__)
        yield best


def greedy(search: Search) -> Iterator[Table]:
    """One number at a time: the attention factor, then each pair from the slowest. The budget sets the grid."""
    values = np.array([*search.start.factors, search.start.attention_factor])
    varied = range(len(values) - 1, -1 if search.vary_pairs else len(values) - 2, -1)
    points = min(max((search.evaluations - 1) // len(varied), 3), GRID_POINTS)

    def grid(index: int) -> Floats:
        if index < len(values) - 1:
            return np.geomspace(1, search.ceiling, points)
        return values[-1] * np.geomspace(1 / 1.3, 1.3, points)

    best, lowest = search.start, search.fitness(search.start)
    trials = ((index, value) for index in varied for value in grid(index))
    for index, value in itertools.islice(trials, search.evaluations - 1):
        trial = np.array([*best.factors, best.attention_factor])
        trial[index] = value
        table = Table.rounded(trial[:-1], trial[-1])
        if (loss := search.fitness(table)) < lowest:
            best, lowest = table, loss
        yield best


STRATEGIES: dict[str, Callable[[Search], Iterator[Table]]] = {
    "gradient": gradient,
    "evolution": evolution,
    "greedy": greedy,
}
