"""Allocates a GPU's memory, and knows whose an address is."""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from cuda.bindings import driver as api

from nbgpu.backend import DEFAULT_STREAM, out_of_memory
from nbgpu.cuda.gpu import Gpu
from nbgpu.dtypes import Array

POOL_SHARE = 16  # Up to this fraction of the GPU stays in the pool, for the next allocation, when it is freed.
RECENT_RELEASES = 4
GAP_BYTES = 256  # After each buffer, so that an overrun through a pointer of unknown origin lands in no other.


@dataclass(eq=False)
class GpuMemory:
    address: int
    size_bytes: int
    owner: object = None

    @property
    def position(self) -> int:
        return self.address

    def view(self, offset_bytes: int, size_bytes: int) -> "GpuMemory":
        return GpuMemory(self.address + offset_bytes, size_bytes, self)


@dataclass(slots=True)
class Release:
    """A note to free an allocation, which says enough for it to be used again instead."""

    free: Callable[[int], None]
    address: int
    size_bytes: int

    def __call__(self) -> None:
        self.free(self.address)


class Allocation(GpuMemory):
    """It does for itself what `Gpu.release_later` would, in a fraction of the time."""

    def __init__(self, release: Release, gpu: Gpu) -> None:
        self.address, self.size_bytes, self._release, self._gpu = release.address, release.size_bytes, release, gpu

    def __del__(self) -> None:
        self._gpu.garbage.append(self._release)


class Allocator:
    """Frees in the default stream's order, so memory outlives the work that was queued on it."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._pool = self._create_pool() if gpu.attribute("MEMORY_POOLS_SUPPORTED") else None
        self.sizes: dict[int, int] = {}  # Of what is allocated, by address.
        self._lent: set[int] = set()

    def reuse(self, size_bytes: int) -> GpuMemory | None:
        """Returns memory of this size that was dropped just now. It asks the driver nothing, so loops stay quick."""
        garbage = self._gpu.garbage
        if self._gpu.ordered_streams:  # Only a call on the default stream would put its new users after its old ones.
            return None
        for _ in range(RECENT_RELEASES):
            try:
                note = garbage.pop()
            except IndexError:
                break
            if type(note) is Release and note.size_bytes == size_bytes and note.address not in self._lent:
                return Allocation(note, self._gpu)
            garbage.appendleft(note)
        return None

    def allocate(self, size_bytes: int) -> GpuMemory:
        gpu = self._gpu
        gpu.collect()
        for is_last_try in (False, True) if size_bytes <= gpu.info.memory_bytes else ():
            if is_last_try:
                self.empty_cache()
            if self._pool is None:
                status, pointer = api.cuMemAlloc(size_bytes + GAP_BYTES)
            else:
                status, pointer = api.cuMemAllocFromPoolAsync(size_bytes + GAP_BYTES, self._pool, DEFAULT_STREAM)
            if not status:
                return self._adopt(int(pointer), size_bytes)
            if status != api.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
                raise gpu.failure(status, "allocating memory")
        raise out_of_memory(size_bytes, f"the {gpu.info.name} has {self.free_bytes():,} free")

    def allocate_host(self, size_bytes: int) -> Array:
        gpu = self._gpu
        gpu.collect()
        status, pointer = api.cuMemHostAlloc(
            min(max(size_bytes, 1), 1 << 62), api.CU_MEMHOSTALLOC_PORTABLE | api.CU_MEMHOSTALLOC_DEVICEMAP
        )
        if status == api.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise out_of_memory(size_bytes, "this computer cannot pin so many")
        if status:
            raise gpu.failure(status, "pinning memory")
        block: Any = (ctypes.c_char * size_bytes).from_address(int(pointer))
        gpu.release_later(
            block, lambda: gpu.release_when_idle(lambda: api.cuMemFreeHost(pointer), size_bytes + (1 << 20))
        )
        return np.frombuffer(block, np.uint8)

    def note_lent(self, memory: object) -> None:
        """Another library may use it on streams that we know nothing of."""
        while isinstance(memory, GpuMemory):
            if memory.owner is None:
                self._lent.add(memory.address)
            memory = memory.owner

    def foreign_range(self, address: int) -> range | None:
        """Returns the allocation that holds `address`, if there is one and it is not part of our pool."""
        names = ("RANGE_START_ADDR", "RANGE_SIZE", "MEMPOOL_HANDLE", "MAPPED")
        answers = [
            api.cuPointerGetAttribute(getattr(api.CUpointer_attribute, f"CU_POINTER_ATTRIBUTE_{name}"), address)
            for name in names
        ]
        start, size_bytes, pool, is_mapped = (0 if status or value is None else int(value) for status, value in answers)
        if not is_mapped or start in self.sizes or (self._pool is not None and pool == int(self._pool)):
            return None
        return range(start, start + size_bytes)

    def free_bytes(self) -> int:
        """What waits in the pool counts as free."""
        self._gpu.collect()
        reserved, used = (self._pool_bytes(name) for name in ("RESERVED", "USED"))
        return self._gpu.call(api.cuMemGetInfo)[0] + reserved - used

    def empty_cache(self) -> None:
        self._gpu.collect()
        self._gpu.wait_for_all()
        if self._pool is not None:
            self._gpu.wait()
            self._gpu.call(api.cuMemPoolTrimTo, self._pool, 0)

    def _adopt(self, address: int, size_bytes: int) -> GpuMemory:
        self.sizes[address] = size_bytes
        return Allocation(Release(self._free, address, size_bytes), self._gpu)

    def _free(self, address: int) -> None:
        if address in self._lent:
            self._lent.remove(address)
            self._gpu.release_when_idle(lambda: self._free(address), self.sizes[address] + (1 << 20))
            return
        del self.sizes[address]
        if self._pool is None:
            self._gpu.wait()
            api.cuMemFree(address)
        else:
            api.cuMemFreeAsync(address, DEFAULT_STREAM)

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
