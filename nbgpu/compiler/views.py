"""Recognizes `gpu::Tensor`, `span` and `mdspan`, which all hold a pointer, then any open extents, then any strides."""

import re

import numpy as np

from nbgpu.compiler.cpp_types import ArrayView, CppType, FixedArray, Member, Pointer, Scalar, Struct
from nbgpu.dtypes import SCALARS, DType
from nbgpu.sizes import round_up

OPEN_EXTENT = 2**64 - 1  # `dynamic_extent`.
SCOPE = r"(?:\w+::)*"
TENSOR = re.compile(r"(?:gpu::)?Tensor<(?P<element>.+), ?(?P<rank>\d), ?(?P<index>[^,]+)>")
SPAN = re.compile(r"(?:cuda::std::(?:\w+::)?)?span<(?P<element>.+), ?(?P<extents>\d+)(?:ul|UL|ull|ULL)>")
MDSPAN = re.compile(
    rf"{SCOPE}mdspan<(?P<element>.+?), ?{SCOPE}extents<(?P<index>[^,>]+)(?P<extents>[^<>]*)> ?, ?"
    rf"{SCOPE}layout_(?P<layout>left|right|stride), ?{SCOPE}\w+_accessor<.*>"
)
POINTER_BYTES = 8


def match_view(spelling: str) -> re.Match[str] | None:
    return TENSOR.fullmatch(spelling) or SPAN.fullmatch(spelling) or MDSPAN.fullmatch(spelling)


def view_of(match: re.Match[str], pointer: Pointer, index: DType | None = None) -> ArrayView:
    """Lays out the type that `match` spells. `index` is for a spelling that hides the type of its extents."""
    parts = match.groupdict()
    index = index or SCALARS.get(parts.get("index", "unsigned long long"), np.dtype(np.int64))
    if match.re is TENSOR:
        extents: tuple[int | None, ...] = (None,) * int(parts["rank"])
    else:
        extents = tuple(
            None if size == OPEN_EXTENT else size for size in map(int, re.findall(r"\d+", parts["extents"]))
        )
    layout = {TENSOR: "stride", SPAN: "flat"}.get(match.re) or parts["layout"]
    fields = plain_fields(pointer, extents, layout, index)
    end = fields[-1].offset + fields[-1].type.size_bytes
    name = _tidied(match[0], parts["element"], pointer.name.removesuffix("*"))
    return ArrayView(
        name, round_up(end, POINTER_BYTES), fields, pointer=pointer, extents=extents, layout=layout, index=index
    )


def plain_fields(pointer: Pointer, extents: tuple[int | None, ...], layout: str, index: DType) -> list[Member]:
    """Returns what a view holds, without the library's nesting."""
    fields, end = [Member("data", pointer, 0)], POINTER_BYTES
    for name, count in (("shape", extents.count(None)), ("stride", len(extents) * (layout == "stride"))):
        if count:
            numbers = FixedArray("", number := Scalar(index.name, index), (count,))
            fields.append(Member("size", number, end) if layout == "flat" else Member(name, numbers, end))
            end += count * index.itemsize
    return fields


def as_view(struct: Struct, spelling: str = "") -> Struct:
    """Takes a struct from debug information, and returns it as a `ArrayView` if it is one.

    Such a name keeps the aliases that the source used, so a symbol's `spelling` is better, where there is one.
    """
    parts = list(_flattened(struct))
    if not spelling:
        # The alias `dextents` comes out as `type`, but the extents' own struct has its true name.
        extents = next((item.name for item in parts if item.name.startswith("extents<")), "")
        spelling = re.sub(r"(?<=,) ?\w+(?=, ?layout_)", extents, struct.name) if extents else struct.name
    match = match_view(spelling)
    pointer = next((item for item in parts if not isinstance(item, Struct)), None)
    if not match or not isinstance(pointer, Pointer) or not pointer.target:
        return struct
    view = view_of(match, pointer, next((item.dtype for item in parts if isinstance(item, Scalar)), None))
    if view.size_bytes != struct.size_bytes or (
        match.re is TENSOR and [item.name for item in struct.fields] != ["data", "shape", "stride"]
    ):
        return struct
    view.fields = struct.fields
    return view


def _flattened(kind: CppType) -> list[CppType]:
    inner = [item.type for item in kind.fields] if isinstance(kind, Struct) else []
    inner += [kind.element] if isinstance(kind, FixedArray) else []
    return [kind, *(part for item in inner for part in _flattened(item))]


def _tidied(spelling: str, element: str, usual_element: str) -> str:
    """Spells the type as people do, with no default arguments."""
    name = re.sub(
        r", ?(\w+::)*default_accessor<.*(?=>$)", "", spelling.replace(f"<{element},", f"<{usual_element},", 1)
    )
    name = re.sub(r"(?<=\d)[uU][lL]+\b", "", re.sub(r"cuda::std::(__\w+::)?", "", name))
    name = re.sub(r", ?", ", ", name).replace(str(OPEN_EXTENT), "dynamic_extent").replace(" >", ">")
    name = re.sub(r"extents<([^,>]+)((, dynamic_extent)+)>", lambda m: f"dextents<{m[1]}, {m[2].count(',')}>", name)
    name = re.sub(r", (long long|dynamic_extent|layout_right)>$", ">", name)
    return f"gpu::{name}" if name.startswith("Tensor") else name
