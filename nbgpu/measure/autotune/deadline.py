"""Ends a checked launch that takes too long, in the way that the user's own interrupt would."""

import contextlib
import ctypes
import threading
from collections.abc import Iterator

from nbgpu.host import start_thread

# A finalizer swallows an exception that lands in it. This is longer than a GPU takes to stop a kernel.
REPEAT_SECONDS = 15


class TimeIsUp(KeyboardInterrupt):
    """Both back ends stop the running kernel on an interrupt."""


@contextlib.contextmanager
def deadline(seconds: float | None) -> Iterator[None]:
    """Raises `TimeIsUp` in the block. A signal would reach only the main thread, and an executor's is another."""
    thread, lock, is_over = ctypes.c_ulong(threading.get_ident()), threading.Lock(), threading.Event()

    def interrupt() -> None:
        wait = min(seconds or threading.TIMEOUT_MAX, threading.TIMEOUT_MAX)
        while not is_over.wait(wait):
            with lock:
                if not is_over.is_set():
                    ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(TimeIsUp))
            wait = REPEAT_SECONDS

    try:
        start_thread(interrupt, "deadline", daemon=True)
        yield
    finally:
        with lock:
            is_over.set()
