"""Finds the pointer parameters that a kernel writes through. C++'s `const` is only a promise, which a cast breaks."""

import collections
import functools
import re
from typing import NamedTuple

from nbgpu.compiler.build import Entry
from nbgpu.ptx.analysis.provenance import propagate
from nbgpu.ptx.program import Function
from nbgpu.ptx.syntax import Address, Instruction, Symbol, registers_in
from nbgpu.runtime.arguments.elements import pointers_in

WRITERS = re.compile(r"(st|atom|red|cp|wmma\.store|multimem\.(st|red)|tensormap)\.(?!.*prefetch)")
SPACE = re.compile(r"\.(global|shared|local|param)\b")


class WriteSet(NamedTuple):
    """The sets hold offsets of pointers among the packed arguments."""

    written: frozenset[int]  # It is `const`, but a store's address comes from it and from no pointer that is not.
    possibly_written: frozenset[int]  # A store's address may come from it, or it escapes.
    saves_pointers: bool  # Whether any escapes: into memory or to a call, where it cannot be followed.


@functools.lru_cache(maxsize=256)
def write_set(entry: Entry) -> WriteSet:
    is_const = {
        offset: pointer.is_const
        for kind, start in zip(entry.types, entry.function.parameter_offsets)
        for offset, _, pointer in pointers_in(kind, start)
    }
    constant = {offset for offset in is_const if is_const[offset]}
    taints, escaped = _taints(entry.function, set(is_const))
    written: set[int] = set()
    stored_through: set[int] = set()
    for instruction in entry.function.body.instructions:
        if not (WRITERS.match(instruction.opcode) or instruction.family == "call"):
            continue
        addresses = [item for item in instruction.operands if isinstance(item, Address)]
        values = (item for item in instruction.operands if not isinstance(item, Address))
        escaped.update(*(taints[name] for item in values for name in registers_in(item)))
        space = SPACE.search(instruction.opcode)  # The first is the destination's.
        if addresses and (space is None or space[1] == "global"):
            sources = set[int]().union(*(taints[name] for name in registers_in(addresses[0].base)))
            stored_through |= sources
            written |= sources if sources <= constant else set()
    return WriteSet(frozenset(written), frozenset(escaped | stored_through), bool(escaped))


def _taints(kernel: Function, pointers: set[int]) -> tuple[dict[str, set[int]], set[int]]:
    """Returns the pointers that each register may be computed from, and those in a parameter whose address is taken."""
    spans = {
        parameter.name: range(start, start + parameter.size_bytes)
        for parameter, start in zip(kernel.parameters, kernel.parameter_offsets)
    }
    taints: dict[str, set[int]] = collections.defaultdict(set)
    dependents: dict[str, list[str]] = collections.defaultdict(list)
    exposed: set[int] = set()
    for instruction in kernel.body.instructions:
        for operand in instruction.operands:
            match operand:
                case Address(Symbol(name), offset) if name in spans:
                    for index, result in enumerate(instruction.writes):
                        taints[result] |= pointers & {spans[name].start + offset + 8 * index}
                case Symbol(name) if name in spans:
                    exposed.update(offset for offset in pointers if offset in spans[name])
        for source in _data_sources(instruction):
            dependents[source] += instruction.writes
    propagate(taints, dependents)
    return taints, exposed


def _data_sources(instruction: Instruction) -> list[str]:
    """What a load gives is not computed from its address, and a comparison gives no address."""
    if instruction.family == "setp":
        return []
    return [name for item in instruction.operands[1:] if not isinstance(item, Address) for name in registers_in(item)]
