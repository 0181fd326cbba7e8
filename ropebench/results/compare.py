"""`ropebench compare`: the paired difference of any two settings of a run."""

from pathlib import Path

import pandas as pd

from ropebench.errors import UsageError
from ropebench.options import format_length, parse_length
from ropebench.results.model_results import ModelResults, open_results
from ropebench.results.records import Cell
from ropebench.results.statistics import Estimate, format_change
from ropebench.tables import Section

COLUMNS = ["length", "metric", "difference", "low", "high", "p_value", "samples", "documents"]


def compare(
    folder: str | Path, first: str, second: str, *, length: str | int | None = None, model: str | None = None
) -> pd.DataFrame:
    """The first setting minus the second, for each length that both have and each metric, with a 95% interval.

    For a perplexity it is the difference of the losses, in nats per token. `attrs["sections"]` has it in words.
    """
    results, rows = open_results(Path(folder).expanduser(), model), []
    ours, theirs = _cells(results, first), _cells(results, second)
    lengths = [size for size in ours if size in theirs and (length is None or size == parse_length(length, "--length"))]
    for size, metric in ((size, metric) for size in lengths for metric in results.measured):
        if metric.kind != "gain" and (found := results.difference(metric, ours[size], theirs[size])).clusters:
            rows.append((size, metric.name, *found.interval(), found.p_value, found.samples, found.clusters))
    if not rows:
        raise UsageError(f"{first} and {second} have no result at {length or 'a common length'}. Sweep both there.")
    table = pd.DataFrame(rows, columns=COLUMNS)
    names = [next(iter(cells.values())).setting for cells in (ours, theirs)]
    table.attrs["sections"] = [_section(results, table, *names)]
    return table


def _cells(results: ModelResults, text: str) -> dict[int, Cell]:
    if text.strip() in results.settings:
        return results.settings[text.strip()]
    labels = list(dict.fromkeys(cell.setting for cell in results.find(results.cells, text)))
    exact = [label for label in labels if label == text.strip().lower()]
    if len(exact or labels) > 1:
        raise UsageError(f"{text} could mean any of: {', '.join(labels)}. Name one, in quotes.")
    return results.settings[(exact or labels)[0]]


def _section(results: ModelResults, table: pd.DataFrame, first: str, second: str) -> Section:
    rows = []
    for row in table.itertuples():
        metric = results.metrics[row.metric]
        better = first if (row.difference > 0) == metric.higher_is_better else second
        rows.append(
            {
                "length": format_length(row.length),
                "metric": metric.name,
                "difference": format_change(metric, Estimate(row.difference, row.low, row.high)),
                "p-value": "" if pd.isna(row.p_value) else f"{row.p_value:.2g}",
                "better": better if row.p_value < 0.05 else "identical" if row.low == row.high == 0 else "not shown",
                "samples": row.samples,
                "documents": row.documents,
            }
        )
    note = "Intervals are 95%, on the samples that both have, and need two documents. Each row is a test of its own."
    return Section(f"{first} minus {second}, for {results.model}", [pd.DataFrame(rows), note])
