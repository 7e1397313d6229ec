"""Completion tracking: which threads are ordered after the end of an asynchronous operation.

Each operation has a token. A thread acquires it by a wait of its own, at an mbarrier, or from a thread that did.
"""

import copy
from typing import NamedTuple

import numpy as np

from nbgpu.dtypes import Array
from nbgpu.simulator.codegen import array_poison
from nbgpu.simulator.codegen.form import Tagged
from nbgpu.simulator.engine.group import Accesses, Group, MemoryOperation, locate_units
from nbgpu.simulator.engine.machine import Machine
from nbgpu.simulator.engine.plugin import Service
from nbgpu.simulator.state.access import Mode
from nbgpu.sizes import WORD_BYTES

EVERY_GROUP = 1 << 62


class AsyncActivity(NamedTuple):
    """What a report says of one kind of operation."""

    name: str  # Such as "a TMA load".
    cure: str  # How to wait for it.
    needs_fence: bool = False  # Only a `fence.proxy.async` orders it after threads' accesses to shared memory.


class Tracker(Service):
    """Follows which tokens each thread has acquired. This base allows everything; the race checker subclasses it."""

    def start(self, issuers: Array, activity: AsyncActivity, earlier: Array | None = None) -> tuple[Array, Array]:
        """Returns the number and the token of an operation for each issuer. A token stands for the `earlier` too."""
        return np.zeros(len(issuers), np.int64), np.zeros(len(issuers), np.int64)

    def accumulate(self, table: Array, places: Array, tokens: Array) -> None:
        """Makes the token at each of some places in a table stand for another too."""

    def release(self, threads: Array, tokens: Array) -> Array:
        """Returns tokens that also stand for all that these threads have done or acquired."""
        return tokens

    def observe_arrivals(self, barriers: Accesses) -> None:
        barriers.observe()

    def acquire(self, threads: Array, tokens: Array) -> None:
        pass

    def has_acquired(self, threads: Array, tokens: Array) -> Array:
        return np.ones(len(threads), bool)

    def are_ordered_alike(self, threads: Array) -> bool:
        """Says whether the threads of each row have acquired just the same. If so, two warps' reads stand for all."""
        return False

    def signal(self, offset: int, token: int, *, ends_phase: bool) -> None:
        """Whoever waits for the current phase of the mbarrier there, in all shared memory, acquires the token."""


class Task:
    """One instruction's operations. An issuer acts for its `team` of consecutive threads, which has one operation.

    Addresses are generic, with a row for each issuer and a column for each unit. Data has one more axis, for the bytes.
    So has poison, which is None if all is clean. `mask` leaves units out.
    """

    tokens: Array

    def __init__(
        self,
        group: Group,
        activity: AsyncActivity,
        issuers: Group | None = None,
        team: int = 1,
        after: "Task | None" = None,
    ) -> None:
        """The tokens of these operations stand for those of `after` too."""
        self.group, self.activity, self.issuers, self.team = group, activity, issuers or group, team
        leaders = self.issuers.leaders(team)
        is_first = np.concatenate([[True], leaders[1:] != leaders[:-1]])
        earlier = after.tokens if after else None
        started = group.machine.service(Tracker).start(self.issuers.threads[is_first], activity, earlier)
        self._operations, self.tokens = (column[np.cumsum(is_first) - 1] for column in started)
        self.mode = Mode.ASYNC | Mode.NEEDS_PROXY_FENCE if activity.needs_fence else Mode.ASYNC

    def part(self, chosen: Array | slice) -> "Task":
        """Returns the same operations, with only some of their issuers."""
        task = copy.copy(self)
        task.issuers = self.issuers.part(chosen)
        task._operations, task.tokens = self._operations[chosen], self.tokens[chosen]
        return task

    def read_as_team(self, operation: MemoryOperation, addresses: Array) -> Tagged:
        """All the issuers of a team read the same units. Addresses and data have a row for each team."""
        size = self.issuers.count // len(addresses)
        are_alike = self.group.machine.service(Tracker).are_ordered_alike(self.issuers.threads.reshape(-1, size))
        found = self.part(slice(None, None, size)).read(operation, addresses)
        for rank in range(1, 2 if are_alike else size):
            accesses, operations = self.part(slice(rank, None, size)).locate(operation, addresses, None)
            accesses.observe(self.mode, operations)
        return found

    def locate(self, operation: MemoryOperation, addresses: Array, mask: Array | None) -> tuple[Accesses, Array]:
        """Also returns each unit's operation."""
        accesses = locate_units(self.group, operation, addresses, mask, self.issuers.threads, self.team)
        return accesses, np.repeat(self._operations, addresses.shape[1] if mask is None else mask.sum(axis=1))

    def read(self, operation: MemoryOperation, addresses: Array, mask: Array | None = None) -> Tagged:
        """Units that are left out are zero."""
        mask = _if_needed(mask)
        accesses, operations = self.locate(operation, addresses, mask)
        data, poison = accesses.read(operations, self.mode)

        def arrange(units: Array) -> Array:
            if mask is None:
                return units.reshape(*addresses.shape, operation.width)
            table = np.zeros((*addresses.shape, operation.width), units.dtype)
            table[mask] = units
            return table

        if poison is None:
            return arrange(data), None
        return arrange(data), arrange(array_poison.to_bytes(poison, operation.type.element_bytes))

    def write(
        self,
        operation: MemoryOperation,
        addresses: Array,
        data: Array,
        bad: Array | None = None,
        mask: Array | None = None,
    ) -> None:
        mask = _if_needed(mask)
        accesses, operations = self.locate(operation, addresses, mask)
        if bad is not None:
            units = bad if mask is None else bad[mask]
            bad = array_poison.of_bytes(units.reshape(-1, min(operation.width, WORD_BYTES)))
        accesses.write(data if mask is None else data[mask], bad, operations, self.mode)


