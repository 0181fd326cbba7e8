"""Slow, dense, float64 versions of rotation and attention, written from the definitions alone."""

import math
from importlib.util import find_spec

import pytest
import torch

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
needs_triton = pytest.mark.skipif(find_spec("triton") is None, reason="needs Triton")
KERNELS = ["reference", pytest.param("fused", marks=needs_triton)]
DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def skip_if_interpreted_bfloat16(kernel, dtype):
    if kernel == "fused" and dtype == torch.bfloat16 and DEVICE.type == "cpu":
        pytest.skip("Triton's interpreter is wrong in bfloat16")


def randn(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE, dtype)


def frequencies(rotary_dim, base=1e4):
    return torch.tensor([base ** (-2 * i / rotary_dim) for i in range(rotary_dim // 2)], dtype=torch.float64)


def relative_error(got, truth):
    return ((got.double() - truth).norm() / truth.norm()).item()


def rotate(x, positions, speeds, layout="half", magnitude=1.0):
    speeds = torch.as_tensor(speeds, dtype=torch.float64).to(x.device)
    pair = torch.arange(len(speeds))
    first, second = (pair, pair + len(speeds)) if layout == "half" else (2 * pair, 2 * pair + 1)
    angle = torch.atleast_2d(positions).to(x.device).double()[:, None, :, None] * speeds
    out = x.double().clone()
    turned = torch.complex(out[..., first], out[..., second]) * magnitude * torch.exp(1j * angle)
    out[..., first], out[..., second] = turned.real, turned.imag
    return out


def attention(q, k, v, encoding, layout="half", sliding_window=None, scale=None, softcap=None, sinks=None, chunk=None):
    keys, group = k.shape[2], q.shape[1] // k.shape[1]
    k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    j = torch.arange(keys, device=q.device, dtype=torch.float64)
    p = j[-q.shape[2] :]
    distance = p[:, None] - j

    def logits(query_positions, key_positions):
        rest = encoding.frequencies, layout, encoding.attention_factor
        return rotate(q, query_positions, *rest) @ rotate(k, key_positions, *rest).mT * (scale or q.shape[3] ** -0.5)

    scores = logits(p, j)
    if far := encoding.far:
        far_scores = logits(p // far.group * far.rate + far.query_offset, j // far.group * far.rate)
        scores = torch.where(distance < far.window, scores, far_scores)
    if encoding.logn_length:
        scores = scores * ((p + 1).log() / math.log(encoding.logn_length)).clamp(min=1)[:, None]
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    if encoding.slopes:
        scores = scores - j.new_tensor(encoding.slopes)[:, None, None] * distance
    hidden = (distance < 0) | (distance >= (sliding_window or keys))
    if chunk:
        hidden = hidden | (p[:, None] // chunk != j // chunk)
    scores = scores.masked_fill(hidden, -math.inf)
    if sinks is not None:
        scores = torch.cat((scores, sinks.double()[:, None, None].expand(*scores.shape[:3], 1)), -1)
    return scores.softmax(-1)[..., :keys] @ v.double()
