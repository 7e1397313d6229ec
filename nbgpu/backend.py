"""What the runtime needs from a device. It speaks in addresses and bytes; shapes and types stay in `runtime/`."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from nbgpu.compiler.assembler import Binary, Resources
from nbgpu.dtypes import Array
from nbgpu.errors import DeviceError
from nbgpu.faults import Dim, Names
from nbgpu.info import Info
from nbgpu.ptx.tensor_maps import Tiling

Stream = int  # A driver's handle. It may belong to another library.
DEFAULT_STREAM = 0  # Its work is ordered, both ways, with that of every stream that `create_stream` made.


class LaunchShape(NamedTuple):
    grid_dim: Dim
    block_dim: Dim
    shared_mem_bytes: int = 0
    cluster_dim: Dim | None = None
    cooperative: bool = False
    dependent: bool = False


class Memory(Protocol):
    """Device memory. It is freed once nothing refers to it and the work queued on it has run."""

    address: int
    size_bytes: int

    @property
    def position(self) -> int:
        """Like `address`, but two memories overlap exactly if their positions say so."""

    def view(self, offset_bytes: int, size_bytes: int) -> "Memory":
        """Returns a part, with bounds of its own, that keeps the whole alive."""


Shortcut = functools.partial[Any]  # With no keywords.
NamesFor = Callable[[bytes], Names]  # Takes the packed arguments of a launch.


class Launcher(Protocol):
    """One kernel, ready to run. Either way of launching may raise a `KernelFault`."""

    def launch(self, shape: LaunchShape, arguments: bytearray, stream: Stream, sizes: Mapping[int, int] | None) -> None:
        """With `sizes`, the bytes behind the pointer at each offset, the launch is checked and waited for."""

    def shortcut(self, shape: LaunchShape, arguments: bytearray, stream: Stream) -> Shortcut | None:
        """Returns the cheapest call that launches with whatever `arguments` holds at that time, if there is one.

        If it returns a status other than zero then nothing ran, and `launch` will mend or explain that.
        """


class Image(Protocol):
    """A program on a device, with its own module variables."""

    def variable(self, symbol: str) -> Memory: ...

    def launcher(self, symbol: str, names_for: NamesFor) -> Launcher: ...


class Queue(Protocol):
    """Owns a stream."""

    handle: Stream


class Event(Protocol):
    def record(self, stream: Stream) -> None: ...

    def hold_back(self, stream: Stream) -> None: ...

    def is_done(self) -> bool: ...

    def synchronize(self) -> None: ...

    def milliseconds_until(self, later: Any) -> float: ...


Step = Callable[[Stream], None]


class Backend(Protocol):
    """Work on one stream runs in order. Host arrays are flat and of bytes."""

    api: str
    spec: str
    description: str
    info: Info
    total_bytes: int
    dlpack_device: tuple[int, int]
    can_time: bool  # Whether its events tell the time.

    def __hash__(self) -> int: ...

    def allocate(self, size_bytes: int) -> Memory: ...

    def allocate_host(self, size_bytes: int) -> Array:
        """Returns pinned memory."""

    def borrow(self, address: int, size_bytes: int, owner: object) -> Memory:
        """Wraps another library's memory."""

    def lend(self, memory: Memory) -> int:
        """Returns the address by which another library can reach `memory`."""

    def upload(
        self, destination: Memory, source: Array, stream: Stream = DEFAULT_STREAM, *, waits: bool = True
    ) -> None:
        """If it `waits`, the host array is free again on return. If not, the array must be pinned."""

    def download(
        self, destination: Array, source: Memory, stream: Stream = DEFAULT_STREAM, *, waits: bool = True
    ) -> None: ...

    def copy(self, destination: Memory, source: Memory, stream: Stream = DEFAULT_STREAM) -> None: ...

    def fill(self, destination: Memory, byte: int, stream: Stream = DEFAULT_STREAM) -> None: ...

    def load(self, binary: Binary) -> Image: ...

    def create_stream(self, priority: int) -> Queue: ...

    def create_event(self) -> Event: ...

    def create_graph(self, steps: Sequence[Step]) -> Step:
        """Returns one step that does them all."""

    def order(self, later: Stream, earlier: Stream) -> None:
        """Makes one stream wait for what is now queued on another."""

    def is_capturing(self, stream: Stream) -> bool:
        """Says whether another library is recording the stream's work into a graph."""

    def keep(self, owners: object, stream: Stream) -> None:
        """Keeps `owners` alive for what is now queued on the stream, or captured from it."""

    def synchronize(self, stream: Stream | None = None) -> None:
        """Waits for one stream, or for all."""

    def encode_tensor_map(self, tiling: Tiling, address: int) -> bytes:
        """Returns the 128 bytes by which this device's TMA knows a tensor."""

    def attributes(self) -> dict[str, int]:
        """Returns the device attributes that it knows, by the driver's names less their prefix."""

    def can_access(self, peer: "Backend") -> bool: ...

    def free_bytes(self) -> int: ...

    def empty_cache(self) -> None: ...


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
        barriers=resources.barriers,
    )
    return info.sm_count * max(blocks, 1)
