"""The records of simulated memory, and of the access that is under way."""

import enum
import functools
from typing import NamedTuple

from nbgpu.native import U8, U16, U32, U64, Bool, Embedded, Field, Inline, Integer, Record

WIDEST_BYTES = 32
WIDTHS = (1, 2, 4, 8, 16, 32)
MOST_ELEMENTS = 8
PAGE_SHIFT = 12
# What a storage's byte of `validity` says of its byte of data. Zero is never written.
DEFINED, POISONED = 1, 2


class Space(enum.IntEnum):
    GLOBAL = 0
    SHARED = 1
    LOCAL = 2
    CONST = 3
    PARAM = 4


class TranslationStatus(enum.IntEnum):
    """Of translating an address."""

    DONE = 0
    FAULT = 1
    PAGE_MISSING = 2


class Mode(enum.IntFlag):
    """What an access does, and how it orders memory."""

    READS = 0
    WRITES = enum.auto()
    ATOMIC = enum.auto()
    STRONG = enum.auto()  # Volatile, atomic, or with a memory order.
    RELEASES = enum.auto()
    RELAXED = enum.auto()  # What it reads orders nothing until a fence.
    BLOCK_SCOPE = enum.auto()
    IS_USED = enum.auto()  # The thread goes on to use what it found.
    UNOBSERVED = enum.auto()  # Plugins are not told.
    TRUSTED = enum.auto()  # What it reads counts as initialized.
    MBARRIER = enum.auto()
    ASYNC = enum.auto()  # By an operation that goes on after the thread does.
    NEEDS_PROXY_FENCE = enum.auto()
    STARTS_COPY = enum.auto()  # The issue of a `cp.async`, and its completion.
    ENDS_COPY = enum.auto()
    COMPARES = enum.auto()  # A compare-and-swap.
    PASSES_ON = enum.auto()  # Even if relaxed, it releases what the thread has acquired from others.


class AccessType(NamedTuple):
    """What an instruction does to memory. It fits in one word."""

    mode: Mode
    width: int
    element_bytes: int  # Each element has a poison of its own.
    used: int = 0xFF  # A bit for each element: the compiler may load more of a vector than the code asks for.
    limit: int = WIDEST_BYTES  # How many of its first bytes count.

    @property
    def verb(self) -> str:
        return "updates" if Mode.ATOMIC in self.mode else "writes" if Mode.WRITES in self.mode else "reads"

    @property
    def count(self) -> int:  # type: ignore[override]
        return self.width // self.element_bytes

    @property
    def is_whole(self) -> bool:
        return ~self.used % (1 << self.count) == 0 and self.limit >= self.width

    @property
    def span(self) -> range:
        """Its bytes from the first element that is used to the last."""
        used = [index for index in range(self.count) if self.used >> index & 1] or [0, self.count - 1]
        return range(used[0] * self.element_bytes, min((used[-1] + 1) * self.element_bytes, self.limit))

    @property
    def word(self) -> int:
        return _packed(self)


class PackedType(Record):
    """An `AccessType`, as native code reads it."""

    mode = Field(U16)
    width = Field(U8)
    element_bytes = Field(U8)
    used = Field(U8)
    first = Field(U8)  # The bytes from `first` to `stop` must be in bounds.
    stop = Field(U8)
    is_whole = Field(U8)


@functools.cache
def _packed(kind: AccessType) -> int:
    first, stop = kind.span.start, kind.span.stop
    record = PackedType.struct(kind.mode, kind.width, kind.element_bytes, kind.used, first, stop, kind.is_whole)
    return int.from_bytes(record, "little")


class Storage(Record):
    """An allocation; or the shared memory of all resident blocks, or the stacks of all their threads."""

    data = Field(U64)
    validity = Field(U64)  # Null if every byte is defined.
    origins = Field(U64)  # For each word of 4 bytes: the poison that was stored there. Null until some is.
    pages = Field(U64)  # Unless it is null: a byte for each page, which is zero until Python has filled the page.
    size_bytes = Field(U64)
    space = Field(U32)


class BoundedArray(Record):
    """An array, with bounds of its own."""

    start = Field(U64)  # Its simulated address.
    size_bytes = Field(U64)
    offset = Field(U64)  # In its storage.
    storage = Field(Storage)


class TlbEntry(Record):
    """An entry of the TLB, through which optimized code reaches global memory."""

    start = Field(U64)
    data = Field(U64)
    validity = Field(U64)
    # For each width: how many aligned accesses fit.
    read_limits = Inline(U64, len(WIDTHS))
    write_limits = Inline(U64, len(WIDTHS))
    quiet_limits = Inline(U64, len(WIDTHS))  # For reads that need only a bounds check; otherwise zero.

    def end_quiet_reads(self) -> None:
        """Makes every read through this entry reach the plugins."""
        for place in range(len(WIDTHS)):
            self.quiet_limits[place] = 0


class Access(Record):
    """The access that is under way. Values pass through `data`, and their poison through `poison`."""

    type = Embedded(PackedType)
    address = Field(U64)
    pc = Field(U32)
    space = Field(U32)
    region = Field(BoundedArray)  # Unless it is in shared or local memory.
    storage = Field(Storage)
    offset = Field(U64)  # In the storage.
    region_start = Field(U64)
    region_end = Field(U64)
    owner = Field(U64)  # For shared memory: the `Block` that has it.
    names_rank = Field(U32)  # The address names a block of the cluster.
    is_poisoned = Field(U32)
    operation = Field(U64)  # The number of an asynchronous operation.
    data = Inline(U8, WIDEST_BYTES)
    poison = Inline(U64, MOST_ELEMENTS)

    def has(self, mode: Integer | int) -> Bool:
        """Says whether its `Mode` has any of these."""
        return self.type.mode.has(mode)

    def host_address(self) -> U64:
        return self.storage.data + self.offset
