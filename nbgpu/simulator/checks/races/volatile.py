"""Tells the volatile accesses that are flags from those that are only data, and so can race."""

import collections
import enum
import functools
from collections.abc import Iterable, Iterator

from nbgpu.ptx.analysis.control_flow import BasicBlock, basic_blocks
from nbgpu.ptx.analysis.def_use import writers_of
from nbgpu.ptx.analysis.provenance import UNKNOWN, Root
from nbgpu.ptx.opcode import Effect
from nbgpu.ptx.program import Function
from nbgpu.ptx.syntax import Instruction, registers_in
from nbgpu.simulator.analysis.routine import Routine
from nbgpu.simulator.checks.races.arrays import KernelArrays
from nbgpu.simulator.checks.races.loads import Uses, is_block_barrier, with_modifier

DATA = "data"


class Evidence(enum.Enum):
    """What an access says of its array."""

    SEEN = enum.auto()  # Its result is used.
    SIGNALLED = enum.auto()  # It is atomic, or has a memory order.
    POLLED = enum.auto()
    TESTED = enum.auto()  # It is a volatile load that only decides branches.
    IS_DATA = enum.auto()  # It is any other volatile load, or a copy from another array.


def mark_data(routine: Routine) -> None:
    for block in routine.blocks:
        for index, item in enumerate(block.instructions):
            if _is_volatile(item):
                arrays, flags = _flags(routine.linked)
                roots = arrays.of(routine.function, item)
                if not (flags and (UNKNOWN in flags | roots or flags & roots)):
                    block.instructions[index] = with_modifier(item, DATA)


@functools.lru_cache(maxsize=1)
def _flags(functions: tuple[Function, ...]) -> tuple[KernelArrays, set[Root]]:
    """An array holds flags if it is polled, has atomics and some thread looks at it, or is only set and tested."""
    arrays, found = KernelArrays(functions), collections.defaultdict[Evidence, set[Root]](set)
    for function in functions:
        for access, evidence in _evidence(function):
            found[evidence] |= arrays.of(function, access)
    seen = found[Evidence.SEEN]
    signalled = {root for root in found[Evidence.SIGNALLED] if seen & {root, UNKNOWN} or root == UNKNOWN}
    only_tested = found[Evidence.TESTED] - found[Evidence.IS_DATA]
    return arrays, found[Evidence.POLLED] | signalled | only_tested


def _evidence(function: Function) -> Iterator[tuple[Instruction, Evidence]]:
    blocks = basic_blocks(function.body, function.line)
    uses, latches = Uses(blocks), [block for block in blocks if block.loop]
    accesses = [item for block in blocks for item in block.instructions if item.address is not None]
    repeated, spun_on = polled(latches), polled(latch for latch in latches if not _has_barrier(latch.loop or ()))
    # A function that returns what it read, and stores nothing, may be a part of its caller's poll.
    may_poll = function.results and not any(_is_volatile(item) and item.decoded.name == "st" for item in accesses)
    for item in accesses:
        if any(map(uses.readers.get, item.writes)):
            yield item, Evidence.SEEN
        if _is_signal(item) and not _only_counts(item, uses):
            yield item, Evidence.SIGNALLED
        if not _is_volatile(item):
            continue
        if item.decoded.name == "st":
            if uses.comes_from_memory(item.operands[1]):
                yield item, Evidence.IS_DATA
        elif may_poll or id(item) in spun_on:
            yield item, Evidence.POLLED
        elif id(item) in repeated:
            # All threads must leave a loop of barriers together, so a shared variable that ends one is no flag.
            yield item, Evidence.IS_DATA if item.decoded.space == "shared" else Evidence.POLLED
        else:
            yield item, Evidence.TESTED if uses.only_decide(item) else Evidence.IS_DATA


def _has_barrier(loop: Iterable[BasicBlock]) -> bool:
    return any(is_block_barrier(item) for block in loop for item in block.instructions)


def _is_volatile(instruction: Instruction) -> bool:
    return instruction.decoded.order == "volatile" and instruction.decoded.name in ("ld", "st")


def _is_weak(instruction: Instruction, name: str) -> bool:
    return (instruction.decoded.name, instruction.decoded.order) == (name, "weak")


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
        stored = collections.defaultdict[str, list[str]](list)  # By space. A call's result may come from its arguments.
        for store in (item for block in loop for item in block.instructions if _is_weak(item, "st")):
            stored[store.decoded.space] += registers_in(store.operands[1]) * (store.decoded.space != "global")
        for name in pending:
            definitions = writers.pop(name, [])
            for instruction in definitions:
                found.add(id(instruction))
                pending += instruction.reads
                # What is written in several places, or comes by way of memory, is up to the branches.
                if definitions[1:] or _is_weak(instruction, "ld"):
                    pending += conditions
                    conditions = []
                if _is_weak(instruction, "ld"):
                    pending += stored.pop(instruction.decoded.space, ())
    return found
