"""Barriers that live in shared memory, behind `cuda::barrier` and `cuda::pipeline`."""

import functools
from typing import NamedTuple

import numpy as np

from nbgpu import errors
from nbgpu.dtypes import Array
from nbgpu.ptx.syntax import Immediate
from nbgpu.simulator import poison, transfers
from nbgpu.simulator.addresses import SHARED_BASE
from nbgpu.simulator.forms import Form, Run
from nbgpu.simulator.groups import Group
from nbgpu.simulator.instructions.atomic import update_memory
from nbgpu.simulator.instructions.memory import MODIFIERS, Locator, address_operand, locator, read_modifiers
from nbgpu.simulator.memory import Access, Manner, assemble
from nbgpu.simulator.reports import LaneFault, PlainFault
from nbgpu.simulator.table import Operation, effect, operation
from nbgpu.simulator.turns import Turns
from nbgpu.simulator.types import uniform

BULK_UNIT = 16
FIELD_BITS = 20
FIELD = (1 << FIELD_BITS) - 1
STATE = np.dtype(np.int64)


class State(NamedTuple):
    """The 64 bits are opaque to kernels, so the layout is ours."""

    pending: Array
    expected: Array
    bytes_due: Array  # Modulo the field: bytes may land before they are announced.
    phase: Array

    @staticmethod
    def of(raw: Array) -> "State":
        return State(*(raw >> FIELD_BITS * index & FIELD for index in range(4)))

    def packed(self) -> Array:
        pending, expected, bytes_due, phase = self
        return (
            pending & FIELD
            | (expected & FIELD) << FIELD_BITS
            | (bytes_due & FIELD) << 2 * FIELD_BITS
            | (phase & 1) << 3 * FIELD_BITS
        )


def _advance(raw: Array, arrivals: Array, drops: Array, new_bytes: Array) -> Array:
    state = State.of(raw)
    pending, expected, bytes_due = state.pending - arrivals, state.expected - drops, state.bytes_due + new_bytes & FIELD
    is_complete = (pending == 0) & (bytes_due == 0)
    return State(np.where(is_complete, expected, pending), expected, bytes_due, state.phase + is_complete).packed()


def _apply(data: Array, cells: Array, *changes: Array) -> Array:
    turns = Turns(cells)
    totals = [np.add.reduceat(turns.sort(change), turns.starts) for change in changes]
    own = turns.cells[turns.starts]
    if (totals[0] > State.of(data[own]).pending).any():  # They span more than one phase.
        return turns.one_by_one(data, _advance, *changes)
    arrivals = turns.sort(changes[0])
    earlier = np.cumsum(arrivals) - arrivals
    found = data[turns.cells] - (earlier - earlier[turns.starts][turns.run])
    data[own] = _advance(data[own], *totals)
    return turns.unsort(found)


def barrier_locator(form: Form, index: int, text: str, verb: str, default_order: str) -> Locator:
    space, order, scope, _ = read_modifiers(text, default_order)
    manner = Manner(
        form.instruction, address_operand(form.operands[index]), verb, 8, 8, order, scope, is_seen=verb == "reads"
    )
    return locator(form, manner, space)


def _observe(form: Form, access: Access) -> None:
    launch = access.group.batch.launch
    if poisons := transfers.read_poison(access, 1):
        launch.origins.demand(
            access.group, form.instruction, poison.first_of(poisons), "is used as a barrier", access.lanes
        )
    for observer in launch.observers:
        observer.access(access)


def update_barriers(form: Form, group: Group, accesses: list[Access], changes: list[Array]) -> Array:
    found = []
    for access in accesses:
        _observe(form, access)
        found.append(update_memory(access, STATE, _apply, [change.astype(STATE) for change in changes]))
        for observer in group.batch.launch.observers:
            observer.atomic_done(access, None)
    return assemble(group.lanes, accesses, found)


@effect(rf"mbarrier\.init{MODIFIERS}\.b64")
def initialize(form: Form, text: str) -> Run:
    locate, read = (
        barrier_locator(form, 0, text, "writes", "weak"),
        form.demanding_reader(form.operands[1], "u32", "is a barrier's count"),
    )

    def run(group: Group) -> None:
        count, zero = read(group).astype(STATE), uniform(0, STATE)
        if (is_bad := (count < 1) | (count > FIELD)).any():
            headline, cure = "starts a barrier with a count out of range", f"It must be from 1 to {FIELD}."
            raise LaneFault(
                is_bad,
                form.instruction,
                functools.partial(PlainFault, kind=errors.BadSync, headline=headline, cure=cure),
            )
        value = State(count, count, zero, zero).packed().view(np.uint64)
        for access in locate(group):
            for observer in group.batch.launch.observers:
                observer.access(access, access.pick(value))
            transfers.write(access, access.pick(value))

    return run


@effect(rf"mbarrier\.inval{MODIFIERS}\.b64")
def invalidate(form: Form, text: str) -> Run:
    return lambda group: None


