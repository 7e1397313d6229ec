"""A block's steps, numbered from zero. It keeps a window of them, and replays the block for any others."""

import collections
import time
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from nbgpu.dtypes import Array
from nbgpu.faults import Dim
from nbgpu.measure.debugging.instrumentation.stops import Stop
from nbgpu.measure.debugging.instrumentation.tracer import NEVER, Enough, Observer, Step
from nbgpu.measure.debugging.moments import Moment, capture
from nbgpu.measure.debugging.replay import Replay
from nbgpu.simulator.engine.machine import Machine
from nbgpu.sizes import WARP_SIZE

MOST_STEPS = 1 << 16
MOST_MOMENT_BYTES = 128 << 20
MOST_MOMENTS = 512
READ_AHEAD_SECONDS = 0.03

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


class Timeline:
    def __init__(self, replay: Replay, block: Dim) -> None:
        self.replay, self.block = replay, block
        self.length: int | None = None  # Known once a replay has reached the end.
        self._first, self._steps = 0, np.zeros(0, Step.dtype)  # The window.
        self._moments: dict[int, Moment] = {}  # The latest used last.

    def threads_in(self, steps: Array) -> Array:
        """Returns a row for each step, which says for each thread whether it took part."""
        masks = np.ascontiguousarray(steps["threads"]).view(np.uint8)
        return np.unpackbits(masks, -1, self.replay.target.threads_per_block, "little").view(bool)

    def scan(self, visit: Visitor, start: int = 0) -> None:
        """Shows the visitor the steps from `start` on, in order."""
        if self._first <= start < self._first + len(self._steps):
            if visit(start, self._steps[start - self._first :]):
                return
            start = self._first + len(self._steps)
        if self.length is None or start < self.length:
            scan = _Scan(visit, start)
            self.replay.run(self.block, scan)
            if scan.window:
                self._first, self._steps = scan.window[0][0], np.concatenate([steps for _, steps in scan.window])
            self.length = self.length if scan.was_stopped else scan.count

    def after(self, number: int, test: Test, count: int = 1) -> list[int]:
        """Returns the next wanted step after some step, if there is one, with up to `count` in all that are at hand."""
        found: list[int] = []

        def visit(first: int, steps: Array) -> bool:
            found.extend((first + np.flatnonzero(test(steps))[:count]).tolist())
            return bool(found)

        self.scan(visit, number + 1)
        return found

    def before(self, number: int, test: Test, count: int = 1) -> list[int]:
        """The same, going back."""
        found = collections.deque[int](maxlen=count)

        def visit(first: int, steps: Array) -> bool:
            found.extend((first + np.flatnonzero(test(steps[: number - first]))[-count:]).tolist())
            return first + len(steps) >= number

        for start in dict.fromkeys([self._first * (self._first < number), 0]):
            if not found and number > 0:
                self.scan(visit, start)
        return list(reversed(found))

    def near(self, number: int, test: Test, count: int) -> list[int]:
        """Returns wanted steps from the window alone: those after some step or, for a negative count, before it."""
        numbers = self._first + np.flatnonzero(test(self._steps))
        return (numbers[numbers > number][:count] if count > 0 else numbers[numbers < number][count:]).tolist()

    def kept_before(self, number: int) -> Array | None:
        """Returns all the steps before one, if the window has them."""
        return self._steps[:number] if not self._first and number <= len(self._steps) else None

    def step(self, number: int) -> Array | None:
        """Returns an array of that one step."""
        found: list[Array] = []
        self.scan(lambda _, steps: found.append(steps[:1]) is None, number)  # type: ignore[func-returns-value]
        return found[0] if found else None

    def moment(self, number: int, likely: Iterable[int] = ()) -> Moment:
        """If this takes a replay, that also keeps some moments that are `likely` to be wanted next."""
        if number not in self._moments:
            size_bytes = max((item.size_bytes for item in self._moments.values()), default=0)
            others = [item for item in likely if item not in self._moments][: MOST_MOMENT_BYTES // (4 * size_bytes + 1)]
            found: dict[int, Moment] = {}
            self.each_moment([number, *others], lambda at, moment: found.update({at: moment} if at == number else {}))
            self._keep(number, found[number])
        self._keep(number, self._moments[number])
        return self._moments[number]

    def each_moment(self, numbers: Iterable[int], take: Callable[[int, Moment], None]) -> None:
        missing = sorted(set(numbers) - self._moments.keys())
        for number in self._moments.keys() & numbers:
            take(number, self._moments[number])

        def keep(number: int, moment: Moment) -> None:
            self._keep(number, moment)
            take(number, moment)

        if missing:
            self.replay.run(self.block, _Capture(self, missing, keep))

    def _keep(self, number: int, moment: Moment) -> None:
        moments = self._moments
        moments.pop(number, None)
        moments[number] = moment
        while len(moments) > MOST_MOMENTS or sum(item.size_bytes for item in moments.values()) > MOST_MOMENT_BYTES:
            if (oldest := next(iter(moments))) == number:
                return
            del moments[oldest]


class _Scan(Observer):
    def __init__(self, visit: Visitor, start: int) -> None:
        self._visit, self._start = visit, start
        self._satisfied: tuple[int, float] | None = None  # At which step, and when.
        self.window, self.count, self.was_stopped = collections.deque[tuple[int, Array]](), 0, False

    def on_steps(self, machine: Machine, slot: int, first: int, steps: Array) -> None:
        self.window.append((first, steps))
        self.count = first + len(steps)
        while self.count - self.window[0][0] > MOST_STEPS:
            self.window.popleft()
        if not self._satisfied and self._start < self.count:
            start = max(self._start, first)
            if self._visit(start, steps[start - first :]):
                self._satisfied = start, time.monotonic()
        if self._satisfied:
            start, since = self._satisfied
            if self.count - start > MOST_STEPS // 2 or time.monotonic() - since > READ_AHEAD_SECONDS:
                self.was_stopped = True
                raise Enough


class _Capture(Observer):
    def __init__(self, timeline: Timeline, numbers: list[int], take: Callable[[int, Moment], None]) -> None:
        self._timeline, self._numbers, self._take = timeline, collections.deque(numbers), take
        self.pause_step = numbers[0]

    def on_steps(self, machine: Machine, slot: int, first: int, steps: Array) -> None:
        replay = self._timeline.replay
        while self._numbers and self._numbers[0] < first + len(steps):
            step = steps[(number := self._numbers.popleft()) - first]
            stop, is_active = replay.traced.stops[step["stop"]], self._timeline.threads_in(step)
            self._take(number, capture(replay, machine, slot, stop, is_active))
        self.pause_step = self._numbers[0] if self._numbers else NEVER
        if not self._numbers:
            raise Enough
