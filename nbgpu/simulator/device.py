"""The simulator, as a back end. Each call does its work at once, and tells `streams`, which finds missing waits."""

import gc
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from nbgpu.backend import DEFAULT_STREAM, Memory, Step, Stream, out_of_memory
from nbgpu.compiler.assembler import Binary
from nbgpu.dtypes import DLPACK_CPU, Array
from nbgpu.errors import Unsupported
from nbgpu.info import Info
from nbgpu.info.attributes import attributes_of
from nbgpu.ptx.tensor_maps import Tiling
from nbgpu.ptx.textures import SamplerState, TexelLayout
from nbgpu.simulator.instructions.async_copy import tensor_maps
from nbgpu.simulator.limits import host_bytes
from nbgpu.simulator.memory.heap import Allocation
from nbgpu.simulator.memory.textures import SimulatedTexture
from nbgpu.simulator.module import DeviceState, SimulatedImage
from nbgpu.simulator.state.access import DEFINED, Space
from nbgpu.simulator.streams.report import Clock

UNWRITTEN_BYTES = (0xFF, 0x7F)  # Repeated, they make any float a NaN, and an integer huge. -1 could pass for a result.


@dataclass
class SimulatedQueue:
    """A stream. It holds no work, since each call runs at once."""

    handle: Stream


class SimulatedEvent:
    """An event completes at once, but only a stream or a host that waits for it is ordered after the earlier work."""

    def __init__(self, state: DeviceState) -> None:
        self._lock, self._streams, self._clock = state.lock, state.streams, Clock()

    def record(self, stream: Stream) -> None:
        with self._lock:
            self._clock = self._streams.mark(stream)

    def hold_back(self, stream: Stream) -> None:
        with self._lock:
            self._streams.mark(stream, self._clock)

    def is_done(self) -> bool:
        self.synchronize()
        return True

    def synchronize(self) -> None:
        with self._lock:
            self._streams.wait_on_host(self._clock)

    def milliseconds_until(self, later: object) -> float:
        raise Unsupported("the simulator has no GPU times to give\n  Time it on a GPU.")


