"""One tiny random model for each mechanism, against plain Transformers. `make architectures` runs every type."""

import json
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import ropebench
from benchmarks import architectures, tiny_models
from ropebench import Placement, UsageError
from ropebench.models import chunked_prefill, rotary_modules
from ropebench.models.decoding import decode
from ropebench.models.loading import ModelOptions, open_model
from ropebench.results.records import load_run
from ropebench.rope.settings import TABLES_ONLY, parse_setting

OURS = {
    "phimoe": "a window that only the mask knows",
    "olmoe": "a window that the mask ignores",
    "mixtral": "a null head_dim",
    "gemma2": "capped logits",
    "gpt_oss": "sinks",
    "deepseek_v3": "latent attention, with YaRN in the softmax scale",
    "mistral4": "a temperature for each position",
    "llama4": "chunks, complex tables, and a norm after rotation",
    "qwen3_5": "linear attention, and multimodal RoPE",
    "lfm2": "convolutions",
    "granitemoehybrid": "Mamba",
    "gemma4": "proportional RoPE, and shared keys",
    "mistral3": "an image-text wrapper",
}
OWN = {"glm_moe_dsa": "an indexer", "hunyuan_v1_dense": "a weighted norm after rotation"}
TOKENS = np.random.default_rng(0).integers(2048, size=100)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return cache(lambda model_type: tiny_models.build(tmp_path_factory.mktemp("tiny") / model_type, model_type))


@pytest.fixture(scope="module")
def load(folder):
    return cache(lambda model_type: open_model(folder(model_type), ModelOptions(device="cpu", trained_length=64)))


@pytest.mark.parametrize("model_type", [*OURS, *OWN])
def test_sweeps_exports_and_cached_decoding_agree_with_transformers(folder, tmp_path, model_type):
    row = architectures.compare(folder(model_type), tmp_path)
    assert (row["attention"], row["decoding"]) == ("ropebench" if model_type in OURS else "transformers", "cached")
    assert row["outcome"] == architectures.AGREES and max(row["none"], row["yarn"]) < 2e-5 < row["yarn_effect"]


@pytest.mark.parametrize("model_type", ["gpt_oss", "llama4", "qwen3_5", "glm_moe_dsa", "hunyuan_v1_dense"])
def test_the_gradient_for_the_table_is_that_of_transformers(folder, load, monkeypatch, model_type):
    monkeypatch.setattr(chunked_prefill, "GRADIENT_TOKENS", 30)
    backend, scored = load(model_type), np.arange(60, 100)
    encoding = backend.model.published.encoding(99)
    logs = torch.zeros(len(encoding.frequencies) + 1, dtype=torch.float64, requires_grad=True)
    frequencies = torch.tensor(encoding.frequencies, dtype=torch.float64) * logs[:-1].exp()
    factor = encoding.attention_factor * logs[-1].exp()
    placement = Placement(encoding, 99, backend.device)
    placement.vary(frequencies, factor)
    (ours,) = torch.autograd.grad(backend.losses(TOKENS, scored, placement)[0].mean(), logs, retain_graph=True)

    plain = tiny_models.auto_class(backend.network.resolved.config).from_pretrained(folder(model_type)).eval()
    (rotary,) = (module for module in plain.get_decoder().modules() if rotary_modules.is_rotary(type(module)))
    rotary.inv_freq, rotary.attention_scaling = frequencies.float(), factor.float()
    ids = torch.from_numpy(TOKENS)
    loss = F.cross_entropy(plain(input_ids=ids[None, :-1], use_cache=False).logits[0, 59:], ids[60:])
    (theirs,) = torch.autograd.grad(loss, logs)
    assert (ours - theirs).norm() < 1e-3 * theirs.norm()


def test_gradients_pass_through_recurrent_state_from_chunk_to_chunk(load, monkeypatch):
    from ropebench.models.adapter import OwnAttention

    monkeypatch.setattr(chunked_prefill, "GRADIENT_TOKENS", 30)
    backend, tokens = load("lfm2"), torch.from_numpy(TOKENS)[None]

    def gradient(network):
        placement = Placement(backend.model.published.encoding(100), 100, backend.device)
        placement.vary(speeds := placement.near.frequencies.clone().requires_grad_())
        return torch.autograd.grad(network(tokens, 5, placement, "auto", ())[..., 0].sum(), speeds)[0]

    expected = gradient(backend.network)
    fresh = open_model(backend.model.source, ModelOptions(device="cpu")).network
    fresh.model.set_attn_implementation("eager")
    for module in fresh.model.modules():  # As if ours had never been chosen.
        if type(module).__name__.endswith("DecoderLayer"):
            del module.forward
    assert (gradient(OwnAttention(fresh.hooked, "")) - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize("gradients", [False, True])
def test_a_models_own_attention_needs_only_linear_memory(load, monkeypatch, gradients):
    for name in ("TOKENS", "GRADIENT_TOKENS"):
        monkeypatch.setattr(chunked_prefill, name, 100)
    short, long = (architectures.peak_bytes(load("glm_moe_dsa"), length, gradients) for length in (200, 800))
    assert short < long < 4.2 * short


def test_a_method_that_remaps_positions_gets_a_status_where_only_tables_run(folder):
    options = {"model": folder("glm_moe_dsa"), "lengths": 128, "samples": 1, "tasks": "text", "device": "cpu"}
    ropebench.sweep(**options, methods="ntk,self-extend", out="run")
    run = load_run(Path("run"))
    cells = {cell.setting: cell for cell in run.cells.values() if cell.length == 128}
    assert set(cells["self-extend"].failures.values()) == {TABLES_ONLY} and not cells["ntk"].failures
    config = run.header.models["glm_moe_dsa"].config
    assert config.attention == "transformers" and "keys" in config.attention_reason
    with pytest.raises(UsageError, match=TABLES_ONLY):
        ropebench.generate("word " * 80, model=folder("glm_moe_dsa"), method="self-extend", device="cpu")


@pytest.mark.parametrize("model_type", ["gpt_oss", "llama4", "qwen3_5", "glm_moe_dsa"])
def test_no_prompt_of_a_batch_affects_another(load, model_type):
    backend, rows = load(model_type), [TOKENS[:70].tolist(), TOKENS[50:95].tolist()]
    encoding = parse_setting("yarn", None, 2).encoding(backend.model, 80)
    assert decode(backend, rows, encoding, 4) == [decode(backend, [row], encoding, 4)[0] for row in rows]


def test_a_method_replaces_deepseeks_softmax_multiplier_and_leaves_still_pairs_still(load):
    deepseek, gemma, yarn = load("deepseek_v3").model, load("gemma4").model, parse_setting("yarn", None, 4)
    assert deepseek.published.encoding(200).softmax_multiplier == pytest.approx((0.1 * np.log(4) + 1) ** 2)
    assert yarn.encoding(deepseek, 200).softmax_multiplier == 1
    assert np.flatnonzero(yarn.encoding(gemma, 200).frequencies).tolist() == list(range(8))


def test_an_export_keeps_the_length_that_a_temperature_reads(folder):
    """Mistral 4 reads original_max_position_embeddings, which YaRN from another trained length would change."""
    options = {"lengths": 128, "samples": 1, "tasks": "text", "device": "cpu", "trained_length": 32}
    ropebench.sweep(model=folder("mistral4"), methods="yarn", out="run", **options)
    parameters = json.loads(ropebench.export("run", 128, "transformers", method="yarn").text)["rope_parameters"]
    assert (parameters["original_max_position_embeddings"], parameters["llama_4_scaling_beta"]) == (64, 0.1)
