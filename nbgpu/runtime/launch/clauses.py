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
from nbgpu.runtime.launch.shape import ANY_SIZE, DimLimits, dimensions, has_axes, shape_limits
from nbgpu.runtime.scalars import integer_range, scalar_bytes, to_integer

ADDRESSES = integer_range(64, is_signed=False)
NUMPY_INTEGERS = frozenset(np.dtype(code).type for code in np.typecodes["AllInteger"])
REALS = frozenset({bool, int, float, np.float16, np.float32, np.float64, *NUMPY_INTEGERS})
CONSTANT_TYPES = (str, int, float, types.NoneType, np.generic)
SHAPE_OFFSETS = {"grid_dim": 0, "block_dim": 12, "shared_mem_bytes": 24}  # Within the back end's `SHAPE_FORMAT`.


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
    """The grid, the block and the shared memory may differ from this launch's. The rest may not."""
    plan = launch.plan()
    if name in SHAPE_OFFSETS and value is not None:
        target = address_of(plan.record) + plan.shape_offset + SHAPE_OFFSETS[name]
        limits = getattr(shape_limits(launch.entry, launch.backend.info, launch.shape), name)
        return _size_clause(target, limits, value) if type(limits) is range else _dim_clause(target, limits, value)
    if _is_constant(value) or isinstance(value, OwnStream):
        return equal(value, required=type(value))
    if name == "stream":
        handle = functools.partial(handle_of, backend=launch.backend)
        return equal(launch.route.stream, required=type(value), convert=handle)
    if name == "cluster_dim":
        return equal(launch.shape.cluster_dim, convert=functools.partial(dimensions, launch.entry.name, name))
    raise LookupError


def _size_clause(target: int, allowed: range, value: Any) -> Clause:
    given = type(value)
    whole = operator.index if given in NUMPY_INTEGERS else functools.partial(to_integer, allowed=ANY_SIZE)
    return integer(target, 4, allowed, required=given, convert=None if given is int else whole)


def _dim_clause(target: int, limits: DimLimits, value: Any) -> Clause:
    if not has_axes(value):
        first = limits.axes[0]
        return _size_clause(target, range(first.start, min(first.stop, limits.most + 1), first.step), value)
    axes = [
        _size_clause(target + 4 * axis, allowed, size)._replace(place=axis)
        for axis, (allowed, size) in enumerate(zip(limits.axes, value))
    ]
    children = [*axes, Clause(Handling.LIMIT_PRODUCT, target, limits.most)]
    convert = None if isinstance(value, tuple) else tuple
    return Clause(Handling.COUNT, size=len(axes), required=type(value), convert=convert, children=children)


def _is_constant(value: object) -> bool:
    """A tensor can stand for a number, and then change its value."""
    return all(map(_is_constant, value)) if isinstance(value, tuple) else isinstance(value, CONSTANT_TYPES)
