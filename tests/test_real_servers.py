"""Exports and `verify` on a real llama-server and a real Ollama. `make test-servers` installs and runs them."""

import json
import re
import shlex
import shutil
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, value
from servers import llama_server, ollama, quantized, write_gguf

import ropebench
from ropebench.models.server_apis import connect
from ropebench.results.records import load_run

pytestmark = pytest.mark.servers
needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama-server on PATH")
needs_ollama = pytest.mark.skipif(not shutil.which("ollama"), reason="needs ollama on PATH")
LENGTH = 1024
YARN = "yarn x4"
QUESTION = '{"question": "When?", "answer": "1821", "context": "In 1821."}'


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """With `run`, in which the bundled model is taken to be trained at 256, and `model.gguf`."""
    root = tmp_path_factory.mktemp("servers")
    table = {"long_factor": np.random.default_rng(0).uniform(1, 1.2, 32) * np.geomspace(1, 6, 32)}
    (root / "table.json").write_text(json.dumps(table | {"attention_factor": 1.2}, default=list))
    methods = f"yarn,ntk,linear,yarn:attention_factor=1.3:beta_fast=8,longrope:file={root / 'table.json'}"
    options = {"trained_length": 256, "samples": 1, "tasks": "text", "targets": 64, "device": "cpu"}
    ropebench.sweep(methods=methods, lengths=[512, LENGTH], out=root / "run", **options)
    write_gguf(root / "model.gguf")
    return root


def exported(root, to, method, source="model.gguf", **options):
    return ropebench.export(root / "run", LENGTH, to, method=method, source=root / source, **options).text


def verified(root, line, method):
    with llama_server(shlex.split(line)) as url:
        return ropebench.verify(root / "run", LENGTH, url, method=method)


@needs_llama_cpp
@pytest.mark.parametrize("method", ["none", "ntk", "linear", "yarn", "yarn:beta_fast=8:attention_factor=1.3"])
def test_llama_server_runs_the_exported_line(root, method):
    result = verified(root, exported(root, "llama.cpp", method), method)
    assert result.sentence.endswith("at 1k, as measured.") and len(result.notes) == 1


@needs_llama_cpp
@pytest.mark.parametrize("method", ["yarn", "linear", "longrope", "yarn:beta_fast=8:attention_factor=1.3"])
def test_llama_server_runs_a_patched_gguf(root, method):
    assert verified(root, exported(root, "gguf", method, out="out.gguf"), method).sentence.endswith("as measured.")


@needs_llama_cpp
def test_an_8_bit_copy_passes_and_can_be_patched(root):
    quantized(root / "model.gguf", root / "q8.gguf", "Q8_0")
    assert verified(root, exported(root, "llama.cpp", "yarn", "q8.gguf"), "yarn")
    assert verified(root, exported(root, "gguf", "longrope", "q8.gguf", out="out.gguf"), "longrope")
    wrong = verified(root, exported(root, "llama.cpp", "none", "q8.gguf"), "yarn")
    assert wrong.sentence == f"The server runs `none`, not `{YARN}`."


@needs_llama_cpp
def test_a_4_bit_copy_is_not_taken_for_another_setting_nor_the_reverse(root):
    quantized(root / "model.gguf", root / "q4.gguf", "Q4_0")
    assert "quantiz" in verified(root, exported(root, "llama.cpp", "yarn", "q4.gguf"), "yarn").sentence
    assert verified(root, exported(root, "llama.cpp", "none", "q4.gguf"), "yarn").cause == "setting"


@needs_llama_cpp
@pytest.mark.parametrize(
    ("old", "new", "cause", "sentence"),
    [
        ("--rope-scaling yarn", "--rope-scaling none", "setting", f"The server runs `none`, not `{YARN}`."),
        ("--rope-scale 4", "--rope-scale 2", "setting", f"The server runs `yarn x2`, not `{YARN}`."),
        ("-c 1280", "-c 512", "context", "The server's context is 512 tokens, not 1,024."),
    ],
)
def test_each_mistake_fails_with_its_cause(root, old, new, cause, sentence):
    result = verified(root, exported(root, "llama.cpp", "yarn").replace(old, new), "yarn")
    assert (result.cause, result.sentence) == (cause, sentence)


