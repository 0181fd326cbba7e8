from dataclasses import replace
from functools import partial
from unittest.mock import patch

import oracle
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracle import DEVICE, DTYPES, KERNELS, randn, relative_error

from ropebench import Encoding, Geometry, KVCache, Placement, UsageError, alibi, apply_rope, attention, parse_method
from ropebench.kernel_bench.measure import peak_bytes
from ropebench.kernels import attention_pytorch, dispatch
from ropebench.kernels.attention import _triton_agrees
from ropebench.kernels.inputs import AttentionInputs

pytestmark = pytest.mark.kernels
kernels = pytest.mark.parametrize("kernel", KERNELS)
METHODS = ["yarn", "ntk:logn=true", "rerope", "leaky-rerope", "self-extend", "jet-long", "alibi"]


def encode(method, rotary_dim, length, heads):
    return alibi(heads) if method == "alibi" else parse_method(method).encode(Geometry(rotary_dim, 1e4, 64), length)


def inputs(heads, key_heads, queries, keys, head_dim, dtype=torch.float32, batch=1):
    sizes = (queries, heads), (keys, key_heads), (keys, key_heads)
    return [randn(batch, *size, head_dim, dtype=dtype, seed=seed).transpose(1, 2) for seed, size in enumerate(sizes)]


def assert_close(got, truth):
    """Within a few roundings of the dtype, which is also what SDPA on rotated inputs achieves."""
    assert relative_error(got, truth) < (5e-6 if got.dtype == torch.float32 else 1.5 * torch.finfo(got.dtype).eps)


@kernels
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("queries", "keys"), [(203, 203), (70, 600), (1, 777)])
def test_every_kind_of_encoding(kernel, method, queries, keys):
    q, k, v = inputs(3, 1, queries, keys, 32)
    encoding = encode(method, 32, keys, 3)
    assert_close(attention(q, k, v, encoding, kernel=kernel), oracle.attention(q, k, v, encoding))


@oracle.needs_triton
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("form", ["reference", "keys rotated first", "keys rotated on chip", "decode"])
@pytest.mark.parametrize(
    ("head_dim", "rotary_dim", "layout", "method"),
    [
        (36, 36, "half", "yarn"),
        (64, 64, "interleaved", "jet-long"),
        (80, 20, "half", "yarn"),
        (96, 6, "interleaved", "yarn"),
        (128, 128, "half", "self-extend"),
        (256, 256, "half", "yarn"),
    ],
)
def test_awkward_heads(dtype, form, head_dim, rotary_dim, layout, method):
    from ropebench.kernels.attention_launch import attend

    kernel = "reference" if form == "reference" else "fused"
    oracle.skip_if_interpreted_bfloat16(kernel, dtype)
    keys = 1423 if DEVICE.type == "cuda" else 71
    q, k, v = inputs(2, 1, 3 if form == "decode" else keys, keys, head_dim, dtype)
    encoding = encode(method, rotary_dim, keys, 2)
    problem = AttentionInputs(q, k, v, Placement(encoding, keys, DEVICE), head_dim**-0.5, layout, kernel)
    got = attention_pytorch.blocked(problem) if kernel == "reference" else attend(problem, form != "keys rotated first")
    assert_close(got, oracle.attention(q, k, v, encoding, layout))


@oracle.needs_triton
@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("queries", [2, 150])
def test_pointers_and_tensor_descriptors_both_work(monkeypatch, capability, queries):
    if capability == 90 and DEVICE.type == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("Hopper's tiles need its shared memory")
    monkeypatch.setattr("ropebench.kernels.attention_launch.card", lambda device: (capability, 8))
    q, k, v = inputs(4, 2, queries, 600, 80, torch.float16)
    encoding = encode("self-extend", 80, 600, 4)
    assert_close(attention(q, k, v, encoding, kernel="fused"), oracle.attention(q, k, v, encoding))


@kernels
@pytest.mark.parametrize("method", ["yarn", "rerope:window=70", "alibi"])
@pytest.mark.parametrize("window", [1, 50, 270])
def test_sliding_window(kernel, method, window):
    q, k, v = inputs(1, 1, 300, 300, 32)
    encoding = encode(method, 32, 300, 1)
    got = attention(q, k, v, encoding, kernel=kernel, sliding_window=window, scale=0.3)
    assert_close(got, oracle.attention(q, k, v, encoding, sliding_window=window, scale=0.3))


