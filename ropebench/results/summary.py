"""A run's summary: the long table of summary.csv, and the readable one with its verdict."""

import math

import pandas as pd

from ropebench.files import write_atomically
from ropebench.options import format_length
from ropebench.results import comparison
from ropebench.results.model_results import ModelResults, model_results
from ropebench.results.records import BEST, SEARCH, Run, read_search
from ropebench.results.verdict import Verdict
from ropebench.tables import Block, Section, markdown, write_csv

COLUMNS = [
    *("model", "corpus", "method", "base", "factor", "length", "metric", "value", "low", "high", "samples", "status"),
    "setting",
]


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


def write_summary(run: Run) -> pd.DataFrame:
    summary, found = summarise(run), model_results(run)
    write_csv(run.folder / "summary.csv", summary)
    if len(found) > 1:
        write_csv(run.folder / "pooled.csv", comparison.pooled_table(found))
    write_atomically(run.folder / "summary.md", markdown(tables(run, found) + verdicts(run, found)))
    return summary


def sections(run: Run) -> list[Section]:
    found = model_results(run)
    return tables(run, found) + verdicts(run, found)


def tables(run: Run, found: list[ModelResults]) -> list[Section]:
    if len(found) > 1:
        return [comparison.section(found, run.header.settings.corpus)]
    return [_table(run, results) for results in found]


def verdicts(run: Run, found: list[ModelResults]) -> list[Section]:
    """One for each model, but for those that are pooled with other seeds."""
    alone = [pool.models[0] for pool in comparison.pools(found) if len(pool.models) == 1]
    judged = [_verdict(results, f"Verdict on {results.model}" if len(found) > 1 else "Verdict") for results in alone]
    return judged + ([_search(run)] if (run.folder / SEARCH).exists() else [])


def _search(run: Run) -> Section:
    record = read_search(run.folder)
    last, (before, after) = record.trail[-1], record.held_out
    effort = f"{record.strategy.capitalize()} search from {record.start} spent {last.passes:,} forward passes"
    if record.improved:
        outcome = f"On held-out samples it lowered the combined text and needle loss from {before:.3f} to {after:.3f}."
    else:
        outcome = f"It did not beat its starting point on held-out samples, so {BEST} holds the starting point."
    return Section("Search", [f"{effort} in {last.seconds:,.1f} s. {outcome}"])


def _table(run: Run, results: ModelResults) -> Section:
    settings, rows = run.header.settings, []
    shown = results.judged or [metric for metric in results.metrics.values() if metric.judged]
    for length in results.lengths:
        for cell in results.at(length):
            values = {metric.name: results.formatted(metric, cell) for metric in shown}
            values |= {m.kind: results.formatted(m, cell, interval=False) for m in results.measured if m.baseline}
            rows.append({"length": format_length(length), "setting": cell.setting} | values)
    notes: list[Block] = [
        f"Samples: {results.samples}, in {settings.dtype}; 95% intervals in brackets. "
        f"The reference is none at {format_length(results.info.reference_length)}."
    ]
    if results.of_kind("gain"):
        notes.append(
            f"Text is scored on each sample's last {settings.targets} tokens. In nats per token against the "
            "reference, gain is what this context saves, and cost is what this encoding loses on short inputs."
        )
    if any(len(its) > results.samples for cell in results.cells for its in cell.results.values()):
        notes.append(
            "Some cells have more samples. They are in summary.csv; tables and plots use those that all share."
        )
    return Section(f"{results.model} on {settings.corpus}", [pd.DataFrame(rows), *notes])


def _verdict(results: ModelResults, title: str) -> Section:
    verdict = Verdict(results)
    blocks: list[Block] = []
    if verdict.cannot_retrieve:
        blocks.append("The reference itself cannot retrieve, so settings are judged by perplexity alone.")
    if results.samples == 1:
        blocks.append("One sample gives no interval, so these differences may be chance.")
    blocks += [verdict.sentence(length) for length in results.lengths if len(results.at(length)) > 1]
    reaches = (f"{setting} {verdict.reach(setting)}" for setting in results.settings)
    if results.reference and verdict.metrics:
        blocks.append(f"Effective length: {'; '.join(reaches)}.")
    return Section(title, blocks)
