"""From what a user names to a loaded model."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ropebench.errors import UsageError
from ropebench.files import read_json
from ropebench.models import checkpoint, configs, pretrained
from ropebench.models.model import Model, fingerprint
from ropebench.options import parse_length
from ropebench.rope.published import Published


def identify(source: str | Path) -> tuple[str, dict[str, Any]]:
    """A model's name in results, and its config. This is quick, and fails for a model that is missing."""
    folder = configs.local_path(source)
    if folder and not folder.is_dir():
        raise UsageError(f"{source} is a file. Give the checkpoint's folder.")
    return folder.resolve().name if folder else str(source), configs.read_config(source)


def load_model(
    source: str | Path | None, device: torch.device, dtype: torch.dtype | None, trained_length: str | int | None = None
) -> Model:
    """The bundled model, a checkpoint folder, or a model on the Hugging Face Hub."""
    trained = None if trained_length is None else parse_length(trained_length, "--trained-length")
    source = configs.BUNDLED_NAME if source is None else source
    folder = configs.local_path(source)
    name, config = identify(source)
    if folder and checkpoint.is_native(config):
        model = _load_native(folder, name, str(source), config, device, dtype or torch.float32)
    else:
        model = pretrained.load(source, name, config, device, dtype)
    if folder and (folder / checkpoint.TRAINING).exists():
        model = replace(model, training=read_json(folder / checkpoint.TRAINING))
    return replace(model, geometry=replace(model.geometry, trained_length=trained)) if trained else model


def _load_native(
    folder: Path, name: str, source: str, config: dict[str, Any], device: torch.device, dtype: torch.dtype
) -> Model:
    network, geometry, tokenizer = checkpoint.load(folder)
    length = geometry.trained_length
    return Model(
        name=name,
        source=source,
        network=network.requires_grad_(False).to(device, dtype),
        geometry=geometry,
        published=Published(config["rope_parameters"], geometry.rotary_dim, length, length),
        tokenizer=tokenizer,
        config={key: config[key] for key in (*pretrained.KEPT_FIELDS, "rope_parameters")}
        | {"nested": False, "layout": "half"},
        fingerprint=fingerprint([folder / checkpoint.WEIGHTS, folder / configs.CONFIG]),
        device=device,
        dtype=dtype,
    )
