"""Integer arithmetic."""

import operator
from collections.abc import Callable
from typing import Any

from nbgpu.native import S32, S64, U64, Bool, Integer, integer_type, maximum, minimum, select
from nbgpu.simulator.codegen.poison import Poisons, of_product, of_sum
from nbgpu.simulator.codegen.table import Operation, operation, raw
from nbgpu.simulator.instructions.scalar.packing import pack, unpack

INTEGER = r"\.([su](?:16|32|64))"
PLAIN: dict[str, Callable[..., Any]] = {"add": operator.add, "sub": operator.sub, "min": minimum, "max": maximum}


def limits(kind: type[Integer]) -> tuple[int, int]:
    return (-(1 << kind.bits - 1), (1 << kind.bits - 1) - 1) if kind.is_signed else (0, (1 << kind.bits) - 1)


def clamp(value: Integer, kind: type[Integer]) -> Integer:
    (lowest, highest), (own_lowest, own_highest) = limits(kind), limits(type(value))
    return kind(minimum(maximum(value, max(lowest, own_lowest)), min(highest, own_highest)))


def absolute(value: Integer) -> Integer:
    return select(value < 0, -value, value)


def multiply_wide(first: Integer, second: Integer) -> Integer:
    return integer_type(2 * first.bits, first.is_signed)(first) * second


def multiply_high(first: Integer, second: Integer) -> Integer:
    return type(first)(multiply_wide(first, second) >> first.bits)


PRODUCTS: dict[str, Callable[..., Any]] = {"lo": operator.mul, "hi": multiply_high, "wide": multiply_wide}


def _product_kind(part: str, kind: str) -> str:
    return f"{kind[0]}{2 * int(kind[1:])}" if part == "wide" else kind


@operation(rf"(add|sub|min|max){INTEGER}")
def plain(name: str, kind: str) -> Operation:
    return Operation(PLAIN[name], [kind], [kind, kind], of_sum if name == "add" else None)


@operation(r"(add|sub)\.sat\.s32")
def saturating(name: str) -> Operation:
    return Operation(lambda first, second: clamp(PLAIN[name](S64(first), second), S32), ["s32"], ["s32"] * 2)


@operation(r"(add|min|max)(\.relu)?\.([su]16x2|s32)(\.relu)?")
def paired(name: str, relu_before: str, kind: str, relu_after: str) -> Operation:
    def compute(*sources: Integer) -> Integer:
        results = map(PLAIN[name], *(unpack(source, kind.removesuffix("x2")) for source in sources))
        return pack([maximum(result, 0) if relu_before or relu_after else result for result in results])

    return Operation(compute, ["b32"], ["b32", "b32"])


@operation(rf"mul\.(lo|hi|wide){INTEGER}")
def multiply(part: str, kind: str) -> Operation:
    return Operation(PRODUCTS[part], [_product_kind(part, kind)], [kind, kind], of_product(PRODUCTS[part]))


@operation(rf"mad\.(lo|hi|wide){INTEGER}")
def multiply_add(part: str, kind: str) -> Operation:
    result, product = _product_kind(part, kind), PRODUCTS[part]

    def spread(poisons: Poisons, first: Integer, second: Integer, addend: Integer) -> U64:
        return of_sum([of_product(product)(poisons[:2], first, second), poisons[2]], product(first, second), addend)

    return Operation(
        lambda first, second, addend: product(first, second) + addend, [result], [kind, kind, result], spread
    )


@operation(r"(mul|mad)24\.(lo|hi)\.([su]32)")
def multiply_24_bits(name: str, part: str, kind: str) -> Operation:
    def compute(first: Integer, second: Integer, addend: Integer | int = 0) -> Integer:
        product = multiply_wide(first << 8 >> 8, second << 8 >> 8)
        return type(first)(product >> 16 if part == "hi" else product) + addend

    return Operation(compute, [kind], [kind] * (2 if name == "mul" else 3))


@operation(rf"(div|rem){INTEGER}")
def divide(name: str, kind: str) -> Operation:
    def compute(numerator: Integer, denominator: Integer) -> Integer:
        # The host traps on the lowest integer over -1, where a GPU wraps. Dividing by 1 gives the same bits.
        overflows = Bool(numerator.is_signed) & (denominator == -1) & (numerator == limits(type(numerator))[0])
        safe = select((denominator == 0) | overflows, 1, denominator)
        # PTX leaves division by zero open. GPUs set every bit.
        return select(denominator == 0, -1, numerator // safe if name == "div" else numerator % safe)

    return Operation(compute, [kind], [kind, kind])


@operation(r"(abs|neg)\.(s16|s32|s64)")
def change_sign(name: str, kind: str) -> Operation:
    return Operation(absolute if name == "abs" else operator.neg, [kind], [kind])


@operation(rf"sad{INTEGER}")
def add_difference(kind: str) -> Operation:
    return Operation(
        lambda first, second, addend: maximum(first, second) - minimum(first, second) + addend, [kind], [kind] * 3
    )


@operation(r"dp(4a|2a\.lo|2a\.hi)\.([su])32\.([su])32")
def dot_product(form: str, first_sign: str, second_sign: str) -> Operation:
    def compute(first: Integer, second: Integer, addend: S32) -> S32:
        lefts = unpack(first, first_sign + ("8" if form == "4a" else "16"))
        rights = unpack(second, second_sign + "8")[2 if form.endswith("hi") else 0 :]
        return sum((S32(left) * right for left, right in zip(lefts, rights)), addend)

    return Operation(compute, ["s32"], ["b32", "b32", "s32"])


@operation(r"(add|sub|mad)(c?)(\.lo|\.hi)?(\.cc)?\.([su](?:32|64))")
def with_carry(name: str, takes_carry: str, part: str, sets_carry: str, kind: str) -> Operation:
    """The carry flag comes and goes as one more operand."""

    def compute(*sources: Any) -> list[Integer]:
        carry = sources[-1] if takes_carry else Bool(name == "sub")
        first = raw(PRODUCTS[part or "lo"](*sources[:2]) if name == "mad" else sources[0])
        second = raw(sources[2 if name == "mad" else 1])
        # Hardware subtracts by adding the complement, so its flag means "no borrow". NVIDIA's own code relies on that.
        total = first + (~second if name == "sub" else second) + carry
        return [total, (total < first) | (total == first) & carry]

    return Operation(
        compute, [f"b{kind[1:]}", "pred"], [kind] * (3 if name == "mad" else 2) + ["pred"] * bool(takes_carry)
    )
