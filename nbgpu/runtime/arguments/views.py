"""Describes an array to a parameter that takes its shape too: a `gpu::Tensor`, a `span` or an `mdspan`."""

import functools
import math
import struct
import types
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from nbgpu.compiler.cpp_types import ArrayView
from nbgpu.compiler.views import POINTER_BYTES
from nbgpu.dtypes import Array, DType
from nbgpu.runtime.arguments.elements import device_dtype
from nbgpu.runtime.host_arrays import array_at, bool_fields
from nbgpu.runtime.interop.extractors import Bounds, StridedExtractor
from nbgpu.runtime.scalars import Mismatch
from nbgpu.runtime.strides import Sizes, c_strides, is_dense, reach
from nbgpu.wording import counted

# A host array goes to the device with its gaps, and so keeps its strides, unless that would cost far more than it.
MOST_GAP_FACTOR, FREE_GAP_BYTES = 4, 1 << 20
MOST_SHAPES = 1024
TO_CONTIGUOUS = "Pass a contiguous copy, or take a `gpu::Tensor` or an mdspan with `layout_stride`."


class HostForm(NamedTuple):
    """How a host array goes to the device."""

    array: Array  # Whose elements are copied, in C order.
    start: int  # Which of those the pointer is to.
    strides: Sizes | None  # That the original's axes then have. None is C order.


def packed_axes(view: ArrayView, element_bytes: int, shape: Sizes, strides: Sizes | None) -> bytes:
    """Returns what follows the parameter's pointer. Strides count the array's elements, and None is C order."""
    shape, strides = _in_view_elements(view, element_bytes, shape, strides or c_strides(shape))
    has_fixed_extents = view.extents.count(None) < len(shape)
    if has_fixed_extents and any(fixed not in (None, size) for fixed, size in zip(view.extents, shape)):
        wanted = ", ".join("any" if size is None else str(size) for size in view.extents)
        if view.layout == "flat":
            raise Mismatch(f"needs {wanted} elements, but got {shape[0]}")
        raise Mismatch(f"needs shape ({wanted}), but got {shape}")
    if view.layout == "right" and not is_dense(shape, strides):
        raise Mismatch("needs a C-contiguous array, but got another order, or gaps", TO_CONTIGUOUS)
    if view.layout == "left" and not is_dense(shape[::-1], strides[::-1]):
        raise Mismatch("needs an array in Fortran's order, with no gaps", "Take an mdspan with `layout_stride`.")
    numbers = [size for fixed, size in zip(view.extents, shape) if fixed is None] if has_fixed_extents else [*shape]
    numbers += strides if view.layout == "stride" else ()
    packed = struct.pack(f"<{len(numbers)}q", *numbers)
    if view.index.itemsize < 8:
        _require_reach(view.index, shape, strides, numbers)
        packed = np.frombuffer(packed, np.int64).astype(view.index).tobytes()
    return packed.ljust(view.size_bytes - POINTER_BYTES, b"\0")


def unpacked_axes(view: ArrayView, packed: bytes) -> tuple[tuple[int, int], ...]:
    """Returns each axis's size and stride, from bytes that start with the parameter."""
    count = view.extents.count(None) + len(view.extents) * (view.layout == "stride")
    numbers = iter(np.frombuffer(packed, f"i{view.index.itemsize}", count, POINTER_BYTES).tolist())
    shape = tuple(next(numbers) if fixed is None else fixed for fixed in view.extents)
    strides = {"stride": tuple(numbers), "left": c_strides(shape[::-1])[::-1]}.get(view.layout, c_strides(shape))
    return tuple(zip(shape, strides))


def host_form(view: ArrayView, array: Array, dtype: DType) -> HostForm:
    """`dtype` is what the elements are on the device."""
    rank = len(view.extents)
    if view.layout == "left" and array.ndim >= rank:
        order = (*reversed(range(rank)), *range(rank, array.ndim))  # It is its own inverse.
        turned = array.transpose(order)
        return HostForm(turned, 0, tuple(c_strides(turned.shape)[axis] for axis in order))
    may_keep = view.layout == "stride" and not array.flags.c_contiguous and array.dtype == dtype
    if kept := may_keep and _kept_strides(view, dtype, array.shape, array.strides):
        strides, start, count = kept
        address = array.ctypes.data - start * dtype.itemsize
        return HostForm(array_at(address, (count,), dtype, None, array, not array.flags.writeable), start, strides)
    return HostForm(array, 0, None)


class _Extractors(dict[type, Callable[[Any], Any]]):
    """A table of extractors by array type, each made when its type is first seen."""

    def __init__(self, make: Callable[[type], Callable[[Any], Any]]) -> None:
        self._make = make

    def __missing__(self, kind: type) -> Callable[[Any], Any]:
        return self.setdefault(kind, self._make(kind))


