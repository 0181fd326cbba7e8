"""The sweep's forward passes beside a tuned Transformers loop, on the same tokens.

    python -m benchmarks.forward_passes [--model NAME] [--corpus PATH] [--lengths 2k..32k] [--methods yarn]

The loop is tuned as an expert would: the weights loaded once, SDPA, no cache, and logits for the scored tokens only.
The two take turns, pass by pass. Each method reaches Transformers through `ropebench export`, so the last column
also checks that the export reproduces the sweep's perplexity. On a GPU, the next table gives the share of
the matmul rate, and each side's peak memory beyond the weights.
"""

import argparse
import json
import math
import tempfile
import time
from functools import partial

import torch

import ropebench
from benchmarks import peers
from benchmarks.matmul_share import operations
from ropebench.data.held_out import held_out_samples
from ropebench.data.sources import open_corpus
from ropebench.kernel_bench.measure import matmul_rate, peak_bytes
from ropebench.models import configs, hardware
from ropebench.models.loading import ModelOptions, open_model
from ropebench.options import format_length, parse_lengths, split
from ropebench.rope.settings import parse_setting
from ropebench.tasks.text import Text

TARGETS = 512


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"model": "bundled", "corpus": None, "lengths": "2k..32k", "methods": "yarn"}.items():
        parser.add_argument(f"--{name}", default=default)
    parser.add_argument("--samples", type=int, default=2)
    parser.add_argument("--dtype", default="float32")
    options = vars(parser.parse_args())
    device, dtype = hardware.pick_device(None), hardware.pick_dtype(options["dtype"])
    lengths, location = parse_lengths(options["lengths"]), configs.local_path(options["model"]) or options["model"]
    backend = open_model(options["model"], ModelOptions(dtype=options["dtype"]))
    ours = backend.model
    samples, _ = held_out_samples(
        open_corpus(options["corpus"]), ours.encode, lengths[-1], options["samples"], [ours.training]
    )
    theirs = peers.load(location, {}, dtype, device)
    print(f"{ours.name}, {options['dtype']}, {hardware.describe(device)}, {hardware.versions()}")
    print("| length | method | ours (s) | Transformers (s) | ratio | perplexity | difference |\n" + "| --- " * 7 + "|")

    totals, on_gpu = [0.0, 0.0], []
    with tempfile.TemporaryDirectory() as run:
        ropebench.sweep(**options, tasks="text", targets=TARGETS, out=run)
        for length, method in ((length, method) for length in lengths for method in split(options["methods"])):
            overrides = json.loads(ropebench.export(run, length, "transformers", method=method).text)
            peers.rescale(theirs, location, overrides)
            encoding = parse_setting(method, None, "auto").encoding(ours, length)
            seconds, losses = [0.0, 0.0], [0.0, 0.0]
            peaks = []
            if device.type == "cuda":  # There the first pass at each length plans its kernels.
                probe = Text(ours, 0, TARGETS).probe(samples[0], length)
                passes = (
                    partial(backend.score, probe.tokens, probe.groups[0], encoding),
                    partial(peers.tuned, theirs, torch.from_numpy(probe.tokens).to(device), None, TARGETS),
                )
                peaks = [peak_bytes(run, device) / 1e9 for run in passes]
            for sample in samples:
                probe = Text(ours, 0, TARGETS).probe(sample, length)
                started = time.perf_counter()
                losses[0] += backend.score(probe.tokens, probe.groups[0], encoding)[0].mean().item()
                between = time.perf_counter()
                ids = torch.from_numpy(probe.tokens).to(device)
                losses[1] += peers.tuned(theirs, ids, None, TARGETS)["loss"]
                seconds = [seconds[0] + between - started, seconds[1] + time.perf_counter() - between]
            totals = [total + part for total, part in zip(totals, seconds, strict=True)]
            if peaks:
                share = operations(theirs, length) * len(samples) / matmul_rate(device, dtype) / seconds[0]
                on_gpu.append(f"| {format_length(length)} | {share:.0%} | {peaks[0]:.2f} | {peaks[1]:.2f} |")
            perplexity, expected = (math.exp(loss / len(samples)) for loss in losses)
            print(
                f"| {format_length(length)} | {method} | {seconds[0]:.3g} | {seconds[1]:.3g} "
                f"| {seconds[1] / seconds[0]:.2f} | {perplexity:.3f} | {perplexity / expected - 1:+.4%} |",
                flush=True,
            )
    print(f"| all | | {totals[0]:.3g} | {totals[1]:.3g} | {totals[1] / totals[0]:.2f} | | |")
    if on_gpu:
        print(
            "\n| length | of the matmul rate | ours (GB) | Transformers (GB) |", "| --- " * 4 + "|", *on_gpu, sep="\n"
        )


if __name__ == "__main__":
    main()
