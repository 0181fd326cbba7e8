import oracle
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import DEVICE, DTYPES, KERNELS, frequencies, randn, relative_error

from ropebench import UsageError, apply_rope

pytestmark = [pytest.mark.kernels, pytest.mark.parametrize("kernel", KERNELS)]
layouts = pytest.mark.parametrize("layout", ["half", "interleaved"])


@pytest.mark.parametrize(
    ("layout", "expected"),
    [("half", [-1.984111, 1.959901, 2.462378, 4.019800]), ("interleaved", [-1.142640, 1.922076, 2.959851, 4.029800])],
)
def test_known_values(kernel, layout, expected):
    x = torch.tensor([1.0, 2, 3, 4], device=DEVICE).view(1, 1, 1, 4)
    for result in apply_rope(x, x, torch.tensor([1]), frequencies(4), layout=layout, kernel=kernel):
        assert result.flatten().tolist() == pytest.approx(expected, abs=1e-6)


@layouts
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("heads", "key_heads", "length", "head_dim", "rotary_dim"),
    [(3, 1, 423, 96, 6), (6, 2, 33, 128, 128), (2, 2, 1, 128, 96), (5, 5, 19, 81, 80), (1, 1, 9, 256, 256)],
)
def test_matches_float64_near_position_one_million(
    kernel, layout, dtype, heads, key_heads, length, head_dim, rotary_dim
):
    oracle.skip_if_interpreted_bfloat16(kernel, dtype)
    q = randn(2, length, heads, head_dim, dtype=dtype).transpose(1, 2)
    k = randn(2, key_heads, length, head_dim, dtype=dtype, seed=1)
    positions = torch.stack([torch.arange(length), 1_000_000 + 3 * torch.arange(length)])
    results = apply_rope(q, k, positions, frequencies(rotary_dim), layout=layout, kernel=kernel)
    for x, result in zip((q, k), results, strict=True):
        assert result.dtype == dtype
        assert (
            relative_error(result, oracle.rotate(x, positions, frequencies(rotary_dim), layout))
            < torch.finfo(dtype).eps
        )
        assert torch.equal(result[..., rotary_dim:], x[..., rotary_dim:])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("pair", "position", "cos"), [(0, 257, 0.819306), (0, 2049, 0.776572), (1, 4095, -0.742366), (1, 1048575, 0.121168)]
)
def test_angles_are_exact_in_every_dtype(kernel, dtype, pair, position, cos):
    oracle.skip_if_interpreted_bfloat16(kernel, dtype)
    x = torch.eye(128, dtype=dtype, device=DEVICE)[pair].view(1, 1, 1, 128)
    q, _ = apply_rope(x, x, torch.tensor([position]), frequencies(128), kernel=kernel)
    assert q[0, 0, 0, pair].item() == pytest.approx(torch.tensor(cos, dtype=dtype).item(), abs=1e-6)


@layouts
def test_inputs_are_untouched_and_gradients_right(kernel, layout):
    x, weights = randn(2, 7, 3, 16).requires_grad_(), randn(2, 3, 7, 16, seed=1)
    positions = torch.tensor([[0, 1, 2, 3, 4, 5, 6], [5, 6, 7, 8, 9, 10, 11]])
    speeds = frequencies(12).requires_grad_()
    source = x.exp().transpose(1, 2)
    before = source.clone()
    q, k = apply_rope(source, source[:, :1], positions, speeds, layout=layout, kernel=kernel)
    got = torch.autograd.grad((q * weights).sum() + k.sum(), (x, speeds))  # k's gradient has stride 0.
    truth = oracle.rotate(x.exp().transpose(1, 2), positions, speeds, layout)
    expected = torch.autograd.grad((truth * weights).sum() + truth[:, :1].sum(), (x, speeds))
    assert torch.equal(source, before)
    for gradient, reference in zip(got, expected, strict=True):
        assert relative_error(gradient, reference) < 1e-5


