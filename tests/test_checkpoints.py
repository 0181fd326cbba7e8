"""Checkpoints as people hold them. Each is measured whole, or refused with the true reason."""

import json
import re
import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import plain_transformers, random_model, write_books, write_json
from safetensors.torch import load_file, save_file

import ropebench
from ropebench import UsageError
from ropebench.data.held_out import split_corpus
from ropebench.data.sources import open_corpus
from ropebench.evaluation.prepare import DataOptions, prepare
from ropebench.models import hardware, precision
from ropebench.models.configs import BUNDLED
from ropebench.models.loading import ModelOptions, describe_model, find_models, open_model
from ropebench.models.model import fingerprint

TOKENS = np.random.default_rng(0).integers(2048, size=100)
COMMIT = "1" * 40


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return random_model(tmp_path_factory.mktemp("original"), "llama", num_key_value_heads=4)


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


def load(source, **options):
    return open_model(source, ModelOptions(device="cpu", **options))


def losses(backend):
    return backend.score(TOKENS, np.arange(1, 100), backend.model.published.encoding(100))[0].float()


@torch.no_grad()
def assert_same_losses(backend, plain, atol=1e-3):
    ids = torch.from_numpy(TOKENS)
    expected = F.cross_entropy(plain(ids[None, :-1]).logits[0], ids[1:], reduction="none")
    torch.testing.assert_close(losses(backend), expected, atol=atol, rtol=0)


def edit_config(folder, name="config.json", **fields):
    write_json(folder / name, json.loads((folder / name).read_text()) | fields)


def edit_weights(folder, change, name="model.safetensors"):
    save_file(change(load_file(folder / name)), folder / name, {"format": "pt"})


def add_lora(base, out):
    import peft

    torch.manual_seed(1)
    settings = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    tuned = peft.get_peft_model(plain_transformers(base, {}), settings).eval()
    tuned.save_pretrained(out)
    return tuned


@pytest.mark.parametrize("place", ["lora", "model"])
def test_an_adapter_is_applied_whether_apart_from_its_base_or_beside_it(folder, place):
    base = load(folder)
    tuned, backend = add_lora(folder, place), load(place)
    assert_same_losses(backend, tuned)
    assert (losses(backend) - losses(base)).abs().max() > 0.1 and backend.model.fingerprint != base.model.fingerprint
    assert (backend.model.config.format, backend.model.config.base_model) == ("peft", str(folder))
    edit_config(Path(place), "adapter_config.json", lora_alpha=1)
    assert load(place).model.fingerprint != backend.model.fingerprint


def test_text_that_an_adapters_base_was_trained_on_is_not_held_out(folder):
    books = write_books(Path("books"), 2)
    _, record = split_corpus(open_corpus(books / "00.txt"), {})
    write_json(folder / "training.json", record)
    add_lora(folder, "lora")
    prepared = prepare("lora", ModelOptions(device="cpu"), DataOptions(corpus=books), [])
    assert [sample.document for sample in prepared.sampler(1024, 1)(1)] == ["01.txt"]


def test_an_adapter_that_cannot_be_applied_whole_is_refused(folder):
    add_lora(folder, lora := Path("lora"))
    assert find_models(".") == [lora, Path("model")]
    name = "adapter_model.safetensors"
    edit_weights(lora, lambda weights: {key.replace("layers.1", "layers.7"): x for key, x in weights.items()}, name)
    with pytest.raises(UsageError, match="does not fit its base"):
        load(lora)
    (lora / name).rename(lora / "adapter_model.bin")
    with pytest.raises(UsageError, match="Pickled weights are never loaded"):
        load(lora)
    edit_config(lora, "adapter_config.json", base_model_name_or_path="/gone/base")
    with pytest.raises(UsageError, match="an adapter for /gone/base, which cannot be opened"):
        describe_model(lora)


def write_gguf(folder, path, kind=gguf.GGMLQuantizationType.F32, extra=lambda writer: None):
    config, tokenizer = (json.loads((folder / name).read_text()) for name in ("config.json", "tokenizer.json"))
    writer, vocabulary = gguf.GGUFWriter(path, "llama"), tokenizer["model"]["vocab"]
    sizes = {"context_length": 64, "embedding_length": 64, "block_count": 2, "feed_forward_length": 96}
    for key, size in (sizes | {"attention.head_count": 4, "attention.head_count_kv": 4}).items():
        writer.add_uint32(f"llama.{key}", size)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_merges([" ".join(pair) for pair in tokenizer["model"]["merges"]])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)
    for name, tensor in load_file(folder / "model.safetensors").items():
        array, target = tensor.numpy(), names.get_name(name, try_suffixes=(".weight",))
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates adjacent dimensions.
            array = array.reshape(4, 2, 8, -1).swapaxes(1, 2).reshape(array.shape)
        stored = kind if array.ndim == 2 else gguf.GGMLQuantizationType.F32
        writer.add_tensor(target, gguf.quantize(array, stored), raw_dtype=stored)
    extra(writer)
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()
    return path


