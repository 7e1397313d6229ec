"""Estimates the candidates of a search with a budget, in several processes where that pays.

Most of an estimate is Python, so threads would take turns at it. `multiprocessing` would either fork, which is unsafe
beside CUDA and LLVM, or run the user's script again.
"""

import collections
import contextlib
import math
import pickle
import queue
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

from nbgpu.errors import Error
from nbgpu.host import ThreadPool, core_count, end_child, import_path, reply_pipe, start_child
from nbgpu.info import Info
from nbgpu.measure import counts
from nbgpu.measure.arguments import Snapshot
from nbgpu.measure.autotune import remembering
from nbgpu.measure.autotune.deadline import TimeIsUp, deadline
from nbgpu.measure.autotune.trials import Arguments, Job
from nbgpu.measure.candidates import Candidate
from nbgpu.measure.profiling.report import Detail
from nbgpu.runtime.context import DeviceContext, context, set_device

MOST_PROCESSES, FEWEST_ESTIMATES_EACH = 16, 8
PROCESS_BYTES, COPIES_OF_ARGUMENTS = 400 << 20, 3  # What each process needs.
COMMAND = (sys.executable, "-P", "-c", f"import {__name__} as module; module.serve()")


class Estimator:
    """Owns the child processes, and a thread to wait for each. What no child can estimate is estimated here."""

    def __init__(self, job: Job, arguments: Arguments, info: Info, expected_count: int) -> None:
        self._job, self._arguments, self._info, self._expected_count = job, arguments, info, expected_count
        self._threads = ThreadPool(MOST_PROCESSES, "estimates")
        self._children: list[_Child] | None = None  # They start when the first estimate is missing from the disk.
        self._idle = queue.SimpleQueue[_Child]()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for child in self._children or ():
            child.close()

    def estimates(self, candidates: Sequence[Candidate]) -> Iterator[float]:
        """Yields each one's milliseconds, or infinity if it does not compile, launch or run on the simulator."""
        started = collections.deque[Callable[[], float]]()
        for candidate in candidates:
            started.append(self._start(candidate))
            if len(started) > 2 * len(self._children or ()):  # Each may hold a copy of the arguments.
                yield started.popleft()()
        for finish in started:
            yield finish()

    def _start(self, candidate: Candidate) -> Callable[[], float]:
        """Returns a function that waits for the estimate."""
        args = self._arguments.of(candidate)
        key = remembering.estimate_key(self._job, candidate, args, self._info)
        if known := remembering.recall_estimate(key):
            return lambda: known
        if self._children is None:
            self._start_children(candidate)
        future = self._children and self._threads.submit(self._ask_child, self._arguments.pickled(candidate), candidate)

        def finish() -> float:
            milliseconds = (future and future.result()) or rough_estimate(self._job, args, candidate)
            if milliseconds < math.inf:
                remembering.store_estimate(key, milliseconds)
            return milliseconds

        return finish

    def _start_children(self, candidate: Candidate) -> None:
        """Starts as many as the work, the cores and the memory are enough for. One alone would gain nothing."""
        import psutil  # It is slow to import.

        self._children = []
        cores = core_count()
        if (wanted := min(self._expected_count // FEWEST_ESTIMATES_EACH, cores, MOST_PROCESSES)) < 2:
            return
        with contextlib.suppress(pickle.PicklingError, AttributeError, TypeError):  # A local class does not pickle.
            job = Job(self._job.kernel, (), self._job.variables, timeout=self._job.timeout)
            setup = pickle.dumps(self._info) + pickle.dumps(job)
            each_bytes = PROCESS_BYTES + COPIES_OF_ARGUMENTS * len(self._arguments.pickled(candidate))
            for _ in range(min(wanted, psutil.virtual_memory().available // 2 // each_bytes)):
                self._children.append(_Child(setup))
                self._idle.put(self._children[-1])

    def _ask_child(self, snapshot: bytes, candidate: Candidate) -> float | None:
        child = self._idle.get()
        try:
            return child.estimate(snapshot, candidate)
        finally:
            self._idle.put(child)


def rough_estimate(job: Job, args: Sequence[Any], candidate: Candidate) -> float:
    try:
        with deadline(job.timeout):
            report = counts.profile_of(job.kernel_for(candidate), args, candidate.shape, Detail.ROUGH)
    except (Error, TimeIsUp):
        return math.inf
    return math.inf if report.is_incomplete else report.estimate_ms or math.inf


class _Child:
    """Owns one process, which keeps the job and the arguments that it was last sent."""

    def __init__(self, setup: bytes) -> None:
        self._unsent, self._snapshot = setup, b""
        self._process = start_child(COMMAND, import_path() | {"OMP_NUM_THREADS": "1"})

    def estimate(self, snapshot: bytes, candidate: Candidate) -> float | None:
        """Returns None if the process has ended, as it does if an argument's class was defined in a notebook."""
        requests, replies = self._process.stdin, self._process.stdout
        assert requests and replies
        with contextlib.suppress(OSError, ValueError, EOFError, pickle.PickleError):
            requests.write(self._unsent)
            pickle.dump((None if snapshot is self._snapshot else snapshot, candidate), requests)
            requests.flush()
            self._unsent, self._snapshot = b"", snapshot
            return float(pickle.load(replies))
        return None

    def close(self) -> None:
        end_child(self._process)


def serve() -> None:
    """Runs in a child, until the parent ends it or has gone."""
    requests, replies = sys.stdin.buffer, reply_pipe()
    set_device(DeviceContext(pickle.load(requests)))
    job = pickle.load(requests)
    while True:
        pickled, candidate = pickle.load(requests)
        if pickled:
            snapshot: Snapshot = pickle.loads(pickled)
            args = snapshot.copies(context().backend)
        pickle.dump(rough_estimate(job, args, candidate), replies)
        replies.flush()
