"""The plugin that counts. Each block's counts are multiplied by the number of blocks that it stands for."""

import collections
import ctypes
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from nbgpu.dtypes import Array
from nbgpu.faults import Place, Site
from nbgpu.measure.profiling import costs, loop_sampling, work_queues
from nbgpu.measure.profiling.arithmetic import Work, tensor_work, work_of
from nbgpu.measure.profiling.loop_sampling import LoopSampler, Skip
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
from nbgpu.simulator.state.access import AccessType, Mode, Space, Storage
from nbgpu.simulator.state.instrumentation import Step
from nbgpu.simulator.state.records import Launch, Thread, Warp
from nbgpu.sizes import SECTOR_BYTES, WARP_SIZE

Tally = collections.Counter[str]
# What simulating these takes, where one thread's plain instruction is 1.
EFFORTS = dict.fromkeys(("mma", "wmma", "wgmma", "ldmatrix"), 32) | dict.fromkeys(("ld", "st", "atom", "red", "cp"), 8)
EFFORT_OF_A_UNIT, EFFORT_OF_A_HELPER = 8, 1 << 14  # Of a tile; and of each call into Python.
LEAST_EFFORT = 4  # Of a warp's instruction, however few lanes run it.
MOST_PATTERNS = 1 << 15  # That wait to be costed.
KEPT_PATTERNS = 128  # For each instruction.


class TooLong(Exception):
    """Ends a run that has had all the effort that it may take."""


class Visits(Record):
    """Of one pc."""

    warps = Field(U64)  # These four count only at the start of a basic block.
    threads = Field(U64)
    warps_run = Field(U64)  # These two are without their weights.
    threads_run = Field(U64)
    extra_paths = Field(U64)  # At a branch.


class CounterState(Record):
    requests = Embedded(Requests)
    weights = Indirect(U64)  # Null if each is one.
    visits = Indirect(Visits)
    branch = Field(Visits)  # That the running group has taken, if any.
    tile_units = Field(U64)
    patterns = Embedded(Vector)  # Of requests.
    pattern_numbers = Embedded(Map)

    def weight_of(self, block_number: U64) -> U64:
        weight = Variable(U64(1))
        with when(self.weights.address != 0):
            weight.value = self.weights[block_number]
        return weight.value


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
    patterns: Patterns | None = None  # None for a tile.


