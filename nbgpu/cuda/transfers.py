"""Moves NumPy arrays at the speed of the bus.

The driver copies ordinary memory through one small pinned buffer, on one thread. Here several threads fill or empty one
pinned chunk, while the GPU moves another.
"""

import functools
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

from cuda.bindings import driver as api

from nbgpu.backend import Stream
from nbgpu.cuda.gpu import LEGACY_STREAM, Gpu
from nbgpu.cuda.memory import Allocator
from nbgpu.cuda.parallel_copy import ParallelCopier
from nbgpu.dtypes import Array
from nbgpu.host import core_count

SMALLEST_BYTES = 1 << 20  # For less, the driver's own copy is as quick.
# Nothing overlaps the first chunk or the last. The largest has a huge page for each thread.
SMALLEST_CHUNK_BYTES, LARGEST_CHUNK_BYTES, FEWEST_CHUNKS = 2 << 20, 32 << 20, 4
HUGE_BYTES = 2 * LARGEST_CHUNK_BYTES  # An array of this size stays in no cache, and its pages are often new.
MOST_THREADS = 16


class StagingBuffer(NamedTuple):
    """Pinned memory for one chunk."""

    memory: Array
    address: int
    event: int  # It follows the last copy that the GPU was to make from or to it.


class Chunk(NamedTuple):
    slot: StagingBuffer
    offset: int
    size_bytes: int


class Stager:
    """The caller has the context, and has waited for the stream's earlier work. On return the host's array is free."""

    def __init__(self, gpu: Gpu, allocator: Allocator) -> None:
        self._gpu, self._allocator, self._lock = gpu, allocator, threading.Lock()
        self._thread_count = min(core_count(), MOST_THREADS)
        self._slots: list[StagingBuffer] = []

    def takes(self, size_bytes: int) -> bool:
        """Says whether a copy of ordinary memory is quicker here than by the driver."""
        return size_bytes >= SMALLEST_BYTES and self._thread_count > 1

    def upload(self, device: int, host: int, size_bytes: int, stream: Stream) -> None:
        gpu = self._gpu
        with self._lock:
            for slot, offset, count in self._chunks(size_bytes):
                gpu.wait_for_event(slot.event)
                # The GPU takes twice as long to read lines that are still in the cores' caches.
                self._copier.copy(slot.address, host + offset, count, skips_caches=True)
                self._enqueue(slot, gpu.calls.upload, device + offset, slot.address, count, stream)

    def download(self, host: int, device: int, size_bytes: int, stream: Stream) -> None:
        gpu = self._gpu

        def fetch(slot: StagingBuffer, offset: int, count: int) -> None:
            gpu.wait_for_event(slot.event)
            self._enqueue(slot, gpu.calls.download, slot.address, device + offset, count, stream)

        with self._lock:
            chunks = list(self._chunks(size_bytes))
            fetch(*chunks[0])
            self._copier.wake(chunks[0].size_bytes)
            for number, (slot, offset, count) in enumerate(chunks, 1):
                if number < len(chunks):
                    fetch(*chunks[number])
                gpu.wait_for_event(slot.event)
                self._copier.copy(host + offset, slot.address, count, skips_caches=size_bytes >= HUGE_BYTES)

    @functools.cached_property
    def _copier(self) -> ParallelCopier:
        return ParallelCopier(self._thread_count)

    def _chunks(self, size_bytes: int) -> Iterator[Chunk]:
        """They take turns in the two slots, which grow as they must."""
        step = max(1 << (size_bytes // FEWEST_CHUNKS).bit_length() - 1, SMALLEST_CHUNK_BYTES)
        step = LARGEST_CHUNK_BYTES if size_bytes >= HUGE_BYTES else step
        if not self._slots or self._slots[0].memory.size < step:
            self._slots = [self._new_slot(step), self._new_slot(step)]
        for number, offset in enumerate(range(0, size_bytes, step)):
            yield Chunk(self._slots[number % 2], offset, min(step, size_bytes - offset))

    def _new_slot(self, size_bytes: int) -> StagingBuffer:
        memory = self._allocator.allocate_host(size_bytes)
        event = self._gpu.call(api.cuEventCreate, api.CUevent_flags.CU_EVENT_DISABLE_TIMING)
        self._gpu.release_later(memory, functools.partial(api.cuEventDestroy, event))
        return StagingBuffer(memory, memory.ctypes.data, int(event))

    def _enqueue(
        self, slot: StagingBuffer, copy: Any, destination: int, source: int, size_bytes: int, stream: Stream
    ) -> None:
        try:
            self._gpu.enqueue(copy, destination, source, size_bytes, stream or LEGACY_STREAM)
        finally:  # Even after an interrupt, the slot's next user must wait for this copy.
            self._gpu.enqueue(self._gpu.calls.record_event, slot.event, stream or LEGACY_STREAM)
