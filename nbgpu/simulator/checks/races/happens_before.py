"""Says which earlier accesses a thread is ordered after. `releases` and `barriers` are what change that."""

import enum
from typing import Any

from nbgpu.native import (
    U32,
    U64,
    Bool,
    Items,
    Variable,
    function,
    load,
    minimum,
    otherwise,
    ret,
    select,
    store,
    when,
)
from nbgpu.native.containers import MIXER, allocate
from nbgpu.simulator.checks.races.records import (
    KNOWN_ORDERS_SHIFT,
    LANE_BITS,
    THREAD_BITS,
    THREAD_SHIFT,
    AccessKind,
    Races,
)
from nbgpu.simulator.checks.races.vector_clock import epoch_of
from nbgpu.simulator.state.records import Block, Thread
from nbgpu.sizes import WARP_SIZE


class Actor(enum.IntEnum):
    """What an entry of a vector clock stands for. It is the lowest digit of the entry's key."""

    THREAD = 0
    WARP = 1
    BLOCK = 2
    OPERATION = 3

    def key(self, number: U64) -> U64:
        return number << 2 | self


def actors_of(races: Races, block: U64, thread: Any) -> list[U64]:
    """Returns the keys of a thread, its warp and its block. The block's digits come first, so its keys share a path."""
    block_width = 64 - races.block_shift
    return [
        Actor.THREAD.key(U64(thread) << block_width | block),
        Actor.WARP.key(U64(thread // WARP_SIZE) << block_width | block),
        Actor.BLOCK.key(block),
    ]


def wrapped_number(races: Races, block: Block) -> U64:
    return block.number << races.block_shift >> races.block_shift


def span_of(races: Races, epoch: U32) -> U64:
    """Returns an epoch, shifted to its place in a shadow word."""
    return minimum(U64(epoch), U64(1) << races.block_shift - races.epoch_shift) << races.epoch_shift


def epoch_in(races: Races, access: U64) -> U32:
    return U32((access & ~races.block_bits) >> races.epoch_shift)


@function
def switch_block(races: Races, block: Block) -> None:
    order, base = races.blocks[block.slot], block.number << races.block_shift
    last_epoch = ~races.block_bits >> races.epoch_shift << races.epoch_shift
    races.block_base, races.ordered_span = base, span_of(races, order.barrier_epoch)
    races.now = base | minimum(span_of(races, order.epoch), last_epoch)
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
        with when(lane_epochs_of(races, thread)[lane] > epoch_in(races, earlier)):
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
        thread, warp, block = actors_of(races, access >> races.block_shift, (access & THREAD_BITS) >> THREAD_SHIFT)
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


def lane_epochs_of(races: Races, thread: Thread) -> Items[U32]:
    return Items(U32, races.lane_epochs.address + U64(thread.number) * (4 * WARP_SIZE))
