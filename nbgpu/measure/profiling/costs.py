"""What one warp's request costs the memory system.

Each function takes byte offsets whose last axis is a warp's 32 lanes, with `ABSENT` for a lane that takes no part. It
returns a count for each warp.
"""

from typing import NamedTuple

import numpy as np

from nbgpu.dtypes import Array
from nbgpu.sizes import BANK_COUNT, SECTOR_BYTES, SECTOR_SHIFT, WARP_SIZE, WORD_BYTES, WORD_SHIFT, ceil_div

ABSENT = -1  # It stays so when shifted right.
ROW_BYTES = BANK_COUNT * WORD_BYTES  # A request costs the same if it is moved by a multiple of this.
LANES = np.arange(WARP_SIZE)


def distinct(values: Array) -> Array:
    ordered = np.sort(values, axis=-1)
    return np.count_nonzero(ordered[..., 1:] != ordered[..., :-1], axis=-1) + (ordered[..., 0] != ABSENT)


def active(offsets: Array) -> Array:
    return np.asarray(np.count_nonzero(offsets != ABSENT, axis=-1))


def sectors(offsets: Array) -> Array:
    """An access is aligned and no wider than a sector, so it lies in one."""
    return distinct(offsets >> SECTOR_SHIFT)


def sectors_and_ideal(offsets: Array, width: int) -> tuple[Array, Array]:
    """Also returns how many would do if the lanes' elements lay side by side."""
    taken = sectors(offsets)
    return taken, np.minimum(taken, ceil_div(active(offsets) * width, SECTOR_BYTES))


def local_sectors(offsets: Array, width: int) -> Array:
    """The hardware interleaves the threads' stacks: word n of all 32 lanes is one row of 128 bytes."""
    places = np.where(offsets == ABSENT, ABSENT, (offsets >> WORD_SHIFT) * WARP_SIZE * WORD_BYTES + LANES * WORD_BYTES)
    return sectors(places) * max(width // WORD_BYTES, 1)


class Banking(NamedTuple):
    """How shared memory serves one instruction. A pass moves one word of each bank."""

    width: int
    shares: bool = True  # Lanes that want the same word are served together. Not so for most atomics.
    pairs: bool = False  # Twice as many lanes fit in a pass if they come in like pairs, as they do for plain loads.

    @property
    def words(self) -> int:
        return max(self.width // WORD_BYTES, 1)

    def units(self, offsets: Array) -> Array:
        return offsets >> (self.words * WORD_BYTES).bit_length() - 1

    def parts(self, offsets: Array) -> Array:
        """Returns in how many parts each warp goes: 8-byte accesses by halves, and 16-byte ones by quarters."""
        if self.words == 1 or not self.pairs:
            return np.array(self.words)
        units = self.units(offsets)
        return np.where(_is_paired(units, 1) | _is_paired(units, 2), self.words // 2, self.words)

    def passes(self, offsets: Array) -> tuple[Array, Array]:
        """Returns the passes, and how many of them conflicts add."""
        units, is_split = self.units(offsets), self.parts(offsets) == self.words
        passes, conflicts = self._passes(units, self.words)
        if is_split.all():
            return passes, conflicts
        fewer_passes, fewer_conflicts = self._passes(units, self.words // 2)
        return np.where(is_split, passes, fewer_passes), np.where(is_split, conflicts, fewer_conflicts)

    def pass_of_each_lane(self, offsets: Array) -> Array:
        """Takes one warp. The order within a bank is ours: the hardware's is not known."""
        units, found, start = self.units(offsets).tolist(), np.full(WARP_SIZE, ABSENT), 0
        for part in np.split(LANES, int(self.parts(offsets))):
            queues: dict[int, dict[int, int]] = {}
            for lane in part[offsets[part] != ABSENT].tolist():
                queue = queues.setdefault(units[lane] % (BANK_COUNT // self.words), {})
                found[lane] = start + queue.setdefault(units[lane] if self.shares else lane, len(queue))
            start += max(map(len, queues.values()), default=0)
        return found

    def _passes(self, units: Array, parts: int) -> tuple[Array, Array]:
        """Each part takes as many passes as its busiest bank has units."""
        ordered, bank_count = np.sort(units.reshape(-1, WARP_SIZE // parts), axis=1), BANK_COUNT // self.words
        counts = ordered != ABSENT
        if self.shares:
            counts[:, 1:] &= ordered[:, 1:] != ordered[:, :-1]
        banks = (ordered & bank_count - 1) + np.arange(len(ordered))[:, None] * bank_count
        loads = np.bincount(banks[counts], minlength=len(ordered) * bank_count)
        deepest = loads.reshape(*units.shape[:-1], parts, bank_count).max(axis=-1)
        return deepest.sum(axis=-1), np.maximum(deepest - 1, 0).sum(axis=-1)


def _is_paired(units: Array, distance: int) -> Array:
    partner = units[..., LANES ^ distance]
    return np.asarray(((units == partner) | (units == ABSENT) | (partner == ABSENT)).all(axis=-1))
