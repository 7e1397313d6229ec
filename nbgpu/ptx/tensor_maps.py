"""What a tensor map describes, and what a kernel's PTX does with the maps among its parameters."""

import enum
import functools
import math
import re
from typing import NamedTuple

from nbgpu import errors
from nbgpu.ptx.analysis.provenance import Provenance, Root
from nbgpu.ptx.program import Function, Program
from nbgpu.ptx.syntax import FRAME_PREFIX, Address, Symbol
from nbgpu.sizes import ceil_div

MAP_BYTES = 128
MOST_DIMENSIONS = 5
UNIT_BYTES = 16  # TMA moves memory in these.
TILE_ALIGNMENT = 128
BULK_COPY = re.compile(
    r"cp(\.reduce)?\.async\.bulk\..*?\b(?P<destination>global|shared)(::\w+)?\.(?P<source>global|shared)"
)
TENSOR_COPY = re.compile(r"cp(\.reduce)?\.async\.bulk(\.prefetch)?\.tensor")
TENSOR_STORE = re.compile(r"cp\..*\.tensor\..*\.global\.shared")
# What the hardware traps on, in the words of both back ends: the error, the headline with one number, and the cure.
RULES: dict[str, tuple[type[errors.LocatedError], str, str]] = {
    "size": (errors.Misaligned, "moves {} bytes in bulk", "The size must be a multiple of 16 bytes."),
    "tile": (
        errors.Misaligned,
        "gives TMA a tile that starts {} bytes past a multiple of 128",
        "Declare it `__shared__ alignas(128)`, or as a `gpu::SharedTile`.",
    ),
    "corner": (
        errors.Misaligned,
        "starts a box at index {} of the tensor's last dimension",
        "That index, times the size of an element, must be a multiple of 16 bytes.",
    ),
    "negative": (errors.OutOfBounds, "stores a box at index {}", "Only a load may start at a negative index."),
    "rank": (
        errors.KernelFault,
        "gives a box the wrong number of coordinates",
        "Give one for each of the tensor's {} dimensions.",
    ),
    "ranks": (errors.OutOfBounds, "multicasts to the blocks in {:#b}, but the cluster has fewer", "Bit r is rank r."),
}


class Fact(enum.IntEnum):
    """What guards need to know of a map. A launch passes each among its sizes, at the map's offset plus this."""

    RANK = 8
    ELEMENT_BYTES = 16
    LAST_UNIT = 24  # An offset near the end of the tile that every copy reaches or passes.


class Tiling(NamedTuple):
    """All of a map but its address. Dimensions run innermost first here, as in PTX."""

    element: str  # A PTX type.
    shape: tuple[int, ...]
    strides_bytes: tuple[int, ...]  # Of all dimensions but the innermost.
    box: tuple[int, ...]
    element_strides: tuple[int, ...]
    swizzle: int
    swizzle_atom: int
    fills_nan: bool
    l2_promotion: int

    @property
    def tile(self) -> tuple[int, ...]:
        """The box, less what `element_strides` skips."""
        return tuple(ceil_div(side, step) for side, step in zip(self.box, self.element_strides))

    @property
    def facts(self) -> dict[Fact, int]:
        element_bytes = int(self.element.lstrip("busf")) // 8
        row_bytes = self.box[0] * element_bytes
        rows = math.prod(self.tile[1:])
        last = (rows - 1) * max(row_bytes, self.swizzle) + row_bytes - UNIT_BYTES
        last -= last % TILE_ALIGNMENT if self.swizzle else 0
        return {Fact.RANK: len(self.shape), Fact.ELEMENT_BYTES: element_bytes, Fact.LAST_UNIT: last}


class MapUse(NamedTuple):
    """What a kernel does with one of the tensor maps among its parameters."""

    may_be_written: bool  # The kernel may store to the map's tensor.
    is_on_stack: bool  # The kernel hands TMA a private copy of the map, which TMA cannot reach.


@functools.lru_cache(maxsize=1024)
def use_of(program: Program, kernel: Function, parameter: int, offset: int) -> MapUse:
    """`offset` is the map's within the parameter."""
    symbol, parameters = kernel.parameters[parameter].name, {Root(item.name) for item in kernel.parameters}
    may_be_written = uses_stack = is_passed_on = False
    for function in program.functions_reached(kernel.name):
        provenance = Provenance(function.body)
        for instruction in (item for item in function.body.instructions if TENSOR_COPY.match(item.opcode)):
            tensor = next(item for item in instruction.operands if isinstance(item, Address) and item.rest)
            roots = provenance.of(tensor)
            is_another = bool(roots) and roots <= parameters - {Root(symbol)}
            may_be_written |= bool(TENSOR_STORE.match(instruction.opcode)) and not is_another
            uses_stack |= any(root.symbol.startswith(FRAME_PREFIX) for root in roots)
            is_passed_on |= function is not kernel
    operands = [operand for instruction in kernel.body.instructions for operand in instruction.operands]
    is_loaded = any(
        isinstance(item, Address) and item.base == Symbol(symbol) and 0 <= item.offset - offset < MAP_BYTES
        for item in operands
    )
    is_passed_on_stack = is_passed_on and kernel.body.frame is not None and Symbol(symbol) not in operands
    return MapUse(may_be_written, is_loaded and (uses_stack or is_passed_on_stack))
