"""The settings that `recommend` tries, and dropping the losers among them in rounds on the validation set."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ropebench.data.samples import Sample
from ropebench.engines.formats import written
from ropebench.evaluation.folder import RunFolder
from ropebench.evaluation.plan import plan_cell, plan_cells, reference_length
from ropebench.evaluation.rounds import Budget, measure
from ropebench.factor_search.context import SearchContext
from ropebench.files import evolve
from ropebench.models.backend import Probe, Request
from ropebench.results.model_results import model_results
from ropebench.results.records import CROP, SCREENING, Cell, Metric, Response, Screened
from ropebench.results.summary import changed
from ropebench.results.verdict import FAILS, Verdict
from ropebench.rope.catalog import parse_method
from ropebench.rope.encoding import Encoding
from ropebench.rope.settings import AS_PUBLISHED, Setting
from ropebench.tasks.needle import RUN, NeedleTask
from ropebench.tasks.task import Scores

# (method, multiple of length / trained length for its factor, multiple of the base). Under a tight budget, only the
# first are tried, so each family comes early.
TRIED = [
    *(("yarn", 1, 1), ("ntk", 2, 1), ("self-extend", 1, 1), ("yarn", 2, 1), ("ntk", 1, 1), ("rerope", 1, 1)),
    *(("mrrope", 1, 1), ("llama3", 1, 1), ("linear", 1, 1), ("yarn", 4, 1), ("ntk", 4, 1), ("mrrope", 2, 1)),
    *(("leaky-rerope", 1, 1), ("jet-long", 1, 1), ("llama3", 2, 1), ("ntk-by-parts", 1, 1), ("ntk-by-parts", 2, 1)),
    *(("mrrope", 4, 1), ("yarn", 1, 2), ("yarn", 1, 4), ("none", 1, 100), ("none", 1, 1000)),
]
# After so many samples, so many settings go on. The best two of each role do too, however they rank among the rest.
KEPT, KEPT_FOR_A_ROLE = {1: 10, 2: 5}, 2
# Roles beside the engines' names.
ANY, TABLE = "any", "table"


@dataclass(frozen=True)
class Candidate:
    setting: Setting
    encoding: Encoding
    roles: frozenset[str]
    """ANY; TABLE if a search can start from it; and each engine that runs it exactly."""


class Screen(NeedleTask):
    """Text and needles in one pass: the needles lie before the scored text, and are asked for after it."""

    def minimum_length(self, sample: Sample) -> int:
        return super().minimum_length(sample) + self.targets

    def probe(self, sample: Sample, length: int) -> Probe:
        hidden = super().probe(replace(sample, tokens=sample.tokens[: -self.targets]), length - self.targets)
        asked = self.needles * RUN
        text, start = sample.tokens[-asked - self.targets : -asked], length - asked - self.targets
        groups = [np.arange(start, start + self.targets), np.concatenate(hidden.groups) + self.targets]
        return Probe(np.insert(hidden.tokens, start, text), groups)

    def metrics(self) -> list[Metric]:
        return [Metric("perplexity", "perplexity"), *(evolve(metric, by_depth=False) for metric in super().metrics())]

    def score(self, sample: Sample, request: Request, response: Response) -> Scores:
        (text, needles), (targets, answers) = response.loss, response.tokens
        return {
            "perplexity": (text, targets),
            "retrieval": (response.hits[1], answers),
            "retrieval_nll": (needles, answers),
        }


def at_multiples(context: SearchContext, setting: Setting, multiples: tuple[int, ...]) -> list[Setting]:
    """The setting at fixed factors, as a server runs it."""
    if not setting.method.takes_factor or setting.method.source():
        return [setting]
    ratio = max(1, context.length / context.model.geometry.trained_length)
    return [replace(setting, factor=ratio * multiple) for multiple in multiples]


def engines_for(context: SearchContext, setting: Setting) -> set[str]:
    cell = plan_cell(context.model, setting, context.length, reference_length(context.model, context.length))
    return set(written(context.info, cell))


def candidates(context: SearchContext, engine: str | None) -> dict[str, Candidate]:
    """By label."""
    model, settings = context.model, [AS_PUBLISHED]
    for name, factor, base in TRIED:
        setting = Setting(parse_method(name), model.geometry.base * base if base > 1 else None)
        settings += at_multiples(context, setting, (factor,))
    found: dict[Encoding, Candidate] = {}
    for setting in settings:
        encoding = setting.table(model, context.length)
        roles = {ANY, *engines_for(context, setting)} | ({TABLE} if encoding.is_table else set())
        if (engine is None or engine in roles) and not setting.unsupported_reason(model, context.length):
            found.setdefault(
                encoding, Candidate(setting, encoding, frozenset(roles if engine is None else {ANY, TABLE}))
            )
    return {candidate.setting.canonical(model).label: candidate for candidate in found.values()}


def screen(
    context: SearchContext, field: dict[str, Candidate], deadline: float
) -> tuple[dict[str, Candidate], list[Screened]]:
    """The best and the safest candidate of each role, and what became of all. The passes get a run of their own."""
    backend, samples, config = context.backend, context.splits.validation, context.config
    room = reference_length(context.model, context.length) - 2 * config.needles * RUN
    config = evolve(config, targets=max(1, min(config.targets, room) // 2))
    task = Screen(context.model, config.seed, config.targets, name="screen", needles=config.needles)
    plan = plan_cells(backend, [each.setting for each in field.values()], [context.length], [task], samples, {})
    with RunFolder(context.folder / SCREENING) as folder:
        folder.enter(backend, samples, config, [task], {})
        budget = Budget(deadline=deadline, first_round=1, later_share=2)
        measure(folder, plan, lambda count: samples[:count], budget, partial(_going_on, field, context.length))
        assert folder.run is not None
    ranked, screened = [], []
    for verdict in map(Verdict, model_results(folder.run)):
        ranked = [cell for cells in _by_round(verdict, field, context.length) for cell in cells]
    leaders = dict[str, Candidate]()
    for role, cells in _by_role(field, ranked).items():
        leaders |= {role: field[cells[0].setting], f"safest {role}": field[safest(verdict, cells).setting]}
    for cell in ranked:
        changes = {metric.name: changed(verdict, metric, cell) for metric in verdict.results.judged}
        screened.append(Screened(cell.setting, _samples(cell), changes, field[cell.setting] in leaders.values()))
    return leaders, screened


def safest(verdict: Verdict, ranked: list[Cell]) -> Cell:
    """Of those that got as far as the first, the one furthest inside its nearest margin.

    The first in rank may owe its place to retrieval, with a perplexity too near the margin to be shown to work.
    """

    def room(cell: Cell) -> float:
        return min((check.slack / abs(check.margin) for check in verdict.judge(cell).checks if check.margin), default=0)

    return max((cell for cell in ranked if _samples(cell) == _samples(ranked[0])), key=room)


def _samples(cell: Cell) -> int:
    return max(map(len, cell.results.values()), default=0)


def _by_round(verdict: Verdict, field: dict[str, Candidate], length: int) -> list[list[Cell]]:
    """The candidates that reached each round, from the last round back, each in the verdict's order."""
    cells = [cell for cell in verdict.results.at(length) if cell.setting in field and cell.setting != CROP]
    counts = sorted({_samples(cell) for cell in cells} - {0}, reverse=True)
    return [verdict.rank(cell for cell in cells if _samples(cell) == count) for count in counts]


def _by_role(field: dict[str, Candidate], ranked: list[Cell]) -> dict[str, list[Cell]]:
    roles = sorted({role for cell in ranked for role in field[cell.setting].roles})
    return {role: [cell for cell in ranked if role in field[cell.setting].roles] for role in roles}


def _going_on(field: dict[str, Candidate], length: int, verdict: Verdict) -> list[tuple[Cell, set[str]]]:
    """The policy of the rounds: more samples for the settings that could still be the best for something."""
    ranked = next(iter(_by_round(verdict, field, length)), [])
    if not ranked or _samples(ranked[0]) not in KEPT:
        return []
    hopeful = [cell for cell in ranked[: KEPT[_samples(ranked[0])]] if verdict.judge(cell).verdict != FAILS]
    hopeful += [cell for cells in _by_role(field, ranked).values() for cell in cells[:KEPT_FOR_A_ROLE]]
    return [(cell, set(cell.results)) for cell in ranked if cell in hopeful]
