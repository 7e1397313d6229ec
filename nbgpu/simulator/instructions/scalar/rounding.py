"""Floating-point arithmetic that rounds exactly as IEEE 754 says, in every mode."""

import math
from collections.abc import Callable
from typing import Any

from nbgpu.native import F32, F64, S64, U32, U64, Float, Function, Variable, maximum, minimum, select, when
from nbgpu.native.functions import RARE
from nbgpu.simulator.codegen.table import raw
from nbgpu.simulator.instructions.scalar.formats import SINGLE, Format

TO_INTEGER = {"rn": "rint", "rz": "trunc", "rm": "floor", "rp": "ceil"}
HOST_MODES = {"rz": 0, "rn": 1, "rp": 2, "rm": 3}
DOUBLE_BIAS, DOUBLE_FRACTION_BITS = 1023, 52
_set_host_mode: Function[None] = Function("llvm.set.rounding", [U32], None)


def to_integer(value: Float, mode: str) -> Any:
    return value.intrinsic(TO_INTEGER[mode])


def narrow(value: Float, target: Format, mode: str) -> Any:
    """Rounds a float. An inexact one must have been rounded to odd, so that rounding twice is harmless."""
    if target.bits == 64 or (target is SINGLE and (mode == "rn" or isinstance(value, F32))):
        return value if target.bits == 64 else F32(value)
    if mode != "rn" or not isinstance(value, F32):
        return _narrow_any(F64(value), target, mode)
    bits, shift = raw(value), target.shift
    nearest = Variable((bits + ((1 << shift - 1) - 1) + (bits >> shift & 1) >> shift << shift).view(F32))
    with when(~target.is_ordinary(value), unlikely=True):
        nearest.value = _rarely(lambda own: _narrow_any(F64(own), target, mode), f"narrow to {target}", value)
    return nearest.value


def _rarely(compute: Callable[..., F32], name: str, *sources: F32) -> F32:
    """Calls `compute` out of line, since LLVM takes as long over cold code as over hot."""
    return Function(name, [F32] * len(sources), F32, compute, RARE)(*sources)


def _narrow_any(value: F64, target: Format, mode: str) -> F32:
    exponent = S64(raw(abs(value)) >> DOUBLE_FRACTION_BITS) - DOUBLE_BIAS
    last_place = minimum(maximum(exponent, target.min_exponent), DOUBLE_BIAS - 1) - target.fraction_bits
    unit, inverse = ((DOUBLE_BIAS + power << DOUBLE_FRACTION_BITS).view(F64) for power in (last_place, -last_place))
    rounded = to_integer(value * inverse, mode) * unit
    highest = math.inf if mode in ("rn", "rp") else target.largest
    lowest = -math.inf if mode in ("rn", "rm") else -target.largest
    overflows = (abs(rounded) > target.largest) & (abs(value) < math.inf)
    return F32(select(overflows, select(value > 0, F64(highest), lowest), rounded))


def sum_to_odd(first: F64, second: F64) -> F64:
    """Of the two neighbours of an inexact sum, returns the one whose last bit is set."""
    total = first + second
    share = total - first
    error = (first - (total - share)) + (second - share)
    result = Variable(total)
    with when((abs(error) > 0) & ~raw(total).has(1), unlikely=True):
        result.value = (raw(total) + select(error.is_negative() == total.is_negative(), U64(1), -1)).view(F64)
    return result.value


def in_host_mode(name: str, compute: Callable[..., F64], mode: str, *sources: F64) -> F64:
    """No wider type can hold a double's exact result, so the host does these in the mode itself."""

    def body(*values: F64) -> F64:
        pinned, result = [Variable(F64) for _ in values], Variable(F64)
        for variable, value in zip(pinned, values):
            variable.pin(value)
        _set_host_mode(HOST_MODES[mode])
        result.pin(compute(*(variable.pinned() for variable in pinned)))
        _set_host_mode(HOST_MODES["rn"])
        return result.pinned()

    if mode == "rn":
        return compute(*sources)
    return Function(f"{name}.{mode}", [F64] * len(sources), F64, body, "noinline")(*sources)


def fused(first: Float, second: Float, addend: Float, target: Format, mode: str) -> Any:
    """Returns `first * second + addend`, rounded once."""
    if target.bits == 64 or (target.bits == 32 and mode == "rn"):
        return in_host_mode("fma", lambda a, b, c: a.intrinsic("fma", b, c), mode, first, second, addend)  # type: ignore[arg-type]
    if mode == "rm":  # Also gives an exact zero its sign, which is negative in this mode alone.
        return -fused(-first, second, -addend, target, "rp")

    def exactly(a: Float, b: Float, c: Float) -> F32:
        return narrow(sum_to_odd(F64(a) * b, F64(c)), target, mode)  # The product is exact.

    if mode != "rn":
        return exactly(first, second, addend)
    # Rounding a half twice goes wrong only if the first rounding lands it midway between two others.
    total, product = first.intrinsic("fma", second, addend), first * second
    is_midway = raw(total) % (1 << target.shift) == 1 << target.shift - 1
    is_exact, result = (total - product == addend) & (total - addend == product), Variable(total)
    with when(~is_exact & (is_midway | ~target.is_ordinary(F32(total))), unlikely=True):
        result.value = _rarely(exactly, f"fma to {target}", F32(first), F32(second), F32(addend))
    return narrow(result.value, target, mode)


def rounded(name: str, compute: Callable[..., Any], target: Format, mode: str, *sources: Any) -> Any:
    """For a quotient or a root. Too few digits go into a narrow one for an inexact double to look exact."""
    if target.bits == 64 or mode == "rn":
        return in_host_mode(name, compute, mode, *sources)
    return narrow(compute(*map(F64, sources)), target, mode)
