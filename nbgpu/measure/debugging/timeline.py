"""A block's steps, numbered from zero. It keeps a window of them, and replays the block for any others.

A replay takes as long as the block does to get there: half a second, deep in a loop of a million passes. So each one
keeps the moments of many steps around the wanted one, and before those run out, a thread fetches more.
"""

import collections
import concurrent.futures
import copy
import itertools
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from nbgpu.dtypes import Array
from nbgpu.faults import Dim
from nbgpu.host import ThreadPool
from nbgpu.measure.debugging.instrumentation.stops import Stop
from nbgpu.measure.debugging.instrumentation.tracer import NEVER, Enough, LineStep, Observer
from nbgpu.measure.debugging.moments import Moment, capture
from nbgpu.measure.debugging.replay import TracedLaunch, if_quick
from nbgpu.recent import keep_latest
from nbgpu.simulator.engine.machine import Machine
from nbgpu.sizes import WARP_SIZE

MOST_STEPS = 1 << 16
MOST_MOMENT_BYTES = 192 << 20
MOST_MOMENTS = 4096
FEWEST_NEIGHBOURS = 24  # On each side of a step.
SECONDS_PER_MOVE = 0.003  # Drawing the widget takes longer.
QUICK_SECONDS = 0.03  # A replay that takes no longer is not worth a thread, and any may read ahead for so long.

Visitor = Callable[[int, Array], bool]  # Takes some steps, with the number of the first. True means that it has enough.
Test = Callable[[Array], Array]  # Says of each of some steps whether it is wanted.


