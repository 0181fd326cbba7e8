"""The engines' forms. That Transformers reproduces each export is tested in test_pretrained.py."""

import json
import math
import shlex
import shutil
from pathlib import Path

import pytest
from helpers import ROOT, random_model

import ropebench
from ropebench import UsageError
from ropebench.results.records import load_run

NAME = "it's $(a) model"
METHODS = "linear,ntk,dynamic-ntk,yarn,yarn:attention_factor=1.5,mrrope,rerope,ntk:logn=true"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    root = tmp_path_factory.mktemp("export")
    folder = random_model(root / NAME, "llama", rope_theta=5e5)
    ropebench.sweep(
        model=folder,
        methods=METHODS,
        factors="auto,2",
        lengths=256,
        samples=2,
        tasks="text",
        out=root / "run",
        device="cpu",
    )
    return root / "run"


def words(run, engine, method):
    return shlex.split(ropebench.export(run, 256, engine, method=method).text)


def rope(run, engine, method):
    return json.loads(words(run, engine, method)[-3])["rope_parameters"]


def test_the_base_is_never_lost(run):
    for method in ("none", "linear", "yarn", "mrrope", "dynamic-ntk"):
        assert (
            json.loads(ropebench.export(run, 256, "transformers", method=method).text)["rope_parameters"]["rope_theta"]
            == 5e5
        )
    assert rope(run, "vllm", "ntk x2") == {"rope_type": "default", "rope_theta": pytest.approx(5e5 * 2 ** (16 / 14))}


def test_vllm(run):
    command = words(run, "vllm", "linear x2")
    assert command[:4] == ["vllm", "serve", str(run.parent / NAME), "--hf-overrides"]
    assert command[5:] == ["--max-model-len", "512"]
    assert json.loads(command[4])["max_position_embeddings"] == 512
    table = rope(run, "vllm", "yarn x2")  # Its own YaRN table would end at 128 tokens.
    assert table["rope_type"] == "longrope" and table["short_factor"] == table["long_factor"]
    assert table["short_mscale"] == table["long_mscale"] == pytest.approx(1 + 0.1 * math.log(2))


def test_sglang_gets_the_attention_factor_as_a_multiplier(run, monkeypatch):
    monkeypatch.setattr("ropebench.results.verdict.Verdict.best", lambda verdict, cells: cells[0])
    parameters = rope(run, "sglang", "yarn:attention_factor=1.5")
    assert parameters["attn_factor"] * (1 + 0.1 * math.log(parameters["factor"])) == pytest.approx(1.5)


def test_llama_cpp(run):
    assert " ".join(words(run, "llama.cpp", "yarn x2")) == (
        "llama-server -m MODEL.gguf -c 512 --rope-scaling yarn --rope-freq-base 5e5 --rope-scale 2 --yarn-orig-ctx 64 "
        "--yarn-beta-fast 32 --yarn-beta-slow 1 --override-kv llama.context_length=int:512"
    )


@pytest.mark.parametrize(
    ("engine", "method"),
    [
        ("transformers", "rerope"),
        ("transformers", "ntk:logn=true"),
        ("vllm", "dynamic-ntk"),
        ("sglang", "dynamic-ntk"),
        ("llama.cpp", "mrrope"),
    ],
)
def test_nothing_is_approximated(run, engine, method):
    with pytest.raises(UsageError, match=r"exactly\..* The best measured one that it can is") as refusal:
        words(run, engine, method)
    suggested = shlex.split(str(refusal.value).partition("--method ")[2].removesuffix("."))[0]
    assert words(run, engine, suggested)


def test_of_a_tie_the_lowest_short_context_cost_is_taken(run, tmp_path):
    edited = load_run(run)
    edited.folder = tmp_path
    edited.save_header()
    for cell in list(edited.cells.values()):
        for result in cell.results["text"]:
            result.scores["perplexity"][0] = [10.0 if cell.method in ("linear", "yarn") else 90.0]
        for result in cell.results["short-text"]:
            result.scores["short_context_cost"][0] = [{"yarn x2": 91.0, "ntk": 0.0}.get(cell.setting, 99.0)]
        edited.save_cell(cell)
    result = ropebench.export(tmp_path, 256, "transformers")
    assert result.setting == "yarn x2"
    assert "+0.031" in result.notes[1]


def test_the_command_keeps_data_and_messages_apart(run, cli):
    status, data, messages = cli("export", run.parent, "--length", 256, "--to", "Transformers", "--method", "YaRN")
    assert status == 0 and json.loads(data)["rope_parameters"]["rope_type"] == "yarn"
    assert "Short-context cost" in messages
    assert cli("export", run, "--length", "9k", "--to", "vllm")[::2] == (
        2,
        "Error: The run measured 64, 256, not 9k. Sweep it first.\n",
    )


@pytest.mark.parametrize("typed", [".", "../checkpoint", "~/project/checkpoint", "/moved/away/checkpoint"])
def test_the_printed_path_leads_to_the_model_from_any_folder(typed, tmp_path, monkeypatch):
    """Release 0.2.0 stored the path as it was typed."""
    released, project = ROOT / "tests" / "released", tmp_path / "project"
    shutil.copytree(released / "checkpoint", project / "checkpoint")
    folder = shutil.copytree(released / "checkpoint-sweep", project / "checkpoint" / "results")
    (folder / "run.json").write_text(
        (folder / "run.json").read_text().replace('"source": "checkpoint"', f'"source": "{typed}"')
    )
    monkeypatch.setenv("HOME", str(tmp_path))
    length = max(cell.length for cell in load_run(folder).cells.values())
    line = ropebench.export("~/project/checkpoint", length, "vllm", method="none").text
    assert shlex.split(line)[2] == str(project / "checkpoint")


def test_a_file_of_factors_is_exported_only_as_it_was_measured(cli):
    table = shutil.copytree(ROOT / "tests" / "released" / "search", Path("copied")) / "best.json"
    fields = json.loads(table.read_text())

    def exported(path):
        return json.loads(ropebench.export(path, 512, "transformers").text)["rope_parameters"]["long_factor"]

    assert exported(table) == pytest.approx(fields["long_factor"])
    with pytest.raises(UsageError, match="not in a run folder"):
        exported(shutil.copy(table, "."))
    fields["long_factor"][-1] = 7.0
    table.write_text(json.dumps(fields))
    with pytest.raises(UsageError, match="did not measure the factors") as refusal:
        exported(table)
    advised = shlex.split(str(refusal.value).partition(": ropebench ")[2])
    assert cli(*advised, "--samples", 1, "--tasks", "text", "--out", "again")[0] == 0
    assert exported(shutil.copy(table, "again")) == pytest.approx(fields["long_factor"])


def test_an_unchecked_architecture_is_refused_with_that_reason(run, monkeypatch):
    monkeypatch.setattr("ropebench.engines.architectures.VLLM", set())
    with pytest.raises(UsageError, match="llama model has not been checked"):
        words(run, "vllm", "linear")