class Simulator:
    """A simulated GPU. It owns the heap, and the clocks of its streams."""

    api = "sim"
    can_time = False
    attention = (0,)
    dlpack_device = (DLPACK_CPU, 0)

    def __init__(self, info: Info) -> None:
        # glibc gives each freed array back to the system, which triples our time, until it has seen a larger one go.
        np.empty(31 << 20, np.uint8)
        self.info, self.spec = info, f"sim:{info.name}"
        self.description = f"the simulator, as an NVIDIA {info.name} ({info.arch_name})"
        self.total_bytes = min(info.memory_bytes, host_bytes())
        self._state = DeviceState(info)
        self.heap, self.lock = self._state.heap, self._state.lock
        self.host_races = self._streams = self._state.streams

    def allocate(self, size_bytes: int) -> Memory:
        with self.lock:
            if size_bytes > self.free_bytes():
                gc.collect()
            if size_bytes > self.free_bytes():
                raise out_of_memory(size_bytes, f"the simulator has {self.free_bytes():,} free")
            try:
                return self.heap.allocate(size_bytes)
            except MemoryError:
                raise out_of_memory(size_bytes, "this computer, which runs the simulator, has less") from None

    def allocate_host(self, size_bytes: int) -> Array:
        if size_bytes > host_bytes():
            raise out_of_memory(size_bytes, f"this computer has {host_bytes():,}")
        return np.zeros(size_bytes, np.uint8)

    def borrow(self, address: int, size_bytes: int, owner: object) -> Memory:
        """Takes the host's memory, which kernels then reach at its own address."""
        with self.lock:
            return self.heap.borrow(address, size_bytes, owner)

    def allocate_managed(self, size_bytes: int) -> Array:
        return self.allocate_host(size_bytes)

    def register_host(self, address: int, size_bytes: int) -> Memory:
        return self.borrow(address, size_bytes, None)

    def memory_at(self, address: int, size_bytes: int) -> Memory | None:
        with self.lock:
            return self.heap.find(address)

    def lend(self, memory: Memory) -> int:
        assert isinstance(memory, Allocation)
        buffer = memory.buffer
        with self.lock:
            if (validity := buffer.validity) is not None:  # We will not see what the borrower writes.
                np.putmask(buffer.data, validity != DEFINED, UNWRITTEN_BYTES)
                buffer.define_all()
            self._streams.synchronize(DEFAULT_STREAM)  # On a GPU, the borrower's work is ordered after it.
        return memory.position

    def upload(
        self, destination: Memory, source: Array, stream: Stream = DEFAULT_STREAM, *, waits: bool = True
    ) -> None:
        assert isinstance(destination, Allocation)
        with self.lock:
            self._write(destination, source, None)
            self._streams.copy(stream, destination, source, waits=waits)

    def download(
        self, destination: Array, source: Memory, stream: Stream = DEFAULT_STREAM, *, waits: bool = True
    ) -> None:
        assert isinstance(source, Allocation)
        with self.lock:
            destination[:] = source.buffer.data[source.span]
            if source.buffer.validity is not None:
                np.putmask(destination, source.unwritten(), UNWRITTEN_BYTES)
            self._streams.copy(stream, destination, source, waits=waits)

    def read_aside(self, source: Memory) -> bytes:
        assert isinstance(source, Allocation)
        return source.buffer.data[source.span].tobytes()

    def copy(self, destination: Memory, source: Memory, stream: Stream = DEFAULT_STREAM) -> None:
        assert isinstance(destination, Allocation) and isinstance(source, Allocation)
        with self.lock:
            validity = source.buffer.validity
            self._write(
                destination, source.buffer.data[source.span], None if validity is None else validity[source.span]
            )
            # Each launch of a template's instance refreshes its copy of the module's constants, with the same values.
            is_refresh = destination.buffer.record.space == source.buffer.record.space == Space.CONST
            self._streams.copy(stream, None if is_refresh else destination, source, waits=False)

    def fill(self, destination: Memory, byte: int, stream: Stream = DEFAULT_STREAM) -> None:
        assert isinstance(destination, Allocation)
        with self.lock:
            self._write(destination, byte, None)
            self._streams.copy(stream, destination, None, waits=False)

    def load(self, binary: Binary, variables: Mapping[str, Memory] | None = None) -> SimulatedImage:
        return SimulatedImage(self._state, binary, variables or {})

    def create_stream(self, priority: int, *, is_blocking: bool = True) -> SimulatedQueue:
        return SimulatedQueue(self._streams.create_stream(is_blocking))

    def create_event(self) -> SimulatedEvent:
        return SimulatedEvent(self._state)

    def create_graph(self, steps: Sequence[Step]) -> Step:
        last_replay = self.create_event()  # As in CUDA, a graph never overlaps itself.

        def replay(stream: Stream) -> None:
            last_replay.hold_back(stream)
            for step in steps:
                step(stream)
            last_replay.record(stream)

        return replay

    def order(self, later: Stream, earlier: Stream) -> None:
        with self.lock:
            self._streams.mark(later, self._streams.mark(earlier))

    def is_capturing(self, stream: Stream) -> bool:
        return False

    def keep(self, owners: object, stream: Stream) -> None:
        pass

    def empty_cache(self) -> None:
        pass

    def synchronize(self, stream: Stream | None = None) -> None:
        with self.lock:
            self._streams.synchronize(stream)

    def encode_tensor_map(self, tiling: Tiling, address: int) -> bytes:
        return tensor_maps.encode(tiling, address)

    def create_texture(self, memory: Memory, layout: TexelLayout, sampler: SamplerState) -> SimulatedTexture:
        return SimulatedTexture(memory, layout, sampler)

    def set_limit(self, name: str, size_bytes: int) -> None:
        if name == "heap":
            self.heap.malloc_limit = size_bytes
        else:
            self._state.stack_limit = size_bytes

    def attributes(self) -> dict[str, int]:
        return attributes_of(self.info)

    def can_access(self, peer: object) -> bool:
        return peer is self

    def free_bytes(self) -> int:
        return self.total_bytes - self.heap.used_bytes

    def _write(self, destination: Allocation, content: Array | int, validity: Array | None) -> None:
        buffer, span = destination.buffer, destination.span
        buffer.data[span] = content
        if validity is not None:
            buffer.track_validity(is_defined=True)
        elif destination.size_bytes == buffer.size_bytes:
            buffer.define_all()
        if (own := buffer.validity) is not None:
            own[span] = DEFINED if validity is None else validity
