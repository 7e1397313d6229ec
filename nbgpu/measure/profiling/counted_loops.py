"""Finds the loops whose remaining passes can be worked out: their induction variables, and the tests of those.

In `for (i = first; i < n; i += step)`, the induction variable `i` grows by `step` in each pass. The test's two sides
differ by `i + step - n`, which grows by `step` too, and the loop ends when that reaches zero.
"""

import collections
import re
from collections.abc import Iterable
from typing import NamedTuple

from nbgpu.ptx.analysis.control_flow import BasicBlock
from nbgpu.ptx.analysis.loops import CLOCKS
from nbgpu.ptx.syntax import Immediate, Instruction, Operand, Register, Symbol

INTEGER = r"\.[bsu](?:16|32|64)"
LINEAR = re.compile(rf"(mov|cvta(?:\.to)?\.\w+|cvt{INTEGER}|add|sub|shl|(?:mul|mad)\.(?:lo|wide)){INTEGER}")
COMPARISON = re.compile(rf"setp\.(eq|ne|lt|le|gt|ge)({INTEGER})")
JOINING = re.compile(r"(and|or|not|mov)\.pred")

# A factor for what each register holds at the start of the pass, and a constant under None.
Sum = dict[Register | None, int]


class ExitTest(NamedTuple):
    comparison: str
    bits: int
    difference: Sum  # Between its two sides.


class CountedLoop(NamedTuple):
    steps: dict[Register, Sum]  # What a pass adds to each induction variable.
    tests: list[ExitTest]


def counted_loop(blocks: list[BasicBlock]) -> CountedLoop | None:
    """`blocks` are a loop's. The answer holds from its second pass on."""
    values = _Values(blocks)
    exits = exits_of(blocks)
    conditions = [test for branch in exits for name in branch.reads for test in values.conditions.get(name, [])]
    steps = values.steps()
    tests = [
        test
        for test in conditions
        if test and any(term in steps for term in test.difference) and values.are_fixed(test.difference.keys() - steps)
    ]
    # Skipping passes could pass over an exit that depends on the loop's data.
    return CountedLoop(steps, tests) if 0 < len(tests) == len(conditions) and blocks[0].instructions else None


def exits_of(blocks: list[BasicBlock]) -> list[Instruction]:
    """Returns the branches that may leave a loop."""
    members = set(blocks)
    return [block.instructions[-1] for block in blocks if not members.issuperset(block.successors)]


class _Values:
    """Follows a loop's integers and predicates through one pass."""

    def __init__(self, blocks: list[BasicBlock]) -> None:
        self._writes = collections.Counter(name for own in blocks for item in own.instructions for name in item.writes)
        self._sums: dict[str, Sum | None] = {}  # Of the registers that the pass has written so far.
        self._results: list[Register] = []
        # What each predicate that changes is made of. Until it is written, it is that of an earlier pass.
        self.conditions: dict[str, list[ExitTest | None]] = {name: [None] for name in self._writes}
        always_run = _always_run(blocks)
        for block in blocks:
            for instruction in block.instructions:
                self._follow(instruction, block in always_run)

    def steps(self) -> dict[Register, Sum]:
        ends = ((result, dict(self._sums[result.name] or {})) for result in self._results)
        return {result: end for result, end in ends if end.pop(result, 0) == 1 and self.are_fixed(end.keys())}

    def are_fixed(self, terms: Iterable[Register | None]) -> bool:
        return not any(term and self._writes[term.name] for term in terms)

    def _follow(self, instruction: Instruction, always_runs: bool) -> None:
        result = instruction.operands[0] if always_runs and instruction.has_result else None
        value = self._result(instruction) if isinstance(result, Register) else None
        self.conditions.update(dict.fromkeys(instruction.writes, self._conditions(instruction) if result else [None]))
        if isinstance(result, Register) and self._is_invariant(instruction):  # The compiler left it in the loop.
            self._writes[result.name], self.conditions[result.name] = 0, []
            return
        self._sums.update(dict.fromkeys(instruction.writes, value))
        if isinstance(result, Register) and value:
            self._results.append(result)

    def _is_invariant(self, instruction: Instruction) -> bool:
        is_pure = instruction.decoded.is_pure or instruction.opcode.startswith(("ld.param", "ld.const"))
        reads_clock = any(isinstance(item, Symbol) and item.name.startswith(CLOCKS) for item in instruction.operands)
        is_only_write = self._writes[instruction.writes[0]] == 1
        return is_pure and is_only_write and not reads_clock and not any(map(self._writes.get, instruction.reads))

    def _value(self, operand: Operand) -> Sum | None:
        match operand:
            case Register(name):
                return self._sums.get(name, {operand: 1})
            case Immediate(int(number), 0):
                return {None: number}
        return None

    def _result(self, instruction: Instruction) -> Sum | None:
        if not LINEAR.fullmatch(instruction.opcode):
            return None
        first, *others = map(self._value, instruction.operands[1:])
        factor = others[0][None] if others and others[0] and others[0].keys() == {None} else None
        match instruction.family:
            case "add" | "sub":
                return _add(first, others[0], -1 if instruction.family == "sub" else 1)
            case "mul" | "mad":
                return None if factor is None else _add(others[1] if others[1:] else {}, first, factor)
            case "shl":
                return None if factor is None else _add({}, first, 1 << factor % 64)
        return first

    def _conditions(self, instruction: Instruction) -> list[ExitTest | None]:
        if JOINING.fullmatch(instruction.opcode):
            return [test for name in instruction.reads for test in self.conditions.get(name, [])]
        if match := COMPARISON.fullmatch(instruction.opcode):
            left, right = map(self._value, instruction.operands[1:])
            if difference := _add(left, right, -1):
                return [ExitTest(match[1], int(match[2][2:]), difference)]
        return [None]


def _add(first: Sum | None, second: Sum | None, factor: int) -> Sum | None:
    """Returns `first + factor * second`."""
    if first is None or second is None:
        return None
    return {term: first.get(term, 0) + factor * second.get(term, 0) for term in first | second}


def _always_run(blocks: list[BasicBlock]) -> set[BasicBlock]:
    """Returns the blocks that run once in each whole pass: no branch jumps over them, and no inner loop has them."""
    places, furthest, found = {block: place for place, block in enumerate(blocks)}, 0, set()
    for place, block in enumerate(blocks):
        if place >= furthest:
            found.add(block)
        furthest = max([furthest, *(places.get(successor, 0) for successor in block.successors)])
    return found.difference(*(block.loop or () for block in blocks[:-1]))
