"""From what a user names to a loaded model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from ropebench.errors import UsageError
from ropebench.files import read_json
from ropebench.models import checkpoint, configs, hardware, pretrained
from ropebench.models.local import LocalBackend
from ropebench.models.model import Model, fingerprint
from ropebench.options import parse_length
from ropebench.results.model_config import ModelConfig
from ropebench.results.training import TRAINING
from ropebench.terminal import log


def find_models(sources: str | Path | Sequence[str | Path] | None) -> list[str | Path]:
    """The models that `--model` names. A folder with no config of its own stands for the checkpoints in it."""
    found: list[str | Path] = []
    for source in [sources] if isinstance(sources, str | Path) else sources or [configs.BUNDLED_NAME]:
        folder = configs.local_path(source)
        if folder and folder.is_dir() and not any((folder / name).exists() for name in (configs.CONFIG, TRAINING)):
            inside = sorted(config.parent for config in folder.glob(f"*/{configs.CONFIG}"))
            for unfinished in sorted({record.parent for record in folder.glob(f"*/{TRAINING}")} - set(inside)):
                log(f"Skipped: {unfinished} did not finish training.")
            found += inside or [source]
        else:
            found.append(source)
    if len({identify(source)[0] for source in found}) < len(found):
        raise UsageError("Results name a model after its folder, and two of these share a name. Rename one.")
    return found


def identify(source: str | Path) -> tuple[str, dict[str, Any]]:
    """A model's name in results, and its config. This is quick, and fails for a model that is missing."""
    folder = configs.local_path(source)
    if folder and not folder.is_dir():
        raise UsageError(f"{source} is a file. Give the checkpoint's folder.")
    return folder.resolve().name if folder else str(source), configs.read_config(source)


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """How to run a model, as the user wrote it."""

    trained_length: str | int | None = None
    kernel: str = "auto"
    device: str | None = None
    dtype: str | None = None


def open_model(source: str | Path | None, options: ModelOptions) -> LocalBackend:
    """The bundled model, a checkpoint folder, or a model on the Hugging Face Hub."""
    kernel, device, dtype = hardware.pick(options.kernel, options.device, options.dtype)
    trained = None if options.trained_length is None else parse_length(options.trained_length, "--trained-length")
    source = configs.BUNDLED_NAME if source is None else source
    folder = configs.local_path(source)
    name, config = identify(source)
    if folder and checkpoint.is_native(config):
        backend = _load_native(folder, name, str(source), config, device, dtype or torch.float32)
    else:
        backend = pretrained.load(source, name, config, device, dtype)
    geometry = replace(backend.model.geometry, trained_length=trained or backend.model.geometry.trained_length)
    model = replace(backend.model, geometry=geometry, training=training_record(source))
    return replace(backend, model=model, kernel=kernel)


def training_record(source: str | Path) -> dict[str, Any]:
    """What `ropebench train` recorded, if it made the model."""
    folder = configs.local_path(source)
    return read_json(folder / TRAINING) if folder and (folder / TRAINING).exists() else {}


def _load_native(
    folder: Path, name: str, source: str, config: dict[str, Any], device: torch.device, dtype: torch.dtype
) -> LocalBackend:
    loaded = checkpoint.load(folder)
    network, positions = loaded.network.requires_grad_(False).to(device), loaded.network.positions
    for part in (network.embed_tokens, network.layers, network.norm):  # Learned frequencies must not be rounded.
        part.to(dtype)
    model = Model(
        name=name,
        source=source,
        geometry=loaded.rope.geometry,
        published=loaded.rope,
        tokenizer=loaded.tokenizer,
        config=ModelConfig(**{key: config[key] for key in pretrained.KEPT_FIELDS}, nested=False, layout="half"),
        fingerprint=fingerprint([folder / checkpoint.weights_file(config), folder / configs.CONFIG]),
        positions=None if positions.position.name == "rope" else positions,
    )
    return LocalBackend(model, network, device, dtype)
