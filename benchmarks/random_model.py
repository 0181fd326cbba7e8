"""A checkpoint of Llama 3.2 1B's shape with random weights, for timing where no model can be downloaded.

python -m benchmarks.random_model FOLDER
"""

import shutil
import sys

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from ropebench.models import hardware
from ropebench.models.configs import BUNDLED

SHAPE = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128256}
SHAPE |= {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 8192}

if __name__ == "__main__":
    torch.manual_seed(0)
    config = LlamaConfig(**SHAPE, tie_word_embeddings=True, bos_token_id=None, eos_token_id=None)
    with hardware.pick_device(None):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(sys.argv[1])
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(BUNDLED / name, sys.argv[1])
