"""Streams, events and graphs."""

from typing import Any, Self

from nbgpu.backend import DEFAULT_STREAM, Backend, Step
from nbgpu.errors import ArgumentError, LaunchError, entry_point
from nbgpu.runtime import shortcut
from nbgpu.runtime.ordering import RECORDINGS, Recording, Route, Uses, handle_of, refuse_in_capture
from nbgpu.runtime.scalars import describe


class DeviceEvent:
    """A point in a stream."""

    def __init__(self, backend: Backend) -> None:
        self._backend, self._event, self._is_recorded = backend, backend.create_event(), False

    @entry_point
    def record(self, stream: Any = None) -> Self:
        """Marks what is now queued on `stream`, or on the default one."""
        if self._backend not in RECORDINGS.open:  # A graph runs its steps one after another anyway.
            self._event.record(DEFAULT_STREAM if stream is None else handle_of(stream, self._backend))
            self._is_recorded = True
        return self

    @entry_point
    def is_done(self) -> bool:
        return self._event.is_done()

    @entry_point
    def synchronize(self) -> None:
        refuse_in_capture(self._backend, "waiting for an event")
        self._event.synchronize()

    @entry_point
    def elapsed_ms(self, later: "DeviceEvent") -> float:
        """Waits for both events, and returns the GPU's time from this one to `later`."""
        if not isinstance(later, DeviceEvent) or later._backend is not self._backend:
            raise ArgumentError(f"elapsed_ms needs an event of the same device, but got {describe(later)}")
        if not (self._is_recorded and later._is_recorded):
            raise ArgumentError("elapsed_ms needs both events to have been recorded, outside any capture")
        self.synchronize()
        later.synchronize()
        return self._event.milliseconds_until(later._event)


class DeviceStream:
    """A queue whose work may overlap other streams'. Work given no stream is ordered with that of all of them."""

    def __init__(self, backend: Backend, priority: int) -> None:
        self._backend, self._queue = backend, backend.create_stream(priority)

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._queue.handle

    @entry_point
    def synchronize(self) -> None:
        refuse_in_capture(self._backend, "waiting for a stream")
        self._backend.synchronize(self._queue.handle)

    @entry_point
    def record_event(self, event: DeviceEvent | None = None) -> DeviceEvent:
        return self._own(DeviceEvent(self._backend) if event is None else event).record(self)

    @entry_point
    def wait_event(self, event: DeviceEvent) -> None:
        """Holds back the work that is queued from now on, until the event has happened."""
        self._own(event)._event.hold_back(self._queue.handle)

    def _own(self, event: DeviceEvent) -> DeviceEvent:
        if not isinstance(event, DeviceEvent) or event._backend.api != self._backend.api:
            raise ArgumentError(f"this needs an event of {self._backend.spec}, but got {describe(event)}")
        return event


class DeviceGraph:
    """Records the launches and copies of a `with` block, without running them, to be replayed at the cost of one."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._step: Step | None = None
        self._uses = Uses()

    @entry_point
    def __enter__(self) -> Self:
        refuse_in_capture(self._backend, "another capture")
        RECORDINGS.open[self._backend] = Recording([], [])
        shortcut.forget_plans()
        return self

    @entry_point
    def __exit__(self, error: object, *_: object) -> None:
        steps, uses = RECORDINGS.open.pop(self._backend)
        if error is None:
            self._step = self._backend.create_graph(steps)
            self._uses = Uses(
                [loan for each in uses for loan in each.loans],
                [loan for each in uses for loan in each.written],
                [memory for each in uses for memory in each.own],
            )

    @entry_point
    def replay(self, stream: Any = None) -> None:
        """Runs the work again, on whatever its buffers now hold. Scalars keep their captured values."""
        if self._step is None:
            raise LaunchError("this graph has no work to replay: its `with` block has not ended well")
        refuse_in_capture(self._backend, "a replay")
        Route(self._backend, stream, self._uses).run(self._step, self)
