"""The processes that compile.

A call into NVRTC cannot be interrupted, has no bound on its time or memory, and holds a global lock. A child process
can be killed and measured, its crash spares the notebook, and several can run at once.
"""

import atexit
import contextlib
import functools
import os
import pickle
import sys
import threading
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

from nbgpu.compiler import worker
from nbgpu.compiler.precompiled import PrecompiledHeaders
from nbgpu.errors import CompileError, DeviceError
from nbgpu.host import core_count, end_child, start_child, start_thread

Arguments = ParamSpec("Arguments")
Reply = TypeVar("Reply")

MOST_WORKERS = min(core_count(), 8)
POLL_SECONDS = 0.1
# glibc would give memory back after each job, and fault it in again: a quarter of a small kernel's time.
KEEP_FREED_MEMORY = {
    "MALLOC_TRIM_THRESHOLD_": str(128 << 20),
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
}
# Each limit's environment variable, its default and its unit.
TIME_LIMIT = ("NBGPU_COMPILE_SECONDS", 120, "s of processor time")
MEMORY_LIMIT = ("NBGPU_COMPILE_GIB", 4, "GiB of memory")


class CompilerCrash(CompileError):
    """The worker died in the middle of a job."""


class Worker:
    """Owns one child process, and the precompiled headers that only that process can use."""

    def __init__(self) -> None:
        self.precompiled = PrecompiledHeaders()
        # On Windows, a virtual environment's Python is only a launcher, which we could neither measure nor kill.
        python = getattr(sys, "_base_executable", sys.executable) if sys.platform == "win32" else sys.executable
        try:
            folder = os.path.dirname(worker.__file__) if sys.platform == "win32" else None
            self._process = start_child([python, "-P", "-S", worker.__file__], KEEP_FREED_MEMORY, folder)
        except OSError as error:
            raise DeviceError(f"the compiler's process does not start: {error}") from None

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def call(self, function: Callable[Arguments, Reply], *args: Arguments.args, **kwargs: Arguments.kwargs) -> Reply:
        """Runs one of the functions of `worker.py` in the child. An interrupt or a limit ends the child."""
        replies: list[Reply | OSError] = []
        exchange = functools.partial(self._exchange, (function.__name__, args), replies)
        try:
            # A thread does the reading, since Windows can neither poll a pipe nor interrupt a read from one.
            if thread := start_thread(exchange, "compiler", daemon=True):
                self._watch(thread)
            else:
                exchange()
            if not replies:
                raise CompilerCrash(
                    "the compiler crashed\n  Code that is nested very deeply can do that, and so can a lack of memory."
                )
        except BaseException:
            self.close()
            raise
        if isinstance(replies[0], OSError):
            raise DeviceError(f"NVIDIA's compiler does not load: {replies[0]}\n  Run `nbgpu doctor`.")
        return replies[0]

    def close(self) -> None:
        end_child(self._process)
        self.precompiled.remove()

    def _exchange(self, job: object, replies: list[Reply | OSError]) -> None:
        assert self._process.stdin and self._process.stdout
        with contextlib.suppress(OSError, ValueError, EOFError, pickle.UnpicklingError):  # The child has died.
            pickle.dump(job, self._process.stdin)
            self._process.stdin.flush()
            replies.append(pickle.load(self._process.stdout))

    def _watch(self, exchange: threading.Thread) -> None:
        exchange.join(POLL_SECONDS)
        if not exchange.is_alive():
            return
        import psutil  # Slow to import, and most jobs end before it is needed.

        with contextlib.suppress(psutil.Error):  # The child has died.
            process = psutil.Process(self._process.pid)
            start = sum(process.cpu_times()[:2])
            while exchange.is_alive():
                _require_below(sum(process.cpu_times()[:2]) - start, *TIME_LIMIT)
                _require_below(process.memory_info().rss / 2**30, *MEMORY_LIMIT)
                exchange.join(POLL_SECONDS)
        exchange.join()


def _require_below(used: float, variable: str, default: float, unit: str) -> None:
    try:
        limit = float(os.environ.get(variable) or default)
    except ValueError:
        raise CompileError(f"{variable} must be a number, but is {os.environ[variable]!r}") from None
    if used > limit:
        raise CompileError(
            f"the compiler was stopped at its limit, {limit:g} {unit}\n"
            "  Look for a macro, a template or an unrolled loop that grows without bound. "
            f"If the code is just large, raise the environment variable {variable}."
        )


class Pool:
    """Lends each thread a worker. One stays between jobs; the others end when the last job does."""

    def __init__(self) -> None:
        self._workers: list[Worker] = []  # Oldest first: it has the most precompiled headers.
        self._reset()
        atexit.register(self._close_idle)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    @contextlib.contextmanager
    def borrow(self) -> Iterator[Worker]:
        with self._places:
            borrowed = None
            try:
                with self._lock:
                    borrowed = self._idle_worker() or self._new_worker()
                    self._busy.add(borrowed)
                yield borrowed
            finally:
                with self._lock:
                    self._busy.discard(borrowed)
                if not self._busy:
                    self._close_idle(keep=1)

    def _reset(self) -> None:
        self._lock, self._places = threading.Lock(), threading.Semaphore(MOST_WORKERS)
        # After a fork, the workers are still the parent's. Collecting them as garbage would release its file locks.
        self._inherited, self._workers = self._workers, []
        self._busy: set[Worker] = set()

    def _idle_worker(self) -> Worker | None:
        return next((item for item in self._workers if item not in self._busy and item.is_alive), None)

    def _new_worker(self) -> Worker:
        self._workers.append(Worker())
        return self._workers[-1]

    def _close_idle(self, keep: int = 0) -> None:
        with self._lock:
            kept = self._busy.union([item for item in self._workers if item.is_alive][:keep])
            ending = [item for item in self._workers if item not in kept]
            self._workers = [item for item in self._workers if item in kept]
        for item in ending:
            item.close()


POOL = Pool()
