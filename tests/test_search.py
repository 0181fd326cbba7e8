import json
import math
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import oracle
import pytest
import torch
from helpers import default_samples, load_model, random_model, transformers_perplexity, value, write_books
from hypothesis import given, settings
from hypothesis import strategies as st

import ropebench
from ropebench import Geometry, UsageError
from ropebench.data.samples import Sample
from ropebench.data.sources import open_corpus
from ropebench.factor_search import strategies
from ropebench.factor_search.cache import EvalCache
from ropebench.factor_search.objective import Losses, Objective, Table, TextAndNeedle
from ropebench.factor_search.splits import draw_splits
from ropebench.kernel_bench.measure import peak_bytes
from ropebench.models import small
from ropebench.models.configs import BUNDLED
from ropebench.models.local import LocalBackend
from ropebench.results.records import load_run
from ropebench.rope.scaling import Yarn

# Taken to be trained at 256, the bundled model is slowed for no reason, and a search has much to undo.
QUICK = {"length": 512, "trained_length": 256, "samples": 2, "device": "cpu", "out": "run"}


def search(**options):
    return ropebench.search(**QUICK | {"start": "yarn", "factors": 2, "budget": 24} | options)


@pytest.mark.kernels
@pytest.mark.parametrize("kind", ["bundled", "gpt_neox", "gemma3_text", "mistral", "cohere"])
def test_the_gradient_is_the_slope_of_the_loss(kind):
    source = kind if kind == "bundled" else random_model(Path(kind), kind, initializer_range=0.1)
    model = load_model(source, oracle.DEVICE, torch.float32)
    objective = Objective(model, TextAndNeedle(model.model, 0, 64), 300, EvalCache(Path(), {}))
    sample, pairs = default_samples(model, 300, 1)[0], len(model.model.geometry.pairs)
    logs = np.append(np.linspace(0, 1, pairs), 0.1)

    def table(step):
        values = np.exp(logs + step)
        return Table(tuple(values[:-1]), values[-1])

    slope = objective.gradient(table(0), sample)
    for direction in (np.eye(pairs + 1)[-1], np.append(np.arange(pairs) >= pairs // 2, 0)):
        up, down = (objective.loss(table(step * direction), [sample]) for step in (0.01, -0.01))
        assert slope @ direction == pytest.approx((up - down) / 0.02, rel=0.03, abs=2e-4)


def test_the_default_start_is_the_best_screened_table_and_may_have_another_base(monkeypatch):
    wanted = Yarn().encode(Geometry(64, 2e4, 256), 512, 2).frequencies
    monkeypatch.setattr(
        Objective,
        "losses",
        lambda self, encoding, samples: Losses(np.abs(np.log(np.divide(encoding.frequencies, wanted))).sum(), 0),
    )
    search(start=None, factors=None, budget=10)
    assert json.loads(Path("run/search.json").read_text())["start"] == "yarn x2 base=2e4"


def test_needles_out_of_reach_do_not_drown_the_text():
    assert Losses(2.0, 0.5).total == 2.5
    assert Losses(2.0, math.e**2).total == pytest.approx(5)
    assert Losses(4.0, 16.0).total < Losses(4.2, 14.0).total


def test_a_backward_pass_holds_one_layers_activations_at_a_time(bundled, backend, monkeypatch):
    def peak(factor):
        objective = Objective(backend, TextAndNeedle(bundled, 0, 16), 1024, EvalCache(Path(), {}))
        return peak_bytes(lambda: objective.gradient(Table((factor,) * 32, 1.0), sample), backend.device)

    sample = default_samples(bundled, 1024, 1)[0]
    ours = peak(1.0)
    monkeypatch.setattr(small, "activation_checkpoint", lambda layer, *inputs: layer(*inputs))
    assert ours < 0.6 * peak(2.0)  # It has four layers, of which the last skips most tokens.


@settings(max_examples=12)
@given(st.sampled_from(list(strategies.STRATEGIES)), st.integers(200, 900), st.integers(0, 99), st.booleans())
def test_each_strategy_nears_a_known_optimum_within_its_budget(name, budget, seed, vary_pairs):
    goal, tried = np.log([1.2, 2, 3, 3.5, 1.2]), []

    def error(table):
        return np.log([*table.factors, table.attention_factor]) - goal

    objective = SimpleNamespace(
        length=8,
        model=SimpleNamespace(geometry=Geometry(8, 1e9, 2)),
        loss=lambda table, samples: tried.extend([table] * len(samples)) or (error(table) ** 2).sum(),
        gradient=lambda table, sample: tried.extend([table] * 4) or 2 * error(table),
    )
    start, samples = Table((1.0, 1.0, 1.5, 1.5), 1.0), [Sample(n, "", np.zeros(1)) for n in range(9)]
    job = strategies.Search(objective, samples, start, budget, vary_pairs, np.random.default_rng(seed))
    *_, last = strategies.STRATEGIES[name](job)
    assert len(tried) <= budget
    assert (error(last) ** 2).sum() < (error(start) ** 2).sum()
    assert vary_pairs or last.factors == start.factors
    if name == "evolution":
        assert all(table.factors[0] >= 1 and sorted([*table.factors, 5]) == [*table.factors, 5] for table in tried)
        assert len(set(tried)) == budget // 5


def test_a_searched_table_sweeps_and_exports_to_transformers(cli, bundled):
    result = search()
    label = json.loads(Path("run/search.json").read_text())["setting"]
    found = value(result.summary, label, 512)
    assert result.improved and value(result.summary, label, 512, "retrieval_nll") < value(
        result.summary, "yarn x2", 512, "retrieval_nll"
    )
    again = ropebench.sweep(
        methods=f"longrope:file={result.table}", lengths=512, trained_length=256, samples=2, device="cpu"
    )
    assert value(again, label, 512) == found
    status, overrides, _ = cli("export", result.table, "--length", 512, "--to", "transformers")
    theirs = transformers_perplexity(BUNDLED, json.loads(overrides), default_samples(bundled, 512, 2), 512, 128)
    assert status == 0 and theirs == pytest.approx(found, rel=1e-4)
    assert Path("run/search.png").exists()
    assert "lowered the combined text and needle loss" in Path("run/summary.md").read_text()
    with pytest.raises(UsageError, match="another budget"):
        search(budget=28)


@pytest.mark.parametrize("strategy", list(strategies.STRATEGIES))
def test_an_interrupted_search_repeats_nothing_and_ends_the_same(monkeypatch, strategy):
    calls, losses = [], LocalBackend.losses

    def counted(*args):
        calls.append(1)
        if len(calls) == stop:
            raise KeyboardInterrupt
        return losses(*args)

    monkeypatch.setattr(LocalBackend, "losses", counted)
    stop = None
    whole, total = search(strategy=strategy, out="whole"), len(calls)
    calls.clear()
    stop = 8
    with pytest.raises(KeyboardInterrupt):
        search(strategy=strategy)
    assert search(strategy=strategy).table.read_text() == whole.table.read_text()
    assert len(calls) == total + 1


@pytest.mark.parametrize("fools_selection", [False, True])
def test_a_search_that_does_not_help_returns_its_start(monkeypatch, fools_selection):
    def harmful(job):
        job.objective.passes += 1
        yield Table((50.0,) * 32, 1.0)

    monkeypatch.setitem(strategies.STRATEGIES, "gradient", harmful)
    if fools_selection:
        monkeypatch.setattr(Objective, "loss", lambda self, table, samples: -table.factors[0])
    result = search(start="linear")
    assert not result.improved and "did not beat its starting point" in Path("run/summary.md").read_text()
    assert json.loads(result.table.read_text())["long_factor"] == pytest.approx([2] * 32)
    assert {cell.setting for cell in load_run(Path("run")).cells.values()} == {"none", "crop", "linear x2"}
    assert ropebench.export(result.table, 512, "vllm").setting == "linear x2"


@pytest.mark.parametrize("books", [None, 1, 2, 3, 7, 60])
def test_the_three_sets_share_no_text_and_no_needle(bundled, books):
    splits = draw_splits(open_corpus(books and write_books(Path("books"), books)), bundled.encode, 256, 6)
    groups, task = (splits.train, splits.validation, splits.test), TextAndNeedle(bundled, 0, 16)
    if books in (1, 2):
        marks = [
            {
                line
                for s in group
                for line in bundled.tokenizer.decode(s.tokens).split("\n")
                if line.endswith("(x):") and line.startswith("def")
            }
            for group in groups
        ]
    else:
        marks = [{sample.document for sample in group} for group in groups]
    needles = [
        {run.tobytes() for s in group for run in task.probe(s, 256).tokens[-96:].reshape(8, 12)} for group in groups
    ]
    for parts in (marks, needles):
        assert all(parts) and len(set.union(*parts)) == sum(map(len, parts))


def test_a_later_sweep_skips_the_searched_text_under_any_name():
    result = search(corpus=write_books(Path("books"), 6, lines=60))
    for path in Path("books").iterdir():
        path.write_text(path.read_text(), "utf-8-sig", newline="\r\n")
    Path("books").rename("renamed")
    ropebench.sweep(
        methods=f"longrope:file={result.table}", corpus="renamed", lengths=512, samples=99, tasks="text", out="later"
    )
    assert {s.document for s in load_run(Path("later")).header.models["bundled"].samples} == {
        "00.txt",
        "01.txt",
        "02.txt",
    }


def test_a_search_that_goes_on_from_another_avoids_that_ones_text_too():
    first = search(corpus=write_books(Path("books"), 8), budget=12)
    Path("books/07.txt").rename("books/-7.txt")  # A book that the first search read now comes first.
    second = search(corpus="books", start=f"longrope:file={first.table}", factors=None, budget=12, out="next")
    samples = load_run(Path("next")).header.models["bundled"].samples
    assert samples and not any(sample.document.startswith("-") for sample in samples)
    old, new = (json.loads(result.table.read_text())["searched_on"] for result in (first, second))
    assert old.keys() < new.keys()


def test_too_little_text_is_refused():
    with pytest.raises(UsageError, match="need separate text"):
        search(corpus=write_books(Path("books"), 1, lines=40))
