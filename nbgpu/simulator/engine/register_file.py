"""Moves registers between the threads' frames and NumPy's arrays, for helpers."""

import ctypes
from collections.abc import Iterator, Sequence

import numpy as np

from nbgpu.native import (
    U32,
    U64,
    Field,
    Indirect,
    Items,
    Record,
    Variable,
    count,
    function,
    integer_type,
    load,
    minimum,
    select,
    store,
    when,
)
from nbgpu.native.records import scratch
from nbgpu.native.values import Integer
from nbgpu.simulator.state.records import Launch
from nbgpu.sizes import WARP_SIZE


class Columns(Record):
    """The slots that a table's columns stand for, and the slots of their poisons."""

    length = Field(U64)
    poison_count = Field(U64)
    slots = Indirect(U64)  # The values' and then the poisons'.


class ColumnList:
    """Owns some `Columns`."""

    def __init__(self, slots: Sequence[int], poisons: Sequence[int] = ()) -> None:
        self._slots, self.length, self.poisons = np.array([*slots, *poisons], np.int64), len(slots), poisons
        self._record = Columns.struct(len(slots), len(poisons), self._slots.ctypes.data)
        self.address = ctypes.addressof(self._record)


def each_register(
    launch: Launch, threads: U64, length: U64, columns: Columns, *, of_poisons: bool = False
) -> Iterator[tuple[U64, U64, U64]]:
    """A native loop that yields each register's address, row and column.

    It goes down 32 rows at a time, since a warp's registers of one name lie side by side.
    """
    frames, slots = Items(U64, scratch(8 * WARP_SIZE)), columns.slots
    start, stop = (columns.length, columns.length + columns.poison_count) if of_poisons else (0, columns.length)
    for band in count(select(stop != start, (length + (WARP_SIZE - 1)) // WARP_SIZE, 0)):
        top = band * WARP_SIZE
        height = minimum(length - top, WARP_SIZE)
        for row in count(height):
            frames[row] = launch.thread(Items(U64, threads)[top + row]).registers
        for column in count(stop, start=start):
            offset = slots[column] * 8
            yield from ((frames[row] + offset, top + row, column) for row in count(height))


def _each_type(size: U64) -> Iterator[type[Integer]]:
    for kind in (integer_type(bits) for bits in (8, 16, 32, 64)):
        with when(size == kind.bits // 8):
            yield kind


@function
def gather(launch: Launch, threads: U64, length: U64, columns: Columns, size: U64, table: U64) -> U32:
    """Fills a table that has a row for each thread. Returns whether any of it is poisoned."""
    width, found = columns.length, Variable(U64(0))
    for kind in _each_type(size):
        for register, row, column in each_register(launch, threads, length, columns):
            Items(kind, table)[row * width + column] = load(kind, register)
    for poison, _, _ in each_register(launch, threads, length, columns, of_poisons=True):
        found.value |= load(U64, poison)
    return U32(found.value != 0)


@function
def scatter(launch: Launch, threads: U64, length: U64, columns: Columns, size: U64, table: U64) -> None:
    """Sets the registers from such a table, and clears their poisons."""
    width = columns.length
    for kind in _each_type(size):
        for register, row, column in each_register(launch, threads, length, columns):
            store(register, U64(Items(kind, table)[row * width + column]))
    for poison, _, _ in each_register(launch, threads, length, columns, of_poisons=True):
        store(poison, U64(0))
