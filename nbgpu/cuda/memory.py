"""Allocates a GPU's memory."""

from dataclasses import dataclass
from typing import Any

from cuda.bindings import driver as api

from nbgpu.backend import out_of_memory
from nbgpu.cuda.gpu import Gpu

POOL_SHARE = 16  # Up to this fraction of the GPU stays in the pool, for the next allocation, when it is freed.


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


class Allocator:
    """Frees in stream order, so memory outlives the work that was queued on it."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._pool = self._create_pool() if gpu.attribute("MEMORY_POOLS_SUPPORTED") else None

    def allocate(self, size_bytes: int) -> GpuMemory:
        gpu = self._gpu
        gpu.collect()
        if size_bytes <= gpu.info.memory_bytes:
            # Even an empty buffer needs an address that is not null.
            if self._pool is None:
                status, address = api.cuMemAlloc(max(size_bytes, 1))
            else:
                status, address = api.cuMemAllocFromPoolAsync(max(size_bytes, 1), self._pool, gpu.stream)
            if not status:
                memory = GpuMemory(int(address), size_bytes)
                gpu.release_later(memory, lambda: self._free(address))
                return memory
            if status != api.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
                raise gpu.failure(status, "allocating memory")
        raise out_of_memory(size_bytes, f"the {gpu.info.name} has {self.free_bytes():,} free")

    def free_bytes(self) -> int:
        self._gpu.collect()
        if self._pool is not None:
            self._gpu.wait()
            self._gpu.call(api.cuMemPoolTrimTo, self._pool, 0)
        return self._gpu.call(api.cuMemGetInfo)[0]

    def _free(self, address: Any) -> None:
        if self._pool is None:
            self._gpu.wait()
            api.cuMemFree(address)
        else:
            api.cuMemFreeAsync(address, self._gpu.stream)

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