def finishes(thread: int, stops: Sequence[Stop] | None = None) -> Test:
    """Returns a test for the steps in which a thread finishes one of some lines, or any."""

    def test(steps: Array) -> Array:
        takes_part = steps["threads"][:, thread // WARP_SIZE] >> thread % WARP_SIZE & 1 != 0
        return takes_part if stops is None else takes_part & is_at(stops, steps)

    return test


def is_at(stops: Sequence[Stop], steps: Array) -> Array:
    return np.isin(steps["stop"], [stop.number for stop in stops])


class _Prefetch(NamedTuple):
    """A copy of a timeline, on which a thread is working."""

    timeline: "BlockHistory"
    numbers: set[int]  # Some of the moments that it will have.
    work: concurrent.futures.Future[None]


class BlockHistory:
    """Owns the window, and the moments that were last wanted."""

    def __init__(self, replay: TracedLaunch, block: Dim) -> None:
        self.replay, self.block = replay, block
        self.length: int | None = None  # Known once a replay has reached the end.
        self._first, self._steps = 0, np.zeros(0, LineStep.dtype)  # The window.
        self._moments: dict[int, Moment] = {}  # The latest used last.
        self._largest_bytes = 1  # Of any moment so far.
        self._last_replay = 1, 0.0  # How many steps it ran before those that were wanted, and in how many seconds.
        self._prefetch: _Prefetch | None = None
        self._is_cancelled = threading.Event()

    def threads_in(self, steps: Array) -> Array:
        """Returns a row for each step, which says for each thread whether it took part."""
        masks = np.ascontiguousarray(steps["threads"]).view(np.uint8)
        return np.unpackbits(masks, -1, self.replay.target.threads_per_block, "little").view(bool)

    def scan(self, visit: Visitor, start: int = 0) -> None:
        """Shows the visitor the steps from `start` on, in order."""
        self._collect(waits=start == self._first + len(self._steps))
        if self._first <= start < self._first + len(self._steps):
            if visit(start, self._steps[start - self._first :]):
                return
            start = self._first + len(self._steps)
        if self.length is None or start < self.length:
            self._run(scan := _Scan(visit, start))
            if scan.window:
                self._first, self._steps = scan.window[0][0], np.concatenate([steps for _, steps in scan.window])
            self.length = self.length if scan.was_stopped else scan.count

    def after(self, number: int, test: Test) -> int | None:
        """Returns the next wanted step after some step."""
        found: list[int] = []

        def visit(first: int, steps: Array) -> bool:
            found.extend((first + np.flatnonzero(test(steps))[:1]).tolist())
            return bool(found)

        self.scan(visit, number + 1)
        return found[0] if found else None

    def before(self, number: int, test: Test) -> int | None:
        """The same, going back."""
        found: list[int] = []

        def visit(first: int, steps: Array) -> bool:
            found[:] = (first + np.flatnonzero(test(steps[: number - first]))[-1:]).tolist() or found
            return first + len(steps) >= number

        for start in dict.fromkeys([self._first * (self._first < number), 0]):
            if not found and number > 0:
                self.scan(visit, start)
        return found[0] if found else None

    def kept_before(self, number: int) -> Array | None:
        """Returns all the steps before one, if the window has them."""
        return self._steps[:number] if not self._first and number <= len(self._steps) else None

    def step(self, number: int) -> Array | None:
        """Returns an array of that one step."""
        found: list[Array] = []
        self.scan(lambda _, steps: found.append(steps[:1]) is None, number)  # type: ignore[func-returns-value]
        return found[0] if found else None

    def moment(self, number: int, moves: Sequence[Test] = ()) -> Moment:
        """`moves` are the tests by which the next steps are likely to be chosen. Their moments are made ready."""
        self._collect(waits=number not in self._moments and bool(self._prefetch and number in self._prefetch.numbers))
        around = self._around(number, moves)
        if number not in self._moments:
            found: dict[int, Moment] = {}
            self.each_moment([number, *around], lambda at, moment: found.update({at: moment} if at == number else {}))
            self._keep(number, found[number])  # If moments are larger than was known, it has been dropped again.
        for kept in (item for item in (*reversed(around), number) if item in self._moments):
            self._moments[kept] = self._moments.pop(kept)
        if moves and not self._prefetch and self._seconds_to(number) > QUICK_SECONDS:
            self._prefetch_if_short(number, moves, around)
        return self._moments[number]

    def each_moment(self, numbers: Iterable[int], take: Callable[[int, Moment], None]) -> None:
        numbers = set(numbers)
        missing = sorted(numbers - self._moments.keys())
        for number in self._moments.keys() & numbers:
            take(number, self._moments[number])

        def keep(number: int, moment: Moment) -> None:
            self._keep(number, moment)
            take(number, moment)

        if missing:
            self._run(_Capture(self, missing, keep))

    def _run(self, observer: "_Timed") -> None:
        if prefetch := self._prefetch:  # One replay runs at a time.
            prefetch.timeline._is_cancelled.set()
            self._prefetch = None
        observer.is_cancelled = self._is_cancelled
        self.replay.run(self.block, observer)
        self._last_replay = observer.arrival or self._last_replay

    def _seconds_to(self, number: int) -> float:
        steps, seconds = self._last_replay
        return seconds * min((number + 1) / steps, 1)

    def _around(self, number: int, moves: Sequence[Test]) -> list[int]:
        """Returns steps of the window, the fewest moves away first. Half of them last as long as a replay does."""
        reach = FEWEST_NEIGHBOURS + int(2 * self._seconds_to(number) / SECONDS_PER_MOVE)
        ways = []
        for numbers in (self._first + np.flatnonzero(test(self._steps)) for test in moves):
            ways += [numbers[numbers > number][:reach].tolist(), numbers[numbers < number][: -reach - 1 : -1].tolist()]
        nearest = dict.fromkeys(item for items in itertools.zip_longest(*ways) for item in items if item is not None)
        return list(nearest)[: self._capacity // 3]

    def _prefetch_if_short(self, number: int, moves: Sequence[Test], around: list[int]) -> None:
        end = self._first + len(self._steps)
        is_near_end = self.length != end and end - number <= 2 * len(around)
        if not is_near_end and self._moments.keys() >= set(around[: len(around) // 2 + 1]):
            return
        clone = copy.copy(self)
        clone._moments, clone._is_cancelled = dict(self._moments), threading.Event()

        def work() -> None:
            with if_quick(NEVER):  # Under a limit, a launch shows no progress.
                if is_near_end:
                    clone.step(end)
                clone.each_moment(clone._around(number, moves), lambda *_: None)

        self._prefetch = _Prefetch(clone, set(around), ThreadPool(1, "debugger").submit(work))

    def _collect(self, waits: bool) -> None:
        """Takes over what the thread has fetched, if it has ended or this `waits`."""
        if (prefetch := self._prefetch) and (waits or prefetch.work.done()):
            clone, self._prefetch = prefetch.timeline, None
            if not prefetch.work.exception():  # The replay that a move needs would then raise it again.
                self._first, self._steps, self.length = clone._first, clone._steps, clone.length
                for number in clone._moments.keys() - self._moments.keys():
                    self._keep(number, clone._moments[number])

    @property
    def _capacity(self) -> int:
        return max(min(MOST_MOMENTS, MOST_MOMENT_BYTES // self._largest_bytes), 1)

    def _keep(self, number: int, moment: Moment) -> None:
        self._largest_bytes = max(self._largest_bytes, moment.size_bytes)
        keep_latest(self._moments, number, moment, self._capacity)


class _Timed(Observer):
    """Notes how long its replay takes to reach the wanted steps."""

    is_cancelled: threading.Event
    arrival: tuple[int, float] | None = None  # After how many steps, and seconds.

    def on_start(self) -> None:
        self._start_time = time.monotonic()

    @property
    def _seconds(self) -> float:
        return time.monotonic() - self._start_time


class _Scan(_Timed):
    def __init__(self, visit: Visitor, start: int) -> None:
        self._visit, self._start = visit, start
        self.window, self.count, self.was_stopped = collections.deque[tuple[int, Array]](), 0, False

    def on_steps(self, machine: Machine, slot: int, first: int, steps: Array) -> None:
        self.window.append((first, steps))
        self.count = first + len(steps)
        while self.count - self.window[0][0] > MOST_STEPS:
            self.window.popleft()
        if not self.arrival and self._start < self.count:
            start = max(self._start, first)
            if self._visit(start, steps[start - first :]):
                self.arrival = start + 1, self._seconds
        if self.is_cancelled.is_set() or (self.arrival and self._has_read_ahead(*self.arrival)):
            self.was_stopped = True
            raise Enough

    def _has_read_ahead(self, steps: int, seconds: float) -> bool:
        return self.count - steps >= MOST_STEPS // 2 or self._seconds - seconds > max(QUICK_SECONDS, seconds / 4)


class _Capture(_Timed):
    def __init__(self, timeline: BlockHistory, numbers: list[int], take: Callable[[int, Moment], None]) -> None:
        self._timeline, self._numbers, self._take = timeline, collections.deque(numbers), take
        self.pause_step = numbers[0]

    def on_steps(self, machine: Machine, slot: int, first: int, steps: Array) -> None:
        replay = self._timeline.replay
        while self._numbers and self._numbers[0] < first + len(steps):
            step = steps[(number := self._numbers.popleft()) - first]
            self.arrival = self.arrival or (number + 1, self._seconds)
            stop, is_active = replay.traced.stops[step["stop"]], self._timeline.threads_in(step)
            self._take(number, capture(replay, machine, slot, stop, is_active))
        self.pause_step = self._numbers[0] if self._numbers else NEVER
        if not self._numbers or self.is_cancelled.is_set():
            raise Enough
