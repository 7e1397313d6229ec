"""This computer's cores, and the threads and child processes that run on them."""

import collections
import concurrent.futures
import contextlib
import functools
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import IO, Any


def core_count() -> int:
    """Returns how many cores this process may use, which in a container or under `taskset` is not all of them."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def start_thread(work: Callable[[], object], name: str, *, daemon: bool) -> threading.Thread | None:
    """Returns None if no thread can start, as in Python 3.12.0 to 3.12.2 once the main one has ended."""
    with contextlib.suppress(RuntimeError):
        (thread := threading.Thread(target=work, name=f"nbgpu {name}", daemon=daemon)).start()
        return thread
    return None


class ThreadPool(concurrent.futures.Executor):
    """Unlike `ThreadPoolExecutor`, it takes work after the main thread has ended.

    If no thread can start, `submit` does the work itself.
    """

    def __init__(self, size: int, name: str) -> None:
        self._spare_threads, self._name, self._lock = size, name, threading.Lock()
        self._waiting = collections.deque[tuple[Future[Any], Callable[[], Any]]]()
        self._unfinished: set[Future[Any]] = set()

    def submit(self, function: Callable[..., Any], /, *args: Any, **named: Any) -> Future[Any]:
        self._unfinished.add(future := Future[Any]())
        with self._lock:
            self._waiting.append((future, functools.partial(function, *args, **named)))
            self._spare_threads -= (has_spare := self._spare_threads > 0)
        if has_spare and not start_thread(self._serve, self._name, daemon=False):
            self._serve()
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        running = [future for future in self._unfinished.copy() if not (cancel_futures and future.cancel())]
        concurrent.futures.wait(running if wait else ())

    def _serve(self) -> None:
        while True:
            with self._lock:
                if not self._waiting:
                    self._spare_threads += 1
                    return
                future, work = self._waiting.popleft()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(work())
                except BaseException as error:
                    future.set_exception(error)
            self._unfinished.discard(future)


def import_path() -> dict[str, str]:
    """Returns the environment variable with which a child finds the same modules as this process."""
    return {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}


def start_child(
    command: Sequence[str], variables: dict[str, str], folder: str | None = None
) -> subprocess.Popen[bytes]:
    """Starts a process that takes its jobs through one pipe, and replies through another."""
    return subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | variables,
        cwd=folder,
        process_group=0,  # Ctrl-C goes to a whole process group, and an idle child should outlive it.
        creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
    )


def end_child(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.wait()
    for pipe in filter(None, (process.stdin, process.stdout)):
        with contextlib.suppress(OSError):
            pipe.close()


def reply_pipe() -> IO[bytes]:
    """Runs in a child. It sends all printing to stderr from now on, so that none mixes with the replies."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    return replies
