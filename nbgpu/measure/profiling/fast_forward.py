"""Runs the rest of a long loop or recursion without watching it, and only counts its basic blocks.

A warp is watched in `rounds`. Its lanes run through the closed blocks on their own, as quickly as the plain simulator,
so every value is right. What was watched of a block is then scaled up to the number of times that it ran.

When the time is up, each thread ends at its next closed block. Warps that got to their own end stand for those, if they
can. Otherwise the counts are only of what has run.
"""

import itertools
import re
from typing import NamedTuple

import numpy as np

from nbgpu.dtypes import Array
from nbgpu.measure.profiling import budget
from nbgpu.measure.profiling.basic_blocks import ENTER, block_numbers, real_instructions, split_at_calls
from nbgpu.measure.profiling.loop_sampling import LoopSample, LoopSampler, running_warp
from nbgpu.measure.profiling.rounds import BlockRound, Rounds, fewest_visits
from nbgpu.measure.profiling.spinning import spin_loops
from nbgpu.native import U32, U64, Bool, Embedded, Field, Indirect, Inline, Record, Variable, otherwise, when
from nbgpu.native.control import jump_if
from nbgpu.ptx.syntax import Instruction
from nbgpu.simulator.analysis.routine import Routine
from nbgpu.simulator.codegen.emitter import Emitter
from nbgpu.simulator.codegen.table import emitted
from nbgpu.simulator.engine.machine import Machine
from nbgpu.simulator.engine.plugin import plugins_of
from nbgpu.simulator.memory.translation import PagerCallback
from nbgpu.simulator.state.access import TranslationStatus
from nbgpu.simulator.state.instrumentation import InlineAccess
from nbgpu.simulator.state.records import State
from nbgpu.sizes import WARP_SIZE

MOST_BEYOND_PEERS = 1.5  # A warp that had got further than this is not like those that ended.


class OutOfTime(Exception):
    """Ends a launch whose plugins have finished early."""


class ExecutionCounts(Record):
    """Of one warp, to one basic block."""

    watched = Embedded(BlockRound)
    threads = Field(U64)  # That were watched.
    unwatched_threads = Field(U64)


class ForwardedWarp(Record):
    rounds = Embedded(Rounds)
    stopped_at = Field(U32)  # One more than the block's number, if the time ran out.
    is_watched = Field(U32)  # What the leader has decided for the lanes that run with it.
    unwatched_instructions = Inline(U64, WARP_SIZE)


class Forwarding(Record):
    sample = Embedded(LoopSample)
    warps = Indirect(ForwardedWarp)
    visits = Indirect(ExecutionCounts)
    round_effort = Field(U64)
    is_time_up = Field(U32)


class Totals(NamedTuple):
    """Each has a row for each warp that ran, and a column for each basic block."""

    warps: Array
    threads: Array


class Enter(Instruction):
    """Stands before a basic block, and decides whether the thread is watched in it."""

    def __init__(self, first: Instruction) -> None:
        super().__init__(ENTER, (), None, first.trace, first.line)
        self.first = first


