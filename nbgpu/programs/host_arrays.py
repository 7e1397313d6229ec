"""Finds the host array that an address lies in: a heap block, a global variable or a local one."""

import functools
import io
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from nbgpu.compiler.mangling import demangle, unqualified
from nbgpu.programs.loader import Loader

DebugEntry = Any  # A pyelftools DIE.
FRAME_RELATIVE = 0x91  # DW_OP_fbreg. GCC's frame base is the top of the frame.
LARGEST_FRAME_BYTES = 8 << 20


class HostArray(NamedTuple):
    name: str  # Empty for a heap block.
    start: int
    size_bytes: int


class HostArrays:
    def __init__(self, loader: Loader, library: Path) -> None:
        self._loader, self._library = loader, library
        self._locals = functools.cache(self._read_locals)

    def around(self, address: int) -> HostArray | None:
        """Returns None where the bounds are unknown, as for memory that another library allocated."""
        if (block := self._loader.heap_block(address)).size_bytes:
            return HostArray("", block.start, block.size_bytes)
        program = self._loader.program()
        if 0 <= address - program.start < program.size_bytes:
            return _holding(address, program.start, self._globals)
        stack = self._loader.stack()
        for frame in stack.frames[: stack.depth]:
            if 0 < frame.top - address <= LARGEST_FRAME_BYTES:
                return _holding(address, frame.top, self._locals(frame.offset))
        return None

    @functools.cached_property
    def _file(self) -> Any:
        from elftools.elf.elffile import ELFFile  # It is slow to import.

        return ELFFile(io.BytesIO(self._library.read_bytes()))

    @functools.cached_property
    def _globals(self) -> list[HostArray]:
        table = self._file.get_section_by_name(".symtab")
        return [
            HostArray(unqualified(demangle(symbol.name)), symbol["st_value"], symbol["st_size"])
            for symbol in (table.iter_symbols() if table else ())
            if symbol["st_info"]["type"] == "STT_OBJECT"
        ]

    @functools.cached_property
    def _debug_info(self) -> Any:
        return self._file.get_dwarf_info()

    def _read_locals(self, call: int) -> list[HostArray]:
        """Returns the variables of the function that makes a call, placed from the top of its frame."""
        for unit in self._debug_info.iter_CUs():
            for entry in unit.get_top_DIE().iter_children():
                if entry.tag == "DW_TAG_subprogram" and _attribute(entry, "low_pc") and _may_hold(entry, call):
                    return list(_variables(entry, call))
        return []


def _holding(address: int, origin: int, arrays: list[HostArray]) -> HostArray | None:
    """Variables of different scopes may share a place. The one that reaches furthest counts."""
    placed = (array._replace(start=origin + array.start) for array in arrays)
    holders = [array for array in placed if 0 <= address - array.start < array.size_bytes]
    return max(holders, key=lambda array: array.start + array.size_bytes, default=None)


def _may_hold(scope: DebugEntry, call: int) -> bool:
    """A scope in several pieces has no single start, and is taken to hold every call."""
    start, size_bytes = _attribute(scope, "low_pc"), _attribute(scope, "high_pc")
    return not size_bytes or 0 <= call - start < size_bytes


def _variables(scope: DebugEntry, call: int) -> Iterator[HostArray]:
    for entry in scope.iter_children():
        if entry.tag in ("DW_TAG_lexical_block", "DW_TAG_inlined_subroutine") and _may_hold(entry, call):
            yield from _variables(entry, call)
        location = _attribute(entry, "location")
        if isinstance(location, list) and location[0] == FRAME_RELATIVE and all(byte > 127 for byte in location[1:-1]):
            declared = _referred(entry, "abstract_origin") or entry
            name = (_attribute(declared, "name") or b"").decode(errors="replace")
            yield HostArray(name, _signed_leb128(location[1:]), _size_bytes(_referred(declared, "type")))


def _size_bytes(kind: DebugEntry) -> int:
    if kind is None:
        return 0
    if kind.tag == "DW_TAG_array_type":
        bounds = [_attribute(axis, "upper_bound") for axis in kind.iter_children()]
        counts = [bound + 1 if isinstance(bound, int) else 0 for bound in bounds]
        return math.prod(counts) * _size_bytes(_referred(kind, "type"))
    return _attribute(kind, "byte_size") or _size_bytes(_referred(kind, "type"))


def _attribute(entry: DebugEntry, name: str) -> Any:
    found = entry.attributes.get(f"DW_AT_{name}")
    return found.value if found else None


def _referred(entry: DebugEntry, name: str) -> DebugEntry:
    return entry.get_DIE_from_attribute(f"DW_AT_{name}") if f"DW_AT_{name}" in entry.attributes else None


def _signed_leb128(encoded: list[int]) -> int:
    value = sum((byte & 0x7F) << 7 * index for index, byte in enumerate(encoded))
    return value - (bool(encoded[-1] & 0x40) << 7 * len(encoded))
