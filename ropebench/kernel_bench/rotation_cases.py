"""Rotation of q and k, forward and backward, beside the ways people do it."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ropebench.kernel_bench.measure import COPY, Case, Results, Run, Shape, compiled, relative_error
from ropebench.kernels.rotation import Angles, apply_rope
from ropebench.rope.geometry import Geometry

CHECKED_TOKENS = 256
Rotation = Callable[[Tensor, Tensor], tuple[Tensor, ...]]


def rotate_half(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The form in most model code, with tables as wide as the head."""
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin


def rotate_adjacent(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The same form for the interleaved layout."""
    return x * cos + torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2) * sin


def wide_tables(angles: Angles, dtype: torch.dtype, layout: str = "half") -> tuple[Tensor, Tensor]:
    cos, sin = (t.repeat(1, 1, 2) if layout == "half" else t.repeat_interleave(2, -1) for t in angles.cos_sin(dtype))
    return cos, sin


def rotation(shape: Shape, layout: str, backward: bool) -> Case:
    q, k = shape.random(shape.heads), shape.random(shape.key_heads)
    positions = torch.arange(shape.length, device=shape.device)
    frequencies = torch.tensor(Geometry(shape.head_dim, 1e4, 2048).frequencies, device=shape.device)
    angles = Angles(positions[None], frequencies)
    cos, sin = wide_tables(angles, shape.dtype, layout)
    phase = torch.complex(*angles.cos_sin(torch.float32))
    form = rotate_half if layout == "half" else rotate_adjacent

    def eager(q: Tensor, k: Tensor) -> tuple[Tensor, ...]:
        return form(q, cos, sin), form(k, cos, sin)

    def complex_product(*tensors: Tensor) -> tuple[Tensor, ...]:
        turned = (torch.view_as_complex(x.float().unflatten(-1, (-1, 2))) * phase for x in tensors)
        return tuple(torch.view_as_real(x).flatten(-2).to(shape.dtype) for x in turned)

    ours = partial(apply_rope, positions=positions, frequencies=frequencies, layout=layout)

    def liger() -> Rotation:
        from liger_kernel.ops.rope import LigerRopeFunction

        return lambda q, k: LigerRopeFunction.apply(q, k, cos, sin)

    def prepare(make: Callable[[], Rotation]) -> Run:
        rotate, inputs = make(), (q.clone(), k.clone())  # Liger writes into its inputs.
        if not backward:
            return partial(rotate, *inputs)
        leaves = [x.clone().requires_grad_() for x in inputs]
        with torch.enable_grad():
            outputs = rotate(*leaves)
        return partial(torch.autograd.grad, outputs, leaves, inputs, retain_graph=True)

    def copy() -> Run:
        # On a GPU one launch is the limit. On a CPU the cost of fresh memory depends on each tensor's size.
        sources = [torch.cat((q, k), 1)] if q.is_cuda else [q, k]
        return lambda: tuple(x.clone() for x in sources)

    def error(results: Results) -> float:
        tokens = slice(None, None, max(1, shape.length // CHECKED_TOKENS))
        exact_cos, exact_sin = (t[:, tokens] for t in wide_tables(angles, torch.float64, layout))
        truths = (form(x[:, :, tokens].double(), exact_cos, -exact_sin if backward else exact_sin) for x in (q, k))
        return relative_error(torch.cat([x[:, :, tokens] for x in results], 1), torch.cat(list(truths), 1))

    makers: dict[str, Callable[[], Rotation]] = {
        "triton": lambda: partial(ours, kernel="fused"),
        "reference": lambda: partial(ours, kernel="reference"),
        "rotate_half": lambda: eager,
        "torch.compile": lambda: compiled(eager),
    }
    makers |= {"liger": liger} if layout == "half" else {"complex": lambda: complex_product}
    return Case({name: partial(prepare, make) for name, make in makers.items()} | {COPY: copy}, error)
