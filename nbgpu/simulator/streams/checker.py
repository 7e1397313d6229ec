"""The vector clocks of a device's streams, and the checks of each new operation."""

import collections
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from nbgpu.backend import DEFAULT_STREAM, Caller, Stream
from nbgpu.dtypes import Array
from nbgpu.faults import Names
from nbgpu.guarding.reports import PythonCaller
from nbgpu.simulator.memory.heap import Allocation, Heap, bytes_at
from nbgpu.simulator.streams.access_set import AccessSet, ByteUse, whole
from nbgpu.simulator.streams.facts import LaunchFacts
from nbgpu.simulator.streams.recorder import Recorder, ShadowKeeper
from nbgpu.simulator.streams.report import (
    DEPENDENT,
    HOST,
    STREAMS,
    UNWAITED,
    Cause,
    Clock,
    StreamOperation,
    StreamSide,
    race_error,
)
from nbgpu.simulator.streams.written import WriteShadow

MOST_ACCESS_SETS, MOST_RANGES = 4096, 1 << 22  # The most that one stream remembers.
MOST_OVERLAPPING = 8  # Dependent launches.
HANDLES = itertools.count(0x1000, 0x10)  # No two devices share one.

Earlier = tuple[StreamOperation, AccessSet]


class _Predecessor(NamedTuple):
    """A launch that a dependent one may overlap."""

    operation: StreamOperation
    access_sets: Sequence[AccessSet]
    shadow: WriteShadow | None


@dataclass
class _StreamState:
    """What a stream has had queued since the host last waited for all of it."""

    clock: Clock = field(default_factory=dict)
    # Oldest first. An operation stands for earlier ones with the same access set.
    pending: collections.OrderedDict[object, Earlier] = field(default_factory=collections.OrderedDict)
    range_count: int = 0
    predecessors: list[_Predecessor] = field(default_factory=list)

    def remember(self, operation: StreamOperation, access_set: AccessSet) -> None:
        key = (*access_set[:3], hash(access_set.ranges[:2].tobytes()))
        self.range_count += access_set.ranges.shape[1] * (self.pending.pop(key, None) is None)
        self.pending[key] = operation, access_set
        while len(self.pending) > MOST_ACCESS_SETS or (self.range_count > MOST_RANGES and len(self.pending) > 1):
            self.forget_oldest()

    def after(self, number: int) -> Iterator[Earlier]:
        return itertools.takewhile(lambda item: item[0].number > number, reversed(self.pending.values()))

    def forget_oldest(self) -> None:
        self.range_count -= self.pending.popitem(last=False)[1][1].ranges.shape[1]

    def keep_predecessors(self, count: int) -> None:
        while len(self.predecessors) > count:
            if shadow := self.predecessors.pop(0).shadow:
                shadow.close()


