"""Reading format 1, which stored responses alone and implied each task's metrics by its name.

Cells are converted one by one, since a folder that has been extended holds both kinds.
"""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

Fields = dict[str, Any]

# The most targets that a sweep took by default, and its needles.
TARGETS, NEEDLES = 512, 8
# Its passkey task, which alone has no `about`, and the name that its results take beside those of today's.
OLD_PASSKEY = "passkey", "passkey-0.2"
PERPLEXITY = "the exponential of the mean loss on the input's last tokens, which are the same at every length"
RETRIEVAL = "the share of tokens that the model copies correctly from random runs hidden throughout the input"
METRICS: dict[str, list[Fields]] = {
    "text": [
        {"name": "perplexity", "about": PERPLEXITY, "kind": "perplexity", "across_tokenizers": "bits_per_byte"},
        {"name": "bits_per_byte", "kind": "loss", "judged": False},
        {"name": "context_gain", "kind": "gain", "judged": False, "baseline": "perplexity"},
    ],
    "short-text": [{"name": "short_context_cost", "kind": "cost", "judged": False, "baseline": "perplexity"}],
    "needle": [
        {"name": "retrieval", "about": RETRIEVAL, "ranked_by": "retrieval_nll", "by_depth": True},
        {"name": "retrieval_nll", "kind": "loss", "judged": False},
    ],
    "passkey": [
        {"name": "passkey", "ranked_by": "passkey_nll"},
        {"name": "passkey_nll", "kind": "loss", "judged": False},
    ],
}


def _metrics(task: str) -> list[Fields]:
    loss = {"name": f"{task}_nll", "kind": "loss", "judged": False}
    return METRICS.get(task) or [{"name": f"{task}_accuracy", "ranked_by": loss["name"]}, loss]


def header(fields: Fields, tasks: Iterable[str]) -> Fields:
    if fields["format"] != 1:
        return fields
    for info in fields["models"].values():
        if tuned := info.get("training", {}).get("tuned"):
            tuned["parent"] = tuned.pop("from")
    order = [*(task for task in METRICS if task in tasks), *sorted(set(tasks) - set(METRICS))]
    return fields | {"format": 2, "metrics": [metric | {"task": task} for task in order for metric in _metrics(task)]}


def cell(fields: Fields) -> Fields:
    if isinstance(fields["unfinished"], dict):
        return fields
    results = {task: [_result(task, old) for old in results] for task, results in fields["results"].items()}
    return fields | {"results": results, "unfinished": {old["key"]: _response(old) for old in fields["unfinished"]}}


def _response(old: Fields) -> Fields:
    return {name: old[name] for name in ("loss", "hits", "tokens")}


def _result(task: str, old: Fields) -> Fields:
    loss, hits, tokens = old["loss"], old["hits"], old["tokens"]
    scores = {metric["name"]: [loss if "kind" in metric else hits, tokens] for metric in _metrics(task)}
    if task == "text":
        scores["bits_per_byte"] = [[sum(loss) / math.log(2)], [old["bytes"]]]
    if task == "passkey":
        scores["passkey"] = [[int(right == size) for right, size in zip(hits, tokens, strict=True)], [1] * len(hits)]
    return {"key": old["key"], "response": _response(old), "scores": scores}


def is_picture(path: Path) -> bool:
    """Its plots bear no mark. Each is a PNG beside an undated SVG, with no CSV of that name as `decay` writes."""
    vector = path.with_suffix(".svg")
    if path.suffix not in (".png", ".svg") or not vector.is_file() or path.with_suffix(".csv").exists():
        return False
    return (
        b"Matplotlib" in path.read_bytes() and b"Matplotlib" in (svg := vector.read_bytes()) and b"dc:date" not in svg
    )
