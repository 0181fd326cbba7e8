"""`ropebench sweep`: methods x bases x factors x lengths, into a run folder."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import pandas as pd

from ropebench.distributed import on_rank_zero
from ropebench.errors import UsageError, choose
from ropebench.evaluation.folder import RunFolder
from ropebench.evaluation.plan import default_targets, plan_cells
from ropebench.evaluation.prepare import DataOptions, prepare
from ropebench.evaluation.runner import execute
from ropebench.files import check_writable
from ropebench.models.loading import ModelOptions, find_models
from ropebench.options import Listed, parse_length, parse_lengths, split
from ropebench.rope.settings import parse_settings
from ropebench.tasks.catalog import TASKS

MAX_CELLS = 100_000


def sweep(
    *,
    model: str | Path | Sequence[str | Path] | None = None,
    corpus: str | Path | None = None,
    field: str = "text",
    methods: Listed = "ntk,yarn",
    lengths: Listed = "2k..32k",
    bases: Listed | None = None,
    factors: Listed = "auto",
    tasks: Listed = "text,needle",
    samples: int = 6,
    targets: str | int | None = None,
    span: str | int | None = None,
    trained_length: str | int | None = None,
    kernel: str = "auto",
    device: str | None = None,
    dtype: str | None = None,
    seed: int = 0,
    out: str | Path | None = None,
) -> pd.DataFrame:
    """Compute what the run folder lacks, and return its whole summary. `attrs["folder"]` names the folder.

    The options are those of the command. Lists may be strings with commas, or Python sequences.
    """
    settings, sizes = parse_settings(methods, bases, factors), parse_lengths(lengths)
    task_names = [choose("task", name, TASKS) for name in split(tasks)]
    span = sizes[-1] if span is None else parse_length(span, "--span")
    scored = None if targets is None else parse_length(targets, "--targets")
    if span < sizes[-1]:
        raise UsageError(f"--span {span} is shorter than the longest length, {sizes[-1]}. Raise it, or leave it out.")
    if not task_names:
        raise UsageError(f"--tasks needs at least one of {', '.join(TASKS)}.")
    if len(settings) * len(sizes) > MAX_CELLS:
        raise UsageError(
            f"That is {len(settings) * len(sizes):,} cells, and the limit is {MAX_CELLS:,}. Split the sweep."
        )
    options = ModelOptions(trained_length=trained_length, kernel=kernel, device=device, dtype=dtype)
    data = DataOptions(corpus=corpus, field=field, samples=samples, seed=seed)
    on_rank_zero(partial(check_writable, Path("results" if out is None else out)))

    with RunFolder(out) as folder:
        for source in find_models(model):
            prepared = prepare(source, options, data, [setting.method.source() for setting in settings])
            backend, drawn = prepared.backend, prepared.draw(span, samples)
            scored = scored or default_targets(backend.model, sizes[0])
            built = [TASKS[name](backend.model, seed, scored, name=name) for name in TASKS if name in task_names]
            plan = plan_cells(backend.model, settings, sizes, built, drawn)
            folder.enter(backend, drawn, prepared.corpus.name, built)
            execute(folder.run, backend, plan, drawn)
            del prepared, backend  # Before the next model loads.
    return on_rank_zero(lambda: folder.summary)
