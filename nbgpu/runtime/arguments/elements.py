"""Finds the pointers within a C++ type, and decides whether an array's elements suit one."""

import functools
from collections.abc import Iterator

import numpy as np

from nbgpu import dtypes
from nbgpu.compiler.cpp_types import ArrayView, CppType, FixedArray, Pointer, Scalar, Struct, component_of, dtype_of
from nbgpu.compiler.mangling import unqualified
from nbgpu.dtypes import DType
from nbgpu.runtime.scalars import Mismatch

CHARACTERS = ("char", "signed char", "unsigned char", "uint8_t", "int8_t")
ANY = Pointer("", None)


def is_map_type(kind: CppType | None) -> bool:
    """Says whether it is CUDA's tensor map or ours. Other types of 128 bytes take a map too."""
    return isinstance(kind, Struct) and (
        kind.name.startswith("CUtensorMap") or any(item.name == "swizzle_" for item in kind.fields)
    )


def pointers_in(kind: CppType, offset: int = 0, name: str = "") -> Iterator[tuple[int, str, Pointer]]:
    """Gives the offset, name and type of each pointer within a value."""
    for start, path, part in parts_of(kind, offset, name):
        # The simulator's maps start with their address.
        yield start, path, part.pointer if isinstance(part, ArrayView) else part if isinstance(part, Pointer) else ANY


def parts_of(kind: CppType, offset: int = 0, name: str = "") -> Iterator[tuple[int, str, CppType]]:
    """The same, for each part that takes an array: a pointer, a view or a tensor map."""
    match kind:
        case _ if isinstance(kind, Pointer | ArrayView) or is_map_type(kind):
            yield offset, name, kind
        case Struct():
            for item in kind.fields:
                yield from parts_of(item.type, offset + item.offset, f"{name}.{item.name}")
        case FixedArray(_, element, (count, *_)) if any(parts_of(element)):
            row = kind.row
            for index in range(count):
                yield from parts_of(row, offset + index * row.size_bytes, f"{name}[{index}]")


def device_dtype(target: CppType | None, dtype: DType, size: int, *, on_device: bool) -> DType:
    """Returns how the elements must be laid out for the kernel: records may need C++'s padding."""
    layout, per_element = _layout(target, dtypes.native(dtype), on_device)
    if target and size % per_element:
        raise Mismatch(f"needs a multiple of {per_element} {dtype} elements, one {target.name} each, but got {size}")
    return layout


@functools.lru_cache(maxsize=1024)
def _layout(target: CppType | None, dtype: DType, on_device: bool) -> tuple[DType, int]:
    if dtype.hasobject:
        raise Mismatch("cannot take an array of Python objects")
    if target is None or (isinstance(target, Scalar) and unqualified(target.name) in ("char", "byte")):
        return dtype, 1
    if isinstance(target, Scalar) and target.name in CHARACTERS and dtype.kind in "bS":
        return dtype, 1
    innermost = target.element if isinstance(target, FixedArray) else target
    if dtype.names is not None and isinstance(innermost, Struct):
        padded = _arranged(innermost, dtype)
        if on_device and padded != dtype:
            is_unpadded = np.dtype([(name, dtype[name]) for name in dtype.names], align=True) == padded
            cure = "Make its dtype with np.dtype(fields, align=True)."
            raise Mismatch(
                f"needs records with C++'s padding, but the buffer has {dtype}",
                cure if is_unpadded else _cure(dtype_of(innermost), "buffer"),
            )
        return padded, target.size_bytes // padded.itemsize
    component = component_of(target)
    part = np.dtype(f"f{dtype.itemsize // 2}") if dtype.kind == "c" and not isinstance(target, Scalar) else dtype
    if component and _fits(component, part):
        return dtype, max(target.size_bytes // dtype.itemsize, 1)
    is_raw = dtype.type is np.void or (dtype == np.uint8 and component is None)
    if isinstance(innermost, Struct) and is_raw:
        return dtype, max(target.size_bytes // dtype.itemsize, 1)
    wanted = component.dtype if component else dtype_of(innermost)
    needs = f"{wanted} elements" if component else f"records like {innermost.name}"
    cure = _cure(wanted, "buffer" if on_device else "array")
    if isinstance(target, Scalar) and target.name in CHARACTERS:
        cure += " For raw bytes, declare it `char*` or `void*`."
    raise Mismatch(f"needs {needs}, but got {dtype}", cure)


def _fits(scalar: Scalar, dtype: DType) -> bool:
    return dtype == scalar.dtype or (scalar.either_sign and dtype.kind in "iu" and dtype.itemsize == scalar.size_bytes)


def _cure(dtype: DType, thing: str) -> str:
    return f"Create the {thing} with dtype={dtypes.spell(dtype)}."


def _arranged(struct: Struct, dtype: DType) -> DType:
    """Returns the user's record type with each field moved to where C++ has the field of that name."""
    fields = {item.name: item for item in struct.fields if item.bits is None}
    names = dtype.names or ()
    if not fields.keys() >= set(names) >= {name for name, item in fields.items() if not item.overlaps}:
        problem = f"needs records with the fields {', '.join(fields)}, but got {', '.join(names)}"
        raise Mismatch(problem, _cure(dtype_of(struct), "array"))
    formats = []
    for name in names:
        kind, given = fields[name].type, dtype[name]
        innermost = kind.element if isinstance(kind, FixedArray) else kind
        component = component_of(kind)
        if given.base.names is not None and isinstance(innermost, Struct):
            given = np.dtype((_arranged(innermost, given.base), given.shape))
        elif component is None or not (
            _fits(component, given.base) or (given.kind == "S" and component.name in CHARACTERS)
        ):
            given = np.dtype("V0")
        if given.itemsize != kind.size_bytes:
            problem = f"needs records whose field `{name}` is {kind.name}, but it is {dtype[name]}"
            raise Mismatch(problem, _cure(dtype_of(struct), "array"))
        formats.append(given)
    offsets = [fields[name].offset for name in names]
    return np.dtype({"names": list(names), "formats": formats, "offsets": offsets, "itemsize": struct.size_bytes})