class StreamChecker:
    """Owns the clocks of one device. Apart from the host's own checks, its callers hold the device's lock."""

    def __init__(self, heap: Heap, lock: threading.RLock, has_dependent_launches: bool) -> None:
        self._heap, self._lock, self._has_dependent_launches = heap, lock, has_dependent_launches
        self.find_caller: Callable[[], Caller] = PythonCaller.find
        self._streams: dict[Stream, _StreamState] = {}
        self._is_blocking = {DEFAULT_STREAM: True}  # By handle.
        self._has_non_blocking_streams = False
        self._numbers = itertools.count(1)

    def create_stream(self, is_blocking: bool) -> Stream:
        self._is_blocking[handle := next(HANDLES)] = is_blocking
        self._has_non_blocking_streams |= not is_blocking
        return handle

    def mark(self, stream: Stream, awaited: Clock | None = None) -> Clock:
        """Records an event, or waits for one. Returns the stream's clock."""
        state = self._advance(self._known(stream))
        state.keep_predecessors(0)
        _merge(state.clock, awaited or {})
        return dict(state.clock)

    def synchronize(self, stream: Stream | None = None) -> None:
        for handle in list(self._streams) if stream is None or not self._streams else [stream]:
            self.wait_on_host(self._advance(self._known(handle)).clock)

    def wait_on_host(self, clock: Clock) -> None:
        """Whatever the host does next comes after those operations, so they are forgotten."""
        for handle, state in list(self._streams.items()):
            done = clock.get(handle, 0)
            while state.pending and next(iter(state.pending.values()))[0].number <= done:
                state.forget_oldest()
            state.keep_predecessors(sum(item.operation.number > done for item in state.predecessors))
            if state.clock.get(handle, 0) <= done:
                del self._streams[handle]

    def copy(
        self, stream: Stream, destination: Allocation | Array | None, source: Allocation | Array | None, *, waits: bool
    ) -> None:
        """Checks a copy, or with no source a fill."""
        stream = self._known(stream)
        if not waits or self._may_be_concurrent(stream):
            operation = StreamOperation("a fill" if source is None else "a copy", stream, self.find_caller())
            self._begin(operation).keep_predecessors(0)
            sides = ((destination, ByteUse.WRITES), (source, ByteUse.READS))
            self._add(operation, [whole(memory, use) for memory, use in sides if memory is not None and _size(memory)])
        if waits:
            self.synchronize(stream)

    def launch(
        self,
        stream: Stream,
        run: Callable[[ShadowKeeper], None],
        names: Callable[[], Names],
        heeds_comments: bool,
        is_dependent: bool,
        may_trigger: bool,
    ) -> None:
        """Has `run` make the launch with one more plugin, and checks what that found."""
        launch = StreamOperation("a launch", self._known(stream), self.find_caller(), names, heeds_comments)
        state = self._begin(launch)
        is_dependent &= self._has_dependent_launches
        state.keep_predecessors(MOST_OVERLAPPING * is_dependent)
        recorder, wants_all = ShadowKeeper(), launch.stream != DEFAULT_STREAM or self._has_non_blocking_streams
        if wants_all or is_dependent or may_trigger:
            recorder = Recorder(wants_early=bool(state.predecessors), wants_all=wants_all)
        run(recorder)
        launch.kernel, launch.facts = recorder.kernel, recorder.kernel.derived(LaunchFacts)
        shadow, early = recorder.shadow, recorder.early_access_sets
        in_flight = [item for earlier in state.predecessors for item in self._in_flight(earlier, early)]
        state.predecessors.append(_Predecessor(launch, recorder.access_sets, shadow))
        if in_flight:
            self._check(launch, early, in_flight, DEPENDENT)
        if launch.facts.waits_first:
            state.keep_predecessors(1)
        on_host = [item for own in self._heap.borrowed() for item in shadow.access_sets(own)] if shadow else []
        self._add(launch, recorder.access_sets + on_host)

    def unwaited_on_host(self) -> list[tuple[range, bool]]:
        with self._lock:
            return [(range(item.low, item.high), bool(item.use & ByteUse.WRITES)) for _, item in self._on_host()]

    def check_host(self, array: Array, *, writes: bool) -> None:
        if not self._streams or not array.size:
            return
        with self._lock:
            low, high = byte_bounds(array)
            own = whole(bytes_at(low, high - low), ByteUse(writes))
            concurrent = [item for item in self._on_host() if own.overlaps(item[1]).size]
            if not array.flags.forc:  # Its bounds hold other bytes too.
                concurrent = [
                    x for x in concurrent if np.shares_memory(array, bytes_at(x[1].low, x[1].high - x[1].low))
                ]
            if concurrent:
                self._check(StreamOperation("the host", HOST, self.find_caller()), [own], concurrent, UNWAITED)

    def _known(self, stream: Stream) -> Stream:
        """Another library's stream counts as the default one, since its waits are not seen."""
        return stream if stream in self._is_blocking else DEFAULT_STREAM

    def _may_be_concurrent(self, stream: Stream) -> bool:
        return bool(self._streams) and (stream != DEFAULT_STREAM or self._has_non_blocking_streams)

    def _advance(self, stream: Stream) -> _StreamState:
        """Gives the stream's next operation its clock. Blocking streams and the default one wait for each other."""
        state = self._streams.get(stream) or self._streams.setdefault(stream, _StreamState())
        state.clock = {handle: number for handle, number in state.clock.items() if handle in self._streams}
        for handle, other in self._streams.items():
            if handle != stream and DEFAULT_STREAM in (handle, stream) and self._is_blocking[handle or stream]:
                if other.clock.get(handle, 0) > state.clock.get(stream, 0):  # It has come between two launches.
                    state.keep_predecessors(0)
                _merge(state.clock, other.clock)
        state.clock[stream] = next(self._numbers)
        return state

    def _begin(self, operation: StreamOperation) -> _StreamState:
        state = self._advance(operation.stream)
        operation.clock, operation.number = state.clock, state.clock[operation.stream]
        return state

    def _add(self, operation: StreamOperation, access_sets: Sequence[AccessSet]) -> None:
        if access_sets:
            clock, streams = operation.clock, self._streams.items()
            unordered = [item for handle, state in streams for item in state.after(clock.get(handle, 0))]
            self._check(operation, access_sets, unordered, STREAMS)
        for access_set in access_sets:
            self._streams[operation.stream].remember(operation, access_set)

    def _on_host(self) -> Iterator[Earlier]:
        for state in self._streams.values():
            for operation, access_set in state.pending.values():
                if access_set.is_on_host and not (operation.facts and operation.facts.talks_to_host):
                    yield operation, access_set

    def _in_flight(self, predecessor: _Predecessor, early: Sequence[AccessSet]) -> list[Earlier]:
        """Returns a predecessor's accesses that may overlap. If it has no trigger, those are only its writes."""
        launch, access_sets, shadow = predecessor
        found = [item for item in access_sets if item.use & ByteUse.WRITES or (launch.facts and launch.facts.triggers)]
        for own in early:
            if shadow and own.extent and (allocation := self._heap.find(own.extent.start)):
                found += shadow.access_sets(allocation, range(own.low, own.high))
        return [(launch, item) for item in found]

    def _check(
        self, later: StreamOperation, access_sets: Sequence[AccessSet], concurrent: Sequence[Earlier], cause: Cause
    ) -> None:
        """Raises the first race, and then counts all work as waited for, so that the next cell can go on."""
        near = [
            (own, earlier, other)
            for own in access_sets
            for earlier, other in concurrent
            if own.low < other.high and other.low < own.high
        ]
        for own, earlier, other in near:
            is_flag = (
                own.use & ByteUse.STRONG and other.use == ByteUse.STRONG | ByteUse.WRITES and own.overlaps(other).size
            )
            if is_flag and earlier.facts and earlier.facts.releases:
                _merge(later.clock, earlier.clock)
                near = [item for item in near if item[1].number > earlier.clock.get(item[1].stream, 0)]
        for own, earlier, other in (item for item in near if item[0].conflicts_with(item[2])):
            addresses, *pcs = own.overlaps(other)
            for index in sorted(np.unique(pcs[0] << 32 | pcs[1], return_index=True)[1]):
                sides = StreamSide(later, own, int(pcs[0][index])), StreamSide(earlier, other, int(pcs[1][index]))
                if not (later.heeds_comments and earlier.heeds_comments and any(side.is_waived for side in sides)):
                    self.synchronize()
                    raise race_error(*sides, int(addresses[index]), cause)


def _size(memory: Allocation | Array) -> int:
    return memory.size_bytes if isinstance(memory, Allocation) else memory.size


def _merge(clock: Clock, other: Clock) -> None:
    for stream, number in other.items():
        if number > clock.get(stream, 0):
            clock[stream] = number
