"""Writes the Python function that launches kernels of one signature.

Each step in it shows in a launch's time. So the commonest launches are found in nested dictionaries, which takes less
than making and hashing a tuple.
"""

import functools
import struct
import textwrap
from collections.abc import Collection, Iterator, Sequence
from types import CodeType
from typing import Any, NamedTuple

import numpy as np

from nbgpu.backend import Backend
from nbgpu.compiler.build import Entry
from nbgpu.compiler.cpp_types import ArrayView, CppType, FixedArray, Pointer, Scalar, Struct
from nbgpu.ptx.tensor_maps import MAP_BYTES
from nbgpu.runtime.arguments.aliasing import restrictions
from nbgpu.runtime.arguments.elements import is_map_type
from nbgpu.runtime.arguments.textures import texture_uses
from nbgpu.runtime.arguments.values import field_values, plain_bytes, sequence_values
from nbgpu.runtime.scalars import plain_number
from nbgpu.runtime.texture import Texture

CODES = {"i1": "b", "u1": "B", "i2": "h", "u2": "H", "i4": "i", "u4": "I", "i8": "q", "u8": "Q", "b1": "?"}
CODES |= {"f2": "e", "f4": "f", "f8": "d"}
# By code, what `struct` would pack wrongly or slowly: it takes a truth value or a float from anything.
UNUSUAL = dict.fromkeys("bBhHiIqQ", "type({0}) is not int") | {"?": "type({0}) is not bool"}
UNUSUAL |= dict.fromkeys("efd", "type({0}) is not float and type({0}) not in REALS")
CONSTANTS: dict[str, Any] = {"REALS": frozenset({int, np.float16, np.float32, np.float64}), "TEXTURE": Texture}
# Each view on the simulator has addresses of its own. A host array has none yet, and its overlaps are found later.
POSITION = "({0}.memory.position if type({0}) is BUFFER else {0}_address)"
MOST_ELEMENTS = 256  # A longer array of numbers is converted as a whole.

FUNCTION = """
def launch({parameters}*extra, grid_dim=None, block_dim=None, shared_mem_bytes=0, stream=None, **named):
    try:
        try:
            if named:
                {take_by_name}
                cache = thread.caches[(stream, *named.items()) if named else stream]
            else:
                cache = thread.cache if stream is None else thread.caches[stream]
            {flatten}
            if extra or OPEN_BLOCKS:
                raise LookupError
            {bound_call}
            {extract}
            {overlaps}
            if {misfits}:
                raise LookupError
            repeat = cache[REPEATS][block_dim, {kinds}]
            pack_all, record, block, handle, most_blocks, most_bytes, check_shape, run, takes_arrays, plan = repeat
            if type(grid_dim) is type(shared_mem_bytes) is int and 0 < grid_dim <= most_blocks and (
                0 <= shared_mem_bytes <= most_bytes
            ):
                pack_all(record, 0, {values}{sizes}grid_dim, 1, 1, block, shared_mem_bytes, handle)
            else:
                x, y, z, shared_bytes = check_shape(grid_dim, shared_mem_bytes)
                pack_all(record, 0, {values}{sizes}x, y, z, block, shared_bytes, handle)
        except Exception:
            pass
        else:
            if not (run({arrays}) if takes_arrays else run()):
                if plan and (go := plan.bound_call()):
                    promote(cache, plan, go, ({axes}), grid_dim, block_dim, shared_mem_bytes, {buffer_keys})
                return
        general([{names}*extra], named, grid_dim, block_dim, shared_mem_bytes, stream)
    except STOPS as error:
        note_error(error, [{names}*extra], named, grid_dim, block_dim, shared_mem_bytes)
        trim_traceback(error)
        raise
"""
BOUND_CALL = """if {all_buffers}:
    try:
        record, ending, call, {axes}= cache[grid_dim][block_dim][shared_mem_bytes]{lookups}
    except (KeyError, TypeError):
        pass
    else:
        {overlaps}
        pack(record, 0, {values}ending)
        if not (attention[0] or "torch" in MODULES and torch_streams.current() or call()):
            return
"""


