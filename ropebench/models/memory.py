"""Refusing at the start what plainly cannot fit. The estimates are floors, so what passes may still run out."""

import math
from collections.abc import Iterable
from pathlib import Path

import psutil
import torch
from safetensors import safe_open

from ropebench.errors import UsageError
from ropebench.models.local import LocalBackend
from ropebench.options import format_length

# Alive at once in a layer's attention, each as wide as the model: the input, its norm, q, q rotated, and the result.
LIVE_ACTIVATIONS = 5
# Weights that take more of one GPU than this are spread over all, since a long input needs the rest.
MAX_WEIGHT_SHARE = 0.8
# A model is held in float32 unasked only if its weights then take no more of the device than this.
MAX_WIDENED_SHARE = 0.25


def capacity(device: torch.device) -> int:
    """Bytes in all, whatever else is using them."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return psutil.virtual_memory().total


def _gigabytes(size: float) -> str:
    return f"{size / 1e9:,.1f} GB"


def weight_bytes(files: Iterable[Path], dtype: torch.dtype | None) -> int:
    """From the files' headers. With no dtype, the weights stay as they are stored."""
    total = 0
    for path in files:
        with safe_open(path, "pt") as file:
            names = file.keys()
            # Masks that old checkpoints carry are not loaded.
            shapes = (file.get_slice(name).get_shape() for name in names if not name.endswith(("bias", "mask")))
            total += sum(map(math.prod, shapes)) * dtype.itemsize if dtype else path.stat().st_size
    return total


def spread(source: str, weights: int, device: torch.device) -> dict[int, int] | None:
    """Each GPU's memory if the weights need several, and None if they fit the one device."""
    any_gpu = device.type == "cuda" and device.index is None
    rooms = {n: capacity(torch.device("cuda", n)) for n in range(torch.cuda.device_count())} if any_gpu else {}
    if weights > (room := sum(rooms.values()) or capacity(device)):
        raise UsageError(
            f"The weights of {source} take {_gigabytes(weights)}, and {device} has {_gigabytes(room)} in all. "
            "Use a 16-bit --dtype, or more memory."
        )
    return rooms if len(rooms) > 1 and weights > MAX_WEIGHT_SHARE * capacity(device) else None


def fits_in_float32(weights: int, device: torch.device) -> bool:
    return weights <= MAX_WIDENED_SHARE * capacity(device)


def check_length(backend: LocalBackend, length: int, gradients: bool = False) -> None:
    # For a backward pass, each layer also keeps its input and its attention's result.
    model, device = backend.model, backend.device
    widths = LIVE_ACTIVATIONS + (2 * model.config.num_hidden_layers if gradients else 0)
    per_token = widths * model.config.hidden_size * backend.dtype.itemsize
    held, room = torch.cuda.memory_allocated(device) if device.type == "cuda" else 0, capacity(device)
    if (needed := held + length * per_token) > room:
        raise UsageError(
            f"{model.name} at {format_length(length)} needs at least {_gigabytes(needed)}, and {device} has "
            f"{_gigabytes(room)}. No length above {(room - held) // per_token // 1024}k can fit in this dtype."
        )
