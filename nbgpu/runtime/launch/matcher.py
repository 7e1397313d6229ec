"""The native launch function: finds a remembered call that is like this one, and packs the arguments as that says.

A `Repeat` has a tree of `Clause`s for each value in the call. A clause tests its value, or writes it to the plan's
record. The first repeat whose clauses all pass is run. Any failure, even an exception, only means that the repeat does
not match: the general path then makes the launch, or explains what is wrong.
"""

import enum
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from nbgpu.native import (
    F32,
    F64,
    S64,
    U32,
    U64,
    Bool,
    Field,
    Items,
    Record,
    Variable,
    c_library,
    count,
    cpython,
    function,
    load,
    loop,
    ret,
    select,
    store,
    when,
)
from nbgpu.native.builtins import builtin
from nbgpu.native.cpython import ABSENT, Object, Owned
from nbgpu.native.records import scratch
from nbgpu.runtime.interop.stream_order import OPEN_BLOCKS

MOST_REPEATS = 128  # In each thread, for each kernel.
WHOLE = -1


class Handling(enum.IntEnum):
    """What a clause does with its value. Those that write put `size` bytes at `target`."""

    NOTHING = 0
    COMPARE = enum.auto()  # It must equal `expected`.
    COUNT = enum.auto()  # It must be a tuple of `size` items.
    WRITE_INTEGER = enum.auto()  # It must lie within `allowed`, and be a multiple of its step.
    WRITE_FLOAT = enum.auto()  # It must not overflow.
    WRITE_BYTES = enum.auto()
    KEEP = enum.auto()  # It becomes argument number `target` of the repeat's `run`.
    LIMIT_PRODUCT = enum.auto()  # At `target` lie three 32-bit numbers. Their product must not pass `size`.
    SEPARATE = enum.auto()  # At `target` and at `size` lie a start and a size. The two spans must not overlap.


class Clause(NamedTuple):
    """Takes a value, tests its type, converts it, acts on the result, and hands that to its `children`."""

    handling: Handling = Handling.NOTHING
    target: int = 0
    size: int = 0
    allowed: range = range(0)
    expected: object = None
    place: int = WHOLE  # The value's index in the call, or in the tuple that the clause's parent has.
    required: type | None = None  # The value's exact type.
    convert: Callable[[Any], Any] | None = None
    children: Sequence["Clause"] = ()


class Repeat(NamedTuple):
    """What the calls with the same keywords, options and kinds of value share. It holds none of their arrays."""

    positional_count: int
    keywords: tuple[str, ...]
    clauses: Sequence[Clause]
    record: bytearray
    content: bytearray  # What the record starts from. Other repeats use the same record.
    run: Callable[..., object]  # A true result means that it declined.
    kept_count: int = 0
    unless: Callable[[], object] | None = None  # The repeat matches only while this gives a false result.
    spans: bytearray | None = None  # Memory that clauses write to, besides the record.


class _ThreadsRepeats(threading.local):
    """Each thread has records of its own, since the driver reads them with the GIL released."""

    repeats: tuple[Owned, ...] = ()


class Matcher:
    """Owns a launch function, and the repeats that each thread has given it."""

    def __init__(
        self,
        unmatched: Callable[..., None],
        declined: Callable[..., object],
        failed: Callable[[BaseException], Callable[..., None]] | None = None,
    ) -> None:
        """The first two take a call's arguments. So does what `failed` returns, which must raise the exception."""
        self._thread = _ThreadsRepeats()
        handlers = {"unmatched": unmatched, "declined": declined, "failed": failed or ABSENT}
        constants = {"attribute": "repeats", "open_blocks": OPEN_BLOCKS, "exception": Exception, "none": None}
        self.launch = builtin(_launch, cpython.own(_Matcher, thread=self._thread, **handlers, **constants))

    def add(self, repeat: Repeat) -> None:
        owned = cpython.own(
            _Repeat,
            positional_count=repeat.positional_count,
            keywords=repeat.keywords or ABSENT,
            clauses=_linked(repeat.clauses),
            record=cpython.address_of(repeat.record),
            content=cpython.address_of(repeat.content),
            content_bytes=len(repeat.content),
            run=repeat.run,
            kept_count=repeat.kept_count,
            unless=repeat.unless or ABSENT,
        )
        self._thread.repeats = (*self._thread.repeats[1 - MOST_REPEATS :], Owned(owned.address, (owned, repeat)))


