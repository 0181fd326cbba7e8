import json

import numpy as np
import pytest
from helpers import default_samples, transformers_perplexity, value

import ropebench
from ropebench.models.configs import BUNDLED
from ropebench.training.recipe import make_recipe


def test_it_retrieves_and_uses_its_context():
    summary = ropebench.sweep(methods="none", lengths="1k,2k", samples=32, device="cpu")
    assert value(summary, "none", 2048, "retrieval") >= 0.97
    assert value(summary, "none", 2048) < value(summary, "none", 1024)


def test_it_is_small_and_ships_with_its_command_and_curve():
    assert sum(path.stat().st_size for path in BUNDLED.iterdir()) <= 5_000_000
    record = json.loads((BUNDLED / "training.json").read_text())
    assert record["command"] == "ropebench train --size small --preset standard --base 1e4 --length 2k --seed 0"
    stages = make_recipe("standard", 2048, None).stages
    assert record["settings"]["recipe"]["stages"] == [vars(stage) for stage in stages]
    assert len(np.loadtxt(BUNDLED / "curve.csv", delimiter=",", skiprows=1)) == sum(stage.steps for stage in stages)


@pytest.mark.parametrize("length", [2048, 8192])
def test_transformers_gives_the_same_perplexity(bundled, length):
    scaled = {"rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 2048}
    parameters = {
        "none": {"rope_type": "default", "rope_theta": 1e4},
        "linear x4": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0},
        "ntk x4": {"rope_type": "default", "rope_theta": 1e4 * 4 ** (64 / 62)},
        "yarn x4": {"rope_type": "yarn", **scaled},
        "llama3 x4": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **scaled},
    }
    summary = ropebench.sweep(
        methods="linear,ntk,yarn,llama3", factors=4, lengths=length, samples=1, tasks="text", device="cpu"
    )
    samples = default_samples(bundled, length, 1)
    for setting, rope in parameters.items():
        overrides = {"rope_parameters": rope, "max_position_embeddings": 8192}
        expected = transformers_perplexity(BUNDLED, overrides, samples, length, 1024)
        assert value(summary, setting, length) == pytest.approx(expected, rel=1e-4)
