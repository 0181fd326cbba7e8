"""Which plots a run gets, and writing them with its report."""

from collections.abc import Callable, Iterator
from pathlib import Path

from matplotlib.figure import Figure

from ropebench import tables
from ropebench.errors import UsageError
from ropebench.files import digest, slug, write_atomically
from ropebench.report import comparison_plots, encoding_plots, page, search_report, style, sweep_plots
from ropebench.results import summary
from ropebench.results.model_results import ModelResults, model_results
from ropebench.results.records import SEARCH, load_run
from ropebench.results.training import CURVE, describe_training

PLOTS: dict[str, Callable[[ModelResults], Figure | None]] = {
    "overview": lambda results: sweep_plots.against_length(results, results.judged),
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
    "models": comparison_plots.by_model,
    "trained-bases": comparison_plots.by_trained_base,
    "fine-tuning": comparison_plots.fine_tuning,
    "training": lambda found: comparison_plots.training_curves([t for g in found if (t := g.info.training)]),
}
# Of a run with more models than this, only the comparisons are drawn, unless one is asked for.
MAX_DRAWN_MODELS = 3


def draw_training(root: Path) -> list[Path]:
    trainings = (describe_training(path.parent) for path in sorted(root.rglob(CURVE)))
    with style.paper():
        if figure := comparison_plots.training_curves(list(filter(None, trainings))):
            return style.save(figure, root / "training")
    raise UsageError(f"There is no run in or below {root}. Make one with `ropebench sweep`.")


def _figures(folder: Path, found: list[ModelResults], model: str | None) -> Iterator[tuple[str, Figure | None]]:
    if model is not None and all(results.model != model for results in found):
        raise UsageError(f"{folder} has no model {model}, only: {', '.join(results.model for results in found)}.")
    if (folder / SEARCH).exists():
        yield "search", search_report.progress_plot(folder)
    if len(found) > 1:
        yield from ((name, draw(found)) for name, draw in COMPARISONS.items())
    for number, results in enumerate(found):
        if results.model == model or (model is None and len(found) <= MAX_DRAWN_MODELS):
            suffix = f"-{slug(results.model)}-{digest(results.model)[:4]}" if number else ""
            yield from ((name + suffix, draw(results)) for name, draw in PLOTS.items())


def draw_sweep(folder: Path, model: str | None) -> list[Path]:
    run = load_run(folder)
    if not (found := model_results(run)):
        return []
    with style.paper():
        drawn = [style.save(figure, folder / name) for name, figure in _figures(folder, found, model) if figure]
    # The overview already holds the plot of retrieval.
    shown = (svg for _, svg in drawn if not svg.stem.startswith("retrieval"))
    texts = {"summary.tex": tables.latex(summary.tables(run, found)), "report.html": page.page(run, found, shown)}
    for name, text in texts.items():
        write_atomically(folder / name, text)
    return [*(path for pair in drawn for path in pair), *(folder / name for name in texts)]
