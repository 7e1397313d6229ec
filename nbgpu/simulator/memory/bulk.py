"""Runs many accesses of one instruction in a row, for a helper. Each is checked as a thread's own would be."""

import enum
from collections.abc import Iterator

from nbgpu.native import (
    U8,
    U32,
    U64,
    U128,
    Field,
    Function,
    Indirect,
    Items,
    Record,
    Variable,
    count,
    function,
    inline,
    load,
    loop,
    ret,
    select,
    store,
    when,
)
from nbgpu.simulator.memory.transfers import all_defined, copy_bytes, fetch, finish_update, observe, put
from nbgpu.simulator.memory.translation import find_region, is_outside, locate
from nbgpu.simulator.state.access import Mode, Space, TranslationStatus
from nbgpu.simulator.state.instrumentation import VectorRun, instrumentation
from nbgpu.simulator.state.poison import Use
from nbgpu.simulator.state.records import Block, Launch, Thread
from nbgpu.sizes import VECTOR_BYTES

# Takes the addresses of some elements, which it updates, and of their operands; and how many there are.
UPDATE: Function[None] = Function("update", [U64, U64, U32], None)


class Action(enum.IntEnum):
    """What to do with each access of a batch."""

    LOCATE = 0  # The others skip an access that fails.
    READ = 1
    WRITE = 2
    OBSERVE = 3  # Only tells the plugins.
    UPDATE = 4


class Batch(Record):
    """The accesses of one instruction. Each array has an item for each."""

    length = Field(U64)
    pc = Field(U32)
    action = Field(U32)
    type = Field(U64)
    threads = Indirect(U64)
    addresses = Indirect(U64)
    operations = Indirect(U64)  # Null unless they are asynchronous.
    outcomes = Indirect(U8)  # Null if these three are not wanted.
    spaces = Indirect(U8)
    offsets = Indirect(U64)
    data = Field(U64)
    poison = Indirect(U64)  # One for each element. It may be null.
    update = Field(U64)


def switch_to(block: Block) -> None:
    with when(block.launch.current_block != U64(block)):
        block.launch.current_block = block
        for plugin in instrumentation():
            plugin.on_block_switch(block)


@inline
def thread_in_its_block(launch: Launch, number: U64) -> Thread:
    thread = launch.thread(number)
    switch_to(thread.block)
    return thread


@function
def transfer_all(launch: Launch, batch: Batch) -> U32:
    """Returns whether any access failed, or read poison."""
    access, action, is_notable = launch.access, batch.action, Variable(U32(0))
    for start, stop, outcome in _runs(launch, batch):
        is_notable.value |= outcome
        with when(action == Action.LOCATE), when(batch.outcomes.address != 0):
            outcomes, spaces, offsets, addresses = batch.outcomes, batch.spaces, batch.offsets, batch.addresses
            space, distance = access.space, access.offset - access.address
            for index in count(stop, start=start):
                outcomes[index], spaces[index], offsets[index] = outcome, space, addresses[index] + distance
        with when((action != Action.LOCATE) & (outcome == TranslationStatus.DONE)):
            is_notable.value |= _transfer_run(launch, batch, start, stop)
    return is_notable.value


@function
def _transfer_run(launch: Launch, batch: Batch, start: U64, stop: U64) -> U32:
    access, index, has_poison = launch.access, Variable(start), Variable(U32(0))
    distance, writes = access.offset - access.address, batch.action == Action.WRITE
    are_vectors = (access.type.width == VECTOR_BYTES) & (access.type.is_whole != 0) & ~access.has(Mode.STRONG)
    are_vectors &= ~writes | (batch.poison.address == 0) & (launch.detects_livelock == 0)
    with when(are_vectors & (batch.action == Action.READ) & (access.storage.validity != 0)):
        validity, addresses = access.storage.validity + distance, batch.addresses
        for number in count(stop, start=start):
            has_poison.value |= U32(load(U128, validity + addresses[number]) != all_defined(U128))
    are_vectors, has_poison.value = are_vectors & (has_poison.value == 0), 0
    with loop() as accesses:
        with when(are_vectors & ~access.has(Mode.UNOBSERVED)):
            index.value = _transfer_vectors(launch, batch, index.value, stop)
        accesses.leave_if(index.value == stop)
        access.address = batch.addresses[index.value]
        access.offset = access.address + distance
        has_poison.value |= _transfer_one(launch, batch, index.value)
        index.value += 1
        accesses.leave_if(index.value == stop)
    return has_poison.value


