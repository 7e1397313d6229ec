"""Puts work on the right stream, in order with whoever else uses its memory; or into the graph being captured."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from nbgpu.backend import DEFAULT_STREAM, Backend, Step, Stream
from nbgpu.errors import ArgumentError, LaunchError
from nbgpu.runtime.device_array import StridedArray
from nbgpu.runtime.interop.extractors import captured_by_torch, torch_stream_probe
from nbgpu.wording import describe

LEGACY_STREAM = 1  # How the exchange protocols spell the default stream.


class Loan(NamedTuple):
    """Another library's array, as a NumPy array or a `DeviceArray` over the same memory."""

    array: Any
    stream: Callable[[], Stream] | None = None  # Returns the one that its owner works on just now.
    note_write: Callable[[], None] | None = None
    is_read_only: bool = False
    is_unordered: bool = False  # Its owner does not order its later work, or its freeing, after ours.
    strided: StridedArray | None = None  # If `array` is only the span of the real one.


class MemoryUses(NamedTuple):
    """The memory that some work touches."""

    loans: Sequence[Loan] = ()
    written: Sequence[Loan] = ()
    own: Sequence[object] = ()  # Ours, which is allocated and freed in the default stream's order.


class OwnStream:
    """A stream that the driver orders with the default one."""

    def __init__(self, backend: Backend, priority: int) -> None:
        self.backend, self.queue = backend, backend.create_stream(priority)

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.queue.handle


class Recording(NamedTuple):
    """The work that a capture has gathered so far."""

    steps: list[Step]
    uses: list[MemoryUses]


class _ThreadState(threading.local):
    """The `with` blocks that this thread is in."""

    def __init__(self) -> None:
        self.recordings: dict[Backend, Recording] = {}
        self.mappings: list[tuple[Backend, Callable[[], None]]] = []


THREAD = _ThreadState()
OPEN_BLOCKS: list[None] = []  # One item for each, in any thread. The fast path stands aside while there are any.


@contextlib.contextmanager
def recording(backend: Backend) -> Iterator[Recording]:
    """Gathers this thread's work on a device, in place of running it."""
    refuse_in_capture(backend, "another capture")
    OPEN_BLOCKS.append(None)
    try:
        THREAD.recordings[backend] = Recording([], [])
        yield THREAD.recordings[backend]
    finally:
        THREAD.recordings.pop(backend, None)
        OPEN_BLOCKS.pop()


@contextlib.contextmanager
def mapping(backend: Backend, merge: Callable[[], None]) -> Iterator[None]:
    """Calls `merge` before and after each piece of this thread's work on a device."""
    OPEN_BLOCKS.append(None)
    THREAD.mappings.append((backend, merge))
    try:
        yield
    finally:
        OPEN_BLOCKS.pop()
        THREAD.mappings.remove((backend, merge))


def merge_mappings(backend: Backend) -> None:
    for owner, merge in THREAD.mappings:
        if owner is backend:
            merge()


def refuse_in_capture(backend: Backend, what: str) -> None:
    if OPEN_BLOCKS and backend in THREAD.recordings:
        raise not_capturable(what)


def not_capturable(what: str) -> LaunchError:
    cure = "Use buffers and host buffers inside the capture, and do the rest outside."
    return LaunchError(f"{what} cannot be captured in a graph\n  {cure}")


class Route:
    """The stream for one piece of work, and the other streams that it must be ordered with."""

    def __init__(self, backend: Backend, wanted: Any, uses: MemoryUses) -> None:
        self._backend, self._uses = backend, uses
        owners = {loan.stream(): loan for loan in uses.loans if loan.stream and loan.array.backend is backend}
        leaders = [stream for stream, loan in owners.items() if not loan.is_unordered]
        # Work that nothing ties to a stream joins PyTorch's capture. Otherwise the graph would silently lack it.
        self._follows_torch = wanted is None and not leaders
        if self._follows_torch:
            self.stream = captured_by_torch(backend)
        else:
            self.stream = leaders[0] if wanted is None else handle_of(wanted, backend)
        self._is_ours = self.stream == DEFAULT_STREAM or isinstance(wanted, OwnStream)
        others = {*owners, *([DEFAULT_STREAM] if uses.own else [])}
        self._others = others - {self.stream, *([DEFAULT_STREAM] if self._is_ours else [])}
        self._recording = THREAD.recordings.get(backend)
        self.is_captured = self._recording is not None or backend.is_capturing(self.stream)
        self.unordered_count = sum(loan.is_unordered for loan in uses.loans)

    def run(self, step: Step, code: object = None) -> None:
        """`code` is what must live as long as a graph that holds the step."""
        backend, uses = self._backend, self._uses
        if self._recording is not None:
            self._recording.steps.append(step)
            self._recording.uses.append(uses)
            return
        for loan in uses.written:
            if loan.note_write:
                loan.note_write()
        if self.is_captured:
            step(self.stream)
        else:
            merge_mappings(backend)
            _in_order(backend, self.stream, self._others, lambda: step(self.stream))
            merge_mappings(backend)
        unordered = [loan for loan in uses.loans if loan.is_unordered]
        if self.is_captured:
            for owner in [*unordered, code, *uses.own]:
                backend.keep(owner, self.stream)
        else:
            self.releaser()(unordered)

    def releaser(self) -> Callable[[Sequence[Loan]], None]:
        """Returns what must follow work on this route, and takes the loans whose owners know nothing of that work."""
        backend, stream, waits = self._backend, self.stream, any(loan.is_unordered for loan in self._uses.written)

        def release(unordered: Sequence[Loan]) -> None:
            if waits:
                backend.synchronize(stream)
            elif unordered:
                backend.keep(unordered, stream)

        return release

    def repeater(self, work: Callable[[], object]) -> tuple[Callable[[], object] | None, Callable[[], object]]:
        """Returns a test, and what does `work` on this route again while that test gives a false result.

        Neither holds any array. A true result from the second means that nothing was done, as during a capture.
        """
        backend, stream, others = self._backend, self.stream, self._others
        run: Callable[[], object] = work
        if others or not self._is_ours:

            def run() -> object:
                return backend.is_capturing(stream) or _in_order(backend, stream, others, work)

        probe = torch_stream_probe(backend) if self._follows_torch else None
        if probe and probe():
            return None, lambda: captured_by_torch(backend) or run()
        return probe, run


def _in_order(backend: Backend, stream: Stream, others: set[Stream], work: Callable[[], object]) -> object:
    for other in others:
        backend.order(stream, other)
    result = work()
    # This also stops the owner's allocator from reusing the memory too early.
    for other in others:
        backend.order(other, stream)
    return result


def handle_of(stream: Any, backend: Backend) -> Stream:
    if isinstance(stream, OwnStream) and stream.backend is not backend:
        raise ArgumentError(f"the stream belongs to {stream.backend.spec}, but the work is on {backend.spec}")
    if hasattr(stream, "__cuda_stream__"):
        handle = stream.__cuda_stream__()[1]
    else:  # Older versions of PyTorch and CuPy. A bare number is refused: a wrong one would crash the process.
        is_stream = hasattr(stream, "synchronize")
        handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", None)) if is_stream else None
    if not isinstance(handle, int):
        raise ArgumentError(f"stream needs a stream of nbgpu's, PyTorch's or CuPy's, but got {describe(stream)}")
    return DEFAULT_STREAM if handle == LEGACY_STREAM else handle
