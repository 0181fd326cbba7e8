"""The same results on any processor or GPU, and under a PyTorch that lacks any of its private operators."""

import math
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest.mock import Mock, call

import pytest
import torch
from oracle import randn
from torch.utils._python_dispatch import TorchDispatchMode

from ropebench import Geometry, Placement, apply_rope, attention, parse_method
from ropebench.distributed import PATIENCE, world
from ropebench.kernels import attention_pytorch, compat, matmul, rotation
from ropebench.kernels.attention import choose
from ropebench.kernels.inputs import AttentionInputs
from ropebench.models import chunking, hardware
from ropebench.models.chunking import activation_checkpoint
from ropebench.training import loop
from ropebench.training.recipe import make_recipe

# Tensors with shapes and no data stand in for those of a device that is not a CPU.
META = torch.device("meta")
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


def meta_inputs(length, dtype, key_heads):
    q, k = (torch.empty(1, heads, length, 64, dtype=dtype, device=META) for heads in (8, key_heads))
    placement = Placement(parse_method("none").encode(Geometry(64, 1e4, 64), length), length, META)
    return AttentionInputs(q, k, k, placement, 0.1, kernel="reference")


@pytest.mark.parametrize(("dtype", "backend"), [(torch.bfloat16, "blocked"), (torch.float16, "sdpa")])
@pytest.mark.parametrize("key_heads", [2, 8])
def test_sdpa_runs_only_where_it_has_a_kernel_in_linear_memory(monkeypatch, dtype, backend, key_heads):
    def on_a_t4(params):
        """It has only the efficient kernel, which takes neither bfloat16 nor grouped heads."""
        return params.query.dtype != torch.bfloat16 and params.query.shape[1] == params.key.shape[1]

    for name, check in {"flash": lambda _: False, "cudnn": lambda _: False, "efficient": on_a_t4}.items():
        monkeypatch.setattr(torch.backends.cuda, f"can_use_{name}_attention", check)
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", sdpa := Mock())
    inputs = meta_inputs(4096, dtype, key_heads)
    assert choose(inputs) == backend
    if backend == "sdpa":
        attention_pytorch.sdpa(inputs)
        assert [x.shape[1] for x in sdpa.call_args.args] == [8, 8, 8]


@pytest.mark.parametrize("length", [8192, 131072])
def test_the_retry_shrinks_a_gpus_tiles(length):
    def largest():
        tiles = attention_pytorch._tiles(meta_inputs(length, torch.float16, 2))
        return max(math.prod(part.stop - part.start for part in tile) for tile in tiles)

    usual = largest()
    with chunking.low_memory():
        assert largest() == usual // 16


def test_the_retry_survives_a_backward_pass_on_another_thread():
    x = randn(1, 300, 4).cpu().requires_grad_()
    with chunking.low_memory(), ThreadPoolExecutor() as pool:
        loss = activation_checkpoint(partial(chunking.chunked, torch.sin), x).sum()
        (grad,) = pool.submit(torch.autograd.grad, loss, x).result()
    torch.testing.assert_close(grad, x.cos())


@pytest.mark.parametrize(("gpus", "nccl"), [(["a", "a"], False), (["a", "b"], True)])
def test_nccl_needs_a_gpu_for_each_rank_and_is_set_up_once(monkeypatch, gpus, nccl):
    distributed = Mock(all_gather_object=lambda found, own, group: found.__setitem__(slice(None), [own, gpus[1]]))
    monkeypatch.setattr(torch, "distributed", distributed)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: Mock(uuid=gpus[0]))
    monkeypatch.setattr(world, "size", 2)
    groups = {hardware.gradient_group(torch.device("cuda", 0)) for _ in range(3)}
    assert groups == {distributed.new_group.return_value if nccl else None}
    assert distributed.new_group.call_args_list == ([call(backend="nccl", timeout=PATIENCE)] if nccl else [])


def test_a_device_without_float64_is_never_given_any(monkeypatch):
    class WithoutFloat64(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            assert not (isinstance(result, torch.Tensor) and result.is_meta and result.dtype == torch.float64), func
            return result

    monkeypatch.setattr(rotation, "WITHOUT_FLOAT64", ("meta",))
    x, geometry = torch.empty(1, 2, 40, 8, device=META), Geometry(8, 1e4, 16)
    with WithoutFloat64():
        assert apply_rope(x, x, torch.arange(40), torch.from_numpy(geometry.frequencies))[0].is_meta
        placement = Placement(parse_method("rerope:logn=true").encode(geometry, 40), 40, META)
        assert placement.query_scale.is_meta
        assert all(q.is_meta for q, _ in AttentionInputs(x, x, x, placement, 1.0).bands())


def test_a_frozen_projection_may_be_changed_in_place(monkeypatch):
    monkeypatch.setattr(matmul, "has_fast_matmul", lambda dtype: True)
    x, weight = randn(1, 40, 8).cpu().requires_grad_(), randn(6, 8).cpu()
    grads = (
        torch.autograd.grad(f(x, weight).clamp_(-1, 1).sum(), x) for f in (matmul.linear, torch.nn.functional.linear)
    )
    torch.testing.assert_close(*grads)
