"""A function's instructions, while more are added among them."""

import collections
import dataclasses
import itertools

from nbgpu.ptx.analysis.dominators import branch_targets
from nbgpu.ptx.opcode import Effect
from nbgpu.ptx.program import Function
from nbgpu.ptx.syntax import Body, Instruction, Operand, Register, Variable


class Listing:
    """Owns a copy of a function's body, and the additions to it. An index is an instruction's in the original."""

    def __init__(self, function: Function) -> None:
        self.function = function
        # As the debug information names them: one in an inner scope has a suffix.
        self.labels = {label.partition("@")[0]: index for label, index in function.body.labels.items()}
        self.instructions = [dataclasses.replace(instruction) for instruction in function.body.instructions]
        self.variables: dict[str, Variable] = dict(function.body.variables)
        # A jump to an instruction runs what is added before it, and not what is added after the one above.
        self.before = collections.defaultdict[int, list[Instruction]](list)
        self.after = collections.defaultdict[int, list[Instruction]](list)
        self.removed: set[int] = set()
        self.definitions = collections.defaultdict[str, list[int]](list)
        for index, instruction in enumerate(self.instructions):
            for name in instruction.writes:
                self.definitions[name].append(index)
        targets = {target for index in range(len(self.instructions)) for target in self.targets(index)}
        self.block_starts: list[int] = []  # For each instruction: the first of its basic block.
        for index in range(len(self.instructions)):
            is_first = not index or index in targets or self.jumps(index - 1)
            self.block_starts.append(index if is_first else self.block_starts[-1])
        self._numbers = itertools.count()

    def jumps(self, index: int) -> bool:
        opcode = self.instructions[index].decoded
        return opcode.does(Effect.JUMPS) and opcode.name != "call"

    def targets(self, index: int) -> list[int]:
        return branch_targets(self.function.body, self.instructions[index])

    def sole_definition(self, operand: Operand) -> int | None:
        indices = self.definitions[operand.name] if isinstance(operand, Register) else ()
        return indices[0] if len(indices) == 1 else None

    def is_phi(self, operand: Operand) -> bool:
        """Says whether it is a register through which the compiler merges the values of several paths."""
        indices = self.definitions[operand.name] if isinstance(operand, Register) else ()
        is_ours = isinstance(operand, Register) and operand.name.startswith("%trace")
        return len(indices) > 1 and not is_ours and all(self.instructions[index].family == "mov" for index in indices)

    def new_register(self, kind: str) -> Register:
        name = next(name for number in self._numbers if (name := f"%trace{number}") not in self.definitions)
        return Register(name, kind)

    def new(self, index: int, opcode: str, *operands: Operand, guard: Register | None = None) -> Instruction:
        """Returns an instruction that is from the same line as another."""
        return dataclasses.replace(self.instructions[index], opcode=opcode, operands=operands, guard=guard)

    def finished(self) -> Function:
        instructions: list[Instruction] = []
        starts = []
        for index, instruction in enumerate(self.instructions):
            starts.append(len(instructions))
            instructions += [
                *self.before.get(index, ()),
                *[instruction] * (index not in self.removed),
                *self.after.get(index, ()),
            ]
        starts.append(len(instructions))
        labels = {label: starts[index] for label, index in self.function.body.labels.items()}
        function = dataclasses.replace(self.function)
        function.body = Body(instructions, labels, self.function.body.branch_tables, self.variables)
        return function
