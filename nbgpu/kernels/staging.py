"""The steps that come before a kernel: copying an operand that it cannot take as it lies, and zeroing its counters."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nbgpu.dtypes import DType
from nbgpu.kernels.operand import Copy, Operand
from nbgpu.kernels.plans import Launch, Plan, Target, instance, template
from nbgpu.runtime.buffer import DeviceBuffer
from nbgpu.sizes import VECTOR_BYTES, ceil_div, round_up

THREADS = 256


def contiguous(x: Operand) -> Operand:
    return x if x.is_contiguous else _copied(x, x.shape[-1], x.dtype)


def with_aligned_rows(x: Operand, dtype: DType | None = None) -> Operand:
    """Returns `x`, or a copy with padded rows, of `dtype` if that is given. What is broadcast is copied once."""
    if x.has_aligned_rows and dtype is None:
        return x
    dtype = x.dtype if dtype is None else dtype
    shape = [size if stride else 1 for size, stride in zip(x.shape[:-1], x.strides)]
    pitch = round_up(x.shape[-1], VECTOR_BYTES // dtype.itemsize)
    return _copied(x.view((*shape, x.shape[-1]), x.strides), pitch, dtype).broadcast(x.shape)


def _copied(x: Operand, pitch: int, dtype: DType) -> Operand:
    shape = (*x.shape[:-1], pitch)
    return Operand.dense(shape, dtype)._replace(shape=x.shape, copy=Copy(x, shape, dtype))


def repacker(target: Target, first: Copy, second: Copy | None = None) -> Launch:
    """Returns what takes each copy's source and then its destination."""
    (first_type, first_sizes), (second_type, second_sizes) = _in_cpp(first), _in_cpp(second or first)
    if second is None:
        second_sizes = (*second_sizes[:-1], 0)
    kernel, unused = instance("repack.cu", "repack", first_type, second_type), () if second else (None, None)
    blocks = ceil_div(first_sizes[-1] + second_sizes[-1], THREADS)
    return target.launcher(kernel, blocks, THREADS, *unused, first_sizes, second_sizes)


def _in_cpp(copy: Copy) -> tuple[str, tuple[Any, ...]]:
    """Returns its type in repack.cu, and its fields."""
    x, shape, dtype = copy
    source, width = x.broadcast((1, 1)[len(x.shape) :] + x.shape), math.gcd(shape[-1], VECTOR_BYTES // dtype.itemsize)
    types, pieces = (word_type(dtype),) * 2 if dtype == x.dtype else (x.dtype, dtype), math.prod(shape) // width
    arguments = *types, len(source.shape), width, source.strides[-2] == 1, np.uint32 if pieces < 2**31 else np.uint64
    return template("Copy", *arguments), (source.shape, source.strides, shape[-1], pieces)


def after_copies(target: Target, operands: Sequence[Operand], plan: Plan) -> Plan:
    """Returns a plan that first makes the copies that these operands describe. They are its first arguments."""
    copies = dict([(index, x.copy) for index, x in enumerate(operands) if x.copy][:2])
    if not copies:
        return plan
    repack = repacker(target, *copies.values())
    allocators = [(index, target.allocator(copy.shape, copy.dtype)) for index, copy in copies.items()]

    def run(*given: Any) -> DeviceBuffer:
        arguments, pairs = list(given), []
        for index, new in allocators:
            arguments[index] = new()
            pairs += [given[index], arguments[index]]
        repack(*pairs)
        return plan(*arguments)

    return after_copies(
        target, [copies[index].source if index in copies else x for index, x in enumerate(operands)], run
    )


def zeros(target: Target, shape: tuple[int, ...], dtype: DType) -> Callable[[], DeviceBuffer]:
    """Returns what makes a buffer of zeros."""
    new, size = target.allocator(shape, dtype), math.prod(shape)
    if not size:
        return new
    clear = target.launcher(instance("clear.cu", "clear", word_type(dtype)), ceil_div(size, THREADS), THREADS, size)

    def run() -> DeviceBuffer:
        clear(out := new())
        return out

    return run


def word_type(dtype: DType) -> DType:
    """Returns the type that moves elements of this size, so that all of them share one compiled kernel."""
    return np.dtype(f"u{dtype.itemsize}" if dtype.itemsize < VECTOR_BYTES else np.complex128)
