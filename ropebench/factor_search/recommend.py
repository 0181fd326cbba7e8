"""`ropebench recommend`: from a model and a length to a decision."""

import math
import shlex
import time
from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import numpy as np

from ropebench.engines.formats import ENGINES
from ropebench.errors import UsageError, choose
from ropebench.evaluation.plan import reference_length, work
from ropebench.evaluation.prepare import DataOptions
from ropebench.evaluation.rounds import FIRST_ROUND, Budget, deadline_after
from ropebench.factor_search import screening
from ropebench.factor_search.context import SearchContext, SearchOptions, open_context
from ropebench.factor_search.objective import Table
from ropebench.factor_search.refine import CHECKPOINTS, Refinement, refine
from ropebench.factor_search.screening import Candidate
from ropebench.factor_search.splits import VALIDATION_SAMPLES
from ropebench.files import evolve, read_json, slug, write_json
from ropebench.models.loading import ModelOptions
from ropebench.models.local import within_memory
from ropebench.options import format_length, parse_lengths
from ropebench.report.recommendation import Recommendation, read_recommendation
from ropebench.results.records import (
    BEST,
    RECOMMEND,
    SEARCH,
    RecommendRecord,
    Screened,
    load_run,
    read_recommend,
    read_search,
)
from ropebench.results.verdict import FAILS, Verdict
from ropebench.rope.catalog import parse_method
from ropebench.rope.encoding import Encoding
from ropebench.rope.longrope import LongRope
from ropebench.rope.settings import Setting
from ropebench.tables import Code
from ropebench.terminal import log

SEARCH_BUDGET, MIN_SEARCH_BUDGET = 160, 16
# Of a time budget: what the plan may use, and what screening and confirming get of that.
USABLE, SCREENING_SHARE, CONFIRMING_SHARE = 0.9, 0.3, 0.4
# For forecasts: passes for each screened setting, the finalists, and the fewest settings that are worth screening.
PASSES_PER_CANDIDATE, TYPICAL_FINALISTS, FEWEST_CANDIDATES = 2.2, 4, 3
# The finalists are few, so later rounds may cost this many times the first.
LATER_SHARE = 2
WARM_UP_TOKENS = 2048


def recommend(
    *,
    length: str | int,
    model: str | Path | None = None,
    corpus: str | Path | Sequence[str | Path] | None = None,
    field: str = "text",
    encoding: str | None = None,
    pack: bool = False,
    engine: str | None = None,
    minutes: float | None = None,
    samples: int | None = None,
    trained_length: str | int | None = None,
    kernel: str = "auto",
    device: str | None = None,
    dtype: str | None = None,
    seed: int = 0,
    out: str | Path | None = None,
) -> Recommendation:
    """Screen the published methods, refine the best table, and confirm the finalists on fresh samples."""
    engine = None if engine is None else choose("engine", engine, ENGINES)
    deadline = deadline_after(minutes and USABLE * minutes)
    run_with = ModelOptions(trained_length=trained_length, kernel=kernel, device=device, dtype=dtype)
    data = DataOptions(corpus=corpus, field=field, encoding=encoding, pack=pack, samples=samples, seed=seed)
    options = SearchOptions(length=length, model=model, run_with=run_with, data=data, out=out)
    with open_context("recommend", options, {"engine": engine}) as context:
        path, budget = context.folder / RECOMMEND, Budget(samples, deadline, later_share=LATER_SHARE)
        if not (tried := screening.candidates(context, engine)):
            raise UsageError(f"{engine} cannot run any setting of {context.model.name} exactly. Leave out --engine.")
        if not path.exists():
            screened = _decide(context, tried, engine, budget)
            write_json(path, RecommendRecord(context.model.name, context.length, engine, samples, minutes, screened))
        elif _asks_for_more(earlier := read_recommend(context.folder), samples, minutes):
            _confirm(context, _finalists(context, tried), budget)
            write_json(path, evolve(earlier, samples=samples, minutes=minutes))
    result = read_recommendation(load_run(context.folder))
    if result.verdict == FAILS:
        result.sections[0].blocks.extend(
            ["A short training may make it work. Try:", _extend_command(context, options, engine)]
        )
    return result


def _extend_command(context: SearchContext, options: SearchOptions, engine: str | None) -> Code:
    length = format_length(context.length)
    out = Path("checkpoints", f"{slug(context.model.name.rpartition('/')[2])}-{length}")
    engines = [f"--engine={engine}"] if engine else []
    return Code(shlex.join(["ropebench", "extend", *options.flags(), f"--length={length}", *engines, f"--out={out}"]))


