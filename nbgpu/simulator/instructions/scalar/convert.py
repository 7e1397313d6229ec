"""Conversions between types."""

import math
import operator
from collections.abc import Callable
from typing import Any

from nbgpu.native import (
    F32,
    F64,
    U8,
    U16,
    U32,
    Integer,
    Value,
    Variable,
    maximum,
    minimum,
    otherwise,
    select,
    when,
)
from nbgpu.simulator.codegen.poison import follows_bits
from nbgpu.simulator.codegen.table import Operation, native_type, operation, raw
from nbgpu.simulator.instructions.scalar import rounding
from nbgpu.simulator.instructions.scalar.formats import (
    FORMATS,
    TF32_KEPT_BITS,
    clip,
    decode,
    encode,
    flush,
    rectify,
    saturate,
)
from nbgpu.simulator.instructions.scalar.integer import clamp, limits
from nbgpu.simulator.instructions.scalar.packing import pack, unpack

INTEGER = r"\.([su](?:8|16|32|64))"
FLOAT = r"\.(f16|bf16|f32|f64)"
PAIR_SOURCES = r"\.(f32|f16x2|bf16x2)"
SCALE_NAN = 0xFF


@operation(rf"cvt(\.sat)?{INTEGER}{INTEGER}")
def integer_to_integer(saturates: str, result: str, source: str) -> Operation:
    kind = native_type(result)
    if saturates:
        return Operation(lambda value: clamp(value, kind), [result], [source])
    return Operation(kind, [result], [source], follows_bits(kind))


@operation(rf"cvt\.(r[nzmp])(?:\.ftz)?(\.sat)?{FLOAT}{INTEGER}")
def integer_to_float(mode: str, saturates: str, result: str, source: str) -> Operation:
    target = FORMATS[result]

    def compute(value: Integer) -> Value:
        if mode == "rn" and target.bits >= 32:
            converted = native_type(result)(value)
            return saturate(converted) if saturates else converted
        if value.bits < 64:
            converted = rounding.narrow((F32 if value.bits < 32 else F64)(value), target, mode)
        else:
            parts = F64(value >> 32) * 2.0**32, F64(U32(value))
            if result == "f64":  # Rounding down would make an exact zero negative.
                converted = rounding.in_mode("add", operator.add, mode, *parts) + 0.0
            else:
                converted = rounding.narrow(rounding.sum_to_odd(*parts), target, mode)
        return encode(saturate(converted) if saturates else converted, target)

    return Operation(compute, [result], [source])


@operation(rf"cvt\.(r[nzmp])i(\.ftz)?(?:\.sat)?{INTEGER}{FLOAT}")
def float_to_integer(mode: str, flushes: str, result: str, source: str) -> Operation:
    kind, form = native_type(result), FORMATS[source]
    lowest, highest = limits(kind)
    for_nan = 1 << kind.bits - 1 if "64" in source + result else 0

    def compute(code: Value) -> Integer:
        value = decode(code, form)
        value = flush(value, form) if flushes else value
        whole, converted = value if mode == "rz" else rounding.to_integer(value, mode), Variable(kind)
        with when(~((whole >= float(lowest)) & (whole < float(highest + 1))), unlikely=True):
            converted.value = select(whole.is_nan(), for_nan, select(whole > 0, kind(highest), lowest))
        with otherwise():
            converted.value = kind(whole)
        return converted.value

    return Operation(compute, [result], [source])


def _converter(mode: str, modifiers: str, result: str, source: str) -> Callable[[Any], Any]:
    target, form, words = FORMATS[result], FORMATS[source], modifiers.split(".")

    def convert(code: Any) -> Any:
        value = decode(code, form)
        flushes_source = "ftz" in words and source == "f32" and result != "f16"
        wide = encode(flush(value, form), form) if flushes_source else value
        if mode.endswith("i"):
            wide = rounding.to_integer(wide, mode[:-1])
        if "satfinite" in words:
            wide = clip(wide if target.has_nan else select(wide.is_nan(), target.largest, wide), target.largest)
        wide = rectify(wide) if "relu" in words else wide
        is_exact = form.bits <= 8 < target.bits  # Both kinds of half hold all such numbers.
        converted = wide if is_exact else rounding.narrow(wide, target, mode if mode in rounding.TO_INTEGER else "rn")
        converted = flush(converted, target) if "ftz" in words and result == "f32" else converted
        # Hardware keeps a NaN's payload to and from float64.
        return encode(saturate(converted) if "sat" in words else converted, target, keeps_payload=source == "f64")

    return convert


