"""A run's summary: the long table of summary.csv, and the readable one with its verdict."""

import math

import pandas as pd

from ropebench.files import write_atomically
from ropebench.options import format_length
from ropebench.report.grid import Grid, grids
from ropebench.report.metrics import METRICS
from ropebench.report.statistics import Estimate
from ropebench.report.tables import Block, Section, markdown, write_csv
from ropebench.report.verdict import Verdict
from ropebench.runs import Run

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
            for name, metric in METRICS.items():
                if metric.task in cell.results or metric.task in cell.failures:
                    found = metric.measure(cell, grid.reference)
                    outcome = (*[math.nan] * 3, 0, found) if isinstance(found, str) else (*found[0], found[1], "ok")
                    rows.append((*where, name, *outcome, cell.setting))
    return pd.DataFrame(rows, columns=COLUMNS)


def write_summary(run: Run) -> pd.DataFrame:
    summary = summarise(run)
    write_csv(run.folder / "summary.csv", summary)
    write_atomically(run.folder / "summary.md", markdown(sections(run)))
    return summary


def sections(run: Run) -> list[Section]:
    return [section for grid in grids(run) for section in (_table(run, grid), _verdict(grid))]


def format_estimate(metric: str, estimate: Estimate | str, interval: bool = True) -> str:
    if isinstance(estimate, str):
        return estimate

    def number(value: float) -> str:
        if METRICS[metric].against_reference:
            return f"{value:+.3f}"
        return (
            f"{value:.2f}"
            if value < 10
            else f"{value:.1f}"
            if value < 1000
            else f"{value:.0f}"
            if value < 1e6
            else f"{value:.1e}"
        )

    value, low, high = map(number, estimate)
    return f"{value} ({low}, {high})" if interval and not math.isnan(estimate.low) else value


def _table(run: Run, grid: Grid) -> Section:
    settings, rows = run.header["settings"], []
    shown = {name: look for name, look in SHOWN.items() if grid.has(name)} or {"perplexity": SHOWN["perplexity"]}
    for length in grid.lengths:
        for cell in grid.at(length):
            values = {
                heading: format_estimate(name, grid.estimate(name, cell), full)
                for name, (heading, full) in shown.items()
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


def _verdict(grid: Grid) -> Section:
    verdict = Verdict(grid)
    blocks: list[Block] = []
    if verdict.cannot_retrieve:
        blocks.append("The reference itself cannot retrieve, so settings are judged by perplexity alone.")
    if grid.samples == 1:
        blocks.append("One sample gives no interval, so these differences may be chance.")
    blocks += [verdict.sentence(length) for length in grid.lengths if len(grid.at(length)) > 1]
    reaches = []
    for setting, cells in grid.settings.items():
        longest = verdict.effective_length(setting)
        reach = format_length(longest) if longest else f"below {format_length(min(cells))}"
        reaches.append(f"{setting} {reach}{' or more' if longest == max(cells) else ''}")
    if grid.reference and verdict.metrics:
        blocks.append(f"Effective length: {'; '.join(reaches)}.")
    return Section("Verdict", blocks)
