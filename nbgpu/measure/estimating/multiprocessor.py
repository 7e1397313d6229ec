"""Runs the blocks of one SM against the clock, in native code. Times are in cycles.

Each of the four schedulers issues one instruction a cycle, from the warp that can go soonest. A warp waits for its last
instruction's stall, for the scoreboards that the next one names, and for that one's pipe. An access then queues at each
unit that it needs, from L1 outwards, and clears its scoreboard a latency later. The units that all SMs share are as
slow here as this SM's share makes them. So bandwidth, latency and the work that hides it all follow from the one
schedule.
"""

import enum
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from nbgpu.dtypes import Array
from nbgpu.measure.estimating.machine_code import NO_SCOREBOARD
from nbgpu.native import (
    F32,
    F64,
    U8,
    U32,
    U64,
    Bool,
    Field,
    Indirect,
    Inline,
    Record,
    Variable,
    count,
    function,
    inline,
    jit,
    loop,
    maximum,
    minimum,
    otherwise,
    ret,
    select,
    set_bits,
    when,
)

SCHEDULERS, BARRIERS, MBARRIERS = 4, 16, 64
PRODUCT_SCOREBOARD = 6  # Counts the groups of `wgmma`.
REMEMBERED = 16  # Of the operations that a scoreboard counts.
NEVER = 1e30
QUEUE_CYCLES = 64  # How far L1 may fall behind before a warp cannot issue to it.
REGISTER_BANKS, BANK_SLACK = 2, 3  # Each bank reads one register a cycle, and may be so many cycles behind.
READ_CYCLES = 6  # For a unit to fetch an instruction's registers.


class Pipe(enum.IntEnum):
    """Each scheduler has its own."""

    NONE = 0
    FP32 = 1
    MULTIPLY = 2
    LOGIC = 3
    FP16 = 4
    FP64 = 5
    SPECIAL = 6
    TENSOR = 7
    CONSTANT = 8


class HardwareUnit(enum.IntEnum):
    """In the order in which an access passes them."""

    L1 = 0
    PORT_OUT = 1
    ATOMIC = 2
    L2 = 3
    DRAM = 4
    PORT_IN = 5
    TENSOR = 6  # For products that run in the background.
    BARRIER = 7  # It also matches lanes' values.


class OperationKind(enum.IntEnum):
    PLAIN = 0
    ASYNC = 1  # It ends unseen, and a later commit stands for it.
    COMMIT = 2
    WAIT_GROUP = 3  # Until scoreboard `target` counts no more than `amount`.
    BARRIER = 4  # Number `target`, for `amount` warps. Zero is all.
    ARRIVE = 5
    SIGNAL = 6  # To mbarrier `target`, when it ends.
    AWAIT = 7  # Until mbarrier `target` has had `amount` signals.


class MachineOperation(Record):
    """What one instruction asks of the SM."""

    kind = Field(U8)
    pipe = Field(U8)
    wait_mask = Field(U8)
    write_scoreboard = Field(U8)
    read_scoreboard = Field(U8)
    target = Field(U8)
    is_access = Field(U8)  # It has some `unit_cycles`.
    reaches_dram = Field(U8)  # It waits for DRAM.
    amount = Field(U32)
    origin = Field(U32)  # Its place in the machine code.
    bank_reads = Inline(F32, REGISTER_BANKS)
    issue_cycles = Field(F32)
    stall = Field(F32)
    pipe_cycles = Field(F32)
    latency = Field(F32)
    unit_cycles = Inline(F32, len(HardwareUnit))


class WarpScoreboard(Record):
    clears = Inline(F64, REMEMBERED)  # A ring: when each operation that it has counted ends, with all before it.
    length = Field(U32)
    origin = Field(U32)  # Of the one that ends last.

    def clear_time(self, allowed: U32 | int = 0) -> F64:
        """Returns when it counts no more than so many operations."""
        return self.clears[self.length - allowed & REMEMBERED - 1]


class ScheduledWarp(Record):
    ready = Field(F64)  # When its next instruction can issue, if the pipe is free.
    pipe = Field(U32)  # These two are of that instruction.
    is_access = Field(U32)
    cause = Field(U32)  # The origin of the instruction that it waits for.
    barrier = Field(U32)  # One more than the number of the barrier that it is at.
    issued_at = Field(F64)
    async_end = Field(F64)
    next = Field(U64)  # In the stream.
    end = Field(U64)
    scoreboards = Inline(WarpScoreboard, NO_SCOREBOARD)


class BlockSlot(Record):
    """Where a block runs."""

    live_warps = Field(U32)
    arrivals = Inline(U32, BARRIERS)
    signals = Inline(U32, MBARRIERS)
    signal_ends = Inline(F64, MBARRIERS)


