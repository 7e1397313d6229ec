"""Estimates how long a matrix product takes in each of many tilings at once. Only their order matters.

A block goes through steps along K, and then stores its tile. A step takes as long as its products, its loads or its
latency, whichever is longest. All the blocks together can be no quicker than memory.
"""

from typing import Any, NamedTuple

import numpy as np

from nbgpu.info import Info
from nbgpu.sizes import LINE_BYTES, SECTOR_BYTES, ceil_div


class Costs(NamedTuple):
    """One kernel's. Times are in microseconds, and an extra is a share of the usual cost."""

    launch: float
    multiply: float  # Of a million multiply-adds of 16-bit elements, on one SM.
    narrowest: float  # Below twice as many columns, the products wait for A.
    one_group: float  # The extra for a lone warpgroup, whose pauses no other fills.
    load: float  # Of a million bytes, to one SM, while all are loading.
    lone_load: float  # The share of that which is left when few are.
    fast_bytes: float  # The alignment of rows that loads want, and the extra without it.
    unaligned: float
    slow_bytes: float  # The same for an alignment below which they are slower still.
    misaligned: float
    across: float  # The extra for an operand that does not run along K.
    outside: float  # Of filling in rows outside a matrix, as a share of loading them.
    ragged: float  # Of a thousand rows that end within TMA's box.
    narrow: float  # The extra for TMA's boxes of only 32 bytes.
    crowd: float  # Of a thousand requests for one line of L2, which must take turns.
    step: float  # The least that a step along K takes.
    latency: float  # Of a load from L2, which the stages share.
    slow_latency: float  # What that grows by for misaligned rows.
    store: float  # Of a million bytes, from one SM.
    narrow_store: float  # The extra for panels of only 16 elements, as a transposed tile has.
    half_sector: float  # The extra where every other row of C starts in the middle of a sector.
    odd_store: float  # The extra where C's rows are not aligned even to 16 bytes.
    odd_swapped: float  # What that grows by for a transposed tile.
    run: float  # Of the ends of a thousand such rows in a tile.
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


# fmt: off
FITS = {
    #                 wgmma   fp8     mma     doubles floats  thin    shallow
    "launch":        (1.95,   1.61,   1.05,   1.89,   1.37,   1.8,    1.54),
    "multiply":      (0.29,   0.333,  0.734,  2.2,    3.06,   2.84,   7.24),
    "narrowest":     (45.8,   50.5,   29.9,   7.89,   18.7,   3.85,   1.0),
    "one_group":     (0.0229, 0.421,  0,      0,      0,      0,      0),
    "load":          (7.01,   7.77,   12.5,   11.2,   9.09,   15.1,   8.09),
    "lone_load":     (0.475,  0.0423, 0.955,  1.77,   2.75,   0.777,  0.299),
    "fast_bytes":    (128,    128,    16,     16,     16,     16,     16),
    "unaligned":     (0.657,  0.288,  0.0794, 0.0333, 0.274,  0.185,  0.879),
    "slow_bytes":    (32,     32,     4,      8,      8,      8,      4),
    "misaligned":    (0.813,  1.05,   2.98,   0.346,  0.0266, 0.8,    0),
    "across":        (0.0573, 0,      0.00834,0.0017, 0.0122, 2.65,   0.0987),
    "outside":       (2.9,    3.88,   1.36,   1.2,    1.87,   0.732,  0.912),
    "ragged":        (1.58,   1.93,   0,      0,      0,      0,      0),
    "narrow":        (3.12,   0.215,  0,      0,      0,      0,      0),
    "crowd":         (1.33,   1.67,   0.436,  0.305,  0.01,   0,      0),
    "step":          (0.00117,0.168,  0.0156, 0.193,  0.167,  0,      0),
    "latency":       (0.505,  0.00775,0.31,   0.273,  0.131,  0.487,  0.142),
    "slow_latency":  (0.0093, 0.00796,0.793,  0.0243, 0.199,  0.024,  0),
    "store":         (16.7,   18.7,   32.3,   58.1,   23.4,   86.9,   3.6),
    "narrow_store":  (0.461,  0.247,  0.0765, 0.0857, 0,      0.0429, 0),
    "half_sector":   (0.352,  0.2,    0.332,  0.145,  0.0469, 0.0111, 0.0525),
    "odd_swapped":   (2.09,   1.0,    0,      0,      0,      0.0974, 0),
    "odd_store":     (1.29,   0.5,    1.95,   0.643,  1.71,   0.368,  0.318),
    "run":           (6.27,   2.0,    0.293,  0.206,  0.421,  0.458,  2.15),
    "panel":         (0.0756, 0.141,  0,      0,      0,      0,      0),
    "tile":          (0.163,  0.459,  0.876,  0.00514,0.407,  0.234,  2.54),
    "block":         (0.00261,0.00335,0.396,  0.0272, 0.039,  0.00175,0.388),
    "cluster":       (0.309,  0.359,  0,      0,      0,      0,      0),
}
# fmt: on
HOPPER, HOPPER_FP8, MMA, DOUBLES, FLOATS, THIN, SHALLOW = (
    Costs(**dict(zip(FITS, column))) for column in zip(*FITS.values())
)
ADD_US = 2.11  # The least that adding up slices of K takes.
PARTS_US = 0.345  # To store and add up a million bytes of them.
COPY_LAUNCH_US = 2.03  # The least that copying operands takes.
COPY_US = 0.701  # To copy a million bytes.
L2_US = 0.192  # Of a million bytes.
MEMORY_SHARE = 0.805  # Of the peak bandwidth.
MEMORY_LATENCY = 1.65  # The extra over L2's.
FULL_L2 = 0.747  # The share of L2 at which half of the loads miss.
SHARED_OPERAND = 0.0484  # The extra room that an operand takes if SMs near both halves of L2 read it.
SPLIT_SECTOR_US = 0.019  # Of a thousand sectors that two blocks each write a part of, if they miss L2.
PAIR_LOAD = 0.519  # What is left of the cost of a tile that two blocks multicast to each other.
QUAD_LOAD = 0.172  # The same for four.
OVERLAP = 3.34  # The higher, the better one kind of work hides another.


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
    memory_us, miss_share = _memory_us(sizes, tiling, results * sizes.out_bytes, info)

    step = _longer(_multiply_us(costs, sizes, tiling), _load_us(costs, sizes, tiling, steps, busy_share))
    store = _store_us(costs, sizes, tiling, np.where(slices > 1, 4, sizes.out_bytes))
    is_misaligned = np.minimum(sizes.a.alignment_bytes, sizes.b.alignment_bytes) < costs.slow_bytes
    latency = (costs.latency + costs.slow_latency * is_misaligned) * (1 + MEMORY_LATENCY * miss_share)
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


