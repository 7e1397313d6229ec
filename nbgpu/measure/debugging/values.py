"""Turns a variable's bytes into an array of its own type. A fragment or a swizzled tile becomes its matrix."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from nbgpu.compiler.cpp_types import KNOWN, CppType, FixedArray, Scalar, Struct, dtype_of
from nbgpu.dtypes import Array, DType
from nbgpu.errors import ArgumentError
from nbgpu.runtime.arguments.elements import is_map_type
from nbgpu.simulator.instructions.tensor.fragments import mma_layout, wmma_layout
from nbgpu.sizes import WARP_SIZE, WARPGROUP_WARPS

Masked = np.ma.MaskedArray[Any, DType]
MMA = re.compile(r"Fragment<[^,]*?(a|b|accumulator|[012])E?\)?,([^,]+),(\d+),(\d+)>")
WGMMA = re.compile(r"Accumulator<([^,]+),(\d+)>|Fragment<([^,]+)>")
WMMA = re.compile(r"fragment<[^,]*?(matrix_a|matrix_b|accumulator)[^,]*,(\d+),(\d+),(\d+),([^,]+),[^,]*>")
TILE = re.compile(r"SharedTile<[^,]+,(\d+),(\d+),(\d+)>")
PTX_TYPES = {"float16": "f16", "bfloat16": "bf16", "float32": "f32", "float64": "f64", "int32": "s32"}
WGMMA_WARP_ROWS = 16


class Values(Masked):
    """NumPy would print a masked float32 with 17 digits, and its mask as a second table."""

    def __str__(self) -> str:
        if self.dtype.names is not None:
            return super().__str__()
        data = self.data.astype(np.float32) if self.dtype.type.__module__ == "ml_dtypes" else self.data
        words = np.where(np.ma.getmaskarray(self), "--", data.astype(str))
        width = int(np.strings.str_len(words).max(initial=0))
        return np.array2string(words, formatter={"all": lambda word: str(word).rjust(width)})

    def __repr__(self) -> str:
        return str(self)


class Held(NamedTuple):
    """A variable at one moment. `data` has a row of bytes for each thread, or is just one row if they share it."""

    type: CppType
    data: Array
    is_known: Array  # For each byte.
    start: int | None = None  # In a thread's stack, or in shared memory, if it lies there in one place.

    @property
    def is_shared(self) -> bool:
        return self.data.ndim == 1


class MatrixDistribution(NamedTuple):
    """How some threads hold a matrix between them."""

    dtype: DType
    holders: Array  # For each element of the matrix: its thread among them.
    offsets: Array  # ... and where it is in that thread's bytes.

    @property
    def thread_count(self) -> int:
        return int(self.holders.max()) + 1


class Cells(NamedTuple):
    """Where each element of a variable's value comes from."""

    dtype: DType
    threads: Array | None  # None for a shared variable.
    offsets: Array
    team: int = 1  # For how many threads the first axis has one item.


def cells_of(held: Held, members: Sequence[str] = (), name: str = "") -> Cells:
    kind, offsets = _follow(held.type, members, name)
    if held.is_shared:
        dtype, offsets = arrangement(held.type, members, name)
        return Cells(dtype, None, offsets)
    count, fragment = len(held.data), fragment_of(kind)
    if fragment and count >= fragment.thread_count:
        team, offsets = fragment.thread_count, offsets[..., None, None] + fragment.offsets
        firsts = np.arange(0, count - team + 1, team).reshape(-1, *[1] * offsets.ndim)
        threads, offsets = np.broadcast_arrays(firsts + fragment.holders, offsets)
        return Cells(fragment.dtype, threads, offsets, team)
    dtype, offsets = arrangement(held.type, members, name)
    threads, offsets = np.broadcast_arrays(np.arange(count).reshape(-1, *[1] * offsets.ndim), offsets)
    return Cells(dtype, threads, offsets)


def decode(held: Held, members: Sequence[str] = (), name: str = "") -> Masked:
    """What nothing has written is masked. `members` picks a part of a struct."""
    dtype, threads, offsets, _ = cells_of(held, members, name)
    columns = offsets[..., None] + np.arange(dtype.itemsize)
    data, is_known = (
        plane[columns] if threads is None else plane[threads[..., None], columns]
        for plane in (held.data, held.is_known)
    )
    values = (
        np.ndarray(offsets.shape, dtype, np.ascontiguousarray(data)) if data.size else np.zeros(offsets.shape, dtype)
    )
    mask = np.zeros(values.shape, np.ma.make_mask_descr(dtype))
    _fill_mask(mask, is_known, dtype)
    if dtype.fields and (wider := _without_small_floats(dtype)) != dtype:
        values, dtype = values.astype(wider), wider
    with np.errstate(over="ignore"):  # NumPy's filler for a float does not fit in a half.
        filler: Any = None if dtype.kind in "biuf" else np.zeros((), dtype)
        return Values(values, mask, fill_value=filler)


