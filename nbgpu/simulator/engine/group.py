"""The threads that a helper runs, and their accesses to memory."""

import ctypes
import functools
from typing import Any, NamedTuple

import numpy as np

from nbgpu.dtypes import Array
from nbgpu.faults import BadAccess, Extent, Place, Site, Thread
from nbgpu.native import Function
from nbgpu.ptx.syntax import Address
from nbgpu.simulator.engine import waits
from nbgpu.simulator.engine.machine import AddressOperand, Machine, PoisonUse
from nbgpu.simulator.engine.register_file import ColumnList
from nbgpu.simulator.memory.bulk import Action, Batch, transfer_all
from nbgpu.simulator.reports import LaneFault
from nbgpu.simulator.state.access import AccessType, Mode, Space, TranslationStatus
from nbgpu.simulator.state.poison import ALL_BYTES
from nbgpu.simulator.state.records import State
from nbgpu.sizes import WARP_SIZE, WORD_BYTES, ceil_div


class Group:
    """Threads at one pc, in order of their numbers. A value of the group is an array with an item for each."""

    def __init__(self, machine: Machine, threads: Array, pc: int) -> None:
        self.machine, self.threads, self.pc, self.count = machine, threads, pc, len(threads)

    @functools.cached_property
    def slots(self) -> Array:
        return self.threads // self.machine.launch.threads_per_block

    @functools.cached_property
    def indices(self) -> Array:
        return self.threads - self.slots * self.machine.launch.threads_per_block

    @property
    def site(self) -> Site:
        return self.machine.kernel.locate(self.pc).site

    @property
    def has_whole_warps(self) -> bool:
        firsts, lasts = self.threads[::WARP_SIZE], self.threads[WARP_SIZE - 1 :: WARP_SIZE]
        if self.count % WARP_SIZE or (lasts - firsts != WARP_SIZE - 1).any():
            return False
        size = self.machine.launch.threads_per_block
        return not ((firsts % size % WARP_SIZE != 0) | (lasts % size < WARP_SIZE - 1)).any()

    def leaders(self, team: int) -> Array:
        """Returns the first thread of each one's team, whose size is a power of two."""
        return self.threads if team == 1 else self.threads - (self.indices & team - 1)

    def part(self, chosen: Array | slice) -> "Group":
        return Group(self.machine, np.ascontiguousarray(self.threads[chosen]), self.pc)

    def name_of(self, place: int) -> Thread:
        return self.machine.name_of(self.threads[place])

    def demand(self, poison: Array | None, use: str) -> None:
        """Reports the first thread that has any poison. `use` says what the value would have decided."""
        if poison is not None and (is_bad := poison & ALL_BYTES != 0).any() and not self.machine.launch.fault_count:
            place = int(np.argmax(is_bad))
            self.machine.poison_uses.append(PoisonUse(int(poison[place]), self.pc, use, self.name_of(place)))

    def move_registers(self, function: Function[Any], columns: ColumnList, table: Array) -> Any:
        """Calls `gather` or `scatter`."""
        assert table.shape == (self.count, columns.length)
        return self.machine.call(function, self.threads, self.count, columns.address, table.itemsize, table)

    def park(self) -> None:
        self.machine.move(self.threads, State.HELPER, State.PARKED)

    def unpark(self) -> None:
        """Makes the threads run their instruction again."""
        self.machine.move(self.threads, State.PARKED, State.HELPER)

    def synchronize_warps(self, *, orders_memory: bool = True) -> None:
        """As `__syncwarp()` does; or else as a shuffle does."""
        self.machine.call(waits.synchronize_warps, self.threads, self.count, orders_memory)


class MemoryOperation(NamedTuple):
    """What a helper does to memory, in units of one width."""

    address: Address | None
    mode: Mode
    width: int
    element_bytes: int  # Of the array, as far as the instruction can tell.
    limit: int = 32  # How many of a unit's first bytes count.

    @property
    def type(self) -> AccessType:
        """Each word of a unit has a poison of its own."""
        size = min(self.width, WORD_BYTES)
        return AccessType(self.mode, self.width, size, (1 << ceil_div(self.limit, size)) - 1 & 0xFF, self.limit)


