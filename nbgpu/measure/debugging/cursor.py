"""A place in a block's timeline, and the moves that a debugger makes from there."""

import numpy as np

from nbgpu.dtypes import Array
from nbgpu.errors import KernelFault
from nbgpu.measure.debugging import events, postmortem
from nbgpu.measure.debugging.events import FloatOrigin, Write
from nbgpu.measure.debugging.instrumentation.stops import Stop
from nbgpu.measure.debugging.instrumentation.tracer import NEVER, Watch
from nbgpu.measure.debugging.moments import Moment
from nbgpu.measure.debugging.timeline import Test, finishes, is_at
from nbgpu.measure.debugging.trace import Pass, Trace
from nbgpu.measure.debugging.values import Held
from nbgpu.simulator.state.access import Space
from nbgpu.sizes import WARP_SIZE

LEVEL_SHIFT = 16


class Cursor:
    """It follows one warp: it stops only at steps in which some of its lanes take part."""

    def __init__(self, trace: Trace) -> None:
        self.trace, self.warp, self.step = trace, 0, -1
        self.moment: Moment | None = None  # None if the block finishes no line.
        self.thread: int | None = None  # That the last move was about.
        self.remark = ""  # On the last move.
        self.fault: KernelFault | None = None  # If the cursor is there.
        self._is_unfinished = False
        self._inline_depths = np.array([len(stop.calls) for stop in trace.replay.traced.stops], np.int64)
        self.open(trace)

    @property
    def stop(self) -> Stop | None:
        return self.moment.frames[0].stop if self.moment and self.moment.frames else None

    def open(self, trace: Trace, otherwise: Pass | None = None) -> None:
        """Goes to where a trace is open."""
        if trace.timeline is not self.trace.timeline:
            self.step, self.moment = -1, None
        self.trace, start = trace, trace.start or otherwise
        self.remark, self.thread, self.fault = "", None, None
        if isinstance(start, KernelFault):
            self._go_to_fault(start)
        elif isinstance(start, Write | FloatOrigin) and (event := events.event_of(trace.replay, start)) is not None:
            self._go_to_event(event, start.action)
        elif isinstance(start, Pass):
            steps = trace.steps_of(start)
            if (thread := self._first_of(steps >= 0)) is not None:
                self.warp = thread // WARP_SIZE
                self._go(int(steps[thread]))
            else:
                self.remark = f"No thread of this block makes pass {start.visit} through line {start.stops[0].line}."
        if not self.moment:
            remark = self.remark
            self.restart()
            self.remark = remark or self.remark

    def restart(self) -> None:
        self._move(self._in_warp, 1, "This warp finishes no line.", start=-1)

    def follow(self, warp: int) -> None:
        """Stays where it is: the next step is that warp's."""
        self.warp, self.remark = warp, ""

    def advance(self, direction: int, *, into: bool = False) -> None:
        """Takes a step forward, or with a `direction` of -1 back. Unless it goes `into` calls, it skips their lines."""
        end = "This warp finishes no more lines." if direction > 0 else "This is the warp's first line."
        self._move(self._in_warp if into else self._over_calls(self.step), direction, end)

    def run_to(self, stops: list[Stop], direction: int) -> None:
        end = f"This warp does not finish line {stops[0].line} {'again' if direction > 0 else 'before this'}."
        self._move(lambda steps: self._in_warp(steps) & is_at(stops, steps), direction, end)

    def go_to_write(self, label: str, held: Held, thread: int | None, offset: int, size_bytes: int) -> None:
        """Goes back to the last write of some bytes of a variable. A shared one has no `thread`."""
        if self.moment and held is self.moment.tensor_memory:
            self.remark = "Writes to tensor memory are not followed: run back to the wait for a product, or to a store."
            return
        if held.start is None:
            self.remark = f"{label} is a constant, or is in global memory: for that, ask who wrote it."
            return
        stack = 0 if thread is None else thread * self.trace.replay.kernel.stack_sizes[1]
        watch = Watch(Space.SHARED if thread is None else Space.LOCAL, stack + held.start + offset, size_bytes)
        replay, step = self.trace.replay, NEVER if self.is_in_mid_line else self.step
        match events.last_write(replay, self.trace.block, watch, step):
            case None:
                self.remark = f"Nothing has written {label} yet."
            case block, event if block == self.trace.block:
                self._go_to_event(event, f"wrote {label}")
            case block, event:
                line = replay.target.names.line(replay.kernel.locate(int(event["pc"])).site)
                self.remark = (
                    f"Thread {replay.thread_name(int(event['thread']))} of block {block} wrote {label}, on line {line}."
                )

    def visit(self) -> int | None:
        """Returns which pass through its line this is for the warp's first active lane, if that takes no replay."""
        if not (self.stop and self.moment) or self.is_in_mid_line:
            return None
        thread = self._first_of(self.moment.is_active) if self.thread is None else self.thread
        if thread is None or (steps := self.trace.timeline.kept_before(self.step)) is None:
            return None
        return int(finishes(thread, self.stops_like(self.stop))(steps).sum())

    def current_pass(self) -> Pass | None:
        return Pass(self.stops_like(self.stop), self.visit() or 0) if self.stop else None

    def stops_like(self, stop: Stop) -> list[Stop]:
        """Returns the copies of a line."""
        return [
            item for item in self.trace.replay.traced.stops if item.source is stop.source and item.line == stop.line
        ]

    @property
    def is_in_mid_line(self) -> bool:
        return self.fault is not None and self._is_unfinished

    def _over_calls(self, step: int) -> Test:
        """Returns a test for the warp's steps that are in no deeper call than one step."""
        here = self.trace.timeline.step(step) if step >= 0 else None
        level = NEVER if here is None else self._levels(here)[0]
        return lambda steps: self._in_warp(steps) & (self._levels(steps) <= level)

    def _in_warp(self, steps: Array) -> Array:
        return steps["threads"][:, self.warp] != 0

    def _levels(self, steps: Array) -> Array:
        """A line of a call, inlined or not, has a higher level than its caller's."""
        return steps["depth"].astype(np.int64) << LEVEL_SHIFT | self._inline_depths[steps["stop"]]

    def _first_of(self, threads: Array) -> int | None:
        """Returns the lowest of some threads, counting from the chosen warp."""
        numbers = np.roll(np.arange(len(threads)), -self.warp * WARP_SIZE)
        return next(iter(numbers[threads[numbers]].tolist()), None)

    def _move(self, test: Test, direction: int, end: str, start: int | None = None) -> None:
        timeline = self.trace.timeline
        start = self.step + (direction < 0 and self.is_in_mid_line) if start is None else start
        if (found := (timeline.after if direction > 0 else timeline.before)(start, test)) is not None:
            self._go(found, test)
        else:
            self.remark = end

    def _go(self, step: int, *last_move: Test) -> None:
        moves = [*last_move, self._over_calls(step), self._in_warp]
        self.step, self.moment = step, self.trace.timeline.moment(step, moves)
        self.remark, self.thread, self.fault = "", None, None

    def _go_to_event(self, event: Array, action: str) -> None:
        """Goes to the step in which the event's thread finishes the line that it was on."""
        replay, timeline, thread = self.trace.replay, self.trace.timeline, int(event["thread"])
        start, is_late = int(event["issued"]), event["issued"] != event["step"]
        found = timeline.after(start - 1, finishes(thread, replay.stops_leading_to(int(event["pc"]))))
        if found is None:  # A fault has ended the thread.
            found = timeline.before(start, finishes(thread))
        if found is not None:
            self.warp = thread // WARP_SIZE
            self._go(found)
        self.thread, name = thread, replay.thread_name(thread)
        self.remark = f"Thread {name} {action}" + (", by a copy that starts here and lands later." if is_late else ".")

    def _go_to_fault(self, fault: KernelFault) -> None:
        if at_fault := postmortem.moment_of(self.trace.timeline, fault):
            self.thread, self.step, self.moment = at_fault.thread, at_fault.step, at_fault.moment
            self.warp, self.fault, self._is_unfinished = at_fault.thread // WARP_SIZE, fault, not at_fault.has_finished
        else:
            self.remark = f"{type(fault).__name__}: {fault}"
