"""Statistics, verdicts, tables and plots, on runs made up by hand."""

import math
import xml.etree.ElementTree as ET
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from made_up import cell, make_run, verdict
from scipy import stats

import ropebench
from ropebench import tables
from ropebench.report import style, sweep_plots
from ropebench.results import summary
from ropebench.rope.catalog import METHODS

NOISE = np.array([0.02, -0.01, 0.0, -0.01])


def rows(*cells):
    return summary.summarise(make_run(*cells)).set_index(["setting", "length", "metric"])


def test_loss_is_a_ratio_of_sums_not_a_mean_of_means():
    uneven = cell("none", 1024, 1)
    uneven.results = {
        "text": [
            {"key": "a", "hits": [0], "loss": [7], "tokens": [7], "bytes": 7},
            {"key": "b", "hits": [0], "loss": [6], "tokens": [2], "bytes": 6},
        ]
    }
    table = rows(uneven)
    assert table.value["none", 1024, "perplexity"] == pytest.approx(4.239496)
    assert table.value["none", 1024, "bits_per_byte"] == pytest.approx(1 / math.log(2))


def test_intervals_are_students_paired_and_clipped():
    losses = np.array([1.0, 2, 2.5, 4])
    table = rows(cell("none", 1024, losses), cell("yarn", 2048, losses - 0.1 + NOISE, nll=[0, 0, 0, 1]))
    bounds = table[["low", "high"]]
    assert bounds.loc["none", 1024, "perplexity"].tolist() == pytest.approx(
        np.exp(stats.ttest_1samp(losses, 0).confidence_interval())
    )
    paired = stats.ttest_rel(losses, losses - 0.1 + NOISE).confidence_interval()
    assert bounds.loc["yarn", 2048, "context_gain"].tolist() == pytest.approx(paired)
    assert table.value["yarn", 2048, "short_context_cost"] == pytest.approx(-0.1)
    assert table.low["yarn", 2048, "retrieval_nll"] == 0


def test_one_sample_gives_no_interval():
    single = cell("none", 1024, 1)
    single.results = {name: results[:1] for name, results in single.results.items()}
    table = rows(single)
    assert table.low.isna().all() and table.high.isna().all() and table.value.notna().all()


def test_overflow_and_failures_are_statuses_that_never_win():
    failed = cell("linear", 2048, 0)
    failed.results, failed.failures = {}, {"text": "out-of-memory", "needle": "out-of-memory"}
    cells = cell("none", 1024, 2), cell("ntk", 2048, 800, nll=0), cell("yarn", 2048, [1, 1, 900, 900], nll=9), failed
    summary.write_summary(make_run(*cells))
    table = pd.read_csv("summary.csv")
    assert set(table.status) == {"ok", "overflow", "out-of-memory"}
    assert (table.value.isna() == (table.status != "ok")).all()
    assert pd.read_csv("verdict.csv").set_index("setting").verdict[["ntk", "linear"]].tolist() == [
        "fails",
        "not-measured",
    ]
    assert all(path.stat().st_size > 300 for path in ropebench.plot("."))


def test_names_stay_text_everywhere(capsys):
    name = '=<script>$x_$[red]"|\x1b[2J'
    run = make_run(
        *(cell(s, n, 2, model=name) for s in ("none", "yarn", "yarn base=1e5") for n in (1024, 2048)), corpus="@c"
    )
    summary.write_summary(run)
    tables.show(summary.sections(run))
    assert name.replace("\x1b", "\\x1b") in capsys.readouterr().out
    assert pd.read_csv("summary.csv").loc[0, ["model", "corpus"]].tolist() == [f"'{name}", "'@c"]
    assert r"\<script\>\$x\_\$\[red\]" in Path("summary.md").read_text()
    drawn = ropebench.plot(".")
    assert {path.stem for path in drawn} == {
        "overview",
        "perplexity",
        "retrieval",
        "depth",
        "bases",
        "decay",
        "spectrum",
        "summary",
        "paper",
        "report",
    }
    for path in (path for path in drawn if path.suffix == ".svg"):
        text = "".join(ET.parse(path).getroot().itertext())
        assert "=<script>$x_$[red]" in text and "mathdefault" not in text


def test_a_method_keeps_its_colour():
    alone = sweep_plots.drawn_settings(verdict(cell("yarn", 1024, 1)).results)
    among = sweep_plots.drawn_settings(
        verdict(*(cell(s, 1024, 1) for s in ("ntk", "yarn", "yarn:beta_fast=8"))).results
    )
    assert (
        alone["yarn"]["color"] == among["yarn"]["color"] == among["yarn:beta_fast=8"]["color"] != among["ntk"]["color"]
    )
    assert among["yarn"]["linestyle"] != among["yarn:beta_fast=8"]["linestyle"]


def test_a_plug_in_has_a_colour_of_its_own():
    looks = style.setting_looks({name: name for name in (*METHODS, "mine", "mine:share=2", "yours")})
    assert len({look["color"] for look in looks.values()}) == len(METHODS) + 2
    assert looks["mine"]["color"] == looks["mine:share=2"]["color"]


def test_for_a_paper_a_table_has_the_best_in_bold_and_figures_have_the_chosen_series():
    cells = [
        cell("none", 1024, 2),
        cell("crop", 2048, 1),
        cell("ntk", 2048, 3, hits=64),
        cell("yarn", 2048, 2, hits=48),
    ]
    make_run(*cells, cell("linear", 2048, 1.5))
    ropebench.plot(".", series="ntk,yarn,crop")
    perplexity, retrieval = Path("paper.tex").read_text().split(r"\begin{table}")[1:]
    assert all(row in perplexity for row in ("setting & 1k & 2k", "crop & -- & 2.72", r"yarn & -- & \textbf{7.39}"))
    assert r"ntk & -- & \textbf{1.00}" in retrieval and "yarn & -- & 0.75" in retrieval
    assert "linear" not in perplexity + Path("overview.svg").read_text() and "yarn" in Path("overview.svg").read_text()
    assert Path("overview.pdf").read_bytes().startswith(b"%PDF") and b"Type3" not in Path("overview.pdf").read_bytes()
    with pytest.raises(ropebench.UsageError, match="no rerope"):
        ropebench.plot(".", series="rerope")
