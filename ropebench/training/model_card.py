"""What an extended checkpoint says of itself: the verdict against the original, and how it was made."""

from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import pandas as pd

from ropebench.files import read_json, write_atomically
from ropebench.options import format_length
from ropebench.results import summary
from ropebench.results.model_results import open_results
from ropebench.results.records import PUBLISHED, Cell
from ropebench.results.training import TRAINING
from ropebench.results.verdict import FAILS, NOT_MEASURED, UNDECIDED, WORKS, Verdict
from ropebench.tables import Block, Code, Section, markdown
from ropebench.training.extended_folder import CHECK, ORIGINAL
from ropebench.training.student import RANK

CARD, LABEL = "README.md", "extended"
FRONT_MATTER = "---\nlibrary_name: transformers\npipeline_tag: text-generation\ntags:\n- long-context\n---\n\n"
PHRASES = {WORKS: "works", UNDECIDED: "is undecided", FAILS: "fails", NOT_MEASURED: "is not measured"}
DRILLED_TASK = "needle"


def write(folder: Path) -> None:
    sections = [verdict_section(folder), _making(read_json(folder / TRAINING))]
    write_atomically(folder / CARD, FRONT_MATTER + markdown(sections))


def verdict_section(folder: Path) -> Section:
    record, verdict = read_json(folder / TRAINING), Verdict(open_results(folder / CHECK, None))
    length = record["settings"]["length"]
    return Section(f"{record[ORIGINAL]}, extended to {format_length(length)}", list(_findings(verdict, length)))


def _findings(verdict: Verdict, length: int) -> Iterator[Block]:
    results = verdict.results
    extended = results.settings[LABEL][length]
    untrained = verdict.best(cell for cell in results.at(length) if cell is not extended)
    short = format_length(results.info.reference_length)
    yield f"Against the original at {short}, on held-out text, the extended model {_judged(verdict, extended)}"
    if untrained:
        name = "the model as published" if untrained.setting == PUBLISHED else untrained.setting
        better = verdict.best([extended, untrained]) is extended and not verdict.tied(extended, untrained)
        yield (
            f"It {'ranks above' if better else 'is no better than'} {name}, the best measured setting "
            f"that needs no training, which {_judged(verdict, untrained)}"
        )
    cells = (cell for cell in (results.reference, untrained, extended) if cell)
    yield pd.DataFrame([_row(verdict, cell) for cell in cells])
    yield "The first row has the original's scores, and the others their differences from it, with intervals."
    yield from summary.left_out_notes(verdict)
    if (cost := results.of_kind("cost")) and cost.task in extended.results:
        yield f"Its short-context cost at {short} is {results.formatted(cost, extended)} nats per token."
    if any(metric.task == DRILLED_TASK for metric in results.measured):
        yield f"Training drills the copying of runs of tokens, much as the {DRILLED_TASK} task asks, and no other task."


def _judged(verdict: Verdict, cell: Cell) -> str:
    judgement = verdict.judge(cell)
    return f"{PHRASES[judgement.verdict]} at {format_length(cell.length)}: {judgement.reason}."


def _row(verdict: Verdict, cell: Cell) -> dict[str, object]:
    """Where the original cannot do a task, its loss on the task still tells the settings apart."""
    results = verdict.results
    row = {"setting": "original" if cell is results.reference else cell.setting, "length": format_length(cell.length)}
    losses = (results.metrics[metric.ranked_by] for metric in verdict.left_out if metric.ranked_by)
    return row | summary.row(verdict, cell) | {loss.name: summary.changed(verdict, loss, cell) for loss in losses}


def _making(record: dict[str, Any]) -> Section:
    settings = record["settings"]
    method = (
        f"The original was distilled into itself under {settings['scaling']}, with LoRA of rank {RANK} on its "
        f"attention's projections. Inputs of {settings['input_tokens']:,} tokens from {record['corpus']} stood for "
        f"ones of up to {format_length(settings['length'])}. Its {record['steps'] * record['ranks']:,} inputs took "
        f"{timedelta(seconds=record['seconds'])} in {settings['dtype']}, on {record['device']}."
    )
    use = (
        "The adapter is merged and the scaling is in config.json, so Transformers loads this folder with no overrides. "
        f"The original's licence applies. {CHECK}/summary.md has every measurement, with its interval."
    )
    return Section("How it was made", [method, Code(record["command"]), use])
