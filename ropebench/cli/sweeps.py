"""Commands that measure settings, and read what was measured."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from ropebench.cli import shared
from ropebench.cli.serving import ServedModel
from ropebench.cli.shared import option
from ropebench.options import as_argument


def sweep(
    context: typer.Context,
    model: Annotated[
        list[str] | None,
        option("NAME|DIR", "A checkpoint, a folder of them, or a Hugging Face name. May repeat.", "the bundled model"),
    ] = None,
    corpus: shared.Corpus = None,
    field: shared.Field = "text",
    encoding: shared.Encoding = None,
    pack: shared.Pack = False,
    methods: Annotated[
        str | None,
        option("LIST", "See `ropebench methods`. The controls none and crop are added.", "ntk,yarn, unless --url"),
    ] = None,
    lengths: Annotated[
        str, option("LIST", "2k..32k doubles, 2k..8k:1k steps, and 2k,3000 lists. k is 1024.")
    ] = "2k..32k",
    bases: Annotated[
        str | None, option("LIST", "Bases that replace the model's, such as 1e4,5e5.", "the model's")
    ] = None,
    factors: Annotated[
        str, option("LIST", "auto is length / trained length. A number holds at every length.")
    ] = "auto",
    tasks: Annotated[
        str, option("LIST", "Any of text, needle, passkey, key-tokens, ruler and qa:file=F.")
    ] = "text,needle",
    samples: Annotated[int | None, option("N", "Exactly so many spans for every cell.", "added where needed")] = None,
    minutes: shared.Minutes = None,
    targets: Annotated[str | None, option("N", "Scored tokens at each span's end.", "half the shortest input")] = None,
    needles: Annotated[int | None, option("N", "Needles in an input.", "8 for each 1k of the shortest")] = None,
    span: Annotated[str | None, option("N", "Tokens in a sample.", "the longest length")] = None,
    no_chat: Annotated[bool, typer.Option("--no-chat", help="Ask questions without the chat template.")] = False,
    log_samples: Annotated[bool, typer.Option("--log-samples", help="Write each question to samples.jsonl.")] = False,
    url: Annotated[
        str | None, typer.Option("--url", metavar="URL", help="Measure this server of the model, as `served`.")
    ] = None,
    served_model: ServedModel = None,
    trained_length: shared.TrainedLength = None,
    kernel: shared.Kernel = "auto",
    device: shared.Device = None,
    dtype: shared.Dtype = None,
    seed: shared.Seed = 0,
    plugin: shared.Plugin = None,
    out: shared.Out = None,
) -> None:
    """Measure perplexity and retrieval over methods and lengths."""
    import ropebench
    from ropebench import distributed, tables
    from ropebench.results import summary
    from ropebench.results.records import load_run
    from ropebench.terminal import log

    with distributed.joined():
        folder = ropebench.sweep(**shared.keywords(context)).attrs["folder"]
        if distributed.world.is_rank_zero:
            tables.show(summary.sections(load_run(Path(folder))))
        log(f"Saved. Draw it with: ropebench plot {shlex.quote(as_argument(folder))}")


def plot(
    folder: Annotated[Path, typer.Argument(metavar="DIR")] = Path("results"),
    model: Annotated[str | None, option("NAME", "In a run of many models, also draw this one's own.", False)] = None,
    series: Annotated[str | None, option("LIST", "The settings or models to draw.", "all")] = None,
) -> None:
    """Draw every run in or below a folder, and write its report.html."""
    import ropebench
    from ropebench.terminal import printable

    for path in ropebench.plot(folder, model=model, series=series):
        print(printable(str(path)))


def compare(
    context: typer.Context,
    folder: Annotated[Path, typer.Argument(metavar="DIR")],
    first: Annotated[str, typer.Argument(metavar="SETTING")],
    second: Annotated[str, typer.Argument(metavar="SETTING")],
    length: Annotated[str | None, option("N", "Only this length.", "all")] = None,
    model: Annotated[str | None, option("NAME", "Which model, if the run has several.", False)] = None,
) -> None:
    """Give the paired difference of two settings, with its interval and p-value."""
    import ropebench
    from ropebench import tables

    tables.show(ropebench.compare(**shared.keywords(context)).attrs["sections"])


def methods() -> None:
    """List the scaling methods and their options."""
    from dataclasses import MISSING, fields

    from rich.console import Console
    from rich.table import Table

    from ropebench.rope.catalog import METHODS, format_option

    table = Table("method", "what it does", "options", box=None, pad_edge=False)
    table.columns[0].no_wrap = table.columns[2].no_wrap = True
    for name, method in METHODS.items():
        defaults = {field.name: field.default for field in fields(method) if field.name != "logn"}
        spelt = (
            f"{key}={'PATH' if v is MISSING else '(derived)' if v is None else format_option(v)}"
            for key, v in defaults.items()
        )
        table.add_row(name, (method.__doc__ or "").partition("\n")[0], "\n".join(spelt))
    console = Console(markup=False, highlight=False)
    console.print(table)
    console.print("\nOptions follow colons, as in yarn:beta_fast=16:truncate=false.")
    console.print("Every method also takes logn=true, which sharpens queries past the trained length.")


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
    encoding: shared.Encoding = None,
    pack: shared.Pack = False,
    samples: Annotated[int, option("N", "With a model: spans of text to read.")] = 4,
    kernel: shared.Kernel = "auto",
    device: shared.Device = None,
    dtype: shared.Dtype = None,
    plugin: shared.Plugin = None,
    out: shared.Out = None,
) -> None:
    """Show how attention depends on distance: in theory, or inside a model."""
    import ropebench
    from ropebench import tables
    from ropebench.terminal import log

    result = ropebench.decay(**shared.keywords(context))
    tables.show(result.sections)
    log(f"The curves and their plot are in {result.folder}.")
