"""What the runtime needs from a device. It speaks in addresses and bytes; shapes and types stay in `runtime/`."""

import abc
import functools
import math
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from nbgpu.compiler.assembler import Binary, Resources
from nbgpu.dtypes import Array
from nbgpu.errors import DeviceError, Quote
from nbgpu.faults import Dim, Names
from nbgpu.info import Info
from nbgpu.ptx.analysis.bases import ALIGNMENT_BYTES as ALIGNMENT_BYTES
from nbgpu.ptx.guards.layout import BEFORE as BEFORE
from nbgpu.ptx.program import Function
from nbgpu.ptx.tensor_maps import Tiling
from nbgpu.ptx.textures import Box, SamplerState, TexelLayout
from nbgpu.sizes import round_up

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


BoundCall = functools.partial[int]  # On a GPU, its arguments are a C function's address and the words that it takes.
NamesFor = Callable[[bytes], Names]  # Takes the packed arguments of a launch.


SIZE_FORMAT = "Q"
SHAPE_FORMAT = "7I4xQ"  # grid_dim, block_dim, shared_mem_bytes and the stream, as in the driver's `CUlaunchConfig`.
SHAPE_BYTES, STREAM_BYTES = 28, 8


class RecordLayout:
    """Where the parts of a launch lie in one run of bytes, so that one `struct.pack_into` can describe it all.

    First come the packed arguments; from `sizes_offset`, the size in bytes behind each `bounded` offset among them; and
    from `shape_offset`, the shape and the stream. The word at `number_offset` is the back end's.
    """

    def __init__(self, kernel: Function, bounded: Sequence[int]) -> None:
        self.bounded, self._arguments_bytes = tuple(bounded), kernel.parameter_offsets[-1]
        self.number_offset = round_up(self._arguments_bytes, 8)
        self.sizes_offset = self.number_offset + 8
        self.shape_offset = self.sizes_offset + 8 * len(self.bounded)
        self._tail = struct.Struct(f"<{len(self.bounded)}{SIZE_FORMAT}{SHAPE_FORMAT}")
        self.end_offset = self.sizes_offset + self._tail.size

    def read(self, record: bytes | bytearray) -> tuple[LaunchShape, bytes, dict[int, int]]:
        """Returns the shape, the packed arguments and the sizes."""
        *sizes, x, y, z, width, height, depth, shared_bytes, _ = self._tail.unpack_from(record, self.sizes_offset)
        shape = LaunchShape((x, y, z), (width, height, depth), shared_bytes)
        return shape, bytes(record[: self._arguments_bytes]), dict(zip(self.bounded, sizes))


class Plan(RecordLayout, abc.ABC):
    """Launches of one kernel that differ only in what `record` holds. One thread at a time may use it."""

    def __init__(self, kernel: Function, bounded: Sequence[int], shape: LaunchShape, spare_bytes: int = 0) -> None:
        """`shape` gives the settings that the record lacks. The back end keeps `spare_bytes` for itself at its end."""
        super().__init__(kernel, bounded)
        self.settings = shape
        self.record = bytearray(self.end_offset + spare_bytes)
        self.stream = memoryview(self.record)[self.end_offset - STREAM_BYTES : self.end_offset].cast("Q")  # One item.

    def fill(self, shape: LaunchShape, arguments: bytes | bytearray, sizes: Mapping[int, int], stream: Stream) -> None:
        self.record[: self._arguments_bytes] = arguments
        numbers = (*shape.grid_dim, *shape.block_dim, shape.shared_mem_bytes, stream)
        self._tail.pack_into(self.record, self.sizes_offset, *(sizes[offset] for offset in self.bounded), *numbers)

    def read(self, record: bytes | bytearray) -> tuple[LaunchShape, bytes, dict[int, int]]:
        shape, arguments, sizes = super().read(record)
        return LaunchShape(*shape[:3], *self.settings[3:]), arguments, sizes

    @abc.abstractmethod
    def launch(self) -> None:
        """Launches what the record holds. It may raise this launch's `KernelFault`, or an earlier one's."""

    def relauncher(self) -> Callable[[], object]:
        """Returns what does the same as `launch`, in less of the host's time. Its result is false."""
        return self.launch

    def bound_call(self) -> BoundCall | None:
        """Returns the bare driver call that repeats the last launch, if that needs no guards.

        It launches what the record holds at that time. Unless `check` is "never", it is safe only with the same shape,
        sizes, addresses modulo `ALIGNMENT_BYTES` and `key_arguments`. Use `launch` instead while the back end's
        `attention` is set, and if it returns a status other than zero: then nothing ran.
        """
        return None

    @property
    def key_arguments(self) -> Sequence[range]:
        """The bytes of the arguments whose values decide where the kernel's accesses fall."""
        return ()

    @property
    def follows_pointers(self) -> bool:
        """Whether some guard knows only whole allocations. Then arrays that share one have no bounds of their own."""
        return False


