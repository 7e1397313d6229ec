"""The native record of which bytes a launch has touched.

Each array has a plane for each kind of access, made at the first. A plane has a cell for every few bytes, which holds
the highest number of the sites that touched them, in whatever order. Flags say which pages of cells are in use.
"""

from nbgpu.native import (
    U8,
    U16,
    U32,
    U64,
    Embedded,
    Field,
    Indirect,
    Inline,
    Items,
    Record,
    Variable,
    count,
    function,
    load,
    maximum,
    minimum,
    otherwise,
    ret,
    when,
)
from nbgpu.native.containers import Arena, Map, Vector, allocate, entry_for, push
from nbgpu.simulator.state.access import BoundedArray
from nbgpu.simulator.state.records import TLB_ENTRIES

EARLY, KINDS = 4, 8  # A kind is a `ByteUse`, and whether the access comes before a dependent launch's wait.
PAGE_SHIFT = 13
CELLS_IN_A_WORD = 4


class Plane(Record):
    """One array's cells for one kind of access."""

    cells = Indirect(U16)
    pages = Indirect(U8)


class ArrayPlanes(Record):
    """The planes of one array."""

    start = Field(U64)  # Of its first cell.
    cell_count = Field(U64)
    planes = Inline(Plane, KINDS)


class Run(Record):
    """Bytes that one site has touched. They count from the array's start."""

    start = Field(U64)
    end = Field(U64)
    pc = Field(U64)


class PlaneRuns(Record):
    """The runs of one plane."""

    address = Field(U64)  # The array's.
    kind = Field(U64)
    start = Field(U64)  # Among the runs.
    end = Field(U64)


class Planes(Record):
    """The planes of all the arrays that a launch has touched."""

    cell_shift = Field(U64, is_constant=True)
    sites = Field(U64, is_constant=True)  # The address of a number for each pc.
    pcs = Indirect(U64)  # By site.
    arrays = Embedded(Map)  # By their address.
    tlb = Inline(U64, TLB_ENTRIES)  # An `ArrayPlanes` for each entry of the launch's TLB.
    nothing = Embedded(ArrayPlanes)
    runs = Embedded(Vector)
    groups = Embedded(Vector)

    def site_at(self, pc: U32) -> U16:
        return load(U16, self.sites + U64(pc) * 2, is_constant=True)


@function
def array_for(arena: Arena, planes: Planes, region: BoundedArray) -> ArrayPlanes:
    """If memory runs out, the result has no planes."""
    entry = entry_for(arena, planes.arrays, region.start, 0)
    with when(entry.value == 0):
        entry.value = allocate(arena, ArrayPlanes.stride)
    with when(arena.is_exhausted != 0):
        ret(planes.nothing)
    array = ArrayPlanes(entry.value)
    array.start = region.start >> planes.cell_shift << planes.cell_shift
    array.cell_count = (region.start + region.size_bytes - array.start >> planes.cell_shift) + 1
    return array


@function
def mark_bytes(arena: Arena, planes: Planes, array: ArrayPlanes, kind: U64, start: U64, end: U64, pc: U32) -> None:
    """A cell that is only partly touched is left out, since its other bytes may be another launch's."""
    plane, shift = array.planes[kind], planes.cell_shift
    with when((plane.cells.address == 0) & (arena.is_exhausted == 0), unlikely=True):
        plane.pages = allocate(arena, (array.cell_count >> PAGE_SHIFT) + 1)
        with when(plane.pages.address != 0):
            plane.cells = allocate(arena, (array.cell_count + CELLS_IN_A_WORD) * 2)
    with when(arena.is_exhausted == 0):
        first, stop = start - array.start + (U64(1) << shift) - 1 >> shift, end - array.start >> shift
        for cell in count(stop, start=minimum(first, stop)):
            plane.pages[cell >> PAGE_SHIFT] = 1
            plane.cells[cell] = maximum(plane.cells[cell], planes.site_at(pc))


@function
def list_runs(arena: Arena, planes: Planes) -> None:
    """Fills in `runs` and `groups`."""
    for index in count(planes.arrays.capacity):
        entry = planes.arrays.entries[index]
        with when(entry.first != 0):
            for kind in count(U64(KINDS)):
                with when(ArrayPlanes(entry.value).planes[kind].cells.address != 0):
                    group = PlaneRuns(push(arena, planes.groups, PlaneRuns.stride))
                    group.address, group.kind, group.start = entry.first, kind, planes.runs.length
                    _list_plane(arena, planes, ArrayPlanes(entry.value), kind, entry.first)
                    group.end = planes.runs.length


def _list_plane(arena: Arena, planes: Planes, array: ArrayPlanes, kind: U64, address: U64) -> None:
    plane, shift, origin = array.planes[kind], planes.cell_shift, array.start - address
    cells, run, site = plane.cells, Variable(Run(U64(0))), Variable(U16(0))  # Of the run that is open, if any is.

    def change_to(new: U16, cell: U64) -> None:
        with when(new != site.value):
            with when(site.value != 0):
                run.value.end = origin + (cell << shift)
            with when(new != 0):
                run.value = Run(push(arena, planes.runs, Run.stride))
                run.value.start, run.value.pc = origin + (cell << shift), planes.pcs[new]
            site.value = new

    words, page_words = array.cell_count // CELLS_IN_A_WORD + 1, (1 << PAGE_SHIFT) // CELLS_IN_A_WORD
    for page in count((array.cell_count >> PAGE_SHIFT) + 1):
        with when(plane.pages[page] == 0):
            change_to(U16(0), page << PAGE_SHIFT)
        with otherwise():
            for word in count(minimum((page + 1) * page_words, words), start=page * page_words):
                with when(Items(U64, cells.address)[word] != U64(site.value) * 0x0001_0001_0001_0001, unlikely=True):
                    for cell in count((word + 1) * CELLS_IN_A_WORD, start=word * CELLS_IN_A_WORD):
                        change_to(cells[cell], cell)
    change_to(U16(0), array.cell_count)
