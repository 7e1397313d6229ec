"""`cp.async.bulk` and its kin: copies of whole runs of bytes, each started by one thread."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nbgpu import errors
from nbgpu.dtypes import Array
from nbgpu.native import U32, U64, Function, Items, count, jit
from nbgpu.ptx.syntax import Address, Operand
from nbgpu.ptx.tensor_maps import RULES, UNIT_BYTES
from nbgpu.simulator.addresses import in_block, rank_named
from nbgpu.simulator.codegen.form import Form, Run, numpy_type
from nbgpu.simulator.codegen.table import Unknown, address_operand, constant, flatten, helper, native_type
from nbgpu.simulator.engine.group import Group, MemoryOperation, locate_units
from nbgpu.simulator.instructions.async_copy import mbarrier
from nbgpu.simulator.instructions.async_copy.tracking import AsyncActivity, Task, queue
from nbgpu.simulator.instructions.memory.atomic import update_function
from nbgpu.simulator.memory.bulk import UPDATE
from nbgpu.simulator.reports import LaneFault
from nbgpu.simulator.state.access import Mode

SIGNALS = r"\.mbarrier::complete_tx::bytes"
HINT = r"(?:\.L2::cache_hint)?"
REDUCTION = r"\.(add|min|max|inc|dec|and|or|xor)"
TYPED_REDUCTION = rf"{REDUCTION}(?:\.noftz)?\.(b?f16|[busf]32|[busf]64)"
READS, WRITES = "bulk reads", "bulk writes"
REDUCING = Mode.WRITES | Mode.ATOMIC | Mode.STRONG | Mode.RELAXED
MOST_BYTES = 1 << 18  # No GPU has so much shared memory.
WAIT_AT_BARRIER = "Wait at its mbarrier first. Check that the wait names the same barrier, and the right phase."


class CopyWording(NamedTuple):
    """What reports call the operations of one family of copies."""

    load: AsyncActivity
    store_reading: AsyncActivity
    store_writing: AsyncActivity


def wording(load: str, store: str) -> CopyWording:
    first = "The thread that started it must first call `gpu::tma::commit()` and"
    return CopyWording(
        AsyncActivity(load, WAIT_AT_BARRIER, True),
        AsyncActivity(store, f"{first} `wait_read<0>()`, and any other thread must then wait for that one.", True),
        AsyncActivity(store, f"{first} `wait<0>()`; `wait_read` is not enough."),
    )


BULK = wording("a bulk copy", "a bulk copy")
REMOTE_STORE = AsyncActivity("an asynchronous store", WAIT_AT_BARRIER)


def refuse(is_bad: Array, kind: type[errors.LocatedError], text: Callable[[int], str]) -> None:
    """Ends the bad threads. `text` takes the first one's index, and returns a headline and, a line down, a cure."""
    if is_bad.any():
        headline, _, cure = text(int(np.argmax(is_bad))).partition("\n")
        raise LaneFault.plain(is_bad, kind, headline, cure)


def enforce(rule: str, is_good: Array, values: Array) -> None:
    kind, *lines = RULES[rule]
    refuse(~is_good, kind, lambda at: "\n".join(lines).format(values[at]))


