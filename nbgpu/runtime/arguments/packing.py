"""Lays out a launch's arguments as the kernel's C++ signature says."""

import array
import difflib
import mmap
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbgpu.backend import BEFORE, Backend
from nbgpu.compiler.build import Entry
from nbgpu.compiler.cpp_types import ArrayView, CppType, Pointer, Scalar
from nbgpu.dtypes import Array, DType
from nbgpu.errors import ArgumentError
from nbgpu.ptx.tensor_maps import MAP_BYTES, use_of
from nbgpu.runtime.arguments.elements import device_dtype
from nbgpu.runtime.arguments.tensor_maps import MapArgument, MapParameter, check_type, maps_in
from nbgpu.runtime.arguments.textures import explained, texture_uses
from nbgpu.runtime.arguments.values import ValuePacker
from nbgpu.runtime.arguments.views import element_dtype, host_form, packed_axes
from nbgpu.runtime.arguments.write_set import write_set
from nbgpu.runtime.device_array import DeviceArray, StridedArray
from nbgpu.runtime.host_arrays import share_memory, unmasked
from nbgpu.runtime.interop import frameworks
from nbgpu.runtime.interop.stream_order import Loan
from nbgpu.runtime.pointer import ArrayPointer
from nbgpu.runtime.scalars import Mismatch, integer_range, to_integer
from nbgpu.runtime.tensor_map import TensorMap
from nbgpu.runtime.texture import Texture
from nbgpu.wording import counted, describe

LAUNCH_KEYWORDS = (
    "grid_dim",
    "block_dim",
    "cluster_dim",
    "shared_mem_bytes",
    "stream",
    "cooperative",
    "dependent",
    "check",
)
HOST_MEMORY = (np.ndarray, bytes, bytearray, memoryview, array.array, mmap.mmap)


class Slot(NamedTuple):
    """Where a pointer lies among the packed arguments."""

    offset: int
    parameter: int
    path: str  # The field within the parameter, such as `.rows[1]`.
    type: Pointer
    map: MapArgument | None = None  # If the address goes into a tensor map instead.
    view: ArrayView | None = None  # If the pointer is the start of one.
    before_bytes: int = 0  # How far into its array it points.

    @property
    def to_make_const(self) -> str:
        """The end of a cure."""
        return f"make the elements `const {self.type.name[:-1]}`" if self.view else "make the pointer `const`"


class HostArgument(NamedTuple):
    """A NumPy array that must be staged, and the type of its elements on the device."""

    slot: Slot
    array: Array
    device_dtype: DType


class Strided(NamedTuple):
    """An array for a kernel that is given its strides too. The pointer is to its first element."""

    array: Any


