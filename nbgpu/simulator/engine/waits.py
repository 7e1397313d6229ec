"""Completes the waits that all their threads have reached: warp collectives, `wgmma`, and barriers."""

from collections.abc import Iterator

from nbgpu.native import (
    U32,
    U64,
    Bool,
    Function,
    Items,
    Variable,
    count,
    function,
    inline,
    load,
    loop,
    maximum,
    minimum,
    otherwise,
    rare,
    ret,
    select,
    set_bits,
    when,
)
from nbgpu.native.control import jump_if
from nbgpu.native.module import new_label, place
from nbgpu.simulator.memory.bulk import switch_to, thread_in_its_block
from nbgpu.simulator.state.events import EventKind
from nbgpu.simulator.state.instrumentation import instrumentation
from nbgpu.simulator.state.records import ALL_LANES, BARRIER_COUNT, Block, Launch, State, Thread, Warp
from nbgpu.simulator.state.reporting import log_event
from nbgpu.sizes import WARP_SIZE, WARPGROUP_WARPS

RESOLVER: Function[None] = Function("resolver", [Warp], None)  # Fills the results of the lanes in `warp.participants`.
FAST_PATH: Function[Bool] = Function("fast_path", [Warp, U64], Bool)  # Returns whether it has done a helper's work.
# The key of a wait at a barrier holds, from the lowest bit: the barrier's number, these flags, and its line in the PTX.
IS_ALIGNED, HAS_VOTE, HAS_COUNT = 16, 32, 64
PTX_LINE_SHIFT = 7


def move(warp: Warp, lanes: U32, source: State, destination: State) -> None:
    warp.lanes[source] &= ~lanes
    warp.lanes[destination] |= lanes
    if destination is State.HELPER:
        warp.block.launch.helper_count += U64(lanes.population())


def alike_lanes(row: Items[U32], lanes: U32) -> Iterator[tuple[U32, U32]]:
    """A native loop that yields each value which some of the lanes have in a row, with those that have it."""
    left = Variable(lanes)
    with loop() as values:
        values.leave_if(left.value == 0)
        value, is_last, goes_on = row[left.value.trailing_zeros()], new_label(), new_label()
        # The processor predicts these branches, so what follows need not wait for the row to be read and compared.
        jump_if(left.value.population() == 1, is_last)
        jump_if((alike := left.value & row.matching(value)) != left.value, goes_on)
        place(is_last)
        yield value, left.value
        values.leave()
        place(goes_on)
        yield value, alike
        left.value &= ~alike


@function
def enqueue(block: Block) -> None:
    launch = block.launch
    with when(block.is_queued == 0):
        block.is_queued = 1
        tail = launch.queue_head + launch.queue_length
        launch.queue[select(tail >= launch.capacity, tail - launch.capacity, tail)] = block.slot
        launch.queue_length += 1


@function
def _takes_fast_path(warp: Warp, lanes: U32) -> Bool:
    plan = warp.block.launch.fast_paths[warp.positions[lanes.trailing_zeros()] >> 1]
    with when((plan == 0) | (lanes != ALL_LANES)):
        ret(Bool(False))
    return FAST_PATH.call_at(load(U64, plan), warp, plan)


@inline
def release_collectives(warp: Warp) -> None:
    """Completes each collective whose lanes have all arrived, from whichever line. Exited lanes count as arrived."""
    unvisited = Variable(warp.lanes[State.COLLECTIVE])
    with loop() as collectives:
        collectives.leave_if(unvisited.value == 0)
        first = unvisited.value.trailing_zeros()
        mask = warp.masks[first]
        members = warp.lanes[State.COLLECTIVE] & warp.masks.matching(mask) & warp.keys.matching(warp.keys[first])
        unvisited.value &= ~members
        collectives.repeat_if(members != mask & warp.alive)
        warp.participants = members
        with when(warp.resolvers[first] == State.HELPER):
            with when(_takes_fast_path(warp, members)):
                move(warp, members, State.COLLECTIVE, State.READY)
            with otherwise():
                move(warp, members, State.COLLECTIVE, State.HELPER)
        with otherwise():
            RESOLVER.call_at(warp.resolvers[first], warp)
            move(warp, members, State.COLLECTIVE, State.READY)


@function
def exchanged(warp: Warp) -> None:
    """A resolver calls this or `synchronized`, to tell the plugins."""
    for plugin in instrumentation():
        plugin.on_warp_exchange(warp)


@function
def synchronized(warp: Warp) -> None:
    for plugin in instrumentation():
        plugin.on_warp_barrier(warp)


def by_warp(launch: Launch, threads: U64, length: U64) -> Iterator[tuple[Warp, U32]]:
    """A native loop over a list of threads, which yields each run that is in one warp as its lanes."""
    index, numbers = Variable(U64(0)), Items(U64, threads)
    with loop() as warps:
        warps.leave_if(index.value == length)
        warp, lanes = launch.thread(numbers[index.value]).warp, Variable(U32(0))
        first, size = warp.threads[0].number, warp.present.population()
        with loop() as members:
            members.leave_if(index.value == length)
            members.leave_if((lane := numbers[index.value] - first) >= size)
            lanes.value, index.value = lanes.value | U32(1) << lane, index.value + 1
        yield warp, lanes.value


