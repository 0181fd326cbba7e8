"""Commands that look for a setting."""

import shlex
from typing import Annotated

import typer

from ropebench.cli import shared
from ropebench.cli.shared import option
from ropebench.options import as_argument

Length = Annotated[str, option("N", "The length to serve, such as 16k.")]
Samples = Annotated[int, option("N", "Held-out spans for the final report.")]


def search(
    context: typer.Context,
    length: Length,
    model: shared.Model = None,
    corpus: shared.Corpus = None,
    field: shared.Field = "text",
    encoding: shared.Encoding = None,
    pack: shared.Pack = False,
    strategy: Annotated[str, option("gradient|evolution|greedy", "How to search.")] = "gradient",
    budget: Annotated[int, option("N", "Forward passes to spend. A gradient counts as 4.")] = 160,
    start: Annotated[str | None, option("LIST", "Methods. It starts from the best.", "about 20 tables")] = None,
    factors: Annotated[str | None, option("LIST", "Their factors.", "1, 2 and 4 times length / trained length")] = None,
    vary: Annotated[str, option("all|attention-factor", "What may change.")] = "all",
    samples: Samples = 6,
    trained_length: shared.TrainedLength = None,
    kernel: shared.Kernel = "auto",
    device: shared.Device = None,
    dtype: shared.Dtype = None,
    seed: shared.Seed = 0,
    plugin: shared.Plugin = None,
    out: shared.Out = None,
) -> None:
    """Find per-pair factors that beat the formulas. Repeat the command to resume."""
    import ropebench
    from ropebench import tables
    from ropebench.results import summary
    from ropebench.results.records import load_run
    from ropebench.terminal import log

    result = ropebench.search(**shared.keywords(context))
    tables.show(summary.sections(load_run(result.table.parent)))
    sweep, export = result.commands
    log(f"Saved. Use it with: {sweep}\nor: {export}")


def recommend(
    context: typer.Context,
    length: Length,
    model: shared.Model = None,
    corpus: shared.Corpus = None,
    field: shared.Field = "text",
    encoding: shared.Encoding = None,
    pack: shared.Pack = False,
    engine: Annotated[str | None, option("transformers|vllm|sglang|llama.cpp", "Only what it can run.", "any")] = None,
    minutes: shared.Minutes = None,
    samples: Annotated[int | None, option("N", "Exactly so many to confirm on.", "added where needed")] = None,
    trained_length: shared.TrainedLength = None,
    kernel: shared.Kernel = "auto",
    device: shared.Device = None,
    dtype: shared.Dtype = None,
    seed: shared.Seed = 0,
    plugin: shared.Plugin = None,
    out: shared.Out = None,
) -> None:
    """Say which setting to serve a model with at a length, if any works."""
    import ropebench
    from ropebench import tables
    from ropebench.terminal import log

    result = ropebench.recommend(**shared.keywords(context))
    tables.show(result.sections)
    log(f"Saved. Draw it with: ropebench plot {shlex.quote(as_argument(result.folder))}")
