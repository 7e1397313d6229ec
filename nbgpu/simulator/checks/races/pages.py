"""The shadow of global memory, a page at a time. Pages that a launch has left behind are run-length encoded.

After `y[i] = ...`, each cell's word is its neighbour's plus one thread, so a block's 256 cells make one run. Such a
launch keeps a few pages, which stay in the processor's cache, however large its arrays. A page that has too many runs,
or is needed again, is pinned: it stays as it is until the launch ends.
"""

from nbgpu.native import U32, U64, Items, Variable, count, function, inline, loop, minimum, otherwise, rare, ret, when
from nbgpu.native.c_library import memmove, memset
from nbgpu.native.containers import Arena, allocate
from nbgpu.native.records import ROW_LENGTH, scratch
from nbgpu.simulator.checks.races.records import (
    PAGE_CELLS,
    PAGE_SHIFT,
    RECENT_PAGES,
    CellRun,
    Races,
    Shadow,
    ShadowPage,
)

PAGE_BYTES = 8 * PAGE_CELLS
SHORTEST_MEAN_RUN, SPARE_RUNS = 8, 8  # Compression gives up once it is so many runs behind that mean.


def cells_of(page: ShadowPage, number: U64) -> Items[U64]:
    """Returns a resident page's cells, as an array that takes their numbers in the whole storage."""
    return Items(U64, page.cells.address - number * PAGE_BYTES)


@inline
def turn_to(races: Races, arena: Arena, shadow: Shadow, cell: U64) -> None:
    """Makes `shadow.cells` reach a cell. It may evict any other page that is not pinned."""
    with when(shadow.pages.address != 0):
        page = shadow.pages[number := cell >> PAGE_SHIFT]
        with when(page.cells.address == 0, unlikely=True):
            _make_resident(races, arena, page)
            with when(page.cells.address == 0):
                shadow.cells = memset(arena.discard.address, 0, 8) - cell * 8
                ret()
        shadow.cells = cells_of(page, number).address


@rare
def _make_resident(races: Races, arena: Arena, page: ShadowPage) -> None:
    with when(page.run_count == 0):
        oldest = ShadowPage(races.recent_pages[place := races.page_count % RECENT_PAGES])
        races.recent_pages[place], races.page_count = page, races.page_count + 1
        with when(oldest != 0):
            _compress(arena, oldest)
            with when(oldest.run_count != 0):
                page.cells, oldest.cells = memset(oldest.cells.address, 0, PAGE_BYTES), 0
                ret()
    page.cells = allocate(arena, PAGE_BYTES + 8 * ROW_LENGTH)  # Compression reads whole rows.
    with when(page.cells.address != 0):
        _decompress(page, page.cells.address)


@function
def _compress(arena: Arena, page: ShadowPage) -> None:
    runs = Items(CellRun, scratch((PAGE_CELLS // SHORTEST_MEAN_RUN + SPARE_RUNS) * CellRun.stride))
    cells, length, start = page.cells, Variable(U32(0)), Variable(U32(0))
    with loop() as page_runs:
        page_runs.leave_if(start.value == PAGE_CELLS)
        with when((cells.address == 0) | (length.value >= start.value // SHORTEST_MEAN_RUN + SPARE_RUNS)):
            ret()
        run, last = runs[length.value], Variable(start.value)
        run.first, run.step = cells[start.value], cells[start.value + 1] - cells[start.value]
        with loop() as rows:
            more = (~Items(U64, cells.address + U64(last.value) * 8).rising_by(run.step)).trailing_zeros()
            last.value = minimum(last.value + more, PAGE_CELLS - 1)
            rows.leave_if((more < ROW_LENGTH) | (last.value == PAGE_CELLS - 1))
        run.length, start.value, length.value = last.value + 1 - start.value, last.value + 1, length.value + 1
    page.runs = allocate(arena, size_bytes := U64(length.value) * CellRun.stride)
    with when(page.runs.address != 0):
        memmove(page.runs.address, runs.address, size_bytes)
        page.run_count = length.value


@function
def _decompress(page: ShadowPage, zeros: U64) -> None:
    start = Variable(zeros)
    for number in count(page.run_count):
        run = page.runs[number]
        with when(run.first | run.step != 0):
            for index in count(run.length):
                Items(U64, start.value)[index] = run.first + run.step * index
        start.value += run.length * 8


@function
def copy_pages(shadow: Shadow, first: U64, page_count: U64, zeros: U64) -> None:
    """Writes the cells of some pages over an array of zeros."""
    for index in count(page_count):
        page, place = shadow.pages[first + index], zeros + index * PAGE_BYTES
        with when(page.cells.address == 0):
            _decompress(page, place)
        with otherwise():
            memmove(place, page.cells.address, PAGE_BYTES)