@operation(r"cvt(?:\.r[nzmp])?\.f32\.(bf16|f32)")
def keep_bits(source: str) -> Operation:
    return Operation(lambda value: U32(raw(value)) << 32 - value.bits, ["b32"], [source])


@operation(r"cvt\.rna(\.satfinite)?\.tf32\.f32")
def to_tensor_float_by_adding(saturates: str) -> Operation:
    def compute(value: F32) -> U32:
        rounded = select(abs(value) < math.inf, raw(value) + 0x1000, raw(value)) & TF32_KEPT_BITS
        return select(abs(rounded.view(F32)) < math.inf, rounded, rounded - 0x2000) if saturates else rounded

    return Operation(compute, ["b32"], ["f32"])


@operation(rf"cvt(\.r[nzmp]i?)?((?:\.(?:ftz|sat|relu|satfinite))*){FLOAT}{FLOAT}")
def float_to_float(mode: str, modifiers: str, result: str, source: str) -> Operation:
    return Operation(_converter(mode, modifiers, result, source), [result], [source])


@operation(r"cvt\.(rn|rz)((?:\.(?:relu|satfinite))*)\.tf32\.f32")
def to_tensor_float(mode: str, modifiers: str) -> Operation:
    convert = _converter(mode, modifiers, "tf32", "f32")
    return Operation(lambda value: raw(convert(value)) & TF32_KEPT_BITS, ["b32"], ["f32"])


def _from_two(convert: Callable[[Any], Any], result: str, source: str) -> Operation:
    """The halves come from a pair, or from two floats of which the upper is first."""

    def compute(*sources: Value) -> Value:
        low, high = map(convert, sources[::-1] if source == "f32" else unpack(sources[0], source.removesuffix("x2")))
        return high << 4 | low if result == "b8" else pack([low, high])

    return Operation(compute, [result], [source] * (2 if source == "f32" else 1))


@operation(rf"cvt\.(rn|rz)((?:\.(?:relu|satfinite))*)\.(f16|bf16|e4m3|e5m2|e2m1|e2m3|e3m2)x2{PAIR_SOURCES}")
def to_pair(mode: str, modifiers: str, result: str, source: str) -> Operation:
    held = {4: "b8", 16: "b32"}.get(FORMATS[result].bits, "b16")
    return _from_two(_converter(mode, modifiers, result, source.removesuffix("x2")), held, source)


@operation(r"cvt\.rn(\.relu)?\.(f16|bf16)x2\.(e4m3|e5m2|e2m1|e2m3|e3m2)x2")
def from_narrow_pair(modifiers: str, result: str, source: str) -> Operation:
    convert, is_one_byte = _converter("rn", modifiers, result, source), source == "e2m1"
    return Operation(
        lambda pair: pack([convert(code) for code in ([pair, pair >> 4] if is_one_byte else unpack(pair, "b8"))]),
        ["b32"],
        ["b8" if is_one_byte else "b16"],
    )


@operation(rf"cvt\.(rz|rp)(\.satfinite)?\.ue8m0x2{PAIR_SOURCES}")
def to_scale_pair(mode: str, saturates: str, source: str) -> Operation:
    def convert(code: Value) -> U8:
        value = decode(code, FORMATS[source.removesuffix("x2")])
        magnitude = raw(abs(value))
        # The lowest code stands for 2^-127, which as a float32 is a subnormal.
        scale = select(magnitude > 0x400000, magnitude + 0x7FFFFF >> 23, 0) if mode == "rp" else magnitude >> 23
        return U8(select(value.is_nan(), SCALE_NAN, minimum(scale, SCALE_NAN - bool(saturates))))

    return _from_two(convert, "b16", source)


@operation(r"cvt\.rn\.bf16x2\.ue8m0x2")
def from_scale_pair() -> Operation:
    def convert(scale: U8) -> U16:
        return select(scale == SCALE_NAN, 0x7FFF, maximum(U16(scale) << 7, 0x40))

    return Operation(lambda pair: pack(list(map(convert, unpack(pair, "b8")))), ["b32"], ["b16"])


@operation(r"cvt\.pack\.sat\.([su])(2|4|8|16)\.s32(?:\.b32)?")
def pack_integers(sign: str, width_text: str) -> Operation:
    width = int(width_text)
    lowest, mask = -(1 << width - 1) if sign == "s" else 0, (1 << width) - 1

    def compute(*sources: Integer) -> Integer:
        high, low = (minimum(maximum(value, lowest), lowest + mask) & mask for value in sources[:2])
        return high << width | low | (sources[2] << 2 * width if width < 16 else 0)

    return Operation(compute, ["b32"], ["s32"] * (2 if width == 16 else 3))
