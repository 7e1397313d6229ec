"""Tells the volatile accesses that are flags from those that are only data, and so can race."""

import collections
import functools
from collections.abc import Iterable

from nbgpu.ptx.analysis.control_flow import BasicBlock, basic_blocks
from nbgpu.ptx.analysis.def_use import writers_of
from nbgpu.ptx.analysis.provenance import UNKNOWN, Provenance, Root
from nbgpu.ptx.opcode import Effect
from nbgpu.ptx.program import Function
from nbgpu.ptx.syntax import Instruction
from nbgpu.simulator.analysis.routine import Routine
from nbgpu.simulator.checks.races.loads import Uses, with_modifier

DATA = "data"


def mark_data(routine: Routine, uses: Uses) -> None:
    if not any(_is_volatile(item) for block in routine.blocks for item in block.instructions):
        return
    calls = (item for block in routine.blocks for item in block.instructions if item.decoded.name == "call")
    if routine.function.is_kernel and not any(map(routine.callee_polls, calls)):
        flags = _flags(routine.blocks, routine.provenance, uses)
    else:  # An array cannot be followed from one function to another, so any flag may be any array.
        flags = {UNKNOWN} if _any_may_have_flags(routine.linked) else set()
    for block in routine.blocks:
        for index, item in enumerate(block.instructions):
            if _is_volatile(item):
                roots = _roots(routine.provenance, item)
                if not (flags and (UNKNOWN in flags | roots or flags & roots)):
                    block.instructions[index] = with_modifier(item, DATA)


def _flags(blocks: list[BasicBlock], provenance: Provenance, uses: Uses) -> set[Root]:
    """An array holds flags if it is polled, has atomics and some thread looks at it, or is only set and tested."""
    accesses = [item for block in blocks for item in block.instructions if item.address is not None]
    roots = functools.partial(_roots, provenance)
    loads, copies = collections.defaultdict[Root, list[Instruction]](list), set[Root]()
    for item in filter(_is_volatile, accesses):
        if item.decoded.name == "ld":
            for root in roots(item):
                loads[root].append(item)
        elif uses.comes_from_memory(item.operands[1]):
            copies |= roots(item)
    latches = [block for block in blocks if block.loop]
    repeated, spun_on = polled(latches), polled(latch for latch in latches if not _has_barrier(latch.loop or ()))
    for root, own in list(loads.items()):
        # A shared variable that ends a loop of barriers must look the same to all threads, so it is no flag.
        ends_loop = any(item.decoded.space == "shared" and id(item) in repeated for item in own)
        if ends_loop and spun_on.isdisjoint(map(id, own)):
            del loads[root]
    seen = {root for item in accesses if any(map(uses.readers.get, item.writes)) for root in roots(item)}
    signals = (item for item in accesses if _is_signal(item) and not _only_counts(item, uses))
    signalled = {root for item in signals for root in roots(item)}
    return {root for root in signalled if seen & {root, UNKNOWN} or root == UNKNOWN} | {
        root
        for root, own in loads.items()
        if any(id(item) in repeated for item in own) or (root not in copies and all(map(uses.only_decide, own)))
    }


@functools.lru_cache(maxsize=1)
def _any_may_have_flags(functions: tuple[Function, ...]) -> bool:
    return any(map(_may_have_flags, functions))


def _may_have_flags(function: Function) -> bool:
    """A function that returns what it read, and stores nothing, may be a part of its caller's poll."""
    instructions = function.body.instructions
    if any(_is_signal(item) or item.decoded.does(Effect.FENCE) for item in instructions):
        return True
    kinds = {item.decoded.name for item in instructions if _is_volatile(item)}
    if not kinds or (kinds == {"ld"} and function.results):
        return bool(kinds)
    blocks = basic_blocks(function.body, function.line)
    return bool(_flags(blocks, Provenance(function.body), Uses(blocks)))


def _roots(provenance: Provenance, access: Instruction) -> set[Root]:
    return provenance.of(access.address) or {UNKNOWN}


def _has_barrier(loop: Iterable[BasicBlock]) -> bool:
    barriers = (item for block in loop for item in block.instructions if item.decoded.name == "barrier")
    return any(len(item.operands) == 1 for item in barriers)


def _is_volatile(instruction: Instruction) -> bool:
    return instruction.decoded.order == "volatile" and instruction.decoded.name in ("ld", "st")


def _only_counts(access: Instruction, uses: Uses) -> bool:
    """Says whether it adds to shared memory and drops the result, as in a histogram."""
    opcode = access.decoded
    is_addition = opcode.space == "shared" and "add" in opcode.modifiers and opcode.order in ("weak", "relaxed")
    return is_addition and not any(map(uses.readers.get, access.writes))


def _is_signal(instruction: Instruction) -> bool:
    return instruction.decoded.does(Effect.ATOMIC) or instruction.decoded.order not in ("weak", "volatile")


def is_data(access: Instruction) -> bool:
    return DATA in access.decoded.modifiers


def polled(blocks: Iterable[BasicBlock]) -> set[int]:
    """Returns the identities of the instructions whose results help to decide whether their loop goes on."""
    found = set()
    for loop in (block.loop for block in blocks if block.loop):
        members, writers = set(loop), writers_of(item for block in loop for item in block.instructions)
        branches = [block for block in loop if len(block.successors) > 1]
        conditions = [name for block in branches for name in block.instructions[-1].reads]
        exits = (block for block in branches if not members.issuperset(block.successors))
        pending = [name for block in exits for name in block.instructions[-1].reads]
        for name in pending:
            definitions = writers.pop(name, [])
            for instruction in definitions:
                found.add(id(instruction))
                pending += instruction.reads
                # What is written in several places, or comes by way of memory, is up to the branches.
                if definitions[1:] or (instruction.decoded.name == "ld" and instruction.decoded.order == "weak"):
                    pending += conditions
                    conditions = []
    return found
