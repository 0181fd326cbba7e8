import inspect
import json
from pathlib import Path

import pandas as pd
import pytest
import torch
from helpers import SMALL_FLAGS, run_python

import ropebench
from ropebench.cli import extend, models, sweeps, tuning
from ropebench.rope.catalog import METHODS


def test_sweep_then_plot_without_torch(cli):
    status, table, messages = cli("sweep", *SMALL_FLAGS)
    assert status == 0
    assert "Effective length" in table and "2 used, 0 too short" in messages
    for command in (["--help"], ["methods"], ["plot", "results/"], ["decay", "--out", "decay"]):
        finished = run_python("-X", "importtime", "-m", "ropebench", *command)
        assert finished.returncode == 0
        assert " torch\n" not in finished.stderr
    assert len(list(Path("results").glob("bundled-sympy-512-*/*.png"))) == 6


def test_methods_lists_every_method_and_option(cli):
    listing = cli("methods")[1]
    assert all(word in listing for word in (*METHODS, "beta_fast=32", "file=PATH", "logn"))


def test_generate_takes_prompts_and_files(cli, tmp_path):
    (tmp_path / "prompt.txt").write_text("import sympy\n", "utf-16", newline="\r\n")
    lines = cli("generate", "import sympy\n", "--file", "prompt.txt", "--new-tokens", 5)[1].splitlines()
    assert list(map(json.loads, lines)) == 2 * ropebench.generate("import sympy\n", new_tokens=5)


@pytest.mark.parametrize(
    "command",
    [sweeps.sweep, models.train, models.generate, tuning.search, tuning.recommend, extend.extend, sweeps.decay],
)
def test_a_command_and_its_function_have_the_same_defaults(command):
    function = inspect.signature(getattr(ropebench, command.__name__)).parameters
    for name, option in inspect.signature(command).parameters.items():
        if name not in ("context", "file", "prompts", "plugin") and (command, name) != (models.generate, "encoding"):
            assert str(option.default) == str(function[name].default), name


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("sweep --methods ntk,yran", "Did you mean 'yarn'?"),
        ("sweep --lengths 32k..2k", "Write 2k..32k"),
        ("sweep --lengths 0", "out of range"),
        ("sweep --lengths=-2k", "out of range"),
        ("sweep --samples 0", "--samples must be"),
        ("sweep --bases 1e4,1", "above 1"),
        ("sweep --factors 0.5", "a factor must be"),
        ("sweep --lengths 1m", "No document reaches 1,048,576 tokens"),
        ("sweep --lengths 8", "needs 192 tokens"),
        ("sweep --lengths 256 --targets 256", "fewer --targets"),
        ("sweep --span 4k", "shorter than the longest length"),
        ("sweep --out file/run", "not a writable folder"),
        ("sweep --device cuda:9", "Use --device cpu"),
        ("sweep --methods longrope:file=absent.json", "Cannot read absent.json"),
        ("sweep --model ./absent", "no file or folder"),
        ("sweep --model bundled --model ./absent", "no file or folder"),
        ("sweep --corpus file", "is empty"),
        ("plot absent", "no run"),
        ("train --base 0.5", "above 1"),
        ("train --key-heads 3", "must divide"),
        ("train --out file/model", "not a writable folder"),
        ("train --position alibi,nope,rop", "Did you mean 'rope'?"),
        ("train --position p-rope:p=2", "at most 1"),
        ("train --seed 0,-1", "whole numbers"),
        ("train --method yarn", "go with --from"),
        ("train --from owner/name", "is neither"),
        ("train --head-dim 48", "divide"),
        ("search --length 8k --strategy gradiant", "Did you mean 'gradient'?"),
        ("search --length 8k --budget 0", "--budget must be"),
        ("search --length 8k --start rerope", "not a table"),
        ("search --length 64", "tokens or more"),
        ("search --length 1m", "No document reaches"),
        ("recommend --length 8k --engine ollama", "Unknown engine"),
        ("recommend --length 8k --minutes 0", "above 0"),
        ("decay --head-dim 7", "even"),
        ("decay --correlation 2", "from -1 to 1"),
        ("decay --model bundled --head-dim 8", "Leave them out"),
        ("decay --methods crop", "crop"),
        ("generate", "nothing to continue"),
        ("kernel-bench --work rotate", "Did you mean 'rotation'?"),
    ],
)
def test_a_mistake_gets_one_message_and_costs_nothing(cli, passes, words, message):
    Path("file").touch()
    status, data, messages = cli(*words.split())
    assert (status, data, passes) == (2, "", [])
    assert message in messages.splitlines()[-1] and messages.count("Error:") == 1
    assert list(Path().iterdir()) == [Path("file")]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
@pytest.mark.parametrize("option", ["--kernel=fused", "--device=cuda"])
def test_a_missing_gpu_is_an_error_not_a_fallback(option):
    finished = run_python("-m", "ropebench", "sweep", option)
    assert finished.returncode == 2
    assert len(finished.stderr.splitlines()) == 1 and "CUDA GPU" in finished.stderr


def test_kernel_bench_times_only_what_runs_and_is_right(cli, monkeypatch):
    monkeypatch.setattr("ropebench.kernel_bench.rotation_cases.compiled", lambda function: lambda q, k: (q, k))
    monkeypatch.setattr("ropebench.kernel_bench.attention_cases.compiled", lambda function: function)
    status, text, _ = cli("kernel-bench", "--lengths", "64,128", "--dtypes", "float32", "--device", "cpu", "--out", "k")
    assert status == 0 and "Left out (needs-gpu): triton" in text
    table = pd.read_csv("k/kernels.csv")
    statuses = table.groupby("kernel").status.agg(set)
    assert (statuses["torch.compile"], statuses["triton"]) == ({"wrong"}, {"needs-gpu"})
    assert set(table[table.kernel != "torch.compile"].status) == {"ok", "needs-gpu"}
    assert (table.ms.notna() == (table.status == "ok")).all()
    assert table.query("status == 'ok'").error.max() < 1e-5
    assert table.query("kernel == 'copy' and work == 'rotation'").peak_mb.tolist() == [0.15625, 0.3125]
    assert Path("k/kernels.png").exists()
