"""Works out which parameter or variable each address comes from."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from nbgpu.ptx.syntax import Address, Body, Immediate, Instruction, Operand, Register, Symbol, Vector

Key = TypeVar("Key")
STACK_POINTERS = ("%SP", "%SPL")
# Which of its sources an instruction may take a pointer from.
CARRIERS = {
    **dict.fromkeys(("mov", "cvta", "cvt", "sub", "mapa"), slice(1, 2)),
    **dict.fromkeys(("add", "and", "or", "xor", "selp", "min", "max"), slice(1, 3)),
    "mad": slice(3, 4),
}


class Root(NamedTuple):
    """A variable's address; or, if `is_loaded`, the word at `offset` in the parameter of that name."""

    symbol: str
    offset: int = 0
    is_loaded: bool = False
    is_part: bool = False  # It is the local array at `offset` in the frame of that name.


UNKNOWN = Root("")  # It came from memory, or from a call.


def propagate(sets: dict[Key, Any], dependents: Mapping[Key, Sequence[Key]]) -> None:
    """Adds each key's set to those of its dependents, until nothing changes. Both maps must have defaults."""
    changed = list(sets)
    while changed:
        members = sets[source := changed.pop()]
        for dependent in dependents[source]:
            if not members <= sets[dependent]:
                sets[dependent] |= members
                changed.append(dependent)


def stack_offset(instruction: Instruction) -> int | None:
    """The compiler merges a function's local arrays. Each begins where it adds a number to the stack pointer."""
    match instruction.family, instruction.operands:
        case "add", (Register(), Register(name), Immediate(int(offset))) if name in STACK_POINTERS:
            return offset
    return None


def stack_arrays(body: Body) -> dict[int, range]:
    frame = body.frame
    offsets = {stack_offset(instruction) for instruction in body.instructions} if frame else ()
    starts = sorted(offset for offset in offsets if offset is not None)
    return {start: range(start, end) for start, end in zip(starts, [*starts[1:], frame.size_bytes if frame else 0])}


class Aliases:
    """The registers that hold a variable's address plus a constant, wherever they are used."""

    def __init__(self, body: Body) -> None:
        counts = collections.Counter(name for instruction in body.instructions for name in instruction.writes)
        self._symbols: dict[str, Symbol] = {}
        for instruction in body.instructions:
            match instruction.family, instruction.operands:
                case "mov" | "cvta", (Register(name), Register() | Symbol() as source):
                    address = self.resolve(Address(source))
                case "add", (Register(name), Register() as source, Immediate(int(offset))):
                    address = self.resolve(Address(source, offset))
                case _:
                    continue
            if isinstance(address.base, Symbol) and counts[name] == 1 and not instruction.guard:
                self._symbols[name] = Symbol(address.base.name, address.offset)

    def resolve(self, address: Address) -> Address:
        """Returns the same address, by a variable's name if it can."""
        base = self._symbols.get(address.base.name) if isinstance(address.base, Register) else address.base
        return Address(Symbol(base.name), base.offset + address.offset) if isinstance(base, Symbol) else address


class Provenance:
    """The roots that each register may point into. It is flow-insensitive, and takes any 64-bit load for a pointer."""

    def __init__(self, body: Body) -> None:
        self._roots: dict[str, set[Root]] = collections.defaultdict(set)
        self.aliases = Aliases(body)
        dependents: dict[str, list[str]] = collections.defaultdict(list)
        frame = body.frame.name if body.frame else ""
        for instruction in body.instructions:
            results = instruction.writes
            if (offset := stack_offset(instruction)) is not None:
                self._roots[results[0]].add(Root(frame, offset, is_part=True))
            elif instruction.family in CARRIERS and len(results) == 1:
                for source in instruction.operands[CARRIERS[instruction.family]]:
                    if isinstance(source, Register):
                        dependents[source.name].append(results[0])
                    elif isinstance(source, Vector):
                        self._roots[results[0]].add(UNKNOWN)
                    else:
                        self._roots[results[0]] |= self.of(source)
            elif instruction.family in ("ld", "ldu", "atom", "call", "shfl"):
                self._note_load(instruction)
        propagate(self._roots, dependents)

    def of(self, operand: Operand | None) -> set[Root]:
        match operand:
            case Address(base):
                return self.of(base)
            case Register(name):
                return self._roots.get(name, set())
            case Symbol(name) if not name.startswith("%"):
                return {Root(name)}
        return set()

    def _note_load(self, instruction: Instruction) -> None:
        if instruction.decoded.element_bytes != 8 and instruction.family != "call":
            return
        source = instruction.address and self.aliases.resolve(instruction.address)
        for index, name in enumerate(instruction.writes):
            match instruction.decoded.space, source:
                case "param", Address(Symbol(parameter), offset):
                    self._roots[name].add(Root(parameter, offset + 8 * index, is_loaded=True))
                case _:
                    self._roots[name].add(UNKNOWN)
