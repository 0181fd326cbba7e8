"""`ropebench search`: per-pair factors and an attention factor, with the weights frozen."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from ropebench.errors import UsageError, choose
from ropebench.evaluation.prepare import DataOptions
from ropebench.evaluation.rounds import Budget
from ropebench.factor_search.context import SearchContext, SearchOptions, open_context
from ropebench.factor_search.refine import refine
from ropebench.factor_search.screening import TABLE, at_multiples, candidates
from ropebench.factor_search.strategies import DOCUMENTS, STRATEGIES
from ropebench.models.loading import ModelOptions
from ropebench.options import Listed, as_argument, format_length
from ropebench.report import search_report, style
from ropebench.results.records import read_search
from ropebench.rope.scaling import Crop
from ropebench.rope.settings import Setting, parse_settings
from ropebench.rope.windows import TwoWindow
from ropebench.terminal import log

MIN_BUDGET, MAX_BUDGET = 2 * DOCUMENTS, 10**6
# Times length / trained length.
FACTOR_MULTIPLES = (1, 2, 4)
# What `--factors` applies to if `--start` is not given.
FORMULAS = "yarn,ntk"
# After one validation sample, so many starting points get the others.
KEPT_STARTS = 6


@dataclass(frozen=True)
class SearchResult:
    table: Path
    """best.json, in the run folder."""
    improved: bool
    """If not, the table is the starting point's."""
    summary: pd.DataFrame
    commands: list[str]
    """One that sweeps the table, and one that exports it."""


def search(
    *,
    length: str | int,
    model: str | Path | None = None,
    corpus: str | Path | Sequence[str | Path] | None = None,
    field: str = "text",
    encoding: str | None = None,
    pack: bool = False,
    strategy: str = "gradient",
    budget: int = 160,
    start: Listed | None = None,
    factors: Listed | None = None,
    vary: str = "all",
    samples: int = 6,
    trained_length: str | int | None = None,
    kernel: str = "auto",
    device: str | None = None,
    dtype: str | None = None,
    seed: int = 0,
    out: str | Path | None = None,
) -> SearchResult:
    """Search from the best of the `start` methods, or resume doing so. The options are those of the command."""
    strategy, vary = (
        choose("strategy", strategy, STRATEGIES),
        choose("value of --vary", vary, ("all", "attention-factor")),
    )
    if not MIN_BUDGET <= budget <= MAX_BUDGET:
        raise UsageError(f"--budget must be from {MIN_BUDGET} to {MAX_BUDGET:,} forward passes, not {budget}.")
    starts = parse_settings(FORMULAS if start is None else start, None, "auto" if factors is None else factors)
    for setting in starts:
        if isinstance(setting.method, TwoWindow | Crop) or setting.method.logn:
            raise _not_a_table(setting)
    run_with = ModelOptions(trained_length=trained_length, kernel=kernel, device=device, dtype=dtype)
    data = DataOptions(corpus=corpus, field=field, encoding=encoding, pack=pack, samples=samples, seed=seed)
    options = SearchOptions(length=length, model=model, run_with=run_with, data=data, out=out)
    settings = {"strategy": strategy, "budget": budget, "start": [s.label for s in starts], "vary": vary}
    if start is None and factors is None:
        settings["start"] = "screened"
    with open_context("search", options, settings | {"choice of factors": factors is None}, starts) as context:
        if start is None and factors is None:
            starts = [each.setting for each in candidates(context, None).values() if TABLE in each.roles]
        elif factors is None:
            starts = [each for setting in starts for each in at_multiples(context, setting, FACTOR_MULTIPLES)]
        first = _best_start(context, starts)
        log(f"Starting from {first.label}.")
        refinement = refine(context, first, strategy, budget, vary == "all")
        context.measure(refinement.candidates(), [context.length], Budget(samples))
        improved = refinement.settle()
        with style.paper():
            style.save(
                search_report.progress_plot(read_search(context.folder)), context.folder / "search", style.OF_A_RUN
            )
    table, size = refinement.path, format_length(context.length)
    commands = [
        ["sweep", *options.flags(), f"--methods=longrope:file={table}", f"--lengths={size}"],
        ["export", as_argument(table), f"--length={size}", "--to=transformers"],
    ]
    return SearchResult(table, improved, context.run.summary, [shlex.join(["ropebench", *words]) for words in commands])


def _not_a_table(setting: Setting) -> UsageError:
    return UsageError(f"--start {setting.label} is not a table of frequencies. Start from one such as yarn.")


def _best_start(context: SearchContext, starts: list[Setting]) -> Setting:
    tables = {setting: setting.table(context.model, context.length) for setting in starts}
    for setting, table in tables.items():
        if not table.is_table or min(table.frequencies) <= 0:
            raise _not_a_table(setting)
    objective, samples, ranked = context.objective, context.splits.validation, list(tables)
    for some in (samples[:1], samples):
        with objective.progress(len(ranked) * len(some), "choosing a start"):
            losses = {setting: objective.losses(tables[setting], some).total for setting in ranked}
        ranked = sorted(ranked, key=losses.__getitem__)[:KEPT_STARTS]
    return ranked[0]
