"""A device to work on, and the session's own."""

import contextlib
import difflib
import gc
import threading
import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

import numpy as np

from nbgpu.backend import Backend
from nbgpu.dtypes import Array
from nbgpu.errors import STOPS, ArgumentError, entry_point, trim_traceback
from nbgpu.info import Info
from nbgpu.runtime import buffer, copies, host_buffer
from nbgpu.runtime.buffer import DeviceBuffer
from nbgpu.runtime.device_array import DeviceArray, checked_layout, known_layout
from nbgpu.runtime.devices import count_gpus, open_backend
from nbgpu.runtime.host_arrays import device_form
from nbgpu.runtime.interop.stream_order import refuse_in_capture
from nbgpu.runtime.launch.prepare import check_mode
from nbgpu.runtime.streams import DeviceEvent, DeviceGraph, DeviceStream
from nbgpu.wording import describe


class MemoryInfo(NamedTuple):
    free_bytes: int
    total_bytes: int


class DeviceContext:
    """A GPU or a simulator. `spec` is like "cuda", "cuda:1", "sim" or "sim:B200"; None takes the default device.

    Methods that begin with `enqueue_` may return before their work is done. Work given no stream runs in order.
    """

    @entry_point
    def __init__(self, spec: str | Info | None = None) -> None:
        self.backend: Backend
        self.backend, self._why_simulated = open_backend(spec)
        self._check = "auto"
        self.launch_key = (self.backend, self._check)  # Contexts that agree in this launch alike.

    @property
    def api(self) -> str:
        """Either "cuda" or "sim"."""
        return self.backend.api

    @property
    def check(self) -> str:
        """Which launches on a GPU run with guards: "auto", "always" or "never". The simulator checks them all."""
        return self._check

    @check.setter
    @entry_point
    def check(self, mode: str) -> None:
        self._check = check_mode(mode, self.api)
        self.launch_key = (self.backend, self._check)
        SESSION.invalidate()

    @property
    def info(self) -> Info:
        return self.backend.info

    def enqueue_create_buffer(self, shape: Any, dtype: Any) -> DeviceBuffer:
        """Returns a new buffer, with no particular contents."""
        try:  # `entry_point`, inlined: loops allocate often, and its extra call is slow.
            try:
                layout = known_layout(self.backend, shape, dtype)
            except TypeError:  # A list cannot be a key.
                layout = checked_layout(self.backend, shape, dtype)
            return buffer.create(layout)
        except STOPS as error:
            trim_traceback(error)
            raise

    @entry_point
    def enqueue_create_host_buffer(self, shape: Any, dtype: Any) -> Array:
        """Returns a NumPy array in pinned memory, which a stream can copy to and from in the background."""
        return host_buffer.create(self.backend, shape, dtype)

    @entry_point
    def to_device(self, array: Any) -> DeviceBuffer:
        """Returns a new buffer that holds a copy of `array`."""
        backend = self.backend
        if type(array) is not np.ndarray:
            source, _ = copies.take(array, "source")
            if isinstance(source, DeviceArray):
                result = buffer.create(known_layout(backend, source.shape, source.dtype))
                copies.copy(result, array)
                return result
            array = copies.host_array(source)
        refuse_in_capture(backend, "a copy to or from an ordinary array")
        layout = known_layout(backend, array.shape, array.dtype)
        result = buffer.create(layout)
        backend.upload(result.memory, np.ndarray(layout.nbytes, np.uint8, device_form(array, layout.dtype)))
        return result

    @entry_point
    def enqueue_copy(self, dst: Any, src: Any, stream: Any = None) -> None:
        """Copies between arrays of one type and size. It has finished with an array on the host when it returns,
        unless that is a host buffer and a `stream` is given."""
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
        return DeviceStream(self.backend, priority)

    @entry_point
    def create_event(self) -> DeviceEvent:
        return DeviceEvent(self.backend)

    def capture(self) -> DeviceGraph:
        """Returns a graph that records this thread's launches and copies during a `with` block."""
        return DeviceGraph(self.backend)

    @entry_point
    def empty_cache(self) -> None:
        """Gives the memory that freed buffers left in the pool back to the driver, for other libraries to use."""
        refuse_in_capture(self.backend, "emptying the cache")
        gc.collect()
        self.backend.empty_cache()

    def enqueue_function(self, kernel: Any, /, *args: Any, **named: Any) -> None:
        """Launches `kernel` on this device. It takes the same arguments as calling the kernel does."""
        try:
            try:
                launch = kernel.launch_functions[self.launch_key]
            except (AttributeError, KeyError):
                if not hasattr(type(kernel), "launch_function"):
                    raise ArgumentError(f"enqueue_function needs a kernel, but got {describe(kernel)}") from None
                launch = kernel.launch_function(*self.launch_key)
            launch(*args, **named)
        except STOPS as error:
            trim_traceback(error)
            raise

    @entry_point
    def synchronize(self) -> None:
        """Waits for all queued work."""
        refuse_in_capture(self.backend, "synchronize()")
        self.backend.synchronize()

    @entry_point
    def get_memory_info(self) -> MemoryInfo:
        return MemoryInfo(self.backend.free_bytes(), self.backend.total_bytes)

    @entry_point
    def get_attribute(self, name: str) -> int:
        """Returns one of the driver's device attributes, such as "WARP_SIZE". The simulator knows the limits."""
        known, key = self.backend.attributes(), str(name).upper().removeprefix("CU_DEVICE_ATTRIBUTE_")
        if key not in known:
            nearest = ", ".join(difflib.get_close_matches(key, known, cutoff=0))
            raise ArgumentError(f"{self.backend.spec} has no attribute {name!r}\n  The nearest are {nearest}.")
        return known[key]

    @entry_point
    def can_access(self, peer: "DeviceContext") -> bool:
        """Says whether this device's hardware can reach `peer`'s memory directly. A device can reach its own."""
        if not isinstance(peer, DeviceContext):
            raise ArgumentError(f"can_access needs a DeviceContext, but got {describe(peer)}")
        return self.backend.can_access(peer.backend)

    @staticmethod
    @entry_point
    def number_of_devices() -> int:
        """Returns how many GPUs there are. The simulator does not count."""
        return count_gpus()

    def __repr__(self) -> str:
        return f"DeviceContext({self.backend.spec!r})"

    def __str__(self) -> str:
        reason = f", because {self._why_simulated}" if self._why_simulated else ""
        return f"{self.backend.description}{reason}"

    def __reduce__(self) -> tuple[type["DeviceContext"], tuple[str]]:
        return DeviceContext, (self.backend.spec,)


