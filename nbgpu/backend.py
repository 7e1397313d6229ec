"""What the runtime needs from a device. It speaks in addresses and bytes; shapes and types stay in `runtime/`."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from nbgpu.compiler.assembler import Binary, Resources
from nbgpu.dtypes import Array
from nbgpu.errors import DeviceError
from nbgpu.faults import Dim, Names
from nbgpu.info import Info


class LaunchShape(NamedTuple):
    grid_dim: Dim
    block_dim: Dim
    shared_mem_bytes: int = 0
    cooperative: bool = False


class Memory(Protocol):
    """Device memory. It is freed once nothing refers to it and the work queued on it has run."""

    address: int
    size_bytes: int

    @property
    def position(self) -> int:
        """Like `address`, but two memories overlap exactly if their positions say so."""

    def view(self, offset_bytes: int, size_bytes: int) -> "Memory":
        """Returns a part, with bounds of its own, that keeps the whole alive."""


Shortcut = Callable[[], Sequence[int]]
NamesFor = Callable[[bytes], Names]  # Takes the packed arguments of a launch.


class Launcher(Protocol):
    """One kernel, ready to run. Either way of launching may raise a `KernelFault`."""

    def launch(self, shape: LaunchShape, arguments: bytearray) -> None: ...

    def shortcut(self, shape: LaunchShape, arguments: bytearray) -> Shortcut | None:
        """Returns the cheapest call that launches with whatever `arguments` holds at that time, if there is one.

        If the first item of its result is not zero then nothing ran, and `launch` will mend or explain that.
        """


class Image(Protocol):
    """A program on a device, with its own module variables."""

    def variable(self, symbol: str) -> Memory: ...

    def launcher(self, symbol: str, names_for: NamesFor) -> Launcher: ...


class Backend(Protocol):
    """Work runs in the order of the calls. Host arrays are flat and of bytes, and are free again on return."""

    api: str
    spec: str
    description: str
    info: Info

    def allocate(self, size_bytes: int) -> Memory: ...

    def upload(self, destination: Memory, source: Array) -> None: ...

    def download(self, destination: Array, source: Memory) -> None: ...

    def copy(self, destination: Memory, source: Memory) -> None: ...

    def fill(self, destination: Memory, byte: int) -> None: ...

    def load(self, binary: Binary) -> Image: ...

    def synchronize(self) -> None: ...

    def free_bytes(self) -> int: ...


def out_of_memory(size_bytes: int, shortage: str) -> DeviceError:
    return DeviceError(
        f"out of memory: {size_bytes:,} bytes were asked for, but {shortage}\n"
        "  Delete buffers that you no longer need, or work in smaller pieces."
    )


def resident_blocks(shape: LaunchShape, resources: Resources, info: Info) -> int:
    """Returns how many of a launch's blocks the device runs at once."""
    blocks, _ = info.residency(
        threads_per_block=math.prod(shape.block_dim),
        registers_per_thread=resources.registers,
        shared_mem_bytes=resources.shared_bytes + shape.shared_mem_bytes,
    )
    return info.sm_count * max(blocks, 1)
