"""Reads parameter names, struct layouts and the places of variables from the debug information in PTX."""

import contextlib
import functools
import inspect
import io
import itertools
import re
import struct
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
from elftools.dwarf.die import DIE
from elftools.dwarf.dwarf_expr import DWARFExprParser
from elftools.dwarf.dwarfinfo import DebugSectionDescriptor, DwarfConfig, DWARFInfo

from nbgpu.compiler.cpp_types import KNOWN, CppType, FixedArray, Member, Parameter, Pointer, Scalar, Struct, WideInteger
from nbgpu.compiler.mangling import demangle, spelled_parameters
from nbgpu.compiler.scopes import DwarfLocation, LocalVariable, Scope
from nbgpu.compiler.views import as_view
from nbgpu.ptx.program import Program

DebugEntry = Any  # A debugging information entry: pyelftools' `DIE`, or None.
KINDS = {2: "b", 4: "f", 5: "i", 6: "i"}  # By DW_AT_encoding; the rest are unsigned.
BYTES_BEFORE_NAME = 24
FIRST_ADDRESS = 0x5A5A5A5A << 32  # Labels and symbols are numbered from here, so that a search of the bytes finds one.
INNER_SCOPES = ("lexical_block", "inlined_subroutine")
TRANSPARENT = ("typedef", "const_type", "volatile_type", "restrict_type")

_expression_parser = functools.cache(DWARFExprParser)


