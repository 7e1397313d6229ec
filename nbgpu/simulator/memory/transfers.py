"""Reads and writes the bytes of the launch's `access`, and keeps track of which bytes hold a value."""

from collections.abc import Callable

from nbgpu.native import (
    U8,
    U32,
    U64,
    Bool,
    Integer,
    Items,
    Variable,
    count,
    function,
    inline,
    integer_type,
    load,
    maximum,
    minimum,
    otherwise,
    rare,
    ret,
    select,
    store,
    when,
)
from nbgpu.native.c_library import calloc, memmove, memset
from nbgpu.native.containers import allocate, entry_for, push
from nbgpu.simulator.memory.translation import locate, quiet_place
from nbgpu.simulator.state.access import (
    DEFINED,
    MOST_ELEMENTS,
    POISONED,
    Access,
    AccessType,
    Mode,
    Space,
    TlbEntry,
    TranslationStatus,
)
from nbgpu.simulator.state.events import EventKind
from nbgpu.simulator.state.instrumentation import instrumentation
from nbgpu.simulator.state.poison import (
    ALL_BYTES,
    COMPUTED,
    FIRST_ORIGIN,
    MOST_ORIGINS,
    OFFSET_SHIFT,
    ORIGIN_SHIFT,
    Origin,
    PoisonCause,
    poison_from,
)
from nbgpu.simulator.state.records import SIGNAL_TIMES, TLB_ENTRIES, Launch, Thread
from nbgpu.simulator.state.reporting import log_event, log_fault, log_poison_use

ORIGIN_BYTES = 4  # How many bytes of a storage share a word of `origins`.


