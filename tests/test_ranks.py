"""Real processes under torchrun, on gloo over loopback."""

import os
import signal
import time
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
from helpers import SMALL, SMALL_FLAGS, TINY, run_python, start_python, write_text
from torch.distributed import HashStore, PrefixStore

import ropebench
from ropebench.distributed import World
from ropebench.evaluation import runner
from ropebench.results.records import load_run

pytestmark = pytest.mark.skipif(os.name != "posix", reason="uses POSIX signals")


def torchrun(ranks, *words):
    rendezvous = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    return "-m", "torch.distributed.run", *rendezvous, f"--nproc-per-node={ranks}", "-m", "ropebench", *words


def same_summary(first, second):
    pd.testing.assert_frame_equal(
        *(pd.read_csv(Path(folder, "summary.csv")) for folder in (first, second)), rtol=1e-4, atol=1e-5
    )


def test_two_ranks_give_the_summary_of_one_process():
    options = SMALL | {"samples": None, "methods": "yarn", "lengths": 512}
    assert ropebench.sweep(**options, out="one").samples.nunique() > 1  # It takes several rounds.
    words = (f"--{key.replace('_', '-')}={value}" for key, value in options.items() if value)
    finished = run_python(*torchrun(2, "sweep", *words, "--out", "two"))
    assert finished.returncode == 0, finished.stderr
    assert finished.stdout.count("Effective length") == finished.stderr.count(" cells, ") == 1
    same_summary("one", "two")


def test_a_refusal_is_said_once():
    ropebench.sweep(**SMALL, tasks="text", out="run")
    finished = run_python(*torchrun(2, "sweep", *SMALL_FLAGS, "--seed", 1, "--out", "run"))
    assert finished.returncode != 0 and finished.stderr.count("Error: run holds a run with seed 0") == 1


def test_a_lost_rank_loses_no_finished_cell():
    options = {"lengths": "256..1k", "trained_length": 256, "samples": 6, "device": "cpu"}
    words = [f"--{key.replace('_', '-')}={value}" for key, value in options.items()]
    launcher = start_python(*torchrun(2, "sweep", *words, "--out", "run"))
    while not list(Path("run/cells").glob("*.json")):
        assert launcher.poll() is None, launcher.stderr.read()
        time.sleep(0.01)
    saved = {key for cell in load_run(Path("run")).cells.values() for key, _ in cell.responses()}
    next(p for p in psutil.Process(launcher.pid).children() if p.environ().get("RANK") == "1").send_signal(
        signal.SIGKILL
    )
    launcher.communicate(timeout=120)
    assert launcher.returncode != 0
    assert saved <= {key for cell in load_run(Path("run")).cells.values() for key, _ in cell.responses()}
    for out in ("run", "whole"):
        ropebench.sweep(**options, out=out)
    same_summary("run", "whole")


def test_ddp_follows_one_process_even_with_a_rank_to_spare():
    options = TINY | {"corpus": write_text(Path("text.txt")), "batch": 2, "position": "learnable-rope"}
    ropebench.train(**options, out="one")
    finished = run_python(*torchrun(3, "train", *(f"--{key}={value}" for key, value in options.items()), "--out=three"))
    assert (finished.returncode, finished.stdout) == (0, "three\n"), finished.stderr
    one, three = (pd.read_csv(f"{out}/curve.csv")[["loss", "gradient_norm"]] for out in ("one", "three"))
    np.testing.assert_allclose(three, one, rtol=0.02)


def test_the_leader_runs_a_pass_that_never_comes_back(monkeypatch):
    store = HashStore()
    PrefixStore("0", store).add("taken", 1)  # Another rank has taken the first, and is not heard of again.
    monkeypatch.setattr(runner, "world", World(size=2, store=store))
    monkeypatch.setattr(runner, "GRACE_SECONDS", 0)
    assert list(runner.shared_out(["a", "b", "c"], str.upper)) == [("b", "B"), ("c", "C"), ("a", "A")]
