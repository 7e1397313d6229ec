"""Picks the threads that run next. The lanes that are furthest behind go first, so that diverged ones reconverge."""

from nbgpu.native import (
    S64,
    U32,
    U64,
    Bool,
    Function,
    Items,
    Variable,
    count,
    function,
    inline,
    loop,
    maximum,
    minimum,
    ret,
    select,
    set_bits,
    when,
)
from nbgpu.native.containers import free_all
from nbgpu.native.records import Exclusive
from nbgpu.simulator.engine import waits
from nbgpu.simulator.engine.blocks import finish_block, start_cluster
from nbgpu.simulator.engine.waits import enqueue
from nbgpu.simulator.memory.bulk import switch_to
from nbgpu.simulator.state.access import Storage
from nbgpu.simulator.state.instrumentation import instrumentation
from nbgpu.simulator.state.records import STEPS_SHIFT, Block, Launch, SchedulerStatus, SlotState, State, Thread, Warp
from nbgpu.simulator.vectorizer.translator import FEWEST_LANES

# A routine's signature. It takes the thread and its registers; and its lane, launch, block, warp and the warp's
# first thread's index, to save loads. It leaves its outcome in the warp.
RESUME: Function[None] = Function("resume", [Thread, Exclusive, U32, Launch, Block, Warp, U32], None)
RESUME_LANES: Function[None] = Function("resume_lanes", [Warp, U32], None)  # Lanes at one position are in one routine.
NOWHERE = 0xFFFFFFFF  # A position beyond all others.
LEAST_SPIN_LIMIT, MOST_SPIN_LIMIT = 2, 1024
# The states that decide what a block does once its warps have run.
NOTED_STATES = (State.SPINNING, State.HELPER, State.WARPGROUP, State.CLUSTER, State.PARKED, State.ARRIVED)
MOST_ROUNDS = 4096  # A block that polls may be counting its attempts in memory, so changes do not prove progress.


def _furthest_behind(warp: Warp, lanes: U32) -> tuple[U32, U32]:
    """Returns the lowest position of some lanes, and those that are there."""
    lowest, found = Variable(U32(NOWHERE)), Variable(U32(0))
    for position, alike in waits.alike_lanes(warp.positions, lanes):
        found.value, lowest.value = select(position < lowest.value, alike, found.value), minimum(position, lowest.value)
    return lowest.value, found.value


@inline
def _lowest_position(warp: Warp, lanes: U32) -> U32:
    return _furthest_behind(warp, lanes)[0]


def _deepest(warp: Warp, lanes: U32) -> U32:
    """Returns those with the most calls under way. Running them first keeps the depths of a recursion apart."""
    depth, found = Variable(U32(0)), Variable(U32(0))
    for lane in set_bits(lanes):
        own = warp.threads[lane].depth
        found.value = select(own > depth.value, U32(0), found.value) | U32(own >= depth.value) << lane
        depth.value = maximum(depth.value, own)
    return found.value


def _sort_outcomes(launch: Launch, warp: Warp, lanes: U32) -> None:
    """Moves the lanes that have just run to their new states, and counts their steps."""
    most = Variable(U32(0))
    for outcome, alike in waits.alike_lanes(warp.outcomes, lanes):
        warp.lanes[outcome % (1 << STEPS_SHIFT)] |= alike
        launch.fuel -= ((outcome >> STEPS_SHIFT) + 1) * alike.population()
        most.value = maximum(most.value, outcome >> STEPS_SHIFT)
    launch.warp_steps += most.value
    warp.clock += most.value


def _run_group(launch: Launch, warp: Warp, position: U32, lanes: U32) -> None:
    warp.active = lanes
    warp.lanes[State.READY] &= ~lanes
    for plugin in instrumentation():
        plugin.on_group_start(warp, position)
    RESUME_LANES.call_at(launch.code[warp.threads[lanes.trailing_zeros()].routine], warp, lanes)
    _sort_outcomes(launch, warp, lanes)
    for plugin in instrumentation():
        plugin.on_group_end(warp, position)
    launch.helper_count += U64((warp.lanes[State.HELPER] & lanes).population())
    with when(warp.lanes[State.EXITED] != 0):
        _remove_exited(warp)
    preempted = warp.lanes[State.PREEMPTED]
    with when(preempted != 0, unlikely=True):
        waits.move(warp, preempted, State.PREEMPTED, State.READY)
        steps = select(preempted.population() >= FEWEST_LANES, warp.outcomes[preempted.trailing_zeros()], 0)
        launch.preempted_steps = maximum(launch.preempted_steps, steps >> STEPS_SHIFT)
        # The whole warp pauses, or lanes that have left the loop would run ahead.
        with when(launch.detects_livelock != 0):
            waits.move(warp, warp.lanes[State.READY], State.READY, State.SPINNING)


