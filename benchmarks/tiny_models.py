"""A tiny random checkpoint of any model type in Transformers, with windows and chunks far shorter than an input."""

import copy
import re
import shutil
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from ropebench.models.configs import BUNDLED, quiet

TRAINED_LENGTH, WINDOW, LAYERS, VOCABULARY = 64, 40, 4, 2048
MAX_PARAMETERS = 30_000_000

# Each size, and the keys under which configs state it. A key that a config lacks, or leaves empty, is not set.
SIZES = {
    1: "n_group topk_group num_expert_group first_k_dense_replace mamba_n_groups num_kv_shared_layers",
    2: "num_key_value_heads num_kv_heads kv_n_heads num_experts_per_tok num_experts_per_token moe_k moe_topk "
    "moe_top_k top_k_experts linear_num_key_heads o_groups max_window_layers heads_per_ngram zero_expert_num "
    "num_global_key_value_heads num_query_groups index_topk_blocks split_ngram_parts",
    4: "encoder_attention_heads index_kpool "
    "num_attention_heads n_head n_heads num_heads n_routed_experts num_experts num_local_experts moe_num_experts "
    "linear_num_value_heads linear_num_heads num_sliding_attention_heads index_block_size",
    8: "mamba_n_heads n_mamba_heads mamba_d_state laurel_rank hidden_size_per_layer_input hc_lowrank adapter_rank",
    16: "qk_rope_head_dim qk_nope_head_dim linear_key_head_dim linear_value_head_dim linear_head_dim rotary_dim "
    "index_n_heads indexer_n_heads index_num_heads mamba_chunk_size chunk_size gated_norm_rank router_hidden_size",
    32: "base_channels "
    "head_dim kv_channels qk_head_dim v_head_dim kv_lora_rank q_lora_rank o_lora_rank index_head_dim "
    "indexer_head_dim mamba_d_head mamba_headdim global_head_dim ple_embed_dim moe_intermediate_size "
    "shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size moe_hidden_size share_expert_dim",
    WINDOW: "sliding_window attention_chunk_size attention_window_size floor_scale index_topk indexer_budget "
    "local_attention keep_window_size",
    64: "intermediate_size intermediate_size_mlp dense_intermediate_size ffn_hidden_size ffn_dim n_inner "
    "first_dense_intermediate_size mlp_only_intermediate_size shared_experts_intermediate_size",
    128: "hidden_size n_embd d_model embed_dim lru_width embedding_size ngram_vocab_size_base",
    256: "mamba_d_ssm",
    VOCABULARY: "vocab_size vocab_size_per_layer_input encoder_hash_byte_group_vocab",
}
SIZE_OF = {key: size for size, keys in SIZES.items() for key in keys.split()}
SIZE_OF |= dict.fromkeys(("n_positions", "max_seq_len", "max_position_embeddings"), TRAINED_LENGTH)
SIZE_OF |= {"original_max_position_embeddings": TRAINED_LENGTH}
WIDTH = re.compile("(hidden|intermediate|embed|embedding|codebook|vocab)_size|_dim$|channels$")  # In the towers.
DEPTH_KEYS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "depth")
# What a type's defaults leave off or get wrong, by the type of its language model.
HYBRID = ["linear_attention", "full_attention"] * 2
ALTERNATING = ["sliding_attention", "full_attention"] * 2
SLIDING_LATENT = ("num_attention_heads", "q_lora_rank", "kv_lora_rank", "head_dim", "qk_nope_head_dim", "v_head_dim")
EXPERTS = {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2}
DEEPSEEK_YARN = {"rope_type": "yarn", "factor": 4.0, "mscale": 1.0, "mscale_all_dim": 1.0, "rope_theta": 1e4}
DEEPSEEK_YARN |= {"original_max_position_embeddings": TRAINED_LENGTH}
EXTRA: dict[str, dict[str, Any]] = {
    "cohere_compass_text": {
        "rope_parameters": {kind: {"rope_theta": 1e4, "mrope_section": [6, 6, 4]} for kind in ALTERNATING}
    },
    "bamba": {"attn_layer_indices": [1, 3]},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"] * 2, **EXPERTS},
    "deepseek_v2": EXPERTS,
    "deepseek_v3": {"rope_parameters": DEEPSEEK_YARN, "max_position_embeddings": 4 * TRAINED_LENGTH},
    "diffusion_gemma_text": {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "layer_types": ALTERNATING, "n_output_layers": 1},
    "dots1": EXPERTS,
    "dots3_note_text": {f"swa_{key}": SIZE_OF[key] for key in SLIDING_LATENT}
    | {"swa_num_key_value_heads": 4, "head_dim": 64},
    "falcon_h1": {"mamba_d_head": 32, "mamba_n_heads": 8},
    "gemma2": {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 24},
    "gemma3n_text": {"layer_types": ALTERNATING, "num_kv_shared_layers": 2},
    "gemma4_text": {
        "layer_types": ALTERNATING,
        "num_kv_shared_layers": 2,
        "global_head_dim": 64,
        "use_bidirectional_attention": "vision",
    },
    "granitemoehybrid": {"layer_types": HYBRID, "position_embedding_type": "rope", "mamba_d_head": 32},
    "hunyuan_v1_dense": {"rope_parameters": {"rope_type": "dynamic", "alpha": 10.0, "factor": 1.0, "rope_theta": 1e4}},
    "kolibri1_1": {
        "index_layers": None,
        "kv_source_layers": None,
        "index_num_heads": 2,
        "index_num_local_tokens": 16,
        "index_pool_size": 64,
        "index_compression": 4,
    },
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2, "full_attn_idxs": None},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 16},
    "mistral4": {"rope_parameters": DEEPSEEK_YARN | {"llama_4_scaling_beta": 0.1}},
    "nemotron": {"num_key_value_heads": 2},
    "olmoe": {"sliding_window": WINDOW},  # Which its mask ignores.
    "phimoe": {"sliding_window": WINDOW},  # Which only its mask knows.
    "qwen2": {"use_sliding_window": True, "sliding_window": WINDOW, "layer_types": ALTERNATING},
    "qwen4_exp_text": {
        "indexer_n_heads": 16,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 32,
        "indexer_budget": WINDOW,
        "indexer_compress_ratio": 4,
    },
    "step3p5": {"sliding_window": WINDOW},
    "unlimited_ocr_text": {"num_key_value_heads": 4},
    "zamba2": {
        "use_mem_rope": True,
        "attention_hidden_size": 256,
        "attention_head_dim": 64,
        "hybrid_layer_ids": [1, 3],
        "layers_block_type": ["linear_attention", "hybrid"] * 2,
    },
}
# Multimodal RoPE's shares of the pairs, for heads of our size.
SECTIONS = {"glm4v_moe_text": [2, 3, 3], "hy_v4_vl_text": [4, 2, 2], "ernie4_5_vl_moe_text": [6, 6, 4]}
SECTIONS |= dict.fromkeys(("glm4v_text", "glm_ocr_text", "paddleocr_vl_text", "cosmos3_edge_text"), (4, 6, 6))
SECTIONS |= dict.fromkeys(("qwen2_vl_text", "qwen2_5_vl_text", "qwen2_5_omni_text", "hunyuan_vl_text"), (4, 6, 6))
# The same as EXTRA, for the config around a language model.
OUTER_EXTRA: dict[str, dict[str, Any]] = {
    "chameleon": {"vocabulary_map": {"<image>": VOCABULARY - 1}},
    "emu3": {"vocabulary_map": {"<image>": VOCABULARY - 1, "<|extra_200|>": VOCABULARY - 2}},
    "granite4_vision": {"deepstack_layer_map": [], "downsample_rate": "1/2"},
    "molmo2_adapter": {"vision_feature_layer": [0]},
    "molmo3_adapter": {"vision_feature_layer": [0]},
}


