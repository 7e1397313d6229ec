"""Works out which registers surely hold a pointer to a known array, plus a number.

`Provenance` lists what an address may come from. This says what it must come from, and so which values would differ
if an array were moved.
"""

import collections
from collections.abc import Collection

from nbgpu.ptx.analysis.def_use import readers_of
from nbgpu.ptx.analysis.provenance import Aliases
from nbgpu.ptx.program import Function
from nbgpu.ptx.syntax import Address, Immediate, Instruction, Operand, Register, Symbol, Vector

ALIGNMENT_BYTES = 32  # Of the widest access. Two addresses that agree modulo this are equally aligned.
CARRIERS = ("mov", "cvta", "add", "sub", "mad", "selp")

# Each is a pointer's offset among the kernel's arguments, or a variable's name. A plain number has none.
Base = frozenset[int | str]
NUMBER: Base = frozenset()
MIXED: Base = frozenset([""])  # It may hold a pointer, or a sum of several.


class Bases:
    """The `Base` of each of a kernel's registers, found by a forward data-flow analysis."""

    def __init__(self, kernel: Function, pointers: Collection[int]) -> None:
        """`pointers` are the offsets of the arguments that point to arrays."""
        self._pointers, self._aliases = pointers, Aliases(kernel.body)
        self._offsets = kernel.offset_of
        self._bases: dict[str, Base] = {}
        users = readers_of(kernel.body.instructions)
        written = {name for instruction in kernel.body.instructions for name in instruction.writes}
        self._bases.update(dict.fromkeys(users.keys() - written, NUMBER))
        pending = collections.deque(kernel.body.instructions)
        while pending:
            instruction = pending.popleft()
            for name, base in zip(instruction.writes, self._results(instruction)):
                joined = _join(self._bases.get(name, base), base)
                if joined != self._bases.get(name):
                    self._bases[name] = joined
                    pending += users[name]

    def of(self, operand: Operand | None) -> Base:
        base = self._known(operand)
        return MIXED if base is None else base

    def is_sure(self, pointer: Operand | None) -> bool:
        return self.of(pointer.base if isinstance(pointer, Address) else pointer) not in (NUMBER, MIXED)

    def exposed(self, instruction: Instruction) -> set[int]:
        """Returns the pointers whose addresses, beyond their alignment, reach an instruction's result as numbers."""
        pointers = {item for name in instruction.reads for item in self.pointers_in(name)}
        match instruction.family, instruction.operands[1:]:
            case "setp" | "sub", (first, second, *_) if len(pointers) == 1 and self.of(first) == self.of(second):
                return set() if len(self.of(first)) == 1 else pointers
            case "and", (_, Immediate(int(mask))) if 0 <= mask < ALIGNMENT_BYTES:
                return set()
        if len(instruction.writes) > 1 or instruction.family not in CARRIERS:
            return pointers
        return pointers - self.pointers_in(instruction.writes[0])

    def pointers_in(self, register: str) -> set[int]:
        return {item for item in self._bases.get(register, MIXED) if isinstance(item, int)}

    def loaded_arguments(self, instruction: Instruction) -> list[range]:
        """For a load from a fixed place among the packed arguments, returns the bytes that each result takes."""
        opcode = instruction.decoded
        if (opcode.name, opcode.space) != ("ld", "param") or not instruction.address:
            return []
        base, offset, _ = self._aliases.resolve(instruction.address)
        if not isinstance(base, Symbol) or base.name not in self._offsets:
            return []
        start, width = self._offsets[base.name] + offset, opcode.element_bytes
        items = results.items if isinstance(results := instruction.operands[0], Vector) else (results,)
        places = (start + width * index for index, item in enumerate(items) if isinstance(item, Register))
        return [range(place, place + width) for place in places]

    def _known(self, operand: Operand | None) -> Base | None:
        match operand:
            case Register(name):
                return self._bases.get(name)
            case Symbol(name) if not name.startswith("%") and name != "WARP_SZ":
                return frozenset([name])
        return NUMBER

    def _results(self, instruction: Instruction) -> list[Base]:
        """Returns nothing while a source is still unknown."""
        if spans := self.loaded_arguments(instruction):
            is_pointer = [len(span) == 8 and span.start in self._pointers for span in spans]
            return [frozenset([span.start]) if yes else NUMBER for span, yes in zip(spans, is_pointer)]
        if instruction.family not in CARRIERS or len(instruction.writes) != 1:
            return [NUMBER] * len(instruction.writes)
        sources = [base for item in instruction.operands[1:] if (base := self._known(item)) is not None]
        if len(sources) < len(instruction.operands) - 1:
            return []
        match instruction.family, sources:
            case "mov" | "cvta", [base]:
                return [base]
            case "selp", [first, second, _]:
                return [_join(first, second)]
            case "add", [first, second] if not (first and second):
                return [first or second]
            case "sub", [first, second] if not second or (first == second != MIXED and len(first) == 1):
                return [NUMBER if second else first]
            case "mad", [first, second, base] if not (first or second):
                return [base]
        return [MIXED]


def _join(first: Base, second: Base) -> Base:
    if first == second:
        return first
    return MIXED if {first, second} & {NUMBER, MIXED} else first | second
