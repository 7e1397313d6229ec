"""Runs only a sample of a long loop's passes, by advancing its induction variables past the others.

With a cap of 100, a loop of a million passes runs its first 100, and then one in every 9,999. What each of those does
counts 9,999 times. The results that the kernel computes are then wrong, and `loop_effects` says whether that matters.
Warps that meet at a barrier have the same passes left, and so skip the same ones.
"""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from nbgpu.dtypes import Array
from nbgpu.measure.profiling.basic_blocks import SKIP, is_real
from nbgpu.measure.profiling.counted_loops import CountedLoop, ExitTest, Sum, counted_loop
from nbgpu.measure.profiling.loop_effects import Dependences, Harm
from nbgpu.measure.profiling.spinning import spin_loops
from nbgpu.native import (
    S64,
    U8,
    U32,
    U64,
    Bool,
    Field,
    Indirect,
    Inline,
    Record,
    Variable,
    integer_type,
    maximum,
    minimum,
    select,
    when,
)
from nbgpu.ptx.analysis.control_flow import BasicBlock
from nbgpu.ptx.syntax import Instruction, Register, Vector
from nbgpu.simulator.analysis.linking import LinkedKernel
from nbgpu.simulator.analysis.routine import Routine
from nbgpu.simulator.codegen.emitter import Emitter
from nbgpu.simulator.codegen.table import emitted, native_type
from nbgpu.simulator.engine.machine import Machine
from nbgpu.simulator.engine.plugin import Plugin
from nbgpu.simulator.state.instrumentation import Step
from nbgpu.simulator.state.records import Thread
from nbgpu.sizes import WARP_SIZE

LEVELS = 8  # Of nested loops. Those further out run whole.
MOST_SPREAD = 128  # Passes, beyond the cap. Each may touch pages of its own, which must be copied first.
ENDLESS = 1 << 60  # In passes.
# A ring of mbarriers must be left at the same stage and phase. This suits rings of up to 6 stages, and of 8.
RING_PERIOD = 240


class RunningLoop(Record):
    key = Field(U32)  # One more than its pc. Zero once the warp has left it.
    passes = Field(U64)  # Before this one, without those skipped.
    skipped = Field(U64)  # Just before this one.
    weight = Field(U64)  # Of this pass, times that of the outer loops and of the block.


class WarpLoops(Record):
    weight = Field(U64)  # Of the basic block that the warp is in.
    skipped = Field(U64)  # The passes that an innermost loop has just skipped. They would have filled the caches.
    spin_pc = Field(U32)  # One more than where the spin loop starts that the warp is in. Zero if there is none.
    spins_again = Field(U32)  # How often it does so tells only of the simulator's schedule.
    is_traced = Field(U32)  # `trace_log` decides.

    @property
    def counted_weight(self) -> U64:
        return select(self.spins_again != 0, U64(0), self.weight)


class LoopSample(Record):
    warps = Indirect(WarpLoops)
    loops = Indirect(RunningLoop)  # For each resident warp: those of `Nests`.
    is_free = Indirect(U8)  # For each resident thread: see `fast_forward`.
    caps = Inline(U64, LEVELS)  # These two are by height.
    skipped_harms = Inline(U32, LEVELS)  # A bit for the `Harm` of each loop that has skipped.


class Skip(Instruction):
    """Stands at the start of a counted loop, and may skip some passes. Its results are the induction variables."""

    def __init__(self, blocks: list[BasicBlock], loop: CountedLoop) -> None:
        first, sums = blocks[0].instructions[0], [*loop.steps.values(), *(test.difference for test in loop.tests)]
        sources = [*loop.steps, *(term for terms in sums for term in terms if term)]
        super().__init__(SKIP, (Vector(tuple(loop.steps)), *sources), None, first.trace, first.line)
        self.blocks, self.loop = blocks, loop


class SampledLoop(NamedTuple):
    slot: int  # Of its `RunningLoop`. The slot before is that of the loop around it, or of its function.
    height: int  # How many levels of sampled loops are inside it, in the functions that it calls too.
    harm: Harm


