"""Small models, and plain Transformers as the yardstick."""

import json
import math
import os
import shutil
import subprocess
import sys
from pathlib import Path

import torch
import torch.nn.functional as F

from ropebench.data.held_out import held_out_samples
from ropebench.data.sources import open_corpus
from ropebench.models.configs import BUNDLED
from ropebench.models.loading import ModelOptions, open_model

ROOT = Path(__file__).parents[1]
TINY = {"size": "tiny", "preset": "quick", "length": 32, "steps": 8, "device": "cpu"}
# A sweep of a few seconds, in which the bundled model is taken to be trained at 256.
SMALL = {"lengths": "256,512", "trained_length": 256, "samples": 2, "device": "cpu"}
SMALL_FLAGS = [word for key, value in SMALL.items() for word in (f"--{key.replace('_', '-')}", value)]

ARCHITECTURES = {
    "llama": {},
    "mistral": {"sliding_window": 40},
    "qwen2": {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1},
    "qwen3": {"head_dim": 32},
    "gpt_neox": {"rotary_pct": 0.25},
    "phi3": {"partial_rotary_factor": 0.75, "original_max_position_embeddings": 64},
    "gemma3_text": {
        "head_dim": 32,
        "query_pre_attn_scalar": 24,
        "sliding_window": 40,
        "layer_types": ["sliding_attention", "full_attention"],
        "final_logit_softcapping": 5.0,
    },
    "smollm3": {"no_rope_layers": [1, 0]},  # Its second layer has no positions.
    "cohere": {},  # The interleaved layout, and scaled logits.
}


def random_model(folder, model_type, **fields):
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"num_key_value_heads": 2, "vocab_size": 2048, "max_position_embeddings": 64, "initializer_range": 0.2}
    sizes |= {"pad_token_id": None, "bos_token_id": None, "eos_token_id": None}
    config = transformers.AutoConfig.for_model(model_type, **sizes | ARCHITECTURES.get(model_type, {}) | fields)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(BUNDLED / name, folder)
    return folder


def load_model(source, device, dtype, trained_length=None):
    name = str(dtype).removeprefix("torch.")
    return open_model(source, ModelOptions(trained_length=trained_length, device=str(device), dtype=name))


def default_samples(model, span, count):
    model = getattr(model, "model", model)
    return held_out_samples(open_corpus(None), model.encode, span, count)[0]


def plain_transformers(folder, overrides):
    import transformers

    config = transformers.AutoConfig.from_pretrained(folder, **overrides)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, config=config, dtype=torch.float32).eval()


@torch.no_grad()
def transformers_perplexity(folder, overrides, samples, length, targets):
    model, losses = plain_transformers(folder, overrides), []
    for sample in samples:
        ids = torch.from_numpy(sample.tokens[-length:])
        logits = model(ids[None], use_cache=False, logits_to_keep=targets + 1).logits[0, :-1]
        losses.append(F.cross_entropy(logits, ids[-targets:]).item())
    return math.exp(sum(losses) / len(losses))


def value(summary, setting, length, metric="perplexity"):
    return summary[(summary.setting == setting) & (summary.length == length) & (summary.metric == metric)].value.item()


def write_json(path, content):
    path.write_text(json.dumps(content))
    return path


def write_text(path, lines=900):
    path.write_text("".join(f"line {n} has {n % 7} words\n" for n in range(lines)))
    return path


def write_books(folder, count, lines=120):
    """Documents that share no line."""
    folder.mkdir()
    for book in range(count):
        text = "".join(f"def f_{book}_{n}(x):\n    return x + {n * book}\n\n" for n in range(lines))
        (folder / f"{book:02}.txt").write_text(text)
    return folder


def start_python(*words, **options):
    """A real process that imports this checkout, on one thread."""
    environment = os.environ | {"PYTHONPATH": str(ROOT), "TRITON_INTERPRET": "0", "OMP_NUM_THREADS": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, *map(str, words)], env=environment, **pipes | options)


def run_python(*words):
    process = start_python(*words)
    output = process.communicate(timeout=300)
    return subprocess.CompletedProcess(words, process.returncode, *output)
