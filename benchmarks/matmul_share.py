"""A float32 forward pass as a share of this processor's matmul rate, and beside llama.cpp on the same weights.

    python -m benchmarks.matmul_share --model EleutherAI/pythia-70m --lengths 2k,8k [--llama-bench PROGRAM] [--profile]

The operations counted are those that the result needs: causal attention, and in the top layer and the output only the
scored tokens. llama.cpp's prompt processing forms the logits of one token, where ours forms those of 512.
"""

import argparse
import json
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks import peers
from ropebench.kernel_bench.measure import matmul_rate
from ropebench.models.loading import ModelOptions, open_model
from ropebench.options import format_length, parse_lengths

TARGETS, REPEATS = 512, 4


def operations(model: Any, length: int) -> float:
    config = model.config
    width, layers = config.hidden_size, config.num_hidden_layers
    key_width = width * getattr(config, "num_key_value_heads", config.num_attention_heads) // config.num_attention_heads
    layer = sum(weight.numel() for weight in model.base_model.layers[0].parameters() if weight.ndim == 2)
    below = (layers - 1) * length * (2 * layer + 2 * width * length)
    top = length * 4 * width * key_width + TARGETS * (2 * layer - 4 * width * key_width + 4 * width * length)
    return below + top + TARGETS * 2 * width * config.vocab_size


def write_gguf(model: Any, path: Path) -> None:
    """For timing only: it has no tokenizer, and its rows are not reordered for llama.cpp's layout of the heads."""
    import gguf

    config = model.config
    kind = {"llama": gguf.MODEL_ARCH.LLAMA, "gpt_neox": gguf.MODEL_ARCH.GPTNEOX}[config.model_type]
    writer, head = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[kind]), config.hidden_size // config.num_attention_heads
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(getattr(config, "num_key_value_heads", config.num_attention_heads))
    writer.add_rope_dimension_count(int(head * config.rope_parameters.get("partial_rotary_factor", 1)))
    writer.add_layer_norm_eps(1e-5)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_parallel_residual(getattr(config, "use_parallel_residual", False))
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    names = gguf.get_tensor_name_map(kind, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight", ".bias")), weight.detach().numpy())
    for write in (
        writer.write_header_to_file,
        writer.write_kv_data_to_file,
        writer.write_tensors_to_file,
        writer.close,
    ):
        write()


def llama_seconds(program: str, path: Path, length: int) -> float:
    """The better of its two forms of attention."""
    flags = ["-m", path, "-p", length, "-n", 0, "-t", torch.get_num_threads(), "-r", 1, "-fa", "0,1", "-o", "json"]
    report = subprocess.run([program, *map(str, flags), "--no-warmup"], capture_output=True, check=True).stdout
    return min(row["avg_ns"] for row in json.loads(report)) / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"model": "EleutherAI/pythia-70m", "lengths": "2k,8k", "llama-bench": None}.items():
        parser.add_argument(f"--{name}", default=default)
    parser.add_argument("--profile", action="store_true")
    asked, cpu = parser.parse_args(), torch.device("cpu")
    backend, plain = (
        open_model(asked.model, ModelOptions(device="cpu")),
        peers.load(asked.model, {}, torch.float32, cpu),
    )
    rate = matmul_rate(cpu, torch.float32)
    print(
        f"{asked.model}, {backend.machine.device}, {torch.backends.cpu.get_cpu_capability()}: {rate / 1e9:.0f} GFLOP/s"
    )
    print("| length | ours (s) | of the matmul rate | llama.cpp (s) | ratio |\n" + "| --- " * 5 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        if asked.llama_bench:
            write_gguf(plain, Path(scratch, "model.gguf"))
        for length in parse_lengths(asked.lengths):
            tokens = np.random.default_rng(0).choice(backend.model.ordinary_tokens, length)
            inputs, times = (tokens, np.arange(length - TARGETS, length), backend.model.published.encoding(length)), []
            for _ in range(REPEATS):
                started = time.perf_counter()
                backend.score(*inputs)
                times.append(time.perf_counter() - started)
            row = f"| {format_length(length)} | {min(times):.2f} | {operations(plain, length) / rate / min(times):.0%} "
            theirs = asked.llama_bench and llama_seconds(asked.llama_bench, Path(scratch, "model.gguf"), length)
            print(row + (f"| {theirs:.2f} | {theirs / min(times):.2f} |" if theirs else "| | |"), flush=True)
            if asked.profile:
                with torch.profiler.profile() as profile:
                    backend.score(*inputs)
                print(profile.key_averages().table("self_cpu_time_total", row_limit=12))


if __name__ == "__main__":
    main()