@given(
    keys=st.integers(1, 700),
    share=st.floats(0, 1),
    window=st.none() | st.integers(1, 700),
    near=st.integers(1, 700),
    group=st.integers(1, 9),
)
def test_any_lengths_and_windows(keys, share, window, near, group):
    q, k, v = inputs(2, 1, max(1, round(share * keys)), keys, 32)
    encoding = encode(f"self-extend:window={near}:group={group}", 32, keys, 2)
    truth = oracle.attention(q, k, v, encoding, sliding_window=window)
    for kernel in ["reference", "fused"] if DEVICE.type == "cuda" else ["reference"]:
        assert_close(attention(q, k, v, encoding, kernel=kernel, sliding_window=window), truth)


@pytest.mark.parametrize("method", ["yarn", "self-extend:window=30:group=3", "rerope:window=100", "alibi"])
@pytest.mark.parametrize("window", [None, 130])
def test_keys_in_several_tiles(monkeypatch, method, window):
    monkeypatch.setattr(attention_pytorch, "CPU_BLOCK", 16)
    monkeypatch.setattr(attention_pytorch, "TILE_BYTES", 0)
    tensors = [x.cpu().requires_grad_() for x in inputs(2, 1, 150, 201, 32)]
    encoding = encode(method, 32, 201, 2)
    got, truth = (f(*tensors, encoding, sliding_window=window) for f in (attention, oracle.attention))
    assert_close(got, truth)
    assert_close(*(torch.autograd.grad(out.square().sum(), tensors[0])[0] for out in (got, truth)))


@kernels
@pytest.mark.parametrize("method", ["yarn:logn=true", "self-extend", "alibi"])
def test_left_padding_and_neighbours_change_nothing(kernel, method):
    q, k, v = inputs(2, 1, 150, 150, 32, batch=3)
    encoding, padding = encode(method, 32, 150, 2), (142, 0, 37)
    got = attention(q, k, v, Placement(encoding, 150, DEVICE, padding), kernel=kernel)
    assert got.isfinite().all()
    for row, pad in enumerate(padding):
        alone = (x[row : row + 1, :, pad:] for x in (q, k, v))
        assert_close(got[row : row + 1, :, pad:], oracle.attention(*alone, encoding))


@kernels
@pytest.mark.parametrize("method", METHODS)
def test_cached_steps_equal_one_pass(kernel, method):
    q, k, v = inputs(2, 1, 90, 90, 32, batch=2)
    placement, cache = Placement(encode(method, 32, 90, 2), 90, DEVICE, (0, 11)), KVCache(90)
    pieces = zip(*(x.split([62, 1, 1, 1, 24, 1], 2) for x in (q, k, v)), strict=True)
    stepped = torch.cat([attention(*piece, placement, kernel=kernel, cache=cache) for piece in pieces], 2)
    assert_close(stepped, attention(q.double(), k.double(), v.double(), placement, kernel="reference"))
    with pytest.raises(UsageError, match="more than 90"):
        attention(q, k, v, placement, kernel=kernel, cache=cache)


def extras(names, heads):
    every = {"softcap": 2.0, "sinks": 3 * randn(heads, seed=5) + 2, "chunk": 47, "sliding_window": 40}
    return {name: every[name] for name in names.split()}


@kernels
@pytest.mark.parametrize(
    ("names", "method", "head_dim", "v_dim"),
    [
        ("softcap", "yarn", 32, 32),
        ("sinks", "yarn", 32, 32),
        ("chunk", "yarn", 32, 32),
        ("", "yarn", 192, 128),
        ("softcap sinks sliding_window", "rerope", 96, 64),
        ("softcap sinks chunk", "self-extend", 32, 48),
        ("softcap sinks chunk", "alibi", 32, 32),
    ],
)
def test_caps_sinks_chunks_and_other_values_with_padding_and_a_cache(kernel, names, method, head_dim, v_dim):
    (q, k, _), v = inputs(4, 2, 110, 110, head_dim, batch=2), randn(2, 2, 110, v_dim, seed=9)
    encoding, options, padding = encode(method, 32, 110, 4), extras(names, 4), (0, 11)
    attend = partial(attention, encoding=Placement(encoding, 110, DEVICE, padding), kernel=kernel, **options)
    cache, steps = KVCache(110), zip(*(x.split([93, 1, 1, 15], 2) for x in (q, k, v)), strict=True)
    got = torch.cat([attend(*step, cache=cache) for step in steps], 2)
    assert got.isfinite().all()
    for row, pad in enumerate(padding):
        alone = (x[row : row + 1, :, pad:] for x in (q, k, v))
        assert_close(got[row : row + 1, :, pad:], oracle.attention(*alone, encoding, **options))


