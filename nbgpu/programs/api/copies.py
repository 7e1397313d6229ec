"""Copying and filling, with the bounds of both sides checked."""

import ctypes
from typing import NamedTuple

import numpy as np

from nbgpu.backend import DEFAULT_STREAM, Backend, Memory, Step, Stream
from nbgpu.dtypes import Array
from nbgpu.programs.api.addresses import MemoryKind, ProgramAllocation
from nbgpu.programs.api.allocation import CudaExtent, PitchedPointer
from nbgpu.programs.api.arrays import CudaArray
from nbgpu.programs.api.state import Runtime, in_turn
from nbgpu.programs.api.table import Address, CallCorrupts, CallFailed, Handle, Int, Size, Status, api, put

DIRECTIONS = ("HostToHost", "HostToDevice", "DeviceToHost", "DeviceToDevice", "Default")
BY_POINTERS = DIRECTIONS.index("Default")
COUNTS_BYTES = "Sizes count bytes: check that the allocation, too, multiplies by sizeof."


class Position(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_size_t) for name in "xyz")


class Corner(ctypes.Structure):
    _fields_ = (("array", ctypes.c_uint64), ("position", Position), ("pointer", PitchedPointer))


class BoxCopy(ctypes.Structure):
    """`cudaMemcpy3DParms`."""

    _fields_ = (("source", Corner), ("destination", Corner), ("extent", CudaExtent), ("direction", ctypes.c_int))


class CopySide(NamedTuple):
    """The source or the destination of a copy."""

    address: int
    allocation: ProgramAllocation | None  # None for ordinary host memory.

    @property
    def is_on_device(self) -> bool:
        return self.allocation is not None and self.allocation.is_device_only

    def memory(self, offset_bytes: int, size_bytes: int) -> Memory:
        allocation = self.allocation
        assert allocation is not None
        if allocation.memory is None:  # A graph may outlive its memory.
            raise CallFailed(Status.InvalidValue, "copies or fills memory that has been freed")
        start = self.address + offset_bytes - allocation.start
        return allocation.memory if size_bytes == allocation.size_bytes else allocation.memory.view(start, size_bytes)

    def array(self, offset_bytes: int, size_bytes: int) -> Array:
        return np.asarray((ctypes.c_uint8 * size_bytes).from_address(self.address + offset_bytes))


@api("cudaMemcpy")
def copy(runtime: Runtime, destination: Address, source: Address, size_bytes: Size, direction: Int) -> None:
    copy_rows(runtime, destination, size_bytes, source, size_bytes, size_bytes, 1, direction)


@api("cudaMemcpyAsync")
def copy_async(
    runtime: Runtime, destination: Address, source: Address, size_bytes: Size, direction: Int, stream: Handle
) -> None:
    copy_rows_async(runtime, destination, size_bytes, source, size_bytes, size_bytes, 1, direction, stream)


@api("cudaMemcpyPeer")
def copy_peer(runtime: Runtime, destination: Address, _: Int, source: Address, __: Int, size_bytes: Size) -> None:
    copy(runtime, destination, source, size_bytes, BY_POINTERS)


@api("cudaMemcpyPeerAsync")
def copy_peer_async(
    runtime: Runtime, destination: Address, _: Int, source: Address, __: Int, size_bytes: Size, stream: Handle
) -> None:
    copy_async(runtime, destination, source, size_bytes, BY_POINTERS, stream)


@api("cudaMemcpy2D")
def copy_rows(
    runtime: Runtime,
    to: Address,
    to_pitch: Size,
    source: Address,
    pitch: Size,
    width: Size,
    height: Size,
    direction: Int,
) -> None:
    copy_step(runtime, to, to_pitch, source, pitch, width, height, direction, waits=True)(DEFAULT_STREAM)


