"""Estimates how long a matrix product takes in each of many tilings at once. Only their order matters.

A block goes through steps along K, and then stores its tile. A step takes as long as its products, its loads or its
latency, whichever is longest. All the blocks together can be no quicker than memory.

Times are in microseconds, and an extra is a share of the usual cost. The floats here are fitted to times on an H100
and an H200, by tests/benchmarks/fit_costs.py.
"""

from typing import Any, NamedTuple

import numpy as np

from nbgpu.info import Info
from nbgpu.kernels.operand import WIDEST_BYTES
from nbgpu.sizes import LINE_BYTES, SECTOR_BYTES, ceil_div


class Costs(NamedTuple):
    """One kernel's, on one SM."""

    multiply: float  # Of a million multiply-adds of 16-bit elements, half as many floats, or twice as many of fp8.
    load: float  # Of a million bytes.
    store: float  # Of a million bytes.
    tile: float  # What a tile's start and end add to its own time.
    block: float = 0  # What they take from the SM's other blocks.
    unaligned_load: float = 0  # The extra for rows that do not start on a sector.
    single_load: float = 0  # The extra where a load takes only one element.
    unaligned_store: float = 0  # The extra where C's rows are not multiples of 16 bytes.
    uses_tma: bool = False


HOPPER = Costs(
    multiply=0.293, load=6.52, store=17.7, tile=0.404, unaligned_load=1.42, unaligned_store=3.48, uses_tma=True
)
MMA = Costs(
    multiply=0.527,
    load=8.65,
    store=37.2,
    tile=0.0463,
    block=0.224,
    unaligned_load=1.08,
    single_load=2.32,
    unaligned_store=0.679,
)
DOUBLES = Costs(multiply=2.24, load=20.0, store=50.1, tile=0.123, block=0.106)
FLOATS = Costs(multiply=3.04, load=27.0, store=20.9, tile=0.00917, block=0.0499, unaligned_store=0.566)
THIN = Costs(multiply=3.44, load=15.1, store=65.8, tile=0.0622, block=0.022, single_load=1.64)
SHALLOW = Costs(multiply=14.0, load=0, store=3.32, tile=1.36, block=0.319)

LAUNCH_US = 1.86  # Of each kernel.
CLUSTER_US = 0.234  # What a launch in clusters adds.
PARTS_US = 0.324  # To store and add up a million bytes of slices' sums.
COPY_US = 0.574  # To copy a million bytes of an operand.
LATENCY_US = 0.403  # Of a load from L2, which the stages share.
MISS_LATENCY = 1.85  # The extra for one from memory.
L2_US = 0.147  # Of a million bytes.
FULL_L2 = 0.72  # The share of L2 at which half of the loads miss.
SHARED_OPERAND = 0.358  # The extra room that an operand takes if SMs near both halves of L2 read it.
SPLIT_SECTOR_US = 0.0326  # Of a thousand sectors of C that two blocks each write a part of, if they miss L2.
# For TMA and wgmma.
NARROWEST = 44.6  # Below twice as many columns, the products wait for A.
NARROW_BOX = 0.663  # The extra for boxes of half the full width.
OUTSIDE = 3.62  # What it takes to fill in rows outside a matrix, over loading them.
RAGGED_US = 1.35  # Of a thousand rows that end within a box.
PANEL_US = 0.0989  # To fence and send each panel of results.
NARROW_PANEL = 0.409  # The extra for panels of only 16 elements, as a transposed tile has.
HALF_SECTOR = 0.345  # The extra where every other row of C starts within a sector. A narrow panel's is fourfold.
OVERLAP = 3  # The higher, the better one kind of work hides another.
MEMORY_PERCENT = 85  # Of the peak bandwidth.


class Side(NamedTuple):
    """A or B."""

    size: Any  # Along M or N.
    alignment_bytes: Any  # Of its rows in memory.
    is_along_k: Any


class Sizes(NamedTuple):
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


def count_tiles(sizes: Sizes, tiling: ProductTiling) -> Any:
    """Returns how many blocks' worth of work there is, before K is split."""
    down = ceil_div(sizes.a.size, tiling.rows * tiling.cluster) * tiling.cluster
    return sizes.batches * down * ceil_div(sizes.b.size, tiling.columns)


def count_launches(sizes: Sizes, slices: Any) -> Any:
    return 1 + (sizes.copied_megabytes > 0) + (slices > 1)