def _memory_us(sizes: Sizes, tiling: ProductTiling, out_megabytes: Any, info: Info) -> tuple[Any, Any]:
    """Returns how long all the bytes take, and the share of them that L2 has not kept from the call before."""
    a, b = (sizes.batches * side.size * sizes.k * sizes.element_bytes / 1e6 for side in (sizes.a, sizes.b))
    shared = a * (sizes.b.size > tiling.columns) + b * (sizes.a.size > tiling.rows * tiling.cluster)
    megabytes = a + b + out_megabytes
    miss_share = 1 / (1 + (FULL_L2 * info.l2_bytes / 1e6 / (megabytes + SHARED_OPERAND * shared)) ** 8)
    missing_us = megabytes * 1e3 / (MEMORY_SHARE * info.peak_bandwidth)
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
        extra = (
            costs.unaligned * (side.alignment_bytes < costs.fast_bytes)
            + costs.misaligned * (side.alignment_bytes < costs.slow_bytes)
            + (costs.across + costs.narrow * _narrowness(extent)) * np.logical_not(side.is_along_k)
        )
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
        row_bytes % 16 > 0,
        costs.odd_store + costs.odd_swapped * sizes.is_swapped,
        costs.narrow_store * narrowness + costs.half_sector * (row_bytes % SECTOR_BYTES > 0) * (1 + 3 * narrowness),
    )
    ends = costs.run * rows / 1e3 * (row_bytes % 16 > 0) * np.logical_not(sizes.is_swapped)
    return costs.store * rows * columns * out_bytes / 1e6 * (1 + extra) + ends + costs.panel * tiling.columns / panel


def _split_sectors(sizes: Sizes, tiling: ProductTiling) -> Any:
    """Returns how many thousand sectors of C lie partly in one tile, and partly in another."""
    m, n = sizes.a.size, sizes.b.size
    runs = np.where(sizes.is_swapped, n * (m // tiling.rows), m * (n // tiling.columns))
    return sizes.batches * runs / 1e3 * (np.where(sizes.is_swapped, m, n) * sizes.out_bytes % SECTOR_BYTES > 0)


def _narrowness(extent: Any) -> Any:
    """Returns 0 if an extent is cut into TMA's widest boxes, and 1 if into its narrowest."""
    return (64 / np.gcd(extent, 64) - 1) / 3
