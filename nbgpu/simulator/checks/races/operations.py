"""Completion tracking by vector clocks. An operation has an entry of its own, and its token is a clock with it set."""

import bisect

import numpy as np

from nbgpu.dtypes import Array
from nbgpu.native import U32, U64, Function, Items, count, function
from nbgpu.simulator.checks.races import releases
from nbgpu.simulator.checks.races.happens_before import Actor
from nbgpu.simulator.checks.races.records import Races, ThreadOrder
from nbgpu.simulator.checks.races.vector_clock import advance, join
from nbgpu.simulator.engine.group import Accesses
from nbgpu.simulator.engine.machine import Machine
from nbgpu.simulator.instructions.async_copy.tracking import AsyncActivity, Tracker
from nbgpu.simulator.memory.bulk import thread_in_its_block
from nbgpu.simulator.memory.heap import bytes_at
from nbgpu.simulator.state.records import Launch
from nbgpu.sizes import WARP_SIZE

# Each of these takes arrays of 64-bit numbers, by their address, and changes `tokens` in place.


@function
def _start(launch: Launch, races: Races, operations: U64, tokens: U64, length: U64) -> None:
    for index in count(length):
        actor = Actor.OPERATION.key(Items(U64, operations)[index] % (U64(1) << 64 - races.epoch_shift))
        Items(U64, tokens)[index] = advance(races.clocks, Items(U64, tokens)[index], actor, 1)


@function
def _accumulate(launch: Launch, races: Races, table: U64, places: U64, tokens: U64, length: U64) -> None:
    for index in count(length):
        totals, place = Items(U64, table), Items(U64, places)[index]
        totals[place] = join(races.clocks, totals[place], Items(U64, tokens)[index])


@function
def _release(launch: Launch, races: Races, threads: U64, tokens: U64, length: U64) -> None:
    for index in count(length):
        thread = thread_in_its_block(launch, Items(U64, threads)[index])
        Items(U64, tokens)[index] = U32(releases.release_now(races, thread, Items(U64, tokens)[index]))


@function
def _acquire(launch: Launch, races: Races, threads: U64, tokens: U64, length: U64) -> None:
    for index in count(length):
        releases.acquire(races, launch.thread(Items(U64, threads)[index]), Items(U64, tokens)[index])


@function
def _has_acquired(launch: Launch, races: Races, threads: U64, tokens: U64, length: U64) -> None:
    for index in count(length):
        clock = races.threads[Items(U64, threads)[index]].clock
        Items(U64, tokens)[index] = join(races.clocks, clock, Items(U64, tokens)[index]) == clock


@function
def _signal(launch: Launch, races: Races, offset: U64, token: U32, ends_phase: U32) -> None:
    owner = launch.block(offset // launch.shared_stride)
    releases.signal_mbarrier(races, owner, launch.shared.data + offset, token, ends_phase != 0)


EXPORTS = (_start, _accumulate, _release, _acquire, _has_acquired, _signal)


class OperationTracker(Tracker):
    """The race checker's `Tracker`. It owns each asynchronous operation's block and `AsyncActivity`, for reports."""

    def __init__(self, machine: Machine) -> None:
        super().__init__(machine)
        self._address = next(machine.state_of(plugin) for plugin in machine.plugins if type(self) in plugin.services)
        self._races = Races.struct.from_address(self._address)
        self._firsts: list[int] = []  # The number of the first operation of each batch.
        self._batches: list[tuple[AsyncActivity, Array]] = []  # With each issuer's block number.
        self._count = self._helper_call = 0

    def start(self, issuers: Array, activity: AsyncActivity, earlier: Array | None = None) -> tuple[Array, Array]:
        operations, machine = np.arange(len(issuers)) + self._count, self.machine
        if self._helper_call != machine.helper_calls:
            self._helper_call, self._races.first_operation = machine.helper_calls, self._count
        slots = issuers // machine.launch.threads_per_block
        self._firsts.append(self._count)
        self._batches.append((activity, machine.workspace.blocks["number"][slots]))
        self._count += len(issuers)
        return operations, self._on_copy(_start, operations, np.zeros_like(operations) if earlier is None else earlier)

    def accumulate(self, table: Array, places: Array, tokens: Array) -> None:
        self.machine.call(_accumulate, self._address, table, places, tokens, len(tokens))

    def release(self, threads: Array, tokens: Array) -> Array:
        return self._on_copy(_release, threads, tokens)

    def observe_arrivals(self, barriers: Accesses) -> None:
        if barriers.group.has_whole_warps:
            by_warp = barriers.addresses.reshape(-1, WARP_SIZE)
            self._races.releases_by_warp = bool((by_warp == by_warp[:, :1]).all())
        barriers.observe()
        self._races.releases_by_warp = False

    def acquire(self, threads: Array, tokens: Array) -> None:
        self._on_copy(_acquire, threads, tokens)

    def has_acquired(self, threads: Array, tokens: Array) -> Array:
        return self._on_copy(_has_acquired, threads, tokens) != 0

    def are_ordered_alike(self, threads: Array) -> bool:
        orders = bytes_at(self._races.threads, (int(threads.max()) + 1) * ThreadOrder.stride).view(ThreadOrder.dtype)
        clocks = orders["clock"][threads]
        return bool((clocks == clocks[:, :1]).all())

    def signal(self, offset: int, token: int, *, ends_phase: bool) -> None:
        self.machine.call(_signal, self._address, offset, token, ends_phase)

    def block_of(self, operation: int) -> int:
        place = bisect.bisect_right(self._firsts, operation) - 1
        return int(self._batches[place][1][operation - self._firsts[place]])

    def activity(self, operation: int) -> AsyncActivity:
        return self._batches[bisect.bisect_right(self._firsts, operation) - 1][0]

    def _on_copy(self, native: Function[None], numbers: Array, tokens: Array) -> Array:
        result = np.array(tokens, np.int64)
        self.machine.call(native, self._address, np.ascontiguousarray(numbers, np.int64), result, len(result))
        return result
