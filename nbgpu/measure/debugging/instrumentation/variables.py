"""Finds where each variable can be read, and gives those that live in registers a place in their function's frame.

Those are the few that cannot be pinned, such as references. The debug information says which register holds one between
two labels of the text. That is no guide once paths have merged, and a register's value is dropped after its last use.
So the start of each range is taken for what it was inside the compiler: an assignment, which gets a store.
"""

import re
from typing import NamedTuple

from nbgpu.compiler.cpp_types import CppType, Pointer, Struct
from nbgpu.compiler.scopes import DwarfLocation, LocalVariable
from nbgpu.measure.debugging.instrumentation.listing import Listing
from nbgpu.measure.debugging.instrumentation.readable import readable
from nbgpu.ptx.opcode import type_bytes
from nbgpu.ptx.syntax import Address, Immediate, Operand, Register, Symbol, Variable
from nbgpu.simulator.codegen.table import flatten

FRAME = "__variables"
SLOT_BYTES = 8
BINDING = re.compile(r"\bauto\s*\[([\w\s,]+)\]")


class VariableLocation(NamedTuple):
    """Where a variable can be read: at an offset from a symbol or, with no symbol, in `number`'s bits."""

    name: str
    type: CppType
    line: int  # Of its declaration. Zero for a parameter.
    symbol: str
    number: int
    is_reference: bool  # What is there is its address.


def locate(listing: Listing, variable: LocalVariable) -> VariableLocation | None:
    """Returns None if the compiler has kept nothing of it."""
    name, kind, places = variable.name, readable(variable.type), variable.places
    is_reference = any(place.is_indirect for place in places)
    if isinstance(kind, Pointer) and kind.target and (kind.name.endswith("&") or name == "this"):
        kind, is_reference = readable(kind.target), True
    if fixed := next((item for item in places if item.symbol or not (item.label or item.register)), None):
        return VariableLocation(name, kind, variable.line, fixed.symbol, fixed.number, is_reference)
    size_bytes = 8 if is_reference else kind.size_bytes
    start = listing.variables[FRAME].size_bytes if FRAME in listing.variables else 0
    if size_bytes not in (1, 2, 4, 8) or not sum(_add_store(listing, place, start, size_bytes) for place in places):
        return None
    listing.variables[FRAME] = Variable(FRAME, "local", "b8", SLOT_BYTES, start + SLOT_BYTES, is_array=True)
    return VariableLocation(name, kind, variable.line, FRAME, start, is_reference)


def bindings(whole: VariableLocation, declaration: str) -> dict[str, VariableLocation]:
    """Returns the names of a structured binding. The compiler describes only the struct that they are parts of."""
    match = BINDING.search(declaration)
    names = re.findall(r"\w+", match[1]) if match else []
    if not isinstance(whole.type, Struct) or whole.is_reference or len(names) != len(whole.type.fields):
        return {}
    if "tuple" in whole.type.name:  # Its members may be in any order.
        return {}
    return {
        name: whole._replace(name=name, type=item.type, number=whole.number + item.offset)
        for name, item in zip(names, whole.type.fields)
    }


def _add_store(listing: Listing, place: DwarfLocation, start: int, size_bytes: int) -> bool:
    value: Operand = Immediate(place.number)
    definitions = listing.definitions[place.register]
    if place.register:
        results = flatten(listing.instructions[definitions[0]].operands[:1]) if definitions else []
        registers = [item for item in results if isinstance(item, Register) and item.name == place.register]
        # The compiler follows a copy into a phi, and then takes what other paths put there for the variable too.
        if not registers or (type_bytes(registers[0].type) or 0) < size_bytes or listing.is_phi(registers[0]):
            return False
        value = registers[0]
    opcode, address = f"st.local.b{8 * size_bytes}", Address(Symbol(FRAME), start)
    index = listing.labels.get(place.label, 0)
    if definitions and (index <= definitions[0] + 1):
        for definition in definitions:
            listing.after[definition].append(listing.new(definition, opcode, address, value))
    elif index < len(listing.instructions):
        listing.before[index].append(listing.new(index, opcode, address, value))
    return True
