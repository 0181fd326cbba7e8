"""The same results on any processor, and under a PyTorch that lacks any of its private operators."""

import os
import subprocess
import sys

import pytest
import torch
from oracle import randn
from torch.utils._python_dispatch import TorchDispatchMode

from ropebench import Geometry, attention, parse_method
from ropebench.kernels import compat, matmul
from ropebench.models import hardware
from ropebench.models.chunking import activation_checkpoint
from ropebench.training import loop
from ropebench.training.recipe import make_recipe

PRIVATE = [
    "ops.mkldnn._linear_pointwise",
    "ops.aten._softmax_backward_data.out",
    "cuda._sleep",
    *(f"ops.aten._scaled_dot_product_{name}.default" for name in compat.SDPA_KERNELS),
]


def results_and_gradients():
    x = randn(1, 1, 200, 16).cpu().requires_grad_()
    compat.keep_busy(x.device)
    found = [compat.onednn_linear(x.detach(), x.detach()[0, 0], None)]
    for method in ("yarn", "rerope"):
        encoding = parse_method(method).encode(Geometry(16, 1e4, 64), 200)
        out = activation_checkpoint(attention, x, x.sin(), x.cos(), encoding)
        found += [out, *torch.autograd.grad(out.square().sum(), x)]
    return found


@pytest.mark.parametrize("hidden", PRIVATE)
def test_a_missing_private_operator_changes_no_result(monkeypatch, hidden):
    monkeypatch.setattr(compat, "BUSY_MATMUL_SIZE", 8)
    find, asked = compat.find, set()
    monkeypatch.setattr(compat, "find", lambda name: None if name == "cuda._sleep" else find(name))
    expected = results_and_gradients()
    monkeypatch.setattr(
        compat, "find", lambda name: asked.add(name) or (None if name in (hidden, "cuda._sleep") else find(name))
    )
    torch.testing.assert_close(results_and_gradients(), expected, atol=2e-5, rtol=1e-5)
    assert asked == set(PRIVATE)
    assert find("ops.aten._no_such_operator.default") is None


def test_a_processor_held_to_avx2_has_no_fast_or_narrow_matmuls():
    script = """
import torch
from ropebench.kernels.matmul import has_fast_matmul, is_emulated
if torch.backends.cpu.get_cpu_capability() == "AVX2":
    assert not has_fast_matmul(torch.float32) and not has_fast_matmul(torch.bfloat16)
    assert is_emulated(torch.device("cpu"), torch.bfloat16) and not is_emulated(torch.device("cpu"), torch.float32)
"""
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"ATEN_CPU_CAPABILITY": "avx2"}, check=True)


@pytest.mark.parametrize("native", [False, True])
def test_an_emulated_dtype_is_announced_and_never_a_default(monkeypatch, capsys, native):
    monkeypatch.setattr(matmul, "_cpu_has", lambda *features: native)
    monkeypatch.setattr(matmul, "has_fast_matmul", lambda dtype: False)
    hardware.pick("auto", "cpu", "bfloat16")
    assert ("only emulates bfloat16" in capsys.readouterr().err) != native

    multiplied = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if "mm" in func.__name__:
                multiplied.add(args[0].dtype)
            return func(*args, **kwargs or {})

    network = torch.nn.ModuleDict({"layers": torch.nn.Sequential(torch.nn.Linear(24, 8))})
    weight = network.layers[0].weight
    muon, _ = loop.make_optimizers(network, make_recipe("quick", 64, 4))
    twin = torch.nn.Parameter(weight.detach().clone())
    weight.grad = twin.grad = randn(8, 24).cpu()
    with Watch():
        muon.step()
    assert multiplied == {torch.bfloat16 if native else torch.float32}
    torch.optim.Muon([twin], lr=muon.defaults["lr"], weight_decay=muon.defaults["weight_decay"]).step()
    torch.testing.assert_close(weight, twin, atol=0.03 * muon.defaults["lr"], rtol=0)