class Leaf(NamedTuple):
    """A part of the arguments that `struct` packs as one item."""

    name: str  # Of the local variable that holds it.
    type: CppType
    offset: int
    code: str  # In `struct`'s notation.

    @property
    def is_array(self) -> bool:
        return isinstance(self.type, Pointer | ArrayView) or is_map_type(self.type)

    @property
    def is_integer(self) -> bool:
        return not self.is_array and self.code in "bBhHiIqQ?"


class Signature:
    """A kernel's parameters, with structs and arrays taken apart into leaves."""

    def __init__(self, entry: Entry, backend: Backend) -> None:
        self.names = [f"argument_{index}" for index in range(len(entry.types))]
        self.scope: dict[str, Any] = dict(CONSTANTS)  # What the function needs to take its arguments apart.
        self._entry, self._backend = entry, backend
        self._statements: list[str] = []
        self.leaves = [
            leaf
            for item in zip(self.names, entry.types, entry.function.parameter_offsets)
            for leaf in self._split(*item)
        ]
        self.arrays = [leaf for leaf in self.leaves if leaf.is_array]
        # What each view's extractor gives besides: its shape and strides, packed.
        self._axes = {leaf.name: f"{leaf.name}_axes, " for leaf in self.arrays if isinstance(leaf.type, ArrayView)}

    def layout(self, end: int) -> str:
        """Returns the `struct` format of the leaves, padded to `end`."""
        parts, position = ["<"], 0
        for leaf in self.leaves:
            parts.append(f"{leaf.offset - position}x{leaf.code}")
            position = leaf.offset + struct.calcsize(f"<{leaf.code}")
        return "".join(parts) + f"{end - position}x"

    def function(self, key_arguments: Collection[Leaf] | None) -> CodeType:
        """With `key_arguments`, the integers that a bound call depends on, the function looks for one."""
        arrays, names = [leaf.name for leaf in self.arrays], self.names
        pairs = [(names[first], names[second]) for first, second in restrictions(self._entry).pairs]
        all_buffers = " and ".join(f"type({name}) is BUFFER" for name in arrays) or "True"
        keys = [f"{name}.cache_key" for name in arrays]
        keys += [leaf.name for leaf in self.leaves if leaf in (key_arguments or ())]
        bound_call = BOUND_CALL.format(
            all_buffers=all_buffers,
            axes="".join(self._axes.values()),
            lookups="".join(f"[{key}]" for key in keys),
            values=self._values("{}.pointer"),
            overlaps=_indented(_overlap_test(pairs, "{}.pointer", "{}.layout.nbytes"), 8),
        )
        by_name = [
            f"if {name} is MISSING: {name} = named.pop(NAMES[{index}], MISSING)" for index, name in enumerate(names)
        ]
        blocks = {
            "take_by_name": f"if {names[-1]} is MISSING:\n    " + "\n    ".join(by_name) if names else "",
            "overlaps": _overlap_test(pairs, POSITION, "{}_size"),
            "flatten": "\n".join(self._statements),
            "bound_call": "" if key_arguments is None else bound_call,
            "extract": "\n".join(
                f"{x}_kind, {x}_address, {x}_size, {self._axes.get(x, '')}= {x}_extractors[type({x})]({x})"
                for x in arrays
            ),
        }
        source = FUNCTION.format(
            parameters=_listed("{}=MISSING", names) + "/, " * bool(names),
            names=_listed("{}", names),
            **{key: _indented(text, 16 if key == "take_by_name" else 12) for key, text in blocks.items()},
            misfits=" or ".join(self._partial_elements()) or "False",
            kinds=_listed("{}_kind", arrays),
            values=self._values("{}_address"),
            sizes=_listed("{}_size", arrays),
            arrays=_listed("{}", arrays),
            axes="".join(self._axes.values()),
            buffer_keys=_listed("{}", keys),
        )
        return _compile(source)

    def _values(self, address: str) -> str:
        return "".join(
            f"{(address if leaf.is_array else '{}').format(leaf.name)}, {self._axes.get(leaf.name, '')}"
            for leaf in self.leaves
        )

    def _partial_elements(self) -> Iterator[str]:
        """A `float4*` takes floats only in fours."""
        for name, kind, *_ in self.arrays:
            if isinstance(kind, Pointer) and kind.target and not isinstance(kind.target, Scalar):
                yield f"{name}_size % {max(kind.target.size_bytes, 1)}"

    def _split(self, name: str, kind: CppType, offset: int) -> Iterator[Leaf]:
        if isinstance(kind, Pointer):
            yield Leaf(name, kind, offset, "Q")
        elif isinstance(kind, ArrayView):
            yield Leaf(name, kind, offset, f"Q{kind.size_bytes - 8}s")
        elif is_map_type(kind):
            yield Leaf(name, kind, offset, f"{MAP_BYTES}s")
        elif isinstance(kind, Scalar) and kind.dtype == np.uint64 and (uses := texture_uses(self._entry, offset)):
            self.scope[f"{name}_key"] = (self._backend, uses)
            self._statements.append(
                f"{name}_handle = {name}.handles[{name}_key] if type({name}) is TEXTURE else {name}"
            )
            yield self._number(f"{name}_handle", kind, offset, "Q")
        elif isinstance(kind, Scalar) and (code := CODES.get(kind.dtype.str[1:])):
            yield self._number(name, kind, offset, code)
        elif parts := _parts(kind):
            inner = [f"{name}_{index}" for index in range(len(parts))]
            self.scope[f"{name}_split"] = field_values(kind) if isinstance(kind, Struct) else sequence_values
            as_it_is = f"{name} if type({name}) is tuple else " if len(parts) > 1 else ""
            self._statements.append(f"{_listed('{}', inner)}= {as_it_is}{name}_split({name})")
            for part, (part_kind, start) in zip(inner, parts):
                yield from self._split(part, part_kind, offset + start)
        else:
            self.scope[f"{name}_convert"] = functools.partial(plain_bytes, kind)
            self._statements.append(f"{name}_bytes = {name}_convert({name})")
            yield Leaf(f"{name}_bytes", kind, offset, f"{kind.size_bytes}s")

    def _number(self, name: str, kind: Scalar, offset: int, code: str) -> Leaf:
        self.scope[f"{name}_convert"] = functools.partial(plain_number, kind)
        self._statements.append(f"if {UNUSUAL[code].format(name)}: {name} = {name}_convert({name})")
        return Leaf(name, kind, offset, code)