class Nests:
    """The loops that may skip passes. A function with some has a slot for itself, and one for each level of them."""

    def __init__(self, kernel: LinkedKernel) -> None:
        self.loops: dict[Skip, SampledLoop] = {}
        self.innermost: dict[Instruction, SampledLoop] = {}
        self.first_slots, self.slot_count = {kernel.entry: 0}, 2
        skips = {item: own for own in kernel.routines.values() for item in own.instructions if isinstance(item, Skip)}
        if not skips:
            return
        graph = Dependences(kernel)
        harms = {
            skip: graph.harm_of_skipping(routine, skip.blocks, (register.name for register in skip.loop.steps))
            for skip, routine in skips.items()
        }
        safe = [skip for skip in skips if harms[skip] < Harm.LENGTH]

        @functools.cache
        def height(skip: Skip) -> int:
            callees = graph.callees(skip.blocks)
            inner = (item for item in safe if item.blocks[-1] in skip.blocks[:-1] or skips[item] in callees)
            return max((height(item) + 1 for item in inner), default=0)

        chosen = [skip for skip in safe if height(skip) < LEVELS]
        routines = dict.fromkeys([kernel.entry, *map(skips.__getitem__, chosen)])
        self.first_slots = {routine: number * (LEVELS + 2) for number, routine in enumerate(routines)}
        self.slot_count = len(routines) * (LEVELS + 2)
        for skip in chosen:  # Outer loops come first.
            outer = self.innermost.get(skip)
            slot = (outer.slot if outer else self.first_slots[skips[skip]]) + 1
            loop = self.loops[skip] = SampledLoop(slot, height(skip), harms[skip])
            self.innermost.update((item, loop) for block in skip.blocks for item in block.instructions)


class LoopSampler(Plugin):
    """Owns the weight of each resident warp."""

    state_bytes = LoopSample.stride

    def __init__(self, caps: Sequence[int] | None = None) -> None:
        """`caps` are by height: the innermost loops' comes first."""
        self._caps = caps or [ENDLESS] * LEVELS
        self.skipped_heights: list[int] = []
        self.is_doubtful = False  # What it skipped may have changed some branches.

    def rewrite(self, routine: Routine) -> None:
        for blocks in [block.loop for block in routine.blocks if block.loop]:
            if loop := counted_loop(blocks):
                blocks[0].instructions.insert(0, Skip(blocks, loop))

    def is_free(self, thread: Thread) -> Bool:
        return _state_of(thread).is_free[thread.number] != 0

    def start(self, machine: Machine) -> None:
        workspace = machine.workspace
        self._warps = np.zeros(len(workspace.warps), WarpLoops.dtype)
        self._loops = np.zeros(len(workspace.warps) * machine.kernel.derived(Nests).slot_count, RunningLoop.dtype)
        self._is_free = np.zeros(len(workspace.threads), np.uint8)
        self._state = state = LoopSample.struct.from_address(machine.state_of(self))
        state.warps, state.loops, state.is_free = (x.ctypes.data for x in (self._warps, self._loops, self._is_free))
        state.caps[:] = self._caps

    def finish(self, machine: Machine) -> None:
        self.skipped_heights = np.flatnonzero(self._state.skipped_harms).tolist()
        self.is_doubtful = max(self._state.skipped_harms) >= 1 << Harm.BRANCHES

    def weights_of(self, machine: Machine, threads: Array) -> Array:
        return self._warps["weight"][machine.warps_and_lanes(threads)[0]] * (self._is_free[threads] == 0)


def _state_of(thread: Thread) -> LoopSample:
    return LoopSample(LoopSampler.state_of(thread.launch))


def _running_loop(step: Step, slot: int) -> RunningLoop:
    return _state_of(step.thread).loops[step.thread.warp.number * step.kernel.derived(Nests).slot_count + slot]


def is_watched(thread: Thread) -> Bool:
    return ~LoopSampler.emitter().is_free(thread)


def running_warp(thread: Thread) -> U64:
    """Returns the number of the thread's warp, among all that run."""
    return thread.block.number * thread.launch.warps_per_block + thread.index // WARP_SIZE


def warp_loops(thread: Thread) -> WarpLoops:
    return _state_of(thread).warps[thread.warp.number]


