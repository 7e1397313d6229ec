"""Barriers that live in shared memory, behind `cuda::barrier` and `cuda::pipeline`."""

from collections.abc import Callable
from typing import cast

import numpy as np

from nbgpu import errors
from nbgpu.dtypes import Array
from nbgpu.native import U32, U64
from nbgpu.ptx.syntax import Operand
from nbgpu.simulator.codegen.form import Form, Run
from nbgpu.simulator.codegen.table import Operation, address_operand, helper, operation
from nbgpu.simulator.engine.group import Accesses, Group, MemoryOperation
from nbgpu.simulator.instructions.async_copy.barrier_state import FIELD, STATE, BarrierState, advance
from nbgpu.simulator.instructions.async_copy.phases import Phases, cells_of
from nbgpu.simulator.instructions.async_copy.tracking import Tracker
from nbgpu.simulator.instructions.memory.modes import MODIFIERS, mode_of
from nbgpu.simulator.memory.async_copies import await_all_copies
from nbgpu.simulator.reports import LaneFault, SyncFault
from nbgpu.simulator.state.access import Mode

SIGNALLING = Mode.STRONG | Mode.WRITES | Mode.ATOMIC | Mode.MBARRIER


def locate_barriers(
    group: Group, operand: Operand, mode: Mode, addresses: Array, chosen: Array | slice = slice(None)
) -> Accesses:
    operation = MemoryOperation(address_operand(operand), mode, STATE.itemsize, STATE.itemsize)
    barriers = Accesses(group, operation, addresses[chosen], group.threads[chosen])
    barriers.require_shared(group)
    return barriers


def _locator(form: Form, index: int, default_order: str, extra: Mode = Mode.READS) -> Callable[[Group], Accesses]:
    operand, mode = address_operand(form.operands[index]), mode_of(form.opcode, default_order) | Mode.MBARRIER | extra
    read = form.address_reader(operand, form.opcode.space)
    return lambda group: locate_barriers(group, operand, mode, read(group))


def signal_later(barriers: Accesses, tokens: Array, sizes: Array | None = None) -> None:
    """When the operations with these tokens end, each thread's barrier counts so many bytes, or else one arrival."""
    barriers.demand_written("is used as a barrier")
    barriers.observe()
    barriers.group.machine.service(Phases).send(barriers, sizes, tokens)


def _update(barriers: Accesses, *changes: Array | int) -> Array:
    """`changes` are the arrivals, the drops and the bytes to expect. Returns what each thread found."""
    group, phases = barriers.group, barriers.group.machine.service(Phases)
    barriers.demand_written("is used as a barrier")
    cells, which = np.unique(cells_of(barriers), return_inverse=True)
    phases.before_update(cells)
    arrivals, counts = np.broadcast_to(changes[0], barriers.count).astype(np.int64), np.bincount(which)
    totals = [np.bincount(which, change).astype(np.int64) if np.ndim(change) else counts * change for change in changes]
    before = phases.cells[cells]
    state = BarrierState.of(before)
    # Nobody may arrive for a phase until someone has waited for the one before, so one instruction cannot span two.
    if (is_excess := (totals[0] > state.pending)[which]).any():
        at = which[place := int(np.argmax(is_excess))]
        if state.pending[at] == 0 and (cause := phases.explain_wait(int(cells[at]))):
            raise cause
        raise SyncFault(
            errors.BadSync,
            f"brings {totals[0][at]} arrivals to an mbarrier whose phase needs only {state.pending[at]}",
            [(group.name_of(place), "arrives at", group.site)],
            f"It was initialized for {state.expected[at]} in each phase. Raise that, or let fewer threads arrive.",
        )
    group.machine.service(Tracker).observe_arrivals(barriers)
    after = phases.cells[cells] = advance(before, *totals)
    group.machine.launch.changes += int((after != before).any())
    completed = cells[BarrierState.of(after).phase != state.phase]
    phases.after_update(barriers, completed, expects_bytes=bool(np.any(changes[2])))
    # Each thread finds the pending count as the threads before it at the same barrier have left it.
    order, earlier = np.argsort(which, kind="stable"), np.empty_like(arrivals)
    earlier[order] = np.cumsum(arrivals[order]) - arrivals[order]
    return before[which] - (earlier - (np.cumsum(totals[0]) - totals[0])[which])


