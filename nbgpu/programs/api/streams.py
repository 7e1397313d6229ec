"""Streams and events."""

import ctypes
import time
from dataclasses import dataclass
from typing import ClassVar

from nbgpu.backend import Event, Step, Stream
from nbgpu.programs.api.state import Graph, ProgramStream, Runtime
from nbgpu.programs.api.table import Address, CallFailed, Handle, Int, Status, api, put

NON_BLOCKING, DISABLE_TIMING = 1, 2  # A stream's flag, and an event's.
PRIORITIES = (0, -5)  # The least urgent and the most, as on every GPU from Ampere on.
HostFunction = ctypes.CFUNCTYPE(None, ctypes.c_uint64)
StreamCallback = ctypes.CFUNCTYPE(None, ctypes.c_uint64, ctypes.c_int, ctypes.c_uint64)


@dataclass(eq=False)
class ProgramEvent:
    noun: ClassVar[str] = "an event"
    event: Event
    can_time: bool
    host_seconds: float | None = None  # When it was last recorded.
    capture: Graph | None = None  # What its stream was being captured into at that time.
    captured: frozenset[int] = frozenset()

    def record(self, stream: Stream) -> None:
        self.event.record(stream)
        self.host_seconds = time.perf_counter()


@api("cudaStreamCreate")
def create_stream(runtime: Runtime, result: Address) -> None:
    create_stream_with_priority(runtime, result, 0, 0)


@api("cudaStreamCreateWithFlags")
def create_stream_with_flags(runtime: Runtime, result: Address, flags: Int) -> None:
    create_stream_with_priority(runtime, result, flags, 0)


@api("cudaStreamCreateWithPriority")
def create_stream_with_priority(runtime: Runtime, result: Address, flags: Int, priority: Int) -> None:
    priority = min(max(priority, PRIORITIES[1]), PRIORITIES[0])
    queue = runtime.backend.create_stream(priority, is_blocking=not flags & NON_BLOCKING)
    put(result, runtime.new_handle(ProgramStream(queue, flags, priority)))


@api("cudaDeviceGetStreamPriorityRange")
def priority_range(runtime: Runtime, least_result: Address, greatest_result: Address) -> None:
    for result, priority in zip((least_result, greatest_result), PRIORITIES):
        if result:
            put(result, priority, ctypes.c_int)


@api("cudaStreamGetFlags")
def stream_flags(runtime: Runtime, stream: Handle, result: Address) -> None:
    put(result, runtime.stream(stream).flags, ctypes.c_int)


@api("cudaStreamGetPriority")
def stream_priority(runtime: Runtime, stream: Handle, result: Address) -> None:
    put(result, runtime.stream(stream).priority, ctypes.c_int)


@api("cudaStreamGetDevice")
def stream_device(runtime: Runtime, stream: Handle, result: Address) -> None:
    runtime.stream(stream)
    put(result, 0, ctypes.c_int)


@api("cudaStreamDestroy")
def destroy_stream(runtime: Runtime, stream: Handle) -> None:
    runtime.destroy(stream, ProgramStream)
    runtime.loader.forget_repeats()


@api("cudaStreamSynchronize")
def synchronize_stream(runtime: Runtime, stream: Handle) -> None:
    runtime.backend.synchronize(_running(runtime, stream))


@api("cudaStreamQuery")
def query_stream(runtime: Runtime, stream: Handle) -> Status | None:
    event = runtime.backend.create_event()
    event.record(_running(runtime, stream))
    # An event takes some microseconds to pass through even an idle stream.
    time.sleep(1e-4)
    return None if event.is_done() else Status.NotReady


@api("cudaStreamWaitEvent")
def wait_for_event(runtime: Runtime, stream: Handle, event: Handle) -> None:
    waiting, awaited = runtime.stream(stream), runtime.find(event, ProgramEvent)
    if awaited.capture:  # This is how a second stream joins a capture.
        if awaited.capture.is_open:
            waiting.capture, waiting.captured = awaited.capture, waiting.captured | awaited.captured
            runtime.loader.forget_repeats()
    elif not waiting.capture:
        awaited.event.hold_back(waiting.handle)


@api("cudaLaunchHostFunc")
def launch_host_function(runtime: Runtime, stream: Handle, function: Address, data: Address) -> None:
    runtime.stream(stream).submit(host_step(runtime, function, data))


@api("cudaStreamAddCallback")
def add_callback(runtime: Runtime, stream: Handle, function: Address, data: Address) -> None:
    synchronize_stream(runtime, stream)
    StreamCallback(function)(stream, 0, data)


@api("cudaEventCreate")
def create_event(runtime: Runtime, result: Address) -> None:
    create_event_with_flags(runtime, result, 0)


@api("cudaEventCreateWithFlags")
def create_event_with_flags(runtime: Runtime, result: Address, flags: Int) -> None:
    put(result, runtime.new_handle(ProgramEvent(runtime.backend.create_event(), not flags & DISABLE_TIMING)))


@api("cudaEventDestroy")
def destroy_event(runtime: Runtime, event: Handle) -> None:
    runtime.destroy(event, ProgramEvent)


@api("cudaEventRecord", "cudaEventRecordWithFlags")
def record_event(runtime: Runtime, event: Handle, stream: Handle) -> None:
    recorded, queue = runtime.find(event, ProgramEvent), runtime.stream(stream)
    recorded.capture, recorded.captured = queue.capture, queue.captured
    if not queue.capture:
        recorded.record(queue.handle)


@api("cudaEventSynchronize")
def synchronize_event(runtime: Runtime, event: Handle) -> None:
    runtime.find(event, ProgramEvent).event.synchronize()


@api("cudaEventQuery")
def query_event(runtime: Runtime, event: Handle) -> Status | None:
    return None if runtime.find(event, ProgramEvent).event.is_done() else Status.NotReady


@api("cudaEventElapsedTime")
def elapsed_time(runtime: Runtime, result: Address, start: Handle, end: Handle) -> None:
    """On the simulator it is the time that simulating took, and the user is told so."""
    first, last = runtime.find(start, ProgramEvent), runtime.find(end, ProgramEvent)
    if first.host_seconds is None or last.host_seconds is None:
        raise CallFailed(Status.InvalidResourceHandle, "is given an event that was never recorded")
    if not (first.can_time and last.can_time):
        raise CallFailed(Status.InvalidResourceHandle, "is given an event that has cudaEventDisableTiming")
    if not (first.event.is_done() and last.event.is_done()):
        raise CallFailed(Status.NotReady, "is given an event that is still queued", "Call cudaEventSynchronize first.")
    if runtime.backend.can_time:
        put(result, first.event.milliseconds_until(last.event), ctypes.c_float)
    else:
        put(result, 1000 * (last.host_seconds - first.host_seconds), ctypes.c_float)


def host_step(runtime: Runtime, function: int, data: int) -> Step:
    def step(stream: Stream) -> None:
        runtime.backend.synchronize(stream)
        HostFunction(function)(data)

    return step


def _running(runtime: Runtime, handle: int) -> Stream:
    stream = runtime.stream(handle)
    if stream.capture:
        cure = "Its work runs only when the graph is launched. Call cudaStreamEndCapture first."
        raise CallFailed(Status.StreamCaptureUnsupported, "waits for a stream that is being captured", cure)
    return stream.handle
