"""report.html: one file with no scripts and no links, which holds all that a run shows."""

import base64
from collections.abc import Iterable
from pathlib import Path

import jinja2

from ropebench.files import evolve
from ropebench.options import format_length, format_number
from ropebench.report import recommendation
from ropebench.results import summary, verdict
from ropebench.results.model_results import ModelResults
from ropebench.results.records import RECOMMEND, ModelInfo, Run
from ropebench.tables import Block, Code, Section, rows
from ropebench.terminal import printable

MAX_EXPORTED_MODELS, MAX_EXPORTED_LENGTHS = 4, 4


def page(run: Run, models: list[ModelResults], figures: Iterable[Path]) -> str:
    tables, verdicts = summary.tables(run, models), summary.verdicts(run, models)
    if (run.folder / RECOMMEND).exists():
        verdicts = recommendation.read_recommendation(run, _without_paths).sections + verdicts
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        trim_blocks=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.filters.update(rows=rows, tokens=format_length, number=format_number)
    environment.tests["code"] = lambda block: isinstance(block, Code)
    return environment.get_template("report.html.jinja").render(
        title=tables[0].title,
        sections=verdicts + tables,
        figures={path.stem: base64.b64encode(path.read_bytes()).decode() for path in figures},
        exports=list(filter(None, map(_exports, models[:MAX_EXPORTED_MODELS]))),
        header=run.header,
        models=models,
        rule=verdict,
    )


def _without_paths(results: ModelResults) -> ModelInfo:
    """The page is for sharing, so it names a model and not the place where it lies."""
    on_the_hub = results.info.source == results.model != "bundled"
    return results.info if on_the_hub else evolve(results.info, source="MODEL_DIR")


def _exports(results: ModelResults) -> Section | None:
    judge, blocks = verdict.Verdict(results), list[Block]()
    beyond = [length for length in results.lengths if length > results.info.geometry.trained_length]
    for length in beyond[-MAX_EXPORTED_LENGTHS:]:
        for engine, (cell, line) in recommendation.best_lines(judge, length, _without_paths(results)).items():
            blocks += recommendation.line_blocks(judge, engine, cell, line)
    return Section(f"The best setting that each engine runs, for {results.model}", blocks) if blocks else None
