"""Collects the faults and the output of a GPU's kernels, and ends their loops after an interrupt."""

import atexit
import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable

import numpy as np
from cuda.bindings import driver as api

from nbgpu.backend import DEFAULT_STREAM, Stream
from nbgpu.cuda import interrupts
from nbgpu.cuda.gpu import LEGACY_STREAM, NOT_READY, Gpu
from nbgpu.cuda.lookups import Lookups
from nbgpu.cuda.memory import Allocator, GpuMemory
from nbgpu.dtypes import Array
from nbgpu.errors import DeviceError, KernelFault, KernelWarning, warn
from nbgpu.guarding.library import KNOWN, OUTPUT, OUTPUT_BYTES, QUESTIONS
from nbgpu.guarding.output import text_of
from nbgpu.guarding.reports import LATE_FAULT_CHECKS, Reports
from nbgpu.ptx.guards.layout import HOST, NOTE_COUNT, NOTE_WORDS, NOTES, SERIAL_SHIFT, Host, Note
from nbgpu.ptx.program import Program

OUTPUT_HEADER_BYTES, LOCK_BYTES = 24, 16  # What comes first in `Output` and in `Questions`.
KERNELS, OURS = 0, 1  # The halves of the word of attention.
SECONDS_BEFORE_STOPPING = 0.5  # After an interrupt outside a wait of ours, kernels that are about to end may do so.
SECONDS_TO_STOP = 1.5
SECONDS_AT_EXIT = 10.0
NO_LOCK = contextlib.nullcontext()


