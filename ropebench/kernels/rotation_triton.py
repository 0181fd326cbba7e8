"""Rotation as one Triton launch for q and k, out of place.

The kernel forms its own angles from positions and frequencies, so it reads no table and moves only the bytes of
a copy. Each program does that once for a block of tokens, and uses it for several heads.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ropebench.kernels.angles import Angles

PAIRS_PER_PROGRAM = 1024
HEADS_PER_PROGRAM = 4
WARPS = 4


@triton.jit
def _cos_sin(positions: tl.tensor, frequencies: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Float32 cos and sin of float64 positions times frequencies, exact to rounding at any position."""
    # Whole quarter turns are removed in float64. On what is left, five terms of each series are enough.
    quarters = positions[:, None] * (frequencies * tl.full([1], 0.6366197723675814, tl.float64))[None, :]
    whole = tl.floor(quarters + 0.5)
    x = (quarters - whole).to(tl.float32) * 1.5707963267948966
    xx = x * x
    sin = x + x * xx * (-1 / 6 + xx * (1 / 120 + xx * (-1 / 5040 + xx * (1 / 362880))))
    cos = 1 + xx * (-1 / 2 + xx * (1 / 24 + xx * (-1 / 720 + xx * (1 / 40320))))
    quadrant = whole.to(tl.int64).to(tl.int32)
    odd, sign = (quadrant & 1) != 0, tl.where((quadrant & 2) != 0, -1.0, 1.0)
    return tl.where(odd, -sin, cos) * sign, tl.where(odd, cos, sin) * sign


@triton.jit
def _rotate_heads(
    operand: tl.tuple,
    chunk: tl.tensor,
    row: tl.tensor,
    tokens: tl.tensor,
    live: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    PAIRS: tl.constexpr,
    REST: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:
    source, target, source_strides, target_strides, heads = operand
    first = chunk.to(tl.int64) * HEADS
    source += row * source_strides[0] + first * source_strides[1] + tokens[:, None] * source_strides[2]
    target += row * target_strides[0] + first * target_strides[1] + tokens[:, None] * target_strides[2]
    for _ in range(tl.minimum(HEADS, heads - chunk * HEADS)):
        if INTERLEAVED:
            dims = tl.arange(0, 2 * cos.shape[1])[None, :]
            mask = live & (dims < 2 * PAIRS)
            x, y = tl.load(source + dims, mask).to(tl.float32).reshape(cos.shape[0], cos.shape[1], 2).split()
            turned = tl.join(x * cos - y * sin, y * cos + x * sin)
            tl.store(target + dims, turned.reshape(cos.shape[0], 2 * cos.shape[1]), mask)
        else:
            dims = tl.arange(0, cos.shape[1])[None, :]
            mask = live & (dims < PAIRS)
            x = tl.load(source + dims, mask).to(tl.float32)
            y = tl.load(source + PAIRS + dims, mask).to(tl.float32)
            tl.store(target + dims, x * cos - y * sin, mask)
            tl.store(target + PAIRS + dims, y * cos + x * sin, mask)
        if REST > 0:
            rest = tl.arange(0, triton.next_power_of_2(REST))[None, :]
            kept = live & (rest < REST)
            tl.store(target + 2 * PAIRS + rest, tl.load(source + 2 * PAIRS + rest, kept), kept)
        source += source_strides[1]
        target += target_strides[1]


@triton.jit(do_not_specialize=["length"])
def rotation_kernel(
    q: tl.tuple,
    k: tl.tuple,
    Positions: tl.tensor,
    position_strides: tl.tuple,
    Frequencies: tl.tensor,
    length: tl.tensor,
    cos_scale: tl.tensor,
    sin_scale: tl.tensor,
    PAIRS: tl.constexpr,
    REST: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:
    # One grid axis, since the others stop at 65,535; and 64-bit offsets throughout.
    q_chunks = (q[4] + HEADS - 1) // HEADS
    chunks = q_chunks + (k[4] + HEADS - 1) // HEADS
    chunk, block = tl.program_id(0) % chunks, (tl.program_id(0) // chunks).to(tl.int64)
    blocks = tl.cdiv(length, BLOCK_TOKENS)
    row = block // blocks
    tokens = block % blocks * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)
    live = tokens < length

    positions = tl.load(Positions + row * position_strides[0] + tokens * position_strides[1], live, other=0)
    pairs = tl.arange(0, BLOCK_PAIRS)
    cos, sin = _cos_sin(positions.to(tl.float64), tl.load(Frequencies + pairs, pairs < PAIRS, other=0.0))
    cos, sin = cos * cos_scale, sin * sin_scale
    if chunk < q_chunks:
        _rotate_heads(q, chunk, row, tokens, live[:, None], cos, sin, PAIRS, REST, INTERLEAVED, HEADS)
    else:
        _rotate_heads(k, chunk - q_chunks, row, tokens, live[:, None], cos, sin, PAIRS, REST, INTERLEAVED, HEADS)


def power_of_two(size: int) -> int:
    """The smallest power of two that holds `size`."""
    return 1 << (size - 1).bit_length()


def rotate(tensors: tuple[Tensor, ...], angles: Angles, interleaved: bool, inverse: bool) -> tuple[Tensor, ...]:
    """Rotate one or two (batch, heads, length, head_dim) tensors into new ones."""
    sources = [x if x.stride(3) == 1 else x.contiguous() for x in tensors]
    results = tuple(map(torch.empty_like, sources))
    operands = [(x, y, x.stride()[:3], y.stride()[:3], x.shape[1]) for x, y in zip(sources, results, strict=True)]
    if len(operands) == 1:
        operands.append((*operands[0][:4], 0))
    batch, _, length, head_dim = tensors[0].shape
    positions, pairs = angles.positions, angles.frequencies.shape[0]
    block_tokens = max(1, PAIRS_PER_PROGRAM // power_of_two(max(pairs, (head_dim - 2 * pairs) // 2)))
    chunks = sum(-(-x.shape[1] // HEADS_PER_PROGRAM) for x in tensors)
    with torch.cuda.device_of(tensors[0]):
        rotation_kernel[(batch * -(-length // block_tokens) * chunks,)](
            *operands,
            positions,
            (positions.stride(0) if positions.shape[0] > 1 else 0, positions.stride(1)),
            angles.frequencies,
            length,
            angles.magnitude,
            -angles.magnitude if inverse else angles.magnitude,
            pairs,
            head_dim - 2 * pairs,
            interleaved,
            power_of_two(pairs),
            block_tokens,
            HEADS_PER_PROGRAM,
            num_warps=WARPS,
            num_stages=1,
            enable_fp_fusion=True,
        )
    return results
