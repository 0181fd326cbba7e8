"""Position maps of several bands, and encodings that differ by pair, head and layer."""

import json
import math
import re
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import oracle
import pytest
import torch
from helpers import ROOT
from hypothesis import given
from hypothesis import strategies as st
from oracle import DEVICE, KERNELS, randn, relative_error

import ropebench
from ropebench import (
    Encoding,
    Geometry,
    KVCache,
    Placement,
    RotaryEmbedding,
    UsageError,
    alibi,
    attention,
    parse_method,
)
from ropebench.kernels import dispatch, inputs
from ropebench.kernels.attention_pytorch import sampled_logits
from ropebench.rope import decay
from ropebench.rope.catalog import METHODS
from ropebench.rope.encoding import Band, PositionMap

pytestmark = pytest.mark.kernels
TRAINED, PAIRS = 64, 16
GEOMETRY = Geometry(2 * PAIRS, 100.0, TRAINED)
CHOSEN = [[[0, 3, 9], [1, 2, 15], [], [5]], [list(range(PAIRS))] * 2 + [[7, 8]] * 2]


def by_distance(q, k, v, distance, magnitude=1.0):
    """Dense float64 attention, given the distance (heads, queries, keys, pairs) by which each pair is turned."""
    group = q.shape[1] // k.shape[1]
    q, k = (torch.complex(*x[0].double().chunk(2, -1)) for x in (q, k.repeat_interleave(group, 1)))
    turn = torch.exp(1j * distance.to(DEVICE) * oracle.frequencies(2 * PAIRS, 100.0).to(DEVICE))
    logits = (q[:, :, None] * k.conj()[:, None] * turn).real.sum(-1) * magnitude**2 / math.sqrt(2 * PAIRS)
    future = torch.ones_like(logits, dtype=torch.bool).triu(1)
    return logits.masked_fill(future, -math.inf).softmax(-1) @ v.double().repeat_interleave(group, 1)


