"""Puts the parts together: from a trace and the machine code to a time, and where it goes."""

import collections
import functools
import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from nbgpu.dtypes import Array
from nbgpu.info import Info
from nbgpu.measure.estimating import fetching, operations
from nbgpu.measure.estimating.constants import Constants
from nbgpu.measure.estimating.machine_code import MachineCode, MachineInstruction
from nbgpu.measure.estimating.multiprocessor import HardwareUnit, Pipe, Schedule, Workload, schedule
from nbgpu.measure.estimating.placement import GridPlacement, place
from nbgpu.measure.estimating.result import Estimate
from nbgpu.measure.estimating.trace import WarpTrace
from nbgpu.measure.estimating.workload import Streams, align, make_workload

Key = TypeVar("Key")
MOST_INSTRUCTIONS = 1 << 20  # That are scheduled one by one.
MOST_BLOCKS = 1 << 12
DRAM_MARGIN = 1.5  # For the lines that a cold L2 must write out first.
MUCH_LONGER = 1.1  # A block or a warp so much longer than the average is also run alone.
SATURATED = 0.7  # A resource that works for this part of the time is the bottleneck.
ISSUE, BLOCK_STARTS = "instruction issue", "the rate at which blocks start"
PIPE_NAMES = {
    Pipe.FP32: "float arithmetic",
    Pipe.MULTIPLY: "integer multiplication",
    Pipe.LOGIC: "integer arithmetic and logic",
    Pipe.FP16: "half arithmetic",
    Pipe.FP64: "double arithmetic",
    Pipe.SPECIAL: "special functions and conversions",
    Pipe.TENSOR: "tensor cores",
    Pipe.CONSTANT: "constant memory",
}
UNIT_NAMES = {
    HardwareUnit.L1: "shared memory and L1",
    HardwareUnit.PORT_OUT: "an SM's path to L2",
    HardwareUnit.ATOMIC: "atomics on one address",
    HardwareUnit.L2: "L2 bandwidth",
    HardwareUnit.DRAM: "DRAM bandwidth",
    HardwareUnit.PORT_IN: "an SM's path from L2",
    HardwareUnit.TENSOR: "tensor cores",
    HardwareUnit.BARRIER: "barriers and matches",
}
SHARED_BY_SMS = (UNIT_NAMES[HardwareUnit.DRAM], UNIT_NAMES[HardwareUnit.L2], UNIT_NAMES[HardwareUnit.ATOMIC])
_NAMES_BY_WAIT = {
    "global memory": (*operations.GLOBAL_ACCESSES, *operations.BULK_COPIES),
    "shared memory and shuffles": (*operations.SHARED_ACCESSES, *operations.LANE_EXCHANGES),
    "constant memory": ("LDC", *fetching.UNIFORM_READS),
    "barriers": ("BAR", "UCGABAR_WAIT", "MEMBAR"),
    "asynchronous copies and mbarriers": ("DEPBAR", "LDGDEPBAR", "SYNCS"),
    "tensor cores": ("WARPGROUP",),
}
WAITS = {name: wait for wait, names in _NAMES_BY_WAIT.items() for name in names}


