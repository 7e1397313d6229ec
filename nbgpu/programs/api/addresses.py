"""The memory that a program has from CUDA, and which piece an address lies in."""

import bisect
import enum
import struct
from collections.abc import Iterator
from dataclasses import dataclass

from nbgpu.backend import Memory
from nbgpu.programs.host_lines import Calls
from nbgpu.programs.loader import Loader
from nbgpu.recent import keep_latest

MOST_FREED = 1024  # How many freed allocations are remembered, to name a use after `cudaFree`.


class MemoryKind(enum.Enum):
    DEVICE = "device memory"
    VARIABLE = "a device variable"
    MANAGED = "managed memory"
    PINNED = "pinned host memory"
    REGISTERED = "registered host memory"


@dataclass(eq=False)
class ProgramAllocation:
    kind: MemoryKind
    start: int
    size_bytes: int
    memory: Memory | None  # None once it is freed.
    allocated_at: Calls = ()
    freed_at: Calls = ()
    name: str = ""  # A variable's.

    @property
    def end(self) -> int:
        return self.start + self.size_bytes

    @property
    def is_device_only(self) -> bool:
        return self.kind in (MemoryKind.DEVICE, MemoryKind.VARIABLE)


class AddressSpace:
    """Owns the program's allocations."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self._starts: list[int] = []  # In order.
        self.live: dict[int, ProgramAllocation] = {}
        self._freed: dict[int, ProgramAllocation] = {}  # Oldest first.

    def add(self, allocation: ProgramAllocation) -> None:
        bisect.insort(self._starts, allocation.start)
        self.live[allocation.start] = allocation
        if allocation.is_device_only:
            self._loader.add_device_memory(allocation.start, allocation.size_bytes)

    def free(self, allocation: ProgramAllocation, calls: Calls) -> None:
        del self._starts[bisect.bisect_left(self._starts, allocation.start)], self.live[allocation.start]
        self._loader.remove_device_memory(allocation.start)
        self._loader.forget_repeats()
        allocation.memory, allocation.freed_at = None, calls
        keep_latest(self._freed, allocation.start, allocation, MOST_FREED)

    def around(self, address: int) -> ProgramAllocation | None:
        """Returns the live allocation that an address lies in, or just at the end of."""
        index = bisect.bisect_right(self._starts, address)
        allocation = self.live[self._starts[index - 1]] if index else None
        # What follows registered memory is the program's own.
        return (
            allocation if allocation and address < allocation.end + (allocation.kind != MemoryKind.REGISTERED) else None
        )

    def freed_around(self, address: int) -> ProgramAllocation | None:
        """Returns the latest freed allocation that held an address. It is slow, and meant for reports."""
        return next((item for item in reversed(self._freed.values()) if item.start <= address < item.end), None)

    def was_freed(self, address: int) -> bool:
        """Says quickly whether a freed piece of device memory started there."""
        return address in self._freed and self._freed[address].is_device_only


def words_of(arguments: bytes) -> Iterator[tuple[int, int]]:
    """Yields the offset and the value of each word among a launch's arguments that could be a pointer."""
    return zip(range(0, len(arguments), 8), struct.unpack_from(f"<{len(arguments) // 8}Q", arguments))
