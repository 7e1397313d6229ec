"""An array in a device's memory, as users hold it."""

import contextlib
import functools
import math
import operator
from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np

from nbgpu import dtypes
from nbgpu.backend import DEFAULT_STREAM
from nbgpu.dtypes import DLPACK_CPU, Array
from nbgpu.errors import ArgumentError, entry_point
from nbgpu.runtime import copies
from nbgpu.runtime.device_array import ArrayLayout, DeviceArray
from nbgpu.runtime.host_arrays import device_form
from nbgpu.runtime.interop import dlpack, extractors
from nbgpu.runtime.interop.stream_order import LEGACY_STREAM, mapping, refuse_in_capture
from nbgpu.runtime.strides import c_strides

EVERYTHING = slice(None)
UNORDERED = -1  # A DLPack consumer that takes care of the order itself.


class DeviceBuffer(DeviceArray):
    """A C-contiguous array on a device. Make one with `to_device` or `enqueue_create_buffer`."""

    __slots__ = ()

    @entry_point
    def to_numpy(self) -> Array:
        """Waits for queued work, and returns a copy of the contents."""
        backend, shape, dtype, size_bytes, _ = self.layout
        refuse_in_capture(backend, "reading a buffer")
        array = np.empty(shape, dtype)
        backend.download(np.ndarray(size_bytes, np.uint8, array), self.memory)
        return array

    @contextlib.contextmanager
    def map_to_host(self) -> Iterator[Array]:
        """Gives the contents as a NumPy array, and copies its changes back when the `with` block ends without an error.

        A launch or a copy inside the block sees the changes so far, and the array then shows its results.
        """
        array = self.to_numpy()
        raw = np.dtype(f"V{self.dtype.itemsize}")  # To compare bits, since NaN equals nothing.
        elements = array.reshape(-1).view(raw)
        seen = elements.copy()

        def merge() -> None:
            on_device = self.to_numpy().reshape(-1).view(raw)
            if not np.array_equal(dtypes.as_bytes(on_device), dtypes.as_bytes(seen)):
                np.copyto(elements, on_device, where=elements == seen)
            seen[...] = device_form(elements.view(self.dtype), self.dtype).view(raw)
            self.backend.upload(self.memory, dtypes.as_bytes(seen))

        with mapping(self.backend, merge):
            yield array
        merge()

    @entry_point
    def reshape(self, *shape: Any) -> "DeviceBuffer":
        """Returns a view with another shape."""
        try:
            new_shape = _dummy_array(self.shape).reshape(*shape).shape
        except (TypeError, ValueError) as error:
            raise ArgumentError(str(error)) from None
        return DeviceBuffer(self.backend, self.memory, new_shape, self.dtype)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a DeviceBuffer cannot become a NumPy array without a copy")
        return np.asarray(self.to_numpy(), dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        """The simulator's buffers are the CPU's."""
        return self.backend.dlpack_device

    def __dlpack__(
        self, *, stream: int | None = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        backend = self.backend
        if not dlpack.can_describe(self.dtype):
            raise BufferError(f"DLPack cannot describe {self.dtype} elements")
        if dl_device is not None and tuple(dl_device) != backend.dlpack_device:
            if copy is False or dl_device[0] != DLPACK_CPU:
                raise BufferError(f"this buffer is on {backend.spec}")
            array = self.to_numpy()
            description = dlpack.ExchangedArray(array.ctypes.data, self.shape, self.dtype, None, is_copy=True)
            return dlpack.make(array, description, (DLPACK_CPU, 0), max_version)
        memory = backend.allocate(self.nbytes) if copy else self.memory
        if copy:
            backend.copy(memory, self.memory)
        if stream not in (None, UNORDERED, DEFAULT_STREAM, LEGACY_STREAM) and not backend.is_capturing(stream):
            backend.order(stream, DEFAULT_STREAM)
        description = dlpack.ExchangedArray(backend.lend(memory), self.shape, self.dtype, None, is_copy=bool(copy))
        return dlpack.make(memory, description, backend.dlpack_device, max_version)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self.backend.dlpack_device[0] == DLPACK_CPU:
            raise AttributeError("a simulated buffer is not on a GPU: use DLPack")
        self.backend.synchronize(DEFAULT_STREAM)  # PyTorch and JAX would ignore a stream.
        data = (self.backend.lend(self.memory) if self.size else 0, False)
        return {
            "shape": self.shape,
            "typestr": self.dtype.str,
            "descr": self.dtype.descr,
            "data": data,
            "strides": None,
            "version": 3,
        }

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a buffer with no dimensions has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self))) if self.ndim > 1 else iter(self.to_numpy())

    @entry_point
    def __getitem__(self, index: Any) -> Any:
        """Returns a view of a contiguous slice, or the value of a single element."""
        view = self._view(index)
        return view if view.layout.shape else view.to_numpy()[()]

    @entry_point
    def __setitem__(self, index: Any, value: Any) -> None:
        (copies.fill if np.isscalar(value) else copies.copy)(self._view(index), value)

    def __repr__(self) -> str:
        return f"DeviceBuffer(shape={self.shape}, dtype={self.dtype}, device={self.backend.spec!r})"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a DeviceBuffer cannot be pickled or copied this way; use `to_numpy()` or `to_device(buffer)`")

    def _view(self, index: Any) -> "DeviceBuffer":
        backend, shape, dtype, _, _ = self.layout
        try:
            first, part = _select(shape, index)
        except (TypeError, ValueError):
            raise ArgumentError(
                "a buffer is indexed by whole numbers and slices\n  Use `to_numpy()` for more."
            ) from None
        size_bytes = math.prod(part) * dtype.itemsize
        memory = self.memory.view(first * dtype.itemsize if size_bytes else 0, size_bytes)
        return DeviceBuffer(backend, memory, part, dtype)


