"""CUDA arrays, and their channel descriptors. Each array is kept as rows in ordinary device memory."""

import ctypes
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import numpy as np

from nbgpu.backend import Step, Stream, TextureObject
from nbgpu.dtypes import DType
from nbgpu.programs.api import allocation
from nbgpu.programs.api.allocation import CudaExtent
from nbgpu.programs.api.state import Runtime, in_turn
from nbgpu.programs.api.table import Address, CallFailed, Handle, Int, Size, Status, api, put
from nbgpu.ptx.textures import CHANNEL_TYPES, FACES, Box, TexelLayout, most_size
from nbgpu.sizes import ceil_div

KINDS = ("int", "uint", "float")  # By `cudaChannelFormatKind`.
LAYERED, SURFACE_LOAD_STORE, CUBE_MAP = 1, 2, 4  # Among the flags. The others only allow more uses.


class ChannelFormat(ctypes.Structure):
    _fields_ = (("bits", ctypes.c_int * 4), ("kind", ctypes.c_int))


@dataclass(eq=False)
class CudaArray:
    noun: ClassVar[str] = "a CUDA array"
    layout: TexelLayout
    address: int  # The program never learns it.
    format: bytes
    extent: bytes
    flags: int
    textures: list[TextureObject] = field(default_factory=list)

    def region(self, corner: tuple[int, int, int], width_bytes: int, height: int, depth: int = 1) -> "ArrayRegion":
        """Checks the part that a copy touches. `corner` has its x in bytes."""
        (x, y, z), layout = corner, self.layout
        texels = range(x // layout.texel_bytes, ceil_div(x + width_bytes, layout.texel_bytes))
        box = texels, range(y, y + height), range(z, z + depth)
        if any(axis.stop > size for axis, size in zip(box, layout.extent)):
            wanted, own = (" by ".join(map(str, sizes)) for sizes in ([axis.stop for axis in box], layout.extent))
            cure = "cudaMemcpy3D counts an array's width in texels; the other copies count it in bytes."
            raise CallFailed(Status.InvalidValue, f"reaches {wanted} texels into an array that has {own}", cure)
        return ArrayRegion(self, box, self.address + (z * layout.extent[1] + y) * layout.row_bytes + x)


class ArrayRegion(NamedTuple):
    array: CudaArray
    box: Box
    address: int  # Of its first texel.

    def refresh(self, stream: Stream) -> None:
        """Makes the array's textures see what has been written here."""
        for texture in self.array.textures if all(self.box) else ():
            texture.refresh(self.box, stream)

    def written_by(self, copy: Step) -> Step:
        return in_turn([copy, self.refresh])


@api("cudaMallocArray")
def allocate_array(runtime: Runtime, result: Address, format: Address, width: Size, height: Size, flags: Int) -> None:
    allocate_box(runtime, result, format, CudaExtent(width, height, 0), flags)


@api("cudaMalloc3DArray")
def allocate_box(runtime: Runtime, result: Address, format: Address, extent: CudaExtent, flags: Int) -> None:
    put(result, 0)
    dtype, channels = texel_of(runtime, format)
    is_layered, sizes = bool(flags & LAYERED), (extent.width, extent.height, extent.depth)
    if not extent.width or (not extent.depth if is_layered else extent.depth and not extent.height):
        raise CallFailed(Status.InvalidValue, f"is given the extent {sizes}, in which a size that it needs is zero")
    is_cube, has_faces = bool(flags & CUBE_MAP), extent.depth % FACES == 0 if is_layered else extent.depth == FACES
    if is_cube and (extent.width != extent.height or not has_faces):
        raise CallFailed(Status.InvalidValue, f"is given the extent {sizes}, but a cube map has {FACES} square faces")
    layout = TexelLayout(dtype, channels, tuple(filter(None, sizes)), "array", is_layered, is_cube=is_cube)
    require_within_limits(layout)
    address = ctypes.c_uint64()
    allocation.allocate(runtime, ctypes.addressof(address), layout.span_bytes)
    described = bytes(ChannelFormat.from_address(format)), bytes(extent), flags
    put(result, runtime.new_handle(CudaArray(layout, address.value, *described)))


@api("cudaFreeArray")
def free_array(runtime: Runtime, handle: Handle) -> None:
    if handle:
        allocation.free(runtime, runtime.find(handle, CudaArray).address)
        runtime.destroy(handle, CudaArray)


@api("cudaArrayGetInfo")
def describe_array(runtime: Runtime, format: Address, extent: Address, flags: Address, handle: Handle) -> None:
    array = runtime.find(handle, CudaArray)
    for result, content in ((format, array.format), (extent, array.extent), (flags, bytes(ctypes.c_int(array.flags)))):
        if result:
            ctypes.memmove(result, content, len(content))


@api("cudaGetChannelDesc")
def get_format(runtime: Runtime, result: Address, handle: Handle) -> None:
    describe_array(runtime, result, 0, 0, handle)


def texel_of(runtime: Runtime, format_address: int) -> tuple[DType, int]:
    """Returns the type of a channel, and how many there are."""
    if not format_address:
        raise CallFailed(Status.InvalidValue, "has a null pointer for its channel descriptor")
    format = ChannelFormat.from_address(format_address)
    if format.kind > len(KINDS):  # The one after those is `cudaChannelFormatKindNone`.
        raise runtime.unsupported("a packed, compressed or planar format of texel")
    bits, name = list(format.bits), f"{KINDS[format.kind] if 0 <= format.kind < len(KINDS) else ''}{format.bits[0]}"
    channels = bits.count(bits[0])
    if name not in CHANNEL_TYPES or channels == 3 or any(bits[channels:]):
        cure = "A texel has 1, 2 or 4 equal channels: floats of 16 or 32 bits, or integers of 8 to 32."
        raise CallFailed(Status.InvalidChannelDescriptor, f"is given channels of {tuple(bits)} bits", cure)
    return np.dtype(name), channels


def require_within_limits(layout: TexelLayout) -> None:
    if not all(size <= most for size, most in zip(layout.size, most_size(layout))):
        own, most = (" by ".join(f"{size:,}" for size in sizes) for sizes in (layout.size, most_size(layout)))
        raise CallFailed(Status.InvalidValue, f"is given {own} texels, but takes at most {most}")
