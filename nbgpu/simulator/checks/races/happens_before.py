"""Which earlier accesses a thread is ordered after, and how barriers, fences and flags change that."""

import enum
from collections.abc import Iterator
from typing import Any

from nbgpu.native import (
    U32,
    U64,
    Bool,
    Items,
    Variable,
    count,
    function,
    load,
    minimum,
    otherwise,
    ret,
    select,
    set_bits,
    store,
    when,
)
from nbgpu.native.c_library import memset
from nbgpu.native.containers import MIXER, allocate, entry_for, look_up
from nbgpu.simulator.checks.races.records import (
    KNOWN_ORDERS_SHIFT,
    LANE_BITS,
    THREAD_BITS,
    THREAD_SHIFT,
    AccessKind,
    Races,
    Release,
    ThreadOrder,
)
from nbgpu.simulator.checks.races.vector_clock import advance, epoch_of, join
from nbgpu.simulator.exemptions import Exemption
from nbgpu.simulator.state.access import Mode, Space
from nbgpu.simulator.state.records import Block, Thread, Warp
from nbgpu.sizes import WARP_SIZE

NARROW, WIDE = 0, 1  # A release's scope: `.cta`, or any wider one.
UNFENCED = ("unfenced_narrow", "unfenced_wide")
ENDED = 2  # Set in the key of an mbarrier's clock as it was when its last phase ended.


class Actor(enum.IntEnum):
    """What an entry of a vector clock stands for. It is the lowest digit of the entry's key."""

    THREAD = 0
    WARP = 1
    BLOCK = 2
    OPERATION = 3

    def key(self, number: U64) -> U64:
        return number << 2 | self