def enter_basic_block(step: Step, block_weight: U64) -> U64:
    """Returns how many runnings this one stands for. A function's code has the weight of its call."""
    warp, nests = warp_loops(step.thread), step.kernel.derived(Nests)
    if step.routine is step.kernel.entry:
        _running_loop(step, 0).weight = block_weight
    if step.routine in nests.first_slots:
        loop = nests.innermost.get(step.instruction)
        slot = loop.slot if loop else nests.first_slots[step.routine]
        own, _running_loop(step, slot + 1).key = _running_loop(step, slot), 0
        warp.weight, warp.skipped = own.weight, own.skipped if loop and not loop.height else 0
    if not (spin := step.kernel.derived(spin_loops).get(step.instruction)):
        warp.spin_pc = warp.spins_again = 0
    elif step.instruction is next(filter(is_real, spin.instructions)):
        warp.spins_again, warp.spin_pc = U32(warp.spin_pc == step.pc + 1), step.pc + 1
    return warp.counted_weight


def pass_weight_to_callee(step: Step) -> None:
    first_slots = step.kernel.derived(Nests).first_slots
    for callee in filter(first_slots.__contains__, step.kernel.callees(step.instruction)):
        _running_loop(step, first_slots[callee]).weight = warp_loops(step.thread).weight


@emitted(re.escape(SKIP))
def _skip_passes(emitter: Emitter) -> None:
    """The warp's leader decides. The other lanes run after it, and skip as many passes if they have so many left."""
    skip, thread, state = emitter.instruction, emitter.thread, _state_of(emitter.thread)
    assert isinstance(skip, Skip)
    if not (loop := emitter.kernel.derived(Nests).loops.get(skip)):
        return
    has_ring = any(item.family == "mbarrier" for block in skip.blocks for item in block.instructions)
    period = RING_PERIOD if has_ring and not loop.height else 1  # It skips only multiples of this.
    values = {item: S64(emitter.read(item, _signed(item))) for item in skip.operands[1:] if isinstance(item, Register)}
    steps = {register: _total(step, values) for register, step in skip.loop.steps.items()}
    own, skipped = _running_loop(emitter.step, loop.slot), Variable(S64(0))
    cap = maximum(state.caps[loop.height], U64(period // 8))  # A ring runs up to a period in any case.
    with when(thread.is_leader):
        own.passes, own.key = select(own.key == emitter.pc + 1, own.passes + 1, 0), emitter.pc + 1
        own.skipped, own.weight = 0, _running_loop(emitter.step, loop.slot - 1).weight
    with when(own.passes >= cap, unlikely=True):
        left = functools.reduce(minimum, (_passes_left(test, values, steps) for test in skip.loop.tests))
        with when(thread.is_leader & (left != ENDLESS)):
            to_run = S64(cap + minimum(cap, U64(MOST_SPREAD)) - own.passes)
            wanted = maximum(left // maximum(to_run, S64(1)) - 1, S64(0))
            own.skipped = wanted - wanted % period
            own.weight *= own.skipped + 1
            state.skipped_harms[loop.height] |= U32(own.skipped != 0) << loop.harm
        skipped.value = minimum(S64(own.skipped), maximum(left - 1, S64(0)))
    for register, step in steps.items():
        kind = _signed(register)
        emitter.write(register, kind, native_type(kind)(values[register] + skipped.value * step))


def _passes_left(test: ExitTest, values: Mapping[Register, S64], steps: Mapping[Register, S64]) -> S64:
    """Returns how many passes come before the one in which the test's answer changes."""
    wrapped = integer_type(test.bits, is_signed=True)
    slope_terms = {term: factor for term, factor in test.difference.items() if term in steps}
    gap, slope = S64(wrapped(_total(test.difference, values))), S64(wrapped(_total(slope_terms, steps)))
    rises, speed = slope > 0, maximum(slope, -slope)
    distance = select(rises, int(test.comparison in ("le", "gt")) - gap, gap + int(test.comparison in ("lt", "ge")))
    if test.comparison in ("eq", "ne") and test.bits < 64:  # The two may meet only after wrapping around.
        distance = distance & (1 << test.bits) - 1
    return select((speed == 0) | (distance < 1 - speed), S64(ENDLESS), (distance + speed - 1) // maximum(speed, S64(1)))


def _total(terms: Sum, values: Mapping[Register, S64]) -> S64:
    return sum((values[term] * factor for term, factor in terms.items() if term), S64(terms.get(None, 0)))


def _signed(register: Register) -> str:
    return f"s{native_type(register.type).bits}"
