"""Starts a cluster of blocks in free slots, and frees them when it has ended."""

from typing import Any

from nbgpu.native import (
    U32,
    U64,
    Bool,
    Items,
    Variable,
    count,
    function,
    loop,
    maximum,
    minimum,
    otherwise,
    rare,
    ret,
    when,
)
from nbgpu.native.c_library import memset
from nbgpu.simulator.addresses import RESERVED_SHARED_BYTES
from nbgpu.simulator.engine.waits import enqueue
from nbgpu.simulator.state.access import DEFINED
from nbgpu.simulator.state.instrumentation import instrumentation
from nbgpu.simulator.state.records import ALL_LANES, BARRIER_COUNT, Block, Launch, SlotState, State, Warp
from nbgpu.sizes import WARP_SIZE


def _coordinates(number: Any, sizes: list[Any]) -> list[Any]:
    x, y, z = Variable(number), Variable(type(number)(0)), Variable(type(number)(0))
    with when(number >= sizes[0]):  # Divisions would be most of what a small block takes.
        rest = number // sizes[0]
        x.value, y.value, z.value = number % sizes[0], rest % sizes[1], rest // sizes[1]
    return [x.value, y.value, z.value]


def _axes(sizes: Items[U32]) -> list[U32]:
    return [sizes[axis] for axis in range(3)]


@function
def start_cluster(launch: Launch) -> None:
    size, slot = launch.cluster_size, Variable(launch.lowest_free_slot)
    with loop() as search:
        search.leave_if(slot.value == launch.used_slots)
        search.leave_if(launch.block(slot.value).phase == SlotState.FREE)
        slot.value += size
    launch.lowest_free_slot = slot.value + size
    launch.used_slots = maximum(launch.used_slots, slot.value + size)
    is_new = slot.value >= launch.prepared_slots
    for new in count(launch.used_slots, start=launch.prepared_slots):
        _prepare_slot(launch, new)
    launch.prepared_slots = maximum(launch.prepared_slots, launch.used_slots)

    cluster = Variable(launch.next_block // size)
    with when(launch.chosen_clusters.address != 0):
        cluster.value = launch.chosen_clusters[cluster.value]
    cluster_dim = _axes(launch.cluster_dim)
    corner = _coordinates(cluster.value, _axes(launch.cluster_counts))
    for rank in count(size):
        block = launch.block(slot.value + rank)
        block.number = launch.next_block + rank
        for axis, within in enumerate(_coordinates(rank, cluster_dim)):
            block.index[axis] = U32(corner[axis]) * cluster_dim[axis] + within
        _start_block(block, is_new)
    launch.next_block += size
    launch.resident += size
    launch.current_block = 0


@rare
def _prepare_slot(launch: Launch, slot: U32) -> None:
    """Sets what is the same for every block that runs there."""
    block, threads, warps = launch.block(slot), launch.threads_per_block, launch.warps_per_block
    block.launch, block.slot, block.rank = launch, slot, slot % launch.cluster_size
    block.first_warp, block.first_thread = Warp(launch.warps).after(slot * warps), launch.thread(slot * threads)
    offset = block.shared_offset = U64(slot) * launch.shared_stride
    block.shared_data, block.shared_validity = launch.shared.data + offset, launch.shared.validity + offset
    for index in count(warps):
        warp = block.warps[index]
        warp.block, warp.first_thread, warp.number = block, block.threads[index * WARP_SIZE], slot * warps + index
        warp.registers = _kernel_registers(launch, slot, index * WARP_SIZE)
        warp.present = U32(ALL_LANES) >> WARP_SIZE - minimum(threads - index * WARP_SIZE, WARP_SIZE)
    for index in count(threads):
        thread, number = block.threads[index], slot * threads + index
        thread.launch, thread.block, thread.warp = launch, block, block.warps[index // WARP_SIZE]
        thread.number, thread.index, thread.stack_offset = number, index, launch.stack_bytes * number
        warp, lane = block.warps[index // WARP_SIZE], index % WARP_SIZE
        warp.x[lane], warp.y[lane], warp.z[lane] = _coordinates(index, _axes(launch.block_dim))
        _leave_calls(launch, slot, index)


def _kernel_registers(launch: Launch, slot: U32, index: U32) -> U64:
    first_row = launch.register_words * (slot * launch.warps_per_block + index // WARP_SIZE)
    return launch.registers + (first_row * WARP_SIZE + index % WARP_SIZE) * 8


def _leave_calls(launch: Launch, slot: U32, index: U32) -> None:
    thread = launch.block(slot).threads[index]
    thread.registers = _kernel_registers(launch, slot, index)
    thread.routine, thread.base, thread.frame, thread.depth = 0, launch.entry_pc, 0, 0
    thread.recursion_bytes = 0


def _start_block(block: Block, is_new: Bool) -> None:
    """A slot that `is_new` has had no block before, and is all zeros."""
    launch = block.launch
    block.phase, block.live_warps, block.is_queued = SlotState.RUNNING, launch.warps_per_block, 0
    block.has_lost_threads = block.has_mismatched_barriers = block.pending_barriers = 0
    block.spin_limit = block.rounds = 0
    block.finish_index = block.number % launch.resident_limit
    clock = launch.finish_times[block.finish_index]
    for warp in block.each_warp():
        warp.alive, warp.clock, warp.idle_passes = warp.present, clock, 0
        for state in State:
            warp.lanes[state] = warp.present if state is State.READY else 0
        for number in range(BARRIER_COUNT):
            warp.arrived[number] = warp.blocked[number] = 0
        warp.positions.fill(launch.entry_pc * 2)
        warp.resume_points.fill(U32(0))
        warp.cluster_arrivals.fill(U32(0))
    with when(launch.has_calls != 0):
        for index in count(launch.threads_per_block):
            _leave_calls(launch, block.slot, index)
    with when(launch.shared_end > launch.shared_start):
        # Unwritten bytes are zeros, or what an earlier block left would change a report.
        with when(~is_new):
            for start in (block.shared_data, block.shared_validity):
                memset(start + launch.shared_start, 0, launch.shared_end - launch.shared_start)
        with when(launch.shared_start == 0):  # The driver clears its own part.
            memset(block.shared_validity, DEFINED, RESERVED_SHARED_BYTES)
    enqueue(block)
    for plugin in instrumentation():
        plugin.on_block_start(block)


@function
def finish_block(block: Block) -> None:
    launch = block.launch
    block.phase = SlotState.FINISHED
    latest = Variable(launch.finish_times[block.finish_index])
    for warp in block.each_warp():
        latest.value = maximum(latest.value, warp.clock)
    launch.finish_times[block.finish_index] = latest.value
    for rank in count(launch.cluster_size):
        with when(block.cluster[rank].phase != SlotState.FINISHED):
            ret()
    first = block.cluster[0]
    for plugin in instrumentation():
        plugin.on_cluster_end(first)
    launch.resident -= launch.cluster_size
    launch.blocks_done += launch.cluster_size
    with when(launch.has_helper_state != 0):
        launch.finished += launch.cluster_size
    with otherwise():
        first.phase, launch.lowest_free_slot = SlotState.FREE, minimum(launch.lowest_free_slot, first.slot)
