"""What simulating costs: in effort, which is the same on every computer, and in seconds."""

import time
from collections.abc import Iterable

from nbgpu.ptx.syntax import Instruction
from nbgpu.simulator.engine.machine import Machine

# Each is relative to one thread's plain instruction.
EFFORTS = dict.fromkeys(("mma", "wmma", "wgmma", "ldmatrix"), 32) | dict.fromkeys(("ld", "st", "atom", "red", "cp"), 8)
EFFORT_OF_A_UNIT, EFFORT_OF_A_HELPER = 8, 1 << 14  # Of a tile; and of each call into Python.
LEAST_EFFORT = 4  # Of a warp's instruction, however few lanes run it.
FORWARDED_EFFORT = 1 / 12  # Of an instruction that is fast-forwarded.
# Of all a survey's runs together. Effort alone would miss a slow computer, or loads that miss its caches.
WATCHING_SECONDS, FORWARDING_SECONDS, LAST_SECONDS = 2.2, 3.2, 3.5


class TooLong(Exception):
    """Ends a run that has had all the effort or time that it may take."""


class CpuTimer:
    """Adds up the CPU time of a survey's runs. A stretch in which the kernel was compiled is left out."""

    def __init__(self) -> None:
        self.seconds = 0.0

    def start(self, machine: Machine) -> None:
        self._since, self._code = time.thread_time(), int(machine.workspace.code[0])

    def update(self, machine: Machine) -> None:
        if self._code == machine.workspace.code[0]:
            self.seconds += time.thread_time() - self._since
        self.start(machine)


def effort_of(instructions: Iterable[Instruction]) -> int:
    return sum(EFFORTS.get(item.family, 1) for item in instructions)
