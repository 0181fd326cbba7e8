"""From what a user names to a loaded model."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from ropebench.errors import UsageError
from ropebench.files import read_json
from ropebench.models import checkpoint
from ropebench.models.model import Model, fingerprint
from ropebench.options import parse_length
from ropebench.rope.scaling import Unscaled

BUNDLED_NAME = "bundled"


def load_model(
    source: str | Path | None, device: torch.device, dtype: torch.dtype | None, trained_length: str | int | None = None
) -> Model:
    """The bundled model, or a checkpoint folder."""
    trained = None if trained_length is None else parse_length(trained_length, "--trained-length")
    if source is None or source == BUNDLED_NAME:
        folder, name = checkpoint.BUNDLED, BUNDLED_NAME
    else:
        folder = Path(source).expanduser()
        name = folder.resolve().name
    if not (folder / checkpoint.CONFIG).is_file() or not checkpoint.is_native(read_json(folder / checkpoint.CONFIG)):
        raise UsageError(f"{source} is not a finished checkpoint of `ropebench train`.")
    model = _load_native(folder, name, device, dtype or torch.float32)
    if trained is not None:
        model = replace(model, geometry=replace(model.geometry, trained_length=trained))
    return model


def _load_native(folder: Path, name: str, device: torch.device, dtype: torch.dtype) -> Model:
    network, geometry, tokenizer = checkpoint.load(folder)
    record = folder / checkpoint.TRAINING
    return Model(
        name=name,
        network=network.requires_grad_(False).to(device, dtype),
        geometry=geometry,
        published=partial(Unscaled().encode, geometry),
        tokenizer=tokenizer,
        config=read_json(folder / checkpoint.CONFIG),
        fingerprint=fingerprint([folder / checkpoint.WEIGHTS, folder / checkpoint.CONFIG]),
        device=device,
        dtype=dtype,
        training=read_json(record) if record.exists() else {},
    )
