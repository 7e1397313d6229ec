"""Picks a matrix product's kernel by device, type and size."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from nbgpu.dtypes import DType
from nbgpu.errors import ArgumentError, entry_point
from nbgpu.kernels.operand import WIDEST_BYTES, Operand
from nbgpu.kernels.plans import Place, Plan, ceiling, compute, instance
from nbgpu.runtime.buffer import DeviceBuffer
from nbgpu.runtime.kernel import Kernel
from nbgpu.runtime.tensor_map import TensorMap

FLOAT = np.dtype(np.float32)
TYPES = (np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16), FLOAT)
LONGEST_SIDE = 2**31 - 1024  # The kernels count a tile past the edge in an `int`.
HALF_BYTES, PANEL, ROWS = 2, 64, 128
HALVES = WIDEST_BYTES // HALF_BYTES
THREADS = 256
FEWEST_SLICES_OVER_TMA = 6
# By a tile's columns: its stages, its panels of C for each warp, and its time relative to the others'.
HOPPER_TILES = {256: (4, 2, 1.0), 128: (6, 2, 0.53), 64: (8, 1, 0.37)}
# By the width of a load, for small and for large products: rows, columns, depth, stages, and warps down and across.
MMA_TILES = {8: ((64, 128, 64, 4, 2, 2), (128, 128, 32, 4, 2, 2)), 1: ((128, 128, 32, 2, 2, 4),) * 2}
MMA_TILES |= dict.fromkeys((2, 4), ((128, 128, 32, 3, 2, 4), (128, 256, 32, 4, 2, 4)))
BLACKWELL_STAGES = 6
BARRIER_BYTES = 1024  # They come last, and are padded to a tile's alignment.

Multiply = Callable[[Any, Any, DeviceBuffer], None]


class Slicing(NamedTuple):
    shortest_k: int  # That repays a second launch.
    shortest_slice: int
    blocks_per_sm: int


SLICING = {2: Slicing(4096, 256, 1), 4: Slicing(1024, 64, 3)}  # By the size of an element.


class Problem(NamedTuple):
    place: Place
    dtype: DType
    m: int
    n: int
    k: int
    a_width: int  # How many elements one access can take.
    b_width: int

    def tiles(self, rows: int, columns: int) -> int:
        return ceiling(self.m, rows) * ceiling(self.n, columns)

    def slices(self, tiles: int) -> int:
        """Returns how many blocks should share each tile's K, so that they fill the GPU."""
        shortest_k, shortest_slice, blocks_per_sm = SLICING[self.dtype.itemsize]
        room = blocks_per_sm * self.place.info.sm_count // tiles
        return max(min(room, self.k // shortest_slice), 1) if self.k >= shortest_k else 1


@entry_point
def matmul(a: Any, b: Any) -> Any:
    """Returns `a @ b`, in their type. Sums are kept in float32, and float32 is never cut to tf32."""
    return compute(_plan, (a, b))


def _plan(place: Place, first: Operand, second: Operand) -> Plan:
    m, n, k = _sides(first, second)
    new = place.allocator((*first.shape[:-1], *second.shape[1:]), first.dtype)
    multiply = _choose(Problem(place, first.dtype, m, n, k, first.width(k), second.width(n)))

    def run(a: Any, b: Any) -> DeviceBuffer:
        multiply(a, b, out := new())
        return out

    return run


def _sides(a: Operand, b: Operand) -> tuple[int, int, int]:
    if a.dtype != b.dtype or a.dtype not in TYPES:
        raise ArgumentError(
            f"matmul needs two arrays of float16, of bfloat16 or of float32, but got {a.dtype} and {b.dtype}\n"
            "  Convert them first, as with .astype(np.float32)."
        )
    if not a.shape or len(b.shape) not in (1, 2) or a.shape[-1] != b.shape[0]:
        raise ArgumentError(f"matmul needs shapes (..., K) and (K, N) or (K,), but got {a.shape} and {b.shape}")
    m, n, k = math.prod(a.shape[:-1]), math.prod(b.shape[1:]), b.shape[0]
    if max(m, n, k) > LONGEST_SIDE:
        raise ArgumentError(f"matmul takes sides of up to {LONGEST_SIDE:,}, but got {a.shape} and {b.shape}")
    return m, n, k


def _choose(problem: Problem) -> Multiply:
    place, dtype, m, n, k, a_width, b_width = problem
    if not (m and n and k):
        return lambda a, b, out: place.device.enqueue_memset(out, stream=place.stream)
    if dtype == np.float32:
        return _with_floats(problem)
    if dtype != np.float16 and place.info.compute < (8, 0):
        raise ArgumentError(f"matmul of {dtype} needs sm_80 or newer, but the {place.info.name} is sm_75")
    would_pad_much = (a_width < HALVES and k < PANEL) or (b_width < HALVES and n < PANEL)
    # TMA is slow to fill a tile that lies half outside A, and its kernels cannot share K.
    is_thin = m <= ROWS // 2 and k >= SLICING[HALF_BYTES].shortest_k
    has_few_tiles = problem.slices(problem.tiles(ROWS // 2, ROWS)) >= FEWEST_SLICES_OVER_TMA
    with_tma = {9: _with_wgmma, 10: _with_tcgen05}.get(place.info.compute[0])
    return with_tma(problem) if with_tma and not (would_pad_much or is_thin or has_few_tiles) else _with_mma(problem)


def _with_floats(problem: Problem) -> Multiply:
    is_large = problem.tiles(128, 128) >= problem.place.info.sm_count
    side, across = (128, 8) if is_large else (64, 4)
    width = 4 if min(problem.a_width, problem.b_width) == 4 else 1
    depth = 8 if (side, width) == (128, 1) else 16  # Single floats on their way take more registers.
    tiles = problem.tiles(side, side)
    slices = 1 if is_large else problem.slices(tiles)
    kernel = instance("matmul_float.cu", "matmul_float", side, side, depth, 8, across, width, slices > 1)
    return _in_slices(problem, kernel, tiles, slices, side // 8 * side // across)


def _with_mma(problem: Problem) -> Multiply:
    place, dtype, m, _, _, a_width, b_width = problem
    width = min(a_width, b_width) if place.info.compute >= (8, 0) else 1  # Only wider pieces go in the background.
    is_large = m > ROWS // 2 and problem.tiles(ROWS, ROWS) >= place.info.sm_count
    rows, columns, depth, stages, down, across = tile = MMA_TILES[width][is_large]
    tiles = problem.tiles(rows, columns)
    slices = problem.slices(tiles)
    kernel = instance("matmul_mma.cu", "matmul_mma", dtype, FLOAT if slices > 1 else dtype, a_width, b_width, *tile)
    shared_bytes = stages * (rows + columns) * depth * HALF_BYTES
    return _in_slices(problem, kernel, tiles, slices, 32 * down * across, shared_bytes)


def _in_slices(
    problem: Problem, kernel: Kernel, tiles: int, slices: int, threads: int, shared_bytes: int = 0
) -> Multiply:
    place, dtype, m, n, k, *_ = problem
    launch = place.launcher(kernel, (tiles, slices), threads, shared_mem_bytes=shared_bytes)
    if slices == 1:
        return lambda a, b, out: launch(a, b, out, m, n, k)
    new_parts = place.allocator((slices, m, n), FLOAT)
    add = place.launcher(instance("add_slices.cu", "add_slices", dtype), ceiling(m * n, THREADS), THREADS)

    def multiply(a: Any, b: Any, out: DeviceBuffer) -> None:
        launch(a, b, parts := new_parts(), m, n, k)
        add(parts, out, m * n, slices)

    return multiply


def _with_wgmma(problem: Problem) -> Multiply:
    place, dtype, m, n, k, a_width, b_width = problem
    sms = place.info.sm_count

    def waves(columns: int, cluster: int = 1) -> int:
        return ceiling(problem.tiles(cluster * ROWS, columns), sms // cluster)

    columns = min(HOPPER_TILES, key=lambda columns: waves(columns) * HOPPER_TILES[columns][2])
    stages, outlets, _ = HOPPER_TILES[columns]
    cluster = 2 if columns > PANEL and m > ROWS and waves(columns, 2) == waves(columns) else 1
    stores_by_tma = n % HALVES == 0
    kernel = instance("matmul_hopper.cu", "matmul_hopper", dtype, stores_by_tma, columns, stages, outlets, cluster)
    a_map, b_map = _mapper(problem, m, k, a_width, ROWS), _mapper(problem, k, n, b_width, PANEL)
    c_map = _mapper(problem, m, n, HALVES, 16) if stores_by_tma else lambda out: out
    blocks = cluster * min(problem.tiles(cluster * ROWS, columns), sms // cluster)
    shared_bytes = (stages * (ROWS + columns) + outlets * ROWS) * PANEL * HALF_BYTES + BARRIER_BYTES
    launch = place.launcher(kernel, blocks, 384, shared_mem_bytes=shared_bytes, dependent=True)
    return lambda a, b, out: launch(a_map(a), b_map(b), c_map(out), m, n, k)


def _with_tcgen05(problem: Problem) -> Multiply:
    place, dtype, m, n, k, a_width, b_width = problem
    columns, cluster = (256, 2) if min(m, n) > ROWS else (128, 1)
    kernel = instance("matmul_blackwell.cu", "matmul_blackwell", dtype, columns, BLACKWELL_STAGES, cluster)
    a_map, b_map = _mapper(problem, m, k, a_width, ROWS), _mapper(problem, k, n, b_width, PANEL)
    blocks = cluster * min(problem.tiles(cluster * ROWS, columns), place.info.sm_count // cluster)
    shared_bytes = BLACKWELL_STAGES * (ROWS + columns // cluster) * PANEL * HALF_BYTES + BARRIER_BYTES
    launch = place.launcher(kernel, blocks, 192, cluster_dim=cluster, shared_mem_bytes=shared_bytes)
    return lambda a, b, out: launch(a_map(a), b_map(b), out, m, n, k)


def _mapper(problem: Problem, rows: int, columns: int, width: int, box_rows: int) -> Callable[[Any], TensorMap]:
    """Returns what makes a map of a matrix, or of a padded copy where TMA cannot reach its rows."""
    place, dtype = problem.place, problem.dtype
    stride, model = ceiling(columns, HALVES) * HALVES, None

    def make(array: Any) -> TensorMap:
        nonlocal model
        if model is None:
            layout: dict[str, Any] = {"shape": (rows, columns), "strides": (stride, 1)}
            model = TensorMap(array, (box_rows, PANEL), swizzle=128, l2_promotion=256, **layout)._moved(None)
        return model._moved(array)

    if width == HALVES:
        return make
    new = place.allocator((rows, stride), dtype)
    pad = place.launcher(instance("pad_rows.cu", "pad_rows", dtype), ceiling(rows * stride // HALVES, THREADS), THREADS)

    def make_padded(array: Any) -> TensorMap:
        pad(array, padded := new(), rows, columns)
        return make(padded)

    return make_padded