def _asks_for_more(earlier: RecommendRecord, samples: int | None, minutes: float | None) -> bool:
    """A finished recommendation keeps its finalists. Only their samples can grow."""
    return minutes is None or minutes > (earlier.minutes or 0) or (samples or 0) > (earlier.samples or 0)


def _finalists(context: SearchContext, field: dict[str, Candidate]) -> list[Setting]:
    results = context.results()
    cells = {cell.setting: cell for cell in results.at(context.length)} if results else {}
    found = [candidate.setting for label, candidate in field.items() if label in cells]
    if (context.folder / SEARCH).exists() and (search := read_search(context.folder)).improved:
        # Under the name that it was measured by, wherever the folder lies now.
        table = parse_method(cells[search.setting].method)
        assert isinstance(table, LongRope)
        found.append(Setting(LongRope.holding(table.file, read_json(context.folder / BEST))))
    return found


def _lengths(context: SearchContext) -> list[int]:
    return parse_lengths(f"{reference_length(context.model, context.length)}..{context.length}")


def _seconds_per_pass(context: SearchContext, encoding: Encoding) -> float:
    objective, backend, samples = context.objective, context.backend, context.splits.validation
    # The first pass compiles kernels. On a CPU a short one does that too.
    tokens = samples[0].tokens[: WARM_UP_TOKENS if backend.device.type == "cpu" else None]
    last = np.arange(len(tokens) // 2, len(tokens))[-objective.task.targets :]
    within_memory(lambda: backend.score(tokens, last, context.model.adapt(encoding)))
    objective.losses(encoding, samples[:1])
    return objective.seconds


def _decide(context: SearchContext, field: dict[str, Candidate], engine: str | None, budget: Budget) -> list[Screened]:
    """Screen, refine and confirm. Costs are in forward passes at the asked length."""
    model, pace = context.model, _seconds_per_pass(context, next(iter(field.values())).encoding)

    def passes_left() -> float:
        return (budget.deadline - time.monotonic()) / pace

    def duration(passes: float) -> timedelta:
        return timedelta(seconds=math.ceil(passes * pace))

    # One more sample for the finalists is two tasks at each length. The control `none` is one more setting.
    per_sample = (
        2 * (TYPICAL_FINALISTS + 1) * sum(work(model, n) for n in _lengths(context)) / work(model, context.length)
    )
    confirming, selecting = (budget.samples or 2 * FIRST_ROUND) * per_sample, len(CHECKPOINTS) * VALIDATION_SAMPLES
    searching = SEARCH_BUDGET if _runs_any_table(context, engine) else 0
    available, least = passes_left(), FEWEST_CANDIDATES + 2 * per_sample
    if available < least:
        raise UsageError(f"The least that would mean anything takes {duration(least / USABLE)} here. Raise --minutes.")
    full = PASSES_PER_CANDIDATE * len(field) + (searching + selecting if searching else 0) + confirming
    log(f"Expected time: {duration(min(full, available))}{', cut down to fit the budget' if full > available else ''}.")

    confirming = min(confirming, max(2 * per_sample, CONFIRMING_SHARE * available))
    kept = max(confirming, (1 - SCREENING_SHARE) * available) if full > available else confirming
    leaders, screened = screening.screen(context, field, budget.deadline - kept * pace)
    finalists, refinement = [candidate.setting for candidate in leaders.values()], None
    searching = int(min(searching, passes_left() - confirming - selecting))
    if searching >= MIN_SEARCH_BUDGET and screening.TABLE in leaders:
        deadline = budget.deadline - (confirming + selecting) * pace
        refinement = refine(context, leaders[screening.TABLE].setting, "gradient", searching, deadline=deadline)
        finalists += refinement.candidates()
    _confirm(context, finalists, budget, refinement)
    return screened


def _confirm(
    context: SearchContext, finalists: list[Setting], budget: Budget, refinement: Refinement | None = None
) -> None:
    lengths = _lengths(context)
    context.measure(finalists, lengths, budget)
    if refinement:
        refinement.settle()
    verdict = Verdict(results) if (results := context.results()) else None
    if verdict and len(lengths) > 2 and not any(map(verdict.works, verdict.rank(verdict.results.at(context.length)))):
        # A factor chosen for this length may be too much for a shorter one, at which the method still works.
        formulas = [replace(setting, factor=None) for setting in finalists if not setting.method.source()]
        context.measure(formulas, lengths[:-1], Budget(budget.samples, budget.deadline))


def _runs_any_table(context: SearchContext, engine: str | None) -> bool:
    irregular = Table(tuple(2.0 + context.model.geometry.pairs % 2), 1.0)
    setting = Setting(LongRope.holding(context.folder, irregular.as_json()))
    return engine is None or engine in screening.engines_for(context, setting)
