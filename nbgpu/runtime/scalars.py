"""Converts one Python number to one C++ number, or says why it does not fit."""

import math
import numbers
from typing import Any

import numpy as np

from nbgpu.compiler.cpp_types import Scalar
from nbgpu.wording import describe, with_cure


class Mismatch(Exception):
    """A value does not fit. The text completes a sentence that begins with the parameter, which the catcher knows."""

    def __init__(self, problem: str, cure: str = "", path: str = "") -> None:
        super().__init__(with_cure(problem, cure))
        self.path = path  # The field within the parameter, such as `.corner[2]`.


def integer_range(bits: int, is_signed: bool, either_sign: bool = False) -> range:
    return range(-(1 << bits - 1) if is_signed or either_sign else 0, 1 << bits - (is_signed and not either_sign))


def to_integer(value: object, allowed: range) -> int:
    number = _number(value)
    if number is None:
        raise Mismatch(f"needs a whole number, but got {describe(value)}")
    if not isinstance(number, int) and not (math.isfinite(number) and number == int(number)):
        raise Mismatch(f"needs a whole number, but got {describe(value)}", "Round it yourself, or divide with //.")
    if int(number) not in allowed:
        raise Mismatch(f"holds {allowed[0]} to {allowed[-1]}, but got {describe(value)}")
    return int(number)


def scalar_bytes(kind: Scalar, value: object) -> bytes:
    size = kind.size_bytes
    if kind.dtype.kind == "b":
        return bytes([to_integer(value, range(2))])
    if kind.dtype.kind in "iu":
        if kind.name == "char" and isinstance(value, str | bytes) and len(value) == 1 and value.isascii():
            value = ord(value)
        number = to_integer(value, integer_range(8 * size, kind.dtype.kind == "i", kind.either_sign))
        return number.to_bytes(size, "little", signed=number < 0)
    real = _number(value)
    if real is None:
        raise Mismatch(f"needs a real number, but got {describe(value)}")
    try:
        with np.errstate(all="ignore"):
            converted = np.array(float(real)).astype(kind.dtype)
        if math.isfinite(float(converted)) != math.isfinite(real):
            raise OverflowError
    except OverflowError:
        raise Mismatch(f"is too narrow for {describe(value)}") from None
    return converted.tobytes()


def _number(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        if value.ndim or value.dtype.kind in "mMSUO" or np.ma.is_masked(value):
            return None
        value = float(value) if value.dtype == np.longdouble else value.item()
    if isinstance(value, int | float | numbers.Real):
        return value
    try:
        return value.__index__()
    except (AttributeError, TypeError):
        return None
