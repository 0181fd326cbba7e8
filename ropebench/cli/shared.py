"""Options that several commands have."""

from pathlib import Path
from typing import Annotated, Any

import typer


def option(metavar: str, text: str, default: str | bool = True) -> Any:
    """`default` describes a default that is not a plain value."""
    return typer.Option(metavar=metavar, help=text, show_default=default)


Corpus = Annotated[
    str | None, option("PATH", "A text file, a folder, JSON Lines, Parquet, or hf:NAME.", "SymPy's source")
]
Field = Annotated[str, option("NAME", "The field of each record that holds its text.")]
Model = Annotated[str | None, option("NAME|DIR", "A checkpoint folder or a Hugging Face name.", "the bundled model")]
TrainedLength = Annotated[str | None, option("N", "Override the trained length.", "from the config")]
Kernel = Annotated[str, option("auto|fused|reference", "fused is Triton, and never falls back.")]
Device = Annotated[str | None, option("cpu|cuda|cuda:N", "Where to run.", "the GPU if there is one")]
Dtype = Annotated[str | None, option("float32|bfloat16|float16", "Precision.", "float32; on a GPU, the checkpoint's")]
Seed = Annotated[int, option("N", "Seeds everything random.")]
Out = Annotated[Path | None, option("DIR", "The folder to write.", "named after the settings")]
