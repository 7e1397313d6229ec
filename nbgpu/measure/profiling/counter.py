"""The plugin that counts. Each block's counts are multiplied by the number of blocks that it stands for."""

import collections
import ctypes
import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from nbgpu.dtypes import Array
from nbgpu.faults import Place, Site
from nbgpu.measure.profiling import basic_blocks, budget, costs, loop_sampling, work_queues
from nbgpu.measure.profiling.arithmetic import Work, tensor_work, work_of
from nbgpu.measure.profiling.basic_blocks import block_numbers, block_starts, is_real, real_instructions
from nbgpu.measure.profiling.fast_forward import FastForward
from nbgpu.measure.profiling.loop_sampling import LoopSampler
from nbgpu.measure.profiling.requests import Request, RequestPlugin, Requests, Style, banking_of, join_request, style_of
from nbgpu.measure.profiling.sampling import subsample
from nbgpu.measure.profiling.target import ProfileTarget
from nbgpu.native import (
    U32,
    U64,
    Embedded,
    Field,
    Indirect,
    Record,
    Variable,
    count,
    loop,
    maximum,
    select,
    when,
)
from nbgpu.native.c_library import memmove
from nbgpu.native.containers import Map, MapEntry, Vector, entry_for, push
from nbgpu.ptx.syntax import Instruction
from nbgpu.simulator.analysis.linking import LinkedKernel
from nbgpu.simulator.analysis.routine import Routine
from nbgpu.simulator.engine.machine import Machine, items_of
from nbgpu.simulator.state.access import AccessType, BoundedArray, Mode, Space, Storage
from nbgpu.simulator.state.instrumentation import Step
from nbgpu.simulator.state.records import Launch, Thread, Warp
from nbgpu.sizes import SECTOR_BYTES, WARP_SIZE

Tally = collections.Counter[str]
MOST_PATTERNS = 1 << 15  # That wait to be costed.
KEPT_PATTERNS = 128  # For each instruction.


class Visits(Record):
    """Of one pc."""

    warps = Field(U64)  # These four count only at the start of a basic block.
    threads = Field(U64)
    warps_run = Field(U64)  # These two are without their weights.
    threads_run = Field(U64)
    extra_paths = Field(U64)  # At a branch.


class CounterState(Record):
    requests = Embedded(Requests)
    weights = Indirect(U64)  # Of each block that runs.
    visits = Indirect(Visits)
    warp_lengths = Indirect(U64)  # The instructions of each warp that runs, with their weights.
    branch = Field(Visits)  # That the running group has taken, if any.
    tile_units = Field(U64)
    patterns = Embedded(Vector)  # Of requests.
    pattern_numbers = Embedded(Map)


class Patterns(NamedTuple):
    """Some of an instruction's requests."""

    offsets: Array
    weights: Array
    banking: costs.Banking
    array_offset: int  # For shared memory: where the first array that it touched starts.

    def widened(self, width: int, total_weight: float = 1) -> "Patterns":
        """The assembler may have joined the instruction with its neighbours into a wider one."""
        banking = self.banking._replace(width=max(width, self.banking.width))
        return self._replace(banking=banking, weights=self.weights * (total_weight / self.weights.sum()))


@dataclass
class Traffic:
    """One instruction's accesses to one space."""

    site: Site
    place: Place  # Of the first array that it touched.
    verb: str
    instruction: Instruction
    counts: Tally = field(default_factory=Tally)
    sectors: collections.Counter[tuple[int, int]] = field(default_factory=collections.Counter)  # By storage and size.
    patterns: Patterns | None = None  # None for a tile.


