"""Runs only a sample of a long loop's passes, by advancing its induction variables past the others.

With a cap of 100, a loop of a million passes runs its first 100, and then one in every 9,999. What each of those does
counts 9,999 times. The results that the kernel computes are then wrong, but its addresses and branches seldom depend
on them. Warps that meet at a barrier have the same passes left, and so skip the same ones.
"""

import functools
from collections.abc import Mapping, Sequence

import numpy as np

from nbgpu.dtypes import Array
from nbgpu.measure.profiling.counted_loops import CountedLoop, ExitTest, Sum, counted_loop
from nbgpu.native import (
    S64,
    U32,
    U64,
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

LEVELS = 6  # Of nested loops. Those further in run whole.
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
    has_lost_locality = Field(U32)  # An innermost loop has just skipped the passes that would have filled the caches.
    loops = Inline(RunningLoop, LEVELS + 2)  # By depth. The first stands for the kernel itself.


class LoopSample(Record):
    warps = Indirect(WarpLoops)
    caps = Inline(U64, LEVELS)  # These two are by height.
    has_skipped = Inline(U32, LEVELS)


class Skip(Instruction):
    """Stands at the start of a counted loop, and may skip some passes. Its results are the induction variables."""

    def __init__(self, blocks: list[BasicBlock], loop: CountedLoop, depth: int, height: int) -> None:
        """`depth` is how many counted loops it is in, its own included, and `height` how many levels are inside it."""
        first, sums = blocks[0].instructions[0], [*loop.steps.values(), *(test.difference for test in loop.tests)]
        sources = [*loop.steps, *(term for terms in sums for term in terms if term)]
        super().__init__("nbgpu.skip", (Vector(tuple(loop.steps)), *sources), None, first.trace, first.line)
        self.blocks, self.loop, self.depth, self.height = blocks, loop, depth, height
        has_ring = any(item.family == "mbarrier" for block in blocks for item in block.instructions)
        self.period = RING_PERIOD if has_ring and not height else 1  # It skips only multiples of this.


class LoopSampler(Plugin):
    """Owns the weight of each resident warp. Loops in functions that were not inlined run whole."""

    state_bytes = LoopSample.stride

    def __init__(self, caps: Sequence[int] | None = None) -> None:
        """`caps` are by height: the innermost loops' comes first."""
        self._caps = caps or [ENDLESS] * LEVELS
        self.skipped_heights: list[int] = []

    def rewrite(self, routine: Routine) -> None:
        latches = [block for block in routine.blocks if block.loop and routine.function.is_kernel]
        loops = [(blocks, loop) for latch in latches if (blocks := latch.loop) and (loop := counted_loop(blocks))]
        heights: dict[BasicBlock, int] = {}  # By latch.
        for blocks, loop in loops:  # Inner loops come first.
            if (depth := sum(blocks[-1] in outer for outer, _ in loops)) > LEVELS:
                continue
            height = heights[blocks[-1]] = max((heights[block] + 1 for block in blocks if block in heights), default=0)
            blocks[0].instructions.insert(0, Skip(blocks, loop, depth, height))

    def start(self, machine: Machine) -> None:
        self._warps = np.zeros(len(machine.workspace.warps), WarpLoops.dtype)
        self._state = LoopSample.struct.from_address(machine.state_of(self))
        self._state.warps, self._state.caps[:] = self._warps.ctypes.data, self._caps

    def finish(self, machine: Machine) -> None:
        self.skipped_heights = np.flatnonzero(self._state.has_skipped).tolist()

    def weights_of(self, warps: Array) -> Array:
        return self._warps["weight"][warps]


def warp_loops(thread: Thread) -> WarpLoops:
    return LoopSample(LoopSampler.state_of(thread.launch)).warps[thread.warp.number]


def enter_basic_block(step: Step, block_weight: U64) -> U64:
    """Returns how many runnings this one stands for. A function's code has the weight of its call."""
    warp = warp_loops(step.thread)
    if step.routine is step.kernel.entry:
        skip = step.kernel.derived(_innermost_skips).get(step.instruction)
        depth = skip.depth if skip else 0
        warp.loops[0].weight, warp.loops[depth + 1].key = block_weight, 0
        warp.weight = warp.loops[depth].weight
        warp.has_lost_locality = U32(warp.loops[depth].skipped != 0) if skip and not skip.height else 0
    return warp.weight


def _innermost_skips(kernel: LinkedKernel) -> dict[Instruction, Skip]:
    skips = (item for item in kernel.entry.instructions if isinstance(item, Skip))  # Outer loops' come first.
    return {item: skip for skip in skips for block in skip.blocks for item in block.instructions}


@emitted(r"nbgpu\.skip")
def _skip_passes(emitter: Emitter) -> None:
    """The warp's leader decides. The other lanes run after it, and skip as many passes if they have so many left."""
    skip, thread, state = emitter.instruction, emitter.thread, LoopSample(LoopSampler.state_of(emitter.launch))
    assert isinstance(skip, Skip)
    values = {item: S64(emitter.read(item, _signed(item))) for item in skip.operands[1:] if isinstance(item, Register)}
    steps = {register: _total(step, values) for register, step in skip.loop.steps.items()}
    loops, skipped = warp_loops(thread).loops, Variable(S64(0))
    cap = maximum(state.caps[skip.height], U64(skip.period // 8))  # A ring runs up to a period in any case.
    own = loops[skip.depth]
    with when(thread.is_leader):
        own.passes, own.key = select(own.key == emitter.pc + 1, own.passes + 1, 0), emitter.pc + 1
        own.skipped, own.weight = 0, loops[skip.depth - 1].weight
    with when(own.passes >= cap, unlikely=True):
        left = functools.reduce(minimum, (_passes_left(test, values, steps) for test in skip.loop.tests))
        with when(thread.is_leader & (left != ENDLESS)):
            to_run = S64(cap + minimum(cap, U64(MOST_SPREAD)) - own.passes)
            wanted = maximum(left // maximum(to_run, S64(1)) - 1, S64(0))
            own.skipped = wanted - wanted % skip.period
            own.weight *= own.skipped + 1
            state.has_skipped[skip.height] |= U32(own.skipped != 0)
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
    return select((speed == 0) | (distance < 1 - speed), S64(ENDLESS), (distance + speed - 1) // maximum(speed, S64(1)))


def _total(terms: Sum, values: Mapping[Register, S64]) -> S64:
    return sum((values[term] * factor for term, factor in terms.items() if term), S64(terms.get(None, 0)))


def _signed(register: Register) -> str:
    return f"s{native_type(register.type).bits}"
