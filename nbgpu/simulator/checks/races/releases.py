"""Passes vector clocks between threads by fences, flags, mbarriers and the cluster's barrier.

A release adds the thread's accesses so far to the clock that a flag carries, and an acquire joins that clock to the
reader's. A relaxed write releases what came before the thread's last fence, and a relaxed read acquires at its next.
"""

from typing import Any

from nbgpu.native import (
    U32,
    U64,
    Bool,
    Variable,
    count,
    function,
    minimum,
    otherwise,
    ret,
    select,
    when,
)
from nbgpu.native.containers import entry_for, look_up
from nbgpu.simulator.checks.races.happens_before import actors_of, lane_epochs_of, next_epoch, wrapped_number
from nbgpu.simulator.checks.races.records import (
    Races,
    Release,
    ThreadOrder,
)
from nbgpu.simulator.checks.races.vector_clock import advance, join
from nbgpu.simulator.exemptions import Exemption
from nbgpu.simulator.state.access import Mode, Space
from nbgpu.simulator.state.records import Block, Thread, Warp
from nbgpu.sizes import WARP_SIZE

NARROW, WIDE = 0, 1  # A release's scope: `.cta`, or any wider one.
UNFENCED = ("unfenced_narrow", "unfenced_wide")
ENDED = 2  # Set in the key of an mbarrier's clock as it was when its last phase ended.


def order_to_change(races: Races, thread: Thread) -> ThreadOrder:
    races.blocks[thread.block.slot].has_clocks = 1
    return races.threads[thread.number]


@function
def acquire(races: Races, thread: Thread, clock: U32) -> None:
    with when(clock != 0):
        order = order_to_change(races, thread)
        order.clock = join(races.clocks, order.clock, clock)


def release_epochs(races: Races, warp: Warp, epoch: U32) -> list[U32]:
    return [epoch, races.warps[warp.number].barrier_epoch, races.blocks[warp.block.slot].barrier_epoch]


def release_fields(races: Races, thread: Thread, epoch: U32) -> list[U32]:
    """Returns the fields of a `Release` that is made now."""
    return [*release_epochs(races, thread.warp, epoch), races.threads[thread.number].clock]


def save_release(release: Release, fields: list[U32]) -> None:
    release.thread_epoch, release.warp_epoch, release.block_epoch, release.clock = fields


@function
def _publish(races: Races, thread: Thread, carried: U64, own: U32, warp: U32, block: U32, clock: U32) -> U64:
    """Adds a release to what a flag carries: its clock in the low half, and the last clock joined in the high."""
    clocks, result = races.clocks, Variable(U32(carried))
    with when(U32(carried >> 32) != clock):
        result.value = join(clocks, result.value, clock)
    number = wrapped_number(races, thread.block)
    for actor, epoch in zip(actors_of(races, number, thread.index), (own, warp, block)):
        result.value = advance(clocks, result.value, actor, epoch)
    # After a `__syncwarp` of some lanes, each of them also releases the others' accesses.
    with when(races.warps[thread.warp.number].has_lane_epochs != 0):
        for lane in count(WARP_SIZE):
            actor = actors_of(races, number, thread.index & -WARP_SIZE | lane)[0]
            result.value = advance(clocks, result.value, actor, minimum(lane_epochs_of(races, thread)[lane], own))
    return U64(clock) << 32 | result.value


@function
def release_now(races: Races, thread: Thread, carried: U64) -> U64:
    with when(races.releases_by_warp != 0):  # One entry for the warp, made by its last lane, stands for 32.
        epoch, (*_, block_epoch, clock) = Variable(U32(0)), release_fields(races, thread, U32(0))
        with when(thread.lane == WARP_SIZE - 1):
            epoch.value, races.has_warp_epochs = next_epoch(races, thread.block), 1
        ret(_publish(races, thread, carried, 0, epoch.value, block_epoch, clock))
    return _publish(races, thread, carried, *release_fields(races, thread, next_epoch(races, thread.block)))


def _flag_key(thread: Thread, scope: int) -> U64:
    """Tells apart the clocks of one address. A slot's shared memory serves one block after another."""
    access = thread.launch.access
    if scope & WIDE == NARROW:
        return thread.block.number << 2 | scope
    owner = Block(select(access.space == Space.SHARED, access.owner, U64(thread.block)))
    return select(access.space == Space.SHARED, owner.number << 2, 0) | scope


def _flag(races: Races, thread: Thread, scope: int) -> Any:
    launch = thread.launch
    return entry_for(launch.arena, races.flags, launch.access.host_address(), _flag_key(thread, scope))


def has_fenced(races: Races, thread: Thread) -> Bool:
    """Says whether a relaxed write of the thread's would release anything."""
    order = races.threads[thread.number]
    return order.fences[NARROW].thread_epoch | order.relayed != 0


