"""Every shipped tile size compiles under the installed Triton, and fits the cards that use it."""

import json
import re
import subprocess
import sys
from pathlib import Path

import oracle
import pytest

# sm_80's tiles also serve sm_86 and sm_89, which have the least shared memory.
SHARED_BYTES = {80: 99 * 1024, 90: 227 * 1024}


@oracle.needs_triton
@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_kernels_compile_fit_and_do_not_spill(capability):
    script = Path(__file__).with_name("compile_kernels.py")
    kernels = list(map(json.loads, subprocess.check_output([sys.executable, script, str(capability)]).splitlines()))
    assert {kernel["kernel"] for kernel in kernels} == {"rotation_kernel", "attention_kernel", "merge_kernel"}
    assert [kernel for kernel in kernels if kernel["shared"] > SHARED_BYTES[capability]] == []
    narrow = [kernel for kernel in kernels if "float16" in kernel["case"]]
    assert [kernel for kernel in narrow if kernel["spilled"]] == []
    prefill = [kernel for kernel in narrow if kernel["case"].startswith("prefill") and "attention" in kernel["kernel"]]
    for kernel in prefill:
        # Hopper's wgmma needs 64 rows. With two windows at head size 256 that many can spill, so those tiles have 32.
        small_tiles = kernel["case"].startswith(("prefill 256", "prefill 192")) and not re.search(
            "yarn(?! 64)|alibi", kernel["case"]
        )
        assert kernel["wgmma"] == (capability == 90 and not small_tiles), kernel["case"]
