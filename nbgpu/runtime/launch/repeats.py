"""Turns a call that has just been checked and made into a `Repeat`, which serves other sizes, values and addresses.

Each function here raises `LookupError` for a value that no clause can pack.
"""

import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from nbgpu.backend import BEFORE, Stream
from nbgpu.compiler.cpp_types import ArrayView, CppType, FixedArray, Pointer, Scalar, Struct
from nbgpu.native.cpython import address_of
from nbgpu.ptx.tensor_maps import MAP_BYTES
from nbgpu.runtime.arguments.aliasing import restrictions
from nbgpu.runtime.arguments.device_copies import DeviceCopy
from nbgpu.runtime.arguments.packing import LAUNCH_KEYWORDS, host_array_of
from nbgpu.runtime.arguments.tensor_maps import map_extractors
from nbgpu.runtime.arguments.textures import texture_uses
from nbgpu.runtime.arguments.values import field_values, is_by_fields, plain_bytes
from nbgpu.runtime.arguments.views import view_extractors
from nbgpu.runtime.device_array import DeviceArray
from nbgpu.runtime.interop import frameworks
from nbgpu.runtime.interop.extractors import STRIDED_TO_READ, STRIDED_TO_WRITE, TO_READ, TO_WRITE
from nbgpu.runtime.interop.stream_order import Loan
from nbgpu.runtime.launch.clauses import ADDRESSES, equal, integer, number_clause, option_clause
from nbgpu.runtime.launch.host_repeat import host_repeater
from nbgpu.runtime.launch.matcher import Clause, Handling, Repeat
from nbgpu.runtime.launch.prepare import PreparedLaunch
from nbgpu.runtime.pointer import ArrayPointer, pointer_extractor
from nbgpu.runtime.tensor_map import TensorMap
from nbgpu.runtime.texture import Texture

Conditions = Callable[[Any], list[Clause]]
MOST_ELEMENTS = 256  # A longer array of numbers is converted as a whole.
SPAN_BYTES = 16  # A start and a size.
KIND, ADDRESS, SIZE, AXES = range(4)  # What an extractor returns.
# Each view on the simulator has addresses of its own, so only this tells whether two overlap.
POSITION = operator.attrgetter("memory.position")


def repeat_of(
    launch: PreparedLaunch, args: Sequence[Any], named: Mapping[str, Any], conditions: Conditions | None
) -> Repeat:
    entry, arguments = launch.entry, _Arguments(launch)
    places = {name: place for place, name in enumerate(named, len(args))}
    # The options come first, since they are quickest to tell apart.
    clauses = [
        option_clause(launch, name, value)._replace(place=places[name])
        for name, value in named.items()
        if name in LAUNCH_KEYWORDS
    ]
    values = (*args, *named.values())
    for index, (kind, offset) in enumerate(zip(entry.types, entry.function.parameter_offsets)):
        place = index if index < len(args) else places[entry.parameters[index].name]
        own = [*(conditions(values[place]) if conditions else ()), arguments.clause(kind, offset, values[place])]
        clauses += [clause._replace(place=place) for clause in own]
    clauses += arguments.separations()
    plan, (unless, run) = launch.plan(), arguments.runner()
    content = plan.record[: plan.end_offset]
    return Repeat(
        len(args), tuple(named), clauses, plan.record, content, run, arguments.kept_count, unless, arguments.spans
    )


