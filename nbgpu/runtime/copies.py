"""Copies and fills."""

from typing import Any

import numpy as np

from nbgpu import dtypes
from nbgpu.backend import Stream
from nbgpu.compiler.cpp_types import KNOWN, Scalar
from nbgpu.dtypes import Array, DType
from nbgpu.errors import ArgumentError
from nbgpu.runtime.device_array import DeviceArray
from nbgpu.runtime.host_arrays import device_form, unmasked
from nbgpu.runtime.host_buffer import is_pinned
from nbgpu.runtime.interop import frameworks
from nbgpu.runtime.interop.stream_order import Loan, MemoryUses, Route, not_capturable
from nbgpu.runtime.scalars import Mismatch, scalar_bytes
from nbgpu.wording import describe

PATTERN_ELEMENTS = 4096


def take(value: Any, role: str) -> tuple[Any, list[Loan]]:
    """Returns another library's array as one of ours, and anything else as it is."""
    try:
        loan = frameworks.borrow(value)
        value = unmasked(value) if isinstance(value, np.ndarray) else value
    except Mismatch as mismatch:
        raise ArgumentError(f"the {role} {mismatch}") from None
    if loan and loan.is_read_only and role == "destination":
        raise ArgumentError("the destination is read-only")
    return (loan.array, [loan]) if loan else (value, [])


def host_array(values: Any) -> Array:
    try:
        array = np.asarray(values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ArgumentError(f"cannot make an array of {describe(values)}: {error}") from None
    if array.ndim > 1 and isinstance(values, list | tuple):  # NumPy has dropped any masks of its rows.
        for row in (row for row in values if isinstance(row, np.ndarray)):
            take(row, "source")
    return array


def copy(destination: Any, source: Any, stream: Any = None) -> None:
    destination, written = take(destination, "destination")
    source, read = take(source, "source")
    if not isinstance(destination, DeviceArray | np.ndarray):
        raise ArgumentError(f"the destination must be a DeviceBuffer or an array, but got {describe(destination)}")
    if not isinstance(source, DeviceArray | np.ndarray):
        source = _typed_like(source, destination.dtype)
    if dtypes.native(source.dtype) != dtypes.native(destination.dtype):
        cure = f"Convert them first, with .astype({dtypes.spell(destination.dtype)})."
        raise ArgumentError(f"cannot copy {source.dtype} elements to {destination.dtype} ones\n  {cure}")
    shapes_differ = min(source.ndim, destination.ndim) > 1 and source.shape != destination.shape
    if source.size != destination.size or shapes_differ:
        raise ArgumentError(f"cannot copy shape {source.shape} to shape {destination.shape}")
    if isinstance(destination, np.ndarray) and not destination.flags.writeable:
        raise ArgumentError("the destination is read-only")
    uses = MemoryUses([*written, *read], written, [destination, source])
    if isinstance(destination, np.ndarray):
        _to_host(destination, source, stream, uses)
    elif isinstance(source, np.ndarray):
        _to_device(destination, source, stream, uses)
    elif source.backend is destination.backend:
        _on_device(destination, source, stream, uses)
    else:
        between = np.empty(source.shape, source.dtype)
        _to_host(between, source, None, MemoryUses(read))
        _to_device(destination, between, stream, uses)


def fill(value: Any, number: Any, stream: Any = None) -> None:
    buffer, loans = take(value, "destination")
    if not isinstance(buffer, DeviceArray):
        raise ArgumentError(f"enqueue_memset needs an array on a device, but got {describe(value)}")
    pattern, backend, memory = _element_bytes(buffer.dtype, number), buffer.backend, buffer.memory
    route = Route(backend, stream, MemoryUses(loans, loans, [buffer]))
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


def _waits(route: Route, buffer: DeviceArray, array: Array, stream: Any) -> bool:
    """A copy is asynchronous only with a host buffer, and only where the user has asked for that."""
    is_direct = is_pinned(array) and array.flags.c_contiguous and array.dtype == buffer.dtype
    if route.is_captured and not is_direct:
        raise not_capturable("a copy to or from an ordinary array")
    return not (is_direct and (stream is not None or route.is_captured))


def _to_device(buffer: DeviceArray, array: Array, stream: Any, uses: MemoryUses) -> None:
    backend, route = buffer.backend, Route(buffer.backend, stream, uses)
    waits = _waits(route, buffer, array, stream)
    # An asynchronous copy reads the host buffer itself, when its turn comes.
    content = dtypes.as_bytes(device_form(array, buffer.dtype) if waits else array)
    route.run(lambda handle: backend.upload(buffer.memory, content, handle, waits=waits))


def _to_host(array: Array, source: Any, stream: Any, uses: MemoryUses) -> None:
    if isinstance(source, np.ndarray):
        array[...] = source.reshape(array.shape)
        for loan in uses.written:
            if loan.note_write:
                loan.note_write()
        return
    backend, route = source.backend, Route(source.backend, stream, uses)
    waits = _waits(route, source, array, stream)
    target = array if array.flags.c_contiguous and array.dtype == source.dtype else np.empty(array.shape, source.dtype)
    route.run(lambda handle: backend.download(dtypes.as_bytes(target), source.memory, handle, waits=waits))
    if target is not array:
        array[...] = target


def _on_device(destination: DeviceArray, source: DeviceArray, stream: Any, uses: MemoryUses) -> None:
    backend, hops = destination.backend, [source.memory, destination.memory]
    if abs(hops[0].position - hops[1].position) < source.nbytes:  # The driver's copy is undefined where they overlap.
        hops.insert(1, backend.allocate(source.nbytes))

    def step(handle: Stream) -> None:
        for start, end in zip(hops, hops[1:]):
            backend.copy(end, start, handle)

    Route(backend, stream, uses).run(step, hops)


def _element_bytes(dtype: DType, value: Any) -> bytes:
    kind = KNOWN.get(dtypes.CPP_NAMES.get(dtype, ""))
    try:
        if isinstance(kind, Scalar):
            return scalar_bytes(kind, value)
        element = np.zeros((), dtype)
        with np.errstate(over="raise"):
            element[()] = value
        return element.tobytes()
    except Mismatch as mismatch:
        raise ArgumentError(f"an element of {dtype} {mismatch}") from None
    except (TypeError, ValueError, OverflowError, FloatingPointError):
        raise ArgumentError(f"an element of {dtype} cannot hold {describe(value)}") from None


def _typed_like(given: Any, dtype: DType) -> Array:
    """A list has no type of its own: it takes the destination's, unless that would change a whole number."""
    values = host_array(given)
    if values.dtype.kind not in ("biufc" if dtype.kind == "c" else "biuf") or dtype.names:
        return values
    with np.errstate(all="ignore"):
        converted = values.astype(dtype)
    if dtype.kind in "biu":
        if not np.array_equal(converted, values):
            return values
        # On its own, NumPy makes floats of [2**63 + 1, 1], and so loses bits.
        return np.array(given, dtype) if values.dtype.kind == "f" else converted
    if (overflowed := values[np.isfinite(values) != np.isfinite(converted)]).size:
        raise ArgumentError(f"an element of {dtype} is too narrow for {overflowed[0]}")
    return converted
