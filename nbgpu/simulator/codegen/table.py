"""The table of instructions. An opcode must match a pattern in full, so an unknown modifier is never ignored."""

import enum
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from nbgpu.native import F32, F64, Bool, Value, integer_type
from nbgpu.ptx.opcode import type_bytes
from nbgpu.ptx.syntax import Address, Immediate, Operand, Vector

Entry = TypeVar("Entry", bound=Callable[..., Any])


class Unknown(Exception):
    """The opcode is in the table, but not with these operands. Its text may say what is not simulated."""


# A type, or a number of operands, that an instruction's family does not expect.
UNEXPECTED = (Unknown, KeyError, IndexError, ValueError)


def missing_feature(error: Exception, opcode: str) -> str:
    """Says what is not simulated, given the `UNEXPECTED` error that an instruction raised."""
    return (isinstance(error, Unknown) and str(error)) or f"`{opcode}` with these operands"


class Operation(NamedTuple):
    """An instruction that only computes: it takes a value for each source, and returns its result or a list of them."""

    compute: Callable[..., Any]
    results: Sequence[str]
    sources: Sequence[str]
    # Takes the sources' poisons and then their values, and returns the results' poison. By default all bytes are bad.
    spread: Callable[..., Any] | None = None
    repeats_last_source: bool = False
    ignores_nan_bits: bool = False  # Of its sources.
    with_any_nan: Callable[..., Any] | None = None  # A cheaper `compute`, whose NaN may have other bits.


class Team(enum.Enum):
    """Who must be at a helper's instruction before it runs."""

    THREAD = 1
    WARP = 32
    WARPGROUP = 128


class OpcodeTable:
    """Maps patterns of opcodes to functions, which take the groups without their dots. It is used as a decorator."""

    def __init__(self) -> None:
        self._entries: list[tuple[str, Callable[..., Any], Team]] = []
        self.find = functools.lru_cache(maxsize=4096)(self._find)

    def __call__(self, pattern: str, team: Team = Team.THREAD) -> Callable[[Entry], Entry]:
        def enter(entry: Entry) -> Entry:
            self._entries.append((pattern, entry, team))
            return entry

        return enter

    def _find(self, opcode: str) -> tuple[Callable[..., Any], list[str], Team] | None:
        for pattern, entry, team in self._entries:
            if match := re.fullmatch(pattern, opcode):
                return entry, [group.lstrip(".") for group in match.groups("")], team
        return None


operation = OpcodeTable()  # Each returns an `Operation`.
emitted = OpcodeTable()  # Each takes the `Emitter` first.
helper = OpcodeTable()  # Each takes a `Form` first, and returns a function that runs a `Group`.


@functools.lru_cache(maxsize=4096)
def find_operation(opcode: str) -> Operation | None:
    found = operation.find(opcode)
    return found[0](*found[1]) if found else None


@functools.cache
def native_type(kind: str) -> type[Any]:
    """Narrow floats, and pairs of them, are held as their bits."""
    if kind in ("pred", "f32", "f64"):
        return {"pred": Bool, "f32": F32, "f64": F64}[kind]
    return integer_type(8 * (type_bytes(kind) or 0), kind[0] == "s" and not kind.endswith("x2"))


def raw(value: Value) -> Any:
    """Returns its bits, as an unsigned integer."""
    return value.view(integer_type(value.bits))


def flatten(operands: Sequence[Operand]) -> list[Operand]:
    return [
        item for operand in operands for item in (flatten(operand.items) if isinstance(operand, Vector) else [operand])
    ]


def constant(operand: Operand) -> int:
    if not isinstance(operand, Immediate):
        raise Unknown
    return int(operand.value)


def address_operand(operand: Operand) -> Address:
    if not isinstance(operand, Address) or operand.rest:
        raise Unknown
    return operand
