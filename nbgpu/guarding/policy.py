"""Chooses each launch's copy of its kernel, and whether to wait for it.

A launch's key is its shape, sizes, alignments and key arguments. Until a launch with that key is known to have run
clean, every guard runs. From then on only those that are not repeatable do, which often leaves the plain kernel.
"""

import abc
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from nbgpu.backend import (
    ALIGNMENT_BYTES,
    DEFAULT_STREAM,
    STREAM_BYTES,
    BoundCall,
    Event,
    LaunchShape,
    Plan,
    RecordLayout,
    Stream,
)
from nbgpu.faults import Dim
from nbgpu.guarding.known import MOST_KEYS, KnownLaunches, Start
from nbgpu.guarding.log import Counters, LaunchLog
from nbgpu.guarding.reports import Reports
from nbgpu.ptx.guards.survey import GuardSurvey
from nbgpu.recent import keep_latest

WAITING_LAUNCHES = 32  # A kernel's first so many launches with new keys wait, and so raise at once.
# Recording a key takes longer than the launch, and most new keys never come back. So after a launch that runs every
# guard and does not wait, the next so many with unknown keys do the same, unrecorded.
UNRECORDED_LAUNCHES = 7
MOST_SHAPES = 1024

# Of a launch that did not wait: a number drawn after it, its stream, and the count of failures before it.
Unproven = tuple[int, Stream, int]
CLEAN: Unproven = (0, DEFAULT_STREAM, 0)


class Loaded(NamedTuple):
    """A guarded copy on a device."""

    function: Any  # What the device's plans bind.
    log: LaunchLog
    tag: int  # Its part of each launch's number.
    prints: bool
    looks_up: bool


class LaunchHistory:
    """What is known of one kernel's launches. Its plans share it."""

    def __init__(self, survey: GuardSurvey, load: Callable[[bool], Loaded]) -> None:
        """`load` gives the copy for a first launch, or with True for a repeat."""
        self.survey, self._load = survey, load
        self.keys: dict[Dim | None, dict[bytes, Unproven]] = {}  # For each size of cluster, which no record holds.
        self.waits_left, self.ordinals = WAITING_LAUNCHES, itertools.count(1)

    @functools.cached_property
    def mask(self) -> bytes:
        """The bits of a record that make its key, and then its stream."""
        layout = RecordLayout(self.survey.kernel, self.survey.bounded)
        mask = bytearray(layout.end_offset)
        for offset in layout.bounded:
            mask[offset] = (ALIGNMENT_BYTES - 1) * (offset % 8 == 0)
        for span in (*self.survey.repeats.key_arguments, range(layout.sizes_offset, len(mask))):
            mask[span.start : span.stop] = b"\xff" * len(span)
        return bytes(mask)

    @functools.cached_property
    def first(self) -> Loaded:
        return self._load(False)

    @functools.cached_property
    def repeat(self) -> Loaded | None:
        """None stands for the plain kernel."""
        survey = self.survey
        if survey.can_run_plain:
            return None
        return self._load(True) if survey.repeats.remaining != survey.guards[survey.kernel] else self.first


