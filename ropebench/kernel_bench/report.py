"""Tables and the plot of a `kernel-bench` folder."""

from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from ropebench import outputs
from ropebench.errors import UsageError
from ropebench.files import digest, read_json, write_atomically
from ropebench.options import format_length
from ropebench.report import style
from ropebench.tables import Section, markdown

CSV, FACTS, TABLES = "kernels.csv", "kernels.json", "kernels.md"
PLOTS = tuple(f"kernels.{kind}" for kind in style.PLAIN)
PACKAGES = ("torch", "triton")
# A kernel keeps its colour in every panel. Those that never share a panel may share a colour.
LOOKS = {"copy": 1, "triton": 7, "auto": 0, "reference": 5, "triton-qk": 5, "no-skipping": 5, "rotated-cache": 5}
LOOKS |= {"rotate_half": 3, "dense": 3, "torch.compile": 2, "flex": 2, "liger": 6, "complex": 4, "flash-attn": 10}
LOOKS |= {"sdpa-cudnn": 4, "compile+sdpa-cudnn": 4, "sdpa-flash": 6, "compile+sdpa-flash": 6, "sdpa-efficient": 8}


def job(machine: str, grid: dict[str, Any]) -> str:
    return f"kernel-bench {digest([machine, grid])}"


def job_in(folder: Path) -> str | None:
    """The job whose results a folder holds, or None if its kernels.json is missing or someone else's."""
    try:
        facts = read_json(folder / FACTS)
        return job(facts["device"], facts["grid"]) if "ropebench" in facts["versions"] else None
    except (UsageError, KeyError, TypeError):
        return None


def sections(folder: Path) -> list[Section]:
    table, facts = pd.read_csv(folder / CSV), read_json(folder / FACTS)
    versions = ", ".join(f"{name} {number}" for name, number in facts["versions"].items() if name in PACKAGES)
    about = [
        f"{versions}; batch 1, {facts['grid']['heads']} query heads, {table.key_heads.iloc[0]} key heads.",
        "Cells are median milliseconds, with the share of the limit: a copy of the same bytes, or a large matmul. "
        "Error (relative, against float64) and memory are the largest in the row.",
    ]
    absent = table[table.status.isin(["needs-gpu", "not-installed"])]
    for status, rows in absent.groupby("status"):
        about.append(f"Left out ({status}): {', '.join(rows.kernel.unique())}.")
    found = [Section(f"Kernels on {facts['device']}", list(about))]
    for work, rows in table.drop(absent.index).groupby("work", sort=False):
        lines = [_line(group) for _, group in rows.groupby(["dtype", "head_dim", "kernel"], sort=False)]
        found.append(Section(work, [pd.DataFrame(lines).fillna("")]))
    return found


def _line(rows: pd.DataFrame) -> dict[str, object]:
    first = rows.iloc[0]
    line: dict[str, object] = {"dtype": first["dtype"], "head": first.head_dim, "kernel": first.kernel}
    for row in rows.itertuples():
        share = f" ({row.share_of_limit:.0%})" if pd.notna(row.share_of_limit) else ""
        line[format_length(row.length)] = f"{float(f'{row.ms:.3g}'):g}{share}" if row.status == "ok" else row.status
    error, peak = rows.error.max(), rows.peak_mb.max()
    return line | {"error": "" if pd.isna(error) else f"{error:.0e}", "peak MB": "" if pd.isna(peak) else f"{peak:.0f}"}


def draw(folder: Path) -> list[Path]:
    """Time against length, for the last dtype and head size of the run."""
    table = pd.read_csv(folder / CSV).query("status == 'ok'")
    if table.empty:
        return []
    dtype, head_dim = table.dtype.iloc[-1], table.head_dim.iloc[-1]
    panels = table[(table.dtype == dtype) & (table.head_dim == head_dim)].groupby("work", sort=False)
    columns = min(3, len(panels))
    rows = -(-len(panels) // columns)
    with style.paper():
        figure = Figure((max(5, 3.6 * columns), 3.4 * rows + 0.3))
        for number, (work, timed) in enumerate(panels, 1):
            axes = figure.add_subplot(rows, columns, number, title=work, ylabel="time (ms)")
            for kernel, line in timed.groupby("kernel", sort=False):
                look = style.look(LOOKS[kernel])
                axes.plot(line.length, line.ms, "--" if kernel == "copy" else "-", label=kernel, **look)
                axes.fill_between(line.length, line.ms_p20, line.ms_p80, color=look["color"], alpha=0.15, linewidth=0)
            style.length_axis(axes, timed.length)
            style.log_axis(axes)
            axes.legend(fontsize=7, ncols=2, loc="upper center", bbox_to_anchor=(0.5, -0.2))
        figure.suptitle(f"{read_json(folder / FACTS)['device']}: {dtype}, head size {head_dim}")
        return style.save(figure, folder / "kernels")


def redraw(folder: Path) -> list[Path]:
    with outputs.writing(folder, str(job_in(folder)), PLOTS, recognise=lambda path: True):
        try:
            return draw(folder)
        except (OSError, ValueError, KeyError, NameError, AttributeError) as error:
            raise UsageError(f"{folder / CSV} is missing or damaged. Run kernel-bench again.") from error


def write(folder: Path) -> None:
    write_atomically(folder / TABLES, markdown(sections(folder)))
    draw(folder)
