"""`ropebench plot`: draw every run found in or below a folder, and write its report."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from matplotlib.figure import Figure

from ropebench import tables
from ropebench.errors import UsageError
from ropebench.files import digest, slug, write_atomically
from ropebench.kernel_bench import report
from ropebench.report import comparison_plots, encoding_plots, page, search_report, style, sweep_plots
from ropebench.results import summary
from ropebench.results.model_results import ModelResults, grids
from ropebench.results.records import RUN, SEARCH, load_run
from ropebench.results.statistics import own_metrics
from ropebench.results.training import CURVE, describe_training

PLOTS: dict[str, Callable[[ModelResults], Figure | None]] = {
    "overview": lambda grid: sweep_plots.against_length(
        grid, "perplexity", "retrieval", "passkey", *own_metrics(grid.tasks, ("accuracy",))
    ),
    "perplexity": lambda grid: sweep_plots.against_length(grid, "perplexity", "context_gain"),
    "retrieval": lambda grid: sweep_plots.against_length(grid, "retrieval", "passkey"),
    "depth": sweep_plots.by_depth,
    "bases": sweep_plots.by_base,
    "decay": encoding_plots.decay_curves,
    "spectrum": encoding_plots.spectrum,
}
COMPARISONS: dict[str, Callable[[list[ModelResults]], Figure | None]] = {
    "models": comparison_plots.by_model,
    "trained-bases": comparison_plots.by_trained_base,
    "fine-tuning": comparison_plots.fine_tuning,
    "training": lambda found: comparison_plots.training_curves([t for g in found if (t := g.entry.get("training"))]),
}
# Of a run with more models than this, only the comparisons are drawn, unless one is asked for.
MAX_DRAWN_MODELS = 3


def plot(folder: str | Path, *, model: str | None = None) -> list[Path]:
    """Write each run's plots (PNG and SVG), report.html and summary.tex into its own folder, and return their paths.

    A folder of checkpoints gets a plot of their training. `model` names a model whose own plots are wanted.
    """
    root = Path(folder)
    jobs = [partial(_draw_sweep, path.parent, model) for path in sorted(root.rglob(RUN))]
    jobs += [partial(report.draw, path.parent) for path in sorted(root.rglob(report.FACTS))]
    if not jobs:
        return _draw_training(root)
    written, problems = [], []
    for job in jobs:
        try:
            written += job()
        except UsageError as problem:  # One damaged run does not keep the others from being drawn.
            problems.append(str(problem))
    if problems:
        raise UsageError("\n".join(problems))
    return written


def _draw_training(root: Path) -> list[Path]:
    trainings = (describe_training(path.parent) for path in sorted(root.rglob(CURVE)))
    with style.paper():
        if figure := comparison_plots.training_curves(list(filter(None, trainings))):
            return style.save(figure, root / "training")
    raise UsageError(f"There is no run in or below {root}. Make one with `ropebench sweep`.")


def _figures(folder: Path, found: list[ModelResults], model: str | None) -> Iterator[tuple[str, Figure | None]]:
    if model is not None and all(grid.model != model for grid in found):
        raise UsageError(f"{folder} has no model {model}, only: {', '.join(grid.model for grid in found)}.")
    if (folder / SEARCH).exists():
        yield "search", search_report.progress_plot(folder)
    if len(found) > 1:
        yield from ((name, draw(found)) for name, draw in COMPARISONS.items())
    for number, grid in enumerate(found):
        if grid.model == model or (model is None and len(found) <= MAX_DRAWN_MODELS):
            suffix = f"-{slug(grid.model)}-{digest(grid.model)[:4]}" if number else ""
            yield from ((name + suffix, draw(grid)) for name, draw in PLOTS.items())


def _draw_sweep(folder: Path, model: str | None) -> list[Path]:
    run = load_run(folder)
    if not (found := grids(run)):
        return []
    with style.paper():
        drawn = [style.save(figure, folder / name) for name, figure in _figures(folder, found, model) if figure]
    # The overview already holds the plot of retrieval.
    shown = (svg for _, svg in drawn if not svg.stem.startswith("retrieval"))
    texts = {"summary.tex": tables.latex(summary.tables(run, found)), "report.html": page.page(run, found, shown)}
    for name, text in texts.items():
        write_atomically(folder / name, text)
    return [*(path for pair in drawn for path in pair), *(folder / name for name in texts)]
