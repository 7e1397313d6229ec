"""Finds the reads of shared memory that cannot race: those in barrier intervals in which nothing writes to it.

An interval is the code that a thread can reach from one plain `__syncthreads()` before the next. While a whole block is
in one that has no write, its reads need no shadow. Most kernels that stage a tile spend their time in such an interval.
That holds only if all warps came through the same barrier, which is tested at each read.
"""

import numpy as np

from nbgpu.dtypes import Array
from nbgpu.ptx.analysis.control_flow import BasicBlock
from nbgpu.ptx.opcode import Effect
from nbgpu.ptx.syntax import Instruction
from nbgpu.simulator.analysis.linking import LinkedKernel
from nbgpu.simulator.checks.races.facts import KernelFacts
from nbgpu.simulator.checks.races.loads import is_block_barrier

FROM_START = 1  # A set of intervals has a bit for each. This one comes before the first barrier.


def unraced_reads(kernel: LinkedKernel) -> set[Instruction]:
    facts = kernel.derived(KernelFacts)
    has_async = any(item.decoded.does(Effect.ASYNC) for item in kernel.instructions)
    if has_async or not facts.has_private_shared_memory:
        return set()
    intervals, written = _intervals(kernel.entry.blocks), FROM_START
    for instruction, own in intervals.items():
        written |= own * _may_write(instruction)
    return {item for item, own in intervals.items() if item.decoded.space == "shared" and not own & written}


def unraced_pcs(kernel: LinkedKernel) -> Array:
    """Returns whether the instruction at each pc is one of those."""
    reads, flags = kernel.derived(unraced_reads), np.zeros(kernel.pc_count, bool)
    for step, offset in zip(kernel.entry.steps if reads else (), kernel.offsets[kernel.entry]):
        flags[kernel.bases[kernel.entry] + offset] = step in reads
    return flags


def _intervals(blocks: list[BasicBlock]) -> dict[Instruction, int]:
    """Returns the intervals that each instruction is in."""
    instructions = (instruction for block in blocks for instruction in block.instructions)
    barriers = list(filter(_is_plain_barrier, instructions))
    lines = list(dict.fromkeys(item.line for item in barriers))  # At run time, only their lines tell barriers apart.
    bits = {item: 2 << lines.index(item.line) for item in barriers}
    entering, found, is_settled = dict.fromkeys(blocks, 0) | {blocks[0]: FROM_START}, {}, False
    while not is_settled:
        before = dict(entering)
        for block in blocks:
            own = entering[block]
            for instruction in block.instructions:
                own = found[instruction] = bits.get(instruction, own)
            for successor in block.successors:
                entering[successor] |= own
        is_settled = entering == before
    return found


def _is_plain_barrier(instruction: Instruction) -> bool:
    return is_block_barrier(instruction) and "red" not in instruction.decoded.modifiers


def _may_write(instruction: Instruction) -> bool:
    """A call, or another kind of barrier, leads to code that this analysis does not follow."""
    opcode = instruction.decoded
    if opcode.name == "call" or opcode.does(Effect.BARRIER):
        return not _is_plain_barrier(instruction)
    return opcode.does(Effect.WRITES) and opcode.space in ("shared", "")