@function
def synchronize_warps(launch: Launch, threads: U64, length: U64, is_barrier: U32) -> None:
    """Calls `synchronized` or `exchanged` for each warp of a helper's threads, which are in order."""
    for warp, lanes in by_warp(launch, threads, length):
        switch_to(warp.block)
        warp.participants = lanes
        with when(is_barrier != 0):
            synchronized(warp)
        with otherwise():
            exchanged(warp)


@function
def fence(thread: Thread, kind: U32) -> None:
    for plugin in instrumentation():
        plugin.on_fence(thread, kind)


@function
def fence_all(launch: Launch, threads: U64, length: U64, kind: U32) -> None:
    for index in count(length):
        fence(thread_in_its_block(launch, Items(U64, threads)[index]), kind)


@function
def release_warpgroups(block: Block) -> None:
    """Unlike a barrier, this orders no memory."""
    for group in count(block.launch.warps_per_block // WARPGROUP_WARPS):
        warps = [block.warps[group * WARPGROUP_WARPS + index] for index in range(WARPGROUP_WARPS)]
        present = U32(ALL_LANES)
        for warp in warps:
            present &= warp.lanes[State.WARPGROUP] & warp.positions.matching(warps[0].positions[0])
        with when(present == ALL_LANES):
            for warp in warps:
                move(warp, present, State.WARPGROUP, State.HELPER)


@rare
def announce_arrivals(warp: Warp) -> None:
    """Tells the plugins of the lanes that have come to a barrier and will not wait."""
    for key, _ in alike_lanes(warp.keys, warp.lanes[State.ARRIVED]):
        for plugin in instrumentation():
            plugin.on_barrier_arrival(warp, key % BARRIER_COUNT)


@function
def count_arrivals(block: Block) -> None:
    """Enters the lanes that have come to a barrier since the last count in that barrier's masks."""
    for warp in block.each_warp():
        waits = warp.lanes[State.ARRIVING]
        for key, lanes in alike_lanes(warp.keys, waits | warp.lanes[State.ARRIVED]):
            number = key % BARRIER_COUNT
            block.pending_barriers |= U32(1) << number
            warp.arrived[number] |= lanes
            warp.blocked[number] |= lanes & waits
            block.expected[number] = select(key.has(HAS_COUNT), warp.masks[lanes.trailing_zeros()], 0)
        move(warp, waits, State.ARRIVING, State.BARRIER)


@function
def release_barrier(block: Block, number: U32) -> Bool:
    """Threads that have exited count as arrived."""
    warp_count = block.launch.warps_per_block
    is_all_here, arrived_warps, latest = Variable(Bool(True)), Variable(U32(0)), Variable(U64(0))
    for warp in block.each_warp():
        is_here = ~warp.alive.has(~warp.arrived[number])
        participants = warp.participants = select(is_here, warp.arrived[number], 0)
        is_all_here.value &= is_here
        arrived_warps.value += U32(participants != 0)
        latest.value = maximum(latest.value, select(participants != 0, warp.clock, 0))
    threads, expected = select(is_all_here.value, warp_count, arrived_warps.value) * WARP_SIZE, block.expected[number]
    with when((arrived_warps.value == 0) | select(expected == 0, ~is_all_here.value, threads < expected)):
        ret(Bool(False))

    left = Variable(U32(0))
    for warp in block.each_warp():
        participants = warp.participants
        waiting = warp.waiting = participants & warp.blocked[number]
        warp.arrived[number] &= ~participants
        left.value |= warp.arrived[number]
        warp.blocked[number] &= ~waiting
        move(warp, waiting, State.BARRIER, State.READY)
        with when(waiting != 0):
            warp.clock = latest.value
    block.pending_barriers &= ~(U32(left.value == 0) << number)
    _check_lost_threads(block)
    is_whole = _settle_arrivals(block, expected)
    for plugin in instrumentation():
        plugin.on_barrier(block, number, is_whole)
    return Bool(True)


def release_if_together(block: Block) -> Bool:
    """The common case, which needs no counting: all threads have just come to one plain `__syncthreads()`."""
    key, is_released, end = block.warps[0].keys[0], Variable(Bool(False)), new_label()
    jump_if(key.has(HAS_COUNT | HAS_VOTE) | (block.pending_barriers != 0), end)
    latest = Variable(U64(0))
    for warp in block.each_warp():
        jump_if(warp.lanes[State.ARRIVING] & warp.keys.matching(key) != warp.alive, end)
        latest.value = maximum(latest.value, select(warp.alive != 0, warp.clock, 0))
    for warp in block.each_warp():
        warp.participants = warp.waiting = warp.lanes[State.READY] = alive = warp.alive
        warp.lanes[State.ARRIVING], warp.clock = 0, select(alive != 0, latest.value, warp.clock)
    _check_lost_threads(block)
    block.passed_key, is_released.value = key, True
    for plugin in instrumentation():
        plugin.on_barrier(block, key % BARRIER_COUNT, Bool(True))
    place(end)
    return is_released.value


def _check_lost_threads(block: Block) -> None:
    with when((block.has_mismatched_barriers != 0) & (block.has_lost_threads != 0), unlikely=True):
        log_event(block.threads[0], EventKind.OUT_OF_STEP, 0, 0, 0)


def _settle_arrivals(block: Block, expected: U32) -> Bool:
    """Checks the lines of those who waited, and counts their votes. Says whether every live thread waited."""
    is_whole = Variable((expected == 0) | (expected >= block.launch.threads_per_block))
    is_uniform, key = Variable(Bool(True)), Variable(U32(0))
    for warp in block.each_warp():
        waiting = warp.waiting
        is_whole.value &= (waiting == warp.alive) & (waiting == warp.participants)
        with when(waiting != 0):
            key.value = select(key.value != 0, key.value, warp.keys[waiting.trailing_zeros()])
            is_uniform.value &= ~waiting.has(~warp.keys.matching(key.value))
    with when(~is_uniform.value, unlikely=True):
        _check_in_step(block)
    with when(~is_uniform.value | key.value.has(HAS_VOTE)):
        _count_votes(block)
    block.passed_key = select(is_whole.value & is_uniform.value & ~key.value.has(HAS_COUNT | HAS_VOTE), key.value, 0)
    return is_whole.value


@rare
def _check_in_step(block: Block) -> None:
    """Whole warps may meet at different `__syncthreads()`. That is a bug only if it leaves them out of step."""
    in_block = Variable(Thread(0))
    for warp in block.each_warp():
        in_warp = Variable(Thread(0))
        for lane in set_bits(warp.waiting):
            with when(warp.keys[lane].has(IS_ALIGNED)):
                thread = warp.threads[lane]
                in_warp.value = select(in_warp.value != 0, in_warp.value, thread)
                in_block.value = select(in_block.value != 0, in_block.value, thread)
                with when(_line(in_warp.value) != _line(thread)):
                    _log_pair(in_warp.value, thread, EventKind.WARP_AT_TWO_BARRIERS)
                    ret()
                is_first = (block.has_mismatched_barriers == 0) & (block.has_lost_threads == 0)
                with when((_line(in_block.value) != _line(thread)) & is_first):
                    block.has_mismatched_barriers = 1
                    _log_pair(in_block.value, thread, EventKind.WARPS_AT_TWO_BARRIERS)


def _line(thread: Thread) -> U32:
    return thread.warp.keys[thread.lane] >> PTX_LINE_SHIFT


def _log_pair(first: Thread, second: Thread, kind: EventKind) -> None:
    first_pc, second_pc = (thread.warp.positions[thread.lane] >> 1 for thread in (first, second))
    log_event(first, kind, first_pc, second.index, second_pc)


@function
def _count_votes(block: Block) -> None:
    """Each result is how many voted true, and in its upper half how many voted."""
    tally = Variable(U64(0))
    for is_counting in (True, False):
        for warp in block.each_warp():
            for lane in set_bits(warp.waiting):
                if is_counting:
                    tally.value += select(warp.keys[lane].has(HAS_VOTE), warp.values[lane] + (1 << 32), 0)
                else:
                    warp.results[lane] = tally.value


@function
def arrive_at_cluster(thread: Thread, releases: Bool) -> None:
    thread.warp.cluster_arrivals[thread.lane] += 1
    with when(releases):
        for plugin in instrumentation():
            plugin.on_cluster_arrival(thread)


@function
def release_cluster(block: Block) -> None:
    """A thread waits for all that have not exited to have arrived as often as it has."""
    launch = block.launch
    warps, warp_count = block.cluster[0].warps, launch.warps_per_block * launch.cluster_size
    waiting = Variable(U32(0))
    for index in count(warp_count):
        waiting.value |= warps[index].lanes[State.CLUSTER]
    with when(waiting.value == 0):
        ret()
    least, latest = Variable(U32(-1)), Variable(U64(0))
    for index in count(warp_count):
        latest.value = maximum(latest.value, warps[index].clock)
        for lane in set_bits(warps[index].alive):
            least.value = minimum(least.value, warps[index].cluster_arrivals[lane])
    for index in count(warp_count):
        warp = warps[index]
        for lane in set_bits(warp.lanes[State.CLUSTER]):
            with when(warp.cluster_arrivals[lane] <= least.value):
                move(warp, U32(1) << lane, State.CLUSTER, State.READY)
                warp.clock = latest.value
                enqueue(warp.block)
                for plugin in instrumentation():
                    plugin.on_cluster_departure(warp.threads[lane])
