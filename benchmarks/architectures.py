"""Every rotary model type in the installed Transformers, as a tiny random checkpoint, against plain Transformers.

    python -m benchmarks.architectures [TYPE ...] [--cache FOLDER] [--out FILE.csv] [--memory N]

The exit status is 1 if a type is measured wrongly or gives a traceback, or if fewer than 90% of those built agree.
"""

import argparse
import csv
import gc
import json
import math
import sys
import traceback
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch.profiler import ProfilerActivity, profile

import ropebench
from benchmarks import tiny_models
from ropebench import Placement, UsageError, terminal
from ropebench.data.held_out import held_out_samples
from ropebench.data.sources import open_corpus
from ropebench.models.configs import one_line, quiet
from ropebench.models.decoding import Decoder
from ropebench.models.loading import ModelOptions, open_model
from ropebench.models.local import LocalBackend
from ropebench.rope.settings import parse_setting

LENGTH, TARGETS = 160, 32
TOLERANCE, REQUIRED_SHARE = 1e-3, 0.9
AGREES, REFUSED, WRONG, TRACEBACK, NOT_BUILT = "agrees", "refused", "wrong", "traceback", "not built"
COLUMNS = ("type", "outcome", "attention", "decoding", "none", "yarn", "yarn_effect", "cached", "memory", "reason")


@torch.no_grad()
def plain_losses(folder: Path, overrides: dict[str, Any], tokens: np.ndarray) -> torch.Tensor:
    with quiet(transformers):
        config = transformers.AutoConfig.from_pretrained(folder, **overrides)
        options = {"config": config, "dtype": torch.float32, "attn_implementation": "eager"}
        model = tiny_models.auto_class(config).from_pretrained(folder, **options).eval()
        ids = torch.from_numpy(tokens)
        logits = model(input_ids=ids[None, :-1], use_cache=False).logits[0]
    return F.cross_entropy(logits[-TARGETS:], ids[-TARGETS:], reduction="none")


@torch.inference_mode()
def cached_gap(backend: LocalBackend, method: str, tokens: np.ndarray) -> float:
    """The largest difference in a logit between an uncached pass, and decoding in two branches of one prefill."""
    ids = torch.from_numpy(tokens)[None]
    placement = Placement(parse_setting(method, None, "auto").encoding(backend.model, LENGTH), LENGTH, backend.device)
    expected = backend.network.logits(backend.network(ids, 4, placement, "reference", ()))
    prefilled, gaps = Decoder.empty(backend, placement), []
    prefilled.feed(ids[:, :-12])
    for rows in (1, 2):
        branch = prefilled.branch(rows)
        logits = torch.cat([branch.feed(step.expand(rows, -1)) for step in ids[:, -12:].split([9, 1, 1, 1], 1)], 1)
        gaps.append(((logits - expected).abs().max() / expected.std()).item())
    return max(gaps)


def table_gradient(backend: LocalBackend, tokens: np.ndarray) -> torch.Tensor:
    """What `search` follows."""
    encoding = parse_setting("yarn", None, "auto").encoding(backend.model, len(tokens))
    placement = Placement(encoding, len(tokens) - 1, backend.device)
    logs = torch.zeros(len(encoding.frequencies) + 1, dtype=torch.float64, requires_grad=True)
    placement.vary(placement.near.frequencies / logs[:-1].exp(), encoding.attention_factor * logs[-1].exp())
    losses, _ = backend.losses(tokens, np.arange(len(tokens) - TARGETS, len(tokens)), placement)
    return torch.autograd.grad(losses.mean(), logs)[0]


def peak_bytes(backend: LocalBackend, length: int, gradients: bool) -> int:
    """The most that PyTorch holds at once during one pass, beyond the weights."""
    tokens = np.random.default_rng(0).integers(tiny_models.VOCABULARY, size=length)
    gc.collect()  # Garbage that was freed inside the profile would lower the peak.
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        if gradients:
            table_gradient(backend, tokens)
        else:
            backend.score(tokens, np.arange(length - TARGETS, length), backend.model.published.encoding(length))
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return int(np.cumsum([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]).max())


