import math
from pathlib import Path

import numpy as np
import oracle
import pandas as pd
import pytest
import torch
from helpers import default_samples, load_model, plain_transformers, random_model
from hypothesis import given, settings
from hypothesis import strategies as st

import ropebench
from ropebench import Geometry, Placement
from ropebench.analysis import measured
from ropebench.kernels.attention_pytorch import sampled_logits
from ropebench.kernels.inputs import AttentionInputs
from ropebench.rope import decay
from ropebench.rope.decay import smallest_safe_base


def is_safe(rotary_dim, base, length):
    return np.cos(np.outer(np.arange(length), oracle.frequencies(rotary_dim, base))).sum(1).min() >= 0


@pytest.mark.parametrize(("length", "base"), [(1024, 4294), (4096, 26953), (8192, pytest.approx(8.4e4, rel=0.01))])
def test_the_published_smallest_safe_bases(length, base):
    assert smallest_safe_base(128, length) == base


def test_safety_is_not_monotone_in_the_base():
    assert [is_safe(128, *case) for case in ((4300, 1024), (4400, 1024), (27000, 4096))] == [True, False, False]


@settings(max_examples=10)
@given(st.sampled_from([32, 64, 96]), st.integers(1, 150))
def test_the_smallest_safe_base_is_what_trying_every_one_gives(rotary_dim, length):
    assert smallest_safe_base(rotary_dim, length) == next(b for b in range(2, 10**5) if is_safe(rotary_dim, b, length))


@pytest.mark.parametrize("correlation", [0, 0.5, 1, -0.3])
def test_the_moments_of_scores_are_those_of_random_draws(correlation):
    encoding, distances = ropebench.parse_method("yarn").encode(Geometry(16, 100, 64), 256), [0, 3, 200]
    q, noise = (oracle.randn(1, 40_000, 1, 16, dtype=torch.float64, seed=seed).cpu() for seed in (1, 2))
    k = encoding.attention_factor * (correlation * q + math.sqrt(1 - correlation**2) * noise)
    turned = oracle.rotate(
        q.expand(-1, -1, 3, -1), torch.tensor(distances), encoding.frequencies, magnitude=encoding.attention_factor
    )
    scores = (turned * k).sum(-1)[0]
    np.testing.assert_allclose(
        decay.score_moments(encoding, np.array(distances), correlation), [scores.mean(0), scores.std(0)], atol=0.1
    )


def test_the_command_prints_the_known_values(cli):
    status, text, _ = cli("decay", "--methods", "none,rerope", "--bases", "1e4,5e5", "--length", "4k", "--out", "d")
    assert status == 0 and "for 4k: 26953" in text
    row = next(line for line in text.splitlines() if "none base=1e4" in line).split()
    assert row[3:] == ["92", "54,410", "32.5000", "17.9541", "10.2273", "6.5482"]
    curves = pd.read_csv("d/decay.csv").groupby("quantity").value
    assert set(curves.get_group("independent_mean")) == {0}
    np.testing.assert_allclose(curves.get_group("independent_spread"), 128**0.5)
    assert Path("d/decay.png").exists()


@pytest.mark.parametrize(("method", "window"), [("yarn", None), ("self-extend", 50), ("alibi", None)])
def test_sampled_logits_are_those_that_attention_uses(method, window):
    q, k, v = (
        oracle.randn(1, heads, n, 16, seed=n + heads + s) for s, (heads, n) in enumerate(((4, 80), (2, 99), (2, 99)))
    )
    encoding = (
        ropebench.alibi(4) if method == "alibi" else ropebench.parse_method(method).encode(Geometry(16, 1e4, 32), 99)
    )
    problem = AttentionInputs(q, k, v, Placement(encoding, 99, q.device), 0.25, sliding_window=window)
    ((logits, _),) = sampled_logits(problem, positions := torch.tensor([19, 40, 98]))
    truth = oracle.attention(q, k, v, encoding, sliding_window=window)[0, :, positions - 19]
    assert oracle.relative_error(logits.softmax(-1) @ v[0].repeat_interleave(2, 0), truth) < 1e-5


def test_the_measured_picture_matches_transformers_own_attention_weights():
    folder, length = random_model(Path("model"), "llama"), 128
    model = load_model(folder, torch.device("cpu"), torch.float32)
    samples = default_samples(model, length, 1)
    ours = (
        measured.measure(model, model.model.published.encoding(length), samples)
        .set_index(["layer", "quantity", "x"])
        .value
    )
    theirs, ids = plain_transformers(folder, {}), torch.from_numpy(samples[0].tokens)
    theirs.set_attn_implementation("eager")
    with torch.no_grad():
        output = theirs(ids[None], output_attentions=True)
    losses = torch.nn.functional.cross_entropy(output.logits[0, :-1], ids[1:], reduction="none")
    assert ours[0, "loss", 42] == pytest.approx(losses[39:43].mean().item(), rel=1e-4)  # Positions 40 to 43.
    for layer, (weights,) in enumerate(output.attentions, 1):
        assert ours[layer, "entropy", 42] == pytest.approx(
            torch.special.entr(weights[:, 40:44]).sum(-1).mean().item(), rel=1e-4
        )
        octave = torch.stack([weights[:, p, p - 15 : p - 7] for p in range(112, 127)])  # Distances 8 to 15.
        own = torch.stack([weights[:, p, p, None] for p in range(112, 127)])
        assert ours[layer, "mass", 8] == pytest.approx(octave.sum(-1).mean().item(), rel=1e-4)
        assert ours[layer, "logit", 8] == pytest.approx((octave / own).log().mean().item(), abs=1e-3)
        assert sum(x for (n, name, _), x in ours.items() if (n, name) == (layer, "mass")) == pytest.approx(1)


def test_decay_with_a_model_draws_every_method(cli):
    status, text, _ = cli("decay", "--model", "bundled", "--trained-length", 128, "--samples", 1, "--out", "d")
    assert status == 0 and "late entropy" in text and Path("d/attention.png").exists()
    assert set(pd.read_csv("d/attention.csv").setting) == {"none", "ntk", "yarn"}