class _Arguments:
    """Makes the clauses for one launch's arguments. Of the values that they keep, the host's arrays come first."""

    def __init__(self, launch: PreparedLaunch) -> None:
        self._launch, self._packing, self._plan = launch, launch.packing, launch.plan()
        self._record = address_of(self._plan.record)
        self._on_host = {slot.offset: index for index, (slot, *_) in enumerate(self._packing.host_arguments)}
        self.kept_count = len(self._on_host)
        self._staged: dict[int, Any] = {}  # By offset, what the clause for each host array keeps.
        self._loans: list[int] = []  # Where those of unordered arrays lie among the kept values.
        self._pairs = self._pairs_to_keep_apart()
        self._span_numbers = {offset: number for number, offset in enumerate({*sum(self._pairs, ())})}
        self.spans = bytearray(SPAN_BYTES * (len(self._span_numbers) + 1))

    def clause(self, kind: CppType, offset: int, value: Any) -> Clause:
        target = self._record + offset
        if isinstance(value, Texture):
            key = self._launch.backend, texture_uses(self._launch.entry, offset)
            clause = integer(target, 8, ADDRESSES, convert=lambda texture: texture.handles[key])
        elif isinstance(kind, Scalar):
            clause = number_clause(kind, target, type(value))
        elif isinstance(kind, Pointer) or isinstance(value, TensorMap) or _takes_whole(kind, value):
            clause = self._array(kind, offset, value)
        elif parts := _parts(kind, value):
            clause = self._aggregate(kind, offset, value, parts)
        else:
            convert = functools.partial(plain_bytes, kind)
            convert(value)
            clause = Clause(Handling.WRITE_BYTES, target, kind.size_bytes, convert=convert)
        return clause._replace(required=type(value))

    def separations(self) -> Iterator[Clause]:
        for first, second in self._pairs:
            yield Clause(Handling.SEPARATE, self._span(first), self._span(second), place=0)

    def runner(self) -> tuple[Callable[[], object] | None, Callable[..., object]]:
        """Returns a repeat's `unless` and its `run`."""
        launch, loans, host_count = self._launch, self._loans, len(self._on_host)
        route, copies, relaunch = launch.route, launch.copies, self._plan.relauncher()
        if any(copy.home is not launch.backend for copy in copies) or len(loans) < route.unordered_count:
            raise LookupError
        run: Callable[..., object]
        unless, run = route.repeater(
            functools.partial(_fill_and, relaunch, copies, route.stream) if copies else relaunch
        )
        if launch.staging:
            run = host_repeater(launch, [self._staged[offset] for offset in self._on_host], run)
        if self.kept_count == host_count:
            return unless, run
        release = route.releaser()

        def run_and_release(*kept: Any) -> object:
            return run(*kept[:host_count]) or release([kept[place] for place in loans])

        return unless, run_and_release

    def _pairs_to_keep_apart(self) -> list[tuple[int, int]]:
        """Returns the offsets of the device arrays that `__restrict__` keeps apart, less any that overlap now."""
        packing, offsets = self._packing, self._launch.entry.function.parameter_offsets
        on_device = packing.sizes.keys() - self._on_host.keys()
        pairs = (pair for pair in restrictions(self._launch.entry).pairs if not packing.overlap(*pair))
        return [(offsets[one], offsets[other]) for one, other in pairs if {offsets[one], offsets[other]} <= on_device]

    def _span(self, offset: int) -> int:
        return address_of(self.spans) + SPAN_BYTES * self._span_numbers[offset]

    def _keep(self) -> Clause:
        self.kept_count += 1
        return Clause(Handling.KEEP, self.kept_count - 1)

    def _aggregate(self, kind: CppType, offset: int, value: Any, parts: Sequence[tuple[CppType, int]]) -> Clause:
        split = field_values(kind) if isinstance(kind, Struct) else tuple
        convert = None if type(value) is tuple and len(value) == len(parts) > 1 else split
        children = [
            self.clause(part, offset + start, item)._replace(place=place)
            for place, ((part, start), item) in enumerate(zip(parts, split(value), strict=True))
        ]
        return Clause(Handling.COUNT, size=len(parts), convert=convert, children=children)

    def _array(self, kind: CppType, offset: int, value: Any) -> Clause:
        is_written = offset in self._packing.written_offsets
        if offset in self._on_host:
            convert = None
            if type(value.array if type(value) is ArrayPointer else value) is not np.ndarray:
                value = (convert := functools.partial(host_array_of, is_written, isinstance(kind, ArrayView)))(value)
            self._staged[offset] = value
            children = [Clause(Handling.KEEP, self._on_host[offset]), self._extraction(kind, offset, value)]
            return Clause(convert=convert, children=children)
        if type(value) in TO_READ or not (loan := frameworks.borrow(value)):
            return self._extraction(kind, offset, value)
        self._loans.append(self.kept_count)
        traits = functools.partial(_loan_traits, is_written)
        extraction = Clause(convert=operator.attrgetter("array"), children=[self._extraction(kind, offset, loan.array)])
        return Clause(
            convert=frameworks.borrow, children=[self._keep(), equal(traits(loan), convert=traits), extraction]
        )

    def _extraction(self, kind: CppType, offset: int, value: Any) -> Clause:
        """Writes an array's address and its bounds, and a view's axes."""
        target, bounded = self._record + offset, self._plan.bounded
        extract = self._extractors(kind, offset)[type(value)]
        parts = [equal(extract(value)[KIND], place=KIND)]

        def bound(at: int) -> int:
            return self._record + self._plan.sizes_offset + 8 * bounded.index(at)

        if isinstance(value, TensorMap):
            facts = [at for at in bounded if offset <= at < offset + MAP_BYTES]
            parts.append(Clause(Handling.WRITE_BYTES, target, MAP_BYTES, place=ADDRESS))
            parts.append(Clause(Handling.WRITE_BYTES, bound(facts[0]), 8 * len(facts), place=SIZE))
            return Clause(convert=extract, children=parts)
        parts.append(integer(target, 8, ADDRESSES, place=ADDRESS))
        if offset in bounded:
            parts.append(integer(bound(offset), 8, ADDRESSES[:: _element_bytes(kind)], place=SIZE))
        if offset + BEFORE in bounded:
            before = operator.attrgetter("before_bytes")
            parts.append(integer(bound(offset + BEFORE), 8, ADDRESSES, place=SIZE, convert=before))
        if isinstance(kind, ArrayView):
            parts.append(Clause(Handling.WRITE_BYTES, target + 8, kind.size_bytes - 8, place=AXES))
        if offset not in self._span_numbers:
            return Clause(convert=extract, children=parts)
        parts.append(integer(self._span(offset) + 8, 8, ADDRESSES, place=SIZE))
        start = integer(self._span(offset), 8, ADDRESSES)
        if isinstance(value, DeviceArray):
            return Clause(children=[Clause(convert=extract, children=parts), start._replace(convert=POSITION)])
        return Clause(convert=extract, children=[*parts, start._replace(place=ADDRESS)])

    def _extractors(self, kind: CppType, offset: int) -> Mapping[type, Callable[[Any], Any]]:
        is_written = offset in self._packing.written_offsets
        if isinstance(kind, ArrayView):
            return view_extractors(kind, STRIDED_TO_WRITE if is_written else STRIDED_TO_READ)
        arrays = TO_WRITE if is_written else TO_READ
        arrays.setdefault(ArrayPointer, pointer_extractor(arrays))
        return arrays if isinstance(kind, Pointer) else map_extractors(self._launch.backend, arrays)


