"""Times work on a GPU, between events."""

import functools
import statistics
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from nbgpu.backend import DEFAULT_STREAM, Backend, Event, Stream
from nbgpu.errors import require_count
from nbgpu.measure.replay import CallReplay, Replay
from nbgpu.runtime.interop.frameworks import current_streams
from nbgpu.runtime.kernel import Kernel
from nbgpu.runtime.module import compile

BUDGET_SECONDS, BRIEF_SECONDS = 0.1, 0.002
FEWEST_RUNS, MOST_RUNS = 5, 500
FLUSHED_CACHES = 4  # L2 does not evict strictly the oldest line, so writing its own size would leave some.
SHORTEST_LEAD_NS, LONGEST_LEAD_NS = 25_000, 25_000_000
OTHER_STREAM_MS = 0.2
ONE_AT_A_TIME = threading.RLock()
PAUSE = """
__global__ void pause(unsigned long long nanoseconds) {
  unsigned long long start, now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
  do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  while (now - start < nanoseconds);
}
"""


class Samples(NamedTuple):
    milliseconds: tuple[float, ...] = ()
    includes_host: bool = False


def check_runs(runs: object) -> None:
    if runs is not None:
        require_count("runs", runs, least=1)


def time_runs(work: Replay, cold: bool = True, runs: int | None = None) -> Samples:
    """`work` has run once already, so nothing is left to compile."""
    watch = _Stopwatch(work, cold)
    seconds = watch.cycle_seconds()
    count = runs or max(FEWEST_RUNS, min(round(BUDGET_SECONDS / seconds), MOST_RUNS))
    warm_up = min(round(BUDGET_SECONDS / 4 / seconds), MOST_RUNS // 4)
    queued = watch.queued(warm_up + count)[warm_up:]
    if queued and not (isinstance(work, CallReplay) and watch.ran_on_other_stream(statistics.median(queued))):
        return Samples(tuple(queued))
    return Samples(tuple(watch.awaited()[0] for _ in range(count)), includes_host=True)


class _Stopwatch:
    def __init__(self, work: Replay, cold: bool) -> None:
        self._work, self._backend = work, work.backend
        libraries = [*current_streams(work.backend), DEFAULT_STREAM] if isinstance(work, CallReplay) else []
        # A call may queue work on any of these. The first is the likeliest, and the rest are tied to it.
        streams = [work.stream, *libraries, *([DEFAULT_STREAM] if libraries else [])]
        work.stream, *self._others = sorted(dict.fromkeys(streams), key=lambda stream: stream == DEFAULT_STREAM)
        self._filler = self._backend.allocate(FLUSHED_CACHES * self._backend.info.l2_bytes) if cold else None
        self._pause = _pause(self._backend)
        self._backend.synchronize()

    def cycle_seconds(self) -> float:
        """Returns how long a run takes with all that goes before it. The first also loads the code."""
        self._seconds_each(1)
        seconds = self._seconds_each(1)
        return self._seconds_each(FEWEST_RUNS) if seconds < BRIEF_SECONDS else seconds  # Waiting would weigh too much.

    def queued(self, count: int) -> list[float]:
        """Times runs that were wholly queued before the GPU reached them. Returns none if that cannot be arranged."""
        lead_ns = 0
        pairs: list[tuple[Event, Event]] = []
        while len(pairs) < count and lead_ns <= LONGEST_LEAD_NS:
            # A pause lets the GPU cool, and so run faster. Once the host is a whole run ahead, none is needed.
            is_ahead = len(pairs) >= 2 and not pairs[-2][0].is_done()
            if lead_ns and not is_ahead:
                self._pause(lead_ns, self._work.stream)
            start, stop = self._enqueue()
            if not start.is_done():
                pairs.append((start, stop))
            elif not is_ahead:  # The GPU may have waited for the host. Keep it busy for longer.
                lead_ns = max(2 * lead_ns, SHORTEST_LEAD_NS)
        self._backend.synchronize()
        return [start.milliseconds_until(stop) for start, stop in pairs] if len(pairs) == count else []

    def awaited(self) -> tuple[float, float]:
        """Returns the milliseconds from a call on an idle GPU until all streams are idle, and until it returned."""
        self._prepare()
        self._backend.synchronize()
        start = time.perf_counter()
        self._work.run()
        returned = time.perf_counter()
        if wait := getattr(getattr(self._work, "result", None), "block_until_ready", None):
            wait()  # JAX may not even have queued it yet.
        self._backend.synchronize()
        return 1e3 * (time.perf_counter() - start), 1e3 * (returned - start)

    def ran_on_other_stream(self, queued_ms: float) -> bool:
        """Says whether the work ran on a stream that the events did not cover."""
        return all(
            whole_ms - host_ms > 1.5 * queued_ms + OTHER_STREAM_MS
            for whole_ms, host_ms in (self.awaited() for _ in range(5))
        )

    def _seconds_each(self, count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            self._enqueue()
        self._backend.synchronize()
        return (time.perf_counter() - start) / count

    def _prepare(self) -> None:
        self._work.reset()
        if self._filler:
            self._backend.fill(self._filler, 0, self._work.stream)

    def _enqueue(self) -> tuple[Event, Event]:
        backend, stream = self._backend, self._work.stream
        start, stop = backend.create_event(), backend.create_event()
        self._prepare()
        start.record(stream)
        for other in self._others:
            start.hold_back(other)
        self._work.run()
        for other in self._others:
            backend.order(stream, other)
        stop.record(stream)
        return start, stop


@functools.cache
def _pause_kernel() -> Kernel:
    return compile(PAUSE).pause


def _pause(backend: Backend) -> Callable[[int, Stream], None]:
    def pause(nanoseconds: int, stream: Stream) -> None:
        launch.packing.bytes[:] = nanoseconds.to_bytes(8, "little")
        launch.enqueue(stream)

    launch = _pause_kernel().prepare(backend, [0], {"grid_dim": 1, "block_dim": 1}, "never")
    return pause
