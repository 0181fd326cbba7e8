"""Attention from unrotated q, k and v, beside the best peer for each kind."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import starmap
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

from ropebench.kernel_bench.measure import COPY, Case, LeftOut, Run, Shape, compiled, relative_error
from ropebench.kernel_bench.rotation_cases import rotate_half, wide_tables
from ropebench.kernels import attention_pytorch
from ropebench.kernels.attention import BACKENDS, attention, choose
from ropebench.kernels.inputs import AttentionInputs, Placement
from ropebench.rope.encoding import Encoding, alibi
from ropebench.rope.geometry import Geometry
from ropebench.rope.method import Method
from ropebench.rope.scaling import Yarn
from ropebench.rope.windows import SelfExtend

CHECKED_QUERIES = 64
MAX_DENSE_CPU_BYTES = 1 << 30
TRAINED_LENGTH = 2048
WINDOW = 1024
SDPA_BACKENDS = {name: getattr(SDPBackend, f"{name.upper()}_ATTENTION") for name in ("cudnn", "flash", "efficient")}

Contenders = dict[str, Callable[[], Run]]


def _inputs(shape: Shape, rule: Method | Encoding, queries: int | None = None) -> AttentionInputs:
    if isinstance(rule, Method):
        rule = rule.encode(Geometry(shape.head_dim, 1e4, TRAINED_LENGTH), shape.length)
    k, v = shape.random(shape.key_heads), shape.random(shape.key_heads)
    if queries:  # Laid out as a cache is.
        k, v = k.contiguous(), v.contiguous()
    placement = Placement(rule, shape.length, shape.device)
    return AttentionInputs(shape.random(shape.heads, queries), k, v, placement, shape.head_dim**-0.5)


def _case(shape: Shape, inputs: AttentionInputs, others: Contenders, flops: float | None = None) -> Case:
    q, k, v, placement = inputs.q, inputs.k, inputs.v, inputs.placement
    truth = attention(q[:, :, -CHECKED_QUERIES:].double(), k.double(), v.double(), placement, kernel="reference")

    def error(result: Any) -> float:
        return relative_error(result[:, :, -CHECKED_QUERIES:], truth)

    auto, fused = (partial(attention, q, k, v, placement, kernel=kernel) for kernel in ("auto", "fused"))
    return Case({"auto": lambda: auto, "triton": lambda: fused} | others, error, flops)


def _causal_flops(shape: Shape) -> float:
    return 2.0 * shape.length**2 * shape.heads * shape.head_dim


def _fully_fused(inputs: AttentionInputs) -> Run:
    from ropebench.kernels.attention_launch import attend

    return partial(attend, inputs, rotate_keys=True)


def _sdpa(shape: Shape, backend: str, rotated: Callable[[], tuple[Tensor, ...]], v: Tensor) -> Run:
    def run() -> Tensor:
        (q, k), values = rotated(), v
        if backend == "efficient":  # It does not take grouped heads.
            k, values = (x.repeat_interleave(shape.heads // shape.key_heads, 1) for x in (k, v))
        with sdpa_kernel(SDPA_BACKENDS[backend]):
            return F.scaled_dot_product_attention(q, k, values, is_causal=q.shape[2] > 1, enable_gqa=True)

    return run


def _flex(shape: Shape, nearest: int = 0, farthest: int | None = None) -> Callable[..., Any]:
    """Compiled FlexAttention over the keys with nearest <= distance < farthest."""

    def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (query - key >= nearest) & (query - key < farthest) if farthest else query - key >= nearest

    mask = create_block_mask(visible, None, None, shape.length, shape.length, shape.device)
    return partial(compiled(flex_attention), block_mask=mask, enable_gqa=True)


def _dense(shape: Shape, inputs: AttentionInputs) -> Run:
    """Full score matrices, as the two-window methods' authors compute them."""
    if inputs.q.is_cpu and shape.heads * shape.length**2 * shape.dtype.itemsize > MAX_DENSE_CPU_BYTES:
        raise LeftOut("too-large")
    far, group = inputs.placement.encoding.far, shape.heads // shape.key_heads
    everywhere = torch.ones(shape.length, shape.length, dtype=torch.bool, device=shape.device)
    future, is_far = everywhere.triu(1), everywhere.tril(-far.window) if far else None

    def scores(q: Tensor, k: Tensor) -> Tensor:
        return (q * inputs.scale) @ k.repeat_interleave(group, 1).mT

    def run() -> Tensor:
        near, *far = starmap(scores, inputs.bands())
        logits = near if is_far is None else torch.where(is_far, far[0], near)
        return logits.masked_fill_(future, -torch.inf).softmax(-1) @ inputs.v.repeat_interleave(group, 1)

    return run


