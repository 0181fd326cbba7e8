"""Kills, full disks and too little memory."""

import contextlib
import dataclasses
import errno
import itertools
import json
import multiprocessing
import os
import signal
import warnings
from pathlib import Path

import numpy as np
import oracle
import pandas as pd
import pytest
import torch
from helpers import ROOT, SMALL, SMALL_FLAGS, default_samples, load_model, random_model
from hypothesis import example, given, settings
from hypothesis import strategies as st

import ropebench
from ropebench import Placement, UsageError
from ropebench.models import chunking, memory, small
from ropebench.results.records import load_run
from ropebench.rope.catalog import METHODS
from ropebench.rope.settings import parse_setting

KILLED = SMALL | {"methods": "ntk,yarn,linear,llama3,rerope", "samples": 3}


def finished_sets(folder):
    cells = load_run(Path(folder)).cells.values() if Path(folder, "run.json").exists() else ()
    return {(*cell.identity, task): results for cell in cells for task, results in cell.results.items()}


def sweep_until_killed(folder, writes, delay):
    """The clock starts after so many writes, so that kills fall all through the sweep on a machine of any speed."""
    from ropebench.results import records

    write, count = records.write_json, itertools.count()

    def arm(*args, **options):
        if next(count) == writes:
            signal.setitimer(signal.ITIMER_REAL, delay)  # Nothing handles the signal, so the process ends on the spot.
        write(*args, **options)

    records.write_json = arm
    torch.set_num_threads(1)
    ropebench.sweep(**KILLED, out=folder)
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.skipif(os.name != "posix", reason="uses POSIX signals")
def test_a_sweep_killed_at_twenty_random_moments_gives_the_same_summary(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, (ROOT, ROOT / "tests"))))
    context, finished = multiprocessing.get_context("forkserver"), {}
    context.set_forkserver_preload(["ropebench.evaluation.sweep", "pytest", __name__])
    rng = np.random.default_rng(0)
    for writes, delay in zip(rng.integers(4, size=20), 10 ** rng.uniform(-4, -1, 20), strict=True):
        process = context.Process(target=sweep_until_killed, args=(tmp_path / "run", writes, delay))
        process.start()
        process.join()
        assert process.exitcode < 0
        assert finished.items() <= (finished := finished_sets("run")).items()
    assert finished
    resumed, whole = (ropebench.sweep(**KILLED, out=out) for out in ("run", "whole"))
    pd.testing.assert_frame_equal(resumed, whole, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("writes", [0, 1, 4, 11])
def test_a_full_disk_is_named_and_loses_no_finished_cell(cli, monkeypatch, writes):
    allowed = iter(range(writes))

    def sync(descriptor):
        if next(allowed, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", sync)
        status, _, messages = cli("sweep", *SMALL_FLAGS, "--out", "run")
    assert status == 2 and "No space left" in messages and "run/" in messages.splitlines()[-1]
    assert not list(Path("run").rglob("*.tmp"))
    kept = finished_sets("run")
    assert len(kept) >= writes - 2  # The header and the sample for `verify` come before any cell.
    pd.testing.assert_frame_equal(*(ropebench.sweep(**SMALL, out=out) for out in ("run", "whole")))
    assert kept.items() <= finished_sets("run").items()


def test_a_pass_that_runs_out_of_memory_is_retried_in_smaller_pieces(monkeypatch):
    expected, forward = ropebench.sweep(**SMALL, out="roomy"), small.SwiGlu.forward
    monkeypatch.setattr(
        small.SwiGlu, "forward", lambda self, x: torch.empty(2**50) if x.shape[1] > 300 else forward(self, x)
    )
    pd.testing.assert_frame_equal(ropebench.sweep(**SMALL, out="tight"), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("kind", ["llama", "gpt_neox", "mixtral"])
def test_smaller_pieces_do_not_change_a_pretrained_models_scores(kind):
    model = load_model(random_model(Path(kind), kind), torch.device("cpu"), torch.float32)
    inputs, widths = (
        (default_samples(model, 300, 1)[0].tokens, np.arange(1, 300), model.model.published.encoding(300)),
        [],
    )
    whole, _ = model.score(*inputs)
    next(model.network.model.base_model.layers[0].mlp.children()).register_forward_pre_hook(
        lambda _, x: widths.append(x[0].shape[-2])
    )
    with chunking.low_memory():
        torch.testing.assert_close(model.score(*inputs)[0], whole, rtol=1e-4, atol=1e-4)
    assert max(widths) == 128


def test_what_plainly_cannot_fit_is_refused_at_the_start(monkeypatch, passes):
    folder = random_model(Path("model"), "llama")
    monkeypatch.setattr(memory, "capacity", lambda device: 10**9)
    with pytest.raises(UsageError, match=r"at 1024k needs at least 2\.7 GB, and cpu has 1\.0 GB"):
        ropebench.sweep(lengths="2k,1m", device="cpu")
    monkeypatch.setattr(memory, "capacity", lambda device: 10**5)
    with pytest.raises(UsageError, match="The weights of model take"):
        ropebench.sweep(model=folder, device="cpu")
    assert passes == [] and not Path("results").exists()


@pytest.mark.parametrize(
    ("gigabytes", "device", "spread"), [(50, "cuda", False), (70, "cuda", True), (70, "cuda:1", False)]
)
def test_only_a_model_too_large_for_one_gpu_takes_several(monkeypatch, gigabytes, device, spread):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(memory, "capacity", lambda device: 80 * 10**9)
    assert memory.spread("m", gigabytes * 10**9, torch.device(device)) == ({0: 80e9, 1: 80e9} if spread else None)


@pytest.mark.kernels
def test_a_model_that_accelerate_has_spread_gives_the_same_losses_and_gradients(monkeypatch):
    """With one GPU, the CPU stands in for a second device. With none, Accelerate's wrappers are still in place."""
    import transformers
    from accelerate.hooks import AlignDevicesHook, add_hook_to_module

    folder, load = random_model(Path("model"), "llama"), transformers.AutoModelForCausalLM.from_pretrained

    def spread_out(*args, device_map, max_memory, **options):
        network, report = load(*args, **options)
        network.to(oracle.DEVICE)
        add_hook_to_module(network, AlignDevicesHook(oracle.DEVICE, io_same_device=True))
        for module in (network.model.layers[1], network.model.norm, network.lm_head):
            add_hook_to_module(module, AlignDevicesHook(torch.device("cpu"), place_submodules=True))
        return network, report

    def losses_and_gradient():
        model = load_model(folder, oracle.DEVICE, torch.float32)
        placement = Placement(model.model.published.encoding(99), 99, model.device)
        speeds = placement.near.frequencies.clone().requires_grad_()
        placement.vary(speeds, speeds.new_ones(()))
        losses, _ = model.losses(np.arange(100), np.arange(50, 100), placement)
        return losses, torch.autograd.grad(losses.mean(), speeds)[0]

    expected = losses_and_gradient()
    monkeypatch.setattr(memory, "spread", lambda *args: {0: 1, 1: 1})
    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", spread_out)
    torch.testing.assert_close(losses_and_gradient(), expected, rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize(
    "damage",
    [
        lambda cell: cell["results"]["text"][0]["response"]["loss"].clear(),
        lambda cell: cell["results"]["text"][0]["response"].update(loss=[None]),
        lambda cell: cell["results"].update(text=[]),
        lambda cell: cell.update(length="long"),
        lambda cell: cell.update(encoding={}),
    ],
)
def test_a_record_that_is_json_but_not_whole_is_named(damage):
    ropebench.sweep(**SMALL, methods="none", tasks="text", out="run")
    path = next(Path("run/cells").iterdir())
    damage(cell := json.loads(path.read_text()))
    path.write_text(json.dumps(cell))
    with pytest.raises(UsageError, match=f"{path.name} is damaged"):
        ropebench.plot("run")


FLOAT_OPTIONS = [
    f"{name}:{option.name}"
    for name, kind in METHODS.items()
    for option in dataclasses.fields(kind)
    if "float" in str(option.type) and name != "longrope"
]
EXTREMES = st.sampled_from([1e308, 1e-320, 5e-324, 1e155, 1e-155]) | st.floats()


@settings(max_examples=300)
@given(st.sampled_from(FLOAT_OPTIONS), EXTREMES, st.sampled_from([None, 1e308, 1 + 1e-15]), st.sampled_from([1, 2**24]))
@example("yarn:beta_fast", 1e308, None, 4)
@example("yarn:beta_slow", 1e-320, None, 4)
def test_any_option_value_gives_a_finite_encoding_or_one_message(bundled, option, value, base, factor):
    with contextlib.suppress(UsageError), warnings.catch_warnings(action="error"):
        encoding = parse_setting(f"{option}={value!r}", base, factor).encoding(bundled, 8192)
        json.dumps(encoding.as_dict(), allow_nan=False)
        assert len(encoding.frequencies) == 32


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda w: w, "must return an Encoding"),
        (lambda w: ropebench.Encoding(w[:5]), "5 frequencies, and the model 32 pairs"),
        (lambda w: ropebench.Encoding(np.stack([w, w])), "wrong shape"),
        (lambda w: ropebench.Encoding(w / 0), "not finite"),
        (lambda w: ropebench.Encoding(w, np.nan), "not finite"),
    ],
)
def test_a_method_of_ones_own_that_gives_no_encoding_is_named(bundled, result, message):
    class Broken(ropebench.Method):
        def scale(self, geometry, factor, length):
            return result(geometry.frequencies)

    with pytest.raises(UsageError, match=message):
        Broken().encode(bundled.geometry, 4096)
