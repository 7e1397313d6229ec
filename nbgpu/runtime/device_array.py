"""Typed memory on a device, whoever owns it."""

import functools
import math
import operator
from typing import Any, NamedTuple

import numpy as np

from nbgpu import dtypes
from nbgpu.backend import ALIGNMENT_BYTES, Backend, Memory
from nbgpu.dtypes import DType
from nbgpu.errors import ArgumentError


class ArrayLayout(NamedTuple):
    """All of a C-contiguous array but its address. The keys are strings because a string remembers its hash."""

    backend: Backend
    shape: tuple[int, ...]
    dtype: DType
    nbytes: int
    kind: str  # Arrays that agree in this suit the same parameters.
    cache_key: str  # The same with the shape, for an aligned address.


class DeviceArray:
    """A C-contiguous array. It keeps its memory alive."""

    __slots__ = ("__weakref__", "cache_key", "layout", "memory", "pointer")

    def __init__(self, backend: Backend, memory: Memory, shape: tuple[int, ...], dtype: DType) -> None:
        self.layout = layout = layout_of(backend, shape, dtype)
        self.memory, self.pointer = memory, memory.address
        misalignment = self.pointer % ALIGNMENT_BYTES
        self.cache_key = f"{layout.cache_key}+{misalignment}" if misalignment else layout.cache_key

    @property
    def backend(self) -> Backend:
        return self.layout.backend

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.shape

    @property
    def dtype(self) -> DType:
        return self.layout.dtype

    @property
    def ndim(self) -> int:
        return len(self.layout.shape)

    @property
    def size(self) -> int:
        return math.prod(self.layout.shape)

    @property
    def nbytes(self) -> int:
        return self.layout.nbytes

    @property
    def address(self) -> int:
        """The device address, for building tables of pointers. It is valid while this buffer lives."""
        return self.pointer


class StridedArray(NamedTuple):
    """An array on a device that is not C-contiguous. All its numbers count elements."""

    span: DeviceArray  # Flat, from the lowest element to the highest.
    start: int  # Where the element whose indices are all zero lies in that.
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def dtype(self) -> DType:
        return self.span.dtype


@functools.lru_cache(maxsize=1024)
def layout_of(backend: Backend, shape: tuple[int, ...], dtype: DType) -> ArrayLayout:
    kind, size_bytes = _kind(backend, dtype, len(shape)), math.prod(shape) * dtype.itemsize
    return ArrayLayout(backend, shape, dtype, size_bytes, kind, f"{kind} {shape}")


def checked_layout(backend: Backend, shape: Any, dtype: Any) -> ArrayLayout:
    """Takes a shape and a type as users write them."""
    try:
        element = np.dtype(dtypes.from_torch(dtype))
    except (TypeError, ValueError):
        raise ArgumentError(f"{dtype!r} is not a NumPy type\n  Use one such as np.float32.") from None
    try:
        sizes = tuple(map(operator.index, shape if np.iterable(shape) else [shape])) + element.shape
    except TypeError:
        raise ArgumentError(f"a shape is a whole number or a tuple of them, but got {shape!r}") from None
    if min(sizes, default=0) < 0:
        raise ArgumentError(f"a shape cannot be negative, but got {shape!r}")
    if dtype is None or element.hasobject or not element.itemsize or element.base.kind == "U":
        raise ArgumentError(f"a device cannot hold {dtype} elements\n  Use a type such as np.float32.")
    return layout_of(backend, sizes, dtypes.native(element.base))


known_layout = functools.lru_cache(maxsize=1024, typed=True)(checked_layout)


@functools.lru_cache(maxsize=256)
def _kind(backend: Backend, dtype: DType, rank: int) -> str:
    return f"{id(backend)} {dtype.str} {dtype.type.__name__} {dtype.fields} {rank}"
