"""Commands that take a measured setting to a server."""

from pathlib import Path
from typing import Annotated

import typer

from ropebench.cli.shared import keywords, option

Folder = Annotated[Path, typer.Argument(metavar="DIR")]
Length = Annotated[str, option("N", "A length that the run measured.")]
Method = Annotated[str | None, option("NAME", "A method, or a setting as the table names it.", "the best")]
Model = Annotated[str | None, option("NAME", "Which model, if the run has several.", False)]
ServedModel = Annotated[str | None, option("NAME", "Which of the server's models, if it has several.", False)]


def export(
    context: typer.Context,
    folder: Folder,
    length: Length,
    to: Annotated[str, option("transformers|vllm|sglang|llama.cpp|gguf", "The engine, or a GGUF file for Ollama too.")],
    method: Method = None,
    model: Model = None,
    source: Annotated[
        Path | None, typer.Option("--from", metavar="IN.gguf", help="The model as a GGUF file. It is never changed.")
    ] = None,
    out: Annotated[Path | None, option("OUT.gguf", "The copy that --to gguf writes.", False)] = None,
) -> None:
    """Write a measured setting for an engine, exactly or not at all."""
    import ropebench
    from ropebench.terminal import log, printable

    result = ropebench.export(**keywords(context))
    print(printable(result.text))
    for note in result.notes:
        log(note)


def verify(
    context: typer.Context,
    folder: Folder,
    length: Length,
    url: Annotated[
        str, typer.Option("--url", metavar="URL", help="The server. An API key is read from ROPEBENCH_API_KEY.")
    ],
    method: Method = None,
    model: Model = None,
    served_model: ServedModel = None,
    quantized: Annotated[
        bool, typer.Option("--quantized", help="The served weights or KV cache are quantized, so allow for that.")
    ] = False,
    diagnose: Annotated[
        bool, typer.Option("--diagnose", help="To name a difference, compute likely settings even of a large model.")
    ] = False,
) -> None:
    """Check that a running server does what was measured. The exit status is 1 if it does not."""
    import ropebench
    from ropebench.terminal import log, printable

    result = ropebench.verify(**keywords(context))
    print(printable(result.sentence))
    for note in result.notes:
        log(note)
    if not result.ok:
        raise typer.Exit(1)
