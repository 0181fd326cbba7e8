import json
import shutil
from dataclasses import replace
from pathlib import Path

import oracle
import pandas as pd
import pytest
import torch
from helpers import SMALL, value, write_json

import ropebench
from ropebench import UsageError
from ropebench.files import claim
from ropebench.models.configs import BUNDLED
from ropebench.models.loading import open_model
from ropebench.models.local import LocalBackend


def sweep(**options):
    return ropebench.sweep(**SMALL | {"out": "run"} | options)


def test_the_summary_follows_the_contract():
    summary = sweep(methods="none,yarn", bases="1e4,1e5", factors="auto,4", lengths="512")
    columns = "model, corpus, method, base, factor, length, metric, value, low, high, samples, status"
    assert ", ".join(summary.columns).startswith(columns)
    pd.testing.assert_frame_equal(summary, pd.read_csv("run/summary.csv"), check_dtype=False)
    cells = summary[summary.metric == "perplexity"][["method", "base", "factor", "length"]].to_numpy().tolist()
    controls = [["none", 1e4, 1, 256], ["none", 1e4, 1, 512], ["crop", 1e4, 1, 512], ["none", 1e5, 1, 512]]
    assert cells == controls + [["yarn", base, factor, 512] for factor in (2, 4) for base in (1e4, 1e5)]
    assert len(summary) == 6 * len(cells)
    assert value(summary, "crop", 512) == value(summary, "none", 256)


def test_short_context_cost_freezes_a_static_table_and_recomputes_a_dynamic_one():
    summary = sweep(methods="ntk,dynamic-ntk", factors="auto,2", tasks="text")
    cost = value(summary, "ntk", 512, "short_context_cost")
    assert cost == pytest.approx(-value(summary, "ntk x2", 256, "context_gain")) and cost != 0
    assert value(summary, "dynamic-ntk", 512) == value(summary, "ntk", 512)
    assert value(summary, "dynamic-ntk", 512, "short_context_cost") == 0


def test_only_what_is_missing_is_computed(passes):
    first = sweep(methods="ntk")
    # For each sample: both tasks at 256, crop's needles, both tasks at 512 for two settings, and ntk's cost.
    assert len(passes) == 2 * (2 + 1 + 4 + 1)
    passes.clear()
    pd.testing.assert_frame_equal(sweep(methods="ntk"), first)
    sweep(methods="dynamic-ntk")  # Its encodings equal ntk's.
    assert not passes
    extended = sweep(methods="ntk,dynamic-ntk", samples=3)
    assert len(passes) == 8
    pd.testing.assert_frame_equal(extended, sweep(methods="ntk,dynamic-ntk", samples=3, out="fresh"))


@pytest.mark.parametrize("allowed", [0, 1, 6, 13])
def test_an_interrupted_sweep_loses_no_pass(monkeypatch, passes, allowed):
    expected, score = sweep(out="whole"), LocalBackend.score
    total = len(passes)
    passes.clear()

    def interrupted(*args):
        if len(passes) == allowed:
            raise KeyboardInterrupt
        return score(*args)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(LocalBackend, "score", interrupted)
        sweep()
    pd.testing.assert_frame_equal(sweep(), expected)
    assert len(passes) == total


def test_running_out_of_memory_is_a_status_and_is_tried_again(monkeypatch):
    score = LocalBackend.score
    with monkeypatch.context() as patch:
        patch.setattr(
            LocalBackend, "score", lambda self, *a: torch.empty(2**50) if len(a[0]) > 256 else score(self, *a)
        )
        summary = sweep(methods="yarn")
    failed = summary[summary.status != "ok"]
    assert set(failed.status) == {"out-of-memory"} and failed.value.isna().all()
    assert set(zip(failed.setting, failed.length, strict=True)) == {("none", 512), ("yarn", 512)}
    assert set(sweep(methods="yarn").status) == {"ok"}


