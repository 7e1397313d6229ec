"""Skips a launch that has run before on the same memory, as those of a program's timing loop have.

The simulator is deterministic, so such a launch would write the same bytes and pass the same checks. In a loop of 100
equal launches the first runs, the second runs between two snapshots of the heap, and the rest only compare the heap
with the one snapshot and restore the other.
"""

import ctypes
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from nbgpu.recent import keep_latest
from nbgpu.simulator.analysis.linking import LinkedKernel
from nbgpu.simulator.limits import host_bytes
from nbgpu.simulator.memory import textures
from nbgpu.simulator.memory.heap import Buffer, Heap
from nbgpu.simulator.streams.access_set import AccessSet
from nbgpu.simulator.streams.recorder import ShadowKeeper

SIDE_EFFECTS = ("vprintf", "malloc", "free")
SNAPSHOT_BYTES_PER_SECOND = 2e8  # Far below the true rate, so that snapshots take a small share of a launch's time.
MOST_KEYS = 1024
SHARE_OF_MEMORY = 8  # Snapshots take at most one part in so many of this computer's.


class BufferCopy(NamedTuple):
    """A copy of a buffer. A bytearray compares with any other buffer at the speed of `memcmp`."""

    data: bytearray
    validity: bytearray | None

    @staticmethod
    def of(buffer: Buffer) -> "BufferCopy":
        return BufferCopy(
            bytearray(buffer.data.data), None if buffer.validity is None else bytearray(buffer.validity.data)
        )

    def matches(self, buffer: Buffer) -> bool:
        validity = buffer.validity
        return self.data == buffer.data.data and self.validity == (None if validity is None else validity.data)

    def restore(self, buffer: Buffer) -> None:
        buffer.data.data[:] = self.data
        if self.validity is None:
            buffer.define_all()
        else:
            buffer.track_validity(is_defined=False)
            ctypes.memmove(buffer.record.validity, bytes(self.validity), len(self.validity))


Snapshot = dict[int, BufferCopy]  # By each buffer's number.


class RecordedLaunch(NamedTuple):
    before: Snapshot
    after: Snapshot
    kernel: LinkedKernel
    access_sets: list[AccessSet]


@dataclass
class Repetitions:
    """Of the launches with one key."""

    runs: int = 0  # Since one was last skipped.
    seconds: float = 0
    outcome: RecordedLaunch | None = None


class LaunchMemo:
    """Owns the snapshots of one device."""

    def __init__(self, heap: Heap) -> None:
        self._heap = heap
        self._histories: dict[object, Repetitions] = {}  # The latest last.
        self._latest: Snapshot = {}

    def run(self, key: object, launch: Callable[[ShadowKeeper], None], recorder: ShadowKeeper) -> None:
        """Runs the launch or skips it. `key` holds all that it depends on, apart from memory."""
        key = key, type(recorder), frozenset(textures.LIVE)
        history = self._histories.get(key, Repetitions())
        keep_latest(self._histories, key, history, MOST_KEYS)
        if history.outcome and self._replay(history.outcome, recorder):
            history.runs = 0
            return
        history.outcome, history.runs = None, history.runs + 1
        before = self._snapshot() if self._is_worth_recording(history) else None
        start = time.perf_counter()
        launch(recorder)
        history.seconds = time.perf_counter() - start
        if before is not None and recorder.kernel.names.isdisjoint(SIDE_EFFECTS):
            history.outcome = self._outcome(before, recorder)
            self._trim()

    def _is_worth_recording(self, history: Repetitions) -> bool:
        """A loop whose memory keeps changing is recorded ever more rarely."""
        if history.runs == 1 or history.runs.bit_count() > 1:
            return False
        size_bytes = sum(buffer.size_bytes for buffer in self._heap.buffers())
        return size_bytes < min(history.seconds * SNAPSHOT_BYTES_PER_SECOND, host_bytes() / SHARE_OF_MEMORY / 2)

    def _snapshot(self) -> Snapshot:
        """Shares the copy of each buffer that has not changed."""
        earlier = ((buffer, self._latest.get(buffer.number)) for buffer in self._heap.buffers())
        self._latest = {own.number: old if old and old.matches(own) else BufferCopy.of(own) for own, old in earlier}
        return self._latest

    def _outcome(self, before: Snapshot, recorder: ShadowKeeper) -> RecordedLaunch | None:
        heap, after, shadow = self._heap, self._snapshot(), recorder.shadow
        on_host = list(heap.borrowed())
        if any(after[own.buffer.number] is not before.get(own.buffer.number) for own in on_host):
            return None  # Another thread of the host may have made that change.
        owned = (heap.view(own, 0, own.size_bytes) for own in heap.buffers() if own.size_bytes and not own.is_borrowed)
        writes = [item for own in (*on_host, *owned) for item in shadow.access_sets(own)] if shadow else []
        return RecordedLaunch(before, after, recorder.kernel, recorder.access_sets + writes)

    def _replay(self, outcome: RecordedLaunch, recorder: ShadowKeeper) -> bool:
        """Returns False, and does nothing, unless memory is as it was."""
        before, after, buffers = outcome.before, outcome.after, {own.number: own for own in self._heap.buffers()}
        if not buffers.keys() == before.keys() == after.keys():
            return False
        if not all(before[number].matches(buffer) for number, buffer in buffers.items()):
            return False
        for number, buffer in buffers.items():
            if after[number] is not before[number]:
                after[number].restore(buffer)
        recorder.kernel, recorder.access_sets = outcome.kernel, list(outcome.access_sets)
        return True

    def _trim(self) -> None:
        """Drops the oldest outcomes that there is no room for."""
        sizes: dict[int, int] = {}
        for history in reversed(self._histories.values()):
            if outcome := history.outcome:
                contents = (*outcome.before.values(), *outcome.after.values())
                sizes |= {id(part): len(part) for content in contents for part in content if part}
                if sum(sizes.values()) > host_bytes() / SHARE_OF_MEMORY:
                    history.outcome = None