class Dependent(Protocol):
    """Something that caches what it has derived from the session, such as a kernel's launch functions."""

    def invalidate(self) -> None:
        """Drops what was worked out from the session's device, its `check` or its header cells."""


class Session:
    """Holds the context that a plain call of a kernel uses, and is the one owner of invalidation."""

    def __init__(self) -> None:
        self._context: DeviceContext | None = None
        self._lock = threading.Lock()
        self._override: ContextVar[DeviceContext | None] = ContextVar("override", default=None)
        self._dependents: set[weakref.ref[Dependent]] = set()

    def watch(self, dependent: Dependent) -> None:
        """Registers a dependent, to be invalidated once at the next change."""
        # A WeakSet's callback is Python code, and would swallow an interrupt that came while it ran.
        self._dependents.add(weakref.ref(dependent, self._dependents.discard))

    def invalidate(self) -> None:
        for reference in list(self._dependents):
            self._dependents.discard(reference)
            if (dependent := reference()) is not None:
                dependent.invalidate()

    def is_on(self, backend: Backend) -> bool:
        return self._context is not None and self._context.backend is backend

    @contextlib.contextmanager
    def overridden_by(self, device: DeviceContext) -> Iterator[None]:
        """Replaces the context in this thread alone. A kernel keeps its first context, so use new kernels inside."""
        token = self._override.set(device)
        try:
            yield
        finally:
            self._override.reset(token)

    def peek(self) -> DeviceContext | None:
        """Returns the context only if it is already open."""
        return self._override.get() or self._context

    def get(self) -> DeviceContext:
        if known := self._override.get() or self._context:
            return known
        with self._lock:
            self._context = self._context or DeviceContext()
            return self._context

    def set(self, new: DeviceContext) -> None:
        with self._lock:
            self._context = new
        self.invalidate()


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
