"""`sweep --url` against stand-ins for vLLM and SGLang."""

import json
import threading
from pathlib import Path

import pandas as pd
import pytest
from helpers import SMALL, SMALL_FLAGS, value
from stand_ins import OpenAI, Sglang, Vllm, other_tokenizer, serving

import ropebench
from ropebench import UsageError
from ropebench.models import connection
from ropebench.results.records import load_run

YARN = {
    "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2, "original_max_position_embeddings": 256}
}
TEXT = SMALL | {"tasks": "text"}


@pytest.fixture(autouse=True)
def _no_pauses(monkeypatch):
    monkeypatch.setattr(connection, "RETRY_PAUSES", (0, 0))


def completions(engine):
    return sum(path == "/v1/completions" for path, *_ in engine.requests)


def statuses(folder, task):
    return {(cell.setting, cell.length): cell.failures.get(task) for cell in load_run(Path(folder)).cells.values()}


@pytest.mark.parametrize(("kind", "context"), [(Vllm, 512), (Sglang, 518)])
def test_a_served_setting_scores_as_the_local_one(kind, context):
    with serving(kind(YARN, context)) as url:
        summary = ropebench.sweep(**SMALL, methods="yarn", url=url, out="run")
    assert set(summary.setting) == {"none", "crop", "yarn", "served"}
    for metric in ("perplexity", "retrieval", "retrieval_nll", "short_context_cost"):
        assert value(summary, "served", 512, metric) == pytest.approx(value(summary, "yarn", 512, metric), abs=2e-3)
    cells = load_run(Path("run")).cells
    served, local = ({key for key, _ in cells["bundled", name, 512].responses()} for name in ("served", "yarn"))
    assert not served & local
    assert ropebench.export("run", 512, "vllm").setting != "served"
    with pytest.raises(UsageError, match="whatever a server ran"):
        ropebench.export("run", 512, "vllm", method="served")


def test_a_server_alone_is_its_own_reference_and_needs_no_weights(cli, monkeypatch):
    local = ropebench.sweep(**TEXT, methods="yarn", factors=2, out="local")
    monkeypatch.setattr("ropebench.evaluation.prepare.open_model", None)
    with serving(Vllm(YARN)) as url:
        status, table, _ = cli("sweep", *SMALL_FLAGS, "--url", url.replace("//", "//me:s3cret@"), "--out", "run")
    summary, verdicts = pd.read_csv("run/summary.csv"), pd.read_csv("run/verdict.csv")
    assert status == 0 and "served" in table and set(summary.setting) == {"served", "crop"}
    assert value(summary, "crop", 512) == pytest.approx(value(local, "yarn x2", 256), rel=1e-4)
    assert "not-measured" not in set(verdicts.verdict)
    written = b"".join(path.read_bytes() for path in Path("run").rglob("*") if path.is_file())
    assert b"s3cret" not in written and url.removeprefix("http://").encode() not in written


def test_the_same_server_is_resumed_and_a_restart_with_other_options_is_not():
    with serving(engine := Vllm(YARN)) as url:
        folder = ropebench.sweep(**TEXT, url=url).attrs["folder"]
        engine.network.model.norm.weight.data *= 1.0005  # As another batch would round.
        engine.requests.clear()
        assert ropebench.sweep(**TEXT, url=url).attrs["folder"] == folder and completions(engine) == 1
        engine.network = Vllm().network
        assert ropebench.sweep(**TEXT, url=url).attrs["folder"] != folder
        with pytest.raises(UsageError, match="another server"):
            ropebench.sweep(**TEXT, url=url, out=folder)


def test_a_failed_request_is_a_status_and_a_repeat_fills_only_its_cell(monkeypatch):
    monkeypatch.setattr("ropebench.models.server_apis.Server.concurrency", 1)
    with serving(engine := Sglang(YARN)) as url:
        engine.failures = [None] * 4 + [500] * 3  # The probe and three of the four requests succeed.
        ropebench.sweep(**TEXT, url=url, out="run")
        assert {cell: x for cell, x in statuses("run", "text").items() if x} == {("served", 512): "server-error"}
        engine.requests.clear()
        ropebench.sweep(**TEXT, url=url, out="run")
    assert not any(statuses("run", "text").values()) and completions(engine) == 2


@pytest.mark.parametrize(("cuts", "status"), [(False, "beyond-served-context"), (True, "truncated-by-server")])
def test_a_length_past_the_context_is_never_scored(cuts, status):
    engine = Sglang(context=400)
    engine.auto_truncates = cuts
    with serving(engine) as url:
        ropebench.sweep(**TEXT, url=url, out="run")
    assert {cell: x for cell, x in statuses("run", "text").items() if x} == {("served", 512): status}


@pytest.mark.parametrize("kind", [Vllm, OpenAI])
def test_generated_answers_are_the_local_ones(kind):
    record = {"context": "The lamp is red.", "question": "What colour is the lamp?", "answer": "red"}
    Path("qa.jsonl").write_text(json.dumps(record))
    options = SMALL | {"samples": 1, "tasks": "text,qa:file=qa.jsonl", "log_samples": True}
    with serving(kind(YARN)) as url:
        ropebench.sweep(**options, methods="yarn", url=url, out="run")
    rows = [json.loads(line) for line in Path("run/samples.jsonl").read_text().splitlines()]
    outputs = {row["setting"]: row["output"] for row in rows if row["length"] == 512}
    same = None if kind is Vllm else 10  # Text is tokenized anew, so there the prompt differs by a token or two.
    assert outputs["served"][:same] == outputs["yarn"][:same] != ""
    assert statuses("run", "text")["served", 512] == ("server-cannot-score" if kind is OpenAI else None)


def test_four_requests_are_under_way_at_once_and_no_more():
    engine, together, most, lock = Vllm(), threading.Barrier(4, timeout=30), [], threading.Lock()
    handle, under_way = engine.handle, []

    def counting(path, *rest):
        with lock:
            under_way.append(path)
            most.append(len(under_way))
        if len(most) > 3:  # After the models, the tokenizer and the probe.
            together.wait()
        with lock:
            reply = handle(path, *rest)
            under_way.pop()
        return reply

    engine.handle = counting
    with serving(engine) as url:
        ropebench.sweep(**TEXT | {"samples": 4}, url=url, out="run")
    assert max(most) == 4 and not any(statuses("run", "text").values())


def test_mistakes_are_refused_before_anything_is_written():
    engine = Vllm()
    engine.tokenizer = other_tokenizer()
    with serving(engine) as url:
        for options, cause in (({}, "with --model"), ({"factors": 4}, "give --methods")):
            with pytest.raises(UsageError, match=cause):
                ropebench.sweep(**TEXT, url=url, **options)
    with pytest.raises(UsageError, match="Cannot reach"):
        ropebench.sweep(**TEXT, url=url)
    assert not list(Path().iterdir())
