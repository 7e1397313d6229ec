"""The signals from asynchronous operations that are on their way to mbarriers.

An operation completes only when a thread blocks on its mbarrier, and only once all else is quiet. So a wait at the
wrong barrier, or for the wrong phase, leaves the operation in flight, and the race checker sees that.
"""

import collections
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nbgpu import errors
from nbgpu.dtypes import Array
from nbgpu.faults import Fault, Site
from nbgpu.simulator.engine.deadlock import MOST_PARTIES
from nbgpu.simulator.engine.group import Accesses
from nbgpu.simulator.engine.machine import Machine
from nbgpu.simulator.engine.plugin import Service
from nbgpu.simulator.instructions.async_copy.barrier_state import STATE, BarrierState, advance
from nbgpu.simulator.instructions.async_copy.stalls import EndlessWait, MbarrierDeadlock
from nbgpu.simulator.instructions.async_copy.tracking import Tracker
from nbgpu.simulator.reports import Party, SyncFault

MOST_POLLING_ROUNDS = 16  # After so many, signals are delivered even though other threads are still busy.
BYTES_CURE = (
    "Expect exactly the bytes of all the copies that signal this phase. A box counts in full, overhang and all."
)


class BarrierUse(NamedTuple):
    """One thread's instruction at an mbarrier, kept for a report."""

    pc: int
    rank: tuple[int, int]  # Its block's number and its index: the block may end before its signal comes.
    address: int  # Of the barrier.


@dataclass(eq=False, slots=True)
class BarrierSignal:
    """A `complete_tx` or an arrival that an asynchronous operation owes an mbarrier."""

    cell: int  # The barrier's place among the 8-byte cells of all shared memory.
    size_bytes: int  # Zero for an arrival.
    token: int
    sender: BarrierUse


def cells_of(accesses: Accesses) -> Array:
    return accesses.offsets // STATE.itemsize


