import copy
import json
import math

import pytest
from helpers import write_json

import ropebench
from ropebench import UsageError

LLAMA = {"model_type": "llama", "hidden_size": 4096, "num_attention_heads": 32, "max_position_embeddings": 4096}
YARN = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 4096}
LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 8192}
PHI = LLAMA | {"model_type": "phi3", "max_position_embeddings": 131072, "original_max_position_embeddings": 4096}
PHI |= {
    "partial_rotary_factor": 0.75,
    "rope_scaling": {"type": "longrope", "short_factor": [1] * 48, "long_factor": [7] * 48},
}


@pytest.fixture
def explain(tmp_path):
    return lambda config, length=None: ropebench.explain(write_json(tmp_path / "config.json", config), length)


@pytest.mark.parametrize("length", [4096, 9000])
@pytest.mark.parametrize(
    "config",
    [
        LLAMA | {"rope_scaling": {"type": "linear", "factor": 4}},
        LLAMA | {"rope_scaling": {"type": "dynamic", "factor": 2.0}, "rope_theta": 1e6},
        LLAMA | {"rope_scaling": YARN | {"truncate": False, "beta_fast": 16}},
        LLAMA | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.5, "rope_theta": 5e4}},
        LLAMA | {"rope_scaling": LLAMA3, "max_position_embeddings": 131072, "head_dim": 64},
        LLAMA | {"rope_parameters": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}},
        PHI,
    ],
)
def test_it_agrees_with_transformers(explain, config, length):
    from transformers import AutoConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    theirs = AutoConfig.for_model(**copy.deepcopy(config))
    frequencies, factor = ROPE_INIT_FUNCTIONS[theirs.rope_parameters["rope_type"]](theirs, seq_len=length)
    (layer,) = explain(config, length)
    assert layer["layer_type"] is None
    assert layer["frequencies"] == pytest.approx(frequencies.tolist(), rel=1e-5)
    assert layer["attention_factor"] == pytest.approx(factor)


def test_the_stated_factor_and_head_size_win_over_derived_ones(explain):
    config = LLAMA | {"rope_scaling": LLAMA3, "max_position_embeddings": 131072, "head_dim": 64, "rope_theta": 5e5}
    (layer,) = explain(config)
    assert (layer["factor"], layer["rotary_dim"], layer["trained_length"]) == (32, 64, 8192)
    assert layer["frequencies"][31] == pytest.approx(9.418307e-8)
    assert layer["warnings"] == []


def test_deepseeks_two_multipliers_are_kept_apart(explain):
    scaling = YARN | {"factor": 40, "mscale": 0.707, "mscale_all_dim": 0.707}
    (layer,) = explain(LLAMA | {"model_type": "deepseek_v2", "qk_rope_head_dim": 64, "rope_scaling": scaling})
    assert [layer[key] for key in ("rotary_dim", "attention_factor", "softmax_multiplier")] == pytest.approx(
        [64, 1, 1.589626]
    )


def test_old_spellings(explain):
    (layer,) = explain(PHI | {"rope_scaling": PHI["rope_scaling"] | {"type": "su"}})
    assert (layer["method"], layer["rotary_dim"]) == ("longrope", 96)
    assert layer["attention_factor"] == pytest.approx(math.sqrt(17 / 12))
    (layer,) = explain(LLAMA | {"model_type": "gpt_neox", "rotary_pct": 0.25, "rotary_emb_base": 5000})
    assert (layer["method"], layer["rotary_dim"], layer["base"]) == ("none", 32, 5000)


def test_each_kind_of_layer_has_its_own_table(explain):
    text = LLAMA | {
        "model_type": "gemma3_text",
        "rope_scaling": {"rope_type": "linear", "factor": 8},
        "rope_theta": 1e6,
    }
    layers = explain({"model_type": "gemma3", "text_config": text})
    found = [(layer["layer_type"], layer["method"], layer["base"], layer["frequencies"][0]) for layer in layers]
    assert found == [("full_attention", "linear", 1e6, 1 / 8), ("sliding_attention", "none", 1e4, 1)]


