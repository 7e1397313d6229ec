"""Streams, events and graphs."""

import contextlib
from typing import Any, Self

from nbgpu.backend import DEFAULT_STREAM, Backend, Step
from nbgpu.errors import ArgumentError, LaunchError, entry_point
from nbgpu.runtime.interop.stream_order import (
    THREAD,
    MemoryUses,
    OwnStream,
    Route,
    handle_of,
    recording,
    refuse_in_capture,
)
from nbgpu.wording import describe


class DeviceEvent:
    """A point in a stream."""

    def __init__(self, backend: Backend) -> None:
        self.backend, self._event = backend, backend.create_event()
        self._is_recorded = False

    @entry_point
    def record(self, stream: Any = None) -> Self:
        """Marks what is now queued on `stream`, or on the default one."""
        if self.backend not in THREAD.recordings:  # A graph runs its steps one after another anyway.
            self._event.record(DEFAULT_STREAM if stream is None else handle_of(stream, self.backend))
            self._is_recorded = True
        return self

    @entry_point
    def is_done(self) -> bool:
        return self._event.is_done()

    @entry_point
    def synchronize(self) -> None:
        refuse_in_capture(self.backend, "waiting for an event")
        self._event.synchronize()

    @entry_point
    def elapsed_ms(self, later: "DeviceEvent") -> float:
        """Waits for both events, and returns the GPU's time from this one to `later`."""
        if not isinstance(later, DeviceEvent) or later.backend is not self.backend:
            raise ArgumentError(f"elapsed_ms needs an event of the same device, but got {describe(later)}")
        if not (self._is_recorded and later._is_recorded):
            raise ArgumentError("elapsed_ms needs both events to have been recorded, outside any capture")
        self.synchronize()
        later.synchronize()
        return self._event.milliseconds_until(later._event)


class DeviceStream(OwnStream):
    """A queue whose work may overlap other streams'. Work given no stream is ordered with that of all of them."""

    @entry_point
    def synchronize(self) -> None:
        refuse_in_capture(self.backend, "waiting for a stream")
        self.backend.synchronize(self.queue.handle)

    @entry_point
    def record_event(self, event: DeviceEvent | None = None) -> DeviceEvent:
        return self._own(DeviceEvent(self.backend) if event is None else event).record(self)

    @entry_point
    def wait_event(self, event: DeviceEvent) -> None:
        """Holds back the work that is queued from now on, until the event has happened."""
        self._own(event)._event.hold_back(self.queue.handle)

    def _own(self, event: DeviceEvent) -> DeviceEvent:
        if not isinstance(event, DeviceEvent) or event.backend.api != self.backend.api:
            raise ArgumentError(f"this needs an event of {self.backend.spec}, but got {describe(event)}")
        return event


class DeviceGraph:
    """Records the launches and copies of a `with` block, without running them, to be replayed at the cost of one."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._step: Step | None = None
        self._uses, self._block = MemoryUses(), contextlib.ExitStack()

    @entry_point
    def __enter__(self) -> Self:
        self._recording = self._block.enter_context(recording(self.backend))
        return self

    @entry_point
    def __exit__(self, error: object, *_: object) -> None:
        self._block.close()
        steps, uses = self._recording
        if error is None:
            self._step = self.backend.create_graph(steps)
            self._uses = MemoryUses(
                [loan for each in uses for loan in each.loans],
                [loan for each in uses for loan in each.written],
                [memory for each in uses for memory in each.own],
            )

    @entry_point
    def replay(self, stream: Any = None) -> None:
        """Runs the work again, on whatever its buffers now hold. Scalars keep their captured values."""
        if self._step is None:
            raise LaunchError("this graph has no work to replay: its `with` block has not ended well")
        refuse_in_capture(self.backend, "a replay")
        Route(self.backend, stream, self._uses).run(self._step, self)
