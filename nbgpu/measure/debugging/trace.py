"""What `debug` returns."""

import copy
import functools
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from nbgpu.dtypes import Array
from nbgpu.errors import ArgumentError, KernelFault, entry_point
from nbgpu.faults import Dim
from nbgpu.measure.debugging import events, lines, postmortem
from nbgpu.measure.debugging.arrays import Element, shared_element
from nbgpu.measure.debugging.events import FloatOrigin, Write, Writes
from nbgpu.measure.debugging.instrumentation.stops import Stop
from nbgpu.measure.debugging.instrumentation.tracer import Special
from nbgpu.measure.debugging.moments import POINTED, Moment
from nbgpu.measure.debugging.replay import TracedLaunch
from nbgpu.measure.debugging.timeline import BlockHistory, is_at
from nbgpu.measure.debugging.values import Held, Masked, decode

STEPS_AT_ONCE = 1024


class Pass(NamedTuple):
    stops: list[Stop]
    visit: int


class Trace:
    """One launch on the simulator, open at one block. In a notebook it shows as a debugger."""

    def __init__(self, replay: TracedLaunch, block: Dim) -> None:
        self.replay, self.timeline = replay, BlockHistory(replay, block)
        self._first = functools.cache(functools.partial(events.first_special, replay))
        self.start: Pass | Write | FloatOrigin | KernelFault | None = None  # Where its display opens.

    @property
    def block(self) -> Dim:
        return self.timeline.block

    @property
    def name(self) -> str:
        return self.replay.target.entry.name

    @property
    @entry_point
    def fault(self) -> KernelFault | None:
        """What `kernel.simulate` would raise."""
        if (fault := self.replay.fault()) and not fault.reopen:
            fault.reopen = self.at
        return fault

    @property
    @entry_point
    def first_nan(self) -> FloatOrigin | None:
        """Where a NaN was first made from operands that had none, in any block."""
        return self._first(Special.NAN)

    @property
    @entry_point
    def first_infinity(self) -> FloatOrigin | None:
        """Where an infinity was first made from finite operands, in any block."""
        return self._first(Special.INFINITY)

    @entry_point
    def value(self, name: str, line: int | str, visit: int = 0) -> Masked:
        """Returns a variable just after each thread's `visit`-th pass through a line. -1 is its last pass.

        There is an element for each thread, masked if the thread made no such pass or the variable has no value. A
        shared array comes in its own shape, and a fragment as a matrix for each warp. `name` may go on to a member, as
        in `point.x`, or through a pointer into shared memory, as in `tile[]`. `line` is a number, or some of its text.
        """
        stops, (stem, *members) = self.stops_on(line), str(name).strip().replace("->", ".").split(".")
        if functions := {stop.function for stop in stops if stem in stop.variables}:  # A line may hold a lambda too.
            stops = [stop for stop in stops if stop.function in functions]
        steps = self.steps_of(Pass(stops, _whole(visit)))
        found: list[tuple[int, Held]] = []

        def take(number: int, moment: Moment) -> None:
            if not (held := (members and moment.find(stem + POINTED)) or moment.find(stem)):
                raise lines.no_such_variable(self.name, stem, moment.frames[0].stop, moment.names, self._stops)
            found.append((number, held))
            found[:] = [self._merged(found, steps, stem)]

        self.timeline.each_moment(np.unique(steps[steps >= 0]).tolist(), take)
        return decode(found[0][1] if found else self._unknown(stem, stops[0]), members, stem)

    @entry_point
    def visits(self, line: int | str) -> Array:
        """Returns how many passes each thread makes through a line."""
        return self._count_passes(self.stops_on(line))

    @entry_point
    def writes(self, name: str, index: Any = 0) -> Writes:
        """Returns who wrote an element of an argument or a `__device__` variable, in any block, oldest first.

        A shared array is this block's. `index` is a tuple, or one number that counts through all the elements.
        """
        arrays, name = self.replay.arrays, str(name).replace(POINTED, "").replace("->", ".")
        if not (element := arrays.element(name, index) or self._pointed_element(name, index)):
            raise arrays.no_such_array(name)
        return events.find_writes(self.replay, self.block, element)

    @entry_point
    def at(self, place: Any = None, visit: int = 0, *, block: Any = None) -> "Trace":
        """Returns the same trace, open at a line, a write, the first NaN or infinity, or the fault; or at a `block`."""
        moved = copy.copy(self)
        if isinstance(place, Write | FloatOrigin | KernelFault):
            moved.start, block = place, place.block
        else:
            moved.start = None if place is None else Pass(self.stops_on(place), _whole(visit))
        if block is not None and (index := self.replay.target.block_index(block)) != self.block:
            moved.timeline = BlockHistory(self.replay, index)
        return moved

    def __repr__(self) -> str:
        return f"<trace of {self.name}, block {self.block}>"

    # The rest is for nbgpu's own tools.

    def locals_at(self, fault: KernelFault) -> dict[str, Any]:
        at_fault = postmortem.moment_of(self.timeline, fault)
        variables = postmortem.variables_of(at_fault) if at_fault else {}
        return {name: postmortem.value_in(held, at_fault.thread) for name, held in variables.items() if at_fault}

    def stops_on(self, line: object) -> list[Stop]:
        return lines.stops_on(self.name, self._stops, self.replay.main_source, line)

    def steps_of(self, wanted: Pass) -> Array:
        """Returns the step in which each thread finishes that pass, or -1."""
        stops, visit = wanted
        count = self.replay.target.threads_per_block
        left = np.full(count, visit) + (self._count_passes(stops) if visit < 0 else 0)  # Passes to go before it.
        found = np.full(count, -1)

        def visit_passes(numbers: Array, threads: Array) -> bool:
            nonlocal left
            if (is_due := (left >= 0) & (left < (counts := threads.sum(axis=0)))).any():
                found[is_due] = numbers[np.argmax(threads[:, is_due].cumsum(axis=0) > left[is_due], axis=0)]
            left = left - counts
            return bool((left < 0).all())

        self._scan_passes(stops, visit_passes)
        return found

    @property
    def _stops(self) -> list[Stop]:
        return self.replay.traced.stops

    def _pointed_element(self, name: str, index: Any) -> Element | None:
        """Takes a pointer or a reference into shared memory as the first line that has it leaves it."""
        stem = name.partition(".")[0]
        stops = [stop for stop in self._stops if stem in stop.variables]
        if stops and (found := self.timeline.after(-1, functools.partial(is_at, stops))) is not None:
            moment = self.timeline.moment(found)
            if (held := moment.find(stem + POINTED) or moment.find(stem)) and held.is_shared and held.start is not None:
                return shared_element(name, index, held.type, held.start)
        return None

    def _count_passes(self, stops: list[Stop]) -> Array:
        counts = np.zeros(self.replay.target.threads_per_block, np.int64)
        self._scan_passes(stops, lambda _, threads: np.add(counts, threads.sum(axis=0), out=counts) is None)
        return counts

    def _scan_passes(self, stops: list[Stop], visit: Callable[[Array, Array], bool]) -> None:
        def visit_steps(first: int, steps: Array) -> bool:
            places = np.flatnonzero(is_at(stops, steps))
            parts = (places[start : start + STEPS_AT_ONCE] for start in range(0, len(places), STEPS_AT_ONCE))
            return any(visit(first + part, self.timeline.threads_in(steps[part])) for part in parts)

        self.timeline.scan(visit_steps)

    def _merged(self, found: list[tuple[int, Held]], steps: Array, name: str) -> tuple[int, Held]:
        """Takes the newest of one or two values into the other. A shared one is as the last thread left it."""
        (_, old), (number, new) = found[0], found[-1]
        if new.is_shared and old.is_shared:
            return max(found, key=lambda item: item[0])
        if (old.type.name, old.data.shape) != (new.type.name, new.data.shape):
            raise ArgumentError(f"`{name}` is of more than one type in that pass: {old.type.name} and {new.type.name}")
        own = (steps == number)[:, None]
        is_known = np.where(own, new.is_known, old.is_known & (len(found) > 1))
        return number, Held(new.type, np.where(own, new.data, old.data), is_known)

    def _unknown(self, name: str, stop: Stop) -> Held:
        """Returns a variable of a pass that no thread makes."""
        arrays, shape = self.replay.arrays, (self.replay.target.threads_per_block,)
        locations = {key: location for call in reversed(stop.calls) for key, location in call.variables.items()}
        if name in locations:
            kind = locations[name].type
        elif shared := arrays.shared_named(name):
            kind, shape = arrays.type_of(shared), ()  # type: ignore[assignment]
        else:
            known = [*locations, *dict.fromkeys(item.name for item in arrays.shared)]
            raise lines.no_such_variable(self.name, name, stop, known, self._stops)
        data = np.zeros((*shape, kind.size_bytes), np.uint8)
        return Held(kind, data, data != 0)


def _whole(visit: object) -> int:
    if not isinstance(visit, numbers.Integral):
        raise ArgumentError(f"visit must be a whole number, but got {visit!r}")
    return int(visit)
