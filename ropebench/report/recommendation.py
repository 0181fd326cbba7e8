"""The decision that a `recommend` folder supports, and the lines to paste for any run."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from ropebench.engines.formats import ENGINES, written
from ropebench.errors import UsageError
from ropebench.options import format_length
from ropebench.results import summary
from ropebench.results.model_results import model_results
from ropebench.results.records import PUBLISHED, Cell, RecommendRecord, Run, read_recommend
from ropebench.results.verdict import FAILS, UNDECIDED, WORKS, Verdict
from ropebench.tables import Block, Code, Section


@dataclass(frozen=True)
class Recommendation:
    folder: Path
    setting: str
    """The best at the asked length, whether or not it works there."""
    verdict: str
    longest: int | None
    """The longest tested length at which some setting works."""
    lines: dict[str, str]
    """For each engine that runs a setting which works, the best of those, ready to paste."""
    sections: list[Section]

    @property
    def works(self) -> bool:
        return self.verdict == WORKS


def working_lines(verdict: Verdict, length: int) -> dict[str, tuple[Cell, str]]:
    """For each engine, the best setting at this length that it runs, if that works; and the line that says so."""
    cells = [cell for cell in verdict.results.at(length) if verdict.works(cell)]
    lines = {cell.setting: written(*verdict.results.exportable(cell)) for cell in cells}
    chosen = {engine: verdict.best(cell for cell in cells if engine in lines[cell.setting]) for engine in ENGINES}
    return {engine: (cell, lines[cell.setting][engine]) for engine, cell in chosen.items() if cell}


def line_blocks(choices: dict[str, tuple[Cell, str]]) -> Iterator[Block]:
    for engine, (cell, line) in choices.items():
        yield from (f"For {engine} at {format_length(cell.length)}, {cell.setting}:", Code(line))


def read_recommendation(run: Run) -> Recommendation:
    asked = read_recommend(run.folder)
    verdict = next((Verdict(results) for results in model_results(run) if results.model == asked.model), None)

    def best(length: int) -> Cell | None:
        assert verdict is not None
        results, only = verdict.results, asked.engine
        return verdict.best(c for c in results.at(length) if only is None or written(*results.exportable(c), [only]))

    if verdict is None or (winner := best(asked.length)) is None:
        raise UsageError(f"No setting has a result at {format_length(asked.length)}. See {run.folder / 'summary.md'}.")
    results = verdict.results
    shorter = (best(length) for length in results.lengths[::-1] if length <= asked.length)
    longest = next((cell for cell in shorter if cell and verdict.works(cell)), None)
    choices = {name: x for name, x in working_lines(verdict, asked.length).items() if asked.engine in (None, name)}

    blocks: list[Block] = [*_decision(verdict, winner, longest, asked.engine), *summary.left_out_notes(verdict)]
    if verdict.works(winner) and not written(*results.exportable(winner)):
        blocks.append(f"No engine runs {winner.setting}; `ropebench generate --method` does.")
    title = f"{results.model} at {format_length(asked.length)}, on {run.header.settings.corpus}"
    finalists = [*verdict.rank(results.at(asked.length)), results.crop(asked.length), results.reference]
    rows = [
        {"setting": cell.setting} | summary.row(verdict, cell) | {"effective length": verdict.reach(cell.setting)}
        for cell in finalists
        if cell
    ]
    sections = [
        Section(title, [*blocks, *line_blocks(choices)]),
        Section("The finalists, on fresh samples", [pd.DataFrame(rows), *summary.notes(run, results)]),
        *_screening(asked),
    ]
    lines, state = {engine: line for engine, (_, line) in choices.items()}, verdict.judge(winner).verdict
    return Recommendation(run.folder, winner.setting, state, longest.length if longest else None, lines, sections)


def _decision(verdict: Verdict, winner: Cell, longest: Cell | None, engine: str | None) -> Iterator[str]:
    length, state = format_length(winner.length), verdict.judge(winner).verdict
    among = f" that {engine} runs" if engine else ""
    if state == WORKS:
        yield f"Use {'the model as it is' if winner.setting == PUBLISHED else winner.setting} at {length}."
    elif state == FAILS:
        yield f"Nothing{among} works at {length}, so do not scale this model to that length."
    else:
        advice = (
            "Repeat the command with --minutes, or on more documents." if state == UNDECIDED else "Results are missing."
        )
        yield f"No setting{among} is shown to work at {length} yet. {advice}"
    yield f"At {length}, {summary.explain_choice(verdict, winner)}"
    if state != WORKS and longest and longest.length > verdict.results.info.reference_length:
        yield f"The longest length that works is {format_length(longest.length)}, with {longest.setting}."
    elif state != WORKS:
        yield f"No length past its own {format_length(verdict.results.info.reference_length)} is shown to work."


def _screening(asked: RecommendRecord) -> Iterator[Section]:
    rows = [
        {"setting": each.setting, "outcome": "finalist" if each.kept else "dropped", "samples": each.samples}
        | {name: change.partition(" ")[0] for name, change in each.changes.items()}
        for each in asked.screened
    ]
    if rows:
        note = "These are differences from the reference on other text, and too few samples for a verdict."
        yield Section("What was tried, the best first", [pd.DataFrame(rows), note])
