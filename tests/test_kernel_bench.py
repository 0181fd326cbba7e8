"""What kernel-bench chooses by default, and which files it may replace."""

import json
from pathlib import Path

import pytest

import ropebench
from ropebench import UsageError, outputs
from ropebench.kernel_bench.run import kernel_bench
from ropebench.kernels import matmul

SMALL = {"work": "two-window-decode", "lengths": "16", "device": "cpu"}


def test_only_the_same_job_is_replaced(monkeypatch):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    monkeypatch.setattr(matmul, "NATIVE_FEATURES", dict.fromkeys(matmul.NATIVE_FEATURES, ()))
    folder = kernel_bench(out="~/k", **SMALL)
    assert folder == Path.cwd() / "k"
    assert json.loads((folder / "kernels.json").read_text())["grid"]["dtypes"] == ["float32"]
    (folder / outputs.MANIFEST).unlink()  # As an older release left it.
    before = (folder / "kernels.csv").read_text()
    with pytest.raises(UsageError, match="would be replaced"):
        kernel_bench(out=folder, **SMALL | {"lengths": "32"})
    assert (folder / "kernels.csv").read_text() == before
    kernel_bench(out=folder, **SMALL)
    (folder / "kernels.csv").write_text("a,b\n1,2\n")
    with pytest.raises(UsageError, match="damaged"):
        ropebench.plot(folder)
    (folder / "kernels.png").write_text("mine")
    with pytest.raises(UsageError, match="has been changed"):
        ropebench.plot(folder)


@pytest.mark.parametrize("content", ["[1]", '{"versions": 3, "device": 1, "grid": 2}', "{}", "not JSON"])
def test_someone_elses_kernels_json_is_left_alone(content):
    Path("kernels.json").write_text(content)
    with pytest.raises(UsageError, match="not written by this job"):
        kernel_bench(out=".", **SMALL)
    with pytest.raises(UsageError, match=r"(?i)no "):
        ropebench.plot(".")
    assert [path.name for path in Path().iterdir()] == ["kernels.json"]
