"""A launch's arrays by the user's names: its arguments, the module's variables, and a block's shared memory."""

import functools
import math
import numbers
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from nbgpu.compiler.build import DescribedBuild
from nbgpu.compiler.cpp_types import KNOWN, ArrayView, CppType, FixedArray, Pointer, dtype_of
from nbgpu.compiler.dwarf import DebugInfo
from nbgpu.compiler.mangling import function_name, is_compilers_own, unqualified, variable_name
from nbgpu.compiler.scopes import Scope
from nbgpu.dtypes import Array, DType
from nbgpu.errors import ArgumentError
from nbgpu.measure.debugging.copied import CopiedTarget
from nbgpu.measure.debugging.instrumentation.pinning import TYPE_OF_SHARED
from nbgpu.measure.debugging.instrumentation.program import TracedProgram
from nbgpu.measure.debugging.instrumentation.readable import readable
from nbgpu.measure.debugging.instrumentation.tracer import Watch
from nbgpu.measure.debugging.values import Held, arrangement
from nbgpu.measure.profiling.target import ProfileTarget
from nbgpu.runtime.arguments.elements import parts_of
from nbgpu.runtime.arguments.views import unpacked_axes
from nbgpu.runtime.arguments.write_set import write_set
from nbgpu.runtime.regions import ADDRESS
from nbgpu.runtime.strides import Sizes, c_strides
from nbgpu.runtime.variables import variable_layout
from nbgpu.simulator import addresses
from nbgpu.simulator.analysis.linking import LinkedKernel
from nbgpu.simulator.module import SimulatedImage
from nbgpu.simulator.state.access import Space

SHARED_OFFSETS = 1 << addresses.SHARED_TAG_SHIFT


class GlobalArray(NamedTuple):
    start: int  # Of its memory.
    address: int  # Of its first element.
    shape: Sizes
    strides: Sizes
    dtype: DType
    may_have_changed: bool  # In a launch that has faulted. A NumPy array is then not copied back.


class SharedVariable(NamedTuple):
    name: str
    function: str  # That declares it, if one does.
    symbol: str
    offset: int
    size_bytes: int


class Element(NamedTuple):
    label: str  # Such as `tile[3][7]`.
    watch: Watch
    dtype: DType


