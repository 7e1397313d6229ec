"""The bytes that an operation has read and written."""

import enum
import weakref
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nbgpu.dtypes import Array
from nbgpu.faults import Extent
from nbgpu.simulator.memory.heap import Allocation


class ByteUse(enum.IntFlag):
    """How an operation used some bytes."""

    READS = 0
    WRITES = 1
    STRONG = 2  # By atomics, or as flags.


class AccessSet(NamedTuple):
    """The ranges of one array that were used in one way. They are in order, and given as the host's own addresses."""

    use: ByteUse
    low: int  # The bounds of them all.
    high: int
    ranges: Array  # A row for their starts, one for their ends, and one for the pc of an instruction that used each.
    owner: Callable[[], object]  # It returns None once the memory is freed, and its addresses may be reused.
    is_on_host: bool
    extent: Extent | None = None  # The array, as a kernel sees it.
    origin: int = 0  # The host's address of the extent's start.

    def conflicts_with(self, other: "AccessSet") -> bool:
        return bool((self.use | other.use) & ByteUse.WRITES and not self.use & other.use & ByteUse.STRONG)

    def overlaps(self, other: "AccessSet") -> Array:
        """Returns a column for each range that meets the other's: the first common byte, and the pc on each side."""
        if self.high <= other.low or other.high <= self.low or other.owner() is None:
            return np.zeros((3, 0), np.int64)
        (starts, ends, pcs), (other_starts, other_ends, other_pcs) = self.ranges, other.ranges
        first, stop = np.searchsorted(other_ends, starts, "right"), np.searchsorted(other_starts, ends)
        counts = stop - first
        own = np.repeat(np.arange(len(starts)), counts)
        theirs = np.arange(len(own)) + np.repeat(stop - np.cumsum(counts), counts)
        return np.array([np.maximum(starts[own], other_starts[theirs]), pcs[own], other_pcs[theirs]])


def in_allocation(allocation: Allocation, use: ByteUse, ranges: Array) -> AccessSet:
    """`ranges` count from the allocation's start."""
    origin, buffer = allocation.position, allocation.buffer
    ranges[:2] += origin
    bounds = int(ranges[0, 0]), int(ranges[1, -1])
    return AccessSet(use, *bounds, ranges, weakref.ref(buffer), buffer.is_borrowed, allocation.extent, origin)


def whole(memory: Allocation | Array, use: ByteUse) -> AccessSet:
    """Returns the access set of a whole array. One on the host must be flat, and of bytes."""
    if isinstance(memory, Allocation):
        return in_allocation(memory, use, np.array([[0], [memory.size_bytes], [0]]))
    low, high = memory.ctypes.data, memory.ctypes.data + memory.size
    return AccessSet(use, low, high, np.array([[low], [high], [0]]), lambda: memory, True)