class DebugInfo:
    def __init__(self, program: Program) -> None:
        self.program = program
        self._addresses: dict[str, int] = {}
        self._list_offsets: dict[str, int] = {}
        self._location_lists = self._assemble(program.sections.get("debug_loc", ""))
        sections: dict[str, Any] = {name: None for name in inspect.signature(DWARFInfo).parameters if name != "config"}
        for name in ("debug_info", "debug_abbrev"):
            content = self._assemble(program.sections.get(name, ""))
            sections[f"{name}_sec"] = DebugSectionDescriptor(io.BytesIO(content), name, 0, len(content), 0)
        self._labels = {address: label for label, address in self._addresses.items()}
        self._content = sections["debug_info_sec"].stream.getvalue()
        self._units: list[Any] = (
            list(DWARFInfo(DwarfConfig(True, "x64", 8), **sections).iter_CUs()) if self._content else []
        )
        self._structs: dict[int, Struct] = {}

    def parameters(self, symbol: str) -> list[Parameter] | None:
        function = self._definition(symbol) or self._find("subprogram", symbol)
        if function is None:
            return None
        entries = _children(_origin(function), "formal_parameter")
        spellings = itertools.chain(spelled_parameters(symbol) or (), itertools.repeat(""))
        kinds = (self._complete(_target(entry)) for entry in entries)
        return [
            Parameter(_text(entry, "name"), as_view(kind, spelling) if isinstance(kind, Struct) else kind)
            for entry, kind, spelling in zip(entries, kinds, spellings)
        ]

    def variable(self, symbol: str) -> CppType | None:
        entry = self._find("variable", symbol)
        return None if entry is None else self._type(_target(entry))

    def local_variables(self, names: Collection[str]) -> list[Parameter]:
        entries = [entry for entry in self._entries if _tag(entry) == "variable" and _text(entry, "name") in names]
        return [Parameter(_text(entry, "name"), self._complete(_target(entry))) for entry in entries]

    def scope(self, symbol: str) -> Scope | None:
        """Returns a function's variables and inlined calls."""
        entry = self._definition(symbol)
        return None if entry is None else self._scope(entry)

    def outside_memory(self, symbol: str) -> set[tuple[int, int, str]]:
        """Returns the file's number, the line and the name of each variable of a function that has no address."""
        declared, in_memory = set[tuple[int, int, str]](), set[tuple[int, int, str]]()
        pending, seen = [self._definition(symbol)], set[int]()
        for entry in (item for item in pending if item is not None and item.offset not in seen):
            seen.add(entry.offset)
            if _tag(entry) in ("formal_parameter", "variable"):
                key = (
                    _number(origin := _origin(entry), "decl_file"),
                    _number(origin, "decl_line"),
                    _text(origin, "name"),
                )
                (in_memory if any(place.symbol for place in self._places(entry)) else declared).add(key)
            else:  # An inlined copy leaves out the variables that it has dropped.
                pending += [_origin(entry), *_children(entry, "formal_parameter", "variable", *INNER_SCOPES)]
        return declared - in_memory

    def _definition(self, symbol: str) -> DebugEntry:
        """An instance may have no name of its own, so this goes by the function's first label."""
        function = self.program.functions.get(symbol)
        label = re.search(r"(\S*func_begin\d+):", function.text) if function else None
        address = self._addresses.get(label[1] if label else "", FIRST_ADDRESS - 1)
        found = self._functions_near(address.to_bytes(8, "little"))
        return next((entry for entry in found if _number(entry, "low_pc") == address), None)

    def _assemble(self, text: str) -> bytes:
        def as_bytes(match: re.Match[str]) -> str:
            word = match[2]
            if word.isdecimal() or word.startswith("."):  # Such as `.debug_loc+24`.
                number = int(re.sub(r"^\.\w+\+?", "0", word))
            elif match[1] == "64":
                number = self._addresses.setdefault(word, FIRST_ADDRESS + len(self._addresses))
            else:
                number = self._list_offsets.get(word, 0)
            return ",".join(map(str, number.to_bytes(int(match[1]) // 8, "little")))

        content, parts = bytearray(), re.split(r"(\$\w+):", text)
        for label, part in zip(["", *parts[1::2]], parts[::2]):
            self._list_offsets[label] = len(content)
            numbers = re.sub(r"\.b(16|32|64)\s+(\S+)", as_bytes, part).replace(".b8", ",").replace(",", " ")
            content += bytes(map(int, numbers.split()))
        return bytes(content)

    def _scope(self, entry: DebugEntry) -> Scope:
        """A copy of a function may leave out some of the parameters that its declaration has, or reorder them."""
        declared = _children(_origin(entry), "formal_parameter") if "DW_AT_abstract_origin" in entry.attributes else []
        children = {
            _origin(child).offset: child for child in declared + _children(entry, "formal_parameter", "variable")
        }
        variables = [
            LocalVariable(
                _text(origin := _origin(child), "name"),
                self._complete(_target(origin)),
                _number(origin, "decl_line") if _tag(child) == "variable" else 0,
                list(self._places(child)),
            )
            for child in children.values()
        ]
        return Scope(
            "" if _tag(entry) == "lexical_block" else _text(_origin(entry), "name") or "a function",
            self._labels.get(_number(entry, "low_pc"), ""),
            self._labels.get(_number(entry, "high_pc"), ""),
            (_number(entry, "call_file"), _number(entry, "call_line")),
            variables,
            [self._scope(child) for child in _children(entry, *INNER_SCOPES)],
        )

    def _places(self, variable: DebugEntry) -> Iterator[DwarfLocation]:
        if constant := variable.attributes.get("DW_AT_const_value"):
            bits = constant.value
            yield DwarfLocation("", number=bits if isinstance(bits, int) else int.from_bytes(bytes(bits), "little"))
        elif location := variable.attributes.get("DW_AT_location"):
            parser = _expression_parser(variable.cu.structs)
            for label, expression in self._expressions(location.value):
                operations: Any = [
                    (op.op_name.removeprefix("DW_OP_"), *op.args) for op in parser.parse_expr(expression)
                ]
                match operations:
                    case [("regx", name)]:
                        yield DwarfLocation(label, _register(name))
                    case [("bregx", name, 0)]:
                        yield DwarfLocation(label, _register(name), is_indirect=True)
                    case [("addr", address)]:
                        yield DwarfLocation(label, symbol=self._labels.get(address, ""))
                    case [("addr", address), ("plus_uconst", offset)]:
                        yield DwarfLocation(label, symbol=self._labels.get(address, ""), number=offset)
                    case [("constu" | "consts", bits), *_]:
                        yield DwarfLocation(label, number=bits)
                    case [(str(name),), *_] if name.startswith("lit"):
                        yield DwarfLocation(label, number=int(name.removeprefix("lit")))

    def _expressions(self, location: int | list[int]) -> Iterator[tuple[str, list[int]]]:
        """Takes one expression, or the offset of a location list. Gives each with the label at which it starts."""
        if isinstance(location, list):
            yield "", location
            return
        while start := struct.unpack_from("<Q", self._location_lists, location)[0]:
            (size_bytes,) = struct.unpack_from("<H", self._location_lists, location + 16)
            location += 18 + size_bytes
            yield self._labels[start], list(self._location_lists[location - size_bytes : location])

    @functools.cached_property
    def _entries(self) -> list[DebugEntry]:
        return [entry for unit in self._units for entry in unit.iter_DIEs()]

    def _find(self, tag: str, symbol: str) -> DebugEntry:
        """The symbols of an anonymous namespace differ from one compilation to the next."""
        entries = [entry for entry in self._entries if _tag(entry) == tag and _symbol(entry)]
        alike = (entry for entry in entries if demangle(_symbol(entry)) == demangle(symbol))
        return next(itertools.chain((entry for entry in entries if _symbol(entry) == symbol), alike), None)

    def _functions_near(self, attribute: bytes) -> Iterator[DebugEntry]:
        """Reading all of CUB's entries takes as long as compiling it. This looks just before an attribute's bytes."""
        for match in re.finditer(re.escape(attribute), self._content):
            for unit, distance in itertools.product(self._units, range(1, BYTES_BEFORE_NAME)):
                with contextlib.suppress(Exception):  # Most offsets are not the start of an entry.
                    entry = DIE(unit, unit.dwarfinfo.debug_info_sec.stream, match.start() - distance)
                    if _tag(entry) == "subprogram" and _spans(entry, match.start()):
                        yield unit.get_DIE_from_refaddr(entry.offset)

    def _complete(self, entry: DebugEntry) -> CppType:
        return self._type(entry) or Struct("void", 0)

    def _type(self, entry: DebugEntry) -> CppType | None:
        """Returns None for `void`, and for whatever has no layout."""
        match _tag(entry):
            case tag if tag in TRANSPARENT:
                return self._type(_target(entry))
            case "pointer_type" | "reference_type" | "rvalue_reference_type":
                return Pointer(_spell(entry), self._type(_target(entry)), _is_const(_target(entry)))
            case "base_type" if _number(entry, "byte_size") == 16:
                return WideInteger(_spell(entry), KINDS.get(_number(entry, "encoding")) == "i")
            case "base_type":
                kind = f"{KINDS.get(_number(entry, 'encoding'), 'u')}{_number(entry, 'byte_size')}"
                return KNOWN.get(_spell(entry)) or Scalar(_spell(entry), np.dtype(kind))
            case "enumeration_type":
                return Scalar(_spell(entry), np.dtype(f"i{_number(entry, 'byte_size')}"), either_sign=True)
            case "array_type":
                return FixedArray(_spell(entry), self._complete(_target(entry)), _shape(entry))
            case "structure_type" | "class_type" | "union_type" if _number(entry, "byte_size"):
                return KNOWN.get(_spell(entry)) or self._structs.get(entry.offset) or self._struct(entry)
        return None

    def _struct(self, entry: DebugEntry) -> Struct:
        # Registered before its fields are read, since one of them may point back to it.
        made = self._structs[entry.offset] = Struct(_spell(entry), _number(entry, "byte_size"))
        is_union = _tag(entry) == "union_type"
        for member in _children(entry, "member", "inheritance"):
            if "DW_AT_declaration" in member.attributes:  # Static.
                continue
            name, kind, offset = _text(member, "name"), self._complete(_target(member)), _offset(member)
            if name and not name.startswith("__b_"):  # Older compilers name a base class so.
                made.fields.append(Member(name, kind, offset, _bits(member), is_union))
            elif isinstance(kind, Struct):  # A base class or an unnamed union lends its fields.
                made.fields += [
                    item._replace(offset=offset + item.offset, overlaps=is_union or item.overlaps)
                    for item in kind.fields
                ]
        self._structs[entry.offset] = made = as_view(made)
        return made


def _tag(entry: DebugEntry) -> str:
    return "" if entry is None else str(entry.tag).removeprefix("DW_TAG_")


def _children(entry: DebugEntry, *tags: str) -> list[DebugEntry]:
    return [child for child in entry.iter_children() if _tag(child) in tags]


def _origin(entry: DebugEntry) -> DebugEntry:
    """Returns the declaration, which has the name and type that an inlined copy lacks."""
    for name in ("DW_AT_abstract_origin", "DW_AT_specification"):
        if name in entry.attributes:
            return _origin(entry.get_DIE_from_attribute(name))
    return entry


def _register(number: int) -> str:
    """The number spells the name: 0x257232 is `%r2`."""
    return number.to_bytes(16, "big").lstrip(b"\0").decode(errors="replace")


def _target(entry: DebugEntry) -> DebugEntry:
    return entry.get_DIE_from_attribute("DW_AT_type") if "DW_AT_type" in entry.attributes else None


def _number(entry: DebugEntry, name: str) -> int:
    attribute = entry.attributes.get(f"DW_AT_{name}")
    return attribute.value if attribute else 0


def _text(entry: DebugEntry, name: str) -> str:
    attribute = entry.attributes.get(f"DW_AT_{name}")
    return attribute.value.decode(errors="replace") if attribute else ""


def _symbol(entry: DebugEntry) -> str:
    return _text(entry, "MIPS_linkage_name") or _text(entry, "linkage_name")


def _spans(entry: DebugEntry, offset: int) -> bool:
    return "DW_AT_low_pc" in entry.attributes and any(item.offset == offset for item in entry.attributes.values())


def _shape(entry: DebugEntry) -> tuple[int, ...]:
    return tuple(_number(child, "count") for child in _children(entry, "subrange_type"))


def _offset(member: DebugEntry) -> int:
    location: Any = _number(member, "data_member_location")
    if isinstance(location, int):
        return location
    return sum((byte & 0x7F) << 7 * index for index, byte in enumerate(location[1:]))  # DW_OP_plus_uconst, ULEB128.


def _bits(member: DebugEntry) -> range | None:
    count = _number(member, "bit_size")
    end = 8 * _number(member, "byte_size") - _number(member, "bit_offset")  # DWARF counts from the top bit.
    return range(end - count, end) if count else None


def _is_const(entry: DebugEntry) -> bool:
    return _tag(entry) == "const_type" or (_tag(entry) in (*TRANSPARENT, "array_type") and _is_const(_target(entry)))


def _spell(entry: DebugEntry) -> str:
    match _tag(entry):
        case "pointer_type" if _tag(_target(entry)) == "array_type":
            return _spell(_target(entry)).replace("[", " (*)[", 1)
        case "pointer_type":
            return _spell(_target(entry)) + "*"
        case "reference_type" | "rvalue_reference_type":
            return _spell(_target(entry)) + "&"
        case "const_type" | "volatile_type":
            qualifier, inner = _tag(entry).removesuffix("_type"), _spell(_target(entry))
            return f"{inner} {qualifier}" if re.search(r"\*( \w+)?$", inner) else f"{qualifier} {inner}"
        case "array_type":
            return _spell(_target(entry)) + "".join(f"[{count}]" for count in _shape(entry))
        case "base_type" if _number(entry, "byte_size") == 16:
            return "__int128" if KINDS.get(_number(entry, "encoding")) == "i" else "unsigned __int128"
        case "subroutine_type":
            return "function"
        case "":
            return "void"
    return demangle(_text(entry, "name"))
