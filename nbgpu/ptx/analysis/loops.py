"""Finds out which loops may be waiting for other threads, and what decides whether a loop ends."""

from collections.abc import Callable
from typing import NamedTuple

from nbgpu.ptx.analysis.control_flow import BasicBlock
from nbgpu.ptx.analysis.def_use import writers_of
from nbgpu.ptx.opcode import Effect
from nbgpu.ptx.syntax import Instruction, Symbol

CLOCKS = ("%clock", "%globaltimer")
POLLS = ("atom", "mbarrier.test_wait", "mbarrier.try_wait")


class Loop(NamedTuple):
    """What the scheduler and the livelock detector need to know of a loop."""

    polls: bool  # The loop can notice what another thread does.
    inputs: tuple[str, ...]  # The backward slice of its exits and its writes, less the registers that it never changes.
    reads_clock: bool
    only_waits_for_clock: bool
    culprit: Instruction  # The line to blame if it never ends.


def first_poll(instructions: list[Instruction], callee_polls: Callable[[Instruction], bool]) -> Instruction | None:
    """Returns the first instruction through which this code could notice what another thread does."""
    used = {name for instruction in instructions for name in instruction.reads}
    for instruction in instructions:
        opcode = instruction.decoded
        is_strong_read = opcode.name in POLLS or (opcode.name == "ld" and opcode.order != "weak")
        if is_strong_read and used.intersection(instruction.writes):
            return instruction
        if opcode.name.startswith("fence") or (opcode.name == "call" and callee_polls(instruction)):
            return instruction
    return None


def describe_loop(blocks: list[BasicBlock], callee_polls: Callable[[Instruction], bool]) -> Loop:
    members = set(blocks)
    instructions = [instruction for block in blocks for instruction in block.instructions]
    branches = [block for block in blocks if len(block.successors) > 1]
    all_conditions = [name for block in branches for name in block.instructions[-1].reads]
    definitions = writers_of(instructions)

    # A count of attempts that only sets a sleep's length is left out. With writes in the loop, anything may matter.
    writes = [item for item in instructions if item.decoded.does(Effect.WRITES) or item.decoded.name == "call"]
    exits = [block.instructions[-1] for block in branches if not members.issuperset(block.successors)]
    wanted = [name for instruction in exits + writes for name in instruction.reads]
    if len(writes) > 1 or any(instruction.decoded.name != "atom" for instruction in writes):
        wanted += all_conditions
    in_slice: dict[str, None] = {}
    reads_clock = False
    while wanted:
        if (name := wanted.pop()) in in_slice:
            continue
        in_slice[name] = None
        if len(definitions[name]) > 1:  # Which one counts is up to the branches.
            wanted += all_conditions
            all_conditions = []
        for instruction in definitions[name]:
            wanted += instruction.reads
            symbols = (item.name for item in instruction.operands if isinstance(item, Symbol))
            reads_clock |= any(symbol.startswith(CLOCKS) for symbol in symbols)
    poll = first_poll(instructions, callee_polls)
    inputs = tuple(name for name in in_slice if definitions[name])
    return Loop(poll is not None, inputs, reads_clock, reads_clock and not (poll or writes), poll or instructions[-1])
