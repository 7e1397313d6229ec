"""An arena, a growing array and a hash map. Each is empty when it is all zeros."""

from nbgpu.native.c_library import calloc, free, madvise, memmove
from nbgpu.native.control import Variable, count, loop, ret, when
from nbgpu.native.functions import function, inline, rare
from nbgpu.native.records import Field, Indirect, Inline, Record, load, store
from nbgpu.native.values import U8, U32, U64, maximum, minimum, select

ALIGNMENT = 64
LARGEST_ITEM_BYTES = 512
LARGEST_PIECE_BYTES, LARGEST_CHUNK_BYTES = 32 << 10, 8 << 20
FIRST_CAPACITY = 16
MIXER = 0x9E3779B97F4A7C15  # Multiplying by this spreads a key over the upper bits.
HUGE_BYTES, PAGE_BYTES, MADV_HUGEPAGE = 4 << 20, 4096, 14
SLOW_TO_CLEAR_BYTES, FRESH_BYTES = 1 << 20, 33 << 20  # Below the second, glibc's `calloc` clears old memory.


class Arena(Record):
    """Owns memory that is all freed together. When there is no more, the containers drop what they are given."""

    latest = Field(U64)  # Each allocation starts with the address of the one before.
    next = Field(U64)  # Small pieces are cut from a chunk.
    room = Field(U64)
    chunk_bytes = Field(U64)
    is_exhausted = Field(U32)
    discard = Inline(U8, LARGEST_ITEM_BYTES)


@function
def allocate(arena: Arena, size_bytes: U64) -> U64:
    """Returns zeros, or a null pointer."""
    with when(size_bytes > LARGEST_PIECE_BYTES):
        ret(_allocate_alone(arena, size_bytes))
    rounded = size_bytes + (ALIGNMENT - 1) & -ALIGNMENT
    with when(rounded >= arena.room):
        arena.chunk_bytes = minimum(maximum(arena.chunk_bytes * 4, LARGEST_PIECE_BYTES), LARGEST_CHUNK_BYTES)
        chunk = allocate_dense(arena, arena.chunk_bytes)
        with when(chunk == 0):
            ret(chunk)
        arena.next, arena.room = chunk, arena.chunk_bytes
    arena.next, arena.room = arena.next + rounded, arena.room - rounded
    return arena.next - rounded


@function
def _allocate_alone(arena: Arena, size_bytes: U64) -> U64:
    start = calloc(size_bytes + 2 * ALIGNMENT, 1)
    with when(start == 0):
        arena.is_exhausted = 1
        ret(U64(0))
    store(start, arena.latest)
    arena.latest = start
    return start + (ALIGNMENT + 8) & -ALIGNMENT


@function
def allocate_dense(arena: Arena, size_bytes: U64) -> U64:
    """The same, for memory that is likely to be touched from end to end: huge pages save most of its page faults."""
    start = _allocate_alone(arena, size_bytes)
    if madvise:
        with when((start != 0) & (size_bytes >= HUGE_BYTES)):
            madvise(start & -PAGE_BYTES, size_bytes, MADV_HUGEPAGE)
    return start


@function
def allocate_sparse(arena: Arena, size_bytes: U64) -> U64:
    """The same, for memory of which little is likely to be touched: fresh pages cost nothing until they are."""
    return allocate(arena, select(size_bytes > SLOW_TO_CLEAR_BYTES, maximum(size_bytes, FRESH_BYTES), size_bytes))


@function
def _allocate_table(arena: Arena, size_bytes: U64) -> U64:
    """For a container that has outgrown half as much."""
    with when(size_bytes > LARGEST_PIECE_BYTES):
        ret(allocate_dense(arena, size_bytes))
    return allocate(arena, size_bytes)


@function
def free_all(arena: Arena) -> None:
    with loop() as allocations:
        start = arena.latest
        allocations.leave_if(start == 0)
        arena.latest = load(U64, start)
        free(start)


class Vector(Record):
    """A growing array, in an arena."""

    data = Field(U64)
    length = Field(U64)
    capacity = Field(U64)


@inline
def push(arena: Arena, vector: Vector, item_bytes: U64) -> U64:
    """Returns the address of a new last item. The others may have moved."""
    with when(vector.length == vector.capacity, unlikely=True):
        _grow_vector(arena, vector, item_bytes)
        with when(vector.length == vector.capacity):
            ret(arena.discard.address)
    vector.length += 1
    return vector.data + (vector.length - 1) * item_bytes


@rare
def _grow_vector(arena: Arena, vector: Vector, item_bytes: U64) -> None:
    capacity = maximum(vector.capacity * 2, FIRST_CAPACITY)
    data = _allocate_table(arena, capacity * item_bytes)
    with when(data != 0):
        memmove(data, vector.data, vector.length * item_bytes)
        vector.data, vector.capacity = data, capacity


class MapEntry(Record):
    """Its key is two numbers, of which the first is never zero."""

    first = Field(U64)
    second = Field(U64)
    value = Field(U64)


class Map(Record):
    """A hash map with linear probing, in an arena."""

    entries = Indirect(MapEntry)
    length = Field(U64)
    capacity = Field(U64)


@function
def _probe(table: Map, first: U64, second: U64) -> MapEntry:
    """Returns the key's entry, or the free one where it belongs."""
    mixed = (first ^ second * 0xD6E8FEB86659FD93) * MIXER
    index = Variable(mixed ^ mixed >> 32)
    with loop() as probes:
        entry = table.entries[index.value & table.capacity - 1]
        probes.leave_if((entry.first == 0) | (entry.first == first) & (entry.second == second))
        index.value += 1
    return entry


@inline
def look_up(table: Map, first: U64, second: U64) -> U64:
    """Returns the key's value, or zero."""
    with when(table.length == 0):
        ret(U64(0))
    return _probe(table, first, second).value


@function
def entry_for(arena: Arena, table: Map, first: U64, second: U64) -> MapEntry:
    """Adds the key, with the value zero, if it is new. The entry may move at the next call."""
    with when(table.length * 2 >= table.capacity, unlikely=True):
        _grow_map(arena, table)
        with when(arena.is_exhausted != 0):
            ret(MapEntry(arena.discard.address))
    entry = _probe(table, first, second)
    table.length += U64(entry.first == 0)
    entry.first, entry.second = first, second
    return entry


@rare
def _grow_map(arena: Arena, table: Map) -> None:
    old, old_capacity = table.entries, table.capacity
    capacity = maximum(old_capacity * 2, FIRST_CAPACITY)
    entries = _allocate_table(arena, capacity * MapEntry.stride)
    with when(entries != 0):
        table.entries, table.capacity = entries, capacity
        for index in count(old_capacity):
            with when(old[index].first != 0):
                memmove(_probe(table, old[index].first, old[index].second), old[index], MapEntry.stride)
