"""Sampling in rounds: where the samples go, resuming, the budgets, and how often a claim is wrong."""

import math
import shutil
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import TINY, write_books

import ropebench
from benchmarks import false_claims
from ropebench import UsageError
from ropebench.evaluation import rounds
from ropebench.models.local import LocalBackend
from ropebench.results.model_results import open_results

OPTIONS = {"methods": "linear,ntk,yarn", "lengths": "256,512", "trained_length": 256, "device": "cpu"}


@pytest.fixture
def staged(monkeypatch):
    """At 512, none clearly fails, yarn clearly works, ntk is near the margin and linear is on it."""
    asked = []

    def score(self, tokens, scored, encoding):
        asked.append(len(tokens))
        slowdowns = self.model.geometry.frequencies / encoding.frequencies
        kind = (
            "yarn"
            if encoding.attention_factor > 1
            else "linear"
            if slowdowns[0] > 1.5
            else "ntk"
            if slowdowns[-1] > 1.5
            else "none"
        )
        noise = np.random.default_rng(tokens[-300:].sum()).normal()
        effect = {"none": 1, "yarn": 0.001 * noise, "ntk": 0.07 + 0.02 * noise, "linear": math.log(1.1) + 0.02 * noise}
        return torch.full((len(scored),), 2.0 + effect[kind] * (len(tokens) > 256)).double(), torch.ones(
            len(scored), dtype=bool
        )

    monkeypatch.setattr(LocalBackend, "score", score)
    write_books(Path("books"), 60, lines=60)
    return asked


def sweep(**options):
    table = ropebench.sweep(**OPTIONS | {"corpus": "books", "out": "run"} | options)
    return pd.read_csv(Path(table.attrs["folder"], "verdict.csv")).query("length == 512").set_index("setting"), table


def test_samples_go_only_where_they_could_change_the_answer(staged):
    verdicts, table = sweep()
    assert verdicts.verdict[["none", "yarn", "ntk", "linear"]].tolist() == ["fails", "works", "works", "undecided"]
    assert verdicts.samples[["none", "yarn", "linear"]].tolist() == [3, 3, 48] and 3 < verdicts.samples["ntk"] < 48
    assert set(table.query("metric == 'retrieval'").samples) == {3}  # That task was settled at once.
    assert set(sweep(samples=5, out="exact")[1].samples) == {5}


@pytest.mark.parametrize("allowed", [10, 50, 90])
def test_a_resumed_sweep_makes_the_same_decisions(staged, monkeypatch, allowed):
    (_, expected), total, score = sweep(out="whole"), len(staged), LocalBackend.score
    staged.clear()

    def interrupted(*args):
        if len(staged) == allowed:
            raise KeyboardInterrupt
        return score(*args)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(LocalBackend, "score", interrupted)
        sweep()
    for _ in range(2):
        pd.testing.assert_frame_equal(sweep()[1], expected)
    assert len(staged) == total


@pytest.mark.parametrize(("against", "least", "most"), [(None, 1.4, 1.85), ({"other": "bundled"}, 2.5, 4.2)])
def test_the_default_budget_is_a_share_of_the_first_round(staged, monkeypatch, against, least, most):
    monkeypatch.setattr(rounds, "LEAST_WORK", 0)
    sweep(samples=3, against=against, out="first")
    first = sum(staged)
    staged.clear()
    sweep(against=against)
    assert least * first < sum(staged) <= most * first


def test_minutes_end_the_rounds_and_repeating_goes_on(staged, monkeypatch, capsys):
    monkeypatch.setattr(time, "monotonic", lambda: float(len(staged)))
    verdicts, _ = sweep(minutes=1)
    assert len(staged) == 61 and verdicts.verdict["none"] == "fails" and "The time is up" in capsys.readouterr().err
    assert sweep(minutes=10)[0].samples["linear"] == 116 and "corpus holds only 116" in capsys.readouterr().err


def test_copies_of_a_file_are_one_sample(staged):
    Path("copies").mkdir()
    for number in range(6):
        shutil.copy("books/01.txt", f"copies/{number}.txt")
    verdicts, table = sweep(corpus="copies", samples=6)
    assert set(table.samples) == {1} and verdicts.verdict["none"] == "undecided"
    assert table.query("metric == 'perplexity'").low.isna().all()


def test_one_document_gets_no_claim_and_no_further_samples(staged):
    Path("all.txt").write_text("".join(path.read_text() for path in sorted(Path("books").iterdir())))
    verdicts, table = sweep(corpus="all.txt")
    assert set(table.samples) == {3} and verdicts.verdict["none"] == "undecided"
    assert "split the text" in Path("run/summary.md").read_text()


def test_the_models_of_one_table_read_one_text():
    books = write_books(Path("books"), 9)
    tuning = {"from_": "bundled", "method": "none", "length": 256, "steps": 1, "batch": 1, "learning_rate": 1e-9}
    ropebench.train(**tuning, corpus=books, device=TINY["device"], out="tuned")
    options = OPTIONS | {"methods": "none", "tasks": "text", "corpus": books, "samples": 2}
    table = ropebench.sweep(model=["bundled", "tuned"], **options).query("metric == 'perplexity'")
    np.testing.assert_allclose(*(rows.value for _, rows in table.groupby("model")), rtol=1e-4)
    ropebench.sweep(**options, out="apart")
    with pytest.raises(UsageError, match="other text, which bundled read"):
        ropebench.sweep(model="tuned", **options, out="apart")


def test_tasks_that_score_one_input_share_its_pass(passes):
    options = OPTIONS | {"methods": "yarn", "samples": 1}
    ropebench.sweep(**options, tasks="text", out="alone")
    alone = len(passes)
    both = ropebench.sweep(**options, tasks="text,key-tokens", out="both")
    apart = ropebench.sweep(**options, tasks="key-tokens", out="alone")
    assert passes[:alone] == passes[alone : 2 * alone]
    pd.testing.assert_frame_equal(both, apart, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("clustered", [False, True])
@pytest.mark.parametrize("metric", false_claims.CELLS)
def test_at_most_one_claim_in_twenty_is_wrong_and_clear_cases_settle_at_once(metric, clustered):
    run = open_results(false_claims.RUN, None)
    tallies = {x: false_claims.simulate(run, metric, x, clustered, 200) for x in (-10, -1, -0.25, 0, 0.25, 1, 10)}
    assert all(tally.wrong <= 0.05 * tally.trials for tally in tallies.values())
    near = [tally for distance, tally in tallies.items() if abs(distance) <= 1]
    assert sum(tally.wrong for tally in near) <= 0.05 * sum(tally.claims for tally in near)
    assert all(tallies[x].in_the_first_round >= 0.85 * tallies[x].trials for x in (-10, 10))
