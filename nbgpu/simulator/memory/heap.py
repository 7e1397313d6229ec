"""A simulated device's global memory."""

import bisect
import collections
import ctypes
import itertools
import mmap
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nbgpu.dtypes import Array
from nbgpu.faults import Extent
from nbgpu.native.c_library import allocate_zeros, release
from nbgpu.simulator import addresses
from nbgpu.simulator.state.access import DEFINED, WIDEST_BYTES, BoundedArray, Space, Storage
from nbgpu.sizes import round_up

HOST_ALIGNMENT = 64  # JAX takes memory without a copy only if it is aligned so.
FIRST_TABLE_SIZE = 256
MALLOC_BYTES = 8 << 20  # The driver's default.


def bytes_at(address: int, size_bytes: int) -> Array:
    return np.frombuffer(memoryview((ctypes.c_uint8 * size_bytes).from_address(address)), np.uint8)


def sparse_zeros(size_bytes: int) -> Array:
    """For memory that is touched in few places. `np.zeros` asks for huge pages, so a touch clears megabytes."""
    try:
        return np.frombuffer(mmap.mmap(-1, size_bytes, access=mmap.ACCESS_COPY), np.uint8)
    except OSError:
        raise MemoryError from None


class Buffer:
    """Owns the bytes of an allocation. Its `record` is the `Storage` through which native code reaches them."""

    numbers = itertools.count()

    def __init__(self, space: Space, size_bytes: int, data: Array | None = None, owner: object = None) -> None:
        self.size_bytes, self.owner = size_bytes, owner
        self.number, self.is_borrowed = next(self.numbers), data is not None
        padded = round_up(size_bytes, WIDEST_BYTES)
        if data is None:
            spacious = np.zeros(padded + HOST_ALIGNMENT, np.uint8)
            data = spacious[-spacious.ctypes.data % HOST_ALIGNMENT :][:padded]
        self.data = data
        self.record = Storage.struct(data=data.ctypes.data, size_bytes=padded, space=space)

    @property
    def validity(self) -> Array | None:
        """None if every byte is defined."""
        return bytes_at(self.record.validity, self.record.size_bytes) if self.record.validity else None

    def track_validity(self, *, is_defined: bool) -> None:
        if not self.record.validity:
            self.record.validity = allocate_zeros(self.record.size_bytes + 1, 1)
            if not self.record.validity:
                raise MemoryError
            if is_defined:
                ctypes.memset(self.record.validity, DEFINED, self.record.size_bytes)

    def define_all(self) -> None:
        drop_validity(self.record)

    def drop_needless_validity(self) -> None:
        """Reads are quicker once no byte needs a look."""
        own = bytes_at(self.record.validity, self.size_bytes if self.record.validity else 0)
        if len(own) and own[-1] == DEFINED and own.min() == own.max():
            self.define_all()


@dataclass(eq=False)
class Allocation:
    """An array in a buffer, with bounds of its own."""

    heap: "Heap"
    buffer: Buffer
    offset: int
    size_bytes: int
    address: int
    symbol: str = ""

    @property
    def span(self) -> slice:
        return slice(self.offset, self.offset + self.size_bytes)

    @property
    def position(self) -> int:
        return self.buffer.record.data + self.offset

    @property
    def extent(self) -> Extent:
        return Extent(Space(self.buffer.record.space).name.lower(), self.address, self.size_bytes, self.symbol)

    def view(self, offset_bytes: int, size_bytes: int) -> "Allocation":
        return self.heap.view(self.buffer, self.offset + offset_bytes, size_bytes)

    def unwritten(self) -> Array:
        """Says for each byte whether it has no value."""
        validity = self.buffer.validity
        return np.zeros(self.size_bytes, bool) if validity is None else validity[self.span] != DEFINED


class _Window(NamedTuple):
    """An allocation's place in the address space. It does not keep its buffer alive."""

    buffer: "weakref.ref[Buffer]"
    offset: int
    size_bytes: int
    address: int
    symbol: str


class _BufferState(NamedTuple):
    """What the heap keeps of a buffer, until `collect` finds the buffer gone."""

    record: ctypes.Structure
    owners: tuple[object, ...]  # Of its bytes, which a running kernel may still reach.
    counted_bytes: int
    windows: dict[tuple[int, int], _Window]


