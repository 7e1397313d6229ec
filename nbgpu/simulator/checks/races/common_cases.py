"""The checks that are short enough to go inline: a cell with at most a write and two more accesses, and only barriers.

Of many reads or atomics, a cell keeps the first and the one furthest from it in the order of lane, warp and block.
A barrier that orders both orders them all. Each check may be run again on a cell that it has passed. The runtime
library tries these first too, so that a report reads the same whether or not the code is optimized.
"""

from collections.abc import Callable
from typing import NamedTuple

from nbgpu.native import U32, U64, Bool, Variable, function, load, minimum, otherwise, select, store, when
from nbgpu.native.containers import look_up
from nbgpu.native.control import jump, jump_if
from nbgpu.native.module import new_label, place
from nbgpu.simulator.checks.races.happens_before import (
    epoch_in,
    is_in_same_warp,
    is_known_ordered,
    is_ordered_by_barriers,
)
from nbgpu.simulator.checks.races.records import (
    CELL_FLAGS,
    HAS_HISTORY,
    HAS_OVERFLOW,
    IS_GENERAL,
    KIND_BITS,
    LANE_BITS,
    THREAD_BITS,
    AccessKind,
    Overflow,
    Races,
    Relation,
    pc_bits,
)
from nbgpu.simulator.vectorizer import hints

UPDATE = AccessKind.STRONG | AccessKind.WRITES
COPIED = AccessKind.ASYNC | AccessKind.WRITES
# A word of this kind is no access. It says that the overflow's two reads stand for all in its block and epoch.
# With no block or epoch, the two come from blocks that nothing can order, and stand for all there will be.
SETTLED = int(AccessKind.WHOLE_WARP) | HAS_OVERFLOW


def _distance(races: Races, first: U64, second: U64) -> U64:
    return (first ^ second) & (races.block_bits | THREAD_BITS)


def further(races: Races, first: U64, kept: U64, new: U64) -> U64:
    return select(_distance(races, first, new) > _distance(races, first, kept), new, kept)


def is_settled(word: U64) -> Bool:
    return word & (KIND_BITS | CELL_FLAGS) == SETTLED


def race_key(races: Races, earlier: U64, mine: U64, relation: U32) -> tuple[U64, U64]:
    """A race is logged once for each pair of instructions and each kind of case."""
    pcs, is_other_block = pc_bits(races.epoch_shift), (earlier ^ mine).has(races.block_bits)
    gap = U64(minimum(epoch_in(races, mine) - epoch_in(races, earlier), 2))  # For `counts_on_lockstep`.
    case = select(is_in_same_warp(races, earlier, mine), gap + 2, U64(is_other_block)) << 3 | relation
    return mine & pcs | case, earlier & pcs


@function
def is_logged(races: Races, earlier: U64, mine: U64) -> Bool:
    return look_up(races.found_pairs, *race_key(races, earlier, mine, U32(Relation.UNORDERED))) != 0


