"""The events that native code logs, for Python to report."""

import enum

from nbgpu.native import U32, U64, Field, Record


class EventKind(enum.IntEnum):
    # These end a thread.
    BAD_ACCESS = enum.auto()  # `value` is the address.
    BAD_POINTER_CALL = enum.auto()
    STACK_OVERFLOW = enum.auto()
    BAD_JUMP = enum.auto()
    TRAP = enum.auto()
    LEFT_OUT_OF_MASK = enum.auto()  # `value` is the mask.
    BAD_INDEX = enum.auto()  # `value` is the tensor's pointer. `Launch.fault_details` has its indices and shape.
    BAD_SOURCE = enum.auto()  # Of a `cp.async`. `value` is the address.
    # These do not.
    POISON_USED = enum.auto()  # `value` is the poison, and `detail` a `Use`.
    POISON_STORED = enum.auto()  # In global memory, at the address `detail`.
    WARP_AT_TWO_BARRIERS = enum.auto()  # `value` is the other thread's index, and `detail` its pc.
    WARPS_AT_TWO_BARRIERS = enum.auto()
    OUT_OF_STEP = enum.auto()  # A block whose warps met at different barriers has since lost threads.


class LoggedEvent(Record):
    """One entry of the log. `EventKind` says what `value` and `detail` hold."""

    kind = Field(U32)
    pc = Field(U32)
    block = Field(U64)
    thread = Field(U64)  # Its index in the block.
    value = Field(U64)
    detail = Field(U64)
