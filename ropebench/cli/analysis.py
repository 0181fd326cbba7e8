"""The command that shows why a setting fails."""

from typing import Annotated

import typer

from ropebench.cli import shared
from ropebench.cli.shared import option


def decay(
    context: typer.Context,
    methods: Annotated[str, option("LIST", "See `ropebench methods`.")] = "none,ntk,yarn",
    bases: Annotated[str | None, option("LIST", "Bases, such as 1e4,5e5.", "1e4, or the model's")] = None,
    factors: Annotated[str, option("LIST", "auto is length / trained length.")] = "auto",
    length: Annotated[str | None, option("N", "The input's length.", "4 times the trained length")] = None,
    trained_length: Annotated[str | None, option("N", "The trained length.", "4k, or the model's")] = None,
    head_dim: Annotated[int | None, option("N", "Without a model: the rotary dimensions.", "128")] = None,
    correlation: Annotated[float | None, option("C", "Without a model: that of a similar q and k.", "0.5")] = None,
    model: Annotated[str | None, option("NAME|DIR", "Measure inside this model, or `bundled`.", "none")] = None,
    corpus: shared.Corpus = None,
    field: shared.Field = "text",
    samples: Annotated[int, option("N", "With a model: spans of text to read.")] = 4,
    kernel: shared.Kernel = "auto",
    device: shared.Device = None,
    dtype: shared.Dtype = None,
    out: shared.Out = None,
) -> None:
    """Show how attention depends on distance: in theory, or inside a model."""
    import ropebench
    from ropebench import tables
    from ropebench.terminal import log

    result = ropebench.decay(**context.params)
    tables.show(result.sections)
    log(f"The curves and their plot are in {result.folder}.")
