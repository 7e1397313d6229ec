"""Estimates how long a matrix product takes in each of many tilings at once. Only their order matters.

A block goes through steps along K, and then stores its tile. A step takes as long as its products, its loads or its
latency, whichever is longest. All the blocks together can be no quicker than memory.
"""

from typing import Any, NamedTuple

import numpy as np

from nbgpu.info import Info
from nbgpu.kernels.operand import WIDEST_BYTES
from nbgpu.sizes import LINE_BYTES, SECTOR_BYTES, ceil_div


class Costs(NamedTuple):
    """One kernel's. Times are in microseconds, and an extra is a share of the usual cost."""

    launch: float
    multiply: float  # Of a million multiply-adds of 16-bit elements, on one SM.
    narrowest: float  # Below twice as many columns, the products wait for A.
    one_group: float  # The extra for a lone warpgroup, whose pauses no other fills.
    load: float  # Of a million bytes, to one SM, while all are loading.
    lone_load: float  # The share of that which is left when few are.
    # The extras for rows that are not aligned to 128, 32 and 16 bytes, and to two elements. They add up.
    off_line: float
    off_sector: float
    off_piece: float
    off_pair: float
    across: float  # The extra for an operand that does not run along K.
    outside: float  # Of filling in rows outside a matrix, as a share of loading them.
    ragged: float  # Of a thousand rows that end within TMA's box.
    narrow: float  # The extra for TMA's boxes of only 32 bytes.
    short_run: float  # The extra in memory's time where a step takes only one line from each row.
    crowd: float  # Of a thousand requests for one line of L2, which must take turns.
    step: float  # The least that a step along K takes.
    latency: float  # Of a load from L2, which the stages share.
    slow_latency: float  # What that grows by where elements are loaded one at a time.
    store: float  # Of a million bytes, from one SM.
    narrow_store: float  # The extra for panels of only 16 elements, as a transposed tile has.
    half_sector: float  # The extra where every other row of C starts in the middle of a sector.
    odd_store: float  # The extra where C's rows are not aligned even to 16 bytes.
    odd_swapped: float  # What that grows by for a transposed tile.
    odd_column: float  # What a warp waits for a thousand such columns, however few the rows.
    panel: float  # To fence and send each panel of results.
    tile: float  # What a tile's start and end add to its own time.
    block: float  # What they take from the SM's other blocks.
    cluster: float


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


class ProductTiling(NamedTuple):
    """Each field is a number, or an array with one for each of many tilings."""

    rows: Any
    columns: Any
    depth: Any
    stages: Any
    blocks_per_sm: Any
    cluster: Any = 1


# All the constants are fitted to some 30,000 times on an H100 and an H200. See tests/benchmarks/fit_costs.py.
# fmt: off
FITS = {
    #                 wgmma   fp8     mma     doubles floats  thin    shallow
    "launch":        (1.89,   1.68,   1.37,   1.93,   1.43,   1.81,   1.77),
    "multiply":      (0.289,  0.332,  0.696,  2.22,   3.04,   2.76,   7.17),
    "narrowest":     (42.7,   41.4,   32.0,   7.89,   17.3,   3.85,   1.0),
    "one_group":     (0.0135, 0.446,  0,      0,      0,      0,      0),
    "load":          (6.56,   7.64,   8.56,   11.7,   6.87,   14.4,   6.83),
    "lone_load":     (0.531,  0.113,  0.749,  1.57,   3.84,   0.81,   0.298),
    "off_line":      (0.609,  0.242,  0.539,  0.0399, 0.0308, 0.0244, 0),
    "off_sector":    (0.999,  1.09,   0.843,  0.0272, 0.0228, 0.0978, 0),
    "off_piece":     (0,      0,      0.0757, 0.0256, 0.142,  0.0702, 0.734),
    "off_pair":      (0,      0,      3.77,   0.241,  0.0172, 1.48,   0),
    "across":        (0.0217, 0,      0.00516,0.001,  0.00539,2.49,   0.0981),
    "outside":       (3.61,   3.65,   1.12,   1.37,   2.02,   0.641,  0.873),
    "ragged":        (1.37,   1.44,   0,      0,      0,      0,      0),
    "narrow":        (2.75,   0.215,  0,      0,      0,      0,      0),
    "short_run":     (0.0772, 0.134,  0.0603, 0.0118, 0.0508, 0.395,  0),
    "crowd":         (1.03,   1.57,   0.4,    0.302,  0.00997,0,      0),
    "step":          (0.001,  0.174,  0.0352, 0.213,  0.0935, 0,      0),
    "latency":       (0.438,  0.00264,0.262,  0.157,  0.253,  0.439,  0.0598),
    "slow_latency":  (0,      0,      0.73,   0.0287, 0.201,  0.00432,0),
    "store":         (17.1,   18.1,   31.0,   54.4,   23.4,   73.6,   1.08),
    "narrow_store":  (0.449,  0.185,  0.0243, 0.0505, 0,      0.0225, 0),
    "half_sector":   (0.334,  0.334,  0.169,  0.306,  0.0416, 0.00303,0.0557),
    "odd_swapped":   (1.06,   1.06,   0,      0,      0,      0.0705, 0),
    "odd_store":     (1.09,   1.09,   2.62,   0.366,  1.68,   0.0551, 0.26),
    "odd_column":    (6.16,   6.16,   0.358,  0.133,  0.198,  0.163,  0.3),
    "panel":         (0.0611, 0.149,  0,      0,      0,      0,      0),
    "tile":          (0.251,  0.448,  0.59,   0.00276,0.401,  0.28,   2.32),
    "block":         (0.00125,0.00185,0.318,  0.0618, 0.0286, 0.0083, 0.39),
    "cluster":       (0.297,  0.338,  0,      0,      0,      0,      0),
}
# fmt: on
HOPPER, HOPPER_FP8, MMA, DOUBLES, FLOATS, THIN, SHALLOW = (
    Costs(**dict(zip(FITS, column))) for column in zip(*FITS.values())
)
ADD_US = 2.07  # The least that adding up slices of K takes.
PARTS_US = 0.305  # To store and add up a million bytes of them.
COPY_LAUNCH_US = 1.67  # The least that copying operands takes.
COPY_US = 0.678  # To copy a million bytes.
L2_US = 0.155  # Of a million bytes.
MEMORY_SHARE = 0.855  # Of the peak bandwidth.
MEMORY_LATENCY = 1.86  # The extra over L2's.
FULL_L2 = 0.738  # The share of L2 at which half of the loads miss.
SHARED_OPERAND = 0.0888  # The extra room that an operand takes if SMs near both halves of L2 read it.
SPLIT_SECTOR_US = 0.0398  # Of a thousand sectors that two blocks each write a part of, if they miss L2.
PAIR_LOAD = 0.501  # What is left of the cost of a tile that two blocks multicast to each other.
QUAD_LOAD = 0.256  # The same for four.
OVERLAP = 3.15  # The higher, the better one kind of work hides another.