def _if_needed(mask: Array | None) -> Array | None:
    return None if mask is None or mask.all() else mask


class CommitQueue:
    """The unfinished operations of one kind. Threads wait for them by the group, or have an mbarrier signalled."""

    def __init__(self, machine: Machine) -> None:
        self._tracker, self._team = machine.service(Tracker), 1
        self._commits, self._due = np.zeros((2, len(machine.workspace.threads)), np.int64)
        # For each team: a token for all the operations that have left the queue.
        self._finished = np.zeros(len(self._commits), np.int64)
        self._waiting: list[tuple[Array, Array, Array]] = []  # Each operation's team, commit group and token.

    def add(self, task: Task) -> None:
        self._team = task.team
        self._waiting.append((task.issuers.leaders(task.team), self._commits[task.issuers.threads], task.tokens))

    def commit(self, group: Group) -> None:
        self._commits[group.threads] += 1

    def wait(self, group: Group, allowed: int | None) -> None:
        """Ends all but the latest `allowed` groups of these threads' teams; or, with None, all their operations."""
        if (tokens := self.finish(group, allowed)).any():
            self._tracker.acquire(group.threads, tokens)

    def finish(self, group: Group, allowed: int | None = None) -> Array:
        """Returns for each thread a token for what `wait` would end, but lets no thread acquire it."""
        own = group.leaders(self._team)
        self._take(own, EVERY_GROUP if allowed is None else self._commits[group.threads] - allowed)
        return self._finished[own]

    def forget(self, threads: Array) -> None:
        self._take(threads, EVERY_GROUP)
        self._commits[threads] = self._finished[threads] = 0

    def _take(self, leaders: Array, due: Array | int) -> None:
        entries, self._waiting = self._waiting, []
        self._due[leaders] = due
        for teams, commits, tokens in entries:
            ends = commits < self._due[teams]
            if not ends.all():
                self._waiting.append((teams[~ends], commits[~ends], tokens[~ends]))
            if ends.any():
                self._tracker.accumulate(self._finished, teams[ends], tokens[ends])
        self._due[leaders] = 0


class CommitQueues(Service):
    """Owns a queue for each kind of operation."""

    def __init__(self, machine: Machine) -> None:
        super().__init__(machine)
        self._queues: dict[str, CommitQueue] = {}

    def __getitem__(self, name: str) -> CommitQueue:
        return self._queues.get(name) or self._queues.setdefault(name, CommitQueue(self.machine))

    def retire(self, slots: Array) -> None:
        for queue in self._queues.values():
            queue.forget(self.machine.threads_of(slots))


def queue(group: Group, name: str) -> CommitQueue:
    return group.machine.service(CommitQueues)[name]
