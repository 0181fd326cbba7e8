"""`ropebench extend`: from a model to a checkpoint that works at a longer length, and the verdict on it."""

import gc
import math
import shlex
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import pandas as pd

from ropebench import outputs
from ropebench.data.sources import Source
from ropebench.distributed import on_rank_zero
from ropebench.engines.formats import TARGETS
from ropebench.errors import UsageError, choose, require
from ropebench.evaluation.plan import default_needles, default_targets
from ropebench.evaluation.prepare import DataOptions
from ropebench.evaluation.rounds import MOST_SAMPLES, deadline_after
from ropebench.evaluation.sweep import sweep
from ropebench.models.loading import ModelOptions
from ropebench.options import Listed, format_length, parse_length
from ropebench.rope.settings import parse_settings
from ropebench.tasks.catalog import TaskSpec, parse_tasks
from ropebench.terminal import log
from ropebench.training import extended_folder, model_card
from ropebench.training.distillation import Budget
from ropebench.training.extension import Extension, plan_extension

DEFAULT_TASKS = ("text", "needle", "passkey")
MAX_STEPS = 10**7
# Of `--minutes`. The rest is for loading, saving and the check.
TRAINING_SHARE = 0.65
MIN_CHECK_MINUTES = 0.01


def extend(
    *,
    length: str | int,
    out: str | Path,
    model: str | Path | None = None,
    corpus: Source | None = None,
    field: str = "text",
    encoding: str | None = None,
    pack: bool = False,
    minutes: float | None = None,
    steps: int | None = None,
    engine: str = "transformers",
    methods: Listed = "yarn,self-extend",
    tasks: Listed | None = None,
    samples: int | None = None,
    trained_length: str | int | None = None,
    device: str | None = None,
    dtype: str | None = None,
    seed: int = 0,
) -> pd.DataFrame:
    """Train what the folder lacks, and return the check's summary. `attrs["folder"]` names the check's run folder.

    The options are those of the command.
    """
    deadline, size = deadline_after(minutes), parse_length(length, "--length")
    folder, engine = Path(out).expanduser(), choose("engine", engine, TARGETS)
    budget = _budget(steps, minutes)
    parse_settings(methods, None, "auto")
    specs = parse_tasks(DEFAULT_TASKS if tasks is None else tasks)
    require("peft", "extend")
    on_rank_zero(lambda: extended_folder.check_ours(folder))
    options = ModelOptions(trained_length=trained_length, device=device, dtype=dtype)
    data = DataOptions(corpus=corpus, field=field, encoding=encoding, pack=pack, samples=samples, seed=seed)
    extension = plan_extension(model, options, data, size, engine, budget)
    too_long = _too_long(extension, specs)
    if tasks is not None and too_long:
        raise UsageError(f"{' '.join(too_long.values())} Choose other --tasks.")
    for reason in too_long.values():
        log(f"{reason} The check leaves it out.")

    words: dict[str, object] = {"model": model, "corpus": corpus, "field": None if field == "text" else field}
    words |= {"encoding": encoding, "pack": pack, "length": format_length(size), "trained-length": trained_length}
    words |= {"engine": None if engine == "transformers" else engine, "dtype": dtype, "steps": steps}
    extension.record["command"] = _command(words | {"minutes": minutes, "seed": seed, "out": out})
    with ExitStack() as stack:
        on_rank_zero(lambda: stack.enter_context(outputs.claim(folder, "extend", [model_card.CARD])))
        extension.train(folder)
        gc.collect()  # The check needs the student's memory.
        left = minutes and on_rank_zero(lambda: max(MIN_CHECK_MINUTES, (deadline - time.monotonic()) / 60))
        log(f"Checking {folder} against the original, on text that neither has read.")
        summary = sweep(
            model=model,
            against={model_card.LABEL: folder},
            corpus=corpus,
            field=field,
            encoding=encoding,
            pack=pack,
            methods=methods,
            lengths=[extension.model.geometry.trained_length, size],
            tasks=[name for name in DEFAULT_TASKS if name not in too_long] if tasks is None else tasks,
            samples=samples,
            minutes=left,
            trained_length=trained_length,
            device=device,
            dtype=dtype or extension.record["settings"]["dtype"],  # Each model would otherwise take its own.
            out=folder / extended_folder.CHECK,
        )
        on_rank_zero(lambda: model_card.write(folder))
    return summary


def _budget(steps: int | None, minutes: float | None) -> Budget:
    if steps is not None and not 1 <= steps <= MAX_STEPS:
        raise UsageError(f"--steps must be from 1 to {MAX_STEPS:,}, not {steps}.")
    return Budget(steps or math.inf, TRAINING_SHARE * 60 * (minutes or math.inf))


def _too_long(extension: Extension, specs: list[TaskSpec]) -> dict[str, str]:
    """For each task that the reference's length has no room for, a sentence. The check would find it after training."""
    model, reasons = extension.model, {}
    trained = model.geometry.trained_length
    samples = [replace(extension.held_out, index=index) for index in range(MOST_SAMPLES)]
    for spec in specs:
        task = spec.build(model, 0, default_targets(model, trained), needles=default_needles(model, trained))
        if (needed := max(map(task.minimum_length, samples))) > trained:
            reasons[spec.name] = f"The {spec.name} task needs {needed} tokens, and the trained length is {trained}."
    return reasons


def _command(options: dict[str, object]) -> str:
    """For the model card, which gets published. So of an absolute path it keeps only the last part."""
    words = ["ropebench", "extend"]
    for name, value in options.items():
        if value is True:
            words.append(f"--{name}")
        elif value is not None and value is not False:
            for text in map(str, value if isinstance(value, list | tuple) else [value]):
                words += [f"--{name}", Path(text).name if Path(text).is_absolute() else text]
    return shlex.join(words)
