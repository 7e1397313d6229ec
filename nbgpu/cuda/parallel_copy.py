"""A `memmove` by several threads at once, for copies of a MiB and up.

Waking a thread can take longer than such a copy, and so can handing it the GIL. So the helpers run native code,
and look for more work for about a millisecond before they sleep. The caller copies too, and never waits for a helper
that has not begun a piece.
"""

import ctypes
import functools
import sys
import threading
from typing import Any

from nbgpu.host import start_thread
from nbgpu.native import (
    S64,
    U64,
    Field,
    Function,
    Record,
    Variable,
    c_library,
    count,
    function,
    jit,
    loop,
    maximum,
    minimum,
    otherwise,
    when,
)
from nbgpu.native.module import NONTEMPORAL, compute, emit
from nbgpu.sizes import CACHE_LINE_BYTES

# A thread that is first to touch a huge page clears all of it, so no piece should share one with another.
SMALLEST_PIECE_BYTES, HUGE_PAGE_BYTES = 64 << 10, 2 << 20
PIECES_FOR_EACH_THREAD, BYTES_FOR_EACH_THREAD = 2, 128 << 10
LINE = f"<{CACHE_LINE_BYTES // 8} x i64>"
IDLE_LOOKS = 2000  # Each gives way to any other thread, and takes about half a microsecond.

GIVE_WAY = Function[None]("give_way", [], None)


class CopyJob(Record):
    """The copy that is under way. Its pieces end at multiples of `piece_bytes` in the destination."""

    unclaimed = Field(S64)  # These two count pieces, and change only atomically. This one may go below zero.
    unfinished = Field(S64)
    destination = Field(U64)
    source = Field(U64)
    size_bytes = Field(U64)
    piece_bytes = Field(U64)
    skips_caches = Field(U64)
    give_way = Field(U64)  # The system's function that lets another thread run.


def _counter(job: CopyJob, name: str) -> str:
    return compute(f"inttoptr {(U64(job) + getattr(CopyJob.struct, name).offset).typed} to i64*")


def _read(job: CopyJob, name: str) -> S64:
    return S64.named(compute(f"load atomic i64, i64* {_counter(job, name)} seq_cst, align 8"))


def _change(job: CopyJob, name: str, operation: str, operand: S64) -> S64:
    """Returns the counter's old value."""
    return S64.named(compute(f"atomicrmw {operation} i64* {_counter(job, name)}, {operand.typed} seq_cst"))


@function
def _copy_past_caches(destination: U64, source: U64, size_bytes: U64) -> None:
    head_bytes = minimum(-destination % CACHE_LINE_BYTES, size_bytes)
    line_count = (size_bytes - head_bytes) // CACHE_LINE_BYTES
    c_library.memmove(destination, source, head_bytes)
    for line in count(line_count):
        offset = head_bytes + line * CACHE_LINE_BYTES
        to, start = (compute(f"inttoptr {(base + offset).typed} to {LINE}*") for base in (destination, source))
        content = compute(f"load {LINE}, {LINE}* {start}, align 1")
        emit(f"store {LINE} {content}, {LINE}* {to}, align {CACHE_LINE_BYTES}, {NONTEMPORAL}")
    done_bytes = head_bytes + line_count * CACHE_LINE_BYTES
    c_library.memmove(destination + done_bytes, source + done_bytes, size_bytes - done_bytes)
    emit("fence seq_cst")


@function
def _copy_pieces(job: CopyJob) -> None:
    with loop() as pieces:
        number = _change(job, "unclaimed", "sub", S64(1)) - 1
        pieces.leave_if(number < 0)
        # Only now may the other fields be read: the job cannot end before this piece does.
        start = (job.destination // job.piece_bytes + U64(number)) * job.piece_bytes
        first, end = maximum(start, job.destination), minimum(start + job.piece_bytes, job.destination + job.size_bytes)
        piece = first, job.source + (first - job.destination), end - first
        with when(job.skips_caches != 0):
            _copy_past_caches(*piece)
        with otherwise():
            c_library.memmove(*piece)
        _change(job, "unfinished", "sub", S64(1))


@function
def _lead(job: CopyJob, destination: U64, source: U64, size_bytes: U64, piece_bytes: U64, skips_caches: U64) -> None:
    job.skips_caches = skips_caches
    job.destination, job.source, job.size_bytes, job.piece_bytes = destination, source, size_bytes, piece_bytes
    piece_count = S64((destination + size_bytes - 1) // piece_bytes - destination // piece_bytes + 1)
    _change(job, "unfinished", "xchg", piece_count)
    _change(job, "unclaimed", "xchg", piece_count)
    _copy_pieces(job)
    with loop() as looks:
        looks.leave_if(_read(job, "unfinished") == 0)
        GIVE_WAY.call_at(job.give_way)


@function
def _help(job: CopyJob) -> None:
    looks_left = Variable(S64(IDLE_LOOKS))
    with loop() as looks:
        looks.leave_if(looks_left.value == 0)
        with when(_read(job, "unclaimed") > 0):
            _copy_pieces(job)
            looks_left.value = IDLE_LOOKS
        with otherwise():
            GIVE_WAY.call_at(job.give_way)
            looks_left.value -= 1


class ParallelCopier:
    """Owns the helpers. One thread at a time may use it."""

    def __init__(self, most_threads: int) -> None:
        self._code = jit.build_functions(_lead, _help)
        self._most_threads, self._helper_count = most_threads, 0
        self._sleepers: list[threading.Lock] = []  # Releasing one wakes its helper.
        self._job = c_library.allocate_zeros(1, CopyJob.stride)  # Never freed: a helper may be looking as Python exits.
        CopyJob.struct.from_address(self._job).give_way = ctypes.cast(_give_way(), ctypes.c_void_p).value
        self._lead = functools.partial(self._code[_lead], self._job)

    def wake(self, size_bytes: int) -> None:
        """Gets helpers ready for copies of about that size, which are to follow at once."""
        wanted = min(self._most_threads, size_bytes // BYTES_FOR_EACH_THREAD) - 1
        for _ in range(min(wanted, self._helper_count) - self._helper_count + len(self._sleepers)):
            self._sleepers.pop().release()
        while self._helper_count < wanted and start_thread(self._serve, "transfers", daemon=True):
            self._helper_count += 1

    def copy(self, destination: int, source: int, size_bytes: int, *, skips_caches: bool) -> None:
        """The two must not overlap, or be empty."""
        share_bytes, piece_bytes = size_bytes // self._most_threads, HUGE_PAGE_BYTES
        if share_bytes < HUGE_PAGE_BYTES:
            piece_bytes = max(1 << (share_bytes // PIECES_FOR_EACH_THREAD).bit_length() >> 1, SMALLEST_PIECE_BYTES)
        self.wake(size_bytes)
        self._lead(destination, source, size_bytes, piece_bytes, skips_caches)

    def _serve(self) -> None:
        (alarm := threading.Lock()).acquire()
        while True:
            self._code[_help](self._job)
            self._sleepers.append(alarm)
            alarm.acquire()


def _give_way() -> Any:
    return ctypes.CDLL("kernel32").SwitchToThread if sys.platform == "win32" else c_library.LIBRARY.sched_yield
