"""The plugin that writes down every access of one block."""

import contextlib
import math
from typing import Any

import numpy as np

from nbgpu.dtypes import Array
from nbgpu.errors import Deadlock
from nbgpu.faults import Dim
from nbgpu.measure.profiling import costs
from nbgpu.measure.profiling.maps import REQUEST, TOUCH, ArrayMap, MemoryMap
from nbgpu.measure.profiling.requests import (
    Request,
    RequestPlugin,
    Requests,
    Style,
    banking_of,
    join_request,
    offset_in_owner,
    style_of,
)
from nbgpu.measure.profiling.target import ProfileTarget
from nbgpu.native import U32, U64, Bool, Embedded, Field, Inline, Record, count, select, set_bits, when
from nbgpu.native.c_library import memmove
from nbgpu.native.containers import Vector, push
from nbgpu.simulator.engine.machine import Machine, items_of
from nbgpu.simulator.state.access import AccessType, Mode, Space
from nbgpu.simulator.state.records import Block, Launch, Thread
from nbgpu.sizes import BANK_COUNT, SECTOR_BYTES, WARP_SIZE, WORD_BYTES

MOST_TOUCHES = 1 << 19
MOST_THREADS = 1024
CUT_SHORT = f"The record ends after the block's first {MOST_TOUCHES:,} touches."


class _Full(Exception):
    pass


class LoggedAccess(Record):
    pc = Field(U32)
    mode = Field(U32)
    width = Field(U32)
    space = Field(U32)
    thread = Field(U32)
    phase = Field(U32)
    request = Field(U64)
    offset = Field(U64)  # In the array.
    # These tell the array.
    rank = Field(U64)
    region_start = Field(U64)
    array_offset = Field(U64)  # In its buffer, or its block's shared memory.


class MapLog(Record):
    open_requests = Embedded(Requests)
    block = Field(U64)
    phases = Inline(U32, MOST_THREADS)
    touches = Embedded(Vector)
    requests = Embedded(Vector)