def arrangement(kind: CppType, members: Sequence[str], name: str) -> tuple[DType, Array]:
    """Returns the type of a variable's elements, and the offset of each in an array of the variable's shape."""
    kind, offsets = _follow(kind, members, name)
    if isinstance(kind, Struct) and (match := TILE.fullmatch(_spelling(kind))) and kind.fields:
        rows, columns, swizzle_bytes = map(int, match.groups())
        dtype, panel_bytes = dtype_of(kind.fields[0].type).base, swizzle_bytes or 16
        row, column = np.indices((rows, columns))
        panel, within = np.divmod(column * dtype.itemsize, panel_bytes)
        swizzled = within ^ row % 8 * (panel_bytes // 16) // 8 * 16
        return dtype, offsets[..., None, None] + (panel * rows + row) * panel_bytes + swizzled
    dtype = dtype_of(kind)
    return dtype.base, offsets[..., *[None] * dtype.ndim] + _steps(dtype.shape, dtype.base.itemsize)


def fragment_of(kind: CppType) -> MatrixDistribution | None:
    if not isinstance(kind, Struct) or not {"registers", "x"} & {item.name for item in kind.fields}:
        return None
    name, warps = _spelling(kind), 1
    if (match := MMA.fullmatch(name)) and (dtype := _element_type(match[2])):
        role = {"a": "a", "0": "a", "b": "b", "1": "b"}.get(match[1], "c")
        layout = mma_layout(role, int(match[3]), int(match[4]), "", 8 * dtype.itemsize)
    elif (match := WGMMA.fullmatch(name)) and (dtype := _element_type(match[1] or match[3])):
        role, columns = ("c", int(match[2])) if match[2] else ("a", 32 // dtype.itemsize)
        layout, warps = mma_layout(role, WGMMA_WARP_ROWS, columns, "", 8 * dtype.itemsize), WARPGROUP_WARPS
    elif (match := WMMA.fullmatch(name)) and (dtype := _element_type(match[5])):
        role, shape = match[1][-1].replace("r", "c"), (int(match[2]), int(match[3]), int(match[4]))
        layout = wmma_layout(role, shape, PTX_TYPES.get(dtype.name, "s8"))
    else:
        return None
    lanes, places = np.divmod(layout.holders.reshape(layout.shape[1:]), len(layout.places) // WARP_SIZE)
    if (places.max() + 1) * dtype.itemsize > kind.size_bytes:
        return None
    holders = np.concatenate([lanes + warp * WARP_SIZE for warp in range(warps)])
    return MatrixDistribution(dtype, holders, np.tile(places * dtype.itemsize, (warps, 1)))


def members_of(kind: CppType) -> list[tuple[str, ...]]:
    """Returns the paths to the parts of a variable that are arrays of numbers."""
    kind, _ = _follow(kind, (), "")
    if is_map_type(kind):  # Its bytes mean nothing to the user.
        return []
    if not isinstance(kind, Struct) or fragment_of(kind) or TILE.fullmatch(_spelling(kind)):
        return [()]
    return [(item.name, *rest) for item in kind.fields if item.bits is None for rest in members_of(item.type)]


def type_at(kind: CppType, members: Sequence[str]) -> CppType:
    """Returns the type of the elements of a part of a variable."""
    return _follow(kind, members, "")[0]


def _follow(kind: CppType, members: Sequence[str], name: str) -> tuple[CppType, Array]:
    """Goes through arrays, and into members. Returns the type that it comes to, and each one's offset."""
    offsets, members = np.zeros((), np.int64), list(members)
    while isinstance(kind, FixedArray) or members:
        if isinstance(kind, FixedArray):
            offsets = offsets[..., *[None] * len(kind.shape)] + _steps(kind.shape, kind.element.size_bytes)
            kind = kind.element
            continue
        fields = {item.name: item for item in kind.fields if item.bits is None} if isinstance(kind, Struct) else {}
        if (member := members.pop(0)) not in fields:
            cure = f"Its members are: {', '.join(fields)}." if fields else f"Its type is {kind.name}."
            raise ArgumentError(f"`{name}` has no member `{member}`\n  {cure}")
        kind, offsets, name = fields[member].type, offsets + fields[member].offset, f"{name}.{member}"
    return kind, offsets


def _without_small_floats(dtype: DType) -> DType:
    """NumPy cannot mask a record with a bfloat16 or an fp8 in it. Those become float32."""
    if dtype.subdtype:
        return np.dtype((_without_small_floats(dtype.base), dtype.shape))
    if dtype.names is None:
        return np.dtype(np.float32) if dtype.type.__module__ == "ml_dtypes" else dtype
    fields = [(name, _without_small_floats(dtype[name])) for name in dtype.names]
    return dtype if all(dtype[name] == kind for name, kind in fields) else np.dtype(fields)


def _steps(shape: tuple[int, ...], size_bytes: int) -> Array:
    return np.arange(np.prod(shape, dtype=int)).reshape(shape) * size_bytes


def _fill_mask(mask: Array, is_known: Array, dtype: DType) -> None:
    """`is_known` has the shape of `mask`, and one more axis for the bytes."""
    if dtype.fields is None:
        mask[...] = ~is_known.all(axis=-1)
        return
    for name, (part, offset, *_) in dtype.fields.items():
        own = is_known[..., offset : offset + part.itemsize]
        _fill_mask(mask[name], own.reshape(*own.shape[:-1], *part.shape, part.base.itemsize), part.base)


def _spelling(kind: CppType) -> str:
    return re.sub(r"^(const |volatile )*(\w+::)*|(?<=[,<]) | (?=>)|\(\w[\w:]*\)", "", kind.name)


def _element_type(name: str) -> DType | None:
    plain = {"int8_t": "signed char", "uint8_t": "unsigned char", "half": "__half"}.get(name, name)
    kind = KNOWN["float"] if "tf32" in name.lower() else KNOWN.get(plain)
    return kind.dtype if isinstance(kind, Scalar) else None
