"""The kernel benchmark's command."""

from typing import Annotated

import typer

from ropebench.cli import shared
from ropebench.cli.shared import option

WORK = "rotation, interleaved, either with -backward, prefill, two-window, alibi, decode, two-window-decode"


def kernel_bench(
    context: typer.Context,
    out: shared.Out = None,
    work: Annotated[str | None, option("LIST", f"Any of {WORK}.", "all")] = None,
    lengths: Annotated[str | None, option("LIST", "Tokens.", "2k,16k; on a GPU 2k,8k,32k")] = None,
    head_dims: Annotated[str | None, option("LIST", "Head sizes.", "64; on a GPU 64,128")] = None,
    dtypes: Annotated[str | None, option("LIST", "Precisions.", "bfloat16 if native; on a CPU, float32 too")] = None,
    heads: Annotated[int | None, option("N", "Query heads, four to a key head.", "8; on a GPU 32")] = None,
    device: shared.Device = None,
) -> None:
    """Check the kernels against float64, and time them beside their peers."""
    from ropebench import tables
    from ropebench.kernel_bench import report, run
    from ropebench.terminal import log

    folder = run.kernel_bench(**context.params)
    tables.show(report.sections(folder))
    log(f"Saved in {folder}.")
