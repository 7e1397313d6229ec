"""Allocates a GPU's memory, and knows whose an address is."""

import collections
import contextlib
import ctypes
import functools
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from cuda.bindings import driver as api

from nbgpu.backend import DEFAULT_STREAM, out_of_memory
from nbgpu.cuda.gpu import LEGACY_STREAM, Gpu
from nbgpu.dtypes import Array

POOL_SHARE = 16  # Up to this fraction of the GPU stays in the pool, for the next allocation, when it is freed.
GAP_BYTES = 256  # After each buffer, so that an overrun through a pointer of unknown origin lands in no other.
LARGEST_CACHED_BYTES, CACHE_BYTES = 192 << 20, 256 << 20
MOST_IN_BATCH, BATCH_BYTES = 32, 4 << 20
IDLE_WEIGHT_BYTES = 1 << 20


class GpuMemory:
    __slots__ = ("__weakref__", "address", "owner", "size_bytes")

    def __init__(self, address: int, size_bytes: int, owner: object = None) -> None:
        self.address, self.size_bytes, self.owner = address, size_bytes, owner

    @property
    def position(self) -> int:
        return self.address

    def view(self, offset_bytes: int, size_bytes: int) -> "GpuMemory":
        return GpuMemory(self.address + offset_bytes, size_bytes, self)


class DriverBlock(weakref.ref[GpuMemory]):
    """Memory from the driver, and its user. When a small one's user goes, its callback puts it in a free list."""

    __slots__ = ("address",)
    address: int  # Zero once it has been lent, and so must not be used again.


