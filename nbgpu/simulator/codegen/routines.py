"""Writes the native function of each of a kernel's routines."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from nbgpu.native import U32, U64, Function, integer_type, jit, when
from nbgpu.native.control import jump, switch
from nbgpu.native.functions import INLINE
from nbgpu.native.module import IrModule, new_label, place
from nbgpu.native.records import Exclusive
from nbgpu.ptx.analysis.control_flow import BasicBlock
from nbgpu.ptx.syntax import Instruction, Register
from nbgpu.simulator.analysis.linking import LinkedKernel
from nbgpu.simulator.analysis.registers import reads_argument
from nbgpu.simulator.analysis.routine import Routine
from nbgpu.simulator.codegen.emitter import Emitter, Tier
from nbgpu.simulator.codegen.lanes import scalar_runner, vector_runner
from nbgpu.simulator.codegen.operations import emit_operation
from nbgpu.simulator.codegen.table import (
    UNEXPECTED,
    Team,
    Unknown,
    emitted,
    find_operation,
    helper,
    missing_feature,
    native_type,
)
from nbgpu.simulator.engine.calls import clear_frame
from nbgpu.simulator.engine.scheduler import RESUME
from nbgpu.simulator.state.instrumentation import Instrumentation, instrumentation
from nbgpu.simulator.state.poison import PoisonCause, poison_from
from nbgpu.simulator.state.records import Block, Launch, State, Thread, Warp

Refusals = dict[Instruction, str]  # For each instruction that cannot be simulated: the feature that it needs.
ACCESSES = ("ld", "st", "atom", "red")


def symbol_of(number: int) -> str:
    return f"routine{number}"


def can_vectorize(plugins: Sequence[Instrumentation]) -> bool:
    """Without a check for races, nothing would show that the order of the lanes matters."""
    is_checked = any(plugin.finds_races for plugin in plugins) and not any(plugin.needs_lockstep for plugin in plugins)
    return is_checked and jit.has_masked_vectors()


def write_kernel(
    kernel: LinkedKernel, plugins: Sequence[Instrumentation], imports: Mapping[str, str], tier: Tier
) -> tuple[IrModule, Refusals]:
    """An unsupported instruction becomes a helper's, so that it is an error only if a thread reaches it."""
    module, refusals = IrModule(imports, plugins), Refusals()
    for number, routine in enumerate(kernel.routines.values()):
        hot_points, is_entry = dict[int, str](), routine is kernel.entry
        body = functools.partial(_write_routine, kernel, routine, refusals, hot_points, tier)
        resume = Function[Any](f"{symbol_of(number)}/thread", RESUME.parameters, None, body, INLINE * bool(tier))
        resume.define(module)
        name, is_vectorized = symbol_of(number), tier and is_entry and can_vectorize(plugins)
        run = scalar_runner(f"{name}/scalar" if is_vectorized else name, resume, is_entry=is_entry)
        (vector_runner(name, module, resume.name, hot_points, run) if is_vectorized else run).export(module)
    return module, refusals


def _write_routine(
    kernel: LinkedKernel,
    routine: Routine,
    refusals: Refusals,
    hot_points: dict[int, str],
    tier: Tier,
    thread: Thread,
    file: Exclusive,
    lane: U32,
    launch: Launch,
    block: Block,
    warp: Warp,
    first_index: U32,
) -> None:
    thread = thread.knowing(launch=launch, block=block, warp=warp, lane=lane, index=first_index + lane)
    emitter, dispatch = Emitter(kernel, routine, thread, file, tier), new_label()
    jump(dispatch)  # The `switch` can be written only once all the resume points are known.
    place(emitter.resume_points[0])
    _write_prologue(emitter)
    _write_blocks(emitter, refusals)
    place(dispatch)
    switch(emitter.warp.resume_points[emitter.lane], emitter.resume_points)
    emitter.finish()
    hot_points |= {point: emitter.resume_points[point] for point in emitter.hot_points}


