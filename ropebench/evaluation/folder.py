"""Choosing a sweep's folder, and keeping unlike results out of it."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from ropebench import runs
from ropebench.corpus.samples import Sample
from ropebench.errors import UsageError
from ropebench.evaluation.plan import reference_length
from ropebench.files import digest, slug
from ropebench.models.model import Model
from ropebench.options import format_length


def describe_model(model: Model, samples: list[Sample]) -> dict[str, Any]:
    return {
        "source": model.source,
        "hash": model.fingerprint,
        "geometry": asdict(model.geometry),
        "reference_length": reference_length(model, len(samples[0].tokens)),
        "published": asdict(model.published),
        "config": model.config,
        "samples": [{"document": sample.document, "hash": sample.hash} for sample in samples],
    }


def default_folder(name: str, entry: dict[str, Any], settings: dict[str, Any]) -> Path:
    words = slug(name.rpartition("/")[2]), slug(settings["corpus"]), format_length(settings["span"])
    identity = digest([settings, entry["hash"], entry["geometry"], entry["samples"][0]["hash"]])
    return Path("results", "-".join(filter(None, [*words, identity[:6]])))


def open_run(folder: Path, name: str, entry: dict[str, Any], settings: dict[str, Any]) -> runs.Run:
    """The folder's run, or a new one, with this model entered in its header. Nothing is written."""
    if not (folder / runs.RUN).exists():
        if clash := next(
            (file for file in ("summary.csv", "summary.md", runs.CELLS) if (folder / file).exists()), None
        ):
            raise UsageError(f"{folder} has a {clash} that is not a sweep's. Choose another --out.")
        return runs.Run(folder, {"format": runs.FORMAT, "settings": settings, "models": {name: entry}}, {})
    run = runs.load_run(folder)

    def refuse(difference: str) -> UsageError:
        return UsageError(
            f"{folder} holds a run with {difference}. Unlike results never share a table: choose another --out."
        )

    for key, value in settings.items():
        if (held := run.header["settings"].get(key)) != value:
            hint = f" (--{key} {held} would match it)" if key in ("span", "targets") else ""
            raise refuse(f"{key} {held}, not {value}{hint}")
    stored = run.header["models"].setdefault(name, entry)
    if stored["hash"] != entry["hash"]:
        raise refuse(f"other weights under the name {name}")
    if stored["geometry"] != entry["geometry"]:
        raise refuse(f"the trained length {stored['geometry']['trained_length']}")
    if any(old["hash"] != new["hash"] for old, new in zip(stored["samples"], entry["samples"], strict=False)):
        raise refuse("other text in its samples")
    stored["source"] = entry["source"]
    stored["samples"] = max(stored["samples"], entry["samples"], key=len)
    return run
