"""Def-use chains. For a register that no instruction mentions, each mapping gives an empty list."""

import collections
from collections.abc import Callable, Iterable

from nbgpu.ptx.syntax import Instruction

ByRegister = collections.defaultdict[str, list[Instruction]]


def readers_of(instructions: Iterable[Instruction]) -> ByRegister:
    return _by_register(instructions, lambda instruction: instruction.reads)


def writers_of(instructions: Iterable[Instruction]) -> ByRegister:
    return _by_register(instructions, lambda instruction: instruction.writes)


def _by_register(instructions: Iterable[Instruction], registers: Callable[[Instruction], list[str]]) -> ByRegister:
    found = ByRegister(list)
    for instruction in instructions:
        for name in registers(instruction):
            found[name].append(instruction)
    return found
