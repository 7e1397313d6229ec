"""A real GPU, as a back end."""

from collections.abc import Callable, Mapping, Sequence

from cuda.bindings import driver as api

from nbgpu.backend import DEFAULT_STREAM, Memory, Step, Stream
from nbgpu.compiler.assembler import Binary
from nbgpu.compiler.options import OLDEST_ARCHITECTURE
from nbgpu.cuda import queues, tensor_maps, transfers
from nbgpu.cuda.driver import USE_SIMULATOR
from nbgpu.cuda.gpu import LEGACY_STREAM, Gpu
from nbgpu.cuda.launcher import GpuImage
from nbgpu.cuda.memory import Allocator, GpuMemory
from nbgpu.cuda.monitor import Monitor
from nbgpu.cuda.textures import GpuTexture
from nbgpu.dtypes import DLPACK_CUDA, Array
from nbgpu.errors import DeviceError
from nbgpu.ptx.tensor_maps import Tiling
from nbgpu.ptx.textures import SamplerState, TexelLayout

TINY_BYTES, BOUNCE_BYTES = 16 << 10, 256 << 10


class CudaBackend:
    api = "cuda"
    can_time = True
    host_races = None

    def __init__(self, ordinal: int) -> None:
        gpu = self._gpu = Gpu(ordinal)
        self.spec, self.info, self.dlpack_device = f"cuda:{ordinal}", gpu.info, (DLPACK_CUDA, ordinal)
        self.total_bytes = self.info.memory_bytes
        self.description = f"{self.info.name} ({self.info.arch_name}), {self.spec}"
        if self.info.compute < divmod(OLDEST_ARCHITECTURE, 10):
            problem = (
                f"the {self.info.name} is {self.info.arch_name}, and the oldest supported is sm_{OLDEST_ARCHITECTURE}"
            )
            raise DeviceError(f"{problem}\n  {USE_SIMULATOR}")
        with gpu.current():
            self._allocator = Allocator(gpu)
            self._monitor = Monitor(gpu, self._allocator)
        self.attention: Sequence[int] = self._monitor.attention
        self.allocate: Callable[[int], Memory] = self._allocator.allocate
        self._stager = transfers.Stager(gpu, self._allocator)
        # Pinned memory and its address, for small downloads. A thread takes one while it needs it.
        self._bounces: list[tuple[memoryview, int]] = []

    def allocate_host(self, size_bytes: int) -> Array:
        with self._gpu.current():
            return self._allocator.allocate_host(size_bytes)

    def allocate_managed(self, size_bytes: int) -> Array:
        with self._gpu.current():
            return self._allocator.allocate_managed(size_bytes)

    def register_host(self, address: int, size_bytes: int) -> Memory:
        with self._gpu.current():
            return self._allocator.register_host(address, size_bytes)

    def borrow(self, address: int, size_bytes: int, owner: object) -> Memory:
        return GpuMemory(address, size_bytes, owner)

    def memory_at(self, address: int, size_bytes: int) -> Memory | None:
        with self._gpu.current():
            extent = self._monitor.lookups.extent_around(address)
        is_held = extent.start <= address <= extent.start + extent.size_bytes - size_bytes
        return GpuMemory(address, size_bytes) if is_held else None

    def lend(self, memory: Memory) -> int:
        self._allocator.note_lent(memory)
        return memory.address

    def upload(
        self, destination: Memory, source: Array, stream: Stream = DEFAULT_STREAM, *, waits: bool = True
    ) -> None:
        gpu, size_bytes = self._gpu, source.size
        if waits and size_bytes > TINY_BYTES:
            with gpu.current():
                self._upload_large(destination, source, stream)
        elif size_bytes:
            # The driver takes its own copy of ordinary memory before it returns, but not of pinned memory. A copy of
            # a tiny array is surely not pinned, and is quicker than asking.
            content = source.tobytes() if waits else source
            gpu.enqueue(gpu.calls.upload, destination.address, content, size_bytes, stream or LEGACY_STREAM)

    def download(
        self, destination: Array, source: Memory, stream: Stream = DEFAULT_STREAM, *, waits: bool = True
    ) -> None:
        gpu, size_bytes = self._gpu, destination.size
        if not waits:
            if size_bytes:
                gpu.enqueue(gpu.calls.download, destination, source.address, size_bytes, stream or LEGACY_STREAM)
        elif 0 < size_bytes <= BOUNCE_BYTES:
            self._download_small(destination, source, stream)
        else:
            with gpu.current():
                self._download_large(destination, source, stream)

    def read_aside(self, source: Memory) -> bytes:
        with self._gpu.current():
            return self._gpu.read(source.address, source.size_bytes).tobytes()

    def copy(self, destination: Memory, source: Memory, stream: Stream = DEFAULT_STREAM) -> None:
        if size_bytes := source.size_bytes:
            gpu = self._gpu
            gpu.enqueue(gpu.calls.copy, destination.address, source.address, size_bytes, stream or LEGACY_STREAM)

    def fill(self, destination: Memory, byte: int, stream: Stream = DEFAULT_STREAM) -> None:
        if size_bytes := destination.size_bytes:
            self._gpu.enqueue(self._gpu.calls.fill, destination.address, byte, size_bytes, stream or LEGACY_STREAM)

    def load(self, binary: Binary, variables: Mapping[str, Memory] | None = None) -> GpuImage:
        return GpuImage(self._gpu, self._monitor, binary, variables or {})

    def create_stream(self, priority: int, *, is_blocking: bool = True) -> queues.GpuQueue:
        return queues.GpuQueue(self._gpu, priority)

    def create_event(self) -> queues.GpuEvent:
        with self._gpu.current():
            self._gpu.collect()
        return queues.GpuEvent(self._gpu, self._monitor)

    def create_graph(self, steps: Sequence[Step]) -> Step:
        return queues.GpuGraph(self._gpu, self._monitor, steps)

    def order(self, later: Stream, earlier: Stream) -> None:
        self._gpu.order(later, earlier)

    def is_capturing(self, stream: Stream) -> bool:
        return stream != DEFAULT_STREAM and self._gpu.is_capturing(stream)

    def keep(self, owners: object, stream: Stream) -> None:
        with self._gpu.current():
            self._gpu.keep(owners, stream)

    def synchronize(self, stream: Stream | None = None) -> None:
        with self._gpu.current():
            if stream is None:
                self._allocator.collect()
                self._gpu.wait_for_all()
            else:
                self._gpu.collect()
                self._gpu.wait(stream)
        if self.attention[0]:
            self._monitor.report()

    def encode_tensor_map(self, tiling: Tiling, address: int) -> bytes:
        return tensor_maps.encode(self._gpu, tiling, address)

    def create_texture(self, memory: Memory, layout: TexelLayout, sampler: SamplerState) -> GpuTexture:
        with self._gpu.current():
            return GpuTexture(self._gpu, memory, layout, sampler)

    def set_limit(self, name: str, size_bytes: int) -> None:
        limit = {"stack": api.CUlimit.CU_LIMIT_STACK_SIZE, "heap": api.CUlimit.CU_LIMIT_MALLOC_HEAP_SIZE}[name]
        self._gpu.enter_and_call(api.cuCtxSetLimit, limit, size_bytes)

    def attributes(self) -> dict[str, int]:
        return self._gpu.attributes

    def can_access(self, peer: object) -> bool:
        if peer is self or not isinstance(peer, CudaBackend):
            return peer is self
        return bool(self._gpu.call(api.cuDeviceCanAccessPeer, self._gpu.device, peer._gpu.device))

    def free_bytes(self) -> int:
        with self._gpu.current():
            return self._allocator.free_bytes()

    def empty_cache(self) -> None:
        with self._gpu.current():
            self._allocator.empty_cache()

    def _wait(self, stream: Stream) -> None:
        self._gpu.wait(stream)
        if self.attention[0]:
            self._monitor.report()

    def _upload_large(self, destination: Memory, source: Array, stream: Stream) -> None:
        gpu, host = self._gpu, source.ctypes.data
        if (is_pinned := gpu.is_pinned(host)) or not self._stager.takes(source.size):
            gpu.enqueue(gpu.calls.upload, destination.address, host, source.size, stream or LEGACY_STREAM)
            if is_pinned:
                gpu.wait(stream)
        else:
            gpu.wait(stream)
            self._stager.upload(destination.address, host, source.size, stream)

    def _download_large(self, destination: Array, source: Memory, stream: Stream) -> None:
        gpu, host = self._gpu, destination.ctypes.data
        is_staged = self._stager.takes(destination.size) and not gpu.is_pinned(host)
        self._wait(stream)
        if is_staged:
            self._stager.download(host, source.address, destination.size, stream)
        elif destination.size:
            gpu.enqueue(gpu.calls.download, host, source.address, destination.size, stream or LEGACY_STREAM)
            gpu.wait(stream)

    def _download_small(self, destination: Array, source: Memory, stream: Stream) -> None:
        """Through pinned memory, one wait serves the copy and the work before it."""
        gpu, size_bytes = self._gpu, destination.size
        try:
            bounce, address = self._bounces.pop()
        except IndexError:
            pinned = self.allocate_host(BOUNCE_BYTES)
            bounce, address = pinned.data, pinned.ctypes.data
        gpu.enqueue(gpu.calls.download, address, source.address, size_bytes, stream or LEGACY_STREAM)
        target, content = destination.data, bounce[:size_bytes]  # Until the copy ends, work here costs nothing.
        with gpu.current():
            self._wait(stream)
        target[:] = content
        self._bounces.append((bounce, address))