class Accesses:
    """Units of memory that are known to be in bounds, each with the thread that touches it."""

    def __init__(
        self, group: Group, operation: MemoryOperation, addresses: Array, threads: Array | None = None, team: int = 1
    ) -> None:
        """A bad address ends all the threads of its `team`, before anything has been touched."""
        machine = group.machine
        self.operation, self._kind = operation, operation.type
        self.group = group if threads is None else Group(machine, np.ascontiguousarray(threads), group.pc)
        self.addresses, self.count = np.ascontiguousarray(addresses, np.int64), len(addresses)
        operand = AddressOperand(operation.address, operation.width, operation.element_bytes)
        machine.operands[group.pc, self._kind.verb] = operand
        outcomes, self.spaces, self.offsets = (np.empty(self.count, dtype) for dtype in (np.uint8, np.uint8, np.int64))
        while self._run(Action.LOCATE, outcomes=outcomes, spaces=self.spaces, offsets=self.offsets):
            if (is_bad := outcomes == TranslationStatus.FAULT).any():
                place = machine.place(group.pc, self._kind.verb, int(self.addresses[np.argmax(is_bad)]))
                mask = np.isin(group.leaders(team), self.group.leaders(team)[is_bad])
                raise LaneFault(mask, functools.partial(BadAccess, verb=self._kind.verb, place=place))
            machine.heap.fill_pages(self.addresses[outcomes != 0])

    def require_shared(self, group: Group) -> None:
        """For an instruction of `group` that takes a generic address, but reaches only shared memory."""
        if (is_elsewhere := self.spaces != Space.SHARED).any():
            place = Place(Extent("shared", 0, -1), 0, self._kind.width, 1)
            mask = np.isin(group.threads, self.group.threads[is_elsewhere])
            raise LaneFault(mask, functools.partial(BadAccess, verb=self._kind.verb, place=place))

    def part(self, chosen: Array) -> "Accesses":
        return Accesses(self.group, self.operation, self.addresses[chosen], self.group.threads[chosen])

    def read(self, operations: Array | None = None, mode: Mode = Mode.READS) -> tuple[Array, Array | None]:
        """Returns a row of bytes for each unit, and any poison, with a column for each word. `mode` is added."""
        data = np.empty((self.count, self._kind.width), np.uint8)
        poison = np.zeros((self.count, self._kind.count), np.int64)
        return data, poison if self._run(Action.READ, mode, data=data, poison=poison, operations=operations) else None

    def write(
        self, data: Array, poison: Array | None = None, operations: Array | None = None, mode: Mode = Mode.READS
    ) -> None:
        assert data.nbytes == self.count * self._kind.width
        assert poison is None or poison.size == self.count * self._kind.count
        self._run(Action.WRITE, mode, data=data, poison=poison, operations=operations)

    def update(self, function: int, operands: Array, operations: Array | None, mode: Mode = Mode.READS) -> None:
        """`function` is the address of an `UPDATE`."""
        assert operands.nbytes == self.count * self._kind.width
        self._run(Action.UPDATE, mode, function, data=operands, operations=operations)

    def observe(self, mode: Mode = Mode.READS, operations: Array | None = None) -> None:
        self._run(Action.OBSERVE, mode, operations=operations)

    def demand_written(self, use: str) -> None:
        if (poison := self.read(mode=Mode.UNOBSERVED)[1]) is not None:
            self.group.demand(poison[np.arange(self.count), np.argmax(poison != 0, axis=1)], use)

    def _run(self, action: Action, mode: Mode = Mode.READS, update: int = 0, **arrays: Array | None) -> int:
        own = {name: np.ascontiguousarray(array) for name, array in arrays.items() if array is not None}
        own |= {"threads": self.group.threads, "addresses": self.addresses}
        word = self._kind._replace(mode=self._kind.mode | mode).word if mode else self._kind.word
        batch = Batch.struct(self.count, self.group.pc, action, word, update=update)
        for name, array in own.items():
            setattr(batch, name, array.ctypes.data)
        return self.group.machine.call(transfer_all, ctypes.addressof(batch))


def locate_units(
    group: Group,
    operation: MemoryOperation,
    addresses: Array,
    mask: Array | None = None,
    issuers: Array | None = None,
    team: int = 1,
) -> Accesses:
    """Takes a row of addresses for each thread, or each of `issuers`. `mask` leaves some out."""
    counts = addresses.shape[1] if mask is None else mask.sum(axis=1)
    owners = np.repeat(group.threads if issuers is None else issuers, counts)
    return Accesses(group, operation, addresses.reshape(-1) if mask is None else addresses[mask], owners, team)
