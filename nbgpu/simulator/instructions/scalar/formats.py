"""The formats of floats. A double is computed as itself, and every other as a float32."""

from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from nbgpu.native import F32, F64, U32, Float, integer_type, minimum, select
from nbgpu.simulator.codegen.table import raw


class Format(NamedTuple):
    """The layout and the range of one floating-point type."""

    bits: int
    fraction_bits: int
    min_exponent: int
    largest: float
    has_infinity: bool = True
    has_nan: bool = True

    @property
    def smallest_normal(self) -> float:
        return 2.0**self.min_exponent

    @property
    def sign(self) -> int:
        return 1 << self.bits - 1

    @property
    def infinity(self) -> int:
        return self.sign - (1 << self.fraction_bits)

    @property
    def first_special(self) -> int:
        """The least magnitude that is no finite number."""
        return self.infinity if self.has_infinity else self.sign - self.has_nan

    @property
    def shift(self) -> int:
        """How many fewer bits of fraction it has than a float32."""
        return SINGLE.fraction_bits - self.fraction_bits

    @property
    def bias(self) -> int:
        """How much smaller the bias of its exponent is than a float32's."""
        return self.min_exponent - SINGLE.min_exponent


def _format(kind: object, **special: bool) -> Format:
    facts = ml_dtypes.finfo(kind)
    return Format(facts.bits, facts.nmant, facts.minexp, float(facts.max), **special)


FORMATS = {
    "f64": _format(np.float64),
    "f32": _format(np.float32),
    "tf32": Format(32, 10, -126, (2 - 2**-10) * 2.0**127),
    "f16": _format(np.float16),
    "bf16": _format(ml_dtypes.bfloat16),
    "e5m2": _format(ml_dtypes.float8_e5m2),
    "e4m3": _format(ml_dtypes.float8_e4m3fn, has_infinity=False),
    "e3m2": _format(ml_dtypes.float6_e3m2fn, has_infinity=False, has_nan=False),
    "e2m3": _format(ml_dtypes.float6_e2m3fn, has_infinity=False, has_nan=False),
    "e2m1": _format(ml_dtypes.float4_e2m1fn, has_infinity=False, has_nan=False),
}
SINGLE = FORMATS["f32"]
DOUBLE_BIAS, DOUBLE_FRACTION_BITS = 1023, 52
TF32_KEPT_BITS = 0xFFFFE000  # Of a float32. The tensor cores drop the rest without rounding.


def decode(code: Any, source: Format) -> Any:
    """Returns a register's value, as a float. A NaN keeps its payload."""
    if isinstance(code, Float):
        return code
    if not source.bias:
        return (U32(code) << source.shift).view(F32)
    magnitude = U32(code) & source.sign - 1
    # With its fields in a float32's places, a number is only too small by the difference of the two biases.
    moved = magnitude << source.shift
    normal = moved + (source.bias << SINGLE.fraction_bits)
    subnormal = raw((normal + (1 << SINGLE.fraction_bits)).view(F32) - source.smallest_normal)
    finite = select(magnitude < 1 << source.fraction_bits, subnormal, normal)
    value = select(magnitude >= source.first_special, moved | SINGLE.infinity, finite)
    return (value | U32(code.has(source.sign)) << 31).view(F32)


def encode(value: Float, target: Format, *, keeps_payload: bool = False) -> Any:
    """Takes a float that the format holds exactly. Below float64, a GPU has one NaN: every bit set but the sign."""
    if target.bits == 64:
        return F64(value)
    value = F32(value)
    if target.bits == 32:
        return value if keeps_payload else select(value.is_nan(), target.sign - 1, raw(value)).view(F32)
    code = bits = raw(value) >> target.shift
    sign = raw(value) >> 31 << target.bits - 1
    if target.bias:
        # Adding this leaves a subnormal's code in a float32's lowest bits.
        aligner, magnitude = F32(target.smallest_normal * 2**target.shift), abs(value)
        normal = (raw(magnitude) >> target.shift) - (target.bias << target.fraction_bits)
        code = select(magnitude < target.smallest_normal, raw(magnitude + aligner) - raw(aligner), normal)
        code = (minimum(code, target.infinity) if target.has_infinity else code) | sign
    nan = bits & target.sign - 1 | sign if keeps_payload else target.sign - 1
    return integer_type(max(target.bits, 8))(select(value.is_nan(), nan, code))


def with_sign_of(magnitude: Float | float, sign: Float) -> Any:
    return type(sign)(magnitude).intrinsic("copysign", sign)


def flush(value: Float, source: Format) -> Any:
    return select(abs(value) < source.smallest_normal, with_sign_of(0, value), value)


def saturate(value: Float) -> Any:
    return select(value > 0, minimum(value, 1), 0)


def rectify(value: Float) -> Any:
    return select(value.is_negative() & ~value.is_nan(), 0, value)


def clip(value: Float, bound: float) -> Any:
    """A NaN stays one."""
    return select(abs(value) > bound, with_sign_of(bound, value), value)
