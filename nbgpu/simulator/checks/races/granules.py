"""Lets one cell stand for 16 bytes of shared memory, for as long as every access to them is that wide.

One store of a half makes all of a kernel's cells 2 bytes wide, though its copies and matrix loads move 16 at a time.
So a wide write merges its cells into one of a coarse shadow, and a narrow access splits them again.
A granule is merged exactly when its coarse cell is not zero.
`check_vectors` takes a helper's wide accesses in bulk, to any memory.
"""

import contextlib
from collections.abc import Callable, Iterator

from nbgpu.native import U64, Bool, Variable, count, function, otherwise, ret, select, when
from nbgpu.native.control import jump_if
from nbgpu.native.module import new_label, place
from nbgpu.simulator.checks.races import history, shadow
from nbgpu.simulator.checks.races.pages import reach_cell
from nbgpu.simulator.checks.races.records import CELL_FLAGS, HAS_HISTORY, HAS_OVERFLOW, AccessKind, Races, Shadow
from nbgpu.simulator.state.access import Mode, Space
from nbgpu.simulator.state.instrumentation import VectorRun
from nbgpu.simulator.state.records import Thread
from nbgpu.sizes import VECTOR_BYTES

GRANULE_SHIFT = 4
MERGED = CELL_FLAGS  # In a merged granule's fine cells, so that inline checks take the slow path.


@function
def check_access(races: Races, thread: Thread, mine: U64) -> None:
    access, fine = thread.launch.access, races.shared
    ratio = GRANULE_SHIFT - fine.cell_shift
    with when((access.type.width == 1 << GRANULE_SHIFT) & (access.type.is_whole != 0)):
        with _shadow_for_vector(races, access.offset, mine, fine, Bool(True)) as chosen:
            shadow.check_access(races, thread, chosen, mine)
        ret()
    last = access.offset + access.type.width - 1 >> GRANULE_SHIFT
    for granule in count(last + 1, start=access.offset >> GRANULE_SHIFT):
        with when(races.coarse.cells[granule] != 0):
            for cell in count(granule + 1 << ratio, start=granule << ratio):
                history.copy_cell(races, thread, races.coarse, granule, fine, cell)
            races.coarse.cells[granule] = 0
    shadow.check_access(races, thread, fine, mine)


def check_vectors(races: Races, own: Shadow, run: VectorRun) -> U64:
    """Checks accesses until one needs the general check, and returns its index."""
    launch, passed, end = run.launch, Variable(run.start), new_label()
    access, distance = launch.access, launch.access.offset - launch.access.address
    has_granules = (races.has_granules != 0) & (access.space == Space.SHARED)
    jump_if(distance.has(VECTOR_BYTES - 1), end, unlikely=True)  # An access's cells may lie in two pages.

    def check_each(kind: U64, check: Callable[[Thread, Shadow, U64, U64, U64], None]) -> None:
        for index in count(run.stop, start=run.start):
            thread, offset = launch.thread(run.threads[index]).knowing(launch=launch), run.addresses[index] + distance
            mine = shadow.word_of(races, thread, kind, run.operations[index] if check is repeat_verdict else U64(0))
            with _shadow_for_vector(races, offset, mine, own, has_granules) as chosen:
                first, length = offset >> chosen.cell_shift, U64(VECTOR_BYTES) >> chosen.cell_shift
                reach_cell(races, launch.arena, chosen, first)
                jump_if(launch.arena.is_exhausted != 0, end, unlikely=True)
                check(thread, chosen, first, length, mine)
            passed.value = index + 1

    def try_common_cases(thread: Thread, chosen: Shadow, first: U64, length: U64, mine: U64) -> None:
        for cell in shadow.distinct_cells(chosen.cells, first, length, length > 1):
            shadow.try_common_cases(races, thread, chosen, cell, mine, end, has_data=False)

    def repeat_verdict(thread: Thread, chosen: Shadow, first: U64, length: U64, mine: U64) -> None:
        """All the cells or none: an asynchronous write that was checked twice would race with itself."""
        for cell in count(first + length, start=first):
            key = shadow.verdict_key(races, thread, history.words_of(thread, chosen, cell), mine)
            jump_if(~shadow.has_verdict(races, key, mine), end)
        for cell in count(first + length, start=first):
            shadow.apply_verdict(races, thread, chosen, cell)

    with when(access.has(Mode.ASYNC)):
        check_each(U64(access.has(Mode.WRITES)) * AccessKind.WRITES | AccessKind.ASYNC, repeat_verdict)
    with otherwise():
        races.verdict.mine = 0
        for kind in (AccessKind.READ, AccessKind.WRITES):
            with when(access.has(Mode.WRITES) == bool(kind)):
                check_each(U64(kind), try_common_cases)
    place(end)
    return passed.value


@contextlib.contextmanager
def _shadow_for_vector(races: Races, offset: U64, mine: U64, fine: Shadow, has_granules: Bool) -> Iterator[Shadow]:
    """Encloses the check of a whole granule, and gives the shadow that has its cells. A write may then merge them."""
    chosen = Variable(fine)
    with when(has_granules):
        chosen.value = select(races.coarse.cells[offset >> GRANULE_SHIFT] != 0, races.coarse, fine)
    yield chosen.value
    with when(has_granules & (chosen.value == fine) & mine.has(AccessKind.WRITES)):
        cells, first, stop = fine.cells, offset >> fine.cell_shift, offset + (1 << GRANULE_SHIFT) >> fine.cell_shift
        word, differences = cells[first], Variable(U64(0))
        for cell in count(stop, start=first + 1):
            differences.value |= cells[cell] ^ word
        with when((differences.value == 0) & ~word.has(HAS_OVERFLOW | HAS_HISTORY)):
            races.coarse.cells[offset >> GRANULE_SHIFT] = word
            for cell in count(stop, start=first):
                cells[cell] = MERGED
