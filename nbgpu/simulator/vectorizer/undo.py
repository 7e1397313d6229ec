"""The log of what a vector function has overwritten."""

from nbgpu.native import U8, U16, U32, U64, Field, Inline, Record, count, rare, set_bits
from nbgpu.native.c_library import memmove
from nbgpu.simulator.vectorizer.values import LANES

UNDO_LOG_BYTES = 4 << 20
WIDEST_ELEMENT_BYTES = 8


class UndoEntry(Record):
    """What one store found."""

    alignment = 32

    old = Inline(U8, LANES * WIDEST_ELEMENT_BYTES)
    address = Field(U64)  # Lane 0's.
    lanes = Field(U32)
    stride_bytes = Field(U16)
    size_bytes = Field(U16)


@rare
def roll_back(log: UndoEntry, end: UndoEntry) -> None:
    length = (U64(end) - log) // UndoEntry.stride
    for age in count(length):
        entry = log.after(length - 1 - age)
        for lane in set_bits(entry.lanes):
            size_bytes = U64(entry.size_bytes)
            memmove(entry.address + lane * entry.stride_bytes, entry.old.address + size_bytes * lane, size_bytes)
