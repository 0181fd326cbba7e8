"""A run's summary: summary.csv and verdict.csv, and the words and tables of summary.md."""

import math
from collections.abc import Iterator

import pandas as pd

from ropebench.files import write_atomically
from ropebench.options import file_names_only, format_length
from ropebench.results import comparison
from ropebench.results.model_results import ModelResults, model_results
from ropebench.results.records import BEST, PUBLISHED, SEARCH, Cell, Metric, Run, read_search
from ropebench.results.statistics import format_change, format_estimate
from ropebench.results.verdict import FAILS, NOT_MEASURED, UNDECIDED, WORKS, Verdict
from ropebench.tables import Block, Section, markdown, write_csv

COLUMNS = [
    *("model", "corpus", "method", "base", "factor", "length", "metric", "value", "low", "high", "samples", "status"),
    "setting",
]
VERDICT_COLUMNS = ["model", "setting", "length", "verdict", "reason", "samples"]
FILES = ("summary.csv", "summary.md", "verdict.csv", "pooled.csv")
MAX_NAMED_SETTINGS = 12


def summarise(run: Run) -> pd.DataFrame:
    """One row for each cell and metric."""
    rows = []
    for results in model_results(run):
        for cell in results.cells:
            where = cell.model, run.header.settings.corpus, cell.method, cell.base, cell.factor, cell.length
            for metric in results.metrics.values():
                if metric.task in cell.results or metric.task in cell.failures:
                    found = results.measure(metric, cell)
                    outcome = (*[math.nan] * 3, 0, found) if isinstance(found, str) else (*found[0], found[1], "ok")
                    rows.append((*where, metric.name, *outcome, cell.setting))
    return pd.DataFrame(rows, columns=COLUMNS)


def verdict_table(verdicts: list[Verdict]) -> pd.DataFrame:
    """One row for each cell."""
    rows = []
    for verdict in verdicts:
        left_out = [f"{metric.name} is left out, as the reference cannot do it" for metric in verdict.left_out]
        for cell in verdict.results.cells:
            judgement = verdict.judge(cell)
            rows.append(
                (*cell.identity, judgement.verdict, "; ".join([judgement.reason, *left_out]), judgement.samples)
            )
    return pd.DataFrame(rows, columns=VERDICT_COLUMNS)


def write_summary(run: Run) -> pd.DataFrame:
    summary, verdicts = summarise(run), list(map(Verdict, model_results(run)))
    write_csv(run.folder / "summary.csv", summary)
    write_csv(run.folder / "verdict.csv", verdict_table(verdicts))
    if len(verdicts) > 1:
        write_csv(run.folder / "pooled.csv", comparison.pooled_table(verdicts))
    write_atomically(run.folder / "summary.md", markdown(answers(run, verdicts) + tables(run, verdicts)))
    return summary


def sections(run: Run) -> list[Section]:
    """What to do and why, then the table."""
    verdicts = list(map(Verdict, model_results(run)))
    return answers(run, verdicts) + tables(run, verdicts)


def answers(run: Run, verdicts: list[Verdict]) -> list[Section]:
    """One for each model, but for those that are pooled with other seeds."""
    alone = [pool.verdicts[0] for pool in comparison.pools(verdicts) if len(pool.verdicts) == 1]
    found = [Section(f"Verdict on {verdict.results.model}", list(_answer(verdict))) for verdict in alone]
    return found + ([_search(run)] if (run.folder / SEARCH).exists() else [])


def tables(run: Run, verdicts: list[Verdict]) -> list[Section]:
    if len(verdicts) > 1:
        return [comparison.section(verdicts, run.header.settings.corpus)]
    return [_table(run, verdict) for verdict in verdicts]


def _answer(verdict: Verdict) -> Iterator[Block]:
    results = verdict.results
    beyond = [length for length in results.lengths if length > results.info.reference_length]
    best = [cell for length in beyond if (cell := verdict.best(results.at(length)))]
    yield _advice(verdict, best)
    yield from (f"{format_length(cell.length)}: {explain_choice(verdict, cell)}" for cell in best)
    yield from left_out_notes(verdict)
    if len(results.settings) <= MAX_NAMED_SETTINGS**2:
        yield f"Effective length: {'; '.join(f'{setting} {verdict.reach(setting)}' for setting in results.settings)}."


def _advice(verdict: Verdict, best: list[Cell]) -> str:
    """`best` has the best cell at each length past the reference's."""
    reference = format_length(verdict.results.info.reference_length)
    if not best:
        return f"No length past {reference} has a result, so there is no advice on scaling yet."
    working = [cell for cell in best if verdict.works(cell)]
    later = [cell for cell in best if not working or cell.length > working[-1].length]
    lengths = {
        state: _listed([format_length(cell.length) for cell in later if verdict.judge(cell).verdict == state])
        for state in (UNDECIDED, FAILS, NOT_MEASURED)
    }
    if working:
        name = "the model as it is" if working[-1].setting == PUBLISHED else working[-1].setting
        sentences = [f"Use {name} at {format_length(working[-1].length)}, the longest length shown to work."]
    elif lengths[UNDECIDED] or lengths[NOT_MEASURED]:
        sentences = [f"No setting is shown to work past {reference} yet."]
    else:
        return f"Nothing works at {lengths[FAILS]}, so do not scale this model with these settings."
    for state, words in (
        (UNDECIDED, "The verdict is undecided"),
        (FAILS, "Nothing works"),
        (NOT_MEASURED, "Results are missing"),
    ):
        if lengths[state]:
            sentences.append(f"{words} at {lengths[state]}.")
    if lengths[UNDECIDED] and verdict.results.has_one_document:
        sentences.append("One document supports no claim, so split the text into its books, articles or files.")
    return " ".join(sentences)


