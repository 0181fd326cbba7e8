"""Each engine's line for each family, against what the engines' source does with it."""

import json
import math
import shlex

import gguf
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ropebench.engines.architectures import GGUF
from ropebench.engines.formats import forms_for, runs_checkpoint, written
from ropebench.engines.llama_cpp import gguf_changes
from ropebench.evaluation.plan import plan_cell
from ropebench.models.model import Model
from ropebench.results.model_config import ModelConfig
from ropebench.results.records import ModelInfo
from ropebench.rope.config import RopeConfig
from ropebench.rope.settings import parse_setting

PLAIN = {"rope_type": "default", "rope_theta": 1e4}
LAYERED = {"layer_type": "full_attention"}
LLAMA3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
TWO_TABLES = {"rope_type": "longrope", "short_factor": [1] * 8, "long_factor": [3] * 8}


def measured(model_type, method, *, factor="auto", length=4096, ships=None, layer_type=None, **fields):
    """The records of a model that was trained at 1k."""
    parameters = PLAIN | (ships | {"original_max_position_embeddings": 1024} if ships else {})
    rope = RopeConfig(parameters, 16, 1024, 8192 if ships else 1024, layer_type)
    stated = {layer_type: parameters, "sliding_attention": PLAIN} if layer_type else parameters
    config = ModelConfig(
        model_type, rope.claimed_length, False, "half", num_hidden_layers=2, rope_parameters=stated, **fields
    )
    model = Model("m", "org/name", rope.geometry, rope, None, config, "")
    cell = plan_cell(model, parse_setting(method, None, factor), length, 1024)
    return ModelInfo("org/name", "", rope.geometry, 1024, rope, config, []), cell


def lines(*names, **options):
    return written(*measured(*names, **options))


def overrides(line):
    return json.loads(shlex.split(line)[-3])


@pytest.mark.parametrize(
    "model_type", ["mixtral", "phi", "gemma", "olmo", "stablelm", "starcoder2", "granitemoe", "persimmon", "dbrx"]
)
def test_sglang_gets_only_a_base_where_it_drops_scaling(model_type):
    assert [method for method in ("ntk", "linear", "yarn", "mrrope") if "sglang" in lines(model_type, method)] == [
        "ntk"
    ]
    assert "sglang" not in lines(model_type, "none", ships={"rope_type": "linear", "factor": 8})


def test_no_position_reaches_the_original_length_of_sglangs_longrope():
    line = lines("phi3", "mrrope", original_max_position_embeddings=1024)["sglang"]
    fields, context = overrides(line), int(line.split()[-1])
    parameters = fields["rope_parameters"]
    assert parameters["original_max_position_embeddings"] == fields["original_max_position_embeddings"] == context
    assert parameters["short_factor"] == parameters["long_factor"] and parameters["short_mscale"] > 1


@pytest.mark.parametrize(
    ("model_type", "prefix"),
    [
        *[("mixtral", "llama"), ("qwen2_moe", "qwen2moe"), ("qwen3_moe", "qwen3moe"), ("phi", "phi2")],
        *[("cohere", "command-r"), ("olmo3", "olmo2"), ("glm", "chatglm"), ("glm4_moe", "glm4moe")],
        *[("ernie4_5_moe", "ernie4_5-moe"), ("hunyuan_v1_dense", "hunyuan-dense")],
    ],
)
def test_llama_cpp_gets_the_prefix_of_its_own_files(model_type, prefix):
    assert lines(model_type, "yarn")["llama.cpp"].endswith(f"--override-kv {prefix}.context_length=int:4352")


def test_the_gguf_package_knows_each_architecture_and_its_tables():
    known = {name: architecture for architecture, name in gguf.MODEL_ARCH_NAMES.items()}
    tensors = {f"{name}.weight" for name in gguf.TENSOR_NAMES.values()}
    assert all(each.name in known and tensors >= set(each.tables) for each in GGUF.values())


def test_an_architecture_that_was_not_checked_gets_transformers_alone():
    assert list(lines("gpt_oss", "yarn")) == list(lines("something_new", "none")) == ["transformers"]
    assert list(lines("llama", "yarn", format="peft")) == ["transformers", "llama.cpp"]


def test_ministral_keeps_its_attention_factor():
    assert "mistral3.rope.scaling.yarn_log_multiplier=float:0" in lines("ministral3", "yarn")["llama.cpp"]