@helper(rf"mbarrier\.init{MODIFIERS}\.b64")
def initialize(form: Form) -> Run:
    locate, read = _locator(form, 0, "weak"), form.reader(form.operands[1], "u32", "is a barrier's count")

    def run(group: Group) -> None:
        count = read(group).astype(STATE)
        if (is_bad := (count < 1) | (count > FIELD)).any():
            headline, cure = "starts a barrier with a count out of range", f"It must be from 1 to {FIELD}."
            raise LaneFault.plain(is_bad, errors.BadSync, headline, cure)
        barriers = locate(group)
        barriers.write(BarrierState(count, count, count * 0, count * 0).packed())
        group.machine.service(Phases).forget(set(cells_of(barriers).tolist()))

    return run


@helper(rf"mbarrier\.inval{MODIFIERS}\.b64")
def invalidate(form: Form) -> Run:
    locate = _locator(form, 0, "weak")
    return lambda group: group.machine.service(Phases).forget(set(cells_of(locate(group)).tolist()))


@helper(rf"mbarrier\.arrive(_drop)?(\.expect_tx)?(?:\.noComplete)?{MODIFIERS}\.b64")
def arrive(form: Form, drops: str, expects_bytes: str) -> Run:
    # Nothing can be reordered with an asynchronous operation that has ended, so even a relaxed arrival releases it.
    locate, write = _locator(form, 1, "release", Mode.PASSES_ON), form.table_writer(form.operands[:1], "b64")
    read = form.reader(form.operands[2], "u32", "is counted at a barrier") if form.operands[2:] else None

    def run(group: Group) -> None:
        amount = read(group) if read else 1
        arrivals = 1 if expects_bytes else amount
        write(group, _update(locate(group), arrivals, arrivals if drops else 0, amount if expects_bytes else 0), None)

    return run


@helper(rf"mbarrier\.(expect|complete)_tx{MODIFIERS}\.b64")
def count_bytes(form: Form, action: str) -> Run:
    locate, read = _locator(form, 0, "relaxed"), form.reader(form.operands[1], "s32", "is counted at a barrier")

    def run(group: Group) -> None:
        _update(locate(group), 0, 0, read(group) if action == "expect" else -read(group))

    return run


@helper(rf"mbarrier\.(?:test|try)_wait(\.parity)?{MODIFIERS}\.b64")
def wait(form: Form, by_parity: str) -> Run:
    locate, write = _locator(form, 1, "acquire", Mode.IS_USED), form.table_writer(form.operands[:1], "pred")
    read = form.reader(form.operands[2], "s32" if by_parity else "s64", "says which phase to wait for")

    def run(group: Group) -> None:
        phases, phase, barriers = group.machine.service(Phases), read(group), locate(group)
        barriers.demand_written("is used as a barrier")
        parity = (phase if by_parity else BarrierState.of(phase).phase) & 1
        has_ended = BarrierState.of(phases.cells[cells_of(barriers)]).phase != parity
        if not has_ended.all():
            phases.note_waiters(barriers, ~has_ended)
        if has_ended.any():  # A wait that fails orders nothing.
            (barriers if has_ended.all() else barriers.part(has_ended)).observe()
        write(group, has_ended, None)

    return run


@operation(r"mbarrier\.pending_count\.b64")
def pending_count() -> Operation:
    return Operation(lambda raw: U32(cast(U64, BarrierState.of(raw).pending)), ["u32"], ["b64"])


@helper(rf"cp\.async\.mbarrier\.arrive(\.noinc)?{MODIFIERS}\.b64")
def arrive_after_copies(form: Form, counts: str) -> Run:
    locate = _locator(form, 0, "release")

    def run(group: Group) -> None:
        barriers = locate(group)
        group.machine.call(await_all_copies, group.threads, group.count)
        _update(barriers, bool(counts), 0, 0)

    return run