@api("cudaMemcpy2DAsync")
def copy_rows_async(
    runtime: Runtime,
    to: Address,
    to_pitch: Size,
    source: Address,
    pitch: Size,
    width: Size,
    height: Size,
    direction: Int,
    stream: Handle,
) -> None:
    runtime.stream(stream).submit(copy_step(runtime, to, to_pitch, source, pitch, width, height, direction))


@api("cudaMemcpy3D")
def copy_box(runtime: Runtime, description: Address) -> None:
    box_step(runtime, description, waits=True)(DEFAULT_STREAM)


@api("cudaMemcpy3DAsync")
def copy_box_async(runtime: Runtime, description: Address, stream: Handle) -> None:
    runtime.stream(stream).submit(box_step(runtime, description))


@api("cudaMemcpyToSymbol")
def copy_to_symbol(
    runtime: Runtime, symbol: Address, source: Address, size_bytes: Size, offset: Size, direction: Int
) -> None:
    copy(runtime, find_variable(runtime, symbol).start + offset, source, size_bytes, direction)


@api("cudaMemcpyToSymbolAsync")
def copy_to_symbol_async(
    runtime: Runtime, symbol: Address, source: Address, size_bytes: Size, offset: Size, direction: Int, stream: Handle
) -> None:
    copy_async(runtime, find_variable(runtime, symbol).start + offset, source, size_bytes, direction, stream)


@api("cudaMemcpyFromSymbol")
def copy_from_symbol(
    runtime: Runtime, to: Address, symbol: Address, size_bytes: Size, offset: Size, direction: Int
) -> None:
    copy(runtime, to, find_variable(runtime, symbol).start + offset, size_bytes, direction)


@api("cudaMemcpyFromSymbolAsync")
def copy_from_symbol_async(
    runtime: Runtime, to: Address, symbol: Address, size_bytes: Size, offset: Size, direction: Int, stream: Handle
) -> None:
    copy_async(runtime, to, find_variable(runtime, symbol).start + offset, size_bytes, direction, stream)


@api("cudaGetSymbolAddress")
def symbol_address(runtime: Runtime, result: Address, symbol: Address) -> None:
    put(result, find_variable(runtime, symbol).start)


@api("cudaGetSymbolSize")
def symbol_size(runtime: Runtime, result: Address, symbol: Address) -> None:
    put(result, find_variable(runtime, symbol).size_bytes)


@api("cudaMemset")
def fill(runtime: Runtime, address: Address, value: Int, size_bytes: Size) -> None:
    fill_rows(runtime, address, size_bytes, value, size_bytes, 1)


@api("cudaMemsetAsync")
def fill_async(runtime: Runtime, address: Address, value: Int, size_bytes: Size, stream: Handle) -> None:
    fill_rows_async(runtime, address, size_bytes, value, size_bytes, 1, stream)


@api("cudaMemset2D")
def fill_rows(runtime: Runtime, address: Address, pitch: Size, value: Int, width: Size, height: Size) -> None:
    """As in CUDA, it waits only if the host can reach the memory."""
    fill_rows_async(runtime, address, pitch, value, width, height, DEFAULT_STREAM)
    if width and height and not _side(runtime, address, "destination").is_on_device:
        runtime.backend.synchronize(DEFAULT_STREAM)


@api("cudaMemset2DAsync")
def fill_rows_async(
    runtime: Runtime, address: Address, pitch: Size, value: Int, width: Size, height: Size, stream: Handle
) -> None:
    runtime.stream(stream).submit(fill_step(runtime, address, pitch, bytes([value % 256]), width, height))


@api("cudaMemset3D")
def fill_box(runtime: Runtime, pointer: PitchedPointer, value: Int, extent: CudaExtent) -> None:
    for start in _slices(pointer, extent):
        fill_rows(runtime, start, pointer.pitch, value, extent.width, extent.height)


@api("cudaMemset3DAsync")
def fill_box_async(runtime: Runtime, pointer: PitchedPointer, value: Int, extent: CudaExtent, stream: Handle) -> None:
    for start in _slices(pointer, extent):
        fill_rows_async(runtime, start, pointer.pitch, value, extent.width, extent.height, stream)


