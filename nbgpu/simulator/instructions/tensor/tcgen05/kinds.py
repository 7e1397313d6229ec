"""The kinds of `tcgen05.mma`, and the 32-bit descriptor that gives an instruction its shape and types."""

import functools
from typing import NamedTuple

from nbgpu.simulator.codegen.table import Unknown
from nbgpu.simulator.instructions.tensor.elements import BITS

SMALL_FLOATS = {0: "e4m3", 1: "e5m2", 3: "e2m3", 4: "e3m2", 5: "e2m1"}
# For each kind: the codes of its operands' types, and those of its sums or else of its scales.
KINDS = {
    "f16": ({0: "f16", 1: "bf16"}, {0: "f16", 1: "f32"}),
    "tf32": ({2: "tf32"}, {1: "f32"}),
    "f8f6f4": (SMALL_FLOATS, {0: "f16", 1: "f32"}),
    "i8": ({0: "u8", 1: "s8"}, {2: "s32"}),
    "mxf8f6f4": (SMALL_FLOATS, {1: "ue8m0"}),
    "mxf4": ({1: "e2m1"}, {1: "ue8m0"}),
    "mxf4nvf4": ({1: "e2m1"}, {0: "ue4m3", 1: "ue8m0"}),
}


class BadDescriptor(Exception):
    """Its text says what is wrong."""


class Factor(NamedTuple):
    """What an instruction descriptor says of A or of B."""

    element: str
    is_negated: bool
    is_mn_major: bool
    scale_byte: int


class DecodedProduct(NamedTuple):
    """A decoded instruction descriptor."""

    m: int
    n: int
    a: Factor
    b: Factor
    sums: str
    saturates: bool
    scales: str  # Empty if it has none.
    is_dense: bool  # Two 4-bit elements share a byte. Otherwise each 16 of them are padded to 16 bytes.


@functools.lru_cache(maxsize=256)
def decode_product(descriptor: int, kind: str, blocks: int, scales_per_row: int) -> DecodedProduct:
    """`blocks` is 1, or 2 for a pair."""

    def field(first: int, width: int = 1) -> int:
        return descriptor >> first & (1 << width) - 1

    def named(what: str, code: int, names: dict[int, str]) -> str:
        choices = ", ".join(f"{number} ({name})" for number, name in names.items())
        _require(code in names, f"The type of {what} has the code {code}, but the kind {kind} takes {choices}.")
        return names[code]

    is_scaled, is_dense = kind.startswith("mx"), kind.startswith("mxf4")
    if field(2) or (is_dense and field(31)):
        raise Unknown("a sparse `tcgen05.mma`" if field(2) else "a `tcgen05.mma` with K = 96")
    elements, others = KINDS[kind]
    a, b = (
        Factor(named(name, field(7 + 3 * i, 3), elements), bool(field(13 + i)), bool(field(15 + i)), byte * is_scaled)
        for i, (name, byte) in enumerate([("A", field(29, 2)), ("B", field(4, 2))])
    )
    sums = "f32" if is_scaled else named("D", field(4, 2), others)
    scales = named("the scales", field(23), others) if is_scaled else ""
    product = DecodedProduct(field(24, 5) << 4, field(17, 6) << 3, a, b, sums, bool(field(3)), scales, is_dense)
    for bit in (3, 6, 31) if is_scaled else (6, 23, 29) if kind == "i8" else (3, 6, 23, 29):
        _require(not field(bit), f"Bit {bit} must be zero in the kind {kind}.")
    _check_shape(product, kind, blocks)
    _check_types(product, scales_per_row)
    return product


def _check_shape(product: DecodedProduct, kind: str, blocks: int) -> None:
    who = f"the kind {kind} on {'a pair of blocks' if blocks == 2 else 'one block'}"
    heights = [128] if product.scales and blocks == 1 else [64 * blocks, 128 * blocks]
    _require(product.m in heights, f"M is {product.m}, but {who} takes {' or '.join(map(str, heights))}.")
    step = 8 * blocks
    if product.b.is_mn_major and BITS[product.b.element] == 8:
        step, who = 2 * step, f"{who}, with an MN-major B,"
    elif kind == "i8" and (blocks == 2 or product.n > 32):
        step *= 2
    is_allowed = 0 < product.n <= 256 and product.n % step == 0
    _require(is_allowed, f"N is {product.n}, but {who} takes multiples of {step} up to 256.")


def _check_types(product: DecodedProduct, scales_per_row: int) -> None:
    a, b = product.a, product.b
    _require(product.sums != "f16" or "bf16" not in (a.element, b.element), "Products of bf16 need f32 sums.")
    _require(product.sums != "s32" or not (a.is_negated or b.is_negated), "Integers cannot be negated.")
    _require(product.scales != "ue4m3" or scales_per_row == 4, "Scales of type ue4m3 each cover 16 elements.")
    for name, factor in (("A", a), ("B", b)):
        is_allowed = BITS[factor.element] >= 8 or not factor.is_mn_major
        _require(is_allowed, f"{name} is MN-major, but {factor.element} must be K-major.")
        is_aligned = factor.scale_byte % max(scales_per_row, 1) == 0
        _require(is_aligned, f"The scale ID of {name} is {factor.scale_byte}, not a multiple of {scales_per_row}.")


def _require(condition: bool, complaint: str) -> None:
    if not condition:
        raise BadDescriptor(complaint)