class Delivery:
    """The destination of a copy: shared memory in each block that a multicast names, and the mbarrier to signal."""

    def __init__(self, form: Form, barrier: Operand, ranks: Operand | None = None, in_pairs: bool = False) -> None:
        self._barrier, self._in_pairs = barrier, in_pairs
        self._read_barrier = form.address_reader(address_operand(barrier), "shared" if form.opcode.spaces else "")
        self._read_ranks = form.reader(ranks, "u16", "picks the blocks of a copy") if ranks else None

    def send(
        self, task: Task, tiles: Array, mask: Array, sizes: Array, put: Callable[[Task, Array, Array], None]
    ) -> None:
        """`put` writes the units at some addresses, under a mask. `task` is the one that read them."""
        group = task.group
        barriers, size = self._read_barrier(group), group.machine.launch.cluster_size
        barrier_ranks, tile_ranks = (rank_named(item, group.slots % size, np.where) for item in (barriers, tiles[:, 0]))
        if self._read_ranks is None:
            text = "copies to one block but signals an mbarrier in another\nBoth must be in the block that receives it."
            refuse((barrier_ranks ^ tile_ranks) >> self._in_pairs != 0, errors.BadSync, lambda _: text)
            targets = [(tiles, barriers, np.ones(len(tiles), bool))]
        else:
            named = self._read_ranks(group).astype(np.int64)
            enforce("ranks", named >> size == 0, named)
            targets = []
            for rank in range(size):
                if (is_named := named >> rank & 1 == 1).any():
                    barrier_rank = rank & ~1 | barrier_ranks & 1 if self._in_pairs else rank
                    targets.append((in_block(tiles, rank), in_block(barriers, barrier_rank), is_named))
        for addresses, signalled, takes_part in targets:
            accesses = mbarrier.locate_barriers(group, self._barrier, mbarrier.SIGNALLING, signalled, takes_part)
            writing = Task(group, task.activity, after=task) if targets[1:] else task
            put(writing, addresses, mask & takes_part[:, None])
            mbarrier.signal_later(accesses, writing.tokens[takes_part], sizes[takes_part])


def start_store(group: Group, words: CopyWording) -> tuple[Task, Task]:
    """A store has read its source before it has written its destination, and threads may wait for either."""
    reading, writing = Task(group, words.store_reading), Task(group, words.store_writing)
    queue(group, READS).add(reading)
    queue(group, WRITES).add(writing)
    return reading, writing