def split_keywords(named: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns a call's launch keywords, and the arguments that it passes by name."""
    options = {name: value for name, value in named.items() if name in LAUNCH_KEYWORDS}
    return options, {name: value for name, value in named.items() if name not in options}


def in_order(kernel: str, names: Sequence[str], args: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
    """Puts the arguments that were passed by name in their places."""
    for name in named:
        if name not in names:
            close = difflib.get_close_matches(name, [*names, *LAUNCH_KEYWORDS], 1, 0.5)
            cure = f"Did you mean {close[0]}?" if close else f"Its parameters are: {', '.join(filter(None, names))}."
            raise ArgumentError(f"{kernel} has no parameter `{name}`\n  {cure}")
        if names.index(name) < len(args):
            raise ArgumentError(f"{kernel}: `{name}` was given twice, by position and by name")
    if missing := [name or "an unnamed parameter" for name in names[len(args) :] if name not in named]:
        raise ArgumentError(f"{kernel}: no value was given for {', '.join(f'`{name}`' for name in missing)}")
    return [*args, *(named[name] for name in names[len(args) :])]


def mismatch_error(entry: Entry, parameter: int, mismatch: Mismatch) -> ArgumentError:
    name = entry.parameters[parameter].name
    subject = f"`{entry.parameters[parameter].declaration}`" + ("" if name else f" (parameter {parameter + 1})")
    if mismatch.path:
        subject = f"`{name}{mismatch.path}` of {subject}"
    return ArgumentError(f"{entry.name}: {subject} {mismatch}")


class Packing(ValuePacker):
    """One launch's arguments. The addresses of host arrays are left for `Staging`, and then `encode_maps` follows."""

    def __init__(self, entry: Entry, backend: Backend | None, args: Sequence[Any], named: Mapping[str, Any]) -> None:
        """With no `backend`, buffers may be on any device."""
        super().__init__(entry.function.parameter_offsets[-1])
        self._entry, self._backend = entry, backend
        self._maps: list[MapParameter] = []
        self._textures: dict[int, Texture] = {}
        self.host_arguments: list[HostArgument] = []
        self.buffers: list[tuple[Slot, DeviceArray]] = []
        self.own: list[object] = []  # Whatever has memory of ours.
        self.loans: list[Loan] = []
        self.written_loans: list[Loan] = []
        # By offset: the bytes behind each pointer, and the loans that may be written.
        self.sizes: dict[int, int] = {}
        self.written_offsets: set[int] = set()
        if named:
            args = in_order(entry.name, [item.name for item in entry.parameters], args, named)
        if len(args) != len(entry.types):
            raise _wrong_count(entry, len(args))
        parameters = zip(entry.types, entry.function.parameter_offsets, args)
        for self._parameter, (kind, offset, value) in enumerate(parameters):
            try:
                self._put(kind, offset, value, "")
            except Mismatch as mismatch:
                raise mismatch_error(entry, self._parameter, explained(entry, offset, value, mismatch)) from None

    def point(self, slot: Slot, address: int) -> None:
        """Gives an argument other memory."""
        if slot.map:
            slot.map.address = address
        else:
            self._write_integer(slot.offset, 8, address + slot.before_bytes)

    def address_in(self, slot: Slot) -> int:
        return slot.map.address if slot.map else int.from_bytes(self.bytes[slot.offset : slot.offset + 8], "little")

    def encode_maps(self, backend: Backend) -> None:
        """Writes the arguments whose bytes are a device's own: tensor maps and textures."""
        for offset, texture in self._textures.items():
            self._write_integer(offset, 8, texture.handle_for(backend, texture_uses(self._entry, offset)))
        for parameter in self._maps:
            self._write(parameter.offset, parameter.encode(backend))

    def writes(self, slot: Slot) -> bool:
        """Says whether the pointer is not `const`, or the kernel stores through it all the same."""
        return not slot.type.is_const or (not slot.map and slot.offset in write_set(self._entry).written)

    def may_write(self, slot: Slot) -> bool:
        return not slot.type.is_const or (not slot.map and slot.offset in write_set(self._entry).possibly_written)

    def overlap(self, first: int, second: int) -> bool:
        """Says whether two pointer parameters were given the same memory."""
        given: list[tuple[Slot, Any]] = [*((slot, array) for slot, array, _ in self.host_arguments), *self.buffers]
        arrays = {slot.parameter: array for slot, array in given if not slot.map}
        match arrays.get(first), arrays.get(second):
            case np.ndarray() as one, np.ndarray() as other:
                return share_memory(one, other)
            case DeviceArray() as one, DeviceArray() as other if one.backend is other.backend:
                ends = (item.memory.position + item.nbytes for item in (one, other))
                return max(one.memory.position, other.memory.position) < min(ends)
        return False

    def _put_reference(self, kind: CppType, offset: int, value: Any, path: str) -> None:
        if isinstance(value, Texture):
            self._put_texture(kind, offset, value)
            return
        if isinstance(kind, ArrayView):
            self._put_view(kind, Slot(offset, self._parameter, path, kind.pointer, view=kind), value)
        elif not isinstance(kind, Pointer):
            self._put_maps(kind, offset, [value], path, is_table=False)
        elif maps := maps_in(value):
            self._put_maps(kind.target, offset, maps, path, is_table=True)
        else:
            self._write_integer(offset, 8, self._address(Slot(offset, self._parameter, path, kind), value))

    def _address(self, slot: Slot, value: Any) -> int:
        is_strided, start = isinstance(value, Strided), value.offset if isinstance(value, ArrayPointer) else None
        value = value.array if isinstance(value, Strided | ArrayPointer) else value
        if value is None:
            self.sizes[slot.offset] = 0
            return 0
        array = self._take(slot, value, strided=is_strided, strided_on_host=False)
        if isinstance(array, StridedArray):
            start, array = array.start or None, array.span
        if array is not None:
            on_device = isinstance(array, DeviceArray)
            dtype = device_dtype(slot.type.target, array.dtype, array.size, on_device=on_device)
            return self._place(slot, array, dtype, start)
        # A NumPy record's pointer field holds a `buffer.address`.
        if slot.type.takes_integers or (isinstance(value, np.uint64) and slot.path):
            return to_integer(value, integer_range(64, True, either_sign=True))
        raise _not_an_array("an array, a DeviceBuffer or None", value)

    def _put_view(self, view: ArrayView, slot: Slot, value: Any) -> None:
        if value is None and not any(view.extents):  # It is empty.
            self.sizes[slot.offset] = 0
            return
        if (taken := self._take(slot, value, strided=True, strided_on_host=True)) is None:
            raise _not_an_array("an array or a DeviceBuffer", value)
        array, start, strides = taken[:2] + taken[3:] if isinstance(taken, StridedArray) else (taken, 0, None)
        dtype = element_dtype(view, array.dtype, on_device=isinstance(array, DeviceArray))
        if isinstance(array, np.ndarray):
            array, start, strides = host_form(view, array, dtype)
        axes = packed_axes(view, dtype.itemsize, tuple(taken.shape), strides)
        self._write(slot.offset, self._place(slot, array, dtype, start or None).to_bytes(8, "little") + axes)

    def _take(self, slot: Slot, value: Any, **strides: bool) -> DeviceArray | StridedArray | Array | None:
        """Returns any library's array as one of ours, or None for what is not an array."""
        if loan := frameworks.borrow(value, **strides):
            self._note_loan(slot, loan)
            value = loan.strided or loan.array
        if isinstance(span := value.span if isinstance(value, StridedArray) else value, DeviceArray):
            if self._backend and span.backend is not self._backend:
                problem = (
                    f"is {'an array' if loan else 'a buffer'} on {span.backend.spec}, but the launch is on "
                    f"{self._backend.spec}"
                )
                raise Mismatch(problem, "Copy it over, with `to_device(buffer)`.")
            self.own += [] if loan else [span]
            return value
        if not isinstance(value, HOST_MEMORY):
            return None
        self.own.append(host := _plain_array(value))
        return host

    def _place(self, slot: Slot, array: DeviceArray | Array, dtype: DType, start: int | None) -> int:
        """Notes the bounds of a pointer to element `start`, or to the first. Returns its address, if that is known."""
        slot = slot._replace(before_bytes=(start or 0) * dtype.itemsize)
        self.sizes[slot.offset] = array.size * dtype.itemsize - slot.before_bytes
        if self.sizes[slot.offset] < 0:
            raise Mismatch("points past the end of an array that has since shrunk")
        if start is not None:
            self.sizes[slot.offset + BEFORE] = slot.before_bytes
        if isinstance(array, DeviceArray):
            self.buffers.append((slot, array))
            return array.address + slot.before_bytes
        self.host_arguments.append(HostArgument(slot, array, dtype))
        return 0

    def _put_texture(self, kind: CppType, offset: int, texture: Texture) -> None:
        if not ((isinstance(kind, Scalar) and kind.dtype == np.uint64) or getattr(kind, "takes_integers", False)):
            raise Mismatch("cannot take a Texture", "Declare it `cudaTextureObject_t`, or pass the array.")
        texture.choose(texture_uses(self._entry, offset))
        self._textures[offset] = texture
        self.own.append(texture)

    def _note_loan(self, slot: Slot, loan: Loan) -> None:
        self.loans.append(loan)
        if not self.writes(slot):
            return
        if loan.is_read_only:
            cure = "Pass a buffer." if slot.type.is_const else f"Pass a buffer, or {slot.to_make_const}."
            raise Mismatch(
                "may be written, but the array is read-only", "Make the map over a buffer." if slot.map else cure
            )
        self.written_loans.append(loan)
        self.written_offsets.add(slot.offset)

    def _put_maps(self, kind: CppType | None, offset: int, maps: list[TensorMap], path: str, is_table: bool) -> None:
        function, parameter = self._entry.function, MapParameter(offset, is_table)
        within = offset - function.parameter_offsets[self._parameter]
        use = use_of(self._entry.build.binary.program, function, self._parameter, within)
        if use.is_on_stack and not is_table:
            cure = "Declare it `const __grid_constant__`, and pass it on by reference."
            raise Mismatch("is copied to each thread's own memory, where TMA cannot reach it", cure)
        for tensor_map in maps:
            check_type(kind, tensor_map)
            argument = MapArgument(tensor_map)
            pointer = Pointer("", None, is_const=not use.may_be_written)
            argument.address = self._address(Slot(offset, self._parameter, path, pointer, argument), tensor_map.array)
            if self.sizes.pop(offset) < tensor_map.span_bytes:
                raise Mismatch("is a map of an array that has since shrunk", "Make the map again.")
            parameter.maps.append(argument)
        if is_table:
            self.sizes[offset] = len(maps) * MAP_BYTES
            self.own.append(parameter)
        else:
            self.sizes |= {offset + fact: number for fact, number in maps[0].tiling.facts.items()}
        self._maps.append(parameter)


def host_array_of(is_written: bool, may_be_strided: bool, value: Any) -> Array:
    """Returns NumPy's view of memory that a launch is about to use. Raises `LookupError` if that is not the host's."""
    if loan := frameworks.borrow(value, strided_on_host=may_be_strided):
        if is_written and loan.is_read_only:
            raise LookupError
        if is_written and loan.note_write:
            loan.note_write()
        value = loan.array
    if not isinstance(value, HOST_MEMORY):
        raise LookupError
    return _plain_array(value)


def _plain_array(value: Any) -> Array:
    return unmasked(value) if isinstance(value, np.ndarray) else np.asarray(memoryview(value))


def _not_an_array(wanted: str, value: Any) -> Mismatch:
    cure = "Make it one with np.array(...)." if type(value) in (list, tuple, range) else ""
    return Mismatch(f"needs {wanted}, but got {describe(value)}", cure)


def _wrong_count(entry: Entry, given: int) -> ArgumentError:
    expected = len(entry.types)
    missing = ", ".join(f"`{item.declaration}`" for item in entry.parameters[given:])
    return ArgumentError(
        f"{entry.name} takes {counted(expected, 'argument')}, but got {given}"
        + (f": nothing for {missing}" if missing else "")
        + f"\n  {entry.signature}"
    )
