"""What a checkpoint folder says of its training. `training` writes it, and sweeps and plots read it."""

import csv
import io
from pathlib import Path
from typing import Any

import numpy as np

from ropebench.files import digest, read_json, read_record, write_atomically
from ropebench.options import format_length, format_number
from ropebench.results.records import FineTuning, TrainingInfo

TRAINING, CURVE = "training.json", "curve.csv"
# column: decimals
CURVE_COLUMNS = {"step": 0, "length": 0, "loss": 4, "gradient_norm": 3, "seconds": 1}
CURVE_POINTS = 100


def write_curve(folder: Path, curve: list[list[float]]) -> None:
    rows = (",".join(f"{x:.{digits}f}" for x, digits in zip(row, CURVE_COLUMNS.values(), strict=True)) for row in curve)
    write_atomically(folder / CURVE, "\n".join([",".join(CURVE_COLUMNS), *rows, ""]))


def recipe_name(settings: dict[str, Any]) -> str:
    """The name that a recipe's seeds share."""
    if parent := settings.get("from"):
        return f"{parent['recipe']}, tuned at {format_length(settings['length'])} under {settings['scaling']}"
    position = settings.get("position", "rope")
    return position if settings["base"] is None else f"{position} base={format_number(settings['base'])}"


def recipe_id(settings: dict[str, Any]) -> str:
    """Equal for runs that differ only in their seeds."""
    parent = settings.get("from")
    return digest(settings | {"seed": None, "from": parent and parent["recipe_id"]})


def describe_training(folder: Path) -> TrainingInfo | None:
    """A checkpoint's recipe and thinned curve, or None if `ropebench train` did not make it."""
    if not (folder / TRAINING).is_file() or "command" not in read_json(folder / TRAINING):
        return None

    def describe(settings: dict[str, Any], **_: object) -> TrainingInfo:
        parent, position = settings.get("from"), settings.get("position", "rope")
        tuned = parent and FineTuning(parent["recipe_id"], settings["scaling"], settings["length"])
        facts = recipe_name(settings), recipe_id(settings), settings["seed"], position, settings["base"]
        return TrainingInfo(*facts, _thinned(folder / CURVE), tuned)

    return read_record(folder / TRAINING, describe, f"Restore it and {CURVE}.")


def _thinned(path: Path) -> dict[str, list[float]]:
    """The mean loss and the largest gradient norm of each stretch of steps, so that a spike stays visible."""
    rows = list(csv.DictReader(io.StringIO(path.read_text(encoding="utf-8-sig")))) if path.is_file() else []
    summaries: dict[str, Any] = {"step": np.max, "loss": np.mean, "gradient_norm": np.max}
    parts = np.array_split(np.array(rows), min(CURVE_POINTS, len(rows))) if rows else []
    return {
        name: [round(float(summary([float(row[name]) for row in part])), 3) for part in parts]
        for name, summary in summaries.items()
    }