class Counter(RequestPlugin):
    state_bytes = CounterState.stride

    def __init__(self, target: ProfileTarget, weights: Array | None, loops: LoopSampler, most_effort: float) -> None:
        """`weights` has one for each block that runs. `loops` must be the launch's second plugin."""
        self.loops, self._most_effort = loops, most_effort
        self._target, self._weights = target, None if weights is None else np.ascontiguousarray(weights, np.int64)
        self._traffic: dict[tuple[int, str, int], Traffic] = {}
        self._sectors: collections.Counter[tuple[int, bool, int]] = collections.Counter()  # By storage, and its size.
        self.lines: dict[int | None, Tally] = collections.defaultdict(Tally)
        self.units = Tally()  # The FLOPs of each kind.
        self.products: dict[int, tuple[str, float]] = {}  # What `on_matrix_product` heard, by line of the PTX.
        self.effort = self.whole_effort = 0.0  # What the simulator has had to do; and would have, had no loop skipped.

    @property
    def traffic(self) -> list[Traffic]:
        return list(self._traffic.values())

    @property
    def footprint_bytes(self) -> int:
        """What would cross the bus if no array went over it more than once in each direction."""
        return sum(min(sectors * SECTOR_BYTES, size) for (_, _, size), sectors in self._sectors.items())

    def rewrite(self, routine: Routine) -> None:
        work_queues.weigh_tickets(routine)

    def before_instruction(self, step: Step, address: U64 | None) -> None:
        thread, instruction = step.thread, step.instruction
        state = CounterState(self.state_of(thread.launch))
        if instruction in step.kernel.derived(block_starts):
            with when(thread.is_leader):
                visits = state.visits[step.pc]
                weight = loop_sampling.enter_basic_block(step, state.weight_of(thread.block.number))
                lanes = U64(thread.warp.active.population())
                visits.warps += weight
                visits.threads += weight * lanes
                visits.warps_run += 1
                visits.threads_run += maximum(lanes, U64(LEAST_EFFORT))
        if instruction.decoded.name in ("bra", "brx") and is_real(instruction):
            state.branch = state.visits[step.pc]

    def on_group_end(self, warp: Warp, position: U32) -> None:
        state, left = CounterState(self.state_of(warp.block.launch)), Variable(warp.active)
        with when(state.branch != 0):
            with loop() as paths:
                left.value &= ~warp.positions.matching(warp.positions[left.value.trailing_zeros()])
                paths.leave_if(left.value == 0)
                state.branch.extra_paths += loop_sampling.warp_loops(warp.threads[0]).weight
            state.branch = 0

    def on_traffic(self, thread: Thread) -> None:
        CounterState(self.state_of(thread.launch)).tile_units += U64(thread.launch.access.has(Mode.ASYNC))
        request, loops = join_request(thread), loop_sampling.warp_loops(thread)
        request.weight, request.has_lost_locality = loops.weight, loops.has_lost_locality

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
        self._state.visits = self._visits.ctypes.data
        self._state.weights = 0 if self._weights is None else self._weights.ctypes.data

    def inspect(self, machine: Machine) -> None:
        starts, efforts = machine.kernel.derived(_block_efforts)
        self.effort = float(self._visits["threads_run"][starts] @ efforts) + EFFORT_OF_A_UNIT * self._state.tile_units
        self.effort += EFFORT_OF_A_HELPER * machine.helper_calls
        if self.effort > self._most_effort:
            raise TooLong
        if self._state.patterns.length > MOST_PATTERNS:
            self._cost_patterns(machine)

    def on_matrix_product(self, machine: Machine, pc: int, threads: Array, kind: str, flops: int) -> None:
        weight = int(self.loops.weights_of(machine.warps_and_lanes(threads)[0]).sum())
        _, _, instruction, site = machine.kernel.locate(pc)
        self._add_work(site, tensor_work(kind, flops * weight))
        self.products[instruction.line] = kind, flops

    def finish(self, machine: Machine) -> None:
        super().finish(machine)
        self._cost_patterns(machine)
        kernel, line_of = machine.kernel, self._target.names.line
        starts, efforts = kernel.derived(_block_efforts)
        weighted, run = (self._visits[name][starts] @ efforts for name in ("warps", "warps_run"))
        self.whole_effort = self.effort * weighted / run / (1 if self._weights is None else self._weights.mean())
        for pc in np.flatnonzero(self._visits["threads_run"]).tolist():
            self._count_block(kernel, pc)
        for pc in np.flatnonzero(self._visits["extra_paths"]).tolist():
            self.lines[line_of(kernel.locate(pc).site)]["divergent_branches"] += int(self._visits["extra_paths"][pc])
        for traffic in self._traffic.values():
            self.lines[line_of(traffic.site)].update(traffic.counts)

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
            self._sectors[storage, verb == "reads", Storage.struct.from_address(storage).size_bytes] += total(sectors)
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


def block_starts(kernel: LinkedKernel) -> dict[Instruction, list[Instruction]]:
    """Returns each basic block's instructions, by the first. A `Skip` comes before its block."""
    blocks = (block.instructions for routine in kernel.routines.values() for block in routine.blocks)
    return {own[0]: own for block in blocks if (own := [item for item in block if not isinstance(item, Skip)])}


def _block_efforts(kernel: LinkedKernel) -> tuple[Array, Array]:
    """Returns the first pc of each basic block, and what simulating the block takes for one thread."""
    blocks, locations = kernel.derived(block_starts), map(kernel.locate, range(kernel.pc_count))
    efforts = {
        pc: sum(EFFORTS.get(item.family, 1) for item in blocks[location.instruction] if is_real(item))
        for pc, location in enumerate(locations)
        if location.instruction in blocks
    }
    return np.array(list(efforts)), np.array(list(efforts.values()), float)


def is_real(instruction: Instruction) -> bool:
    """The simulator adds a branch around each guarded instruction, and sampling adds instructions of its own."""
    return instruction.family != "nbgpu" and (instruction.family != "bra" or bool(instruction.operands))
