"""A pointer into the middle of an array."""

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from nbgpu.errors import ArgumentError, entry_point
from nbgpu.runtime.interop.extractors import Bounds, Extractor
from nbgpu.runtime.strides import c_strides
from nbgpu.wording import describe


class ArrayPointer(NamedTuple):
    """What `pointer` returns."""

    array: Any
    offset: int

    @property
    def dtype(self) -> Any:
        return self.array.dtype


@entry_point
def pointer(array: Any, offset: Any) -> ArrayPointer:
    """Returns an argument that points at element `offset`, and has the bounds of the whole array.

    A kernel may then index backward from it, as into a halo. `offset` counts in C order, or is an index for each axis.
    """
    if not (hasattr(array, "shape") and hasattr(array, "dtype")):
        raise ArgumentError(f"pointer needs an array or a DeviceBuffer, but got {describe(array)}")
    shape = tuple(array.shape)
    try:
        indices = tuple(map(operator.index, offset)) if isinstance(offset, tuple | list) else None
        flat = operator.index(offset) if indices is None else sum(map(operator.mul, indices, c_strides(shape)))
    except TypeError:
        raise ArgumentError(f"pointer needs a whole number for its offset, but got {describe(offset)}") from None
    if indices is not None and (len(indices) != len(shape) or not all(0 <= i < n for i, n in zip(indices, shape))):
        raise ArgumentError(f"pointer: an array of shape {shape} has no element {indices}")
    if not 0 <= flat <= math.prod(shape):
        raise ArgumentError(
            f"pointer: the offset must be from 0 to the array's size, {math.prod(shape)}, but is {flat}"
        )
    return ArrayPointer(array, flat)


def pointer_extractor(arrays: Mapping[type, Extractor]) -> Callable[[ArrayPointer], tuple[object, int, int]]:
    def extract(value: ArrayPointer) -> tuple[object, int, int]:
        array, offset = value
        kind, address, size_bytes = arrays[type(array)](array)
        before_bytes = offset * array.dtype.itemsize
        if before_bytes > size_bytes:
            raise LookupError
        address = 0 if type(array) is np.ndarray else address + before_bytes  # A host array has no address yet.
        return (kind, Bounds), address, Bounds.of(size_bytes - before_bytes, before_bytes)

    return extract
