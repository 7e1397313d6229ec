"""An array in a device's memory."""

import contextlib
import math
import operator
from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np

from nbgpu import dtypes
from nbgpu.backend import Backend, Memory
from nbgpu.compiler.cpp_types import KNOWN, Scalar
from nbgpu.dtypes import Array, DType
from nbgpu.errors import ArgumentError, entry_point
from nbgpu.runtime.scalars import Mismatch, describe, scalar_bytes


class DeviceBuffer:
    """A C-contiguous array on a device. Make one with `to_device` or `enqueue_create_buffer`."""

    __slots__ = ("__weakref__", "_backend", "_dtype", "_likeness", "_memory", "_packed_address", "_shape")

    def __init__(self, backend: Backend, memory: Memory, shape: tuple[int, ...], dtype: DType) -> None:
        self._backend, self._memory, self._shape, self._dtype = backend, memory, shape, dtype
        self._packed_address = memory.address.to_bytes(8, "little")
        # Buffers that agree in this pass the same checks. It is a string because a string remembers its hash.
        self._likeness = f"{backend.spec} {dtype.str} {dtype.type.__name__} {dtype.fields} {memory.size_bytes}"

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def dtype(self) -> DType:
        return self._dtype

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def size(self) -> int:
        return math.prod(self._shape)

    @property
    def nbytes(self) -> int:
        return self._memory.size_bytes

    @property
    def address(self) -> int:
        """The device address, for building tables of pointers. It is valid while this buffer lives."""
        return self._memory.address

    @entry_point
    def to_numpy(self) -> Array:
        """Waits for queued work, and returns a copy of the contents."""
        array = np.empty(self._shape, self._dtype)
        self._backend.download(dtypes.as_bytes(array), self._memory)
        return array

    @contextlib.contextmanager
    def map_to_host(self) -> Iterator[Array]:
        """Gives the contents as a NumPy array, and copies them back when the `with` block ends without an error."""
        array = self.to_numpy()
        yield array
        copy(self, array)

    @entry_point
    def reshape(self, *shape: Any) -> "DeviceBuffer":
        """Returns a view with another shape."""
        try:
            new_shape = self._outline().reshape(*shape).shape
        except (TypeError, ValueError) as error:
            raise ArgumentError(str(error)) from None
        return DeviceBuffer(self._backend, self._memory, new_shape, self._dtype)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a DeviceBuffer cannot become a NumPy array without a copy")
        return np.asarray(self.to_numpy(), dtype)

    def __len__(self) -> int:
        if not self._shape:
            raise TypeError("a buffer with no dimensions has no length")
        return self._shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self))) if self.ndim > 1 else iter(self.to_numpy())

    @entry_point
    def __getitem__(self, index: Any) -> Any:
        """Returns a view of a contiguous slice, or the value of a single element."""
        view = self._view(index)
        return view if view.ndim else view.to_numpy()[()]

    @entry_point
    def __setitem__(self, index: Any, value: Any) -> None:
        (fill if np.isscalar(value) else copy)(self._view(index), value)

    def __repr__(self) -> str:
        return f"DeviceBuffer(shape={self._shape}, dtype={self._dtype}, device={self._backend.spec!r})"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a DeviceBuffer cannot be pickled or copied this way; use `to_numpy()` or `to_device(buffer)`")

    def _outline(self) -> Array:
        """Returns an array of our shape with one byte per element, for NumPy to work out slices on. Never read it."""
        strides = [math.prod(self._shape[axis + 1 :]) for axis in range(self.ndim)]
        return np.lib.stride_tricks.as_strided(np.empty(1, np.uint8), self._shape, strides)

    def _view(self, index: Any) -> "DeviceBuffer":
        whole = self._outline()
        parts = index if isinstance(index, tuple) else (index,)
        try:
            basic = [part if isinstance(part, slice | None) or part is ... else operator.index(part) for part in parts]
            part = whole[*basic] if ... in basic else whole[*basic, ...]
        except (TypeError, ValueError):
            raise ArgumentError(
                "a buffer is indexed by whole numbers and slices\n  Use `to_numpy()` for more."
            ) from None
        if not part.flags.c_contiguous:
            raise ArgumentError("that slice is not contiguous, so it cannot be a view\n  Slice `to_numpy()` instead.")
        first = part.ctypes.data - whole.ctypes.data if part.size else 0
        memory = self._memory.view(first * self._dtype.itemsize, part.size * self._dtype.itemsize)
        return DeviceBuffer(self._backend, memory, part.shape, self._dtype)


