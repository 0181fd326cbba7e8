"""report.html: one file with no scripts and no links, which holds all that a run shows."""

import base64
from collections.abc import Iterable
from html import escape
from pathlib import Path

import pandas as pd

from ropebench.options import format_length, format_number
from ropebench.report import recommendation
from ropebench.results import summary
from ropebench.results.model_results import ModelResults
from ropebench.results.records import RECOMMEND, Run
from ropebench.results.verdict import Verdict
from ropebench.tables import Block, Code, Section, rows
from ropebench.terminal import printable

MAX_EXPORTED_MODELS, MAX_EXPORTED_LENGTHS = 4, 4
# Longer tables start folded.
MAX_OPEN_ROWS = 60
MAX_UNWRAPPED = 28
STYLE = """
:root { color-scheme: light dark; --line: #8884; --shade: #8881; }
body { font: 16px/1.5 system-ui, sans-serif; max-width: 64rem; margin: 0 auto; padding: 1rem; }
h1 { font-size: 1.6rem; } h2 { font-size: 1.2rem; margin-top: 2rem; border-bottom: 1px solid var(--line); }
h1, h2, p { overflow-wrap: anywhere; }
.wide { overflow-x: auto; }
table { border-collapse: collapse; font-size: 0.875rem; font-variant-numeric: tabular-nums; }
th, td { padding: 0.2rem 0.6rem; text-align: left; } td { white-space: nowrap; }
td.long { white-space: normal; overflow-wrap: anywhere; min-width: 9rem; }
th { border-bottom: 1px solid var(--line); } tbody tr:nth-child(even) { background: var(--shade); }
pre { padding: 0.6rem; background: var(--shade); font-size: 0.8rem; white-space: pre-wrap; overflow-wrap: anywhere;
  user-select: all; }
img { display: block; width: 100%; min-width: 40rem; margin: 1rem 0; background: white; }
summary { cursor: pointer; }
"""


def page(run: Run, grids: list[ModelResults], figures: Iterable[Path]) -> str:
    tables, verdicts = summary.tables(run, grids), summary.verdicts(run, grids)
    if (run.folder / RECOMMEND).exists():
        verdicts = recommendation.read_recommendation(run, _without_paths).sections + verdicts
    images = "".join(
        f'<div class="wide"><img alt="{_text(path.stem)}" '
        f'src="data:image/svg+xml;base64,{base64.b64encode(path.read_bytes()).decode()}"></div>\n'
        for path in figures
    )
    title = _text(f"ropebench: {tables[0].title}")
    closing = [*filter(None, map(_exports, grids[:MAX_EXPORTED_MODELS])), _protocol(run), _provenance(run, grids)]
    return (
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        '<meta http-equiv="Content-Security-Policy" content="default-src \'none\'; img-src data:; '
        "style-src 'unsafe-inline'\">\n"
        f"<title>{title}</title>\n<style>{STYLE}</style>\n<h1>{title}</h1>\n"
        f"{_html(verdicts)}{_html(tables)}<h2>Plots</h2>\n{images}{_html(closing)}</html>\n"
    )


def _text(text: str) -> str:
    return escape(printable(text))


def _html(sections: Iterable[Section]) -> str:
    return "".join(f"<h2>{_text(s.title)}</h2>\n{''.join(map(_block, s.blocks))}" for s in sections)


def _block(block: Block) -> str:
    if isinstance(block, str):
        tag = "pre" if isinstance(block, Code) else "p"
        return f"<{tag}>{_text(block)}</{tag}>\n"
    headings, *body = rows(block)
    head = "".join(f"<th>{escape(cell)}</th>" for cell in headings)
    lines = "".join(f"<tr>{''.join(map(_cell, row))}</tr>\n" for row in body)
    table = f'<div class="wide"><table><thead><tr>{head}</tr></thead><tbody>\n{lines}</tbody></table></div>\n'
    return f"<details><summary>{len(body):,} rows</summary>{table}</details>\n" if len(body) > MAX_OPEN_ROWS else table


def _cell(text: str) -> str:
    return ('<td class="long">' if len(text) > MAX_UNWRAPPED else "<td>") + f"{escape(text)}</td>"


def _without_paths(grid: ModelResults) -> dict[str, object]:
    """The page is for sharing, so it names a model and not the place where it lies."""
    return grid.entry | {"source": grid.model if grid.entry["source"] == grid.model != "bundled" else "MODEL_DIR"}


def _exports(grid: ModelResults) -> Section | None:
    verdict, blocks = Verdict(grid), list[Block]()
    beyond = [length for length in grid.lengths if length > grid.geometry.trained_length]
    for length in beyond[-MAX_EXPORTED_LENGTHS:]:
        for engine, (cell, line) in recommendation.best_lines(verdict, length, _without_paths(grid)).items():
            blocks += recommendation.line_blocks(verdict, engine, cell, line)
    return Section(f"The best setting that each engine runs, for {grid.model}", blocks) if blocks else None


def _protocol(run: Run) -> Section:
    settings = run.header["settings"]
    return Section(
        "Protocol",
        [
            f"A sample is a span of {settings['span']:,} tokens of {settings['corpus']}. At each length the input is "
            f"the span's end, so every setting scores the same last {settings['targets']} tokens for perplexity, and "
            "only the context differs.",
            "For retrieval, eight runs of 12 random tokens are hidden at eight depths and repeated at the input's end. "
            "After a cue of 4 tokens, the other 8 are scored.",
            "none is the model as published, and at its trained length it is the reference. crop shows the model only "
            "the last trained-length tokens: a setting that does not beat it has not used the longer context.",
            "Settings within 10% of the lowest perplexity rank first, by their loss on the needles, and tie if their "
            "paired 95% interval holds zero. The effective length is the longest up to which perplexity stays within "
            "10% of the reference's and 80% of its retrieval is kept.",
        ],
    )


def _provenance(run: Run, grids: list[ModelResults]) -> Section:
    settings = run.header["settings"]
    models = [
        {
            "model": grid.model,
            "weights' hash": grid.entry["hash"],
            "trained length": format_length(grid.geometry.trained_length),
            "base": format_number(grid.geometry.base),
            "samples": grid.samples,
            "documents": len({sample["document"] for sample in grid.entry["samples"][: grid.samples]}),
        }
        for grid in grids
    ]
    machines = (
        f"{machine['device']}: {', '.join(f'{name} {version}' for name, version in machine['versions'].items())}."
        for machine in run.header.get("machines", ())
    )
    facts = f"Protocol {settings['protocol']}, seed {settings['seed']}, {settings['dtype']}."
    return Section(
        "Provenance", [pd.DataFrame(models), facts, *machines, f"Kernels: {', '.join(run.header.get('kernels', ()))}."]
    )
