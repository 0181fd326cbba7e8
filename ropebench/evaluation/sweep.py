"""`ropebench sweep`: methods x bases x factors x lengths, into a run folder."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import pandas as pd

from ropebench.corpus.samples import draw_samples
from ropebench.corpus.sources import open_corpus
from ropebench.corpus.split import unseen
from ropebench.errors import UsageError, choose
from ropebench.evaluation.execute import execute
from ropebench.evaluation.folder import default_folder, describe_model, open_run
from ropebench.evaluation.plan import PROTOCOL, TASKS, plan_cells, reference_length
from ropebench.files import check_writable, claim
from ropebench.models import hardware
from ropebench.models.configs import BUNDLED_NAME
from ropebench.models.loading import identify, load_model
from ropebench.models.settings import parse_settings
from ropebench.options import Listed, parse_length, parse_lengths, split
from ropebench.report.summary import write_summary
from ropebench.terminal import say

DEFAULT_TARGETS = 512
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
    if not 1 <= samples <= MAX_SAMPLES:
        raise UsageError(f"--samples must be from 1 to {MAX_SAMPLES:,}, not {samples}.")
    if seed < 0:
        raise UsageError(f"--seed must be 0 or more, not {seed}.")
    if len(settings) * len(sizes) > MAX_CELLS:
        raise UsageError(
            f"That is {len(settings) * len(sizes):,} cells, and the limit is {MAX_CELLS:,}. Split the sweep."
        )
    kernel, target, precision = hardware.pick(kernel, device, dtype)
    check_writable(Path("results" if out is None else out))
    text = open_corpus(corpus, field)
    sources = [model] if isinstance(model, str | Path) else model or [BUNDLED_NAME]
    if len({identify(source)[0] for source in sources}) < len(sources):
        raise UsageError("Results name a model after its folder, and two of these share a name. Rename one.")

    with ExitStack() as stack:
        folder = None
        for source in sources:
            loaded = load_model(source, target, precision, trained_length)
            precision = loaded.dtype
            say(loaded.introduction())
            drawn, report = draw_samples(unseen(text, loaded.training), loaded.encode, span, samples)
            scored = scored or max(1, min(DEFAULT_TARGETS, min(sizes[0], reference_length(loaded, span)) // 2))
            built = {name: TASKS[name](loaded, seed, scored) for name in task_names}
            planned = plan_cells(loaded, settings, sizes, built, drawn)
            say(f"{text.name}: {report}")

            entry = describe_model(loaded, drawn)
            shared = {"corpus": text.name, "span": span, "targets": scored, "seed": seed, "protocol": PROTOCOL}
            shared["dtype"] = hardware.dtype_name(precision)
            if folder is None:
                folder = default_folder(loaded.name, entry, shared) if out is None else Path(out)
                stack.enter_context(claim(folder))
            run = open_run(folder, loaded.name, entry, shared)
            machine = {"device": hardware.describe(target), "versions": hardware.versions()}
            if machine not in run.header.setdefault("machines", []):
                run.header["machines"].append(machine)
            run.save_header()
            try:
                execute(run, planned, drawn, kernel)
            finally:
                run.header["kernels"] = sorted({name for cell in run.cells.values() for name in cell.kernels})
                run.save_header()
                summary = write_summary(run)
            del loaded, built, planned  # Before the next model loads.
    summary.attrs["folder"] = str(folder)
    return summary
