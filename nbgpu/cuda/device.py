"""A real GPU, as a back end."""

from cuda.bindings import driver as api

from nbgpu.backend import Memory
from nbgpu.compiler.assembler import Binary
from nbgpu.compiler.options import OLDEST_ARCHITECTURE
from nbgpu.cuda.driver import USE_SIMULATOR
from nbgpu.cuda.gpu import Gpu
from nbgpu.cuda.launcher import GpuImage
from nbgpu.cuda.memory import Allocator
from nbgpu.dtypes import Array
from nbgpu.errors import DeviceError


class CudaBackend:
    api = "cuda"

    def __init__(self, ordinal: int) -> None:
        self._gpu = Gpu(ordinal)
        self.spec = f"cuda:{ordinal}"
        self.info = self._gpu.info
        self.description = f"{self.info.name} ({self.info.arch_name}), {self.spec}"
        if self.info.compute < divmod(OLDEST_ARCHITECTURE, 10):
            problem = (
                f"the {self.info.name} ({self.info.arch_name}) is older than sm_{OLDEST_ARCHITECTURE}, the "
                "oldest supported"
            )
            raise DeviceError(f"{problem}\n  {USE_SIMULATOR}")
        with self._gpu.current():
            self._allocator = Allocator(self._gpu)

    def allocate(self, size_bytes: int) -> Memory:
        with self._gpu.current():
            return self._allocator.allocate(size_bytes)

    def upload(self, destination: Memory, source: Array) -> None:
        self._enqueue(api.cuMemcpyHtoDAsync, destination.address, source.ctypes.data, source.size)

    def download(self, destination: Array, source: Memory) -> None:
        self.synchronize()
        self._enqueue(api.cuMemcpyDtoHAsync, destination.ctypes.data, source.address, destination.size)
        self.synchronize()

    def copy(self, destination: Memory, source: Memory) -> None:
        self._enqueue(api.cuMemcpyDtoDAsync, destination.address, source.address, source.size_bytes)

    def fill(self, destination: Memory, byte: int) -> None:
        self._enqueue(api.cuMemsetD8Async, destination.address, byte, destination.size_bytes)

    def load(self, binary: Binary) -> GpuImage:
        return GpuImage(self._gpu, binary)

    def synchronize(self) -> None:
        with self._gpu.current():
            self._gpu.collect()
            self._gpu.wait()

    def free_bytes(self) -> int:
        with self._gpu.current():
            return self._allocator.free_bytes()

    def _enqueue(self, function: object, destination: int, source: int, size_bytes: int) -> None:
        if size_bytes:
            with self._gpu.current():
                self._gpu.call(function, destination, source, size_bytes, self._gpu.stream)
