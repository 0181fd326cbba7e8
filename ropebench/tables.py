"""Sections of text and tables, as CSV, Markdown, LaTeX or on a terminal. Users' names stay text in each."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ropebench.files import write_atomically
from ropebench.terminal import printable

# Rich lays out a thousand rows a second.
MAX_LAID_OUT_ROWS = 300
LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "*": "{*}", "`": "{`}", "\n": " "}
LATEX |= {character: f"\\{character}" for character in "&%$#_{}"}


class Code(str):
    """A line to paste, which is never wrapped."""


type Block = str | pd.DataFrame


@dataclass(frozen=True)
class Section:
    title: str
    blocks: list[Block]


def write_csv(path: Path, table: pd.DataFrame) -> None:
    def inert(cell: object) -> object:
        # A spreadsheet would run a cell that starts with one of these as a formula.
        return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell

    texts = {name: table[name].map(inert) for name in table.select_dtypes(exclude="number")}
    write_atomically(path, table.assign(**texts).to_csv(index=False, float_format="%.10g", lineterminator="\n"))


def rows(table: pd.DataFrame) -> list[list[str]]:
    """The headings, then each row."""
    return [[printable(str(cell)) for cell in row] for row in (table.columns, *table.to_numpy())]


def _escape(text: str) -> str:
    special = r"[\\`*<>\[\]|$&~]|(?<!\w)_|_(?!\w)"
    return re.sub(special, r"\\\g<0>", printable(text)).replace("\n", " ")


def markdown(sections: Iterable[Section]) -> str:
    parts = []
    for section in sections:
        parts.append(f"## {_escape(section.title)}")
        for block in section.blocks:
            if isinstance(block, Code):
                parts.append("\n".join(f"    {line}" for line in printable(block).splitlines()))
            elif isinstance(block, str):
                parts.append(_escape(block))
            else:
                headings, *body = rows(block)
                lines = (" | ".join(map(_escape, row)) for row in (headings, ["---"] * len(headings), *body))
                parts.append("\n".join(f"| {line} |" for line in lines))
    return "\n\n".join(parts) + "\n"


def latex_text(text: str) -> str:
    return printable(text).translate(str.maketrans(LATEX))


def latex(sections: Iterable[Section]) -> str:
    """The tables alone, for `\\input` in a document that uses booktabs and longtable."""
    lines = [r"% Needs \usepackage{booktabs,longtable}"]
    for section in sections:
        for table in (block for block in section.blocks if not isinstance(block, str) and block.size):
            headings, *body = (" & ".join(map(latex_text, row)) + r" \\" for row in rows(table))
            lines += ["", rf"\begin{{longtable}}{{{'l' * table.shape[1]}}}"]
            lines += [rf"\caption{{{latex_text(section.title)}}} \\", r"\toprule", headings]
            lines += [r"\midrule", r"\endhead", *body, r"\bottomrule", r"\end{longtable}"]
    return "\n".join(lines) + "\n"


def show(sections: Iterable[Section]) -> None:
    """Print to standard output."""
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = 1000
    for section in sections:
        console.print(Text(printable(section.title), style="bold"))
        for block in section.blocks:
            if isinstance(block, str):
                console.print(Text(printable(block)), soft_wrap=isinstance(block, Code))
            elif len(block) > MAX_LAID_OUT_ROWS:
                widths = [max(map(len, column)) for column in zip(*rows(block), strict=True)]
                console.out("\n".join("   ".join(map(str.ljust, row, widths)) for row in rows(block)))
            else:
                table, (headings, *body) = Table(box=box.SIMPLE_HEAD, pad_edge=False), rows(block)
                for name in headings:
                    table.add_column(Text(name), overflow="fold")
                for row in body:
                    table.add_row(*map(Text, row))
                console.print(table)
        console.print()
