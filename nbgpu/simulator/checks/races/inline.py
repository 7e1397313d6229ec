"""The race check of an access in optimized code: finds its cells, and tries the common cases."""

import functools
import itertools

from nbgpu.native import U64, Bool, Items, count, select, when
from nbgpu.native.control import jump, jump_if
from nbgpu.native.module import new_label, place
from nbgpu.simulator.checks.races.common_cases import ShadowCell
from nbgpu.simulator.checks.races.facts import KernelFacts
from nbgpu.simulator.checks.races.happens_before import clock_of
from nbgpu.simulator.checks.races.intervals import unraced_reads
from nbgpu.simulator.checks.races.pages import cells_of
from nbgpu.simulator.checks.races.records import (
    PAGE_CELLS,
    PAGE_SHIFT,
    QUARTERS_SHIFT,
    AccessKind,
    Overflow,
    Races,
    Shadow,
    ShadowPage,
    pc_bits,
)
from nbgpu.simulator.checks.races.releases import has_fenced
from nbgpu.simulator.checks.races.shadow import distinct_cells, keep_writer, stamp
from nbgpu.simulator.exemptions import Exemption
from nbgpu.simulator.state.access import Mode
from nbgpu.simulator.state.instrumentation import InlineAccess
from nbgpu.simulator.vectorizer import hints

MOST_UNROLLED_CELLS = 4


def check_inline(races: Races, access: InlineAccess) -> None:
    step, kind, slow_path = access.step, access.type, access.slow_path
    facts, writes, end = step.kernel.derived(KernelFacts), Mode.WRITES in kind.mode, new_label()
    if Mode.STRONG in kind.mode and not facts.is_hierarchical:  # With a fence, it may release or acquire.
        may_release = Bool(writes) & has_fenced(races, step.thread)
        jump_if(may_release | Bool(Mode.IS_USED in kind.mode) & (races.flags.length != 0), slow_path)
    if step.instruction in step.kernel.derived(unraced_reads):  # Unless its warps have come from different barriers.
        jump_if(step.thread.block.passed_key == 0, slow_path, unlikely=True)
        return
    shift: int | None
    if access.tlb_index is None:
        shadow, offset, shift = races.own_shared, access.offset, facts.shared_cell_shift
    else:
        shadow, shift = races.tlb[access.tlb_index], facts.likely_cell_shift(step.routine, step.instruction)
        offset = access.offset + shadow.offset
        with when(shadow.cell_shift != shift if shift is not None else Bool(True), unlikely=shift is not None):
            jump_if(Bool(not writes) & (shadow.pages.address == 0), end)
            if shift is not None:
                jump(slow_path)
        if Mode.STRONG in kind.mode:
            with when(shadow.is_all_strong != 0):
                if writes:
                    _keep_writer(access, shadow, offset, shift)
                jump(end)
    if writes and (shift is None or kind.width >> shift == 0):
        jump(slow_path)
    elif shift is None:
        jump_if(Bool(not kind.is_whole), slow_path)
        for cell in count((offset + (kind.width - 1) >> shadow.cell_shift) + 1, start=offset >> shadow.cell_shift):
            _check_cell(races, access, shadow, cell)
    else:
        used = sorted({index >> shift for index in range(kind.width) if kind.used >> index // kind.element_bytes & 1})
        first = offset >> shift
        if kind.width >> shift <= MOST_UNROLLED_CELLS:
            for number in used:
                _check_cell(races, access, shadow, first + number)
        else:
            hints.scalar_only()
            jump_if(offset.has(kind.width - 1), slow_path, unlikely=True)  # Its cells may lie in two pages.
            for _, pairs in itertools.groupby(enumerate(used), lambda pair: pair[1] - pair[0]):
                cells, run = _cells_around(access, shadow, first)[0], [number for _, number in pairs]
                for cell in distinct_cells(cells, first + run[0], len(run), Bool(True)):
                    _check_cell(races, access, shadow, cell)
    place(end)


def _keep_writer(access: InlineAccess, shadow: Shadow, offset: U64, shift: int | None) -> None:
    if shift is None or access.type.width != 1 << shift:
        jump(access.slow_path)
        return
    cells, _ = _cells_around(access, shadow, offset >> shift + QUARTERS_SHIFT)
    with when(access.writes):
        keep_writer(cells, offset >> shift, access.step.pc)


def _cells_around(access: InlineAccess, shadow: Shadow, index: U64) -> tuple[Items[U64], ShadowPage | None]:
    """Returns an array that has the cell, and for global memory its page."""
    if access.tlb_index is None:
        return shadow.cells, None
    page = shadow.pages[number := hints.uniform(index, PAGE_SHIFT)]
    jump_if(page.cells.address == 0, access.slow_path, unlikely=True)
    return cells_of(page, number), page


def _check_cell(races: Races, access: InlineAccess, shadow: Shadow, index: U64) -> None:
    thread, mode, is_shared = access.step.thread, access.type.mode, access.tlb_index is None
    facts, mine = access.step.kernel.derived(KernelFacts), stamp(races, thread, access.step.pc)
    cells, page = _cells_around(access, shadow, index)

    def overflow() -> Overflow:
        if page is None:
            return shadow.overflows[index]
        jump_if(page.overflows.address == 0, access.slow_path, unlikely=True)
        return page.overflows[index % PAGE_CELLS]

    warp_span = races.warps[thread.warp.number].ordered_span if facts.has_warp_barriers else None
    address = cells.address + index * 8
    clock = None if facts.is_hierarchical else functools.partial(clock_of, races, thread)
    pcs = pc_bits(U64(facts.epoch_shift))
    cell = ShadowCell(races, address, overflow, warp_span, clock, facts.has_volatile_data, pcs, access.slow_path)
    is_private = is_shared and facts.has_private_shared_memory
    if Mode.STRONG in mode:
        subsumes = Mode.IS_USED in mode and Exemption.COUNTER_RESET.applies
        if_written = AccessKind.WRITES | AccessKind.BLOCK_SCOPED * (Mode.BLOCK_SCOPE in mode and not is_shared)
        mine |= select(access.writes, U64(if_written), 0) | AccessKind.STRONG | AccessKind.SUBSUMES * subsumes
        cell.update(mine, subsumes, Bool(is_private)) if Mode.ATOMIC in mode else jump(access.slow_path)
    elif Mode.WRITES in mode:
        cell.write(mine, access.is_unchanged)
    else:
        cell.read(mine, is_private)
