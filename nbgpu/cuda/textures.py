"""Has the driver make a texture object, and the CUDA array behind it."""

import functools
from typing import Any

from cuda.bindings import driver as api

from nbgpu.backend import DEFAULT_STREAM, Memory, Stream, out_of_memory
from nbgpu.cuda.gpu import LEGACY_STREAM, Gpu
from nbgpu.cuda.memory import IDLE_WEIGHT_BYTES
from nbgpu.ptx.textures import ADDRESS_MODES, Box, SamplerState, TexelLayout

FORMATS = {"float16": "HALF", "float32": "FLOAT"}
FORMATS |= {f"{u}int{bits}": f"{'UN' * len(u)}SIGNED_INT{bits}" for u in ("", "u") for bits in (8, 16, 32)}


class GpuTexture:
    """Owns a texture object and its CUDA array, and keeps the memory alive. The GPU must be `current`."""

    def __init__(self, gpu: Gpu, memory: Memory, layout: TexelLayout, sampler: SamplerState) -> None:
        self._gpu, self._memory, self._layout = gpu, memory, layout
        gpu.collect()
        self._array = self._create_array() if layout.resource == "array" else None
        self.handle = int(gpu.call(api.cuTexObjectCreate, self._resource(), _described(sampler), None))
        self._release_at_end(api.cuTexObjectDestroy, self.handle, IDLE_WEIGHT_BYTES)
        width, height, depth = layout.extent
        self.refresh((range(width), range(height), range(depth)), DEFAULT_STREAM)

    def refresh(self, box: Box, stream: Stream) -> None:
        if self._array is None:
            return
        layout, (x, y, z), copy = self._layout, box, api.CUDA_MEMCPY3D()
        copy.srcMemoryType, copy.srcDevice = api.CUmemorytype.CU_MEMORYTYPE_DEVICE, self._memory.address
        copy.srcPitch, copy.srcHeight = layout.row_bytes, layout.extent[1]
        copy.dstMemoryType, copy.dstArray = api.CUmemorytype.CU_MEMORYTYPE_ARRAY, self._array
        copy.srcXInBytes = copy.dstXInBytes = x.start * layout.texel_bytes
        copy.srcY, copy.srcZ = copy.dstY, copy.dstZ = y.start, z.start
        copy.WidthInBytes, copy.Height, copy.Depth = len(x) * layout.texel_bytes, len(y), len(z)
        self._gpu.enter_and_call(api.cuMemcpy3DAsync, copy, stream or LEGACY_STREAM)

    def _create_array(self) -> Any:
        layout, description = self._layout, api.CUDA_ARRAY3D_DESCRIPTOR()
        description.Format, description.NumChannels = _format(layout), layout.channels
        # The driver takes zero for a dimension that the array lacks.
        width, height, depth = layout.extent
        rank = len(layout.size) - layout.is_layered
        description.Width, description.Height = width, height * (rank > 1)
        description.Depth = depth * (rank > 2 or layout.is_layered)
        description.Flags = api.CUDA_ARRAY3D_LAYERED * layout.is_layered | api.CUDA_ARRAY3D_CUBEMAP * layout.is_cube
        status, array = api.cuArray3DCreate(description)
        if status == api.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise out_of_memory(layout.span_bytes, f"the {self._gpu.info.name} has no room for the texture")
        if status:
            raise self._gpu.failure(status, "allocating a texture")
        self._release_at_end(api.cuArrayDestroy, array, layout.span_bytes)
        return array

    def _resource(self) -> Any:
        layout, resource = self._layout, api.CUDA_RESOURCE_DESC()
        if self._array is not None:
            resource.resType, resource.res.array.hArray = api.CUresourcetype.CU_RESOURCE_TYPE_ARRAY, self._array
            return resource
        if layout.resource == "linear":
            resource.resType, memory = api.CUresourcetype.CU_RESOURCE_TYPE_LINEAR, resource.res.linear
            memory.sizeInBytes = layout.span_bytes
        else:
            resource.resType, memory = api.CUresourcetype.CU_RESOURCE_TYPE_PITCH2D, resource.res.pitch2D
            (memory.width, memory.height), memory.pitchInBytes = layout.size, layout.row_bytes
        memory.devPtr, memory.format, memory.numChannels = self._memory.address, _format(layout), layout.channels
        return resource

    def _release_at_end(self, destroy: Any, subject: object, weight_bytes: int) -> None:
        """A queued kernel may still read it."""
        self._gpu.release_when_idle(self, functools.partial(destroy, subject), weight_bytes)


def _format(layout: TexelLayout) -> Any:
    return getattr(api.CUarray_format, f"CU_AD_FORMAT_{FORMATS[layout.dtype.name]}")


def _described(sampler: SamplerState) -> Any:
    description = api.CUDA_TEXTURE_DESC()
    description.addressMode = [api.CUaddress_mode(ADDRESS_MODES.index(mode)) for mode in sampler.address]
    description.filterMode = api.CUfilter_mode(int(sampler.is_linear))
    description.borderColor = list(sampler.border)
    description.flags = api.CU_TRSF_NORMALIZED_COORDINATES * sampler.is_normalized
    description.flags |= api.CU_TRSF_READ_AS_INTEGER * (not sampler.scales_integers)
    return description
