"""Moves registers between the threads' frames and NumPy's arrays, for helpers."""

import ctypes
from collections.abc import Iterator, Sequence

import numpy as np

from nbgpu.native import U64, Field, Indirect, Items, Record, Variable, count, function, integer_type, load, store, when
from nbgpu.native.values import Integer
from nbgpu.simulator.state.records import Launch, Thread


class Columns(Record):
    """The slots that a table's columns stand for, and the slots of their poisons."""

    length = Field(U64)
    poison_count = Field(U64)
    slots = Indirect(U64)  # The values' and then the poisons'.


class ColumnList:
    """Owns some `Columns`."""

    def __init__(self, slots: Sequence[int], poisons: Sequence[int] = ()) -> None:
        self._slots, self.length = np.array([*slots, *poisons], np.int64), len(slots)
        self._record = Columns.struct(len(slots), len(poisons), self._slots.ctypes.data)
        self.address = ctypes.addressof(self._record)


def _each_row(
    launch: Launch, threads: U64, length: U64, columns: Columns, size: U64, table: U64
) -> Iterator[tuple[type[Integer], Iterator[tuple[U64, U64]], Iterator[U64]]]:
    """Yields the type, and native loops over addresses: of each register with its item, and of each poison."""
    slots, width, stop, frames = columns.slots, columns.length, columns.length + columns.poison_count, launch.threads
    for kind in (integer_type(bits) for bits in (8, 16, 32, 64)):
        with when(size == (item_bytes := kind.bits // 8)):
            for row in count(length):
                registers = Items(Thread, frames)[Items(U64, threads)[row]].registers
                start = table + row * width * item_bytes
                values = ((registers + slots[at] * 8, start + at * item_bytes) for at in count(width))
                yield kind, values, (registers + slots[at] * 8 for at in count(stop, start=width))


@function
def gather(launch: Launch, threads: U64, length: U64, columns: Columns, size: U64, table: U64) -> U64:
    """Fills a table that has a row for each thread. Returns zero if none of it is poisoned."""
    found = Variable(U64(0))
    for kind, values, poisons in _each_row(launch, threads, length, columns, size, table):
        for register, item in values:
            store(item, load(kind, register))
        for poison in poisons:
            found.value |= load(U64, poison)
    return found.value


@function
def scatter(launch: Launch, threads: U64, length: U64, columns: Columns, size: U64, table: U64) -> None:
    """It clears the poisons."""
    for kind, values, poisons in _each_row(launch, threads, length, columns, size, table):
        for register, item in values:
            store(register, U64(load(kind, item)))
        for poison in poisons:
            store(poison, U64(0))
