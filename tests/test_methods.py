import math
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from helpers import write_json
from hypothesis import given
from hypothesis import strategies as st

from ropebench import Geometry, RotaryEmbedding, UsageError, alibi, parse_method
from ropebench.rope import decay
from ropebench.rope.catalog import METHODS, format_method, format_options, parse_options
from ropebench.rope.encoding import FarPositions
from ropebench.rope.scaling import Yarn

USUAL = Geometry(128, 1e4, 4096)
TABLES = ["linear", "ntk", "dynamic-ntk", "ntk-by-parts", "llama3", "yarn", "yarn-band", "mrrope"]
geometries = st.builds(Geometry, st.sampled_from([16, 64, 128]), st.floats(1e3, 1e7), st.integers(256, 2**17))


def encode(method, geometry=USUAL, factor=None, length=4096):
    return parse_method(method).encode(geometry, length, factor)


def slowdown(method, geometry=USUAL, **options):
    return geometry.frequencies / encode(method, geometry, **options).frequencies


def base_of(encoding):
    return encoding.frequencies[1] ** -len(encoding.frequencies)


def test_frequencies():
    assert encode("none").frequencies[:5] == pytest.approx([1, 0.865964, 0.749894, 0.649382, 0.562341], abs=1e-6)


def test_ntk_bases():
    assert base_of(encode("ntk", factor=4)) == pytest.approx(40889.94, abs=0.01)
    dynamic = parse_method("dynamic-ntk")  # One object, longest input first: nothing may be remembered.
    bases = [base_of(dynamic.encode(USUAL, length, 2)) for length in (8192, 6144, 4096)]
    assert bases == pytest.approx([30527.74, 20221.26, 10000], abs=0.01)
    assert encode("dynamic-ntk", length=16384) == encode("ntk", factor=4)


def test_yarn_and_its_papers_equations_differ():
    assert slowdown("yarn", factor=8)[36] == pytest.approx(2.17, abs=0.005)
    assert slowdown("ntk-by-parts", factor=8)[36] == pytest.approx(4.99, abs=0.005)


@pytest.mark.parametrize(
    ("method", "geometry", "factor", "pair", "frequency"),
    [
        ("yarn", Geometry(128, 1e6, 32768), 4, 32, 6.029412e-4),
        ("yarn", Geometry(64, 1e4, 131072), 4, 31, 6.411161e-5),
        ("yarn:truncate=false", Geometry(64, 150000, 4096), 32, 17, 1.293187e-4),
        ("llama3", Geometry(64, 5e5, 8192), 32, 31, 9.418307e-8),
    ],
)
def test_known_frequencies(method, geometry, factor, pair, frequency):
    assert encode(method, geometry, factor).frequencies[pair] == pytest.approx(frequency, rel=1e-6)


def test_yarn_bounds_and_attention_factor():
    assert Yarn().bounds(Geometry(128, 1e6, 32768)) == (23, 40)
    assert Yarn().bounds(Geometry(64, 1e4, 131072)) == (22, 35)
    assert encode("yarn", factor=4).attention_factor == pytest.approx(1.138629, abs=1e-6)
    assert encode("yarn:attention_factor=1.5", factor=4).attention_factor == 1.5


def test_mrrope_and_yarn_band_follow_their_definitions():
    # YaRN's bounds are 20 and 46 here, so pair 30 is step 10 of 26.
    assert slowdown("mrrope", factor=8)[[20, 30, 46]] == pytest.approx([1, 8 ** (110 / 702), 8])
    wavelength, shortest = math.tau / USUAL.frequencies[44], 4096 / 8**0.1
    between = 1 / (1 - (wavelength - shortest) / (4096 - shortest) * 7 / 8)
    assert slowdown("yarn-band", factor=8)[[43, 44, 46]] == pytest.approx([1, between, 8])
    assert encode("yarn-band", factor=8).attention_factor == pytest.approx(math.sqrt(1.25))


@given(st.sampled_from(TABLES), geometries, st.floats(1, 512))
def test_tables_slow_the_slow_pairs_most_and_by_at_most_the_factor(method, geometry, ratio):
    length = round(ratio * geometry.trained_length)
    slowed = slowdown(method, geometry, length=length)
    assert (np.diff(slowed) > -1e-9).all()
    assert 1 - 1e-12 < slowed[0] <= slowed[-1] < length / geometry.trained_length + 1e-9


@given(st.sampled_from([*TABLES, "self-extend", "jet-long", "yarn:logn=true"]), geometries)
def test_within_the_trained_length_auto_changes_nothing(method, geometry):
    assert encode(method, geometry, length=geometry.trained_length) == encode("none", geometry)


@pytest.mark.parametrize(
    ("method", "length", "far"),
    [
        ("rerope", 8192, FarPositions(2048, 1, 0, 2048)),
        ("rerope", 2048, None),
        ("leaky-rerope", 8192, FarPositions(2048, 1, 1 / 16, 1920)),
        ("leaky-rerope", 67584, FarPositions(2048, 1, 1 / 32, 1984)),
        ("self-extend", 16384, FarPositions(1024, 9, 1, 1024 - 113)),  # 1024 + 15360 / 9 is exactly 2/3 of 4096.
        ("self-extend", 16385, FarPositions(1024, 10, 1, 1024 - 102)),
        ("jet-long", 8193, FarPositions(256, 3)),
    ],
)
def test_far_positions(method, length, far):
    assert encode(method, length=length).far == far


