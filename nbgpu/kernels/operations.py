"""Picks each kernel's types and launch shape."""

import functools
import math
import numbers
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from nbgpu.dtypes import DType
from nbgpu.errors import ArgumentError, entry_point
from nbgpu.kernels.operand import WIDEST_BYTES, Operand
from nbgpu.kernels.plans import MOST_PLANS, Place, Plan, ceiling, compute, instance
from nbgpu.runtime.buffer import DeviceBuffer
from nbgpu.runtime.context import DeviceContext, context
from nbgpu.runtime.scalars import describe

FLOATS = tuple(map(np.dtype, (np.float16, ml_dtypes.bfloat16, np.float32, np.float64)))
THREADS, MOST_THREADS, WARP = 256, 1024, 32
SUM_THREADS, SUM_LOADS, SUM_BLOCKS = 512, 4, 8192
SCAN_THREADS, SCAN_BYTES_PER_THREAD, SCAN_SHARE_OF_L2 = 256, 256, 4
ROW_BYTES_PER_THREAD = 64
ROW_THREADS = 512  # Past this, each takes twice as much, so that an SM still holds two rows.
TRANSPOSE_SIDES = {1: 128, 2: 128, 4: 64, 8: 32, 16: 32}  # By the size of an element.
RANDOM_STEPS = 4


@entry_point
def sum(x: Any) -> Any:
    """Returns the sum of all elements, in the type that NumPy gives it. The bits are the same on every run."""
    return compute(_plan_sum, (x,))


@entry_point
def prefix_sum(x: Any) -> Any:
    """Returns the running sums of the flattened array, as `np.cumsum` does. The bits are the same on every run."""
    return compute(_plan_prefix_sum, (x,))


@entry_point
def transpose(x: Any) -> Any:
    """Returns a matrix with its rows and columns swapped, in new memory."""
    return compute(_plan_transpose, (x,))


@entry_point
def softmax(x: Any) -> Any:
    """Returns `exp(x)`, scaled so that it sums to one along the last axis."""
    return compute(_plan_softmax, (x,))


@entry_point
def layer_norm(x: Any, *, epsilon: float = 1e-5) -> Any:
    """Returns `(x - mean) / sqrt(variance + epsilon)` along the last axis."""
    if not isinstance(epsilon, numbers.Real) or not epsilon >= 0:
        raise ArgumentError(f"epsilon must be a number that is not negative, but got {describe(epsilon)}")
    return compute(_plan_layer_norm, (x,), epsilon)


@entry_point
def random_uniform(shape: Any, seed: int, dtype: Any = np.float32) -> Any:
    """Returns a buffer of numbers in [0, 1). A seed gives the same ones on every device."""
    if not isinstance(seed, int | np.integer) or not 0 <= int(seed) < 2**64:
        raise ArgumentError(f"seed must be a whole number from 0 to 2**64 - 1, but got {describe(seed)}")
    device = context()
    out = device.enqueue_create_buffer(shape, dtype)
    _working_type("random_uniform", out.dtype)
    if size := out.size:
        _randomizer(device, size, out.dtype)(out, size, int(seed))
    return out


@functools.lru_cache(maxsize=MOST_PLANS)
def _randomizer(device: DeviceContext, size: int, dtype: DType) -> Callable[..., None]:
    bits, numbers_per_step = int(ml_dtypes.finfo(dtype).nmant) + 1, 2 if dtype == np.float64 else 4
    kernel = instance("random_uniform.cu", "random_uniform", dtype, bits, THREADS, RANDOM_STEPS)
    return Place(device).launcher(kernel, ceiling(size, THREADS * RANDOM_STEPS * numbers_per_step), THREADS)


def _plan_sum(place: Place, x: Operand) -> Plan:
    total, result = _sum_types("sum", x.dtype)

    def plan(dtype: DType, count: int, most_blocks: int) -> Plan:
        tile = SUM_THREADS * SUM_LOADS * WIDEST_BYTES // dtype.itemsize
        blocks = min(max(ceiling(count, tile), 1), most_blocks)
        shape, out_type = ((blocks,), total) if blocks > 1 else ((), result)
        kernel = instance("sum.cu", "sum", dtype, total, out_type, SUM_THREADS, SUM_LOADS)
        add = _one_launch(place.allocator(shape, out_type), place.launcher(kernel, blocks, SUM_THREADS), count)
        if blocks == 1:
            return add
        finish = plan(total, blocks, 1)
        return lambda values: finish(add(values))

    return plan(x.dtype, x.size, SUM_BLOCKS)


