"""The parts of a parsed PTX function."""

import functools
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from nbgpu.errors import CompileError
from nbgpu.ptx.opcode import Opcode, decode


def malformed(problem: str, line: int) -> CompileError:
    return CompileError(f"PTX, line {line}: {problem}", line)


class Register(NamedTuple):
    """A declared register. One from an inner scope has `@` and a number after its name."""

    name: str
    type: str
    negated: bool = False


class Symbol(NamedTuple):
    """A variable, function, label or special register."""

    name: str
    offset: int = 0


class Immediate(NamedTuple):
    """A number. `0f` and `0d` literals keep their exact bits in `value`, and say so in `float_bytes`."""

    value: int | float
    float_bytes: int = 0


class Address(NamedTuple):
    """An operand in brackets, such as `[%rd1+8]`."""

    base: Register | Symbol | None
    offset: int = 0
    rest: tuple["Operand", ...] = ()  # The coordinates of a tensor or texture access.


class Vector(NamedTuple):
    """Several operands in one place: `{a, b}`, `(a, b)` or `a|b`. `bracket` is the first character of those."""

    items: tuple["Operand", ...]
    bracket: str = "{"


Operand: TypeAlias = Register | Symbol | Immediate | Address | Vector
SINK = Symbol("_")
FRAME_PREFIX = "__local_depot"  # Of the variable into which the compiler merges a function's local arrays.


def registers_in(operand: Operand | None) -> list[str]:
    match operand:
        case Register(name):
            return [name]
        case Address(base, _, rest):
            return [name for item in (base, *rest) for name in registers_in(item)]
        case Vector(items):
            return [name for item in items for name in registers_in(item)]
    return []


class SourceLine(NamedTuple):
    file: str
    line: int


@dataclass(eq=False)
class Instruction:
    """One statement, such as `@%p1 add.s32 %r1, %r2, 1;`, whose `guard` is the predicate `%p1`."""

    opcode: str
    operands: tuple[Operand, ...]
    guard: Register | None
    trace: tuple[SourceLine, ...]  # Where it came from: the innermost line first, then each call that inlined it.
    line: int  # In the PTX.
    span: tuple[int, int] = (0, 0)  # In its function's text.

    @functools.cached_property
    def decoded(self) -> Opcode:
        return decode(self.opcode)

    @functools.cached_property
    def family(self) -> str:
        return self.opcode.partition(".")[0]

    @functools.cached_property
    def has_result(self) -> bool:
        if not self.operands or not self.decoded.can_have_result:
            return False
        if self.family == "call":
            return isinstance(self.operands[0], Vector)
        return not isinstance(self.operands[0], Address)

    @functools.cached_property
    def address(self) -> Address | None:
        """Its first operand in brackets: the destination, if it copies."""
        return next((operand for operand in self.operands if isinstance(operand, Address)), None)

    @functools.cached_property
    def writes(self) -> list[str]:
        return registers_in(self.operands[0]) if self.has_result else []

    @functools.cached_property
    def reads(self) -> list[str]:
        accumulates = self.family == "wgmma"  # Into its first operand.
        sources = self.operands[1:] if self.has_result and not accumulates else self.operands
        return [name for operand in (self.guard, *sources) for name in registers_in(operand)]


@dataclass
class Variable:
    """Anything declared in memory: a module variable, a shared array, a stack frame or a parameter."""

    name: str
    space: str
    type: str
    alignment: int
    size_bytes: int
    is_array: bool
    is_external: bool = False
    initializer: str = ""
    line: int = 0
    declaration: str = ""


@dataclass
class Body:
    """A function's statements, with its nested scopes flattened."""

    instructions: list[Instruction] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)  # Each gives the index of the instruction after it.
    branch_tables: dict[str, list[str]] = field(default_factory=dict)
    variables: dict[str, Variable] = field(default_factory=dict)

    @property
    def frame(self) -> Variable | None:
        return next((item for name, item in self.variables.items() if name.startswith(FRAME_PREFIX)), None)
