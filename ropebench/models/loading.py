"""From what a user names to a loaded model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from ropebench.errors import UsageError
from ropebench.files import digest, read_json
from ropebench.models import checkpoint, configs, hardware, precision, pretrained, sources
from ropebench.models.local import LocalBackend
from ropebench.models.model import Model, fingerprint
from ropebench.options import parse_length
from ropebench.results.model_config import ModelConfig
from ropebench.results.training import TRAINING
from ropebench.terminal import log

# The files by which a folder shows that it is a model.
MARKS = (configs.CONFIG, sources.ADAPTER_CONFIG)


def find_models(named: str | Path | Sequence[str | Path] | None) -> list[str | Path]:
    """The models that `--model` names. A folder that is no model itself stands for the checkpoints in it."""
    found: list[str | Path] = []
    for source in [named] if isinstance(named, str | Path) else named or [configs.BUNDLED_NAME]:
        folder = configs.local_path(source)
        if folder and folder.is_dir() and not any((folder / name).exists() for name in (*MARKS, TRAINING)):
            inside = sorted({config.parent for name in MARKS for config in folder.glob(f"*/{name}")})
            for unfinished in sorted({record.parent for record in folder.glob(f"*/{TRAINING}")} - set(inside)):
                log(f"Skipped: {unfinished} did not finish training.")
            found += inside or [source]
        else:
            found.append(source)
    if len({sources.locate(source, weights=False).name for source in found}) < len(found):
        raise UsageError("Results name a model after its folder, and two of these share a name. Rename one.")
    return found


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """How to run a model, as the user wrote it."""

    trained_length: str | int | None = None
    kernel: str = "auto"
    device: str | None = None
    dtype: str | None = None


def open_model(source: str | Path | None, options: ModelOptions) -> LocalBackend:
    """The bundled model, a checkpoint on disk, or a model on the Hugging Face Hub."""
    kernel, device, dtype = hardware.pick(options.kernel, options.device, options.dtype)
    source = configs.BUNDLED_NAME if source is None else source
    model = describe_model(source, options.trained_length)  # What is wrong here is found before any long download.
    found = sources.locate(source, weights=True)
    if _is_native(found):
        backend = _load_native(found, model, device, dtype or torch.float32)
    else:
        backend = pretrained.load(found, model, device, dtype)
    return replace(backend, kernel=kernel)


def describe_model(source: str | Path, trained_length: str | int | None = None) -> Model:
    """From the config and the tokenizer alone, so the fingerprint is only the config's."""
    trained = None if trained_length is None else parse_length(trained_length, "--trained-length")
    found = sources.locate(source, weights=False)
    model = _describe_native(found) if _is_native(found) else pretrained.describe(found, trained)
    geometry = replace(model.geometry, trained_length=trained or model.geometry.trained_length)
    return replace(model, geometry=geometry, training=training_record(source))


def training_record(source: str | Path) -> dict[str, Any]:
    """What `ropebench train` recorded, if it made the model."""
    folder = configs.local_path(source)
    return read_json(folder / TRAINING) if folder and (folder / TRAINING).exists() else {}


def _is_native(found: sources.Source) -> bool:
    return found.format == "safetensors" and not found.commit and checkpoint.is_native(found.config)


def _describe_native(found: sources.Source) -> Model:
    rope, config = checkpoint.read_rope(found.folder), found.config
    kept = {key: config[key] for key in pretrained.KEPT_FIELDS}
    return Model(
        name=found.name,
        source=found.location,
        geometry=rope.geometry,
        published=rope,
        tokenizer=checkpoint.load_tokenizer(found.folder),
        config=ModelConfig(**kept, max_position_embeddings=rope.claimed_length, nested=False, layout="half"),
        fingerprint=digest(config),
    )


def _load_native(found: sources.Source, model: Model, device: torch.device, dtype: torch.dtype) -> LocalBackend:
    network = checkpoint.load(found.folder).network.requires_grad_(False).to(device)
    model = replace(
        model,
        fingerprint=fingerprint([found.folder / checkpoint.weights_file(found.config), found.folder / configs.CONFIG]),
        positions=None if network.positions.position.name == "rope" else network.positions,
    )
    backend = LocalBackend(model, network, device, dtype)
    if dtype.itemsize == 2:
        exact = precision.predictions(replace(backend, dtype=torch.float32))
        for part in (network.embed_tokens, network.layers, network.norm):  # Learned frequencies must not be rounded.
            part.to(dtype)
        precision.Rounding.measure(backend, exact).check(backend)
    return backend
