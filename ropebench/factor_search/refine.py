"""From a starting setting to best.json: search, select, and keep the result only if it holds on held-out samples."""

import math
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ropebench.factor_search.context import SearchContext
from ropebench.factor_search.objective import Losses, Table
from ropebench.factor_search.strategies import STRATEGIES, Search
from ropebench.files import write_json
from ropebench.results.records import BEST, SEARCH, Cell, SearchRecord, TrailPoint, read_search
from ropebench.rope.longrope import LongRope
from ropebench.rope.settings import Setting

# The shares of the cost at which the strategy's choice is scored on the selection samples.
CHECKPOINTS = (1 / 8, 1 / 4, 1 / 2, 1)


@dataclass(frozen=True)
class Step:
    passes: int
    seconds: float
    table: Table


def explore(
    context: SearchContext, start: Table, strategy: str, budget: int, vary_pairs: bool, deadline: float
) -> list[Step]:
    """The strategy's choice against its cost, from the start on."""
    objective, trail = context.objective, [Step(0, 0.0, start)]
    search = Search(
        objective, context.splits.train, start, budget, vary_pairs, np.random.default_rng(objective.task.seed)
    )
    objective.passes, objective.seconds = 0, 0.0
    with objective.progress(budget, f"{strategy} search"):
        for table in STRATEGIES[strategy](search):
            trail.append(Step(objective.passes, objective.seconds, table))
            if time.monotonic() > deadline:
                break
    return trail


def refine(
    context: SearchContext,
    start: Setting,
    strategy: str,
    budget: int,
    vary_pairs: bool = True,
    deadline: float = math.inf,
) -> "Refinement":
    """Search from a setting, and score a few points of the way on the validation set."""
    origin = Table.of(start.table(context.model, context.length), context.model.geometry)
    trail = explore(context, origin, strategy, budget, vary_pairs, deadline)
    steps = dict.fromkeys([s for s in trail if s.passes <= share * trail[-1].passes][-1] for share in (0, *CHECKPOINTS))
    with context.objective.progress(len(steps) * len(context.splits.validation), "selecting"):
        losses = {step: context.objective.loss(step.table, context.splits.validation) for step in steps}
    points = [TrailPoint(step.passes, round(step.seconds, 3), loss) for step, loss in losses.items()]
    return Refinement(context, start, origin, min(losses, key=losses.__getitem__).table, strategy, budget, points)


@dataclass(frozen=True)
class Refinement:
    context: SearchContext
    start: Setting
    origin: Table
    table: Table
    strategy: str
    budget: int
    trail: list[TrailPoint]

    @property
    def path(self) -> Path:
        return self.context.folder / BEST

    def _content(self, table: Table) -> dict[str, Any]:
        facts = {"model": self.context.model.name, "length": self.context.length}
        return table.as_json() | facts | self.context.splits.record

    def candidates(self) -> list[Setting]:
        """The start, and the selected table if it is another."""
        found = Setting(LongRope.holding(self.path, self._content(self.table)))
        return [self.start] if self.table == self.origin else [self.start, found]

    def settle(self) -> bool:
        """Write best.json, once the candidates are measured on the test set. True if the search beat its start."""
        context, results = self.context, self.context.results()
        labels = [setting.canonical(context.model).label for setting in self.candidates()]
        cells = [results.settings.get(label, {}).get(context.length) if results else None for label in labels]
        shared = min((len(its) for cell in cells if cell for its in cell.results.values()), default=0)

        def loss(cell: Cell | None) -> float:
            if results is None or cell is None:
                return math.nan
            metrics = (results.metrics[name] for name in ("perplexity", "retrieval_nll"))
            return Losses(*(results.statistic(metric, cell, shared).value for metric in metrics)).total

        before, after = loss(cells[0]), loss(cells[-1])
        improved = after < before or (math.isnan(before) and not math.isnan(after))
        kept = labels[-1] if improved else labels[0]
        # A label names its file. So the cells of a table that best.json no longer holds must go, and those of this
        # table under the path that the folder had before it was moved.
        earlier = read_search(context.folder) if (context.folder / SEARCH).exists() else None
        stale = {labels[-1], *([earlier.setting] if earlier and earlier.improved else [])} - {kept}
        context.run.drop(lambda cell: cell.setting in stale)
        write_json(self.path, self._content(self.table if improved else self.origin))
        record = SearchRecord(
            strategy=self.strategy,
            start=self.start.label,
            budget=self.budget,
            trail=self.trail,
            improved=improved,
            setting=kept,
            model=self.context.model.name,
            length=self.context.length,
            held_out=[before, after],
            tables={"start": self.origin.as_json(), "selected": self.table.as_json()},
        )
        write_json(self.context.folder / SEARCH, record)
        return improved