class MapRecorder(RequestPlugin):
    state_bytes = MapLog.stride

    def __init__(self, target: ProfileTarget, number: int) -> None:
        """`number` is the block's place among those that run."""
        self._target, self._number = target, number
        self.arrays: dict[str, ArrayMap] = {}

    def on_barrier(self, block: Block, number: U32, is_whole: Bool) -> None:
        for index in count(block.launch.warps_per_block):
            for lane in set_bits(block.warps[index].waiting):
                self.on_cluster_departure(block.warps[index].threads[lane])

    def on_cluster_departure(self, thread: Thread) -> None:
        log = MapLog(self.state_of(thread.launch))
        log.phases[thread.index] += U32(thread.block.number == log.block)

    def on_traffic(self, thread: Thread) -> None:
        launch, log = thread.launch, MapLog(self.state_of(thread.launch))
        access = launch.access
        with when((thread.block.number == log.block) & (access.space != Space.LOCAL)):
            request, touch = join_request(thread), LoggedAccess(push(launch.arena, log.touches, LoggedAccess.stride))
            touch.pc, touch.mode, touch.width, touch.space = (
                access.pc,
                access.type.mode,
                access.type.width,
                access.space,
            )
            touch.thread, touch.phase, touch.request = thread.index, log.phases[thread.index], request.number
            touch.offset, touch.region_start = access.address - access.region_start, access.region_start
            touch.rank = Block(select(access.space == Space.SHARED, access.owner, U64(thread.block))).rank
            touch.array_offset = offset_in_owner(thread) - touch.offset

    def on_request(self, launch: Launch, request: Request) -> None:
        memmove(push(launch.arena, MapLog(self.state_of(launch)).requests, Request.stride), request, Request.stride)

    def start(self, machine: Machine) -> None:
        self._log = MapLog.struct.from_address(machine.state_of(self))
        self._log.block = self._number

    def inspect(self, machine: Machine) -> None:
        if self._log.touches.length > MOST_TOUCHES:
            self.finish(machine)
            raise _Full

    def finish(self, machine: Machine) -> None:
        super().finish(machine)
        raw = _side_by_side(items_of(self._log.touches, LoggedAccess)[:MOST_TOUCHES])
        touches, summaries = self._describe(machine, raw)
        is_kept = touches["verb"] != ""
        # One shared array has several addresses, with and without a rank.
        arrays = np.where(raw["space"] == Space.GLOBAL, raw["region_start"], raw["rank"] << 32 | raw["array_offset"])
        for array in dict.fromkeys(arrays[is_kept].tolist()):
            is_own = is_kept & (arrays == array)
            self._add_array(machine, raw[is_own], touches[is_own], summaries)

    def _describe(self, machine: Machine, raw: Array) -> tuple[Array, Array]:
        """Returns the touches, with no verb for bookkeeping; and what each request costs, by its number."""
        requests, touches = items_of(self._log.requests, Request), np.zeros(len(raw), TOUCH)
        requests, summaries = requests[np.argsort(requests["number"])], np.zeros(len(requests), REQUEST)
        for name in ("phase", "thread", "width", "request"):
            touches[name] = raw[name]
        touches["byte"] = raw["offset"] + raw["array_offset"] % costs.ROW_BYTES
        touches["sector"] = touches["byte"] // SECTOR_BYTES
        touches["bank"] = touches["byte"] // WORD_BYTES % BANK_COUNT
        kinds = raw["pc"].astype(np.int64) << 32 | raw["mode"] << 8 | raw["space"]
        order = np.argsort(kinds, kind="stable")
        for places in np.split(order, np.flatnonzero(np.diff(kinds[order])) + 1) if len(raw) else ():
            pc, mode, width, space = raw[["pc", "mode", "width", "space"]].item(places[0])
            _, _, instruction, site = machine.kernel.locate(pc)
            if (style := style_of(instruction, space)) is Style.BOOKKEEPING:
                continue
            touches["verb"][places] = AccessType(Mode(mode), width, width).verb
            touches["line"][places] = self._target.names.line(site) or 0
            own = np.unique(touches["request"][places])
            if style is Style.TILE:
                touches["request"][places] = -1
            elif space == Space.SHARED:
                banking = banking_of(instruction, Mode(mode), width, self._target.info)
                passes, conflicts = banking.passes(requests["offsets"][own])
                summaries["cost"][own], summaries["ideal"][own] = passes, passes - conflicts
                summaries["shares"][own], summaries["pairs"][own] = banking.shares, banking.pairs
            else:
                summaries["cost"][own], summaries["ideal"][own] = costs.sectors_and_ideal(
                    requests["offsets"][own], width
                )
        return touches, summaries

    def _add_array(self, machine: Machine, raw: Array, touches: Array, summaries: Array) -> None:
        pc, rank, start = raw[["pc", "rank", "region_start"]].item(0)
        place = machine.place(pc, str(touches["verb"][0]), start)
        named, space = self._target.names.array(place, machine.kernel.locate(pc).site), place.extent.space
        is_own = rank == self._number % self._target.cluster_size
        name = (named.name or f"{space} memory") + ("" if is_own else f" of rank {rank}")
        while name in self.arrays:
            name += "'"
        element_bytes, is_by_lane = named.element_bytes or place.element_bytes, touches["request"] >= 0
        touches["element"] = raw["offset"] // element_bytes
        own, touches["request"][is_by_lane] = np.unique(touches["request"][is_by_lane], return_inverse=True)
        shape = named.shape if named.shape and named.shape[0] else self._target.shape_at(start)
        shape = _fitted(shape, max(place.extent.size_bytes // element_bytes, 1))
        self.arrays[name] = ArrayMap(name, space, shape, element_bytes, touches, summaries[own])


def _side_by_side(touches: Array) -> Array:
    """Warps run one after another here. This orders their touches as if they took turns, request by request."""
    stints = touches["phase"].astype(np.int64) * MOST_THREADS + touches["thread"] // WARP_SIZE
    keys, which = np.unique(stints << 24 | touches["request"].astype(np.int64), return_inverse=True)
    turns = np.arange(len(keys)) - np.searchsorted(keys, keys >> 24 << 24)
    return touches[np.lexsort((touches["thread"], turns[which], touches["phase"]))]


def record(target: ProfileTarget, block: Any) -> MemoryMap:
    index = target.block_index(block)
    cluster, rank = target.cluster_and_rank(index)
    try:
        if not target.shape.cooperative:
            return _record(target, index, np.array([cluster]), rank)
    except Deadlock:  # It waits for other blocks.
        pass
    return _record(target, index, None, cluster * target.cluster_size + rank)


def _record(target: ProfileTarget, index: Dim, clusters: Array | None, number: int) -> MemoryMap:
    recorder, note = MapRecorder(target, number), CUT_SHORT
    with contextlib.suppress(_Full):
        target.replay([recorder], clusters)
        note = ""
    arrays = recorder.arrays
    lines = sorted({line for array in arrays.values() for line in np.unique(array.touches["line"]).tolist() if line})
    source = {line: target.entry.build.source.line_text(line) for line in lines}
    phase_count = 1 + max((int(array.touches["phase"].max()) for array in arrays.values()), default=0)
    return MemoryMap(target.entry.name, index, target.shape.block_dim, arrays, source, phase_count, note)


def _fitted(shape: tuple[int, ...], count: int) -> tuple[int, ...]:
    """An array of floats may be passed for a pointer to `float4`, and then has shorter rows, or one axis less."""
    rows = math.prod(shape[:-1])
    if not rows or count % rows:
        return (count,)
    return shape[:-1] if count == rows and len(shape) > 1 else (*shape[:-1], count // rows)