class ShadowCell(NamedTuple):
    """Emits the fast path for one cell. `mine` is the new access's shadow word. Other cases jump to `slow_path`."""

    races: Races
    address: U64
    overflow: Callable[[], Overflow]
    warp_span: U64 | None  # None if the kernel has no barrier of a warp's own.
    clock: Callable[[], U32] | None  # Gives the thread's. None if only barriers order anything.
    repeats_races: bool  # A race that has been logged, and tolerated, is worth a fast path.
    pc_bits: U64
    slow_path: str

    def write(self, mine: U64, is_unchanged: Callable[[], Bool], flags: U64 | int = 0) -> None:
        word, end = load(U64, self.address), new_label()
        # As in `x[i] += 1`: the same thread and epoch.
        is_own = ~(word ^ mine).has(~(self.pc_bits | AccessKind.WRITES))
        with when(~is_own), when((word != 0) & ~self._precedes_barrier(word)):
            self._end_vector_code(unless_has_warp_barriers=True)
            # As in `*found = true`: the cell may already have a same-value write that stands for this whole warp.
            with when(word.has(IS_GENERAL), unlikely=True):
                is_repeat = self.races.repeated_write == mine | (AccessKind.WRITES | LANE_BITS)
                self._require(is_repeat & (self.races.repeated_cell == self.address) & is_unchanged())
                jump(end)
            with when(~is_settled(word)):
                self._require_no_new_race(word, mine)
            with when(word.has(HAS_OVERFLOW)):
                self._end_vector_code()
                overflow = self.overflow()
                for earlier in (overflow.first, overflow.second):
                    self._require_no_new_race(earlier, mine)
        store(self.address, mine | AccessKind.WRITES | flags)
        place(end)

    def end_copy(self, mine: U64) -> None:
        self._require(
            load(U64, self.address) & (KIND_BITS | CELL_FLAGS) == AccessKind.WRITES | AccessKind.COPYING | IS_GENERAL
        )
        store(self.address, mine)

    def read(self, mine: U64, is_private: bool) -> None:
        """If the cell `is_private` to the block's threads, nothing can race with what came before their barrier."""
        races, word = self.races, load(U64, self.address)
        replace, end = new_label(), new_label()
        jump_if(word == (races.now | SETTLED if is_private else SETTLED), end)
        jump_if(self._precedes_barrier(word) if is_private else word == 0, replace)
        # The same thread and epoch.
        jump_if(~(word ^ mine).has(~(self.pc_bits | AccessKind.WRITES | HAS_OVERFLOW)), end)
        self._end_vector_code(unless_has_warp_barriers=True)
        is_copied = word & (KIND_BITS | HAS_HISTORY) == COPIED if self.clock else Bool(False)
        self._require(~word.has(IS_GENERAL) | is_copied)
        is_past = self._is_past(word, mine) & ~is_copied
        jump_if(is_past & ~word.has(HAS_OVERFLOW | AccessKind.WRITES), replace)
        self._end_vector_code()  # Which readers are kept depends on their order.
        self._require_known(~is_past & word.has(AccessKind.WRITES), word, mine)
        overflow, has_write = self.overflow(), word.has(AccessKind.WRITES)
        with when(word.has(HAS_OVERFLOW)):
            self._require(~is_copied | ~(overflow.first | overflow.second).has(KIND_BITS))
            overflow.first, overflow.second = self._keep_two(overflow.first, overflow.second, mine)
        with otherwise():
            overflow.first, overflow.second = select(has_write, mine, word), select(has_write, 0, mine)
        store(self.address, select(has_write, word, 0) | HAS_OVERFLOW)
        if is_private:
            are_enough = self._are_far_and_now(overflow.first, overflow.second)
            with when(are_enough & ~has_write & (races.spare_accesses == 0)):
                store(self.address, races.now | SETTLED)
        else:
            are_enough = (overflow.first ^ overflow.second).has(races.block_bits) & (overflow.second != 0)
            with when(are_enough & ~has_write & (races.is_hierarchical != 0)):
                store(self.address, U64(SETTLED))
        jump(end)
        place(replace)
        store(self.address, mine)
        place(end)

    def update(self, mine: U64, is_used: bool, is_private: Bool) -> None:
        """For a relaxed atomic, whose kind is in `mine`. Only a plain write may have come before the atomics."""
        word, end = load(U64, self.address), new_label()
        replaces = mine.has(AccessKind.WRITES) & Bool(is_used)  # A used atomic subsumes the atomics before it.
        is_scoped = mine.has(AccessKind.BLOCK_SCOPED)

        def is_alike(earlier: U64, ignored: int = 0) -> Bool:
            """Says whether it is an atomic of the same scope, and so cannot race with this one."""
            return ~(earlier ^ (mine | UPDATE) & ~int(AccessKind.SUBSUMES)).has(
                select(is_scoped, self.races.block_bits, 0) | KIND_BITS & ~int(ignored)
            )

        with when((word == 0) | replaces & (word & CELL_FLAGS == IS_GENERAL) & is_alike(word, AccessKind.SUBSUMES)):
            store(self.address, mine | IS_GENERAL)
            jump(end)
        overflow, has_write = self.overflow(), word & KIND_BITS == AccessKind.WRITES
        if not is_used:
            with when((word & CELL_FLAGS == IS_GENERAL | HAS_OVERFLOW) & mine.has(AccessKind.WRITES) & ~is_scoped):
                with when(has_write):
                    is_written_before = word - self.races.block_base < self.races.ordered_span
                    jump_if(is_written_before & self._stand_for_all(overflow.first, overflow.second, is_private), end)
                with otherwise():
                    jump_if((overflow.second == 0) & self._stand_for_all(word, overflow.first, is_private), end)
        held = Variable(U64(0)), Variable(U64(0))
        with when(word.has(HAS_OVERFLOW)):  # Scattered atomics would otherwise wait for a second cache miss.
            held[0].value, held[1].value = overflow.first, overflow.second
        more = [item.value for item in held]
        first, second = select(has_write, more[0], word & ~CELL_FLAGS), select(has_write, more[1], more[0])
        self._require(
            ~word.has(HAS_HISTORY) & ~is_settled(word) & select(has_write, self._is_past(word, mine), more[1] == 0)
        )
        if is_used:
            ignored = AccessKind.SUBSUMES | AccessKind.WRITES
            is_strong = [(item == 0) | is_alike(item, ignored) for item in (first, second)]
            # An atomic that only reads must leave the last writer, and other subsuming reads, in place.
            self._require(is_strong[0] & is_strong[1] & (replaces | (second == 0) & first.has(AccessKind.WRITES)))
            first, second = select(replaces, mine, first), select(replaces, 0, mine)
        else:
            are_alike = [(item == 0) | is_alike(item) for item in (first, second)]
            self._require(are_alike[0] & are_alike[1] & mine.has(AccessKind.WRITES))
            first, second = self._keep_two(first, second, mine)
        store(
            self.address,
            select(has_write, word, first) | IS_GENERAL | select(has_write | (second != 0), U64(HAS_OVERFLOW), 0),
        )
        overflow.first, overflow.second = select(has_write, first, second), select(has_write, second, 0)
        place(end)

    def _precedes_barrier(self, word: U64) -> Bool:
        """Says whether all that a cell holds is this block's, from before its last barrier.

        Only the overflow of a settled cell is known to be as old as its word.
        """
        is_whole = ~word.has(CELL_FLAGS) | is_settled(word) & (word != SETTLED)
        return is_whole & (word - self.races.block_base < self.races.ordered_span)

    def _end_vector_code(self, *, unless_has_warp_barriers: bool = False) -> None:
        """Vector code takes long to compile, so it has only the commonest cases."""
        if self.warp_span is None or not unless_has_warp_barriers:
            hints.scalar_only()

    def _stand_for_all(self, first: U64, second: U64, is_private: Bool) -> Bool:
        """Says whether these are two unused atomics so far apart that whatever races with a third races with one."""
        races = self.races
        is_far = select(is_private, self._are_far_and_now(first, second), (first ^ second).has(races.block_bits))
        return is_far & (first & KIND_BITS == UPDATE) & (second & KIND_BITS == UPDATE) & (races.spare_accesses == 0)

    def _are_far_and_now(self, first: U64, second: U64) -> Bool:
        """Says whether two accesses of this block's current epoch come from threads that only its barrier orders."""
        races = self.races
        are_now = (first ^ races.now | second ^ races.now) >> races.epoch_shift == 0
        return are_now & (_distance(races, first, second) > races.near)

    def _keep_two(self, first: U64, second: U64, mine: U64) -> tuple[U64, U64]:
        kept = Variable(first), Variable(mine)
        with when(self._is_past(first, mine)):
            kept[0].value, kept[1].value = mine, second
        with otherwise(), when(~self._is_past(second, mine)):
            self._require(self.races.spare_accesses == 0)
            kept[1].value = further(self.races, first, second, mine)
        return kept[0].value, kept[1].value

    def _is_past(self, earlier: U64, mine: U64) -> Bool:
        return is_ordered_by_barriers(self.races, earlier, mine, self.warp_span)

    def _require_no_new_race(self, earlier: U64, mine: U64) -> None:
        self._require_known(~self._is_past(earlier, mine), earlier, mine)

    def _require_known(self, may_race: Bool, earlier: U64, mine: U64) -> None:
        """Takes the slow path, unless that has found before that a clock orders the access, or has logged the race."""
        with when(may_race, unlikely=not (self.clock or self.repeats_races)):
            self._end_vector_code()
            with when(~is_known_ordered(self.races, self.clock(), earlier) if self.clock else Bool(True)):
                is_repeat = is_logged(self.races, earlier, mine) if self.repeats_races else Bool(False)
                self._require(is_repeat & ~earlier.has(AccessKind.ASYNC))

    def _require(self, condition: Bool) -> None:
        """Takes the slow path unless the condition holds."""
        jump_if(~condition, self.slow_path, unlikely=True)
