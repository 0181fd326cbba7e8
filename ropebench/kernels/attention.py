"""The attention function that every model calls, and its choice of backend."""

import math
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ropebench.errors import UsageError
from ropebench.kernels import attention_pytorch, compat, dispatch
from ropebench.kernels.inputs import AttentionInputs, KVCache, Placement
from ropebench.kernels.matmul import has_fast_matmul
from ropebench.kernels.rotation import check_alike, is_interleaved, rotate
from ropebench.rope.encoding import Encoding

AUTOTUNE_REPEATS = 5
CHECKED_KEYS = 300
# Below this many keys, SDPA wins on a CPU even where blocks have faster matmuls.
MIN_BLOCKED_KEYS = 1024


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    encoding: Encoding | Placement,
    *,
    layout: str = "half",
    kernel: str = "auto",
    scale: float | None = None,
    sliding_window: int | None = None,
    cache: KVCache | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    chunk: int | None = None,
) -> Tensor:
    """Causal attention over unrotated q and k, in memory linear in the length.

    q is (batch, heads, queries, head_dim), and k and v are (batch, key heads, keys, head_dim). With fewer queries
    than keys, the queries are the last tokens. With a cache, k and v hold only the new tokens. Pass a `Placement`
    for the encoding to share its tables among calls, or to mark left padding. The result has q's shape, but v's
    head_dim, which may differ.

    `softcap` turns each logit x into softcap * tanh(x / softcap). `sinks` has one logit for each query head, which
    joins the softmax and has no value. With `chunk`, a query sees only the keys of its own chunk of that many
    tokens, counted from its row's first real token.
    """
    past = cache.length if cache else 0
    keys = past + k.shape[-2]
    placement = encoding if isinstance(encoding, Placement) else Placement(encoding, keys, q.device)
    _check(q, k, v, placement, keys)
    _check_options(q, sliding_window, chunk, softcap, sinks)
    is_interleaved(layout)
    keys_rotated = cache is not None and not (placement.encoding.far_bands or placement.encoding.heads)
    if keys_rotated:
        (k,) = rotate((k,), placement.near.between(past, keys), layout, kernel)
    if cache:
        k, v = cache.append(k, v)
    window, chunk = (size if size and size < keys else None for size in (sliding_window, chunk))
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    inputs = AttentionInputs(q, k, v, placement, scale, layout, kernel, window, keys_rotated, softcap, sinks, chunk)
    dispatch.show(inputs)
    results = list(map(_run, inputs.prepared()))
    return results[0] if len(results) == 1 else torch.cat(results, 1)


def _run(inputs: AttentionInputs) -> Tensor:
    backend = choose(inputs)
    dispatch.record(f"attention:{backend}")
    return BACKENDS[backend](inputs)


def _check(q: Tensor, k: Tensor, v: Tensor, placement: Placement, keys: int) -> None:
    check_alike(q, k)
    batch, heads, queries, head_dim = q.shape
    if (v.shape[:-1], v.dtype, v.device) != (k.shape[:-1], k.dtype, k.device) or not v.shape[-1]:
        raise UsageError(f"v {tuple(v.shape)} must have the dtype, device and first three sizes of k {tuple(k.shape)}.")
    if 0 in (*q.shape, *k.shape) or heads % k.shape[1]:
        raise UsageError(f"q {tuple(q.shape)} and k {tuple(k.shape)} must not be empty, and k's heads must divide q's.")
    if not queries <= keys <= placement.length:
        raise UsageError(f"There are {keys} keys: too few for {queries} queries, or more than {placement.length}.")
    _check_encoding(placement.encoding, heads, head_dim)
    if placement.device.type != q.device.type or (placement.padding and len(placement.padding) != batch):
        raise UsageError(f"The placement must be on {q.device}, with any padding given for each of {batch} rows.")


def _check_encoding(encoding: Encoding, heads: int, head_dim: int) -> None:
    if encoding.layers:
        raise UsageError("This encoding differs by layer. Pass placement.for_layer(index).")
    if encoding.heads and len(encoding.heads) != heads:
        raise UsageError(f"The encoding has {len(encoding.heads)} heads, and the model has {heads}.")
    for own in encoding.heads or [encoding]:
        if 2 * len(own.frequencies) > head_dim:
            raise UsageError(f"The encoding rotates {len(own.frequencies)} pairs; a head has {head_dim} dimensions.")
        if own.slopes is not None and (len(own.slopes) != (1 if encoding.heads else heads) or min(own.slopes) <= 0):
            raise UsageError(f"The encoding needs one positive slope for each of {heads} heads.")


def _check_options(
    q: Tensor, window: int | None, chunk: int | None, softcap: float | None, sinks: Tensor | None
) -> None:
    for name, size in (("sliding window", window), ("chunk", chunk)):
        if size is not None and size < 1:
            raise UsageError(f"A {name} must hold 1 token or more, not {size}.")
    if softcap is not None and not 0 < softcap < math.inf:
        raise UsageError(f"softcap must be a finite number above 0, not {softcap}.")
    if sinks is not None and (sinks.shape, sinks.device) != (q.shape[1:2], q.device):
        raise UsageError(f"sinks must be on {q.device}, with one logit for each of {q.shape[1]} query heads.")


def _triton(inputs: AttentionInputs) -> Tensor:
    from ropebench.kernels import attention_launch

    return attention_launch.attend(inputs)


def _sdpa_with(backend: SDPBackend, inputs: AttentionInputs) -> Tensor:
    with sdpa_kernel(backend):
        return attention_pytorch.sdpa(inputs)