class Phases(Service):
    """Owns the signals that have not been delivered. A barrier is known by its `cell`."""

    def __init__(self, machine: Machine) -> None:
        super().__init__(machine)
        self.cells, self._tracker = machine.workspace.shared.view(STATE), machine.service(Tracker)
        self._bytes: dict[int, list[BarrierSignal]] = {}  # By barrier.
        # By sender, whose arrivals keep their order.
        self._arrivals: dict[tuple[int, int], collections.deque[BarrierSignal]] = {}
        self._delivered: dict[int, list[BarrierSignal]] = {}  # Those of a phase that still lacks some bytes.
        self._announcers: dict[int, BarrierUse] = {}  # Who last arrived or expected bytes at each barrier.
        self._waiters: dict[int, BarrierUse] = {}  # Whose wait has failed at each barrier, in this round of polling.
        self._starved: dict[int, BarrierUse] = {}  # Who has waited at each barrier since anything last changed.
        self._changes = self._rounds = 0

    def send(self, barriers: Accesses, sizes: Array | None, tokens: Array) -> None:
        """Queues a signal for each thread's barrier: of so many bytes, or with no `sizes` of one arrival."""
        tokens = self._tracker.release(barriers.group.threads, tokens)
        columns = cells_of(barriers), np.zeros_like(tokens) if sizes is None else sizes, tokens
        senders = _uses(barriers, slice(None))
        for cell, size_bytes, token, sender in zip(*(item.tolist() for item in columns), senders):
            signal = BarrierSignal(cell, size_bytes, token, sender)
            if size_bytes:
                self._bytes.setdefault(cell, []).append(signal)
            elif sizes is None:
                self._arrivals.setdefault(sender.rank, collections.deque()).append(signal)
        self.machine.launch.changes += 1

    def note_waiters(self, barriers: Accesses, is_waiting: Array) -> None:
        self._waiters |= _first_uses(barriers, np.flatnonzero(is_waiting))

    def before_update(self, cells: Array) -> None:
        for cell in sorted((self._bytes.keys() | self._delivered.keys()) & set(cells.tolist())):
            if self._state(cell).pending == 0:  # The thread is here for the next phase.
                self._complete_bytes(cell)

    def after_update(self, barriers: Accesses, ended: Array, expects_bytes: bool) -> None:
        """`ended` has the barriers whose phase has just completed."""
        if expects_bytes:
            self._announcers |= _first_uses(barriers, np.arange(barriers.count))
        for cell in ended.tolist():
            self._tracker.signal(cell * STATE.itemsize, 0, ends_phase=True)
            if cell in self._bytes:
                self._announcers[cell] = _first_uses(barriers, np.arange(barriers.count))[cell]
                raise self._miscount(cell, 0, self._bytes[cell])

    def forget(self, cells: set[int]) -> None:
        """The barriers there are gone, or start afresh."""
        for table in (self._bytes, self._delivered, self._announcers, self._waiters, self._starved):
            for cell in cells & table.keys():
                del table[cell]
        for sender, signals in list(self._arrivals.items()):
            self._arrivals[sender] = collections.deque(item for item in signals if item.cell not in cells)
            if not self._arrivals[sender]:
                del self._arrivals[sender]

    def retire(self, slots: Array) -> None:
        known = {*self._bytes, *self._delivered, *self._announcers, *self._waiters, *self._starved}
        known.update(signal.cell for signals in self._arrivals.values() for signal in signals)
        ended = set(slots.tolist())
        self.forget({cell for cell in known if self._slot(cell) in ended})

    def on_polling_round(self) -> None:
        launch = self.machine.launch
        waiters, self._waiters, self._rounds = self._waiters, {}, self._rounds + 1
        if launch.changes == self._changes or self._rounds > MOST_POLLING_ROUNDS:
            self._rounds, self._starved = 0, self._starved | waiters
            senders: dict[int, dict[tuple[int, int], None]] = {}
            for sender, signals in self._arrivals.items():
                for signal in signals:
                    senders.setdefault(signal.cell, {})[sender] = None
            for cell, phase in [(cell, self._state(cell).phase) for cell in waiters]:
                for sender in senders.get(cell, ()):
                    self._complete_arrivals(cell, phase, self._arrivals[sender])
                if cell in self._bytes and self._state(cell).pending == 0:
                    self._complete_bytes(cell)
        if launch.changes != self._changes:
            self._starved = {}
        self._changes = launch.changes

    def diagnose(self, slot: int, others: list[Party]) -> Fault | None:
        """A barrier that has had all its arrivals, and lacks only bytes, comes first; then a phase that has begun."""
        for cell, waiter in sorted(self._starved.items()):
            if fault := self.explain_wait(cell):
                fault.parties.append(self._party(waiter, "waits for ever at"))
                return fault
        waits = []
        for cell, waiter in sorted(self._starved.items(), key=lambda item: item[1].rank):
            if self._slot(cell) == slot:
                pending, expected, _, phase = map(int, self._state(cell))
                thread, site = self.machine.thread_name(*waiter.rank), self.machine.kernel.locate(waiter.pc).site
                barrier = self.machine.place(waiter.pc, "reads", waiter.address)
                sent_bytes = _total(self._bytes.get(cell, []))
                waits.append(EndlessWait(thread, site, barrier, phase, expected - pending, expected, sent_bytes))
        return (
            MbarrierDeadlock(sorted(waits, key=lambda wait: not wait.has_begun)[:MOST_PARTIES], others)
            if waits
            else None
        )

    def explain_wait(self, cell: int) -> SyncFault | None:
        if (state := self._state(cell)).pending or cell not in self._announcers:
            return None
        signals = self._delivered.get(cell, [])
        return self._miscount(cell, int(state.bytes_due) + _total(signals), signals)

    def _slot(self, cell: int) -> int:
        return cell * STATE.itemsize // self.machine.launch.shared_stride

    def _state(self, cell: int) -> BarrierState:
        return BarrierState.of(self.cells.item(cell))

    def _apply(self, cell: int, arrivals: int, signals: list[BarrierSignal]) -> None:
        phase = self._state(cell).phase
        self.cells[cell] = advance(self.cells.item(cell), arrivals, 0, -_total(signals))
        self.machine.launch.changes += 1
        has_ended = bool(self._state(cell).phase != phase)
        for signal in signals:
            self._tracker.signal(cell * STATE.itemsize, signal.token, ends_phase=has_ended and signal is signals[-1])

    def _complete_arrivals(self, cell: int, phase: Array, signals: collections.deque[BarrierSignal]) -> None:
        while (
            self._state(cell).phase == phase
            and self._state(cell).pending
            and any(item.cell == cell for item in signals)
        ):
            signal = signals.popleft()
            self._apply(signal.cell, 1, [signal])

    def _complete_bytes(self, cell: int) -> None:
        signals, earlier = self._bytes.pop(cell, []), self._delivered.pop(cell, [])
        due = int(self._state(cell).bytes_due)
        if _total(signals) > due:
            raise self._miscount(cell, due + _total(earlier), earlier + signals)
        if _total(signals) < due:
            self._delivered[cell] = earlier + signals
        if signals:
            self._apply(cell, 0, signals)

    def _miscount(self, cell: int, expected: int, signals: list[BarrierSignal]) -> SyncFault:
        delivered, by_line = _total(signals), dict[Site, list[BarrierSignal]]()
        for signal in signals:
            by_line.setdefault(self.machine.kernel.locate(signal.sender.pc).site, []).append(signal)
        parties = [self._party(own[0].sender, f"copies {_total(own)} bytes at") for own in by_line.values()]
        if cell in self._announcers:
            doing = "expects bytes at" if expected else "ends the phase at"
            parties.insert(0, self._party(self._announcers[cell], doing))
        headline = f"tells an mbarrier to expect {expected} bytes, but its copies deliver {delivered}"
        return SyncFault(errors.BadSync if delivered > expected else errors.Deadlock, headline, parties, BYTES_CURE)

    def _party(self, use: BarrierUse, doing: str) -> Party:
        return self.machine.thread_name(*use.rank), doing, self.machine.kernel.locate(use.pc).site


def _total(signals: list[BarrierSignal]) -> int:
    return sum(signal.size_bytes for signal in signals)


def _uses(barriers: Accesses, chosen: Array | slice) -> list[BarrierUse]:
    group = barriers.group.part(chosen)
    ranks = zip(group.machine.workspace.blocks["number"][group.slots].tolist(), group.indices.tolist())
    return [BarrierUse(group.pc, rank, address) for rank, address in zip(ranks, barriers.addresses[chosen].tolist())]


def _first_uses(barriers: Accesses, places: Array) -> dict[int, BarrierUse]:
    """Returns the first of some threads at each barrier."""
    cells, first = np.unique(cells_of(barriers)[places], return_index=True)
    return dict(zip(cells.tolist(), _uses(barriers, places[first])))