def all_defined(kind: type[Integer]) -> Integer:
    return kind(int.from_bytes(bytes([DEFINED]) * (kind.bits // 8), "little"))


def _in_pieces(width: U8, action: Callable[[type[Integer], U64], None]) -> None:
    """Does something to each piece of an access, with the piece's type and offset."""
    with when(width == 4):
        action(U32, U64(0))
    with otherwise():
        with when(width >= 8):
            for size in (8, 16, 32):
                with when(width == size):
                    for offset in range(0, size, 8):
                        action(U64, U64(offset))
        with otherwise():
            for size in (1, 2):
                with when(width == size):
                    action(integer_type(8 * size), U64(0))


@inline
def copy_bytes(destination: U64, source: U64, width: U8) -> None:
    _in_pieces(width, lambda kind, offset: store(destination + offset, load(kind, source + offset)))


@inline
def is_unchanged(access: Access) -> Bool:
    """Says whether memory already holds the access's data."""
    is_same, host = Variable(Bool(True)), access.host_address()

    def compare(kind: type[Integer], offset: U64) -> None:
        is_same.value &= load(kind, host + offset) == load(kind, access.data.address + offset)

    _in_pieces(access.type.width, compare)
    return is_same.value


@inline
def fetch(launch: Launch) -> None:
    """Fills in the access's data, and its poison if it has any."""
    access = launch.access
    copy_bytes(access.data.address, access.host_address(), access.type.width)
    access.is_poisoned = 0
    validity, is_defined = access.storage.validity, Variable(Bool(True))

    def test(kind: type[Integer], offset: U64) -> None:
        is_defined.value &= load(kind, validity + access.offset + offset) == all_defined(kind)

    with when(validity != 0):
        _in_pieces(access.type.width, test)
        with when(~is_defined.value & ~access.has(Mode.TRUSTED), unlikely=True):
            _fetch_poison(launch)


@rare
def _fetch_poison(launch: Launch) -> None:
    access = launch.access
    storage, size = access.storage, U64(access.type.element_bytes)
    for element in count(U64(access.type.width) // size):
        first = access.offset + element * size
        flags, inherited = Variable(U64(0)), Variable(U64(0))
        for byte in count(size):
            state = load(U8, storage.validity + first + byte)
            with when((state != DEFINED) & (element * size + byte < access.type.stop)):
                flags.value |= select(size > 8, ALL_BYTES, U64(1) << byte)
                with when((state == POISONED) & (storage.origins != 0) & (inherited.value == 0)):
                    inherited.value = Items(U64, storage.origins)[(first + byte) // ORIGIN_BYTES]
        with when((flags.value != 0) & (inherited.value == 0)):
            address = maximum(access.address + element * size, access.region_start)
            inherited.value = _origin_number(launch) << ORIGIN_SHIFT | address - access.region_start << OFFSET_SHIFT
        access.poison[element] = inherited.value & ~ALL_BYTES | flags.value
        access.is_poisoned |= U32(flags.value != 0)


@function
def _origin_number(launch: Launch) -> U64:
    access = launch.access
    entry = entry_for(launch.arena, launch.origin_numbers, access.region_start, access.pc)
    with when((entry.value == 0) & (launch.origins.length < MOST_ORIGINS)):
        origin = Origin(push(launch.arena, launch.origins, Origin.stride))
        origin.pc, origin.start = access.pc, access.region_start
        entry.value = launch.origins.length + (FIRST_ORIGIN - 1)
    return maximum(entry.value, FIRST_ORIGIN)


@inline
def put(thread: Thread) -> None:
    """Writes the access's data, and its poison if it has any."""
    launch = thread.launch
    access = launch.access
    with when(access.has(Mode.STRONG) | (launch.detects_livelock != 0)):
        launch.changes += U64(~is_unchanged(access))
    for plugin in instrumentation():
        plugin.on_write(thread)
    copy_bytes(access.host_address(), access.data.address, access.type.width)
    with when(access.is_poisoned != 0, unlikely=True):
        _put_poison(thread)
        ret()
    validity = access.storage.validity
    with when(validity != 0):
        _in_pieces(access.type.width, lambda kind, offset: store(validity + access.offset + offset, all_defined(kind)))


@rare
def _put_poison(thread: Thread) -> None:
    launch = thread.launch
    access = launch.access
    storage, size = access.storage, U64(access.type.element_bytes)
    _make_room_for_poison(launch)
    with when((storage.validity == 0) | (storage.origins == 0)):
        launch.arena.is_exhausted = 1
        ret()
    for element in count(U64(access.type.width) // size):
        poison, first = access.poison[element], access.offset + element * size
        for byte in count(size):
            is_bad = (poison >> minimum(byte, 7)).has(1)
            store(storage.validity + first + byte, select(is_bad, U8(POISONED), DEFINED))
            with when(is_bad):
                Items(U64, storage.origins)[(first + byte) // ORIGIN_BYTES] = poison
        with when((access.space == Space.GLOBAL) & poison.has((U64(1) << minimum(size, 8)) - 1)):
            _log_stored_poison(thread, poison)


def _make_room_for_poison(launch: Launch) -> None:
    storage = launch.access.storage
    with when(storage.validity == 0):
        storage.validity = calloc(storage.size_bytes, 1)
        with when(storage.validity != 0):
            memset(storage.validity, DEFINED, storage.size_bytes)
        memset(launch.tlb.address, 0, TLB_ENTRIES * TlbEntry.stride)
    with when(storage.origins == 0):
        storage.origins = allocate(launch.arena, storage.size_bytes // ORIGIN_BYTES * 8)
        store(push(launch.arena, launch.poisoned_storages, 8), U64(storage))


def _log_stored_poison(thread: Thread, poison: U64) -> None:
    """Whether it is a fault depends on the array's type, which only Python knows. Each kind of case is logged once."""
    launch = thread.launch
    access = launch.access
    case = (poison & COMPUTED) << 1 | (1 << ORIGIN_SHIFT + 1) | access.pc
    entry = entry_for(launch.arena, launch.origin_numbers, access.region_start, case)
    with when((entry.value == 0) & (launch.fault_count == 0)):
        entry.value = 1
        log_event(thread, EventKind.POISON_STORED, access.pc, poison, access.address)


@function
def observe(thread: Thread) -> None:
    """Tells the plugins of the access. A thread that reads a signal has its clock moved past the signal's."""
    access = thread.launch.access
    with when(access.has(Mode.STRONG)):
        times, warp = thread.launch.signal_times, thread.warp
        index = (access.offset >> 2) + (access.region_start >> 40) * 37 & SIGNAL_TIMES - 1
        with when(~access.has(Mode.WRITES) | access.has(Mode.COMPARES)):
            warp.clock = maximum(warp.clock, times[index])
        with when(access.has(Mode.WRITES)):
            times[index] = maximum(times[index], warp.clock)
    for plugin in instrumentation():
        plugin.on_access(thread)


@function
def is_paged_out(thread: Thread, address: U64, kind: U64) -> Bool:
    """Says whether an address's page is missing. It leaves the address in the lane's value, for Python to fill."""
    thread.warp.values[thread.lane] = address
    return locate(thread, address, 0, kind) == TranslationStatus.PAGE_MISSING


@function
def read(thread: Thread, address: U64, pc: U32, kind: U64) -> Bool:
    """A thread's load, or the first half of its atomic. Like `write`, it returns False if the thread must end."""
    launch = thread.launch
    with when(locate(thread, address, pc, kind) != TranslationStatus.DONE, unlikely=True):
        ret(_read_if_waived(thread, address, pc))
    fetch(launch)
    with when(launch.access.is_poisoned == 0):
        _clear_poison(launch.access)
    with when(~launch.access.has(Mode.UNOBSERVED | Mode.ATOMIC)):
        observe(thread)
    return Bool(True)


@function
def read_plain(thread: Thread, address: U64, pc: U32, kind: U64) -> Bool:
    """The same for a weak load, but it may fill in only the access's data and poison."""
    access = thread.launch.access
    store(access.type, kind)
    with when((place := quiet_place(thread.launch, address, access.type.width)) == 0):
        ret(read(thread, address, pc, kind))
    copy_bytes(access.data.address, place, access.type.width)
    _clear_poison(access)
    return Bool(True)


def _clear_poison(access: Access) -> None:
    for element in range(MOST_ELEMENTS):
        access.poison[element] = 0


@rare
def _read_if_waived(thread: Thread, address: U64, pc: U32) -> Bool:
    """Under `// bounds: ok`, the bytes outside the array are poison. A vector may be partly inside."""
    launch = thread.launch
    access, waived = launch.access, launch.waived_loads
    width, size, flag = U64(access.type.width), U64(access.type.element_bytes), Variable(U8(0))
    with when(waived.address != 0):
        flag.value = waived[pc]
    with when((flag.value == 0) | address.has(width - 1)):
        log_fault(thread, EventKind.BAD_ACCESS, pc, address)
        ret(Bool(False))
    poison = Variable(U64(0))
    for back in count(width):  # From the last byte, since each read overwrites the first.
        byte, bad = width - 1 - back, Variable(poison_from(PoisonCause.OUTSIDE_ARRAY, U64(pc)))
        access.data[0] = 0
        with when(locate(thread, address + byte, pc, AccessType(Mode.READS, 1, 1).word) == TranslationStatus.DONE):
            fetch(launch)
            observe(thread)
            bad.value = select(access.is_poisoned != 0, access.poison[0], 0)
        access.data[byte] = access.data[0]
        with when(bad.value != 0):
            poison.value = bad.value & ~ALL_BYTES | poison.value & ALL_BYTES | U64(1) << minimum(byte % size, 7)
        with when(byte % size == 0):
            access.poison[byte // size], poison.value = poison.value, 0
    return Bool(True)


@function
def write(thread: Thread, address: U64, pc: U32, kind: U64) -> Bool:
    """The caller has filled in the data, `is_poisoned`, and if that is set the poison."""
    with when(locate(thread, address, pc, kind) != TranslationStatus.DONE, unlikely=True):
        log_fault(thread, EventKind.BAD_ACCESS, pc, address)
        ret(Bool(False))
    observe(thread)
    put(thread)
    return Bool(True)


@function
def finish_update(thread: Thread, has_written: Bool, use: U32) -> None:
    """The second half of an atomic, whose caller has replaced the data. With no `use`, the old value was not used."""
    access = thread.launch.access
    with when((access.is_poisoned != 0) & (use != 0) & (access.space == Space.GLOBAL), unlikely=True):
        for element in count(access.type.width // access.type.element_bytes):
            with when(access.poison[element] != 0):
                log_poison_use(thread, access.poison[element], access.pc, use)
    with when(~has_written):  # A compare-and-swap that fails is only a read.
        access.type.mode &= ~int(Mode.WRITES | Mode.RELEASES)
    observe(thread)
    with when(has_written):
        was_poisoned, access.is_poisoned = access.is_poisoned, 0
        with when((was_poisoned != 0) & (use != 0), unlikely=True):  # It stays as unwritten as it was.
            copy_bytes(access.host_address(), access.data.address, access.type.width)
        with otherwise():
            put(thread)


@function
def copy_local(thread: Thread, destination: U32, source: U32, size_bytes: U32) -> None:
    """Copies a call's argument or result from one place in the thread's stack to another."""
    stacks = thread.launch.stacks
    to, start = thread.stack_offset + destination, thread.stack_offset + source
    for bytes_ in (stacks.data, stacks.validity):
        with when((size_bytes == 4) | (size_bytes == 8)):
            copy_bytes(bytes_ + to, bytes_ + start, U8(size_bytes))
        with otherwise():
            memmove(bytes_ + to, bytes_ + start, size_bytes)
    with when(stacks.origins == 0):
        ret()
    origins = Items(U64, stacks.origins)
    for byte in count(size_bytes):
        with when(load(U8, stacks.validity + to + byte) == POISONED, unlikely=True):
            origins[(to + byte) // ORIGIN_BYTES] = origins[(start + byte) // ORIGIN_BYTES]
