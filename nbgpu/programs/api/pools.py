"""Stream-ordered memory, its pools, and the memory of graphs. A pool keeps nothing: each allocation is its own."""

import ctypes

from nbgpu.backend import Step, Stream
from nbgpu.programs.api import allocation
from nbgpu.programs.api.addresses import MemoryKind
from nbgpu.programs.api.state import Runtime
from nbgpu.programs.api.table import Address, CallFailed, Handle, Int, Size, Status, api, put

RELEASE_THRESHOLD = 4  # Of `cudaMemPoolAttr`. Those before it are switches, and those after it count bytes.
DEFAULT_POOL = 1


@api("cudaMallocAsync")
def allocate_in_order(runtime: Runtime, result: Address, size_bytes: Size, stream: Handle) -> None:
    if runtime.stream(stream).capture:
        runtime.stream(stream).submit(allocation_step(runtime, result, size_bytes))
    else:
        allocation.allocate(runtime, result, size_bytes)


@api("cudaMallocFromPoolAsync")
def allocate_from_pool(runtime: Runtime, result: Address, size_bytes: Size, pool: Handle, stream: Handle) -> None:
    allocate_in_order(runtime, result, size_bytes, stream)


@api("cudaFreeAsync")
def free_in_order(runtime: Runtime, address: Address, stream: Handle) -> None:
    if runtime.stream(stream).capture and address:
        runtime.stream(stream).submit(free_step(runtime, address))
    else:
        allocation.free(runtime, address)


@api("cudaDeviceGetDefaultMemPool", "cudaDeviceGetMemPool")
def default_pool(runtime: Runtime, result: Address) -> None:
    put(result, DEFAULT_POOL)


@api("cudaMemPoolCreate")
def create_pool(runtime: Runtime, result: Address) -> None:
    put(result, runtime.new_handle(None))


@api("cudaMemPoolSetAttribute")
def set_attribute(runtime: Runtime, pool: Handle, attribute: Int, value: Address) -> None:
    if attribute <= RELEASE_THRESHOLD:
        runtime.settings["pool", pool, attribute] = _type_of(attribute).from_address(value).value


@api("cudaMemPoolGetAttribute")
def get_attribute(runtime: Runtime, pool: Handle, attribute: Int, result: Address) -> None:
    if attribute > RELEASE_THRESHOLD:
        raise runtime.unsupported("the size of a memory pool")
    put(result, runtime.settings.get(("pool", pool, attribute), attribute < RELEASE_THRESHOLD), _type_of(attribute))


@api("cudaDeviceGetGraphMemAttribute")
def graph_memory_bytes(runtime: Runtime, device: Int, attribute: Int, result: Address) -> None:
    """Graphs neither share memory nor give it back, so what is used, what is reserved and their peaks are the same."""
    put(result, sum(item.size_bytes for item in runtime.graph_memory.values()))


def allocation_step(runtime: Runtime, result: int, size_bytes: int) -> Step:
    """Gives the address now. Each launch of the graph allocates that same address again, if it has been freed."""
    allocation.allocate(runtime, result, size_bytes)
    if not size_bytes:
        return lambda stream: None
    own = runtime.addresses.live[ctypes.c_uint64.from_address(result).value]
    assert own.memory
    runtime.graph_memory[own.start] = own.memory

    def step(stream: Stream) -> None:
        if not own.memory:
            own.memory, own.freed_at = runtime.graph_memory[own.start], ()
            runtime.addresses.add(own)

    return step


def free_step(runtime: Runtime, address: int) -> Step:
    """It need not wait, since the runtime keeps a graph's memory."""
    if address not in runtime.graph_memory:
        raise CallFailed(Status.InvalidValue, "has a graph free memory that no graph allocated")
    calls = runtime.calls()
    return lambda stream: runtime.addresses.free(allocation.to_be_freed(runtime, address, MemoryKind.DEVICE), calls)


def _type_of(attribute: int) -> type[ctypes.c_int | ctypes.c_uint64]:
    return ctypes.c_int if attribute < RELEASE_THRESHOLD else ctypes.c_uint64
