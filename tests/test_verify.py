"""`verify` against stand-ins for vLLM and SGLang. test_real_servers.py has llama-server and Ollama."""

import base64
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import httpx
import numpy as np
import pytest
import torch
from helpers import ROOT, write_books
from hypothesis import given
from hypothesis import strategies as st
from stand_ins import OpenAI, Sglang, Vllm, other_tokenizer, serving

import ropebench
from ropebench import UsageError
from ropebench.engines.matching import LOW_BIT_GAP, ROUNDING_GAP, match
from ropebench.models import connection
from ropebench.models.configs import BUNDLED
from ropebench.models.server_apis import connect
from ropebench.results.excerpt import make_excerpt

LENGTH = 1024


def yarn(factor, **more):
    parameters = {"rope_type": "yarn", "rope_theta": 1e4, "factor": factor, "original_max_position_embeddings": 256}
    return {"rope_parameters": parameters | more}


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    out = tmp_path_factory.mktemp("verify")
    options = {"trained_length": 256, "samples": 1, "tasks": "text", "device": "cpu"}
    ropebench.sweep(methods="yarn,mrrope", lengths=[512, LENGTH], out=out, **options)
    return out


@pytest.fixture
def run(swept):
    return Path(shutil.copytree(swept, "run"))


@pytest.fixture(autouse=True)
def _no_pauses(monkeypatch):
    monkeypatch.setattr(connection, "RETRY_PAUSES", (0, 0))


def verify(run, engine, method="yarn", **options):
    with serving(engine) as url:
        return ropebench.verify(run, LENGTH, url, method=method, **options)


@pytest.mark.parametrize(("kind", "to"), [(Vllm, "vllm"), (Sglang, "sglang")])
@pytest.mark.parametrize("method", ["yarn", "mrrope"])
def test_the_exported_line_passes(run, kind, to, method):
    result = verify(run, kind.started_by(ropebench.export(run, LENGTH, to, method=method).text), method)
    assert result.ok and result.sentence == f"The server runs `{method} x4` at 1k, as measured."
    assert "are 0.000 nats" in result.notes[0]


@pytest.mark.parametrize(
    ("overrides", "sentence"),
    [
        ({}, "The server runs `none`, not `yarn x4`."),
        (yarn(2), "The server runs `yarn x2`, not `yarn x4`."),
        (yarn(8), "The server runs `yarn x8`, not `yarn x4`."),
        (yarn(4, attention_factor=1), "The server runs `yarn x4 without its attention factor`, not `yarn x4`."),
        (yarn(3), "The server does not run `yarn x4`"),
    ],
)
def test_a_wrong_setting_is_named(run, overrides, sentence):
    result = verify(run, Vllm(overrides))
    assert result.cause == "setting" and result.sentence.startswith(sentence)


def test_a_users_text_stays_out_of_the_run_folder_and_verify_still_needs_no_weights(monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("cache").absolute()))
    options = {"trained_length": 256, "samples": 1, "tasks": "text", "device": "cpu", "out": "run"}
    model, books = shutil.copytree(BUNDLED, "model"), write_books(Path("books"), 1)
    ropebench.sweep(model=model, corpus=books, methods="yarn", lengths=LENGTH, **options)
    shutil.rmtree(model)
    assert verify("run", Vllm(yarn(4))).ok
    assert not any(b"return x" in path.read_bytes() for path in Path("run").rglob("*") if path.is_file())
    (private,) = Path("cache/ropebench/verify").iterdir()
    assert private.parent.stat().st_mode & 0o077 == 0
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("another machine").absolute()))
    with pytest.raises(UsageError, match=private.name):
        verify("run", Vllm(yarn(4)))
    shutil.copytree(private.parent, "run/verify")
    assert verify("run", Vllm({})).sentence == "The server runs `none`, not `yarn x4`."


