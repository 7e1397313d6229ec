"""Floating-point arithmetic that rounds exactly as IEEE 754 says, in every mode."""

import math
from collections.abc import Callable
from typing import Any

from nbgpu.native import F32, F64, S64, U32, Float, Function, Variable, maximum, minimum, select, when
from nbgpu.native.functions import RARE
from nbgpu.simulator.codegen.table import raw
from nbgpu.simulator.instructions.scalar.formats import DOUBLE_BIAS, DOUBLE_FRACTION_BITS, SINGLE, Format, with_sign_of

TO_INTEGER = {"rn": "rint", "rz": "trunc", "rm": "floor", "rp": "ceil"}
HOST_MODES = {"rz": 0, "rn": 1, "rp": 2, "rm": 3}
# Between these, no step of working out a rounding's error overflows or underflows.
SMALLEST_TAME, LARGEST_TAME = 2.0**-400, 2.0**400
_set_host_mode: Function[None] = Function("llvm.set.rounding", [U32], None)


def to_integer(value: Float, mode: str) -> Any:
    return value.intrinsic(TO_INTEGER[mode])


def narrow(value: Float, target: Format, mode: str) -> Any:
    """Rounds a float. An inexact one must have been rounded to odd, so that rounding twice is harmless."""
    if target.bits == 64 or (target is SINGLE and (mode == "rn" or isinstance(value, F32))):
        return value if target.bits == 64 else F32(value)
    if target is SINGLE:
        return _directed(F32(value), value - F32(value), mode)
    if mode != "rn" or not isinstance(value, F32):
        return _narrow_any(F64(value), target, mode)
    bits, shift = raw(value), target.shift
    if not target.bias:  # The two formats have the same subnormals and infinities.
        nearest = bits + ((1 << shift - 1) - 1) + (bits >> shift & 1) >> shift << shift
        return select(value.is_nan(), value, nearest.view(F32))
    # The sum has the target's last place, so the host's own addition rounds.
    binade = minimum(maximum(bits & SINGLE.infinity, raw(F32(target.smallest_normal))), raw(F32(2.0**100)))
    rounder = (binade + (shift << SINGLE.fraction_bits)).view(F32)
    rounded = abs(value) + rounder - rounder
    return with_sign_of(select(rounded > target.largest, math.inf, rounded), value)


def _narrow_any(value: F64, target: Format, mode: str) -> F32:
    exponent = S64(raw(abs(value)) >> DOUBLE_FRACTION_BITS) - DOUBLE_BIAS
    last_place = minimum(maximum(exponent, target.min_exponent), DOUBLE_BIAS - 1) - target.fraction_bits
    unit, inverse = ((DOUBLE_BIAS + power << DOUBLE_FRACTION_BITS).view(F64) for power in (last_place, -last_place))
    rounded = to_integer(value * inverse, mode) * unit
    highest = math.inf if mode in ("rn", "rp") else target.largest
    lowest = -math.inf if mode in ("rn", "rm") else -target.largest
    overflows = (abs(rounded) > target.largest) & (abs(value) < math.inf)
    return F32(select(overflows, select(value > 0, F64(highest), lowest), rounded))


def _two_sum(first: F64, second: F64) -> tuple[F64, F64]:
    """Returns the nearest sum, and what it lacks of the exact one."""
    total = first + second
    share = total - first
    return total, (first - (total - share)) + (second - share)


def _step(value: Float, direction: Float) -> Any:
    """Returns the next float on the side of the direction's sign."""
    bits = raw(value)
    return select(direction.is_negative() == value.is_negative(), bits + 1, bits - 1).view(type(value))


def _directed(nearest: Float, error: Float, mode: str) -> Any:
    """Rounds up, down or toward zero. `error` has the sign of what the nearest float lacks of the exact result."""
    is_low, is_high = error > 0, error < 0
    moves = {"rp": is_low, "rm": is_high, "rz": select(nearest.is_negative(), is_low, is_high)}[mode]
    return select(moves, _step(nearest, error), nearest)


def sum_to_odd(first: F64, second: F64) -> F64:
    """Of the two neighbours of an inexact sum, returns the one whose last bit is set."""
    total, error = _two_sum(first, second)
    return select((abs(error) > 0) & ~raw(total).has(1), _step(total, error), total)