def compare(folder: Path, out: Path) -> dict[str, Any]:
    """Each gap is relative. `none` and `yarn` are in perplexity, between a sweep and Transformers with its export."""
    trained = tiny_models.TRAINED_LENGTH
    backend = open_model(folder, ModelOptions(device="cpu", trained_length=trained))
    model = backend.model
    options = {"lengths": LENGTH, "targets": TARGETS, "samples": 1, "tasks": "text", "trained_length": trained}
    summary = ropebench.sweep(model=folder, methods="yarn", device="cpu", out=out, **options)
    measured = summary[(summary.length == LENGTH) & (summary.metric == "perplexity")].set_index("setting").value
    tokens = held_out_samples(open_corpus(None), model.encode, LENGTH, 1)[0][0].tokens.copy()
    tokens[0] = tokens[0] if model.bos is None else model.bos
    row: dict[str, Any] = {"attention": model.config.attention, "reason": model.config.attention_reason}
    row["decoding"] = "cached" if backend.network.caches_exactly else "uncached"
    row["yarn_effect"] = abs(measured["yarn"] / measured["none"] - 1)
    for method in ("none", "yarn"):
        try:
            overrides = json.loads(ropebench.export(out, LENGTH, "transformers", method=method).text)
        except UsageError:
            row["reason"] = f"It is measured, but Transformers cannot be given {method} for it."
            continue
        row[method] = abs(measured[method] / math.exp(plain_losses(folder, overrides, tokens).mean()) - 1)
    row["cached"] = cached_gap(backend, "yarn" if model.tables_only else "self-extend", tokens)
    if not 0 < table_gradient(backend, tokens).norm() < math.inf:
        return row | {"outcome": WRONG, "reason": "The gradient for its table is zero or not finite."}
    if not model.tables_only:  # What `explain` says from the config, against what the layers were seen to do.
        seen = {layer.index: layer.rope for layer in backend.network.layers.values()}
        said = {index for layer in ropebench.explain(folder) for index in layer["layers_without_positions"]}
        if any((index in said) == bool(rope) for index, rope in seen.items()):
            return row | {"outcome": WRONG, "reason": f"explain says that layers {said} have no positions."}
    gaps = [row[key] for key in ("none", "yarn", "cached") if key in row]
    return row | {
        "outcome": WRONG if not all(gap <= TOLERANCE for gap in gaps) else AGREES if "yarn" in row else REFUSED
    }


def examine(model_type: str, cache: Path, memory_length: int | None) -> dict[str, Any]:
    folder = cache / model_type
    try:
        if not (folder / "tokenizer_config.json").exists():
            tiny_models.build(folder, model_type)
        plain_losses(folder, {}, np.arange(1, tiny_models.TRAINED_LENGTH))
    except Exception as error:
        return {"outcome": NOT_BUILT, "reason": f"{type(error).__name__}: {one_line(error)}"}
    try:
        with TemporaryDirectory() as out, terminal.silenced(True), quiet(transformers):
            row = compare(folder, Path(out))
            if memory_length:
                backend = open_model(folder, ModelOptions(device="cpu", trained_length=tiny_models.TRAINED_LENGTH))
                short, long = (peak_bytes(backend, length, False) for length in (memory_length, 4 * memory_length))
                row["memory"] = f"{long / short:.2f}"
            return row
    except UsageError as error:
        return {"outcome": REFUSED, "reason": str(error)}
    except Exception as error:
        traceback.print_exc(limit=-4)
        return {"outcome": TRACEBACK, "reason": f"{type(error).__name__}: {one_line(error)}"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("types", nargs="*", help="By default, all.")
    parser.add_argument("--cache", type=Path, help="Keep the checkpoints here, and use them again.")
    parser.add_argument("--out", type=Path, help="Write a row for each type to this CSV file.")
    parser.add_argument("--memory", type=int, metavar="N", help="Also give peak memory at 4N tokens over that at N.")
    options, rows = parser.parse_args(), []
    with TemporaryDirectory() as scratch:
        for model_type in options.types or tiny_models.rotary_types():
            row = {"type": model_type} | examine(model_type, options.cache or Path(scratch), options.memory)
            rows.append({key: f"{value:.1e}" if isinstance(value, float) else value for key, value in row.items()})
            print(*(rows[-1].get(key) or "-" for key in COLUMNS), flush=True)
    if options.out:
        with options.out.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, COLUMNS, lineterminator="\n")
            writer.writeheader()
            writer.writerows(rows)
    counts = Counter(row["outcome"] for row in rows)
    print(f"Transformers {transformers.__version__}:", ", ".join(f"{n} {name}" for name, n in counts.most_common()))
    built = len(rows) - counts[NOT_BUILT]
    sys.exit(bool(counts[WRONG] or counts[TRACEBACK] or counts[AGREES] < REQUIRED_SHARE * built))


if __name__ == "__main__":
    main()
