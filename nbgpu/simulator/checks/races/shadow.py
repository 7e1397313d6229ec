"""Checks each access against the earlier ones to the same cell, and remembers it.

A cell is as wide as the narrowest write to its storage. This is the general check, for all that `common_cases`
leaves to the slow path. Throughout, `mine` is the new access's shadow word.
"""

import functools
from collections.abc import Iterable, Iterator

from nbgpu.native import (
    U16,
    U32,
    U64,
    Bool,
    Items,
    Variable,
    count,
    function,
    inline,
    loop,
    maximum,
    otherwise,
    rare,
    ret,
    select,
    when,
)
from nbgpu.native.c_library import memmove
from nbgpu.native.containers import entry_for, push
from nbgpu.native.control import jump, jump_if
from nbgpu.native.module import new_label, place
from nbgpu.simulator.checks.races.common_cases import UPDATE, ShadowCell, further, race_key
from nbgpu.simulator.checks.races.happens_before import (
    clock_of,
    covers,
    epoch_in,
    is_before_barrier,
    is_in_same_warp,
    is_ordered,
    is_ordered_by_barriers,
)
from nbgpu.simulator.checks.races.history import (
    drop_before_barrier,
    is_plain_write,
    load_history,
    newest_first,
    overflow_of,
    set_words,
    spill,
    store_history,
    words_of,
)
from nbgpu.simulator.checks.races.pages import reach_cell
from nbgpu.simulator.checks.races.records import (
    CELL_FLAGS,
    HAS_HISTORY,
    HAS_OVERFLOW,
    IS_GENERAL,
    KIND_BITS,
    LANE_BITS,
    MOST_ACCESSES,
    PAGE_CELLS,
    PC_SHIFT,
    QUARTERS_SHIFT,
    THREAD_BITS,
    THREAD_SHIFT,
    AccessKind,
    History,
    LoggedRace,
    Races,
    Relation,
    Shadow,
    pc_bits,
)
from nbgpu.simulator.exemptions import Exemption
from nbgpu.simulator.memory.transfers import is_unchanged
from nbgpu.simulator.state.access import Mode, Space
from nbgpu.simulator.state.records import Thread


def stamp(races: Races, thread: Thread, pc: U32) -> U64:
    """Returns the shadow word of a plain read by the thread, in the current epoch."""
    return races.now | U64(pc) << PC_SHIFT | U64(thread.index) << THREAD_SHIFT


def word_of(races: Races, thread: Thread, kind: U64, operation: U64) -> U64:
    """Returns the shadow word of the launch's access. `operation` counts only if that is asynchronous."""
    mine = stamp(races, thread, thread.launch.access.pc)
    as_operation = mine % (U64(1) << races.epoch_shift) | operation << races.epoch_shift
    return select(kind.has(AccessKind.ASYNC), as_operation, mine) & ~KIND_BITS | kind


def keep_writer(cells: Items[U64], cell: U64, pc: U32) -> None:
    """Stores the pc plus one, in 16 bits: all that an `is_all_strong` shadow keeps, for the checks between launches."""
    Items(U16, cells.address)[cell] = pc + 1


def distinct_cells(cells: Items[U64], first: U64, length: U64 | int, may_be_alike: Bool) -> Iterator[U64]:
    """A native loop over an access's cells.

    If all have the same word, with no overflow or history, it yields only the first and copies the new word.
    """
    word, differences, index = Variable(U64(0)), Variable(U64(~may_be_alike)), Variable(U64(0))

    def others() -> Iterable[U64]:
        return (first + step for step in (range(1, length) if isinstance(length, int) else count(length, start=1)))

    with when(may_be_alike):
        word.value = cells[first]
        for other in others():
            differences.value |= cells[other] ^ word.value
    with loop() as each:
        yield first + index.value
        with when(differences.value | index.value == 0):
            outcome = cells[first]
            with when(~(word.value | outcome).has(HAS_OVERFLOW | HAS_HISTORY)):
                for other in others():
                    cells[other] = outcome
                each.leave()
        index.value += 1
        each.leave_if(index.value >= length)


