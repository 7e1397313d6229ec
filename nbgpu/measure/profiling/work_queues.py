"""Lets a sample of blocks do only its share of the work that a grid draws from a queue.

Blocks that take tickets with `atomicAdd(next, 1)` until the work runs out would do all of it, however few of them ran.
So a block that stands for 100 adds 100: it takes every hundredth ticket, and each counts 100 times.
"""

import dataclasses
import itertools
import re
from collections.abc import Iterable

from nbgpu.measure.profiling.counted_loops import counted_loop, exits_of
from nbgpu.measure.profiling.loop_sampling import warp_loops
from nbgpu.native import U64, maximum
from nbgpu.ptx.analysis.control_flow import BasicBlock
from nbgpu.ptx.syntax import Instruction, Register, registers_in
from nbgpu.simulator.analysis.linking import LinkedKernel
from nbgpu.simulator.analysis.routine import Routine
from nbgpu.simulator.codegen.emitter import Emitter
from nbgpu.simulator.codegen.table import emitted, native_type

WEIGHING = "nbgpu.weigh"
GLOBAL_ATOMIC = re.compile(r"atom\.(?!.*shared)")
INTEGER_SUM = re.compile(r".*\.add\.[su](32|64)")


def observed_atomics(routine: Routine) -> list[Instruction]:
    """Returns the global atomics whose results are used."""
    instructions = [item for block in routine.blocks for item in block.instructions]
    used = {name for item in instructions for name in item.reads}
    return [item for item in instructions if GLOBAL_ATOMIC.match(item.opcode) and used.intersection(item.writes)]


def weigh_tickets(routine: Routine) -> None:
    """A kernel has a queue if it takes tickets in a loop that its data ends. A function may be called from one."""
    sums = (item for item in observed_atomics(routine) if INTEGER_SUM.fullmatch(item.opcode))
    tickets = {item for item in sums if _may_end_a_loop(routine, item)}
    loops = (block.loop for block in routine.blocks if block.loop and _has_any(block.loop, tickets))
    if routine.function.is_kernel and all(map(counted_loop, loops)):
        return
    for block in routine.blocks:
        replacements = (_weighed(item) if item in tickets else [item] for item in block.instructions)
        block.instructions = list(itertools.chain.from_iterable(replacements))


def has_queue(kernel: LinkedKernel) -> bool:
    return any(item.opcode.startswith(WEIGHING) for item in kernel.instructions)


def _may_end_a_loop(routine: Routine, atomic: Instruction) -> bool:
    """Says whether its result reaches a loop's exit, or is handed to other threads or to a caller."""
    instructions = [item for block in routine.blocks for item in block.instructions]
    reached, size = set(atomic.writes), 0
    while size < (size := len(reached)):
        for item in instructions:
            if not item.address and reached.intersection(item.reads):
                reached.update(item.writes)
    exits = (branch for block in routine.blocks if block.loop for branch in exits_of(block.loop))
    handed = (item.operands[1] for item in instructions if item.family == "st" and item.decoded.space != "global")
    return any(reached.intersection(names) for names in (*(item.reads for item in exits), *map(registers_in, handed)))


def _has_any(blocks: Iterable[BasicBlock], instructions: set[Instruction]) -> bool:
    return any(item in instructions for block in blocks for item in block.instructions)


def _weighed(atomic: Instruction) -> list[Instruction]:
    (result, address, addend), kind = atomic.operands, atomic.decoded.types[-1]
    product = Register(f"%weighed_{kind}", kind)
    return [
        dataclasses.replace(atomic, opcode=f"{WEIGHING}.{kind}", operands=(product, addend)),
        dataclasses.replace(atomic, operands=(result, address, product)),
    ]


@emitted(rf"{re.escape(WEIGHING)}\.(\w+)")
def _weigh(emitter: Emitter, kind: str) -> None:
    """A block that runs only as another's neighbour has no weight, but must still get through the queue."""
    product, addend = emitter.operands
    weight = native_type(kind)(maximum(warp_loops(emitter.thread).weight, U64(1)))
    emitter.write(product, kind, emitter.read(addend, kind) * weight)
