"""Choosing a device and a dtype, and describing them for the record."""

import platform
import timeit
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import torch

from ropebench import __version__
from ropebench.distributed import PATIENCE, world
from ropebench.errors import UsageError, choose
from ropebench.kernels import dispatch
from ropebench.kernels.matmul import is_emulated, linear
from ropebench.terminal import log

CPU = torch.device("cpu")
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def pick_device(name: str | None) -> torch.device:
    """The named device, or else the GPU if there is one. Under torchrun, each rank takes its own GPU."""
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    text = (name or ("cuda" if gpus else "cpu")).strip().lower()
    if text == "cpu":
        return CPU
    kind, colon, index = text.partition(":")
    if kind != "cuda" or (colon and not index.isdecimal()):
        raise UsageError(f"--device {name} is not supported. Use cpu, cuda or cuda:N.")
    if int(index or 0) >= gpus:
        raise UsageError(f"--device {name}: this PyTorch sees {gpus or 'no'} CUDA GPU(s). Use --device cpu.")
    if colon or world.size == 1:
        # With no index, a model that needs several GPUs may take them.
        return torch.device(f"cuda:{int(index)}" if colon else "cuda")
    torch.cuda.set_device(world.local_rank % gpus)
    return torch.device("cuda", world.local_rank % gpus)


def gradient_group(device: torch.device) -> Any:
    """The group that averages gradients: NCCL's where each rank has a GPU to itself, and else the default, on gloo."""
    use_nccl = device.type == "cuda" and torch.distributed.is_nccl_available()
    return _nccl_group(torch.distributed.group.WORLD, device) if use_nccl else None


@cache
def _nccl_group(everyone: Any, device: torch.device) -> Any:
    """One group serves every model that these ranks train. NCCL refuses two ranks on one GPU."""
    gpus: list[Any] = [None] * world.size
    torch.distributed.all_gather_object(gpus, str(torch.cuda.get_device_properties(device).uuid), everyone)
    return torch.distributed.new_group(backend="nccl", timeout=PATIENCE) if len(set(gpus)) == len(gpus) else None


def pick_dtype(name: str, device: torch.device = CPU) -> torch.dtype:
    """The named dtype. If the device only emulates it, say what that costs."""
    dtype = DTYPES[choose("dtype", name, DTYPES)]
    if is_emulated(device, dtype):
        ratio = _matmul_seconds(device, dtype) / _matmul_seconds(device, torch.float32)
        log(f"This processor only emulates {dtype_name(dtype)}: matmuls take {ratio:.1f} times as long as in float32.")
    return dtype


def _matmul_seconds(device: torch.device, dtype: torch.dtype) -> float:
    size = 256 if device.type == "cpu" else 2048
    x = torch.ones(size, size, device=device, dtype=dtype)
    return min(timeit.repeat(lambda: linear(x, x)[0, 0].item(), number=1, repeat=3))


def pick(kernel: str, device: str | None, dtype: str | None) -> tuple[str, torch.device, torch.dtype | None]:
    """The three options, checked together. With no dtype a CPU takes float32, and a GPU the checkpoint's own."""
    kernel, target = choose("kernel", kernel, dispatch.KERNELS), pick_device(device)
    precision = pick_dtype(dtype, target) if dtype else torch.float32 if target.type == "cpu" else None
    dispatch.may_fuse(kernel, target, precision or torch.float32)
    return kernel, target, precision


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{torch.cpu.get_capabilities().get('cpu_name') or platform.machine()}, {torch.get_num_threads()} threads"


@cache
def versions() -> dict[str, str]:
    found = {"ropebench": __version__, "python": platform.python_version()}
    for package in ("torch", "triton", "transformers", "tokenizers", "sympy"):
        with suppress(PackageNotFoundError):
            found[package] = version(package)
    return found
