"""Picks a matrix product's kernel and tiles: lists the designs that could make it, and takes the cheapest."""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from nbgpu.info import Info
from nbgpu.kernels import product_costs
from nbgpu.kernels.operand import FLOAT, HALF, Operand
from nbgpu.kernels.plans import power_of_two
from nbgpu.kernels.product_costs import (
    Costs,
    ProductSizes,
    ProductTiling,
    Side,
    count_launches,
    count_tiles,
    estimate_us,
)
from nbgpu.kernels.product_designs import (
    SWIZZLE_BYTES,
    Blackwell,
    Design,
    Floats,
    Hopper,
    Mma,
    Product,
    Shallow,
    Thin,
    in_memory,
    is_along_k,
    width_of,
)
from nbgpu.kernels.product_vectors import MOST_VECTORS, choose_vectors
from nbgpu.kernels.staging import with_aligned_rows
from nbgpu.sizes import LINE_BYTES, VECTOR_BYTES, WARP_SIZE, ceil_div

# What the host takes for each launch, and how many it makes in the time of a call of cuBLAS from PyTorch.
HOST_LAUNCH_US, FREE_LAUNCHES = 7.0, 1.9
SHORTEST_SLICE_STEPS = 2
SLICED_WAVES = np.array([[0], [0.25], [0.5], [1], [2], [3]])  # What slices of K may bring the grid to.
THIN_N, SHALLOW_K, LONG_K = 64, 8, 128

HOPPER_TILES = [  # Rows, columns and blocks on an SM.
    *itertools.product((128, 64, 192), (256, 224, 192, *range(160, 0, -16)), [1]),
    *[(128, 128, 2), (128, 64, 2), (128, 32, 3), (128, 16, 3), (64, 64, 4)],
]
# Each design, and about how many of its blocks an SM holds.
MMA_DESIGNS = {
    Mma(128, 128, 32, 2, 2, 4): 1,
    Mma(64, 128, 32, 2, 2, 4): 2,
    Mma(64, 64, 32, 2, 2, 2): 3,
    Mma(32, 64, 64, 2, 2, 2): 4,
    Mma(32, 32, 64, 2, 2, 2): 5,
    Mma(16, 128, 32, 2, 1, 4): 4,
    Mma(128, 16, 32, 2, 4, 1): 4,
}
DOUBLE_DESIGNS = {
    Mma(64, 64, 32, 3, 2, 2): 4,
    Mma(64, 64, 16, 3, 2, 2): 4,
    Mma(128, 32, 16, 3, 4, 1): 4,
    Mma(32, 64, 32, 3, 2, 2): 5,
    Mma(32, 32, 32, 4, 2, 2): 6,
    Mma(128, 16, 32, 3, 4, 1): 5,
    Mma(16, 64, 32, 4, 1, 4): 6,
}
FLOAT_DESIGNS = {
    Floats(64, 64, 16, 8, 4): 4,
    Floats(64, 64, 8, 8, 4): 4,
    Floats(128, 32, 8, 8, 4): 4,
    Floats(32, 128, 8, 8, 4): 4,
    Floats(32, 32, 16, 4, 4): 8,
}
LONG_K_DESIGNS = {Floats(128, 128, 16, 8, 8): 2}  # With a short K, so few blocks cannot hide their stores.
THIN_TILES = {(16, 8): 32, (32, 8): 20, (16, 16): 24, (32, 16): 16, (32, 32): 12}  # The warps that an SM holds.


