"""`matmul`: checks its operands, and brings their shapes to the one form that the kernels take."""

import math
import types
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from nbgpu.dtypes import DType
from nbgpu.errors import ArgumentError, entry_point
from nbgpu.kernels.operand import BFLOAT, FLOAT, HALF, Operand
from nbgpu.kernels.plans import Plan, Target, plan_of
from nbgpu.kernels.product_choice import choose
from nbgpu.kernels.product_designs import Product, plan_for
from nbgpu.kernels.staging import contiguous, zeros
from nbgpu.runtime.context import context
from nbgpu.runtime.device_array import checked_layout

TYPES = (HALF, BFLOAT, FLOAT)
FP8 = (np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(ml_dtypes.float8_e5m2))
LONGEST_SIDE = 2**31 - 1024  # The kernels count a tile past the edge in an `int`.
NUMBERS = (types.NoneType, float, int, np.floating, np.integer)
NO_SCALES = Operand((), (), FLOAT)


@entry_point
def matmul(
    a: Any,
    b: Any,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    scale_a: Any = None,
    scale_b: Any = None,
    dtype: Any = None,
) -> Any:
    """Returns `a @ b`, with NumPy's rules for vectors and batches. Sums have at least float32's precision.

    transpose_a, transpose_b: swap that operand's last two axes. A transposed view of an array needs neither.
    scale_a, scale_b: for fp8, what to multiply that operand by. Each is a number, or a float32 array that broadcasts
        to one for each row of `a`, (..., M, 1), or for each column of `b`, (..., 1, N).
    dtype: the result's. By default it is the operands', or bfloat16 for fp8.
    """
    options = bool(transpose_a), bool(transpose_b), dtype if dtype is None else _element_type(dtype), None
    if scale_a is None and scale_b is None:
        return plan_of(_plan, (a, b), options)(a, b)
    are_arrays = not isinstance(scale_a, NUMBERS), not isinstance(scale_b, NUMBERS)
    arrays, factor = [a, b], 1.0
    for scale, is_array in zip((scale_a, scale_b), are_arrays):
        arrays += [scale] * is_array
        factor *= 1 if is_array or scale is None else float(scale)
    return plan_of(_plan, tuple(arrays), (*options[:-1], are_arrays))(*arrays, factor)


def _element_type(dtype: Any) -> DType:
    return checked_layout(context().backend, (), dtype).dtype


def _plan(
    target: Target,
    transpose_a: bool,
    transpose_b: bool,
    dtype: DType | None,
    has_scales: tuple[bool, bool] | None,
    a: Operand,
    b: Operand,
    *scales: Operand,
) -> Plan:
    """`has_scales` says which operands' scales are arrays. It is None where the call gave none at all."""
    a, b = a.transposed() if transpose_a else a, b.transposed() if transpose_b else b
    out_type = _result_type(target, a.dtype, b.dtype, dtype, has_scales is not None)
    batch, shape = _shapes(a, b)
    # From here on both are (..., M or N, K).
    a, b = (x.broadcast((1, *x.shape)) if len(x.shape) == 1 else x for x in (a, b.transposed()))
    given = iter(scales)
    a_scales, b_scales = (next(given) if has else NO_SCALES for has in has_scales or (False, False))
    a_scales = _broadcast_scales("scale_a", a_scales, (*batch, a.shape[-2], 1))
    b_scales = _broadcast_scales("scale_b", b_scales, (*batch, 1, b.shape[-2])).transposed()
    if not (math.prod(shape) and a.shape[-1]):
        new = zeros(target, shape, out_type)
        return lambda *_: new()

    a, b = (x if 1 in x.strides[-2:] or 1 in x.shape[-2:] else contiguous(x) for x in (a, b))
    operands = [a.broadcast(batch + a.shape[-2:]), b.broadcast(batch + b.shape[-2:]), a_scales, b_scales]
    if not (merged := _merge_batches(operands)):
        merged = _merge_batches([contiguous(x) if any(x.strides[:-2]) else x for x in operands])
    assert merged
    product = Product(target, merged[0], merged[1], merged[2], merged[3], out_type, is_scaled=a.dtype in FP8)
    plan = plan_for(*choose(product), shape)
    if not product.is_scaled or has_scales == (True, True):
        return plan
    if has_scales is None:
        return lambda a, b: plan(a, b, None, None, 1.0)
    has_a, has_b = has_scales
    return lambda a, b, *rest: plan(a, b, rest[0] if has_a else None, rest[-2] if has_b else None, rest[-1])


