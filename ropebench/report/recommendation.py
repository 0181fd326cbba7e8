"""The decision that a `recommend` folder supports."""

from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path

import pandas as pd

from ropebench.engines.formats import ENGINES, written
from ropebench.errors import UsageError
from ropebench.files import read_record
from ropebench.options import format_length
from ropebench.results.model_results import ModelResults, model_results
from ropebench.results.records import CROP, RECOMMEND, Cell, ModelInfo, RecommendRecord, Run
from ropebench.results.verdict import Verdict
from ropebench.tables import Block, Code, Section


@dataclass(frozen=True)
class Recommendation:
    folder: Path
    setting: str
    """The best at the asked length, whether or not it works there."""
    works: bool
    """Whether it keeps the quality that the model has at its trained length."""
    longest: int | None
    """The longest tested length at which some setting does."""
    lines: dict[str, str]
    """For each engine, the best setting that it can run, ready to paste."""
    sections: list[Section]


def _best(verdict: Verdict, cells: list[Cell]) -> Cell | None:
    """The verdict's choice, from among those that work if any does."""
    return verdict.pick([cell for cell in cells if cell.setting != CROP and verdict.holds(cell)] or cells)


def best_lines(verdict: Verdict, length: int, info: ModelInfo) -> dict[str, tuple[Cell, str]]:
    """For each engine, the best cell at this length that it runs, and the line that says so."""
    cells = verdict.results.at(length)
    lines = {cell.setting: written(info, cell) for cell in cells}
    chosen = {engine: _best(verdict, [cell for cell in cells if engine in lines[cell.setting]]) for engine in ENGINES}
    return {engine: (cell, lines[cell.setting][engine]) for engine, cell in chosen.items() if cell}


def line_blocks(verdict: Verdict, engine: str, cell: Cell, line: str) -> list[Block]:
    failing = "" if verdict.holds(cell) else ", which does not keep the reference's quality"
    return [f"For {engine} at {format_length(cell.length)}, {cell.setting}{failing}:", Code(line)]


def read_recommendation(run: Run, info: Callable[[ModelResults], ModelInfo] = attrgetter("info")) -> Recommendation:
    """`entry` gives the description of the model that the lines to paste are written for."""
    asked = read_record(run.folder / RECOMMEND, RecommendRecord, "Repeat the command to write it again.")
    results = next(results for results in model_results(run) if results.model == asked.model)
    verdict, length, only = Verdict(results), asked.length, asked.engine

    def best(size: int) -> Cell | None:
        return _best(
            verdict, [cell for cell in results.at(size) if only is None or written(results.info, cell, [only])]
        )

    winner = best(length)
    if winner is None:
        raise UsageError(f"No setting has a result at {format_length(length)}. See {run.folder / 'summary.md'}.")
    choices = {name: x for name, x in best_lines(verdict, length, info(results)).items() if only in (None, name)}
    working = (
        cell for size in results.lengths[::-1] if size <= length and (cell := best(size)) and verdict.holds(cell)
    )
    longest = next(working, None)

    roles: dict[str, list[str]] = {winner.setting: ["winner"]}
    for engine, (cell, _) in choices.items():
        roles.setdefault(cell.setting, []).append(engine)
    rows = [_row(verdict, ", ".join(names), results.settings[setting][length]) for setting, names in roles.items()]
    controls = {"reference": results.reference, "control": results.crop(length)}
    rows += [_row(verdict, name, cell) for name, cell in controls.items() if cell]
    blocks: list[Block] = [pd.DataFrame(rows), _decision(verdict, winner, longest, only)]
    if results.samples == 1:
        blocks.append("One sample gives no interval, so these differences may be chance.")
    if not written(results.info, winner):
        blocks.append(f"No engine runs {winner.setting}; `ropebench generate --method` does.")
    for engine, (cell, line) in choices.items():
        blocks += line_blocks(verdict, engine, cell, line)
    lines = {engine: line for engine, (_, line) in choices.items()}
    corpus = run.header.settings.corpus
    title = f"{results.model} at {format_length(length)}, on {results.samples} fresh samples of {corpus}"
    works = verdict.holds(winner)
    return Recommendation(
        run.folder, winner.setting, works, longest.length if longest else None, lines, [Section(title, blocks)]
    )


def _row(verdict: Verdict, role: str, cell: Cell) -> dict[str, str]:
    results = verdict.results
    row = {
        "best for": role,
        "setting": f"{cell.setting} at {format_length(cell.length)}" if role == "reference" else cell.setting,
    }
    row |= {metric.name: results.formatted(metric, cell) for metric in results.judged}
    row["effective length"] = verdict.reach(cell.setting)
    cost = results.of_kind("cost")
    return row | {"short-context cost": results.formatted(cost, cell, interval=False) if cost else ""}


def _decision(verdict: Verdict, winner: Cell, longest: Cell | None, engine: str | None) -> str:
    length, basis = format_length(winner.length), " The reference cannot retrieve, so perplexity alone decided."
    if verdict.holds(winner):
        ranking = verdict.rank(verdict.results.at(winner.length))
        tied = (
            [cell.setting for cell in ranking.tied if cell is not winner] if ranking and winner in ranking.tied else []
        )
        text = f"Use {winner.setting}: at {length} it keeps the reference's quality."
        text += f" It ties with {', '.join(tied)}, and costs least on short inputs." if tied and not engine else ""
    else:
        text = f"Nothing {f'that {engine} runs ' if engine else ''}works at {length}; {winner.setting} comes closest."
    text += verdict.against_crop(winner)
    if longest and not verdict.holds(winner):
        text += f" The longest length that works is {format_length(longest.length)}, with {longest.setting}."
    return text + basis * verdict.cannot_retrieve
