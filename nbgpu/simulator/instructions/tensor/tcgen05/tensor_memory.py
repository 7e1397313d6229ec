"""Blackwell's tensor memory: for each block, 128 lanes of 512 columns of 32 bits.

A warp reaches one quarter of the lanes, so a block's memory is kept as four such quarters. Each block has an SM's
worth to itself: on a GPU, one that finds too little free waits for its neighbours, with the same result.
"""

import functools

import numpy as np

from nbgpu import errors
from nbgpu.dtypes import Array
from nbgpu.simulator.engine.group import Group
from nbgpu.simulator.engine.machine import Machine
from nbgpu.simulator.engine.plugin import Service
from nbgpu.simulator.instructions.tensor.tcgen05.patches import COLUMNS, QUARTERS, Issuers, Patch, all_quarters
from nbgpu.simulator.instructions.tensor.tcgen05.uses import TensorObserver, TensorUse, Tokens
from nbgpu.simulator.reports import Party, SyncFault
from nbgpu.simulator.state.poison import ALL_BYTES, PoisonCause, poison_from
from nbgpu.sizes import WARP_SIZE

SIZES = (32, 64, 128, 256, 512)
UNWRITTEN = 0xF  # Poison with no origin yet: the instruction that reads it becomes its origin.


def with_origin(bad: Array, issuers: Issuers, cause: PoisonCause) -> Array | None:
    """Returns the poison of cells that are being read, or None if there is none."""
    if not bad.any():
        return None
    return np.where((bad != 0) & (bad <= ALL_BYTES), bad | poison_from(cause, issuers.group.pc) & ~ALL_BYTES, bad)


