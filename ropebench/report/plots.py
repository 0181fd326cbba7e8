"""Which plots a run gets, and writing them with its report."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from matplotlib.figure import Figure

from ropebench import outputs, tables
from ropebench.errors import UsageError
from ropebench.files import digest, evolve, read_json, slug, write_atomically
from ropebench.options import file_names_only
from ropebench.report import comparison_plots, encoding_plots, page, search_report, style, sweep_plots
from ropebench.report.paper import paper_tables
from ropebench.results import migration, summary
from ropebench.results.model_results import ModelResults, model_results
from ropebench.results.records import JOB, RUN, SEARCH, is_ours, load_run, read_search
from ropebench.results.training import CURVE, describe_training
from ropebench.results.verdict import Verdict

PLOTS: dict[str, Callable[[ModelResults], Figure | None]] = {
    "overview": sweep_plots.differences,
    "perplexity": lambda results: sweep_plots.against_length(
        results, [metric for metric in (results.of_kind("perplexity"), results.of_kind("gain")) if metric]
    ),
    "retrieval": lambda results: sweep_plots.against_length(results, [m for m in results.judged if m.higher_is_better]),
    "depth": sweep_plots.by_depth,
    "bases": sweep_plots.by_base,
    "decay": encoding_plots.decay_curves,
    "spectrum": encoding_plots.spectrum,
}
COMPARISONS: dict[str, Callable[[list[ModelResults]], Figure | None]] = {
    "trained-bases": comparison_plots.by_trained_base,
    "fine-tuning": comparison_plots.fine_tuning,
    "training": lambda found: comparison_plots.training_curves([t for g in found if (t := g.info.training)]),
}
# Of a run with more models than this, only the comparisons are drawn, unless one is asked for.
MAX_DRAWN_MODELS = 3
TEXTS = ("summary.tex", "paper.tex", "report.html")


def draw_training(root: Path) -> list[Path]:
    trainings = (describe_training(path.parent) for path in sorted(root.rglob(CURVE)))
    with style.paper():
        if figure := comparison_plots.training_curves(list(filter(None, trainings))):
            with outputs.writing(root, "training curves", ["training.png", "training.svg"], migration.is_picture):
                return style.save(figure, root / "training")
    raise UsageError(f"There is no run in or below {root}. Make one with `ropebench sweep`.")


def draw_sweep(folder: Path, model: str | None, series: list[str]) -> list[Path]:
    stored = load_run(folder)
    run = page.without_paths(stored)
    if not (found := model_results(run)):
        return []
    if read_json(folder / RUN)["format"] == 1:  # Its summary was judged by an older rule.
        with outputs.writing(folder, JOB, summary.FILES, is_ours):
            summary.write_summary(stored)
    chosen = _chosen(found, series)
    with style.paper():
        figures = {name: figure for name, figure in _figures(folder, found, chosen, model) if figure}
        names = [f"{name}.{kind}" for name in figures for kind in style.OF_A_RUN] + list(TEXTS)
        with outputs.writing(folder, JOB, names, is_ours):
            drawn = {name: style.save(figure, folder / name, style.OF_A_RUN) for name, figure in figures.items()}
            verdicts, shown = list(map(Verdict, found)), [svg for _, svg, _ in drawn.values()]
            texts = tables.latex(summary.tables(run, verdicts)), paper_tables(chosen), page.page(run, verdicts, shown)
            for name, text in zip(TEXTS, texts, strict=True):
                write_atomically(folder / name, text)
    return [folder / name for name in names]


def _chosen(found: list[ModelResults], series: list[str]) -> list[ModelResults]:
    """Only the models and the settings that are named, if any of that kind are. The reference always stays."""
    names = {results: {results.model, results.info.training and results.info.training.recipe} for results in found}
    models = [results for results in found if names[results] & set(series)] or found
    cells = [cell for results in models for cell in results.cells]
    asked = [text for text in series if not any(text in its for its in names.values())]
    labels = {cell.setting for text in asked for cell in found[0].find(cells, text)}

    def narrowed(results: ModelResults) -> ModelResults:
        kept = {cell.setting: {cell.length: cell} for cell in filter(None, [results.reference])}
        return replace(results, settings=kept | {name: its for name, its in results.settings.items() if name in labels})

    return [each for each in map(narrowed, models) if each.settings] if labels else models


def _figures(
    folder: Path, found: list[ModelResults], chosen: list[ModelResults], model: str | None
) -> Iterator[tuple[str, Figure | None]]:
    if model is not None and all(results.model != model for results in found):
        raise UsageError(f"{folder} has no model {model}, only: {', '.join(results.model for results in found)}.")
    if (folder / SEARCH).exists():
        record = read_search(folder)
        yield "search", search_report.progress_plot(evolve(record, start=file_names_only(record.start)))
    if len(chosen) > 1:
        for number, figure in enumerate(comparison_plots.by_model(chosen), 1):
            yield "models" if number == 1 else f"models-{number}", figure
        yield from ((name, draw(chosen)) for name, draw in COMPARISONS.items())
    for results in chosen:
        if results.model == model or (model is None and len(chosen) <= MAX_DRAWN_MODELS):
            suffix = "" if results.model == found[0].model else f"-{slug(results.model)}-{digest(results.model)[:4]}"
            yield from ((name + suffix, draw(results)) for name, draw in PLOTS.items())
