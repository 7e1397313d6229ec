"""Sums, transposes and random numbers: each one's types and launch shape."""

import functools
from typing import Any

import ml_dtypes
import numpy as np

from nbgpu.dtypes import DType
from nbgpu.errors import ArgumentError, entry_point
from nbgpu.kernels.operand import Copy, Operand, require_floats
from nbgpu.kernels.plans import MOST_PLANS, Launch, Plan, Target, instance, one_launch, plan_of, power_of_two
from nbgpu.kernels.staging import after_copies, contiguous, repacker, word_type, zeros
from nbgpu.runtime.buffer import DeviceBuffer
from nbgpu.runtime.context import context
from nbgpu.sizes import VECTOR_BYTES, WARP_SIZE, ceil_div
from nbgpu.wording import describe

THREADS = 256
SUM_THREADS, SUM_LOADS = 1024, 4
LONE_SUM_BYTES, CLUSTER_SUM_BYTES, SMALL_SUM_BYTES = 256 << 10, 512 << 10, 16 << 20
SCAN_BYTES_PER_THREAD, SCAN_BLOCKS_PER_SM, SCAN_SHARE_OF_L2 = 256, 3, 4
WORD = np.dtype(np.uint64)  # As in prefix_sum.cu.
TRANSPOSE_SIDES = {1: 128, 2: 64, 4: 64, 8: 32, 16: 32}  # By the size of an element.
NARROW_BYTES_PER_THREAD, NARROW_LOADS, NARROW_SHARE = 32, 16, 2
RANDOM_STEPS = 4


@entry_point
def sum(x: Any) -> Any:
    """Returns the sum of all elements, in the type that NumPy gives it. The bits are the same on every run."""
    return plan_of(_plan_sum, (x,))(x)


@entry_point
def prefix_sum(x: Any) -> Any:
    """Returns the running sums of the flattened array, as `np.cumsum` does. The bits are the same on every run."""
    return plan_of(_plan_prefix_sum, (x,))(x)


@entry_point
def transpose(x: Any) -> Any:
    """Returns a matrix with its rows and columns swapped, in new memory."""
    return plan_of(_plan_transpose, (x,))(x)


@entry_point
def random_uniform(shape: Any, seed: int, dtype: Any = np.float32) -> Any:
    """Returns a buffer of numbers in [0, 1). A seed gives the same ones on every device."""
    if not isinstance(seed, (int, np.integer)) or not 0 <= int(seed) < 2**64:
        raise ArgumentError(f"seed must be a whole number from 0 to 2**64 - 1, but got {describe(seed)}")
    device = context()
    out = device.enqueue_create_buffer(shape, dtype)
    _randomizer(Target(device, device.check), out.size, out.dtype)(out, int(seed))
    return out


@functools.lru_cache(maxsize=MOST_PLANS)
def _randomizer(target: Target, size: int, dtype: DType) -> Launch:
    require_floats("random_uniform", dtype)
    if not size:
        return lambda *_: None
    bits, numbers_per_step = int(ml_dtypes.finfo(dtype).nmant) + 1, 2 if dtype == np.float64 else 4
    kernel = instance("random_uniform.cu", "random_uniform", dtype, bits, THREADS, RANDOM_STEPS)
    return target.launcher(kernel, ceil_div(size, THREADS * RANDOM_STEPS * numbers_per_step), THREADS, size)


def _plan_sum(target: Target, x: Operand) -> Plan:
    total, result = _sum_types("sum", x.dtype)
    x, new = contiguous(x), target.allocator((), result)
    size_bytes = x.size * x.dtype.itemsize
    blocks = 1 if size_bytes <= LONE_SUM_BYTES else target.most_cluster
    if size_bytes <= min(blocks * LONE_SUM_BYTES, CLUSTER_SUM_BYTES):  # That spares the host a second allocation.
        kernel = instance("sum.cu", "sum", x.dtype, total, result, SUM_THREADS, SUM_LOADS, blocks > 1)
        add = target.launcher(kernel, blocks, SUM_THREADS, None, x.size, cluster=blocks)
        return after_copies(target, [x], one_launch(new, add))
    # Smaller blocks spread a small array over more SMs, and meet sooner.
    threads = THREADS if size_bytes <= SMALL_SUM_BYTES else SUM_THREADS
    kernel = instance("sum.cu", "sum", x.dtype, total, result, threads, SUM_LOADS, False)
    blocks = min(ceil_div(size_bytes, threads * SUM_LOADS * VECTOR_BYTES), target.info.sm_count, threads)
    add = target.launcher(kernel, blocks, threads, x.size, cooperative=True)
    new_totals = target.allocator((blocks,), total)

    def run(values: Any) -> DeviceBuffer:
        add(values, out := new(), new_totals())
        return out

    return after_copies(target, [x], run)