def view_extractors(view: ArrayView, strided: Mapping[type, StridedExtractor]) -> Mapping[type, Callable[[Any], Any]]:
    """Returns extractors that also give the packed axes."""

    @functools.lru_cache(maxsize=MOST_SHAPES)
    def facts(element_bytes: int, shape: Sizes, strides: Sizes | None) -> tuple[int, bytes]:
        start, count = reach(shape, strides) if strides else (0, math.prod(shape))
        size_bytes = (count - start) * element_bytes
        axes = packed_axes(view, element_bytes, shape, strides)
        return Bounds.of(size_bytes, start * element_bytes) if start else size_bytes, axes

    def extractor(describe: StridedExtractor) -> Callable[[Any], Any]:
        def extract(array: Any) -> tuple[object, int, int, bytes]:
            kind, address, element_bytes, shape, strides = describe(array)
            size, axes = facts(element_bytes, shape, strides)
            return kind if type(size) is int else (kind, Bounds), address, size, axes

        return extract

    def extract_host(array: Array) -> tuple[object, int, int, bytes]:
        dtype, flags = array.dtype, array.flags
        is_as_given = flags.c_contiguous and view.layout != "left"
        size, axes = facts(dtype.itemsize, array.shape, None if is_as_given else host_form(view, array, dtype).strides)
        return (dtype, flags.c_contiguous, flags.writeable, type(size)), 0, size, axes

    empty = (None, 0, 0, bytes(view.size_bytes - POINTER_BYTES))
    own: dict[type, Callable[[Any], Any]] = {np.ndarray: extract_host, types.NoneType: lambda _: empty}
    return _Extractors(lambda kind: own.get(kind) or extractor(strided[kind]))


def element_dtype(view: ArrayView, dtype: DType, *, on_device: bool) -> DType:
    return device_dtype(view.pointer.target, dtype, 0, on_device=on_device)


@functools.lru_cache(maxsize=MOST_SHAPES)
def _kept_strides(view: ArrayView, dtype: DType, shape: Sizes, strides_bytes: Sizes) -> tuple[Sizes, int, int] | None:
    """Returns the strides and their `reach`, if the array can go to the device as it lies."""
    if any(step % dtype.itemsize for step in strides_bytes):
        return None
    strides = tuple(step // dtype.itemsize for step in strides_bytes)
    (start, count), size = reach(shape, strides), math.prod(shape)
    if count * dtype.itemsize > MOST_GAP_FACTOR * size * dtype.itemsize + FREE_GAP_BYTES:
        return None
    if bool_fields(dtype) and count > size:  # Each `bool` is made 0 or 1, but the gaps may hold other fields.
        return None
    try:
        packed_axes(view, dtype.itemsize, shape, strides)
    except Mismatch:
        return None
    return strides, start, count


def _require_reach(index: DType, shape: Sizes, strides: Sizes, numbers: list[int]) -> None:
    """For indices that are narrower than an address."""
    start, count = reach(shape, strides)
    if max(count, *map(abs, numbers), 0) >> 8 * index.itemsize - (index.kind == "i"):
        problem = f"has {index} indices, which cannot reach across an array of shape {shape}"
        raise Mismatch(problem, "Make its index type `long long`.")
    if index.kind == "u" and start:
        raise Mismatch("has unsigned indices, but the array has a negative stride", "Make its index type `int`.")


def _in_view_elements(view: ArrayView, element_bytes: int, shape: Sizes, strides: Sizes) -> tuple[Sizes, Sizes]:
    """An element such as `float4` takes up the array's last axis. A span takes all the axes as one."""
    target, rank = view.pointer.target, len(view.extents)
    assert target is not None
    if view.layout == "flat":
        count, rest = divmod(math.prod(shape) * element_bytes, target.size_bytes)
        if rest:
            raise Mismatch(f"needs a whole number of {target.name} elements, but got shape {shape}")
        if not is_dense(shape, strides):
            raise Mismatch("needs a contiguous array, but got a strided one", TO_CONTIGUOUS)
        return (count,), (1,)
    if target.size_bytes == element_bytes and len(shape) == rank:
        return shape, strides
    width, rest = divmod(target.size_bytes, element_bytes)
    if rest or not width:
        raise Mismatch(f"needs elements of {target.size_bytes} bytes, but got ones of {element_bytes}")
    if width > 1 and (len(shape) != rank + 1 or shape[-1] != width):
        problem = f"needs an array of {rank + 1} dimensions, whose last has the {width} parts of a {target.name}"
        raise Mismatch(f"{problem}, but got shape {shape}")
    if width == 1:
        raise Mismatch(f"needs an array of {counted(rank, 'dimension')}, but got shape {shape}")
    if strides[-1] != 1 or any(step % width and size > 1 for size, step in zip(shape, strides[:-1])):
        raise Mismatch(
            f"needs whole {target.name} elements, but the array's strides split them", "Pass a contiguous copy."
        )
    return shape[:rank], tuple(step // width for step in strides[:rank])