class TensorMemory(Service):
    """Owns the cells, and knows which columns are allocated."""

    parks_threads = True

    def __init__(self, machine: Machine) -> None:
        super().__init__(machine)
        blocks = machine.launch.capacity
        self.cells = np.zeros((blocks * QUARTERS, COLUMNS, WARP_SIZE), np.uint32)  # Untouched pages cost nothing.
        self.poison = np.zeros(self.cells.shape, np.int64)
        self._observer = machine.service(TensorObserver)
        self.uncommitted: dict[int, Issuers] = {}  # For each issuer: its latest work since its last commit.
        self._starts = np.full((blocks, COLUMNS), -1)  # For each column: where its allocation starts.
        self._allocators: dict[tuple[int, int], Issuers] = {}  # By block and start.
        self._stopped = np.zeros(blocks, bool)
        self._waiting: list[tuple[Group, Issuers, int]] = []
        self._is_used = np.zeros(blocks, bool)
        self._early_loads: list[Group] = []

    def fits(self, issuers: Issuers, counts: Array) -> Array:
        """Says for each issuer whether its columns are free, once those before it have taken theirs."""
        self._check_request(issuers, counts)
        starts = functools.cache(lambda block: self._starts[block].copy())
        return np.array([_take(starts(block), count) >= 0 for block, count in zip(issuers.blocks, counts)])

    def wait_for_room(self, group: Group, issuers: Issuers, count: int) -> None:
        group.park()
        self._waiting.append((group, issuers, count))

    def postpone_load(self, group: Group) -> bool:
        """A load from blank memory lets all others go first. If one of them writes there, the fault is then a race."""
        if self._is_used[group.slots].all():
            return False
        group.park()
        self._early_loads.append(group)
        return True

    def wake_parked(self) -> bool:
        groups, self._early_loads = self._early_loads, []
        for group in groups:
            self._is_used[group.slots] = True  # Once is enough.
            group.unpark()
        return bool(groups)

    def allocate(self, issuers: Issuers, counts: Array) -> Array:
        starts = [_take(self._starts[block], count) for block, count in zip(issuers.blocks, counts)]
        for place, (block, start, count) in enumerate(zip(issuers.blocks.tolist(), starts, counts)):
            self._allocators[block, start] = issuers.only(np.array([place]))
            self.poison[block * QUARTERS : (block + 1) * QUARTERS, start : start + count] = UNWRITTEN
        return np.array(starts, np.uint32)

    def contents(self, block: int) -> tuple[Array, Array]:
        """Returns a block's 128 lanes up to its last allocated column, and whether each cell has a value."""
        is_held = np.trim_zeros(self._starts[block] >= 0, "b")
        own = np.s_[block * QUARTERS : (block + 1) * QUARTERS, : len(is_held)]
        cells, poison = (np.concatenate(plane[own].swapaxes(1, 2)) for plane in (self.cells, self.poison))
        return cells, (poison == 0) & is_held

    def stop_allocating(self, issuers: Issuers) -> None:
        self._stopped[issuers.blocks] = True

    def free(self, issuers: Issuers, address: int, count: int) -> None:
        _check_size(issuers, np.array([count]), "frees")
        for place, block in enumerate(issuers.blocks):
            starts = self._starts[block, address : address + count]
            if len(starts) < count or starts[0] != address or starts.min() < 0:
                headline = f"frees {count} columns of tensor memory at {address:#x}, but {self._holdings(block)}"
                cure = "One warp frees each allocation, once, with the address and the size that it was given."
                raise issuers.fault(errors.OutOfBounds, headline, cure, place)
            starts[:] = -1
        self._observer.on_free(Patch(issuers, all_quarters(issuers.blocks), slice(address, address + count)))
        waiting, self._waiting = self._waiting, []
        for group, *_ in waiting:
            group.unpark()

    def touch(self, patch: Patch, use: TensorUse, tokens: Tokens) -> None:
        """Comes before each use of some cells."""
        self._check_columns(patch, use.doing)
        self._observer.on_use(patch, use, tokens)
        self._is_used[patch.quarters // QUARTERS] = True

    def _check_columns(self, patch: Patch, verb: str) -> None:
        first, stop = patch.columns.start, patch.columns.stop
        blocks = patch.quarters // QUARTERS
        is_bad = (self._starts[blocks, first:stop] < 0).any(axis=1) | (stop > COLUMNS)
        if is_bad.any():
            place = int(np.argmax(is_bad))
            issuer = patch.owners[place]
            whose = "its block" if blocks[place] == patch.issuers.blocks[issuer] else "the other block of its pair"
            headline = f"{verb} columns {first} to {stop - 1} of tensor memory, "
            headline += f"but {self._holdings(blocks[place], whose)}"
            cure = "Allocate first, meet at a barrier, and count columns from the address that the allocation gave."
            raise patch.issuers.fault(errors.OutOfBounds, headline, cure, issuer)

    def diagnose(self, slot: int, others: list[Party]) -> SyncFault | None:
        if not self._waiting:
            return None
        _, issuers, count = min(self._waiting, key=lambda item: item[1].blocks[0])
        cure = f"An SM has {COLUMNS} columns, and {self._holdings(issuers.blocks[0])}. Free some first, or take fewer."
        party = (issuers.thread(), f"waits for {count} columns of tensor memory at", issuers.site)
        return SyncFault(errors.Deadlock, "can never finish", [party], cure)

    def suspects(self) -> list[Party]:
        return [
            (self.machine.name_of(thread), "never commits what it started at", issuers.site)
            for thread, issuers in sorted(self.uncommitted.items())[:1]
        ]

    def retire(self, slots: Array) -> None:
        if len(held := np.flatnonzero(self._starts[slots] >= 0)):
            block, column = int(slots[held[0] // COLUMNS]), held[0] % COLUMNS
            start = int(self._starts[block, column])
            headline = f"never frees {(self._starts[block] == start).sum()} columns of tensor memory"
            cure = "One warp must free them (`tcgen05.dealloc`) before the block ends."
            raise self._allocators[block, start].fault(errors.KernelFault, headline, cure)
        self._stopped[slots] = self._is_used[slots] = False
        for thread in self.uncommitted.keys() & set(self.machine.threads_of(slots).tolist()):
            del self.uncommitted[thread]

    def _check_request(self, issuers: Issuers, counts: Array) -> None:
        _check_size(issuers, counts, "allocates")
        if (is_late := self._stopped[issuers.blocks]).any():
            headline = "allocates tensor memory after its block gave up the right to"
            cure = "Make all allocations before `stop_allocating` (`tcgen05.relinquish_alloc_permit`)."
            raise issuers.fault(errors.KernelFault, headline, cure, int(np.argmax(is_late)))

    def _holdings(self, block: int, whose: str = "its block") -> str:
        edges = np.flatnonzero(np.diff(self._starts[block] >= 0, prepend=False, append=False))
        spans = " and ".join(f"{first} to {stop - 1}" for first, stop in edges.reshape(-1, 2))
        return f"{whose} holds columns {spans}" if spans else f"{whose} holds none"


def _take(starts: Array, count: int) -> int:
    """Marks the lowest free columns that are aligned to their count, and returns the first; or -1."""
    is_free = (starts.reshape(-1, count) < 0).all(axis=1)
    if not is_free.any():
        return -1
    start = int(np.argmax(is_free)) * int(count)
    starts[start : start + count] = start
    return start


def _check_size(issuers: Issuers, counts: Array, verb: str) -> None:
    if (is_bad := ~np.isin(counts, SIZES)).any():
        place = int(np.argmax(is_bad))
        headline = f"{verb} {counts[place]} columns of tensor memory"
        raise issuers.fault(errors.KernelFault, headline, "The count must be 32, 64, 128, 256 or 512.", place)