def count_tiles(sizes: Sizes, tiling: ProductTiling) -> Any:
    """Returns how many blocks' worth of work there is, before K is split."""
    down = ceil_div(sizes.a.size, tiling.rows * tiling.cluster) * tiling.cluster
    return sizes.batches * down * ceil_div(sizes.b.size, tiling.columns)


def usable_sms(info: Info, cluster: Any) -> Any:
    """A cluster lies within one GPC, so those of four leave a few SMs over."""
    return info.sm_count - (cluster > 2) * (info.sm_count // 44 * 4)


def estimate_us(costs: Costs, sizes: Sizes, tiling: ProductTiling, slices: Any, info: Info) -> Any:
    tiles, steps = count_tiles(sizes, tiling) * slices, ceil_div(ceil_div(sizes.k, tiling.depth), slices)
    tiles_per_sm = ceil_div(tiles, usable_sms(info, tiling.cluster))
    busy_share = tiles / (tiles_per_sm * info.sm_count)
    results = sizes.batches * sizes.a.size * sizes.b.size / 1e6
    memory_us, miss_share = _memory_us(costs, sizes, tiling, results * sizes.out_bytes, info)

    step = _longer(_multiply_us(costs, sizes, tiling), _load_us(costs, sizes, tiling, steps, busy_share))
    store = _store_us(costs, sizes, tiling, np.where(slices > 1, 4, sizes.out_bytes))
    is_off_pair = np.minimum(sizes.a.alignment_bytes, sizes.b.alignment_bytes) < 2 * sizes.element_bytes
    latency = (costs.latency + costs.slow_latency * is_off_pair) * (1 + MEMORY_LATENCY * miss_share)
    # An SM is either busy or, with too few blocks, waiting for each one's latencies.
    lone_tile = steps * _longer(step, costs.step + latency / tiling.stages) + store + costs.tile
    waiting = ceil_div(tiles_per_sm, tiling.blocks_per_sm) * lone_tile
    busy = tiles_per_sm * (steps * step + store + costs.block) * (tiling.blocks_per_sm > 1)
    crowded = costs.crowd * steps * _requests_per_line(sizes, tiling) / 1e3

    adding = (slices > 1) * (ADD_US + PARTS_US * results * slices * 4)
    return costs.launch + costs.cluster * (tiling.cluster > 1) + _longer(waiting, busy, memory_us, crowded) + adding


def copies_us(megabytes: Any) -> Any:
    return COPY_LAUNCH_US * (megabytes > 0) + COPY_US * megabytes


def _longer(*times: Any) -> Any:
    """Returns the time of things that overlap, though never perfectly."""
    return sum(time**OVERLAP for time in times) ** (1 / OVERLAP)


def _memory_us(costs: Costs, sizes: Sizes, tiling: ProductTiling, out_megabytes: Any, info: Info) -> tuple[Any, Any]:
    """Returns how long all the bytes take, and the share of them that L2 has not kept from the call before."""
    a, b = (sizes.batches * side.size * sizes.k * sizes.element_bytes / 1e6 for side in (sizes.a, sizes.b))
    shared = a * (sizes.b.size > tiling.columns) + b * (sizes.a.size > tiling.rows * tiling.cluster)
    megabytes = a + b + out_megabytes
    miss_share = 1 / (1 + (FULL_L2 * info.l2_bytes / 1e6 / (megabytes + SHARED_OPERAND * shared)) ** 8)
    scattered = (a * sizes.a.is_along_k + b * sizes.b.is_along_k) * (sizes.k > tiling.depth)
    wasted = costs.short_run * scattered * LINE_BYTES / (tiling.depth * sizes.element_bytes)
    missing_us = (megabytes + wasted) * 1e3 / (MEMORY_SHARE * info.peak_bandwidth)
    missing_us = missing_us + SPLIT_SECTOR_US * _split_sectors(sizes, tiling)
    return miss_share * missing_us + (1 - miss_share) * megabytes * L2_US, miss_share


def _multiply_us(costs: Costs, sizes: Sizes, tiling: ProductTiling) -> Any:
    """For one step."""
    columns = np.maximum(tiling.columns, costs.narrowest + tiling.columns / 2)
    millions = tiling.rows * columns * tiling.depth * sizes.element_bytes / 2e6
    return costs.multiply * millions * (1 + costs.one_group * (tiling.rows * tiling.blocks_per_sm == 64))


def _load_us(costs: Costs, sizes: Sizes, tiling: ProductTiling, steps: Any, busy_share: Any) -> Any:
    """For one of a tile's `steps`, while that share of the SMs is at work."""
    depth, rate = tiling.depth, costs.load * _longer(busy_share, costs.lone_load)

    def side_us(side: Side, extent: Any) -> Any:
        inside = np.minimum(side.size / extent, 1) * np.where(side.is_along_k, 1, np.minimum(sizes.k / depth, 1))
        extras = costs.off_line, costs.off_sector, costs.off_piece, costs.off_pair
        units_bytes = LINE_BYTES, SECTOR_BYTES, WIDEST_BYTES, 2 * sizes.element_bytes
        extra = sum(cost * (side.alignment_bytes < unit) for cost, unit in zip(extras, units_bytes))
        extra = extra + (costs.across + costs.narrow * _narrowness(extent)) * np.logical_not(side.is_along_k)
        megabytes = extent * depth * sizes.element_bytes / 1e6 * (inside + costs.outside * (1 - inside)) * (1 + extra)
        ragged_rows = np.minimum(side.size, extent) * side.is_along_k * (sizes.k % depth > 0) / steps
        return rate * megabytes + costs.ragged * ragged_rows / 1e3

    own_share = np.select([tiling.cluster == 2, tiling.cluster == 4], [PAIR_LOAD, QUAD_LOAD], 1)
    return side_us(sizes.a, tiling.rows) + side_us(sizes.b, tiling.columns) * own_share


def _requests_per_line(sizes: Sizes, tiling: ProductTiling) -> Any:
    """Blocks that share an operand all want the same lines of it at once, and ask for each short row separately."""

    def rows_per_line(side: Side) -> Any:
        return np.maximum(LINE_BYTES / (np.where(side.is_along_k, sizes.k, side.size) * sizes.element_bytes), 1)

    a, b = sizes.a, sizes.b
    return rows_per_line(a) * b.size / tiling.columns + rows_per_line(b) * a.size / (tiling.rows * tiling.cluster)


def _store_us(costs: Costs, sizes: Sizes, tiling: ProductTiling, out_bytes: Any) -> Any:
    """For one tile."""
    rows, columns = np.minimum(sizes.a.size, tiling.rows), np.minimum(sizes.b.size, tiling.columns)
    row_bytes = np.where(sizes.is_swapped, sizes.a.size, sizes.b.size) * out_bytes
    panel = np.gcd(tiling.columns, 64)
    narrowness = np.where(sizes.is_swapped, 1, _narrowness(tiling.columns))
    extra = np.where(
        row_bytes % WIDEST_BYTES > 0,
        costs.odd_store + costs.odd_swapped * sizes.is_swapped,
        costs.narrow_store * narrowness + costs.half_sector * (row_bytes % SECTOR_BYTES > 0) * (1 + 3 * narrowness),
    )
    waits = costs.odd_column * columns / 1e3 * (row_bytes % WIDEST_BYTES > 0)
    return costs.store * rows * columns * out_bytes / 1e6 * (1 + extra) + waits + costs.panel * tiling.columns / panel


def _split_sectors(sizes: Sizes, tiling: ProductTiling) -> Any:
    """Returns how many thousand sectors of C lie partly in one tile, and partly in another."""
    m, n = sizes.a.size, sizes.b.size
    runs = np.where(sizes.is_swapped, n * (m // tiling.rows), m * (n // tiling.columns))
    return sizes.batches * runs / 1e3 * (np.where(sizes.is_swapped, m, n) * sizes.out_bytes % SECTOR_BYTES > 0)


def _narrowness(extent: Any) -> Any:
    """Returns 0 if an extent is cut into TMA's widest boxes, and 1 if into its narrowest."""
    return (64 / np.gcd(extent, 64) - 1) / 3