class Scheduler(Record):
    free = Field(F64)
    banks_free = Inline(F64, REGISTER_BANKS)
    pipes_free = Inline(F64, len(Pipe))
    pipes_busy = Inline(F64, len(Pipe))
    issued = Field(F64)
    next_time = Field(F64)
    next_warp = Field(U32)


class Multiprocessor(Record):
    operations = Indirect(MachineOperation)
    stream = Indirect(U32)  # The operations of each traced warp, one warp after another.
    stream_starts = Indirect(U64)
    blocks = Indirect(U32)  # The traced blocks to run, in order.
    block_count = Field(U32)
    slot_count = Field(U32)
    warps_per_block = Field(U32)
    start_interval = Field(F64)
    start_latency = Field(F64)
    branch_latency = Field(F64)
    loaded_latency = Field(F64)
    warps = Indirect(ScheduledWarp)
    slots = Indirect(BlockSlot)
    waited = Indirect(F64)  # By origin: the cycles that warps spent on each instruction.
    schedulers = Inline(Scheduler, SCHEDULERS)
    units_free = Inline(F64, len(HardwareUnit))
    units_busy = Inline(F64, len(HardwareUnit))
    started = Field(U32)
    next_start = Field(F64)
    now = Field(F64)
    issued = Field(U64)

    def next_operation(self, warp: ScheduledWarp) -> MachineOperation:
        return self.operations[self.stream[warp.next]]

    def warp_in(self, slot: U32, index: U32) -> ScheduledWarp:
        return self.warps[slot * self.warps_per_block + index]


def _delay(warp: ScheduledWarp, until: F64, cause: U32) -> None:
    with when(until > warp.ready):
        warp.ready, warp.cause = until, cause


@inline
def _make_ready(sm: Multiprocessor, warp: ScheduledWarp, slot: BlockSlot, earliest: F64) -> None:
    """Works out when the warp's next instruction can issue."""
    operation = sm.next_operation(warp)
    warp.ready, warp.pipe, warp.is_access = earliest, U32(operation.pipe), U32(operation.is_access)
    for number in set_bits(U32(operation.wait_mask)):
        _delay(warp, warp.scoreboards[number].clear_time(), warp.scoreboards[number].origin)
    with when(operation.kind == OperationKind.WAIT_GROUP):
        _delay(warp, warp.scoreboards[operation.target].clear_time(operation.amount), operation.origin)
    with when(operation.kind == OperationKind.AWAIT):
        has_come = slot.signals[operation.target] >= operation.amount
        _delay(warp, select(has_come, slot.signal_ends[operation.target], F64(NEVER)), operation.origin)


@inline
def _choose_warp(sm: Multiprocessor, number: U32) -> None:
    """Of the warps that can go at once, the one that went last goes again; or else the one that has waited longest."""
    scheduler, index, total = sm.schedulers[number], Variable(number), sm.slot_count * sm.warps_per_block
    soonest, rank, latest = Variable(F64(NEVER)), Variable(F64(0)), scheduler.next_warp
    queue_free = sm.units_free[HardwareUnit.L1] - QUEUE_CYCLES
    with loop() as warps:
        warps.leave_if(index.value >= total)
        warp = sm.warps[index.value]
        time = maximum(maximum(warp.ready, scheduler.free), scheduler.pipes_free[warp.pipe])
        time = select(warp.is_access != 0, maximum(time, queue_free), time)
        own_rank = select(index.value == latest, F64(-1), warp.issued_at)
        with when((time < soonest.value) | ((time == soonest.value) & (own_rank < rank.value))):
            soonest.value, rank.value, scheduler.next_warp = time, own_rank, index.value
        index.value += SCHEDULERS
    scheduler.next_time = soonest.value


@function
def _choose_all(sm: Multiprocessor) -> None:
    for number in count(SCHEDULERS):
        _choose_warp(sm, number)


@function
def _start_block(sm: Multiprocessor, slot: U32, free_at: F64) -> None:
    with when(sm.started == sm.block_count):
        ret()
    start, first, state = maximum(free_at, sm.next_start), sm.blocks[sm.started] * sm.warps_per_block, sm.slots[slot]
    sm.started, sm.next_start, state.live_warps = sm.started + 1, start + sm.start_interval, sm.warps_per_block
    for number in count(MBARRIERS):
        state.signals[number] = 0
    for index in count(sm.warps_per_block):
        # The blocks' first warps, which often have more to do, go to different schedulers.
        warp = sm.warp_in(slot, (index + slot) % sm.warps_per_block)
        warp.next, warp.end = sm.stream_starts[first + index], sm.stream_starts[first + index + 1]
        warp.issued_at, warp.cause = start, 0
        _make_ready(sm, warp, state, start)


