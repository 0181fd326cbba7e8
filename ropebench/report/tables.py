"""One table of strings, as CSV, Markdown or on a terminal. Users' names stay text in each."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import pandas as pd
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ropebench.files import write_atomically
from ropebench.terminal import printable

Block: TypeAlias = str | pd.DataFrame


@dataclass(frozen=True)
class Section:
    title: str
    blocks: list[Block]


def write_csv(path: Path, table: pd.DataFrame) -> None:
    def inert(cell: object) -> object:
        # A spreadsheet would run a cell that starts with one of these as a formula.
        return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell

    write_atomically(path, table.map(inert).to_csv(index=False, float_format="%.10g", lineterminator="\n"))


def _escape(text: object) -> str:
    special = r"[\\`*<>\[\]|$&~]|(?<!\w)_|_(?!\w)"
    return re.sub(special, r"\\\g<0>", printable(str(text))).replace("\n", " ")


def markdown(sections: Iterable[Section]) -> str:
    parts = []
    for section in sections:
        parts.append(f"## {_escape(section.title)}")
        for block in section.blocks:
            if isinstance(block, str):
                parts.append(_escape(block))
            else:
                rows = [block.columns, ["---"] * block.shape[1], *block.to_numpy()]
                parts.append("\n".join(f"| {' | '.join(map(_escape, row))} |" for row in rows))
    return "\n\n".join(parts) + "\n"


def show(sections: Iterable[Section]) -> None:
    """Print to standard output."""
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = 1000
    for section in sections:
        console.print(Text(printable(section.title), style="bold"))
        for block in section.blocks:
            if isinstance(block, str):
                console.print(Text(printable(block)))
                continue
            table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
            for name in block.columns:
                table.add_column(Text(printable(name)), overflow="fold")
            for row in block.to_numpy():
                table.add_row(*(Text(printable(str(cell))) for cell in row))
            console.print(table)
        console.print()
