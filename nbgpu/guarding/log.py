"""Numbers a guarded copy's launches, and notes what a late fault must say of each. Native code does the writing."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from types import CodeType
from typing import NamedTuple

import numpy as np

from nbgpu.backend import STREAM_BYTES, NamesFor, Plan, RecordLayout
from nbgpu.errors import is_own_module
from nbgpu.native import U64, Field, Record, Variable, c_library, cpython, function, load, loop, ret, store, when
from nbgpu.native.builtins import builtin
from nbgpu.native.cpython import ABSENT, Object
from nbgpu.ptx.guards.layout import GuardSite

REMEMBERED_LAUNCHES = 4096  # The driver lets the host run about a thousand ahead of a stream.
NO_CODE = compile("", "<unknown>", "exec")


class LoggedLaunch(NamedTuple):
    """`record` has its packed arguments, sizes and shape."""

    number: int
    ordinal: int  # Among its kernel's guarded launches.
    record: bytes
    thread: int
    code: CodeType  # The user's, and the offset in it of the call.
    instruction: int


class Counters(NamedTuple):
    """What numbers one copy's launches."""

    numbers: Iterator[int]  # The device's.
    ordinals: Iterator[int]  # The kernel's.
    tag: int  # The copy's part of each number.


class LaunchLog:
    """The launches of one guarded copy, and what explains its notes. It holds nothing on the device."""

    def __init__(
        self, sites: Sequence[GuardSite], layout: RecordLayout, variables: Mapping[str, int], names_for: NamesFor
    ) -> None:
        self.sites, self.layout, self.variables, self.names_for = sites, layout, variables, names_for
        self._entries = np.zeros(REMEMBERED_LAUNCHES, [("head", _Entry.dtype), ("record", f"V{layout.end_offset}")])
        self._codes: list[CodeType] = [NO_CODE] * REMEMBERED_LAUNCHES
        self._count = np.zeros(1, np.uint64)
        self._in_graphs: dict[int, LoggedLaunch] = {}  # A graph may be replayed at any time.

    def writer(
        self,
        plan: Plan,
        counters: Counters,
        call: Callable[[], int] | None = None,
        is_capturing: Callable[[], bool] | None = None,
    ) -> Callable[[], int]:
        """Returns what numbers and logs the launch in the plan's record, and then gives the result of any `call`.

        With `is_capturing`, it does nothing on a stream that is being captured, and gives a true result.
        """
        record = cpython.address_of(plan.record)
        writer = cpython.own(
            _Writer,
            **counters._asdict(),
            record=record,
            record_bytes=plan.end_offset,
            number=record + plan.number_offset,
            entries=cpython.address_of(self._entries),
            codes=self._codes,
            count=cpython.address_of(self._count),
            name_key="__name__",
            is_own_module=is_own_module,
            call=call or int,
            is_capturing=is_capturing or ABSENT,
        )
        return builtin(_write, writer._replace(kept=(writer.kept, plan.record, self)))

    def keep_for_ever(self, number: int) -> None:
        if launch := self.find(number):
            self._in_graphs[number] = launch

    def find(self, number: int) -> LoggedLaunch | None:
        places = np.flatnonzero(self._entries["head"]["number"] == number)
        return self._launch_at(int(places[0])) if places.size else self._in_graphs.get(number)

    def latest(self) -> LoggedLaunch:
        return self._launch_at((int(self._count[0]) - 1) % REMEMBERED_LAUNCHES)

    def _launch_at(self, place: int) -> LoggedLaunch:
        (number, ordinal, thread, instruction), record = self._entries[place].item()
        return LoggedLaunch(number, ordinal, record, thread, self._codes[place], instruction)


class _Entry(Record):
    """The plan's record follows it."""

    number = Field(U64)
    ordinal = Field(U64)
    thread = Field(U64)
    instruction = Field(U64)


class _Writer(Record):
    numbers = Field(Object)
    ordinals = Field(Object)
    tag = Field(U64)
    record = Field(U64)
    record_bytes = Field(U64)
    number = Field(U64)  # This, `entries` and `count` are addresses.
    entries = Field(U64)
    count = Field(U64)
    codes = Field(Object)
    name_key = Field(Object)
    is_own_module = Field(Object)
    call = Field(Object)
    is_capturing = Field(Object)


def _next(counter: Object) -> U64:
    number = cpython.as_unsigned(item := cpython.next_item(counter))
    cpython.decref(item)
    return number


@function
def _users_frame(writer: _Writer) -> Object:
    """Returns a new reference to the innermost frame that is not nbgpu's, or else to the outermost."""
    latest_code = cpython.list_item(writer.codes, (load(U64, writer.count) - 1) % REMEMBERED_LAUNCHES)
    frame = Variable(cpython.current_frame())
    cpython.incref(frame.value)
    with loop() as frames:
        frames.leave_if(~frame.value.exists)
        cpython.decref(code := cpython.frame_code(frame.value))
        frames.leave_if(code == latest_code)
        cpython.decref(scope := cpython.frame_globals(frame.value))
        name = cpython.dict_item(scope, writer.name_key)
        frames.leave_if(~name.exists)
        frames.leave_if(~cpython.is_true(cpython.call_with(writer.is_own_module, name)))
        outer = cpython.outer_frame(frame.value)
        frames.leave_if(~outer.exists)
        cpython.decref(frame.value)
        frame.value = outer
    return frame.value


@function
def _write(owned: Object, arguments: U64, argument_count: U64, keywords: Object) -> Object:
    writer = cpython.record_of(_Writer, owned)
    stream = load(U64, writer.record + writer.record_bytes - STREAM_BYTES)
    with when(writer.is_capturing.exists & (stream != 0)):
        is_capturing = cpython.is_true(cpython.call_bare(writer.is_capturing))
        with when(is_capturing):
            ret(cpython.new_int(1))
    with when(cpython.pending_error().exists):
        ret(Object(0))
    frame = _users_frame(writer)
    with when(cpython.pending_error().exists):
        cpython.decref(frame)
        ret(Object(0))
    # No Python code runs from here until the entry is whole, so no other thread sees a part of it.
    place = load(U64, writer.count) % REMEMBERED_LAUNCHES
    store(writer.count, load(U64, writer.count) + 1)
    entry = _Entry(writer.entries + place * (writer.record_bytes + _Entry.stride))
    entry.number, entry.ordinal = _next(writer.numbers) + writer.tag, _next(writer.ordinals)
    entry.thread = cpython.current_thread()
    store(writer.number, entry.number)
    c_library.memmove(entry.after(1), writer.record, writer.record_bytes)
    with when(frame.exists):  # A thread that runs only a builtin has none.
        entry.instruction = cpython.frame_instruction(frame)
        cpython.set_list_item(writer.codes, place, cpython.frame_code(frame))
        cpython.decref(frame)
    return cpython.call_bare(writer.call)