def test_a_quantized_gguf_is_the_model_with_those_weights(folder):
    kind = gguf.GGMLQuantizationType.Q4_0
    backend, plain = load(write_gguf(folder, Path("m.gguf"), kind)), plain_transformers(folder, {})
    for weight in (weight for weight in plain.parameters() if weight.ndim == 2):
        weight.data = torch.from_numpy(gguf.dequantize(gguf.quantize(weight.detach().numpy(), kind), kind))
    assert_same_losses(backend, plain)
    assert (backend.model.config.format, backend.model.config.quantization) == ("gguf", "Q4_0")
    assert backend.model.encode(precision.TEXT) == describe_model(folder).encode(precision.TEXT)


def test_a_ggufs_rope_scaling_is_kept_and_its_unused_tensors_are_not_ignored(folder):
    def yarn(writer):
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(4.0)
        writer.add_rope_scaling_orig_ctx_len(16)

    parameters = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 16}
    plain = plain_transformers(folder, {"rope_parameters": parameters})
    assert_same_losses(load(write_gguf(folder, Path("yarn.gguf"), extra=yarn)), plain)

    divisors = np.full(8, 3, np.float32)  # As Llama 3's scaling is stored.
    path = write_gguf(folder, Path("table.gguf"), extra=lambda writer: writer.add_tensor("rope_freqs.weight", divisors))
    with pytest.raises(UsageError, match="--trained-length"):
        load(path)
    plain = plain_transformers(folder, {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 3.0}})
    assert_same_losses(load(path, trained_length=32), plain)

    path = write_gguf(folder, Path("odd.gguf"), extra=lambda writer: writer.add_tensor("blk.0.odd.weight", divisors))
    with pytest.raises(UsageError, match="leave unused"):
        load(path)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The Hub's own client, offline, over a cache of our making."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    (repository := tmp_path / "hub/models--owner--name").joinpath("refs").mkdir(parents=True)
    (repository / "refs/step1000").write_text(COMMIT)
    return repository / "snapshots" / COMMIT


def test_a_revision_is_part_of_a_models_name(folder, hub, capsys):
    shutil.copytree(folder, hub)
    capsys.readouterr()
    model = load("owner/name@step1000").model
    assert (model.name, model.config.revision, model.config.commit) == ("owner/name@step1000", "step1000", COMMIT)
    assert capsys.readouterr().err == ""
    with pytest.raises(UsageError, match="not in the cache") as refusal:
        load("owner/name")
    assert "login" not in str(refusal.value)


def test_a_model_is_described_without_its_weights(folder, monkeypatch):
    (folder / "model.safetensors").unlink()
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    edit_config(folder, seq_length=64)
    edit_config(folder, "tokenizer_config.json", bos_token="Ā")
    monkeypatch.setenv("HOME", str(folder.parent))
    model = describe_model("~/model", 32)
    assert (model.source, model.geometry.trained_length, model.config.length_keys) == (
        str(folder),
        32,
        {"seq_length": 64},
    )
    assert (model.chat_template, model.special_tokens["bos_token"]) == ("{{ messages }}", "Ā")
    assert all(
        "does not add it" in text for text in (model.introduction(""), *ropebench.explain(folder)[0]["warnings"])
    )


def fp8(weights):
    """Each matrix over a scale of its own, which ModelOpt stores beside it."""
    scales = {f"{key}_scale": x.abs().max() / 448 for key, x in weights.items() if "_proj" in key}
    scaled = {key: (x / scales[f"{key}_scale"]).to(torch.float8_e4m3fn) for key, x in weights.items() if "_proj" in key}
    return weights | scaled | scales


@pytest.mark.parametrize(
    ("fields", "change", "message"),
    [
        ({"quantization_config": {"quant_method": "modelopt"}}, fp8, "quantized with modelopt"),
        ({}, fp8, "quantized in a way that its config does not declare"),
        ({"num_hidden_layers": 1}, dict, r"left unused, such as model\.layers\.1\."),
        ({"num_hidden_layers": 3}, dict, r"lack model\.layers\.2\."),
        ({"intermediate_size": 32}, dict, "has another shape"),
        ({}, lambda w: w | {"model.layers.0.self_attn.q_proj.bias": torch.ones(64)}, r"unused, such as .*q_proj\.bias"),
        ({"max_position_embeddings": 16384, "rope_scaling": {"type": "linear", "factor": 4}}, dict, "--trained-length"),
    ],
)
def test_a_checkpoint_that_would_not_be_measured_whole_is_refused(folder, fields, change, message):
    edit_config(folder, **fields)
    edit_weights(folder, change)
    with pytest.raises(UsageError, match=message):
        load(folder)