@jit.once
def _updater(name: str, kind: str) -> jit.LoadedCode:
    element = native_type(kind.removesuffix(".ftz"))

    def update(values: U64, operands: U64, size_bytes: U32) -> None:
        for index in count(size_bytes // (element.bits // 8)):
            old = Items(element, values)
            old[index] = update_function(name, kind)(old[index], Items(element, operands)[index])

    return jit.build_functions(Function(UPDATE.name, UPDATE.parameters, None, update))


def reduce(
    task: Task,
    operation: MemoryOperation,
    name: str,
    kind: str,
    addresses: Array,
    data: Array,
    bad: Array | None,
    mask: Array,
    must_be_set: bool = True,
) -> None:
    """Each element is an atomic of its own, so reductions do not conflict with each other."""
    task.group.demand(None if bad is None else (bad.max(axis=2) * mask).max(axis=1), "goes into a reduction")
    accesses, operations = task.locate(operation, addresses, None if (is_whole := mask.all()) else mask)
    mode = Mode.ASYNC if must_be_set else Mode.ASYNC | Mode.TRUSTED
    accesses.update(_updater(name, kind).address_of(UPDATE.name), data if is_whole else data[mask], operations, mode)


def _writer(operand: Address, width: int, name: str, kind: str) -> Callable[..., None]:
    """Returns a function that takes a task, addresses, data, poison and a mask."""
    if not name:
        return lambda task, *rest: task.write(MemoryOperation(operand, Mode.WRITES, width, min(width, 4)), *rest)
    operation = MemoryOperation(operand, REDUCING, width, numpy_type(kind).itemsize)
    return lambda task, *rest: reduce(task, operation, name, kind, *rest)


def _steps(sizes: Array, unit: int) -> tuple[Array, Array]:
    """Returns the offset of each unit, and which threads have it."""
    enforce("size", sizes % unit == 0, sizes.view(np.int32))
    cure = "That is more than shared memory holds."
    refuse(sizes > MOST_BYTES, errors.OutOfBounds, lambda at: f"moves {sizes[at]} bytes in bulk\n{cure}")
    steps = np.arange(0, max(sizes.max(), 1), unit)
    return steps, steps < sizes[:, None]


@helper(rf"cp\.async\.bulk\.shared::\w+\.(global|shared)(?:::cta)?{SIGNALS}(\.multicast::cluster)?{HINT}()()")
@helper(rf"cp\.reduce\.async\.bulk\.shared::cluster\.(shared)::cta{SIGNALS}(){TYPED_REDUCTION}")
def copy_to_shared(form: Form, space: str, multicast: str, name: str, kind: str) -> Run:
    destination, source = (address_operand(operand) for operand in form.operands[:2])
    reading, write = MemoryOperation(source, Mode.READS, UNIT_BYTES, 4), _writer(destination, UNIT_BYTES, name, kind)
    read_destination, read_source = form.address_reader(destination, "shared"), form.address_reader(source, space)
    read_size = form.reader(form.operands[2], "u32", "sizes a copy")
    delivery = Delivery(form, form.operands[3], form.operands[4] if multicast else None)

    def run(group: Group) -> None:
        sizes, task = read_size(group), Task(group, BULK.load)
        steps, mask = _steps(sizes, UNIT_BYTES)
        data, bad = task.read(reading, read_source(group)[:, None] + steps, mask)
        tiles = read_destination(group)[:, None] + steps
        delivery.send(task, tiles, mask, sizes, lambda own, addresses, mask: write(own, addresses, data, bad, mask))

    return run


@helper(rf"cp\.async\.bulk\.global\.shared::cta\.bulk_group{HINT}()()")
@helper(rf"cp\.reduce\.async\.bulk\.global\.shared::cta\.bulk_group{HINT}{TYPED_REDUCTION}{HINT}")
def copy_to_global(form: Form, name: str, kind: str) -> Run:
    destination, source = (address_operand(operand) for operand in form.operands[:2])
    reading, write = MemoryOperation(source, Mode.READS, UNIT_BYTES, 4), _writer(destination, UNIT_BYTES, name, kind)
    read_destination, read_source = form.address_reader(destination, ""), form.address_reader(source, "shared")
    read_size = form.reader(form.operands[2], "u32", "sizes a copy")

    def run(group: Group) -> None:
        steps, mask = _steps(read_size(group), UNIT_BYTES)
        first, second = start_store(group, BULK)
        data, bad = first.read(reading, read_source(group)[:, None] + steps, mask)
        write(second, read_destination(group)[:, None] + steps, data, bad, mask)

    return run


@helper(r"cp\.async\.bulk\.commit_group")
def commit(form: Form) -> Run:
    def run(group: Group) -> None:
        for name in (READS, WRITES):
            queue(group, name).commit(group)

    return run


@helper(r"cp\.async\.bulk\.wait_group(\.read)?")
def wait(form: Form, only_reads: str) -> Run:
    allowed = constant(form.operands[0])

    def run(group: Group) -> None:
        for name in (READS,) if only_reads else (READS, WRITES):
            queue(group, name).wait(group, allowed)

    return run


@helper(rf"st\.async(?:\.weak|\.cluster)?(?:\.shared::cluster)?{SIGNALS}(?:\.v[24])?()\.([busf](?:32|64))")
@helper(rf"red\.async\.relaxed\.cluster(?:\.shared::cluster)?(?:{SIGNALS})?{REDUCTION}\.([bus](?:32|64))")
def store_remotely(form: Form, name: str, kind: str) -> Run:
    if len(form.operands) != 3:
        raise Unknown
    readers = [form.reader(item, kind, "is sent to another block") for item in flatten(form.operands[1:2])]
    destination, width = address_operand(form.operands[0]), len(readers) * numpy_type(kind).itemsize
    read_destination = form.address_reader(destination, form.opcode.space)
    write, delivery = _writer(destination, width, name, kind), Delivery(form, form.operands[2])

    def run(group: Group) -> None:
        data = np.stack([read(group) for read in readers], axis=-1).view(np.uint8)[:, None]
        delivery.send(
            Task(group, REMOTE_STORE),
            read_destination(group)[:, None],
            np.ones((group.count, 1), bool),
            np.full(group.count, width),
            lambda task, addresses, mask: write(task, addresses, data, None, mask),
        )

    return run


@helper(r"st\.bulk(?:\.weak)?(?:\.shared::cta)?")
def clear(form: Form) -> Run:
    operand = address_operand(form.operands[0])
    operation, read_start = MemoryOperation(operand, Mode.WRITES, 8, 4), form.address_reader(operand, form.opcode.space)
    read_size = form.reader(form.operands[1], "u32", "sizes a store")

    def run(group: Group) -> None:
        steps, mask = _steps(read_size(group), operation.width)
        accesses = locate_units(group, operation, read_start(group)[:, None] + steps, mask)
        accesses.write(np.zeros(accesses.count, np.uint64))

    return run