extractors.add_own(DeviceBuffer)
extractors.add_own(DeviceArray)


def create(layout: ArrayLayout) -> DeviceBuffer:
    """Allocates a buffer. New memory is aligned, so this skips what the constructor would work out."""
    buffer = object.__new__(DeviceBuffer)
    buffer.memory = memory = layout.backend.allocate(layout.nbytes)
    buffer.layout, buffer.pointer, buffer.misalignment = layout, memory.address, 0
    return buffer


@functools.lru_cache(maxsize=256)
def _dummy_array(shape: tuple[int, ...]) -> Array:
    """Returns an array of that shape with one byte per element, for NumPy to work out views on. Never read it."""
    return np.lib.stride_tricks.as_strided(np.empty(1, np.uint8), shape, c_strides(shape))


def _select(shape: tuple[int, ...], index: Any) -> tuple[int, tuple[int, ...]]:
    """Returns a view's first element and its shape."""
    if type(index) is slice and index.step is None and len(shape) == 1:
        start, stop, _ = index.indices(shape[0])
        return start, (stop - start if stop > start else 0,)
    parts = index if isinstance(index, tuple) else (index,)
    if 0 < len(parts) <= len(shape) and (rows := _select_rows(shape, parts)):
        return rows
    whole = _dummy_array(shape)
    basic = [part if isinstance(part, slice | None) or part is ... else operator.index(part) for part in parts]
    part = whole[*basic] if ... in basic else whole[*basic, ...]
    if not part.flags.c_contiguous:
        raise ArgumentError("that slice is not contiguous, so it cannot be a view\n  Slice `to_numpy()` instead.")
    return part.ctypes.data - whole.ctypes.data, part.shape


def _select_rows(shape: tuple[int, ...], parts: tuple[Any, ...]) -> tuple[int, tuple[int, ...]] | None:
    """Takes whole numbers and then a range, as in `x[2, 4:8, :]`. NumPy would take longer than a launch does."""
    first = 0
    while parts:
        part, parts, size, shape = parts[0], parts[1:], shape[0], shape[1:]
        if type(part) is slice and part.step is None and (not parts or parts.count(EVERYTHING) == len(parts)):
            start, stop, _ = part.indices(size)
            return (first * size + start) * math.prod(shape), (stop - start if stop > start else 0, *shape)
        if not (isinstance(part, (int, np.integer)) and -size <= part < size):
            return None
        first = first * size + int(part) % size
    return first * math.prod(shape), shape
