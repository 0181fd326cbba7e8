"""What `verify` says of quantized copies and of wrong settings, on a real llama-server with the bundled model at 8k.

    python -m benchmarks.served_gaps

llama-server and llama-quantize must be on PATH. Each line ends with the time of the whole `ropebench verify` command.
"""

import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import ropebench
from tests.servers import llama_server, quantized, write_gguf

# The file's type, and flags that override those of the export.
CASES = [
    *((kind, "") for kind in ("F32", "F16", "Q8_0", "Q5_0", "Q4_0")),
    *(("F32", f"--rope-{wrong}") for wrong in ("scaling none", "scale 2", "scale 4.4")),
    ("F32", "--yarn-beta-fast 8"),
    ("Q4_0", "--rope-scale 2"),
]


def main(root: Path) -> None:
    run, original = root / "run", write_gguf(root / "model.gguf")
    ropebench.sweep(methods="yarn", lengths="8k", samples=1, tasks="text", device="cpu", out=run)
    for kind, flags in CASES:
        source = quantized(original, root / f"{kind}.gguf", kind)
        line = ropebench.export(run, "8k", "llama.cpp", method="yarn", source=source).text
        with llama_server(shlex.split(f"{line} {flags}")) as url:
            command = [sys.executable, "-m", "ropebench", "verify", run, "--length=8k", "--method=yarn", "--url", url]
            started = time.monotonic()
            done = subprocess.run(command, capture_output=True, text=True)
        evidence = next((line for line in done.stderr.splitlines() if line.startswith("Over")), done.stderr)
        print(f"{kind} {flags}: {done.stdout.strip()} {evidence} ({time.monotonic() - started:.0f} s)", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
