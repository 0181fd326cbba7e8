"""The settings that `recommend` tries, and dropping the clear losers among them early."""

from collections.abc import Callable
from dataclasses import dataclass

from ropebench.engines.formats import written
from ropebench.evaluation.folder import describe_model
from ropebench.evaluation.plan import plan_cell, reference_length
from ropebench.factor_search.context import SearchContext
from ropebench.factor_search.objective import Losses
from ropebench.factor_search.search import at_multiples
from ropebench.results.verdict import in_tiers
from ropebench.rope.catalog import parse_method
from ropebench.rope.encoding import Encoding
from ropebench.rope.settings import AS_PUBLISHED, Setting

# (method, multiple of length / trained length for its factor, multiple of the base). Under a tight budget, only the
# first are tried, so each family comes early.
TRIED = [
    *(("yarn", 1, 1), ("ntk", 2, 1), ("self-extend", 1, 1), ("yarn", 2, 1), ("ntk", 1, 1), ("rerope", 1, 1)),
    *(("mrrope", 1, 1), ("llama3", 1, 1), ("linear", 1, 1), ("yarn", 4, 1), ("ntk", 4, 1), ("mrrope", 2, 1)),
    *(("leaky-rerope", 1, 1), ("jet-long", 1, 1), ("llama3", 2, 1), ("ntk-by-parts", 1, 1), ("ntk-by-parts", 2, 1)),
    *(("mrrope", 4, 1), ("yarn", 1, 2), ("yarn", 1, 4), ("none", 1, 100), ("none", 1, 1000)),
]
# (samples, how many settings go on)
ROUNDS = ((1, 10), (2, 5), (4, 1))
# Roles beside the engines' names.
ANY, TABLE = "any", "table"


@dataclass(frozen=True)
class Candidate:
    setting: Setting
    encoding: Encoding
    roles: frozenset[str]
    """ANY; TABLE if a search can start from it; and each engine that runs it exactly."""


def engines_for(context: SearchContext, setting: Setting) -> set[str]:
    model, info = context.model, describe_model(context.model, context.splits.test)
    cell = plan_cell(model, setting, context.length, reference_length(model, context.length))
    return set(written(info, cell))


def candidates(context: SearchContext, engine: str | None) -> list[Candidate]:
    settings = [AS_PUBLISHED]
    for name, factor, base in TRIED:
        setting = Setting(parse_method(name), context.model.geometry.base * base if base > 1 else None)
        settings += at_multiples(context, setting, (factor,))
    found: dict[Encoding, Candidate] = {}
    for setting in settings:
        encoding = setting.table(context.model, context.length)
        roles = {ANY, *engines_for(context, setting)} | (set() if encoding.far else {TABLE})
        if engine is None or engine in roles:
            kept = roles if engine is None else {ANY, TABLE}
            found.setdefault(encoding, Candidate(setting, encoding, frozenset(kept)))
    return list(found.values())


def screen(context: SearchContext, field: list[Candidate], affords: Callable[[int], bool]) -> dict[str, Candidate]:
    """The best for each role, by successive halving on the selection samples, for as long as `affords(passes)`."""
    losses: dict[Candidate, Losses] = {}
    done = 0
    for count, kept in ROUNDS:
        if done and not affords(len(field) * (count - done)):
            break
        with context.objective.progress(len(field) * count, f"screening {len(field)} settings"):
            losses = {
                candidate: context.objective.losses(candidate.encoding, context.splits.validation[:count])
                for number, candidate in enumerate(field)
                if done or number < 3 or affords(1)
            }
        ranked = [candidate for tier in in_tiers((*loss, c) for c, loss in losses.items()) for candidate in tier]
        # The best two of each role go on, however they rank among the rest.
        roles = {role for candidate in ranked for role in candidate.roles}
        leaders = {role: [candidate for candidate in ranked if role in candidate.roles][:2] for role in sorted(roles)}
        field = [c for c in ranked if c in ranked[:kept] or any(c in pair for pair in leaders.values())]
        done = count
    return {role: pair[0] for role, pair in leaders.items()}
