"""C++ types, as far as passing a value needs them."""

import functools
import math
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np

from nbgpu.dtypes import SCALARS, DType


@dataclass(eq=False)
class Scalar:
    name: str
    dtype: DType
    either_sign: bool = False  # Plain `char`, an enum, or a PTX integer: the compiler does not say.

    @property
    def size_bytes(self) -> int:
        return self.dtype.itemsize


@dataclass(eq=False)
class WideInteger:
    """`__int128`, for which NumPy has no type."""

    name: str
    is_signed: bool
    size_bytes: int = 16


@dataclass(eq=False)
class Pointer:
    name: str
    target: "CppType | None"  # None is `void`.
    is_const: bool = False
    takes_integers: bool = False  # In bare PTX, a pointer and a 64-bit integer look alike.
    size_bytes: int = 8


@dataclass(eq=False)
class FixedArray:
    name: str
    element: "CppType"
    shape: tuple[int, ...]

    @property
    def size_bytes(self) -> int:
        return self.element.size_bytes * math.prod(self.shape)

    @property
    def row(self) -> "CppType":
        """The type of what one subscript gives."""
        return FixedArray("", self.element, self.shape[1:]) if self.shape[1:] else self.element


class Member(NamedTuple):
    name: str
    type: "CppType"
    offset: int
    bits: range | None = None  # For a bit field: which bits of the integer at `offset`.
    overlaps: bool = False  # It is one alternative of a union.


@dataclass(eq=False)
class Struct:
    name: str
    size_bytes: int
    fields: list[Member] = field(default_factory=list)


@dataclass(eq=False, kw_only=True)
class ArrayView(Struct):
    """A `gpu::Tensor`, a `span` or an `mdspan`: a struct that one array can fill."""

    pointer: Pointer
    extents: tuple[int | None, ...]  # None where the array decides.
    layout: str  # "stride"; "right" or "left", as for an mdspan; or "flat" for a span.
    index: DType  # Of the extents and strides that it holds.


CppType: TypeAlias = Scalar | WideInteger | Pointer | FixedArray | Struct


class Parameter(NamedTuple):
    name: str  # Empty where it has none, or where it has not been looked up.
    type: CppType

    @property
    def declaration(self) -> str:
        if "(*)" in self.type.name:
            return self.type.name.replace("(*)", f"(*{self.name})", 1)
        return f"{self.type.name} {self.name}".strip()


def shape_and_element(kind: CppType) -> tuple[tuple[int, ...], CppType]:
    """Takes apart an array of arrays, as a `typedef` makes one. What is no array has the shape ()."""
    shape: tuple[int, ...] = ()
    while isinstance(kind, FixedArray):
        shape, kind = shape + kind.shape, kind.element
    return shape, kind


def _vector(name: str, component: str, count: int) -> Struct:
    scalar = Scalar(component, SCALARS[component])
    fields = [Member(letter, scalar, index * scalar.size_bytes) for index, letter in enumerate("xyzw"[:count])]
    return Struct(name, count * scalar.size_bytes, fields)


VECTOR_COMPONENTS = {
    **{name: name for name in ("short", "int", "long", "float", "double")},
    **{f"u{name}": f"unsigned {name}" for name in ("char", "short", "int", "long")},
    "char": "signed char",
    "longlong": "long long",
    "ulonglong": "unsigned long long",
}
# The types that need no description from the compiler.
KNOWN: dict[str, CppType] = {
    **{name: Scalar(name, dtype, either_sign=name == "char") for name, dtype in SCALARS.items()},
    **{f"{stem}{n}": _vector(f"{stem}{n}", part, n) for stem, part in VECTOR_COMPONENTS.items() for n in (1, 2, 3, 4)},
    "__half2": _vector("__half2", "__half", 2),
    "__nv_bfloat162": _vector("__nv_bfloat162", "__nv_bfloat16", 2),
}


@functools.lru_cache(maxsize=1024)
def dtype_of(kind: CppType) -> DType:
    """Returns the NumPy type with the same layout. A pointer is a uint64, and a bit field is left as padding."""
    match kind:
        case Scalar(_, dtype):
            return dtype
        case Pointer():
            return np.dtype(np.uint64)
        case WideInteger():
            return np.dtype((np.uint64, 2))
        case FixedArray(_, element, shape):
            return np.dtype((dtype_of(element), shape))
    fields = {item.name: item for item in kind.fields if item.bits is None}
    return np.dtype(
        {
            "names": list(fields),
            "formats": [dtype_of(item.type) for item in fields.values()],
            "offsets": [item.offset for item in fields.values()],
            "itemsize": kind.size_bytes,
        }
    )


@functools.lru_cache(maxsize=1024)
def component_of(kind: CppType) -> Scalar | None:
    """Returns the one scalar type that `kind` is made of, with no gaps, as `float4` is of `float`."""
    match kind:
        case Scalar():
            return kind
        case Pointer() | WideInteger():
            return Scalar(kind.name, np.dtype(np.uint64), either_sign=True)
        case FixedArray(_, element):
            return component_of(element)
    components = [None if item.bits else component_of(item.type) for item in kind.fields]
    is_full = sum(item.type.size_bytes for item in kind.fields) == kind.size_bytes
    if (
        is_full
        and components
        and all(item and components[0] and item.dtype == components[0].dtype for item in components)
    ):
        return components[0]
    return None
