"""Copies to and from CUDA arrays, of one or two dimensions. Their offsets and widths count bytes."""

from nbgpu.backend import DEFAULT_STREAM, Step
from nbgpu.programs.api.arrays import ArrayRegion, CudaArray
from nbgpu.programs.api.copies import DIRECTIONS, copy_step
from nbgpu.programs.api.state import Runtime
from nbgpu.programs.api.table import Address, CallFailed, Handle, Int, Size, Status, api
from nbgpu.sizes import ceil_div

WAIT = -1  # In place of a stream, for the calls that return once the copy is done.


@api("cudaMemcpy2DToArrayAsync")
def rows_to_array_async(
    runtime: Runtime,
    array: Handle,
    x: Size,
    y: Size,
    source: Address,
    pitch: Size,
    width: Size,
    height: Size,
    direction: Int,
    stream: Handle,
) -> None:
    to = _rows(runtime, array, x, y, width, height, direction, "To")
    rows = (to.address, to.array.layout.row_bytes, source, pitch, width, height)
    _run(runtime, to.written_by(copy_step(runtime, *rows, direction, waits=stream == WAIT)), stream)


@api("cudaMemcpy2DFromArrayAsync")
def rows_from_array_async(
    runtime: Runtime,
    to: Address,
    pitch: Size,
    array: Handle,
    x: Size,
    y: Size,
    width: Size,
    height: Size,
    direction: Int,
    stream: Handle,
) -> None:
    source = _rows(runtime, array, x, y, width, height, direction, "From")
    rows = (to, pitch, source.address, source.array.layout.row_bytes, width, height)
    _run(runtime, copy_step(runtime, *rows, direction, waits=stream == WAIT), stream)


@api("cudaMemcpyToArrayAsync")
def run_to_array_async(
    runtime: Runtime, array: Handle, x: Size, y: Size, source: Address, size_bytes: Size, direction: Int, stream: Handle
) -> None:
    to = _run_of(runtime, array, x, y, size_bytes, direction, "To")
    rows = (to.address + x, size_bytes, source, size_bytes, size_bytes, 1)
    _run(runtime, to.written_by(copy_step(runtime, *rows, direction, waits=stream == WAIT)), stream)


@api("cudaMemcpyFromArrayAsync")
def run_from_array_async(
    runtime: Runtime, to: Address, array: Handle, x: Size, y: Size, size_bytes: Size, direction: Int, stream: Handle
) -> None:
    source = _run_of(runtime, array, x, y, size_bytes, direction, "From")
    rows = (to, size_bytes, source.address + x, size_bytes, size_bytes, 1)
    _run(runtime, copy_step(runtime, *rows, direction, waits=stream == WAIT), stream)


@api("cudaMemcpy2DArrayToArray")
def rows_between_arrays(
    runtime: Runtime,
    to: Handle,
    to_x: Size,
    to_y: Size,
    array: Handle,
    x: Size,
    y: Size,
    width: Size,
    height: Size,
    direction: Int,
) -> None:
    source = _rows(runtime, array, x, y, width, height, direction, "From")
    pitch = source.array.layout.row_bytes
    rows_to_array_async(runtime, to, to_x, to_y, source.address, pitch, width, height, direction, WAIT)


@api("cudaMemcpyArrayToArray")
def run_between_arrays(
    runtime: Runtime, to: Handle, to_x: Size, to_y: Size, array: Handle, x: Size, y: Size, size: Size, direction: Int
) -> None:
    source = _run_of(runtime, array, x, y, size, direction, "From")
    run_to_array_async(runtime, to, to_x, to_y, source.address + x, size, direction, WAIT)


@api("cudaMemcpy2DToArray")
def rows_to_array(
    runtime: Runtime, array: Handle, x: Size, y: Size, source: Address, pitch: Size, width: Size, height: Size, way: Int
) -> None:
    rows_to_array_async(runtime, array, x, y, source, pitch, width, height, way, WAIT)


@api("cudaMemcpy2DFromArray")
def rows_from_array(
    runtime: Runtime, to: Address, pitch: Size, array: Handle, x: Size, y: Size, width: Size, height: Size, way: Int
) -> None:
    rows_from_array_async(runtime, to, pitch, array, x, y, width, height, way, WAIT)


@api("cudaMemcpyToArray")
def run_to_array(runtime: Runtime, array: Handle, x: Size, y: Size, source: Address, size: Size, way: Int) -> None:
    run_to_array_async(runtime, array, x, y, source, size, way, WAIT)


@api("cudaMemcpyFromArray")
def run_from_array(runtime: Runtime, to: Address, array: Handle, x: Size, y: Size, size: Size, way: Int) -> None:
    run_from_array_async(runtime, to, array, x, y, size, way, WAIT)


def _run(runtime: Runtime, step: Step, stream: int) -> None:
    if stream == WAIT:
        step(DEFAULT_STREAM)
    else:
        runtime.stream(stream).submit(step)


def _rows(
    runtime: Runtime, handle: int, x: int, y: int, width: int, height: int, direction: int, way: str
) -> ArrayRegion:
    """`way` is "To" or "From" the array."""
    array, told = runtime.find(handle, CudaArray), DIRECTIONS[direction] if 0 <= direction < len(DIRECTIONS) else ""
    if told.endswith("Host") if way == "To" else told.startswith("Host"):
        raise CallFailed(Status.InvalidMemcpyDirection, f"is told cudaMemcpy{told}, but a CUDA array is on the device")
    return array.region((x, y, 0), width, height)


def _run_of(runtime: Runtime, handle: int, x: int, y: int, size_bytes: int, direction: int, way: str) -> ArrayRegion:
    """Returns the whole rows that a run of bytes lies in."""
    row_bytes = runtime.find(handle, CudaArray).layout.row_bytes
    return _rows(runtime, handle, 0, y, row_bytes, ceil_div(x + size_bytes, row_bytes), direction, way)
