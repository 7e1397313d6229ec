"""Elementary functions of a float32, good to about 36 bits, which is enough to round to one.

They use only arithmetic, and not the host's C library, so they vectorize and give the same bits on every machine.
"""

import math
from collections.abc import Sequence

from nbgpu.native import F64, S64, U64, minimum, select
from nbgpu.simulator.codegen.table import raw
from nbgpu.simulator.instructions.scalar.formats import DOUBLE_BIAS, DOUBLE_FRACTION_BITS, clip, with_sign_of

ROUNDER = 1.5 * 2.0**DOUBLE_FRACTION_BITS  # Adding this leaves the nearest integer in a double's lowest bits.
ROOT_HALF_BITS = 0x3FE6A09E667F3BCD
# Taylor series: of 2^x; of log2((1 + x) / (1 - x)) / x, and of sin(2 pi x) / x, both in the square of x.
POWER = [math.log(2) ** n / math.factorial(n) for n in range(10)]
LOGARITHM = [2 / math.log(2) / n for n in range(1, 14, 2)]
SINE = [(-1) ** (n // 2) * math.tau**n / math.factorial(n) for n in range(1, 16, 2)]


def _polynomial(x: F64, coefficients: Sequence[float]) -> F64:
    """By Estrin's scheme, whose steps wait less for each other than Horner's."""
    terms = [F64(item) for item in coefficients]
    while len(terms) > 1:
        pairs = [low + high * x for low, high in zip(terms[::2], terms[1::2])]
        terms, x = pairs + terms[2 * len(pairs) :], x * x
    return terms[0]


def exp2(value: F64) -> F64:
    value = clip(value, 200)
    shifted = value + ROUNDER
    scale = (raw(shifted) + DOUBLE_BIAS << DOUBLE_FRACTION_BITS).view(F64)
    return _polynomial(value - (shifted - ROUNDER), POWER) * scale


def log2(value: F64) -> F64:
    exponent = S64(raw(value) - ROOT_HALF_BITS) >> DOUBLE_FRACTION_BITS
    near_one = (raw(value) - U64(exponent << DOUBLE_FRACTION_BITS)).view(F64)
    ratio = (near_one - 1) / (near_one + 1)
    result = (raw(F64(ROUNDER)) + exponent).view(F64) - ROUNDER + ratio * _polynomial(ratio * ratio, LOGARITHM)
    special = select(value == 0, -math.inf, select(value < 0, math.nan, value))
    return select((value > 0) & (value < math.inf), result, special)


def tanh(value: F64) -> F64:
    power = exp2(minimum(abs(value), 32) * (2 / math.log(2)))
    return select(abs(value) > 2.0**-13, with_sign_of((power - 1) / (power + 1), value), value)


def sin(angle: F64) -> F64:
    """As on a GPU, this and `cos` lose digits for large angles."""
    turns = _turns(angle)
    return select(angle == 0, angle, _sine(select(abs(turns) > 0.25, with_sign_of(0.5, turns) - turns, turns)))


def cos(angle: F64) -> F64:
    return _sine(F64(0.25) - abs(_turns(angle)))


def _turns(angle: F64) -> F64:
    """Returns the angle as a fraction of a turn, from -1/2 to 1/2."""
    turns = angle * (1 / math.tau)
    return turns - turns.intrinsic("rint")


def _sine(turns: F64) -> F64:
    """For at most a quarter of a turn."""
    return turns * _polynomial(turns * turns, SINE)