@pytest.mark.parametrize(
    ("change", "warning"),
    [
        ({"rope_scaling": {"factor": 4}}, "scaling is off"),
        ({"rope_scaling": YARN}, "servers stop there"),
        ({"rope_parameters": YARN}, "no rope_theta"),
        ({"rope_scaling": YARN | {"attn_factor": 2}}, "ignores attn_factor"),
        ({"rope_scaling": {"type": "yarn", "factor": 4}}, "no original_max_position_embeddings"),
        ({"rope_scaling": YARN | {"type": "dynamic"}, "max_position_embeddings": 16384}, "off past the trained length"),
        ({"rope_theta": 5e5, "rope_parameters": {"rope_theta": 1e4}}, "is ignored"),
        ({"model_type": "own", "rope_theta": 1e6}, "does not know"),
        ({"dual_chunk_attention_config": {"chunk_size": 1024}}, "neither Transformers, vLLM"),
        ({"model_type": "qwen3_5", "text_config": {"head_dim": 64}, "rope_scaling": YARN}, "inside text_config"),
    ],
)
def test_what_looks_mistaken(explain, change, warning):
    assert warning in " ".join(explain(LLAMA | change)[0]["warnings"])


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (
            LLAMA | {"rope_scaling": {"type": "linear", "rope_type": "yarn", "factor": 2}},
            "type is 'linear' but rope_type",
        ),
        (LLAMA | {"rope_scaling": {"type": "ntk", "factor": 2}}, "'ntk' is none of"),
        (LLAMA | {"rope_theta": 1}, "above 1"),
        ({"model_type": "gpt2"}, "no RoPE"),
        ({}, "no RoPE"),
        ({"model_type": "chatglm", "rope_ratio": 500, "seq_length": 131072}, "what rope_ratio mean"),
    ],
)
def test_bad_configs(explain, config, message):
    with pytest.raises(UsageError, match=message):
        explain(config)


def test_a_ramp_of_no_width_and_layers_with_no_positions(explain):
    scaling = LLAMA3 | {"factor": 16.0, "high_freq_factor": 1.0}
    (layer,) = explain(
        LLAMA | {"model_type": "llama4_text", "num_hidden_layers": 8, "rope_theta": 5e5, "rope_scaling": scaling}
    )
    assert layer["frequencies"][-1] == pytest.approx(1.5345e-7, rel=1e-4)
    assert layer["layers_without_positions"] == [3, 7]


def test_hunyuans_alpha_raises_the_base(explain):
    scaling = {"type": "dynamic", "alpha": 1000.0, "factor": 1.0}
    (layer,) = explain(
        LLAMA | {"model_type": "hunyuan_v1_dense", "head_dim": 128, "rope_theta": 1e4, "rope_scaling": scaling}
    )
    assert (layer["base"], layer["frequencies"][-1]) == pytest.approx((1e4 * 1000 ** (128 / 126), 1.1548e-7), rel=1e-4)
    assert layer["warnings"] == []


def test_both_of_deepseek_v4s_bases_are_in_use(explain):
    config = {"model_type": "deepseek_v4", "rope_theta": 1e4, "compress_rope_theta": 1.6e5, "rope_scaling": YARN}
    layers = explain(config | {"max_position_embeddings": 16384})
    assert [(layer["base"], layer["warnings"]) for layer in layers] == [(1.6e5, []), (1e4, [])]


def test_the_table_is_the_rotary_modules_where_the_config_says_otherwise(explain):
    assert explain(LLAMA | {"partial_rotary_factor": 0.5})[0]["rotary_dim"] == 128  # Llama's code does not read it.
    assert explain({"model_type": "gptj", "rotary_dim": 64})[0]["frequencies"][1] == pytest.approx(1e4 ** (-1 / 32))
    limit = [0.0, {"__float__": "Infinity"}]
    assert explain({"model_type": "granitemoehybrid", "position_embedding_type": "rope", "time_step_limit": limit})


@pytest.mark.parametrize(
    ("change", "trained", "in_doubt"),
    [
        ({"model_type": "qwen3", "max_position_embeddings": 40960}, 32768, False),
        ({"rope_scaling": {"type": "linear", "factor": 4}, "max_position_embeddings": 16384}, 4096, True),
        ({"rope_scaling": {"type": "linear", "factor": 4}}, 4096, False),
    ],
)
def test_a_configs_length_is_not_always_the_trained_one(explain, change, trained, in_doubt):
    (layer,) = explain(LLAMA | change)
    assert (layer["trained_length"], "--trained-length" in " ".join(layer["warnings"])) == (trained, in_doubt)


def test_the_command(cli, tmp_path):
    (tmp_path / "c.json").write_text(json.dumps(LLAMA), "utf-16")
    _, words, _ = cli("explain", "c.json", "--length", "8k")
    assert "Scaling is off" in words and "Pairs 46 to 63 never" in words and "8,192 tokens is beyond" in words
    (layer,) = json.loads(cli("explain", "bundled", "--json")[1])
    assert list(layer)[:7] == [
        "layer_type",
        "method",
        "rotary_dim",
        "base",
        "trained_length",
        "attention_factor",
        "frequencies",
    ]
