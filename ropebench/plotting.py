"""`ropebench plot`: find every run in or below a folder, and draw it."""

from functools import partial
from pathlib import Path

from ropebench.errors import UsageError
from ropebench.kernel_bench import report
from ropebench.options import Listed, split
from ropebench.report.plots import draw_sweep, draw_training
from ropebench.results.records import find_runs


def plot(folder: str | Path, *, model: str | None = None, series: Listed | None = None) -> list[Path]:
    """Write each run's plots, report.html and LaTeX tables into its own folder, and return their paths.

    A folder of checkpoints gets a plot of their training. `model` names a model whose own plots are wanted, and
    `series` the settings or models to draw.
    """
    root = Path(folder).expanduser()
    jobs = [partial(draw_sweep, each, model, split(series or ())) for each in find_runs(root)]
    jobs += [
        partial(report.redraw, path.parent) for path in sorted(root.rglob(report.FACTS)) if report.job_in(path.parent)
    ]
    if not jobs:
        return draw_training(root)
    written, problems = [], []
    for job in jobs:
        try:
            written += job()
        except UsageError as problem:  # One damaged run does not keep the others from being drawn.
            problems.append(str(problem))
    if problems:
        raise UsageError("\n".join(problems))
    return written
