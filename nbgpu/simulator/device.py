"""The simulator, as a back end. All work is done by the time that a call returns."""

import gc
import threading

from nbgpu.backend import Memory, out_of_memory
from nbgpu.compiler.assembler import Binary
from nbgpu.dtypes import Array
from nbgpu.info import Info
from nbgpu.simulator.footprint import host_bytes
from nbgpu.simulator.heap import Allocation, Heap
from nbgpu.simulator.image import SimulatedImage


class Simulator:
    api = "sim"

    def __init__(self, info: Info) -> None:
        self.info, self.spec = info, f"sim:{info.name}"
        self.description = f"the simulator, as an NVIDIA {info.name} ({info.arch_name})"
        self.heap = Heap()
        self.lock = threading.RLock()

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

    def upload(self, destination: Memory, source: Array) -> None:
        self._write(destination, source, None)

    def download(self, destination: Array, source: Memory) -> None:
        assert isinstance(source, Allocation)
        with self.lock:
            destination[:] = source.storage.data[source.span]

    def copy(self, destination: Memory, source: Memory) -> None:
        assert isinstance(source, Allocation)
        written = source.storage.written
        self._write(destination, source.storage.data[source.span], None if written is None else written[source.span])

    def fill(self, destination: Memory, byte: int) -> None:
        self._write(destination, byte, None)

    def load(self, binary: Binary) -> SimulatedImage:
        return SimulatedImage(self, binary)

    def synchronize(self) -> None:
        with self.lock:  # Another thread's launch may be running.
            pass

    def free_bytes(self) -> int:
        return min(self.info.memory_bytes, host_bytes()) - self.heap.used_bytes

    def _write(self, destination: Memory, content: Array | int, written: Array | None) -> None:
        assert isinstance(destination, Allocation)
        storage, span = destination.storage, destination.span
        with self.lock:
            storage.data[span] = content
            if written is not None:
                storage.flags()[span] = written
            elif destination.size_bytes == storage.size_bytes:
                storage.written = None
            elif storage.written is not None:
                storage.written[span] = 1