@effect(rf"mbarrier\.arrive(_drop)?(\.expect_tx)?(?:\.noComplete)?{MODIFIERS}\.b64")
def arrive(form: Form, drops: str, expects_bytes: str, text: str) -> Run:
    locate, write = barrier_locator(form, 1, text, "updates", "release"), form.writer(form.operands[0], "b64")
    read = form.demanding_reader(form.operands[2], "u32", "is counted at a barrier") if form.operands[2:] else None

    def run(group: Group) -> None:
        one, zero = uniform(1, STATE), uniform(0, STATE)
        amount = read(group) if read else one
        arrivals = one if expects_bytes else amount
        write(
            group,
            update_barriers(
                form, group, locate(group), [arrivals, arrivals if drops else zero, amount if expects_bytes else zero]
            ),
        )

    return run


@effect(rf"mbarrier\.(expect|complete)_tx{MODIFIERS}\.b64")
def count_bytes(form: Form, action: str, text: str) -> Run:
    locate, read = (
        barrier_locator(form, 0, text, "updates", "relaxed"),
        form.demanding_reader(form.operands[1], "s32", "is counted at a barrier"),
    )

    def run(group: Group) -> None:
        zero = uniform(0, STATE)
        update_barriers(form, group, locate(group), [zero, zero, read(group) if action == "expect" else -read(group)])

    return run


@effect(rf"mbarrier\.(?:test|try)_wait(\.parity)?{MODIFIERS}\.b64")
def wait(form: Form, by_parity: str, text: str) -> Run:
    locate, write = barrier_locator(form, 1, text, "reads", "acquire"), form.writer(form.operands[0], "pred")
    read = form.demanding_reader(form.operands[2], "s32" if by_parity else "s64", "says which phase to wait for")

    def run(group: Group) -> None:
        phase, accesses = read(group) if by_parity else State.of(read(group)).phase, locate(group)
        for access in accesses:
            _observe(form, access)
        current = State.of(assemble(group.lanes, accesses, [transfers.read(access) for access in accesses]).view(STATE))
        write(group, current.phase != phase & 1)

    return run


@operation(r"mbarrier\.pending_count\.b64")
def pending_count() -> Operation:
    return Operation(lambda raw: State.of(raw).pending.astype(np.uint32), ["u32"], ["s64"])


@effect(rf"cp\.async\.mbarrier\.arrive(\.noinc)?{MODIFIERS}\.b64")
def arrive_after_copies(form: Form, counts: str, text: str) -> Run:
    locate = barrier_locator(form, 0, text, "updates", "release")

    def run(group: Group) -> None:
        accesses, zero = locate(group), uniform(0, STATE)
        group.batch.copies.wait(group, None)
        update_barriers(form, group, accesses, [uniform(bool(counts), STATE), zero, zero])

    return run


@effect(r"fence\.proxy\.(?:async|alias)(?:\.global|\.shared::\w+)?|fence\.mbarrier_init\.release\.cluster")
def proxy_fence(form: Form) -> Run:
    return lambda group: None


@effect(r"cp\.async\.bulk\.shared::(?:cta|cluster)\.global\.mbarrier::complete_tx::bytes(?:\.L2::cache_hint)?")
def bulk_copy(form: Form) -> Run:
    """`cuda::memcpy_async` becomes this from sm_90 on. Each thread's copy runs as one lane for each 16 bytes."""
    destination, source = (address_operand(operand) for operand in form.operands[:2])
    writing = Manner(form.instruction, destination, "writes", BULK_UNIT, BULK_UNIT // 4)
    reading = Manner(form.instruction, source, "reads", BULK_UNIT, BULK_UNIT // 4)
    read_destination, read_source, read_size = (
        form.demanding_reader(operand or Immediate(0), kind, "goes into a copy")
        for operand, kind in ((destination.base, "u32"), (source.base, "s64"), (form.operands[2], "s32"))
    )
    locate_barrier = barrier_locator(form, 3, ".shared", "updates", "release")

    def run(group: Group) -> None:
        lanes, batch, zero = group.lanes, group.batch, uniform(0, STATE)
        sizes = read_size(group)
        counts = np.maximum(lanes.spread(sizes) // BULK_UNIT, 0)
        if not counts.any():
            return
        owners = np.repeat(np.arange(lanes.count), counts)
        steps = BULK_UNIT * (np.arange(len(owners)) - np.repeat(np.cumsum(counts) - counts, counts))
        units, barriers = Group(batch, group.frame, lanes.at(owners)[0], group.pc), locate_barrier(group)

        def resolve(manner: Manner, starts: Array, offset: int) -> list[Access]:
            try:
                return batch.memory.resolve(units, manner, (lanes.spread(starts)[owners] + steps)[None], offset)
            except LaneFault as fault:
                fault.mask = (np.bincount(owners, fault.mask[0], lanes.count) > 0).reshape(lanes.shape)
                raise

        sources = resolve(reading, read_source(group), source.offset)
        targets = resolve(writing, read_destination(group), destination.offset + SHARED_BASE)
        for access in sources:
            for observer in batch.launch.observers:
                observer.access(access)
        value = assemble(units.lanes, sources, [transfers.read(access) for access in sources])
        for access in targets:
            announce = functools.partial(
                update_barriers, form, group, barriers, [zero, zero, -sizes * (access is targets[-1])]
            )
            batch.copies.start_bulk(access, access.pick(value), None, announce)

    return run
