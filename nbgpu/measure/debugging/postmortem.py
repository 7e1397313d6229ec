"""Finds the moment of a fault again in a replay, and the faulting thread's variables there."""

import functools
import re
from typing import Any, NamedTuple

import numpy as np

from nbgpu.dtypes import Array
from nbgpu.errors import FaultOrigin, KernelFault
from nbgpu.faults import Dim
from nbgpu.measure.debugging import events
from nbgpu.measure.debugging.instrumentation.stops import Stop
from nbgpu.measure.debugging.instrumentation.tracer import Observer
from nbgpu.measure.debugging.moments import Moment, capture, stop_at
from nbgpu.measure.debugging.replay import TracedLaunch
from nbgpu.measure.debugging.timeline import BlockHistory, finishes
from nbgpu.measure.debugging.values import Held, cells_of, decode
from nbgpu.simulator.engine.faults import HELPER_FAULT
from nbgpu.simulator.engine.machine import Machine
from nbgpu.simulator.state.records import State


class FaultMoment(NamedTuple):
    """Where a thread was at fault."""

    thread: int
    step: int  # That ends its line; or, if it never finished that line, the last that it took.
    moment: Moment
    has_finished: bool


def thread_number(timeline: BlockHistory, thread: Dim) -> int:
    return int(np.ravel_multi_index(thread, timeline.replay.target.shape.block_dim, order="F"))


def moment_of(timeline: BlockHistory, fault: KernelFault) -> FaultMoment | None:
    """Returns None if the replay does not bring the thread to that line."""
    if fault.thread is None:
        return None
    thread = thread_number(timeline, fault.thread)
    last = _LastMoment(timeline, thread)
    replay, stops = timeline.replay, _stops_on(timeline.replay, fault.line)
    replay.run(timeline.block, last)
    if last.moment and any(frame.stop in stops for frame in last.moment.frames):
        return FaultMoment(thread, last.step, last.moment, has_finished=False)
    if not fault.origin or fault.origin.ends_thread:
        return None
    # A race or an uninitialized value lets the thread go on.
    if access := _access_at_fault(timeline, fault.origin, thread, stops):
        found = timeline.after(access[0] - 1, finishes(thread, replay.stops_leading_to(access[1])))
    else:
        found = timeline.after(-1, finishes(thread, list(stops)))
    return None if found is None else FaultMoment(thread, found, timeline.moment(found), has_finished=True)


def variables_of(at_fault: FaultMoment) -> dict[str, Held]:
    """Returns those that have a value: the innermost call's first, and then what its callers add."""
    found: dict[str, Held] = {}
    for stop, variables in at_fault.moment.frames:
        is_loop = re.search(r"\bfor\b", stop.source.line_text(stop.line))
        for name, held in variables.items():
            is_stale = not (at_fault.has_finished or is_loop) and stop.variables[name].line >= stop.line
            if not (is_stale or held.is_shared) and held.is_known[at_fault.thread].any():
                found.setdefault(name, held)
    return found


def value_in(held: Held, thread: int) -> Any:
    """Returns one thread's value: a NumPy scalar, or a masked array."""
    return decode(held)[thread // cells_of(held).team]


def _stops_on(replay: TracedLaunch, line: int | None) -> set[Stop]:
    return {stop for stop in replay.traced.stops if stop.covers(line) and stop.source is replay.main_source}


def _access_at_fault(
    timeline: BlockHistory, origin: FaultOrigin, thread: int, stops: set[Stop]
) -> tuple[int, int] | None:
    """Returns the step and the pc of the thread's first access to the fault's element, from one of some lines.

    In a race, it is the first with no barrier between it and the other thread's: after that one, if any is.
    """
    replay, leading_to = timeline.replay, functools.cache(timeline.replay.stops_leading_to)
    rival, rivals_stops = (
        (thread_number(timeline, origin.rival[0]), _stops_on(replay, origin.rival[1])) if origin.rival else (-1, set())
    )
    first = before_rival = after_rival = None
    since_barrier: dict[int, tuple[int, int]] = {}  # Each of the two threads' first access.
    barrier_count = 0

    def take(accesses: Array) -> bool:
        nonlocal first, before_rival, after_rival, barrier_count
        for who, step, pc, barriers in accesses[["thread", "issued", "pc", "barriers"]].tolist():
            if barriers != barrier_count:
                since_barrier.clear()
                barrier_count = barriers
            if who == thread and stops.intersection(leading_to(pc)):
                first, after_rival = first or (step, pc), (step, pc) if rival in since_barrier else None
                if after_rival or rival < 0:
                    return True
                since_barrier.setdefault(who, (step, pc))
            elif who == rival and rivals_stops.intersection(leading_to(pc)):
                before_rival, since_barrier[who] = before_rival or since_barrier.get(thread), (step, pc)
        return False

    if watch := origin.touched and replay.arrays.watch_on(*origin.touched):
        events.events_in_block(replay, timeline.block, watch, take)
    return after_rival or before_rival or first


class _LastMoment(Observer):
    """Finds a thread where a fault has ended it, or where it waits for ever."""

    def __init__(self, timeline: BlockHistory, thread: int) -> None:
        self._replay, self._thread = timeline.replay, thread
        self.step = -1
        self.moment: Moment | None = None

    def on_steps(self, machine: Machine, slot: int, first: int, steps: Array) -> None:
        self.step = max([self.step, *(first + np.flatnonzero(finishes(self._thread)(steps))[-1:]).tolist()])

    def on_end(self, machine: Machine, slot: int) -> None:
        threads, event = machine.threads_of(np.array([slot])), machine.launch.fault
        own, positions = threads[self._thread], machine.lane_values("positions", threads)
        has_faulted = event.kind and (event.block, event.thread) == machine.rank_of(own)
        is_waiting = any(own in machine.threads_in(state) for state in State)
        if has_faulted or is_waiting:
            number, base = machine.workspace.threads[["routine", "base"]].item(own)
            pc = event.pc if has_faulted and event.kind != HELPER_FAULT else int(positions[self._thread]) >> 1
            stop = stop_at(self._replay, list(machine.kernel.routines.values())[number], pc - base)
            is_active = np.arange(len(threads)) == self._thread if has_faulted else positions == positions[self._thread]
            self.moment = capture(self._replay, machine, slot, stop, is_active)