def _plan_prefix_sum(place: Place, x: Operand) -> Plan:
    size, (total, result) = x.size, _sum_types("prefix_sum", x.dtype)
    new, items = place.allocator((size,), result), SCAN_BYTES_PER_THREAD // total.itemsize
    if not size:
        return lambda _: new()
    tiles = ceiling(size, SCAN_THREADS * items)
    words = 1 + (tiles + tiles // (WARP - 1)) * total.itemsize // 4
    new_scratch = place.allocator((words,), np.dtype(np.uint64))
    clear = place.launcher(instance("prefix_sum.cu", "clear"), ceiling(words, THREADS), THREADS)
    kernel = instance("prefix_sum.cu", "prefix_sum", x.dtype, total, result, SCAN_THREADS, items)
    scan = place.launcher(kernel, tiles, SCAN_THREADS)
    ahead = place.info.l2_bytes // SCAN_SHARE_OF_L2 // (SCAN_THREADS * SCAN_BYTES_PER_THREAD)
    ahead *= ahead > place.info.sm_count  # Any nearer, and the tile would be on its way already.

    def run(values: Any) -> DeviceBuffer:
        out, scratch = new(), new_scratch()
        clear(scratch, words)
        scan(values, out, size, scratch, ahead)
        return out

    return run


def _plan_transpose(place: Place, x: Operand) -> Plan:
    shape, size_bytes = x.shape, x.dtype.itemsize
    if len(shape) > 2:
        raise ArgumentError(f"transpose needs a matrix, but got shape {shape}")
    if size_bytes not in TRANSPOSE_SIDES or x.dtype.kind in "OSU" or x.dtype.names:
        raise ArgumentError(f"transpose needs numbers, but got {x.dtype}")
    new = place.allocator(shape[::-1], x.dtype)

    def copy(values: Any) -> DeviceBuffer:
        place.device.enqueue_copy((out := new()).reshape(shape), values)
        return out

    if len(shape) < 2 or min(shape) <= 1:
        return copy
    (rows, columns), side = shape, TRANSPOSE_SIDES[size_bytes]
    word = np.dtype(f"u{size_bytes}" if size_bytes < WIDEST_BYTES else np.complex128)
    kernel = instance("transpose.cu", "transpose", word, side, x.width(rows, columns), THREADS)
    return _one_launch(new, place.launcher(kernel, ceiling(rows, side) * ceiling(columns, side), THREADS), *shape)


def _plan_rows(name: str, place: Place, x: Operand) -> Plan:
    real = _working_type(name, x.dtype)
    if not x.shape:
        raise ArgumentError(f"{name} works along the last axis, but got a single number")
    new = place.allocator(x.shape, x.dtype)
    if not x.size:
        return lambda *_: new()
    rows, columns = math.prod(x.shape[:-1]), x.shape[-1]
    width, items = x.width(columns), ROW_BYTES_PER_THREAD // real.itemsize
    growth = 1 if name == "softmax" and real == np.float64 else 2  # Its powers leave no registers to spare.
    is_long = columns > growth * items * MOST_THREADS
    if not is_long and (columns > items * ROW_THREADS or x.dtype != real):
        items *= growth
    items = min(items, _power_of_two(columns))
    team = min(ceiling(columns, items), MOST_THREADS)
    lanes = _power_of_two(team) if team <= WARP else 0
    blocks, threads = (ceiling(rows * lanes, THREADS), THREADS) if lanes else (rows, ceiling(team, WARP) * WARP)
    kernel = instance("rows.cu", name, x.dtype, real, width, items // width, lanes, is_long)
    return _one_launch(new, place.launcher(kernel, blocks, threads), rows, columns)


_plan_softmax, _plan_layer_norm = (functools.partial(_plan_rows, name) for name in ("softmax", "layer_norm"))


def _one_launch(new: Callable[[], DeviceBuffer], launch: Callable[..., None], *sizes: int) -> Plan:
    def run(values: Any, *numbers: Any) -> DeviceBuffer:
        launch(values, out := new(), *sizes, *numbers)
        return out

    return run


def _working_type(name: str, dtype: DType, wanted: str = "floats") -> DType:
    if dtype not in FLOATS:
        raise ArgumentError(f"{name} needs {wanted} (float16, bfloat16, float32 or float64), but got {dtype}")
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)


def _sum_types(name: str, dtype: DType) -> tuple[DType, DType]:
    """Returns the type to add in, and the result's. Unsigned totals wrap, where signed ones would be undefined."""
    if dtype.kind in "biu":
        return np.dtype(np.uint64), np.dtype(np.uint64 if dtype.kind == "u" else np.int64)
    return _working_type(name, dtype, "integers or floats"), dtype


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()
