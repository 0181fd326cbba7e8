"""`ropebench plot`: draw every run found in or below a folder."""

from collections.abc import Callable
from pathlib import Path

from matplotlib.figure import Figure

from ropebench.errors import UsageError
from ropebench.files import digest, slug
from ropebench.report import encoding_plots, kernel_report, style, sweep_plots
from ropebench.report.grid import Grid, grids
from ropebench.runs import RUN, load_run

PLOTS: dict[str, Callable[[Grid], Figure | None]] = {
    "overview": lambda grid: sweep_plots.against_length(grid, "perplexity", "retrieval", "passkey"),
    "perplexity": lambda grid: sweep_plots.against_length(grid, "perplexity", "context_gain"),
    "retrieval": lambda grid: sweep_plots.against_length(grid, "retrieval", "passkey"),
    "depth": sweep_plots.by_depth,
    "bases": sweep_plots.by_base,
    "decay": encoding_plots.decay_curves,
    "spectrum": encoding_plots.spectrum,
}


def plot(folder: str | Path) -> list[Path]:
    """Write each run's plots into its own folder, as PNG and SVG, and return their paths."""
    root = Path(folder)
    sweeps, benchmarks = ([path.parent for path in sorted(root.rglob(name))] for name in (RUN, kernel_report.FACTS))
    if not sweeps and not benchmarks:
        raise UsageError(f"There is no run in or below {root}. Make one with `ropebench sweep`.")
    written, problems = [], []
    for found, draw in [
        *((path, _draw_sweep) for path in sweeps),
        *((path, kernel_report.draw) for path in benchmarks),
    ]:
        try:
            written += draw(found)
        except UsageError as problem:  # One damaged run does not keep the others from being drawn.
            problems.append(str(problem))
    if problems:
        raise UsageError("\n".join(problems))
    return written


def _draw_sweep(folder: Path) -> list[Path]:
    written = []
    with style.paper():
        for number, grid in enumerate(grids(load_run(folder))):
            suffix = f"-{slug(grid.model)}-{digest(grid.model)[:4]}" if number else ""
            for name, draw in PLOTS.items():
                if figure := draw(grid):
                    written += style.save(figure, folder / f"{name}{suffix}")
    return written
