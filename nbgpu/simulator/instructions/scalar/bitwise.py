"""Logic, shifts, and the counting and moving of bits."""

import operator
from collections.abc import Callable
from typing import Any

from nbgpu.native import S8, S32, U32, U64, Integer, Variable, count, maximum, minimum, select
from nbgpu.simulator.codegen.poison import bit_by_bit, follows_bits
from nbgpu.simulator.codegen.table import Operation, operation
from nbgpu.simulator.instructions.scalar.packing import pack

LOGIC: dict[str, Callable[..., Any]] = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}
# The selector that each mode of `prmt` stands for, by the low two bits of its operand.
PERMUTATIONS = {
    "f4e": (0x3210, 0x4321, 0x5432, 0x6543),
    "b4e": (0x5670, 0x6701, 0x7012, 0x0123),
    "rc8": (0x0000, 0x1111, 0x2222, 0x3333),
    "ecl": (0x3210, 0x3211, 0x3222, 0x3333),
    "ecr": (0x0000, 0x1110, 0x2210, 0x3210),
    "rc16": (0x1010, 0x3232, 0x1010, 0x3232),
}


def shift_left(value: Integer, amount: U32) -> Any:
    """PTX shifts everything out by the width or more."""
    return select(amount < value.bits, value << amount, 0)


def shift_right(value: Integer, amount: U32) -> Any:
    if value.is_signed:
        return value >> minimum(amount, value.bits - 1)
    return select(amount < value.bits, value >> amount, 0)


def low_bits(length: U32, kind: type[Integer]) -> Any:
    return ~shift_left(kind(-1), length)


@operation(r"(and|or|xor)\.(pred|b16|b32|b64)")
def logic(name: str, kind: str) -> Operation:
    return Operation(LOGIC[name], [kind], [kind, kind], bit_by_bit(LOGIC[name], 2))


@operation(r"not\.(pred|b16|b32|b64)")
def invert(kind: str) -> Operation:
    return Operation(operator.invert, [kind], [kind], bit_by_bit(operator.invert, 1))


@operation(r"cnot\.(b16|b32|b64)")
def is_zero(kind: str) -> Operation:
    return Operation(lambda value: type(value)(value == 0), [kind], [kind])


@operation(r"lop3\.b32")
def look_up_logic() -> Operation:
    def compute(first: U32, second: U32, third: U32, table: U32) -> U32:
        result = U32(0)
        for row in range(8):
            inputs = [value if row & bit else ~value for value, bit in ((first, 4), (second, 2), (third, 1))]
            result |= inputs[0] & inputs[1] & inputs[2] & -(table >> row & 1)
        return result

    return Operation(compute, ["b32"], ["b32"] * 4, bit_by_bit(compute, 3))


@operation(r"(shl|shr)\.([bus](?:16|32|64))")
def shift(name: str, kind: str) -> Operation:
    compute = shift_left if name == "shl" else shift_right
    return Operation(compute, [kind], [kind, "u32"], follows_bits(compute))


@operation(r"shf\.(l|r)\.(clamp|wrap)\.b32")
def funnel_shift(direction: str, mode: str) -> Operation:
    def compute(low: U32, high: U32, amount: U32) -> U32:
        both, amount = pack([low, high]), minimum(amount, 32) if mode == "clamp" else amount & 31
        return U32(both << amount >> 32 if direction == "l" else both >> amount)

    return Operation(compute, ["b32"], ["b32", "b32", "u32"], follows_bits(compute, (0, 1)))


@operation(r"(popc|clz)\.(b32|b64)")
def count_bits(name: str, kind: str) -> Operation:
    return Operation(
        lambda value: U32(value.population() if name == "popc" else value.leading_zeros()), ["u32"], [kind]
    )


@operation(r"bfind(\.shiftamt)?\.([su](?:32|64))")
def find_top_bit(as_shift: str, kind: str) -> Operation:
    def compute(value: Integer) -> U32:
        zeros = U32(select(value < 0, ~value, value).leading_zeros())
        return select(zeros == value.bits, -1, zeros if as_shift else value.bits - 1 - zeros)

    return Operation(compute, ["u32"], [kind])


@operation(r"fns\.b32")
def find_nth_set_bit() -> Operation:
    def compute(mask: U32, base: U32, offset: S32) -> U32:
        direction = U32(offset > 0) - U32(offset < 0)
        result, left = Variable(U32(-1)), Variable(maximum(U32(offset) * direction, 1))
        for distance in count(32):
            position = base + direction * distance
            is_set = shift_right(mask, position).has(1)
            left.value -= is_set
            result.value = select(is_set & (left.value == 0), position, result.value)
        return result.value

    return Operation(compute, ["u32"], ["b32", "u32", "s32"])


@operation(r"brev\.(b32|b64)")
def reverse(kind: str) -> Operation:
    return Operation(lambda value: value.intrinsic("bitreverse"), [kind], [kind])


@operation(r"bfe\.([su](?:32|64))")
def extract_field(kind: str) -> Operation:
    def compute(value: Integer, start: U32, length: U32) -> Integer:
        start, length = start & 0xFF, length & 0xFF
        mask = low_bits(length, type(value))
        field = shift_right(value, start) & mask
        if not value.is_signed:
            return field
        return select(shift_right(value, start + length - 1).has(1) & (length > 0), field | ~mask, field)

    return Operation(compute, [kind], [kind, "u32", "u32"], follows_bits(compute))


@operation(r"bfi\.(b32|b64)")
def insert_field(kind: str) -> Operation:
    def compute(field: Integer, value: Integer, start: U32, length: U32) -> Integer:
        mask = shift_left(low_bits(length & 0xFF, type(value)), start & 0xFF)
        return value & ~mask | shift_left(field, start & 0xFF) & mask

    return Operation(compute, [kind], [kind, kind, "u32", "u32"], follows_bits(compute, (0, 1)))


@operation(r"bmsk\.(clamp|wrap)\.b32")
def make_mask(mode: str) -> Operation:
    kept = 31 if mode == "wrap" else -1
    return Operation(lambda start, length: shift_left(low_bits(length & kept, U32), start & kept), ["b32"], ["u32"] * 2)


@operation(r"szext\.(clamp|wrap)\.([su]32)")
def extend(mode: str, kind: str) -> Operation:
    def compute(value: Integer, length: U32) -> Integer:
        unused = 32 - (length & 31 if mode == "wrap" else minimum(length, 32))
        return shift_right(shift_left(value, unused), unused)

    return Operation(compute, [kind], [kind, "u32"], follows_bits(compute))


@operation(r"prmt\.b32(\.f4e|\.b4e|\.rc8|\.ecl|\.ecr|\.rc16)?")
def permute_bytes(mode: str) -> Operation:
    def compute(low: U32, high: U32, selector: U32) -> U32:
        if mode:
            table = sum(choice << 16 * place for place, choice in enumerate(PERMUTATIONS[mode]))
            selector = U32(U64(table) >> (selector & 3) * 16)
        both, picked = pack([low, high]), []
        for choice in (selector >> 4 * place for place in range(4)):
            byte = S8(both >> (choice & 7) * 8)
            picked.append(select(choice.has(8), byte >> 7, byte))  # The fourth bit asks for the sign alone.
        return pack(picked)

    return Operation(compute, ["b32"], ["b32"] * 3, follows_bits(compute, (0, 1)))
