"""Moves large NumPy arrays at the speed of the bus.

The driver copies ordinary memory through one small pinned buffer on one thread. Here several threads each fill one
pinned chunk while the GPU fetches their other.
"""

import concurrent.futures
import ctypes
import os
import queue
import threading
from collections.abc import Callable, Iterator

from cuda.bindings import driver as api

from nbgpu.cuda.gpu import Gpu
from nbgpu.cuda.memory import Allocator
from nbgpu.cuda.queues import GpuQueue

CHUNK_BYTES = 4 << 20
MOST_WORKERS = 12
SMALLEST_BYTES = 4 * CHUNK_BYTES


class Slot:
    def __init__(self, gpu: Gpu, allocator: Allocator) -> None:
        self._memory, self._queue = allocator.allocate_host(CHUNK_BYTES), GpuQueue(gpu, is_independent=True)
        self.address, self.stream = self._memory.ctypes.data, self._queue.handle


Work = Callable[[Iterator[tuple[int, int]], tuple[Slot, Slot]], None]


class Stager:
    """Each call returns when its copy is complete. The caller must have waited for earlier work."""

    def __init__(self, gpu: Gpu, allocator: Allocator) -> None:
        self._gpu, self._allocator = gpu, allocator
        self._workers = min(os.cpu_count() or 1, MOST_WORKERS)
        self._slots: list[tuple[Slot, Slot]] = []
        self._lock = threading.Lock()

    def upload(self, device: int, host: int, size_bytes: int) -> None:
        def work(chunks: Iterator[tuple[int, int]], slots: tuple[Slot, Slot]) -> None:
            for turn, (offset, count) in enumerate(chunks):
                slot = slots[turn % 2]
                self._gpu.call(api.cuStreamSynchronize, slot.stream)
                ctypes.memmove(slot.address, host + offset, count)
                self._gpu.call(api.cuMemcpyHtoDAsync, device + offset, slot.address, count, slot.stream)

        self._run(work, size_bytes)

    def download(self, host: int, device: int, size_bytes: int) -> None:
        def finish(slot: Slot, offset: int, count: int) -> None:
            self._gpu.call(api.cuStreamSynchronize, slot.stream)
            ctypes.memmove(host + offset, slot.address, count)

        def work(chunks: Iterator[tuple[int, int]], slots: tuple[Slot, Slot]) -> None:
            previous = None
            for turn, (offset, count) in enumerate(chunks):
                slot = slots[turn % 2]
                self._gpu.call(api.cuMemcpyDtoHAsync, slot.address, device + offset, count, slot.stream)
                if previous:
                    finish(*previous)
                previous = (slot, offset, count)
            if previous:
                finish(*previous)

        self._run(work, size_bytes)

    def _run(self, work: Work, size_bytes: int) -> None:
        offsets: queue.SimpleQueue[int] = queue.SimpleQueue()
        for offset in range(0, size_bytes, CHUNK_BYTES):
            offsets.put(offset)
        count = min(self._workers, offsets.qsize() // 2)

        def chunks() -> Iterator[tuple[int, int]]:
            try:
                while True:
                    offset = offsets.get_nowait()
                    yield offset, min(CHUNK_BYTES, size_bytes - offset)
            except queue.Empty:
                return

        def run(slots: tuple[Slot, Slot]) -> None:
            with self._gpu.current():
                work(chunks(), slots)
                for slot in slots:
                    self._gpu.call(api.cuStreamSynchronize, slot.stream)

        # Leaving the pool waits for its threads, even after an interrupt: they are writing to the caller's array.
        with self._lock, concurrent.futures.ThreadPoolExecutor(count) as pool:
            while len(self._slots) < count:
                self._slots.append((Slot(self._gpu, self._allocator), Slot(self._gpu, self._allocator)))
            list(pool.map(run, self._slots[:count]))
