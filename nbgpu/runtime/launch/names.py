"""Gives the user's names and lines to what a back end found."""

import re
import struct
from collections.abc import Iterator, Mapping
from typing import Any

from nbgpu.compiler.build import Entry
from nbgpu.compiler.cpp_types import ArrayView, CppType, FixedArray, Pointer, Scalar, shape_and_element
from nbgpu.compiler.mangling import variable_name
from nbgpu.compiler.source import Source
from nbgpu.compiler.statements import function_body
from nbgpu.compiler.undefined import unoptimized_program
from nbgpu.errors import Error, FaultOrigin, KernelFault, LocatedError, Quote
from nbgpu.faults import ArrayName, Fault, Place, Site, Statement, ThreadFault, ViewName
from nbgpu.ptx.program import Program
from nbgpu.ptx.syntax import SourceLine
from nbgpu.runtime.arguments.elements import parts_of, pointers_in
from nbgpu.runtime.arguments.views import unpacked_axes

WIDEST_ALIGNMENT = 16
WAIVERS = {check: re.compile(rf"(?:/[/*]|#).*\b{check}\s*:\s*ok\b", re.IGNORECASE) for check in ("race", "bounds")}


class LaunchNames:
    def __init__(self, entry: Entry, arguments: bytes) -> None:
        self._entry, self._arguments = entry, arguments
        self.kernel = entry.name
        self._quoted: dict[str, Quote] = {}

    @property
    def reaches_other_blocks(self) -> bool:
        return self._entry.build.binary.program.reaches_other_blocks

    @property
    def quotes(self) -> tuple[Quote, ...]:
        return tuple(self._quoted.values())

    def error(self, fault: Fault) -> Error:
        error = fault.explain(self)
        error.args = (self._entry.build.reword(error),)
        if isinstance(error, LocatedError):
            error.quotes = self.quotes
        if isinstance(error, KernelFault) and fault.culprit:
            error.block, error.thread = fault.culprit
            touched = fault.touched and (self.array(*fault.touched).name, fault.touched[0].offset)
            other = fault.rival
            rival = (other[0].thread, self.line(other[1])) if other and other[0].block == error.block else None
            error.origin = FaultOrigin(self._entry.symbol, isinstance(fault, ThreadFault), touched, rival)
        return error

    def keep_launch(self, fault: KernelFault, shape: Any, sizes: Mapping[int, int]) -> None:
        """These names know of no device."""

    def array(self, place: Place, site: Site) -> ArrayName:
        extent = place.extent
        if extent.symbol:
            return self._variable(extent.symbol, extent.size_bytes)
        if extent.space == "local":
            return self._local_array(extent.size_bytes, site)
        if extent.space not in ("global", "null"):
            return ArrayName("")
        pointers = [
            (offset, name, kind)
            for offset, name, kind in self._pointers()
            if 0 <= self._address(offset) - extent.start < max(extent.size_bytes + (offset in place.roots), 1)
        ]
        pointers.sort(key=lambda pointer: self._address(pointer[0]))
        # The same buffer may be passed twice, and None many times: the code tells which one was meant.
        meant = [pointer for pointer in pointers if pointer[0] in place.roots]
        for offset, name, kind in meant or (pointers if extent.start else []):
            shape = self._entry.build.array_shape(offset, self._arguments)
            array = _named(name, FixedArray("", kind.target, shape)) if kind.target else ArrayName(name)
            view = self._views().get(offset)
            axes = unpacked_axes(view[1], self._arguments[offset:]) if view and view[1].layout != "flat" else ()
            return array._replace(before_bytes=self._address(offset) - extent.start, axes=axes)
        return ArrayName("")

    def view(self, address: int, rank: int, roots: frozenset[int]) -> ViewName:
        alike = {
            offset: ViewName(name, kind.layout == "flat")
            for offset, (name, kind) in self._views().items()
            if len(kind.extents) == rank and self._address(offset) == address
        }
        return next((alike[offset] for offset in alike if offset in roots or not roots), ViewName())

    def line(self, site: Site) -> int | None:
        return next((line for _, line in self._in_main_source(self._lines(site))), None)

    def quote(self, site: Site) -> list[str]:
        """Returns the innermost line that the user wrote and, if that is in a helper, the calls that led to it."""
        lines = self._lines(site)
        in_source = self._in_main_source(lines)
        quotes = [
            Quote(("called from " if number else "") + source.quote(line), source.label, source.code, line)
            for number, (source, line) in enumerate(dict.fromkeys([*lines[:1], *in_source[:2], *in_source[-1:]]))
        ]
        self._quoted |= {quote.text: quote for quote in quotes}
        return [quote.text for quote in quotes]

    def may_waive(self, check: str) -> bool:
        build = self._entry.build
        sources = [*map(build.source_of, self._entry.function.files.values()), None if build.unit else build.ptx_source]
        return any(source and WAIVERS[check].search(source.code) for source in sources)

    def waives(self, site: Site, check: str) -> bool:
        return any(WAIVERS[check].search(source.line_text(line)) for source, line in self._lines(site))

    def function_body(self, line: SourceLine) -> Statement | None:
        build, (file, number) = self._entry.build, line
        return (
            function_body(build.source.code, number) if build.unit and build.source_of(file) is build.source else None
        )

    def unoptimized(self) -> Program | None:
        return unoptimized_program(self._entry)

    def _lines(self, site: Site) -> list[tuple[Source, int]]:
        """Innermost first. PTX whose own sources are not at hand is quoted itself."""
        build = self._entry.build
        lines = [(source, line) for file, line in site.trace if line and (source := build.source_of(file))]
        return lines if lines or build.unit else [(build.ptx_source, site.ptx_line)]

    def _in_main_source(self, lines: list[tuple[Source, int]]) -> list[tuple[Source, int]]:
        build = self._entry.build
        main = build.source if build.unit or lines[-1][0] is build.ptx_source else lines[-1][0]
        return [item for item in lines if item[0] is main]

    def _address(self, offset: int) -> int:
        return struct.unpack_from("<Q", self._arguments, offset)[0]

    def _pointers(self) -> Iterator[tuple[int, str, Pointer]]:
        return (pointer for parameter in self._parameters() for pointer in pointers_in(*parameter))

    def _views(self) -> dict[int, tuple[str, ArrayView]]:
        parts = (part for parameter in self._parameters() for part in parts_of(*parameter))
        return {offset: (name, kind) for offset, name, kind in parts if isinstance(kind, ArrayView)}

    def _parameters(self) -> Iterator[tuple[CppType, int, str]]:
        for number, ((name, kind), offset) in enumerate(
            zip(self._entry.parameters, self._entry.function.parameter_offsets)
        ):
            yield kind, offset, name or f"(parameter {number + 1})"

    def _variable(self, symbol: str, size_bytes: int) -> ArrayName:
        for number, parameter in enumerate(self._entry.function.parameters):
            if parameter.name == symbol:  # Only then is the compilation that names the parameters needed.
                return ArrayName(self._entry.parameters[number].name)
        name = variable_name(symbol)
        build = self._entry.build
        variable = build.binary.program.variables.get(symbol)
        if variable and (kind := build.variable_type(variable)):
            return _named(name, kind)
        if variable and variable.is_external:
            return ArrayName(name, shape=(0,))
        alike = {_named(*item) for item in build.local_variables([name]) if item.type.size_bytes == size_bytes}
        return alike.pop() if len(alike) == 1 else ArrayName(name if name.isidentifier() else "")

    def _local_array(self, size_bytes: int, site: Site) -> ArrayName:
        """Optimized code keeps no names for these. Takes the one array of that size on the line, if there is one."""
        words = {word for source, line in self._lines(site) for word in re.findall(r"\w+", source.line_text(line))}
        alike = {
            _named(*item)
            for item in self._entry.build.local_variables(words)
            if isinstance(item.type, FixedArray) and 0 <= size_bytes - item.type.size_bytes < WIDEST_ALIGNMENT
        }
        return alike.pop() if len(alike) == 1 else ArrayName("")


def _named(name: str, kind: CppType) -> ArrayName:
    shape, element = shape_and_element(kind)
    return ArrayName(name, element.size_bytes, shape, isinstance(element, Scalar))
