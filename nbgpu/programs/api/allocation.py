"""Allocating and freeing."""

import ctypes
import mmap
from collections.abc import Callable
from typing import TypeVar

from nbgpu.dtypes import Array
from nbgpu.errors import DeviceError
from nbgpu.programs.api.addresses import MemoryKind, ProgramAllocation
from nbgpu.programs.api.state import Runtime
from nbgpu.programs.api.table import Address, CallFailed, Size, Status, api, put
from nbgpu.sizes import round_up

Allocated = TypeVar("Allocated")
PITCH_ALIGNMENT_BYTES = 512
MEMORY_TYPES = {
    MemoryKind.PINNED: 1,
    MemoryKind.REGISTERED: 1,
    MemoryKind.DEVICE: 2,
    MemoryKind.VARIABLE: 2,
    MemoryKind.MANAGED: 3,
}
RELEASED_BY = {
    MemoryKind.DEVICE: "Free it with cudaFree.",
    MemoryKind.MANAGED: "Free it with cudaFree.",
    MemoryKind.PINNED: "Free it with cudaFreeHost.",
    MemoryKind.REGISTERED: "Release it with cudaHostUnregister.",
    MemoryKind.VARIABLE: "It lasts as long as the program.",
}


class CudaExtent(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_size_t) for name in ("width", "height", "depth"))


class PitchedPointer(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_size_t) for name in ("address", "pitch", "width", "height"))


class PointerAttributes(ctypes.Structure):
    _fields_ = (
        ("type", ctypes.c_int),
        ("device", ctypes.c_int),
        ("on_device", ctypes.c_uint64),
        ("on_host", ctypes.c_uint64),
    )


@api("cudaMalloc")
def allocate(runtime: Runtime, result: Address, size_bytes: Size) -> None:
    put(result, 0)
    if size_bytes:
        memory = _unless_exhausted(runtime.backend.allocate, size_bytes)
        runtime.addresses.add(ProgramAllocation(MemoryKind.DEVICE, memory.address, size_bytes, memory, runtime.calls()))
        put(result, memory.address)


@api("cudaMallocPitch")
def allocate_rows(runtime: Runtime, result: Address, pitch_result: Address, width_bytes: Size, height: Size) -> None:
    pitch = round_up(width_bytes, PITCH_ALIGNMENT_BYTES)
    put(pitch_result, pitch)
    allocate(runtime, result, pitch * height)


@api("cudaMalloc3D")
def allocate_slices(runtime: Runtime, result: Address, extent: CudaExtent) -> None:
    allocate_rows(runtime, result, result + PitchedPointer.pitch.offset, extent.width, extent.height * extent.depth)
    pointer = PitchedPointer.from_address(result)
    pointer.width, pointer.height = extent.width, extent.height


@api("cudaMallocHost", "cudaHostAlloc")
def allocate_pinned(runtime: Runtime, result: Address, size_bytes: Size) -> None:
    _allocate_on_both(runtime, MemoryKind.PINNED, runtime.backend.allocate_host, result, size_bytes)


@api("cudaMallocManaged")
def allocate_managed(runtime: Runtime, result: Address, size_bytes: Size) -> None:
    _allocate_on_both(runtime, MemoryKind.MANAGED, runtime.backend.allocate_managed, result, size_bytes)


@api("cudaHostRegister")
def register(runtime: Runtime, address: Address, size_bytes: Size) -> None:
    if not address or not size_bytes or runtime.addresses.around(address):
        raise CallFailed(Status.InvalidValue, "needs ordinary host memory that is not yet registered")
    memory = runtime.backend.register_host(address, size_bytes)
    runtime.addresses.add(ProgramAllocation(MemoryKind.REGISTERED, address, size_bytes, memory, runtime.calls()))


@api("cudaFree")
def free(runtime: Runtime, address: Address) -> None:
    _release(runtime, address, MemoryKind.DEVICE, MemoryKind.MANAGED)


