"""A benchmark case is a shape and the contenders that run it. Each contender is checked, and then timed."""

import math
import random
import re
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from ropebench.errors import is_out_of_memory
from ropebench.files import read_json
from ropebench.kernels import dispatch
from ropebench.kernels.matmul import linear
from ropebench.terminal import log

MIN_ROUNDS, MAX_ROUNDS = 3, 40
SECONDS_PER_CONTENDER = 0.4
EVICTED_BYTES = 1 << 29
EVICTION_SECONDS = 1e-4  # No GPU reads that much faster.
COPY = "copy"
NEEDS_GPU = re.compile("triton.*|liger|flex|flash-attn|.*sdpa-(cudnn|efficient)")

Results = Tensor | tuple[Tensor, ...]
Run = Callable[[], Results]


class LeftOut(Exception):
    """A contender cannot run here. The message is its status."""


@dataclass(frozen=True)
class Shape:
    length: int
    head_dim: int
    heads: int
    key_heads: int
    dtype: torch.dtype
    device: torch.device

    def random(self, heads: int, length: int | None = None) -> Tensor:
        """(1, heads, length, head_dim), laid out as a model's projections give it."""
        size = 1, length or self.length, heads, self.head_dim
        return torch.randn(size, dtype=self.dtype, device=self.device).transpose(1, 2)


@dataclass(frozen=True)
class Case:
    contenders: dict[str, Callable[[], Run]]
    """Each prepares what its users would have ready, such as tables, and returns the call to time."""
    error: Callable[[Results], float]
    """The relative error of a contender's results against float64."""
    flops: float | None = None
    """Set for work that is limited by arithmetic. Work limited by memory has the contender COPY instead."""


def relative_error(got: Tensor, truth: Tensor) -> float:
    return ((got.double() - truth).norm() / truth.norm()).item()


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compile` for one fixed shape, which is its best case."""
    return torch.compile(function, dynamic=False, fullgraph=True)


def measure(case: Case, shape: Shape) -> dict[str, dict[str, Any]]:
    """One row for each contender. Only those whose results are right are timed."""
    rows, runs = {}, {}
    for name, prepare in case.contenders.items():
        rows[name], run = _check(name, prepare, case, shape)
        if run is not None:
            runs[name] = run
    for name, (seconds, launch_seconds) in time_in_turns(runs, shape.device).items():
        low, median, high = np.percentile(seconds, [20, 50, 80]) * 1e3
        rows[name] |= {"ms": median, "ms_p20": low, "ms_p80": high, "launch_ms": launch_seconds * 1e3}
    limit = case.flops / matmul_rate(shape.device, shape.dtype) * 1e3 if case.flops else rows.get(COPY, {}).get("ms")
    for name in runs if limit else ():
        rows[name]["share_of_limit"] = limit / rows[name]["ms"]
    return rows


def _check(name: str, prepare: Callable[[], Run], case: Case, shape: Shape) -> tuple[dict[str, Any], Run | None]:
    if shape.device.type != "cuda" and NEEDS_GPU.fullmatch(name):
        return {"status": "needs-gpu"}, None
    try:
        with warnings.catch_warnings(action="ignore"):
            started = time.perf_counter()
            run = prepare()
            results = run()
        if shape.device.type == "cuda":
            torch.cuda.synchronize()
        row: dict[str, Any] = {"first_call_s": time.perf_counter() - started}
        if name != COPY:
            row["error"] = case.error(results)
            if not row["error"] < dispatch.tolerance(shape.dtype):
                return row | {"status": "wrong"}, None
        del results
        with dispatch.recording() as used:
            row["peak_mb"] = peak_bytes(run, shape.device) / 2**20
        return row | {"status": "ok", "ran": " ".join(sorted(used))}, run
    except LeftOut as reason:
        return {"status": str(reason)}, None
    except ModuleNotFoundError:
        return {"status": "not-installed"}, None
    except Exception as error:  # A peer may fail in any way, as torch.compile does with no C++ compiler.
        if is_out_of_memory(error):
            return {"status": "out-of-memory"}, None
        log(f"{name} did not run: {type(error).__name__}: {str(error).strip().partition(chr(10))[0]}")
        return {"status": "failed"}, None


def peak_bytes(run: Run, device: torch.device) -> int:
    """The most tensor memory that a call holds beyond its inputs."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return torch.cuda.max_memory_allocated() - before
    with warnings.catch_warnings(action="ignore"), TemporaryDirectory() as folder:
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
            run()
        trace.export_chrome_trace(f"{folder}/trace.json")
        events = sorted(read_json(Path(folder, "trace.json"))["traceEvents"], key=lambda event: event["ts"])
    return max(accumulate((event["args"]["Bytes"] for event in events if event["name"] == "[memory]"), initial=0))


def time_in_turns(runs: dict[str, Run], device: torch.device) -> dict[str, tuple[list[float], float]]:
    """Each run's times in seconds, and the time that the host needs to launch it (NaN on a CPU).

    The runs take turns in changing order, so that heat and clock changes fall on all alike.
    """
    times: dict[str, list[float]] = {name: [] for name in runs}
    launch = dict.fromkeys(runs, math.nan)
    for turn in range(MAX_ROUNDS):
        for name, run in random.Random(turn).sample(list(runs.items()), len(runs)):
            if turn >= MIN_ROUNDS and sum(times[name]) > SECONDS_PER_CONTENDER:
                continue
            if device.type == "cuda":
                if not turn:
                    launch[name] = _host_seconds(run)
                seconds, launched = _gpu_seconds(run, launch[name], device)
                launch[name] = min(launch[name], launched)
            else:
                seconds = _host_seconds(run)
            times[name].append(seconds)
    return {name: (times[name], launch[name]) for name in runs}


def _host_seconds(run: Run) -> float:
    started = time.perf_counter()
    run()
    return time.perf_counter() - started


@cache
def _evictor(device: torch.device) -> torch.Tensor:
    return torch.ones(EVICTED_BYTES // 4, device=device)


def _gpu_seconds(run: Run, launch_seconds: float, device: torch.device) -> tuple[float, float]:
    # Reading a large buffer empties the L2 cache and leaves nothing to write back. It also keeps the GPU busy
    # until the host has launched the whole call, so the events time the GPU's work alone.
    start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    for _ in range(3 + min(30, int(2 * launch_seconds / EVICTION_SECONDS))):
        _evictor(device).sum()
    start.record()
    launched = _host_seconds(run)
    stop.record()
    stop.synchronize()
    return start.elapsed_time(stop) / 1e3, launched


@cache
def matmul_rate(device: torch.device, dtype: torch.dtype) -> float:
    """The device's measured FLOP/s in one large matmul."""
    size = 8192 if device.type == "cuda" else 1024
    x = torch.randn(size, size, dtype=dtype, device=device)
    seconds, _ = time_in_turns({"matmul": lambda: linear(x, x)}, device)["matmul"]
    return 2 * size**3 / float(np.median(seconds))