def _fill_and(launch: Callable[[], object], copies: Sequence[DeviceCopy], stream: Stream) -> object:
    for copy in copies:
        copy.fill(stream, ())
    return launch()


def _takes_whole(kind: CppType, value: Any) -> bool:
    return isinstance(kind, ArrayView) and not is_by_fields(value)


def _element_bytes(kind: CppType) -> int:
    """A `float4*` takes floats only in fours."""
    target = kind.target if isinstance(kind, Pointer) else None
    return max(target.size_bytes, 1) if target and not isinstance(target, Scalar) else 1


def _loan_traits(is_written: bool, loan: Loan) -> object:
    return type(loan.array), loan.stream and loan.stream(), is_written and loan.is_read_only


def _parts(kind: CppType, value: Any) -> list[tuple[CppType, int]]:
    """Returns the types and offsets within a struct or an array, if they can be packed one by one."""
    match kind:
        case _ if isinstance(value, str | bytes | bytearray):
            return []
        case Struct(_, _, fields) if not any(item.bits or item.overlaps for item in fields):
            return [(item.type, item.offset) for item in fields]
        case FixedArray(_, element, (count, *_)) if kind.size_bytes <= MOST_ELEMENTS * element.size_bytes:
            return [(kind.row, index * kind.row.size_bytes) for index in range(count)]
    return []
