"""How a value differs from lane to lane, and the arithmetic on such values. A mask is the text of a vector of bits."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from nbgpu.native import U32, U64, Bool
from nbgpu.native.module import compute, current_body
from nbgpu.native.values import splat
from nbgpu.simulator.vectorizer.hints import LanePattern
from nbgpu.simulator.vectorizer.parser import TYPE, IrStatement

LANES = 16  # Half a warp: a row of a 16 by 16 block is as consecutive in memory as a row of 32.
MASK = f"<{LANES} x i1>"
NO_LANES = "zeroinitializer"
WIDENED_TYPE = re.compile(rf"(?<![.\w]){TYPE}\b(?! false)")
INTRINSIC = re.compile(r"call (.*) (@llvm\.[\w.]+)(\(.*\))")
CASTS = ("sext", "zext", "trunc")
MOST_STEPS = 12  # Of a `Derivation`.


class Guess(NamedTuple):
    """Says at run time whether a stride holds."""

    is_right: Bool
    is_same: Bool  # All the active lanes have one value.
    first_lane: U64  # The stride gives its value even if the guess is wrong.
    last_lane: U64  # The first again, if the guess is wrong.
    worst: LanePattern


class Derivation(NamedTuple):
    """How a value comes from one varying `root`, by steps that multiply any stride by `scale`."""

    root: str
    kind: str
    scale: int = 1
    steps: "tuple[tuple[IrStatement, Sequence[LaneValue]], ...]" = ()

    def applied_to(self, root: "LaneValue") -> "LaneValue":
        for statement, operands in self.steps:
            root = evaluate(statement, [root if operand.vector else operand for operand in operands], NO_LANES)
        return root


class LaneValue(NamedTuple):
    """A value of all lanes. It is uniform if it has no `vector`; strided if it has a `scalar` too; or else varying."""

    scalar: str = ""  # Lane 0's.
    vector: str = ""
    stride: int = 0
    guess: Guess | None = None
    derivation: Derivation | None = None

    def at(self, lane: U64) -> U64:
        return U64.named(self.scalar) + lane * self.stride

    def widened(self, kind: str) -> str:
        if self.vector:
            return self.vector
        if self.scalar[0] != "%":
            return constant(kind, [self.scalar] * LANES)
        return splat(kind, self.scalar, LANES)


def wide(kind: str, length: int = LANES) -> str:
    return f"<{length} x {kind}>"


def constant(kind: str, items: Sequence[object]) -> str:
    return f"<{', '.join(f'{kind} {item}' for item in items)}>"


def strided(kind: str, first: str, stride: int) -> LaneValue:
    steps = constant(kind, range(0, stride * LANES, stride))
    return LaneValue(first, compute(f"add {wide(kind)} {LaneValue(first).widened(kind)}, {steps}"), stride)


def call_intrinsic(result: str, name: str, *arguments: tuple[str, object]) -> str:
    current_body().module.definitions[name] = f"declare {result} {name}({', '.join(kind for kind, _ in arguments)})"
    call = f"call {result} {name}({', '.join(f'{kind} {value}' for kind, value in arguments)})"
    if result != "void":
        return compute(call)
    current_body().lines.append(call)
    return ""


def blend(mask: str, kind: str, chosen: str, other: str) -> str:
    return compute(f"select {MASK} {mask}, {wide(kind)} {chosen}, {wide(kind)} {other}")


def where(mask: str, condition: str, holds: bool = True) -> str:
    """Narrows a mask. The other lanes may hold LLVM's poison, which `and` would let through."""
    own = condition if holds else compute(f"xor {MASK} {condition}, {constant('i1', [1] * LANES)}")
    return blend(mask, "i1", own, NO_LANES)


def bits_of(mask: str) -> U32:
    return U32.named(compute(f"zext i{LANES} {compute(f'bitcast {MASK} {mask} to i{LANES}')} to i32"))


def mask_of(bits: U32) -> str:
    """Without AVX-512, a `bitcast` would insert the bits one by one."""
    words, each = wide("i32"), constant("i32", [1 << lane for lane in range(LANES)])
    own = compute(f"and {words} {splat('i32', bits.text, LANES)}, {each}")
    return compute(f"icmp ne {words} {own}, zeroinitializer")


