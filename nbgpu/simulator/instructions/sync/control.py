"""Branches, calls and endings."""

from nbgpu.native import U64, Bool, minimum, when
from nbgpu.native.control import jump, jump_if, switch
from nbgpu.native.module import new_label, place
from nbgpu.ptx.syntax import Operand, Symbol
from nbgpu.simulator.addresses import function_address
from nbgpu.simulator.analysis.routine import Call, Routine
from nbgpu.simulator.codegen.emitter import Emitter
from nbgpu.simulator.codegen.special import NANOSECONDS_PER_TICK
from nbgpu.simulator.codegen.table import Unknown, emitted
from nbgpu.simulator.engine import calls
from nbgpu.simulator.libc.calls import SYSTEM_CALLS
from nbgpu.simulator.memory.transfers import copy_local
from nbgpu.simulator.state.events import EventKind
from nbgpu.simulator.state.poison import Use
from nbgpu.simulator.state.records import State

LONGEST_SLEEP_NANOSECONDS = 1_000_000


@emitted(r"bra(?:\.uni)?")
def branch(emitter: Emitter) -> None:
    """Emits only the conditional jump. The jump to the block's last successor follows every block."""
    if guard := emitter.instruction.guard:
        is_taken = emitter.demand(guard, "pred", Use.DECIDES_A_BRANCH)
        emitter.settle(emitter.live_after)
        jump_if(is_taken, emitter.labels[emitter.block.successors[0]])


@emitted(r"brx\.idx(?:\.uni)?")
def branch_by_table(emitter: Emitter) -> None:
    index = emitter.demand(emitter.operands[0], "u32", Use.DECIDES_A_BRANCH)
    labels = [emitter.labels[successor] for successor in emitter.block.successors]
    emitter.fault_if(index >= len(labels), EventKind.BAD_JUMP)
    emitter.settle(emitter.live_after)
    switch(index, labels)


@emitted(r"call(?:\.uni)?")
def call(emitter: Emitter) -> None:
    parts, callees = Call.of(emitter.instruction), emitter.kernel.callees(emitter.instruction)
    arguments, results = _spans(emitter, parts.arguments), _spans(emitter, parts.results)
    if parts.name in SYSTEM_CALLS:
        emitter.call_helper()
    elif parts.name and not callees:
        raise Unknown(f"the function `{parts.name}`")
    elif parts.name:
        emitter.settle(emitter.live_after)
        _call(emitter, callees[0], arguments, results)
    else:
        address, end = emitter.demand(parts.callee, "u64", Use.PICKS_A_FUNCTION), new_label()
        emitter.settle(emitter.live_after)
        for callee in callees:
            with when(address == function_address(callee.function.name)):
                _call(emitter, callee, arguments, results)
                jump(end)
        emitter.fault_if(Bool(True), EventKind.BAD_POINTER_CALL)
        place(end)


def _spans(emitter: Emitter, operands: tuple[Operand, ...]) -> list[range]:
    if not all(isinstance(operand, Symbol) for operand in operands):
        raise Unknown("a call with its arguments in registers")
    return [emitter.routine.spans[operand.name] for operand in operands if isinstance(operand, Symbol)]


def _call(emitter: Emitter, callee: Routine, arguments: list[range], results: list[range]) -> None:
    kernel, thread, caller = emitter.kernel, emitter.thread, emitter.routine

    def copy(variables: list[str], spans: list[range], *, is_inward: bool) -> None:
        for own, theirs in zip(spans, (callee.spans[name] for name in variables)):
            ends = emitter.frame + own.start, emitter.frame + (caller.frame_bytes + theirs.start)
            copy_local(thread, *(ends[::-1] if is_inward else ends), min(len(own), len(theirs)))

    registers = calls.call_registers(thread) if caller is kernel.entry else thread.registers + 8 * caller.slots.size
    frame = emitter.frame + caller.frame_bytes
    fits = calls.push_frame(thread, registers, callee.slots.size, frame, callee.frame_bytes)
    if stack_bytes := kernel.recursion_bytes(callee):
        thread.recursion_bytes += stack_bytes
        fits &= emitter.launch.stack_limit >= thread.recursion_bytes
    emitter.fault_if(~fits, EventKind.STACK_OVERFLOW)
    copy([parameter.name for parameter in callee.function.parameters], arguments, is_inward=True)
    base, point = kernel.bases[callee] if callee in kernel.bases else emitter.pc + 1, emitter.new_resume_point()
    # The return counts as the last of the callee's pcs, and so comes before whatever follows the call.
    calls.enter(
        thread, list(kernel.routines.values()).index(callee), base, emitter.pc_of(emitter.index + 1) * 2 - 1, point
    )
    emitter.stop(State.READY)
    place(emitter.resume_points[point])
    if stack_bytes:
        thread.recursion_bytes -= stack_bytes
    copy([result.name for result in callee.function.results], results, is_inward=False)


@emitted(r"(ret|exit)(?:\.uni)?")
def leave(emitter: Emitter, name: str) -> None:
    emitter.settle(0)
    returns = name == "ret" and not emitter.routine.function.is_kernel
    if returns:
        calls.leave(emitter.thread)
    emitter.stop(State.READY if returns else State.EXITED)


@emitted(r"trap")
def trap(emitter: Emitter) -> None:
    emitter.settle(0)
    emitter.fault_if(Bool(True), EventKind.TRAP)


@emitted(r"nanosleep\.u32")
def sleep(emitter: Emitter) -> None:
    emitter.converge()
    nanoseconds = minimum(emitter.read(emitter.operands[0], "u32"), LONGEST_SLEEP_NANOSECONDS)
    with when(emitter.thread.is_leader):
        emitter.warp.clock += U64(nanoseconds // NANOSECONDS_PER_TICK)
