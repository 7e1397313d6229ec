"""The rules by which poison spreads through arithmetic. They run only once some source is known to have any."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from nbgpu.native import U8, U32, U64, Bool, Value, inline, rare, ret, select, when
from nbgpu.native.values import bits_to_bytes, nonzero_bytes
from nbgpu.simulator.codegen.table import Operation, native_type, raw
from nbgpu.simulator.state.poison import ALL_BYTES, COMPUTED
from nbgpu.simulator.state.records import Thread
from nbgpu.simulator.state.reporting import log_poison_use

Poisons = Sequence[U64]


def first_of(poisons: Poisons) -> U64:
    """Returns the poison of the first source that has any."""
    return functools.reduce(lambda later, earlier: select(earlier != 0, earlier, later), reversed(poisons), U64(0))


def whole(poisons: Poisons) -> U64:
    poison = first_of(poisons)
    return select(poison != 0, poison | ALL_BYTES | COMPUTED, 0)


@rare
def _spoiled(first: U64, second: U64, third: U64) -> U64:
    return whole([first, second, third])


@inline
def spoil(first: U64, second: U64, third: U64) -> U64:
    """The default rule: a bad source spoils every byte of the result."""
    with when(first | second | third != 0, unlikely=True):
        ret(_spoiled(first, second, third))
    return U64(0)


@inline
def demand_defined(thread: Thread, poison: U64, pc: U32, use: U32) -> None:
    with when(poison != 0, unlikely=True):
        log_poison_use(thread, poison, pc, use)


def with_flags(origin: U64, flags: U64) -> U64:
    return select(flags != 0, origin & ~ALL_BYTES | flags, 0)


def within(poison: U64, size_bytes: int) -> U64:
    """Leaves out the bytes that a narrow operand does not read."""
    return poison if size_bytes >= 8 else with_flags(poison, poison & (1 << max(size_bytes, 1)) - 1)


def bad_bits(poison: U64, like: Value) -> Any:
    """Returns a mask, of the same type as `like`, that has ones where the value is uninitialized."""
    return poison != 0 if isinstance(like, Bool) else type(like)(bits_to_bytes(U8(poison)))


def with_bits(origin: U64, mask: Value) -> U64:
    """Returns poison from `origin` in each byte where `mask` has a bit."""
    return with_flags(origin, U64(nonzero_bytes(U64(raw(mask)))))


def follows_bits(compute: Callable[..., Any], data: Sequence[int] = (0,)) -> Callable[..., U64]:
    """For an instruction that only moves the bits of its `data` sources about: it moves the bad ones likewise."""

    def spread(poisons: Poisons, *values: Value) -> U64:
        masks = [bad_bits(poisons[index], value) if index in data else value for index, value in enumerate(values)]
        controls = whole([poison for index, poison in enumerate(poisons) if index not in data])
        return first_of([controls, with_bits(first_of(poisons), compute(*masks))])

    return spread


def bit_by_bit(compute: Callable[..., Any], data: int) -> Callable[..., U64]:
    """For logic on the first `data` sources. A bit is bad if the bad inputs could change it: `0 & anything` is good."""

    def spread(poisons: Poisons, *values: Any) -> U64:
        masks = [bad_bits(poison, value) for poison, value in zip(poisons[:data], values)]
        result = compute(*values)
        changed = type(result)(0)
        for flips in range(1, 1 << data):
            flipped = [value ^ masks[index] if flips >> index & 1 else value for index, value in enumerate(values)]
            changed |= result ^ compute(*flipped)
        return with_bits(first_of(poisons), changed)

    return spread


# The compiler also packs a struct's fields and padding into words by multiplying and adding.
def of_product(multiply: Callable[..., Any]) -> Callable[..., U64]:
    """Multiplying by a power of two only moves bits."""
    as_shift = follows_bits(multiply)
    return lambda poisons, first, second: select(
        second.population() == 1, as_shift(poisons, first, second), whole(poisons)
    )


def of_sum(poisons: Poisons, first: Any, second: Any) -> U64:
    """Bad bits spoil those that they could carry into. Numbers that can have no bit in common are only joined."""
    first_mask, second_mask = bad_bits(poisons[0], first), bad_bits(poisons[1], second)
    first_most, second_most = first | first_mask, second | second_mask
    carried = (first & ~first_mask) + (second & ~second_mask) ^ first_most + second_most
    origin = first_of(poisons) | select(first_most.has(second_most), U64(COMPUTED), 0)
    return with_bits(origin, first_mask | second_mask | carried)


def of_pair(operation: Operation) -> Callable[..., Any]:
    """For an instruction on pairs, such as `__half2`: a bad half spoils only the same half of the result."""

    def halves(kind: str) -> tuple[int, int]:
        size_bytes = native_type(kind).bits // 8
        low = (1 << max(size_bytes // 2, 1)) - 1
        return low, low << size_bytes // 2

    # A conversion may take its halves from two registers, the upper first.
    is_from_two = list(operation.sources) == ["f32", "f32"]
    taken = [(0, ALL_BYTES), (ALL_BYTES, 0)] if is_from_two else [halves(kind) for kind in operation.sources]
    low_bytes, high_bytes = halves(operation.results[0])

    def spread(poisons: Poisons, *values: Value) -> Any:
        low, high = (
            whole([with_flags(bad, bad & flags[half]) for bad, flags in zip(poisons, taken)]) for half in (0, 1)
        )
        if len(operation.results) > 1:
            return [low, high]
        return with_flags(first_of([low, high]), low & low_bytes | high & high_bytes)

    return spread