class GuardedPlan(Plan):
    """Applies the policy to each launch. A subclass makes the device's own calls."""

    def __init__(
        self,
        history: LaunchHistory,
        reports: Reports,
        attention: memoryview,
        shape: LaunchShape,
        check: str,
        spare_bytes: int = 0,
    ) -> None:
        super().__init__(history.survey.kernel, history.survey.bounded, shape, spare_bytes)
        self._history, self._reports, self._attention = history, reports, attention
        self._is_auto, self._known = check == "auto", KnownLaunches(self.record, history.mask, attention)
        self._keys = history.keys.setdefault(shape.cluster_dim, {})
        self._number = memoryview(self.record)[self.number_offset : self.sizes_offset].cast("Q")
        self._calls: dict[object, BoundCall] = {}  # By a copy's function, or None for the plain kernel.
        self._writers: dict[object, Start] = {}
        self._settled_starts: dict[object, Start] = {}
        # An event after all the launches on one stream with lower numbers, until it is seen to have happened.
        self._marker: tuple[int, Stream, Event | None] = (0, DEFAULT_STREAM, None)

    @property
    def key_arguments(self) -> Sequence[range]:
        return self._history.survey.repeats.key_arguments

    @property
    def follows_pointers(self) -> bool:
        return self._history.first.looks_up

    def bound_call(self) -> BoundCall | None:
        return self._calls.get(None) if self._known.key() in self._known else None

    def relauncher(self) -> Callable[[], object]:
        return self._known.launcher(self.launch)

    def launch(self) -> None:
        history, reports, stream = self._history, self._reports, self.stream[0]
        if self._attention[0]:
            self._report(stream, has_waited=False)
        whole_key = self._known.key()
        state = self._keys.get(key := whole_key[:-STREAM_BYTES])
        if state and state is not CLEAN:
            state = self._examine(key, state, stream)
        copy = history.repeat if state is CLEAN and self._is_auto else history.first
        if copy is None:
            self._start(None)
            if whole_key not in self._known:
                self._known.add(whole_key, self._settled_start(None, whole_key))
            return

        is_captured = stream != DEFAULT_STREAM and self._is_capturing(stream)
        self._writer(copy, None, is_captured)()
        failures, has_questions = reports.failures, copy.looks_up and self._prepare_lookups()
        if is_captured:
            copy.log.keep_for_ever(self._number[0])
            self._start(copy.function)
            self._note_captured(copy)
        elif copy.prints or has_questions or not self._is_auto or (not state and history.waits_left > 0):
            self._run(copy, stream)
            if self._attention[0]:
                self._report(stream, has_waited=True)
            if failures == reports.failures and not self._attention[0]:
                history.waits_left -= state is not CLEAN
                self._remember(key, CLEAN)
        else:
            self._start(copy.function)
            if not state:
                self._remember(key, (next(reports.numbers), stream, failures))
            if state is CLEAN and not copy.looks_up:
                self._known.add(whole_key, self._settled_start(copy, whole_key))
            elif not copy.looks_up:
                self._known.add_for_new_keys(self._writer(copy, self._calls[copy.function]), UNRECORDED_LAUNCHES)

    def _writer(self, copy: Loaded, call: Start | None, is_captured: bool = False) -> Start:
        """Returns what logs a launch, and then makes any `call`. That is for a launch that need not wait."""
        if (key := (copy.tag + is_captured, call)) not in self._writers:
            counters = Counters(self._reports.numbers, self._history.ordinals, copy.tag + is_captured)
            is_capturing = (lambda: self._is_capturing(self.stream[0])) if call else None
            keep_latest(self._writers, key, copy.log.writer(self, counters, call, is_capturing), MOST_SHAPES)
        return self._writers[key]

    def _settled_start(self, copy: Loaded | None, whole_key: bytes) -> Start:
        """Returns what starts a repeat's copy, or the plain kernel. All keys with one shape and stream share it."""
        function = copy.function if copy else None
        if (key := (function, whole_key[self.shape_offset :])) not in self._settled_starts:
            call = self._repeater(function)
            keep_latest(self._settled_starts, key, self._writer(copy, call) if copy else call, MOST_SHAPES)
        return self._settled_starts[key]

    def _repeater(self, function: Any) -> Start:
        """Returns what does the same as a function's bound call, while the record keeps its shape and stream."""
        return self._calls[function]

    def _remember(self, key: bytes, state: Unproven) -> None:
        if len(self._keys) >= MOST_KEYS:
            self._keys.clear()
        self._keys[key] = state

    def _examine(self, key: bytes, state: Unproven, stream: Stream) -> Unproven | None:
        """Finds out whether a launch that did not wait has run clean. Returns None if this one must take its place."""
        number, its_stream, failures = state
        marked, marked_stream, event = self._marker
        if marked_stream == its_stream and marked > number:
            if event and not event.is_done():
                return state
            self._marker = (marked, marked_stream, None)
            if self._attention[0] or failures != self._reports.failures:
                return None
            self._remember(key, CLEAN)
            return CLEAN
        if its_stream != stream:  # That stream may be gone.
            return None
        if not self._is_capturing(stream):
            self._marker = (next(self._reports.numbers), stream, self._mark(stream))
        return state

    def _start(self, function: object) -> None:
        if function not in self._calls:
            self._calls[function] = self._bind(function)
        if self._calls[function]():
            self._retry(function)

    @abc.abstractmethod
    def _bind(self, function: Any) -> BoundCall:
        """Returns the call that starts a copy's function, or with None the plain kernel."""

    @abc.abstractmethod
    def _retry(self, function: Any) -> None:
        """Handles a bound call that has returned a status other than zero."""

    @abc.abstractmethod
    def _run(self, copy: Loaded, stream: Stream) -> None:
        """Starts the copy, and waits for it."""

    @abc.abstractmethod
    def _report(self, stream: Stream, has_waited: bool) -> None:
        """Raises what kernels have noted, unless a capture must not be disturbed."""

    @abc.abstractmethod
    def _mark(self, stream: Stream) -> Event:
        """Returns an event, recorded on the stream. The one before is no longer needed."""

    @abc.abstractmethod
    def _is_capturing(self, stream: Stream) -> bool: ...

    @abc.abstractmethod
    def _note_captured(self, copy: Loaded) -> None: ...

    @abc.abstractmethod
    def _prepare_lookups(self) -> bool:
        """Returns whether the launch should wait, so that the host can answer its questions quickly."""
