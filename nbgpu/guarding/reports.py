"""Remembers a device's recent guarded launches, so that a fault can be explained after its launch has returned."""

import itertools
import linecache
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from types import CodeType, FrameType
from typing import NamedTuple

from nbgpu.errors import Error, KernelFault, KernelWarning, Quote, users_depth, warn
from nbgpu.faults import Extent
from nbgpu.guarding.log import REMEMBERED_LAUNCHES, LaunchLog, LoggedLaunch
from nbgpu.guarding.notes import LaunchMemory, fault_in
from nbgpu.ptx.guards.layout import SERIAL_SHIFT, Note

MOST_COPIES = 1 << SERIAL_SHIFT - 1
MOST_MENTIONED = 3
# Each raises the faults of one device's launches that did not wait. It takes how many seconds to give them to finish.
LATE_FAULT_CHECKS: list[Callable[[float], None]] = []


def raise_late_faults(patience_seconds: float = 1.0) -> None:
    """For the end of a cell: raises a fault that no call has raised."""
    for check in LATE_FAULT_CHECKS:
        check(patience_seconds)


class Pending(NamedTuple):
    """A launch's error that has been read from its note, but not yet raised."""

    number: int
    error: Error
    description: str
    launch: LoggedLaunch | None


class Reports:
    """One device's logs, and the errors that have been read but not yet raised."""

    def __init__(self, extent_around: Callable[[int], Extent]) -> None:
        self._extent_around = extent_around
        self._logs: weakref.WeakValueDictionary[int, LaunchLog] = weakref.WeakValueDictionary()
        self._indices = itertools.cycle(range(MOST_COPIES))
        self.numbers = itertools.count(1 << SERIAL_SHIFT, 1 << SERIAL_SHIFT)
        self.pending: list[Pending] = []
        self.failures = 0  # Counts the launches that have faulted or been stopped.

    def register(self, log: LaunchLog) -> int:
        """Returns what the copy adds to each of `numbers`."""
        self._logs[index := next(self._indices)] = log
        return index << 1

    def read(self, notes: Sequence[Sequence[int]], warns_of_stops: bool = True) -> None:
        for note in notes:
            self.failures += bool(note[Note.LAUNCH] or note[Note.STOPPED])
            for number in filter(None, (note[Note.LAUNCH], note[Note.LATER])):
                self.pending.append(self._explain(number, note if number == note[Note.LAUNCH] else None))
        self.pending.sort(key=lambda item: item.number)
        stopped = [note[Note.STOPPED] for note in notes if note[Note.STOPPED] not in (0, note[Note.LAUNCH])]
        if stopped and warns_of_stops:
            kernel, launch = self._describe(min(stopped))
            message = f"an interrupt stopped {kernel}, so what it was to write is incomplete\n  {launch}"
            warn(KernelWarning(message))

    def raise_pending(self, has_waited: bool) -> None:
        """Raises the earliest error, and mentions the rest. A call that `has_waited` may be the one that launched."""
        # Another thread that is inside one of our calls is about to raise its own.
        busy = {thread for thread, frame in sys._current_frames().items() if _is_inside_package(frame)}
        busy.discard(threading.get_ident())
        due = [item for item in self.pending if not (item.launch and item.launch.thread in busy)]
        self.pending = [item for item in self.pending if item not in due]
        if not due:
            return
        first, *later = due
        lines, frame = [str(first.error)], sys._getframe(users_depth())
        if first.number & 1 or not (has_waited and first.launch and first.launch[-2:] == (frame.f_code, frame.f_lasti)):
            lines += ["The fault is raised late, since its launch did not wait.", first.description]
            if isinstance(first.error, KernelFault):
                self._keep_launch(first.error, first.number)
        lines += [f"A later launch faulted too: {str(item.error).splitlines()[0]}" for item in later[:MOST_MENTIONED]]
        lines += [f"So did at least {len(later) - MOST_MENTIONED} more."] * (len(later) > MOST_MENTIONED)
        first.error.args = ("\n  ".join(lines),)
        raise first.error

    def _keep_launch(self, fault: KernelFault, number: int) -> None:
        """The call that raises it has other arguments than the launch had."""
        fault.origin, log = None, self._logs.get((number >> 1) % MOST_COPIES)
        if log and (launch := log.find(number)) and fault.thread:
            shape, arguments, sizes = log.layout.read(launch.record)
            log.names_for(arguments).keep_launch(fault, shape, sizes)

    def _find(self, number: int) -> tuple[LaunchLog, LoggedLaunch | None]:
        log = self._logs[(number >> 1) % MOST_COPIES]
        return log, log.find(number)

    def _explain(self, number: int, note: Sequence[int] | None) -> Pending:
        (log, launch), (kernel, description) = self._find(number), self._describe(number)
        if not (note and note[Note.SITE]):
            return Pending(number, KernelFault(f"{kernel} faulted"), description, launch)
        shape, arguments, sizes = log.layout.read((launch or log.latest()).record)
        fault = fault_in(note, log.sites, LaunchMemory(shape, arguments, sizes, log.variables, self._extent_around))
        return Pending(number, log.names_for(arguments).error(fault), description, launch)

    def _describe(self, number: int) -> tuple[str, str]:
        """Returns the kernel's name, and a sentence about the launch."""
        log, launch = self._find(number)
        kernel = log.names_for(b"").kernel
        if not launch:
            return kernel, f"It was over {REMEMBERED_LAUNCHES} launches ago: the sizes here are a later one's."
        shape = log.layout.read(launch.record)[0]
        call = PythonCaller(launch.code, launch.instruction).describe()
        how = "captured in a graph" if number & 1 else "made"
        return kernel, (
            f"It was checked launch {launch.ordinal} of {kernel}, with grid_dim={shape.grid_dim} and "
            f"block_dim={shape.block_dim}, {how} at {call}" + "." * (":" not in call)
        )


class PythonCaller(NamedTuple):
    """The user's call that queued some work. Its line is looked up only for a report."""

    code: CodeType
    instruction: int
    line: None = None  # An error's line is a kernel's.

    @staticmethod
    def find() -> "PythonCaller":
        frame = sys._getframe(users_depth())
        return PythonCaller(frame.f_code, frame.f_lasti)

    def describe(self) -> str:
        line = next((line for start, end, line in self.code.co_lines() if start <= self.instruction < end), 0)
        text = linecache.getline(self.code.co_filename, line or 0).strip()
        path = Path(self.code.co_filename)
        place = "" if path.parent.name.startswith("ipykernel") or path.name[0] == "<" else f" of {path.name}"
        return f"line {line}{place}" + (f":   {text}" if text else "")

    def quotes(self, lead: str) -> list[Quote]:
        return [Quote(lead + self.describe(), "", "", 0)]


def _is_inside_package(frame: FrameType | None) -> bool:
    while frame and not frame.f_globals.get("__name__", "").startswith("nbgpu."):
        frame = frame.f_back
    return frame is not None