def all_equal(mask: str, kind: str, first: str, second: str) -> Bool:
    """Compares two vectors, in the active lanes."""
    return bits_of(where(mask, compute(f"icmp ne {wide(kind)} {first}, {second}"))) == 0


def first_active(mask: str, vector: str) -> LaneValue:
    """Returns the lowest active lane's value of 64 bits."""
    return LaneValue(compute(f"extractelement {wide('i64')} {vector}, {bits_of(mask).trailing_zeros().typed}"))


def evaluate(statement: IrStatement, operands: Sequence[LaneValue], mask: str) -> LaneValue:
    if not any(operand.vector for operand in operands):
        return LaneValue(compute(statement.text.format(*(operand.scalar for operand in operands))))
    vectors = [value.widened(operand.kind) for value, operand in zip(operands, statement.operands)]
    if statement.opcode[1:] in ("div", "rem") and statement.opcode != "fdiv":
        return LaneValue(vector=_divide(statement, mask, *vectors))
    text = WIDENED_TYPE.sub(lambda found: wide(found[0]), statement.text)
    if call := INTRINSIC.fullmatch(text):
        stem, _, suffix = call[2].rpartition(".")
        name, parameters = f"{stem}.v{LANES}{suffix}", re.sub(r" \{\}| false", "", call[3])
        current_body().module.definitions[name] = f"declare {call[1]} {name}{parameters}"
        text = f"call {call[1]} {name}{call[3]}"
    return _follow_stride(statement, operands, compute(text.format(*vectors)))


def _follow_stride(statement: IrStatement, operands: Sequence[LaneValue], vector: str) -> LaneValue:
    """Follows a stride, or a derivation, through the arithmetic that makes an address."""
    (source, *others), (kind, name) = [operand for operand in operands if operand.vector], statement.operands[0]
    factor = 0 if others or kind not in ("i32", "i64") else _factor(statement.opcode, operands)
    may_wrap = statement.opcode in CASTS and not (statement.opcode == "zext" and name.startswith("%p"))
    if not may_wrap and 0 < (stride := source.stride * factor) < 1 << 16 and stride % 1 == 0:
        text = statement.text.replace("lshr", "ashr")  # If lane 0 is not active, its offset may be negative.
        scalar = compute(text.format(*(operand.scalar for operand in operands)))
        return LaneValue(scalar, vector, int(stride), source.guess)
    derivation = source.derivation or Derivation(source.vector, kind)
    if not 1 <= factor < 1 << 16 or len(derivation.steps) == MOST_STEPS:
        return LaneValue(vector=vector)
    steps = (*derivation.steps, (statement, operands))
    return LaneValue(vector=vector, derivation=derivation._replace(scale=derivation.scale * int(factor), steps=steps))


def _factor(opcode: str, operands: Sequence[LaneValue]) -> float:
    """Returns what an operation multiplies the stride of its one varying operand by, or zero."""
    if opcode in ("add", *CASTS) or (opcode == "sub" and operands[0].vector):
        return 1
    if not (last := operands[-1]).scalar.isdigit() or last.vector:
        return 0
    if opcode == "lshr":
        return 2.0 ** -int(last.scalar) if operands[0].guess else 0
    return int(last.scalar) if opcode == "mul" else 1 << int(last.scalar) if opcode == "shl" else 0


def _divide(statement: IrStatement, mask: str, numerator: str, denominator: str) -> str:
    opcode, kind = statement.opcode, statement.operands[0].kind
    integers, doubles, sign = wide(kind), wide("double"), opcode[0]
    if int(kind[1:]) > 32:
        denominator = blend(mask, kind, denominator, constant(kind, [1] * LANES))
        return compute(f"{opcode} {integers} {numerator}, {denominator}")
    # No processor divides vectors of integers. A double has enough digits that the quotient truncates to the same.
    above, below = (compute(f"{sign}itofp {integers} {item} to {doubles}") for item in (numerator, denominator))
    quotient = compute(f"fpto{sign}i {doubles} {compute(f'fdiv {doubles} {above}, {below}')} to {integers}")
    if opcode.endswith("div"):
        return quotient
    return compute(f"sub {integers} {numerator}, {compute(f'mul {integers} {quotient}, {denominator}')}")