def _listed(names: list[str]) -> str:
    if len(names) > MAX_NAMED_SETTINGS:
        names = [*names[: MAX_NAMED_SETTINGS - 1], f"{len(names) - MAX_NAMED_SETTINGS + 1:,} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def explain_choice(verdict: Verdict, cell: Cell) -> str:
    """Why the best cell at a length has its verdict, in numbers."""
    judgement = verdict.judge(cell)
    opening = {
        WORKS: f"{cell.setting} works",
        UNDECIDED: f"{cell.setting} is undecided",
        FAILS: f"the closest, {cell.setting}, fails",
        NOT_MEASURED: f"{cell.setting} is not measured",
    }
    sentences = [f"{opening[judgement.verdict]}: {judgement.reason}.", verdict.against_crop(cell)]
    others = [
        other for other in verdict.rank(verdict.results.at(cell.length)) if other is not cell and verdict.works(other)
    ]
    if tied := [other.setting for other in others if verdict.tied(other, cell)]:
        sentences.append(f"It ties with {_listed(tied)}.")
    if rest := [other.setting for other in others if other.setting not in tied]:
        sentences.append(f"{_listed(rest)} also {'work' if len(rest) > 1 else 'works'}.")
    return " ".join(filter(None, sentences))


def left_out_notes(verdict: Verdict) -> list[str]:
    results = verdict.results
    return [
        f"The verdict leaves out {metric.name}, which the reference itself cannot do "
        f"({results.formatted(metric, results.reference, interval=False)})."
        for metric in verdict.left_out
        if results.reference
    ]


def _search(run: Run) -> Section:
    record = read_search(run.folder)
    last, (before, after) = record.trail[-1], record.held_out
    start = file_names_only(record.start)
    effort = f"{record.strategy.capitalize()} search from {start} spent {last.passes:,} forward passes"
    if record.improved:
        outcome = f"On held-out samples it lowered the combined text and needle loss from {before:.3f} to {after:.3f}."
    else:
        outcome = f"It did not beat its starting point on held-out samples, so {BEST} holds the starting point."
    return Section("Search", [f"{effort} in {last.seconds:,.1f} s. {outcome}"])


def _table(run: Run, verdict: Verdict) -> Section:
    results, rows = verdict.results, []
    for length in results.lengths:
        identical: dict[object, list[Cell]] = {}
        for cell in results.at(length):
            keys = tuple(sorted((task, its[0].key) for task, its in cell.results.items()))
            identical.setdefault(keys if keys and length <= results.info.reference_length else cell.setting, []).append(
                cell
            )
        for cells in identical.values():
            rows.append(
                {"length": format_length(length), "setting": _listed([c.setting for c in cells])}
                | row(verdict, cells[0])
            )
    title = f"{results.model} on {run.header.settings.corpus}"
    return Section(title, [pd.DataFrame(rows), *notes(run, results)])


def row(verdict: Verdict, cell: Cell) -> dict[str, object]:
    """A cell's verdict and its differences from the reference. The reference itself has its values."""
    results, judgement = verdict.results, verdict.judge(cell)
    found: dict[str, object] = {"verdict": "reference" if cell is results.reference else judgement.verdict}
    found |= {metric.name: changed(verdict, metric, cell) for metric in results.metrics.values() if metric.judged}
    if cost := results.of_kind("cost"):
        found["short-context cost"] = results.formatted(cost, cell, interval=False)
    counts = (str(len(cell.results.get(metric.task, ()))) for metric in results.judged)
    return found | {"samples": "/".join(dict.fromkeys(counts))}


def changed(verdict: Verdict, metric: Metric, cell: Cell) -> str:
    results, reference = verdict.results, verdict.results.reference
    if isinstance(found := results.measure(metric, cell), str) and found != "overflow":
        return found
    if cell is reference or reference is None or metric.task not in reference.results or metric.baseline:
        return format_estimate(metric, found if isinstance(found, str) else found[0], interval=False)
    return format_change(metric, verdict.check(metric, cell, reference).change)


def notes(run: Run, results: ModelResults) -> list[Block]:
    """What a newcomer needs in order to read the table."""
    reference = format_length(results.info.reference_length)
    found: list[Block] = [
        f"The reference is the unscaled model, none, at {reference}, in {run.header.settings.dtype}. Other rows give "
        "their difference from it on the same samples, with an interval of 99% or more.",
        f"crop shows the model only the last {reference} tokens, so a setting that does not beat it is of no use.",
        *(f"{metric.name} is {metric.about}." for metric in results.judged if metric.about),
    ]
    if results.of_kind("cost"):
        found.append(f"The short-context cost is what a setting adds to the loss at {reference}, in nats per token.")
    return found