def usable_sms(info: Info, cluster: Any) -> Any:
    """A cluster lies within one GPC, so those of four leave a few SMs over."""
    return info.sm_count - (cluster > 2) * (info.sm_count // 44 * 4)


def estimate_us(costs: Costs, sizes: Sizes, tiling: ProductTiling, slices: Any, info: Info) -> Any:
    tiles, steps = count_tiles(sizes, tiling) * slices, ceil_div(ceil_div(sizes.k, tiling.depth), slices)
    tiles_per_sm = ceil_div(tiles, usable_sms(info, tiling.cluster))
    results = sizes.batches * sizes.a.size * sizes.b.size / 1e6
    memory_us, miss_share = _memory_us(sizes, tiling, results * sizes.out_bytes, info)
    store_us = _store_us(costs, sizes, tiling, np.where(slices > 1, 4, sizes.out_bytes))
    if costs.uses_tma:
        step_us = _tma_step_us(costs, sizes, tiling, steps, busy_share=tiles / (tiles_per_sm * info.sm_count))
    else:
        step_us = _step_us(costs, sizes, tiling)

    # An SM is either busy or, with too few blocks, waiting for each one's latencies.
    busy_us = tiles_per_sm * (steps * step_us + store_us + costs.block) * (tiling.blocks_per_sm > 1)
    loop_us = steps * _longer(step_us, LATENCY_US * (1 + MISS_LATENCY * miss_share) / tiling.stages)
    later_us = np.where(tiling.defers_stores * (slices == 1), _longer(loop_us, store_us), loop_us + store_us)
    waves = ceil_div(tiles_per_sm, tiling.blocks_per_sm)
    waiting_us = loop_us + store_us + (waves - 1) * later_us + waves * costs.tile

    launches_us = LAUNCH_US * count_launches(sizes, slices) + CLUSTER_US * (tiling.cluster > 1)
    others_us = COPY_US * sizes.copied_megabytes + PARTS_US * 4 * results * slices * (slices > 1)
    return launches_us + others_us + _longer(waiting_us, busy_us, memory_us)


def _longer(*times: Any) -> Any:
    """Returns the time of things that overlap, though never perfectly."""
    return sum(time**OVERLAP for time in times) ** (1 / OVERLAP)


def _memory_us(sizes: Sizes, tiling: ProductTiling, out_megabytes: Any, info: Info) -> tuple[Any, Any]:
    """Returns how long all the bytes take, and the share of them that L2 has not kept from the call before."""
    m, n = sizes.a.size, sizes.b.size
    a, b = (sizes.batches * size * sizes.k * sizes.element_bytes / 1e6 for size in (m, n))
    megabytes, shared = a + b + out_megabytes, a * (n > tiling.columns) + b * (m > tiling.rows * tiling.cluster)
    miss_share = 1 / (1 + (FULL_L2 * info.l2_bytes / 1e6 / (megabytes + SHARED_OPERAND * shared)) ** 8)
    seams = sizes.batches * np.where(sizes.is_swapped, n * (m // tiling.rows), m * (n // tiling.columns))
    split_sectors = seams * (sizes.row_size * sizes.out_bytes % SECTOR_BYTES > 0)
    missing_us = megabytes * 1e5 / (MEMORY_PERCENT * info.peak_bandwidth) + SPLIT_SECTOR_US * split_sectors / 1e3
    return miss_share * missing_us + (1 - miss_share) * megabytes * L2_US, miss_share


def _step_us(costs: Costs, sizes: Sizes, tiling: ProductTiling) -> Any:
    def load_us(side: Side, extent: Any) -> Any:
        # A kernel with one stage loads straight to registers, and can take several elements only along K.
        is_single = (side.alignment_bytes == sizes.element_bytes) | (side.is_along_k < (tiling.stages == 1))
        return costs.load * extent * (1 + costs.unaligned_load * _misalignment(side) + costs.single_load * is_single)

    loads_us = load_us(sizes.a, tiling.rows) + load_us(sizes.b, tiling.columns)
    multiply_us = costs.multiply * tiling.rows * tiling.columns / 2
    return _longer(multiply_us, loads_us) * tiling.depth * sizes.element_bytes / 1e6


def _tma_step_us(costs: Costs, sizes: Sizes, tiling: ProductTiling, steps: Any, busy_share: Any) -> Any:
    """For one of a tile's `steps`, while that share of the SMs is at work."""
    row_megabytes = tiling.depth * sizes.element_bytes / 1e6

    def load_us(side: Side, extent: Any, sharers: Any) -> Any:
        inside = np.minimum(side.size / extent, 1) * np.where(side.is_along_k, 1, np.minimum(sizes.k / tiling.depth, 1))
        narrowness = np.where(side.is_along_k, 0, 64 / np.gcd(extent, 64) - 1)
        # The SMs share L2, but each has its own TMA.
        own = inside * (busy_share + costs.unaligned_load * _misalignment(side)) + OUTSIDE * (1 - inside)
        ragged_rows = np.minimum(side.size, extent) * side.is_along_k * (sizes.k % tiling.depth > 0) / steps
        ragged_us = RAGGED_US * ragged_rows / 1e3
        return costs.load * extent * row_megabytes * (own / sharers + NARROW_BOX * narrowness) + ragged_us / sharers

    columns = np.maximum(tiling.columns, NARROWEST + tiling.columns / 2)
    loads_us = load_us(sizes.a, tiling.rows, 1) + load_us(sizes.b, tiling.columns, tiling.cluster)
    return _longer(costs.multiply * tiling.rows * columns * row_megabytes / 2, loads_us)


def _misalignment(side: Side) -> Any:
    """Returns 0 for rows that start on a line, and 1 for those that do not even start on a sector."""
    return ((side.alignment_bytes < LINE_BYTES) + 2 * (side.alignment_bytes < SECTOR_BYTES)) / 3


def _store_us(costs: Costs, sizes: Sizes, tiling: ProductTiling, out_bytes: Any) -> Any:
    """For one tile."""
    inside = np.minimum(sizes.a.size, tiling.rows) * np.minimum(sizes.b.size, tiling.columns)
    is_unaligned, element_us = sizes.row_size * out_bytes % WIDEST_BYTES > 0, costs.store * out_bytes / 1e6
    if not costs.uses_tma:  # Half of the work is done for the whole tile, however little of it is inside C.
        return element_us * (inside * (1 + 2 * costs.unaligned_store * is_unaligned) + tiling.rows * tiling.columns) / 2
    panel = np.gcd(tiling.columns, 64)
    narrowness = np.where(sizes.is_swapped, 1, (64 / panel - 1) / 3)
    splits_sectors = sizes.row_size * out_bytes % SECTOR_BYTES > 0
    tma_extra = NARROW_PANEL * narrowness + HALF_SECTOR * splits_sectors * (1 + 3 * narrowness)
    extra = np.where(is_unaligned, costs.unaligned_store, tma_extra)
    return element_us * inside * (1 + extra) + PANEL_US * tiling.columns / panel
