"""Writes Python values as their C++ types lie in memory."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from nbgpu.compiler.cpp_types import ArrayView, CppType, FixedArray, Member, Pointer, Scalar, Struct, WideInteger
from nbgpu.runtime.arguments.elements import is_map_type
from nbgpu.runtime.scalars import Mismatch, integer_range, scalar_bytes, to_integer
from nbgpu.runtime.tensor_map import TensorMap
from nbgpu.runtime.texture import Texture
from nbgpu.sizes import ceil_div
from nbgpu.wording import describe


class ValuePacker:
    """Owns the packed bytes. A subclass deals with the values that refer to memory."""

    def __init__(self, size_bytes: int) -> None:
        self.bytes = bytearray(size_bytes)

    def _put_reference(self, kind: CppType, offset: int, value: Any, path: str) -> None:
        raise Mismatch("refers to memory")

    def _put(self, kind: CppType, offset: int, value: Any, path: str) -> None:
        try:
            match kind:
                case _ if isinstance(kind, Pointer) or isinstance(value, TensorMap | Texture):
                    self._put_reference(kind, offset, value, path)
                case ArrayView() if not is_by_fields(value):
                    self._put_reference(kind, offset, value, path)
                case Scalar():
                    self._write(offset, scalar_bytes(kind, value))
                case Struct() if is_map_type(kind) and not isinstance(value, bytes | bytearray):
                    cure = "Make one with nbgpu.TensorMap(array, box)."
                    raise Mismatch(f"needs a TensorMap, but got {describe(value)}", cure)
                case WideInteger():
                    self._write_integer(offset, 16, to_integer(value, integer_range(128, kind.is_signed)))
                case FixedArray():
                    self._put_array(kind.element, kind.shape, offset, value, path)
                case Struct():
                    self._put_struct(kind, offset, value, path)
        except Mismatch as mismatch:
            mismatch.path = mismatch.path or path
            raise

    def _write(self, offset: int, content: bytes) -> None:
        self.bytes[offset : offset + len(content)] = content

    def _write_integer(self, offset: int, size_bytes: int, value: int) -> None:
        self._write(offset, value.to_bytes(size_bytes, "little", signed=value < 0))

    def _put_array(self, element: CppType, shape: tuple[int, ...], offset: int, value: Any, path: str) -> None:
        if not shape:
            self._put(element, offset, value, path)
            return
        if isinstance(value, str | bytes) and element.size_bytes == 1:
            value = list((value.encode() if isinstance(value, str) else value).ljust(shape[0], b"\0"))
        if not _is_sequence(value) or len(value) != shape[0]:
            got = f"{len(value)}" if _is_sequence(value) else describe(value)
            raise Mismatch(f"needs {shape[0]} values, but got {got}", path=path)
        stride = FixedArray("", element, shape[1:]).size_bytes
        for index, item in enumerate(value):
            self._put_array(element, shape[1:], offset + index * stride, item, f"{path}[{index}]")

    def _put_struct(self, struct: Struct, offset: int, value: Any, path: str) -> None:
        is_raw = isinstance(value, bytes | bytearray) or (isinstance(value, np.void | np.ndarray) and not struct.fields)
        if is_raw:
            content = bytes(value) if isinstance(value, bytes | bytearray) else value.tobytes()
            if len(content) == struct.size_bytes:
                self._write(offset, content)
                return
        for item, given in _match_fields(struct, _record_as_dict(value)):
            if item.bits is None:
                self._put(item.type, offset + item.offset, given, f"{path}.{item.name}")
            else:
                self._put_bits(item, item.bits, offset + item.offset, given, f"{path}.{item.name}")

    def _put_bits(self, item: Member, bits: range, offset: int, value: Any, path: str) -> None:
        assert isinstance(item.type, Scalar)
        try:
            number = to_integer(value, integer_range(len(bits), item.type.dtype.kind == "i", item.type.either_sign))
        except Mismatch as mismatch:
            mismatch.path = path
            raise
        shifted = number % (1 << len(bits)) << bits.start
        for index, byte in enumerate(shifted.to_bytes(ceil_div(bits.stop, 8), "little")):
            self.bytes[offset + index] |= byte


def plain_bytes(kind: CppType, value: Any) -> bytes:
    """Packs a value that refers to no memory."""
    packer = ValuePacker(kind.size_bytes)
    packer._put(kind, 0, value, "")
    return bytes(packer.bytes)


def field_values(struct: Struct) -> Callable[[Any], tuple[Any, ...]]:
    """Returns what lists a value's fields in order, for a struct with no unions."""
    names = tuple(item.name for item in struct.fields)
    from_dict = operator.itemgetter(*names)

    def values(value: Any) -> tuple[Any, ...]:
        if type(value) is dict and len(value) == len(names) > 1:
            return from_dict(value)
        if isinstance(value, tuple | list) and len(value) == len(names) and getattr(value, "_fields", names) == names:
            return tuple(value)
        return tuple(given for _, given in _match_fields(struct, _record_as_dict(value)))

    return values


def is_by_fields(value: Any) -> bool:
    """A view is a struct too, and so takes a dict or a tuple in place of an array."""
    return isinstance(value, Mapping) or type(value) is tuple


def _record_as_dict(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.void) and value.dtype.names is not None and value.size == 1:
        record = np.asarray(value).reshape(())[()]
        return {name: record[name] for name in value.dtype.names}
    return value


def _is_sequence(value: Any) -> bool:
    return isinstance(value, tuple | list | range) or (isinstance(value, np.ndarray) and value.ndim > 0)


def _match_fields(struct: Struct, value: Any) -> list[tuple[Member, Any]]:
    names = [item.name for item in struct.fields]
    if isinstance(value, complex | np.complexfloating) and len(names) == 2:
        value = (value.real, value.imag)
    if hasattr(value, "_fields") and set(value._fields) == set(names):
        value = value._asdict()
    if isinstance(value, Mapping):
        if unknown := [str(name) for name in value if name not in names]:
            raise Mismatch(f"has no field `{unknown[0]}`", f"Its fields are: {', '.join(names)}.")
        if missing := [item.name for item in struct.fields if item.name not in value and not item.overlaps]:
            raise Mismatch(f"needs a value for {', '.join(f'`{name}`' for name in missing)}")
        given = [item for item in struct.fields if item.name in value]
        for first, second in ((a, b) for a in given if a.overlaps for b in given if a is not b and not b.bits):
            if first.offset <= second.offset < first.offset + first.type.size_bytes:
                raise Mismatch(f"keeps `{first.name}` and `{second.name}` in a union: give only one of them")
        return [(item, value[item.name]) for item in given]
    if not _is_sequence(value):
        wanted = "a dict, a tuple or a NumPy record" if names else f"{struct.size_bytes} bytes, or () if it is empty"
        raise Mismatch(f"needs {wanted}, but got {describe(value)}")
    # As in C++, a tuple fills the first alternative of a union.
    fields: list[Member] = []
    for item in struct.fields:
        if not (item.overlaps and fields and item.offset < fields[-1].offset + fields[-1].type.size_bytes):
            fields.append(item)
    if len(fields) == 1 and len(value) != 1:  # A wrapper, such as `cuda::std::array`.
        value = [value]
    if len(value) != len(fields) or (not fields and struct.size_bytes > 1):
        raise Mismatch(f"needs {len(fields)} values ({', '.join(item.name for item in fields)}), but got {len(value)}")
    return list(zip(fields, value))
