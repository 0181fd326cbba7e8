from pathlib import Path

import numpy as np
import oracle
import pytest
import torch
from helpers import TINY, load_model, plain_transformers, write_text
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import ropebench
from ropebench import Placement, UsageError
from ropebench.training import loop, trainer
from ropebench.training.batches import IGNORED, make_batch
from ropebench.training.recipe import Stage, make_recipe

CPU = torch.device("cpu")


@pytest.fixture
def train(tmp_path):
    defaults = TINY | {"corpus": write_text(tmp_path / "text.txt")}
    return lambda **options: ropebench.train(**defaults | options)


def curve(folder):
    return np.loadtxt(folder / "curve.csv", delimiter=",", skiprows=1)[:, 2]


def test_a_checkpoint_with_grouped_heads_is_a_llama(train):
    import transformers

    folder = train(size="small", key_heads=1, base="5e5", steps=6)
    assert curve(folder)[-1] < curve(folder)[1]
    ours, text = load_model(folder, CPU, torch.float32), "line 5 has 2 wörds\n" * 4
    ids = transformers.AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt").input_ids
    assert ids[0].tolist() == ours.model.encode(text)
    assert (ours.model.geometry.base, ours.model.geometry.trained_length) == (5e5, 32)
    placement = Placement(ours.model.published.encoding(32), ids.shape[1], CPU)
    logits = ours.network.logits(ours.network(ids, ids.shape[1], placement, "auto"))
    torch.testing.assert_close(logits, plain_transformers(folder, {})(ids).logits, atol=1e-4, rtol=1e-4)


def test_a_resumed_run_equals_an_unbroken_one(train, monkeypatch):
    whole, steps = train(out="whole"), []

    def interrupted(*args):
        steps.append(args[-1])
        if len(steps) == 5:
            raise KeyboardInterrupt
        return make_batch(*args)

    monkeypatch.setattr(trainer, "SECONDS_BETWEEN_SNAPSHOTS", 0)
    monkeypatch.setattr(loop, "make_batch", interrupted)
    with pytest.raises(KeyboardInterrupt):
        train(out="resumed")
    # The names that every release has written, so that its snapshots resume here.
    names = set(load_file("resumed/snapshot.safetensors"))
    assert {*load_file(whole / "model.safetensors"), "curve"} == {name for name in names if "optimizer." not in name}
    assert {"optimizer.0.0.momentum_buffer", "optimizer.1.0.exp_avg_sq"} < names
    train(out="resumed")
    train(out="resumed")
    assert steps == [0, 1, 2, 3, 4, 3, 4, 5, 6, 7]  # A state is saved once its own loss has shown it to be sound.
    assert Path("resumed/model.safetensors").read_bytes() == (whole / "model.safetensors").read_bytes()
    with pytest.raises(UsageError, match="other settings"):
        train(out="resumed", seed=1)


@pytest.mark.parametrize("name", ["tokenizer_config.json", "config.json", "curve.csv"])
def test_a_file_that_training_did_not_write_is_never_replaced(train, name, monkeypatch):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    Path("mine").mkdir()
    Path("mine", name).write_text("mine")
    with pytest.raises(UsageError, match=f"{name} was not written by this job"):
        train(out="~/mine")
    assert [path.read_text() for path in Path("mine").iterdir()] == ["mine"]


@pytest.mark.gpu
@pytest.mark.kernels
def test_fused_training_follows_the_reference(train):
    fused, reference = (
        train(kernel=kernel, out=kernel, device=oracle.DEVICE.type) for kernel in ("fused", "reference")
    )
    assert curve(fused) == pytest.approx(curve(reference), rel=0.02)
    assert "rotation:triton" in (fused / "training.json").read_text()


@given(st.sampled_from(["quick", "standard", "study"]), st.integers(32, 9000), st.integers(1, 9999))
def test_a_recipe_has_the_asked_steps_and_ends_at_the_asked_length(preset, length, steps):
    recipe = make_recipe(preset, length, steps)
    assert recipe.steps == steps
    assert recipe.stages[-1].steps > 0
    assert max(stage.length for stage in recipe.stages) == recipe.stages[-1].length == length


@given(st.integers(32, 600), st.booleans(), st.integers(0, 99))
def test_a_random_token_is_scored_only_after_it_has_appeared(length, even, step):
    text = np.full(1000, 5000, dtype=np.uint16)
    inputs, targets = make_batch(text, 2048, Stage(1, length, 1, 0.6, even), 0, step)
    copied = np.flatnonzero((targets[0] != IGNORED) & (targets[0] < 2048))
    assert len(copied) >= 7
    assert all(targets[0, position] in inputs[0, :position] for position in copied)
