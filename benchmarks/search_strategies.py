"""The three search strategies from one starting table, each judged along its way on the same held-out samples.

    python -m benchmarks.search_strategies --model DIR --length 1k --out DIR

Evolution gets LongRoPE's published budget of 1,344 tables on 5 documents, and greedy the same. Gradient search gets the
command's default. The seconds are those of the strategies' own passes; judging them is not counted.
"""

import argparse
import inspect
import math
import tempfile
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

import ropebench
from ropebench.evaluation.prepare import DataOptions
from ropebench.factor_search.context import SearchOptions, open_context
from ropebench.factor_search.objective import Table
from ropebench.factor_search.refine import explore
from ropebench.files import write_atomically
from ropebench.models import hardware
from ropebench.models.loading import ModelOptions
from ropebench.options import format_length
from ropebench.report import search_report, style
from ropebench.results.records import TrailPoint
from ropebench.rope.settings import parse_setting
from ropebench.tables import write_csv

PUBLISHED_BUDGET = 1344 * 5
# Each judged point costs at least this many times the one before.
SPACING = 1.25


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"model": "bundled", "length": "8k", "start": "yarn", "out": "results/strategies"}.items():
        parser.add_argument(f"--{name}", default=default)
    for name, number in {"samples": 32, "seed": 0, "budget": PUBLISHED_BUDGET}.items():
        parser.add_argument(f"--{name}", type=int, default=number)
    default_budget = inspect.signature(ropebench.search).parameters["budget"].default
    parser.add_argument("--gradient-budget", type=int, default=default_budget)
    asked, trails = parser.parse_args(), {}
    budgets = {"gradient": asked.gradient_budget}
    with tempfile.TemporaryDirectory() as scratch:
        data = DataOptions(samples=asked.samples, seed=asked.seed)
        options = SearchOptions(length=asked.length, model=asked.model, run_with=ModelOptions(), data=data, out=scratch)
        with open_context("search", options, {}) as context:
            model, objective = context.model, context.objective
            start = Table.of(parse_setting(asked.start, None, "auto").table(model, context.length), model.geometry)
            objective.loss(start, context.splits.validation)  # Neither kind of pass is timed cold.
            objective.gradient(start, context.splits.validation[0])
            for strategy in ("gradient", "evolution", "greedy"):
                steps, kept = explore(context, start, strategy, budgets.get(strategy, asked.budget), True, math.inf), []
                for step in steps:
                    if not kept or step.passes >= SPACING * kept[-1].passes or step is steps[-1]:
                        kept.append(step)
                trails[strategy] = [
                    {"passes": s.passes, "seconds": s.seconds, "loss": objective.loss(s.table, context.splits.test)}
                    for s in kept
                ]

    out, final = Path(asked.out), trails["evolution"][-1]
    out.mkdir(parents=True, exist_ok=True)
    write_csv(
        out / "strategies.csv", pd.DataFrame({"strategy": name} | step for name in trails for step in trails[name])
    )
    title = f"Trained at {format_length(model.geometry.trained_length)}, searched at {format_length(context.length)}"
    title += f" from {asked.start}; {hardware.describe(objective.backend.device)}"
    with style.paper():
        figure = Figure((9.2, 3.4))
        for axes, cost in zip(figure.subplots(1, 2, sharey=True), ("seconds", "passes"), strict=True):
            search_report.draw_trails(
                axes,
                {name: [TrailPoint(**step) for step in trail[1:]] for name, trail in trails.items()},
                cost,
                lowest=False,
            )
            axes.axhline(trails["gradient"][0]["loss"], color="0.4", linestyle=":", linewidth=1, label="start")
            axes.set_xscale("log")
            style.plain_numbers(axes.xaxis)
        figure.axes[0].set_ylabel(f"text + needle loss ({len(context.splits.test)} held-out samples)")
        figure.legend(*axes.get_legend_handles_labels(), loc="outside right center")
        figure.suptitle(title)
        style.save(figure, out / "strategies")
    lines = [title, "", "| strategy | passes | seconds | held-out loss |", "| --- " * 4 + "|"]
    ends = {"start": trails["gradient"][0]} | {name: trail[-1] for name, trail in trails.items()}
    lines += [f"| {name} | {end['passes']} | {end['seconds']:.1f} | {end['loss']:.3f} |" for name, end in ends.items()]
    # The first point from which it stays there, so that a lucky one does not count.
    ahead = [
        s for n, s in enumerate(trails["gradient"]) if all(t["loss"] <= final["loss"] for t in trails["gradient"][n:])
    ]
    if ahead and ahead[0]["seconds"]:
        seconds, ratio = ahead[0]["seconds"], final["seconds"] / ahead[0]["seconds"]
        lines += [
            "",
            f"Gradient search reaches evolution's loss in {seconds:.2f} s: 1/{ratio:.0f} of its time.",
        ]
    else:
        lines += ["", "Evolution gained nothing." if ahead else "Gradient search does not reach evolution's loss."]
    write_atomically(out / "strategies.md", "\n".join(lines) + "\n")
    print("\n".join(lines))


if __name__ == "__main__":
    main()