@inline
def check_access(races: Races, thread: Thread, shadow: Shadow, mine: U64) -> None:
    """Checks each cell of the launch's access."""
    access, shift = thread.launch.access, shadow.cell_shift
    with when(~mine.has(AccessKind.ASYNC)):  # Only an operation's units come with nothing between them.
        races.verdict.mine = 0
    first, last = access.offset + access.type.first >> shift, access.offset + access.type.stop - 1 >> shift
    with when(shadow.is_all_strong != 0):
        for cell in count(select(mine.has(AccessKind.WRITES), last + 1, first), start=first):
            reach_cell(races, thread.launch.arena, shadow, cell >> QUARTERS_SHIFT)
            keep_writer(shadow.cells, cell, access.pc)
        ret()
    with when(first == last):
        _visit_cell(races, thread, shadow, first, mine)
    with otherwise():
        _visit_cells(races, thread, shadow, first, last, mine)


@function
def _visit_cells(races: Races, thread: Thread, shadow: Shadow, first: U64, last: U64, mine: U64) -> None:
    access, arena, shift = thread.launch.access, thread.launch.arena, shadow.cell_shift
    reach_cell(races, arena, shadow, first)
    kind = access.type
    may_be_alike = (first ^ last < PAGE_CELLS) & (kind.is_whole != 0) & (arena.is_exhausted == 0)
    for cell in distinct_cells(shadow.cells, first, last + 1 - first, may_be_alike):
        is_used = Variable(kind.is_whole != 0)
        with when(~is_used.value, unlikely=True):
            start = maximum(cell << shift, access.offset) - access.offset
            elements = (U64(1) << maximum((U64(1) << shift) // kind.element_bytes, 1)) - 1
            is_used.value = (U64(kind.used) >> start // kind.element_bytes).has(elements)
        with when(is_used.value):
            _visit_cell(races, thread, shadow, cell, mine)


@function
def _visit_cell(races: Races, thread: Thread, shadow: Shadow, cell: U64, mine: U64) -> None:
    """Tries the common cases, then the last verdict, and only then the general check."""
    reach_cell(races, thread.launch.arena, shadow, cell)
    try_common_cases(races, thread, shadow, cell, mine, general := new_label(), has_data=True)
    ret()
    place(general)
    with when((U64(thread.launch.access.type.width) <= U64(1) << shadow.cell_shift) & ~mine.has(AccessKind.ASYNC)):
        _check_cell(races, thread, shadow, cell, mine)
        ret()
    words = words_of(thread, shadow, cell)
    key = verdict_key(races, thread, words, mine)
    with when(has_verdict(races, key, mine)):
        apply_verdict(races, thread, shadow, cell)
    with otherwise():
        _check_cell(races, thread, shadow, cell, mine)
        after = words_of(thread, shadow, cell)
        for index in range(3):
            races.verdict.old[index], races.verdict.new[index] = key[index], after[index]
        races.verdict.new[0] ^= words[0]
        # A write that leaves the cell as it was is a same-value write, and the next may not be.
        is_by_value = mine.has(AccessKind.ASYNC) & mine.has(AccessKind.WRITES) & (after[0] == words[0])
        races.verdict.mine = select((words[0] | after[0]).has(HAS_HISTORY) | is_by_value, 0, mine)


def verdict_key(races: Races, thread: Thread, words: list[U64], mine: U64) -> list[U64]:
    """Returns a cell's words. An asynchronous read treats all writes alike that a barrier and a fence have ordered."""
    word = Variable(words[0])
    with when((mine & KIND_BITS == AccessKind.ASYNC) & (words[0] & KIND_BITS == AccessKind.WRITES)):
        own, span = stamp(races, thread, U32(0)), races.warps[thread.warp.number].ordered_span
        is_fenced = epoch_in(races, words[0]) < races.blocks[thread.block.slot].proxy_epoch
        is_fenced |= ~thread.launch.access.has(Mode.NEEDS_PROXY_FENCE)
        with when(is_fenced & is_ordered_by_barriers(races, words[0], own, span)):
            word.value &= KIND_BITS | CELL_FLAGS
    return [word.value, *words[1:]]


def has_verdict(races: Races, key: list[U64], mine: U64) -> Bool:
    """Says whether the general check's last cell had the same key, and was for the same access."""
    is_alike = races.verdict.mine == mine
    for index, word in enumerate(key):
        is_alike &= word == races.verdict.old[index]
    return is_alike


def apply_verdict(races: Races, thread: Thread, shadow: Shadow, cell: U64) -> None:
    new = races.verdict.new
    set_words(thread, shadow, cell, [shadow.cells[cell] ^ new[0], new[1], new[2]])


def try_common_cases(
    races: Races, thread: Thread, shadow: Shadow, index: U64, mine: U64, general: str, *, has_data: bool
) -> None:
    """Without `has_data`, the launch's access is another of the same run, so no write counts as a same-value one."""
    access, span = thread.launch.access, races.warps[thread.warp.number].ordered_span
    overflow = functools.partial(overflow_of, thread, shadow, index)
    address, clock = shadow.cells.address + index * 8, functools.partial(clock_of, races, thread)
    cell = ShadowCell(races, address, overflow, span, clock, True, pc_bits(races.epoch_shift), general)
    is_special = mine.has(AccessKind.ASYNC) | access.has(Mode.MBARRIER)
    jump_if(is_special | mine.has(AccessKind.STRONG) & ~access.has(Mode.ATOMIC), general)
    is_private = (access.space == Space.SHARED) & (races.has_private_shared_memory != 0)
    for variant in (False, True):
        with when(mine.has(AccessKind.STRONG) & (mine.has(AccessKind.SUBSUMES) == variant)):
            cell.update(mine, variant, is_private)
        with when(~mine.has(KIND_BITS) & (is_private == variant)):
            cell.read(mine, is_private=variant)
    with when(is_plain_write(mine)):
        with when(access.has(Mode.ENDS_COPY)):
            cell.end_copy(mine)
        with otherwise():
            cell.write(
                mine,
                lambda: is_unchanged(access) if has_data else Bool(False),
                U64(mine.has(AccessKind.COPYING)) * IS_GENERAL,
            )


@function
def _check_cell(races: Races, thread: Thread, shadow: Shadow, cell: U64, mine: U64) -> None:
    access, history = thread.launch.access, load_history(races, thread, shadow, cell)
    is_private = (access.space == Space.SHARED) & (races.has_private_shared_memory != 0)
    with when(is_private & is_before_barrier(races, history.accesses[0])):
        drop_before_barrier(races, history)
    oldest, own = select(history.length != 0, history.accesses[0], 0), Variable(mine)
    has_write = is_plain_write(oldest)
    replaces = is_plain_write(mine)
    with when(_follows_own_warp(races, thread, history, mine)):
        store_history(thread, shadow, cell, history)
        with when(mine & KIND_BITS == AccessKind.WRITES):
            races.repeated_cell, races.repeated_write = shadow.cells.address + cell * 8, mine | LANE_BITS
        ret()
    is_checked = Variable(~access.has(Mode.ENDS_COPY))
    with when(has_write & replaces & ~(access.has(Mode.ENDS_COPY) & oldest.has(AccessKind.COPYING))):
        # Several threads may start the same copy.
        with when(mine.has(AccessKind.COPYING) & (oldest != mine) & ~(oldest ^ mine).has(~THREAD_BITS)):
            ret()
        with when(_is_same_value_write(races, thread, history, mine) & Exemption.SAME_VALUE.applies):
            with when(mine.has(AccessKind.ASYNC)):
                ret()
            own.value, is_checked.value = mine & ~KIND_BITS | AccessKind.SUBSUMES, False
    with when(is_checked.value):
        _find_conflicts(races, thread, history, cell << shadow.cell_shift, mine)
    with when(access.has(Mode.NEEDS_PROXY_FENCE) & (access.space == Space.SHARED)):
        follows_store = has_write & ~replaces & ~oldest.has(AccessKind.ASYNC | AccessKind.COPYING)
        with when(follows_store), when(_lacks_proxy_fence(races, thread, oldest)):
            _report(races, thread, mine, oldest, cell << shadow.cell_shift, Relation.NO_PROXY_FENCE)
        with when(replaces & (oldest.has(AccessKind.ASYNC) | (not Exemption.FIRST_FILL.applies))):
            _check_refill(races, thread, history, cell << shadow.cell_shift, mine)
    with when(is_plain_write(own.value)):  # A plain write replaces the history.
        shadow.cells[cell] = mine | U64(mine.has(KIND_BITS & ~AccessKind.WRITES))
        ret()
    _remember(races, thread, history, own.value)
    store_history(thread, shadow, cell, history)


@inline
def _follows_own_warp(races: Races, thread: Thread, history: History, mine: U64) -> Bool:
    """Lanes that poll a flag, set it, or arrive at an mbarrier in turn each take the last one's place."""
    access, place, kind = thread.launch.access, maximum(history.length, 1) - 1, mine & KIND_BITS
    oldest = history.accesses[0]
    may_be_out_of_scope = (races.has_narrow_acquires != 0) & (access.space == Space.GLOBAL)
    may_conflict = is_plain_write(oldest) & ~is_before_barrier(races, oldest) | may_be_out_of_scope
    with when(access.has(Mode.MBARRIER) & (kind == UPDATE) & ~may_conflict):
        for index in count(history.length):
            earlier = history.accesses[index]
            with when((earlier & KIND_BITS == UPDATE) & is_in_same_warp(races, earlier, mine)):
                history.accesses[index] = mine
                ret(Bool(True))
    is_poll = kind == AccessKind.STRONG | AccessKind.SUBSUMES
    is_write = (kind == AccessKind.WRITES) & ~access.has(Mode.ENDS_COPY) & Exemption.SAME_VALUE.applies
    own = select(is_poll, mine, mine & ~KIND_BITS | AccessKind.SUBSUMES)
    apart = history.accesses[place] ^ own
    with when((place == 0) | ~apart.has(LANE_BITS) | apart.has(~(LANE_BITS | AccessKind.WHOLE_WARP))):
        ret(Bool(False))
    with when(select(is_poll, may_conflict, ~is_write | ~is_unchanged(access))):
        ret(Bool(False))
    history.accesses[place] = own | AccessKind.WHOLE_WARP
    return Bool(True)


def _lacks_proxy_fence(races: Races, thread: Thread, earlier: U64) -> Bool:
    rank = (earlier >> races.block_shift) - thread.block.cluster[0].number << races.block_shift >> races.block_shift
    owner = races.blocks[thread.block.cluster[rank % thread.launch.cluster_size].slot]
    return epoch_in(races, earlier) >= owner.proxy_epoch


@function
def _check_refill(races: Races, thread: Thread, history: History, offset: U64, mine: U64) -> None:
    for index in count(history.length):
        earlier = history.accesses[index]
        with when(~earlier.has(KIND_BITS) & _lacks_proxy_fence(races, thread, earlier)):
            is_released = covers(races, races.threads[thread.number].clock, earlier) & Exemption.PIPELINE_REFILL.applies
            with when(~is_released & is_ordered(races, thread, earlier)):
                _report(races, thread, mine, earlier, offset, Relation.REFILL)


@function
def _is_same_value_write(races: Races, thread: Thread, history: History, mine: U64) -> Bool:
    """Says whether a write is unordered with an earlier write, but stores what memory holds already.

    Refilling a tile too soon is a bug even if the data happens to repeat, so in shared memory an asynchronous write
    can only repeat another of the same instruction.
    """
    access, write = thread.launch.access, history.accesses[0]
    is_together = (
        write.has(AccessKind.ASYNC) & mine.has(AccessKind.ASYNC) & (write >> races.epoch_shift >= races.first_operation)
    )
    is_allowed = (
        (access.space == Space.GLOBAL) | ~(write | mine).has(AccessKind.ASYNC | AccessKind.COPYING) | is_together
    )
    with when(is_allowed & ~mine.has(AccessKind.COPYING) & is_unchanged(access)):
        for index in count(history.length):
            earlier = history.accesses[index]
            is_write = (index == 0) | (earlier & (AccessKind.SUBSUMES | AccessKind.STRONG) == AccessKind.SUBSUMES)
            with when(is_write), when(~is_ordered(races, thread, earlier)):
                ret(Bool(True))
    return Bool(False)


@inline
def _find_conflicts(races: Races, thread: Thread, history: History, offset: U64, mine: U64) -> None:
    """Reports the accesses that race with `mine`. It goes newest first, so it meets a subsuming access first."""
    subsumed = Variable(select(history.has_lost_subsuming != 0, U64(AccessKind.STRONG | AccessKind.WRITES), 0))
    for earlier in newest_first(races, history, mine):
        either, are_strong = earlier | mine, (earlier & mine).has(AccessKind.STRONG)
        is_block_scoped = either.has(AccessKind.BLOCK_SCOPED) & ~either.has(AccessKind.ASYNC)
        is_beyond_scope = is_block_scoped & (earlier ^ mine).has(races.block_bits)
        conflicts = either.has(AccessKind.WRITES) & (~are_strong | is_beyond_scope)
        with when(conflicts | earlier.has(AccessKind.SUBSUMES) & ~are_strong):
            # What can subsume it: a strong one for a strong access, and a same-value write for a write.
            wanted = select(earlier.has(AccessKind.STRONG), U64(AccessKind.STRONG), AccessKind.WRITES)
            can_be_subsumed = select(
                earlier.has(AccessKind.STRONG), ~are_strong, earlier.has(AccessKind.WRITES) & ~is_plain_write(mine)
            )
            is_subsumed = (
                can_be_subsumed & subsumed.value.has(wanted) & ~earlier.has(AccessKind.ASYNC | AccessKind.COPYING)
            )
            is_past = is_ordered(races, thread, earlier)
            with when(conflicts & ~is_past & ~is_subsumed, unlikely=True):
                relation = select(are_strong, U32(Relation.SCOPE), Relation.UNORDERED)
                _report(races, thread, mine, earlier, offset, relation)
            is_own_warp = earlier.has(AccessKind.WHOLE_WARP) & is_in_same_warp(
                races, earlier, stamp(races, thread, U32(0))
            )
            subsumed.value |= select(earlier.has(AccessKind.SUBSUMES) & (is_past | is_own_warp), wanted, 0)


@inline
def _remember(races: Races, thread: Thread, history: History, mine: U64) -> None:
    """Appends an access, and drops those that it makes needless."""
    launch, accesses, new = thread.launch, history.accesses, Variable(mine)
    length = Variable(U32(0))  # Of the history, which is compacted in place.
    alike = Variable(U32(0))  # How many accesses of the new one's kind have been kept.
    first, second = Variable(U64(0)), Variable(U32(0))  # The first of those, and the index of the latest.
    subsumes, updates = mine.has(AccessKind.SUBSUMES), AccessKind.STRONG | AccessKind.WRITES | AccessKind.SUBSUMES

    def keep(access: U64, is_alike: Bool) -> None:
        """Keeps two accesses of one kind, as the inline check does, and spills others while `spare_accesses` lasts."""
        with when(is_alike & (alike.value >= 2)):
            rival = accesses[second.value]
            kept = accesses[second.value] = further(races, first.value, rival, access)
            with when((races.spare_accesses != 0) & ~subsumes):
                spill(races, thread, history, select(kept == rival, access, rival))
        with otherwise():
            first.value = select(is_alike & (alike.value == 0), access, first.value)
            second.value = select(is_alike, length.value, second.value)
            alike.value += is_alike
            accesses[length.value] = access
            length.value += 1

    for index in count(history.length):
        earlier, end = accesses[index], new_label()
        is_alike, apart = Variable(~(earlier ^ mine).has(KIND_BITS & ~AccessKind.WHOLE_WARP)), earlier ^ mine
        jump_if(
            (mine & updates == updates) & (earlier & (AccessKind.STRONG | AccessKind.ASYNC) == AccessKind.STRONG), end
        )
        with when(is_alike.value & subsumes):
            is_as_good = (apart >> races.epoch_shift == 0) | launch.access.has(Mode.MBARRIER)
            with when(is_as_good & is_in_same_warp(races, earlier, mine)):
                new.value |= select(apart.has(LANE_BITS), U64(AccessKind.WHOLE_WARP), earlier & AccessKind.WHOLE_WARP)
                jump(end)
            # A subsuming access is worth its place as long as its block may be running.
            is_alike.value = apart.has(races.block_bits) & (launch.resident == 1)
        with when(is_alike.value & ~subsumes):
            # Several warps may share one operation, and one thread's operations end in order.
            jump_if(mine.has(AccessKind.ASYNC) & (~apart.has(THREAD_BITS) | (apart >> races.epoch_shift == 0)), end)
            jump_if(is_ordered(races, thread, earlier), end)
        keep(earlier, is_alike.value)
        place(end)
    keep(new.value, ~subsumes)
    with when(length.value > MOST_ACCESSES):
        history.has_lost_subsuming |= U32(accesses[1].has(AccessKind.SUBSUMES))
        memmove(accesses.address + 8, accesses.address + 16, 8 * (MOST_ACCESSES - 1))
        length.value = MOST_ACCESSES
    history.length = length.value


@rare
def _report(races: Races, thread: Thread, mine: U64, earlier: U64, offset: U64, relation: U32) -> None:
    """Nothing is reported after a fault."""
    launch, access = thread.launch, thread.launch.access
    pair = entry_for(launch.arena, races.found_pairs, *race_key(races, earlier, mine, relation))
    with when((pair.value == 0) & (launch.fault_count == 0)):
        pair.value = 1
        with when(races.found_pairs.length == 1):  # Python then says how much longer to look for others.
            launch.fuel = 0
        finding = LoggedRace(push(launch.arena, races.findings, LoggedRace.stride))
        finding.later, finding.earlier, finding.relation = mine, earlier, relation
        finding.address = access.address + (maximum(offset, access.offset) - access.offset)
        finding.barrier_pc = races.blocks[thread.block.slot].barrier_pc
