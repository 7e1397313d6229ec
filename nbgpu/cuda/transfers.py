"""Moves NumPy arrays at the speed of the bus.

The driver copies ordinary memory through one small pinned buffer, on one thread. Here several threads copy at once, and
the calling thread is one of them.

For a large array each thread streams: it fills one pinned chunk while the GPU fetches its other. Up to 32 MiB go
through one pinned buffer instead, in shares, which takes fewer waits. Either way threads claim their next piece when
they are ready, and nobody waits for a thread to wake: that can take longer than the whole copy.
"""

import ctypes
import functools
import queue
import threading
from collections.abc import Callable, Iterator, Sequence

from cuda.bindings import driver as api

from nbgpu.cuda.gpu import Gpu
from nbgpu.cuda.memory import Allocator
from nbgpu.cuda.queues import GpuQueue
from nbgpu.host import core_count
from nbgpu.sizes import ceil_div

SMALLEST_SHARE_BYTES, MOST_SHARES = 2 << 20, 8
# Waking threads takes some tenths of a millisecond, so for less than this the driver's own copy is quicker.
SMALLEST_BYTES, LARGEST_SHARED_BYTES = 8 << 20, 32 << 20
CHUNK_BYTES, MOST_THREADS = 4 << 20, 16

Job = Callable[[], object]
Span = tuple[int, int]  # An offset and a count of bytes.


class StagingBuffer:
    """Pinned memory, and a stream that moves it."""

    def __init__(self, gpu: Gpu, allocator: Allocator, size_bytes: int) -> None:
        self._gpu, self._queue = gpu, GpuQueue(gpu, is_independent=True)
        self._memory = allocator.allocate_host(size_bytes)
        self.address = self._memory.ctypes.data

    def send(self, device: int, size_bytes: int, offset: int = 0) -> None:
        self._gpu.enqueue(self._gpu.calls.upload, device, self.address + offset, size_bytes, self._queue.handle)

    def fetch(self, device: int, size_bytes: int, offset: int = 0) -> None:
        self._gpu.enqueue(self._gpu.calls.download, self.address + offset, device, size_bytes, self._queue.handle)

    def wait(self) -> None:
        self._gpu.call(api.cuStreamSynchronize, self._queue.handle)

    def record(self, event: object) -> None:
        self._gpu.call(api.cuEventRecord, event, self._queue.handle)


