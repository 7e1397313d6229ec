"""Edge values and random ones. They come from a hash, so that no library's version can change them."""

import hashlib

import ml_dtypes
import numpy as np

COUNT = 2048
FLOATS = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "f64": np.float64}


def noise(label, count=COUNT):
    return np.frombuffer(hashlib.shake_128(label.encode()).digest(8 * count), "<u8").copy()


def integer_edges(bits):
    top = 1 << bits - 1
    small = [0, 1, 2, 3, 7, 8, 15, 16, 24, 31, 32, 33, 63, 64, 127, 128, 255, 256, 0x7FFF, 0x8000, 0xFFFF, 0x10000]
    large = [-1, -2, -128, -129, top, top - 1, top + 1, 2**24 + 1, 2**31, 2**32 - 1, 2**53 + 1, 0x80808080_7F7F0180]
    return np.array([value % (1 << bits) for value in small + large], np.uint64)


def float_edges(dtype):
    facts = ml_dtypes.finfo(dtype)
    epsilon, tiny, least = float(facts.eps), float(facts.smallest_normal), float(facts.smallest_subnormal)
    both_signs = [0, least, tiny - least, tiny, 0.5, 1, 1 + epsilon, 1.5, 2.5, 2.0**31, float(facts.max), np.inf]
    others = [np.nan, 1 - epsilon / 2, epsilon / 2, 3, 1 / 3, 255.5, 448, 65520, 2.0**63, 2.0**64, tiny**0.5, 2.0**-140]
    return raw(np.array([*both_signs, *np.negative(both_signs), *others]), dtype)


def raw(values, dtype):
    with np.errstate(all="ignore"):
        return values.astype(dtype).view(f"u{np.dtype(dtype).itemsize}").astype(np.uint64)


def operand(kind, position, label=""):
    """Returns one operand's bits for each thread. The first two operands meet in every pair of their edge values."""
    if kind.endswith("x2"):
        part = kind.removesuffix("x2")
        return operand(part, position) | operand(part, position + 2, "high") << int(part[-2:])
    bits = 1 if kind == "pred" else int(kind.lstrip("bsuf"))
    random = noise(f"{kind} {position} {label}")
    if kind in FLOATS:
        edges, anything = float_edges(FLOATS[kind]), random >> 64 - bits
        with np.errstate(all="ignore"):
            is_nan = np.isnan(anything.astype(f"u{bits // 8}").view(FLOATS[kind]))
        nearby = raw(np.ldexp(random.view(np.int64) / 2**63, (random % 9).astype(int)), FLOATS[kind])
        values = np.where((random >> 8 & 3 == 0) & ~is_nan, anything, nearby)
    else:
        edges = integer_edges(bits)
        values = random >> 64 - bits >> np.where(random & 1, 0, random % bits).astype(np.uint64)
    pairs = np.arange(len(edges) ** 2)
    choices = [pairs % len(edges), pairs // len(edges)][position] if position < 2 else random[: len(pairs)] % len(edges)
    values[: len(pairs)] = edges[choices]
    return values
