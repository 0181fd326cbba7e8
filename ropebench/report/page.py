"""report.html: one file with no scripts and no links, which holds all that a run shows."""

import base64
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jinja2

from ropebench.files import evolve
from ropebench.models.configs import BUNDLED_NAME
from ropebench.options import file_names_only, format_length, format_number
from ropebench.report import recommendation
from ropebench.results import summary, verdict
from ropebench.results.records import CROP, RECOMMEND, ModelInfo, Run, read_transcripts
from ropebench.tables import Code, Section, rows
from ropebench.terminal import printable

MAX_EXPORTED_MODELS, MAX_EXPORTED_LENGTHS, MAX_FAILURES = 4, 4, 6


def without_paths(run: Run) -> Run:
    """Reports and plots are for sharing, so they name a model or a table and not the place where it lies."""

    def placeless(name: str, info: ModelInfo) -> ModelInfo:
        return info if info.source == name != BUNDLED_NAME else evolve(info, source="MODEL_DIR")

    models, guests = (
        {name: placeless(name, info) for name, info in its.items()} for its in (run.header.models, run.header.guests)
    )
    cells = (
        evolve(cell, setting=file_names_only(cell.setting), method=file_names_only(cell.method))
        if "file=" in cell.method
        else cell
        for cell in run.cells.values()
    )
    return Run(run.folder, evolve(run.header, models=models, guests=guests), {cell.identity: cell for cell in cells})


def page(run: Run, verdicts: list[verdict.Verdict], figures: Iterable[Path]) -> str:
    tables, answers = summary.tables(run, verdicts), summary.answers(run, verdicts)
    if (run.folder / RECOMMEND).exists():
        answers = recommendation.read_recommendation(run).sections + answers[1:]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        trim_blocks=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.filters.update(rows=rows, tokens=format_length, label=file_names_only, number=format_number)
    environment.tests["code"] = lambda block: isinstance(block, Code)
    return environment.get_template("report.html.jinja").render(
        title=tables[0].title,
        sections=answers + tables,
        figures={path.stem: base64.b64encode(path.read_bytes()).decode() for path in figures},
        exports=list(filter(None, map(_exports, verdicts[:MAX_EXPORTED_MODELS]))),
        header=run.header,
        models=[each.results for each in verdicts],
        failures=_failures(run),
        rule=verdict,
    )


def _failures(run: Run) -> list[dict[str, Any]]:
    """A few logged questions that were not fully answered, each of another cell or task."""
    first: dict[object, dict[str, Any]] = {}
    for row in read_transcripts(run.folder):
        if row["score"] < 1 and row["setting"] != CROP:
            first.setdefault((row["setting"], row["length"], row["task"]), row | {"prompt_tokens": None})
    return sorted(first.values(), key=lambda row: -row["length"])[:MAX_FAILURES]


def _exports(judge: verdict.Verdict) -> Section | None:
    results = judge.results
    beyond = [length for length in results.lengths if length > results.info.geometry.trained_length]
    working = [length for length in beyond if any(map(judge.works, judge.rank(results.at(length))))]
    choices = (recommendation.working_lines(judge, length) for length in working[-MAX_EXPORTED_LENGTHS:])
    blocks = [block for lines in choices for block in recommendation.line_blocks(lines)]
    return Section(f"What works on each engine, for {results.model}", blocks) if blocks else None
