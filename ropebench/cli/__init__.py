"""The command line. Each command imports its work when it runs, so that `--help` stays quick."""

import sys
from typing import Annotated

import typer

from ropebench import __version__
from ropebench.cli import extend, kernels, models, serving, shared, sweeps, tuning
from ropebench.errors import UsageError, is_out_of_memory

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (
    sweeps.sweep,
    tuning.recommend,
    tuning.search,
    extend.extend,
    sweeps.plot,
    sweeps.compare,
    serving.export,
    serving.verify,
    sweeps.methods,
    models.explain,
    sweeps.decay,
    models.train,
    models.generate,
    kernels.kernel_bench,
):
    app.command(cls=shared.Command)(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"ropebench {__version__}")
        raise typer.Exit


@app.callback()
def _about(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """How far past its trained length does a RoPE model still work, and with which setting?"""


def main() -> None:
    try:
        app(prog_name="ropebench")
    except Exception as error:
        if not isinstance(error, UsageError | OSError) and not is_out_of_memory(error):
            raise
        from ropebench.terminal import log

        advice = "out of memory. Use a shorter length or a smaller model."
        log(f"Error: {advice if is_out_of_memory(error) else error}")
        sys.exit(2)
