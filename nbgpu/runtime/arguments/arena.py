"""Takes a launch's host arrays to the device and back. The small ones share one allocation, and one copy each way."""

import operator
import threading
from collections.abc import Callable, Collection, Sequence

import numpy as np

from nbgpu.backend import DEFAULT_STREAM, Backend, Memory
from nbgpu.dtypes import Array, as_bytes

SLOT_BYTES = 256  # Each array starts on such a boundary, as an allocation of its own would.
ROOMY_BYTES = 32 << 10  # A smaller array's slot is a power of two, so that others of about its size fit it too.
ARENA_BYTES = 1 << 20
SHAPE_OF = operator.attrgetter("shape")

Upload = Callable[[Memory, Array], None]


class _PinnedMemory(threading.local):
    """Each direction has its own half, since after an interrupt a download may still be on its way."""

    def __init__(self) -> None:
        self.halves: dict[Backend, tuple[Array, Array]] = {}

    def add(self, backend: Backend) -> tuple[Array, Array]:
        outgoing, incoming = backend.allocate_host(2 * ARENA_BYTES).reshape(2, -1)
        return self.halves.setdefault(backend, (outgoing, incoming))


_PINNED = _PinnedMemory()


class StagingArena:
    """Device memory for arrays of some shapes and types. Their elements must be in the device's form."""

    def __init__(
        self, backend: Backend, arrays: Sequence[Array], wanted: Collection[int], upload: Upload | None = None
    ) -> None:
        """`wanted` are those that will be `read`. With `upload`, each has an allocation, which that function fills."""
        self._backend, self._upload = backend, upload or backend.upload
        # The simulator checks the reads of every allocation that a kernel may write, so there each array has its own.
        room_bytes = 0 if upload or backend.host_races else ARENA_BYTES
        self._slots: dict[int, range] = {}  # For the arrays that share an allocation.
        size_bytes = 0
        for index, array in enumerate(arrays):
            if (end := size_bytes + _slot_bytes(array.nbytes)) <= room_bytes:
                self._slots[index], size_bytes = range(size_bytes, end), end
        self._wanted = [index for index in self._slots if index in wanted]
        self._to_device: tuple[Memory, Array] | None = None
        self._to_host: tuple[Array, Memory] | None = None
        if self._slots:
            whole = backend.allocate(size_bytes)
            self._halves = outgoing, incoming = _PINNED.halves.get(backend) or _PINNED.add(backend)
            self._to_device = whole, outgoing[:size_bytes]
        if self._wanted:
            start, end = self._slots[self._wanted[0]].start, self._slots[self._wanted[-1]].stop
            self._to_host = incoming[start:end], whole.view(start, end - start)
        self.memories = [
            whole.view(slot.start, array.nbytes) if (slot := self._slots.get(index)) else backend.allocate(array.nbytes)
            for index, array in enumerate(arrays)
        ]
        # Each array's place in pinned memory, on its way out and on its way back. None for one that is on its own.
        self._outgoing: list[Array | None] = [None] * len(arrays)
        self._incoming = self._outgoing.copy()
        self._shapes: list[tuple[int, ...]] = []
        self._place(arrays)

    def refit(self, arrays: Sequence[Array]) -> bool:
        """Makes it serve other arrays of the same types, if they fit. Of `memories`, only the addresses stay true."""
        if [*map(SHAPE_OF, arrays)] == self._shapes:
            return True
        if any(array.nbytes >= len(self._slots.get(index, ())) for index, array in enumerate(arrays)):
            return False
        self._place(arrays)
        return True

    def send(self, arrays: Sequence[Array]) -> None:
        """The device sees their elements in C order."""
        for array, place, memory in zip(arrays, self._outgoing, self.memories):
            if place is None:
                if races := self._backend.host_races:
                    races.check_host(array, writes=False)
                self._upload(memory, as_bytes(np.ascontiguousarray(array)))
            else:
                place[...] = array
        if self._to_device:
            self._backend.upload(*self._to_device, waits=False)

    def wait(self) -> None:
        """Waits for the launch, and raises its fault."""
        if self._to_host:
            self._backend.download(*self._to_host, waits=False)
        self._backend.synchronize(DEFAULT_STREAM)

    def read(self, index: int, destination: Array) -> Array:
        """`destination` has the shape and type of the array that went in."""
        if (place := self._incoming[index]) is not None:
            destination[...] = place
        elif destination.flags.c_contiguous:
            self._backend.download(as_bytes(destination), self.memories[index])
        else:
            destination[...] = self.read(index, np.empty(destination.shape, destination.dtype))
        return destination

    def _place(self, arrays: Sequence[Array]) -> None:
        self._shapes = []  # An interrupt may come between these steps.
        for index, slot in self._slots.items():
            shape, dtype = arrays[index].shape, arrays[index].dtype
            self._outgoing[index] = np.ndarray(shape, dtype, self._halves[0], slot.start)
            if index in self._wanted:
                self._incoming[index] = np.ndarray(shape, dtype, self._halves[1], slot.start)
        self._shapes = [*map(SHAPE_OF, arrays)]


def _slot_bytes(size_bytes: int) -> int:
    size_bytes |= SLOT_BYTES - 1
    return 1 << size_bytes.bit_length() if size_bytes < ROOMY_BYTES else size_bytes + 1


def uninterrupted(action: Callable[[], object]) -> None:
    """Finishes `action` before an interrupt goes on, so that no output is new beside one that is old. It may repeat."""
    try:
        action()
    except KeyboardInterrupt:
        uninterrupted(action)
        raise
