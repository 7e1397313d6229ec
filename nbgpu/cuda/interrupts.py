"""Detects Ctrl-C while the main thread is inside the driver, where Python cannot raise `KeyboardInterrupt`."""

import functools
import os
import signal
import socket
import threading
from collections.abc import Callable

LISTENERS: list[Callable[[], None]] = []


def listen(listener: Callable[[], None]) -> None:
    """Calls `listener`, on a thread of its own, after each interrupt that the program has left to Python."""
    LISTENERS.append(listener)
    if threading.current_thread() is threading.main_thread():
        _start()


@functools.cache
def _start() -> socket.socket | None:
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    if (taken := signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)) != -1:  # By an event loop.
        signal.set_wakeup_fd(taken)
        reader.close()
        writer.close()
        return None
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))
    threading.Thread(target=_watch, args=[reader], name="nbgpu interrupts", daemon=True).start()
    return writer


def _watch(reader: socket.socket) -> None:
    while numbers := reader.recv(256):
        # Jupyter ignores interrupts again as soon as its cell has ended.
        if signal.SIGINT in numbers and signal.getsignal(signal.SIGINT) in (signal.default_int_handler, signal.SIG_IGN):
            for listener in LISTENERS:
                listener()
