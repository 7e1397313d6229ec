"""One GPU's context: keeps it current, waits for it, and releases what Python has dropped."""

import collections
import contextlib
import ctypes
import functools
import os
import sys
import time
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from cuda.bindings import driver as api

from nbgpu.backend import DEFAULT_STREAM, Stream
from nbgpu.cuda.driver import bound, call, failure
from nbgpu.dtypes import Array
from nbgpu.errors import DeviceError
from nbgpu.info import Info

# After one of these, every later call in the process fails too.
FATAL = {
    f"CUDA_ERROR_{name}"
    for name in (
        *("ILLEGAL_ADDRESS", "MISALIGNED_ADDRESS", "INVALID_ADDRESS_SPACE", "ILLEGAL_INSTRUCTION", "INVALID_PC"),
        *("HARDWARE_STACK_ERROR", "ASSERT", "LAUNCH_FAILED", "LAUNCH_TIMEOUT", "ECC_UNCORRECTABLE"),
        *("TENSOR_MEMORY_LEAK", "CONTAINED"),
    )
}
# The bindings read a stream of zero as the thread's own, if an environment variable says so.
LEGACY_STREAM = 1
NOT_READY, RELAXED = api.CUresult.CUDA_ERROR_NOT_READY, int(api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
BUSY, CAPTURE_IMPLICIT = int(NOT_READY), int(api.CUresult.CUDA_ERROR_STREAM_CAPTURE_IMPLICIT)
MEMORY_TYPE = int(api.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE)
Word = ctypes.c_uint64 * 1
FORKS: list[None] = []  # Not empty in a child of a process that used a GPU.
SPIN_SECONDS = 0.002
LONGEST_NAP_SECONDS = 0.005
RECENT_KERNELS = 4
# Some things can be released only when the whole GPU is idle. They wait until this many bytes' worth have gathered.
IDLE_GARBAGE_BYTES = 256 << 20


class Finalizer(weakref.ref[Any]):
    """Its callback only queues it, and is not Python code: that could run on any thread, and swallow an interrupt."""

    __slots__ = ("release",)
    release: Callable[[], object]


class BareCalls:
    """The driver's functions for copies and for the order of streams. The bindings would take longer than they do."""

    def __init__(self) -> None:
        self.upload, self.download = bound("cuMemcpyHtoDAsync_v2"), bound("cuMemcpyDtoHAsync_v2")
        self.copy, self.fill = bound("cuMemcpyDtoDAsync_v2"), bound("cuMemsetD8Async")
        self.query, self.is_capturing = bound("cuStreamQuery"), bound("cuStreamIsCapturing")
        self.record_event, self.query_event = bound("cuEventRecord"), bound("cuEventQuery")
        self.await_event, self.describe_pointer = bound("cuStreamWaitEvent"), bound("cuPointerGetAttribute")
        self.get_context, self.swap_capture_mode = bound("cuCtxGetCurrent"), bound("cuThreadExchangeStreamCaptureMode")


class Current:
    """Makes a context the calling thread's. One that belongs to another device is put back afterwards."""

    __slots__ = ("_mode", "_previous", "_swap_mode")

    def __init__(self, context: int, calls: BareCalls) -> None:
        if FORKS:
            raise DeviceError("a forked process cannot use its parent's GPU\n  Start processes with `spawn` instead.")
        calls.get_context(word := Word())
        self._previous = 0
        if word[0] != context:
            self._previous = word[0]
            call(api.cuCtxSetCurrent, context)
        # In any other mode, an allocation or a wait of ours would ruin a graph that some library is capturing.
        word[0] = RELAXED
        self._swap_mode, self._mode = calls.swap_capture_mode, word
        self._swap_mode(word)

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._swap_mode(self._mode)
        if self._previous:
            api.cuCtxSetCurrent(self._previous)


class Gpu:
    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self.device = call(api.cuDeviceGet, ordinal)
        # The primary context is the one that PyTorch and CuPy use. It is never released: that would reset it.
        self._context = call(api.cuDevicePrimaryCtxRetain, self.device)
        self.calls, self.context_address = BareCalls(), int(self._context)
        self.current = functools.partial(Current, self.context_address, self.calls)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=lambda: FORKS.append(None))
        # The monitor sets these. `while_waiting` says whether it had work; `on_interrupt` takes a test for idleness.
        self.while_waiting: Callable[[], bool] = bool
        self.on_interrupt: Callable[[Callable[[], bool]], object] = bool
        self.has_fault_or_output: Callable[[], bool] = bool
        self.open_captures = 0  # Our own.
        self.ordered_streams: set[Stream] = set()  # Those that wait for the default stream, as it does for them.
        self._spare_events: list[int] = []
        self._finalizers: dict[int, Finalizer] = {}
        self._garbage: collections.deque[Finalizer] = collections.deque()
        self._idle_garbage: collections.deque[tuple[Callable[[], object], int]] = collections.deque()
        self._kept: collections.deque[tuple[int, object]] = collections.deque()
        self._kept_for_graphs: dict[int, object] = {}
        self._unchecked: dict[str, None] = {}
        self.info = self._describe()
        # For our own small copies, which must neither wait for the user's work nor join a graph.
        self.side_stream = self.enter_and_call(api.cuStreamCreate, api.CUstream_flags.CU_STREAM_NON_BLOCKING)

    def attribute(self, name: str) -> int:
        key = getattr(api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return call(api.cuDeviceGetAttribute, key, self.device)

    @functools.cached_property
    def attributes(self) -> dict[str, int]:
        """The bindings may name attributes that are newer than the driver, which refuses them."""
        keys = api.CUdevice_attribute.__members__
        answers = {name: api.cuDeviceGetAttribute(key, self.device) for name, key in keys.items()}
        return {
            name.removeprefix("CU_DEVICE_ATTRIBUTE_"): value for name, (status, value) in answers.items() if not status
        }

    def call(self, function: Any, *arguments: object) -> Any:
        status, *results = function(*arguments)
        if status:
            raise self.failure(status, function.__name__)
        return results[0] if len(results) == 1 else results

    def enter_and_call(self, function: Any, *arguments: object) -> Any:
        with self.current():
            return self.call(function, *arguments)

    def enqueue(self, call: Callable[..., int], *words: object) -> None:
        """Makes one of the `calls` that only queue work. One that waits could ruin a capture, and needs `current`."""
        if FORKS or self.calls.get_context(context := Word()) or context[0] != self.context_address:
            with self.current():
                status = call(*words)
        else:
            status = call(*words)
        if status:
            raise self.failure(api.CUresult(status), "queueing work")

    def _take_event(self) -> int:
        """Returns an event with no timing. Add it to `_spare_events` once nothing will ask after it."""
        try:
            return self._spare_events.pop()
        except IndexError:
            return int(self.enter_and_call(api.cuEventCreate, api.CUevent_flags.CU_EVENT_DISABLE_TIMING))

    def order(self, later: Stream, earlier: Stream) -> None:
        """A stream waits for what the event stands for at that moment, so the event can serve again at once."""
        self.enqueue(self.calls.record_event, event := self._take_event(), earlier or LEGACY_STREAM)
        self.enqueue(self.calls.await_event, later or LEGACY_STREAM, event, 0)
        self._spare_events.append(event)

    def note_unchecked(self, kernel: str) -> None:
        self._unchecked.pop(kernel, None)
        self._unchecked = dict.fromkeys([*self._unchecked, kernel][-RECENT_KERNELS:])

    def failure(self, status: Any, action: str) -> DeviceError:
        if status.name not in FATAL:
            return failure(status, action)
        suspects = (
            f"Among those launched without checks: {', '.join(reversed(self._unchecked))}. " if self._unchecked else ""
        )
        cure = f'{suspects}To find the line, launch with check="always", or set `nbgpu.context().check = "always"`.'
        if status.name.endswith("TIMEOUT"):
            cure = (
                "This GPU drives a display, and its watchdog ends long kernels. Split the work into shorter launches."
            )
        return DeviceError(
            f"{failure(status, 'a kernel')}\n"
            "  This process can no longer use the GPU, through nbgpu, PyTorch or any other library: "
            f"restart it.\n  {cure}"
        )

    def wait(self, stream: Stream = DEFAULT_STREAM) -> None:
        self._poll(self.calls.query, stream or LEGACY_STREAM)

    def wait_for_event(self, event: int) -> None:
        self._poll(self.calls.query_event, event)

    def wait_for_all(self) -> None:
        self.wait()
        due = [self._idle_garbage.popleft() for _ in range(len(self._idle_garbage))]
        self.call(api.cuCtxSynchronize)
        if self.has_fault_or_output():  # Its report may need the modules and memory that are due for release.
            self._idle_garbage += due
            return
        for release, _ in due:
            release()

    def is_capturing(self, stream: Stream) -> bool:
        """The default stream counts as captured while any stream that it is ordered with is."""
        status = self.calls.is_capturing(stream or LEGACY_STREAM, capture := Word())
        return status == CAPTURE_IMPLICIT if status else capture[0] != 0

    def is_pinned(self, host_address: int) -> bool:
        """The driver knows nothing of ordinary memory."""
        return not self.calls.describe_pointer(Word(), MEMORY_TYPE, host_address)

    def may_be_capturing(self) -> bool:
        """Waiting for the whole GPU would ruin any graph, and the driver can be asked only about a given stream."""
        torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
        in_torch = torch is not None and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        in_cupy = cupy is not None and self.is_capturing(cupy.cuda.get_current_stream().ptr)
        return bool(self.open_captures) or in_torch or in_cupy or self.is_capturing(DEFAULT_STREAM)

    def read(self, address: int, size_bytes: int) -> Array:
        content = np.empty(size_bytes, np.uint8)
        self._call_on_side_stream(api.cuMemcpyDtoHAsync, content.ctypes.data, address, size_bytes)
        return content

    def write(self, address: int, content: bytes) -> None:
        self._call_on_side_stream(api.cuMemcpyHtoDAsync, address, content, len(content))

    def clear(self, address: int, size_bytes: int) -> None:
        self._call_on_side_stream(api.cuMemsetD8Async, address, 0, size_bytes)

    def keep(self, owners: object, stream: Stream) -> None:
        if self.is_capturing(stream):  # We cannot know when that graph will go.
            self._kept_for_graphs[id(owners)] = owners
            return
        self.enqueue(self.calls.record_event, event := self._take_event(), stream or LEGACY_STREAM)
        self._kept.append((event, owners))
        self._drop_finished()

    def release_later(self, owner: object, release: Callable[[], object]) -> None:
        """The first `collect` after the owner has gone calls `release`."""
        finalizer = Finalizer(owner, self._garbage.append)
        finalizer.release, self._finalizers[id(finalizer)] = release, finalizer

    def release_when_idle(self, owner: object, release: Callable[[], object], weight_bytes: int) -> None:
        """The same, for what queued work may still use: it also waits until the whole GPU has been idle."""
        self.release_later(owner, functools.partial(self._idle_garbage.append, (release, weight_bytes)))

    def collect(self) -> None:
        if self._kept:
            self._drop_finished()
        if not self._garbage or self.is_capturing(DEFAULT_STREAM):
            return
        with contextlib.suppress(IndexError):
            while True:
                self._finalizers.pop(id(self._garbage.popleft())).release()
        if sum(weight for _, weight in list(self._idle_garbage)) > IDLE_GARBAGE_BYTES and not self.may_be_capturing():
            self.wait_for_all()

    def _poll(self, status_of: Callable[[Any], int], subject: object) -> None:
        """Ctrl-C cannot reach a thread that waits inside the driver."""
        try:
            idle_since = time.perf_counter()
            while (status := status_of(subject)) == BUSY:
                if self.while_waiting():
                    idle_since = time.perf_counter()
                elif (seconds := time.perf_counter() - idle_since) > SPIN_SECONDS:
                    time.sleep(min(seconds / 50, LONGEST_NAP_SECONDS))
        except KeyboardInterrupt:
            self.on_interrupt(lambda: status_of(subject) != BUSY)
            raise
        if status:
            raise self.failure(api.CUresult(status), "waiting for the GPU")

    def _call_on_side_stream(self, function: Any, *arguments: object) -> None:
        self.call(function, *arguments, self.side_stream)
        self.call(api.cuStreamSynchronize, self.side_stream)

    def _drop_finished(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                event, _ = oldest = self._kept.popleft()
                if self.calls.query_event(event) == BUSY:
                    self._kept.appendleft(oldest)
                    return
                self._spare_events.append(event)

    def _describe(self) -> Info:
        x, y, z = (self.attribute(f"MAX_BLOCK_DIM_{axis}") for axis in "XYZ")
        grid_x, grid_y, grid_z = (self.attribute(f"MAX_GRID_DIM_{axis}") for axis in "XYZ")
        transfers_per_second = 2 * 1000 * self.attribute("MEMORY_CLOCK_RATE")  # In kHz, and both edges carry data.
        return Info(
            name=call(api.cuDeviceGetName, 256, self.device).partition(b"\0")[0].decode(),
            compute=(self.attribute("COMPUTE_CAPABILITY_MAJOR"), self.attribute("COMPUTE_CAPABILITY_MINOR")),
            sm_count=self.attribute("MULTIPROCESSOR_COUNT"),
            threads_per_sm=self.attribute("MAX_THREADS_PER_MULTIPROCESSOR"),
            max_blocks_per_multiprocessor=self.attribute("MAX_BLOCKS_PER_MULTIPROCESSOR"),
            shared_memory_per_multiprocessor=self.attribute("MAX_SHARED_MEMORY_PER_MULTIPROCESSOR"),
            reserved_shared_bytes=self.attribute("RESERVED_SHARED_MEMORY_PER_BLOCK"),
            memory_bytes=call(api.cuDeviceTotalMem, self.device),
            l2_bytes=self.attribute("L2_CACHE_SIZE"),
            peak_bandwidth=transfers_per_second * self.attribute("GLOBAL_MEMORY_BUS_WIDTH") / 8 / 1e9,
            warp_size=self.attribute("WARP_SIZE"),
            max_thread_block_size=self.attribute("MAX_THREADS_PER_BLOCK"),
            max_block_dim=(x, y, z),
            max_grid_dim=(grid_x, grid_y, grid_z),
            max_registers_per_block=self.attribute("MAX_REGISTERS_PER_BLOCK"),
            register_file_size=self.attribute("MAX_REGISTERS_PER_MULTIPROCESSOR"),
        )
