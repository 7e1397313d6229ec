"""Estimates how long a matrix product takes in each of many tilings at once. Only their order matters.

A block goes through steps along K, and then stores its tile. A step takes as long as its products, its loads or its
latency, whichever is longest. All the blocks together can be no quicker than memory.

An extra is a share of the usual cost. The floats here are fitted to some 35,000 times on an H100 and an H200.
tests/benchmarks/fit_costs.py fits them again.
"""

from typing import Any, NamedTuple

import numpy as np

from nbgpu.info import Info
from nbgpu.sizes import LINE_BYTES, SECTOR_BYTES, VECTOR_BYTES, ceil_div


class Costs(NamedTuple):
    """One kernel's, on one SM."""

    multiply_us: float  # For a million 16-bit multiply-adds, half as many of floats, or twice as many of fp8.
    load_us: float  # For a million bytes.
    store_us: float  # For a million bytes.
    tile_us: float  # What a tile's start and end add to its own time.
    block_us: float = 0  # What they take from the SM's other blocks.
    unaligned_load: float = 0  # The extra for rows that do not start on a sector.
    single_load: float = 0  # The extra where a load takes only one element.
    unaligned_store: float = 0  # The extra where C's rows are not multiples of 16 bytes.
    uses_tma: bool = False


HOPPER = Costs(
    multiply_us=0.296,
    load_us=6.19,
    store_us=18.8,
    tile_us=0.436,
    unaligned_load=1.59,
    unaligned_store=3.21,
    uses_tma=True,
)
MMA = Costs(
    multiply_us=0.44,
    load_us=10.1,
    store_us=46.1,
    tile_us=0.0335,
    block_us=0.144,
    unaligned_load=0.888,
    single_load=2.93,
    unaligned_store=0.495,
)
DOUBLES = Costs(multiply_us=2.26, load_us=20.3, store_us=48.2, tile_us=0.087, block_us=0.121)
FLOATS = Costs(multiply_us=3.1, load_us=26.5, store_us=18.6, tile_us=0.00876, block_us=0.0746, unaligned_store=0.523)
THIN = Costs(multiply_us=3.4, load_us=14.7, store_us=103.0, tile_us=0.053, block_us=0.0166, single_load=1.63)
SHALLOW = Costs(multiply_us=8.08, load_us=0, store_us=9.18, tile_us=1.44, block_us=0.315)

LAUNCH_US = 1.85  # Of each kernel.
CLUSTER_US = 0.22  # What a launch in clusters adds.
PARTS_US = 0.305  # To store and add up a million bytes of slices' sums.
COPY_US = 0.592  # To copy a million bytes of an operand.
LATENCY_US = 0.35  # Of a load from L2, which the stages share.
MISS_LATENCY = 2.2  # The extra for one from memory.
L2_US = 0.152  # Of a million bytes.
FULL_L2 = 0.705  # The share of L2 at which half of the loads miss.
SHARED_OPERAND = 0.383  # The extra room that an operand takes if SMs near both halves of L2 read it.
SPLIT_SECTOR_US = 0.0337  # Of a thousand sectors of C that two blocks each write a part of, if they miss L2.
# For TMA and wgmma.
NARROWEST = 45.5  # Below twice as many columns, the products wait for A.
CROWD_US = 0.498  # Of a thousand requests for one line of L2, which must take turns.
NARROW_BOX = 0.731  # The extra for boxes of half the full width.
OUTSIDE = 4.08  # What it takes to fill in rows outside a matrix, over loading them.
RAGGED_US = 0.948  # Of a thousand rows that end within a box.
PANEL_US = 0.0867  # To fence and send each panel of results.
NARROW_PANEL = 0.244  # The extra for panels of only 16 elements, as a transposed tile has.
HALF_SECTOR = 0.361  # The extra where every other row of C starts within a sector. A narrow panel's is fourfold.
NARROW_WRITE_US = 0.0773  # What such panels add to a million bytes that miss L2.
OVERLAP = 3  # The higher, the better one kind of work hides another.
MEMORY_PERCENT = 85  # Of the peak bandwidth.


class Side(NamedTuple):
    """A or B."""

    size: Any  # Along M or N.
    alignment_bytes: Any  # Of its rows in memory.
    is_along_k: Any


class ProductSizes(NamedTuple):
    batches: Any
    a: Side
    b: Side
    k: Any
    element_bytes: Any
    out_bytes: Any
    is_swapped: Any
    copied_megabytes: Any

    @property
    def row_size(self) -> Any:
        """Of C, as it lies in memory."""
        return np.where(self.is_swapped, self.a.size, self.b.size)