@function
def _transfer_vectors(launch: Launch, batch: Batch, start: U64, stop: U64) -> U64:
    """Makes the accesses that plugins can pass in bulk, and returns the index of the next."""
    access, addresses, data = launch.access, batch.addresses, batch.data
    for plugin in sorted(instrumentation(), key=lambda plugin: plugin.finds_races):
        with when(stop == start):
            ret(start)
        stop = plugin.on_vectors(VectorRun(launch, batch.threads, addresses, batch.operations, start, stop))
    distance, validity = access.offset - access.address, access.storage.validity
    memory, values = access.storage.data + distance, Items(U128, data)
    with when(batch.action == Action.READ):
        for index in count(stop, start=start):
            values[index] = load(U128, memory + addresses[index])
    with when(batch.action == Action.WRITE):
        for index in count(stop, start=start):
            store(memory + addresses[index], values[index])
            with when(validity != 0):
                store(validity + distance + addresses[index], all_defined(U128))
    return stop


def _transfer_one(launch: Launch, batch: Batch, index: U64) -> U32:
    """Returns whether it read poison."""
    access, action, poison, thread = launch.access, batch.action, batch.poison, launch.thread(batch.threads[index])
    width, has_poison = access.type.width, Variable(U32(0))
    elements, data = U64(width // access.type.element_bytes), batch.data + index * width
    with when(batch.operations.address != 0):
        access.operation = batch.operations[index]
    with when(action == Action.READ):
        fetch(launch)
        copy_bytes(data, access.data.address, width)
        has_poison.value = access.is_poisoned
        with when((access.is_poisoned != 0) & (poison.address != 0)):
            for element in count(elements):
                poison[index * elements + element] = access.poison[element]
    with when(action == Action.WRITE):
        copy_bytes(access.data.address, data, width)
        access.is_poisoned = 0
        with when(poison.address != 0):
            for element in count(elements):
                access.poison[element] = poison[index * elements + element]
                access.is_poisoned |= U32(access.poison[element] != 0)
    with when(action == Action.UPDATE):
        fetch(launch)
        UPDATE.call_at(batch.update, access.data.address, data, width)
        finish_update(thread, True, Use.IS_UPDATED_BY_A_REDUCTION)
    with when((action != Action.UPDATE) & ~access.has(Mode.UNOBSERVED)):
        observe(thread)
    with when(action == Action.WRITE):
        put(thread)
    return has_poison.value


def _runs(launch: Launch, batch: Batch) -> Iterator[tuple[U64, U64, U32]]:
    """Yields the bounds of each run of one block's accesses to one array, with its first's `TranslationStatus`."""
    access, threads, addresses, length = launch.access, batch.threads, batch.addresses, batch.length
    stop = Variable(U64(0))
    with loop() as runs:
        runs.leave_if((start := stop.value) == length)
        thread, stop.value = thread_in_its_block(launch, threads[start]), start + 1
        outcome, width = locate(thread, addresses[start], batch.pc, batch.type), access.type.width
        with when((outcome == TranslationStatus.DONE) & (access.space <= Space.SHARED)):
            first_thread, origin, shift = thread.number - thread.index, access.region_start, U64(width.trailing_zeros())
            limit = select((access.storage.pages == 0) & ~origin.has(width - 1), access.region_end - origin >> shift, 0)
            with loop() as others:
                others.leave_if(stop.value == length)
                others.leave_if(threads[stop.value] - first_thread >= launch.threads_per_block)
                others.leave_if(is_outside(addresses[stop.value] - origin, shift, limit))
                stop.value += 1
        yield start, stop.value, outcome


@function
def describe_address(launch: Launch, number: U64, address: U64) -> U32:
    """Fills in the launch's `access` as far as the address goes, and returns whether an array is near it."""
    return U32(find_region(thread_in_its_block(launch, number), address))