class Arrays:
    def __init__(
        self, target: ProfileTarget, image: SimulatedImage, kernel: LinkedKernel, traced: TracedProgram
    ) -> None:
        self._target, self._image, self._kernel, self._info = target, image, kernel, traced.info
        own = target.image.program.variables
        self.variables = {
            variable_name(symbol): symbol for symbol in kernel.variables if is_users(symbol) and symbol in own
        }
        self.in_global_memory = {name: self._global(symbol) for name, symbol in self.variables.items()}
        self.in_global_memory |= _copied_arguments(target) if isinstance(target, CopiedTarget) else _arguments(target)
        # The user's own functions, so that a library's scratch arrays are left out.
        users = {"", *(unqualified(stop.function.partition("<")[0]) for stop in traced.stops)}
        self.shared = [item for item in _shared_arrays(kernel, target.shape.shared_mem_bytes) if item.function in users]
        self.type_of = functools.cache(lambda array: readable(self._type_of(array)))

    def shared_named(self, name: str, functions: tuple[str, ...] = ()) -> SharedVariable | None:
        """Where several have the name, that of one of `functions` comes first, and then the kernel's."""
        order = [*functions, unqualified(self._target.entry.name)]
        named = [item for item in self.shared if item.name == name]
        return min(named, key=lambda item: [*order, item.function].index(item.function), default=None)

    def outside_functions(self, name: str, contents: Mapping[str, Array]) -> Held | None:
        """Returns one of the module's variables, whose `contents` are given, or a constant."""
        for symbol, variable in self._kernel.program.variables.items():
            if variable_name(symbol) == name and (name in contents or variable.initializer):
                data = contents[name] if name in contents else self._image.variable(symbol).buffer.data
                kind = self._target.entry.build.variable_type(variable) or _bytes(variable.size_bytes)
                return Held(readable(kind), data, np.ones(len(data), bool))
        return None

    def element(self, name: str, index: Any) -> Element | None:
        """`index` is a tuple, or one number that counts through all the elements."""
        if shared := self.shared_named(name.partition(".")[0]):
            return shared_element(name, index, self.type_of(shared), shared.offset)
        if not (array := self.in_global_memory.get(name)):
            return None
        place = _place(name, index, array.shape)
        start = array.address + sum(at * step for at, step in zip(place, array.strides)) * array.dtype.itemsize
        return Element(_label(name, place), Watch(Space.GLOBAL, start, array.dtype.itemsize), array.dtype)

    def no_such_array(self, name: str) -> ArgumentError:
        names = dict.fromkeys([*self.in_global_memory, *(item.name for item in self.shared)])
        cure = f"Its arrays are: {', '.join(names)}." if names else "It has none at all."
        return ArgumentError(f"{self._target.entry.name} has no array `{name}`\n  {cure}")

    def watch_on(self, name: str, offset: int) -> Watch | None:
        """Returns a watch for all accesses to one byte of an array's memory."""
        if shared := self.shared_named(name):
            return Watch(Space.SHARED, shared.offset + offset, 1, includes_reads=True)
        array = self.in_global_memory.get(name)
        return array and Watch(Space.GLOBAL, array.start + offset, 1, includes_reads=True)

    def describe(self, address: int, size_bytes: int) -> str:
        """Returns such as `&x[12]` for a pointer to elements of some size."""
        starts = {
            name: item.address
            for name, item in self.in_global_memory.items()
            if item.address >> addresses.WINDOW_BITS == address >> addresses.WINDOW_BITS
        }
        if addresses.is_shared(address):
            address = (address - addresses.SHARED_BASE) % SHARED_OFFSETS
            starts = {item.name: item.offset for item in self.shared}
        if not starts:
            return f"{address:#x}" if address else "nullptr"
        name = min(starts, key=lambda name: (starts[name] > address, abs(address - starts[name])))
        count, rest = divmod(address - starts[name], size_bytes or 1)
        return f"byte {address - starts[name]} of {name}" if rest else f"&{name}[{count}]"

    def _global(self, symbol: str) -> GlobalArray:
        shape, dtype = variable_layout(self._target.entry.build, symbol)
        address, is_writable = self._image.variable(symbol).address, self._kernel.variables[symbol].space == "global"
        return GlobalArray(address, address, shape, c_strides(shape), dtype, is_writable)

    def _type_of(self, array: SharedVariable) -> CppType:
        build = self._target.entry.build
        variable = self._kernel.program.variables.get(array.symbol)
        kind = build.variable_type(variable) if variable else None
        if isinstance(kind, FixedArray) and not kind.size_bytes:  # The launch gives its size.
            row_bytes = kind.element.size_bytes * math.prod(kind.shape[1:])
            return FixedArray(kind.name, kind.element, (array.size_bytes // max(row_bytes, 1), *kind.shape[1:]))
        alike = (item for item in self._declared_types(array) if item.size_bytes == array.size_bytes)
        return kind or next(alike, None) or _bytes(array.size_bytes)

    def _declared_types(self, array: SharedVariable) -> Iterator[CppType]:
        """One that a macro or a header declares costs another compilation, which describes it as a local variable."""
        pointers = self._local_variables(self._info, array.function, TYPE_OF_SHARED + array.name)
        yield from (item.target for item in pointers if isinstance(item, Pointer) and item.target)
        if isinstance(build := self._target.entry.build, DescribedBuild):
            yield from self._local_variables(build.unshared_debug_info, array.function, array.name)

    def _local_variables(self, info: DebugInfo | None, function: str, name: str) -> Iterator[CppType]:
        def walk(scope: Scope, own: str) -> Iterator[CppType]:
            own = scope.function.partition("<")[0] or own
            yield from (item.type for item in scope.variables if (own, item.name) == (function, name))
            for child in scope.children:
                yield from walk(child, own)

        for scope in filter(None, map(info.scope, self._kernel.routines) if info else ()):
            yield from walk(scope, "")


def shared_element(name: str, index: Any, kind: CppType, start: int) -> Element:
    stem, *members = name.split(".")
    dtype, offsets = arrangement(kind, members, stem)
    place = _place(name, index, offsets.shape)
    return Element(_label(name, place), Watch(Space.SHARED, start + int(offsets[place]), dtype.itemsize), dtype)


def _arguments(target: ProfileTarget) -> Iterator[tuple[str, GlobalArray]]:
    packing, parameters = target.launch.packing, target.entry.parameters
    given = [(slot, array.shape, dtype, False) for slot, array, dtype in packing.host_arguments]
    given += [(slot, buffer.shape, buffer.dtype, packing.writes(slot)) for slot, buffer in packing.buffers]
    for slot, shape, dtype, is_written in sorted(given, key=lambda item: item[0].offset):
        address = packing.address_in(slot)
        start, name = address - slot.before_bytes, parameters[slot.parameter].name + slot.path
        if slot.view and slot.view.pointer.target:
            shape, strides = zip(*unpacked_axes(slot.view, bytes(packing.bytes[slot.offset :])))
            yield name, GlobalArray(start, address, shape, strides, dtype_of(slot.view.pointer.target), is_written)
        elif address:
            yield name, GlobalArray(start, start, shape, c_strides(shape), dtype, is_written)


def _copied_arguments(target: CopiedTarget) -> Iterator[tuple[str, GlobalArray]]:
    """Only a tensor still has its shape."""
    entry, written = target.entry, write_set(target.entry).possibly_written
    for parameter, first in zip(entry.parameters, entry.function.parameter_offsets):
        for offset, name, kind in parts_of(parameter.type, first, parameter.name):
            address, pointer = ADDRESS.unpack_from(target.arguments, offset)[0], getattr(kind, "pointer", kind)
            if isinstance(pointer, Pointer) and (memory := target.image.device.heap.find(address)):
                dtype = dtype_of(pointer.target) if pointer.target else np.dtype(np.uint8)
                shape, strides = ((memory.address + memory.size_bytes - address) // dtype.itemsize,), (1,)
                if isinstance(kind, ArrayView):
                    shape, strides = zip(*unpacked_axes(kind, target.arguments[offset:]))
                is_written = offset in written and not pointer.is_const
                yield name, GlobalArray(memory.address, address, shape, strides, dtype, is_written)


def is_users(symbol: str) -> bool:
    """The compiler's own variables, such as strings and virtual tables, differ from build to build."""
    return not is_compilers_own(symbol) and not symbol.startswith("_ZT")


def _shared_arrays(kernel: LinkedKernel, dynamic_bytes: int) -> Iterator[SharedVariable]:
    declared = dict(kernel.program.variables)
    for routine in kernel.routines.values():
        declared |= routine.function.body.variables
    for symbol, address in kernel.shared.addresses.items():
        variable = declared[symbol]
        function = (
            function_name(symbol).removesuffix(f"::{variable_name(symbol)}")
            if symbol.startswith("_ZZ") and not variable.is_external
            else ""
        )
        size_bytes = dynamic_bytes if variable.is_external else variable.size_bytes
        owner = unqualified(function.split()[-1]) if function else ""
        yield SharedVariable(variable_name(symbol), owner, symbol, address % SHARED_OFFSETS, size_bytes)


def _bytes(size_bytes: int) -> CppType:
    return FixedArray("", KNOWN["unsigned char"], (size_bytes,))


def _label(name: str, place: Sizes) -> str:
    return name + "".join(f"[{at}]" for at in place)


def _place(name: str, index: Any, shape: Sizes) -> Sizes:
    given = tuple(index) if isinstance(index, tuple | list) or np.ndim(index) == 1 else (index,)
    sizes = shape if len(given) == len(shape) else (math.prod(shape),)
    if len(given) == len(sizes) and all(
        isinstance(at, numbers.Integral) and -size <= int(at) < size for at, size in zip(given, sizes)
    ):
        flat = np.ravel_multi_index(given, sizes, mode="wrap") if given else 0
        return tuple(map(int, np.unravel_index(flat, shape)))
    raise ArgumentError(f"`{name}` has no element {index!r}: its shape is {shape}")