def prefill(shape: Shape) -> Case:
    """Plain causal attention. The peers rotate with our rotation, which is the fastest at hand."""
    inputs = _inputs(shape, Yarn())

    def flex() -> Run:
        attend = _flex(shape)
        return lambda: attend(*inputs.near(), inputs.v)

    def flash_attn() -> Run:
        from flash_attn import flash_attn_func

        attend = partial(flash_attn_func, causal=True)
        return lambda: attend(*(x.transpose(1, 2) for x in (*inputs.near(), inputs.v))).transpose(1, 2)

    others: Contenders = {"triton-qk": partial(_fully_fused, inputs)}
    others |= {f"sdpa-{name}": partial(_sdpa, shape, name, inputs.near, inputs.v) for name in SDPA_BACKENDS}
    others |= {"flex": flex, "flash-attn": flash_attn, "dense": partial(_dense, shape, inputs)}
    return _case(shape, inputs, others, _causal_flops(shape))


def two_window(shape: Shape) -> Case:
    window = min(WINDOW, max(1, shape.length // 2))
    inputs = _inputs(shape, SelfExtend(window=window, group=2 + shape.length // 1024))

    def flex() -> Run:
        """Two calls, merged by log-sum-exp."""
        attend_near, attend_far, request = _flex(shape, farthest=window), _flex(shape, window), AuxRequest(lse=True)

        def run() -> Tensor:
            near_operands, far_operands = inputs.bands()
            near, near_extra = attend_near(*near_operands, inputs.v, return_aux=request)
            far, far_extra = attend_far(*far_operands, inputs.v, return_aux=request)
            return near.lerp(far, (far_extra.lse - near_extra.lse).sigmoid()[..., None].to(near.dtype))

        return run

    return _case(shape, inputs, {"flex": flex, "dense": partial(_dense, shape, inputs)}, _causal_flops(shape))


class _Unskipped(AttentionInputs):
    def alibi_reach(self) -> Tensor:
        return torch.full(self.q.shape[:2], self.k.shape[2], dtype=torch.int32, device=self.q.device)


def alibi_prefill(shape: Shape) -> Case:
    inputs = _inputs(shape, alibi(shape.heads))

    def flex() -> Run:
        slopes = inputs.placement.slopes

        def penalise(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return score + slopes[head] * (key - query)

        return partial(_flex(shape), inputs.q, inputs.k, inputs.v, score_mod=penalise)

    def unskipped() -> Run:
        return partial(BACKENDS[choose(inputs)], _Unskipped(**vars(inputs)))

    return _case(shape, inputs, {"no-skipping": unskipped, "flex": flex})


def decode(shape: Shape) -> Case:
    """One query over a cache of unrotated keys. A copy of K moves as many bytes as reading K and V."""
    inputs = _inputs(shape, Yarn(), queries=1)
    cos, sin = wide_tables(inputs.placement.near, shape.dtype)

    def rotate(q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        return rotate_half(q, cos[:, -1:], sin[:, -1:]), rotate_half(k, cos, sin)

    def peer(backend: str) -> Run:
        return _sdpa(shape, backend, partial(compiled(rotate), inputs.q, inputs.k), inputs.v)

    def rotated_cache() -> Run:
        ready = replace(inputs, k=inputs.near_keys(), keys_rotated=True)
        return partial(BACKENDS[choose(ready)], ready)

    others: Contenders = {f"compile+sdpa-{name}": partial(peer, name) for name in ("cudnn", "flash")}
    return _case(shape, inputs, others | {"rotated-cache": rotated_cache, COPY: lambda: inputs.k.clone})


def two_window_decode(shape: Shape) -> Case:
    inputs = _inputs(shape, SelfExtend(window=WINDOW, group=2 + shape.length // 1024), queries=1)
    reference: Contenders = {"reference": lambda: partial(attention_pytorch.blocked, inputs)}
    return _case(shape, inputs, reference | {COPY: lambda: inputs.k.clone})
