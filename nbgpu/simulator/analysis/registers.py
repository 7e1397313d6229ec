"""Gives each register a place in a thread's register file, by linear scan.

A kernel's own registers lie in rows, with a word for each lane, so that one vector load reads a register of many lanes.
A device function's lie together in its frame.
"""

import collections
import heapq
from typing import NamedTuple

from nbgpu.ptx.analysis.control_flow import BasicBlock
from nbgpu.ptx.analysis.liveness import Liveness
from nbgpu.ptx.opcode import Effect
from nbgpu.ptx.program import Function
from nbgpu.ptx.syntax import Address, Immediate, Instruction, Operand, Register, Symbol, Vector
from nbgpu.sizes import WARP_SIZE

LINK_WORDS = 4  # A frame starts with what a return restores.


class Slots(NamedTuple):
    """Each register's distance from a thread's first, in words of 8 bytes."""

    values: dict[str, int]
    poisons: dict[str, int]  # Only of the registers that may hold an uninitialized value.
    size: int  # How many words a thread has.
    spacing: int  # From one of them to the next. A register of 128 bits takes two.


def register_types(blocks: list[BasicBlock]) -> dict[str, str]:
    types: dict[str, str] = {}

    def note(operand: Operand | None) -> None:
        match operand:
            case Register(name, kind):
                types[name] = kind
            case Address(base, _, items):
                for item in (base, *items):
                    note(item)
            case Vector(items):
                for item in items:
                    note(item)

    for instruction in (instruction for block in blocks for instruction in block.instructions):
        for operand in (instruction.guard, *instruction.operands):
            note(operand)
    return types


def allocate_slots(function: Function, blocks: list[BasicBlock], liveness: Liveness, types: dict[str, str]) -> Slots:
    tainted = _may_be_poisoned(function, blocks, liveness)
    values: dict[str, int] = {}
    poisons: dict[str, int] = {}
    in_use: list[tuple[int, int]] = []  # A heap of the slots in use, each as (where its interval ends, slot).
    size = 0 if function.is_kernel else LINK_WORDS
    for name, (start, end) in sorted(_intervals(blocks, liveness).items(), key=lambda item: item[1][0]):
        for table in (values, poisons) if name in tainted else (values,):
            if table is values and types[name] == "b128":
                table[name], size = size, size + 2
            elif in_use and in_use[0][0] < start:
                table[name] = heapq.heapreplace(in_use, (end, in_use[0][1]))[1]
            else:
                table[name], size = size, size + 1
                heapq.heappush(in_use, (end, table[name]))
    spacing = WARP_SIZE if function.is_kernel else 1
    values, poisons = ({name: slot * spacing for name, slot in table.items()} for table in (values, poisons))
    return Slots(values, poisons, size, spacing)


def _intervals(blocks: list[BasicBlock], liveness: Liveness) -> dict[str, list[int]]:
    """Only a latch jumps back, so a register is live from its first mention to its last, and through some loops."""
    intervals = {name: [0, 0] for name in liveness.names_in(liveness.live_in[blocks[0]])}
    starts, place = {}, 0
    for block in blocks:
        starts[block] = place
        for instruction in block.instructions:
            place += 1
            for name in instruction.reads + instruction.writes:
                intervals.setdefault(name, [place, place])[1] = place
        for name in liveness.names_in(liveness.live_in[block]) if block.loop else ():
            interval = intervals.setdefault(name, [place, place])
            interval[:] = min(interval[0], starts[block.successors[0]]), place
    return intervals


def _may_be_poisoned(function: Function, blocks: list[BasicBlock], liveness: Liveness) -> set[str]:
    pending = list(liveness.names_in(liveness.live_in[blocks[0]]))
    dependents = collections.defaultdict[str, list[str]](list)
    for instruction in (instruction for block in blocks for instruction in block.instructions):
        if may_divide_by_zero(instruction):
            pending += instruction.writes
        if instruction.decoded.is_pure:
            for name in instruction.reads:
                dependents[name] += instruction.writes
        elif instruction.decoded.does(Effect.READS | Effect.COLLECTIVE) and not reads_argument(function, instruction):
            pending += instruction.writes
    tainted = set()
    while pending:
        tainted.add(name := pending.pop())
        pending += dependents.pop(name, ())
    return tainted


def may_divide_by_zero(instruction: Instruction) -> bool:
    opcode = instruction.decoded
    if opcode.name not in ("div", "rem") or not opcode.types or opcode.types[0][0] not in "su":
        return False
    return not isinstance(divisor := instruction.operands[-1], Immediate) or divisor.value == 0


def reads_argument(function: Function, instruction: Instruction) -> bool:
    """Says whether it loads one of a kernel's parameters by name."""
    base = instruction.address and instruction.address.base
    is_by_name = function.is_kernel and instruction.decoded.name == "ld" and isinstance(base, Symbol)
    return is_by_name and any(base == Symbol(parameter.name) for parameter in function.parameters)
