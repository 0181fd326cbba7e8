"""A run folder while a command fills it. Unlike results are kept out."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

import pandas as pd

from ropebench.data.samples import Sample
from ropebench.distributed import on_rank_zero
from ropebench.errors import UsageError
from ropebench.evaluation.plan import PROTOCOL, Job, reference_length
from ropebench.evaluation.runner import execute
from ropebench.files import claim, digest, slug
from ropebench.models import configs, hardware
from ropebench.models.model import Model
from ropebench.options import format_length
from ropebench.results import records
from ropebench.results.summary import write_summary
from ropebench.results.training import describe_training


def describe_model(model: Model, samples: list[Sample]) -> dict[str, Any]:
    entry = {
        "source": model.source,
        "hash": model.fingerprint,
        "geometry": asdict(model.geometry),
        "reference_length": reference_length(model, len(samples[0].tokens)),
        "published": asdict(model.published),
        "config": model.config,
        "samples": [{"document": sample.document, "hash": sample.hash} for sample in samples],
    }
    folder = configs.local_path(model.source) if model.training else None
    return entry | ({"training": training} if folder and (training := describe_training(folder)) else {})


class RunFolder:
    """Holds the folder from the first `enter` on, and writes its summary on leaving, however that comes about."""

    def __init__(self, out: str | Path | None, kind: str = "", identity: object = None) -> None:
        """With no `out`, the folder is named after the first model, the `kind` of command and its `identity`."""
        self.out, self.kind, self.identity = out, kind, identity
        self.run: records.Run | None = None
        self.summary = pd.DataFrame()
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        with self._stack:
            if self.run:
                self.run.header["kernels"] = sorted({name for cell in self.run.cells.values() for name in cell.kernels})
                self.run.save_header()
                self.summary = write_summary(self.run)
                self.summary.attrs["folder"] = str(self.run.folder)

    def enter(self, model: Model, samples: list[Sample], corpus: str, targets: int, seed: int) -> Path:
        """Name a model and its samples in the header, and return the folder."""
        entry = describe_model(model, samples)
        settings = {"corpus": corpus, "span": len(samples[0].tokens), "targets": targets, "seed": seed}
        settings |= {"protocol": PROTOCOL, "dtype": hardware.dtype_name(model.dtype)}

        def write() -> Path:
            run = self.run or self._open(model.name, entry, settings)
            _admit(run, model.name, entry, settings)
            machine = {"device": hardware.describe(model.device), "versions": hardware.versions()}
            if machine not in run.header.setdefault("machines", []):
                run.header["machines"].append(machine)
            run.save_header()
            self.run = run
            return run.folder

        return on_rank_zero(write)

    def fill(self, planned: list[tuple[records.Cell, list[Job]]], samples: list[Sample], kernel: str) -> None:
        execute(self.run, planned, samples, kernel)

    def drop(self, unwanted: Callable[[records.Cell], bool]) -> None:
        assert self.run is not None
        for cell in list(filter(unwanted, self.run.cells.values())):
            self.run.delete_cell(cell)

    def _open(self, name: str, entry: dict[str, Any], settings: dict[str, Any]) -> records.Run:
        words = self.kind, slug(name.rpartition("/")[2]), slug(settings["corpus"]), format_length(settings["span"])
        facts = [settings, entry["hash"], entry["geometry"], entry["samples"][0]["hash"]]
        mark = digest([*facts, self.identity] if self.identity else facts)[:6]
        folder = Path("results", "-".join(filter(None, [*words, mark]))) if self.out is None else Path(self.out)
        self._stack.enter_context(claim(folder))
        if (folder / records.RUN).exists():
            return records.load_run(folder)
        for file in ("summary.csv", "summary.md", records.CELLS):
            if (folder / file).exists():
                raise UsageError(f"{folder} has a {file} that is not a sweep's. Choose another --out.")
        return records.Run(folder, {"format": records.FORMAT, "settings": settings, "models": {}}, {})


def _admit(run: records.Run, name: str, entry: dict[str, Any], settings: dict[str, Any]) -> None:
    def refuse(difference: str) -> UsageError:
        return UsageError(
            f"{run.folder} holds a run with {difference}. Unlike results never share a table: choose another --out."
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
    stored |= entry | {"samples": max(stored["samples"], entry["samples"], key=len)}
