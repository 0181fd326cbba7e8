"""`ropebench recommend`: from a model and a length to a decision."""

import math
import time
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import numpy as np

from ropebench.engines.formats import ENGINES
from ropebench.errors import UsageError, choose
from ropebench.evaluation.plan import reference_length, work
from ropebench.evaluation.prepare import DataOptions
from ropebench.factor_search import screening
from ropebench.factor_search.context import SearchContext, SearchOptions, open_context
from ropebench.factor_search.objective import Table
from ropebench.factor_search.refine import CHECKPOINTS, refine
from ropebench.factor_search.splits import VALIDATION_SAMPLES
from ropebench.files import write_json
from ropebench.models.loading import ModelOptions
from ropebench.models.local import within_memory
from ropebench.options import parse_lengths
from ropebench.report.recommendation import Recommendation, read_recommendation
from ropebench.results.records import CROP, RECOMMEND, RecommendRecord, load_run
from ropebench.results.verdict import Verdict
from ropebench.rope.longrope import LongRope
from ropebench.rope.settings import AS_PUBLISHED, Setting
from ropebench.terminal import log

SEARCH_BUDGET, MIN_SEARCH_BUDGET = 160, 16
MIN_SAMPLES = 2
# Of a time budget: what the plan may use, what screening may use of that, and what confirming may.
USABLE, SCREENING_SHARE, CONFIRMING_SHARE = 0.9, 0.3, 0.4
TYPICAL_FINALISTS = 4
WARM_UP_TOKENS = 2048


class _Clock:
    """Counts time in forward passes at the asked length."""

    def __init__(self, context: SearchContext, first: screening.Candidate, end: float) -> None:
        objective, model = context.objective, context.model
        # The first pass compiles kernels. On a CPU a short one does that too.
        tokens = context.splits.validation[0].tokens[
            : WARM_UP_TOKENS if objective.backend.device.type == "cpu" else None
        ]
        last = np.arange(len(tokens) // 2, len(tokens))[-objective.task.targets :]
        within_memory(lambda: objective.backend.score(tokens, last, model.adapt(first.encoding)))
        objective.losses(first.encoding, context.splits.validation[:1])
        self.seconds_per_pass, self.end = objective.seconds, end

    def left(self) -> float:
        return (self.end - time.monotonic()) / self.seconds_per_pass

    def spell(self, passes: float) -> str:
        return str(timedelta(seconds=math.ceil(passes * self.seconds_per_pass)))


def recommend(
    *,
    length: str | int,
    model: str | Path | None = None,
    corpus: str | Path | None = None,
    field: str = "text",
    engine: str | None = None,
    minutes: float | None = None,
    samples: int = 8,
    trained_length: str | int | None = None,
    kernel: str = "auto",
    device: str | None = None,
    dtype: str | None = None,
    seed: int = 0,
    out: str | Path | None = None,
) -> Recommendation:
    """Screen the published methods, refine the best table, and confirm the finalists on fresh samples."""
    engine = None if engine is None else choose("engine", engine, ENGINES)
    if minutes is not None and not minutes > 0:
        raise UsageError(f"--minutes must be above 0, not {minutes}.")
    end = time.monotonic() + USABLE * 60 * (minutes or math.inf)
    run_with = ModelOptions(trained_length=trained_length, kernel=kernel, device=device, dtype=dtype)
    data = DataOptions(corpus=corpus, field=field, samples=samples, seed=seed)
    options = SearchOptions(length=length, model=model, run_with=run_with, data=data, out=out)
    with open_context("recommend", options, {"engine": engine}) as context:
        _decide(context, engine, end)
        write_json(context.folder / RECOMMEND, RecommendRecord(context.model.name, context.length, engine))
    return read_recommendation(load_run(context.folder))


def _decide(context: SearchContext, engine: str | None, end: float) -> None:
    model, length = context.model, context.length
    if not (field := screening.candidates(context, engine)):
        raise UsageError(f"{engine} cannot run any setting of {model.name} exactly. Leave out --engine.")
    lengths = parse_lengths(f"{reference_length(model, length)}..{length}")
    clock = _Clock(context, field[0], end)
    # One more sample for the finalists: two tasks at each length. The control `none` is one more setting.
    per_sample = 2 * (TYPICAL_FINALISTS + 1) * sum(work(model, size) for size in lengths) / work(model, length)
    count = len(context.splits.test)
    fewest, selecting = min(MIN_SAMPLES, count), len(CHECKPOINTS) * VALIDATION_SAMPLES
    budget = SEARCH_BUDGET if _runs_any_table(context, engine) else 0
    available, least = clock.left(), 3 + fewest * per_sample
    if available < least:
        raise UsageError(
            f"The least that would mean anything takes {clock.spell(least / USABLE)} here. Raise --minutes."
        )
    full = 2.2 * len(field) + (budget + selecting) * bool(budget) + count * per_sample
    log(f"Expected time: {clock.spell(min(full, available))}{', cut down to fit the budget' * (full > available)}.")

    confirming = min(count * per_sample, max(fewest * per_sample, CONFIRMING_SHARE * available))
    kept = max(confirming, (1 - SCREENING_SHARE) * available) if full > available else 0
    leaders = screening.screen(context, field, lambda passes: clock.left() - passes >= kept)
    finalists = [candidate.setting for candidate in leaders.values()]
    refinement = None
    if (budget := int(min(budget, clock.left() - confirming - selecting))) >= MIN_SEARCH_BUDGET:
        deadline = end - (confirming + selecting) * clock.seconds_per_pass
        refinement = refine(context, leaders[screening.TABLE].setting, "gradient", budget, deadline=deadline)
        finalists += refinement.candidates()

    # Under a budget, samples are added one at a time, with room kept for the shorter lengths below.
    used = count if end == math.inf else fewest
    started = time.monotonic()
    results = context.measure(finalists, lengths, used)
    while used < count and end - time.monotonic() > (time.monotonic() - started) * (1 / used + 0.25):
        used += 1
        results = context.measure(finalists, lengths, used)
    if refinement:
        refinement.settle(results)
        results = context.results()
    if len(lengths) > 1 and not any(
        Verdict(results).holds(cell) for cell in results.at(length) if cell.setting != CROP
    ):
        # A factor chosen for this length may be too much for a shorter one, at which the method still works.
        formulas = [replace(candidate.setting, factor=None) for candidate in leaders.values()]
        context.measure([setting for setting in formulas if setting != AS_PUBLISHED], lengths[:-1], used)


def _runs_any_table(context: SearchContext, engine: str | None) -> bool:
    irregular = Table(tuple(2.0 + context.model.geometry.pairs % 2), 1.0)
    setting = Setting(LongRope.holding(context.folder, irregular.as_json()))
    return engine is None or engine in screening.engines_for(context, setting)
