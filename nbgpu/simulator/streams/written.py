"""Tells what a launch wrote from the race checker's shadow, which costs the launch nothing."""

import ctypes
from typing import Any

import numpy as np

from nbgpu.dtypes import Array
from nbgpu.native.containers import Arena, MapEntry, free_all
from nbgpu.simulator.checks.races.checker import RaceChecker
from nbgpu.simulator.checks.races.pages import copy_pages
from nbgpu.simulator.checks.races.records import (
    HAS_HISTORY,
    HAS_OVERFLOW,
    IS_GENERAL,
    PAGE_CELLS,
    PAGE_SHIFT,
    PC_SHIFT,
    QUARTERS_SHIFT,
    AccessKind,
    History,
    Overflow,
    Races,
    Shadow,
    ShadowPage,
)
from nbgpu.simulator.engine.machine import Machine
from nbgpu.simulator.memory.heap import Allocation, Buffer, bytes_at
from nbgpu.simulator.streams.access_set import AccessSet, ByteUse, in_allocation

KINDS = int(AccessKind.WRITES | AccessKind.STRONG)
USES = {ByteUse.WRITES: int(AccessKind.WRITES), ByteUse.WRITES | ByteUse.STRONG: KINDS}
MOST_SEARCHED = 256  # Of the cells whose own word is no write, but which remember more.


class WriteShadow:
    """Owns the arena of a launch that has ended, until `close`."""

    def __init__(self, machine: Machine) -> None:
        races = Races.struct.from_address(machine.address + RaceChecker.state_offset(machine.plugins))
        self._entries, self._capacity = races.shadows.entries, races.shadows.capacity
        self._mask = (1 << races.epoch_shift) - (1 << PC_SHIFT) | KINDS | IS_GENERAL
        self._newest_buffer, self._free_all = next(Buffer.numbers), machine.library[free_all]
        self._copy_pages, self._arena = machine.library[copy_pages], Arena.struct()
        self._arena.latest, machine.launch.arena.latest = machine.launch.arena.latest, 0

    def close(self) -> None:
        self._capacity = 0
        self._free_all(ctypes.addressof(self._arena))

    def access_sets(self, allocation: Allocation, near: range | None = None) -> list[AccessSet]:
        """Returns the launch's writes to the allocation, or only `near` some of the host's own addresses."""
        buffer = allocation.buffer
        near = near or range(allocation.position, allocation.position + allocation.size_bytes)
        if not self._capacity or buffer.number > self._newest_buffer:  # Its record may lie where a freed one's did.
            return []
        entries = bytes_at(self._entries, self._capacity * MapEntry.stride).view(MapEntry.dtype)
        found = entries["value"][entries["first"] == ctypes.addressof(buffer.record)].tolist()
        if not found or not (shadow := Shadow.struct.from_address(found[0])).pages:
            return []
        first, last = (address - buffer.record.data >> shadow.cell_shift for address in (near[0], near[-1]))
        cells = self._words(shadow, first, last)
        starts, ends, words = _runs_in(cells & self._mask)
        for index in np.flatnonzero(words & (IS_GENERAL | int(AccessKind.WRITES)) == IS_GENERAL)[:MOST_SEARCHED]:
            words[index] = _hidden_write(shadow, first + int(starts[index]), int(cells[starts[index]])) & self._mask
            ends[index] = starts[index] + 1
        bounds = (np.array([starts, ends]) + first << shadow.cell_shift) - allocation.offset
        ranges = np.vstack([bounds, words >> PC_SHIFT])
        parts = {use: ranges[:, words & KINDS == kind] for use, kind in USES.items()}
        return [in_allocation(allocation, use, part) for use, part in parts.items() if part.size]

    def _words(self, shadow: Any, first: int, last: int) -> Array:
        """Returns a shadow word for each cell from `first` to `last`."""
        page_cells = PAGE_CELLS << QUARTERS_SHIFT * shadow.is_all_strong
        page_count = last // page_cells + 1 - first // page_cells
        cells = np.zeros(page_count * page_cells, np.uint16 if shadow.is_all_strong else np.int64)
        self._copy_pages(ctypes.addressof(shadow), first // page_cells, page_count, cells.ctypes.data)
        cells = cells[first % page_cells :][: last + 1 - first].astype(np.int64, copy=False)
        return np.where(cells, cells - 1 << PC_SHIFT | KINDS, 0) if shadow.is_all_strong else cells


def _hidden_write(shadow: Any, cell: int, word: int) -> int:
    """Returns a write from a cell's overflow or its history, or zero."""
    if not word & (HAS_OVERFLOW | HAS_HISTORY):
        return 0
    page = ShadowPage.struct.from_address(shadow.pages + (cell >> PAGE_SHIFT) * ShadowPage.stride)
    overflow = Overflow.struct.from_address(page.overflows + cell % PAGE_CELLS * Overflow.stride)
    accesses = [overflow.first, overflow.second]
    if word & HAS_HISTORY:
        history = History.struct.from_address(overflow.history)
        accesses = history.accesses[: history.length]
    return next((access for access in accesses if access & AccessKind.WRITES), 0)


def _runs_in(cells: Array) -> Array:
    """Returns rows for the start, the end and the value of each run of equal cells, other than zeros."""
    edges = np.concatenate([[0], np.flatnonzero(cells[1:] != cells[:-1]) + 1, [len(cells)]])
    values = cells[edges[:-1]]
    return np.array([edges[:-1], edges[1:], values], np.int64)[:, values != 0]
