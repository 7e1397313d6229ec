"""The events that native code logs, for Python to report."""

import enum

from nbgpu.simulator.native import U32, U64, Field, Record


class EventKind(enum.IntEnum):
    # These end a thread.
    BAD_ACCESS = 1  # `value` is the address.
    BAD_POINTER_CALL = 2
    STACK_OVERFLOW = 3
    BAD_JUMP = 4
    TRAP = 5
    LEFT_OUT_OF_MASK = 6  # `value` is the mask.
    BAD_INDEX = 12  # `value` is the tensor's pointer. The launch's `fault_details` has its indices and shape.
    BAD_SOURCE = 13  # Of a `cp.async`. `value` is the address.
    # These do not.
    POISON_USED = 7  # `value` is the poison, and `detail` a `Use`.
    POISON_STORED = 8  # In global memory, at the address `detail`.
    WARP_AT_TWO_BARRIERS = 9  # `value` is the other thread's index, and `detail` its pc.
    WARPS_AT_TWO_BARRIERS = 10
    OUT_OF_STEP = 11  # A block whose warps met at different barriers has since lost threads.


class Event(Record):
    """One entry of the log. `EventKind` says what `value` and `detail` hold."""

    kind = Field(U32)
    pc = Field(U32)
    block = Field(U64)
    thread = Field(U64)  # Its index in the block.
    value = Field(U64)
    detail = Field(U64)