def test_fp8_that_transformers_knows_is_measured_and_recorded(tmp_path):
    folder = random_model(tmp_path, "llama", intermediate_size=64, num_key_value_heads=4)
    plain, weights = plain_transformers(folder, {}), fp8(load_file(folder / "model.safetensors"))
    for name, weight in plain.named_parameters():
        weight.data = weights[name].float() * weights.get(f"{name}_scale", 1)
    edit_weights(
        folder, lambda _: {f"{k}_inv" if "scale" in k else k: x if x.ndim else x.view(1, 1) for k, x in weights.items()}
    )
    edit_config(folder, quantization_config={"quant_method": "fp8", "weight_block_size": [64, 64]})
    backend = load(folder)
    assert_same_losses(backend, plain)
    assert backend.model.config.quantization == "fp8"


def test_weights_that_text_never_reaches_are_no_fault_and_the_fingerprint_is_as_released(folder):
    idle = ("model.layers.0.self_attn.rotary_emb.inv_freq", "v_head.summary.weight", "model.layers.2.enorm.weight")
    edit_weights(folder, lambda weights: weights | {name: torch.ones(8) for name in idle})
    edit_config(folder, num_nextn_predict_layers=1)
    assert load(folder).model.fingerprint == fingerprint([folder / "model.safetensors", folder / "config.json"])


def test_shards_of_any_name_are_read_and_fingerprinted(folder):
    before, weights = losses(load(folder)), load_file(folder / "model.safetensors")
    (folder / "model.safetensors").rename(folder / "part.safetensors")
    index = {"metadata": {}, "weight_map": dict.fromkeys(weights, "part.safetensors")}
    write_json(folder / "model.safetensors.index.json", index)
    backend = load(folder)
    assert torch.equal(losses(backend), before)
    edit_weights(folder, lambda weights: {key: 2 * x for key, x in weights.items()}, "part.safetensors")
    assert load(folder).model.fingerprint != backend.model.fingerprint


def test_each_wrong_path_gets_its_own_advice(folder):
    Path("files").mkdir()
    Path("files/m.gguf").write_text("not one")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).unlink()
    advice = {"files": "name the file", "files/m.gguf": "as a GGUF", "absent.gguf": "no file", "model": "no tokenizer"}
    for source, message in advice.items():
        with pytest.raises(UsageError, match=message):
            load(source)


@pytest.fixture
def fragile(tmp_path):
    """The bundled model with a large constant added to its values, and taken out after them. 16 bits drown in it."""
    folder = shutil.copytree(BUNDLED, tmp_path / "fragile")
    config = json.loads((folder / "config.json").read_text()) | {"dtype": "bfloat16"}
    write_json(folder / "config.json", {key: value for key, value in config.items() if key != "ropebench_format"})
    weights = {key: x.bfloat16() for key, x in load_file(folder / "model.safetensors").items()}
    for name in (f"model.layers.{layer}.self_attn" for layer in range(4)):
        weights[f"{name}.v_proj.bias"] += 128
        weights[f"{name}.o_proj.bias"] -= 128 * weights[f"{name}.o_proj.weight"].float().sum(1)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def test_a_type_that_ruins_a_model_is_refused_with_both_figures(fragile):
    ids = precision.sample_tokens(describe_model(fragile), precision.TOKENS, "cpu")
    true = plain_transformers(fragile, {})(ids, labels=ids).loss.exp().item()
    with pytest.raises(UsageError, match=r"is [\d,.]+ in bfloat16 and [\d,.]+ in float32.*--dtype float32") as refusal:
        load(fragile, dtype="bfloat16")
    assert float(re.search(r"([\d,.]+) in float32", str(refusal.value))[1].replace(",", "")) == pytest.approx(
        true, 1e-3
    )
    assert load("bundled", dtype="bfloat16").dtype == torch.bfloat16


def test_with_no_dtype_a_gpu_keeps_the_checkpoints_own_only_if_it_does_no_harm(fragile, folder, monkeypatch):
    expected = losses(load(fragile))
    monkeypatch.setattr(hardware, "pick", lambda *options: ("auto", torch.device("cpu"), None))  # As on a GPU.
    backend = load(fragile)
    assert backend.dtype == torch.float32 and torch.allclose(losses(backend), expected, atol=1e-3)
    edit_config(folder, dtype="bfloat16")
    assert load(folder).dtype == torch.bfloat16
