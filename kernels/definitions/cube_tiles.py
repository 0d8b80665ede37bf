"""How a matrix product is cut into tiles for the cube cores."""

import functools
import itertools

from ...device.chip import Chip
from ...device.units import ceil_div

ACCUMULATOR_BYTES = 4
"""The size of one element in L0C."""


def cube_depth(chip: Chip, item_bytes: int) -> int:
    """Return how many elements of the inner axis the cube covers in one cycle."""
    return chip.cube_float32_depth if item_bytes == 4 else chip.dma_block_bytes // item_bytes


@functools.lru_cache(maxsize=4096)
def best_tile(
    chip: Chip, cores: int, batch: int, m: int, n: int, item_bytes: int
) -> tuple[int, int]:
    """Return the rows and columns of the tile that fits in L0C and ends the slowest core first."""
    block = chip.cube_block
    cycle_ns = 1000 / chip.clock_mhz

    def time_and_count(tile: tuple[int, int]) -> tuple[float, int]:
        rows, columns = min(tile[0], m), min(tile[1], n)
        tiles = batch * ceil_div(m, tile[0]) * ceil_div(n, tile[1])
        rate = min(chip.cube_load_gb_s, chip.l2_gb_s / max(min(tiles, cores), 1))
        blocks = ceil_div(rows, block) * ceil_div(columns, block)
        compute_ns = blocks * cycle_ns / cube_depth(chip, item_bytes)
        load_ns = (rows + columns) * item_bytes / rate
        return ceil_div(tiles, cores) * max(compute_ns, load_ns), tiles

    sides = [block << doubling for doubling in range(2, 6)]
    fits = chip.l0c_bytes // ACCUMULATOR_BYTES
    tiles = [(m, n) for m, n in itertools.product(sides, sides) if m * n <= fits]
    return min(tiles or [(block, block)], key=time_and_count)
