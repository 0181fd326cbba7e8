"""The sweep's forward passes beside a tuned Transformers loop, on the same tokens.

    python -m benchmarks.forward_passes [--model NAME] [--corpus PATH] [--lengths 2k..32k] [--methods yarn]

The loop is tuned as an expert would: the weights loaded once, SDPA, no cache, and logits for the scored tokens only.
The two take turns, pass by pass. Each method reaches Transformers through `ropebench export`, so the last column
also checks that the export reproduces the sweep's perplexity.
"""

import argparse
import json
import math
import tempfile
import time

import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModelForCausalLM

import ropebench
from ropebench.corpus.samples import draw_samples
from ropebench.corpus.sources import open_corpus
from ropebench.corpus.split import unseen
from ropebench.evaluation.text import Text
from ropebench.models import configs, hardware
from ropebench.models.loading import load_model
from ropebench.models.settings import parse_setting
from ropebench.options import format_length, parse_lengths, split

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
    ours = load_model(options["model"], device, dtype)
    documents = unseen(open_corpus(options["corpus"]), ours.training)
    samples, _ = draw_samples(documents, ours.encode, lengths[-1], options["samples"])
    theirs = AutoModelForCausalLM.from_pretrained(location, dtype=dtype).to(device)
    print(f"{ours.name}, {options['dtype']}, {hardware.describe(device)}, {hardware.versions()}")
    print("| length | method | ours (s) | Transformers (s) | ratio | perplexity | difference |\n" + "| --- " * 7 + "|")

    totals = [0.0, 0.0]
    with tempfile.TemporaryDirectory() as run:
        ropebench.sweep(**options, tasks="text", targets=TARGETS, out=run)
        for length, method in ((length, method) for length in lengths for method in split(options["methods"])):
            overrides = json.loads(ropebench.export(run, length, "transformers", method=method).text)
            rotary = theirs.base_model.rotary_emb
            theirs.base_model.rotary_emb = type(rotary)(AutoConfig.from_pretrained(location, **overrides)).to(device)
            encoding = parse_setting(method, None, "auto").encoding(ours, length)
            seconds, losses = [0.0, 0.0], [0.0, 0.0]
            for sample in samples:
                probe = Text(ours, 0, TARGETS).probe(sample, length)
                started = time.perf_counter()
                losses[0] += ours.score(probe.tokens, probe.groups[0], encoding, "auto")[0].mean().item()
                between = time.perf_counter()
                ids = torch.from_numpy(probe.tokens).to(device)
                logits = theirs(ids[None], use_cache=False, logits_to_keep=TARGETS + 1).logits[0, :-1]
                losses[1] += F.cross_entropy(logits.float(), ids[-TARGETS:]).item()
                seconds = [seconds[0] + between - started, seconds[1] + time.perf_counter() - between]
            totals = [total + part for total, part in zip(totals, seconds, strict=True)]
            perplexity, expected = (math.exp(loss / len(samples)) for loss in losses)
            print(
                f"| {format_length(length)} | {method} | {seconds[0]:.2f} | {seconds[1]:.2f} "
                f"| {seconds[1] / seconds[0]:.2f} | {perplexity:.3f} | {perplexity / expected - 1:+.4%} |",
                flush=True,
            )
    print(f"| all | | {totals[0]:.2f} | {totals[1]:.2f} | {totals[1] / totals[0]:.2f} | | |")


if __name__ == "__main__":
    main()