class Monitor:
    """Owns the variables that rewritten programs share. `attention` is set while they hold something to report."""

    def __init__(self, gpu: Gpu, allocator: Allocator) -> None:
        self._gpu, self._allocator = gpu, allocator
        self._words = allocator.allocate_host(8 * len(Host)).view(np.uint64)
        self._words[:] = 0
        self.attention = self._words.data
        self._halves = self._words[Host.ATTENTION :].view(np.uint32)
        self.lookups = Lookups(gpu, allocator, self._words)
        self.reports = Reports(self.lookups.extent_around)
        self._idle_number = next(self.reports.numbers)  # No launch before it is still running.
        self.printing_captures = 0  # How many launches that print have gone into graphs.
        self.has_graphs = False  # With guarded launches in them.
        self._variables = {HOST: GpuMemory(self._words.ctypes.data, self._words.nbytes)}
        self._lock = threading.RLock()
        self._interrupt_count, self._process = 0, os.getpid()
        gpu.on_interrupt, gpu.has_fault_or_output = self.stop, lambda: bool(self.attention[0])
        interrupts.listen(self._stop_soon)
        LATE_FAULT_CHECKS.append(self._raise_late_faults)
        atexit.register(self._report_at_exit)

    def variables_of(self, program: Program) -> dict[str, GpuMemory]:
        """Returns those of ours that it declares. Each is allocated when it is first wanted."""
        names = program.variables.keys() & {HOST, NOTES, KNOWN, QUESTIONS, OUTPUT}
        with self._lock:
            for name in names - self._variables.keys():
                self._variables[name] = self._allocator.allocate_for_ever(program.variables[name].size_bytes)
                if name == KNOWN:
                    self.lookups.start(self._variables[name])
        return {name: self._variables[name] for name in names}

    def output_lock(self, prints: bool) -> contextlib.AbstractContextManager[object]:
        """A launch that prints runs inside this, so that no other thread reads the output while it is being written."""
        return self._lock if prints else NO_LOCK

    def report(self, stream: Stream = DEFAULT_STREAM, has_waited: bool = True) -> None:
        """Prints what kernels have printed, and raises their faults. It does nothing during a graph's capture."""
        gpu = self._gpu
        with gpu.current():
            if gpu.is_capturing(stream) or gpu.may_be_capturing():
                return
            with self._lock:
                try:
                    self._collect(warns_of_stops=True)
                    self.reports.raise_pending(has_waited)
                finally:
                    self._halves[OURS] = bool(self.reports.pending)

    def stop(self, is_idle: Callable[[], bool]) -> None:
        """Ends the loops of every guarded launch so far."""
        self._interrupt_count += 1
        self._words[Host.STOP] = self._words[Host.STOP_IN_GRAPHS] = next(self.reports.numbers)
        try:
            has_ended = _within(SECONDS_TO_STOP, is_idle)
        finally:  # A graph's launches keep their numbers, and must be able to run again.
            self._words[Host.STOP_IN_GRAPHS] = 0
        if has_ended and self.attention[0] and not self._gpu.may_be_capturing():
            with self._lock:
                self._collect(warns_of_stops=False)
                self._halves[OURS] = bool(self.reports.pending)

    def note_replay(self) -> None:
        """An earlier interrupt must not stop a graph that is replayed after it."""
        self._interrupt_count += 1
        self._words[Host.STOP_IN_GRAPHS] = 0
        self.lookups.refresh()

    def _collect(self, warns_of_stops: bool) -> None:
        """Attention stays set meanwhile, so that no other thread takes its own launch for clean."""
        if not self._halves[KERNELS]:
            return
        self._halves[OURS] = 1
        notes = self._settled_notes()
        rows = np.flatnonzero(notes[:, Note.LAUNCH] | notes[:, Note.STOPPED] | notes[:, Note.ALERT])
        for row in rows.tolist():
            self._gpu.clear(self._variables[NOTES].address + row * notes.strides[0], notes.strides[0])
        if rows.size and (questions := self._variables.get(QUESTIONS)):  # A graph must not get the same answers again.
            self._gpu.clear(questions.address + LOCK_BYTES, questions.size_bytes - LOCK_BYTES)
        try:
            self.reports.read(notes[rows].tolist(), warns_of_stops)
        finally:  # A warning may have been made an error.
            if output := self._variables.get(OUTPUT):
                self._print(output)

    def _settled_notes(self) -> Array:
        """Reads until nothing changes, since another thread may have launched just now."""
        try:
            notes, earlier = self._wait_and_read(), np.zeros(0)
            while notes[:, : Note.WATCHED].any() and not np.array_equal(notes, earlier):
                notes, earlier = self._wait_and_read(), notes
        except KeyboardInterrupt:
            self._halves[KERNELS] = 1
            raise
        return notes

    def _wait_and_read(self) -> Array:
        self._gpu.wait_for_all()
        self._halves[KERNELS] = 0
        if not (memory := self._variables.get(NOTES)):
            return np.zeros((0, NOTE_WORDS), np.uint64)
        return self._gpu.read(memory.address, memory.size_bytes).view(np.uint64).reshape(NOTE_COUNT, NOTE_WORDS)

    def _print(self, output: GpuMemory) -> None:
        used_bytes, kept_bytes, dropped = self._gpu.read(output.address, OUTPUT_HEADER_BYTES).view(np.uint64).tolist()
        if not used_bytes:
            return
        records = self._gpu.read(output.address + OUTPUT_HEADER_BYTES, kept_bytes if dropped else used_bytes)
        self._gpu.clear(output.address, OUTPUT_HEADER_BYTES)
        print(text_of(records.tobytes()), end="", flush=True)
        if dropped:
            message = (
                f"the last {dropped:,} calls of printf were dropped: a launch has {OUTPUT_BYTES >> 20} MiB for them"
            )
            warn(KernelWarning(f"{message}\n  Print from fewer threads."))

    def _stop_soon(self) -> None:
        count, number = self._interrupt_count, next(self.reports.numbers)
        time.sleep(SECONDS_BEFORE_STOPPING)
        self._words[Host.STOP] = max(number, int(self._words[Host.STOP]))
        if self.has_graphs and count == self._interrupt_count:
            self._words[Host.STOP_IN_GRAPHS] = number
            time.sleep(SECONDS_TO_STOP / 2)
            self._words[Host.STOP_IN_GRAPHS] = 0

    def _raise_late_faults(self, patience_seconds: float, is_final: bool = False) -> None:
        """A launch that is still running after that long is left for a later call to report."""
        number = next(self.reports.numbers)
        has_launched = number - self._idle_number > 1 << SERIAL_SHIFT
        if not (has_launched or self.has_graphs or self.attention[0]) or os.getpid() != self._process:
            self._idle_number = number
            return
        with self._gpu.current():
            if self._gpu.may_be_capturing():
                return
            if _within(patience_seconds, lambda: api.cuStreamQuery(LEGACY_STREAM)[0] != NOT_READY):
                self._idle_number = number
                if is_final:  # Other libraries' streams can be waited for only all at once.
                    self._gpu.wait_for_all()
        if self.attention[0]:
            self.report(has_waited=False)

    def _report_at_exit(self) -> None:
        with contextlib.suppress(DeviceError):  # The context is dead, and has said so.
            try:
                self._raise_late_faults(SECONDS_AT_EXIT, is_final=True)
            except KernelFault as fault:
                print(f"nbgpu.{type(fault).__name__}: {fault}", file=sys.stderr)


def _within(seconds: float, has_happened: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + seconds
    while not (happened := has_happened()) and time.monotonic() < deadline:
        time.sleep(0.001)
    return happened
