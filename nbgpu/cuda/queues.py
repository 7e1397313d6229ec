"""Streams, events and graphs."""

from collections.abc import Sequence

from cuda.bindings import driver as api

from nbgpu.backend import Step, Stream
from nbgpu.cuda.gpu import BUSY, LEGACY_STREAM, RELAXED, Gpu
from nbgpu.cuda.monitor import Monitor

GRAPH_WEIGHT_BYTES = 4 << 20


class GpuQueue:
    def __init__(self, gpu: Gpu, priority: int = 0, *, is_independent: bool = False) -> None:
        """One that `is_independent` is not ordered with the default stream."""
        flags = api.CUstream_flags.CU_STREAM_NON_BLOCKING if is_independent else api.CUstream_flags.CU_STREAM_DEFAULT
        stream = gpu.enter_and_call(api.cuStreamCreateWithPriority, flags, priority)
        self.handle = int(stream)
        if not is_independent:
            gpu.ordered_streams.add(self.handle)

        def destroy() -> None:
            gpu.order(0, int(stream))  # Once it is gone, the default stream would no longer wait for its work.
            gpu.ordered_streams.discard(int(stream))
            api.cuStreamDestroy(stream)

        gpu.release_later(self, destroy)


class GpuEvent:
    def __init__(self, gpu: Gpu, monitor: Monitor) -> None:
        self._gpu, self._monitor = gpu, monitor
        event = self._event = int(gpu.enter_and_call(api.cuEventCreate, api.CUevent_flags.CU_EVENT_DEFAULT))
        gpu.release_later(self, lambda: api.cuEventDestroy(event))

    def record(self, stream: Stream) -> None:
        self._gpu.enqueue(self._gpu.calls.record_event, self._event, stream or LEGACY_STREAM)

    def hold_back(self, stream: Stream) -> None:
        self._gpu.enqueue(self._gpu.calls.await_event, stream or LEGACY_STREAM, self._event, 0)

    def is_done(self) -> bool:
        with self._gpu.current():
            status = self._gpu.calls.query_event(self._event)
        if status and status != BUSY:
            raise self._gpu.failure(api.CUresult(status), "asking after an event")
        if not status and self._monitor.attention[0]:  # A download before the event may hold a faulted launch's data.
            self._monitor.report(has_waited=False)
        return not status

    def synchronize(self) -> None:
        with self._gpu.current():
            self._gpu.wait_for_event(self._event)
        if self._monitor.attention[0]:
            self._monitor.report()

    def milliseconds_until(self, later: "GpuEvent") -> float:
        return self._gpu.enter_and_call(api.cuEventElapsedTime, self._event, later._event)


class GpuGraph:
    def __init__(self, gpu: Gpu, monitor: Monitor, steps: Sequence[Step]) -> None:
        """The driver's capture is open only in here, so nothing that the user's code does can spoil it."""
        self._gpu, self._monitor, self._steps, queue = gpu, monitor, steps, GpuQueue(gpu, is_independent=True)
        printing_captures = monitor.printing_captures
        with gpu.current():
            gpu.call(api.cuStreamBeginCapture, queue.handle, RELAXED)
            gpu.open_captures += 1
            try:
                for step in steps:
                    step(queue.handle)
            finally:
                gpu.open_captures -= 1
                _, graph = api.cuStreamEndCapture(queue.handle)
            executable = self._executable = gpu.call(api.cuGraphInstantiate, graph, 0)
            api.cuGraphDestroy(graph)
        self._prints = monitor.printing_captures != printing_captures
        gpu.release_when_idle(self, lambda: api.cuGraphExecDestroy(executable), GRAPH_WEIGHT_BYTES)

    def __call__(self, stream: Stream) -> None:
        gpu, monitor = self._gpu, self._monitor
        if monitor.attention[0]:
            monitor.report(stream, has_waited=False)
        with monitor.output_lock(self._prints), gpu.current():
            monitor.note_replay()
            gpu.call(api.cuGraphLaunch, self._executable, stream or LEGACY_STREAM)
            if self._prints:
                gpu.wait(stream)
                monitor.report(stream)
