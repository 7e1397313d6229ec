"""Moves registers between the threads' frames and NumPy's arrays, for helpers."""

from collections.abc import Iterator

from nbgpu.native import U32, U64, Items, Variable, count, function, integer_type, load, store, when
from nbgpu.simulator.state.records import Launch


def _each_register(launch: Launch, threads: U64, length: U64, slots: U64, slot_count: U64) -> Iterator[tuple[U64, U64]]:
    """Yields each register's address, and its place in a table that has a row for each thread."""
    for row in count(length):
        registers = launch.thread(Items(U64, threads)[row]).registers
        for column in count(slot_count):
            yield registers + Items(U64, slots)[column] * 8, row * slot_count + column


@function
def gather(launch: Launch, threads: U64, length: U64, slots: U64, slot_count: U64, size: U32, table: U64) -> None:
    for kind in (integer_type(bits) for bits in (8, 16, 32, 64)):
        with when(size == kind.bits // 8):
            for register, place in _each_register(launch, threads, length, slots, slot_count):
                Items(kind, table)[place] = load(kind, register)


@function
def scatter(launch: Launch, threads: U64, length: U64, slots: U64, slot_count: U64, size: U32, table: U64) -> None:
    """With a size of zero, it clears the registers."""
    with when(size == 0):
        for register, _ in _each_register(launch, threads, length, slots, slot_count):
            store(register, U64(0))
    for kind in (integer_type(bits) for bits in (8, 16, 32, 64)):
        with when(size == kind.bits // 8):
            for register, place in _each_register(launch, threads, length, slots, slot_count):
                store(register, U64(Items(kind, table)[place]))


@function
def any_set(launch: Launch, threads: U64, length: U64, slots: U64, slot_count: U64) -> U64:
    found = Variable(U64(0))
    for register, _ in _each_register(launch, threads, length, slots, slot_count):
        found.value |= load(U64, register)
    return found.value
