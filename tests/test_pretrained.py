"""Small random models of each architecture, against plain Transformers."""

import json
import sys

import pytest
import torch
from helpers import (
    ARCHITECTURES,
    default_samples,
    load_model,
    plain_transformers,
    random_model,
    transformers_perplexity,
    value,
)
from tokenizers import Tokenizer, processors

import ropebench
from ropebench import Placement, UsageError
from ropebench.rope.settings import parse_setting

CPU = torch.device("cpu")
TOKENS = torch.randint(2048, (1, 200), generator=torch.Generator().manual_seed(0))
LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 64}


def logits(model, method, factor="auto"):
    placement = Placement(parse_setting(method, None, factor).encoding(model.model, 200), 200, CPU)
    return model.network.logits(model.network(TOKENS, 50, placement, "auto", ()))


def assert_same_logits(ours, theirs):
    torch.testing.assert_close(ours, theirs(TOKENS).logits[:, -50:], atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_the_sweep_and_its_exports_agree_with_transformers(tmp_path, model_type):
    folder = random_model(tmp_path / "model", model_type)
    model = load_model(folder, CPU, torch.float32)
    assert_same_logits(logits(model, "none"), plain_transformers(folder, {}))
    methods = ["linear", "ntk", "dynamic-ntk", "ntk-by-parts", "llama3", "yarn", "yarn-band", "mrrope"]
    summary = ropebench.sweep(
        model=folder, methods=methods, lengths=200, samples=1, tasks="text", device="cpu", out="run"
    )
    assert len({value(summary, method, 200) for method in ("none", "linear", "ntk", "yarn")}) == 4
    if model_type == "phi3":  # Transformers gives it no dynamic type.
        methods.remove("dynamic-ntk")
    for method in ("none", *methods):
        overrides = json.loads(ropebench.export("run", 200, "transformers", method=method).text)
        expected = transformers_perplexity(folder, overrides, default_samples(model, 200, 1), 200, 32)
        assert value(summary, method, 200) == pytest.approx(expected, rel=2e-5), method


def test_phimoes_longrope_is_what_transformers_runs(tmp_path):
    tables = {"short_factor": [1.5] * 8, "long_factor": [4.0] * 8, "short_mscale": 1.1, "long_mscale": 1.3}
    parameters = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 64, **tables}
    folder = random_model(
        tmp_path, "phimoe", rope_parameters=parameters, max_position_embeddings=256, num_local_experts=4
    )
    assert_same_logits(logits(load_model(folder, CPU, torch.float32), "none"), plain_transformers(folder, {}))
    assert "never with long_factor" in " ".join(ropebench.explain(folder)[0]["warnings"])


def test_a_method_leaves_no_trace(tmp_path):
    model = load_model(random_model(tmp_path, "llama"), CPU, torch.float32)
    before, scaled, after = logits(model, "none"), logits(model, "linear", 4), logits(model, "none")
    assert torch.equal(before, after) and not torch.allclose(before, scaled, atol=0.1)


@pytest.mark.parametrize("nested", [False, True])
def test_sliding_layers_keep_their_own_table(tmp_path, nested):
    folder = random_model(tmp_path, "gemma3_text")
    if nested:
        import transformers

        vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        text = transformers.AutoConfig.from_pretrained(folder).to_dict()
        config = transformers.Gemma3Config(text_config=text, vision_config=vision, initializer_range=0.2)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    ropebench.sweep(
        model=folder, methods="linear", factors=4, lengths=200, samples=1, tasks="text", device="cpu", out="run"
    )
    overrides = json.loads(ropebench.export("run", 200, "transformers", method="linear").text)
    assert (overrides["text_config"] if nested else overrides)["rope_parameters"] == {
        "full_attention": {"rope_type": "linear", "rope_theta": 1e6, "factor": 4},
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    }
    assert_same_logits(
        logits(load_model(folder, CPU, torch.float32), "linear", 4), plain_transformers(folder, overrides)
    )


def test_shipped_scaling_is_the_control_and_a_method_replaces_it(tmp_path, cli):
    folder = random_model(tmp_path / "model", "llama", rope_parameters=dict(LLAMA3), max_position_embeddings=512)
    model = load_model(folder, CPU, torch.float32)
    assert_same_logits(logits(model, "none"), plain_transformers(folder, {}))
    linear = {"rope_parameters": {"rope_type": "linear", "rope_theta": 5e5, "factor": 2.0}}
    assert_same_logits(logits(model, "linear", 2), plain_transformers(folder, linear))
    _, _, messages = cli("sweep", "--model", folder, "--lengths", 128, "--tasks", "text", "--samples", 1)
    assert "trained length 64" in messages and "ships with llama3" in messages


def test_partial_rotation_and_a_bos_are_found(tmp_path):
    folder = random_model(tmp_path, "phi3", hidden_size=512)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing("Ā $A", special_tokens=[("Ā", 188)])
    tokenizer.save(str(folder / "tokenizer.json"))
    model = load_model(folder, CPU, torch.float32)
    assert (model.model.geometry.rotary_dim, model.model.bos) == (96, 188)
    assert 188 not in model.model.encode("text") and 188 not in model.model.ordinary_tokens


@pytest.mark.parametrize(
    ("model_type", "fields", "message"),
    [
        ("gpt2", {}, "has no RoPE"),
        ("granitemoehybrid", {"layer_types": ["full_attention"] * 2}, "has no RoPE"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "attend to later ones"),
    ],
)
def test_what_cannot_be_reproduced_is_refused(tmp_path, model_type, fields, message):
    with pytest.raises(UsageError, match=message):
        load_model(random_model(tmp_path, model_type, **fields), CPU, torch.float32)


def test_pickles_and_a_models_own_code_are_never_run(tmp_path):
    folder = random_model(tmp_path, "llama")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(UsageError, match="Pickled weights are never loaded"):
        load_model(folder, CPU, torch.float32)
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "own", "auto_map": {"AutoConfig": "a.B"}}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(UsageError, match="own code is never run"):
        load_model(folder, CPU, torch.float32)


def test_a_missing_model_and_a_missing_extra(tmp_path, monkeypatch):
    folder = random_model(tmp_path, "llama")
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *args, **_: open("absent"))  # noqa: PTH123, SIM115
    with pytest.raises(UsageError, match="not a local path, and could not be fetched"):
        load_model("owner/absent", CPU, torch.float32)
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(UsageError, match=r"pip install '\.\[hf\]'"):
        load_model(folder, CPU, torch.float32)