def _parts(kind: CppType) -> list[tuple[CppType, int]]:
    """Returns the types and offsets within a struct or an array, if they can be packed one by one."""
    match kind:
        case Struct(_, _, fields) if not any(item.bits or item.overlaps for item in fields):
            return [(item.type, item.offset) for item in fields]
        case FixedArray(_, element, (count, *_)) if kind.size_bytes <= MOST_ELEMENTS * element.size_bytes:
            row = kind.row
            return [] if row.size_bytes == 1 else [(row, index * row.size_bytes) for index in range(count)]
    return []


def _overlap_test(pairs: Sequence[tuple[str, str]], start: str, size: str) -> str:
    """Returns statements that leave the fast path if the arrays of any pair overlap, until that has been reported."""
    if not pairs:
        return ""
    lines = [
        f"{name}_start = {start.format(name)}; {name}_end = {name}_start + {size.format(name)}"
        for name in sorted({name for pair in pairs for name in pair})
    ]
    tests = (f"0 < {one}_start < {other}_end and 0 < {other}_start < {one}_end" for one, other in pairs)
    return "\n".join([*lines, f"if ({' or '.join(tests)}) and not warned_of_overlap: raise LookupError"])


def _listed(pattern: str, subjects: Sequence[str]) -> str:
    return "".join(pattern.format(name) + ", " for name in subjects)


def _indented(text: str, width: int) -> str:
    return textwrap.indent(text, " " * width).lstrip()


@functools.lru_cache(maxsize=256)
def _compile(source: str) -> CodeType:
    return compile(source, "<launch>", "exec")
