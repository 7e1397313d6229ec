"""Runs many accesses of one instruction in a row, for a helper. Each is checked as a thread's own would be."""

import enum
from collections.abc import Iterator

from nbgpu.native import (
    U8,
    U32,
    U64,
    Field,
    Function,
    Indirect,
    Record,
    Variable,
    count,
    function,
    inline,
    otherwise,
    ret,
    select,
    store,
    when,
)
from nbgpu.simulator.memory.transfers import copy_bytes, fetch, finish_update, observe, put
from nbgpu.simulator.memory.translation import find_region, is_outside, locate
from nbgpu.simulator.state.access import Mode, Space, TranslationStatus
from nbgpu.simulator.state.instrumentation import instrumentation
from nbgpu.simulator.state.poison import Use
from nbgpu.simulator.state.records import Block, Launch, Thread

# Takes the addresses of some elements, which it updates, and of their operands; and how many there are.
UPDATE: Function[None] = Function("update", [U64, U64, U32], None)


class Action(enum.IntEnum):
    """What to do with each access of a batch."""

    LOCATE = 0  # The others come only after this has found nothing wrong.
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
    outcomes = Indirect(U8)
    spaces = Indirect(U8)
    offsets = Indirect(U64)
    data = Field(U64)
    poison = Indirect(U64)  # One for each element. A write with none has a null pointer.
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
    access, is_notable = launch.access, Variable(U32(0))
    store(access.type, batch.type)
    width, elements = access.type.width, U64(access.type.width // access.type.element_bytes)
    with when(batch.action == Action.LOCATE):
        for index, _, outcome in _located(launch, batch):
            batch.outcomes[index], batch.spaces[index], batch.offsets[index] = outcome, access.space, access.offset
            is_notable.value |= outcome
        ret(is_notable.value)
    action = batch.action
    for index, thread, outcome in _located(launch, batch):
        data = batch.data + index * width
        with when(outcome == TranslationStatus.DONE):
            with when(batch.operations.address != 0):
                access.operation = batch.operations[index]
            with when(action == Action.READ):
                fetch(launch)
                copy_bytes(data, access.data.address, width)
                with when(access.is_poisoned != 0):
                    is_notable.value = 1
                    for element in count(elements):
                        batch.poison[index * elements + element] = access.poison[element]
            with when(action == Action.WRITE):
                copy_bytes(access.data.address, data, width)
                access.is_poisoned = 0
                with when(batch.poison.address != 0):
                    for element in count(elements):
                        access.poison[element] = batch.poison[index * elements + element]
                        access.is_poisoned |= U32(access.poison[element] != 0)
            with when(action == Action.UPDATE):
                fetch(launch)
                UPDATE.call_at(batch.update, access.data.address, data, width)
                finish_update(thread, True, Use.IS_UPDATED_BY_A_REDUCTION)
            with when((action != Action.UPDATE) & ~access.has(Mode.UNOBSERVED)):
                observe(thread)
            with when(action == Action.WRITE):
                put(thread)
    return is_notable.value


def _located(launch: Launch, batch: Batch) -> Iterator[tuple[U64, Thread, U32]]:
    """Starts each access in turn. Most lie in the same array of global or shared memory as the one before."""
    access, threads, addresses = launch.access, batch.threads, batch.addresses
    shift, block = U64(access.type.width.trailing_zeros()), Variable(Block(U64(0)))
    start, origin, limit = (Variable(U64(0)) for _ in range(3))  # Of that array: its address, offset and units.
    for index in count(batch.length):
        thread, address, outcome = launch.thread(threads[index]), addresses[index], Variable(U32(0))
        with when((thread.block == block.value) & ~is_outside(address - start.value, shift, limit.value)):
            access.address, access.offset = address, origin.value + (address - start.value)
        with otherwise():
            switch_to(thread.block)
            outcome.value, block.value = locate(thread, address, batch.pc, batch.type), thread.block
            start.value, limit.value = access.region_start, 0
            origin.value = access.offset - (address - start.value)
            with when((outcome.value == TranslationStatus.DONE) & (access.space <= Space.SHARED)):
                is_plain = (access.storage.pages == 0) & ~start.value.has(access.type.width - 1)
                limit.value = select(is_plain, access.region_end - start.value >> shift, 0)
        yield index, thread, outcome.value


@function
def describe_address(launch: Launch, number: U64, address: U64) -> U32:
    """Fills in the launch's `access` as far as the address goes, and returns whether an array is near it."""
    return U32(find_region(thread_in_its_block(launch, number), address))
