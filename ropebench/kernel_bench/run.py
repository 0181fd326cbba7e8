"""`ropebench kernel-bench`: every case over a grid of shapes, into one long table."""

import os
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from itertools import product
from pathlib import Path

import pandas as pd
import torch

from ropebench import outputs
from ropebench.errors import UsageError, choose, is_out_of_memory
from ropebench.files import check_writable, digest, slug, write_json
from ropebench.kernel_bench import attention_cases, report, rotation_cases
from ropebench.kernel_bench.measure import Case, Shape, measure
from ropebench.kernels import dispatch
from ropebench.kernels.matmul import has_fast_matmul, is_emulated
from ropebench.models import hardware
from ropebench.options import Listed, format_length, parse_lengths, split
from ropebench.tables import write_csv
from ropebench.terminal import progress

WORK: dict[str, Callable[[Shape], Case]] = {
    "rotation": partial(rotation_cases.rotation, layout="half", backward=False),
    "rotation-backward": partial(rotation_cases.rotation, layout="half", backward=True),
    "interleaved": partial(rotation_cases.rotation, layout="interleaved", backward=False),
    "interleaved-backward": partial(rotation_cases.rotation, layout="interleaved", backward=True),
    "prefill": attention_cases.prefill,
    "two-window": attention_cases.two_window,
    "alibi": attention_cases.alibi_prefill,
    "decode": attention_cases.decode,
    "two-window-decode": attention_cases.two_window_decode,
}
COLUMNS = [
    *("work", "kernel", "length", "head_dim", "dtype", "heads", "key_heads", "ms", "ms_p20", "ms_p80", "launch_ms"),
    *("first_call_s", "peak_mb", "error", "share_of_limit", "ran", "status"),
]
DEFAULTS = {
    "cuda": {"lengths": "2k,8k,32k", "head_dims": "64,128", "dtypes": "bfloat16", "no_bf16": "float16", "heads": "32"},
    "cpu": {"lengths": "2k,16k", "head_dims": "64", "dtypes": "float32,bfloat16", "no_bf16": "float32", "heads": "8"},
}
GROUP = 4
MAX_HEADS = 256
MAX_LENGTH = 256 * 1024


def kernel_bench(
    *,
    out: str | Path | None = None,
    work: Listed | None = None,
    lengths: Listed | None = None,
    head_dims: Listed | None = None,
    dtypes: Listed | None = None,
    heads: int | None = None,
    device: str | None = None,
) -> Path:
    """Write kernels.csv, kernels.md and a plot, and return their folder."""
    target = hardware.pick_device(device)
    if target.type == "cuda" and dispatch.interpreting():
        raise UsageError("TRITON_INTERPRET is set, and the interpreter is never timed. Unset it.")
    defaults = DEFAULTS[target.type]
    native_dtypes = defaults["no_bf16" if is_emulated(target, torch.bfloat16) else "dtypes"]
    works = [choose("work", name, WORK) for name in split(work or WORK)]
    sizes = parse_lengths(lengths or defaults["lengths"])
    dims = parse_lengths(head_dims or defaults["head_dims"], "--head-dims")
    types = [hardware.pick_dtype(name, target) for name in split(dtypes or native_dtypes)]
    heads = int(defaults["heads"]) if heads is None else heads
    if not 0 < heads <= MAX_HEADS or heads % GROUP or any(dim % 2 or not 4 <= dim <= 256 for dim in dims):
        raise UsageError(f"--heads must be a multiple of {GROUP} up to {MAX_HEADS}, and --head-dims even, 4 to 256.")
    if sizes[-1] > MAX_LENGTH:
        raise UsageError(f"kernel-bench takes --lengths of up to {format_length(MAX_LENGTH)}.")
    machine = hardware.describe(target)
    names = list(map(hardware.dtype_name, types))
    grid = {"work": works, "lengths": sizes, "head_dims": dims, "dtypes": names, "heads": heads}
    folder = outputs.folder_option(out) or Path(f"results/kernels-{slug(machine)}-{digest(grid)[:6]}")
    check_writable(folder)
    job, files = report.job(machine, grid), (report.CSV, report.FACTS, report.TABLES, *report.PLOTS)
    claim = outputs.claim(folder, job, files, recognise=lambda path: report.job_in(folder) == job)

    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The memory profiler would log each start and stop.
    rows = []
    cases = list(product(works, types, dims, sizes))
    on_device = torch.cuda.device(target) if target.type == "cuda" else nullcontext()
    with claim, on_device, torch.no_grad(), progress(len(cases)) as advance:
        for name, dtype, head_dim, length in cases:
            torch.compiler.reset()
            torch.manual_seed(0)
            shape = Shape(length, head_dim, heads, heads // GROUP, dtype, target)
            common = vars(shape) | {"work": name, "dtype": hardware.dtype_name(dtype)}
            try:
                rows += [common | row | {"kernel": kernel} for kernel, row in measure(WORK[name](shape), shape).items()]
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                rows.append(common | {"kernel": "all", "status": "out-of-memory"})
            advance(1, f"{name} at {format_length(length)}")
        bf16 = target.type == "cpu" and has_fast_matmul(torch.bfloat16)
        facts = {"device": machine, "device_type": target.type, "cpu_has_bf16": bf16, "versions": hardware.versions()}
        write_json(folder / report.FACTS, facts | {"grid": grid})
        write_csv(folder / report.CSV, pd.DataFrame(rows, columns=COLUMNS))
        report.write(folder)
    return folder