def rotary_types() -> list[str]:
    """The causal and image-text types whose language model's config speaks of RoPE."""
    kinds = {
        *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        *modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    }
    return [kind for kind in sorted(kinds) if _speaks_of_rope(kind)]


def _speaks_of_rope(model_type: str) -> bool:
    try:
        with quiet(transformers):
            keys = transformers.CONFIG_MAPPING[model_type]().get_text_config(decoder=True).to_dict()
    except Exception:  # It has no valid defaults. Building it will say so.
        return True
    return any("rope" in key or "rotary" in key for key in keys)


def auto_class(config: Any) -> Any:
    """That of the whole model, with its towers, as people hold it."""
    whole = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return transformers.AutoModelForImageTextToText if whole else transformers.AutoModelForCausalLM


def build(folder: Path, model_type: str, **fields: Any) -> Path:
    """`fields` go to the language model's config."""
    with quiet(transformers):
        default = transformers.CONFIG_MAPPING[model_type]()
        config = type(default).from_dict(_shrunk(default, default.get_text_config(decoder=True), fields))
        auto = auto_class(config)
        with torch.device("meta"):
            sizes = {name: weight.numel() for name, weight in auto.from_config(config).named_parameters()}
        if sum(sizes.values()) > MAX_PARAMETERS:
            raise ValueError(f"It would still be large, as at {max(sizes, key=sizes.__getitem__)}.")
        torch.manual_seed(0)
        model = auto.from_config(config, dtype=torch.float32)
        _randomise(model)
        model.save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(BUNDLED / name, folder)
    return folder