def _actors(races: Races, block: U64, thread: Any) -> list[U64]:
    """Returns the keys of a thread, its warp and its block. The block's digits come first, so its keys share a path."""
    block_width = 64 - races.block_shift
    return [
        Actor.THREAD.key(U64(thread) << block_width | block),
        Actor.WARP.key(U64(thread // WARP_SIZE) << block_width | block),
        Actor.BLOCK.key(block),
    ]


def _wrapped_number(races: Races, block: Block) -> U64:
    return block.number << races.block_shift >> races.block_shift


def _span(races: Races, epoch: U32) -> U64:
    """Returns an epoch, shifted to its place in a shadow word."""
    return minimum(U64(epoch), U64(1) << races.block_shift - races.epoch_shift) << races.epoch_shift


def epoch_in(races: Races, access: U64) -> U32:
    return U32((access & ~races.block_bits) >> races.epoch_shift)


@function
def switch_block(races: Races, block: Block) -> None:
    order, base = races.blocks[block.slot], block.number << races.block_shift
    last_epoch = ~races.block_bits >> races.epoch_shift << races.epoch_shift
    races.block_base, races.ordered_span = base, _span(races, order.barrier_epoch)
    races.now = base | minimum(_span(races, order.epoch), last_epoch)
    first_cell = block.shared_offset >> races.shared.cell_shift
    races.own_shared.cells = races.shared.cells.address + first_cell * 8
    races.own_shared.overflows = races.shared.overflows[first_cell]


@function
def next_epoch(races: Races, block: Block) -> U32:
    order = races.blocks[block.slot]
    order.epoch += U32(order.epoch != -1)
    with when(block.launch.current_block == U64(block)):
        switch_block(races, block)
    return order.epoch


def is_ordered_by_barriers(races: Races, earlier: U64, mine: U64, warp_span: U64 | None) -> Bool:
    """The common case. With no `warp_span`, the kernel has no barrier of a warp's own. An empty word passes."""
    since_start, is_past = earlier - races.block_base, Variable(Bool(True))
    with when(since_start >= races.ordered_span):
        apart = (earlier ^ mine) & (races.block_bits | THREAD_BITS)
        with when((apart != 0) & (earlier >= AccessKind.WRITES)):
            is_past.value = False if warp_span is None else (apart <= LANE_BITS) & (since_start < warp_span)
    return is_past.value


@function
def is_ordered(races: Races, thread: Thread, earlier: U64) -> Bool:
    """Says whether a shadow access happens before what the thread does now."""
    clock, warp = races.threads[thread.number].clock, races.warps[thread.warp.number]
    with when(earlier.has(AccessKind.ASYNC | AccessKind.COPYING)):
        ret(covers(races, select(earlier.has(AccessKind.ASYNC), clock, 0), earlier))
    mine = races.now | U64(thread.index) << THREAD_SHIFT
    with when(is_ordered_by_barriers(races, earlier, mine, warp.ordered_span)):
        ret(Bool(True))
    with when((warp.has_lane_epochs != 0) & is_in_same_warp(races, earlier, mine)):
        lane = earlier >> THREAD_SHIFT & WARP_SIZE - 1
        with when(_lane_epochs(races, thread)[lane] > epoch_in(races, earlier)):
            ret(Bool(True))
    return covers(races, clock, earlier)


def is_before_barrier(races: Races, earlier: U64) -> Bool:
    """Says whether the current block made an access before its last barrier."""
    return ~earlier.has(AccessKind.ASYNC | AccessKind.COPYING) & (earlier - races.block_base < races.ordered_span)


def is_in_same_warp(races: Races, first: U64, second: U64) -> Bool:
    return ~(first ^ second).has(races.block_bits | THREAD_BITS & ~LANE_BITS)


def clock_of(races: Races, thread: Thread) -> U32:
    return races.threads[thread.number].clock


@function
def covers(races: Races, clock: U32, access: U64) -> Bool:
    """Says whether a shadow access happens before a vector clock."""
    with when((clock == 0) | is_known_ordered(races, clock, access)):
        ret(clock != 0)

    def try_actor(actor: U64, epoch: U32, *, by_thread: bool) -> None:
        with when(epoch_of(races.clocks, clock, actor) > epoch):
            with when(races.known_orders.address == 0, unlikely=True):
                races.known_orders = allocate(races.clocks.arena, 8 << KNOWN_ORDERS_SHIFT)
            with when(races.known_orders.address != 0):
                store(*_known_order(races, clock, access, by_thread=by_thread))
            ret(Bool(True))

    with when(access.has(AccessKind.ASYNC)):
        try_actor(Actor.OPERATION.key(access >> races.epoch_shift), U32(0), by_thread=False)
    with otherwise():
        thread, warp, block = _actors(races, access >> races.block_shift, (access & THREAD_BITS) >> THREAD_SHIFT)
        for actor in (block, warp, thread):
            with when(races.has_warp_epochs != 0 if actor is warp else Bool(True)):
                try_actor(actor, epoch_in(races, access), by_thread=actor is not block)
    return Bool(False)


def is_known_ordered(races: Races, clock: U32, access: U64) -> Bool:
    """Says whether `covers` has lately said so, of this access or one like it. A block's threads share a few clocks."""
    is_known = Variable(Bool(False))
    for by_thread in (False, True):
        with when((races.known_orders.address != 0) & ~is_known.value):
            address, key = _known_order(races, clock, access, by_thread=by_thread)
            is_known.value = load(U64, address) == key
    return is_known.value


def _known_order(races: Races, clock: U32, access: U64, *, by_thread: bool) -> tuple[U64, U64]:
    """Returns a place in `known_orders`, and a hash of the clock and the access's block, epoch and maybe thread."""
    own = access & (U64(-1) << races.epoch_shift | AccessKind.ASYNC | THREAD_BITS * by_thread) | int(by_thread)
    key = (own ^ U64(clock) * MIXER) * MIXER
    return races.known_orders.address + (key >> 64 - KNOWN_ORDERS_SHIFT) * 8, key


def _lane_epochs(races: Races, thread: Thread) -> Items[U32]:
    return Items(U32, races.lane_epochs.address + U64(thread.number) * (4 * WARP_SIZE))


def _order_to_change(races: Races, thread: Thread) -> ThreadOrder:
    races.blocks[thread.block.slot].has_clocks = 1
    return races.threads[thread.number]


@function
def acquire(races: Races, thread: Thread, clock: U32) -> None:
    with when(clock != 0):
        order = _order_to_change(races, thread)
        order.clock = join(races.clocks, order.clock, clock)


def _snapshot(races: Races, thread: Thread, epoch: U32) -> list[U32]:
    """Returns the fields of a `Release` that is made now."""
    warp, block = races.warps[thread.warp.number], races.blocks[thread.block.slot]
    return [epoch, warp.barrier_epoch, block.barrier_epoch, races.threads[thread.number].clock]


def _save(release: Release, snapshot: list[U32]) -> None:
    release.thread_epoch, release.warp_epoch, release.block_epoch, release.clock = snapshot


@function
def _publish(races: Races, thread: Thread, carried: U64, own: U32, warp: U32, block: U32, clock: U32) -> U64:
    """Adds a release to what a flag carries: its clock in the low half, and the last clock joined in the high."""
    clocks, result = races.clocks, Variable(U32(carried))
    with when(U32(carried >> 32) != clock):
        result.value = join(clocks, result.value, clock)
    number = _wrapped_number(races, thread.block)
    for actor, epoch in zip(_actors(races, number, thread.index), (own, warp, block)):
        result.value = advance(clocks, result.value, actor, epoch)
    # After a `__syncwarp` of some lanes, each of them also releases the others' accesses.
    with when(races.warps[thread.warp.number].has_lane_epochs != 0):
        for lane in count(WARP_SIZE):
            actor = _actors(races, number, thread.index & -WARP_SIZE | lane)[0]
            result.value = advance(clocks, result.value, actor, minimum(_lane_epochs(races, thread)[lane], own))
    return U64(clock) << 32 | result.value


@function
def release_now(races: Races, thread: Thread, carried: U64) -> U64:
    return _publish(races, thread, carried, *_snapshot(races, thread, next_epoch(races, thread.block)))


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
    with when(races.blocks[thread.block.slot].has_clocks == 0):
        ret()
    with when(access.has(Mode.PASSES_ON) & Exemption.LOOSE_ARRIVAL.applies):
        publish(WIDE, lambda carried: U64(join(races.clocks, U32(carried), order.clock)))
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
            order = _order_to_change(races, thread)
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
    order = _order_to_change(races, thread)
    order.clock = join(races.clocks, order.clock, order.unfenced_narrow)
    with when(is_wide):
        order.clock = join(races.clocks, order.clock, order.unfenced_wide)
    snapshot = _snapshot(races, thread, next_epoch(races, thread.block))
    _save(order.fences[NARROW], snapshot)
    with when(is_wide):
        _save(order.fences[WIDE], snapshot)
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


def _members(warps: Items[Warp], warp_count: U32) -> Iterator[Thread]:
    for index in count(warp_count):
        for lane in set_bits(warps[index].waiting):
            yield warps[index].threads[lane]


@function
def _join_clocks(races: Races, first: Warp, warp_count: U32, previous_epoch: U32, epoch: U32) -> None:
    """Gives each waiting lane of some warps the join of all their vector clocks.

    At a barrier, which has an `epoch`, one thread's fence since the previous barrier counts as a fence of them all.
    """
    with when(races.blocks[first.block.slot].has_clocks == 0):
        ret()
    warps, names = Items(Warp, first), ("clock", *UNFENCED, "relayed")
    known, has_fenced = [Variable(U32(0)) for _ in names], [Variable(Bool(False)) for _ in (NARROW, WIDE)]
    for thread in _members(warps, warp_count):
        order = races.threads[thread.number]
        for name, clock in zip(names, known):
            clock.value = join(races.clocks, clock.value, getattr(order, name))
        for scope in (NARROW, WIDE):
            has_fenced[scope].value |= order.fences[scope].thread_epoch > previous_epoch
    for thread in _members(warps, warp_count):
        order = races.threads[thread.number]
        for name, clock in zip(names, known):
            setattr(order, name, clock.value)
        for scope in (NARROW, WIDE):
            with when(has_fenced[scope].value & (epoch != 0) & Exemption.SHARED_FENCE.applies):
                _save(order.fences[scope], _snapshot(races, thread, epoch))


def exchange_in_warp(races: Races, warp: Warp) -> None:
    """A shuffle orders no accesses. But one lane may have seen a flag, and be telling the others."""
    if Exemption.SHUFFLED_FLAG.applies:
        warp.waiting = warp.participants
        _join_clocks(races, warp, 1, 0, 0)


def _pass_warp_barrier(races: Races, warp: Warp, epoch: U32) -> None:
    order = races.warps[warp.number]
    order.barrier_epoch, order.ordered_span, races.has_warp_epochs = epoch, _span(races, epoch), 1


@function
def warp_barrier(races: Races, warp: Warp) -> None:
    previous, epoch = races.warps[warp.number].barrier_epoch, next_epoch(races, warp.block)
    # Lanes that the mask names count as present if they have exited.
    named = warp.participants | warp.masks[warp.participants.trailing_zeros()] & ~warp.alive
    with when(named & warp.present == warp.present):
        _pass_warp_barrier(races, warp, epoch)
    with otherwise():
        _partial_warp_barrier(races, warp, epoch)
    warp.waiting = warp.participants
    _join_clocks(races, warp, 1, previous, epoch)


@function
def _partial_warp_barrier(races: Races, warp: Warp, epoch: U32) -> None:
    launch, order, row_bytes = warp.block.launch, races.warps[warp.number], 4 * WARP_SIZE
    with when(races.lane_epochs.address == 0):
        races.lane_epochs = allocate(launch.arena, U64(launch.capacity * launch.threads_per_block) * row_bytes)
        with when(races.lane_epochs.address == 0):
            ret()
    with when(order.has_lane_epochs == 0):
        order.has_lane_epochs = 1
        memset(_lane_epochs(races, warp.threads[0]).address, 0, warp.present.population() * row_bytes)
    joined = _lane_epochs(races, warp.threads[warp.participants.trailing_zeros()])
    for member in set_bits(warp.participants):
        joined.raise_to(_lane_epochs(races, warp.threads[member]))
        joined[member] = epoch
    for member in set_bits(warp.participants):
        _lane_epochs(races, warp.threads[member]).raise_to(joined)


def barrier_arrival(races: Races, warp: Warp, number: U32) -> None:
    races.warps[warp.number].arrivals[number] = next_epoch(races, warp.block)


@function
def barrier(races: Races, block: Block, number: U32, is_whole: Bool) -> None:
    order, warp_count = races.blocks[block.slot], block.launch.warps_per_block
    previous, epoch = order.barrier_epoch, next_epoch(races, block)
    with when(is_whole):
        order.barrier_epoch = epoch
        for index in count(warp_count):
            warp = block.warps[index]
            with when(warp.waiting != 0):
                order.barrier_pc = warp.positions[warp.waiting.trailing_zeros()] >> 1
        switch_block(races, block)
        _join_clocks(races, block.warps[0], warp_count, previous, epoch)
        ret()
    clocks, clock = races.clocks, Variable(U32(0))
    for index in count(warp_count):
        for lane in set_bits(block.warps[index].participants):
            clock.value = join(clocks, clock.value, races.threads[block.warps[index].threads[lane].number].clock)
    for index in count(warp_count):
        warp = block.warps[index]
        with when(warp.participants != 0):
            until = select(warp.waiting != 0, epoch, races.warps[warp.number].arrivals[number])
            warp_key = _actors(races, _wrapped_number(races, block), index * WARP_SIZE)[1]
            clock.value = advance(clocks, clock.value, warp_key, until)
        with when(warp.waiting != 0):
            _pass_warp_barrier(races, warp, epoch)
    for thread in _members(block.warps, warp_count):
        _order_to_change(races, thread).clock = clock.value
    _join_clocks(races, block.warps[0], warp_count, 0, epoch)
