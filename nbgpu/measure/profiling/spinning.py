"""Finds where threads wait for each other or for the clock, which takes a time that the model cannot know."""

from collections.abc import Container, Iterator
from typing import NamedTuple

from nbgpu.measure.profiling.loop_effects import carried_by, only_reads
from nbgpu.ptx.analysis.control_flow import BasicBlock
from nbgpu.ptx.analysis.loops import Loop
from nbgpu.ptx.syntax import Instruction, registers_in
from nbgpu.simulator.analysis.linking import LinkedKernel

SPINNING = "the time that threads spin on a flag or a lock"
SLEEPING = "the time that threads sleep or watch the clock"


class PollingLoop(NamedTuple):
    """A loop that reads one flag or lock again and again."""

    poll: Instruction
    instructions: list[Instruction]
    may_spin: bool  # Some way round it gets the thread no further.
    only_spins: bool


def polling_loops(kernel: LinkedKernel) -> list[PollingLoop]:
    found = []
    for routine in kernel.routines.values():
        for blocks, loop in _loops_of(routine.loops):
            poll, instructions = loop.culprit, [item for block in blocks for item in block.instructions]
            is_flag = loop.polls and poll.family in ("ld", "atom") and "add" not in poll.decoded.modifiers
            if is_flag and not any(name in item.writes for item in instructions for name in registers_in(poll.address)):
                state = set(carried_by(routine, blocks, loop.inputs))
                is_idle = not state and only_reads(instructions)
                found.append(PollingLoop(poll, instructions, _can_go_round(blocks, state), is_idle))
    return found


def spin_loops(kernel: LinkedKernel) -> dict[Instruction, PollingLoop]:
    """Returns the loops that do nothing but wait, by each of their instructions. Only their first passes count."""
    return {item: loop for loop in kernel.derived(polling_loops) if loop.only_spins for item in loop.instructions}


def unknown_wait(kernel: LinkedKernel, ran: Container[Instruction], is_cooperative: bool) -> str:
    """Describes one, if any ran. A cooperative grid spins at its barrier, but only for its slowest block."""
    if not is_cooperative and any(loop.may_spin and loop.poll in ran for loop in kernel.derived(polling_loops)):
        return SPINNING
    loops = [pair for routine in kernel.routines.values() for pair in _loops_of(routine.loops)]
    backoffs = {item for blocks, loop in loops if loop.polls for block in blocks for item in block.instructions}
    sleeps = [item for item in kernel.instructions if item.family == "nanosleep" and item not in backoffs]
    return SLEEPING * any(item in ran for item in (*sleeps, *(x.culprit for _, x in loops if x.only_waits_for_clock)))


def _loops_of(loops: dict[BasicBlock, Loop]) -> Iterator[tuple[list[BasicBlock], Loop]]:
    return ((latch.loop or [], loop) for latch, loop in loops.items())


def _can_go_round(blocks: list[BasicBlock], state: set[str]) -> bool:
    """Says whether a pass can leave those registers as they were."""
    reached = {blocks[0]}
    for block in blocks[:-1]:
        if block in reached and not any(state.intersection(item.writes) for item in block.instructions):
            reached.update(block.successors)
    return blocks[-1] in reached
