"""Each thread's queue of `cp.async` copies. A copy reads its source at once, and writes only when it is waited for."""

from nbgpu.native import (
    U8,
    U32,
    U64,
    U128,
    Bool,
    Embedded,
    Field,
    Inline,
    Items,
    Record,
    Variable,
    count,
    function,
    inline,
    load,
    loop,
    otherwise,
    ret,
    store,
    when,
)
from nbgpu.native.c_library import memmove
from nbgpu.native.containers import Vector, allocate, push
from nbgpu.simulator.memory.bulk import thread_in_its_block
from nbgpu.simulator.memory.transfers import copy_bytes, fetch, observe, put
from nbgpu.simulator.memory.translation import locate, quiet_place
from nbgpu.simulator.state.access import Mode, TranslationStatus
from nbgpu.simulator.state.events import EventKind
from nbgpu.simulator.state.records import Launch, Thread
from nbgpu.simulator.state.reporting import log_fault

MOST_BYTES, MOST_WORDS = 16, 4
MOST_IN_FLIGHT = 4096  # For each thread. Then they all complete, so that an endless loop cannot exhaust memory.
ALL_GROUPS = -1  # As the number of groups that a wait leaves in flight: not even uncommitted copies stay.


class AsyncCopy(Record):
    """What one `cp.async` has read, and where it will go."""

    destination = Field(U64)
    type = Field(U64)
    pc = Field(U32)
    group = Field(U32)
    data = Inline(U8, MOST_BYTES)
    is_poisoned = Field(U32)
    poison = Inline(U64, MOST_WORDS)


class CopyQueue(Record):
    """One thread's copies in flight, oldest first."""

    block = Field(U64)  # Its number. The next block in the same slot drops what this one never waited for.
    commits = Field(U32)
    copies = Embedded(Vector)


@inline
def _queue_of(thread: Thread) -> CopyQueue:
    launch = thread.launch
    with when(launch.copy_queues == 0, unlikely=True):
        launch.copy_queues = allocate(launch.arena, U64(launch.capacity) * launch.threads_per_block * CopyQueue.stride)
        with when(launch.copy_queues == 0):
            ret(CopyQueue(0))
    queue = CopyQueue(launch.copy_queues).after(thread.number)
    with when(queue.block != thread.block.number):
        queue.block, queue.commits, queue.copies.length = thread.block.number, 0, 0
    return queue


@function
def start_copy(thread: Thread, pc: U32, destination: U64, writing: U64, source: U64, reading: U64) -> Bool:
    """Takes the words of two `AccessType`s, and fills with zeros what it does not read. False ends the thread."""
    launch, queue = thread.launch, _queue_of(thread)
    access, data = launch.access, Variable(U128(0))
    with when(queue == 0, unlikely=True):
        ret(Bool(False))
    with when(queue.copies.length == MOST_IN_FLIGHT, unlikely=True):
        await_copies(thread, ALL_GROUPS)
    copy = AsyncCopy(push(launch.arena, queue.copies, AsyncCopy.stride))
    copy.destination, copy.type, copy.pc, copy.group, copy.is_poisoned = destination, writing, pc, queue.commits, 0
    store(access.type, reading)
    with when(reading != 0):
        with when((place := quiet_place(launch, source, access.type.width)) != 0):
            copy_bytes(access.data.address, place, access.type.width)
        with otherwise():
            with when(locate(thread, source, pc, reading) != TranslationStatus.DONE, unlikely=True):
                log_fault(thread, EventKind.BAD_SOURCE, pc, source)
                ret(Bool(False))
            fetch(launch)
            observe(thread)
            with when(access.is_poisoned != 0, unlikely=True):
                copy.is_poisoned = 1
                memmove(copy.poison.address, access.poison.address, 8 * MOST_WORDS)
        data.value = load(U128, access.data.address) & ~U128(0) >> (MOST_BYTES - access.type.stop) * 8
    store(copy.data.address, data.value)
    with when(locate(thread, destination, pc, writing) != TranslationStatus.DONE, unlikely=True):
        log_fault(thread, EventKind.BAD_ACCESS, pc, destination)
        ret(Bool(False))
    access.type.mode |= Mode.STARTS_COPY
    observe(thread)
    return Bool(True)


@function
def commit_copies(thread: Thread) -> None:
    with when((queue := _queue_of(thread)) != 0):
        queue.commits += 1


@function
def await_copies(thread: Thread, groups_left: U32) -> None:
    launch, queue, done = thread.launch, _queue_of(thread), Variable(U64(0))
    with when(queue == 0, unlikely=True):
        ret()
    access, copies = launch.access, Items(AsyncCopy, queue.copies.data)
    with loop() as oldest_first:
        oldest_first.leave_if(done.value == queue.copies.length)
        copy = copies[done.value]
        oldest_first.leave_if(queue.commits - copy.group < groups_left + 1)
        done.value += 1
        locate(thread, copy.destination, copy.pc, copy.type)
        access.type.mode |= Mode.ENDS_COPY
        store(access.data.address, load(U128, copy.data.address))
        access.is_poisoned = copy.is_poisoned
        with when(copy.is_poisoned != 0, unlikely=True):
            memmove(access.poison.address, copy.poison.address, 8 * MOST_WORDS)
        observe(thread)
        put(thread)
    queue.copies.length -= done.value
    with when((done.value != 0) & (queue.copies.length != 0)):
        memmove(copies.address, copies[done.value], queue.copies.length * AsyncCopy.stride)


@function
def await_all_copies(launch: Launch, threads: U64, length: U64) -> None:
    for index in count(length):
        await_copies(thread_in_its_block(launch, Items(U64, threads)[index]), ALL_GROUPS)


EXPORTS = (start_copy, commit_copies, await_copies, await_all_copies)
