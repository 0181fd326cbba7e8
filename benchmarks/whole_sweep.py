"""`ropebench sweep` beside the two peers of `benchmarks.peers`: each a process of its own, on the same tokens.

    python -m benchmarks.whole_sweep [--model NAME] [--corpus PATH] [--lengths 2k..32k] [--samples 1] [--peers stock]

Only ropebench reads and tokenizes the text, and only it also measures `crop` and the short-context costs.

With `--samples rounds`, ropebench samples in rounds. A peer needs one number of samples for all cells: the least at
which each of our claims is reached. It runs the first sample, and the time of its passes is multiplied by that number.
"""

import argparse
import itertools
import json
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.processes import python

DEFAULTS = {"model": "bundled", "corpus": "sympy", "lengths": "2k..32k", "methods": "ntk,yarn", "samples": "1"}
DEFAULTS |= {"tasks": "text,needle", "dtype": "float32", "device": "cpu"}
ROUNDS = "rounds"


def samples_for_the_claims(results: Any) -> int:
    from ropebench.files import evolve
    from ropebench.results.verdict import UNDECIDED, Verdict

    def first(cell: Any, count: int | None) -> Any:
        return evolve(cell, results={task: its[:count] for task, its in cell.results.items()})

    def claims(count: int | None) -> set[tuple[str, int, str]]:
        settings = {name: {n: first(c, count) for n, c in cells.items()} for name, cells in results.settings.items()}
        judged = Verdict(replace(results, settings=settings))
        found = ((cell.setting, cell.length, judged.judge(cell).verdict) for cell in judged.results.cells)
        return {claim for claim in found if claim[2] != UNDECIDED}

    return next(count for count in itertools.count(1) if claims(count) >= claims(None))


def write_job(options: dict[str, Any], folder: Path) -> tuple[str, float, int]:
    """Give the peers our inputs and exported settings. Return the machine, our loss, and how often they must run."""
    import torch

    import ropebench
    from ropebench.data.held_out import held_out_samples
    from ropebench.data.sources import open_corpus
    from ropebench.models import configs
    from ropebench.models.loading import describe_model
    from ropebench.options import parse_lengths, split
    from ropebench.results.model_results import model_results
    from ropebench.results.records import load_run
    from ropebench.tasks.catalog import parse_tasks

    run, lengths, model = load_run(folder / "run"), parse_lengths(options["lengths"]), describe_model(options["model"])
    config, count = run.header.settings, 1 if options["samples"] == ROUNDS else int(options["samples"])
    samples, _ = held_out_samples(open_corpus(options["corpus"]), model.encode, lengths[-1], count, [model.training])
    tasks = [spec.build(model, 0, config.targets, needles=config.needles) for spec in parse_tasks(options["tasks"])]
    inputs = {n: [{task.name: task.probe(s, n).tokens.tolist() for task in tasks} for s in samples] for n in lengths}
    (results,), cells, losses, seen = model_results(run), [], [], set()
    for method, length in ((method, length) for method in ["none", *split(options["methods"])] for length in lengths):
        cell = results.settings[method][length]
        if (key := (length, cell.encoding)) not in seen:  # No peer is made to repeat an equal cell.
            seen.add(key)
            overrides = json.loads(ropebench.export(run.folder, length, "transformers", method=method).text)
            cells.append({"length": length, "overrides": overrides})
            losses.append(results.statistic(results.metrics["perplexity"], cell, count).value)
    job = {"location": str(configs.local_path(options["model"]) or options["model"]), "inputs": inputs, "cells": cells}
    (folder / "job.json").write_text(json.dumps(options | job | {"targets": config.targets, "needles": config.needles}))
    machine = f"{json.dumps(vars(run.header.machines[0]))}, {torch.backends.cpu.get_cpu_capability()}"
    return machine, fmean(losses), samples_for_the_claims(results) if options["samples"] == ROUNDS else 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name, default in (DEFAULTS | {"peers": "stock,tuned", "keep": None}).items():
        parser.add_argument(f"--{name}", default=default)
    options = vars(parser.parse_args())
    with tempfile.TemporaryDirectory() as name:
        folder = Path(options["keep"] or name)
        flags = (f"--{key}={options[key]}" for key in DEFAULTS if options[key] != ROUNDS)
        command = ["-m", "ropebench", "sweep", *flags, "--out", folder / "run"]
        ours, again = python(*command), python(*command)
        # In a process of its own, since a child's peak memory counts what its parent held.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            machine, loss, repeats = pool.submit(write_job, options, folder).result()
        print(f"{machine}\n\n| | seconds | over ours | peak GB | over ours | mean loss |\n{'| --- ' * 6}|")
        print(f"| ropebench | {ours.seconds:.1f} | | {ours.gigabytes:.2f} | | {loss:.4f} |", flush=True)
        for peer in options["peers"].split(","):
            usage = python("-m", "benchmarks.peers", peer, folder / "job.json", folder / "result.json")
            found = json.loads((folder / "result.json").read_text())
            seconds, loss = usage.seconds + (repeats - 1) * found["seconds"], fmean(r["loss"] for r in found["results"])
            label = peer if repeats == 1 else f"{peer}, {repeats} samples at {found['seconds']:.1f} s"
            print(
                f"| {label} | {seconds:.1f} | {seconds / ours.seconds:.2f} | {usage.gigabytes:.2f} "
                f"| {usage.gigabytes / ours.gigabytes:.2f} | {loss:.4f} |",
                flush=True,
            )
    passes = next(line for line in again.output.splitlines() if "forward passes" in line)
    print(f"\nRepeating the sweep took {again.seconds:.1f} s: {passes}")


if __name__ == "__main__":
    main()