@dataclass(frozen=True)
class Model:
    """One launch on one GPU. To ask what a change would gain, replace a field, or see `saving_ms`."""

    code: MachineCode
    streams: Streams
    trace: WarpTrace
    info: Info
    constants: Constants
    most_resident: int  # The blocks that an SM can hold.
    shared_bytes: int

    @staticmethod
    def of(
        code: MachineCode, trace: WarpTrace, info: Info, constants: Constants, resident: int, shared_bytes: int
    ) -> "Model":
        return Model(code, align(code, trace), trace, info, constants, resident, shared_bytes)

    def saving_ms(self, is_chosen: Callable[[MachineInstruction], bool], factor: float) -> float:
        """Returns what would be gained if some instructions asked only `factor` times as much of every unit."""
        table = self._workload.operations.copy()
        chosen = np.array([is_chosen(instruction) for instruction in self.code.instructions])[table["origin"]]
        cycles = table["unit_cycles"][chosen]
        constants, dram = self.constants, cycles[:, HardwareUnit.DRAM].copy()
        cycles *= factor
        # Wasted sectors that a cache served had cost DRAM nothing, so DRAM gains only what falls below its own traffic.
        left_bytes = cycles[:, [HardwareUnit.PORT_IN, HardwareUnit.PORT_OUT]] @ [
            constants.port_in_bytes,
            constants.port_out_bytes,
        ]
        cycles[:, HardwareUnit.DRAM] = np.minimum(
            dram, DRAM_MARGIN * self._placement.active_sms * left_bytes / constants.dram_bytes
        )
        table["unit_cycles"][chosen] = cycles
        table["latency"][chosen] *= factor > 0
        saved = self._schedule.cycles - self._run(self._workload._replace(operations=table)).cycles
        return max(saved, 0) * 1e-3 / self.constants.clock_mhz

    @functools.cached_property
    def _placement(self) -> GridPlacement:
        return place(self.trace, self.info, self.most_resident, self.shared_bytes)

    @functools.cached_property
    def _workload(self) -> Workload:
        return make_workload(self.code, self.streams, self.trace, self._placement, self.constants)

    @functools.cached_property
    def _runs_per_block(self) -> Array:
        """How often the average block runs each operation."""
        workload, weights = self._workload, self.trace.weights
        shares = np.repeat(weights / weights.sum(), np.diff(workload.stream_starts[:: workload.warps_per_block]))
        runs = np.bincount(workload.stream, shares, len(workload.operations))
        return runs * self.trace.work_scale * self._scales[workload.operations["origin"]]

    @functools.cached_property
    def _scales(self) -> Array:
        """Each instruction has the median `WarpTrace.line_scales` of its block, or else of the block before."""
        scales, known = np.ones(len(self.code.instructions)), self.trace.line_scales
        for block in self.code.blocks:
            lines = (self.code.instructions[index].ptx_line for index in block.instructions)
            own = [known[line] for line in lines if line in known]
            scales[block.instructions] = statistics.median_high(own) if own else scales[block.instructions.start - 1]
        return scales

    @functools.cached_property
    def _schedule(self) -> Schedule:
        return self._run(self._workload)

    @functools.cached_property
    def estimate(self) -> Estimate:
        constants, placement, run = self.constants, self._placement, self._schedule
        cycle_ms = 1e-3 / constants.clock_mhz
        launch_ms = (constants.launch_us + constants.drain_us * min(placement.blocks / self.info.sm_count, 1)) / 1000
        names = [ISSUE, BLOCK_STARTS, *PIPE_NAMES.values(), *UNIT_NAMES.values()]
        starting = placement.blocks * constants.block_start_cycles
        busy = np.array([run.issued, starting, *run.pipes[list(PIPE_NAMES)], *run.units[list(UNIT_NAMES)]])
        running_ms, instructions = float(run.cycles) * cycle_ms, self.code.instructions
        waited_ms = running_ms * run.waited / max(run.waited.sum(), 1)
        busy_ms, waiting_ms = _totals(names, busy * cycle_ms), _totals(map(_wait_for, instructions), waited_ms)
        line_ms = _totals((self.trace.source_lines.get(item.ptx_line) or 0 for item in instructions), waited_ms)
        line_ms.pop(0, None)
        bottleneck = _bottleneck(running_ms, launch_ms, busy_ms, waiting_ms, placement, self.info)
        return Estimate(
            launch_ms + running_ms, bottleneck, launch_ms, busy_ms, waiting_ms, line_ms, constants.is_calibrated
        )

    def _run(self, workload: Workload) -> Schedule:
        """Schedules the busiest SM."""
        placement, weights, count = self._placement, self.trace.weights, self._placement.blocks_per_sm
        lengths = np.diff(workload.stream_starts[:: workload.warps_per_block])
        mean_length = float(lengths @ weights / weights.sum()) * self.trace.work_scale

        def run(count: int) -> Schedule:
            blocks = placement.draw(weights, min(count, MOST_BLOCKS))
            length = float(lengths[blocks].sum())
            whole = schedule(workload, blocks, length, MOST_INSTRUCTIONS)
            return whole.plus(whole, count * mean_length / length - 1)

        tail = count % placement.resident
        # A last wave that is not full goes at its own pace, which a run that is cut short would miss.
        whole = run(count - tail).plus(run(tail)) if tail and count * mean_length > MOST_INSTRUCTIONS else run(count)
        # Such a run may also miss a late phase, such as atomics at the end, so the units get their whole work.
        units = count * self._runs_per_block @ workload.operations["unit_cycles"]
        busiest = whole.units.argmax()
        whole = self._rescaled(whole, units[busiest] / max(whole.units[busiest], 1))
        whole = whole._replace(cycles=max(whole.cycles, whole.issued, units.max()), units=units)
        # No grid ends before its longest block, nor that before its longest warp.
        alone = (self._longest(workload._replace(warps_per_block=size)) for size in {workload.warps_per_block, 1})
        return max([whole, *filter(None, alone)], key=lambda item: item.cycles)

    def _rescaled(self, run: Schedule, backlog_scale: float = 0) -> Schedule:
        """Gives each instruction the share of the time that it has in the whole launch."""
        waited = run.waited * self._scales
        running = (run.cycles - run.backlog) * waited.sum() / max(run.waited.sum(), 1)
        return run._replace(cycles=running + run.backlog * backlog_scale, waited=waited)

    def _longest(self, workload: Workload) -> Schedule | None:
        """Runs the longest block alone, if it is much longer than the average."""
        size, starts = workload.warps_per_block, workload.stream_starts
        weights = np.repeat(self.trace.weights, self.trace.warps_per_block // size)
        lengths = (np.diff(starts) * self.trace.warp_scales).reshape(-1, size).sum(axis=1) * (weights > 0)
        if lengths.max() <= MUCH_LONGER * np.average(lengths, weights=weights):
            return None
        longest = int(lengths.argmax())
        stream = workload.stream[starts[longest * size] : starts[(longest + 1) * size]]
        run = self._rescaled(
            schedule(workload._replace(slot_count=1), np.array([longest]), len(stream), MOST_INSTRUCTIONS)
        )
        return run.plus(run, lengths[longest] / self._scales[workload.operations["origin"][stream]].sum() - 1)


def _totals(keys: Iterable[Key], times: Array) -> dict[Key, float]:
    """Adds up the times that have the same key. The largest comes first."""
    totals = collections.defaultdict[Key, float](float)
    for key, time in zip(keys, times.tolist()):
        totals[key] += time
    return {key: time for key, time in sorted(totals.items(), key=lambda item: -item[1]) if time > 0}


def _wait_for(instruction: MachineInstruction) -> str:
    return WAITS.get(instruction.name, "tensor cores" if "MMA" in instruction.name else "arithmetic")


def _bottleneck(
    running_ms: float,
    launch_ms: float,
    busy_ms: dict[str, float],
    waiting_ms: dict[str, float],
    placement: GridPlacement,
    info: Info,
) -> str:
    if running_ms < launch_ms:
        return "launch overhead"
    busiest = next(iter(busy_ms))
    limit = busiest if busy_ms[busiest] >= SATURATED * running_ms else f"the latency of {next(iter(waiting_ms))}"
    is_small = placement.blocks < 0.75 * info.sm_count and limit not in SHARED_BY_SMS
    return limit + is_small * f", on only {placement.blocks} of the {info.sm_count} SMs"
