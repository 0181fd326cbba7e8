"""Launching the Triton attention kernel, and the block sizes that it ships with."""

from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ropebench.errors import UsageError
from ropebench.kernels.attention_triton import attention_kernel, merge_kernel
from ropebench.kernels.inputs import AttentionInputs
from ropebench.kernels.rotation_triton import power_of_two


class Tiles(NamedTuple):
    block_m: int
    block_n: int
    warps: int
    stages: int
    descriptors: bool = False
    """Load K and V through Hopper's tensor memory accelerator. Elsewhere Triton emulates it poorly."""
    registers: int | None = None
    """A limit for each thread. Without one, the assembler may spill a few to let more programs share an SM."""


DECODE_ROWS = 16

# Each table gives, for each form, the tiles of the padded head sizes in DIMS.
#   plain, two-window          K was rotated beforehand
#   reloading                  the same, for a half layout that does not fill the padded head
#   rotating                   K is rotated inside the loop
#   rotating, reloading        both
#   decode                     at most DECODE_ROWS (query, head) pairs for each key head
DIMS = (32, 64, 128, 256)
HOPPER = {
    "plain": ((64, 128, 4, 3, True), (64, 128, 4, 3, True), (64, 64, 4, 3, True), (64, 32, 8, 3, True)),
    "two-window": ((64, 128, 4, 3, True), (64, 128, 4, 3, True), (128, 64, 8, 3), (32, 32, 8, 2)),
    "reloading": ((64, 128, 4, 3, True), (64, 128, 4, 3, True), (64, 64, 8, 3, True), (32, 32, 8, 2)),
    "rotating": ((128, 64, 8, 3), (128, 64, 8, 3), (128, 32, 8, 3), (32, 16, 8, 2)),
    "rotating, reloading": ((128, 64, 8, 3), (128, 32, 8, 2), (64, 32, 8, 2), (16, 32, 8, 2, False, 255)),
    "decode": ((16, 64, 4, 3), (16, 64, 4, 3, False, 255), (16, 64, 4, 3), (16, 32, 8, 2)),
}
# Every other card. These fit the 99 KiB of shared memory that the smallest of them has, and have not been timed.
AMPERE = {
    "plain": ((128, 64, 8, 3), (128, 64, 8, 3), (128, 32, 8, 3), (32, 32, 8, 2)),
    "two-window": ((128, 64, 8, 3), (128, 64, 8, 3), (128, 32, 8, 3), (32, 32, 8, 2)),
    "reloading": ((128, 64, 8, 3), (128, 32, 8, 3), (32, 32, 8, 2), (32, 32, 8, 2)),
    "rotating": ((128, 32, 8, 2), (32, 32, 4, 2), (32, 32, 8, 2), (16, 16, 8, 2)),
    "rotating, reloading": ((128, 32, 8, 2), (32, 32, 4, 2), (32, 32, 8, 2), (16, 16, 8, 2)),
    "decode": ((16, 64, 4, 3), (16, 32, 4, 3), (16, 32, 4, 2), (16, 16, 8, 1)),
}
FLOAT32 = {32: Tiles(64, 32, 4, 2), 64: Tiles(64, 32, 4, 2), 128: Tiles(32, 32, 4, 1), 256: Tiles(16, 16, 4, 1)}


def pick(form: str, block_dim: int, element_size: int, capability: int) -> Tiles:
    if element_size == 4:
        tiles = FLOAT32[block_dim]
        return tiles._replace(block_m=DECODE_ROWS) if form == "decode" else tiles
    table: dict[str, Any] = HOPPER if capability == 90 else AMPERE
    return Tiles(*table[form][DIMS.index(block_dim)])


MAX_HEAD_DIM = 256
MAX_SPLITS = 128
MIN_KEYS_PER_SPLIT = 256
PROGRAMS_PER_SM = 2


@cache
def card(device: torch.device) -> tuple[int, int]:
    """The compute capability and the number of SMs. The interpreter gets an A100's."""
    if device.type != "cuda":
        return 80, 108
    properties = torch.cuda.get_device_properties(device)
    return 10 * properties.major + properties.minor, properties.multi_processor_count


def _readable(x: Tensor) -> Tensor:
    """The kernel needs adjacent dimensions, and 32-bit offsets within a tile."""
    return x if x.stride(3) == 1 and x.stride(2) < 1 << 22 else x.clone(memory_format=torch.contiguous_format)


def _describable(x: Tensor) -> bool:
    """A tensor descriptor needs its start and every row on a multiple of 16 bytes."""
    return x.data_ptr() % 16 == 0 and all(step and step % 8 == 0 for step in x.stride()[:3])


