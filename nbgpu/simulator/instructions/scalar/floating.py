"""Floating-point arithmetic. Approximate instructions give the nearest answer, which is within their bounds."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from nbgpu.native import F64, U64, Float, Variable, rare, select, when
from nbgpu.simulator.codegen.table import Operation, operation, raw
from nbgpu.simulator.instructions.scalar import elementary, rounding
from nbgpu.simulator.instructions.scalar.formats import FORMATS, decode, encode, flush, rectify, saturate, with_sign_of
from nbgpu.simulator.instructions.scalar.packing import pack, unpack

FLOAT = r"\.(f64|(?:f32|f16|bf16)(?:x2)?)"
MODE = r"(\.r[nzmp])?"


def _square_root(value: Float) -> Float:
    """Given a plain `sqrt`, LLVM would drop the choice of NaN that follows it."""
    return select(value < 0, math.nan, with_sign_of(abs(value).intrinsic("sqrt"), value))


PLAIN: dict[str, Callable[..., Any]] = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}
FUNCTIONS: dict[str, Callable[[Any], Any]] = {
    "rcp": lambda value: 1 / value,
    "sqrt": _square_root,
    "rsqrt": lambda value: 1 / value.intrinsic("sqrt"),
    "sin": elementary.sin,
    "cos": elementary.cos,
    "tanh": elementary.tanh,
    "ex2": elementary.exp2,
    "lg2": elementary.log2,
}
NEW_NAN, QUIET = 0xFFF8 << 48, 1 << 51
HIGH_WORD = 0xFFFFFFFF << 32


@rare
def _nan_from(first: F64, second: F64, third: F64) -> F64:
    """In float64 a NaN passes through, sign and all. A new one is negative."""
    nan = U64(NEW_NAN)
    for source in (first, second, third):
        nan = select(source.is_nan(), raw(source) | QUIET, nan)
    return nan.view(F64)


def float_operation(
    function: Callable[..., Any],
    kind: str,
    count: int,
    flushes: str = "",
    limit: str = "",
    linear_in: tuple[int, ...] = (),
) -> Operation:
    """Adds what float instructions have in common: flushing, clamping, NaNs, and pairs in one register."""
    part = kind.removesuffix("x2")
    form = FORMATS[part]

    def flushing(*sources: Float) -> Float:
        flushed = [flush(source, form) for source in sources]
        result = Variable(flush(function(*flushed), form))
        if linear_in:  # It is flushed if it would be subnormal at full precision, which twice the result shows.
            with when(abs(result.value) == form.smallest_normal, unlikely=True):
                doubled = (value + value if index in linear_in else value for index, value in enumerate(flushed))
                twice = function(*doubled)
                result.value = select(abs(twice) < 2 * form.smallest_normal, result.value * 0, result.value)
        return result.value

    def compute(*codes: Any, keeps_payload: bool = False) -> Any:
        sources = [decode(code, form) for code in codes]
        if kind == "f64":
            double = Variable(function(*sources))
            with when(double.value.is_nan(), unlikely=True):
                double.value = _nan_from(*[*sources, 0, 0][:3])
            return double.value
        result = (flushing if flushes else function)(*sources)
        limited = {"sat": saturate, "relu": rectify}[limit](result) if limit else result
        return encode(limited, form, keeps_payload=keeps_payload)

    def compute_pair(*sources: Any) -> Any:
        return pack([compute(*parts) for parts in zip(*(unpack(source, part) for source in sources))])

    with_any_nan = functools.partial(compute, keeps_payload=True) if kind == "f32" else None
    plain = Operation(compute_pair if kind.endswith("x2") else compute, [kind], [kind] * count)
    return plain._replace(ignores_nan_bits=kind == "f32", with_any_nan=with_any_nan)


@operation(rf"(add|sub|mul){MODE}(\.ftz)?(\.sat)?{FLOAT}")
def arithmetic(name: str, mode: str, flushes: str, limit: str, kind: str) -> Operation:
    target = FORMATS[kind.removesuffix("x2")]

    def function(first: Float, second: Float) -> Float:
        if mode in ("", "rn"):  # A float32 has enough digits that rounding a half twice is harmless.
            return rounding.narrow(PLAIN[name](first, second), target, "rn")
        one, zero = type(first)(1), type(first)(0.0 if mode == "rm" else -0.0)
        sources = (first, second, zero) if name == "mul" else (first, one, second if name == "add" else -second)
        return rounding.fused(*sources, target, mode)

    return float_operation(function, kind, 2, flushes, limit, (0,) if name == "mul" else ())


@operation(rf"(?:fma|mad){MODE}(\.ftz)?(\.sat|\.relu)?{FLOAT}")
def fused_multiply_add(mode: str, flushes: str, limit: str, kind: str) -> Operation:
    function = functools.partial(rounding.fused, target=FORMATS[kind.removesuffix("x2")], mode=mode or "rn")
    return float_operation(function, kind, 3, flushes, limit, (0, 2))


@operation(r"(add|sub|fma)(\.r[nzmp])?(\.sat)?\.f32\.(f16|bf16)")
def mixed_precision(name: str, mode: str, limit: str, kind: str) -> Operation:
    plain = fused_multiply_add(mode, "", limit, "f32") if name == "fma" else arithmetic(name, mode, "", limit, "f32")
    return Operation(
        lambda *sources: plain.compute(*(decode(source, FORMATS[kind]) for source in sources)),
        ["f32"],
        [kind] * (len(plain.sources) - 1) + ["f32"],
    )


@operation(r"div\.(r[nzmp]|full|approx)(\.ftz)?\.(f32|f64)")
def divide(mode: str, flushes: str, kind: str) -> Operation:
    def function(numerator: Float, denominator: Float) -> Float:
        if mode == "approx":  # It multiplies by a reciprocal, which for these is too small to survive.
            denominator = select(abs(denominator) > 2.0**126, denominator * math.inf, denominator)
        exact_mode = mode if mode[0] == "r" else "rn"
        return rounding.rounded("div", operator.truediv, FORMATS[kind], exact_mode, numerator, denominator)

    return float_operation(function, kind, 2, flushes, linear_in=(0,))


@operation(r"(rcp|sqrt)\.(r[nzmp])(\.ftz)?\.(f32|f64)")
def rounded_function(name: str, mode: str, flushes: str, kind: str) -> Operation:
    return float_operation(
        functools.partial(rounding.rounded, name, FUNCTIONS[name], FORMATS[kind], mode), kind, 1, flushes
    )


@operation(r"(rcp|rsqrt)\.approx\.ftz\.f64")
def rough_double(name: str) -> Operation:
    """These read and write only the upper 32 bits."""

    def function(value: F64) -> U64:
        result = flush(FUNCTIONS[name](flush((raw(value) & HIGH_WORD).view(F64), FORMATS["f64"])), FORMATS["f64"])
        return select(result.is_nan(), 0x7FFFFFFF << 32, raw(result) & HIGH_WORD)

    return Operation(function, ["f64"], ["f64"])


@operation(rf"(rcp|sqrt|rsqrt|sin|cos|tanh|ex2|lg2)\.approx(\.ftz)?{FLOAT}")
def approximate(name: str, flushes: str, kind: str) -> Operation:
    target = FORMATS[kind.removesuffix("x2")]
    return float_operation(lambda value: rounding.narrow(FUNCTIONS[name](F64(value)), target, "rn"), kind, 1, flushes)


@operation(rf"(abs|neg)(\.ftz)?{FLOAT}")
def change_sign(name: str, flushes: str, kind: str) -> Operation:
    return float_operation(abs if name == "abs" else operator.neg, kind, 1, flushes)


@operation(r"copysign\.(f32|f64)")
def copy_sign(kind: str) -> Operation:
    return Operation(lambda sign, magnitude: with_sign_of(magnitude, sign), [kind], [kind, kind])


@operation(rf"(min|max)(\.ftz)?(\.NaN)?(\.xorsign)?(\.abs)?{FLOAT}")
def extreme(name: str, flushes: str, keeps_nan: str, mixes_signs: str, of_magnitudes: str, kind: str) -> Operation:
    def of_two(first: Float, second: Float) -> Float:
        wins = first < second if name == "min" else first > second
        wins |= (first == second) & (first.is_negative() == (name == "min"))  # -0 is below +0.
        return select(wins | (first if keeps_nan else second).is_nan(), first, second)

    def function(*sources: Float) -> Float:
        result = functools.reduce(of_two, map(abs, sources) if of_magnitudes else sources)
        return select(sources[0].is_negative() != sources[1].is_negative(), -result, result) if mixes_signs else result

    ignores_nan_bits = kind == "f32" and not mixes_signs
    plain = float_operation(function, kind, 2, flushes)
    return plain._replace(repeats_last_source=True, ignores_nan_bits=ignores_nan_bits)
