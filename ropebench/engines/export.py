"""`ropebench export`: a measured setting, in the words of an engine."""

from dataclasses import dataclass
from pathlib import Path

from ropebench.engines.formats import ENGINES, written
from ropebench.errors import UsageError, choose
from ropebench.options import format_length, parse_length
from ropebench.results.model_results import open_results
from ropebench.results.records import BEST, CROP, Cell, read_search
from ropebench.results.verdict import Verdict

ADVICE = {
    "llama.cpp": "Replace MODEL.gguf with your conversion of this model.",
    "transformers": "Pass these as keyword arguments to AutoConfig.from_pretrained, and the config to the model.",
}


@dataclass(frozen=True)
class Export:
    text: str
    """JSON for Transformers, and a shell command for the other engines."""
    setting: str
    notes: list[str]


def export(
    folder: str | Path, length: str | int, to: str, *, method: str | None = None, model: str | None = None
) -> Export:
    """The run's best setting at this length, or that method's. One that the engine cannot run exactly is refused."""
    engine, size = choose("engine", to, ENGINES), parse_length(length, "--length")
    if Path(folder).is_file() and Path(folder).name == BEST:  # A search measures its table in the run beside it.
        folder, method = Path(folder).parent, method or read_search(Path(folder).parent).setting
    results = open_results(Path(folder).expanduser(), model)
    verdict, cells = Verdict(results), results.at(size)
    if not cells:
        measured = ", ".join(map(format_length, results.lengths))
        raise UsageError(f"The run measured {measured}, not {format_length(size)}. Sweep it first.")

    if method and method.strip().lower() == CROP:
        raise UsageError("crop is a control, not a setting of an engine. To get it, truncate your inputs.")
    chosen = verdict.best(cells if method is None else results.find(cells, method))
    if chosen is None:
        raise UsageError(f"No such setting has a result at {format_length(size)}. See the run's summary.md.")
    text = written(*results.exportable(chosen), [engine]).get(engine)
    if text is None:
        other = verdict.best(cell for cell in cells if written(*results.exportable(cell), [engine]))
        instead = (
            f"The best measured one that it can is {_scores(verdict, other)}: add --method '{other.setting}'."
            if other
            else ""
        )
        raise UsageError(
            f"{engine} cannot run {chosen.setting} exactly. {instead or 'Nor any other setting of this run.'}"
        )

    reference = format_length(results.info.reference_length)
    notes = [f"At {format_length(size)}: {_scores(verdict, chosen)}."]
    if (cost := results.of_kind("cost")) and cost.task in chosen.results:
        notes.append(f"Short-context cost at {reference}: {results.formatted(cost, chosen)} nats per token.")
    else:
        notes.append("Its short-context cost was not measured: that needs the text task.")
    judgement = verdict.judge(chosen)
    notes.append(f"Verdict: {judgement.verdict}. Against the reference at {reference}, {judgement.reason}.")
    if '"dynamic"' in text:
        notes.append("Transformers keeps the table of the longest input so far, until one is below the trained length.")
    return Export(text, chosen.setting, notes + ([ADVICE[engine]] if engine in ADVICE else []))


def _scores(verdict: Verdict, cell: Cell) -> str:
    scores = (f"{metric.name} {verdict.results.formatted(metric, cell, interval=False)}" for metric in verdict.metrics)
    return f"{cell.setting} ({', '.join(scores)})"
