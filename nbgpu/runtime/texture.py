"""An array for a kernel to sample, through the GPU's texture units."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nbgpu import dtypes
from nbgpu.backend import Backend, Memory, TextureObject
from nbgpu.dtypes import Array, DType
from nbgpu.errors import ArgumentError, entry_point
from nbgpu.ptx.textures import ADDRESS_MODES, CHANNEL_TYPES, SamplerState, TexelLayout, TextureUse, most_size
from nbgpu.runtime import copies
from nbgpu.runtime.device_array import DeviceArray
from nbgpu.runtime.scalars import Mismatch
from nbgpu.wording import describe, with_cure

TextureUses = tuple[TextureUse, ...]
CHANNEL_COUNTS = (1, 2, 4)


class Texture:
    """A copy of an array, as an argument for a `cudaTextureObject_t`.

    The kernel's own call says what the axes mean. To `tex2D(t, x, y)` they are (height, width), and then, for a vector
    such as `float4`, a last axis of 2 or 4 channels. Integers of 8 or 16 bits may be read as floats, from 0 or -1 to 1.

    array: any library's, of float32, float16, or integers of up to 32 bits.
    filter: "point" gives the texel that the coordinates are in; "linear" blends those around them.
    address: what lies beyond the edges: "clamp", "border" (zeros), "wrap" or "mirror". Or one for each of the array's
        axes but the channels, in NumPy's order.
    normalized: whether coordinates run from 0 to 1, in place of from 0 to the size.
    """

    __slots__ = ("__weakref__", "_address", "_filter", "_normalized", "_objects", "_texels", "handles")

    @entry_point
    def __init__(
        self, array: Any, *, filter: str = "point", address: str | Sequence[str] = "clamp", normalized: bool = False
    ) -> None:
        modes = tuple(address) if isinstance(address, tuple | list) else (address,)
        if not isinstance(filter, str) or filter not in ("point", "linear"):
            raise _refusal(f'filter must be "point" or "linear", but got {describe(filter)}')
        if not modes or not all(isinstance(mode, str) and mode in ADDRESS_MODES for mode in modes):
            raise _refusal(f'address must be "clamp", "border", "wrap" or "mirror", but got {address!r}')
        if not isinstance(normalized, bool | np.bool_):
            raise _refusal(f"normalized must be True or False, but got {describe(normalized)}")
        if not normalized and (repeating := {"wrap", "mirror"}.intersection(modes)):
            cure = "Add normalized=True, and divide each coordinate by the size."
            raise _refusal(f'address="{min(repeating)}" works only with coordinates from 0 to 1', cure)
        self._filter, self._address, self._normalized = filter, modes, bool(normalized)
        self._texels = _copy_of(array)
        self._objects: dict[tuple[Backend, TexelLayout, SamplerState], tuple[TextureObject, Memory]] = {}
        self.handles: dict[tuple[Backend, TextureUses], int] = {}  # Those that `handle_for` has given.

    @property
    def shape(self) -> tuple[int, ...]:
        return self._texels.shape

    @property
    def dtype(self) -> DType:
        return self._texels.dtype

    def handle_for(self, backend: Backend, uses: TextureUses) -> int:
        """Returns the texture object for a kernel that reads it in one of these ways."""
        if (backend, uses) not in self.handles:
            key = (backend, *self.choose(uses))
            if key not in self._objects:
                memory = self._on(backend).memory
                self._objects[key] = backend.create_texture(memory, *key[1:]), memory
            self.handles[backend, uses] = self._objects[key][0].handle
        return self.handles[backend, uses]

    def choose(self, uses: TextureUses) -> tuple[TexelLayout, SamplerState]:
        """A kernel may pick its call as it runs. Then the texture is made for the one that suits it most plainly."""
        uses = uses or (TextureUse(f"{min(len(self.shape), 3)}d", "f32" if self.dtype.kind == "f" else "u32", False),)
        refusals = []
        for use in sorted(uses, key=self._mismatch_rank):
            try:
                return self._layout(use), self._sampler(use)
            except Mismatch as mismatch:
                refusals.append(mismatch)
        raise refusals[0]

    def __repr__(self) -> str:
        address = self._address if self._address[1:] else self._address[0]
        options = f"filter={self._filter!r}, address={address!r}, normalized={self._normalized}"
        return f"Texture(shape={self.shape}, dtype={self.dtype}, {options})"

    def __getstate__(self) -> tuple[Array, dict[str, Any]]:
        copies.copy(texels := np.empty(self.shape, self.dtype), self._texels)
        return texels, {"filter": self._filter, "address": self._address, "normalized": self._normalized}

    def __setstate__(self, state: tuple[Array, dict[str, Any]]) -> None:
        Texture.__init__(self, state[0], **state[1])

    def _mismatch_rank(self, use: TextureUse) -> tuple[bool, ...]:
        takes_all_axes = use.geometry == f"{len(self.shape)}d"
        return not takes_all_axes, (use.result[0] == "f") != (self.dtype.kind == "f"), use.is_fetch

    def _on(self, backend: Backend) -> DeviceArray:
        if isinstance(self._texels, DeviceArray) and self._texels.backend is backend:
            return self._texels
        return _copy_to(backend, self._texels)

    def _layout(self, use: TextureUse) -> TexelLayout:
        shape = self.shape
        if not use.geometry.endswith("d"):
            raise Mismatch("is read as a cube map or a multisampled image, which a Texture cannot be")
        size, channels = shape[: use.rank][::-1], shape[use.rank :]
        if len(shape) < use.rank or channels not in ((), *((count,) for count in CHANNEL_COUNTS)):
            cure = "Add a fourth channel, with np.pad or np.dstack." if channels == (3,) else ""
            wanted = f"{use.rank} ax{'e' if use.rank > 1 else 'i'}s, and perhaps another of 2 or 4 channels"
            raise Mismatch(f"is read by {use.function}, which needs {wanted}, but its array has shape {shape}", cure)
        resource = "linear" if use.is_fetch and use.rank == 1 else "array"
        layout = TexelLayout(self.dtype, channels[0] if channels else 1, size, resource, use.is_layered)
        if any(number > most for number, most in zip(size, most_size(layout))):
            most = " by ".join(f"{number:,}" for number in most_size(layout)[::-1])
            raise Mismatch(f"is read by {use.function}, which reaches {most} texels, but its array has shape {shape}")
        return layout

    def _sampler(self, use: TextureUse) -> SamplerState:
        dtype, wants_floats, axes = self.dtype, use.result[0] == "f", use.rank - use.is_layered
        if dtype.kind == "f" and not wants_floats:
            raise Mismatch(f"is read as integers, but holds {dtype}", f"Read it with {use.function}<float>.")
        if dtype.kind != "f" and dtype.itemsize == 4 and wants_floats:
            raise Mismatch(f"is read as floats, but holds {dtype}", "Make the texture from .astype(np.float32).")
        if self._filter == "linear" and use.is_fetch:
            raise Mismatch(f"is read by {use.function}, which does not filter", 'Read it with tex1D, or drop "linear".')
        if self._filter == "linear" and not wants_floats:
            cure = "Make the texture from .astype(np.float32), and read it as floats."
            raise Mismatch("is read as integers, but linear filtering gives only floats", cure)
        if len(self._address) not in (1, axes):
            raise Mismatch(f"is read by {use.function}, but has {len(self._address)} address modes")
        # A border above and below a line would take half of each blend.
        address = (*(self._address[::-1] * axes)[:axes], "clamp", "clamp")[:3]
        return SamplerState(self._filter == "linear", address, self._normalized, wants_floats and dtype.kind != "f")


def _copy_of(given: Any) -> Array | DeviceArray:
    array = copies.take(given, "array of a Texture")[0]
    if not isinstance(array, DeviceArray | np.ndarray):
        raise _refusal(f"it needs an array or a DeviceBuffer, but got {describe(given)}")
    dtype = dtypes.native(array.dtype)
    if dtype.name not in CHANNEL_TYPES:
        nearest = {"i": "int32", "u": "uint32", "b": "uint8"}.get(dtype.kind, "float32")
        cure = f"Convert it, with .astype(np.{nearest})."
        cure = "Pass its parts as two channels: array[..., None].view(np.float32)." if dtype == np.complex64 else cure
        raise _refusal(f"texels are float32, float16 or integers of up to 32 bits, but got {dtype}", cure)
    if not 1 <= array.ndim <= 4 or not array.size:
        raise _refusal(f"it needs 1 to 3 axes, and perhaps one of channels, none empty, but got shape {array.shape}")
    return np.array(array, dtype, order="C") if isinstance(array, np.ndarray) else _copy_to(array.backend, array, given)


def _copy_to(backend: Backend, array: Array | DeviceArray, source: Any = None) -> DeviceArray:
    """`source` is another library's own object for the array, which says what stream it is on."""
    copy = DeviceArray(backend, backend.allocate(array.nbytes), array.shape, array.dtype)
    copies.copy(copy, array if source is None else source)
    return copy


def _refusal(problem: str, cure: str = "") -> ArgumentError:
    return ArgumentError(with_cure(f"Texture: {problem}", cure))
