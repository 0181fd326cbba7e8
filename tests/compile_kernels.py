"""Compile the Triton kernels for GPUs that need not be present, and print what each needs, as JSON lines.

    python tests/compile_kernels.py CAPABILITY [PATTERN]

The real launch code runs against a stand-in driver, so the kernels are specialised just as a launch would.
Every shipped tile size is compiled. Setting COMPILE_EVERYTHING does so for every variant.
A pattern picks the cases whose descriptions match it.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from functools import partial
from itertools import cycle, product
from pathlib import Path
from unittest.mock import Mock

os.environ["TRITON_INTERPRET"] = "0"
sys.path.insert(0, str(Path(__file__).parents[1]))

import torch
import triton
from triton.backends.compiler import GPUTarget

from ropebench import Geometry, Placement, alibi, parse_method
from ropebench.kernels import attention_launch, attention_triton, rotation_triton
from ropebench.kernels.inputs import AttentionInputs

CPU = torch.device("cpu")


def compile_instead_of_running(capability):
    """Returns the list that compiled kernels are appended to."""
    driver = Mock(get_current_device=lambda: capability, get_current_target=lambda: GPUTarget("cuda", capability, 32))
    triton.runtime.driver.set_active(driver)
    attention_launch.card = lambda device: (capability, 132)
    compiled = []

    def only_compile(run, *args, **options):
        compiled.append(run(*args, **options | {"warmup": True}))

    for kernel in (rotation_triton.rotation_kernel, attention_triton.attention_kernel, attention_triton.merge_kernel):
        kernel.run = partial(only_compile, kernel.run)
    return compiled


def resources(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        Path(cubin.name).write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    registers, stack = (int(re.search(rf"{name}:(\d+)", usage)[1]) for name in ("REG", "STACK"))
    wgmma = "wgmma" in kernel.asm["ptx"]
    return {
        "kernel": kernel.name,
        "shared": kernel.metadata.shared,
        "registers": registers,
        "spilled": stack,
        "wgmma": wgmma,
    }


def attend(form, head_dim, dtype, method="self-extend", rotary_dim=None, layout="half", padding=None, extras=""):
    keys = 2048
    q = torch.empty(1, 32, 1 if form == "decode" else keys, head_dim, dtype=dtype)
    k = torch.empty(1, 8, keys, head_dim, dtype=dtype)
    geometry = Geometry(rotary_dim or head_dim, 1e4, 512)
    encoding = alibi(32) if method == "alibi" else parse_method(method).encode(geometry, keys)
    v = k[..., : 2 * head_dim // 3].contiguous() if extras == "latent" else k
    every = {"softcap": 50.0, "sinks": torch.zeros(32), "chunk": 1000}
    options = {name: value for name, value in every.items() if name in extras}
    inputs = AttentionInputs(q, k, v, Placement(encoding, keys, CPU, padding), 0.1, layout, "reference", **options)
    attention_launch.attend(inputs, rotate_keys=form != "prefill")


def rotate(head_dim, rotary_dim, dtype, interleaved):
    x = torch.empty(1, 8, 64, head_dim, dtype=dtype)
    angles = Placement(parse_method("none").encode(Geometry(rotary_dim, 1e4, 64), 64), 64, CPU).near
    rotation_triton.rotate((x, x), angles, interleaved, False)


def variants(form, head_dim):
    """The first two are the simplest and the most demanding."""
    found = [(torch.bfloat16, "yarn"), (torch.bfloat16, "rerope", head_dim // 4), (torch.float16, "self-extend")]
    found += [(torch.bfloat16, "rerope", head_dim, "interleaved", (5,))]
    found += [(torch.bfloat16, "alibi")] if form != "rotating" else []
    odd_sizes = [(form, size, torch.bfloat16) for size in (80, 96) if head_dim == 128]
    return [(form, head_dim, *variant) for variant in found] + odd_sizes


def jobs(everything):
    forms, dims = ("prefill", "rotating", "decode"), (32, 64, 128, 256)
    for (head_dim, rotary_dim), dtype, interleaved in product(
        [(128, 128), (80, 20)], (torch.bfloat16, torch.float32), (False, True)
    ):
        yield rotate, (head_dim, rotary_dim, dtype, interleaved)
    for form, head_dim in product(forms, dims):
        yield attend, (form, head_dim, torch.float32)
        yield from (
            (attend, arguments)
            for arguments in variants(form, head_dim)[: None if everything or form == "prefill" else 2]
        )
    # The heads of Gemma 2, gpt-oss, Llama 4, DeepSeek and MiniCPM3.
    families = [(256, 256, "softcap"), (64, 64, "sinks"), (128, 128, "chunk"), (192, 64, "latent"), (96, 32, "latent")]
    chosen = product(("prefill", "decode"), families) if everything else zip(cycle(("decode", "prefill")), families)
    for form, (head_dim, rotary_dim, extras) in chosen:
        for method in ("yarn", "rerope") if everything else ("rerope",):
            yield attend, (form, head_dim, torch.bfloat16, method, rotary_dim, "half", None, extras)


if __name__ == "__main__":
    compiled = compile_instead_of_running(int(sys.argv[1]))
    for launch, arguments in jobs("COMPILE_EVERYTHING" in os.environ):
        case = " ".join(map(str, arguments))
        if not re.search("".join(sys.argv[2:]), case):
            continue
        launch(*arguments)
        for kernel in compiled:
            print(json.dumps({"case": case, **resources(kernel)}), flush=True)
        compiled.clear()