def _fma_error(nearest: F64, first: F64, second: F64, addend: F64) -> F64:
    """By Boldo and Muller's method."""
    product = first * second
    low, lowest = _two_sum(addend, first.intrinsic("fma", second, -product))
    high, middle = _two_sum(product, low)
    return high - nearest + middle + lowest


# Each takes the nearest result and the sources, and returns a number with the sign of what that result lacks.
ERRORS: dict[str, Callable[..., F64]] = {
    "add": lambda nearest, first, second: _two_sum(first, second)[1],
    "fma": _fma_error,
    "div": lambda nearest, top, bottom: (-nearest).intrinsic("fma", bottom, top) * with_sign_of(1, bottom),
    "rcp": lambda nearest, value: ERRORS["div"](nearest, F64(1), value),
    "sqrt": lambda nearest, value: (-nearest).intrinsic("fma", nearest, value),
}


def in_mode(name: str, compute: Callable[..., F64], mode: str, *sources: F64) -> F64:
    """No wider type can hold a double's exact result, so the nearest is moved by the sign of its error."""
    nearest = compute(*sources)
    if mode == "rn":
        return nearest
    error, is_tame = ERRORS[name](nearest, *sources), (abs(nearest) > 0) & (abs(nearest) < math.inf)
    for source in sources:
        is_tame &= (source == 0) | (abs(source) > SMALLEST_TAME) & (abs(source) < LARGEST_TAME)
    result = Variable(_directed(nearest, error, mode))
    with when(~is_tame, unlikely=True):
        result.value = _in_host_mode(name, compute, mode, *sources)
    return result.value


def _in_host_mode(name: str, compute: Callable[..., F64], mode: str, *sources: F64) -> F64:
    """It is exact for any sources, but changing the host's mode is slow."""

    def body(*values: F64) -> F64:
        pinned, result = [Variable(F64) for _ in values], Variable(F64)
        for variable, value in zip(pinned, values):
            variable.pin(value)
        _set_host_mode(HOST_MODES[mode])
        result.pin(compute(*(variable.pinned() for variable in pinned)))
        _set_host_mode(HOST_MODES["rn"])
        return result.pinned()

    return Function(f"{name}.{mode}", [F64] * len(sources), F64, body, "noinline")(*sources)


def fused(first: Float, second: Float, addend: Float, target: Format, mode: str) -> Any:
    """Returns `first * second + addend`, rounded once."""
    if target.bits == 64 or (target.bits == 32 and mode == "rn"):
        return in_mode("fma", lambda a, b, c: a.intrinsic("fma", b, c), mode, first, second, addend)  # type: ignore[arg-type]
    if mode == "rm":  # Also gives an exact zero its sign, which is negative in this mode alone.
        return -fused(-first, second, -addend, target, "rp")

    def exactly(a: Float, b: Float, c: Float) -> F32:
        return narrow(sum_to_odd(F64(a) * b, F64(c)), target, mode)  # The product is exact.

    if target is SINGLE:
        wide, error = _two_sum(F64(first) * second, F64(addend))
        return _directed(F32(wide), wide - F32(wide) + error, mode)
    if mode != "rn":
        return exactly(first, second, addend)
    # Rounding a half twice goes wrong only if the first rounding lands it midway between two others.
    total, product = first.intrinsic("fma", second, addend), first * second
    is_midway = raw(total) % (1 << target.shift) == 1 << target.shift - 1
    is_exact, result = (total - product == addend) & (total - addend == product), Variable(total)
    with when(~is_exact & (is_midway | (abs(total) < target.smallest_normal)), unlikely=True):
        result.value = Function(f"fma to {target}", [F32] * 3, F32, exactly, RARE)(first, second, addend)
    return narrow(result.value, target, mode)


def rounded(name: str, compute: Callable[..., Any], target: Format, mode: str, *sources: Any) -> Any:
    """For a quotient or a root. Too few digits go into a narrow one for an inexact double to look exact."""
    if target.bits == 64 or mode == "rn":
        return in_mode(name, compute, mode, *sources)
    return narrow(compute(*map(F64, sources)), target, mode)