@torch.no_grad()
def _randomise(model: torch.nn.Module) -> None:
    """Attention must be sharp enough for positions to matter, and no norm, gate or sink may be neutral."""
    for name, weight in model.named_parameters():
        if weight.ndim == 2 and any(part in name for part in ("attn", "attention", "embed", "lm_head")):
            weight.normal_(std=1.5 * weight.shape[1] ** -0.5)
        elif weight.ndim < 2 and weight.is_floating_point() and weight.all():
            weight.mul_(1 + 0.2 * torch.randn_like(weight))
        elif weight.is_floating_point():
            weight.add_(torch.randn_like(weight), alpha=0.2 if weight.ndim < 2 else 0.05)


def _shrunk(config: Any, text: Any, fields: dict[str, Any]) -> dict[str, Any]:
    stated = config.to_dict()
    if config is text and "head_dim" in stated and config.model_type != "mixtral":  # Its null one is real, and tested.
        stated["head_dim"] = stated["head_dim"] or SIZE_OF["head_dim"]
    depth = next((stated[key] for key in DEPTH_KEYS if isinstance(stated.get(key), int)), None)
    kept = _kept_layers(stated, depth) if config is text else [0]
    small = {}
    for key, value in stated.items():
        if isinstance(inner := vars(config).get(key), transformers.PreTrainedConfig):
            value = _shrunk(inner, text, fields)
        elif key in DEPTH_KEYS and value:
            value = len(kept)
        elif isinstance(value, list) and len(value) == depth:
            value = [SIZE_OF.get(key.removesuffix("_per_layer"), value[index]) for index in kept]
        elif key in SIZE_OF and value and isinstance(value, int):
            value = min(value, SIZE_OF[key]) if "heads" not in key and "head_dim" not in key else SIZE_OF[key]
        elif config is not text and isinstance(value, int) and WIDTH.search(key):
            value = min(value, SIZE_OF["hidden_size"])
        elif key in ("pad_token_id", "bos_token_id", "eos_token_id") and value is not None:
            value = 0
        elif key == "rope_parameters" and value and config is text:
            value = _short_rope(value)
        small[key] = value
    small.pop("per_layer_config", None)  # It is worked out again from the rest.
    if config is text:
        if small.get("kv_lora_rank"):
            small |= {"num_key_value_heads": SIZE_OF["num_attention_heads"]}
            small = {key: value for key, value in small.items() if key not in ("head_dim", "qk_head_dim")}
        if config.model_type in SECTIONS:
            small["rope_parameters"] |= {"mrope_section": list(SECTIONS[config.model_type])}
        small |= copy.deepcopy(EXTRA.get(config.model_type, {})) | fields
    return small | OUTER_EXTRA.get(config.model_type, {})


def _kept_layers(stated: dict[str, Any], depth: int | None) -> list[int]:
    """The first layer of each kind, and then the first of the rest."""
    lists = [value for value in stated.values() if isinstance(value, list) and len(value) == depth]
    kinds = [str([values[index] for values in lists if isinstance(values[index], str)]) for index in range(depth or 0)]
    order = dict.fromkeys([*map(kinds.index, dict.fromkeys(kinds)), *range(len(kinds))])
    return sorted(list(order)[:LAYERS])


def _short_rope(parameters: dict[str, Any]) -> dict[str, Any]:
    small = {key: _short_rope(value) if isinstance(value, dict) else value for key, value in parameters.items()}
    return small | {key: TRAINED_LENGTH for key in small if key.endswith("max_position_embeddings")}