def test_the_command_answers_in_a_sentence_and_a_status(run, cli):
    words = "verify", run, "--length", "1k", "--method", "yarn", "--url"
    with serving(Vllm(yarn(4))) as right, serving(Sglang()) as wrong:
        assert cli(*words, f"{right}/v1/")[:2] == (0, "The server runs `yarn x4` at 1k, as measured.\n")
        assert cli(*words, wrong)[:2] == (1, "The server runs `none`, not `yarn x4`.\n")
    status, _, message = cli(*words, right)
    assert status == 2 and f"Cannot reach {right}" in message


def test_rounded_weights_are_told_from_a_wrong_setting_or_it_says_that_it_cannot(run):
    def rounded(overrides):
        engine = Vllm(overrides)
        for name, weight in engine.network.named_parameters():
            if name.endswith("proj.weight"):
                blocks = weight.data.view(-1, 32)
                step = blocks.abs().amax(-1, keepdim=True) / 15
                blocks.copy_(torch.round(blocks / step) * step)
        return engine

    unsure = verify(run, rounded(yarn(4)))
    assert unsure.cause == "undecided" and "cannot tell" in unsure.sentence and "--quantized" in str(unsure.notes)
    assert verify(run, rounded(yarn(4)), quantized=True).sentence.endswith("at 1k, on quantized weights.")
    assert [verify(run, rounded(wrong), quantized=True).cause for wrong in ({}, yarn(2), yarn(8))] == ["setting"] * 3


@pytest.mark.parametrize("kind", [Vllm, Sglang, OpenAI])
def test_a_short_context_and_a_silent_cut(run, kind):
    engine = kind(yarn(4), context=1000)
    result = verify(run, engine)
    assert result.cause == "context" and "1000" in f"{result.sentence.replace(',', '')} {result.notes}"
    engine.auto_truncates, engine.context = True, 512
    assert verify(run, engine).cause == "truncation"


@pytest.mark.parametrize("kind", [Sglang, OpenAI])
def test_another_tokenizer_is_sent_no_ids(run, kind):
    engine = kind(yarn(4))
    engine.tokenizer = other_tokenizer()
    assert verify(run, engine).cause == "tokenizer"
    assert not any(isinstance(body.get("prompt"), list) for *_, body in engine.requests)


def test_sglang_is_never_sent_an_id_that_would_kill_it():
    with serving(engine := Sglang()) as url, connect(url) as server, pytest.raises(UsageError, match="vocabulary"):
        server.score([1, 2, 5000], [2])
    assert not engine.killed


def test_a_server_without_probabilities_does_not_pass(run):
    result = verify(run, OpenAI(yarn(4)))
    assert result.cause == "undecided" and "reads all 1k tokens" in result.sentence


def test_one_of_several_models_is_chosen_by_name(run):
    engine = Vllm(yarn(4))
    engine.names.append("adapter")
    with pytest.raises(UsageError, match="--served-model: the-model, adapter"):
        verify(run, engine)
    assert verify(run, engine, served_model="the-model")


def test_a_run_folder_is_enough(run, monkeypatch):
    monkeypatch.setattr("ropebench.models.loading.open_model", None)
    assert verify(run, Vllm(yarn(4))) and verify(run, Vllm(yarn(2))).sentence.startswith("The server runs `yarn x2`")


def test_a_released_folder_computes_what_it_lacks_once(passes):
    shutil.copytree(ROOT / "tests" / "released" / "sweep", "old")
    with serving(Vllm(yarn(2, original_max_position_embeddings=512))) as url:
        assert ropebench.verify("old", "1k", url, method="yarn") and passes
        passes.clear()
        assert ropebench.verify("old", "1k", url, method="yarn") and not passes


def test_passing_failures_are_retried_and_no_more_than_twice(run):
    engine = Vllm(yarn(4))
    engine.failures = [503, 429]
    assert verify(run, engine)
    engine.failures = [503] * 4
    with pytest.raises(UsageError, match="answered 503"):
        verify(run, engine)
    assert engine.failures == [503]


