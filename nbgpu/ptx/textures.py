"""What a texture is to both back ends, and how a kernel reads one."""

import math
import re
from collections.abc import Collection
from typing import NamedTuple

from nbgpu.dtypes import DType
from nbgpu.ptx.analysis.provenance import Provenance
from nbgpu.ptx.opcode import Opcode
from nbgpu.ptx.program import Function, Program, argument_offsets

ADDRESS_MODES = ("wrap", "clamp", "mirror", "border")  # In the order of CUDA's enums.
CHANNEL_TYPES = ("float32", "float16", "int8", "uint8", "int16", "uint16", "int32", "uint32")
START_ALIGNMENT_BYTES, PITCH_ALIGNMENT_BYTES = 512, 32  # Of linear and pitched memory.
FACES = 6  # Of a cube map. They lie one after another, as layers do: +x, -x, +y, -y, +z, -z.
FAMILIES = ("tex", "tld4")
GEOMETRY = re.compile(r"a?([123]d(ms)?|cube)")
# By the resource, the number of dimensions and whether the last counts layers. Every supported GPU allows these.
MOST_SIZES = {
    ("array", 1, False): (131072,),
    ("array", 2, False): (131072, 65536),
    ("array", 3, False): (16384, 16384, 16384),
    ("array", 2, True): (32768, 2048),
    ("array", 3, True): (32768, 32768, 2048),
    ("linear", 1, False): (1 << 28,),
    ("pitched", 2, False): (131072, 65000),
}


class TexelLayout(NamedTuple):
    """Where a texture's texels lie in memory."""

    dtype: DType  # Of one channel.
    channels: int
    size: tuple[int, ...]  # The width first, then any height, depth or number of layers.
    resource: str = "array"  # A CUDA array, which is a copy in the GPU's own order; or "linear" or "pitched" memory.
    is_layered: bool = False
    pitch_bytes: int = 0  # Between the rows of pitched memory.
    is_cube: bool = False  # Then the depth counts faces.

    @property
    def geometry(self) -> str:
        """As PTX spells it."""
        return "a" * self.is_layered + ("cube" if self.is_cube else f"{len(self.size) - self.is_layered}d")

    @property
    def texel_bytes(self) -> int:
        return self.channels * self.dtype.itemsize

    @property
    def row_bytes(self) -> int:
        return self.pitch_bytes or self.size[0] * self.texel_bytes

    @property
    def span_bytes(self) -> int:
        return (math.prod(self.size[1:]) - 1) * self.row_bytes + self.size[0] * self.texel_bytes

    @property
    def extent(self) -> tuple[int, int, int]:
        """The width, height and depth, where layers count as depth."""
        width, *rest = self.size
        height, depth = (1, *rest) if self.is_layered and len(rest) == 1 else (*rest, 1, 1)[:2]
        return width, height, depth


class SamplerState(NamedTuple):
    """How coordinates become a value."""

    is_linear: bool = False
    address: tuple[str, ...] = ("clamp",) * 3  # For x, y and z.
    is_normalized: bool = False  # Whether coordinates run from 0 to 1.
    scales_integers: bool = False  # Whether they are read as floats, from 0 or -1 to 1.
    border: tuple[float, ...] = (0.0,) * 4


Box = tuple[range, range, range]  # Of texels, along x, y and z.


class TextureUse(NamedTuple):
    """How one instruction reads a texture."""

    geometry: str  # Such as "2d", "a2d" for layers of two dimensions, or "cube".
    result: str  # Such as "f32", "s32" or "u32".
    is_fetch: bool  # Whether its coordinates are integers.

    @staticmethod
    def of(opcode: Opcode) -> "TextureUse":
        geometry = next((word for word in opcode.modifiers if GEOMETRY.fullmatch(word)), "")
        return TextureUse(geometry, opcode.types[0], opcode.types[-1] == "s32")

    @property
    def is_layered(self) -> bool:
        return self.geometry[0] == "a"

    @property
    def is_cube(self) -> bool:
        return self.geometry.endswith("cube")

    @property
    def rank(self) -> int:
        """Layers count as a dimension."""
        return (3 if self.is_cube else int(self.geometry[-2])) + self.is_layered

    @property
    def function(self) -> str:
        """Its name in C++."""
        shape = "Cubemap" if self.is_cube else f"{self.geometry[-2]}D"
        return f"tex{shape}{'fetch' * self.is_fetch}{'Layered' * self.is_layered}"


def uses_of(program: Program, kernel: Function) -> dict[int | None, tuple[TextureUse, ...]]:
    """Returns how a kernel reads each texture, by its offset among the arguments, or by None if that is unknown."""
    uses: dict[int | None, dict[TextureUse, None]] = {}
    for function in program.functions_reached(kernel.name):
        if function.mentions.isdisjoint(FAMILIES):
            continue
        provenance = Provenance(function.body)
        for instruction in (item for item in function.body.instructions if item.family in FAMILIES):
            offsets: Collection[int | None] = argument_offsets(kernel, provenance.of(instruction.address))
            for offset in offsets or [None]:
                uses.setdefault(offset, {})[TextureUse.of(instruction.decoded)] = None
    return {offset: tuple(found) for offset, found in uses.items()}


def most_size(layout: TexelLayout) -> tuple[int, ...]:
    """Returns the limit on each number of `size`."""
    return MOST_SIZES[layout.resource, len(layout.size), layout.is_layered]
