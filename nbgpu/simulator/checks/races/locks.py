"""Finds the spin locks that are taken with no fence, or with one of block scope.

Such a lock fails only if another thread held it before, and that depends on the schedule. So its release is made as
weak as its acquisition, and the race shows whichever thread comes first.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from nbgpu.ptx.analysis.control_flow import BasicBlock
from nbgpu.ptx.opcode import Effect
from nbgpu.ptx.syntax import Immediate, Instruction, Operand
from nbgpu.simulator.analysis.routine import Routine
from nbgpu.simulator.checks.races.loads import Uses
from nbgpu.simulator.checks.races.volatile import is_data, polled

Position = tuple[BasicBlock, int]
NO_FENCE, BLOCK_FENCE = "pmevent", "membar.cta"


class Lock(NamedTuple):
    start: Position  # Of the atomic that takes it.
    is_boundary: Callable[[Instruction], bool]  # Says whether an instruction takes or releases it.


def weaken_releases(routine: Routine, uses: Uses) -> None:
    for start, is_boundary in list(_locks(routine, uses)):
        opening = [_at(place) for place in _reach(*start, _is_plain_access)]
        section = [place for place in _reach(*start, is_boundary) if _is_fence(_at(place))]
        # A fence may come after a use of something that the lock does not protect, so long as another use follows.
        late = (place for place in section if any(_is_plain_access(_at(item)) for item in _reach(*place, is_boundary)))
        fences = [*filter(_is_fence, opening), *map(_at, late)]
        is_narrow = _at(start).decoded.scope == "cta" or _at(start).decoded.space == "shared"
        if any(item.decoded.name == "call" for item in opening) or any(is_narrow or _is_wide(item) for item in fences):
            continue
        for block, index in section:
            opcode = BLOCK_FENCE if fences else NO_FENCE
            block.instructions[index] = dataclasses.replace(block.instructions[index], opcode=opcode)


def has_lock(routine: Routine) -> bool:
    return any(_locks(routine, Uses(routine.blocks)))


def _locks(routine: Routine, uses: Uses) -> Iterator[Lock]:
    """A loop takes a lock if it repeats a relaxed atomic that changes a word, and the old value is later put back."""
    repeated = functools.cache(lambda: polled(routine.blocks))
    for block in routine.blocks:
        for index, item in enumerate(block.instructions):
            if (free := _free_value(item, uses)) is None or id(item) not in repeated():
                continue
            is_boundary = functools.partial(_takes_or_releases, item, free, uses)
            if any(_at(place) is not item and is_boundary(_at(place)) for place in _reach(block, index, is_boundary)):
                yield Lock((block, index), is_boundary)


def _free_value(instruction: Instruction, uses: Uses) -> float | None:
    """Returns what a lock holds while it is free, if the instruction may take one."""
    opcode = instruction.decoded
    if opcode.name != "atom" or opcode.order not in ("weak", "relaxed"):
        return None
    first, last = (_constant(instruction.operands[index], uses) for index in (2, -1))
    if "cas" in opcode.modifiers:
        return first if first != last else None
    return 0 if (first and "exch" in opcode.modifiers) or (first != 0 and "or" in opcode.modifiers) else None


def _takes_or_releases(taker: Instruction, free: float, uses: Uses, other: Instruction) -> bool:
    """A slot that is claimed, and then marked as full, is no lock."""
    if not (other.decoded.does(Effect.WRITES) and other.address and taker.address):
        return False
    sets = other.decoded.name == "st" or "exch" in other.decoded.modifiers or "cas" in other.decoded.modifiers
    may_free = not sets or _constant(other.operands[-1], uses) in (None, free)
    return other is taker or (may_free and uses.word(other.address) == uses.word(taker.address))


def _constant(operand: Operand, uses: Uses) -> float | None:
    return source.value if isinstance(source := uses.source(operand), Immediate) else None


def _at(position: Position) -> Instruction:
    return position[0].instructions[position[1]]


def _reach(block: BasicBlock, index: int, stops: Callable[[Instruction], bool]) -> Iterator[Position]:
    """Yields the instructions that may follow one, as far as the first on each path that `stops`."""
    pending, seen = [(block, index + 1)], set[BasicBlock]()
    for block, start in pending:
        for index in range(start, len(block.instructions)):
            yield block, index
            if stops(block.instructions[index]):
                break
        else:
            pending += ((successor, 0) for successor in block.successors if successor not in seen)
            seen.update(block.successors)


def _is_plain_access(instruction: Instruction) -> bool:
    """Says whether an instruction may use what the lock protects."""
    opcode = instruction.decoded
    is_plain = opcode.name in ("ld", "st") and (opcode.order == "weak" or is_data(instruction))
    return is_plain and opcode.space in ("", "global", "shared")


def _is_fence(instruction: Instruction) -> bool:
    return instruction.decoded.does(Effect.FENCE) and "proxy" not in instruction.opcode


def _is_wide(fence: Instruction) -> bool:
    return fence.decoded.scope != "cta"
