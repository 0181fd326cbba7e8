"""Options that several commands have."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperOption

from ropebench.errors import UsageError


def option(metavar: str, text: str, default: str | bool = True) -> Any:
    """`default` describes a default that is not a plain value."""
    return typer.Option(metavar=metavar, help=text, show_default=default)


def keywords(context: typer.Context) -> dict[str, Any]:
    """A command's options as its function takes them, once any plug-ins are loaded."""
    options = {name: None if value in ((), []) else value for name, value in context.params.items()}
    for path in options.pop("plugin", None) or ():
        from ropebench.plugins import load_plugin

        load_plugin(path)
    return options


class Command(TyperCommand):
    """A repeated list adds up, and any other option may be repeated only with the same value. Click keeps the last."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        single = [p for p in self.params if isinstance(p, TyperOption) and not (p.multiple or p.is_flag)]
        for parameter in single:
            parameter.multiple = True
        try:
            given = self.make_parser(ctx).parse_args(list(args))[0]
        finally:
            for parameter in single:
                parameter.multiple = False
        end = args.index("--") if "--" in args else len(args)
        for parameter in single:
            values, name = list(dict.fromkeys(given.get(parameter.name) or ())), parameter.opts[0]
            if len(values) > 1 and parameter.metavar != "LIST":
                raise UsageError(f"{name} takes one value, but was given {' and '.join(values)}. Keep one.")
            if len(values) > 1:
                args = [*args[:end], f"{name}={', '.join(values)}", *args[end:]]
        return super().parse_args(ctx, args)


Corpus = Annotated[
    list[str] | None,
    option(
        "PATH",
        "Files of text or records, a folder, an archive, a quoted glob, or hf:NAME. May repeat.",
        "SymPy's source",
    ),
]
Encoding = Annotated[
    str | None, option("NAME", "The files' encoding, such as cp1252 or gbk.", "UTF-8, or as a BOM says")
]
Pack = Annotated[
    bool, typer.Option("--pack", help="Join documents that are shorter than the span, instead of leaving them out.")
]
Plugin = Annotated[
    list[Path] | None, option("FILE.py", "A file that registers your methods or tasks. May repeat.", False)
]
Minutes = Annotated[float | None, option("M", "Stop after so many minutes.", "a budget of work")]
Field = Annotated[str, option("NAME", "The field of each record that holds its text.")]
Model = Annotated[str | None, option("NAME|DIR", "A checkpoint folder or a Hugging Face name.", "the bundled model")]
TrainedLength = Annotated[str | None, option("N", "Override the trained length.", "from the config")]
Kernel = Annotated[str, option("auto|fused|reference", "fused is Triton, and never falls back.")]
Device = Annotated[str | None, option("cpu|cuda|cuda:N", "Where to run.", "the GPU if there is one")]
Dtype = Annotated[str | None, option("float32|bfloat16|float16", "Precision.", "float32; on a GPU, the checkpoint's")]
Seed = Annotated[int, option("N", "Seeds everything random.")]
Out = Annotated[Path | None, option("DIR", "The folder to write.", "named after the settings")]
