"""Applies an atomic operation for many lanes at once, as if those on one address took turns in order."""

from collections.abc import Callable

import numpy as np

from nbgpu.dtypes import Array

Update = Callable[..., Array]


class Turns:
    """The lanes of one instruction, sorted by the cell that they touch."""

    def __init__(self, cells: Array) -> None:
        self._order = np.argsort(cells, kind="stable")
        self.cells = cells[self._order]
        is_first = np.diff(self.cells, prepend=-1) != 0
        self.starts = np.flatnonzero(is_first)
        self.ends = np.append(self.starts[1:], len(cells))
        self.run = np.cumsum(is_first) - 1  # For each lane: which run of equal cells it is in.
        self.rank = np.arange(len(cells)) - self.starts[self.run]

    def sort(self, value: Array) -> Array:
        return value[self._order]

    def unsort(self, value: Array) -> Array:
        result = np.empty_like(value)
        result[self._order] = value
        return result

    def scan(self, data: Array, update: Update, operand: Array) -> Array:
        """For an associative `update`: takes a logarithmic number of passes. Returns what each lane found."""
        totals, distance = self.sort(operand), 1
        longest = int((self.ends - self.starts).max())
        while distance < longest:
            later = totals[distance:]
            later[...] = np.where(self.rank[distance:] >= distance, update(totals[:-distance], later), later)
            distance *= 2
        before = data[self.cells]
        after = update(before, totals)
        data[self.cells[self.starts]] = after[self.ends - 1]
        return self.unsort(np.where(self.rank == 0, before, np.roll(after, 1)))

    def one_by_one(self, data: Array, update: Update, *operands: Array) -> Array:
        """For any `update`: takes as many passes as the busiest cell has lanes."""
        sources, found = [self.sort(operand) for operand in operands], np.empty(len(self.cells), data.dtype)
        places, ends = self.starts, self.ends
        while len(places):
            cells = self.cells[places]
            found[places] = data[cells]
            data[cells] = update(found[places], *(source[places] for source in sources))
            goes_on = places + 1 < ends
            places, ends = places[goes_on] + 1, ends[goes_on]
        return self.unsort(found)

    def compare_and_swap(self, data: Array, expected: Array, desired: Array) -> Array:
        """Takes a pass for each swap that changes the busiest cell; under contention that is one."""
        expected, desired = self.sort(expected), self.sort(desired)
        found, waiting = np.empty(len(self.cells), data.dtype), np.arange(len(self.cells))
        while len(waiting):
            current = found[waiting] = data[self.cells[waiting]]
            winners = waiting[(current == expected[waiting]) & (current != desired[waiting])][::-1]
            first_winner = np.full(len(self.starts), len(self.cells))
            first_winner[self.run[winners]] = winners  # Reversed, so the first is written last.
            data[self.cells[winners]] = desired[winners]
            waiting = waiting[waiting > first_winner[self.run[waiting]]]
        return self.unsort(found)
