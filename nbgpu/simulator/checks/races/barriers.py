"""What the barriers of a block and of a warp order. A whole one starts an epoch; others need vector clocks."""

import functools
import operator
from collections.abc import Iterator

from nbgpu.native import (
    U32,
    U64,
    Bool,
    Items,
    Variable,
    count,
    function,
    otherwise,
    ret,
    select,
    set_bits,
    when,
)
from nbgpu.native.c_library import memset
from nbgpu.native.containers import allocate
from nbgpu.simulator.checks.races.happens_before import (
    actors_of,
    lane_epochs_of,
    next_epoch,
    span_of,
    switch_block,
    wrapped_number,
)
from nbgpu.simulator.checks.races.records import Races, ThreadOrder
from nbgpu.simulator.checks.races.releases import NARROW, UNFENCED, WIDE, release_epochs, save_release
from nbgpu.simulator.checks.races.vector_clock import advance, join
from nbgpu.simulator.exemptions import Exemption
from nbgpu.simulator.state.records import Block, Warp
from nbgpu.sizes import WARP_SIZE


def _waiting_orders(races: Races, warp: Warp) -> Iterator[ThreadOrder]:
    first = races.threads[warp.threads[0].number]
    return (first.after(lane) for lane in set_bits(warp.waiting))


@function
def _join_clocks(races: Races, first: Warp, warp_count: U32, previous_epoch: U32, epoch: U32) -> None:
    """Gives each waiting lane of some warps the join of all their vector clocks.

    At a barrier, which has an `epoch`, one thread's fence since the previous barrier counts as a fence of them all.
    """
    with when(races.blocks[first.block.slot].has_clocks == 0):
        ret()
    warps, names = Items(Warp, first), ("clock", *UNFENCED, "relayed")
    known, has_fenced = [Variable(U32(0)) for _ in names], [Variable(Bool(False)) for _ in (NARROW, WIDE)]
    for index in count(warp_count):
        for order in _waiting_orders(races, warps[index]):
            own = [getattr(order, name) for name in names]
            with when(functools.reduce(operator.or_, own) != 0):
                for clock, other in zip(known, own):
                    clock.value = join(races.clocks, clock.value, other)
            for scope in (NARROW, WIDE):
                has_fenced[scope].value |= order.fences[scope].thread_epoch > previous_epoch
    for index in count(warp_count):
        fields = [*release_epochs(races, warps[index], epoch), known[0].value]
        for order in _waiting_orders(races, warps[index]):
            for name, clock in zip(names, known):
                setattr(order, name, clock.value)
            for scope in (NARROW, WIDE):
                with when(has_fenced[scope].value & (epoch != 0) & Exemption.SHARED_FENCE.applies):
                    save_release(order.fences[scope], fields)


def exchange_in_warp(races: Races, warp: Warp) -> None:
    """A shuffle orders no accesses. But one lane may have seen a flag, and be telling the others."""
    if Exemption.SHUFFLED_FLAG.applies:
        warp.waiting = warp.participants
        _join_clocks(races, warp, 1, 0, 0)


def _pass_warp_barrier(races: Races, warp: Warp, epoch: U32) -> None:
    order = races.warps[warp.number]
    order.barrier_epoch, order.ordered_span, races.has_warp_epochs = epoch, span_of(races, epoch), 1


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
        memset(lane_epochs_of(races, warp.threads[0]).address, 0, warp.present.population() * row_bytes)
    joined = lane_epochs_of(races, warp.threads[warp.participants.trailing_zeros()])
    for member in set_bits(warp.participants):
        joined.raise_to(lane_epochs_of(races, warp.threads[member]))
        joined[member] = epoch
    for member in set_bits(warp.participants):
        lane_epochs_of(races, warp.threads[member]).raise_to(joined)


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
            warp_key = actors_of(races, wrapped_number(races, block), index * WARP_SIZE)[1]
            clock.value = advance(clocks, clock.value, warp_key, until)
        with when(warp.waiting != 0):
            _pass_warp_barrier(races, warp, epoch)
    for warp in block.each_warp():
        for own in _waiting_orders(races, warp):
            own.clock, order.has_clocks = clock.value, 1
    _join_clocks(races, block.warps[0], warp_count, 0, epoch)
