"""A function's variables and inlined calls, as the debug information of a `-G` build describes them."""

from dataclasses import dataclass
from typing import NamedTuple

from nbgpu.compiler.cpp_types import CppType


class DwarfLocation(NamedTuple):
    """Where a variable is, from a label on: in a register, at an offset from a symbol, or a constant."""

    label: str  # Empty if it is there throughout.
    register: str = ""
    symbol: str = ""
    number: int = 0  # The offset, or the constant's bits.
    is_indirect: bool = False  # The register holds the variable's address.


@dataclass(eq=False)
class LocalVariable:
    name: str
    type: CppType
    line: int  # Of its declaration. Zero for a parameter.
    places: list[DwarfLocation]


@dataclass(eq=False)
class Scope:
    """A function, an inlined call or a block: the code between two labels."""

    function: str  # Empty for a block.
    start: str
    end: str
    call: tuple[int, int]  # For an inlined call: the number of the caller's file, and the line.
    variables: list[LocalVariable]
    children: list["Scope"]
