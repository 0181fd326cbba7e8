"""Rotation as one Triton launch for q and k, out of place.

The kernel forms its own angles from positions and frequencies, so it reads no table and moves only the bytes of
a copy. Each program does that once for a block of tokens, and uses it for several heads.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ropebench.kernels.rotation import Angles

PAIRS_PER_PROGRAM = 512
HEADS_PER_PROGRAM = 4
WARPS = 2
MAX_REGISTERS = 255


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
    valid: tl.tensor,
    angles: tl.tuple,
    PAIRS: tl.constexpr,
    REST: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:
    """Rotate a block of tokens in a few heads. All loads come first, so that they overlap with forming the angles."""
    source, target, source_strides, target_strides, head_count = operand
    position_pointers, Frequencies, cos_scale, sin_scale = angles
    first = chunk.to(tl.int64) * HEADS
    source += row * source_strides[0] + tokens[:, None] * source_strides[2]
    target += row * target_strides[0] + tokens[:, None] * target_strides[2]
    pairs = tl.arange(0, BLOCK_PAIRS)
    positions = tl.load(position_pointers, valid, other=0)
    frequencies = tl.load(Frequencies + pairs, pairs < PAIRS, other=0.0)
    dims = tl.arange(0, 2 * BLOCK_PAIRS if INTERLEAVED else BLOCK_PAIRS)[None, :]
    inside, heads = dims < (2 * PAIRS if INTERLEAVED else PAIRS), tl.where(valid, head_count, 0)[:, None]
    loaded = ()
    for index in tl.static_range(HEADS):
        origin, mask = source + (first + index) * source_strides[1] + dims, inside & (first + index < heads)
        if INTERLEAVED:
            x, y = tl.load(origin, mask).reshape(tokens.shape[0], BLOCK_PAIRS, 2).split()
        else:
            x, y = tl.load(origin, mask), tl.load(origin + PAIRS, mask)
        loaded += (x, y)  # type: ignore[assignment]

    cos, sin = _cos_sin(positions.to(tl.float64), frequencies)
    cos, sin = cos * cos_scale, sin * sin_scale
    for index in tl.static_range(HEADS):
        x, y, head = loaded[2 * index], loaded[2 * index + 1], first + index
        place, mask = target + head * target_strides[1], inside & (head < heads)
        x, y = (x * cos - y * sin).to(x.dtype), (y * cos + x * sin).to(x.dtype)
        if INTERLEAVED:
            tl.store(place + dims, tl.join(x, y).reshape(tokens.shape[0], 2 * BLOCK_PAIRS), mask)
        else:
            tl.store(place + dims, x, mask)
            tl.store(place + PAIRS + dims, y, mask)
        if REST > 0:
            rest = 2 * PAIRS + tl.arange(0, triton.next_power_of_2(REST))[None, :]
            kept = (rest < 2 * PAIRS + REST) & (head < heads)
            tl.store(place + rest, tl.load(source + head * source_strides[1] + rest, kept), kept)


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
    valid = tokens < length

    angles = (Positions + row * position_strides[0] + tokens * position_strides[1], Frequencies, cos_scale, sin_scale)
    if chunk < q_chunks:
        _rotate_heads(q, chunk, row, tokens, valid, angles, PAIRS, REST, INTERLEAVED, BLOCK_PAIRS, HEADS)
    else:
        _rotate_heads(k, chunk - q_chunks, row, tokens, valid, angles, PAIRS, REST, INTERLEAVED, BLOCK_PAIRS, HEADS)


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
    grid = (batch * -(-length // block_tokens) * chunks,)
    position_strides = positions.stride(0) if positions.shape[0] > 1 else 0, positions.stride(1)
    scales = angles.magnitude, -angles.magnitude if inverse else angles.magnitude
    arguments = *operands, positions, position_strides, angles.frequencies, length, *scales
    constants = pairs, head_dim - 2 * pairs, interleaved, power_of_two(pairs), block_tokens, HEADS_PER_PROGRAM
    # Left to itself, the assembler spills a few registers in the form that copies the rest of an interleaved head.
    registers = MAX_REGISTERS if interleaved and 2 * pairs < head_dim else None
    with torch.cuda.device_of(tensors[0]):
        rotation_kernel[grid](
            *arguments, *constants, num_warps=WARPS, num_stages=1, maxnreg=registers, enable_fp_fusion=True
        )
    return results