@oracle.needs_triton
@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("queries", [1, 40])
def test_a_sink_counts_once_when_the_keys_are_split(monkeypatch, capability, queries):
    if capability == 90 and DEVICE.type == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("Hopper's tiles need its shared memory")
    monkeypatch.setattr("ropebench.kernels.attention_launch.card", lambda device: (capability, 8))
    (q, k, _), v = inputs(2, 1, queries, 700, 96, torch.float16), randn(1, 1, 700, 64, dtype=torch.float16)
    encoding, options = encode("rerope", 32, 700, 2), extras("softcap sinks", 2) | {"chunk": 680}
    assert_close(
        attention(q, k, v, encoding, kernel="fused", **options), oracle.attention(q, k, v, encoding, **options)
    )


@given(
    keys=st.integers(1, 200),
    share=st.floats(0, 1),
    pad=st.floats(0, 0.9),
    method=st.sampled_from(METHODS),
    names=st.sets(st.sampled_from(["softcap", "sinks", "sliding_window"])),
    chunk=st.none() | st.integers(1, 200),
)
def test_any_options_and_their_gradients_in_small_tiles(keys, share, pad, method, names, chunk):
    pad, options = int(pad * keys), extras(" ".join(names), 4) | {"chunk": chunk}
    real = min(max(1, round(share * keys)), keys - pad)
    q, k, v = (x.double().requires_grad_() for x in inputs(4, 2, max(1, round(share * keys)), keys, 8))
    leaves = [q, k, v, *([options["sinks"].requires_grad_()] if "sinks" in names else [])]
    encoding = encode(method, 8, keys, 4)
    with patch.multiple(attention_pytorch, MIN_BLOCK=16, CPU_BLOCK=16, TILE_BYTES=0, SHARED_BYTES=20_000):
        got = attention(q, k, v[..., :6], Placement(encoding, keys, DEVICE, (pad,)), **options)[:, :, -real:]
        truth = oracle.attention(q[:, :, -real:], k[:, :, pad:], v[:, :, pad:, :6], encoding, **options)
        results = [(out, *torch.autograd.grad(out.square().sum(), leaves)) for out in (got, truth)]
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("method", ["yarn", "self-extend"])
def test_a_truncated_cache_branches_like_a_separate_pass(method):
    q, k, v = inputs(2, 1, 100, 100, 32)
    placement, cache = Placement(encode(method, 32, 100, 2), 100, DEVICE), KVCache(100)
    attention(q, k, v, placement, cache=cache)
    cache.truncate(80)
    got = attention(*(x[:, :, :15] for x in (q, k, v)), placement, cache=cache)
    whole = (torch.cat((x[:, :, :80], x[:, :, :15]), 2) for x in (q, k, v))
    assert_close(got, oracle.attention(*whole, placement.encoding)[:, :, 80:])
    with pytest.raises(UsageError, match="holds 95 tokens"):
        cache.truncate(96)


