"""Finds the accesses that ask more of the memory system than they need."""

import collections
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from nbgpu.faults import ArrayName, Names
from nbgpu.measure.estimating import operations
from nbgpu.measure.estimating.model import Model
from nbgpu.measure.profiling import layouts
from nbgpu.measure.profiling.costs import ABSENT
from nbgpu.measure.profiling.counter import Patterns, Tally, Traffic
from nbgpu.measure.profiling.report import CYCLES_PER_COLLISION, CYCLES_PER_SECTOR, Counts, Finding
from nbgpu.sizes import SECTOR_BYTES, WARP_SIZE

VERBS = {"reads": "reading", "writes": "writing", "updates": "updating"}
VECTOR_TYPES = {2: "uchar2", 4: "uchar4", 8: "float2", 16: "float4"}  # By size.
WMMA_ALIGNMENT = 16  # Of a stride, in bytes.


class LineAccesses(NamedTuple):
    """What one line does to one array."""

    line: int | None
    action: str  # Such as "Reading `tile`".
    array: ArrayName
    own: list[Traffic]
    others: list[Traffic]  # All that touch the array, these included.
    counts: Counts

    def finding(self, kind: str, problem: str, cure: str, model: Model, factor: float) -> Finding:
        """`factor` is the part of their cost that the cure leaves."""
        ptx_lines = {item.site.ptx_line for item in self.own}
        saving_ms = model.saving_ms(lambda instruction: instruction.ptx_line in ptx_lines, factor)
        return Finding(kind, self.line, problem, cure, saving_ms)


def find(
    traffic: Sequence[Traffic], names: Names, model: Model, block_width: int, least_cost: float
) -> Iterator[Finding]:
    """Waste of less than `least_cost`, in the units of `Counts.cost`, is left out."""
    # What is only written there is the arguments of a `printf`.
    reads_local = any(item.counts["local_sectors"] and item.verb == "reads" for item in traffic)
    for accesses in _group(traffic, names):
        counts, space = accesses.counts, accesses.own[0].place.extent.space
        if counts.atomic_collisions >= counts.atomics / 4 > 0:
            if CYCLES_PER_COLLISION * counts.atomic_collisions >= least_cost:
                yield _contention(accesses, space, model)
        elif space == "global":
            is_wasteful = CYCLES_PER_SECTOR * (counts.global_sectors - counts.ideal_sectors) >= least_cost
            if counts.coalescing <= 0.85 and is_wasteful and (cure := _coalescing_cure(accesses, block_width)):
                yield _uncoalesced(accesses, cure, model)
        elif space == "shared":
            yield from _conflicts(accesses, model, least_cost)
        elif reads_local and CYCLES_PER_SECTOR * counts.local_sectors >= least_cost:
            problem = "It uses an array in local memory, which is as slow as global memory."
            cure = "To keep the array in registers, index it only with constants, as in a fully unrolled loop."
            yield accesses.finding("local_memory", problem, cure, model, 0)


def _group(traffic: Sequence[Traffic], names: Names) -> Iterator[LineAccesses]:
    by_array, by_line = collections.defaultdict(list), collections.defaultdict(list)
    for item in traffic:
        extent = item.place.extent
        array = (extent.space, "" if extent.space == "local" else extent.symbol or extent.start)
        by_array[array].append(item)
        by_line[names.line(item.site), array, item.verb if extent.space != "local" else ""].append(item)
    for (line, array, _), own in by_line.items():
        first, counts = own[0], Counts(**sum((item.counts for item in own), Tally()))
        if counts.coalescing < 1 or counts.bank_conflicts or counts.atomic_collisions or counts.local_sectors:
            name = names.array(first.place, first.site) if array[0] != "local" else ArrayName("")
            action = f"{VERBS[first.verb].capitalize()} {f'`{name.name}`' if name.name else f'{array[0]} memory'}"
            yield LineAccesses(line, action, name, own, by_array[array], counts)


def _uncoalesced(accesses: LineAccesses, cure: str, model: Model) -> Finding:
    counts = accesses.counts
    taken, needed = counts.global_sectors / counts.global_requests, counts.ideal_sectors / counts.global_requests
    problem = f"{accesses.action} takes {taken:.3g} sectors for each warp, where {needed:.3g} would do."
    return accesses.finding("uncoalesced", problem, cure, model, counts.coalescing)


def _coalescing_cure(accesses: LineAccesses, block_width: int) -> str | None:
    counts, own = accesses.counts, [item.patterns for item in accesses.own if item.patterns]
    taken, needed = counts.global_sectors / counts.global_requests, counts.ideal_sectors / counts.global_requests
    if own and all(map(_is_contiguous, own)):
        # Whatever the alignment, a stencil's neighbours straddle sectors; and the warps beside it use the rest of them.
        shifts = {_commonest_shift(item.patterns) for item in accesses.others if item.patterns}
        is_stencil = len(shifts) > 1 or any(map(_skips_first_lanes, own))
        cure = f"Start each warp's elements on a {SECTOR_BYTES}-byte boundary: pad the rows, or shift the index."
        return None if is_stencil else cure
    stride, width = _usual_stride(own), max((item.banking.width for item in own), default=0)
    if stride == width:  # Neighbours do touch neighbours. Either some lanes sit out, or the block's rows are short.
        cure = f"A row of the block covers only {block_width * width} bytes. Make blocks {WARP_SIZE} threads wide."
        return cure if block_width * width < SECTOR_BYTES else None
    struct_bytes = 0 if accesses.array.is_of_numbers else accesses.array.element_bytes
    if needed < struct_bytes and taken < 2 * struct_bytes:  # A warp's 32 neighbouring structs span that many sectors.
        return (
            f"Each instruction moves only part of a {struct_bytes}-byte element. Keep an array for each field, or"
            " move whole elements of 4, 8 or 16 aligned bytes, such as `uchar4` or `float4`."
        )
    if own and stride is None:
        return "The addresses are scattered. Sort the data or the work, so that a warp's threads want nearby elements."
    if stride in VECTOR_TYPES:
        return (
            f"Neighbouring threads are {stride} bytes apart. If a thread uses all of those, move them at once, as with"
            f" `{VECTOR_TYPES[stride]}`. Otherwise keep the elements that it uses in an array of their own."
        )
    return (
        "Let neighbouring threads touch neighbouring elements: change the index or the layout, or go through a tile"
        " in shared memory."
    )