class ImmediatePlan(Plan):
    """For a device that checks every launch, and has finished it on return."""

    def __init__(self, kernel: Function, bounded: Sequence[int], shape: LaunchShape, run: Callable[..., None]) -> None:
        """`run` takes the shape, the packed arguments and the stream."""
        super().__init__(kernel, bounded, shape)
        self._run = run

    def launch(self) -> None:
        self._run(*self.read(self.record)[:2], self.stream[0])


class Launcher(Protocol):
    """One kernel, ready to run."""

    def plan(self, bounded: Sequence[int], shape: LaunchShape, check: str) -> Plan:
        """`bounded` has the offsets of the pointers whose sizes the launches give, and of each tensor map's `Fact`s.

        A pointer into the middle of an array also gives, at its offset plus `BEFORE`, the bytes that precede it.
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


class TextureObject(Protocol):
    """Owns what a `cudaTextureObject_t` stands for."""

    handle: int

    def refresh(self, box: Box, stream: Stream) -> None:
        """Must follow a change to the memory of a CUDA array."""


Step = Callable[[Stream], None]


class Caller(Protocol):
    """The place in the user's host code that queued some work."""

    @property
    def line(self) -> int | None:
        """For an error's `line`, if it is in the same source as the kernels."""

    def quotes(self, lead: str) -> list[Quote]: ...


class HostRaces(Protocol):
    """Finds races between the host and the work that it has queued."""

    find_caller: Callable[[], Caller]

    def unwaited_on_host(self) -> list[tuple[range, bool]]:
        """Returns the host's addresses that unfinished work uses, and for each range whether it is written."""

    def check_host(self, array: Array, *, writes: bool) -> None:
        """The host is about to use an array, of any layout. Raises `DataRace` if it must wait first."""


class Backend(Protocol):
    """Work on one stream runs in order. Host arrays are flat and of bytes."""

    api: str
    spec: str
    description: str
    info: Info
    total_bytes: int
    dlpack_device: tuple[int, int]
    can_time: bool  # Whether its events tell the time.

    @property
    def attention(self) -> Sequence[int]:
        """Its first item is not zero while a fault, or a kernel's output, waits to be reported."""

    @property
    def host_races(self) -> HostRaces | None:
        """None on a device that cannot tell."""

    def __hash__(self) -> int: ...

    def allocate(self, size_bytes: int) -> Memory: ...

    def allocate_host(self, size_bytes: int) -> Array:
        """Returns pinned memory."""

    def allocate_managed(self, size_bytes: int) -> Array:
        """Returns memory that the host and the device both reach at the same address."""

    def register_host(self, address: int, size_bytes: int) -> Memory:
        """Lets kernels reach ordinary host memory, for as long as the result lives."""

    def borrow(self, address: int, size_bytes: int, owner: object) -> Memory:
        """Wraps another library's memory."""

    def memory_at(self, address: int, size_bytes: int) -> Memory | None:
        """Finds an array again by the address that a kernel was given, unless it has been freed."""

    def lend(self, memory: Memory) -> int:
        """Returns the address by which another library can reach `memory`."""

    def upload(
        self, destination: Memory, source: Array, stream: Stream = DEFAULT_STREAM, *, waits: bool = True
    ) -> None:
        """If it `waits`, the host array is free again on return. If not, the array must be pinned."""

    def download(
        self, destination: Array, source: Memory, stream: Stream = DEFAULT_STREAM, *, waits: bool = True
    ) -> None: ...

    def read_aside(self, source: Memory) -> bytes:
        """Reads memory that no queued work touches. It waits for nothing and raises no fault, so any thread may."""

    def copy(self, destination: Memory, source: Memory, stream: Stream = DEFAULT_STREAM) -> None: ...

    def fill(self, destination: Memory, byte: int, stream: Stream = DEFAULT_STREAM) -> None: ...

    def load(self, binary: Binary, variables: Mapping[str, Memory] | None = None) -> Image:
        """The program's `variables` live in the given memory, in place of its own."""

    def create_stream(self, priority: int, *, is_blocking: bool = True) -> Queue:
        """Unless it `is_blocking`, nothing may count on its being ordered with the default stream."""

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

    def create_texture(self, memory: Memory, layout: TexelLayout, sampler: SamplerState) -> TextureObject:
        """The result is valid while `memory` lives."""

    def set_limit(self, name: str, size_bytes: int) -> None:
        """Sets the size of each thread's "stack", or of the "heap" behind a kernel's `malloc`."""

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