def test_a_silent_server_times_out(monkeypatch):
    monkeypatch.setattr(connection, "TIMEOUT", httpx.Timeout(5, read=0.05))
    slow = SimpleNamespace(handle=lambda *_: time.sleep(0.5) or (200, b""))
    with serving(slow) as url, pytest.raises(UsageError, match="no answer within"), connect(url):
        pass


@pytest.mark.parametrize("reply", [b"<html>", [], {"data": [{}]}, {"data": None}])
def test_something_that_is_no_model_server_gets_one_message(reply):
    with serving(SimpleNamespace(handle=lambda *_: (200, reply))) as url, pytest.raises(UsageError), connect(url):
        pass


def test_credentials_reach_the_server_and_nothing_else(run, cli, monkeypatch):
    engine, words = Sglang(yarn(4), key="key-s3cret"), ("verify", run, "--length", "1k", "--method", "yarn", "--url")
    with serving(engine) as url:
        assert "ROPEBENCH_API_KEY" in cli(*words, url)[2]
        monkeypatch.setenv("ROPEBENCH_API_KEY", "key-s3cret")
        shown = [cli(*words, url)]
        engine.failures = [400]  # Its message quotes the header.
        shown.append(cli(*words, url))
        engine.key, engine.failures = None, [400]
        shown.append(cli(*words, url.replace("//", "//me:url-s3cret@") + "?token=query-s3cret"))
        encoded = base64.b64encode(b"me:url-s3cret").decode()
        assert engine.requests[-1][1] == f"Basic {encoded}"
    shown += [cli(*words, bad) for bad in (url.replace("http://", "me:s3cret@"), url.replace("//", "//me:s3cret/x@"))]
    assert [status for status, *_ in shown] == [0, 2, 2, 2, 2]
    written = str(shown) + "".join(path.read_text() for path in run.rglob("*") if path.is_file())
    assert "s3cret" not in written and encoded not in written


def test_neither_a_proxy_nor_a_redirect_is_followed(run, monkeypatch):
    with serving(other := Vllm()) as elsewhere:
        for name in ("HTTP_PROXY", "http_proxy", "ALL_PROXY"):
            monkeypatch.setenv(name, elsewhere)
        for name in ("NO_PROXY", "no_proxy"):
            monkeypatch.delenv(name, raising=False)
        with pytest.raises(UsageError, match="redirects"):
            verify(run, SimpleNamespace(handle=lambda path, *_: (307, {}, ("Location", elsewhere + path))))
    assert other.requests == []


@given(st.text("ab é源😀\n", min_size=8), st.booleans(), st.data())
def test_an_excerpts_text_is_that_of_its_tokens(bundled, text, has_bos, data):
    ids = bundled.encode(text)
    excerpt = make_excerpt("", ids, bundled.tokenizer, 0 if has_bos else None)
    assert text.rstrip("\ufffd") == excerpt.text.rstrip("\ufffd")
    length = data.draw(st.integers(min(2, len(ids)), len(ids)))
    whole = bundled.tokenizer.decode(excerpt.window(length)[has_bos:])
    assert length < 2 or "\ufffd" in whole + text or excerpt.window_text(length, 0, length) == whole


@given(st.integers(0, 2**32), st.floats(0, 0.3), st.sampled_from(["chosen", "a", "b", "c"]))
def test_noise_never_makes_one_setting_pass_for_another(seed, noise, truth):
    rng = np.random.default_rng(seed)
    base = rng.exponential(2, 256)
    settings = {name: {512: base + rng.laplace(0, 0.3, 256)} for name in ("chosen", "a", "b", "c")}
    served = {512: settings[truth][512] + rng.laplace(0, noise / 2, 256)}
    found = match(served, settings.pop("chosen"), settings, LOW_BIT_GAP)
    if truth == "chosen":
        assert found.kind == ("same" if found.gap <= ROUNDING_GAP else "quantized")
    else:
        assert (found.kind, found.neighbour.name) == ("other", truth)