@pytest.mark.parametrize(("names", "method"), [("", "yarn"), ("softcap sinks chunk", "rerope")])
def test_memory_is_linear_with_gradients(names, method):
    def peak(length):
        q, k, v = (x.requires_grad_() for x in inputs(1, 1, length, length, 16))
        options = {name: length // 2 if name == "chunk" else x for name, x in extras(names, 1).items()}
        attend = partial(attention, q, k, v[..., :8], encode(method, 16, length, 1), **options)
        return peak_bytes(lambda: attend().sum().backward(), DEVICE)

    with patch.multiple(attention_pytorch, CPU_BLOCK=64, GPU_BLOCK=64):
        assert peak(2048) < 4.5 * peak(512)


@kernels
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("offset", [0, 3, 150])
@pytest.mark.parametrize("queries", [1, 100])
def test_16_bit_attention_is_as_accurate_as_sdpa_even_with_large_logits(kernel, dtype, offset, queries):
    """An offset of 150 gives logits past float16's largest number, as in pythia-70m's last layers."""
    oracle.skip_if_interpreted_bfloat16(kernel, dtype)
    heads = 24 if queries == 1 else 2  # A few rows' errors would be mostly chance.
    q, k, v = inputs(heads, heads, 200, 200, 32)
    q[..., 8:], k[..., 8:] = q[..., 8:] + offset, k[..., 8:] / (1 + offset) ** 0.5 + offset
    q, k, v, encoding = q.to(dtype), k.to(dtype), v.to(dtype), encode("none", 8, 200, heads)
    rotated = apply_rope(q, k, torch.arange(200), oracle.frequencies(8), kernel="reference")
    visible = torch.ones(200, 200, dtype=torch.bool, device=DEVICE).tril()[-queries:]
    sdpa = torch.nn.functional.scaled_dot_product_attention(rotated[0][:, :, -queries:], rotated[1], v, visible)
    truth = oracle.attention(q[:, :, -queries:], k, v, encoding)
    got = attention(q[:, :, -queries:], k, v, encoding, kernel=kernel)
    # At such logits float32's own rounding shows, and the interpreter, with no fused multiply-add, rounds once more.
    slack = 1.5 if kernel == "fused" and DEVICE.type == "cpu" and offset == 150 else 1.15
    assert relative_error(got, truth) < slack * relative_error(sdpa, truth)


@pytest.mark.parametrize("offset", [0, 10])
def test_bfloat16_gradients_are_as_accurate_as_sdpas(offset):
    q, k, v = inputs(2, 2, 200, 200, 32)
    leaves = [x.bfloat16().requires_grad_() for x in (q + offset, k / (1 + offset) + offset, v)]
    ours = attention_pytorch.blocked(AttentionInputs(*leaves, Placement(Encoding(()), 200, DEVICE), 32**-0.5))
    sdpa = torch.nn.functional.scaled_dot_product_attention(*leaves, is_causal=True)
    exact, direction = [x.detach().double().requires_grad_() for x in leaves], v.flip(2).bfloat16()
    truths = torch.autograd.grad(oracle.attention(*exact, Encoding(())), exact, direction.double())
    for got, peer, truth in zip(
        *(torch.autograd.grad(x, leaves, direction) for x in (ours, sdpa)), truths, strict=True
    ):
        assert relative_error(got, truth) < 1.15 * relative_error(peer, truth)


@kernels
def test_alibi_skips_keys_but_never_one_that_matters(kernel):
    q, k, v = inputs(1, 1, 40, 900, 32)
    encoding = Encoding((), slopes=(0.5,))
    assert AttentionInputs(q, k, v, Placement(encoding, 900, DEVICE), 32**-0.5).alibi_reach().item() < 100
    assert_close(attention(q, k, v, encoding, kernel=kernel), oracle.attention(q, k, v, encoding))
    k[0, 0, 0] = 150 * q[0, 0, -1]  # A logit that outweighs the penalty of 899 tokens.
    torch.testing.assert_close(attention(q, k, v, encoding, kernel=kernel)[0, 0, -1], v[0, 0, 0])


@kernels
@pytest.mark.parametrize("method", ["yarn", "rerope", "alibi"])
def test_gradients(kernel, method):
    tensors = [x.requires_grad_() for x in inputs(2, 1, 300, 300, 32)]
    encoding = encode(method, 32, 300, 2)
    got = torch.autograd.grad(attention(*tensors, encoding, kernel=kernel).square().sum(), tensors)
    truth = torch.autograd.grad(oracle.attention(*tensors, encoding).square().sum(), tensors)
    for gradient, expected in zip(got, truth, strict=True):
        assert relative_error(gradient, expected) < 2e-5


@kernels
@pytest.mark.parametrize("method", ["alibi", "rerope"])
def test_dimensions_that_are_not_adjacent_in_memory(kernel, method):
    q, k, v = (x.mT.contiguous().mT for x in inputs(2, 1, 70, 70, 32))
    encoding = encode(method, 32, 70, 2)
    assert_close(attention(q, k, v, encoding, kernel=kernel), oracle.attention(q, k, v, encoding))


@kernels
def test_offsets_beyond_32_bits(kernel):
    x = torch.empty(2**31 + 32, dtype=torch.float16, device=DEVICE).as_strided((1, 1, 3, 32), (32, 32, 2**30, 1))
    x.copy_(randn(1, 1, 3, 32))
    encoding = encode("rerope:window=1", 32, 3, 3)
    for view in (x, x.expand(1, 2, 3, 32).transpose(1, 2)):  # The large stride between tokens, then between heads.
        assert_close(attention(view, view, view, encoding, kernel=kernel), oracle.attention(view, view, view, encoding))


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["fused", "auto"])
@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.parametrize("method", ["yarn", "self-extend", "alibi"])
def test_long_inputs_are_right_and_repeatable(kernel, head_dim, method):
    q, k, v = inputs(8, 2, 65_536, 65_536, head_dim, torch.bfloat16)
    encoding = encode(method, head_dim, 65_536, 8)
    for queries in (q, q[:, :, -1:]):
        got = attention(queries, k, v, encoding, kernel=kernel)
        assert torch.equal(got, attention(queries, k, v, encoding, kernel=kernel))
        assert_close(got[:, :, -200:], oracle.attention(queries[:, :, -200:], k, v, encoding))