@function
def on_strong_write(races: Races, thread: Thread) -> None:
    launch, order = thread.launch, races.threads[thread.number]
    access = launch.access
    is_narrow = access.has(Mode.BLOCK_SCOPE) & ((access.names_rank == 0) | (not Exemption.LOOSE_ARRIVAL.applies))
    is_wide = ((access.space == Space.GLOBAL) | (launch.cluster_size > 1)) & ~is_narrow
    is_own_too = races.has_narrow_acquires != 0  # An acquire of block scope reads only the `NARROW` clock.

    def publish(scope: int, make: Any) -> None:
        flag = _flag(races, thread, scope)  # An atomic continues the release sequence. A store starts a new one.
        flag.value = make(select(access.has(Mode.ATOMIC), flag.value, 0))

    with when(access.has(Mode.RELEASES)):
        for scope, is_chosen in ((WIDE, is_wide), (NARROW, ~is_wide | is_own_too)):
            with when(is_chosen):
                publish(scope, lambda carried: release_now(races, thread, carried))
        ret()
    with when(access.has(Mode.PASSES_ON) & (order.clock != 0) & Exemption.LOOSE_ARRIVAL.applies):
        publish(WIDE, lambda carried: U64(join(races.clocks, U32(carried), order.clock)))
    with when(~has_fenced(races, thread)):
        ret()
    narrow, wide = order.fences[NARROW], order.fences[WIDE]
    with when(is_wide & (wide.thread_epoch | order.relayed != 0)):
        epochs = wide.thread_epoch, wide.warp_epoch, wide.block_epoch
        clock = join(races.clocks, wide.clock, order.relayed)
        publish(WIDE, lambda carried: _publish(races, thread, carried, *epochs, clock))
    with when(narrow.thread_epoch > select(is_wide & ~is_own_too, wide.thread_epoch, 0)):
        fields = (narrow.thread_epoch, narrow.warp_epoch, narrow.block_epoch, narrow.clock)
        publish(NARROW, lambda carried: _publish(races, thread, carried, *fields))


@function
def on_strong_read(races: Races, thread: Thread) -> None:
    """Acquires a flag's clock. A wait at an mbarrier acquires only what its completed phases released."""
    access, clocks = thread.launch.access, races.clocks
    ended = select(access.has(Mode.MBARRIER), U64(ENDED), 0)
    for scope in (NARROW, WIDE):
        clock = U32(look_up(races.flags, access.host_address(), _flag_key(thread, scope) | ended))
        is_in_scope = ~access.has(Mode.BLOCK_SCOPE) | access.has(Mode.MBARRIER) | (scope == NARROW)
        with when((clock != 0) & is_in_scope):
            order = order_to_change(races, thread)
            with when(access.has(Mode.RELAXED)):
                setattr(order, UNFENCED[scope], join(clocks, getattr(order, UNFENCED[scope]), clock))
            with otherwise():
                order.clock = join(clocks, order.clock, clock)
                with when((access.space == Space.GLOBAL) & Bool(scope == WIDE and Exemption.RELAYED_FLAG.applies)):
                    order.relayed = join(clocks, order.relayed, clock)


@function
def signal_mbarrier(races: Races, owner: Block, address: U64, clock: U32, ends_phase: Bool) -> None:
    """An asynchronous operation has ended, or a phase has. `address` is the host's."""
    arena, key = owner.launch.arena, owner.number << 2
    with when(clock != 0):
        flag = entry_for(arena, races.flags, address, key | WIDE)
        flag.value = flag.value >> 32 << 32 | join(races.clocks, U32(flag.value), clock)
    for scope in (NARROW, WIDE):
        carried = look_up(races.flags, address, key | scope)
        with when(ends_phase & (carried != 0)):
            entry_for(arena, races.flags, address, key | scope | ENDED).value = carried


@function
def fence(races: Races, thread: Thread, is_wide: Bool) -> None:
    order = order_to_change(races, thread)
    order.clock = join(races.clocks, order.clock, order.unfenced_narrow)
    with when(is_wide):
        order.clock = join(races.clocks, order.clock, order.unfenced_wide)
    fields = release_fields(races, thread, next_epoch(races, thread.block))
    save_release(order.fences[NARROW], fields)
    with when(is_wide):
        save_release(order.fences[WIDE], fields)
        order.relayed = 0


@function
def proxy_fence(races: Races, block: Block) -> None:
    """Real code puts this fence in all sorts of places, so any in the cluster since a store will do."""
    for rank in count(block.launch.cluster_size):
        races.blocks[block.cluster[rank].slot].proxy_epoch = next_epoch(races, block.cluster[rank])


def _round_key(thread: Thread, ahead: Any) -> tuple[U64, U64]:
    """Returns the key in `flags` of a phase of the cluster's barrier. No flag's address is as small as this count."""
    return U64(thread.warp.cluster_arrivals[thread.lane] + ahead) + 1, thread.block.cluster[0].number


@function
def release_to_cluster(races: Races, thread: Thread, rounds_ahead: U32) -> None:
    flag = entry_for(thread.launch.arena, races.flags, *_round_key(thread, rounds_ahead))
    flag.value = release_now(races, thread, flag.value)


@function
def acquire_from_cluster(races: Races, thread: Thread) -> None:
    acquire(races, thread, U32(look_up(races.flags, *_round_key(thread, 0))))
