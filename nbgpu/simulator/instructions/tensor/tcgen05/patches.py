"""Pieces of tensor memory, and the threads that use them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from nbgpu import errors
from nbgpu.dtypes import Array
from nbgpu.faults import Site, Thread
from nbgpu.ptx.syntax import Address, Operand
from nbgpu.simulator.codegen.form import Form, Reader
from nbgpu.simulator.engine.group import Group
from nbgpu.simulator.instructions.async_copy.tracking import AsyncActivity, Task, Tracker
from nbgpu.simulator.reports import PlainFault
from nbgpu.sizes import WARP_SIZE
from nbgpu.wording import counted

QUARTERS, COLUMNS, LANES = 4, 512, 128


class Issuers(NamedTuple):
    """The threads of a group that issue an instruction: all of them, or the first lane of each warp."""

    group: Group
    places: Array  # Among the group's threads.

    @staticmethod
    def of(group: Group, team: int = 1) -> "Issuers":
        return Issuers(group, np.arange(0, group.count, team))

    @property
    def site(self) -> Site:
        return self.group.site

    @property
    def threads(self) -> Array:
        return self.group.threads[self.places]

    @property
    def blocks(self) -> Array:
        """Their slots."""
        return self.group.slots[self.places]

    @property
    def own_quarters(self) -> Array:
        return self.blocks * QUARTERS + self.group.indices[self.places] // WARP_SIZE % QUARTERS

    def pick(self, value: Array) -> Array:
        return value[self.places]

    def only(self, chosen: Array) -> "Issuers":
        return self._replace(places=self.places[chosen])

    def alike(self, *columns: Array) -> Iterator[tuple["Issuers", list[int]]]:
        """Divides them into sets that agree in each of some values, which come with the set."""
        table = np.stack([column.astype(np.uint64) for column in columns], axis=1)
        if (table == table[0]).all():
            yield self, table[0].tolist()
            return
        _, first, which = np.unique(table, axis=0, return_index=True, return_inverse=True)
        for number in np.argsort(first):
            yield self.only(which.reshape(-1) == number), table[first[number]].tolist()

    def start(self, activity: AsyncActivity, team: int = 1) -> Task:
        return Task(self.group, activity, self.group.part(self.places), team)

    def thread(self, index: int = 0) -> Thread:
        return self.group.name_of(self.places[index])

    def fault(self, kind: type[errors.LocatedError], headline: str, cure: str, index: int = 0) -> PlainFault:
        return PlainFault(self.site, self.thread(index), kind=kind, headline=headline, cure=cure)


class Patch(NamedTuple):
    """The same columns and lanes of some quarters. Each issuer has as many of those, in a row."""

    issuers: Issuers
    quarters: Array  # Numbered through all resident blocks.
    columns: slice
    lanes: slice = slice(0, WARP_SIZE)

    @property
    def cells(self) -> tuple[Array | slice, slice, slice]:
        """An index into tensor memory. Where it can, it gives a view and not a copy."""
        first, is_run = self.quarters.item(0), (self.quarters[1:] - self.quarters[:-1] == 1).all()
        return slice(first, first + len(self.quarters)) if is_run else self.quarters, self.columns, self.lanes

    @property
    def owners(self) -> Array:
        """For each quarter: the index of its issuer."""
        return np.arange(len(self.quarters)) // (len(self.quarters) // len(self.issuers.places))


def all_quarters(blocks: Array) -> Array:
    return (blocks.reshape(-1, 1) * QUARTERS + np.arange(QUARTERS)).reshape(-1)


def tensor_address_reader(form: Form, operand: Operand) -> Reader:
    assert isinstance(operand, Address)
    return form.narrow_reader(operand)


def split_address(address: int) -> tuple[int, int]:
    """Returns the lane and the column. The odd block of a pair may call its lanes 128 to 255."""
    return (address >> 16) % LANES, address & 0xFFFF


def require_pairs(issuers: Issuers, blocks: int) -> None:
    if (size := issuers.group.machine.launch.cluster_size) % blocks:
        headline = f"uses tensor memory as a pair of blocks, but its clusters have {counted(size, 'block')}"
        raise issuers.fault(errors.KernelFault, headline, "Launch it with cluster_dim=2, or another even size.")


def started(task: Task) -> Array:
    """Returns tokens for the task's start, which its own threads acquire at once."""
    tracker, threads = task.group.machine.service(Tracker), task.issuers.threads
    _, tokens = tracker.start(threads, task.activity)
    tracker.acquire((threads[:, None] + np.arange(task.team)).reshape(-1), tokens.repeat(task.team))
    return tokens
