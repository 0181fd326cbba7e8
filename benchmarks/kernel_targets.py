"""The kernels' speed targets, judged as ratios within one run of `kernel-bench`.

python -m benchmarks.kernel_targets FOLDER
"""

import argparse
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from ropebench.files import read_json
from ropebench.kernel_bench.report import CSV, FACTS
from ropebench.options import format_length
from ropebench.tables import Section, show

SHAPE = ["dtype", "head_dim", "length"]
# Two timings of one kernel differ by about this much, so "no slower" allows it.
NOISE = 0.03


@dataclass(frozen=True)
class Target:
    title: str
    work: str
    ours: str
    peers: str
    """A pattern for the peers' names. The fastest one counts."""
    speedup: float
    """The least that the peer's time over ours may be."""
    where: str = "length > 0"
    peer_work: str | None = None


def _targets(facts: dict[str, Any]) -> list[Target]:
    if facts["device_type"] == "cpu":
        narrow = Target(
            "bfloat16 prefill 1.7x SDPA", "prefill", "auto", "sdpa-.*", 1.7, "dtype == 'bfloat16' and length == 16384"
        )
        return [
            Target("half layout 2x rotate_half", "rotation", "reference", "rotate_half", 2),
            Target(
                "interleaved layout 2x rotate_half", "interleaved", "reference", "rotate_half", 2, peer_work="rotation"
            ),
            *([narrow] if facts["cpu_has_bf16"] else []),
            Target("prefill no slower than SDPA", "prefill", "auto", "sdpa-.*", 1 - NOISE),
            Target(
                "two-window within 1.5x of causal SDPA",
                "two-window",
                "auto",
                "sdpa-.*",
                1 / 1.5,
                "length >= 8192",
                "prefill",
            ),
            Target("ALiBi 2x no skipping", "alibi", "auto", "no-skipping", 2, "length == 32768 and heads == 32"),
        ]
    rotations = ("rotation", "rotation-backward", "interleaved", "interleaved-backward")
    return [
        *(Target(f"{work} at 90% of the copy", work, "triton", "copy", 0.9) for work in rotations),
        *(
            Target(f"{work} no slower than Liger or compile", work, "triton", "liger|torch.compile", 1 - NOISE)
            for work in rotations
        ),
        Target("auto prefill no slower than rotation + SDPA", "prefill", "auto", "sdpa-.*", 1 - NOISE),
        Target("fused prefill within 10% of it", "prefill", "triton", "sdpa-.*", 1 / 1.1, "head_dim == 64"),
        Target("two-window 10x dense scores", "two-window", "triton", "dense", 10, "length >= 8192"),
        Target(
            "two-window within 1.25x of causal", "two-window", "triton", "triton", 1 / 1.25, "length >= 8192", "prefill"
        ),
        Target("ALiBi 2x FlexAttention", "alibi", "triton", "flex", 2, "length == 32768 and heads == 32"),
        Target("decode 1.7x compiled rotation + SDPA", "decode", "triton", "compile.sdpa-.*", 1.7, "length == 32768"),
    ]


def judge(table: pd.DataFrame, facts: dict[str, Any]) -> pd.DataFrame:
    """One row for each target: the range of the peer's time over ours, and the shapes that miss."""
    timed, rows = table[table.status == "ok"], []
    for target in _targets(facts):
        chosen = timed.query(target.where)
        ours = chosen[(chosen.work == target.work) & (chosen.kernel == target.ours)]
        peers = chosen[(chosen.work == (target.peer_work or target.work)) & chosen.kernel.str.fullmatch(target.peers)]
        ratios = (peers.groupby(SHAPE).ms.min() / ours.groupby(SHAPE).ms.min()).dropna()
        missed = [f"{dtype} d{dim} {format_length(n)}" for dtype, dim, n in ratios[ratios < target.speedup].index]
        outcome = "not measured" if ratios.empty else f"missed at {', '.join(missed)}" if missed else "met"
        spread = "" if ratios.empty else " to ".join(dict.fromkeys(f"{x:.2f}" for x in (ratios.min(), ratios.max())))
        rows.append(
            {"target": target.title, "needs": f"{target.speedup:.2f}", "peer / ours": spread, "outcome": outcome}
        )
    return pd.DataFrame(rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="A folder that kernel-bench wrote.")
    folder = parser.parse_args().folder
    show([Section("Targets", [judge(pd.read_csv(folder / CSV), read_json(folder / FACTS))])])
