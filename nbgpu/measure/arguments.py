"""Private copies of a launch's arguments."""

import contextlib
import types
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from numpy.lib.array_utils import byte_bounds

from nbgpu.backend import Backend
from nbgpu.dtypes import Array, DType, as_bytes
from nbgpu.runtime.arguments.arena import SLOT_BYTES
from nbgpu.runtime.arguments.device_copies import Span, overlapping, span_of
from nbgpu.runtime.arguments.packing import HOST_MEMORY
from nbgpu.runtime.buffer import DeviceBuffer
from nbgpu.runtime.device_array import DeviceArray, StridedArray
from nbgpu.runtime.interop import frameworks
from nbgpu.runtime.pointer import ArrayPointer
from nbgpu.runtime.scalars import Mismatch
from nbgpu.runtime.tensor_map import TensorMap, moved


def map_leaves(change: Callable[[Any], Any], value: Any) -> Any:
    """Applies `change` to a value, or to all that it holds if it is a dict, a tuple, a list or a tensor map."""
    if isinstance(value, Mapping):
        return {name: map_leaves(change, item) for name, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)(map_leaves(change, item) for item in value)
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(map_leaves(change, item) for item in value)
    if isinstance(value, TensorMap):
        return moved(value, change(value.array))
    return change(value)


def leaves_of(value: Any) -> list[Any]:
    """Returns all that `map_leaves` would change."""
    leaves: list[Any] = []
    map_leaves(leaves.append, value)
    return leaves


def array_of(value: Any) -> Array | DeviceArray | None:
    """Returns any library's array as one of ours, over the same memory. What a launch would refuse gives None.

    A strided array on a device comes as its flat span.
    """
    value = value.array if isinstance(value, TensorMap | ArrayPointer) else value
    value = value.span if isinstance(value, StridedArray) else value
    with contextlib.suppress(Mismatch):
        value = loan.array if (loan := frameworks.borrow(value, strided=True)) else value
    if isinstance(value, DeviceArray):
        return value
    if isinstance(value, bytes) or not isinstance(value, HOST_MEMORY):
        return None
    array = np.asarray(value if isinstance(value, np.ndarray) else memoryview(value))
    return None if array.dtype.hasobject else array


def download(array: DeviceArray) -> Array:
    array.backend.synchronize()  # Its owner may have work queued on it.
    return DeviceBuffer(array.backend, array.memory, array.shape, array.dtype).to_numpy()


@dataclass(eq=False)
class _Place:
    """Where an array lies in one of a snapshot's blocks."""

    shape: tuple[int, ...]
    dtype: DType
    strides: tuple[int, ...] | None  # None for an array on a device.
    is_writable: bool
    block: int = 0
    offset: int = 0


class Snapshot:
    """Values as they are now, held on the host. It pickles, and its copies overlap and align as the originals do."""

    def __init__(self, values: Any) -> None:
        found: list[tuple[_Place, Array | DeviceArray]] = []

        def note(value: Any) -> Any:
            if (array := array_of(value)) is None:
                return value
            if isinstance(array, DeviceArray):
                found.append((_Place(array.shape, array.dtype, None, True), array))
            else:
                found.append((_Place(array.shape, array.dtype, array.strides, array.flags.writeable), array))
            loan = frameworks.borrow(value, strided=True)
            return loan.strided._replace(span=cast(Any, found[-1][0])) if loan and loan.strided else found[-1][0]

        self._values = map_leaves(note, values)
        self._blocks: list[Array] = []
        for members, start, end in overlapping(found, lambda item: _span(item[1])):
            self._add_block(members, start, end)

    def copies(self, backend: Backend) -> Any:
        """Returns the values with new arrays: NumPy's for those that were on the host, and buffers for the rest."""
        blocks: dict[int, Any] = {}

        def rebuild(place: Any) -> Any:
            if not isinstance(place, _Place):
                return place
            content = self._blocks[place.block]
            if place.strides is not None:
                if place.block not in blocks:
                    blocks[place.block] = content.copy()
                array = np.ndarray(place.shape, place.dtype, blocks[place.block], place.offset, place.strides)
                array.flags.writeable = place.is_writable
                return array
            if place.block not in blocks:
                blocks[place.block] = backend.allocate(content.size)
                backend.upload(blocks[place.block], content)
            memory = blocks[place.block].view(place.offset, int(np.prod(place.shape)) * place.dtype.itemsize)
            return DeviceBuffer(backend, memory, place.shape, place.dtype)

        return map_leaves(rebuild, self._values)

    def _add_block(self, members: list[tuple[_Place, Array | DeviceArray]], start: int, end: int) -> None:
        if isinstance(first := members[0][1], DeviceArray):  # On a simulator, a position is not the address.
            start = first.memory.position - first.memory.address % SLOT_BYTES
        block = np.zeros(end - start, np.uint8)
        for place, array in members:
            _, low, high = _span(array)
            if isinstance(array, DeviceArray):
                place.offset, content = low - start, as_bytes(download(array))
            else:
                interface = {"data": (low, True), "shape": (high - low,), "typestr": "|u1", "version": 3}
                place.offset = array.ctypes.data - start
                content = np.asarray(types.SimpleNamespace(__array_interface__=interface))
            place.block, block[low - start : high - start] = len(self._blocks), content
        self._blocks.append(block)


def _span(array: Array | DeviceArray) -> Span:
    if isinstance(array, DeviceArray):
        return span_of(array)
    return ("", *byte_bounds(array)) if array.size else ("", array.ctypes.data, array.ctypes.data)
