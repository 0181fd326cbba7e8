"""Commands that train or run one model."""

from pathlib import Path
from typing import Annotated

import typer

from ropebench.cli import shared
from ropebench.cli.shared import option

POSITIONS = "rope, p-rope, learnable-rope, alibi, nope, drope, sinusoidal and learned"
# The options from which `generate` makes its prompts.
READING_OPTIONS = ("prompts", "file", "encoding")


def explain(
    source: Annotated[str, typer.Argument(metavar="CONFIG|DIR|NAME")],
    length: Annotated[str | None, option("N", "The input length to describe.", "the config's longest")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="One object for each kind of layer.")] = False,
) -> None:
    """Say which scaling a config turns on, and what looks mistaken."""
    import json

    from ropebench.models import explanation
    from ropebench.terminal import printable

    layers = explanation.explain(source, length)
    if as_json:
        print(json.dumps(layers, indent=1))
        return
    headings = ([f"Layers of the kind {layer['layer_type']}:"] if layer["layer_type"] else [] for layer in layers)
    parts = ("\n".join(heading + explanation.sentences(layer)) for heading, layer in zip(headings, layers, strict=True))
    print(printable("\n\n".join(parts)))


def train(
    context: typer.Context,
    out: shared.Out = None,
    size: Annotated[
        str | None, option("tiny|small|medium|large", "2, 4, 6 or 8 layers, of width 64, 128, 256 or 512.", "small")
    ] = None,
    preset: Annotated[
        str | None,
        option("quick|standard|study", "quick takes minutes on two cores. study suits every --position.", "standard"),
    ] = None,
    position: Annotated[str | None, option("LIST", f"Any of {POSITIONS}.", "rope")] = None,
    base: Annotated[str | None, option("LIST", "RoPE bases.", "1e4")] = None,
    length: Annotated[str, option("N", "The trained length.")] = "2k",
    from_: Annotated[
        str | None, typer.Option("--from", metavar="DIR", help="Fine-tune this checkpoint, or `bundled`, at --length.")
    ] = None,
    method: Annotated[str | None, option("LIST", "With --from: the scaling to fine-tune under.", "yarn")] = None,
    factor: Annotated[str | None, option("LIST", "With --from: its factor.", "length / trained length")] = None,
    corpus: shared.Corpus = None,
    field: shared.Field = "text",
    encoding: shared.Encoding = None,
    key_heads: Annotated[int | None, option("N", "Fewer than the query heads groups them.", "as many")] = None,
    head_dim: Annotated[int | None, option("N", "The size of a head. Smaller gives more of them.", "64")] = None,
    steps: Annotated[int | None, option("N", "Stretch the preset to this many steps.", "the preset's")] = None,
    batch: Annotated[int | None, option("N", "Rows in a step at the full length.", "the preset's")] = None,
    learning_rate: Annotated[float | None, option("R", "Muon's rate. AdamW's follows.", "the preset's")] = None,
    kernel: shared.Kernel = "auto",
    device: shared.Device = None,
    seed: Annotated[str, option("LIST", "Seeds for the weights and the order of the data.")] = "0",
    jobs: Annotated[int, option("N", "How many models of a grid train at once.")] = 1,
) -> None:
    """Train small transformers: one, or a grid where options are lists. Repeat the command to resume."""
    import ropebench
    from ropebench import distributed, outputs
    from ropebench.terminal import printable

    options = shared.keywords(context)
    options["out"] = outputs.folder_option(out)
    with distributed.joined():
        folder = ropebench.train(**options)
        if distributed.world.is_rank_zero:
            print(printable(str(folder)))


def generate(
    context: typer.Context,
    prompts: Annotated[list[str] | None, typer.Argument(metavar="[PROMPT]...", show_default=False)] = None,
    file: Annotated[list[Path] | None, option("PATH", "A text file to use as a prompt. May repeat.", False)] = None,
    encoding: shared.Encoding = None,
    chat: Annotated[bool, typer.Option("--chat", help="Give each prompt as a message, in the chat template.")] = False,
    plugin: shared.Plugin = None,
    model: shared.Model = None,
    method: Annotated[str, option("NAME", "See `ropebench methods`. none is the model as published.")] = "none",
    base: Annotated[str | None, option("B", "A base that replaces the model's.", "the model's")] = None,
    factor: Annotated[str, option("auto|S", "auto is (prompt + new tokens) / trained length.")] = "auto",
    new_tokens: Annotated[str, option("N", "How many tokens to add.")] = "64",
    temperature: Annotated[float, option("T", "0 always takes the likeliest token.")] = 0.0,
    trained_length: shared.TrainedLength = None,
    kernel: shared.Kernel = "auto",
    device: shared.Device = None,
    dtype: shared.Dtype = None,
    seed: shared.Seed = 0,
) -> None:
    """Continue prompts under any method. Several prompts give one JSON string a line."""
    import json
    import sys

    import ropebench
    from ropebench.data.text_files import read_text
    from ropebench.terminal import printable

    texts = [*(prompts or ()), *("".join(read_text(path, encoding)) for path in file or ())]
    options = {name: value for name, value in shared.keywords(context).items() if name not in READING_OPTIONS}
    for text in ropebench.generate(texts, **options):
        print(json.dumps(text) if len(texts) > 1 else printable(text) if sys.stdout.isatty() else text)
