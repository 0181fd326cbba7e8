"""paper.tex: for each metric, a table of settings by length with the best value in bold."""

from ropebench.options import format_length
from ropebench.results.model_results import ModelResults
from ropebench.results.records import CROP, Cell, Metric
from ropebench.results.statistics import format_value
from ropebench.tables import latex_text


def paper_tables(models: list[ModelResults]) -> str:
    lines = [r"% Needs \usepackage{booktabs}"]
    for results, metric in ((each, metric) for each in models for metric in each.judged):
        columns = [_column(results, metric, results.at(length)) for length in results.lengths]
        direction = "higher" if metric.higher_is_better else "lower"
        caption = f"{results.model}: {metric.name} ({direction} is better) on {results.samples} samples. "
        caption += "The best setting at each length, leaving out the control crop, is in bold."
        rows = [["setting", *map(format_length, results.lengths)]]
        rows += [[latex_text(name), *(column.get(name, "--") for column in columns)] for name in results.settings]
        headings, *body = (" & ".join(row) + r" \\" for row in rows)
        lines += ["", r"\begin{table}", r"\centering", rf"\caption{{{latex_text(caption)}}}"]
        lines += [rf"\begin{{tabular}}{{l{'r' * len(columns)}}}", r"\toprule", headings, r"\midrule", *body]
        lines += [r"\bottomrule", r"\end{tabular}", r"\end{table}"]
    return "\n".join(lines) + "\n"


def _column(results: ModelResults, metric: Metric, cells: list[Cell]) -> dict[str, str]:
    """By setting. Values that are written alike are all bold."""
    estimates = {cell.setting: results.estimate(metric, cell) for cell in cells}
    values = {setting: found.value for setting, found in estimates.items() if not isinstance(found, str)}
    rivals = sorted((value for setting, value in values.items() if setting != CROP), reverse=metric.higher_is_better)
    written = {setting: format_value(metric, value) for setting, value in values.items()}
    best = format_value(metric, rivals[0]) if rivals else None
    return {
        setting: rf"\textbf{{{text}}}" if text == best and setting != CROP else text
        for setting, text in written.items()
    }
