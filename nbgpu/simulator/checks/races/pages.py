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
    pc_bits,
)

PAGE_BYTES = 8 * PAGE_CELLS
LONGEST_PERIOD = 16
SHORTEST_MEAN_RUN, SPARE_RUNS = 8, 8  # Compression gives up at a run for each 8 cells so far, plus these spare ones.


def cells_of(page: ShadowPage, number: U64) -> Items[U64]:
    """Returns a resident page's cells, as an array that takes their numbers in the whole storage."""
    return Items(U64, page.cells.address - number * PAGE_BYTES)


@inline
def reach_cell(races: Races, arena: Arena, shadow: Shadow, cell: U64) -> None:
    """Points `shadow.cells` at a cell's page, which it makes resident. That may evict any page that is not pinned."""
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
    """A new page takes the oldest one's place in the ring, and its memory too if that page compresses."""
    with when(page.run_count == 0):
        oldest = ShadowPage(races.recent_pages[place := races.page_count % RECENT_PAGES])
        races.recent_pages[place], races.page_count = page, races.page_count + 1
        with when(oldest != 0):
            _compress(races, arena, oldest)
            with when(oldest.run_count != 0):
                page.cells, oldest.cells = memset(oldest.cells.address, 0, PAGE_BYTES), 0
                races.repeated_cell = 0  # Its address may be another cell's now.
                ret()
    page.cells = allocate(arena, PAGE_BYTES + 8 * ROW_LENGTH)  # Compression reads whole rows.
    with when(page.cells.address != 0):
        _decompress(page, page.cells.address)


@function
def _compress(races: Races, arena: Arena, page: ShadowPage) -> None:
    """Leaves `run_count` zero if it gives up."""
    runs = Items(CellRun, scratch((PAGE_CELLS // SHORTEST_MEAN_RUN + SPARE_RUNS) * CellRun.stride))
    cells, length, start = page.cells, Variable(U32(0)), Variable(U32(0))
    with loop() as page_runs:
        page_runs.leave_if(start.value == PAGE_CELLS)
        with when((cells.address == 0) | (length.value >= start.value // SHORTEST_MEAN_RUN + SPARE_RUNS)):
            ret()
        run, second = runs[length.value], start.value + 1
        run.first, run.period = cells[start.value], (period := _period_at(races, cells.address, second))
        run.step, stop = cells[second] - cells[second - period], Variable(second)
        with loop() as rows:
            are_in_run = cells.starting_at(stop.value).matching_step(cells.starting_at(stop.value - period), run.step)
            stop.value = minimum(stop.value + (~are_in_run).trailing_zeros(), PAGE_CELLS)
            rows.leave_if((~are_in_run != 0) | (stop.value == PAGE_CELLS))
        run.length, start.value, length.value = stop.value - start.value, stop.value, length.value + 1
    page.runs = allocate(arena, size_bytes := U64(length.value) * CellRun.stride)
    with when(page.runs.address != 0):
        memmove(page.runs.address, runs.address, size_bytes)
        page.run_count = length.value


@inline
def _period_at(races: Races, address: U64, index: U32) -> U32:
    """Returns how far back the same instruction has left a word. Each field of a struct has its own instruction."""
    cells = Items(U64, address)
    for period in count(minimum(index, LONGEST_PERIOD) + 1, start=1):
        with when(~(cells[index] ^ cells[index - period]).has(pc_bits(races.epoch_shift))):
            ret(period)
    return U32(1)


@function
def _decompress(page: ShadowPage, destination: U64) -> None:
    cells, start = Items(U64, destination), Variable(U32(0))
    for number in count(page.run_count):
        run = page.runs[number]
        cells[start.value] = run.first
        for index in count(start.value + run.length, start=start.value + 1):
            cells[index] = cells[index - run.period] + run.step
        start.value += run.length


@function
def copy_pages(shadow: Shadow, first: U64, page_count: U64, zeros: U64) -> None:
    """Writes the cells of some pages over an array of zeros."""
    for index in count(page_count):
        page, place = shadow.pages[first + index], zeros + index * PAGE_BYTES
        with when(page.cells.address == 0):
            _decompress(page, place)
        with otherwise():
            memmove(place, page.cells.address, PAGE_BYTES)