def _result_type(target: Target, a: DType, b: DType, wanted: DType | None, has_scales: bool) -> DType:
    is_fp8 = a in FP8 and b in FP8
    if not is_fp8 and (a != b or a not in TYPES):
        raise ArgumentError(
            f"matmul needs two arrays of float16, bfloat16, float32 or fp8 (e4m3fn or e5m2), but got {a} and {b}\n"
            "  Convert them first, as with .astype(np.float32)."
        )
    if has_scales and not is_fp8:
        raise ArgumentError(f"matmul takes scales only with fp8, but got {a}")
    target.require_tensor_cores("matmul", a)
    allowed = (BFLOAT, HALF, FLOAT) if is_fp8 else tuple(dict.fromkeys((a, FLOAT)))
    if wanted is not None and wanted not in allowed:
        raise ArgumentError(f"matmul of {a} gives {' or '.join(map(str, allowed))}, but dtype is {wanted}")
    return allowed[0] if wanted is None else wanted


def _shapes(a: Operand, b: Operand) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Returns the shape of the batch, and the result's."""
    got = f"but got {a.shape} and {b.shape}"
    if not a.shape or not b.shape or a.shape[-1] != b.shape[-2:][0]:
        raise ArgumentError(f"matmul needs shapes (..., M, K) or (K,), and (..., K, N) or (K,), {got}")
    try:
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    except ValueError:
        raise ArgumentError(f"matmul needs batches that broadcast together, {got}") from None
    if max(*a.shape[-2:], *b.shape[-2:], math.prod(batch)) > LONGEST_SIDE:
        raise ArgumentError(f"matmul takes sides, and a batch, of up to {LONGEST_SIDE:,}, {got}")
    return batch, batch + a.shape[-2:-1] + (b.shape[-1:] if len(b.shape) > 1 else ())


def _broadcast_scales(name: str, scales: Operand, shape: tuple[int, ...]) -> Operand:
    fits = all(size in (1, wanted) for size, wanted in zip(scales.shape[::-1], shape[::-1]))
    if scales.dtype != FLOAT or len(scales.shape) > len(shape) or not fits:
        raise ArgumentError(
            f"{name} must be a number, or a float32 array that broadcasts to {shape}, "
            f"but got {scales.dtype} of shape {scales.shape}"
        )
    return scales.broadcast(shape)


def _merge_batches(operands: Sequence[Operand]) -> list[Operand] | None:
    """Returns A, B and their scales with two axes of batches, if they can have so few. One B's batch joins A's rows."""
    a, _, a_scales, _ = operands
    batches = [(size, [x.strides[axis] for x in operands]) for axis, size in enumerate(a.shape[:-2]) if size > 1]
    axes = [(a.shape[-2], [a.strides[-2], 0, a_scales.strides[-2], 0])]  # From the inside outwards.
    for size, strides in reversed(batches):
        inner_size, inner_strides = axes[-1]
        if inner_size == 1 and strides[1] == strides[3] == 0 and 1 in (a.strides[-1], strides[0]):
            axes[-1] = size, strides
        elif strides == [inner_size * stride for stride in inner_strides] and size * inner_size <= LONGEST_SIDE:
            axes[-1] = size * inner_size, inner_strides
        else:
            axes.append((size, strides))
    if len(axes) > 3:
        return None
    (m, row_strides), inner, outer = axes + [(1, [0] * len(operands))] * (3 - len(axes))
    merged = []
    for index, x in enumerate(operands):
        rows, row_stride = (x.shape[-2], x.strides[-2]) if index % 2 else (m, row_strides[index])
        strides = [outer[1][index], inner[1][index], row_stride, x.strides[-1]]
        merged.append(x.view((outer[0], inner[0], rows, x.shape[-1]), strides))
    return merged