def create(backend: Backend, shape: Any, dtype: Any) -> DeviceBuffer:
    try:
        element = np.dtype(dtype)
    except (TypeError, ValueError):
        raise ArgumentError(f"{dtype!r} is not a NumPy type\n  Use one such as np.float32.") from None
    try:
        sizes = tuple(map(operator.index, shape if np.iterable(shape) else [shape])) + element.shape
    except TypeError:
        raise ArgumentError(f"a shape is a whole number or a tuple of them, but got {shape!r}") from None
    if any(size < 0 for size in sizes):
        raise ArgumentError(f"a shape cannot be negative, but got {shape!r}")
    if dtype is None or element.hasobject or not element.itemsize or element.base.kind == "U":
        raise ArgumentError(f"a device cannot hold {dtype} elements\n  Use a type such as np.float32.")
    element = dtypes.native(element.base)
    return DeviceBuffer(backend, backend.allocate(math.prod(sizes) * element.itemsize), sizes, element)


def host_array(values: Any) -> Array:
    try:
        return np.asarray(values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ArgumentError(f"cannot make an array of {describe(values)}: {error}") from None


def copy(destination: Any, source: Any) -> None:
    if not isinstance(destination, DeviceBuffer | np.ndarray):
        raise ArgumentError(f"the destination must be a DeviceBuffer or a NumPy array, but got {describe(destination)}")
    if not isinstance(source, DeviceBuffer | np.ndarray):
        source = _typed_like(host_array(source), destination.dtype)
    if dtypes.native(source.dtype) != dtypes.native(destination.dtype):
        cure = f"Convert them first, with .astype({dtypes.spell(destination.dtype)})."
        raise ArgumentError(f"cannot copy {source.dtype} elements to {destination.dtype} ones\n  {cure}")
    if source.size != destination.size or (
        min(source.ndim, destination.ndim) > 1 and source.shape != destination.shape
    ):
        raise ArgumentError(f"cannot copy shape {source.shape} to shape {destination.shape}")
    if isinstance(destination, np.ndarray):
        _copy_to_host(destination, source)
    elif isinstance(source, DeviceBuffer) and source._backend is destination._backend:
        _copy_on_device(destination, source)
    else:
        destination._backend.upload(
            destination._memory, dtypes.as_bytes(np.ascontiguousarray(source, destination.dtype))
        )


def fill(buffer: DeviceBuffer, value: Any) -> None:
    pattern = _element_bytes(buffer.dtype, value)
    backend, memory = buffer._backend, buffer._memory
    if len(set(pattern)) == 1 or not buffer.size:
        backend.fill(memory, pattern[0])
        return
    first = np.frombuffer(pattern * min(buffer.size, 4096), np.uint8)
    backend.upload(memory.view(0, first.size), first)
    done = first.size
    while more := min(done, memory.size_bytes - done):
        backend.copy(memory.view(done, more), memory.view(0, more))
        done += more


def _element_bytes(dtype: DType, value: Any) -> bytes:
    kind = KNOWN.get(dtypes.CPP_NAMES.get(dtype, ""))
    try:
        if isinstance(kind, Scalar):
            return scalar_bytes(kind, value)
        element = np.zeros((), dtype)
        element[()] = value
        return element.tobytes()
    except Mismatch as mismatch:
        raise ArgumentError(f"an element of {dtype} {mismatch}") from None
    except (TypeError, ValueError, OverflowError):
        raise ArgumentError(f"an element of {dtype} cannot hold {describe(value)}") from None


def _typed_like(values: Array, dtype: DType) -> Array:
    """A list has no type of its own: it takes the destination's, unless that would change a whole number."""
    if values.dtype.kind not in "biuf" or dtype.names:
        return values
    with np.errstate(all="ignore"):
        converted = values.astype(dtype)
    return converted if dtype.kind not in "biu" or np.array_equal(converted, values) else values


def _copy_to_host(destination: Array, source: Any) -> None:
    if not destination.flags.writeable:
        raise ArgumentError("the destination is read-only")
    if isinstance(source, DeviceBuffer) and destination.flags.c_contiguous and destination.dtype == source.dtype:
        source._backend.download(dtypes.as_bytes(np.asarray(destination)), source._memory)
    else:
        np.asarray(destination)[...] = np.asarray(source).reshape(destination.shape)


def _copy_on_device(destination: DeviceBuffer, source: DeviceBuffer) -> None:
    backend, memory = destination._backend, source._memory
    if (
        abs(destination._memory.position - memory.position) < source.nbytes
    ):  # The driver's copy is undefined where they overlap.
        memory = backend.allocate(source.nbytes)
        backend.copy(memory, source._memory)
    backend.copy(destination._memory, memory)
