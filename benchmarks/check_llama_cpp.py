"""Run the exports of every listed architecture on a real llama-server, and verify each.

    PYTHONPATH=tests:LLAMA_CPP:LLAMA_CPP/gguf-py python -m benchmarks.check_llama_cpp [MODEL_TYPE ...]

A tiny random model of each type is converted by the converter in that checkout. llama-server must be on PATH.
"""

import json
import logging
import shlex
import sys
import tempfile
from pathlib import Path

import gguf
from conversion import get_model_class
from helpers import random_model
from servers import add_bundled_vocabulary, llama_server

import ropebench
from ropebench.engines.architectures import GGUF
from ropebench.terminal import silenced

LENGTH = 256
# Each tests another part: the flags, a new base, another attention factor, and a table.
EXPORTS = [("llama.cpp", "yarn"), ("llama.cpp", "ntk"), ("gguf", "yarn:attention_factor=1.5"), ("gguf", "mrrope")]
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
FIELDS = {
    "cohere2": {"num_hidden_layers": 4, "sliding_window": 40, "rotary_pct": 1},
    "ernie4_5": {"head_dim": 16},
    "ernie4_5_moe": EXPERTS
    | {"moe_num_experts": 4, "moe_k": 2, "head_dim": 16, "moe_num_shared_experts": 1, "moe_intermediate_size": 48},
    "falcon": {"new_decoder_architecture": True, "num_kv_heads": 2},
    "gemma": {"head_dim": 16},
    "gemma2": {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 40},
    "gemma3_text": {"num_hidden_layers": 6, "query_pre_attn_scalar": 32, "layer_types": None},
    "glm": {"head_dim": 16},
    "glm4": {"head_dim": 16},
    "glm4_moe": EXPERTS | {"n_routed_experts": 4, "num_nextn_predict_layers": 0, "head_dim": 16},
    "gpt_neox": {"num_key_value_heads": 4},
    "hunyuan_v1_dense": {"head_dim": 16},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "llama4_text": {"num_hidden_layers": 4, "head_dim": 16, "intermediate_size_mlp": 96},
    "ministral3": {"head_dim": 16, "max_position_embeddings": 1024}
    | {
        "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, "factor": 16, "llama_4_scaling_beta": 0.1}
        | {"original_max_position_embeddings": 64, "mscale": 1.0, "mscale_all_dim": 1.0}
    },
    "mistral": {"sliding_window": None},
    "olmo3": {"num_hidden_layers": 4, "sliding_window": 40},
    "olmoe": EXPERTS | {"num_experts": 4, "num_key_value_heads": 4},
    "phi": {"num_key_value_heads": 4, "intermediate_size": 256},
    "qwen2": {"use_sliding_window": False},
    "qwen2_moe": EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 32},
    "qwen3_moe": EXPERTS | {"num_experts": 4, "norm_topk_prob": True},
    "seed_oss": {"head_dim": 16},
    "smollm3": {"num_hidden_layers": 4, "no_rope_layers": [1, 1, 1, 0]},
}


def convert(folder: Path, out: Path) -> None:
    """The converter knows only published tokenizers, so it is handed the bundled one."""
    kind = get_model_class(json.loads((folder / "config.json").read_text())["architectures"][0])
    converter = kind(folder, gguf.LlamaFileType.ALL_F32, out)
    converter = getattr(converter, "impl", converter)
    splitting = "qwen2" if converter.hparams["model_type"] == "qwen2" else "gpt-2"  # Transformers insists on Qwen's.
    converter.set_vocab = lambda: add_bundled_vocabulary(converter.gguf_writer, splitting=splitting)
    if share := converter.rope_parameters.get("partial_rotary_factor"):  # It looks for this under older names.
        converter.hparams |= {"partial_rotary_factor": share, "rotary_pct": share}
    converter.write()


def check(model_type: str, root: Path) -> None:
    folder = random_model(root / "model", model_type, **{"initializer_range": 0.1} | FIELDS.get(model_type, {}))
    convert(folder, source := root / "model.gguf")
    methods, run = [method for _, method in EXPORTS], root / "run"
    ropebench.sweep(model=folder, methods=methods, lengths=LENGTH, samples=1, tasks="text", device="cpu", out=run)
    for number, (to, method) in enumerate(EXPORTS):
        out = root / f"{number}.gguf" if to == "gguf" else None
        try:
            line = ropebench.export(run, LENGTH, to, method=method, source=source, out=out).text
        except ropebench.UsageError:
            print(f"{model_type}, {method} to {to}: not offered")
            continue
        with llama_server(shlex.split(line)) as url:
            result = ropebench.verify(run, LENGTH, url, method=method)
        print(f"{model_type}, {method} to {to}: {result.sentence} {' '.join(result.notes[:1])}", flush=True)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    for name in sys.argv[1:] or GGUF:
        with tempfile.TemporaryDirectory() as scratch, silenced(True):
            try:
                check(name, Path(scratch))
            except Exception as error:  # The converter and the server refuse some tiny models, each in its own way.
                print(f"{name}: could not be run ({type(error).__name__}: {str(error)[:200]})", flush=True)