class FastForward(LoopSampler):
    """Takes the place of a `LoopSampler`, and frees the unwatched threads. It owns every warp's counts."""

    shares_library_of, state_bytes, frees_threads = LoopSampler, Forwarding.stride, True

    def __init__(self, timer: budget.CpuTimer, is_watched: Array, round_effort: int) -> None:
        """`is_watched` has an item for each block that runs. The others are unwatched from the start."""
        super().__init__()
        self._timer, self._is_watched, self._round_effort = timer, is_watched, round_effort
        self.was_used = self.is_incomplete = False
        self.stand_ins = 0  # The warps that ended, if they stand for others.
        self.effort = 0.0

    def rewrite(self, routine: Routine) -> None:
        for block in routine.blocks:
            parts = split_at_calls(block.instructions)
            block.instructions = [item for part in parts for item in (Enter(part[0]), *part)]

    def on_inline_access(self, access: InlineAccess) -> None:
        jump_if(~self.is_free(access.step.thread), access.slow_path, unlikely=True)

    def start(self, machine: Machine) -> None:
        def fill_page(address: int) -> int:
            machine.heap.fill_pages(np.array([address]))
            machine.point_at_heap()  # The array may now be whole, and so quick to reach.
            return TranslationStatus.DONE

        super().start(machine)
        is_free = np.repeat(~self._is_watched, machine.launch.warps_per_block)
        numbers, blocks = machine.kernel.derived(block_numbers), machine.kernel.derived(real_instructions)
        self._lengths, self._efforts = (np.array(list(map(size, blocks))) for size in (len, budget.effort_of))
        self._spins = [numbers[item] for item in machine.kernel.derived(spin_loops) if item in numbers]
        self._forwarded = np.zeros(len(is_free), ForwardedWarp.dtype)
        self._visits = np.zeros((len(is_free), len(self._lengths)), ExecutionCounts.dtype)
        self._forwarded["rounds"]["current"][is_free] = self._visits["watched"]["round"][is_free] = 1
        self._forwarding = state = Forwarding.struct.from_address(machine.state_of(self))
        state.warps, state.visits = self._forwarded.ctypes.data, self._visits.ctypes.data
        state.round_effort = self._round_effort
        self._pager = PagerCallback(fill_page)
        machine.launch.pager = self._pager.address

    def inspect(self, machine: Machine) -> None:
        launch, seconds = machine.launch, self._timer.seconds
        self._pager.raise_failure()
        if not self._forwarding.is_time_up:
            self._forwarding.is_time_up = seconds > budget.FORWARDING_SECONDS and not launch.fault_count
        elif launch.fault_count or launch.blocks_done == launch.block_count or seconds > budget.LAST_SECONDS:
            self.on_abort(machine)

    def on_abort(self, machine: Machine) -> None:
        """A fault that comes once threads have been stopped is no fault of the kernel's."""
        if self._forwarding.is_time_up:
            launch = machine.launch
            self.is_incomplete = bool(launch.fault_count) or launch.blocks_done < launch.block_count
            for plugin in plugins_of(machine):
                plugin.finish(machine)
            raise OutOfTime

    def totals(self, weights: Array) -> Totals:
        """`weights` has one for each warp. Unwatched threads are taken to fill their warps as the watched ones did."""
        visits = self._visits
        warps, threads, unwatched = (
            counts.astype(float)
            for counts in (visits["watched"]["visits"], visits["threads"], visits["unwatched_threads"])
        )
        usual_lanes = (threads.sum(axis=0) + 1e-3 * WARP_SIZE) / (warps.sum(axis=0) + 1e-3)
        unwatched_warps = np.ceil(unwatched / np.where(warps, threads / warps.clip(1), usual_lanes))
        # Lanes may have dropped out since, but no warp runs less than its longest lane.
        missing = self._forwarded["unwatched_instructions"].max(axis=1) - unwatched_warps @ self._lengths
        share = (missing / ((unwatched - unwatched_warps) @ self._lengths).clip(1)).clip(0, 1)
        unwatched_warps += share[:, None] * (unwatched - unwatched_warps)
        totals = Totals(warps + unwatched_warps, threads + unwatched)
        for counts, number in itertools.product(totals, self._spins):  # It counts as often as the block before it.
            counts[:, number] = np.minimum(counts[:, number], counts[:, number - 1])
        self.effort = budget.FORWARDED_EFFORT * float(unwatched.sum(axis=0) @ self._efforts)
        self.was_used = self.is_incomplete or bool(unwatched.any() or self._forwarded["stopped_at"].any())
        if self._forwarded["stopped_at"].any() and not self.is_incomplete:
            self._complete(totals, weights)
        return totals

    def _complete(self, totals: Totals, weights: Array) -> None:
        """Gives each warp that was stopped the average of its peers: those that were fast-forwarded to their end."""
        stopped_at, was_forwarded = self._forwarded["stopped_at"].astype(int), self._visits["unwatched_threads"] > 0
        is_stopped, lengths = stopped_at > 0, totals.warps @ self._lengths
        is_peer = ~is_stopped & was_forwarded.any(axis=1) & (weights > 0)
        is_same_code = was_forwarded[is_peer][:, stopped_at[is_stopped] - 1].any(axis=0).all()
        if not is_same_code or lengths[is_stopped].max() > MOST_BEYOND_PEERS * lengths[is_peer].max():
            self.is_incomplete = True
            return
        self.stand_ins = int(is_peer.sum())
        for visits in totals:
            visits[is_stopped] = np.maximum(visits[is_stopped], np.average(visits[is_peer], 0, weights[is_peer]))


@emitted(re.escape(ENTER))
def _enter_block(emitter: Emitter) -> None:
    enter, thread, kernel = emitter.instruction, emitter.thread, emitter.kernel
    assert isinstance(enter, Enter)
    number, blocks = kernel.derived(block_numbers)[enter.first], kernel.derived(real_instructions)
    emitter.settle(emitter.live_before)
    is_watched = Variable(Bool(False))

    def records() -> tuple[Forwarding, ForwardedWarp, ExecutionCounts]:
        """No value outlives a suspension, so they are looked up again after one."""
        state, index = Forwarding(FastForward.state_of(emitter.launch)), running_warp(thread)
        return state, state.warps[index], state.visits[index * len(blocks) + number]

    _, warp, visits = records()
    with when(warp.rounds.is_open(visits.watched), unlikely=True):
        emitter.wait(State.READY)  # This position follows the block's start, so lanes that wait there run first.
        state, warp, visits = records()
        with when(thread.is_leader):
            fewest = kernel.derived(fewest_visits)[enter.first]
            warp.is_watched = U32(warp.rounds.admit(visits.watched, fewest, state.round_effort))
            with when(warp.is_watched != 0):
                visits.threads += thread.warp.active.population()
                warp.rounds.spent += max(budget.effort_of(blocks[number]), budget.LEAST_EFFORT)
        is_watched.value = warp.is_watched != 0
    state, warp, visits = records()
    with when(is_watched.value, unlikely=True):
        state.sample.is_free[thread.number] = 0
    with otherwise():
        with when(state.is_time_up != 0, unlikely=True):
            warp.stopped_at = number + 1
            emitter.end_unless(Bool(False))
        state.sample.is_free[thread.number], warp.rounds.has_gap = 1, 1
        visits.unwatched_threads += 1
        if enter.first not in kernel.derived(spin_loops):
            warp.unwatched_instructions[emitter.lane] += len(blocks[number])
