"""A private copy of a heap, for a launch that must leave no trace. It is filled as threads come to touch it."""

import ctypes
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from nbgpu.dtypes import Array
from nbgpu.simulator import addresses
from nbgpu.simulator.memory.heap import Allocation, Buffer, Heap, drop_validity, sparse_zeros
from nbgpu.simulator.state.access import PAGE_SHIFT, Storage

COPIED_WHOLE_BYTES = 16 << 20
BYTES_FOR_A_MISS = 512 << 10  # Copying so many takes as long as filling one missing page.


class DeferredBytes(NamedTuple):
    """Bytes that belong in an allocation, but have not been brought there."""

    allocation: Allocation
    read: Callable[[Array, int], None]  # Fills an array with the bytes from an offset on.


class _Copy:
    """Owns the private bytes of one buffer. They all count as written."""

    def __init__(self, original: Buffer) -> None:
        self.original, self._data = original, np.zeros(0, np.uint8)
        self._misses = 0
        self._is_filled = np.zeros((original.record.size_bytes >> PAGE_SHIFT) + 1, bool)
        self.record = Storage.struct(
            pages=self._is_filled.ctypes.data, size_bytes=original.record.size_bytes, space=original.record.space
        )

    def fill(self, offsets: Array, contents: Sequence[DeferredBytes]) -> None:
        size_bytes = self.original.size_bytes
        if not self.record.data:
            self._data = sparse_zeros(self.record.size_bytes + 1)
            self.record.data = self._data.ctypes.data
        self._misses += 1
        is_whole = size_bytes <= max(COPIED_WHOLE_BYTES, self._misses * BYTES_FOR_A_MISS)
        pages = np.arange(len(self._is_filled)) if is_whole else np.unique(offsets >> PAGE_SHIFT)
        pages = pages[~self._is_filled[pages]]
        for run in np.split(pages, np.flatnonzero(np.diff(pages) > 1) + 1) if len(pages) else ():
            start, stop = int(run[0]) << PAGE_SHIFT, min(int(run[-1]) + 1 << PAGE_SHIFT, size_bytes)
            if not contents:
                self._data[start:stop] = self.original.data[start:stop]
            for allocation, read in contents:
                low, high = max(start, allocation.span.start), min(stop, allocation.span.stop)
                if low < high:
                    read(self._data[low:high], low - allocation.offset)
        self._is_filled[pages] = True
        if is_whole:  # Only then may accesses be inline.
            self.record.pages = 0


class PrivateHeap(Heap):
    """Has the same arrays at the same addresses as another heap, which never sees its changes."""

    def __init__(self, original: Heap, contents: Sequence[DeferredBytes]) -> None:
        super().__init__()
        self._copies = {ctypes.addressof(buffer.record): _Copy(buffer) for buffer in original.buffers()}
        self._contents = contents
        self.copy_layout(original, {address: ctypes.addressof(copy.record) for address, copy in self._copies.items()})

    def fill_pages(self, wanted: Array) -> None:
        keys = np.where(wanted >> addresses.WINDOW_BITS < addresses.FUNCTIONS, wanted, wanted >> addresses.WINDOW_BITS)
        for key in np.unique(keys):
            own = wanted[keys == key]
            allocation = self.find(int(own[0]))
            assert allocation is not None
            contents = [content for content in self._contents if content.allocation.buffer is allocation.buffer]
            copy = self._copies[ctypes.addressof(allocation.buffer.record)]
            copy.fill(own - allocation.address + allocation.offset, contents)

    def end_launch(self) -> None:
        for copy in self._copies.values():
            drop_validity(copy.record)
        for state in self._states.values():
            drop_validity(state.record)

    def retire(self, allocation: Allocation) -> None:
        pass
