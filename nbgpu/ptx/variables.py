"""Parses the declarations of variables, and their initial values."""

import ctypes
import math
import re
import struct

from nbgpu.ptx.opcode import type_bytes
from nbgpu.ptx.operands import NAME, parse_operands
from nbgpu.ptx.syntax import Immediate, Symbol, Variable, malformed

SPACES = ("global", "const", "shared", "local", "param", "reg")
QUALIFIER = re.compile(r"\s*\.(?:align\s+(\d{1,9})|attribute\s*\([^)]{0,99}\)|([\w:]+))")
DECLARATOR = re.compile(rf"\s*({NAME})\s*((?:\[\s*\d{{0,18}}\s*\]\s*){{0,16}})")
# A symbol's address, whole or as the one byte that a mask picks: `generic(x)+4`, `0xFF00(generic(x))`.
REFERENCE = re.compile(rf"(?:0[xX]([0-9a-fA-F]{{2,16}})\()?(?:generic\()?({NAME})\)?(?:\+(\d{{1,18}}))?\)?")


def parse_variables(text: str, line: int) -> list[Variable]:
    """Parses one declaration, such as `.shared .align 4 .b8 tile[128]`, without its semicolon."""
    head, _, initializer = text.partition("=")
    position, alignment = 0, 0
    qualifiers: dict[str, None] = {}
    while match := QUALIFIER.match(head, position):
        position = match.end()
        if match[1] and "ptr" not in qualifiers:  # After `.ptr`, it describes what the parameter points to.
            alignment = int(match[1])
        qualifiers[match[2] or ""] = None
    space = next((word for word in qualifiers if word in SPACES), None)
    kind = next((word for word in qualifiers if type_bytes(word) or word == "pred"), None)
    if space is None or kind is None:
        raise malformed(f"cannot read the declaration {text.strip()[:60]!r}", line)
    element_bytes = (type_bytes(kind) or 1) * next((int(word[1]) for word in qualifiers if word in ("v2", "v4")), 1)
    variables = []
    for declarator in head[position:].split(","):
        if not (match := DECLARATOR.fullmatch(declarator)):
            raise malformed(f"cannot read the name {declarator.strip()[:60]!r}", line)
        counts = [int(count.strip() or 0) for count in re.findall(r"\[([^]]*)\]", match[2])]
        if counts == [0] and initializer:
            counts = [initializer.count(",") + 1]
        variables.append(
            Variable(
                name=match[1],
                space=space,
                type=kind,
                alignment=alignment or element_bytes,
                size_bytes=element_bytes * math.prod(counts),
                is_array=bool(counts),
                is_external="extern" in qualifiers,
                initializer=initializer.strip(),
                line=line,
                declaration=text,
            )
        )
    return variables


def initial_values(variable: Variable) -> list[int | tuple[Symbol, int]]:
    """Returns each element's bits, or the symbol whose address it holds and how far right to shift that address."""
    values: list[int | tuple[Symbol, int]] = []
    for item in re.findall(r"[^{},]+", "".join(variable.initializer.split())):
        if re.fullmatch(r"[1-9][0-9]{0,19}", item) and variable.type[0] != "f":  # Nearly all are; tables can be long.
            values.append(int(item))
        elif match := REFERENCE.fullmatch(item):
            shift = max(int(match[1] or "ff", 16).bit_length() - 8, 0)
            values.append((Symbol(match[2], int(match[3] or 0)), shift))
        else:
            match parse_operands(item, Symbol, variable.line):
                case [Immediate() as number]:
                    values.append(immediate_bits(number, variable.type))
                case _:
                    raise malformed(f"cannot read the initial value {item[:60]!r}", variable.line)
    return values


def immediate_bits(number: Immediate, kind: str) -> int:
    """Returns the bits of a number used as a value of PTX type `kind`."""
    value, size = number.value, type_bytes(kind) or 1
    if number.float_bytes and (number.float_bytes == size or kind[0] != "f"):
        return int(value)
    if number.float_bytes:
        encoded = int(value).to_bytes(number.float_bytes, "little")
        (value,) = struct.unpack("<f" if number.float_bytes == 4 else "<d", encoded)
    if kind in ("f32", "f64") or isinstance(value, float):
        real = float(value) if abs(value) < 1 << 1023 or isinstance(value, float) else math.inf
        return int.from_bytes(ctypes.c_float(real) if size == 4 else ctypes.c_double(real), "little")
    return value % (1 << 8 * size)
