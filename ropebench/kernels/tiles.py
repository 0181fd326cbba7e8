"""The block sizes that the attention kernel ships with."""

from typing import Any, NamedTuple


class Tiles(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int
    descriptors: bool = False
    """Load K and V through Hopper's tensor memory accelerator. Elsewhere Triton emulates it poorly."""
    registers: int | None = None
    """A limit for each thread. Without one, the assembler may spill a few to let more programs share a processor."""


DECODE_ROWS = 16

# Each table gives, for each form, the tiles of the padded head sizes in DIMS.
#   plain, alibi, two-window   K was rotated beforehand
#   reloading                  the same, for a half layout that does not fill the padded head
#   rotating                   K is rotated inside the loop
#   rotating, reloading        both
#   decode                     at most DECODE_ROWS (query, head) pairs for each key head
DIMS = (32, 64, 128, 256)
HOPPER = {
    "plain": ((64, 128, 4, 3, True), (64, 128, 4, 3, True), (64, 64, 4, 3, True), (64, 32, 8, 3, True)),
    "alibi": ((64, 128, 4, 3, True), (64, 128, 4, 3, True), (64, 64, 4, 3, True), (64, 32, 8, 3, True)),
    "two-window": ((64, 128, 4, 3, True), (64, 128, 4, 3, True), (128, 64, 8, 3), (32, 32, 8, 2)),
    "reloading": ((64, 128, 4, 3, True), (64, 128, 4, 3, True), (64, 64, 8, 3, True), (32, 32, 8, 2)),
    "rotating": ((128, 64, 8, 3), (128, 64, 8, 3), (128, 32, 8, 3), (32, 16, 8, 2)),
    "rotating, reloading": ((128, 64, 8, 3), (128, 32, 8, 2), (64, 32, 8, 2), (16, 32, 8, 2, False, 255)),
    "decode": ((16, 64, 4, 3), (16, 64, 4, 3, False, 255), (16, 64, 4, 3), (16, 32, 8, 2)),
}
# Every other card. These fit the 99 KiB of shared memory that the smallest of them has, and have not been timed.
AMPERE = {
    **dict.fromkeys(
        ("plain", "alibi", "two-window"), ((128, 64, 8, 3), (128, 64, 8, 3), (128, 32, 8, 3), (32, 32, 8, 2))
    ),
    "reloading": ((128, 64, 8, 3), (128, 32, 8, 3), (32, 32, 8, 2), (32, 32, 8, 2)),
    **dict.fromkeys(
        ("rotating", "rotating, reloading"), ((128, 32, 8, 2), (32, 32, 4, 2), (32, 32, 8, 2), (16, 16, 8, 2))
    ),
    "decode": ((16, 64, 4, 3), (16, 32, 4, 3), (16, 32, 4, 2), (16, 16, 8, 1)),
}
FLOAT32 = {32: Tiles(64, 32, 4, 2), 64: Tiles(64, 32, 4, 2), 128: Tiles(32, 32, 4, 1), 256: Tiles(16, 16, 4, 1)}


def pick(form: str, block_dim: int, element_size: int, capability: int) -> Tiles:
    if element_size == 4:
        tiles = FLOAT32[block_dim]
        return tiles._replace(rows=DECODE_ROWS) if form == "decode" else tiles
    table: dict[str, Any] = HOPPER if capability == 90 else AMPERE
    return Tiles(*table[form][DIMS.index(block_dim)])
