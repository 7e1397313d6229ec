"""The plugin that counts, and also makes a `WarpTrace` of some blocks, for an estimate."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from nbgpu.dtypes import Array
from nbgpu.measure.estimating.trace import LOCAL, READS, REQUEST, SIGNAL, UPDATES, WRITES, SharedCost, WarpTrace
from nbgpu.measure.profiling import costs, spinning, trace_log
from nbgpu.measure.profiling.basic_blocks import block_numbers, real_instructions
from nbgpu.measure.profiling.budget import CpuTimer
from nbgpu.measure.profiling.counter import Counter, Patterns
from nbgpu.measure.profiling.loop_sampling import LoopSampler, is_watched
from nbgpu.measure.profiling.requests import Request, Style, style_of
from nbgpu.measure.profiling.rounds import BlockRound, fewest_visits
from nbgpu.measure.profiling.target import ProfileTarget
from nbgpu.measure.profiling.trace_log import Log, LoggedRequest, Signal, Spread, Touch, TracedWarp, Visit
from nbgpu.native import when
from nbgpu.native.containers import MapEntry
from nbgpu.ptx.syntax import Instruction
from nbgpu.simulator.analysis.linking import LinkedKernel
from nbgpu.simulator.engine.machine import Machine, items_of
from nbgpu.simulator.state.access import Mode, Space, Storage
from nbgpu.simulator.state.instrumentation import Step
from nbgpu.simulator.state.records import Launch, Thread, Warp
from nbgpu.sizes import LINE_SHIFT

MOST_TOUCHES = 1 << 21  # The warps share this room evenly.
LEAST_ROOM = 1 << 13


def room_for(warp_count: int) -> int:
    return max(MOST_TOUCHES // warp_count, LEAST_ROOM)


class Tracer(Counter):
    state_bytes = Log.stride
    exports = (*Counter.exports, trace_log.log_visit)

    def __init__(
        self,
        target: ProfileTarget,
        weights: Array,
        loops: LoopSampler,
        timer: CpuTimer,
        most_effort: float,
        places: Array,
        traced_weights: Array,
    ) -> None:
        """The last two have an item for each block that runs. A block is traced unless its `traced_weights` is NaN."""
        super().__init__(target, weights, loops, timer, most_effort)
        is_traced = ~np.isnan(traced_weights)
        self._traced = (np.cumsum(is_traced) * is_traced).astype(np.uint32)
        self._places, self._traced_weights = places[is_traced], traced_weights[is_traced]

    def on_basic_block(self, step: Step) -> None:
        super().on_basic_block(step)
        number, fewest = (step.kernel.derived(table)[step.instruction] for table in (block_numbers, fewest_visits))
        trace_log.log_visit(step.thread.warp, step.pc, number, fewest)

    def on_request(self, launch: Launch, request: Request) -> None:
        super().on_request(launch, request)
        with when(request.space != Space.SHARED):
            trace_log.log_request(launch, request)
        with when(request.space == Space.GLOBAL):
            trace_log.log_ends(launch, request)

    def on_access(self, thread: Thread) -> None:
        with when(is_watched(thread)):
            super().on_access(thread)
            with when(thread.launch.access.has(Mode.MBARRIER)):
                trace_log.log_signal(thread)
            with when(thread.launch.access.space == Space.CONST):
                trace_log.log_constant_read(thread.launch)

    def on_warp_exchange(self, warp: Warp) -> None:
        trace_log.log_exchange(warp)

    def start(self, machine: Machine) -> None:
        super().start(machine)
        self._warps = np.zeros(len(self._places) * machine.launch.warps_per_block, TracedWarp.dtype)
        self._spreads = np.zeros(machine.kernel.pc_count, Spread.dtype)
        self._log = log = Log.struct.from_address(machine.state_of(self))
        log.traced, log.warps, log.spreads = (x.ctypes.data for x in (self._traced, self._warps, self._spreads))
        log.block_count = len(machine.kernel.derived(real_instructions))
        self._blocks = np.zeros(len(self._warps) * log.block_count, BlockRound.dtype)
        log.blocks = self._blocks.ctypes.data
        log.room = room_for(len(self._warps))

    def finish(self, machine: Machine) -> None:
        super().finish(machine)
        kernel, warps_per_block = machine.kernel, machine.launch.warps_per_block
        reader = _Reader(kernel, self._log, len(self._warps))
        blocks, all_visits = kernel.derived(real_instructions), self.block_visits(kernel)
        path = reader.look_up(reader.visits["pc"], kernel.derived(block_numbers).__getitem__)
        visits = np.bincount(path, self._traced_weights[reader.visits["warp"] // warps_per_block], len(blocks))
        lengths, scales = np.array(list(map(len, blocks))), all_visits / np.maximum(visits, 1)
        scales *= visits @ lengths / (visits * scales @ lengths)
        own_lengths = np.bincount(reader.visits["warp"], lengths[path], len(self._warps))
        whole_lengths = self._warp_lengths / self._warp_weights.clip(1)
        traced_lengths = whole_lengths[np.repeat(self._traced > 0, warps_per_block)]
        traced_lengths[traced_lengths.argmax()] = whole_lengths.max()  # It stands for the longest of all that ran.
        locations = list(map(kernel.locate, range(kernel.pc_count)))
        spreads = [(locations[pc].instruction, self._spreads[pc]) for pc in np.flatnonzero(self._spreads["requests"])]
        requests, touches, storages = reader.requests()
        ran = {item for number in np.flatnonzero(all_visits) for item in blocks[number]}
        self.unknown_wait = spinning.unknown_wait(kernel, ran, self._target.shape.cooperative)
        self.trace = WarpTrace(
            basic_blocks=blocks,
            source_lines={item.instruction.line: self._target.names.line(item.site) for item in locations},
            warps_per_block=warps_per_block,
            paths=np.split(path, reader.starts[1:-1]),
            lanes=np.split(reader.visits["lanes"], reader.starts[1:-1]),
            requests=requests,
            touches=touches,
            signals=reader.signals(),
            array_bytes=[0, *(Storage.struct.from_address(address).size_bytes for address in storages)],
            spans=reader.spans(storages),
            shared_costs={
                item.site.ptx_line: functools.partial(_shared_cost, item.patterns)
                for item in self.traffic
                if item.patterns and item.place.extent.space == "shared"
            },
            l1_passes={
                item.site.ptx_line: _shared_cost(item.patterns, 0).passes
                for item in self.traffic
                if item.patterns and item.place.extent.space == "global"
            },
            distinct_values={
                item.line: spread["values"] / spread["requests"]
                for item, spread in spreads
                if spread["lowest"] or item.opcode.startswith("match.any")
            },
            constant_spans={item.line: range(x["lowest"], x["highest"] + 1) for item, x in spreads if x["lowest"]},
            extra_paths=self.extra_paths,
            product_flops=self.products,
            grid=self._target.shape.grid_dim,
            places=self._places,
            weights=self._traced_weights,
            work_scale=float(all_visits @ lengths / (visits @ lengths)),
            warp_scales=traced_lengths / own_lengths.clip(1),
            line_scales={item.line: scales[number] for number in np.flatnonzero(visits) for item in blocks[number]},
        )


class _Reader:
    """Sorts the log by warp, and finds the step of its warp's path that each entry belongs to."""

    def __init__(self, kernel: LinkedKernel, log: Any, warp_count: int) -> None:
        self._kernel, self._log, visits = kernel, log, items_of(log.visits, Visit)
        self._order = np.argsort(visits["warp"], kind="stable")
        self.visits = visits[self._order]
        self.starts = np.searchsorted(self.visits["warp"], np.arange(warp_count + 1))

    def look_up(self, pcs: Array, fact: Callable[[Instruction], int]) -> Array:
        table = np.zeros(self._kernel.pc_count, np.int32)
        for pc in np.flatnonzero(np.bincount(pcs)).tolist():
            table[pc] = fact(self._kernel.locate(pc).instruction)
        return table[pcs]

    def requests(self) -> tuple[Array, Array, list[int]]:
        """Also returns the touches, and the address of each array's `Storage`, but for local memory."""
        logged = items_of(self._log.requests, LoggedRequest)
        # Arrays are numbered in the order of their first use, and lines from their array's start, as on every run.
        used = np.insert(logged["storage"], 0, LOCAL)
        _, firsts, which = np.unique(used, return_index=True, return_inverse=True)
        firsts, arrays = np.sort(firsts), np.argsort(np.argsort(firsts))[which]
        storages = [Storage.struct.from_address(address) for address in used[firsts[1:]].tolist()]
        shifts = [0, *((number << 40) - (item.data >> LINE_SHIFT) for number, item in enumerate(storages, 1))]
        touches = items_of(self._log.touches, Touch)["line"].astype(np.int64)
        touches += np.repeat(np.array(shifts)[arrays[1:]] << 4, logged["count"])
        requests, modes = self._place(logged, REQUEST, logged["time"], self.visits["time"]), logged["mode"]
        for name in ("lanes", "addresses", "crowd", "width", "first", "count", "gap"):
            requests[name] = logged[name]
        requests["verb"] = np.select([modes & Mode.ATOMIC != 0, modes & Mode.WRITES != 0], [UPDATES, WRITES], READS)
        requests["array"] = arrays[1:]
        order = np.lexsort((logged["time"], logged["warp"]))
        moves_data = self.look_up(logged["pc"], lambda item: style_of(item, Space.GLOBAL) is not Style.BOOKKEEPING) != 0
        return requests[order[moves_data[order]]], touches, used[firsts[1:]].tolist()

    def spans(self, storages: list[int]) -> dict[tuple[int, bool], int]:
        table = self._log.ends
        entries = np.frombuffer(ctypes.string_at(table.entries, table.capacity * MapEntry.stride), MapEntry.dtype)
        ends = {(storage, key): value for storage, key, value in entries.tolist()}
        return {
            (array, is_write): (ends[storage, 2 * is_write + 1] + ends[storage, 2 * is_write] + 1) % (1 << 64)
            for array, storage in enumerate(storages, 1)
            for is_write in (False, True)
            if (storage, 2 * is_write) in ends
        }

    def signals(self) -> Array:
        logged = items_of(self._log.signals, Signal)
        signals = self._place(logged, SIGNAL, logged["visits"], self._order + 1)
        signals["address"], signals["is_wait"] = logged["address"], logged["mode"] & Mode.WRITES == 0
        # The lanes of a warp count as one. The last of them stands for all.
        is_last = np.append(signals[1:] != signals[:-1], True)[: len(signals)]
        signals = signals[is_last]
        return signals[np.sort(len(signals) - 1 - np.unique(signals[::-1], return_index=True)[1])]

    def _place(self, logged: Array, dtype: Any, times: Array, visit_times: Array) -> Array:
        """An entry's step is the last visit of its warp that came no later."""
        placed, span = np.zeros(len(logged), dtype), int(max(visit_times.max(), times.max(initial=0))) + 1
        keys = self.visits["warp"].astype(np.int64) * span + visit_times.astype(np.int64)
        wanted = logged["warp"].astype(np.int64) * span + times.astype(np.int64)
        placed["step"] = np.searchsorted(keys, wanted, "right") - 1 - self.starts[logged["warp"]]
        placed["warp"], placed["ptx_line"] = logged["warp"], self.look_up(logged["pc"], lambda item: item.line)
        return placed


def _shared_cost(patterns: Patterns, width: int) -> SharedCost:
    offsets, weights, banking, _ = patterns.widened(width)
    figures = (*banking.passes(offsets), costs.active(offsets) / costs.distinct(offsets))
    return SharedCost(*(float(figure @ weights) for figure in figures))
