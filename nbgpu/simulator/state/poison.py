"""The form of poison, which marks a value that nothing wrote.

Reading such a value is no error, since correct code copies padding and loads what it then discards. Each register that
may hold one has a word of poison beside it, which is zero while the value is good:

    origin << 46 | COMPUTED | offset << 8 | a bit for each byte that is bad

The origin is a `PoisonCause`, with a pc for the offset; or else it numbers an `Origin`, with an offset in that array.
"""

import enum
from typing import Any

from nbgpu.native import U64, Field, Record

ALL_BYTES = 0xFF
OFFSET_SHIFT, ORIGIN_SHIFT = 8, 46
COMPUTED = 1 << ORIGIN_SHIFT - 1  # It has been through arithmetic, so it is no mere copy.
FIRST_ORIGIN = 16
MOST_ORIGINS = (1 << 63 - ORIGIN_SHIFT) - FIRST_ORIGIN


class PoisonCause(enum.IntEnum):
    """Where a poisoned value came from, if not from an array."""

    UNWRITTEN_VARIABLE = 1
    SHUFFLED = 2
    UNWRITTEN_TENSOR_MEMORY = 3
    UNWRITTEN_SUMS = 4
    UNWRITTEN_OPERAND = 5
    DIVIDED_BY_ZERO = 6
    OUTSIDE_ARRAY = 7


class Use(enum.IntEnum):
    """What native code was about to do with a bad value. A report spells the name in lower case."""

    GOES_INTO_AN_ADDRESS = enum.auto()
    DECIDES_A_BRANCH = enum.auto()
    GOES_INTO_AN_ATOMIC = enum.auto()
    IS_UPDATED_BY_AN_ATOMIC = enum.auto()
    IS_UPDATED_BY_A_REDUCTION = enum.auto()
    PICKS_A_FUNCTION = enum.auto()
    PICKS_A_LANE = enum.auto()
    PICKS_A_BARRIER = enum.auto()
    IS_USED_AS_A_MASK = enum.auto()
    IS_COUNTED_AT_A_BARRIER = enum.auto()
    SIZES_A_COPY = enum.auto()


class Origin(Record):
    """An instruction that read unwritten memory, and the array that it read."""

    pc = Field(U64)
    start = Field(U64)


def poison_from(cause: PoisonCause, pc: Any) -> Any:
    """`pc` may be an integer, or a native value."""
    return pc << OFFSET_SHIFT | (cause << ORIGIN_SHIFT | ALL_BYTES)