def _usual_stride(accesses: Sequence[Patterns]) -> int | None:
    """Returns the bytes from one lane's address to the next lane's, if most pairs of active lanes agree on that."""
    strides = collections.defaultdict[int, float](float)
    for patterns in accesses:
        for offsets, weight in zip(patterns.offsets, patterns.weights.tolist()):
            lanes = np.flatnonzero(offsets != ABSENT)
            for stride in (np.abs(np.diff(offsets[lanes])) // np.diff(lanes)).tolist():
                strides[stride] += weight * (stride != 0)
    total = sum(strides.values())
    return next((stride for stride, weight in strides.items() if weight >= total / 2 > 0), None)


def _is_contiguous(patterns: Patterns) -> bool:
    """Says whether the average run of neighbouring elements would fill a sector, were it aligned."""
    offsets, width = patterns.offsets, patterns.banking.width
    is_active, steps = offsets != ABSENT, np.diff(offsets, prepend=-SECTOR_BYTES - 1)
    runs = (is_active & (steps != 0) & (steps != width)).sum(axis=1) @ patterns.weights
    return bool(width * ((is_active & (steps != 0)).sum(axis=1) @ patterns.weights) >= 0.9 * SECTOR_BYTES * runs)


def _commonest_shift(patterns: Patterns) -> int:
    """Returns where in a sector lane 0's element lies, or would."""
    offsets = patterns.offsets[np.argmax(patterns.weights)]
    lane = int(np.argmax(offsets != ABSENT))
    return int(offsets[lane] - lane * patterns.banking.width) % SECTOR_BYTES


def _skips_first_lanes(patterns: Patterns) -> bool:
    return bool(patterns.offsets[np.argmax(patterns.weights)][0] == ABSENT)


def _conflicts(accesses: LineAccesses, model: Model, least_cost: float) -> Iterator[Finding]:
    """The assembler may have joined neighbouring accesses into wide ones, and it is those that conflict or not."""
    widths = {
        instruction.ptx_line: operations.width_of(instruction)
        for instruction in model.code.instructions
        if instruction.name in (*operations.SHARED_ACCESSES, *operations.GLOBAL_ACCESSES)
    }

    def as_assembled(traffic: list[Traffic]) -> list[Patterns]:
        return [
            item.patterns.widened(widths[item.site.ptx_line], item.counts["shared_requests"])
            for item in traffic
            if item.patterns and item.site.ptx_line in widths
        ]

    # The hardware's counters do not bear out the passes of `cp.async`.
    own = [item for item in accesses.own if item.instruction.family != "cp"]
    totals = [[cost @ item.weights for cost in item.banking.passes(item.offsets)] for item in as_assembled(own)]
    passes, conflicts = np.reshape(totals, (-1, 2)).sum(axis=0).tolist()
    if conflicts < max(passes / 4, least_cost):
        return
    ways = passes / (passes - conflicts)
    problem = (
        f"{accesses.action} has {ways:.3g}-way bank conflicts: lanes that want different words of a bank take turns."
    )
    as_written = [item.patterns for item in accesses.others if item.patterns]
    cure = _layout_cure(accesses, [as_assembled(accesses.others), as_written])
    yield accesses._replace(own=own).finding("bank_conflicts", problem, cure, model, 1 / ways)


def _layout_cure(accesses: LineAccesses, versions: list[list[Patterns]]) -> str:
    name, place = accesses.array, accesses.own[0].place
    families = {
        item.instruction.family for item in accesses.others if not item.patterns or item.instruction.family == "wmma"
    }
    if families - {"wmma"}:  # TMA and the tensor cores know only their own layouts.
        return "Make it a `gpu::SharedTile` with a swizzle, and give its `TensorMap` the same one."
    element_bytes = name.element_bytes or place.element_bytes
    size = max(place.extent.size_bytes // element_bytes, 1)
    for patterns in versions:
        array = layouts.ConflictingArray(
            name, patterns, element_bytes, size, WMMA_ALIGNMENT * bool(families), not families
        )
        if cure := layouts.find_cure(array):
            return cure
    if element_bytes > max(item.banking.width for item in versions[-1]):
        return f"Each instruction moves only part of a {element_bytes}-byte element. Keep an array for each field."
    return "No padding or swizzle ends them. Change the index, so that neighbouring lanes touch neighbouring elements."


def _contention(accesses: LineAccesses, space: str, model: Model) -> Finding:
    counts = accesses.counts
    crowd = counts.atomics / (counts.atomics - counts.atomic_collisions)
    problem = (
        f"{accesses.action} sends {crowd:.3g} lanes of a warp to each address, and atomics on one address take turns."
    )
    cure = "Combine the values first, as with `gpu::warp::sum` or `gpu::block::sum`"
    cure += ", or give each block its own copy in shared memory." if space == "global" else "."
    return accesses.finding("atomic_contention", problem, cure, model, 1 / crowd)