def test_alibi_slopes():
    assert alibi(8).slopes == tuple(2.0**-h for h in range(1, 9))
    assert alibi(6).slopes == (2**-2, 2**-4, 2**-6, 2**-8, 2**-1, 2**-3)


def test_longrope_switches_tables_and_derives_its_attention_factor(tmp_path):
    geometry, table = Geometry(4, 1e4, 4096), {"short_factor": [1, 1.5], "long_factor": [2, 8]}
    method = f"longrope:file={write_json(tmp_path / 'a:b.json', table)}"
    assert slowdown(method, geometry, length=4096) == pytest.approx([1, 1.5])
    assert slowdown(method, geometry, length=4097) == pytest.approx([2, 8])
    assert encode(method, geometry, 8).attention_factor == pytest.approx(math.sqrt(1.25))
    config = {"rope_scaling": table, "max_position_embeddings": 131072, "original_max_position_embeddings": 4096}
    method = f"longrope:file={write_json(tmp_path / 'config.json', config)}"
    assert encode(method, geometry).attention_factor == pytest.approx(math.sqrt(17 / 12))


@pytest.mark.parametrize(
    ("content", "message"),
    [({"long_factor": [1]}, "must list 64"), ({"long_factor": [0] * 64}, "positive"), ([1], "JSON object")],
)
def test_bad_longrope_files(tmp_path, content, message):
    with pytest.raises(UsageError, match=message):
        encode(f"longrope:file={write_json(tmp_path / 'table.json', content)}")


def test_decay_values():
    bound = decay.roformer_bound(encode("none"), np.array([0.0, 10, 100, 250]))
    assert bound == pytest.approx([32.5, 17.9541, 10.2273, 6.5482], abs=1e-4)
    assert decay.critical_dimension(USUAL) == 92


@pytest.mark.parametrize("distance", [1, 1000])
def test_only_correlated_scores_decay(distance):
    import oracle

    q, k = (oracle.randn(1, 20_000, 1, 128, seed=seed).double() for seed in (0, 1))
    turned = oracle.rotate(q, torch.tensor([distance]), USUAL.frequencies)
    independent, aligned = (turned * k).sum(-1), (turned * q).sum(-1)
    assert abs(independent.mean().item()) < 0.3
    assert independent.var().item() == pytest.approx(128, rel=0.05)
    expected = decay.aligned_score(encode("none"), np.array([float(distance)]))[0]
    assert aligned.mean().item() / 128 == pytest.approx(expected, abs=0.005)


def test_spelling():
    assert (
        format_method(parse_method(" YaRN : Beta-Fast = 16.0 : beta_slow=1: logn=TRUE"))
        == "yarn:logn=true:beta_fast=16"
    )
    assert all(format_method(parse_method(name)) == name for name in METHODS.keys() - {"longrope"})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("yran", "Did you mean 'yarn'"),
        ("yarn:betafast=2", "Did you mean 'beta_fast'"),
        ("yarn:beta_fast", "one value"),
        ("yarn:beta_fast=0.5", "must be above beta_slow"),
        ("yarn:beta_slow=nan", "finite"),
        ("rerope:window=0", "out of range"),
        ("self-extend:window=4000", "no room"),
        ("longrope", "needs the option file"),
    ],
)
def test_bad_methods(text, message):
    with pytest.raises(UsageError, match=message):
        encode(text, length=8192)


def test_rotary_embedding_survives_a_cast_and_keeps_no_state():
    cos, _ = RotaryEmbedding(128).to(torch.bfloat16)(torch.tensor([257, 2049, 4095, 1_048_575]))
    assert [cos[0, 0], cos[1, 0], cos[2, 1], cos[3, 1]] == pytest.approx(
        [0.819306, 0.776572, -0.742366, 0.121168], abs=1e-6
    )
    dynamic = RotaryEmbedding(128, 1e4, 4096, "dynamic-ntk", factor=2)
    for length, base in [(8192, 30527.74), (6144, 20221.26), (4096, 1e4)]:
        angle = dynamic.complex_table(torch.arange(length)[None])[0, 1, 63].angle()
        assert angle.item() == pytest.approx(base ** (-63 / 64), rel=1e-5)
    assert RotaryEmbedding(64, method="yarn", factor=4)(torch.arange(1))[0][0, 0].item() == pytest.approx(1.138629)
    with pytest.raises(UsageError, match="more than a table"):
        RotaryEmbedding(64, method="rerope")(torch.arange(4096))


@dataclass(frozen=True)
class Options:
    """The annotations are strings, as under `from __future__ import annotations`."""

    model: "object"
    flag: "bool" = False
    count: "None | int" = None  # noqa: RUF036
    skip: "int" = 0
    share: "float" = 0.0
    words: "str" = "a"


@given(
    st.booleans(),
    st.none() | st.integers(1, 9999),
    st.integers(0, 9),
    st.floats(0, 9),
    st.from_regex(r"\w[\w+/.]*", fullmatch=True),
)
def test_any_dataclass_has_options_that_read_back(flag, count, skip, share, words):
    options = Options(None, flag, count, skip, abs(share), words)
    parsed = Options(None, **parse_options(Options, "mine", format_options(options, {"model"})[1:], {"model"}))
    assert repr(parsed) == repr(options)


def test_zero_is_an_option_only_where_it_is_the_default():
    assert parse_options(Options, "mine", "skip=0:share=0.0", {"model"}) == {"skip": 0, "share": 0.0}
    for text, message in [("count=0", "out of range"), ("model=1", "Unknown option"), ("words=", "one value")]:
        with pytest.raises(UsageError, match=message):
            parse_options(Options, "mine", text, {"model"})