class ProductTiling(NamedTuple):
    """Each field is a number, or an array with one for each of many tilings."""

    rows: Any
    columns: Any
    depth: Any
    stages: Any
    blocks_per_sm: Any
    cluster: Any = 1
    defers_stores: Any = False


def count_tiles(sizes: ProductSizes, tiling: ProductTiling) -> Any:
    """Returns how many blocks' worth of work there is, before K is split."""
    down = ceil_div(sizes.a.size, tiling.rows * tiling.cluster) * tiling.cluster
    return sizes.batches * down * ceil_div(sizes.b.size, tiling.columns)


def count_launches(sizes: ProductSizes, slices: Any) -> Any:
    return 1 + (sizes.copied_megabytes > 0) + (slices > 1)


def usable_sms(info: Info, cluster: Any) -> Any:
    """A cluster lies within one GPC, so those of four leave a few SMs over."""
    return info.sm_count - (cluster > 2) * (info.sm_count // 44 * 4)


def estimate_us(costs: Costs, sizes: ProductSizes, tiling: ProductTiling, slices: Any, info: Info) -> Any:
    tiles, steps = count_tiles(sizes, tiling) * slices, ceil_div(ceil_div(sizes.k, tiling.depth), slices)
    tiles_per_sm = ceil_div(tiles, usable_sms(info, tiling.cluster))
    results = sizes.batches * sizes.a.size * sizes.b.size / 1e6
    memory_us, miss_share = _memory_us(costs, sizes, tiling, results * sizes.out_bytes, info)
    store_us = _store_us(costs, sizes, tiling, np.where(slices > 1, 4, sizes.out_bytes))
    if costs.uses_tma:
        step_us = _tma_step_us(costs, sizes, tiling, steps, tiles / (tiles_per_sm * info.sm_count), info)
    else:
        step_us = _step_us(costs, sizes, tiling)

    # An SM is either busy or, with too few blocks, waiting for each one's latencies.
    busy_us = tiles_per_sm * (steps * step_us + store_us + costs.block_us) * (tiling.blocks_per_sm > 1)
    loop_us = steps * _longer(step_us, LATENCY_US * (1 + MISS_LATENCY * miss_share) / tiling.stages)
    later_tile_us = np.where(tiling.defers_stores * (slices == 1), _longer(loop_us, store_us), loop_us + store_us)
    waves = ceil_div(tiles_per_sm, tiling.blocks_per_sm)
    waiting_us = loop_us + store_us + (waves - 1) * later_tile_us + waves * costs.tile_us

    launches_us = LAUNCH_US * count_launches(sizes, slices) + CLUSTER_US * (tiling.cluster > 1)
    others_us = COPY_US * sizes.copied_megabytes + PARTS_US * 4 * results * slices * (slices > 1)
    return launches_us + others_us + _longer(waiting_us, busy_us, memory_us)


def _longer(*times: Any) -> Any:
    """Returns the time of things that overlap, though never perfectly."""
    return sum(time**OVERLAP for time in times) ** (1 / OVERLAP)


def _memory_us(
    costs: Costs, sizes: ProductSizes, tiling: ProductTiling, out_megabytes: Any, info: Info
) -> tuple[Any, Any]:
    """Returns how long all the bytes take, and the share of them that L2 has not kept from the call before."""
    m, n = sizes.a.size, sizes.b.size
    a, b = (sizes.batches * size * sizes.k * sizes.element_bytes / 1e6 for size in (m, n))
    megabytes, shared = a + b + out_megabytes, a * (n > tiling.columns) + b * (m > tiling.rows * tiling.cluster)
    miss_share = 1 / (1 + (FULL_L2 * info.l2_bytes / 1e6 / (megabytes + SHARED_OPERAND * shared)) ** 8)
    seams = sizes.batches * np.where(sizes.is_swapped, n * (m // tiling.rows), m * (n // tiling.columns))
    split_sectors = seams * (sizes.row_size * sizes.out_bytes % SECTOR_BYTES > 0)
    missing_us = megabytes * 1e5 / (MEMORY_PERCENT * info.peak_bandwidth) + SPLIT_SECTOR_US * split_sectors / 1e3
    missing_us = missing_us + NARROW_WRITE_US * costs.uses_tma * _panel_narrowness(sizes, tiling) * out_megabytes
    return miss_share * missing_us + (1 - miss_share) * megabytes * L2_US, miss_share


def _step_us(costs: Costs, sizes: ProductSizes, tiling: ProductTiling) -> Any:
    def load_us(side: Side, extent: Any) -> Any:
        # A kernel with one stage loads straight to registers, and can take several elements only along K.
        is_gathered = (tiling.stages == 1) & np.logical_not(side.is_along_k)
        is_single = is_gathered | (side.alignment_bytes == sizes.element_bytes)
        return costs.load_us * extent * (1 + costs.unaligned_load * _misalignment(side) + costs.single_load * is_single)

    loads_us = load_us(sizes.a, tiling.rows) + load_us(sizes.b, tiling.columns)
    multiply_us = costs.multiply_us * tiling.rows * tiling.columns / 2
    return _longer(multiply_us, loads_us) * tiling.depth * sizes.element_bytes / 1e6


def _tma_step_us(
    costs: Costs, sizes: ProductSizes, tiling: ProductTiling, steps: Any, busy_share: Any, info: Info
) -> Any:
    """For one of a tile's `steps`, while that share of the SMs is at work."""
    row_megabytes = tiling.depth * sizes.element_bytes / 1e6

    def load_us(side: Side, extent: Any, sharers: Any) -> Any:
        inside = np.minimum(side.size / extent, 1) * np.where(side.is_along_k, 1, np.minimum(sizes.k / tiling.depth, 1))
        more_boxes = np.where(side.is_along_k, 0, 64 / np.gcd(extent, 64) - 1)
        # Only the plain cost falls when fewer SMs ask L2. The extras are those of each SM's own TMA.
        factor = inside * (busy_share + costs.unaligned_load * _misalignment(side)) + OUTSIDE * (1 - inside)
        ragged_rows = np.minimum(side.size, extent) * side.is_along_k * (sizes.k % tiling.depth > 0) / steps
        ragged_us = RAGGED_US * ragged_rows / 1e3
        return (
            costs.load_us * extent * row_megabytes * (factor / sharers + NARROW_BOX * more_boxes) + ragged_us / sharers
        )

    def crowding_us(side: Side, readers: Any) -> Any:
        """Blocks that share an operand all want the same lines of it at once, and ask for each short row separately."""
        row_bytes = np.where(side.is_along_k, sizes.k, side.size) * sizes.element_bytes
        return CROWD_US * np.maximum(LINE_BYTES / row_bytes, 1) * np.minimum(readers, info.sm_count) / 1e3

    columns = np.maximum(tiling.columns, NARROWEST + tiling.columns / 2)
    loads_us = load_us(sizes.a, tiling.rows, 1) + load_us(sizes.b, tiling.columns, tiling.cluster)
    a_readers, b_readers = sizes.b.size / tiling.columns, sizes.a.size / (tiling.rows * tiling.cluster)
    crowded_us = crowding_us(sizes.a, a_readers) + crowding_us(sizes.b, b_readers)
    return _longer(costs.multiply_us * tiling.rows * columns * row_megabytes / 2, loads_us, crowded_us)


def _misalignment(side: Side) -> Any:
    """Returns 0 for rows that start on a line, and 1 for those that do not even start on a sector."""
    return ((side.alignment_bytes < LINE_BYTES) + 2 * (side.alignment_bytes < SECTOR_BYTES)) / 3


def _store_us(costs: Costs, sizes: ProductSizes, tiling: ProductTiling, out_bytes: Any) -> Any:
    """For one tile."""
    inside = np.minimum(sizes.a.size, tiling.rows) * np.minimum(sizes.b.size, tiling.columns)
    is_unaligned, element_us = sizes.row_size * out_bytes % VECTOR_BYTES > 0, costs.store_us * out_bytes / 1e6
    if not costs.uses_tma:  # Half of the work is done for the whole tile, however little of it is inside C.
        return element_us * (inside * (1 + 2 * costs.unaligned_store * is_unaligned) + tiling.rows * tiling.columns) / 2
    narrowness, panels = _panel_narrowness(sizes, tiling), tiling.columns / np.gcd(tiling.columns, 64)
    splits_sectors = sizes.row_size * out_bytes % SECTOR_BYTES > 0
    tma_extra = NARROW_PANEL * narrowness + HALF_SECTOR * splits_sectors * (1 + 3 * narrowness)
    extra = np.where(is_unaligned, costs.unaligned_store, tma_extra)
    return element_us * inside * (1 + extra) + PANEL_US * panels


def _panel_narrowness(sizes: ProductSizes, tiling: ProductTiling) -> Any:
    """Returns 0 where C leaves in runs of 64 elements, and 1 where in runs of 16."""
    return np.where(sizes.is_swapped, 1, (64 / np.gcd(tiling.columns, 64) - 1) / 3)