def test_what_would_reach_the_sliding_layers_is_refused():
    assert set(lines("olmo3", "ntk", **LAYERED)) == {"transformers", "vllm"}
    assert "llama.cpp" in lines("olmo3", "yarn", **LAYERED) and "llama.cpp" in lines("gemma3_text", "yarn", **LAYERED)
    assert "llama.cpp" not in lines("gemma3_text", "yarn:attention_factor=1.5", **LAYERED)


def test_every_key_that_limits_the_length_is_raised():
    for engine in ("vllm", "sglang"):
        fields = overrides(lines("llama", "ntk", length_keys={"max_seq_len": 1024, "seq_length": 10**6})[engine])
        assert (fields["max_seq_len"], fields["seq_length"]) == (4352, 10**6)


def test_there_is_room_for_a_prompt_of_the_measured_length_where_the_table_allows():
    assert [lines("llama", "linear")[engine].split()[-1] for engine in ("vllm", "sglang")] == ["4352", "4352"]
    assert lines("llama", "yarn")["vllm"].endswith("--max-model-len 4096")  # Its table ends there.
    assert lines("llama", "yarn", factor=8)["vllm"].endswith("--max-model-len 4352")
    within = lines("phi3", "none", length=1024, ships=TWO_TABLES)  # One token more would switch the table.
    assert within["vllm"].endswith(" 1024") and "-c 1024 " in within["llama.cpp"]


def test_llama_cpp_takes_another_attention_factor_as_a_multiplier():
    value = lines("qwen2", "yarn:attention_factor=1.5")["llama.cpp"].rpartition("attn_factor=float:")[2]
    assert float(value) * (1 + 0.1 * math.log(4)) == pytest.approx(1.5)


def test_a_revision_is_an_option_of_its_own():
    info, cell = measured("llama", "yarn", revision="v2")
    info.source += "@v2"
    assert written(info, cell)["vllm"].startswith("vllm serve org/name --revision v2 --hf-overrides")


def test_only_a_gguf_file_replaces_a_shipped_table_or_takes_a_new_one():
    def targets(*names, **options):
        return [to for to in ("llama.cpp", "gguf") if any(forms_for(to, *measured(*names, **options)))]

    assert targets("llama", "yarn", ships=LLAMA3) == targets("phi3", "mrrope") == ["gguf"]
    assert targets("llama", "none", ships=LLAMA3) == ["llama.cpp", "gguf"]
    assert targets("qwen2", "mrrope") == targets("llama", "dynamic-ntk") == []
    info, _ = measured("llama", "none", ships=TWO_TABLES | {"short_factor": [3] * 8})
    assert runs_checkpoint("llama.cpp", info.config, info.published)
    assert not runs_checkpoint("sglang", measured("mixtral", "none")[0].config, info.published)


@given(
    st.sampled_from(["none", "linear", "ntk", "yarn", "yarn:beta_fast=8", "yarn:truncate=false", "llama3", "mrrope"]),
    st.floats(1, 64),
    st.sampled_from(["llama", "phi3", "ministral3"]),
)
def test_ggmls_formula_gives_the_measured_table_from_a_gguf_files_keys(method, factor, model_type):
    info, cell = measured(model_type, method, factor=factor)
    changes = gguf_changes(info, next(forms_for("gguf", info, cell)), 4096)
    keys, pairs = changes.keys, np.arange(8)
    base, scale, magnitude = (
        keys["rope.freq_base"],
        keys.get("rope.scaling.factor", 1),
        keys["rope.scaling.attn_factor"],
    )
    unscaled, kept = base ** (-pairs / 8) / next(iter(changes.tensors.values()), 1), 0
    if keys["rope.scaling.type"] == "yarn":
        turns = np.array([32, 1])
        low, high = 8 * np.log(keys["rope.scaling.original_context_length"] / (2 * np.pi * turns)) / np.log(base)
        kept = 1 - np.clip((pairs - np.floor(low)) / (np.ceil(high) - np.floor(low)), 0, 1)
        magnitude *= 1 + 0.1 * np.log(scale)
    assert unscaled * (kept + (1 - kept) / scale) == pytest.approx(cell.encoding.frequencies, rel=1e-8)
    assert magnitude == pytest.approx(cell.encoding.attention_factor)
