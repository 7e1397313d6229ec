"""Brings a kernel's `printf` to `sys.stdout`. The driver writes to descriptor 1, which a notebook does not show."""

import contextlib
import contextvars
import ctypes
import os
import sys
import tempfile
import threading
from collections.abc import Iterator

BUFFER_BYTES = 64 << 20  # The driver's default of 1 MB silently drops the oldest lines.
STANDARD_OUTPUT = 1
LOCK = threading.Lock()
RECORDED: contextvars.ContextVar[list[str]] = contextvars.ContextVar("recorded")


@contextlib.contextmanager
def forwarded() -> Iterator[None]:
    c_library = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)
    with LOCK, tempfile.TemporaryFile() as capture:
        sys.stdout.flush()
        c_library.fflush(None)
        original = os.dup(STANDARD_OUTPUT)
        try:
            os.dup2(capture.fileno(), STANDARD_OUTPUT)
            yield
        finally:
            c_library.fflush(None)
            os.dup2(original, STANDARD_OUTPUT)
            os.close(original)
            capture.seek(0)
            print(capture.read().decode(errors="replace"), end="", flush=True)


@contextlib.contextmanager
def noticing() -> Iterator[list[str]]:
    """Gathers the kernels that print among those that this thread records into a graph."""
    token = RECORDED.set([])
    try:
        yield RECORDED.get()
    finally:
        RECORDED.reset(token)
