"""Puts work on the right stream, in order with whoever else uses its memory; or into the graph being captured."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from nbgpu.backend import DEFAULT_STREAM, Backend, Step, Stream
from nbgpu.errors import ArgumentError, LaunchError
from nbgpu.runtime.scalars import describe

LEGACY_STREAM = 1  # How the exchange protocols spell the default stream.


class Loan(NamedTuple):
    """Another library's array, as a NumPy array or a buffer over the same memory."""

    array: Any
    stream: Callable[[], Stream] | None = None  # Returns the one that its owner works on just now.
    note_write: Callable[[], None] | None = None
    is_read_only: bool = False
    is_on_trust: bool = False  # Its owner does not order its later work, or its freeing, after ours.


class Uses(NamedTuple):
    """The memory that some work touches."""

    loans: Sequence[Loan] = ()
    written: Sequence[Loan] = ()
    own: Sequence[object] = ()  # Ours, which is allocated and freed in the default stream's order.


class Recording(NamedTuple):
    steps: list[Step]
    uses: list[Uses]


class _Recordings(threading.local):
    def __init__(self) -> None:
        self.open: dict[Backend, Recording] = {}


RECORDINGS = _Recordings()


def refuse_in_capture(backend: Backend, what: str) -> None:
    if backend in RECORDINGS.open:
        raise LaunchError(
            f"{what} cannot be captured in a graph\n  Use buffers and host buffers inside `capture()`, and "
            "do the rest outside."
        )


class Route:
    """The stream for one piece of work."""

    def __init__(self, backend: Backend, wanted: Any, uses: Uses) -> None:
        self._backend, self._uses = backend, uses
        owners = {loan.stream(): loan for loan in uses.loans if loan.stream and loan.array._backend is backend}
        leaders = [stream for stream, loan in owners.items() if not loan.is_on_trust]
        self.stream = next(iter(leaders), DEFAULT_STREAM) if wanted is None else handle_of(wanted, backend)
        is_ours = self.stream == DEFAULT_STREAM or hasattr(wanted, "_queue")
        self._others = {*owners, *([DEFAULT_STREAM] if uses.own else [])} - {
            self.stream,
            *([DEFAULT_STREAM] if is_ours else []),
        }
        self.recording = RECORDINGS.open.get(backend)
        self.is_captured = self.recording is not None or backend.is_capturing(self.stream)
        # Whether the same work could go straight to the driver another time.
        self.is_direct = not (self._others or self.is_captured or any(loan.is_on_trust for loan in uses.loans)) and (
            is_ours or wanted is None
        )

    def run(self, step: Step, code: object = None) -> None:
        """`code` is what must live as long as a graph that holds the step."""
        backend, uses = self._backend, self._uses
        if self.recording is not None:
            self.recording.steps.append(step)
            self.recording.uses.append(uses)
            return
        for loan in uses.written:
            if loan.note_write:
                loan.note_write()
        others = () if self.is_captured else self._others
        for other in others:
            backend.order(self.stream, other)
        step(self.stream)
        # This also stops the owner's allocator from reusing the memory too early.
        for other in others:
            backend.order(other, self.stream)
        on_trust = [loan for loan in uses.loans if loan.is_on_trust]
        for owner in [*on_trust, *([code, *uses.own] if self.is_captured else [])]:
            backend.keep(owner, self.stream)
        if any(loan.is_on_trust for loan in uses.written) and not self.is_captured:
            backend.synchronize(self.stream)


def handle_of(stream: Any, backend: Backend) -> Stream:
    if hasattr(stream, "_queue") and stream._backend is not backend:
        raise ArgumentError(f"the stream belongs to {stream._backend.spec}, but the work is on {backend.spec}")
    if hasattr(stream, "__cuda_stream__"):
        handle = stream.__cuda_stream__()[1]
    else:  # Older versions of PyTorch and CuPy. A bare number is refused: a wrong one would crash the process.
        handle = (
            getattr(stream, "cuda_stream", getattr(stream, "ptr", None)) if hasattr(stream, "synchronize") else None
        )
    if not isinstance(handle, int):
        raise ArgumentError(f"stream needs a stream of nbgpu's, PyTorch's or CuPy's, but got {describe(stream)}")
    return DEFAULT_STREAM if handle == LEGACY_STREAM else handle