BACKENDS: dict[str, Callable[[AttentionInputs], Tensor]] = {
    "triton": _triton,
    "blocked": attention_pytorch.blocked,
    "sdpa": attention_pytorch.sdpa,
    "sdpa-cudnn": partial(_sdpa_with, SDPBackend.CUDNN_ATTENTION),
    "sdpa-flash": partial(_sdpa_with, SDPBackend.FLASH_ATTENTION),
}

_autotuned: dict[tuple[object, ...], str] = {}


def choose(inputs: AttentionInputs) -> str:
    """The name of the backend that these inputs take."""
    q = inputs.q
    # The attention kernels have no backward pass or bias: training pairs fused rotation with PyTorch's attention.
    trains = inputs.needs_grad or inputs.placement.bias is not None
    if not dispatch.may_fuse(inputs.kernel, q.device, q.dtype) or trains:
        return _pytorch_backend(inputs)
    if inputs.kernel == "fused":
        return "triton"
    key = _autotune_key(inputs)
    if key not in _autotuned:
        _autotuned[key] = _autotune(inputs)
    return _autotuned[key]


def _pytorch_backend(inputs: AttentionInputs) -> str:
    q, keys = inputs.q, inputs.k.shape[2]
    fast_blocks = q.is_cpu and q.shape[2] > 1 and has_fast_matmul(torch.float32) and q.dtype != torch.float64
    prefers_blocks = fast_blocks and (inputs.needs_grad or keys >= MIN_BLOCKED_KEYS)
    return "sdpa" if not prefers_blocks and attention_pytorch.suits_sdpa(inputs) else "blocked"


def _autotune_key(inputs: AttentionInputs) -> tuple[object, ...]:
    """What the fastest backend depends on. Sizes within a factor of two share one timing."""
    (batch, heads, queries, head_dim), (_, key_heads, keys, _) = inputs.q.shape, inputs.k.shape
    sizes = ((size - 1).bit_length() for size in (batch, queries, keys))
    encoding = inputs.placement.encoding
    shape = heads, key_heads, head_dim, inputs.v.shape[3], queries == keys, *sizes
    rotation = len(encoding.frequencies), inputs.layout, inputs.keys_rotated, len(encoding.far_bands)
    absent = (option is None for option in (encoding.slopes, inputs.softcap, inputs.sinks))
    return inputs.q.device, inputs.q.dtype, inputs.is_plain, inputs.is_banded_by_distance, *shape, *rotation, *absent


def _autotune(inputs: AttentionInputs) -> str:
    """Time the backends that can take these inputs on the GPU, and name the fastest."""
    from ropebench.kernels.attention_launch import unsupported_reason

    fallback = _pytorch_backend(inputs)
    if unsupported_reason(inputs) or not _triton_agrees(inputs):
        return fallback
    if fallback == "blocked":
        return "triton"
    rivals = ["sdpa"] if inputs.q.element_size() > 2 else ["sdpa-flash"]
    if rivals != ["sdpa"] and inputs.q.shape[2] > 1:  # cuDNN plans anew for each length, so it must not decode.
        rivals.append("sdpa-cudnn")
    times = {"triton": _milliseconds("triton", inputs)}
    for name in rivals:
        # A backend says that it does not take a shape by warning and raising.
        with warnings.catch_warnings(action="ignore"), suppress(RuntimeError):
            times[name] = _milliseconds(name, inputs)
    return min(times, key=times.__getitem__)


def _triton_agrees(inputs: AttentionInputs) -> bool:
    """Check the kernel on short random inputs of the same kind."""
    (_, heads, queries, head_dim), key_heads = inputs.q.shape, inputs.k.shape[1]
    probe = partial(dispatch.probe, inputs.q.device, inputs.q.dtype, 1)
    q, k = probe(heads, min(queries, CHECKED_KEYS), head_dim), probe(key_heads, CHECKED_KEYS, head_dim)
    encoding = inputs.placement.encoding
    # Every band and chunk is shrunk, so that the short inputs reach it.
    if encoding.far:
        encoding = replace(encoding, far=replace(encoding.far, window=CHECKED_KEYS // 3))
    step = CHECKED_KEYS // (len(encoding.bands) + 2)
    bands = (
        replace(band, start=number * step) if band.chunk == 1 else replace(band, start=number, chunk=step)
        for number, band in enumerate(encoding.bands, 1)
    )
    encoding = replace(encoding, bands=tuple(bands))
    v, chunk = probe(key_heads, CHECKED_KEYS, inputs.v.shape[3]).flip(2), inputs.chunk and CHECKED_KEYS // 2
    small = replace(inputs, q=q, k=k, v=v, chunk=chunk, placement=Placement(encoding, CHECKED_KEYS, q.device))
    backends = {"fused": _triton, "reference": attention_pytorch.blocked}
    return dispatch.agrees("attention", lambda kernel: backends[kernel](replace(small, kernel=kernel)))


def _milliseconds(backend: str, inputs: AttentionInputs) -> float:
    with dispatch.recording(), torch.cuda.device_of(inputs.q):
        BACKENDS[backend](inputs)
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(AUTOTUNE_REPEATS + 1)]
        # A head start lets the host queue every call. Without it, short ones would be ranked by launch time.
        compat.keep_busy(inputs.q.device)
        marks[0].record()
        for mark in marks[1:]:
            BACKENDS[backend](inputs)
            mark.record()
        marks[-1].synchronize()
    return min(start.elapsed_time(stop) for start, stop in pairwise(marks))