@pytest.mark.parametrize(
    "change", [{"seed": 1}, {"span": 600}, {"targets": 9}, {"dtype": "bfloat16"}, {"trained_length": 300}]
)
def test_unlike_results_never_share_a_folder(change):
    sweep(methods="none", tasks="text")
    before = {path: path.read_bytes() for path in Path("run").rglob("*.*")}
    with pytest.raises(UsageError, match="choose another --out"):
        sweep(**change)
    assert before == {path: path.read_bytes() for path in before}


def test_changed_text_weights_or_tables_are_never_taken_for_the_old(tmp_path):
    shutil.copytree(BUNDLED, "model")
    text, options = tmp_path / "text.txt", {"model": "model", "corpus": "text.txt", "tasks": "text"}
    text.write_text("one two three " * 900)
    for factor in (2, 4):
        write_json(tmp_path / "t.json", {"long_factor": [factor] * 32})
        summary = sweep(**options, methods="longrope:file=t.json")
    assert (
        summary.query("method == 'longrope:file=t.json' and length == 512 and metric == 'perplexity'").value.nunique()
        == 2
    )
    text.write_text("four five six " * 900)
    with pytest.raises(UsageError, match="other text"):
        sweep(**options)
    weights = Path("model/model.safetensors")
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    with pytest.raises(UsageError, match="other weights"):
        sweep(**options)
    weights.write_bytes(weights.read_bytes()[:999])
    with pytest.raises(UsageError, match="is damaged"):
        sweep(**options)


def test_several_models_share_a_table():
    shutil.copytree(BUNDLED, "copy")
    summary = sweep(model=["bundled", "copy"], tasks="text")
    assert summary.query("model == 'bundled'").value.tolist() == summary.query("model == 'copy'").value.tolist() != []


def test_a_busy_folder_and_a_damaged_record_are_named():
    sweep(methods="none", tasks="text")
    with claim(Path("run")), pytest.raises(UsageError, match="Another command"):
        sweep()
    record = next(Path("run/cells").iterdir())
    record.write_text("{")
    with pytest.raises(UsageError, match=record.name):
        sweep()


@pytest.mark.kernels
@oracle.needs_triton
def test_fused_and_reference_sweeps_agree():
    options = {"methods": "yarn,self-extend", "device": oracle.DEVICE.type, "samples": 1}
    options |= (
        {"lengths": "8k", "trained_length": None}
        if oracle.DEVICE.type == "cuda"
        else {"lengths": 96, "trained_length": 48, "tasks": "text"}
    )
    fused, reference = (sweep(**options, kernel=kernel, out=kernel) for kernel in ("fused", "reference"))
    assert fused.value.tolist() == pytest.approx(reference.value.tolist(), rel=1e-4, abs=1e-4)
    assert json.loads(Path("fused/run.json").read_text())["kernels"] == ["attention:triton", "rotation:triton"]


def test_each_model_keeps_its_own_dtype_where_none_is_named(monkeypatch):
    """As on a GPU, where the default is the checkpoint's."""
    shutil.copytree(BUNDLED, "narrow")

    def own_dtype(source, options):
        return open_model(source, replace(options, dtype="bfloat16" if source == "narrow" else "float32"))

    monkeypatch.setattr("ropebench.evaluation.prepare.open_model", own_dtype)
    table = sweep(model=["bundled", "narrow"], methods="none", tasks="text", samples=1).query("metric == 'perplexity'")
    wide, narrow = (rows.value.tolist() for _, rows in table.groupby("model"))
    assert wide != narrow == pytest.approx(wide, rel=0.05)
    assert json.loads(Path("run/run.json").read_text())["models"]["narrow"]["dtype"] == "bfloat16"


def test_a_table_that_was_searched_on_another_model_is_pointed_out(cli):
    write_json(Path("t.json"), {"long_factor": [2] * 32, "model": "another"})
    words = "--methods=longrope:file=t.json", "--tasks=text", "--lengths=64", "--samples=1"
    assert "searched on another, not on bundled" in cli("sweep", *words)[2]
