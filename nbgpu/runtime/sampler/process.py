"""The sampler's process, as its parent sees it."""

import atexit
import contextlib
import functools
import importlib
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable

from nbgpu.backend import NamesFor
from nbgpu.errors import Error
from nbgpu.host import end_child, import_path, start_child, start_thread
from nbgpu.runtime.sampler.messages import BytesWanted, NameWanted, SampleJob, SampleResult, send

MOST_SECONDS = 30  # For one job, with the child's start and the compilations that a report takes.
# Python 3.12.0 to 3.12.2 raise `RuntimeError` for a thread that starts after the main one has ended.
FAILURES = (OSError, EOFError, pickle.UnpicklingError, Error, RuntimeError)


class Sampler:
    """Owns the child process, which runs one job at a time."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._turn = threading.Lock()
        if hasattr(os, "register_at_fork"):  # A fork's copy of a pipe may be locked, by a thread that it lacks.
            os.register_at_fork(after_in_child=lambda: atexit.unregister(self._close))

    def start(self) -> None:
        """Does not wait for the child to be ready."""
        if self._turn.acquire(blocking=False):  # Otherwise it has a job already.
            with contextlib.suppress(OSError):
                self._running()
            self._turn.release()
        # A report needs this, and importing it then would take most of the launch's wait.
        start_thread(lambda: importlib.import_module("nbgpu.compiler.dwarf"), "imports", daemon=False)

    def run(
        self, job: SampleJob, read: Callable[[int, int, int], bytes | None], names_for: NamesFor
    ) -> SampleResult | None:
        """Returns None if the child fails or takes too long: a GPU does not need the simulator to work."""
        with self._turn, contextlib.suppress(*FAILURES):
            process = self._running()
            deadline = threading.Timer(MOST_SECONDS, process.kill)
            try:
                deadline.start()
                return _converse(process, job, read, functools.cache(names_for))
            except BaseException:
                self._close()
                raise
            finally:
                deadline.cancel()
        return None

    def _running(self) -> subprocess.Popen[bytes]:
        if not self._process or self._process.poll() is not None:
            self._close()
            self._process = start_child([sys.executable, "-P", "-m", "nbgpu.runtime.sampler.child"], import_path())
            atexit.register(self._close)
        return self._process

    def _close(self) -> None:
        atexit.unregister(self._close)
        process, self._process = self._process, None
        if process:
            end_child(process)


def _converse(
    process: subprocess.Popen[bytes], job: SampleJob, read: Callable[[int, int, int], bytes | None], names_for: NamesFor
) -> SampleResult:
    assert process.stdin and process.stdout
    reply: object = job
    while True:
        send(process.stdin, reply)
        match pickle.load(process.stdout):
            case BytesWanted(region, offset, size_bytes):
                reply = read(region, offset, size_bytes)
            case NameWanted(packed, attribute, arguments):
                value = getattr(names_for(packed), attribute)
                reply = value if arguments is None else value(*arguments)
            case finding:
                return finding


SAMPLER = Sampler()
