"""Surface objects. Each is the address of the record that `include/nbgpu/detail/surfaces.cuh` reads."""

import ctypes
import struct

import numpy as np

from nbgpu.programs.api import allocation
from nbgpu.programs.api.arrays import SURFACE_LOAD_STORE, CudaArray
from nbgpu.programs.api.state import Runtime
from nbgpu.programs.api.table import Address, CallFailed, Handle, Status, api, put
from nbgpu.programs.api.textures import ARRAY, Resource

RECORD = struct.Struct("<Q3i4x")


@api("cudaCreateSurfaceObject")
def create(runtime: Runtime, result: Address, resource_at: Address) -> None:
    put(result, 0)
    if not resource_at or (resource := Resource.from_address(resource_at)).type != ARRAY:
        raise CallFailed(Status.InvalidValue, "needs a CUDA array", "Set the resType to cudaResourceTypeArray.")
    array = runtime.find(resource.start, CudaArray)
    if not array.flags & SURFACE_LOAD_STORE:
        raise CallFailed(Status.InvalidValue, "is given an array that was allocated without cudaArraySurfaceLoadStore")
    row_bytes, (_, height, depth) = array.layout.row_bytes, array.layout.extent
    allocation.allocate(runtime, result, RECORD.size)
    handle = ctypes.c_uint64.from_address(result).value
    memory = runtime.addresses.live[handle].memory
    assert memory
    runtime.backend.upload(memory, np.frombuffer(RECORD.pack(array.address, row_bytes, height, depth), np.uint8))
    runtime.surfaces[handle] = array.region((0, 0, 0), row_bytes, height, depth).refresh
    runtime.loader.forget_repeats()


@api("cudaDestroySurfaceObject")
def destroy(runtime: Runtime, handle: Handle) -> None:
    if handle:
        if not runtime.surfaces.pop(handle, None):
            problem = "is given a surface object that was never created, or has been destroyed"
            raise CallFailed(Status.InvalidValue, problem)
        allocation.free(runtime, handle)