class Counter(RequestPlugin):
    state_bytes = CounterState.stride

    def __init__(
        self, target: ProfileTarget, weights: Array, loops: LoopSampler, timer: budget.CpuTimer, most_effort: float
    ) -> None:
        """`weights` has one for each block that runs. `loops` must be the launch's second plugin."""
        self.loops, self._timer, self._most_effort = loops, timer, most_effort
        self._target, self._weights = target, np.ascontiguousarray(weights, np.int64)
        self._traffic: dict[tuple[int, str, int], Traffic] = {}
        self._product_flops = collections.Counter[int]()  # By pc.
        self.lines: dict[int | None, Tally] = collections.defaultdict(Tally)
        self.units = Tally()  # The FLOPs of each kind.
        self.products: dict[int, tuple[str, float]] = {}  # What `on_matrix_product` heard, by line of the PTX.
        self.extra_paths = collections.defaultdict[int, float](float)  # For each running of a branch, by its line.
        self.effort = self.whole_effort = 0.0  # What the simulator has had to do; and would have, had no loop skipped.

    @property
    def traffic(self) -> list[Traffic]:
        return list(self._traffic.values())

    @property
    def footprint_bytes(self) -> int:
        """What would cross the bus if no array went over it more than once in each direction."""
        asked = collections.Counter[tuple[int, int, bool]]()
        for traffic in self._traffic.values():
            asked.update({(*array, traffic.verb == "reads"): sectors for array, sectors in traffic.sectors.items()})
        return sum(min(sectors * SECTOR_BYTES, size) for (_, size, _), sectors in asked.items())

    def rewrite(self, routine: Routine) -> None:
        work_queues.weigh_tickets(routine)

    def before_instruction(self, step: Step, address: U64 | None) -> None:
        thread, instruction = step.thread, step.instruction
        if instruction in step.kernel.derived(block_starts):
            with when(loop_sampling.is_watched(thread)), when(thread.is_leader):
                self.on_basic_block(step)
        if instruction.decoded.name in ("bra", "brx") and is_real(instruction):
            with when(loop_sampling.is_watched(thread)):
                state = CounterState(self.state_of(thread.launch))
                state.branch = state.visits[step.pc]
        if instruction.family == "call":
            loop_sampling.pass_weight_to_callee(step)

    def on_basic_block(self, step: Step) -> None:
        """A native hook, for the leader of the lanes that start the block together."""
        thread, state = step.thread, CounterState(self.state_of(step.thread.launch))
        weight = loop_sampling.enter_basic_block(step, state.weights[thread.block.number])
        visits, lanes = state.visits[step.pc], U64(thread.warp.active.population())
        visits.warps += weight
        visits.threads += weight * lanes
        visits.warps_run += 1
        visits.threads_run += maximum(lanes, U64(budget.LEAST_EFFORT))
        length = sum(map(is_real, step.kernel.derived(block_starts)[step.instruction]))
        state.warp_lengths[loop_sampling.running_warp(thread)] += weight * length

    def on_translation(self, launch: Launch, tlb_index: U64, region: BoundedArray) -> None:
        # While other threads are fast-forwarded, a watched one's reads must be seen.
        launch.tlb[tlb_index].end_quiet_reads()

    def on_group_end(self, warp: Warp, position: U32) -> None:
        state, left = CounterState(self.state_of(warp.block.launch)), Variable(warp.active)
        with when(state.branch != 0):
            with loop() as paths:
                left.value &= ~warp.positions.matching(warp.positions[left.value.trailing_zeros()])
                paths.leave_if(left.value == 0)
                state.branch.extra_paths += loop_sampling.warp_loops(warp.threads[0]).counted_weight
            state.branch = 0

    def on_traffic(self, thread: Thread) -> None:
        CounterState(self.state_of(thread.launch)).tile_units += U64(thread.launch.access.has(Mode.ASYNC))
        request, loops = join_request(thread), loop_sampling.warp_loops(thread)
        request.weight, request.skipped, request.is_traced = loops.counted_weight, loops.skipped, loops.is_traced

    def on_request(self, launch: Launch, request: Request) -> None:
        """Most requests repeat an earlier one's pattern. A hash of 128 bits tells them apart."""
        state, origin = (
            CounterState(self.state_of(launch)),
            U64(request.offsets[request.lanes.trailing_zeros()]) & -costs.ROW_BYTES,
        )
        first = Variable(U64(request.pc) << 32 | request.mode << 8 | request.space << 1 | request.continues)
        second = Variable(request.storage ^ U64(request.lanes) << 32)
        for lane in count(WARP_SIZE):
            offset = select((request.lanes >> lane).has(1), U64(request.offsets[lane]) - origin, 0)
            first.value = (first.value ^ first.value >> 29) * 0x9E3779B97F4A7C15 + offset
            second.value = (second.value ^ offset) * 0xD6E8FEB86659FD93 + first.value
        entry = entry_for(launch.arena, state.pattern_numbers, first.value | 1, second.value)
        with when(entry.value == 0):
            pattern = Request(push(launch.arena, state.patterns, Request.stride))
            memmove(pattern, request, Request.stride)
            pattern.weight = 0
            entry.value = state.patterns.length
        with when(launch.arena.is_exhausted == 0):
            Request(state.patterns.data).after(entry.value - 1).weight += request.weight

    def start(self, machine: Machine) -> None:
        self._state = CounterState.struct.from_address(machine.state_of(self))
        self._visits = np.zeros(machine.kernel.pc_count, Visits.dtype)
        self._warp_weights = np.repeat(self._weights, machine.launch.warps_per_block)
        self._warp_lengths = np.zeros(len(self._warp_weights), np.int64)
        self._state.visits, self._state.weights = self._visits.ctypes.data, self._weights.ctypes.data
        self._state.warp_lengths = self._warp_lengths.ctypes.data
        self._timer.start(machine)

    def inspect(self, machine: Machine) -> None:
        starts, efforts = machine.kernel.derived(_block_efforts)
        self.effort = float(self._visits["threads_run"][starts] @ efforts)
        self.effort += (
            budget.EFFORT_OF_A_UNIT * self._state.tile_units + budget.EFFORT_OF_A_HELPER * machine.helper_calls
        )
        self._timer.update(machine)
        is_late = self._timer.seconds > budget.WATCHING_SECONDS and self._most_effort < math.inf
        if is_late or self.effort > self._most_effort:
            raise budget.TooLong
        if self._state.patterns.length > MOST_PATTERNS:
            self._cost_patterns(machine)

    def on_matrix_product(self, machine: Machine, pc: int, threads: Array, kind: str, flops: int) -> None:
        self._product_flops[pc] += flops * int(self.loops.weights_of(machine, threads).sum())
        self.products[machine.kernel.locate(pc).instruction.line] = kind, flops

    def finish(self, machine: Machine) -> None:
        super().finish(machine)
        self._cost_patterns(machine)
        kernel, line_of = machine.kernel, self._target.names.line
        starts, efforts = kernel.derived(_block_efforts)
        weighted, run = (self._visits[name][starts] @ efforts for name in ("warps", "warps_run"))
        self.whole_effort = self.effort * weighted / max(run, 1) / self._weights.mean()
        scales, numbers = self._add_unwatched(kernel), kernel.derived(block_numbers)

        def scaled(count: int, instruction: Instruction) -> int:
            return round(count * scales[numbers[instruction]]) if isinstance(self.loops, FastForward) else count

        for pc in np.flatnonzero(self._visits["threads_run"] | self._visits["threads"]).tolist():
            self._count_block(kernel, pc)
        visits = self.block_visits(kernel)
        for pc in np.flatnonzero(self._visits["extra_paths"]).tolist():
            _, _, branch, site = kernel.locate(pc)
            paths = scaled(int(self._visits["extra_paths"][pc]), branch)
            self.lines[line_of(site)]["divergent_branches"] += paths
            self.extra_paths[branch.line] += paths / max(visits[numbers[branch]], 1)
        for pc, flops in self._product_flops.items():
            _, _, product, site = kernel.locate(pc)
            self._add_work(site, tensor_work(self.products[product.line][0], scaled(flops, product)))
        for traffic in self._traffic.values():
            for counts in (traffic.counts, traffic.sectors):
                for key, value in counts.items():
                    counts[key] = scaled(value, traffic.instruction)  # type: ignore[index]
            self.lines[line_of(traffic.site)].update(traffic.counts)

    def block_visits(self, kernel: LinkedKernel, name: str = "warps") -> Array:
        """Returns a field of `Visits` for each basic block."""
        starts, numbers = kernel.derived(basic_blocks.first_pcs)
        return np.bincount(numbers, self._visits[name][starts], len(kernel.derived(block_starts)))

    def _add_unwatched(self, kernel: LinkedKernel) -> Array:
        """Returns by how much that has raised the visits of warps to each basic block."""
        watched = self.block_visits(kernel)
        if isinstance(self.loops, FastForward):
            totals = self.loops.totals(self._warp_weights)
            self.effort += self.loops.effort
            self._warp_lengths[:] = self._warp_weights * (
                totals.warps @ list(map(len, kernel.derived(real_instructions)))
            )
            starts, numbers = kernel.derived(basic_blocks.first_pcs)
            shares = self._visits["warps"][starts] + 1e-6  # Of a function's calls. Some blocks were never watched.
            shares /= np.bincount(numbers, shares)[numbers]
            for name, visits in totals._asdict().items():
                self._visits[name][starts] = np.round((self._warp_weights @ visits)[numbers] * shares)
        return self.block_visits(kernel) / watched.clip(1)

    def _count_block(self, kernel: LinkedKernel, pc: int) -> None:
        (warps, threads, *_), (routine, first, start, _) = self._visits[pc].item(), kernel.locate(pc)
        offsets = kernel.offsets[routine]
        for index in range(first, first + len(kernel.derived(block_starts)[start])):
            _, _, instruction, site = kernel.locate(pc + offsets[index] - offsets[first])
            if not is_real(instruction):
                continue
            counts = self.lines[self._target.names.line(site)]
            counts["instructions"] += warps
            counts["thread_instructions"] += threads
            if instruction.family in ("bar", "barrier") and ".warp" not in instruction.opcode:
                counts["barriers"] += warps
            if work := work_of(instruction.opcode):
                self._add_work(site, Work(work.unit, work.flops * threads))

    def _add_work(self, site: Site, work: Work) -> None:
        flops = round(work.flops)
        self.units[work.unit] += flops
        self.lines[self._target.names.line(site)].update(flops=flops, tensor_flops=flops * ("tensor" in work.unit))

    def _cost_patterns(self, machine: Machine) -> None:
        patterns, numbers = items_of(self._state.patterns, Request), self._state.pattern_numbers
        alike = collections.defaultdict(list)
        for place, key in enumerate(patterns[["pc", "space", "mode", "storage"]].tolist()):
            alike[key].append(place)
        for places in alike.values():
            self._cost(machine, patterns[places])
        ctypes.memset(numbers.entries, 0, numbers.capacity * MapEntry.stride)
        self._state.patterns.length = numbers.length = 0

    def _cost(self, machine: Machine, requests: Array) -> None:
        """Takes requests that differ only in their offsets."""
        pc, space, mode, width, storage, start = requests[
            ["pc", "space", "mode", "width", "storage", "region_start"]
        ].item(0)
        routine, _, instruction, site = machine.kernel.locate(pc)
        style, verb = style_of(instruction, space), AccessType(Mode(mode), width, width).verb
        if style is Style.BOOKKEEPING:
            return
        if (pc, verb, space) not in self._traffic:
            self._traffic[pc, verb, space] = Traffic(site, machine.place(pc, verb, start), verb, instruction)
        if style is Style.TILE and space != Space.GLOBAL:
            return
        traffic = self._traffic[pc, verb, space]
        counts, offsets = traffic.counts, requests["offsets"]
        banking = banking_of(instruction, Mode(mode), width, self._target.info)
        counted = requests[requests["weight"] > 0]
        if style is Style.BY_LANE and len(counted) and not traffic.patterns:
            weights = subsample(counted["weight"], KEPT_PATTERNS)
            kept = counted[weights > 0]
            traffic.patterns = Patterns(kept["offsets"], weights[weights > 0], banking, int(kept["array_offset"][0]))

        def total(by_request: Array | int) -> int:
            return int((requests["weight"].astype(np.int64) * by_request).sum())

        if space == Space.GLOBAL:
            sectors, ideal = costs.sectors_and_ideal(offsets, width)
            counts["global_requests"] += total(requests["continues"] == 0 if style is Style.TILE else 1)
            counts["global_sectors"] += total(sectors)
            counts["ideal_sectors"] += total(sectors if style is Style.TILE else ideal)
            traffic.sectors[storage, Storage.struct.from_address(storage).size_bytes] += total(sectors)
        elif space == Space.SHARED:
            passes, conflicts = banking.passes(offsets)
            counts.update(shared_requests=total(1), shared_passes=total(passes), bank_conflicts=total(conflicts))
        # The assembler may yet move a small local array into registers.
        elif routine is not machine.kernel.entry or self._target.entry.resources.local_bytes:
            counts["local_sectors"] += total(costs.local_sectors(offsets, width))
        if verb == "updates" and style is Style.BY_LANE:
            counts["atomics"] += total(costs.active(offsets))
            if not (space == Space.SHARED and banking.shares):
                counts["atomic_collisions"] += total(costs.active(offsets) - costs.distinct(offsets))


def _block_efforts(kernel: LinkedKernel) -> tuple[Array, Array]:
    """Returns the first pc of each basic block, and what simulating the block takes for one thread."""
    (starts, numbers), blocks = kernel.derived(basic_blocks.first_pcs), kernel.derived(real_instructions)
    return np.array(starts), np.array([budget.effort_of(blocks[number]) for number in numbers], float)
