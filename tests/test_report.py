"""Statistics, verdicts, tables and plots, on runs made up by hand."""

import math
import xml.etree.ElementTree as ET
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from helpers import write_json
from scipy import stats

import ropebench
from ropebench import Geometry, parse_method, tables
from ropebench.report import sweep_plots
from ropebench.results import summary
from ropebench.results.model_results import model_results
from ropebench.results.records import load_run
from ropebench.results.verdict import Verdict
from ropebench.rope.config import RopeConfig

GEOMETRY = Geometry(16, 1e4, 1024)
NOISE = np.array([0.02, -0.01, 0.0, -0.01])


def cell(setting, length, loss, hits=8, nll=0.1, model="m"):
    """Per-sample values, or one value for all four samples."""
    losses, nlls = np.broadcast_to(loss, 4).tolist(), np.broadcast_to(nll, 4).tolist()
    text = [{"key": "k", "loss": [10 * x], "hits": [0], "tokens": [10], "bytes": 30} for x in losses]
    needle = [{"key": "k", "loss": [8 * x], "hits": [hits], "tokens": [8]} for x in nlls]
    method, _, base = setting.partition(" base=")
    encoding = parse_method(method).encode(GEOMETRY, length).as_dict()
    results = {"text": text, "short-text": text, "needle": needle}
    where = {"model": model, "setting": setting, "length": length, "method": method, "base": float(base or 1e4)}
    encodings = {"factor": 1.0, "fixed_factor": False, "encoding": encoding, "short_encoding": encoding}
    return SimpleNamespace(**where, **encodings, results=results, failures={}, unfinished=[])


def make_run(*cells, corpus="c"):
    settings = {"corpus": corpus, "targets": 10, "dtype": "float32", "span": 2048, "seed": 0, "protocol": 1}
    published = RopeConfig({"rope_type": "default", "rope_theta": 1e4}, 16, 1024, 1024)
    entry = {"geometry": asdict(GEOMETRY), "reference_length": 1024, "published": asdict(published), "hash": "0"}
    entry |= {"config": {"model_type": "llama", "nested": False, "layout": "half", "max_position_embeddings": 1024}}
    entry |= {"samples": [{"document": "d", "hash": "0"}]}
    models = {item.model: entry | {"source": item.model} for item in cells}
    write_json(Path("run.json"), {"format": 1, "settings": settings, "models": models})
    Path("cells").mkdir(exist_ok=True)
    for number, item in enumerate(cells):
        write_json(Path("cells", f"{number}.json"), vars(item))
    return load_run(Path())


def rows(*cells):
    return summary.summarise(make_run(*cells)).set_index(["setting", "length", "metric"])


def verdict(*cells):
    return Verdict(model_results(make_run(*cells))[0])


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


def test_ranking_is_by_retrieval_within_ten_percent_of_the_best_perplexity():
    judged = verdict(
        cell("none", 1024, 2.0),
        cell("crop", 2048, 1.0, hits=4, nll=0.01),
        cell("none", 2048, 2.00, nll=3.0),
        cell("ntk", 2048, 2.09, nll=0.5),
        cell("yarn", 2048, 2.05, nll=0.501 + NOISE),
        cell("linear", 2048, 2.10, nll=0.0),
    )
    ranking = judged.rank(judged.results.at(2048))
    assert [item.setting for item in ranking.order] == ["ntk", "yarn", "none", "linear"]
    assert judged.sentence(2048) == (
        "2k: ntk is best, tied with yarn. Against crop it is worse on perplexity and better on retrieval."
    )


def test_a_reference_that_cannot_retrieve_leaves_perplexity_to_decide():
    run = make_run(cell("none", 1024, 2, hits=0), cell("ntk", 2048, 2.01, 0, nll=9), cell("yarn", 2048, 2.05, 0, nll=1))
    text = tables.markdown(summary.sections(run))
    assert "cannot retrieve" in text and "ntk is best" in text


def test_effective_length_ends_at_the_first_failure():
    judged = verdict(
        cell("none", 1024, 2.0),
        *(cell("yarn", length, loss) for length, loss in [(2048, 2.09), (4096, 2.1), (8192, 2.0)]),
        *(cell("ntk", length, 2.0, hits) for length, hits in [(2048, 8), (4096, 7), (8192, 6)]),
        cell("linear", 2048, 3.0),
    )
    assert [judged.effective_length(name) for name in ("yarn", "ntk", "linear")] == [2048, 4096, None]


def test_less_context_than_the_references_does_not_end_the_effective_length():
    judged = verdict(
        *(cell("none", length, loss) for length, loss in [(512, 2.3), (1024, 2.0), (2048, 3.0)]),
        *(cell("yarn", length, loss) for length, loss in [(512, 2.3), (1024, 2.0), (2048, 2.0)]),
        *(cell("linear", length, 3.0) for length in (512, 1024)),
    )
    assert [judged.reach(name) for name in ("none", "yarn", "linear")] == ["1k", "2k or more", "below 1k"]
    assert "No setting" not in judged.sentence(512)


def test_overflow_and_failures_are_statuses_that_never_win():
    failed = cell("linear", 2048, 0)
    failed.results, failed.failures = {}, {"text": "out-of-memory", "needle": "out-of-memory"}
    cells = cell("none", 1024, 2), cell("ntk", 2048, 800, nll=0), cell("yarn", 2048, [1, 1, 900, 900], nll=9), failed
    summary.write_summary(make_run(*cells))
    table = pd.read_csv("summary.csv")
    assert set(table.status) == {"ok", "overflow", "out-of-memory"}
    assert (table.value.isna() == (table.status != "ok")).all()
    assert "yarn is best" in Path("summary.md").read_text()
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
