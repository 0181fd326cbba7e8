import json
import shlex
import shutil
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import default_samples, transformers_perplexity, value

import ropebench
from ropebench import UsageError, tables
from ropebench.factor_search.screening import Screen
from ropebench.models.configs import BUNDLED
from ropebench.models.local import LocalBackend

# The bundled model was trained at 2k, so it works at 512 although it is taken to be trained at 256.
QUICK = {"length": 512, "trained_length": 256, "device": "cpu", "out": "run"}


@pytest.fixture
def brief(monkeypatch):
    monkeypatch.setattr("ropebench.factor_search.recommend.SEARCH_BUDGET", 16)
    monkeypatch.setattr("ropebench.evaluation.rounds.MOST_SAMPLES", 12)
    return lambda **options: ropebench.recommend(**QUICK | options)


def test_screening_scores_the_same_text_and_needles_at_every_length(bundled):
    sample, task = default_samples(bundled, 1000, 1)[0], Screen(bundled, 0, 30)
    short, long = (task.probe(sample, length) for length in (256, 1000))
    assert (len(short.tokens), len(long.tokens)) == (256, 1000)
    assert short.tokens[short.groups[0]].tolist() == sample.tokens[-126:-96].tolist()
    assert all(
        short.tokens[a].tolist() == long.tokens[b].tolist() for a, b in zip(short.groups, long.groups, strict=True)
    )
    answer = long.tokens[long.groups[1][:8]]
    assert (np.lib.stride_tricks.sliding_window_view(long.tokens, 8) == answer).all(1).sum() == 2


def test_it_leads_with_a_setting_that_works_and_a_finished_one_is_never_redone(brief, bundled, cli, passes):
    result = brief()
    assert result.works and result.longest == 512 and {"transformers", "vllm", "llama.cpp"} <= set(result.lines)
    decision, finalists, tried = result.sections
    assert decision.blocks[0].startswith("Use ") and result.setting in finalists.blocks[0].setting.tolist()
    assert len(tried.blocks[0]) > 15 and {"finalist", "dropped"} == set(tried.blocks[0].outcome)
    assert set(tried.blocks[0].samples) == {1, 2, 4}
    chosen = next(block for block in decision.blocks if block.startswith("For transformers")).split(", ", 1)[1][:-1]
    rows = pd.read_csv("run/summary.csv")
    samples = default_samples(bundled, 512, rows.query("setting == @chosen and length == 512").samples.iloc[0])
    theirs = transformers_perplexity(BUNDLED, json.loads(result.lines["transformers"]), samples, 512, 128)
    assert theirs == pytest.approx(value(rows, chosen, 512), rel=1e-4)

    passes.clear()
    kept = {name: Path("run", name).read_bytes() for name in ("best.json", "summary.csv", "verdict.csv")}
    status, text, _ = cli("recommend", *(f"--{key.replace('_', '-')}={v}" for key, v in QUICK.items()))
    assert status == 0 and result.lines["vllm"] in text.splitlines()
    assert brief(samples=2).setting == brief(minutes=1e-6).setting == result.setting
    assert passes == [] and kept == {name: Path("run", name).read_bytes() for name in kept}
    shutil.copytree("run", "copy")
    assert brief(out="copy").setting == result.setting and passes == []
    assert Path("copy/summary.csv").read_bytes() == kept["summary.csv"]

    assert [path.parent.name for path in ropebench.plot("run") if path.name == "report.html"] == ["run"]
    page = Path("run/report.html").read_text()
    assert "What was tried" in page and "vllm serve MODEL_DIR" in page and str(BUNDLED) not in page


def test_it_keeps_to_one_engine(brief):
    result = brief(engine="llama.cpp")
    assert list(result.lines) == ["llama.cpp"] and shlex.split(result.lines["llama.cpp"])[0] == "llama-server"
    assert not Path("run/best.json").exists()  # It takes no table, so none is searched.


def test_when_nothing_works_it_says_not_to_scale_and_offers_no_line(brief, monkeypatch, cli):
    score = LocalBackend.score

    def fails_when_long(self, tokens, *rest):
        losses, hits = score(self, tokens, *rest)
        return losses + {512: -0.5, 600: 3}.get(len(tokens), 0), hits

    monkeypatch.setattr(LocalBackend, "score", fails_when_long)
    result = brief(length=600, engine="llama.cpp")
    assert (result.verdict, result.longest, result.lines) == ("fails", 512, {})
    text = tables.markdown(result.sections)
    assert all(part in text for part in ("do not scale this model", "misses its margin of +10.0% by", "works is 512"))
    assert "llama-server" not in text
    monkeypatch.setattr(LocalBackend, "score", score)
    command = shlex.split(result.sections[0].blocks[-1])
    assert command[:2] == ["ropebench", "extend"] and "--engine=llama.cpp" in command
    assert cli(*command[1:], "--steps=1", "--samples=1", "--methods=yarn", "--tasks=text")[0] == 0


@pytest.mark.parametrize("minutes", [0.5, 1.5, 3])
def test_it_keeps_to_its_budget_on_a_clock_of_one_second_a_pass(monkeypatch, minutes):
    now, losses = [0.0], LocalBackend.losses

    def timed(self, tokens, *rest):
        now[0] += len(tokens) / 512 * (4 if torch.is_grad_enabled() else 1)
        return losses(self, tokens, *rest)

    monkeypatch.setattr(LocalBackend, "losses", timed)
    for name in ("monotonic", "perf_counter"):
        monkeypatch.setattr(time, name, lambda: now[0])
    if minutes < 1:
        with pytest.raises(UsageError, match="Raise --minutes"):
            ropebench.recommend(**QUICK, minutes=minutes)
    else:
        assert ropebench.recommend(**QUICK, minutes=minutes).verdict in ("works", "undecided")
        assert 30 * minutes < now[0] <= 60 * minutes