def dca(p, j, n, chunk=48, local=4):
    c = chunk - local
    before = torch.where(p // c - j // c == 1, (p % c + c).clamp(max=chunk), min(2 * c - 1, chunk))
    return torch.where(p // c == j // c, p % c, before) - j % c


def lampe(p, j, n, m=48, s1=4, s2=1):
    middle = ((m - s1 - s2) * p + (n - m) * s1) // (n - s1 - s2) - (m - s1 - s2) * j // (n - s1 - s2)
    return torch.where(p - j <= s1, p - j, torch.where(p - j < n - s2, middle, m - n + p - j))


def dpe(p, j, n, groups=(2, 8, 2, 8, 32, 32, 32, 4), window=8, chosen=(range(PAIRS),)):
    sizes = [[groups[pair * len(groups) // PAIRS] if pair in head else 1 for pair in range(PAIRS)] for head in chosen]
    g = torch.tensor(sizes)[:, None, None]
    return torch.where(p - j < window, p - j, p // g - j // g + window - window // g)


def distances(rule, n, **options):
    tokens = torch.arange(n)
    return rule(tokens[:, None, None], tokens[:, None], n, **options)


def tensors(n, heads=2):
    return [randn(1, count, n, 2 * PAIRS, seed=seed) for seed, count in enumerate((heads, heads // 2, heads // 2))]


CASES = {
    "dca": (dca, {}, 1),
    "dca:chunk=64:local=2:temperature=true": (dca, {"chunk": 64, "local": 2}, 1 + 0.1 * math.log(150 / 64)),
    "lampe:tail=20": (lampe, {"s2": 20}, 1.0693147),
    "dpe:groups=2+8+2+8+32+32+32+4": (dpe, {}, 1),
}


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("method", CASES)
def test_methods_match_their_definitions_with_padding_and_a_cache(kernel, method):
    (rule, options, magnitude), real = CASES[method], tensors(150)
    truth = by_distance(*real, distances(rule, 150, **options), magnitude)
    placement, cache = Placement(parse_method(method).encode(GEOMETRY, 150), 157, DEVICE, (7,)), KVCache(157)
    steps = zip(*(torch.cat((x[:, :, :7], x), 2).split([140, 1, 15, 1], 2) for x in real), strict=True)
    got = torch.cat([attention(*step, placement, kernel=kernel, cache=cache) for step in steps], 2)
    assert relative_error(got[:, :, 7:], truth) < 5e-6


@given(st.integers(2, 130), st.integers(3, 40), st.floats(0, 0.99), st.sampled_from(["dca", "lampe", "dpe"]))
def test_any_options_and_their_gradients(n, size, share, name):
    part = 1 + int(share * (size - 2))
    text, rule, options = {
        "dca": (f"chunk={size}:local={part}", dca, {"chunk": size, "local": part}),
        "lampe": (
            f"span={size + 3}:head={part}:tail=3:attention_factor=1",
            lampe,
            {"m": size + 3, "s1": part, "s2": 3},
        ),
        "dpe": (f"window={size}:groups={part}+1+49", dpe, {"window": size, "groups": (part, 1, 49)}),
    }[name]
    if name == "lampe" and n <= size + 3:
        rule, options = (lambda p, j, n: p - j), {}
    leaves = [x.double().requires_grad_() for x in tensors(n)]
    got = attention(*leaves, parse_method(f"{name}:{text}").encode(GEOMETRY, n))
    truth = by_distance(*leaves, distances(rule, n, **options))
    torch.testing.assert_close(*([out, *torch.autograd.grad(out.square().sum(), leaves)] for out in (got, truth)))


def test_defaults_keep_distances_within_what_the_papers_say():
    n = 16 * TRAINED
    apart = {
        name: decay._angles(encoding := parse_method(name).encode(GEOMETRY, n), np.arange(float(n)))
        / encoding.frequencies
        for name in ("dca", "lampe", "dpe")
    }
    assert (apart["dca"].max(), apart["lampe"].max()) == pytest.approx((48, 47))
    # The middle band is within a token of LaMPE's formula for the distance.
    assert np.abs(apart["lampe"][5:-1, 0] - (4 + (np.arange(5, n - 1) - 4) * 43 / (n - 5))).max() < 1
    # The authors' group sizes for Llama 3 8B at 16 times its trained length.
    assert apart["dpe"] == pytest.approx(distances(dpe, n)[0, :, 0].numpy())
    assert all(parse_method(name).encode(GEOMETRY, 48).is_table for name in apart)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("layer", [0, 1])
def test_dpe_acts_on_each_heads_own_pairs(kernel, layer):
    Path("pairs.json").write_text(json.dumps({"pairs": CHOSEN}))
    encoding = parse_method("dpe:groups=2+8+2+8+32+32+32+4:file=pairs.json").encode(GEOMETRY, 60)
    whole, cache = tensors(60, heads=4), KVCache(60)
    placement, steps = (
        Placement(encoding, 60, DEVICE).for_layer(layer),
        zip(*(x.split(59, 2) for x in whole), strict=True),
    )
    got = torch.cat([attention(*step, placement, kernel=kernel, cache=cache) for step in steps], 2)
    assert relative_error(got, by_distance(*whole, distances(dpe, 60, chosen=CHOSEN[layer]))) < 5e-6


def mixed():
    methods = [parse_method(name).encode(GEOMETRY, 100) for name in ("yarn", "rerope")]
    return [*methods, Encoding((), slopes=(0.1,)), Encoding((0.5,), softmax_multiplier=2)]


def test_heads_may_have_any_encodings_and_inherit_logn():
    (q, k, v), sinks = tensors(100, heads=4), randn(4)
    encoding = replace(Encoding.by_layer([alibi(4), Encoding.by_head(mixed())]), logn_length=20)
    placement = Placement(encoding, 100, DEVICE).for_layer(1)
    got = attention(q, k, v, placement, sinks=sinks)
    for head, own in enumerate(mixed()):
        alone, scale = (q[:, [head]], k[:, [head // 2]], v[:, [head // 2]]), own.softmax_multiplier / math.sqrt(32)
        truth = oracle.attention(*alone, replace(own, logn_length=20), scale=scale, sinks=sinks[[head]])
        assert relative_error(got[:, [head]], truth) < 5e-6
    ((logits, _),) = sampled_logits(inputs.AttentionInputs(q, k, v, placement, 32**-0.5), rows := torch.tensor([3, 99]))
    torch.testing.assert_close(
        logits.softmax(-1) @ v[0].repeat_interleave(2, 0), attention(q, k, v, placement)[0, :, rows]
    )


def test_only_so_many_tables_are_kept(monkeypatch):
    monkeypatch.setattr(inputs, "KEPT_TOKENS", 300)
    placement = Placement(Encoding.by_layer(Encoding((n,)) for n in range(9)), 100, DEVICE)
    assert sum(placement.for_layer(n) is placement.for_layer(n) for n in range(9)) == 3


def test_encodings_read_back_and_old_ones_are_written_as_before():
    assert json.dumps(parse_method("rerope").encode(Geometry(2, 1e4, 8), 9).as_dict()) == (
        '{"frequencies": [1.0], "attention_factor": 1.0, "logn_length": null, '
        '"far": {"window": 4, "group": 1, "rate": 0.0, "query_offset": 4.0}, "slopes": null}'
    )
    banded = [parse_method(name).encode(GEOMETRY, 200) for name in ("dca", "lampe", "dpe")]
    for encoding in (*banded, Encoding.by_head(mixed()), Encoding.by_layer([*banded, Encoding.by_head(mixed())])):
        assert not encoding.is_table
        assert Encoding.from_dict(json.loads(json.dumps(encoding.as_dict()))) == encoding
    assert Encoding.by_layer([Encoding.by_head([mixed()[0]] * 4)] * 2) == mixed()[0]
    slowed = Encoding.by_layer([Encoding((1,)), Encoding.by_head([Encoding((2,)), Encoding((4,))])]).slowed(
        np.array([0.5])
    )
    assert slowed.layers[1].heads[1].frequencies == (2,)


def test_mistakes_get_a_message():
    (q, k, v), two = tensors(8), [Encoding((1,)), Encoding((2,))]
    Path("pairs.json").write_text('{"pairs": [[[16]]]}')
    for mistake, message in [
        (lambda: Encoding(np.ones((2, 2))), "frequencies has the wrong shape"),
        (lambda: Encoding(0.5), "frequencies has the wrong shape"),
        (lambda: Encoding((1,), np.ones(2)), "attention_factor has the wrong shape"),
        (lambda: Encoding((1,), bands=(Band(5), Band(5))), "each beyond the one before"),
        (lambda: Encoding((1,), bands=(Band(5, PositionMap((1, 2))),)), "each of 1 pairs"),
        (lambda: Encoding.by_head([(1.0,), (2.0,)]), "one Encoding for each"),
        (lambda: Encoding.by_head([Encoding.by_layer(two)]), "inside by_layer"),
        (lambda: attention(q, k, v, Encoding.by_layer(two)), "for_layer"),
        (lambda: attention(q, k, v, Encoding.by_head(2 * two)), "has 4 heads"),
        (lambda: Placement(Encoding.by_layer(two), 8, DEVICE).for_layer(2), "has 2 layers"),
        (lambda: RotaryEmbedding(32, 1e4, 64, "dca")(torch.arange(200)), "more than a table"),
        (lambda: parse_method("dpe:groups=2+x"), "dpe:groups"),
        (lambda: parse_method("dpe:file=pairs.json").encode(GEOMETRY, 200), "from 0 to 15"),
        (lambda: parse_method("dca:local=48").encode(GEOMETRY, 200), "must be above local"),
        (lambda: parse_method("lampe:span=5").encode(GEOMETRY, 200), "must be above head"),
    ]:
        with pytest.raises(UsageError, match=message):
            mistake()


@pytest.mark.parametrize("page", ["kernels.md", "methods.md"])
def test_the_manuals_examples_run(page):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    with patch.dict(METHODS):
        exec(example, names := {"__name__": __name__})
        if page == "methods.md":
            scores = ropebench.sweep(
                methods="local-heads,local-heads:share=1,rerope,yarn",
                tasks="text",
                lengths="512",
                trained_length=256,
                samples=2,
            )
            perplexity = scores.query("length == 512 and metric == 'perplexity'").set_index("method").value
            assert "local-heads" in set(names["results"].setting)
            assert perplexity["local-heads:share=1"] == pytest.approx(perplexity["rerope"], rel=1e-5)
            assert len({round(perplexity[name], 3) for name in ("local-heads", "rerope", "yarn")}) == 3


def test_each_layer_of_a_model_takes_its_own_encoding():
    def scale(self, geometry, factor, length):
        return Encoding.by_layer(Encoding(geometry.frequencies, 1 + layer) for layer in range(geometry.layers))

    seen = []
    with patch.dict(METHODS), dispatch.observing(lambda call: seen.append(call.placement.encoding.attention_factor)):
        ropebench.register("deeper")(type("Deeper", (ropebench.Method,), {"scale": scale}))
        ropebench.generate("Some words", method="deeper", new_tokens=1)
    assert seen[-4:] == [1, 2, 3, 4]
