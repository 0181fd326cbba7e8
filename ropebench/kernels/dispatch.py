"""How kernels run: whether Triton may, whether memory is short, and a record of which kernels did."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch

from ropebench.errors import UsageError, unknown

KERNELS = ("auto", "fused", "reference")
FUSED_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
LOW_MEMORY_DIVISOR = 16

_divisor = ContextVar("divisor", default=1)
_used: ContextVar[set[str] | None] = ContextVar("used", default=None)
_observer: ContextVar[Callable[[Any], None] | None] = ContextVar("observer", default=None)


@contextmanager
def holding[T](variable: ContextVar[Any], value: T) -> Iterator[T]:
    """Inside the block, the variable has this value."""
    token = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(token)


@contextmanager
def low_memory() -> Iterator[None]:
    """Within the block, chunks and tiles are smaller: slower, with the same result."""
    with holding(_divisor, LOW_MEMORY_DIVISOR):
        yield


def size(usual: int) -> int:
    """The size of a chunk or tile that `low_memory` shrinks."""
    return max(1, usual // _divisor.get())


def recording() -> AbstractContextManager[set[str]]:
    """Collect the names of the kernels that run inside the block."""
    return holding(_used, set())


def record(name: str) -> None:
    if (used := _used.get()) is not None:
        used.add(name)


def observing(observer: Callable[[Any], None]) -> AbstractContextManager[object]:
    """Hand the `AttentionInputs` of each attention call inside the block to `observer`."""
    return holding(_observer, observer)


def show(inputs: object) -> None:
    if observer := _observer.get():
        observer(inputs)


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


@cache
def fused_unsupported_reason(device: torch.device, dtype: torch.dtype) -> str | None:
    """Why the Triton kernels cannot run here, or None if they can."""
    if find_spec("triton") is None:
        return "Triton is not installed"
    if dtype not in FUSED_DTYPES:
        return f"the kernels do not take {dtype}"
    if interpreting():
        return "Triton's interpreter is wrong in bfloat16" if dtype == torch.bfloat16 else None
    if device.type != "cuda":
        return "it needs a CUDA GPU, or TRITON_INTERPRET=1 for Triton's slow interpreter"
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return "it needs an NVIDIA GPU of compute capability 8.0 or more"
    return None


def may_fuse(kernel: str, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the request allows Triton here. `fused` never falls back."""
    if kernel not in KERNELS:
        raise unknown("kernel", kernel, KERNELS)
    if kernel == "auto":
        return device.type == "cuda" and not interpreting() and fused_unsupported_reason(device, dtype) is None
    if kernel == "fused" and (unsupported_reason := fused_unsupported_reason(device, dtype)):
        raise UsageError(f"--kernel fused cannot run: {unsupported_reason}. Use --kernel auto or reference.")
    return kernel == "fused"


def tolerance(dtype: torch.dtype) -> float:
    """The relative error above which a kernel's result is wrong, not rounded."""
    return max(1e-4, 4 * torch.finfo(dtype).eps)


def agrees(name: str, run: Callable[[str], torch.Tensor]) -> bool:
    """The quick check behind `auto`: does run("fused") work, and give what run("reference") does?"""
    try:
        with recording(), torch.no_grad():
            fused, reference = run("fused"), run("reference")
        error = ((fused - reference).float().norm() / reference.float().norm()).item()
        if error < tolerance(fused.dtype):
            return True
        reason = f"its relative error is {error:.1e}"
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:  # Triton fails in many ways: no C compiler, an old driver, too little shared memory.
        reason = repr(failure)
    warnings.warn(f"Using PyTorch for {name}: the Triton kernel failed its check ({reason}).", stacklevel=2)
    return False


def probe(device: torch.device, dtype: torch.dtype, *shape: int) -> torch.Tensor:
    """Random data for a quick check, leaving the caller's random state alone."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(device, dtype)