@pytest.mark.gpu
def test_auto_leaves_a_kernel_that_fails_its_check(monkeypatch):
    monkeypatch.setattr("ropebench.kernels.attention._triton", lambda problem: problem.q)
    monkeypatch.setattr("ropebench.kernels.attention._autotuned", {})
    q, k, v = inputs(2, 1, 100, 100, 32)
    encoding = encode("rerope", 32, 100, 2)
    with pytest.warns(UserWarning, match="failed its check"), dispatch.recording() as used:
        assert_close(attention(q, k, v, encoding), oracle.attention(q, k, v, encoding))
    assert "attention:blocked" in used


@oracle.needs_triton
@pytest.mark.parametrize(("method", "names"), [("dca", "sinks"), ("lampe", "softcap"), ("rerope", "chunk")])
def test_autos_quick_check_passes_the_kernel_and_reaches_its_far_bands(monkeypatch, method, names):
    (q, k, v), placement = inputs(2, 1, 1, 9000, 32), Placement(encode(method, 32, 9000, 2), 9000, DEVICE)
    call = AttentionInputs(q, k, v[..., :16], placement, 0.2, **extras(names, 2))
    assert _triton_agrees(call)

    def without_bands(small):
        return attention_pytorch.blocked(
            replace(small, placement=small.placement.under(encode("none", 32, 1, 2), DEVICE))
        )

    monkeypatch.setattr("ropebench.kernels.attention._triton", without_bands)
    with pytest.warns(UserWarning, match="relative error"):
        assert not _triton_agrees(call)


@kernels
@pytest.mark.parametrize("queries", [300, 70])
def test_a_bias_is_added_to_the_logits(kernel, queries):
    q, k, v = (randn(1, heads, 300, 32, seed=n).requires_grad_() for n, heads in enumerate((4, 2, 2)))
    positions, bias, speeds = torch.arange(300), randn(300, 300, seed=3), oracle.frequencies(32)
    placement = Placement(Encoding(tuple(speeds.tolist())), 300, DEVICE, bias=bias)
    mask = bias.double().masked_fill(torch.ones_like(bias).triu(1) > 0, -torch.inf)
    rotated = (oracle.rotate(x, positions, speeds) for x in (q, k))
    truth = torch.nn.functional.scaled_dot_product_attention(*rotated, v.double(), mask, enable_gqa=True)
    truth, ours = truth[:, :, -queries:], attention(q[:, :, -queries:], k, v, placement, kernel=kernel)
    with torch.no_grad():
        assert relative_error(attention(q[:, :, -queries:], k, v, placement, kernel=kernel), truth) < 1e-5
    for got, expected in zip(*(torch.autograd.grad(x.square().sum(), (q, k, v)) for x in (ours, truth)), strict=True):
        assert relative_error(got, expected) < 1e-4


@oracle.needs_triton
def test_the_kernels_that_ran_are_recorded():
    for kernel, expected in [
        ("fused", {"rotation:triton", "attention:triton"}),
        ("reference", {"rotation:reference", "attention:sdpa"}),
    ]:
        with dispatch.recording() as used:
            attention(*inputs(1, 1, 20, 20, 32), encode("none", 32, 20, 1), kernel=kernel)
        assert used == expected


def test_a_softmax_multiplier_scales_every_dimension():
    (q, k, v), plain = inputs(2, 1, 20, 20, 32), encode("yarn", 8, 20, 2)
    scaled = replace(plain, softmax_multiplier=1.5)
    assert_close(attention(q, k, v, scaled, scale=0.2), oracle.attention(q, k, v, plain, scale=0.3))
    assert "softmax_multiplier" not in plain.as_dict() and Encoding.from_dict(scaled.as_dict()) == scaled


def test_bad_arguments():
    q, k, v = inputs(4, 2, 8, 8, 32)
    plain = encode("none", 32, 8, 4)
    for arguments, message in [
        ((q[:, :3], k, v, plain), "must divide"),
        ((q, k[:, :, :4], v[:, :, :4], plain), "too few for 8 queries"),
        ((q, k, v[:, :1], plain), "must have the dtype"),
        ((q, k, v, encode("none", 64, 8, 4)), "rotates 32 pairs"),
        ((q, k, v, replace(plain, slopes=(1.0,))), "one positive slope"),
    ]:
        with pytest.raises(UsageError, match=message):
            attention(*arguments)
    for name, value in [("softcap", 0), ("softcap", float("nan")), ("chunk", 0), ("sinks", randn(2))]:
        with pytest.raises(UsageError, match=f"{name} must"):
            attention(q, k, v, plain, **{name: value})
