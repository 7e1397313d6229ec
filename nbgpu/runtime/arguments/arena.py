"""Takes a launch's host arrays to the device and back. The small ones share one allocation, and one copy each way."""

import threading
from collections.abc import Callable, Collection, Sequence

import numpy as np

from nbgpu.backend import DEFAULT_STREAM, Backend, Memory
from nbgpu.dtypes import Array, as_bytes

SLOT_BYTES = 256  # Each array starts on such a boundary, as an allocation of its own would.
ARENA_BYTES = 1 << 20

Upload = Callable[[Memory, Array], None]


class _PinnedMemory(threading.local):
    """Each direction has its own half, since after an interrupt a download may still be on its way."""

    def __init__(self) -> None:
        self.halves: dict[Backend, tuple[Array, Array]] = {}

    def add(self, backend: Backend) -> tuple[Array, Array]:
        outgoing, incoming = backend.allocate_host(2 * (ARENA_BYTES + SLOT_BYTES)).reshape(2, -1)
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
        offsets: dict[int, int] = {}
        size_bytes = 0
        for index, array in enumerate(arrays):
            if room_bytes and size_bytes + array.nbytes <= room_bytes:
                offsets[index] = size_bytes
                size_bytes += (array.nbytes | SLOT_BYTES - 1) + 1
        self.memories: list[Memory] = []
        # Each array's place in pinned memory, on its way out and on its way back. None for one that is on its own.
        self._outgoing: list[Array | None] = [None] * len(arrays)
        self._incoming = self._outgoing.copy()
        self._to_device: tuple[Memory, Array] | None = None
        self._to_host: tuple[Array, Memory] | None = None
        if offsets:
            whole = backend.allocate(size_bytes)
            outgoing, incoming = _PINNED.halves.get(backend) or _PINNED.add(backend)
            self._to_device = whole, outgoing[:size_bytes]
        start = end = -1
        for index, array in enumerate(arrays):
            if (offset := offsets.get(index)) is None:
                self.memories.append(backend.allocate(array.nbytes))
                continue
            self.memories.append(whole.view(offset, array.nbytes))
            self._outgoing[index] = np.ndarray(array.shape, array.dtype, outgoing, offset)
            if index in wanted:
                self._incoming[index] = np.ndarray(array.shape, array.dtype, incoming, offset)
                start, end = offset if start < 0 else start, offset + array.nbytes
        if start < end:
            self._to_host = incoming[start:end], whole.view(start, end - start)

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


def uninterrupted(action: Callable[[], object]) -> None:
    """Finishes `action` before an interrupt goes on, so that no output is new beside one that is old. It may repeat."""
    try:
        action()
    except KeyboardInterrupt:
        uninterrupted(action)
        raise