def copy_step(
    runtime: Runtime,
    to: int,
    to_pitch: int,
    source: int,
    pitch: int,
    width: int,
    height: int,
    direction: int,
    *,
    waits: bool = False,
) -> Step:
    """Checks a copy of `height` rows of `width` bytes, and returns the step that makes it."""
    if not 0 <= direction < len(DIRECTIONS):
        raise CallFailed(
            Status.InvalidMemcpyDirection, f"has {direction} for its direction, which is no cudaMemcpyKind"
        )
    if not width or not height:
        return lambda stream: None
    sides = _side(runtime, to, "destination"), _side(runtime, source, "source")
    _check_direction(runtime, *sides, direction)
    _check_bounds(runtime, sides[0], "writes", "destination", _span_bytes(to_pitch, width, height))
    _check_bounds(runtime, sides[1], "reads", "source", _span_bytes(pitch, width, height))
    if to_pitch == pitch == width:
        width, height = width * height, 1

    # As in CUDA, only a copy within the device, or between it and pinned memory, returns before it is done.
    on_host = [side for side in sides if not side.is_on_device]
    waits = (
        waits
        or len(on_host) == 2
        or any(not side.allocation or side.allocation.kind != MemoryKind.PINNED for side in on_host)
    )

    def step(stream: Stream) -> None:
        for row in range(height):
            _transfer(runtime.backend, sides[0], row * to_pitch, sides[1], row * pitch, width, stream, waits)

    return step


def box_step(runtime: Runtime, description: int, *, waits: bool = False) -> Step:
    """Where a CUDA array takes part, the width counts its texels."""
    box = BoxCopy.from_address(description)
    extent, corners = box.extent, (box.destination, box.source)
    arrays = [runtime.find(corner.array, CudaArray) if corner.array else None for corner in corners]
    width = extent.width * next((array.layout.texel_bytes for array in arrays if array), 1)
    regions, sides = [], []
    for corner, array in zip(corners, arrays):
        at, pointer = corner.position, corner.pointer
        if array:
            layout = array.layout
            regions.append(array.region((at.x * layout.texel_bytes, at.y, at.z), width, extent.height, extent.depth))
            sides.append((regions[-1].address, layout.row_bytes, layout.extent[1]))
        else:
            start = pointer.address + (at.z * pointer.height + at.y) * pointer.pitch + at.x
            sides.append((start, pointer.pitch, pointer.height))
    slices = []
    for z in range(extent.depth):
        to, source = ((start + z * height * pitch, pitch) for start, pitch, height in sides)
        slices.append(copy_step(runtime, *to, *source, width, extent.height, box.direction, waits=waits))
    return regions[0].written_by(in_turn(slices)) if arrays[0] else in_turn(slices)