def _plan_prefix_sum(target: Target, x: Operand) -> Plan:
    size, (total, result) = x.size, _sum_types("prefix_sum", x.dtype)
    new = target.allocator((size,), result)
    if not size:
        return lambda _: new()
    # A smaller tile is done sooner, so only an array that fills the GPU gets the largest. A lone one needs no scratch.
    x, most = contiguous(x), SCAN_BYTES_PER_THREAD // max(result.itemsize, 4)
    blocks = 1 if size <= THREADS * most // 4 else SCAN_BLOCKS_PER_SM * target.info.sm_count
    items = min(max(power_of_two(ceil_div(size, blocks * THREADS)), most // 8), most)
    tiles = ceil_div(size, THREADS * items)
    kernel = instance("prefix_sum.cu", "prefix_sum", x.dtype, total, result, THREADS, items, tiles <= blocks)
    if tiles == 1:
        return after_copies(target, [x], one_launch(new, target.launcher(kernel, 1, THREADS, None, size, 0)))
    if tiles <= blocks:
        new_scratch = target.allocator((tiles,), WORD)
        scan = target.launcher(kernel, tiles, THREADS, size, 0, cooperative=True)
    else:
        new_scratch = zeros(target, (1 + (tiles + tiles // (WARP_SIZE - 1)) * total.itemsize // 4,), WORD)
        ahead = target.info.l2_bytes // SCAN_SHARE_OF_L2 // (THREADS * SCAN_BYTES_PER_THREAD)
        ahead *= ahead > target.info.sm_count  # Any nearer, and the tile would be on its way already.
        scan = target.launcher(kernel, tiles, THREADS, size, ahead)

    def run(values: Any) -> DeviceBuffer:
        scan(values, out := new(), new_scratch())
        return out

    return after_copies(target, [x], run)


def _plan_transpose(target: Target, x: Operand) -> Plan:
    if len(x.shape) > 2:
        raise ArgumentError(f"transpose needs a matrix, but got shape {x.shape}")
    if x.dtype.itemsize not in TRANSPOSE_SIDES or x.dtype.names:
        raise ArgumentError(f"transpose needs numbers, but got {x.dtype}")
    new = target.allocator(x.shape[::-1], x.dtype)
    if not x.size:
        return lambda _: new()
    if x.transposed().is_contiguous:  # No element changes its place.
        flat = x.view((x.size,), (1,))
        return one_launch(new, repacker(target, Copy(flat, flat.shape, x.dtype)))
    x = contiguous(x)
    rows, columns = x.shape
    few, length, side = min(x.shape), max(x.shape), TRANSPOSE_SIDES[x.dtype.itemsize]
    if few * NARROW_SHARE <= side:
        widths = x.width(), x.width(length)
        items = min(NARROW_BYTES_PER_THREAD // x.dtype.itemsize, NARROW_LOADS * widths[1])
        span = power_of_two(THREADS * items // few + 1) // 2
        arguments = word_type(x.dtype), few == columns, *widths, span, items, THREADS
        launch = target.launcher(
            instance("transpose.cu", "transpose_narrow", *arguments), ceil_div(length, span), THREADS, length, few
        )
    else:
        width = x.width(rows, columns)
        while x.size < 2 * target.info.sm_count * side**2 and side**2 >= 4 * THREADS * width:
            side //= 2  # Smaller tiles fill the GPU, and are done sooner.
        kernel = instance("transpose.cu", "transpose", word_type(x.dtype), side, width, THREADS)
        launch = target.launcher(kernel, ceil_div(rows, side) * ceil_div(columns, side), THREADS, rows, columns)
    return after_copies(target, [x], one_launch(new, launch))


def _sum_types(name: str, dtype: DType) -> tuple[DType, DType]:
    """Returns the type to add in, and the result's."""
    if dtype.kind in "biu":  # Unsigned totals wrap, where signed ones would be undefined.
        return np.dtype(np.uint64), np.dtype(np.uint64 if dtype.kind == "u" else np.int64)
    require_floats(name, dtype, "integers or floats")
    # A wider range than the elements', so that a partial sum cannot overflow where the result fits.
    return np.dtype(np.float32 if dtype == np.float16 else np.float64), dtype
