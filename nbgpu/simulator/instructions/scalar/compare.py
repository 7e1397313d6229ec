"""Comparisons and selections."""

import math
import operator
from collections.abc import Callable
from typing import Any

from nbgpu.native import F32, U64, Bool, Float, Value, integer_type, select
from nbgpu.simulator.codegen.poison import Poisons, first_of, whole
from nbgpu.simulator.codegen.table import Operation, native_type, operation
from nbgpu.simulator.instructions.scalar.bitwise import LOGIC
from nbgpu.simulator.instructions.scalar.formats import FORMATS, Format, decode, encode, flush
from nbgpu.simulator.instructions.scalar.packing import pack, unpack

Test = Callable[[Any, Any], Bool]
TYPE = r"\.([bus](?:16|32|64)|f32|f64|b?f16(?:x2)?)"
COMPARISONS: dict[str, Test] = {
    "eq": operator.eq,
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
    "lo": operator.lt,
    "ls": operator.le,
    "hi": operator.gt,
    "hs": operator.ge,
    "ne": lambda first, second: (first < second) | (first > second) if isinstance(first, Float) else first != second,
    "num": lambda first, second: ~(first.is_nan() | second.is_nan()),
}
# The unordered tests are true for NaN: each is the negation of an ordered one.
OPPOSITES = {"equ": "ne", "neu": "eq", "ltu": "ge", "leu": "gt", "gtu": "le", "geu": "lt", "nan": "num"}
TEST = rf"\.({'|'.join([*COMPARISONS, *OPPOSITES])})"
CLASSES: dict[str, Callable[[Float, Format], Bool]] = {
    "finite": lambda value, form: abs(value) < math.inf,
    "infinite": lambda value, form: abs(value) == math.inf,
    "number": lambda value, form: ~value.is_nan(),
    "notanumber": lambda value, form: value.is_nan(),
    "normal": lambda value, form: (abs(value) < math.inf) & ~CLASSES["subnormal"](value, form),
    "subnormal": lambda value, form: (value != 0) & (abs(value) < form.smallest_normal),
}


def _outcomes(name: str, flushes: str, kind: str, first: Value, second: Value) -> list[Bool]:
    """Returns one, or two for a pair of halves."""
    part = kind.removesuffix("x2")

    def one(*sources: Any) -> Bool:
        if form := FORMATS.get(part):
            sources = tuple(flush(decode(code, form), form) if flushes else decode(code, form) for code in sources)
        outcome = COMPARISONS[OPPOSITES.get(name, name)](*sources)
        return ~outcome if name in OPPOSITES else outcome

    return [one(first, second)] if part == kind else list(map(one, unpack(first, part), unpack(second, part)))


@operation(rf"setp{TEST}(\.and|\.or|\.xor)?(\.ftz)?{TYPE}")
def set_predicate(name: str, then: str, flushes: str, kind: str) -> Operation:
    def compute(first: Value, second: Value, *other: Bool) -> list[Bool]:
        outcomes = _outcomes(name, flushes, kind, first, second)
        outcomes += [] if len(outcomes) > 1 else [~outcomes[0]]
        return [LOGIC[then](outcome, *other) for outcome in outcomes] if then else outcomes

    return Operation(compute, ["pred", "pred"], [kind, kind] + ["pred"] * bool(then), ignores_nan_bits=kind == "f32")


@operation(rf"set{TEST}(\.and|\.or|\.xor)?(\.ftz)?{TYPE}{TYPE}")
def set_value(name: str, then: str, flushes: str, result: str, kind: str) -> Operation:
    def truth(outcome: Bool) -> Value:
        if form := FORMATS.get(result.removesuffix("x2")):
            return encode(F32(outcome), form)
        return -integer_type(native_type(result).bits // (2 if "x2" in kind else 1))(outcome)

    def compute(first: Value, second: Value, *other: Bool) -> Value:
        outcomes = _outcomes(name, flushes, kind, first, second)
        return pack([truth(LOGIC[then](outcome, *other) if then else outcome) for outcome in outcomes])

    return Operation(compute, [result], [kind, kind] + ["pred"] * bool(then))


@operation(r"testp\.(finite|infinite|number|notanumber|normal|subnormal)\.(f32|f64)")
def classify(name: str, kind: str) -> Operation:
    return Operation(lambda value: CLASSES[name](value, FORMATS[kind]), ["pred"], [kind])


@operation(rf"selp{TYPE}")
def select_by_predicate(kind: str) -> Operation:
    def spread(poisons: Poisons, first: Value, second: Value, condition: Bool) -> U64:
        return first_of([whole(poisons[2:]), select(condition, *poisons[:2])])

    return Operation(
        lambda first, second, condition: select(condition, first, second), [kind], [kind, kind, "pred"], spread
    )


@operation(rf"slct(\.ftz)?{TYPE}\.(s32|f32)")
def select_by_sign(flushes: str, kind: str, sign_kind: str) -> Operation:
    return Operation(
        lambda first, second, sign: select((flush(sign, FORMATS["f32"]) if flushes else sign) >= 0, first, second),
        [kind],
        [kind, kind, sign_kind],
    )