@function
def _release(sm: Multiprocessor, slot: U32, barrier: U32, time: F64) -> None:
    sm.slots[slot].arrivals[barrier] = 0
    for index in count(sm.warps_per_block):
        warp = sm.warp_in(slot, index)
        with when(warp.barrier == barrier + 1):
            warp.barrier = 0
            _make_ready(sm, warp, sm.slots[slot], time)


@function
def _wake_waiters(sm: Multiprocessor, slot: U32) -> None:
    for index in count(sm.warps_per_block):
        warp = sm.warp_in(slot, index)
        with when((warp.ready == NEVER) & (warp.barrier == 0) & (warp.next < warp.end)):
            _make_ready(sm, warp, sm.slots[slot], sm.now)


@function
def _exit(sm: Multiprocessor, warp: ScheduledWarp, slot: U32) -> None:
    state = sm.slots[slot]
    warp.ready, state.live_warps = NEVER, state.live_warps - 1
    for barrier in count(BARRIERS):
        with when((state.arrivals[barrier] != 0) & (state.arrivals[barrier] >= state.live_warps)):
            _release(sm, slot, barrier, sm.now)
    with when(state.live_warps == 0):
        _start_block(sm, slot, sm.now + sm.start_latency)


@function
def _break_deadlock(sm: Multiprocessor) -> Bool:
    """A path through the machine code is a guess, and may lack an arrival. Returns whether any warp was waiting."""
    for index in count(sm.slot_count * sm.warps_per_block):
        warp = sm.warps[index]
        with when(warp.next < warp.end):
            with when(warp.barrier != 0):
                _release(sm, index // sm.warps_per_block, warp.barrier - 1, sm.now)
            with otherwise():
                warp.ready = sm.now
            ret(Bool(True))
    return Bool(False)


def _count(warp: ScheduledWarp, number: U8, operation: MachineOperation, end: F64) -> None:
    with when(number != NO_SCOREBOARD):
        scoreboard = warp.scoreboards[number]
        previous = scoreboard.clear_time()
        scoreboard.origin = select(end > previous, operation.origin, scoreboard.origin)
        scoreboard.length += 1
        scoreboard.clears[scoreboard.length & REMEMBERED - 1] = maximum(end, previous)


def _pass_units(sm: Multiprocessor, operation: MachineOperation) -> tuple[F64, F64]:
    """Returns when the operation has left L1, and when the last of the units. They work on it side by side."""
    start, left, end = Variable(sm.now), Variable(sm.now), Variable(sm.now)
    with when(operation.is_access != 0):
        for unit in HardwareUnit:
            cycles = F64(operation.unit_cycles[unit])
            with when(cycles > 0):
                own_start = maximum(sm.units_free[unit], start.value)
                sm.units_free[unit] = own_start + cycles
                sm.units_busy[unit] += cycles
                end.value = maximum(end.value, sm.units_free[unit])
                if unit is HardwareUnit.L1:
                    start.value, left.value = own_start, end.value
        # DRAM's queues are random, and so begin to slow it down well before it is always busy.
        load = minimum(sm.units_busy[HardwareUnit.DRAM] / (sm.now + sm.loaded_latency), F64(1))
        end.value += select(operation.reaches_dram != 0, load * sm.loaded_latency, F64(0))
    return left.value, end.value


def _issue(sm: Multiprocessor, number: U32) -> None:
    scheduler = sm.schedulers[number]
    warp, slot, now = sm.warps[scheduler.next_warp], scheduler.next_warp // sm.warps_per_block, sm.now
    operation, state = sm.next_operation(warp), sm.slots[slot]
    kind, target, pipe_cycles = operation.kind, U32(operation.target), F64(operation.pipe_cycles)
    sm.waited[warp.cause] += maximum(warp.ready - warp.issued_at, F64(0))
    sm.waited[operation.origin] += maximum(now - warp.ready, F64(0))
    scheduler.free, sm.issued = now + F64(operation.issue_cycles), sm.issued + 1
    for bank in range(REGISTER_BANKS):
        scheduler.banks_free[bank] = maximum(scheduler.banks_free[bank], now) + F64(operation.bank_reads[bank])
        scheduler.free = maximum(scheduler.free, scheduler.banks_free[bank] - BANK_SLACK)
    scheduler.issued += scheduler.free - now
    scheduler.pipes_free[operation.pipe] = now + pipe_cycles
    scheduler.pipes_busy[operation.pipe] += pipe_cycles
    left, passed = _pass_units(sm, operation)
    end = Variable(maximum(passed, now + pipe_cycles) + F64(operation.latency))
    with when((kind == OperationKind.ASYNC) | (kind == OperationKind.COMMIT)):
        warp.async_end = end.value = maximum(end.value, warp.async_end)
    _count(warp, operation.write_scoreboard, operation, end.value)
    _count(warp, operation.read_scoreboard, operation, left + READ_CYCLES)
    warp.next, warp.issued_at, warp.cause = warp.next + 1, now, operation.origin
    with when(warp.next == warp.end):
        _exit(sm, warp, slot)
        _choose_all(sm)
    with otherwise():
        refetch = select(sm.next_operation(warp).origin != operation.origin + 1, sm.branch_latency, F64(0))
        _make_ready(sm, warp, state, now + F64(operation.stall) + refetch)
        with when((kind == OperationKind.BARRIER) | (kind == OperationKind.ARRIVE)):
            with when(kind == OperationKind.BARRIER):
                warp.ready, warp.barrier, warp.cause = NEVER, target + 1, operation.origin
            state.arrivals[target] += 1
            expected = select(operation.amount == 0, state.live_warps, minimum(operation.amount, state.live_warps))
            with when(state.arrivals[target] >= expected):
                _release(sm, slot, target, end.value)
                _choose_all(sm)
        with when(kind == OperationKind.SIGNAL):
            state.signals[target] += 1
            state.signal_ends[target] = maximum(state.signal_ends[target], maximum(end.value, warp.async_end))
            _wake_waiters(sm, slot)
            _choose_all(sm)
        _choose_warp(sm, number)


@function
def run(sm: Multiprocessor, limit: U64) -> U32:
    """Goes on until `limit` instructions have issued in all. Returns 1 if the blocks ended first."""
    with when(sm.started == 0):
        for slot in count(sm.slot_count):
            _start_block(sm, slot, F64(0))
        _choose_all(sm)
    with loop() as instructions:
        instructions.leave_if(sm.issued >= limit)
        soonest = Variable(U32(0))
        for number in range(1, SCHEDULERS):
            is_sooner = sm.schedulers[number].next_time < sm.schedulers[soonest.value].next_time
            soonest.value = select(is_sooner, U32(number), soonest.value)
        with when(sm.schedulers[soonest.value].next_time >= NEVER):
            with when(~_break_deadlock(sm)):
                ret(U32(1))
            _choose_all(sm)
            instructions.repeat_if(Bool(True))
        sm.now = maximum(sm.now, sm.schedulers[soonest.value].next_time)
        _issue(sm, soonest.value)
    return U32(0)


class Workload(NamedTuple):
    operations: Array
    stream: Array
    stream_starts: Array
    warps_per_block: int
    slot_count: int  # How many blocks the SM holds.
    start_interval: float  # The least time from one block's start to the next one's.
    start_latency: float  # From a block's end to the start of the one that takes its place.
    branch_latency: float
    loaded_latency: float


class Schedule(NamedTuple):
    cycles: float
    backlog: float  # The part of those after the last instruction, in which units finish what nobody waits for.
    issued: float  # By the busiest scheduler, as are the pipes' cycles.
    pipes: Array
    units: Array
    waited: Array

    def plus(self, other: "Schedule", times: float = 1) -> "Schedule":
        pairs: Iterable[tuple[Any, Any]] = zip(self, other)
        return Schedule._make(own + times * more for own, more in pairs)


@jit.once
def _native() -> jit.LoadedCode:
    return jit.build_functions(run)


def schedule(workload: Workload, blocks: Array, total_instructions: float, most_instructions: int) -> Schedule:
    """Runs some blocks. If the work is more than that, the rest is taken to go as the second half of the run did."""
    arrays = {
        "operations": workload.operations,
        "stream": workload.stream.astype(np.uint32, copy=False),
        "stream_starts": workload.stream_starts.astype(np.uint64),
        "blocks": blocks.astype(np.uint32),
        "warps": np.zeros(workload.slot_count * workload.warps_per_block, ScheduledWarp.dtype),
        "slots": np.zeros(workload.slot_count, BlockSlot.dtype),
        "waited": np.zeros(int(workload.operations["origin"].max()) + 1),
    }
    arrays["warps"]["ready"] = NEVER
    sm = np.zeros(1, Multiprocessor.dtype)
    for name, value in (workload._asdict() | {name: array.ctypes.data for name, array in arrays.items()}).items():
        sm[name] = value
    sm["block_count"] = len(blocks)

    def run_until(limit: int) -> tuple[Schedule, bool]:
        has_ended = _native()[run](sm.ctypes.data, limit)
        state, schedulers = sm[0], sm[0]["schedulers"]
        cycles = float(max(state["now"], state["units_free"].max()))
        pipes, units = schedulers["pipes_busy"].max(axis=0), state["units_busy"].copy()
        return Schedule(
            cycles,
            cycles - float(state["now"]),
            float(schedulers["issued"].max()),
            pipes,
            units,
            arrays["waited"].copy(),
        ), has_ended

    half, has_ended = run_until(most_instructions // 2)
    if has_ended:
        return half
    whole, has_ended = run_until(most_instructions)
    if has_ended:
        return whole
    return whole.plus(whole.plus(half, -1), (total_instructions - most_instructions) / (most_instructions / 2))
