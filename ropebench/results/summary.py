"""A run's summary: the long table of summary.csv, and the readable one with its verdict."""

import math

import pandas as pd

from ropebench.files import write_atomically
from ropebench.options import format_length
from ropebench.results import comparison
from ropebench.results.model_results import ModelResults, grids
from ropebench.results.records import BEST, SEARCH, Run, read_search
from ropebench.results.statistics import METRICS, format_estimate, own_metrics
from ropebench.results.verdict import Verdict
from ropebench.tables import Block, Section, markdown, write_csv

COLUMNS = [
    *("model", "corpus", "method", "base", "factor", "length", "metric", "value", "low", "high", "samples", "status"),
    "setting",
]
# metric: (heading, whether its interval is shown)
SHOWN = {
    "perplexity": ("perplexity", True),
    "retrieval": ("retrieval", True),
    "passkey": ("passkey", True),
    "context_gain": ("gain", False),
    "short_context_cost": ("cost", False),
}


def summarise(run: Run) -> pd.DataFrame:
    """One row for each cell and metric."""
    rows = []
    for grid in grids(run):
        for cell in grid.cells:
            where = cell.model, run.header["settings"]["corpus"], cell.method, cell.base, cell.factor, cell.length
            for name in grid.metrics:
                if (task := METRICS[name].task) in cell.results or task in cell.failures:
                    found = METRICS[name].measure(cell, grid.reference)
                    outcome = (*[math.nan] * 3, 0, found) if isinstance(found, str) else (*found[0], found[1], "ok")
                    rows.append((*where, name, *outcome, cell.setting))
    return pd.DataFrame(rows, columns=COLUMNS)


def write_summary(run: Run) -> pd.DataFrame:
    summary, found = summarise(run), grids(run)
    write_csv(run.folder / "summary.csv", summary)
    if len(found) > 1:
        write_csv(run.folder / "pooled.csv", comparison.pooled_table(found))
    write_atomically(run.folder / "summary.md", markdown(tables(run, found) + verdicts(run, found)))
    return summary


def sections(run: Run) -> list[Section]:
    found = grids(run)
    return tables(run, found) + verdicts(run, found)


def tables(run: Run, found: list[ModelResults]) -> list[Section]:
    if len(found) > 1:
        return [comparison.section(found, run.header["settings"]["corpus"])]
    return [_table(run, grid) for grid in found]


def verdicts(run: Run, found: list[ModelResults]) -> list[Section]:
    """One for each model, but for those that are pooled with other seeds."""
    alone = [pool.grids[0] for pool in comparison.pools(found) if len(pool.grids) == 1]
    judged = [_verdict(grid, f"Verdict on {grid.model}" if len(found) > 1 else "Verdict") for grid in alone]
    return judged + ([_search(run)] if (run.folder / SEARCH).exists() else [])


def _search(run: Run) -> Section:
    record = read_search(run.folder)
    last, (before, after) = record["trail"][-1], record["held_out"]
    effort = f"{record['strategy'].capitalize()} search from {record['start']} spent {last['passes']:,} forward passes"
    if record["improved"]:
        outcome = f"On held-out samples it lowered the combined text and needle loss from {before:.3f} to {after:.3f}."
    else:
        outcome = f"It did not beat its starting point on held-out samples, so {BEST} holds the starting point."
    return Section("Search", [f"{effort} in {last['seconds']:,.1f} s. {outcome}"])


def _table(run: Run, grid: ModelResults) -> Section:
    settings, rows = run.header["settings"], []
    shown = {name: look for name, look in SHOWN.items() if grid.has(name)}
    shown |= {name: (name, True) for name in own_metrics(grid.tasks)}
    for length in grid.lengths:
        for cell in grid.at(length):
            values = {
                heading: format_estimate(name, grid.estimate(name, cell), full)
                for name, (heading, full) in (shown or {"perplexity": SHOWN["perplexity"]}).items()
            }
            rows.append({"length": format_length(length), "setting": cell.setting} | values)
    notes: list[Block] = [
        f"Samples: {grid.samples}, in {settings['dtype']}; 95% intervals in brackets. "
        f"The reference is none at {format_length(grid.entry['reference_length'])}."
    ]
    if grid.has("perplexity"):
        notes.append(
            f"Text is scored on each sample's last {settings['targets']} tokens. In nats per token against the "
            "reference, gain is what this context saves, and cost is what this encoding loses on short inputs."
        )
    if any(len(results) > grid.samples for cell in grid.cells for results in cell.results.values()):
        notes.append(
            "Some cells have more samples. They are in summary.csv; tables and plots use those that all share."
        )
    return Section(f"{grid.model} on {settings['corpus']}", [pd.DataFrame(rows), *notes])


def _verdict(grid: ModelResults, title: str) -> Section:
    verdict = Verdict(grid)
    blocks: list[Block] = []
    if verdict.cannot_retrieve:
        blocks.append("The reference itself cannot retrieve, so settings are judged by perplexity alone.")
    if grid.samples == 1:
        blocks.append("One sample gives no interval, so these differences may be chance.")
    blocks += [verdict.sentence(length) for length in grid.lengths if len(grid.at(length)) > 1]
    reaches = (f"{setting} {verdict.reach(setting)}" for setting in grid.settings)
    if grid.reference and verdict.metrics:
        blocks.append(f"Effective length: {'; '.join(reaches)}.")
    return Section(title, blocks)
