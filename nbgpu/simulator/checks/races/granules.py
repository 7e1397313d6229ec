"""Lets one cell stand for 16 bytes of shared memory, for as long as every access to them is that wide.

One store of a half makes all of a kernel's cells 2 bytes wide, though its copies and matrix loads move 16 at a time.
So a wide write merges its cells into one of a coarse shadow, and a narrow access splits them again.
"""

from nbgpu.native import U64, Bool, Variable, count, function, ret, when
from nbgpu.simulator.checks.races import history, shadow
from nbgpu.simulator.checks.races.records import CELL_FLAGS, HAS_HISTORY, HAS_OVERFLOW, AccessKind, Races
from nbgpu.simulator.state.records import Thread

GRANULE_SHIFT = 4
MERGED = CELL_FLAGS  # In each fine cell. The inline checks then take the slow path.


@function
def check_access(races: Races, thread: Thread, mine: U64) -> None:
    access, fine, coarse = thread.launch.access, races.shared, races.coarse
    granule, ratio = access.offset >> GRANULE_SHIFT, GRANULE_SHIFT - fine.cell_shift
    first, stop = granule << ratio, granule + 1 << ratio
    is_wide = (access.type.width == 1 << GRANULE_SHIFT) & (access.type.is_whole != 0)
    with when(is_wide & (fine.cells[first] == MERGED)):
        shadow.check_access(races, thread, coarse, mine)
        ret()
    for touched in count((access.offset + access.type.width - 1 >> GRANULE_SHIFT) + 1, start=granule):
        with when(fine.cells[touched << ratio] == MERGED):
            for cell in count(touched + 1 << ratio, start=touched << ratio):
                history.copy_cell(races, thread, coarse, touched, fine, cell)
    shadow.check_access(races, thread, fine, mine)
    with when(is_wide & mine.has(AccessKind.WRITES)):
        word, are_alike = fine.cells[first], Variable(Bool(True))
        for cell in count(stop, start=first):
            are_alike.value &= fine.cells[cell] == word
        with when(are_alike.value & ~word.has(HAS_OVERFLOW | HAS_HISTORY)):
            coarse.cells[granule] = word
            for cell in count(stop, start=first):
                fine.cells[cell] = MERGED