class Family(NamedTuple):
    """The designs of one kernel, and the product as it would see it: perhaps swapped, or with copies for operands."""

    product: Product
    costs: Costs
    tilings: Mapping[Any, ProductTiling]  # By design.

    @property
    def sizes(self) -> ProductSizes:
        product = self.product
        a, b = product.a, product.b
        types = a.dtype.itemsize, product.out_type.itemsize
        megabytes = sum(math.prod(x.copy.shape) * x.copy.dtype.itemsize for x in (a, b) if x.copy) / 1e6
        return ProductSizes(product.batches, _side(a), _side(b), product.k, *types, product.is_swapped, megabytes)

    def estimates(self) -> tuple[Any, Any]:
        """Returns slices of K and the GPU's time, with a column for each design."""
        sizes, info = self.sizes, self.product.target.info
        tiling = ProductTiling(*np.array(list(self.tilings.values())).T)
        room = (SLICED_WAVES * tiling.blocks_per_sm * product_costs.usable_sms(info, tiling.cluster)).astype(int)
        most_slices = np.maximum(sizes.k // tiling.depth // SHORTEST_SLICE_STEPS, 1)
        slices = np.clip(room // count_tiles(sizes, tiling), 1, most_slices)
        return slices, estimate_us(self.costs, sizes, tiling, slices, info)

    def best(self) -> tuple[float, Product, Design]:
        """Minimizes the product of two times: a graph's replay, and a call that may also wait for the host."""
        slices, gpu_us = self.estimates()
        host_us = HOST_LAUNCH_US * np.maximum(count_launches(self.sizes, slices), FREE_LAUNCHES)
        totals = gpu_us * np.maximum(gpu_us, host_us)
        best = np.unravel_index(totals.argmin(), totals.shape)
        return totals[best], self.product._replace(slices=int(slices[best])), list(self.tilings)[best[1]]


def choose(product: Product) -> tuple[Product, Design]:
    """Returns the product as its kernel will see it, and that kernel's design."""
    if min(product.m, product.n) <= _most_vectors(product):
        return choose_vectors(product.swapped() if product.n < product.m else product)
    return min((family.best() for family in families(product)), key=lambda choice: choice[0])[1:]


def families(product: Product) -> Iterator[Family]:
    generation, tall = product.target.info.compute[0], product.swapped() if product.m < product.n else product
    if product.a.dtype == FLOAT:
        yield _from_table(product, product_costs.FLOATS, FLOAT_DESIGNS | (LONG_K_DESIGNS if product.k > LONG_K else {}))
        if generation == 9:
            yield _from_table(product, product_costs.DOUBLES, DOUBLE_DESIGNS)
    else:
        if generation == 9:
            yield from map(_for_hopper, (product.for_tma(), product.for_tma().swapped()))
        if generation == 10:
            yield _for_blackwell(product.for_tma())
        if generation not in (9, 10) or not product.is_scaled:
            yield _for_mma(product)
    if tall.n <= THIN_N and is_along_k(tall.a) and (product.a.dtype != FLOAT or generation == 9):
        yield _for_thin(tall.for_tma() if product.is_scaled else tall)
    if product.k <= SHALLOW_K and not product.is_scaled:
        yield _for_shallow(product)


def _most_vectors(product: Product) -> int:
    """Tensor cores take over from the kernel for vectors sooner where they are fast for the type and its alignment."""
    if product.is_scaled:
        return 0
    if product.a.dtype == FLOAT:
        return 4 if product.target.info.compute[0] == 9 else MOST_VECTORS
    larger = product.a if product.m > product.n else product.b
    is_fast = _has_wide_loads(larger) or all(in_memory(x).has_aligned_rows for x in (product.a, product.b))
    return 1 if is_fast else 4


def _has_wide_loads(x: Operand) -> bool:
    return is_along_k(x) and 2 * width_of(x) * x.dtype.itemsize >= VECTOR_BYTES


def _for_hopper(product: Product) -> Family:
    element_bytes = product.a.dtype.itemsize
    deepest_bytes = min(max(power_of_two(product.k * element_bytes), 32), 2 * SWIZZLE_BYTES)
    sizes_bytes = element_bytes, product.out_type.itemsize, deepest_bytes
    tilings = _hopper_tilings(product.target.info, *sizes_bytes, is_along_k(product.b))
    return Family(product, product_costs.HOPPER, tilings)


@functools.cache
def _hopper_tilings(
    info: Info, element_bytes: int, out_bytes: int, deepest_bytes: int, is_b_along_k: bool
) -> dict[Hopper, ProductTiling]:
    designs = []
    for rows, columns, blocks_per_sm in HOPPER_TILES:
        if not is_b_along_k and columns > 16 and columns % 32:  # TMA is slow with boxes of only 32 bytes.
            continue
        # A step is no deeper than K, but a small tile's must be deep enough to hide its barriers.
        is_small = rows + columns <= 160 and blocks_per_sm == 1
        depth_bytes = deepest_bytes if is_small else min(deepest_bytes, SWIZZLE_BYTES)
        # Each block of a cluster fetches a multiple of 8 of B's rows in memory.
        shared_rows = columns if is_b_along_k else depth_bytes // element_bytes
        # Pairs of small tiles gain little, and on some shapes lose a quarter.
        sizes = (1,) if blocks_per_sm > 1 else (1, 4) if rows * columns < 128 * 128 else (1, 2, 4)
        clusters = [size for size in sizes if shared_rows % (8 * size) == 0]
        designs += [Hopper(rows, columns, depth_bytes, cluster, blocks_per_sm) for cluster in clusters]
    sets_of_sums = 3 if element_bytes == 1 else 1
    return {
        design: design.tiling(info, element_bytes, out_bytes)
        for design in designs
        if design.has_registers_for(sets_of_sums)
    }


def _for_blackwell(product: Product) -> Family:
    """Nothing here was measured on a Blackwell, so it borrows Hopper's costs, with tensor cores twice as fast."""
    designs, costs = (Blackwell(256, 2), Blackwell(128, 1)), product_costs.HOPPER
    return Family(
        product,
        costs._replace(multiply_us=costs.multiply_us / 2),
        {design: design.tiling(product) for design in designs},
    )


def _for_mma(product: Product) -> Family:
    if product.is_scaled:  # Every fp8 number is a half.
        product = product._replace(a=with_aligned_rows(product.a, HALF), b=with_aligned_rows(product.b, HALF))
    narrowest = min(width_of(product.a), width_of(product.b))

    def fitted(design: Mma) -> Mma:
        """Asynchronous loads gain from more stages, and leave a warp registers for a larger share of the tile."""
        if narrowest == 1 or product.target.info.compute < (8, 0) or product.k <= 4 * design.depth:
            return design
        is_wide = narrowest == 8 and design.rows >= 64 and design.columns == 128
        return design._replace(stages=4, warps_across=2 if is_wide else design.warps_across)

    # Narrow loads take a thread too long for a tile that has an SM to itself.
    designs = {fitted(design): count for design, count in MMA_DESIGNS.items() if narrowest == 8 or count > 1}
    return _from_table(product, product_costs.MMA, designs)


def _for_thin(product: Product) -> Family:
    """Narrow loads each take a register, so then a warp asks for one step at a time."""
    step_depth = 4 * VECTOR_BYTES // product.a.dtype.itemsize
    steps = 2 if _has_wide_loads(product.a) and _has_wide_loads(product.b) and product.k > step_depth else 1
    turns, tilings = ceil_div(product.k, steps * step_depth), {}
    for (rows, columns), sm_warps in THIN_TILES.items():
        for warps in {min(count, turns) for count in (1, 2, 4, 8, 16) if count <= sm_warps}:
            tilings[Thin(rows, columns, steps, warps)] = ProductTiling(
                rows, columns, warps * steps * step_depth, 1, sm_warps // warps
            )
    return Family(product, product_costs.THIN, tilings)


def _for_shallow(product: Product) -> Family:
    columns = min(max(power_of_two(product.n), WARP_SIZE), 128)
    design = Shallow(power_of_two(product.k), 4096 // columns, columns)
    return Family(product, product_costs.SHALLOW, {design: design.tiling()})


def _from_table(product: Product, costs: Costs, table: Mapping[Mma, int] | Mapping[Floats, int]) -> Family:
    return Family(
        product, costs, {design: ProductTiling(*design[:3], design.stages, count) for design, count in table.items()}
    )


def _side(x: Operand) -> Side:
    rows = in_memory(x)
    steps = (stride * x.dtype.itemsize for stride in rows.strides[:3])
    alignment_bytes = math.gcd(LINE_BYTES if x.alignment_bytes == VECTOR_BYTES else x.alignment_bytes, *steps)
    return Side(x.shape[2], alignment_bytes, is_along_k(x))
