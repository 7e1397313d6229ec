"""Texture objects, over CUDA arrays and over linear or pitched memory."""

import ctypes
from dataclasses import dataclass

from nbgpu.backend import Memory, TextureObject
from nbgpu.programs.api.arrays import ChannelFormat, CudaArray, require_within_limits, texel_of
from nbgpu.programs.api.state import Runtime
from nbgpu.programs.api.table import Address, CallCorrupts, CallFailed, Handle, Status, api, put
from nbgpu.ptx.textures import ADDRESS_MODES, PITCH_ALIGNMENT_BYTES, START_ALIGNMENT_BYTES, SamplerState, TexelLayout

ARRAY, MIPMAPS, LINEAR, PITCHED = range(4)  # `cudaResourceType`.


class Resource(ctypes.Structure):
    """`cudaResourceDesc`, as pitched memory fills it. Linear memory has its size in bytes for `width`."""

    _fields_ = (
        ("type", ctypes.c_int),
        ("start", ctypes.c_uint64),  # Or an array's handle.
        ("format", ChannelFormat),
        *((name, ctypes.c_size_t) for name in ("width", "height", "pitch_bytes")),
    )


class TextureDescription(ctypes.Structure):
    """`cudaTextureDesc`."""

    _fields_ = (
        ("address_modes", ctypes.c_uint * 3),
        *((name, ctypes.c_int) for name in ("is_linear", "scales_integers", "is_srgb")),
        ("border", ctypes.c_float * 4),
        ("is_normalized", ctypes.c_int),
        ("for_mipmaps", ctypes.c_int * 6),
        ("is_seamless", ctypes.c_int),
    )


@dataclass(eq=False)
class ProgramTexture:
    texture: TextureObject
    array: CudaArray | None
    resource: bytes
    description: bytes


@api("cudaCreateTextureObject")
def create(runtime: Runtime, result: Address, resource_at: Address, description_at: Address, view: Address) -> None:
    put(result, 0)
    if not resource_at or not description_at:
        raise CallFailed(Status.InvalidValue, "has a null pointer for a description")
    resource, description = Resource.from_address(resource_at), TextureDescription.from_address(description_at)
    if view or description.is_srgb or resource.type == MIPMAPS:
        raise runtime.unsupported("a texture with mipmaps, sRGB or a resource view")
    array = runtime.find(resource.start, CudaArray) if resource.type == ARRAY else None
    layout = array.layout if array else _layout_in_memory(runtime, resource)
    if layout.is_cube and description.is_seamless and description.is_linear:
        raise runtime.unsupported("seamless filtering of a cube map")
    sampler = _sampler(description, layout)
    memory, layout = _memory(runtime, array.address if array else resource.start, layout)
    if array:  # A GPU copies the array now, and any stream may have written it, or may read it next.
        runtime.backend.synchronize()
    texture = runtime.backend.create_texture(memory, layout, sampler)
    if array:
        runtime.backend.synchronize()
        array.textures.append(texture)
    runtime.textures[texture.handle] = ProgramTexture(texture, array, bytes(resource), bytes(description))
    put(result, texture.handle)


@api("cudaDestroyTextureObject")
def destroy(runtime: Runtime, handle: Handle) -> None:
    if handle:
        if array := (own := _find(runtime, handle)).array:
            array.textures.remove(own.texture)
        del runtime.textures[handle]


@api("cudaGetTextureObjectResourceDesc")
def get_resource(runtime: Runtime, result: Address, handle: Handle) -> None:
    ctypes.memmove(result, _find(runtime, handle).resource, ctypes.sizeof(Resource))


@api("cudaGetTextureObjectTextureDesc")
def get_description(runtime: Runtime, result: Address, handle: Handle) -> None:
    ctypes.memmove(result, _find(runtime, handle).description, ctypes.sizeof(TextureDescription))


def _find(runtime: Runtime, handle: int) -> ProgramTexture:
    if not isinstance(texture := runtime.textures.get(handle), ProgramTexture):
        raise CallFailed(Status.InvalidValue, "is given a texture object that was never created, or has been destroyed")
    return texture


def _layout_in_memory(runtime: Runtime, resource: Resource) -> TexelLayout:
    if resource.type not in (LINEAR, PITCHED):
        cure = "Set the whole cudaResourceDesc to zero first, and then its resType."
        raise CallFailed(Status.InvalidValue, f"is given {resource.type}, which is no cudaResourceType", cure)
    dtype, channels = texel_of(runtime, ctypes.addressof(resource.format))
    if resource.start % START_ALIGNMENT_BYTES:
        problem = f"is given memory that does not start on a multiple of {START_ALIGNMENT_BYTES} bytes"
        raise CallFailed(Status.InvalidValue, problem, "Pass the start of an allocation, and offset the coordinates.")
    if resource.type == LINEAR:
        layout = TexelLayout(dtype, channels, (resource.width // (channels * dtype.itemsize),), "linear")
    else:
        layout = TexelLayout(dtype, channels, (resource.width, resource.height), "pitched", False, resource.pitch_bytes)
        if resource.pitch_bytes % PITCH_ALIGNMENT_BYTES:
            cure = f"It must be a multiple of {PITCH_ALIGNMENT_BYTES}: allocate with cudaMallocPitch."
            raise CallFailed(Status.InvalidValue, f"is given a pitch of {resource.pitch_bytes} bytes", cure)
    require_within_limits(layout)
    return layout


def _memory(runtime: Runtime, start: int, layout: TexelLayout) -> tuple[Memory, TexelLayout]:
    """CUDA lets a texture overrun its memory. Texture reads have no guards, so we cut it short, and say so."""
    if not start:
        raise CallFailed(Status.InvalidValue, "is given a null pointer for its texels")
    allocation = runtime.addresses.around(start)
    if not allocation or not allocation.memory:
        raise CallCorrupts("is given a pointer to no memory of CUDA's", "Pass the pointer that cudaMalloc gave.")
    if layout.span_bytes > (room := allocation.end - start):
        headline = f"a texture spans {layout.span_bytes} bytes, but its memory has {room}"
        runtime.warn(headline, *runtime.history(allocation), "It is cut to what fits.")
        width, *rows = layout.size
        width = min(width, room // layout.texel_bytes)
        rows = [min(count, 1 + (room - width * layout.texel_bytes) // layout.row_bytes) for count in rows]
        layout = layout._replace(size=(width, *rows))
    return allocation.memory.view(start - allocation.start, max(layout.span_bytes, 0)), layout


def _sampler(description: TextureDescription, layout: TexelLayout) -> SamplerState:
    is_integer = layout.dtype.kind != "f"
    if max(description.address_modes) >= len(ADDRESS_MODES):
        raise CallFailed(Status.InvalidValue, "is given a bad address mode", "Set the cudaTextureDesc to zero first.")
    if description.scales_integers and (not is_integer or layout.dtype.itemsize == 4):
        problem = f"is told cudaReadModeNormalizedFloat, which is for integers of 8 or 16 bits, not {layout.dtype}"
        raise CallFailed(Status.InvalidNormSetting, problem)
    if description.is_linear and is_integer and not description.scales_integers:
        cure = "Only floats can be blended: use float texels, or cudaReadModeNormalizedFloat."
        raise CallFailed(Status.InvalidFilterSetting, "is told to filter integers linearly", cure)
    return SamplerState(
        bool(description.is_linear),
        tuple(ADDRESS_MODES[mode] for mode in description.address_modes),
        bool(description.is_normalized),
        bool(description.scales_integers),
        tuple(description.border),
    )
