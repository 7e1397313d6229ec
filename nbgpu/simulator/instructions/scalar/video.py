"""The video instructions behind intrinsics such as `__vabsdiffu4`, without their optional byte selectors."""

from collections.abc import Callable
from typing import Any

from nbgpu.native import S64, U32, minimum
from nbgpu.simulator.codegen.table import Operation, native_type, operation
from nbgpu.simulator.instructions.scalar.compare import COMPARISONS
from nbgpu.simulator.instructions.scalar.integer import PLAIN, absolute, clamp
from nbgpu.simulator.instructions.scalar.packing import pack, unpack

ARITHMETIC: dict[str, Callable[..., Any]] = {
    **PLAIN,
    "absdiff": lambda first, second: absolute(first - second),
    "avrg": lambda first, second: first + second + (first + second >= 0) >> 1,
}


def _each_part(function: Callable[..., Any], count: int, signs: str, saturates: bool, adds: str) -> Operation:
    result_kind, first_kind, second_kind = (f"{sign}{32 // count}" for sign in signs)
    result_type = native_type(result_kind)

    def compute(first: U32, second: U32, *third: U32) -> U32:
        pairs = zip(unpack(first, first_kind), unpack(second, second_kind))
        results = [S64(function(S64(left), S64(right))) for left, right in pairs]
        parts = [clamp(result, result_type) if saturates else result for result in results]
        return sum(map(U32, parts), third[0]) if adds else pack([result_type(part) for part in parts])

    return Operation(compute, ["b32"], ["b32"] * (3 if count > 1 or adds else 2))


@operation(r"(?!vadd\.u32.*sat)v(add|sub|min|max|absdiff|avrg)([24]?)\.([su])32\.([su])32\.([su])32(\.sat)?(\.add)?")
def arithmetic(name: str, count: str, result: str, first: str, second: str, saturates: str, adds: str) -> Operation:
    return _each_part(ARITHMETIC[name], int(count or 1), result + first + second, bool(saturates), adds)


@operation(r"vset([24]?)\.([su])32\.([su])32\.(eq|ne|lt|le|gt|ge)(\.add)?")
def compare(count: str, first: str, second: str, test: str, adds: str) -> Operation:
    return _each_part(COMPARISONS[test], int(count or 1), "u" + first + second, False, adds)


@operation(r"v(shl|shr)\.([su])32\.([su])32\.u32(\.sat)?\.(clamp|wrap)(\.add)?")
def shift(name: str, result: str, first: str, saturates: str, mode: str, adds: str) -> Operation:
    def function(value: S64, amount: S64) -> S64:
        amount = minimum(amount, 32) if mode == "clamp" else amount & 31
        return value << amount if name == "shl" else value >> amount

    return _each_part(function, 1, result + first + "u", bool(saturates), adds)
