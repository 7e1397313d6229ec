"""Accesses that vouch for an earlier one.

A thread that stores the value that a cell already holds vouches for the write that put it there: a read is fine if it
is ordered after either. And a thread that sees a flag or a counter vouches for the atomics that came before on it.
"""

from collections.abc import Callable

import numpy as np

from nbgpu.dtypes import Array
from nbgpu.simulator.checks.events import WARP_BITS, Events
from nbgpu.simulator.checks.order import Order

MOST_KEPT = 1 << 20
MOST_PARTS = 256
TRIED_THROUGH_RELEASES = 8


class Witnesses:
    def __init__(self, events: Events) -> None:
        self._events = events
        self._parts: list[tuple[Array, Array, int]] = []  # Each one's first byte, its record, and their width.
        self._count = 0

    def add(self, first_bytes: Array, records: Array, width: int) -> None:
        self._parts.append((first_bytes, records, width))
        self._count += len(records)
        if self._count > MOST_KEPT or len(self._parts) > MOST_PARTS:
            self._compact()

    def clear(self) -> None:
        self._parts, self._count = [], 0

    def unvouched(self, order: Order, first_bytes: Array, records: Array, ids: Array) -> Array:
        """Returns the places where no witness that is at least as new as the record is ordered before the thread."""
        places, rank = np.unique(first_bytes, return_inverse=True)
        needed = np.zeros(len(places), np.int64)
        needed[rank] = np.where(records < 0, np.iinfo(np.int64).max, records)
        found_ranks, found_records = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
        for starts, witnesses, width in self._parts:
            low, high = np.searchsorted(places, starts), np.searchsorted(places, starts + width)
            for step in range(int((high - low).max())):
                hit = np.flatnonzero(low + step < high)
                hit = hit[witnesses[hit] >= needed[low[hit] + step]]
                found_ranks.append(low[hit] + step)
                found_records.append(witnesses[hit])
        return self._search(order, np.concatenate(found_ranks), np.concatenate(found_records), rank, ids)

    def _search(self, order: Order, ranks: Array, witnesses: Array, rank: Array, ids: Array) -> Array:
        events, left = self._events, np.arange(len(ids))

        def attempt(shift: int, pick: Callable[[Array, Array], Array]) -> Array:
            keys = ranks << events.id_bits | (witnesses & events.id_mask) >> shift
            by_key = np.lexsort((witnesses, keys))
            keys, wanted = keys[by_key], rank[left] << events.id_bits | ids[left] >> shift
            found = np.clip(pick(keys, wanted), 0, len(keys) - 1)
            is_left = keys[found] != wanted
            is_left[order.unordered(witnesses[by_key[found]], ids[left])] = True
            return left[is_left]

        # The earliest in the thread itself, its warp and its block; and then the latest few anywhere.
        for shift in (0, WARP_BITS, events.thread_bits):
            if len(left) and len(ranks):
                left = attempt(shift, np.searchsorted)
        for back in range(1, TRIED_THROUGH_RELEASES + 1):
            if len(left) and len(ranks):
                left = attempt(events.id_bits, lambda keys, wanted: np.searchsorted(keys, wanted, "right") - back)  # noqa: B023
        return left

    def _compact(self) -> None:
        """Keeps each thread's latest, and of those the newest."""
        parts, self._parts, self._count = self._parts, [], 0
        for width in {part[2] for part in parts}:
            starts, records = (
                np.concatenate([part[column] for part in parts if part[2] == width]) for column in (0, 1)
            )
            ids = records & self._events.id_mask
            order = np.lexsort((records, ids, starts))
            is_last = np.append((np.diff(starts[order]) != 0) | (np.diff(ids[order]) != 0), True)
            kept = np.sort(order[is_last])[-MOST_KEPT // 2 :]
            self._parts.append((starts[kept], records[kept], width))
            self._count += len(kept)