def _write_blocks(emitter: Emitter, refusals: Refusals) -> None:
    routine = emitter.routine
    for block in routine.blocks:
        place(emitter.labels[block])
        emitter.block, emitter.index = block, routine.starts[block]
        if block.loop:
            _write_latch(emitter, block)
        else:
            _write_block(emitter, block, refusals)
        if block.successors:
            emitter.settle(routine.liveness.live_out[block])
            jump(emitter.labels[block.successors[-1]])


def _write_prologue(emitter: Emitter) -> None:
    routine = emitter.routine
    if routine is emitter.kernel.entry and routine.frame_bytes:
        clear_frame(emitter.thread, 0, routine.frame_bytes)
    for name, index in routine.maybe_unwritten.items():
        kind, poison = routine.types[name], poison_from(PoisonCause.UNWRITTEN_VARIABLE, U64(emitter.pc_of(index)))
        emitter.write(Register(name, kind), kind, integer_type(native_type(kind).bits)(0), poison)
    emitter.settle(routine.liveness.live_in[routine.blocks[0]])


def _write_block(emitter: Emitter, block: BasicBlock, refusals: Refusals) -> None:
    live = emitter.routine.liveness.through(block)
    for number, instruction in enumerate(block.instructions):
        emitter.instruction, emitter.index = instruction, emitter.routine.starts[block] + number
        emitter.live_before, emitter.live_after = live[number : number + 2]
        if emitter.is_lockstep and number == 0:
            with emitter.unless_free():
                emitter.converge()
        emitter.uncounted_steps += 1
        # An access comes later, with its address.
        if instruction.decoded.name not in ACCESSES or reads_argument(emitter.routine.function, instruction):
            for plugin in instrumentation():
                plugin.before_instruction(emitter.step, None)
        try:
            _write_instruction(emitter, instruction)
        except UNEXPECTED as error:
            refusals[instruction] = missing_feature(error, instruction.opcode)
            emitter.call_helper()


def _write_instruction(emitter: Emitter, instruction: Instruction) -> None:
    if found := emitted.find(instruction.opcode):
        found[0](emitter, *found[1])
    elif operation := find_operation(instruction.opcode):
        emit_operation(emitter, operation, instruction.opcode)
    elif found := helper.find(instruction.opcode):
        emitter.call_helper(found[2])
        for plugin in instrumentation():
            plugin.after_helper(emitter.step)
    else:
        raise Unknown(f"`{instruction.opcode}`")


def _write_latch(emitter: Emitter, latch: BasicBlock) -> None:
    """A loop that may be waiting for other threads must let them run. Any other yields only now and then."""
    loop, warp = emitter.routine.loops[latch], emitter.warp
    if loop.only_waits_for_clock:  # The clock runs ever faster, or a wait of a second would take an hour.
        with when(emitter.thread.is_leader):
            warp.idle_passes += 1
            warp.clock += warp.idle_passes
    emitter.uncounted_steps += 1
    steps = emitter.steps()
    in_loop = (instruction for block in latch.loop or () for instruction in block.instructions)
    is_in_step = any(plugin.keeps_block_in_step for plugin in instrumentation())
    if loop.polls:
        emitter.converge(State.SPINNING)
    elif is_in_step or loop.only_waits_for_clock or any(map(_keeps_lanes_in_step, in_loop)):
        emitter.converge(State.PREEMPTED)
    elif emitter.is_lockstep:
        with emitter.unless_free(or_if=steps >= emitter.launch.loop_budget):
            emitter.converge(State.PREEMPTED)
    else:
        is_rare = emitter.tier is not Tier.LONG_LOOPS
        with when(steps >= emitter.launch.loop_budget, unlikely=is_rare):
            emitter.converge(State.PREEMPTED, is_rare=is_rare)


def _keeps_lanes_in_step(instruction: Instruction) -> bool:
    """Lanes that went round such a loop on their own would overtake those that wait in it."""
    opcode = instruction.decoded
    is_own_helper = (found := helper.find(instruction.opcode)) is not None and found[2] is Team.THREAD
    return opcode.order == "volatile" or opcode.name in ("activemask", "call", "nanosleep") or is_own_helper
