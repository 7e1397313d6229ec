"""The race checker's state, and the form of a shadow access.

A shadow access is one word. Each launch sizes the upper fields for its kernel and its grid.

    block | epoch | pc | thread, 10 bits | `AccessKind`, 7 bits | 3 bits that are the cell's own

An asynchronous operation has its number in place of the block and the epoch. An epoch that outgrows its field stays at
the largest, and a block's number wraps. Either can hide a race, and neither can invent one.
"""

import enum

from nbgpu.native import U8, U32, U64, Embedded, Field, Indirect, Inline, Record
from nbgpu.native.containers import Map, Vector
from nbgpu.simulator.checks.races.vector_clock import Clocks
from nbgpu.simulator.state.records import BARRIER_COUNT, TLB_ENTRIES
from nbgpu.sizes import WARP_SIZE

THREAD_SHIFT, PC_SHIFT = 10, 20
THREAD_BITS = (1 << PC_SHIFT) - (1 << THREAD_SHIFT)
LANE_BITS = WARP_SIZE - 1 << THREAD_SHIFT
MOST_ACCESSES = 36  # In one cell's history.
MOST_WRITTEN_STORAGES = 32
IS_GENERAL, HAS_OVERFLOW, HAS_HISTORY = 1, 2, 4  # A cell is general unless it has only a plain write and plain reads.
CELL_FLAGS = IS_GENERAL | HAS_OVERFLOW | HAS_HISTORY
PAGE_SHIFT = 11
PAGE_CELLS = 1 << PAGE_SHIFT
RECENT_PAGES = 64  # How many stay uncompressed, beside the pinned ones.
QUARTERS_SHIFT, MOST_STRONG_PCS = 2, 0xFFFF  # Four cells of an `is_all_strong` shadow share a word, and each has a pc.
KNOWN_ORDERS_SHIFT = 12
NOT_WRITTEN = 0xFF  # The cell shift of a storage that nothing writes, and that so needs no cells.


class AccessKind(enum.IntFlag):
    """The kind of a shadow access. A strong one is, as in the PTX manual, volatile, atomic or has a memory order."""

    READ = 0
    WRITES = 1 << 3
    STRONG = 1 << 4
    # It stands for earlier accesses: a same-value write for the write, and a strong read for the strong accesses.
    SUBSUMES = 1 << 5
    WHOLE_WARP = 1 << 6  # It stands for several such accesses in one warp.
    BLOCK_SCOPED = 1 << 7
    ASYNC = 1 << 8
    COPYING = 1 << 9  # A `cp.async` that has not been waited for.


KIND_BITS = (1 << THREAD_SHIFT) - AccessKind.WRITES


def pc_bits(epoch_shift: U64) -> U64:
    return (U64(1) << epoch_shift) - (1 << PC_SHIFT)


class Relation(enum.IntEnum):
    """Why two accesses race."""

    UNORDERED = 1
    SCOPE = 2  # Both are strong, but one has block scope and they come from different blocks.
    NO_PROXY_FENCE = 3
    REFILL = 4  # The same, before an asynchronous write to what threads have read.


class LoggedRace(Record):
    """A race, as native code leaves it for `findings.race_of`. `later` and `earlier` are shadow words."""

    later = Field(U64)
    earlier = Field(U64)
    address = Field(U64)
    relation = Field(U32)
    barrier_pc = Field(U32)  # Of the last barrier that the block passed.


class History(Record):
    """All that a cell remembers, oldest first."""

    length = Field(U32)
    has_lost_subsuming = Field(U32)
    # The head of a list of the accesses beyond two of each kind, or zero; and the kinds of them all, as one.
    spilled = Field(U32)
    spilled_kinds = Field(U32)
    accesses = Inline(U64, MOST_ACCESSES + 1)


class SpilledAccess(Record):
    """An item of a `History`'s list. Items never change, so cells may share them. They count from 1."""

    access = Field(U64)
    previous = Field(U32)


class Overflow(Record):
    """What a cell remembers beyond its own word."""

    first = Field(U64)
    second = Field(U64)
    history = Field(History)


class CellRun(Record):
    """Neighbouring cells. After the `first`, each one's word is that of `period` cells before, plus `step`."""

    first = Field(U64)
    step = Field(U64)
    period = Field(U32)
    length = Field(U32)


class ShadowPage(Record):
    """The shadow of `PAGE_CELLS` cells of global memory. Each pointer is null until it is needed."""

    cells = Indirect(U64)  # Null again while the page is compressed.
    overflows = Indirect(Overflow)
    runs = Indirect(CellRun)
    run_count = Field(U64)


class Shadow(Record):
    """The shadow memory of one storage."""

    cells = Indirect(U64)  # For global memory: see `pages.reach_cell`.
    overflows = Indirect(Overflow)  # Of shared memory.
    pages = Indirect(ShadowPage)  # Of global memory. Null if nothing writes the storage.
    cell_shift = Field(U64)
    is_all_strong = Field(U64)  # Then nothing in it can race, and a cell is only a quarter word: see `keep_writer`.
    offset = Field(U64)  # In a TLB's entry: where the region starts in the storage.


