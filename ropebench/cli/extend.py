"""The command that trains a model for a longer length."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from ropebench.cli import shared
from ropebench.cli.shared import option


def extend(
    context: typer.Context,
    length: Annotated[str, option("N", "The length that the model should work at.", False)],
    out: Annotated[Path, option("DIR", "The checkpoint folder to write.", False)],
    model: shared.Model = None,
    corpus: shared.Corpus = None,
    field: shared.Field = "text",
    encoding: shared.Encoding = None,
    pack: shared.Pack = False,
    minutes: Annotated[
        float | None, option("M", "Train for about two thirds of this time, and check in the rest.", "no limit")
    ] = None,
    steps: Annotated[
        int | None, option("N", "Training steps.", "345 or more by --length, or what --minutes allows")
    ] = None,
    engine: Annotated[
        str, option("NAME", "Train under a scaling that this runs: transformers, vllm, sglang, llama.cpp or gguf.")
    ] = "transformers",
    methods: Annotated[str, option("LIST", "The methods without training to compare with.")] = "yarn,self-extend",
    tasks: Annotated[str | None, option("LIST", "The check's tasks, as in `sweep`.", "text,needle,passkey")] = None,
    samples: Annotated[int | None, option("N", "Spans of text in the check.", "until the verdict is settled")] = None,
    trained_length: shared.TrainedLength = None,
    device: shared.Device = None,
    dtype: shared.Dtype = None,
    seed: Annotated[int, option("N", "Seeds the adapter and the training inputs.")] = 0,
) -> None:
    """Train a model briefly to work at a longer length, and judge it against the original. Repeat to resume."""
    import ropebench
    from ropebench import distributed, tables
    from ropebench.terminal import log
    from ropebench.training.model_card import verdict_section

    with distributed.joined():
        check = ropebench.extend(**shared.keywords(context)).attrs["folder"]
        if distributed.world.is_rank_zero:
            tables.show([verdict_section(Path(check).parent)])
        log(f"The checkpoint is {Path(check).parent}. Draw its check with: ropebench plot {shlex.quote(check)}")
