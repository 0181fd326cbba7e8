"""Try the exported llama.cpp flags on a real llama.cpp, with the bundled model.

    pip install gguf; python -m benchmarks.check_llama_cpp FOLDER_OF_LLAMA_CPP_PROGRAMS

For each method it compares llama-perplexity with our perplexity on the same tokens, and starts the exported
server command on the loopback address to see that the context is not capped.
"""

import json
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import gguf
import numpy as np
from safetensors.numpy import load_file

import ropebench
from ropebench.data.held_out import unseen
from ropebench.data.sources import open_corpus
from ropebench.models.configs import BUNDLED
from ropebench.models.loading import ModelOptions, open_model
from ropebench.rope.settings import parse_setting

LENGTH = 8192
METHODS = ["none", "linear", "ntk", "yarn", "yarn:beta_fast=8:beta_slow=2"]


def write_gguf(path: Path) -> None:
    config, tokenizer = (json.loads((BUNDLED / name).read_text()) for name in ("config.json", "tokenizer.json"))
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_parameters"]["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(sorted(tokenizer["model"]["vocab"], key=tokenizer["model"]["vocab"].get))
    writer.add_token_merges([" ".join(pair) for pair in tokenizer["model"]["merges"]])
    writer.add_add_bos_token(False)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in load_file(BUNDLED / "model.safetensors").items():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates adjacent dimensions.
            halves = tensor.reshape(config["num_attention_heads"], 2, config["head_dim"] // 2, -1)
            tensor = halves.swapaxes(1, 2).reshape(tensor.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight", ".bias")), tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def server_context(command: list[str], folder: Path) -> int:
    """The context of the server's first slot, from its log."""
    local = ["--host", "127.0.0.1", "--port", "0", "--no-warmup"]
    with subprocess.Popen([*command, *local], cwd=folder, stderr=subprocess.PIPE, text=True) as server:
        try:
            found = (re.search(r"new slot, n_ctx = (\d+)", line) for line in server.stderr)
            return int(next(filter(None, found))[1])
        finally:
            server.kill()


def main(programs: Path, folder: Path) -> None:
    backend = open_model(None, ModelOptions(device="cpu"))
    model = backend.model
    text = next(unseen(open_corpus(None), [])).opening(12 * LENGTH)
    tokens = np.array(model.encode(text)[:LENGTH])
    (folder / "text.txt").write_text(text)
    write_gguf(folder / "MODEL.gguf")
    ropebench.sweep(methods=METHODS, lengths=LENGTH, samples=1, tasks="text", device="cpu", out=folder / "run")
    for method in METHODS:
        server, *flags = shlex.split(ropebench.export(folder / "run", LENGTH, "llama.cpp", method=method).text)
        command = [programs / "llama-perplexity", *flags, "-f", "text.txt", "--chunks", "1", "--no-escape"]
        log = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr
        theirs = float(re.search(r"PPL = ([\d.]+)", log)[1])
        encoding = parse_setting(method, None, "auto").encoding(model, LENGTH)
        # llama-perplexity scores the second half of a chunk.
        ours = backend.score(tokens, np.arange(LENGTH // 2 + 1, LENGTH), encoding)[0].mean().exp().item()
        context = server_context([str(programs / server), *flags], folder)
        print(f"{method}: ours {ours:.4f}, llama.cpp {theirs:.4f} ({theirs / ours - 1:+.3%}); server context {context}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]).resolve(), Path(scratch))
