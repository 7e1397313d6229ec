"""Copies and fills."""

import weakref
from typing import Any

import numpy as np

from nbgpu import dtypes
from nbgpu.backend import Backend, Stream
from nbgpu.compiler.cpp_types import KNOWN, Scalar
from nbgpu.dtypes import Array, DType
from nbgpu.errors import ArgumentError
from nbgpu.runtime import foreign
from nbgpu.runtime.buffer import DeviceBuffer, check_layout
from nbgpu.runtime.ordering import RECORDINGS, Loan, Route, Uses, refuse_in_capture
from nbgpu.runtime.scalars import Mismatch, describe, scalar_bytes

PATTERN_ELEMENTS = 4096
PINNED: "weakref.WeakValueDictionary[int, Array]" = weakref.WeakValueDictionary()


def create_pinned(backend: Backend, shape: Any, dtype: Any) -> Array:
    sizes, element, size_bytes = check_layout(shape, dtype)
    memory = backend.allocate_host(size_bytes)
    PINNED[id(memory)] = memory
    return np.ndarray(sizes, element, memory)


def take(value: Any, role: str) -> tuple[Any, list[Loan]]:
    """Returns another library's array as one of ours, and anything else as it is."""
    try:
        loan = foreign.borrow(value)
    except Mismatch as mismatch:
        raise ArgumentError(f"the {role} {mismatch}") from None
    if loan and loan.is_read_only and role == "destination":
        raise ArgumentError("the destination is read-only")
    return (loan.array, [loan]) if loan else (value, [])


def host_array(values: Any) -> Array:
    try:
        return np.asarray(values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ArgumentError(f"cannot make an array of {describe(values)}: {error}") from None


def copy(destination: Any, source: Any, stream: Any = None) -> None:
    (destination, written), (source, read) = take(destination, "destination"), take(source, "source")
    if not isinstance(destination, DeviceBuffer | np.ndarray):
        raise ArgumentError(f"the destination must be a DeviceBuffer or an array, but got {describe(destination)}")
    if not isinstance(source, DeviceBuffer | np.ndarray):
        source = _typed_like(host_array(source), destination.dtype)
    if dtypes.native(source.dtype) != dtypes.native(destination.dtype):
        cure = f"Convert them first, with .astype({dtypes.spell(destination.dtype)})."
        raise ArgumentError(f"cannot copy {source.dtype} elements to {destination.dtype} ones\n  {cure}")
    if source.size != destination.size or (
        min(source.ndim, destination.ndim) > 1 and source.shape != destination.shape
    ):
        raise ArgumentError(f"cannot copy shape {source.shape} to shape {destination.shape}")
    if isinstance(destination, np.ndarray) and not destination.flags.writeable:
        raise ArgumentError("the destination is read-only")
    uses = Uses([*written, *read], written, [destination, source])
    if isinstance(destination, np.ndarray):
        _to_host(np.asarray(destination), source, stream, uses)
    elif isinstance(source, np.ndarray):
        _to_device(destination, source, stream, uses)
    elif source._backend is destination._backend:
        _on_device(destination, source, stream, uses)
    else:
        between = np.empty(source.shape, source.dtype)
        _to_host(between, source, None, Uses(read))
        _to_device(destination, between, stream, uses)


def fill(value: Any, number: Any, stream: Any = None) -> None:
    buffer, loans = take(value, "destination")
    if not isinstance(buffer, DeviceBuffer):
        raise ArgumentError(f"enqueue_memset needs an array on a device, but got {describe(value)}")
    pattern, backend, memory = _element_bytes(buffer.dtype, number), buffer._backend, buffer._memory
    route = Route(backend, stream, Uses(loans, loans, [buffer]))
    if len(set(pattern)) == 1 or not buffer.size:
        route.run(lambda handle: backend.fill(memory, pattern[0], handle))
        return
    first = np.frombuffer(pattern * min(buffer.size, PATTERN_ELEMENTS), np.uint8)
    seed = backend.allocate(first.size)
    backend.upload(seed, first)

    def step(handle: Stream) -> None:
        backend.copy(memory.view(0, first.size), seed, handle)
        done = first.size
        while more := min(done, memory.size_bytes - done):
            backend.copy(memory.view(done, more), memory.view(0, more), handle)
            done += more

    route.run(step, seed)


def _waits(buffer: DeviceBuffer, array: Array, stream: Any) -> bool:
    """A copy goes on in the background only with a host buffer, and only where the user has asked for that."""
    backend = buffer._backend
    is_direct = id(array.base) in PINNED and array.flags.c_contiguous and array.dtype == buffer.dtype
    if is_direct and (stream is not None or backend in RECORDINGS.open):
        return False
    refuse_in_capture(backend, "a copy to or from an ordinary array")
    return True


def _to_device(buffer: DeviceBuffer, array: Array, stream: Any, uses: Uses) -> None:
    backend, waits = buffer._backend, _waits(buffer, array, stream)
    content = dtypes.as_bytes(np.ascontiguousarray(array, buffer.dtype))
    Route(backend, stream, uses).run(lambda handle: backend.upload(buffer._memory, content, handle, waits=waits))


def _to_host(array: Array, source: Any, stream: Any, uses: Uses) -> None:
    if isinstance(source, np.ndarray):
        array[...] = source.reshape(array.shape)
        for loan in uses.written:
            if loan.note_write:
                loan.note_write()
        return
    backend, waits = source._backend, _waits(source, array, stream)
    landing = array if array.flags.c_contiguous and array.dtype == source.dtype else np.empty(array.shape, source.dtype)
    Route(backend, stream, uses).run(
        lambda handle: backend.download(dtypes.as_bytes(landing), source._memory, handle, waits=waits)
    )
    if landing is not array:
        array[...] = landing


def _on_device(destination: DeviceBuffer, source: DeviceBuffer, stream: Any, uses: Uses) -> None:
    backend, stops = destination._backend, [source._memory, destination._memory]
    if abs(stops[0].position - stops[1].position) < source.nbytes:  # The driver's copy is undefined where they overlap.
        stops.insert(1, backend.allocate(source.nbytes))

    def step(handle: Stream) -> None:
        for start, end in zip(stops, stops[1:]):
            backend.copy(end, start, handle)

    Route(backend, stream, uses).run(step, stops)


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
