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
    """All of a C-contiguous array but its address."""

    backend: Backend
    shape: tuple[int, ...]
    dtype: DType
    nbytes: int
    kind: str  # Arrays that agree in this suit the same parameters. A string remembers its hash.


class DeviceArray:
    """A C-contiguous array. It keeps its memory alive."""

    __slots__ = ("__weakref__", "layout", "memory", "misalignment", "pointer")

    def __init__(self, backend: Backend, memory: Memory, shape: tuple[int, ...], dtype: DType) -> None:
        self.layout, self.memory, self.pointer = layout_of(backend, shape, dtype), memory, memory.address
        self.misalignment = self.pointer % ALIGNMENT_BYTES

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


def layout_of(backend: Backend, shape: tuple[int, ...], dtype: DType) -> ArrayLayout:
    fields = backend, shape, dtype, math.prod(shape) * dtype.itemsize, _kind(backend, dtype, len(shape))
    return tuple.__new__(ArrayLayout, fields)  # The class's own constructor would take as long as all the rest.


def checked_layout(backend: Backend, shape: Any, dtype: Any) -> ArrayLayout:
    """Takes a shape and a type as users write them."""
    try:
        element, element_shape = _element_type(dtype)
    except TypeError:  # A list of fields cannot be a key.
        element, element_shape = _element_type.__wrapped__(dtype)
    try:
        sizes = (shape,) if type(shape) is int else tuple(map(operator.index, shape if np.iterable(shape) else [shape]))
    except TypeError:
        raise ArgumentError(f"a shape is a whole number or a tuple of them, but got {shape!r}") from None
    if sizes and min(sizes) < 0:
        raise ArgumentError(f"a shape cannot be negative, but got {shape!r}")
    return layout_of(backend, sizes + element_shape, element)


known_layout = functools.lru_cache(maxsize=1024, typed=True)(checked_layout)


@functools.lru_cache(maxsize=256, typed=True)
def _element_type(dtype: Any) -> tuple[DType, tuple[int, ...]]:
    """Also returns the axes that the type adds to a shape, as `(np.float32, 3)` does."""
    try:
        element = np.dtype(dtypes.from_torch(dtype))
    except (TypeError, ValueError):
        raise ArgumentError(f"{dtype!r} is not a NumPy type\n  Use one such as np.float32.") from None
    if dtype is None or element.hasobject or not element.itemsize or element.base.kind == "U":
        raise ArgumentError(f"a device cannot hold {dtype} elements\n  Use a type such as np.float32.")
    return dtypes.native(element.base), element.shape


@functools.lru_cache(maxsize=256)
def _kind(backend: Backend, dtype: DType, rank: int) -> str:
    return f"{id(backend)} {dtype.str} {dtype.type.__name__} {dtype.fields} {rank}"