@needs_llama_cpp
def test_parts_of_characters_are_scored_too(root, backend):
    ids = np.array(backend.model.encode("x = '源氏物語' + 'é'"))
    losses, hits = backend.score(ids, np.arange(1, len(ids)), backend.model.published.encoding(64))
    with llama_server(["llama-server", "-m", root / "model.gguf"]) as url, connect(url) as server:
        scores = server.score(ids.tolist(), range(1, len(ids)))
    assert [score.loss for score in scores] == pytest.approx(losses.tolist(), abs=0.03)
    assert [score.ranked_first for score in scores] == hits.tolist()


@needs_llama_cpp
def test_the_manuals_commands_run(root, cli):
    """Those that need a server or a GGUF file, made small."""
    pages = ((ROOT / "docs" / name).read_text() for name in ("serving.md", "export.md"))
    text = "".join(re.findall(r"^```shell\n(.*?)^```$", "".join(pages), re.DOTALL | re.MULTILINE))
    text = text.replace("2k,8k", "256,512").replace(" 8k", " 512").replace("8448", "768")
    shutil.copy(root / "model.gguf", ".")
    with ExitStack() as servers:
        for program, *words in map(shlex.split, text.splitlines()):
            if program == "llama-server":
                url = servers.enter_context(llama_server([program, *words[:-1]]))
                continue
            small = ["--trained-length", 256, "--samples", 1, "--targets", 64] if words[0] == "sweep" else []
            status, _, errors = cli(*(url if word.startswith("http") else word for word in words), *small)
            assert status == 0, errors
    served, local = (pd.read_csv(f"results/{name}/summary.csv") for name in ("served", "mine"))
    for metric in ("perplexity", "retrieval_nll"):
        assert value(served, "served", 512, metric) == pytest.approx(value(local, "yarn", 512, metric), rel=2e-3)


@needs_llama_cpp
def test_a_sweep_knows_a_quantized_server_again_but_not_after_a_change_of_flags(root):
    options = {"lengths": 512, "trained_length": 256, "samples": 1, "targets": 16, "tasks": "text,qa:file=qa.jsonl"}
    Path("qa.jsonl").write_text(QUESTION)
    line = ["llama-server", "-m", quantized(root / "model.gguf", "q4.gguf", "Q4_0"), "-c", 1024]
    with llama_server(line) as url:
        first, again = (ropebench.sweep(url=url, **options) for _ in range(2))
    with llama_server([*line, "--rope-freq-base", 12000]) as url:
        other = ropebench.sweep(url=url, **options)
    assert first.attrs["folder"] == again.attrs["folder"] != other.attrs["folder"] and set(first.status) == {"ok"}


@needs_ollama
def test_a_sweep_of_ollama_generates_and_gives_the_rest_a_status(root, tmp_path):
    Path("qa.jsonl").write_text(QUESTION)
    with ollama(tmp_path) as (url, create):
        create("plain", f"FROM {root / 'model.gguf'}\nPARAMETER num_ctx 512")
        options = {"trained_length": 256, "samples": 1, "tasks": "text,qa:file=qa.jsonl", "out": "run"}
        for _ in range(2):
            ropebench.sweep(url=url, lengths="512,1k", **options)
    cells = load_run(Path("run")).cells
    assert cells["bundled", "served", 512].failures == {"text": "server-cannot-score"}
    assert set(cells["bundled", "served", 1024].failures.values()) == {"server-cannot-score", "truncated-by-server"}


@needs_ollama
def test_ollama_runs_a_table_and_its_silent_cut_is_caught(root, tmp_path):
    result = ropebench.export(root / "run", LENGTH, "gguf", method="longrope", source=root / "model.gguf", out="t.gguf")
    modelfile = next(note for note in result.notes if "Modelfile" in note).partition("\n")[2]
    with ollama(tmp_path) as (url, create):
        create("right", modelfile)
        create("cut", modelfile.replace("1280", "1016"))
        create("plain", f"FROM {root / 'model.gguf'}")
        right, cut, plain = (
            ropebench.verify(root / "run", LENGTH, url, method="longrope", served_model=name)
            for name in ("right", "cut", "plain")
        )
    assert right.sentence.endswith("as measured.")
    assert cut.cause == "truncation" and cut.sentence.startswith("The server silently cut a prompt of 1,023 tokens")
    assert plain.sentence.startswith("The server runs `none`, not `longrope")
