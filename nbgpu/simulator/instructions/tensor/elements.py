"""The number formats of the tensor cores, and their multiply-accumulate.

An element's bits are its code. Every value of every format, integers included, is exact as a float64.
"""

import functools

import ml_dtypes
import numpy as np

from nbgpu.dtypes import Array
from nbgpu.simulator.codegen import array_poison
from nbgpu.simulator.instructions.scalar.formats import TF32_KEPT_BITS

# Each format's width in bits, and a type whose lowest bits are the same code.
FORMATS: dict[str, tuple[int, type]] = {
    "f64": (64, np.float64),
    "f32": (32, np.float32),
    "tf32": (32, np.float32),
    "s32": (32, np.int32),
    "f16": (16, np.float16),
    "bf16": (16, ml_dtypes.bfloat16),
    "e4m3": (8, ml_dtypes.float8_e4m3fn),
    "e5m2": (8, ml_dtypes.float8_e5m2),
    "ue8m0": (8, ml_dtypes.float8_e8m0fnu),
    "ue4m3": (8, ml_dtypes.float8_e4m3fn),
    "s8": (8, np.int8),
    "u8": (8, np.uint8),
    "e3m2": (6, ml_dtypes.float6_e3m2fn),
    "e2m3": (6, ml_dtypes.float6_e2m3fn),
    "e2m1": (4, ml_dtypes.float4_e2m1fn),
    "s4": (4, ml_dtypes.int4),
    "u4": (4, np.uint8),
    "b1": (1, np.uint8),
}
BITS = {kind: bits for kind, (bits, _) in FORMATS.items()}


def split(packed: Array, bits: int) -> Array:
    """Cuts the bytes along the last axis into codes of `bits` each, lowest bits first."""
    data = np.ascontiguousarray(packed).view(np.uint8)
    if bits % 8 == 0:
        return data.view(f"u{bits // 8}")
    if bits == 4:
        return np.stack([data & 15, data >> 4], axis=-1).reshape(*data.shape[:-1], -1)
    digits = np.unpackbits(data, axis=-1, bitorder="little").reshape(*data.shape[:-1], -1, bits)
    return digits[..., 0] if bits == 1 else np.packbits(digits, axis=-1, bitorder="little")[..., 0]


def decode(codes: Array, kind: str) -> Array:
    """Returns the value of each code. Those of under eight bits have a byte each, whose upper bits are ignored."""
    if BITS[kind] <= 16:
        return values_of(kind).take(codes)
    return (codes & TF32_KEPT_BITS if kind == "tf32" else codes).view(FORMATS[kind][1]).astype(np.float64)


def encode(total: Array, kind: str, saturate: bool = False) -> Array:
    """Returns the codes of sums in an accumulator's format: f16, f32, f64 or s32."""
    if kind == "s32":
        whole = np.clip(total, -(2**31), 2**31 - 1) if saturate else total
        return whole.astype(np.int64).astype(np.uint32)
    codes = total.astype(FORMATS[kind][1]).view(f"u{BITS[kind] // 8}")
    if kind != "f64" and (is_nan := np.isnan(total)).any():
        codes[is_nan] = (1 << BITS[kind] - 1) - 1  # The one NaN that they make.
    return codes


def accumulate(a: Array, b: Array, c: Array | float, kind: str, saturate: bool = False) -> Array:
    """Returns the codes of `a @ b + c`, rounded once. A GPU's last bits differ: it drops some as it adds."""
    return encode(a @ b + c, kind, saturate)


def spoiled(bad_a: Array | None, bad_b: Array | None, bad_c: Array | None) -> Array:
    """Returns the poison of `a @ b + c` from that of each element: one of A spoils its row, and one of B its column."""
    rows = None if bad_a is None else bad_a.max(axis=-1, keepdims=True)
    columns = None if bad_b is None else bad_b.max(axis=-2, keepdims=True)
    return array_poison.whole([bad_c, rows, columns])


@functools.cache
def values_of(kind: str) -> Array:
    bits, dtype = FORMATS[kind]
    size_bytes = np.dtype(dtype).itemsize
    codes = np.arange(1 << 8 * size_bytes) & (1 << bits - (kind == "ue4m3")) - 1
    with np.errstate(invalid="ignore"):
        return codes.astype(f"u{size_bytes}").view(dtype).astype(np.float64)
