"""Reads the note that a faulted launch left."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nbgpu import errors
from nbgpu.backend import LaunchShape
from nbgpu.faults import (
    BadAccess,
    BadCall,
    BadFormat,
    BadIndex,
    Extent,
    FailedAssert,
    Names,
    Place,
    Site,
    Thread,
    ThreadFault,
    unflatten,
)
from nbgpu.ptx.guards.layout import BEFORE, PAYLOAD_BITS, THREAD_BITS, VALUE_WORDS, GuardedArray, GuardSite, Note
from nbgpu.ptx.tensor_maps import RULES

LOWEST_ADDRESS, NULL_REACH = 1 << 32, 1 << 39


class LaunchMemory(NamedTuple):
    """What a report needs to turn one launch's addresses into arrays and offsets."""

    shape: LaunchShape
    arguments: bytes
    sizes: Mapping[int, int]
    variables: Mapping[str, int]  # Their addresses.
    extent_around: Callable[[int], Extent]


@dataclass(eq=False, kw_only=True)
class BrokenRule(ThreadFault):
    """A thread has broken one of TMA's `RULES`."""

    name: str
    value: int

    def explain(self, names: Names) -> errors.Error:
        kind, *lines = RULES[self.name]
        return self.report(kind, names, *(line.format(self.value) for line in lines))


def fault_in(note: Sequence[int], sites: Sequence[GuardSite], memory: LaunchMemory) -> ThreadFault:
    number, index = divmod(note[Note.SITE], 1 << PAYLOAD_BITS)
    value = _value_at(note, Note.VALUE)
    value -= (value >> 63) << 64
    site, (block, thread) = sites[index], divmod(~number % (1 << 64 - PAYLOAD_BITS), 1 << THREAD_BITS)
    make: Callable[..., ThreadFault]
    if site.kind in ("assert", "trap"):
        make = functools.partial(FailedAssert, condition=site.condition or None)
    elif site.kind in RULES:
        make = functools.partial(BrokenRule, name=site.kind, value=value)
    elif site.kind in ("call", "stack"):
        make = functools.partial(BadCall, is_too_deep=site.kind == "stack")
    elif site.rank:
        numbers = [_value_at(note, Note.DETAILS + VALUE_WORDS * number) for number in range(2 * site.rank)]
        make = functools.partial(BadIndex, verb=site.kind, address=value, roots=site.roots, numbers=numbers)
    elif site.kind == "format":
        make = BadFormat
    else:
        make = functools.partial(BadAccess, verb=site.kind, place=_place(site, value, memory))
    culprit = Thread(unflatten(block, memory.shape.grid_dim), unflatten(thread, memory.shape.block_dim))
    all_counted = note[Note.STOPPED] != note[Note.LAUNCH]
    return make(Site(site.trace, site.ptx_line), culprit, note[Note.FAULTS] - 1, all_counted)


def _value_at(note: Sequence[int], word: int) -> int:
    parts = note[word : word + VALUE_WORDS]
    return sum(part % (1 << PAYLOAD_BITS) << PAYLOAD_BITS * place for place, part in enumerate(parts))


def _place(site: GuardSite, value: int, memory: LaunchMemory) -> Place:
    if not site.array:
        extent = Extent("nowhere") if value < LOWEST_ADDRESS else memory.extent_around(value)
        extent = Extent("null") if extent.space == "nowhere" and abs(value) < NULL_REACH else extent
        return Place(extent, value - extent.start, site.width, site.element_bytes)
    extent = _extent(site.array, memory)
    if site.ends_run and extent.size_bytes >= 0:
        value = extent.size_bytes - (extent.size_bytes - value) % site.width  # The first piece that overruns.
    roots = frozenset([site.array.offset] if site.array.space == "argument" else [])
    return Place(extent, value, site.width, site.element_bytes, roots)


def _extent(array: GuardedArray, memory: LaunchMemory) -> Extent:
    if array.space == "argument":
        address = int.from_bytes(memory.arguments[array.offset : array.offset + 8], "little")
        before = memory.sizes.get(array.offset + BEFORE, 0)
        return Extent("global", address - before, before + memory.sizes[array.offset]) if address else Extent("null")
    if array.space == "dynamic":
        return Extent("shared", 0, memory.shape.shared_mem_bytes, array.symbol)
    if not array.symbol:
        return Extent(array.space, 0, -1)
    start = memory.variables.get(array.symbol, array.offset)
    return Extent(array.space, start, array.size_bytes, "" if array.space == "local" else array.symbol)
