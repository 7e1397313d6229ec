"""The basic blocks by which a profile counts. Unlike the simulator's, each also ends at a call."""

from collections.abc import Iterator

from nbgpu.ptx.syntax import Instruction
from nbgpu.simulator.analysis.linking import LinkedKernel

SKIP, ENTER = "nbgpu.skip", "nbgpu.enter"  # Sampling puts these before a block.


def is_real(instruction: Instruction) -> bool:
    """The simulator adds a branch around each guarded instruction, and sampling adds instructions of its own."""
    return instruction.family != "nbgpu" and (instruction.family != "bra" or bool(instruction.operands))


def split_at_calls(instructions: list[Instruction]) -> Iterator[list[Instruction]]:
    part: list[Instruction] = []
    for instruction in instructions:
        part += [instruction] * (instruction.opcode not in (SKIP, ENTER))
        if part and (instruction.family == "call" or instruction is instructions[-1]):
            yield part
            part = []


def block_starts(kernel: LinkedKernel) -> dict[Instruction, list[Instruction]]:
    """Returns each block's instructions, by the first."""
    blocks = (block for routine in kernel.routines.values() for block in routine.blocks)
    return {part[0]: part for block in blocks for part in split_at_calls(block.instructions)}


def real_instructions(kernel: LinkedKernel) -> list[list[Instruction]]:
    """Returns those of each block, by its number."""
    return [list(filter(is_real, block)) for block in kernel.derived(block_starts).values()]


def block_numbers(kernel: LinkedKernel) -> dict[Instruction, int]:
    """Returns the number of each instruction's block."""
    return {item: number for number, block in enumerate(kernel.derived(block_starts).values()) for item in block}


def first_pcs(kernel: LinkedKernel) -> tuple[list[int], list[int]]:
    """Returns the pcs at which blocks start, and those blocks' numbers. A function has other pcs for each call."""
    starts, numbers = kernel.derived(block_starts), kernel.derived(block_numbers)
    locations = enumerate(map(kernel.locate, range(kernel.pc_count)))
    found = {pc: numbers[item.instruction] for pc, item in locations if item.instruction in starts and not item.latch}
    return list(found), list(found.values())