def fill_step(runtime: Runtime, address: int, pitch: int, element: bytes, width: int, height: int) -> Step:
    """Checks a fill of `height` rows of `width` bytes, and returns the step that makes it."""
    if not width or not height:
        return lambda stream: None
    side, backend = _side(runtime, address, "destination"), runtime.backend
    if not side.allocation:
        raise CallFailed(
            Status.InvalidValue, "is given a pointer to no memory of CUDA's", "For host memory, use memset."
        )
    _check_bounds(runtime, side, "writes", "destination", _span_bytes(pitch, width, height))
    if pitch == width:
        width, height = width * height, 1

    def step(stream: Stream) -> None:
        for row in range(height):
            if len(set(element)) == 1:
                backend.fill(side.memory(row * pitch, width), element[0], stream)
            else:
                content = np.frombuffer(element * (width // len(element)), np.uint8)
                backend.upload(side.memory(row * pitch, width), content, stream)

    return step


def find_variable(runtime: Runtime, symbol: int) -> ProgramAllocation:
    variable = runtime.handles.get(symbol)
    if not isinstance(variable, ProgramAllocation):
        cure = "Give the variable itself, with no & and no quotes."
        raise CallFailed(Status.InvalidSymbol, "is given no `__device__` or `__constant__` variable", cure)
    return variable


def _slices(pointer: PitchedPointer, extent: CudaExtent) -> list[int]:
    return [pointer.address + z * pointer.height * pointer.pitch for z in range(extent.depth)]


def _transfer(
    backend: Backend,
    to: CopySide,
    to_offset: int,
    source: CopySide,
    offset: int,
    size_bytes: int,
    stream: Stream,
    waits: bool,
) -> None:
    if to.is_on_device and source.is_on_device:
        backend.copy(to.memory(to_offset, size_bytes), source.memory(offset, size_bytes), stream)
    elif to.is_on_device:
        backend.upload(to.memory(to_offset, size_bytes), source.array(offset, size_bytes), stream, waits=waits)
    elif source.is_on_device:
        backend.download(to.array(to_offset, size_bytes), source.memory(offset, size_bytes), stream, waits=waits)
    else:
        backend.synchronize(stream)
        ctypes.memmove(to.address + to_offset, source.address + offset, size_bytes)


def _side(runtime: Runtime, address: int, role: str) -> CopySide:
    if not address:
        raise CallFailed(Status.InvalidValue, f"has a null pointer for its {role}")
    allocation = runtime.addresses.around(address)
    if not allocation and runtime.addresses.was_freed(address) and (freed := runtime.addresses.freed_around(address)):
        raise CallFailed(Status.InvalidValue, f"has freed memory for its {role}", *runtime.history(freed))
    return CopySide(address, allocation)


def _check_direction(runtime: Runtime, to: CopySide, source: CopySide, direction: int) -> None:
    name = DIRECTIONS[direction]
    places = ["Device" if side.is_on_device else "Host" for side in (source, to)]
    cure = f"The destination comes first. For these pointers, the direction is cudaMemcpy{'To'.join(places)}."
    for role, side, told in zip(("source", "destination"), (source, to), name.split("To")):
        if told == "Device" and not side.allocation:
            if isinstance(variable := runtime.handles.get(side.address), ProgramAllocation):
                cure = f"`{variable.name}` is a device variable: use cudaMemcpyToSymbol or cudaMemcpyFromSymbol."
            elif "Device" not in places:
                cure = "Pass the pointer that cudaMalloc gave, with no &."
            raise CallFailed(
                Status.InvalidValue, f"is told cudaMemcpy{name}, but its {role} is not device memory", cure
            )
    # Otherwise CUDA goes by the pointers, and gives no error. That hides arguments that are the wrong way round.
    if (name.startswith("Host") and source.is_on_device) or (name.endswith("Host") and to.is_on_device):
        runtime.warn(f"a copy is told cudaMemcpy{name}, but goes from the {' to the '.join(places).lower()}", cure)


def _span_bytes(pitch: int, width: int, height: int) -> int:
    if pitch < width and height > 1:
        raise CallFailed(Status.InvalidPitchValue, f"has rows of {width} bytes, but a pitch of only {pitch}")
    return pitch * (height - 1) + width


def _check_bounds(runtime: Runtime, side: CopySide, verb: str, role: str, size_bytes: int) -> None:
    array = side.allocation or runtime.host_arrays.around(side.address)
    if not array or (offset := side.address - array.start) + size_bytes <= array.size_bytes:
        return
    name = f", `{array.name}`," if array.name else ""
    start = f" from byte {offset}" if offset else ""
    problem = f"{verb} {size_bytes} bytes{start}, but its {role}{name} has {array.size_bytes}"
    if side.allocation:
        raise CallFailed(Status.InvalidValue, problem, *runtime.history(side.allocation), COUNTS_BYTES)
    raise CallCorrupts(f"{problem} on the host", COUNTS_BYTES)
