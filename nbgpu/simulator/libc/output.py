"""Where a kernel's `printf` goes."""

from nbgpu.simulator.engine.machine import Machine
from nbgpu.simulator.engine.plugin import Service

MOST_CHARACTERS = 1 << 20


class PrintfOutput(Service):
    """Prints, up to a limit for each launch, and counts the calls beyond it."""

    remembers_blocks = False

    def __init__(self, machine: Machine) -> None:
        super().__init__(machine)
        self._printed = self._dropped = 0

    @property
    def is_full(self) -> bool:
        return self._printed >= MOST_CHARACTERS

    def write(self, text: str) -> None:
        self._printed += len(text)
        if not self.machine.held_fault:
            print(text, end="")

    def drop(self, calls: int) -> None:
        self._dropped += calls

    def close(self) -> None:
        if self._dropped:
            print(f"\n[printf was cut at {MOST_CHARACTERS:,} characters: {self._dropped:,} more calls are not shown]")


class Silence(PrintfOutput):
    """Discards the output, for a launch that is made only to be checked or measured."""

    def write(self, text: str) -> None:
        pass
