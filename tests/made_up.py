"""Runs made up by hand, as files of format 1."""

from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from helpers import write_json

from ropebench import Geometry, parse_method
from ropebench.results.model_results import model_results
from ropebench.results.records import load_run
from ropebench.results.verdict import Verdict
from ropebench.rope.config import RopeConfig

GEOMETRY = Geometry(16, 1e4, 1024)


def cell(setting, length, loss, hits=64, nll=0.1, model="m", samples=4):
    """Per-sample values, or one value for all samples. `hits` are of 64 needle tokens."""
    size = max(samples if np.ndim(x) == 0 else len(x) for x in (loss, hits, nll))
    losses, hits, nlls = (np.broadcast_to(x, size).tolist() for x in (loss, hits, nll))
    key = f"{setting} {length}"
    text = [{"key": key, "loss": [10 * x], "hits": [0], "tokens": [10], "bytes": 30} for x in losses]
    needle = [{"key": key, "loss": [64 * x], "hits": [n], "tokens": [64]} for x, n in zip(nlls, hits, strict=True)]
    name, _, base = setting.partition(" base=")
    method, _, factor = name.partition(" x")
    encoding = parse_method(method).encode(GEOMETRY, length).as_dict()
    where = {"model": model, "setting": setting, "length": length, "method": method, "base": float(base or 1e4)}
    rule = {
        "factor": float(factor or 1),
        "fixed_factor": bool(factor),
        "encoding": encoding,
        "short_encoding": encoding,
    }
    results = {"text": text, "short-text": text, "needle": needle}
    return SimpleNamespace(**where, **rule, results=results, failures={}, unfinished=[])


def make_run(*cells, corpus="c", documents=range(64), hashes=range(64)):
    settings = {"corpus": corpus, "targets": 10, "dtype": "float32", "span": 2048, "seed": 0, "protocol": 1}
    published = RopeConfig({"rope_type": "default", "rope_theta": 1e4}, 16, 1024, 1024)
    info = {"geometry": asdict(GEOMETRY), "reference_length": 1024, "published": asdict(published), "hash": "0"}
    info |= {"config": {"model_type": "llama", "nested": False, "layout": "half", "max_position_embeddings": 1024}}
    info["config"]["rope_parameters"] = published.parameters
    info |= {"samples": [{"document": str(d), "hash": str(h)} for d, h in zip(documents, hashes, strict=False)]}
    models = {item.model: info | {"source": item.model} for item in cells}
    write_json(Path("run.json"), {"format": 1, "settings": settings, "models": models})
    Path("cells").mkdir(exist_ok=True)
    for path in Path("cells").iterdir():
        path.unlink()
    for number, item in enumerate(cells):
        write_json(Path("cells", f"{number}.json"), vars(item))
    return load_run(Path())


def verdict(*cells, **options):
    return Verdict(model_results(make_run(*cells, **options))[0])
