"""Several narrow values in one register."""

from collections.abc import Sequence
from typing import Any

from nbgpu.native import Value, integer_type
from nbgpu.simulator.codegen.table import native_type, raw


def unpack(value: Value, kind: str) -> list[Any]:
    """Splits a value into smaller ones, lowest bits first."""
    part, whole = native_type(kind), raw(value)
    return [integer_type(part.bits)(whole >> shift).view(part) for shift in range(0, value.bits, part.bits)]


def pack(parts: Sequence[Value]) -> Any:
    kind = integer_type(sum(part.bits for part in parts))
    whole = kind(raw(parts[0]))
    for index, part in enumerate(parts[1:], 1):
        whole |= kind(raw(part)) << index * part.bits
    return whole
