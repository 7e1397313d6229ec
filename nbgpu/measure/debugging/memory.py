"""A launch's memory as it was at the start, from which any number of replays begin."""

import ctypes
import dataclasses
import mmap
import tempfile
import weakref
from collections.abc import Collection, Iterable, Sequence

import numpy as np

from nbgpu.dtypes import Array
from nbgpu.simulator import addresses
from nbgpu.simulator.memory.heap import HOST_ALIGNMENT, Allocation, Buffer, Heap, drop_validity
from nbgpu.simulator.memory.paging import DeferredBytes
from nbgpu.simulator.state.access import Space

PIECE_BYTES = 16 << 20


class HeapSnapshot:
    """Owns a temporary file with the buffers' bytes. A replay maps it copy-on-write, and pays only for its writes."""

    def __init__(
        self, heap: Heap, roots: Iterable[Buffer], contents: Sequence[DeferredBytes], overwritten: Collection[Buffer]
    ) -> None:
        """It follows the pointers in `roots`. The `overwritten` keep their bytes, but those count as uninitialized."""
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._file.write(bytes(HOST_ALIGNMENT))  # An empty file cannot be mapped.
        self._places: dict[Buffer, tuple[int, int]] = {}  # Of the data, and of any validity.
        pending = dict.fromkeys(roots)
        while pending:
            buffer, _ = pending.popitem()
            own = [content for content in contents if content.allocation.buffer is buffer]
            data, validity = self._reserve(buffer), 0
            for start in range(0, buffer.size_bytes, PIECE_BYTES):
                piece = _read(buffer, own, start)
                self._file.write(piece.data)
                pending |= dict.fromkeys(buffers_named_in(piece, heap) - self._places.keys() - {buffer})
            if buffer in overwritten:
                validity = self._reserve(buffer)
            elif not own and buffer.validity is not None:
                validity = self._reserve(buffer)
                self._file.write(buffer.validity.data)
            self._places[buffer] = data, validity
        self._file.flush()

    def heap(self, original: Heap) -> Heap:
        return _ReplayHeap(original, self._places, mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_COPY))

    def _reserve(self, buffer: Buffer) -> int:
        """Adds zeros to the file, and goes to their start."""
        start = self._file.seek(0, 2)
        self._file.truncate(start + (buffer.record.size_bytes | HOST_ALIGNMENT - 1) + 1)
        return start


class _ReplayHeap(Heap):
    def __init__(self, original: Heap, places: dict[Buffer, tuple[int, int]], mapping: mmap.mmap) -> None:
        super().__init__()
        content = np.frombuffer(mapping, np.uint8)
        self._copies: dict[Buffer, Buffer] = {}
        for buffer, (data, validity) in places.items():
            own = content[data : data + buffer.record.size_bytes]
            copy = self._copies[buffer] = Buffer(Space(buffer.record.space), buffer.size_bytes, own)
            copy.record.validity = validity and content.ctypes.data + validity
        self._unmapped = [copy for copy in self._copies.values() if not copy.record.validity]
        records = {ctypes.addressof(old.record): ctypes.addressof(new.record) for old, new in self._copies.items()}
        self.copy_layout(original, records)

    def find(self, address: int) -> Allocation | None:
        found = super().find(address)
        return (
            dataclasses.replace(found, buffer=self._copies[found.buffer])
            if found and found.buffer in self._copies
            else found
        )

    def end_launch(self) -> None:
        for buffer in (*self._unmapped, *self.buffers()):
            drop_validity(buffer.record)

    def retire(self, allocation: Allocation) -> None:
        if allocation.buffer in set(self.buffers()):
            super().retire(allocation)


def buffers_named_in(content: Array, heap: Heap) -> set[Buffer]:
    """Takes any aligned word that could be a pointer for one."""
    words = content[: len(content) // 8 * 8].view(np.uint64)
    numbers = words >> addresses.WINDOW_BITS
    numbers = numbers[heap.table["start"][numbers & len(heap.table) - 1] >> addresses.WINDOW_BITS == numbers]
    starts = [addresses.middle_of(number) for number in np.unique(numbers[numbers != 0]).tolist()]
    starts += [start for start, size, *_ in heap.host_table.tolist() if (words - np.uint64(start) < size).any()]
    return {allocation.buffer for start in starts if (allocation := heap.find(start))}


def _read(buffer: Buffer, contents: Sequence[DeferredBytes], start: int) -> Array:
    stop = min(start + PIECE_BYTES, buffer.size_bytes)
    if not contents:
        return buffer.data[start:stop]
    piece = np.zeros(stop - start, np.uint8)
    for allocation, read in contents:
        low, high = max(start, allocation.span.start), min(stop, allocation.span.stop)
        if low < high:
            read(piece[low - start : high - start], low - allocation.offset)
    return piece
