"""`ropebench sweep`: methods x bases x factors x lengths, into a run folder."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import pandas as pd

from ropebench.data.held_out import held_out_samples
from ropebench.data.sources import open_corpus
from ropebench.distributed import on_rank_zero
from ropebench.errors import UsageError, choose
from ropebench.evaluation.folder import RunFolder
from ropebench.evaluation.plan import TASKS, default_targets, plan_cells
from ropebench.files import check_writable
from ropebench.models import hardware, memory
from ropebench.models.loading import find_models, load_model
from ropebench.options import Listed, parse_length, parse_lengths, split
from ropebench.rope.settings import parse_settings
from ropebench.terminal import log

MAX_SAMPLES = 10_000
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
    check_sampling(samples, seed)
    if len(settings) * len(sizes) > MAX_CELLS:
        raise UsageError(
            f"That is {len(settings) * len(sizes):,} cells, and the limit is {MAX_CELLS:,}. Split the sweep."
        )
    kernel, target, precision = hardware.pick(kernel, device, dtype)
    on_rank_zero(partial(check_writable, Path("results" if out is None else out)))
    text, sources, searched = open_corpus(corpus, field), find_models(model), [s.method.source() for s in settings]

    with RunFolder(out) as folder:
        for source in sources:
            loaded = load_model(source, target, precision, trained_length)
            precision = loaded.dtype
            log(loaded.introduction())
            memory.check_length(loaded, sizes[-1])
            drawn, report = held_out_samples(text, loaded.encode, span, samples, [loaded.training, *searched])
            scored = scored or default_targets(loaded, sizes[0])
            built = {name: TASKS[name](loaded, seed, scored) for name in task_names}
            planned = plan_cells(loaded, settings, sizes, built, drawn)
            log(f"{text.name}: {report}")
            folder.enter(loaded, drawn, text.name, scored, seed)
            folder.fill(planned, drawn, kernel)
            del loaded, built, planned  # Before the next model loads.
    return on_rank_zero(lambda: folder.summary)


def check_sampling(samples: int, seed: int) -> None:
    if not 1 <= samples <= MAX_SAMPLES:
        raise UsageError(f"--samples must be from 1 to {MAX_SAMPLES:,}, not {samples}.")
    if seed < 0:
        raise UsageError(f"--seed must be 0 or more, not {seed}.")
