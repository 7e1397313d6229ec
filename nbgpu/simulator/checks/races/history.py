"""Where a cell keeps its accesses.

Its word holds one. With `HAS_OVERFLOW`, two more lie in its `Overflow`; and with `HAS_HISTORY` they all lie in a
`History`. That keeps two of each kind, and spills the others to a list, which only a conflicting access walks.
"""

from collections.abc import Iterator

from nbgpu.native import (
    U32,
    U64,
    Bool,
    Variable,
    count,
    function,
    inline,
    loop,
    otherwise,
    ret,
    select,
    when,
)
from nbgpu.native.c_library import memmove
from nbgpu.native.containers import allocate, push
from nbgpu.simulator.checks.races.common_cases import is_settled
from nbgpu.simulator.checks.races.happens_before import (
    is_before_barrier,
)
from nbgpu.simulator.checks.races.records import (
    CELL_FLAGS,
    HAS_HISTORY,
    HAS_OVERFLOW,
    IS_GENERAL,
    KIND_BITS,
    PAGE_CELLS,
    PAGE_SHIFT,
    AccessKind,
    History,
    Overflow,
    Races,
    Shadow,
    SpilledAccess,
)
from nbgpu.simulator.state.records import Thread

PLAIN = 1  # In `History.spilled_kinds`: one of them is not strong.


def is_plain_write(word: U64) -> Bool:
    return word & (AccessKind.WRITES | AccessKind.STRONG) == AccessKind.WRITES


@function
def overflow_of(thread: Thread, shadow: Shadow, cell: U64) -> Overflow:
    arena = thread.launch.arena
    with when(shadow.overflows.address != 0):
        ret(shadow.overflows[cell])
    page = shadow.pages[cell >> PAGE_SHIFT]
    with when(page.overflows.address == 0, unlikely=True):
        page.overflows = allocate(arena, Overflow.stride * PAGE_CELLS)
    return Overflow(select(page.overflows.address != 0, page.overflows[cell % PAGE_CELLS], arena.discard.address))


def words_of(thread: Thread, shadow: Shadow, cell: U64) -> list[U64]:
    word, first, second = shadow.cells[cell], Variable(U64(0)), Variable(U64(0))
    with when(word.has(HAS_OVERFLOW)):
        overflow = overflow_of(thread, shadow, cell)
        first.value, second.value = overflow.first, overflow.second
    return [word, first.value, second.value]


def set_words(thread: Thread, shadow: Shadow, cell: U64, words: list[U64]) -> None:
    shadow.cells[cell] = words[0]
    with when(words[0].has(HAS_OVERFLOW)):
        overflow = overflow_of(thread, shadow, cell)
        overflow.first, overflow.second = words[1:]


@inline
def load_history(races: Races, thread: Thread, shadow: Shadow, cell: U64) -> History:
    with when(shadow.cells[cell].has(HAS_HISTORY)):
        ret(overflow_of(thread, shadow, cell).history)
    history = races.scratch
    history.length = history.has_lost_subsuming = history.spilled = history.spilled_kinds = 0
    for word in words_of(thread, shadow, cell):
        history.accesses[history.length] = word & ~CELL_FLAGS
        history.length += U32((word > CELL_FLAGS) & ~is_settled(word))
    return history


@inline
def store_history(thread: Thread, shadow: Shadow, cell: U64, history: History) -> None:
    length = history.length
    with when((length > 3) | (history.has_lost_subsuming | history.spilled != 0)):
        overflow = overflow_of(thread, shadow, cell)
        with when(overflow.history == 0):
            overflow.history = allocate(thread.launch.arena, History.stride)
        with when(overflow.history != 0):
            with when(overflow.history != history):
                memmove(overflow.history, history, History.stride)
            shadow.cells[cell] = IS_GENERAL | HAS_HISTORY
        ret()
    oldest, middle, newest = (select(length > index, history.accesses[index], 0) for index in range(3))
    are_reads = ~(middle | newest).has(KIND_BITS)
    with when(are_reads & ~oldest.has(KIND_BITS) & (length == 2)):
        set_words(thread, shadow, cell, [U64(HAS_OVERFLOW), oldest, middle])
        ret()
    is_single = length == 1
    is_plain = select(is_single, ~oldest.has(KIND_BITS & ~AccessKind.WRITES), oldest & KIND_BITS == AccessKind.WRITES)
    is_common = are_reads & is_plain
    flags = select(is_common, U64(0), IS_GENERAL) | select(length > 1, U64(HAS_OVERFLOW), 0)
    set_words(thread, shadow, cell, [oldest | flags, middle, newest])


@inline
def copy_cell(races: Races, thread: Thread, source: Shadow, index: U64, target: Shadow, cell: U64) -> None:
    with when(source.cells[index].has(HAS_HISTORY)):
        store_history(thread, target, cell, load_history(races, thread, source, index))
    with otherwise():
        set_words(thread, target, cell, words_of(thread, source, index))


def spill(races: Races, thread: Thread, history: History, access: U64) -> None:
    arena = thread.launch.arena
    item = SpilledAccess(push(arena, races.spilled, SpilledAccess.stride))
    with when(arena.is_exhausted == 0):
        item.access, item.previous, history.spilled = access, history.spilled, races.spilled.length
        history.spilled_kinds |= U32(access & KIND_BITS) | select(access.has(AccessKind.STRONG), U32(0), PLAIN)
        races.spare_accesses -= 1


def newest_first(races: Races, history: History, mine: U64) -> Iterator[U64]:
    """Yields a history's own accesses, and then those that it has spilled, if they are of a kind that may conflict."""
    kinds, place, earlier = U64(history.spilled_kinds), Variable(history.length), Variable(U64)
    are_strong = mine.has(AccessKind.STRONG) & ~kinds.has(PLAIN) & ~(kinds | mine).has(AccessKind.BLOCK_SCOPED)
    item = Variable(select((kinds | mine).has(AccessKind.WRITES) & ~are_strong, history.spilled, 0))
    with when(races.spare_accesses == 0):  # The cell may then go back to the fast path.
        history.spilled = 0
    with loop() as accesses:
        with when(place.value != 0):
            place.value -= 1
            earlier.value = history.accesses[place.value]
        with otherwise():
            accesses.leave_if(item.value == 0)
            spilled = SpilledAccess(races.spilled.data).after(item.value - 1)
            earlier.value, item.value = spilled.access, spilled.previous
            races.spare_accesses -= U64((races.spare_accesses != 0) & ~is_plain_write(mine))
        yield earlier.value


def drop_before_barrier(races: Races, history: History) -> None:
    """In memory that only the block's threads reach, nothing can race with what came before their last barrier."""
    length = Variable(U32(0))
    for index in count(history.length):
        earlier = history.accesses[length.value] = history.accesses[index]
        length.value += ~is_before_barrier(races, earlier)
    history.length = length.value
    with when(length.value == 0):
        history.has_lost_subsuming = history.spilled = 0
