"""Finds which arrays an address may be in, following pointers through the calls of one kernel."""

import collections
from collections.abc import Collection

from nbgpu.ptx.analysis.bases import Bases
from nbgpu.ptx.analysis.dominators import callee_of
from nbgpu.ptx.analysis.provenance import STACK_POINTERS, UNKNOWN, Provenance, Root, stack_arrays
from nbgpu.ptx.guards.layout import GuardedArray
from nbgpu.ptx.program import Function, Program
from nbgpu.ptx.syntax import Address, Instruction, Operand, Symbol, Vector

SPACE_OF = {"argument": "global", "dynamic": "shared"}


class Origins:
    """Interprocedural provenance. It owns each function's `Provenance`, and what each call passes."""

    def __init__(self, program: Program, kernel: Function, functions: list[Function], bounded: Collection[int]) -> None:
        """`bounded` has the offsets of the arguments whose sizes the launch gives."""
        self._program, self._kernel, self._bounded = program, kernel, bounded
        self.bases = Bases(kernel, bounded)
        self._offsets = kernel.offset_of
        self.provenance = {function: Provenance(function.body) for function in functions}
        self.variables = {  # Those that each function can name.
            item: program.variables | {each.name: each for each in item.parameters} | item.body.variables
            for item in functions
        }
        self._stack_arrays = {function: stack_arrays(function.body) for function in functions}
        self._passed: dict[Root, list[tuple[Function, Operand]]] = collections.defaultdict(list)
        self.callers: dict[str, list[tuple[Function, Instruction]]] = collections.defaultdict(list)
        self.has_indirect_calls = any(".callprototype" in function.text for function in functions)
        for function in functions:
            self._note_calls(function)

    def arrays(self, function: Function, pointer: Operand | None, space: str = "") -> tuple[list[GuardedArray], bool]:
        """Returns the candidates in a space, or in any, and whether the pointer may also be anywhere else."""
        arrays = self._candidates(function, pointer, set())
        known = [array for array in arrays if array and space in ("", SPACE_OF.get(array.space, array.space))]
        return sorted(known), None in arrays or not known

    def resolve(self, function: Function, address: Address) -> Address:
        return self.provenance[function].aliases.resolve(address)

    def parameter_offset(self, function: Function, address: Address) -> int | None:
        """Returns where among the packed arguments a generic address leads, if it surely leads there."""
        base, offset, _ = self.resolve(function, address)
        return self._offsets[base.name] + offset if isinstance(base, Symbol) and base.name in self._offsets else None

    def _note_calls(self, function: Function) -> None:
        stored = stored_arguments(function)
        for instruction in function.body.instructions:
            if callee := self._program.functions.get(callee_of(instruction) or ""):
                self.callers[callee.name].append((function, instruction))
                for parameter, argument in zip(callee.parameters, arguments_of(instruction)):
                    for offset, value in stored[argument]:
                        self._passed[Root(parameter.name, offset, is_loaded=True)].append((function, value))

    def _candidates(self, owner: Function, pointer: Operand | None, seen: set[Root]) -> set[GuardedArray | None]:
        """Once some parameter is `seen`, the pointer is a caller's, whose own variables the callee cannot name."""
        roots = self.provenance[owner].of(pointer)
        if owner is self._kernel and self.bases.is_sure(pointer):  # Then whatever else it is made of is a number.
            roots = {root for root in roots if root != UNKNOWN and (not root.is_loaded or self._argument(root))}
        return {array for root in roots or [UNKNOWN] for array in self._array(owner, root, seen)}

    def _argument(self, root: Root) -> GuardedArray | None:
        offset = self._offsets[root.symbol] + root.offset if root.symbol in self._offsets else None
        return GuardedArray("argument", offset=offset) if offset is not None and offset in self._bounded else None

    def _array(self, owner: Function, root: Root, seen: set[Root]) -> set[GuardedArray | None]:
        if root.is_loaded and root.symbol in self._offsets:
            return {self._argument(root)}
        if root in seen:
            return set()
        if root.is_loaded and root in self._passed and not self.has_indirect_calls:
            seen = seen or set()  # The caller's own empty set stays empty.
            seen.add(root)
            return {item for caller, value in self._passed[root] for item in self._candidates(caller, value, seen)}
        variable = (self._program.variables if seen else self.variables[owner]).get(root.symbol)
        if root.is_loaded or variable is None:
            return {None}
        if root.is_part and (span := self._stack_arrays[owner].get(root.offset)):
            return {GuardedArray("local", STACK_POINTERS[1], span.start, len(span))}
        space = "dynamic" if variable.is_external and variable.space == "shared" else variable.space
        return {GuardedArray(space, variable.name, 0, variable.size_bytes)}


def arguments_of(call: Instruction) -> list[str]:
    lists = [operand for operand in call.operands[1:] if isinstance(operand, Vector)]
    return [item.name for item in (lists[0].items if lists else ()) if isinstance(item, Symbol)]


def stored_arguments(function: Function) -> dict[str, list[tuple[int, Operand]]]:
    """Returns what a function stores in each parameter of its calls, and at which offsets if they are pointers."""
    stored: dict[str, list[tuple[int, Operand]]] = collections.defaultdict(list)
    for instruction in function.body.instructions:
        match instruction.decoded.name, instruction.decoded.space, instruction.operands:
            case "st", "param", (Address(Symbol(name), offset), value):
                items = value.items if isinstance(value, Vector) else (value,)
                stored[name] += [(offset + 8 * index, item) for index, item in enumerate(items)]
    return stored
