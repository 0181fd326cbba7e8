"""The block sizes that the attention kernel ships with."""

from typing import NamedTuple


class Tiles(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int
    descriptors: bool = False
    """Load K and V through Hopper's tensor memory accelerator. Elsewhere Triton emulates it poorly."""
    registers: int | None = None
    """A cap for each thread, which lets more programs share a processor."""


DECODE_ROWS = 16

# Each table maps a padded head size to the tiles of each form:
#   prefill    K was rotated beforehand
#   gathering  the same, for a half layout that does not fill the padded head, which takes more registers
#   rotating   K is rotated inside the loop
#   decode     at most DECODE_ROWS (query, head) pairs for each key head
FORMS = ("prefill", "gathering", "rotating", "decode")
HOPPER = {
    32: (Tiles(64, 128, 4, 3, True), Tiles(64, 64, 4, 3, True), Tiles(128, 64, 8, 3), Tiles(16, 64, 4, 3)),
    64: (Tiles(64, 128, 4, 2, True), Tiles(64, 64, 4, 3, True), Tiles(128, 64, 8, 3), Tiles(16, 64, 4, 3)),
    128: (Tiles(128, 128, 8, 3, True), Tiles(128, 64, 8, 3, True), Tiles(128, 32, 8, 3), Tiles(16, 64, 4, 3)),
    256: (Tiles(64, 32, 8, 3, True), Tiles(32, 32, 8, 3), Tiles(32, 16, 8, 2), Tiles(16, 32, 8, 3)),
}
# Every other card. These fit the 99 KiB of shared memory that the smallest of them has.
AMPERE = {
    32: (Tiles(128, 64, 8, 3), Tiles(128, 64, 8, 3), Tiles(128, 32, 8, 2), Tiles(16, 64, 4, 3)),
    64: (Tiles(128, 64, 8, 3), Tiles(128, 32, 8, 3), Tiles(128, 32, 8, 2), Tiles(16, 64, 4, 2)),
    128: (Tiles(128, 32, 8, 3), Tiles(32, 32, 4, 3), Tiles(32, 32, 8, 2), Tiles(16, 32, 4, 2)),
    256: (Tiles(32, 32, 8, 2), Tiles(32, 32, 8, 2), Tiles(16, 16, 8, 2), Tiles(16, 16, 8, 2)),
}
FLOAT32 = {32: Tiles(64, 32, 4, 2), 64: Tiles(64, 32, 4, 2), 128: Tiles(32, 32, 4, 1), 256: Tiles(16, 16, 4, 1)}


def pick(form: str, block_dim: int, element_size: int, capability: int) -> Tiles:
    if element_size == 4:
        tiles = FLOAT32[block_dim]
        return tiles._replace(rows=DECODE_ROWS) if form == "decode" else tiles
    return (HOPPER if capability == 90 else AMPERE)[block_dim][FORMS.index(form)]
