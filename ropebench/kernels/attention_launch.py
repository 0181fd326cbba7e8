"""Launching the Triton attention kernel, and the block sizes that it ships with."""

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
    "two-window": ((64, 128, 4, 3, True), (64, 128, 4, 3, True), (128, 64, 8, 3), (32, 32, 8, 2, False, 255)),
    "reloading": ((64, 128, 4, 3, True), (64, 128, 4, 3, True), (64, 64, 8, 3, True), (32, 32, 8, 2, False, 255)),
    "rotating": ((128, 64, 8, 3), (128, 64, 8, 3), (128, 32, 8, 3), (32, 16, 8, 2)),
    "rotating, reloading": ((128, 64, 8, 3), (128, 32, 8, 2), (64, 32, 8, 2), (16, 32, 8, 2, False, 255)),
    "decode": ((16, 64, 4, 3), (16, 64, 4, 3, False, 255), (16, 64, 4, 3), (16, 32, 8, 2)),
}
# Every other card. These fit the 99 KiB of shared memory that the smallest of them has, and have not been timed.
AMPERE = {
    "plain": ((128, 64, 8, 3), (128, 64, 8, 3), (128, 32, 8, 3), (32, 32, 8, 2)),
    "two-window": ((128, 64, 8, 3), (128, 64, 8, 3), (128, 32, 8, 3), (32, 32, 8, 2)),
    "reloading": ((128, 64, 8, 3), (128, 32, 8, 3), (32, 32, 8, 2, False, 255), (32, 32, 8, 2)),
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


def unsupported_reason(inputs: AttentionInputs) -> str | None:
    head_dim = max(inputs.q.shape[3], inputs.v.shape[3])
    return f"it takes heads of up to {MAX_HEAD_DIM}, not {head_dim}" if head_dim > MAX_HEAD_DIM else None


def attend(inputs: AttentionInputs, rotate_keys: bool | None = None) -> Tensor:
    """Run the kernel. Q is always rotated on chip; `rotate_keys` says whether K is too, or once beforehand.

    By default K is rotated on chip only in decoding, where each key is read once: prefill would repeat the work
    for every block of queries.
    """
    if reason := unsupported_reason(inputs):
        raise UsageError(f"--kernel fused cannot run: {reason}. Use --kernel auto.")
    q, k, v = map(_readable, (inputs.q, inputs.k, inputs.v))
    (batch, heads, queries, head_dim), (_, key_heads, keys, v_dim) = q.shape, v.shape
    placement, encoding, group = inputs.placement, inputs.placement.encoding, heads // key_heads
    pairs, packed = len(encoding.frequencies), 1 if encoding.slopes else group  # ALiBi gives each head its own reach.
    decoding = queries * packed <= DECODE_ROWS
    rotate_keys = (decoding if rotate_keys is None else rotate_keys) and not inputs.keys_rotated
    # One launch takes up to two bands that distance alone decides. Otherwise each band gets its own.
    bands = [(placement.near, placement.near), *placement.far_bands]
    launches = [bands] if inputs.is_banded_by_distance else [[band] for band in bands]
    edges = None if inputs.is_banded_by_distance else inputs.edges().to(q.device, torch.int32).expand(batch, -1, -1)

    capability, sms = card(q.device)
    block_d, block_v = (max(32, power_of_two(size)) for size in (head_dim, v_dim))
    reloads = inputs.layout == "half" and 0 < pairs < block_d // 2
    prefill = "reloading" if reloads else "two-window" if len(launches[0]) > 1 else "plain"
    rotating = "rotating, reloading" if reloads else "rotating"
    form = "decode" if decoding else rotating if rotate_keys else prefill
    tile = pick(form, max(block_d, block_v), q.element_size(), capability)
    if decoding and inputs.softcap and block_d == MAX_HEAD_DIM:  # The tanh would spill registers.
        tile = tile._replace(block_n=16)

    programs = batch * heads // packed * -(-queries * packed // tile.block_m)
    wanted = min(PROGRAMS_PER_SM * sms // programs, keys // MIN_KEYS_PER_SPLIT, MAX_SPLITS // len(launches))
    keys_per_split = -(-keys // (max(1, wanted) * tile.block_n)) * tile.block_n
    splits = -(-keys // keys_per_split)
    shares = splits * len(launches)
    out = torch.empty_like(q) if shares == 1 and v_dim == head_dim else q.new_empty(batch, heads, queries, v_dim)
    targets: list[tuple[Tensor, Tensor | None]] = [(out, None)]
    if shares > 1:
        parts = q.new_empty(batch, heads, queries, shares, v_dim, dtype=torch.float32)
        lse = parts.new_empty(parts.shape[:-1])
        targets = list(zip(parts.split(splits, 3), lse.split(splits, 3), strict=True))

    # Half-precision tables are as exact as the rotated values that they go into, at half the traffic.
    table_dtype = torch.float32 if q.element_size() == 4 else torch.float16
    first_real = placement.first_real if placement.padding else None
    alibi = (placement.slopes, inputs.alibi_reach()) if encoding.slopes else (None, None)
    sinks = None if inputs.sinks is None else inputs.sinks.float().contiguous()
    windows = min([keys, *(band.start for band in encoding.far_bands)]), inputs.sliding_window or keys
    softcap = inputs.softcap and float(inputs.softcap)
    scalars = batch, heads, queries, keys, *windows, splits, keys_per_split, inputs.scale, softcap
    variant = group, packed, head_dim, v_dim, pairs, inputs.layout == "interleaved", rotate_keys
    blocks = tile.block_m, tile.block_n, block_d, block_v
    options = {"num_warps": tile.warps, "num_stages": tile.stages, "maxnreg": tile.registers, "enable_fp_fusion": True}

    def describe(x: Tensor, block: int) -> TensorDescriptor:
        return TensorDescriptor.from_tensor(x, [1, 1, tile.block_n, block])

    with torch.cuda.device_of(q):
        for index, (launch, target) in enumerate(zip(launches, targets, strict=True)):
            ks = [k if rotate_keys or inputs.keys_rotated else inputs.rotated(k, angles) for _, angles in launch]
            if ks[0].stride() != ks[-1].stride():  # The kernel reads both with one set of strides.
                ks = [x.contiguous() for x in ks]
            sources: list[Any] = [*ks, v]
            strides: list[Any] = [ks[0].stride()[:3], v.stride()[:3]]
            if tile.descriptors and not (rotate_keys and reloads) and _describable(ks[0]) and _describable(v):
                sources, strides = [*(describe(x, block_d) for x in ks), describe(v, block_v)], [None, None]
            tables: list[Any] = [
                x.cos_sin(table_dtype) for band in launch for x in (band if rotate_keys else (band[0], band[0]))
            ]
            if len(launch) == 1:  # There is no far band.
                sources, tables = [sources[0], None, sources[1]], [*tables, None, None]
            own = (sinks if index == 0 else None), None if edges is None else edges[:, index : index + 2].contiguous()
            table_stride = placement.length * pairs if placement.padding else 0
            layout = q.stride()[:3], *strides, target[0].stride()[:3], table_stride
            arguments = q, *sources, *target, *tables, first_real, *alibi, *own, *layout, *scalars, *variant, *blocks
            attention_kernel[(programs * splits,)](*arguments, **options)
        if shares > 1:
            merge_kernel[(batch * heads * queries,)](parts, lse, out, shares, v_dim, power_of_two(shares), block_v)
    return out