class CopyThread:
    """A thread that is quicker to wake than an executor's."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Job, threading.Lock]] = queue.SimpleQueue()
        self._claim = threading.Lock()  # The last job's. Whoever takes it first, does the job or calls it off.
        self._errors: list[Exception] = []
        threading.Thread(target=self._serve, name="nbgpu transfers", daemon=True).start()

    def start(self, job: Job) -> None:
        self._claim = threading.Lock()
        self._jobs.put((job, self._claim))

    def finish(self) -> None:
        """Waits for the job if it has begun. Otherwise it never will."""
        self._claim.acquire()
        self._claim = threading.Lock()
        if self._errors:
            raise self._errors.pop()

    def _serve(self) -> None:
        while True:
            job, claim = self._jobs.get()
            if claim.acquire(blocking=False):
                try:
                    job()
                except Exception as error:
                    self._errors.append(error)
                claim.release()


class Stager:
    """Each call returns when its copy is complete. The caller has the context, and has waited for earlier work."""

    def __init__(self, gpu: Gpu, allocator: Allocator) -> None:
        self._gpu, self._new_slot = gpu, functools.partial(StagingBuffer, gpu, allocator)
        self._most_threads = min(core_count(), MOST_THREADS)
        self._helpers: list[CopyThread] = []
        self._pairs: list[tuple[StagingBuffer, StagingBuffer]] = []
        self._lock = threading.Lock()

    def upload(self, device: int, host: int, size_bytes: int) -> None:
        def stream(spans: Iterator[Span], slots: tuple[StagingBuffer, StagingBuffer]) -> None:
            for turn, (offset, count) in enumerate(spans):
                (slot := slots[turn % 2]).wait()
                ctypes.memmove(slot.address, host + offset, count)
                slot.send(device + offset, count)

        with self._lock:
            if size_bytes > LARGEST_SHARED_BYTES:
                self._stream(stream, size_bytes)
                return
            whole = self._whole

            def send(offset: int, count: int) -> None:
                ctypes.memmove(whole.address + offset, host + offset, count)
                whole.send(device + offset, count, offset)

            try:
                self._share(send, _shares(size_bytes))
            finally:
                whole.wait()

    def download(self, host: int, device: int, size_bytes: int) -> None:
        def empty(slot: StagingBuffer, offset: int, count: int) -> None:
            slot.wait()
            ctypes.memmove(host + offset, slot.address, count)

        def stream(spans: Iterator[Span], slots: tuple[StagingBuffer, StagingBuffer]) -> None:
            previous = None
            for turn, (offset, count) in enumerate(spans):
                (slot := slots[turn % 2]).fetch(device + offset, count)
                if previous:
                    empty(*previous)
                previous = (slot, offset, count)
            if previous:
                empty(*previous)

        with self._lock:
            if size_bytes > LARGEST_SHARED_BYTES:
                self._stream(stream, size_bytes)
                return
            whole, shares = self._whole, _shares(size_bytes)
            arrivals = {offset: event for (offset, _), event in zip(shares, self._events)}

            def receive(offset: int, count: int) -> None:
                self._gpu.call(api.cuEventSynchronize, arrivals[offset])
                ctypes.memmove(host + offset, whole.address + offset, count)

            try:
                for offset, count in shares:
                    whole.fetch(device + offset, count, offset)
                    whole.record(arrivals[offset])
                self._share(receive, shares)
            finally:
                whole.wait()

    @functools.cached_property
    def _whole(self) -> StagingBuffer:
        return self._new_slot(LARGEST_SHARED_BYTES)

    @functools.cached_property
    def _events(self) -> list[object]:
        flags = api.CUevent_flags.CU_EVENT_DISABLE_TIMING
        return [self._gpu.call(api.cuEventCreate, flags) for _ in range(MOST_SHARES)]

    def _share(self, move: Callable[[int, int], None], shares: list[Span]) -> None:
        unclaimed = iter(shares)

        def job() -> None:
            with self._gpu.current():
                for share in unclaimed:
                    move(*share)

        self._run([job] * min(len(shares), self._most_threads))

    def _stream(
        self, stream: Callable[[Iterator[Span], tuple[StagingBuffer, StagingBuffer]], None], size_bytes: int
    ) -> None:
        spans = _spans(size_bytes, CHUNK_BYTES)
        count, unclaimed = min(len(spans) // 2, self._most_threads), iter(spans)
        while len(self._pairs) < count:
            self._pairs.append((self._new_slot(CHUNK_BYTES), self._new_slot(CHUNK_BYTES)))

        def job(slots: tuple[StagingBuffer, StagingBuffer]) -> None:
            with self._gpu.current():
                try:
                    stream(unclaimed, slots)
                finally:
                    spans.clear()  # After an interrupt, the other threads take no more.
                    for slot in slots:
                        slot.wait()

        self._run([functools.partial(job, slots) for slots in self._pairs[:count]])

    def _run(self, jobs: Sequence[Job]) -> None:
        own, *others = jobs
        self._helpers += [CopyThread() for _ in others[len(self._helpers) :]]
        try:
            for helper, job in zip(self._helpers, others):
                helper.start(job)
            own()
        finally:  # Even after an interrupt, the others must finish: they are writing to the caller's array.
            for helper in self._helpers[: len(others)]:
                helper.finish()


def _spans(size_bytes: int, step: int) -> list[Span]:
    return [(offset, min(step, size_bytes - offset)) for offset in range(0, size_bytes, step)]


def _shares(size_bytes: int) -> list[Span]:
    return _spans(size_bytes, max(SMALLEST_SHARE_BYTES, ceil_div(size_bytes, MOST_SHARES)))