@layouts
@settings(max_examples=15)
@given(seed=st.integers(0, 999), p=st.integers(0, 10**5), j=st.integers(0, 10**5), shift=st.integers(0, 10**6))
def test_norms_are_kept_and_scores_depend_on_distance_alone(kernel, layout, seed, p, j, shift):
    x = randn(1, 1, 2, 32, seed=seed)
    here, there = (
        apply_rope(x, x, torch.tensor([p, j]) + offset, frequencies(32), layout=layout, kernel=kernel)[0][0, 0]
        for offset in (0, shift)
    )
    assert here.norm(dim=-1).tolist() == pytest.approx(x[0, 0].norm(dim=-1).tolist(), rel=1e-6)
    assert (here[0] @ here[1]).item() == pytest.approx((there[0] @ there[1]).item(), abs=2e-5)


@settings(max_examples=8)
@given(seed=st.integers(0, 999), pairs=st.sampled_from([1, 3, 8, 20]))
def test_layouts_agree_after_a_permutation(kernel, seed, pairs):
    x, positions, speeds = randn(1, 2, 5, 2 * pairs, seed=seed), torch.arange(5) * seed, frequencies(2 * pairs)
    order = torch.arange(2 * pairs).view(2, pairs).T.flatten()
    half, _ = apply_rope(x, x, positions, speeds, kernel=kernel)
    interleaved, _ = apply_rope(x[..., order], x, positions, speeds, layout="interleaved", kernel=kernel)
    torch.testing.assert_close(half[..., order], interleaved)


def test_offsets_beyond_32_bits(kernel):
    # Only three short rows of this buffer are ever touched, so on a CPU it takes no real memory.
    x = torch.empty(2**31 + 16, dtype=torch.float16, device=DEVICE).as_strided((1, 1, 3, 16), (16, 16, 2**30, 1))
    x.copy_(randn(1, 1, 3, 16))
    q, k = apply_rope(x, x, torch.arange(3), frequencies(16), kernel=kernel)
    assert relative_error(q, oracle.rotate(x, torch.arange(3), frequencies(16))) < 1e-3
    assert torch.equal(q, k)


@pytest.mark.parametrize("shape", [(1, 1, 65_536, 4), pytest.param((70_000, 1, 1, 4), marks=pytest.mark.gpu)])
def test_sizes_beyond_the_limit_of_a_grid_axis(kernel, shape):
    x, positions = randn(*shape), torch.arange(shape[2]) + 1
    q, _ = apply_rope(x, x, positions, frequencies(4), kernel=kernel)
    assert relative_error(q, oracle.rotate(x, positions, frequencies(4))) < 2e-7


def test_a_call_does_not_depend_on_the_one_before(kernel):
    x, positions, speeds = randn(1, 1, 4, 8), torch.arange(4), frequencies(8)
    with torch.inference_mode():
        apply_rope(x, x, positions, speeds, kernel=kernel)
    for change in (lambda: None, lambda: positions.add_(3), lambda: speeds.mul_(0.5)):
        change()
        q, _ = apply_rope(x.requires_grad_(), x, positions, speeds, kernel=kernel)
        assert relative_error(q, oracle.rotate(x, positions, speeds)) < 2e-7
        torch.testing.assert_close(torch.autograd.grad(q.square().sum(), x)[0], 2 * x)


def test_no_tokens(kernel):
    x = randn(1, 2, 0, 8, dtype=torch.float16)
    assert apply_rope(x, x, torch.arange(0), frequencies(8), kernel=kernel)[0].shape == x.shape


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"positions": torch.arange(5)}, "positions must be"),
        ({"positions": torch.arange(4).bfloat16()}, "already rounded"),
        ({"frequencies": frequencies(10)}, "at most 4 pairs"),
        ({"layout": "halves"}, "Did you mean 'half'"),
        ({"k": torch.zeros(2, 4, 8)}, "q and k must be"),
    ],
)
def test_bad_arguments(kernel, change, message):
    x = randn(1, 2, 4, 8)
    arguments = {"q": x, "k": x, "positions": torch.arange(4), "frequencies": frequencies(8)}
    with pytest.raises(UsageError, match=message):
        apply_rope(**arguments | change, kernel=kernel)