class Heap:
    """Owns the table of regions. A view has a window of its own, which is good while its buffer lives."""

    def __init__(self) -> None:
        self._set_tables(np.zeros(FIRST_TABLE_SIZE, BoundedArray.dtype), np.zeros(0, BoundedArray.dtype))
        self.from_malloc: dict[int, Allocation] = {}  # By address. They live until a kernel frees them.
        self.malloc_bytes, self.malloc_limit = 0, MALLOC_BYTES
        self.is_in_use = False  # By a launch, which may hold the address of any record.
        self._used_bytes = 0
        self._last_number = addresses.FIRST_GLOBAL
        self._windows: dict[int, _Window] = {}  # By number.
        self._host_windows: dict[int, _Window] = {}  # By address.
        self._states: dict[weakref.ref[Buffer], _BufferState] = {}
        # No Python code runs when a buffer ends, since an interrupt that landed in it would be lost.
        self._ended: collections.deque[weakref.ref[Buffer]] = collections.deque()

    @property
    def used_bytes(self) -> int:
        self.collect()
        return self._used_bytes

    def allocate(self, size_bytes: int, space: Space = Space.GLOBAL, symbol: str = "") -> Allocation:
        self.collect()
        buffer = self.adopt(Buffer(space, size_bytes), size_bytes)
        buffer.track_validity(is_defined=False)
        return self.view(buffer, 0, size_bytes, symbol)

    def borrow(self, address: int, size_bytes: int, owner: object) -> Allocation:
        """Lets kernels reach some of the host's memory, at its own address."""
        self.collect()
        buffer = self.adopt(Buffer(Space.GLOBAL, size_bytes, bytes_at(address, size_bytes), owner), 0)
        window = self._host_windows[address] = _Window(weakref.ref(buffer), 0, size_bytes, address, "")
        self._states[window.buffer].windows[0, size_bytes] = window
        others = self.host_table[self.host_table["start"] != address]
        place = np.searchsorted(others["start"], address)
        self._set_tables(self.table, np.insert(others, place, _region(buffer, window)))
        return Allocation(self, buffer, 0, size_bytes, address)

    def view(self, buffer: Buffer, offset: int, size_bytes: int, symbol: str = "") -> Allocation:
        windows = self._states[weakref.ref(buffer)].windows
        if (offset, size_bytes) not in windows:
            number = self._unused_number()
            window = _Window(weakref.ref(buffer), offset, size_bytes, addresses.middle_of(number) + offset, symbol)
            self._windows[number] = windows[offset, size_bytes] = window
            self.table[number % len(self.table)] = _region(buffer, window)
        return Allocation(self, buffer, *windows[offset, size_bytes][1:])

    def find(self, address: int) -> Allocation | None:
        """Returns the array that an address is in, or near."""
        window = self._windows.get(address >> addresses.WINDOW_BITS)
        if 0 <= address >> addresses.WINDOW_BITS < addresses.FUNCTIONS:
            place = bisect.bisect_right(self.host_table["start"], address)
            window = self._host_windows[int(self.host_table["start"][place - 1])] if place else None
            window = window if window and address - window.address < 2 * window.size_bytes + 4096 else None
        buffer = window and window.buffer()
        return Allocation(self, buffer, *window[1:]) if window and buffer else None

    def storage_at(self, address: int) -> int:
        """Returns the address of the `Storage` that an address is in or near, or zero."""
        allocation = self.find(address)
        return ctypes.addressof(allocation.buffer.record) if allocation else 0

    def fill_pages(self, wanted: Array) -> None:
        """Makes the bytes at some addresses present. Here they always are."""

    def end_launch(self) -> None:
        pass

    def copy_layout(self, original: "Heap", storages: Mapping[int, int]) -> None:
        """Takes on another heap's arrays, each with the given storage in place of its own."""
        self._windows, self._host_windows = dict(original._windows), dict(original._host_windows)
        self.from_malloc, self.malloc_bytes = dict(original.from_malloc), original.malloc_bytes
        self._last_number, self.malloc_limit = original._last_number, original.malloc_limit
        tables = original.table.copy(), original.host_table.copy()
        for table in tables:
            table["storage"] = [storages.get(storage, 0) for storage in table["storage"].tolist()]
            table[table["storage"] == 0] = 0
        self._set_tables(*tables)

    def buffers(self) -> Iterator[Buffer]:
        return filter(None, (reference() for reference in list(self._states)))

    def borrowed(self) -> Iterator[Allocation]:
        return filter(None, map(self.find, list(self._host_windows)))

    def retire(self, allocation: Allocation) -> None:
        """Makes its address bad now, whoever still refers to the bytes."""
        self._close(self._states[weakref.ref(allocation.buffer)].windows)

    def collect(self) -> None:
        """Forgets the buffers that have ended. After an interrupt it picks up where it was."""
        while self._ended and not self.is_in_use:
            if state := self._states.get(self._ended[0]):
                self._close(state.windows)
                drop_validity(state.record)
                self._used_bytes -= self._states.pop(self._ended[0]).counted_bytes
            self._ended.popleft()

    def _set_tables(self, table: Array, host_table: Array) -> None:
        self.table, self.host_table = table, host_table
        self.tables = table.ctypes.data, len(table) - 1, host_table.ctypes.data, len(host_table)  # For a `Launch`.

    def adopt(self, buffer: Buffer, counted_bytes: int) -> Buffer:
        state = _BufferState(buffer.record, (buffer.data, buffer.owner), counted_bytes, {})
        self._states[weakref.ref(buffer, self._ended.append)] = state
        self._used_bytes += counted_bytes
        return buffer

    def _close(self, windows: dict[tuple[int, int], _Window]) -> None:
        for window in windows.values():
            number = window.address >> addresses.WINDOW_BITS
            if self._windows.get(number) is window:
                self.table[number % len(self.table)] = 0
                del self._windows[number]
            elif self._host_windows.get(window.address) is window:
                self._set_tables(self.table, self.host_table[self.host_table["start"] != window.address])
                del self._host_windows[window.address]

    def _unused_number(self) -> int:
        """Numbers are reused as late as can be, so that a pointer to freed memory is caught."""
        if 2 * len(self._windows) > len(self.table):
            regions = self.table[self.table["start"] != 0]
            larger = np.zeros(2 * len(self.table), BoundedArray.dtype)
            larger[(regions["start"] >> addresses.WINDOW_BITS) % len(larger)] = regions
            self._set_tables(larger, self.host_table)
        starts = self.table["start"]
        while True:
            self._last_number = max((self._last_number + 1) % addresses.END, addresses.FIRST_GLOBAL)
            if not starts[self._last_number % len(starts)]:
                return self._last_number


def _region(buffer: Buffer, window: _Window) -> tuple[int, int, int, int]:
    return window.address, window.size_bytes, window.offset, ctypes.addressof(buffer.record)


def drop_validity(record: ctypes.Structure) -> None:
    address, record.validity = record.validity, 0
    release(address)
