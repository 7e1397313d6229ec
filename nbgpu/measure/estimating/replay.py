"""Replays a trace's requests through a cache with 128-byte lines of four sectors, in native code."""

import numpy as np

from nbgpu.dtypes import Array
from nbgpu.measure.estimating.trace import WarpTrace
from nbgpu.native import (
    U8,
    U32,
    U64,
    Field,
    Indirect,
    Record,
    Variable,
    count,
    function,
    jit,
    select,
    when,
)
from nbgpu.sizes import LINE_BYTES

TABLE_BITS = 18
IN_FLIGHT_TURNS = 2  # A line that another warp asked for so recently has not yet come.


class Line(Record):
    number = Field(U64)
    clock = Field(U64)  # When it was last used.
    sectors = Field(U32)
    warp = Field(U32)  # These two are of the request that last missed it.
    turn = Field(U32)
    waiter = Field(U32)  # The warp that last used it. That one waits only once.


class Lookup(Record):
    """A request on its way through a cache."""

    first = Field(U64)
    gap = Field(U64)
    count = Field(U32)
    warp = Field(U32)
    turn = Field(U32)
    flushes = Field(U32)  # The cache is emptied first.
    missed_sectors = Field(U32)
    missed_lines = Field(U32)
    new_lines = Field(U32)  # Of which no sector was there.
    is_in_flight = Field(U32)


class Cache(Record):
    lookups = Indirect(Lookup)
    lookup_count = Field(U64)
    touches = Indirect(U64)
    lines = Indirect(Line)
    capacity = Field(U64)  # In lines.
    warps_in_step = Field(U32)
    fetches_pairs = Field(U8)  # Of sectors.


@function
def _look_up_all(cache: Cache) -> None:
    """A line stays until `capacity` others have come in since it was last used."""
    clock = Variable(cache.capacity + 1)
    for number in count(cache.lookup_count):
        lookup = cache.lookups[number]
        clock.value += select(lookup.flushes != 0, cache.capacity + 1, lookup.gap)
        for index in count(lookup.count):
            touch = cache.touches[lookup.first + index]
            line, asked = cache.lines[(touch >> 4) * 0x9E3779B97F4A7C15 >> 64 - TABLE_BITS], U32(touch & 15)
            wanted = select(cache.fetches_pairs != 0, asked | (asked & 5) << 1 | (asked & 10) >> 1, asked)
            with when((line.number != touch >> 4) | (clock.value - line.clock > cache.capacity)):
                line.number, line.sectors = touch >> 4, 0
                clock.value, lookup.new_lines = clock.value + 1, lookup.new_lines + 1
            missed, warps = wanted & ~line.sectors, cache.warps_in_step
            is_recent = (line.warp // warps == lookup.warp // warps) & (lookup.turn - line.turn < IN_FLIGHT_TURNS)
            lookup.is_in_flight |= U32(
                (missed == 0) & is_recent & (line.warp != lookup.warp) & (line.waiter != lookup.warp)
            )
            with when(missed != 0):
                lookup.missed_sectors += missed.population()
                lookup.missed_lines += 1
                line.warp, line.turn = lookup.warp, lookup.turn
            line.sectors, line.clock, line.waiter = line.sectors | wanted, clock.value, lookup.warp


@jit.once
def _native() -> jit.LoadedCode:
    return jit.build_functions(_look_up_all)


def replay(
    trace: WarpTrace,
    is_chosen: Array,
    groups: Array,
    capacity_bytes: float,
    *,
    flushes: bool,
    burst: float,
    warps_in_step: int,
    fetches_pairs: bool = False,
) -> Array:
    """Replays some requests, one group after another. Returns a `Lookup` for each of the trace's.

    A group's warps take turns, and make `burst` requests in each. Of so many `warps_in_step`, one that finds another's
    line catches up with that warp, and then waits for the same miss.
    """
    requests, results = trace.requests, np.zeros(len(trace.requests), Lookup.dtype)
    turns = (np.arange(len(requests)) - np.searchsorted(requests["warp"], requests["warp"])) // burst
    chosen = np.flatnonzero(is_chosen)
    order = chosen[np.lexsort((turns[chosen], groups[chosen]))]
    lookups, lines = np.zeros(len(order), Lookup.dtype), np.zeros(1 << TABLE_BITS, Line.dtype)
    for name in ("first", "count", "gap", "warp"):
        lookups[name] = requests[name][order]
    lookups["turn"], lookups["flushes"] = turns[order], flushes & (np.diff(groups[order], prepend=-1) != 0)
    cache = np.zeros(1, Cache.dtype)
    cache["lookups"], cache["touches"], cache["lines"] = (x.ctypes.data for x in (lookups, trace.touches, lines))
    cache["lookup_count"], cache["capacity"] = len(order), capacity_bytes // LINE_BYTES
    cache["warps_in_step"], cache["fetches_pairs"] = warps_in_step, fetches_pairs
    _native()[_look_up_all](cache.ctypes.data)
    results[order] = lookups
    return results