class Allocator:
    """Reuses and frees in the default stream's order, so memory outlives the work that was queued on it."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._pool = self._create_pool() if gpu.attribute("MEMORY_POOLS_SUPPORTED") else None
        self._blocks: dict[int, DriverBlock] = {}  # By address.
        # By capacity. The negative of one is for the blocks that `_order` has made ready.
        self._free_lists: dict[int, list[Any]] = collections.defaultdict(list)
        self._count = 0  # Of all allocations so far.
        self._barrier = gpu.call(api.cuEventCreate, api.CUevent_flags.CU_EVENT_DISABLE_TIMING)

    def allocate(self, size_bytes: int) -> GpuMemory:
        """Memory that was dropped lately is used again with no call of the driver, so loops stay quick."""
        capacity = _capacity_for(size_bytes)
        if capacity > LARGEST_CACHED_BYTES:
            return self._allocate_large(size_bytes)
        free_list = self._free_lists[capacity]
        ready = (self._free_lists[-capacity] or self._order(capacity)) if self._gpu.ordered_streams else free_list
        try:
            address = ready.pop().address if ready else 0
        except IndexError:  # Another thread was quicker.
            address = 0
        memory = object.__new__(GpuMemory)  # Skips `__init__`, whose call would slow every allocation.
        memory.address = address = address or self._from_driver(capacity, size_bytes)
        memory.size_bytes, memory.owner = size_bytes, None
        block = self._blocks[address] = DriverBlock(memory, free_list.append)
        block.address = address
        self._count += 1
        return memory

    def allocate_for_ever(self, size_bytes: int) -> GpuMemory:
        """Returns zeros, which any stream can use at once."""
        address = int(self._gpu.call(api.cuMemAlloc, size_bytes))
        self._gpu.clear(address, size_bytes)
        return GpuMemory(address, size_bytes)

    def allocate_host(self, size_bytes: int) -> Array:
        self._gpu.collect()
        flags = api.CU_MEMHOSTALLOC_PORTABLE | api.CU_MEMHOSTALLOC_DEVICEMAP
        status, pointer = api.cuMemHostAlloc(min(max(size_bytes, 1), 1 << 62), flags)
        if status == api.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise out_of_memory(size_bytes, "this computer cannot pin so many")
        if status:
            raise self._gpu.failure(status, "pinning memory")
        return self._as_array(int(pointer), size_bytes, api.cuMemFreeHost)

    def allocate_managed(self, size_bytes: int) -> Array:
        if size_bytes > self.free_bytes():  # The driver would agree, and then the GPU may thrash or hang.
            raise self._shortage(size_bytes)
        pointer = self._gpu.call(api.cuMemAllocManaged, max(size_bytes, 1), api.CUmemAttach_flags.CU_MEM_ATTACH_GLOBAL)
        return self._as_array(int(pointer), size_bytes, api.cuMemFree)

    def register_host(self, address: int, size_bytes: int) -> GpuMemory:
        gpu = self._gpu
        gpu.collect()  # It may still be registered from before.
        gpu.call(
            api.cuMemHostRegister,
            address,
            size_bytes,
            api.CU_MEMHOSTREGISTER_PORTABLE | api.CU_MEMHOSTREGISTER_DEVICEMAP,
        )
        memory = GpuMemory(int(gpu.call(api.cuMemHostGetDevicePointer, address, 0)), size_bytes)

        def unregister() -> None:
            gpu.wait()
            api.cuMemHostUnregister(address)

        gpu.release_later(memory, unregister)
        return memory

    def note_lent(self, memory: object) -> None:
        """Another library may use it on streams that we know nothing of, so it is freed only once the GPU is idle."""
        while isinstance(memory, GpuMemory) and memory.owner is not None:
            memory = memory.owner
        if isinstance(memory, GpuMemory) and (block := self._blocks.get(memory.address)) and block.address:
            block = self._blocks[memory.address] = DriverBlock(memory)
            block.address = 0
            self._release_when_idle(memory, functools.partial(self._free, memory.address), memory.size_bytes)

    def ranges(self) -> list[tuple[int, int]]:
        """Returns the start and size of each live buffer, in order."""
        users = (block() for block in list(self._blocks.values()))
        return sorted((memory.address, memory.size_bytes) for memory in users if memory)

    def version(self) -> object:
        """It changes whenever `ranges` does."""
        return self._count, len(self._blocks), self._cached_bytes()

    def foreign_range(self, address: int) -> range | None:
        """Returns the mapped allocation that holds `address`, if there is one and it is not part of our pool."""
        names = ("RANGE_START_ADDR", "RANGE_SIZE", "MEMPOOL_HANDLE", "MAPPED")
        answers = [
            api.cuPointerGetAttribute(getattr(api.CUpointer_attribute, f"CU_POINTER_ATTRIBUTE_{name}"), address)
            for name in names
        ]
        start, size_bytes, pool, is_mapped = (0 if status or value is None else int(value) for status, value in answers)
        if not is_mapped or start in self._blocks or (self._pool is not None and pool == int(self._pool)):
            return None
        # Of a reserved range, only parts may be mapped.
        status, mapped, mapped_bytes = api.cuMemGetAddressRange(address)
        if status or not 0 <= address - int(mapped) < mapped_bytes:
            return range(start, start + size_bytes)
        return range(max(start, int(mapped)), min(start + size_bytes, int(mapped) + mapped_bytes))

    def free_bytes(self) -> int:
        """What waits to be used again counts as free."""
        self.collect(0)
        reserved, used = (self._pool_bytes(name) for name in ("RESERVED", "USED"))
        return self._gpu.call(api.cuMemGetInfo)[0] + reserved - used

    def collect(self, kept_bytes: int = CACHE_BYTES) -> None:
        self._gpu.collect()
        if self._cached_bytes() > kept_bytes and not self._gpu.is_capturing(DEFAULT_STREAM):
            for free_list in list(self._free_lists.values()):
                with contextlib.suppress(IndexError):
                    while True:
                        self._free(free_list.pop().address)

    def empty_cache(self) -> None:
        self.collect(0)
        self._gpu.wait_for_all()
        if self._pool is not None:
            self._gpu.wait()
            self._gpu.call(api.cuMemPoolTrimTo, self._pool, 0)

    def _allocate_large(self, size_bytes: int) -> GpuMemory:
        memory = GpuMemory(self._from_driver(size_bytes + GAP_BYTES, size_bytes), size_bytes)
        block = self._blocks[memory.address] = DriverBlock(memory)
        block.address = memory.address
        self._gpu.release_later(memory, functools.partial(self._free_unless_lent, memory.address, block))
        self._count += 1
        return memory

    def _from_driver(self, capacity: int, size_bytes: int) -> int:
        gpu = self._gpu
        with gpu.current():
            self.collect()
            for is_last_try in (False, True) if size_bytes <= gpu.info.memory_bytes else ():
                if is_last_try:
                    self.empty_cache()
                if self._pool is None:
                    status, pointer = api.cuMemAlloc(capacity)
                elif gpu.is_capturing(DEFAULT_STREAM):  # Any call on the default stream would ruin the graph.
                    status, pointer = api.cuMemAllocFromPoolAsync(capacity, self._pool, gpu.side_stream)
                    gpu.call(api.cuStreamSynchronize, gpu.side_stream)
                else:
                    status, pointer = api.cuMemAllocFromPoolAsync(capacity, self._pool, LEGACY_STREAM)
                if not status:
                    return int(pointer)
                if status != api.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
                    raise gpu.failure(status, "allocating memory")
            raise self._shortage(size_bytes)

    def _order(self, capacity: int) -> list[Any]:
        """Returns free blocks whose old users, on any stream, come before all later work.

        That takes a call on the default stream, so small blocks wait until there are enough to share one.
        """
        free_list, ready = self._free_lists[capacity], self._free_lists[-capacity]
        if len(free_list) >= min(MOST_IN_BATCH, BATCH_BYTES // capacity + 1):
            taken = []
            with contextlib.suppress(IndexError):
                while True:
                    taken.append(free_list.pop())
            with self._gpu.current():
                failed = self._gpu.is_capturing(DEFAULT_STREAM) or api.cuEventRecord(self._barrier, LEGACY_STREAM)[0]
            (free_list if failed else ready).extend(taken)
        return ready

    def _shortage(self, size_bytes: int) -> Exception:
        return out_of_memory(size_bytes, f"the {self._gpu.info.name} has {self.free_bytes():,} free")

    def _cached_bytes(self) -> int:
        return sum(abs(capacity) * len(blocks) for capacity, blocks in list(self._free_lists.items()))

    def _as_array(self, address: int, size_bytes: int, free: Callable[[int], object]) -> Array:
        block: Any = (ctypes.c_char * size_bytes).from_address(address)
        self._release_when_idle(block, functools.partial(free, address), size_bytes)
        return np.frombuffer(block, np.uint8)

    def _release_when_idle(self, owner: object, release: Callable[[], object], size_bytes: int) -> None:
        self._gpu.release_when_idle(owner, release, size_bytes + IDLE_WEIGHT_BYTES)

    def _free_unless_lent(self, address: int, block: DriverBlock) -> None:
        if self._blocks.get(address) is block:
            self._free(address)

    def _free(self, address: int) -> None:
        del self._blocks[address]
        if self._pool is None:
            self._gpu.wait()
            api.cuMemFree(address)
        else:
            api.cuMemFreeAsync(address, LEGACY_STREAM)

    def _pool_bytes(self, name: str) -> int:
        key = getattr(api.CUmemPool_attribute, f"CU_MEMPOOL_ATTR_{name}_MEM_CURRENT")
        return 0 if self._pool is None else int(self._gpu.call(api.cuMemPoolGetAttribute, self._pool, key))

    def _create_pool(self) -> Any:
        properties = api.CUmemPoolProps()
        properties.allocType = api.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = api.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = self._gpu.ordinal
        pool = self._gpu.call(api.cuMemPoolCreate, properties)
        kept_bytes = api.cuuint64_t(self._gpu.info.memory_bytes // POOL_SHARE)
        self._gpu.call(
            api.cuMemPoolSetAttribute, pool, api.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, kept_bytes
        )
        return pool


@functools.lru_cache(maxsize=1024)
def _capacity_for(size_bytes: int) -> int:
    needed = size_bytes + GAP_BYTES
    return (needed | (1 << needed.bit_length() - 4) - 1 | 511) + 1  # Eight sizes to each power of two.