def attend(inputs: AttentionInputs, rotate_keys: bool | None = None) -> Tensor:
    """Run the kernel. Q is always rotated on chip; `rotate_keys` says whether K is too, or once beforehand.

    By default K is rotated on chip only in decoding, where each key is read once: prefill would repeat the work
    for every block of queries.
    """
    batch, heads, queries, head_dim = inputs.q.shape
    if head_dim > MAX_HEAD_DIM:
        raise UsageError(f"The fused kernel takes heads of up to {MAX_HEAD_DIM}, not {head_dim}. Use --kernel auto.")
    q, k, v = map(_readable, (inputs.q, inputs.k, inputs.v))
    if k is not inputs.k:  # With nothing to rotate, near_keys() returns inputs.k itself.
        inputs = replace(inputs, k=k)
    placement, keys, group = inputs.placement, inputs.k.shape[2], heads // inputs.k.shape[1]
    encoding, pairs = placement.encoding, len(placement.encoding.frequencies)
    packed = 1 if encoding.slopes else group  # Under ALiBi each head has its own reach.
    decoding = queries * packed <= DECODE_ROWS
    rotate_keys = (decoding if rotate_keys is None else rotate_keys) and not inputs.keys_rotated
    capability, sms = card(q.device)
    block_dim = max(32, power_of_two(head_dim))
    reloads = inputs.layout == "half" and 0 < pairs < block_dim // 2
    prefill = "reloading" if reloads else "two-window" if encoding.far else "plain"
    rotating = "rotating, reloading" if reloads else "rotating"
    form = "decode" if decoding else rotating if rotate_keys else prefill
    tile = pick(form, block_dim, q.element_size(), capability)

    programs = batch * heads // packed * -(-queries * packed // tile.block_m)
    wanted = min(PROGRAMS_PER_SM * sms // programs, keys // MIN_KEYS_PER_SPLIT, MAX_SPLITS)
    keys_per_split = -(-keys // (max(1, wanted) * tile.block_n)) * tile.block_n
    splits = -(-keys // keys_per_split)
    if splits == 1:
        out = parts = torch.empty_like(q)
        lse = None
    else:
        out = q.new_empty(q.shape)
        parts = q.new_empty(batch, heads, queries, splits, head_dim, dtype=torch.float32)
        lse = parts.new_empty(parts.shape[:-1])

    # Half-precision tables are as exact as the rotated values that they go into, at half the traffic.
    table_dtype = torch.float32 if q.element_size() == 4 else torch.float16
    near_table = placement.near.cos_sin(table_dtype)
    near_k = k if rotate_keys else inputs.near_keys()
    far_k = far_query_table = far_key_table = None
    if encoding.far:
        far_queries, far_keys = placement.far
        far_k = k if rotate_keys else inputs.rotated(k, far_keys)
        far_query_table = far_queries.cos_sin(table_dtype)
        far_key_table = far_keys.cos_sin(table_dtype) if rotate_keys else far_query_table
    sources: list[Any] = [near_k, far_k, v]
    strides: list[Any] = [near_k.stride()[:3], v.stride()[:3]]
    if tile.descriptors and not (rotate_keys and reloads) and _describable(near_k) and _describable(v):
        box = [1, 1, tile.block_n, block_dim]
        sources, strides = [x if x is None else TensorDescriptor.from_tensor(x, box) for x in sources], [None, None]

    tables = near_table, far_query_table, far_key_table
    first_real = placement.first_real if placement.padding else None
    alibi = (placement.slopes, inputs.alibi_reach()) if encoding.slopes else (None, None)
    strides = [q.stride()[:3], *strides, parts.stride()[:3], placement.length * pairs if placement.padding else 0]
    windows = encoding.far.window if encoding.far else keys, inputs.sliding_window or keys
    scalars = batch, heads, queries, keys, *windows, splits, keys_per_split, inputs.scale
    variant = group, packed, head_dim, pairs, inputs.layout == "interleaved", rotate_keys
    arguments = q, *sources, parts, lse, *tables, first_real, *alibi, *strides, *scalars, *variant
    options = {"num_warps": tile.warps, "num_stages": tile.stages, "maxnreg": tile.registers, "enable_fp_fusion": True}
    with torch.cuda.device_of(q):
        attention_kernel[(programs * splits,)](*arguments, tile.block_m, tile.block_n, block_dim, **options)
        if splits > 1:
            grid = (batch * heads * queries,)
            merge_kernel[grid](parts, lse, out, splits, head_dim, power_of_two(splits), block_dim)
    return out
