"""The matcher's clauses for numbers, and for a launch's keywords."""

import functools
import operator
import struct
import types
from typing import Any

import numpy as np

from nbgpu.compiler.cpp_types import Scalar
from nbgpu.native.cpython import address_of
from nbgpu.runtime.interop.stream_order import OwnStream, handle_of
from nbgpu.runtime.launch.matcher import Clause, Handling
from nbgpu.runtime.launch.prepare import PreparedLaunch
from nbgpu.runtime.launch.shape import checked_grid, dimensions, free_ranges
from nbgpu.runtime.scalars import integer_range, scalar_bytes, to_integer

ADDRESSES = integer_range(64, is_signed=False)
NUMPY_INTEGERS = frozenset(np.dtype(code).type for code in np.typecodes["AllInteger"])
REALS = frozenset({int, float, np.float16, np.float32, np.float64, *NUMPY_INTEGERS})
CONSTANT_TYPES = (str, int, float, types.NoneType, np.generic)
GRID, BLOCK, SHARED = 0, 12, 24  # Their offsets within the back end's `SHAPE_FORMAT`.


def equal(expected: object, **fields: Any) -> Clause:
    return Clause(Handling.COMPARE, expected=expected, **fields)


def integer(target: int, size_bytes: int, allowed: range, **fields: Any) -> Clause:
    return Clause(Handling.WRITE_INTEGER, target, size_bytes, allowed, **fields)


def number_clause(kind: Scalar, target: int, given: type) -> Clause:
    """For a parameter of that kind, and values of the `given` type."""
    letter, size_bytes = kind.dtype.kind, kind.size_bytes
    if letter in "biu" and (given in (int, bool) or given in NUMPY_INTEGERS):
        allowed = range(2) if letter == "b" else integer_range(8 * size_bytes, letter == "i", kind.either_sign)
        if allowed.stop - allowed.start <= ADDRESSES.stop:
            return integer(target, size_bytes, allowed, convert=None if given in (int, bool) else operator.index)
    if kind.dtype in (np.float32, np.float64) and given in REALS:
        return Clause(Handling.WRITE_FLOAT, target, size_bytes)
    if given is kind.dtype.type:
        return Clause(Handling.WRITE_BYTES, target, size_bytes, convert=operator.methodcaller("tobytes"))
    is_half = kind.dtype == np.float16 and given in REALS
    convert = struct.Struct("<e").pack if is_half else functools.partial(scalar_bytes, kind)
    return Clause(Handling.WRITE_BYTES, target, size_bytes, convert=convert)


def option_clause(launch: PreparedLaunch, name: str, value: Any) -> Clause:
    """The grid, the shared memory and a block of one dimension may differ from this launch's. The rest may not."""
    return _option_clause(launch, name, value)._replace(required=type(value))


def _option_clause(launch: PreparedLaunch, name: str, value: Any) -> Clause:
    entry, info, shape, plan = launch.entry, launch.backend.info, launch.shape, launch.plan()
    start, free = address_of(plan.record) + plan.shape_offset, free_ranges(entry, info, shape)
    if name == "grid_dim" and free.grid and type(value) is int:
        return integer(start + GRID, 4, free.grid[0])
    if name == "grid_dim":
        is_plain = free.grid and type(value) is tuple and all(type(size) is int for size in value)
        limits = free.grid[: len(value)] if is_plain else [ADDRESSES] * 3
        axes = [integer(start + GRID + 4 * axis, 4, sizes, place=axis) for axis, sizes in enumerate(limits)]
        convert = None if is_plain else checked_grid(entry, info, shape)
        return Clause(Handling.COUNT, size=len(axes), convert=convert, children=axes)
    if name == "block_dim" and free.threads and type(value) is int:
        return integer(start + BLOCK, 4, free.threads)
    if name == "shared_mem_bytes" and free.shared_bytes and value is not None:
        whole = None if type(value) is int else functools.partial(to_integer, allowed=free.shared_bytes)
        return integer(start + SHARED, 4, free.shared_bytes, convert=whole)
    if _is_constant(value) or isinstance(value, OwnStream):
        return equal(value)
    if name == "stream":
        return equal(launch.route.stream, convert=functools.partial(handle_of, backend=launch.backend))
    if name in ("block_dim", "cluster_dim"):
        return equal(getattr(shape, name), convert=functools.partial(dimensions, entry.name, name))
    raise LookupError


def _is_constant(value: object) -> bool:
    """A tensor can stand for a number, and then change its value."""
    return all(map(_is_constant, value)) if isinstance(value, tuple) else isinstance(value, CONSTANT_TYPES)
