"""A device to work on, and the session's own."""

import contextlib
import difflib
import gc
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

from nbgpu.backend import Backend
from nbgpu.dtypes import Array
from nbgpu.errors import ArgumentError, entry_point
from nbgpu.info import Info
from nbgpu.runtime import buffer, copies
from nbgpu.runtime.buffer import DeviceBuffer
from nbgpu.runtime.devices import count_gpus, open_backend
from nbgpu.runtime.history import check_mode
from nbgpu.runtime.ordering import refuse_in_capture
from nbgpu.runtime.scalars import describe
from nbgpu.runtime.shortcut import forget_plans
from nbgpu.runtime.streams import DeviceEvent, DeviceGraph, DeviceStream


class MemoryInfo(NamedTuple):
    free_bytes: int
    total_bytes: int


class DeviceContext:
    """A GPU or a simulator. `spec` is like "cuda", "cuda:1", "sim" or "sim:B200"; None takes the default device.

    Methods that begin with `enqueue_` may return before their work is done. Work given no stream runs in order.
    """

    @entry_point
    def __init__(self, spec: str | None = None) -> None:
        self._backend: Backend
        self._backend, self._why_simulated = open_backend(spec)
        self._check = "auto"

    @property
    def api(self) -> str:
        """Is "cuda" or "sim"."""
        return self._backend.api

    @property
    def check(self) -> str:
        """Which launches on a GPU run with guards: "auto", "always" or "never". The simulator checks them all."""
        return self._check

    @check.setter
    @entry_point
    def check(self, mode: str) -> None:
        self._check = check_mode(mode)
        forget_plans()

    @property
    def info(self) -> Info:
        return self._backend.info

    @entry_point
    def enqueue_create_buffer(self, shape: Any, dtype: Any) -> DeviceBuffer:
        """Returns a new buffer, with no particular contents."""
        return buffer.create(self._backend, shape, dtype)

    @entry_point
    def enqueue_create_host_buffer(self, shape: Any, dtype: Any) -> Array:
        """Returns a NumPy array in pinned memory, which a stream can copy to and from in the background."""
        return copies.create_pinned(self._backend, shape, dtype)

    @entry_point
    def to_device(self, array: Any) -> DeviceBuffer:
        """Returns a new buffer that holds a copy of `array`."""
        source, loans = copies.take(array, "source")
        source = source if isinstance(source, DeviceBuffer) else copies.host_array(source)
        result = buffer.create(self._backend, source.shape, source.dtype)
        copies.copy(result, array if loans else source)
        return result

    @entry_point
    def enqueue_copy(self, dst: Any, src: Any, stream: Any = None) -> None:
        """Copies between arrays of one type and size. One on the host is done with on return, unless it is a host
        buffer and a `stream` is given."""
        copies.copy(dst, src, stream)

    @entry_point
    def enqueue_memset(self, dst: Any, value: Any = 0, stream: Any = None) -> None:
        """Sets every element of a buffer to `value`."""
        copies.fill(dst, value, stream)

    @entry_point
    def create_stream(self, priority: int = 0) -> DeviceStream:
        """A lower `priority` is more urgent."""
        if not isinstance(priority, int) or abs(priority) > 1000:
            raise ArgumentError(f"priority must be a small whole number, but got {describe(priority)}")
        return DeviceStream(self._backend, priority)

    @entry_point
    def create_event(self) -> DeviceEvent:
        return DeviceEvent(self._backend)

    def capture(self) -> DeviceGraph:
        """Returns a graph that records this thread's launches and copies during a `with` block."""
        return DeviceGraph(self._backend)

    @entry_point
    def empty_cache(self) -> None:
        """Gives the memory that freed buffers left in the pool back to the driver, for other libraries to use."""
        refuse_in_capture(self._backend, "emptying the cache")
        gc.collect()
        self._backend.empty_cache()

    @entry_point
    def enqueue_function(self, kernel: Any, /, *args: Any, **named: Any) -> None:
        """Launches `kernel` on this device. It takes the same arguments as calling the kernel does."""
        if not hasattr(kernel, "_launch_for"):
            raise ArgumentError(f"enqueue_function needs a kernel, but got {describe(kernel)}")
        kernel._launch_for(self)(*args, **named)

    @entry_point
    def synchronize(self) -> None:
        """Waits for all queued work."""
        refuse_in_capture(self._backend, "synchronize()")
        self._backend.synchronize()

    @entry_point
    def get_memory_info(self) -> MemoryInfo:
        return MemoryInfo(self._backend.free_bytes(), self._backend.total_bytes)

    @entry_point
    def get_attribute(self, name: str) -> int:
        """Returns one of the driver's device attributes, such as "WARP_SIZE". The simulator knows the limits."""
        known, key = self._backend.attributes(), str(name).upper().removeprefix("CU_DEVICE_ATTRIBUTE_")
        if key not in known:
            nearest = ", ".join(difflib.get_close_matches(key, known, cutoff=0))
            raise ArgumentError(f"{self._backend.spec} has no attribute {name!r}\n  The nearest are {nearest}.")
        return known[key]

    @entry_point
    def can_access(self, peer: "DeviceContext") -> bool:
        """Says whether this device's hardware can reach `peer`'s memory directly. A device can reach its own."""
        if not isinstance(peer, DeviceContext):
            raise ArgumentError(f"can_access needs a DeviceContext, but got {describe(peer)}")
        return self._backend.can_access(peer._backend)

    @staticmethod
    @entry_point
    def number_of_devices() -> int:
        """Returns how many GPUs there are. The simulator does not count."""
        return count_gpus()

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
        self._stand_in: ContextVar[DeviceContext | None] = ContextVar("stand_in", default=None)
        self.listeners: list[Callable[[], None]] = []

    @contextlib.contextmanager
    def standing_in(self, device: DeviceContext) -> Iterator[None]:
        """Replaces the context in this thread alone. A kernel keeps to the one that it has used, so call new ones."""
        token = self._stand_in.set(device)
        try:
            yield
        finally:
            self._stand_in.reset(token)

    def get(self) -> DeviceContext:
        if known := self._stand_in.get() or self._context:
            return known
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