@api("cudaFreeHost")
def free_pinned(runtime: Runtime, address: Address) -> None:
    _release(runtime, address, MemoryKind.PINNED)


@api("cudaHostUnregister")
def unregister(runtime: Runtime, address: Address) -> None:
    if not runtime.addresses.around(address):
        raise CallFailed(Status.HostMemoryNotRegistered, "is given memory that is not registered")
    _release(runtime, address, MemoryKind.REGISTERED)


@api("cudaHostGetDevicePointer")
def device_pointer(runtime: Runtime, result: Address, address: Address) -> None:
    allocation = runtime.addresses.around(address)
    if not allocation or not allocation.memory or allocation.is_device_only:
        raise CallFailed(Status.InvalidValue, "is given memory that is not pinned", "Allocate it with cudaHostAlloc.")
    put(result, allocation.memory.address + address - allocation.start)


@api("cudaPointerGetAttributes")
def pointer_attributes(runtime: Runtime, result: Address, address: Address) -> None:
    no_device = -2
    attributes = PointerAttributes(0, no_device, 0, address)
    if allocation := runtime.addresses.around(address):
        on_host = 0 if allocation.is_device_only else address
        attributes = PointerAttributes(MEMORY_TYPES[allocation.kind], 0, address, on_host)
    ctypes.memmove(result, bytes(attributes), ctypes.sizeof(attributes))


@api("cudaMemGetInfo")
def memory_info(runtime: Runtime, free_result: Address, total_result: Address) -> None:
    put(free_result, runtime.backend.free_bytes())
    put(total_result, runtime.backend.total_bytes)


def to_be_freed(runtime: Runtime, address: int, *kinds: MemoryKind) -> ProgramAllocation:
    """Returns the allocation that starts at the address, which must be of one of those kinds."""
    allocation = runtime.addresses.around(address)
    if not allocation:
        if freed := runtime.addresses.freed_around(address):
            raise CallFailed(Status.InvalidValue, "frees memory that is already free", *runtime.history(freed))
        cure = "If it came from `malloc` or `new`, release it with `free` or `delete`."
        raise CallFailed(Status.InvalidValue, "is given a pointer that CUDA did not allocate", cure)
    if allocation.kind not in kinds:
        problem = f"is given {allocation.kind.value}"
        raise CallFailed(Status.InvalidValue, problem, *runtime.history(allocation), RELEASED_BY[allocation.kind])
    if address != allocation.start:
        problem = f"is given a pointer {address - allocation.start} bytes into an allocation, not its start"
        raise CallFailed(Status.InvalidValue, problem, *runtime.history(allocation))
    return allocation


def _allocate_on_both(
    runtime: Runtime, kind: MemoryKind, allocate_bytes: Callable[[int], Array], result: Address, size_bytes: Size
) -> None:
    """The host and kernels reach it by the same address. It has its pages to itself, for `unwaited`."""
    put(result, 0)
    if size_bytes:
        spacious = _unless_exhausted(allocate_bytes, size_bytes + 2 * mmap.PAGESIZE)
        start = round_up(spacious.ctypes.data, mmap.PAGESIZE)
        memory = runtime.backend.borrow(start, size_bytes, spacious)
        runtime.addresses.add(ProgramAllocation(kind, start, size_bytes, memory, runtime.calls()))
        put(result, start)


def _unless_exhausted(allocate_bytes: Callable[[int], Allocated], size_bytes: int) -> Allocated:
    try:
        return allocate_bytes(size_bytes)
    except DeviceError as error:
        if not str(error).startswith("out of memory"):
            raise
        cure = ["The size is a negative number, or has overflowed."] * (size_bytes >= 1 << 63)
        raise CallFailed(Status.MemoryAllocation, f"is {str(error).splitlines()[0]}", *cure) from None


def _release(runtime: Runtime, address: int, *kinds: MemoryKind) -> None:
    if address:
        allocation = to_be_freed(runtime, address, *kinds)
        runtime.backend.synchronize()
        runtime.addresses.free(allocation, runtime.calls())