class CachedCheck(Record):
    """What the general check last made of a cell's three words. The cells of a wide access, or a tile, are alike."""

    mine = Field(U64)
    old = Inline(U64, 3)  # As `verdict_key` gives them.
    new = Inline(U64, 3)  # The first is the cell's old word xor its new one.


class WrittenStorage(Record):
    """A storage that the kernel may write, and the width of its cells."""

    storage = Field(U64)
    cell_shift = Field(U64)
    is_all_strong = Field(U64)


class Release(Record):
    """What a thread publishes: the epochs before which its own, its warp's and its block's accesses lie."""

    thread_epoch = Field(U32)
    warp_epoch = Field(U32)
    block_epoch = Field(U32)
    clock = Field(U32)


class ThreadOrder(Record):
    """A thread's happens-before state. Each `U32` is a vector clock."""

    clock = Field(U32)
    # The clocks that relaxed reads have seen. The thread's next fence of that scope acquires each.
    unfenced_narrow = Field(U32)
    unfenced_wide = Field(U32)
    relayed = Field(U32)  # Acquired since its last fence, and released with none: `Exemption.RELAYED_FLAG`.
    fences = Inline(Release, 2)  # Its latest of any scope, and its latest that reaches other blocks.


class WarpOrder(Record):
    """A warp's happens-before state."""

    barrier_epoch = Field(U32)
    has_lane_epochs = Field(U32)  # Some of its lanes have synchronized without the rest.
    ordered_span = Field(U64)  # The barrier's epoch, in its place in a shadow access.
    arrivals = Inline(U32, BARRIER_COUNT)


class BlockOrder(Record):
    """A block's happens-before state. Its threads share one `epoch`, which each barrier, fence or release advances."""

    epoch = Field(U32)
    barrier_epoch = Field(U32)
    barrier_pc = Field(U32)
    proxy_epoch = Field(U32)
    has_clocks = Field(U32)  # Some thread's `ThreadOrder` is not all zeros.


class Races(Record):
    """The race checker's native state for one launch."""

    # Python sets these.
    epoch_shift = Field(U64, is_constant=True)
    block_shift = Field(U64, is_constant=True)
    block_bits = Field(U64, is_constant=True)
    shared_cell_shift = Field(U64)
    other_cell_shift = Field(U64)  # For storages that are not in `written`.
    spare_accesses = Field(U64)  # How often an access may still be spilled, or a spilled one checked again.
    near = Field(U64)  # How far apart two threads may be that a warp's barrier, or lockstep, can order.
    is_hierarchical = Field(U64)
    has_private_shared_memory = Field(U64)
    has_narrow_acquires = Field(U64)
    has_granules = Field(U64)
    is_unraced = Indirect(U8)  # For each pc: see `intervals`.
    written_count = Field(U64)
    written = Inline(WrittenStorage, MOST_WRITTEN_STORAGES)
    first_operation = Field(U64)  # Of the instruction that a helper is running.
    releases_by_warp = Field(U64)  # While a helper has whole warps release to one flag each, lane after lane.

    # Of the current block.
    block_base = Field(U64)  # A shadow word with only the block's number.
    now = Field(U64)  # The same, with the current epoch.
    ordered_span = Field(U64)  # Words from `block_base` up to this far on came before the block's last barrier.
    own_shared = Embedded(Shadow)

    blocks = Indirect(BlockOrder)
    warps = Indirect(WarpOrder)
    threads = Indirect(ThreadOrder)
    lane_epochs = Indirect(U32)  # For each thread and each lane of its warp: the epoch of their last `__syncwarp`.
    shared = Embedded(Shadow)
    coarse = Embedded(Shadow)  # Of shared memory, if the kernel `has_granules`.
    tlb = Inline(Shadow, TLB_ENTRIES)
    shadows = Embedded(Map)  # By storage.
    recent_pages = Inline(U64, RECENT_PAGES)  # A ring of those that may be evicted.
    page_count = Field(U64)  # How many have entered it.
    clocks = Embedded(Clocks)
    has_warp_epochs = Field(U64)  # Some warp has passed a barrier without the rest of its block.
    known_orders = Indirect(U64)  # A cache of accesses that clocks cover. Null until there is one.
    flags = Embedded(Map)  # The clock that each flag, mbarrier or round of a cluster's barrier carries.
    findings = Embedded(Vector)
    found_pairs = Embedded(Map)
    scratch = Embedded(History)
    spilled = Embedded(Vector)
    verdict = Embedded(CachedCheck)
    repeated_cell = Field(U64)  # The address of the last cell to get a same-value write that stands for a whole warp.
    repeated_write = Field(U64)  # That write's word, with all its lane bits set.
