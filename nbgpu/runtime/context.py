"""A device to work on, and the session's own."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from nbgpu.backend import Backend
from nbgpu.errors import ArgumentError, entry_point
from nbgpu.info import Info
from nbgpu.runtime import buffer
from nbgpu.runtime.buffer import DeviceBuffer
from nbgpu.runtime.devices import open_backend
from nbgpu.runtime.scalars import describe


class MemoryInfo(NamedTuple):
    free_bytes: int
    total_bytes: int


class DeviceContext:
    """A GPU or a simulator. `spec` is like "cuda", "cuda:1", "sim" or "sim:B200"; None takes the default device.

    Methods that begin with `enqueue_` may return before their work is done. Work always runs in the order of the calls.
    """

    @entry_point
    def __init__(self, spec: str | None = None) -> None:
        self._backend: Backend
        self._backend, self._why_simulated = open_backend(spec)

    @property
    def api(self) -> str:
        """Is "cuda" or "sim"."""
        return self._backend.api

    @property
    def info(self) -> Info:
        return self._backend.info

    @entry_point
    def enqueue_create_buffer(self, shape: Any, dtype: Any) -> DeviceBuffer:
        """Returns a new buffer, with no particular contents."""
        return buffer.create(self._backend, shape, dtype)

    @entry_point
    def to_device(self, array: Any) -> DeviceBuffer:
        """Returns a new buffer that holds a copy of `array`."""
        source = array if isinstance(array, DeviceBuffer) else buffer.host_array(array)
        result = buffer.create(self._backend, source.shape, source.dtype)
        buffer.copy(result, source)
        return result

    @entry_point
    def enqueue_copy(self, dst: Any, src: Any) -> None:
        """Copies between buffers and NumPy arrays of one type and size. A NumPy array is done with on return."""
        buffer.copy(dst, src)

    @entry_point
    def enqueue_memset(self, dst: DeviceBuffer, value: Any = 0) -> None:
        """Sets every element of a buffer to `value`."""
        if not isinstance(dst, DeviceBuffer):
            raise ArgumentError(f"enqueue_memset needs a DeviceBuffer, but got {describe(dst)}")
        buffer.fill(dst, value)

    @entry_point
    def enqueue_function(self, kernel: Any, /, *args: Any, **named: Any) -> None:
        """Launches `kernel` on this device. It takes the same arguments as calling the kernel does."""
        if not hasattr(kernel, "_launch_in"):
            raise ArgumentError(f"enqueue_function needs a kernel, but got {describe(kernel)}")
        kernel._launch_in(self, args, named)

    @entry_point
    def synchronize(self) -> None:
        """Waits for all queued work."""
        self._backend.synchronize()

    @entry_point
    def get_memory_info(self) -> MemoryInfo:
        return MemoryInfo(self._backend.free_bytes(), self.info.memory_bytes)

    def __repr__(self) -> str:
        return f"DeviceContext({self._backend.spec!r})"

    def __str__(self) -> str:
        reason = f", because {self._why_simulated}" if self._why_simulated else ""
        return f"{self._backend.description}{reason}"

    def __reduce__(self) -> tuple[type["DeviceContext"], tuple[str]]:
        return DeviceContext, (self._backend.spec,)


class Session:
    """Holds the context that a plain call of a kernel uses."""

    def __init__(self) -> None:
        self._context: DeviceContext | None = None
        self._lock = threading.Lock()
        self.listeners: list[Callable[[], None]] = []

    def get(self) -> DeviceContext:
        with self._lock:
            self._context = self._context or DeviceContext()
            return self._context

    def set(self, new: DeviceContext) -> None:
        with self._lock:
            self._context = new
        for listener in self.listeners:
            listener()


SESSION = Session()


@entry_point
def context() -> DeviceContext:
    """Returns the session's `DeviceContext`: a GPU where there is one, else the simulator."""
    return SESSION.get()


@entry_point
def set_device(device: str | DeviceContext) -> DeviceContext:
    """Makes `device` the session's, as `%gpu_device` does. Buffers stay on the device that they were made on."""
    SESSION.set(device if isinstance(device, DeviceContext) else DeviceContext(device))
    return SESSION.get()
