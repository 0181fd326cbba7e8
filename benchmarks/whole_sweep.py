"""`ropebench sweep` beside the two peers of `benchmarks.peers`: each a process of its own, on the same tokens.

    python -m benchmarks.whole_sweep [--model NAME] [--corpus PATH] [--lengths 2k..32k] [--samples 1] [--peers stock]

Only ropebench reads and tokenizes the text, and only it also measures `crop` and the short-context costs.
"""

import argparse
import json
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.processes import python

DEFAULTS = {"model": "bundled", "corpus": "sympy", "lengths": "2k..32k", "methods": "ntk,yarn", "samples": "1"}
DEFAULTS |= {"tasks": "text,needle", "dtype": "float32", "device": "cpu"}


def write_job(options: dict[str, Any], folder: Path) -> tuple[str, float]:
    """Give the peers our inputs and our exported settings. Return the machine, and our mean loss on those cells."""
    import ropebench
    from ropebench.data.held_out import held_out_samples
    from ropebench.data.sources import open_corpus
    from ropebench.models import configs
    from ropebench.models.loading import ModelOptions, open_model
    from ropebench.options import parse_lengths, split
    from ropebench.results.model_results import model_results
    from ropebench.results.records import load_run
    from ropebench.tasks.catalog import TASKS

    run, lengths = load_run(folder / "run"), parse_lengths(options["lengths"])
    model, targets = open_model(options["model"], ModelOptions(device="cpu")).model, run.header.settings.targets
    samples, _ = held_out_samples(
        open_corpus(options["corpus"]), model.encode, lengths[-1], int(options["samples"]), [model.training]
    )
    tasks = {name: TASKS[name](model, 0, targets) for name in split(options["tasks"])}
    inputs = {
        length: [
            {name: task.probe(sample, length).tokens.tolist() for name, task in tasks.items()} for sample in samples
        ]
        for length in lengths
    }
    (grid,), cells, losses, seen = model_results(run), [], [], set()
    for method, length in ((method, length) for method in ["none", *split(options["methods"])] for length in lengths):
        cell = grid.settings[method][length]
        if (key := (length, cell.encoding)) not in seen:  # No peer is made to repeat an equal cell.
            seen.add(key)
            overrides = json.loads(ropebench.export(run.folder, length, "transformers", method=method).text)
            cells.append({"length": length, "overrides": overrides})
            losses.append(grid.mean(grid.metrics["perplexity"], cell))
    location = str(configs.local_path(options["model"]) or options["model"])
    job = options | {"location": location, "targets": targets, "inputs": inputs, "cells": cells}
    (folder / "job.json").write_text(json.dumps(job))
    return json.dumps(vars(run.header.machines[0])), fmean(losses)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name, default in (DEFAULTS | {"peers": "stock,tuned"}).items():
        parser.add_argument(f"--{name}", default=default)
    options = vars(parser.parse_args())
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        command = [
            "-m",
            "ropebench",
            "sweep",
            *(f"--{key}={options[key]}" for key in DEFAULTS),
            "--out",
            folder / "run",
        ]
        ours, again = python(*command), python(*command)
        # In a process of its own, since a child's peak memory counts what its parent held.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            machine, loss = pool.submit(write_job, options, folder).result()
        print(f"{machine}\n\n| | seconds | over ours | peak GB | over ours | mean loss |\n{'| --- ' * 6}|")
        print(f"| ropebench | {ours.seconds:.1f} | | {ours.gigabytes:.2f} | | {loss:.4f} |", flush=True)
        for peer in options["peers"].split(","):
            usage = python("-m", "benchmarks.peers", peer, folder / "job.json", folder / "result.json")
            loss = fmean(result["loss"] for result in json.loads((folder / "result.json").read_text()))
            print(
                f"| {peer} | {usage.seconds:.1f} | {usage.seconds / ours.seconds:.2f} | {usage.gigabytes:.2f} "
                f"| {usage.gigabytes / ours.gigabytes:.2f} | {loss:.4f} |",
                flush=True,
            )
    passes = next(line for line in again.output.splitlines() if "forward passes" in line)
    print(f"\nRepeating the sweep took {again.seconds:.1f} s: {passes}")


if __name__ == "__main__":
    main()
