"""Time candidate block sizes of the Triton kernels on this GPU, to choose those in kernels/attention_launch.py.

    python -m benchmarks.tune_tiles [FORM:HEAD_DIM]...

Candidates are compiled in parallel processes first, and then timed in turns in this one.
"""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from unittest.mock import patch

import numpy as np
import torch

from ropebench.kernel_bench import attention_cases, rotation_cases
from ropebench.kernel_bench.measure import Case, Shape, time_in_turns
from ropebench.kernels import attention_launch, rotation_triton
from ropebench.kernels.attention_launch import Tiles

# form: (its case, our contender, a peer to show beside it)
FORMS = {
    "rotation": (partial(rotation_cases.rotation, layout="half", backward=False), "triton", "copy"),
    "interleaved": (partial(rotation_cases.rotation, layout="interleaved", backward=False), "triton", "copy"),
    "alibi": (attention_cases.alibi_prefill, "triton", None),
    "prefill": (attention_cases.prefill, "triton", "sdpa-cudnn"),
    "two-window": (attention_cases.two_window, "triton", None),
    "rotating": (attention_cases.prefill, "triton-qk", "sdpa-cudnn"),
    "decode": (attention_cases.decode, "triton", "compile+sdpa-cudnn"),
}
LENGTHS = (2048, 8192, 32768)
Candidate = tuple[int | None, ...]


def candidates(form: str, head_dim: int) -> list[Candidate]:
    if form in ("rotation", "interleaved"):  # (pairs per program, heads per program, warps)
        return [(pairs, heads, warps) for (pairs, warps), heads in product([(256, 1), (512, 2), (1024, 4)], (2, 4, 8))]
    if form == "decode":  # The tiles, then programs per processor.
        grid = product([(16, 32, 4), (16, 64, 4), (16, 128, 4), (16, 128, 8)], (False, True), (1, 2, 3, 4))
        return [(*shape, 3, descriptors, 255, load) for shape, descriptors, load in grid]
    found: list[Candidate] = []
    for rows, keys, warps, stages in product((64, 128, 256), (32, 64, 128), (4, 8), (2, 3, 4)):
        sums = rows * (head_dim + keys) // (32 * warps)  # The accumulators that each thread holds.
        narrow = head_dim == 256 or (form == "rotating" and head_dim == 128)
        if rows >= 16 * warps and (keys > 32 or narrow) and sums <= 160 and (stages > 2 or keys * head_dim >= 16384):
            found += [(rows, keys, warps, stages, descriptors, None, 2) for descriptors in (False, True)]
    return found


def make_case(form: str, head_dim: int, length: int) -> Case:
    return FORMS[form][0](Shape(length, head_dim, 32, 8, torch.bfloat16, torch.device("cuda", 0)))


def run_with(form: str, case: Case, candidate: Candidate) -> partial:
    run = case.contenders[FORMS[form][1]]()

    def patched() -> object:
        if form in ("rotation", "interleaved"):
            names = "PAIRS_PER_PROGRAM", "HEADS_PER_PROGRAM", "WARPS"
            with patch.multiple(rotation_triton, **dict(zip(names, candidate, strict=True))):
                return run()
        with (
            patch.object(attention_launch, "pick", lambda *_: Tiles(*candidate[:6])),
            patch.object(attention_launch, "PROGRAMS_PER_SM", candidate[6]),
        ):
            return run()

    return partial(patched)


def check(form: str, head_dim: int, candidate: Candidate) -> str | None:
    """Compile a candidate into Triton's cache, and say what is wrong with it, if anything."""
    try:
        case = make_case(form, head_dim, LENGTHS[1])
        error = case.error(run_with(form, case, candidate)())
    except Exception as failure:
        return repr(failure)[:120]
    return None if error < 0.01 else f"error {error:.1e}"


def main(chosen: list[tuple[str, int]]) -> None:
    jobs = [(form, head_dim, candidate) for form, head_dim in chosen for candidate in candidates(form, head_dim)]
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        faults = dict(zip(jobs, pool.map(check, *zip(*jobs, strict=True)), strict=True))
    for form, head_dim in chosen:
        print(f"\n{form}, head size {head_dim}: milliseconds at {LENGTHS}")
        rows: dict[str, list[float]] = {}
        for length in LENGTHS:
            torch.compiler.reset()
            case, peer = make_case(form, head_dim, length), FORMS[form][2]
            runs = {
                str(c): run_with(form, case, c) for c in candidates(form, head_dim) if not faults[form, head_dim, c]
            }
            runs |= {peer: case.contenders[peer]()} if peer else {}
            for run in runs.values():
                run()
            for name, (seconds, _) in time_in_turns(runs, torch.device("cuda", 0)).items():
                rows.setdefault(name, []).append(1e3 * float(np.median(seconds)))
        for name, times in sorted(rows.items(), key=lambda row: np.prod(row[1])):
            print(f"  {name:36}", *(f"{time:9.4f}" for time in times), flush=True)
    for job, fault in faults.items():
        if fault:
            print("left out:", job, fault)


if __name__ == "__main__":
    names = sys.argv[1:] or [f"{form}:{head_dim}" for form in FORMS for head_dim in (64, 128)]
    main([(name.split(":")[0], int(name.split(":")[1])) for name in names])
