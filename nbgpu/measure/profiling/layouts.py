"""Works out the padding or the swizzle that ends an array's bank conflicts, by trying each on the requests that ran.

Every instruction that touches the array counts, so a cure for the reads never breaks the writes. Each access must stay
aligned and in one piece, so nothing moves by less than the widest of them.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from nbgpu.dtypes import Array
from nbgpu.faults import ArrayName
from nbgpu.measure.profiling.costs import ABSENT, ROW_BYTES
from nbgpu.measure.profiling.counter import Patterns
from nbgpu.sizes import WORD_BYTES, ceil_div

LONGEST_ROW = 1 << 12  # That is tried for an array with none, in elements.
WORTHWHILE = 0.5  # A layout that leaves more of the conflicts than this is no cure.


class Rearrangement(NamedTuple):
    move: Callable[[Array], Array]  # From each element's old index to its new one.
    advice: str


class ConflictingArray(NamedTuple):
    name: ArrayName
    accesses: Sequence[Patterns]
    element_bytes: int
    size: int  # In elements.
    alignment_bytes: int  # What any row must start on, for the instructions that take whole tiles.
    can_swizzle: bool  # Those instructions work out their own addresses.

    @property
    def unit(self) -> int:
        """The elements that must move as one."""
        widest = max(WORD_BYTES, self.alignment_bytes, *(access.banking.width for access in self.accesses))
        return ceil_div(widest, self.element_bytes)

    def indices(self, access: Patterns) -> Array:
        return (access.offsets - access.array_offset) // self.element_bytes

    def conflicts(self, move: Callable[[Array], Array] = lambda index: index) -> float:
        total = 0.0
        for access in self.accesses:
            indices = self.indices(access)
            moved = np.where(
                access.offsets == ABSENT, ABSENT, access.offsets + (move(indices) - indices) * self.element_bytes
            )
            total += float(access.banking.passes(moved)[1] @ access.weights)
        return total


def find_cure(array: ConflictingArray) -> str | None:
    """Returns the simplest layout that leaves no conflict; or else the best, if that is worth the trouble."""
    has_rows = len(array.name.shape or ()) > 1
    swizzles = _swizzles(array) if array.can_swizzle else iter(())
    layouts = (
        itertools.chain(_padded_rows(array), swizzles, _skewed_rows(array))
        if has_rows
        else itertools.chain(swizzles, _skews(array))
    )
    before, best = array.conflicts(), None
    least = WORTHWHILE * before
    for layout in layouts:
        if (left := array.conflicts(layout.move)) == 0:
            return layout.advice
        if left < least or (left == least and not best):
            least, best = left, layout
    return best and f"{best.advice} That ends {1 - least / before:.0%} of the conflicts."


def _paddings(array: ConflictingArray, width: int) -> range:
    return range(-width % array.unit or array.unit, ROW_BYTES // array.element_bytes + 1, array.unit)


def _pad(width: int, padding: int, index: Array) -> Array:
    return index + index // width * padding


def _padded_rows(array: ConflictingArray) -> Iterator[Rearrangement]:
    *outer, width = array.name.shape or ()
    for padding in _paddings(array, width):
        declaration = array.name.name + "".join(f"[{side}]" for side in (*outer, width + padding))
        stride = ", and pass that as the stride" if array.alignment_bytes else ""
        advice = f"Pad each row to {width + padding} elements{stride}: declare it as `{declaration}`."
        yield Rearrangement(functools.partial(_pad, width, padding), advice)


def _skews(array: ConflictingArray) -> Iterator[Rearrangement]:
    """For an array with no rows. They are taken to be as long as the commonest step from lane to lane."""
    steps = np.concatenate(
        [np.diff(array.indices(access))[access.offsets[:, 1:] != ABSENT] for access in array.accesses]
    )
    values, counts = np.unique(np.abs(steps[np.abs(steps) > array.unit]), return_counts=True)
    for width in dict.fromkeys([*values[np.argsort(-counts)][:2].tolist(), ROW_BYTES // array.element_bytes]):
        for padding in _paddings(array, 0) if width % array.unit == 0 else ():
            size = _pad(width, padding, np.array(array.size - 1)) + 1
            index = f"i + i / {width}" + f" * {padding}" * (padding > 1)
            advice = f"Pad it: make it {size:,} elements long, and write every index `i` as `{index}`."
            yield Rearrangement(functools.partial(_pad, width, padding), advice)


def _skewed_rows(array: ConflictingArray) -> Iterator[Rearrangement]:
    """For lanes that conflict within one long row."""
    *outer, width = array.name.shape or ()
    piece = max(ROW_BYTES // array.element_bytes, 1)
    for padding in _paddings(array, 0) if array.can_swizzle and width % piece == 0 and width > piece else ():
        declaration = array.name.name + "".join(f"[{side}]" for side in (*outer, width + width // piece * padding))
        column = f"column + column / {piece}" + f" * {padding}" * (padding > 1)
        advice = f"Pad within the rows: declare it as `{declaration}`, and write `[row][column]` as `[row][{column}]`."
        yield Rearrangement(functools.partial(_pad, piece, padding), advice)


def _swizzle(width: int, new_width: int, rows: int, count: int, step: int, index: Array) -> Array:
    row, column = np.divmod(index, width)
    return row * new_width + (column ^ row // rows % count * step)


def _powers(least: int, most: int) -> list[int]:
    return [1 << power for power in range(most.bit_length()) if least <= 1 << power]


def _swizzles(array: ConflictingArray) -> Iterator[Rearrangement]:
    """XORs the column with some bits of the row. Rows that were padded lose their padding."""
    shape, bank_row = array.name.shape or (), max(ROW_BYTES // array.element_bytes, 1)
    if len(shape) > 1:
        used = max(int((array.indices(item) % shape[-1])[item.offsets != ABSENT].max()) for item in array.accesses) + 1
        unpadded = 1 << shape[-1].bit_length() - 1
        widths = [(shape[-1], unpadded if used == unpadded else shape[-1])]
    else:
        widths = [(width, width) for width in _powers(bank_row, min(array.size // 2, LONGEST_ROW))]
    for width, new_width in widths:
        row_groups = _powers(1, bank_row) if len(shape) > 1 else [1]
        for rows, step in itertools.product(row_groups, _powers(array.unit, bank_row)):
            # The XOR must stay within a row, and within the array.
            whole = new_width if len(shape) > 1 else array.size
            for count in reversed(_powers(2, min(whole & -whole, bank_row) // step)):
                move = functools.partial(_swizzle, width, new_width, rows, count, step)
                yield Rearrangement(
                    move, _swizzle_advice(array, width, new_width, rows, f" % {count}" + f" * {step}" * (step > 1))
                )


def _swizzle_advice(array: ConflictingArray, width: int, new_width: int, rows: int, rest: str) -> str:
    if len(array.name.shape or ()) < 2:
        return f"Swizzle it: write every index `i` as `i ^ (i / {width}{rest})`."
    narrower = f"make its rows {new_width} elements long, and " * (new_width != width)
    row = "row" + f" / {rows}" * (rows > 1)
    return f"Swizzle it: {narrower}write every `[row][column]` as `[row][column ^ ({row}{rest})]`."