@inline
def _remove_exited(warp: Warp) -> None:
    block = warp.block
    warp.alive &= ~warp.lanes[State.EXITED]
    warp.lanes[State.EXITED], block.has_lost_threads = 0, 1
    block.live_warps -= U32(warp.alive == 0)
    block.launch.changes += 1


def _run_warp(launch: Launch, warp: Warp) -> None:
    with loop() as groups:
        with when(warp.lanes[State.COLLECTIVE] != 0):
            waits.release_collectives(warp)
        groups.leave_if(warp.lanes[State.READY] == 0)
        ready = Variable(warp.lanes[State.READY])
        if any(plugin.needs_lockstep for plugin in instrumentation()):
            with when(launch.has_calls != 0):
                ready.value = _deepest(warp, ready.value)
        (position, lanes), at_helpers = _furthest_behind(warp, ready.value), warp.lanes[State.HELPER]
        with when(at_helpers != 0):
            groups.leave_if(_lowest_position(warp, at_helpers) <= position)
        with when(S64(launch.fuel) <= 0, unlikely=True):
            ret(Bool(False))
        _run_group(launch, warp, position, lanes)


def _run_warps_in_step(launch: Launch, block: Block) -> None:
    with loop() as steps:
        position, at_helper = Variable(U32(NOWHERE)), Variable(U32(NOWHERE))
        for warp in block.each_warp():
            with when(warp.lanes[State.COLLECTIVE] != 0):
                waits.release_collectives(warp)
            for lowest, state in ((position, State.READY), (at_helper, State.HELPER)):
                with when(warp.lanes[state] != 0):
                    lowest.value = minimum(lowest.value, _lowest_position(warp, warp.lanes[state]))
        steps.leave_if(at_helper.value <= position.value)
        with when(S64(launch.fuel) <= 0, unlikely=True):
            ret(Bool(False))
        for warp in block.each_warp():
            with when((lanes := warp.lanes[State.READY] & warp.positions.matching(position.value)) != 0):
                _run_group(launch, warp, position.value, lanes)
        for plugin in instrumentation():
            plugin.on_block_step(block)
        with when(launch.is_paused != 0):
            ret(Bool(False))


@function
def _run_block(launch: Launch, block: Block) -> Bool:
    """Returns True when the block can do no more for now, or False at a pause or when the fuel is spent."""
    switch_to(block)
    with when(launch.is_paused == 0):
        launch.quiet_rounds, launch.changes_seen = 0, launch.changes
    launch.is_paused = 0
    is_in_step = any(plugin.keeps_block_in_step for plugin in instrumentation())
    with loop() as passes:
        states = Variable(U32(0))  # A bit for each that some thread is in.
        if is_in_step:
            _run_warps_in_step(launch, block)
        for warp in block.each_warp():
            if not is_in_step:
                _run_warp(launch, warp)
            with when(warp.lanes[State.ARRIVED] != 0):
                waits.announce_arrivals(warp)
        with when(block.live_warps == 0):
            finish_block(block)
            passes.leave()
        passes.repeat_if(waits.release_if_together(block))
        waits.count_arrivals(block)
        for warp in block.each_warp():
            with when(warp.alive != warp.lanes[State.BARRIER]):
                for state in NOTED_STATES:
                    states.value |= U32(warp.lanes[state] != 0) << state
        has_released = Variable(states.value.has(1 << State.ARRIVED))
        with when(has_released.value):
            _wake(block, State.ARRIVED)
        for number in set_bits(block.pending_barriers):
            has_released.value |= waits.release_barrier(block, number)
        passes.repeat_if(has_released.value)
        helpers = launch.helper_count
        with when(states.value.has(1 << State.WARPGROUP)):
            waits.release_warpgroups(block)
        with when(~states.value.has(~(1 << State.WARPGROUP)) & (launch.helper_count == helpers)):
            launch.stuck_slot = select(launch.stuck_slot != 0, launch.stuck_slot, block.slot + 1)
        is_left_to_python = (launch.helper_count != 0) | (launch.has_helper_state != 0) | (launch.detects_livelock != 0)
        passes.leave_if(~states.value.has(1 << State.SPINNING) | is_left_to_python)
        is_quiet = launch.changes == launch.changes_seen
        launch.quiet_rounds, launch.changes_seen = select(is_quiet, launch.quiet_rounds + 1, 0), launch.changes
        # A block that spins to no effect yields to the others, with exponential backoff.
        block.spin_limit = select(is_quiet, maximum(block.spin_limit, LEAST_SPIN_LIMIT), 0)
        block.rounds += 1
        with when(is_quiet & (launch.quiet_rounds >= block.spin_limit) | (block.rounds >= MOST_ROUNDS)):
            block.spin_limit, block.rounds = minimum(block.spin_limit * 2, MOST_SPIN_LIMIT), 0
            passes.leave()
        _wake(block, State.SPINNING)
    return Bool(True)


