"""Finds out at run time whether the offsets of an access are evenly spaced, all the same, or scattered.

The test is made on an offset's `Derivation`, which many accesses share: `a[i]`, `b[i + 1]` and `c[i]` need one. The
rest of their addresses, and their bounds checks, are then scalar arithmetic.
"""

from typing import NamedTuple

from nbgpu.native import U32, U64, Bool, integer_type, select
from nbgpu.native.module import compute
from nbgpu.simulator.vectorizer import values
from nbgpu.simulator.vectorizer.hints import LanePattern
from nbgpu.simulator.vectorizer.memory import WIDEST_DENSE_STRIDE
from nbgpu.simulator.vectorizer.values import Derivation, Guess, LaneValue, wide

WIDEST_GAP = 2  # The widest stride, in elements, that is worthwhile with no loop before it.
WIDEST_STRIDE = 256  # In bytes. Beyond it, lanes seldom share a page of shadow.


class Spacing(NamedTuple):
    """What a test has found of the root of a `Derivation`, in the active lanes."""

    first_lane: U64
    last_lane: U64
    first: LaneValue  # The root's value in the first.
    last: LaneValue  # The same in the last, if it `is_strided`.
    is_strided: Bool
    is_same: Bool


def derivation_of(offset: LaneValue, width: int) -> tuple[Derivation, int]:
    """Also returns the likeliest stride of its root: that of an index, or of a pointer to neighbouring elements."""
    derivation = offset.derivation
    if not derivation or (derivation.scale % width and width % derivation.scale):
        derivation = Derivation(offset.widened("i64"), "i64")
    return derivation, max(width // derivation.scale, 1)


def is_worthwhile(stride: int, width: int, worst: LanePattern, follows_loop: bool) -> bool:
    """Scalar code is quicker at stores and cells that lie far apart, unless an abort would lose a loop's work."""
    if worst is LanePattern.SCATTERED:
        return stride <= WIDEST_DENSE_STRIDE
    return stride <= (WIDEST_STRIDE if follows_loop else min(WIDEST_GAP * width, WIDEST_DENSE_STRIDE))


def measure(derivation: Derivation, stride: int, mask: str) -> Spacing:
    kind, bits = integer_type(int(derivation.kind[1:])), values.bits_of(mask)
    first_lane, last_lane = U64(bits.trailing_zeros()), U64(U32(31) - bits.leading_zeros())
    first = kind.named(compute(f"extractelement {wide(derivation.kind)} {derivation.root}, {first_lane.typed}"))
    start = first - kind(first_lane) * stride
    is_strided, is_same = (
        values.all_equal(mask, derivation.kind, derivation.root, expected.widened(derivation.kind))
        for expected in (values.strided(derivation.kind, start.text, stride), LaneValue(first.text))
    )
    last = start + kind(last_lane) * stride
    return Spacing(first_lane, last_lane, LaneValue(first.text), LaneValue(last.text), is_strided, is_same)


def with_guess(
    offset: LaneValue, derivation: Derivation, spacing: Spacing, stride: int, width: int, worst: LanePattern
) -> tuple[LaneValue, Guess]:
    """`stride` is the offset's if its root `is_strided`. If it is zero, the guess is right only for a lone lane."""
    first = U64.named(derivation.applied_to(spacing.first).scalar)
    if not (stride and offset.vector):
        stride, is_right = width, spacing.first_lane == spacing.last_lane
    else:  # An index of 32 bits may wrap between the two.
        distance = U64.named(derivation.applied_to(spacing.last).scalar) - first
        is_right = spacing.is_strided & (distance == (spacing.last_lane - spacing.first_lane) * stride)
    is_same = spacing.is_same if offset.vector else Bool(True)
    guess = Guess(is_right, is_same, spacing.first_lane, select(is_right, spacing.last_lane, spacing.first_lane), worst)
    return LaneValue((first - spacing.first_lane * stride).text, offset.widened("i64"), stride, guess), guess


def is_any_outside(derivation: Derivation, width: int, limit: U64, mask: str) -> Bool:
    """For scattered offsets. Computing them anew keeps that work out of the other paths."""
    offsets = derivation.applied_to(LaneValue(vector=derivation.root)).vector
    vectors, low_bits = wide("i64"), LaneValue(str(width - 1)).widened("i64")
    is_aligned = values.all_equal(mask, "i64", compute(f"and {vectors} {offsets}, {low_bits}"), "zeroinitializer")
    are_beyond = compute(f"icmp uge {vectors} {offsets}, {LaneValue((limit * width).text).widened('i64')}")
    return ~is_aligned | (values.bits_of(values.where(mask, are_beyond)) != 0)