def _linked(clauses: Sequence[Clause]) -> Owned:
    following = ABSENT
    for handling, target, size, allowed, expected, place, required, convert, children in reversed(clauses):
        following = cpython.own(
            _Clause,
            handling=handling,
            target=target,
            size=size,
            lowest=allowed.start,
            extent=allowed.stop - 1 - allowed.start,
            multiple=allowed.step,
            expected=expected,
            place=place,
            required=required or ABSENT,
            convert=convert or ABSENT,
            first_child=_linked(children),
            following=following,
        )
    return following


class _Clause(Record):
    handling = Field(U32)
    target = Field(U64)
    size = Field(U64)
    lowest = Field(S64)
    extent = Field(U64)  # From the lowest to the highest.
    multiple = Field(U64)
    expected = Field(Object)
    place = Field(S64)
    required = Field(Object)
    convert = Field(Object)
    first_child = Field(U64)
    following = Field(U64)


class _Repeat(Record):
    positional_count = Field(U64)
    keywords = Field(Object)
    clauses = Field(_Clause)
    record = Field(U64)
    content = Field(U64)
    content_bytes = Field(U64)
    run = Field(Object)
    kept_count = Field(U64)
    unless = Field(Object)


class _Matcher(Record):
    thread = Field(Object)
    attribute = Field(Object)
    latest = Field(U64)  # The search starts at the repeat that matched last.
    open_blocks = Field(Object)
    exception = Field(Object)
    none = Field(Object)
    unmatched = Field(Object)
    declined = Field(Object)
    failed = Field(Object)


def _chain(first: U64) -> Any:
    """Python goes through a `for` over this once, and native code once for each clause."""
    current = Variable(_Clause(first))
    with loop() as clauses:
        clause = current.value
        clauses.leave_if(clause == 0)
        yield clause
        current.value = clause.following


@function
def _write_integer(clause: _Clause, value: Object) -> Bool:
    number = Variable(U64)
    with when(clause.lowest < 0):
        number.value = cpython.as_signed(value)
    with when(clause.lowest >= 0):
        number.value = cpython.as_unsigned(value)
    with when(number.value == -1), when(cpython.pending_error().exists):
        ret(Bool(False))
    with when(clause.multiple > 1), when(number.value % clause.multiple != 0):
        ret(Bool(False))
    store(word := scratch(8), number.value)
    c_library.memmove(clause.target, word, clause.size)
    return number.value - clause.lowest <= clause.extent


@function
def _write_float(clause: _Clause, value: Object) -> Bool:
    number: F64 = cpython.as_float(value)
    with when(number == -1.0), when(cpython.pending_error().exists):
        ret(Bool(False))
    with when(clause.size == 8):
        store(clause.target, number)
        ret(Bool(True))
    store(clause.target, narrow := F32(number))
    return (abs(narrow) != float("inf")) | (F64(narrow) == number)


@function
def _act(clause: _Clause, value: Object, kept: Object) -> Bool:
    with when(clause.handling == Handling.COMPARE):
        ret(cpython.are_equal(value, clause.expected))
    with when(clause.handling == Handling.COUNT):
        ret(cpython.tuple_length(value) == clause.size)
    with when(clause.handling == Handling.WRITE_INTEGER):
        ret(_write_integer(clause, value))
    with when(clause.handling == Handling.WRITE_FLOAT):
        ret(_write_float(clause, value))
    with when(clause.handling == Handling.WRITE_BYTES):
        with when(cpython.bytes_length(value) != clause.size):
            ret(Bool(False))
        c_library.memmove(clause.target, cpython.bytes_address(value), clause.size)
    with when(clause.handling == Handling.KEEP):
        cpython.incref(value)
        cpython.set_tuple_item(kept, clause.target, value)
    with when(clause.handling == Handling.LIMIT_PRODUCT):
        x, y, z = (U64(Items(U32, clause.target)[axis]) for axis in range(3))
        ret(x * y * z <= clause.size)
    with when(clause.handling == Handling.SEPARATE):
        one, other = Items(U64, clause.target), Items(U64, clause.size)
        ret((one[0] >= other[0] + other[1]) | (other[0] >= one[0] + one[1]) | (one[1] == 0) | (other[1] == 0))
    return Bool(True)