@function
def _wake(block: Block, state: U32) -> U32:
    woken = Variable(U32(0))
    for index in count(block.launch.warps_per_block):
        lanes = block.warps[index].lanes
        woken.value |= lanes[state]
        lanes[State.READY], lanes[state] = lanes[State.READY] | lanes[state], 0
    return woken.value


@function
def run(launch: Launch) -> U32:
    """Runs the launch until Python is needed, and returns a `SchedulerStatus`."""
    with loop() as turns:
        with when(launch.queue_length != 0):
            block = launch.block(launch.queue[launch.queue_head])
            with when(~_run_block(launch, block)):
                ret(select(launch.is_paused != 0, U32(SchedulerStatus.PAUSED), SchedulerStatus.OUT_OF_FUEL))
            block.is_queued, launch.queue_length = 0, launch.queue_length - 1
            launch.queue_head = select(launch.queue_head + 1 == launch.capacity, 0, launch.queue_head + 1)
            with when(launch.has_cluster_barriers != 0):
                waits.release_cluster(block)
            turns.repeat_if(Bool(True))
        # Blocks start in waves, so that those of one wave come to each helper together.
        has_room = (launch.next_block < launch.block_count) & (launch.resident < launch.wave_limit)
        may_start = has_room & (launch.stuck_slot == 0)
        launch.is_filling = may_start & ((launch.helper_count == 0) | (launch.is_filling != 0))
        with when((launch.finished != 0) & ((launch.is_filling != 0) | (launch.helper_count == 0))):
            ret(U32(SchedulerStatus.RETIRING))
        turns.leave_if(launch.is_filling == 0)
        start_cluster(launch)
        turns.leave_if(launch.arena.is_exhausted != 0)
    return select(
        launch.helper_count != 0,
        SchedulerStatus.HELPERS,
        select(launch.resident == 0, U32(SchedulerStatus.DONE), SchedulerStatus.STALLED),
    )


@function
def wake_spinning(launch: Launch) -> None:
    for slot in count(launch.used_slots):
        block = launch.block(slot)
        with when(block.phase == SlotState.RUNNING), when(_wake(block, State.SPINNING) != 0):
            enqueue(block)


@function
def next_helper(launch: Launch, threads: U64) -> U64:
    """Lists the threads that wait for a helper at the lowest position. Returns `position << 32 | count`."""
    lowest, length = Variable(U32(NOWHERE)), Variable(U64(0))
    for index in count(launch.used_slots * launch.warps_per_block):
        warp = Warp(launch.warps).after(index)
        with when(warp.lanes[State.HELPER] != 0):
            position = _lowest_position(warp, warp.lanes[State.HELPER])
            with when(position < lowest.value):
                lowest.value, length.value = position, 0
            first = warp.threads[0].number
            for lane in set_bits(warp.lanes[State.HELPER] & warp.positions.matching(lowest.value)):
                Items(U64, threads)[length.value] = first + lane
                length.value += 1
    return U64(lowest.value) << 32 | length.value


@function
def move_threads(launch: Launch, threads: U64, length: U64, source: U32, destination: U32) -> None:
    """Moves each of some threads to the state `destination`, if it is in `source`."""
    for warp, listed in waits.by_warp(launch, threads, length):
        with when((lanes := warp.lanes[source] & listed) != 0):
            warp.lanes[source] &= ~lanes
            warp.lanes[destination] |= lanes
            launch.helper_count += (U64(destination == State.HELPER) - U64(source == State.HELPER)) * lanes.population()
            with when(destination == State.EXITED):
                _remove_exited(warp)
            enqueue(warp.block)


@function
def end_launch(launch: Launch) -> None:
    storages = launch.poisoned_storages
    for index in count(storages.length):
        Storage(Items(U64, storages.data)[index]).origins = 0
    storages.length = 0
    free_all(launch.arena)