@function
def _passes(clause: _Clause, given: Object, kept: Object) -> Bool:
    with when(clause.required.exists & (given.type != clause.required)):
        ret(Bool(False))
    converted = Variable(Object(0))
    with when(clause.convert.exists):
        converted.value = cpython.call_with(clause.convert, given)
        with when(~converted.value.exists):
            ret(Bool(False))
    value = select(clause.convert.exists, converted.value, given)
    has_passed = Variable(_act(clause, value, kept))
    for child in _chain(clause.first_child):
        with when(has_passed.value):
            part = Variable(value)
            with when(child.place != WHOLE):
                part.value = cpython.tuple_item(value, child.place)
            has_passed.value = part.value.exists
            with when(has_passed.value):
                has_passed.value = _passes(child, part.value, kept)
    cpython.decref(converted.value)
    return has_passed.value


@function
def _matches(repeat: _Repeat, arguments: U64, positional_count: U64, keywords: Object, kept: Object) -> Bool:
    with when((positional_count != repeat.positional_count) | (keywords.exists != repeat.keywords.exists)):
        ret(Bool(False))
    with when(keywords.exists), when(~cpython.are_equal(keywords, repeat.keywords)):
        ret(Bool(False))
    with when(repeat.unless.exists), when(~cpython.is_false(cpython.call_bare(repeat.unless))):
        ret(Bool(False))
    c_library.memmove(repeat.record, repeat.content, repeat.content_bytes)
    for clause in _chain(repeat.clauses):
        with when(~_passes(clause, Object(Items(U64, arguments)[clause.place]), kept)):
            ret(Bool(False))
    return Bool(True)


@function
def _run_match(matcher: _Matcher, repeats: Object, arguments: U64, positional_count: U64, keywords: Object) -> Object:
    """Returns what the repeat's `run` does. Zero with no exception means that none matched."""
    length, first = U64(cpython.tuple_length(repeats)), matcher.latest
    for tried in count(length):
        index = U64(U32(first + tried) % U32(length))
        repeat = cpython.record_of(_Repeat, cpython.tuple_item(repeats, index))
        kept = cpython.new_tuple(repeat.kept_count)
        with when(~kept.exists):
            ret(kept)
        with when(_matches(repeat, arguments, positional_count, keywords, kept)):
            matcher.latest = index
            result = cpython.call(repeat.run, kept, 0)
            cpython.decref(kept)
            ret(result)
        cpython.decref(kept)
        with when(~cpython.clear_error_of(matcher.exception)):  # It is an interrupt.
            ret(Object(0))
    return Object(0)


def _take_error() -> Object:
    """Returns the pending exception, which is then no longer pending."""
    places = [scratch(8) for _ in range(3)]
    cpython.fetch_error(*places)
    cpython.normalize_error(*places)
    kind, error, traceback = (load(Object, place) for place in places)
    with when(traceback.exists):
        cpython.set_traceback(error, traceback)
    cpython.decref(kind)
    cpython.decref(traceback)
    return error


@function
def _launch(owned: Object, arguments: U64, positional_count: U64, keywords: Object) -> Object:
    matcher, call = cpython.record_of(_Matcher, owned), (arguments, positional_count, keywords)
    with when(cpython.list_length(matcher.open_blocks) != 0):
        ret(cpython.vectorcall(matcher.declined, *call))
    repeats = cpython.get_attribute(matcher.thread, matcher.attribute)
    with when(~repeats.exists):
        ret(repeats)
    result = _run_match(matcher, repeats, *call)
    cpython.decref(repeats)
    with when(result.exists):
        with when(~cpython.is_false(result)):
            ret(cpython.vectorcall(matcher.declined, *call))
        cpython.incref(matcher.none)
        ret(matcher.none)
    with when(~cpython.pending_error().exists):
        ret(cpython.vectorcall(matcher.unmatched, *call))
    with when(~matcher.failed.exists):
        ret(Object(0))
    error = _take_error()
    handler = cpython.call_with(matcher.failed, error)
    cpython.decref(error)
    with when(~handler.exists):
        ret(handler)
    outcome = cpython.vectorcall(handler, *call)
    cpython.decref(handler)
    return outcome
