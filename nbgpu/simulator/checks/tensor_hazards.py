"""Races in tensor memory.

Every use is asynchronous, and has two tokens. The issuing threads acquire `STARTED` at once, and `ENDED` only by a
wait. A cell is 16 lanes of one column, and keeps its last use of each kind.
"""

from typing import NamedTuple

import numpy as np

from nbgpu import errors
from nbgpu.dtypes import Array
from nbgpu.faults import Site
from nbgpu.simulator.engine.machine import Machine
from nbgpu.simulator.instructions.async_copy.tracking import Tracker
from nbgpu.simulator.instructions.tensor.tcgen05.patches import COLUMNS, QUARTERS, Patch
from nbgpu.simulator.instructions.tensor.tcgen05.uses import AFTER_COMMIT, TensorObserver, TensorUse, Tokens, UseKind
from nbgpu.simulator.reports import Hazard, Party
from nbgpu.sizes import WARP_SIZE, ceil_div

HALF = WARP_SIZE // 2
LOAD, STORE, CORE_READ, CORE_WRITE, FREE = UseKind
STARTED, ENDED = range(2)
# For each kind of use: how far each kind of earlier use must have come. The tensor core works in order of issue.
NEEDS = {
    LOAD: {CORE_WRITE: ENDED, STORE: ENDED},
    STORE: {CORE_WRITE: ENDED, CORE_READ: ENDED, STORE: ENDED, LOAD: STARTED},
    CORE_READ: {CORE_WRITE: STARTED, STORE: ENDED},
    CORE_WRITE: {CORE_WRITE: STARTED, CORE_READ: STARTED, STORE: ENDED, LOAD: ENDED},
    FREE: {CORE_WRITE: ENDED, CORE_READ: ENDED, STORE: STARTED, LOAD: STARTED},
}
ONE_ISSUER = "One thread issues the work for the whole block or pair: pick it, as with `if (threadIdx.x == 0)`."
AFTER_WARP = "That warp must call `{}`, and then meet this thread at a barrier or an mbarrier."
CURES = {LOAD: AFTER_WARP.format("wait_load"), STORE: AFTER_WARP.format("wait_store")}


class PastUse(NamedTuple):
    """A use of tensor memory that later uses are checked against."""

    tokens: tuple[int, int]
    thread: int
    site: Site
    use: TensorUse


FREEING = TensorUse(FREE, "frees", "freed")


class TensorHazards(TensorObserver):
    """Owns the latest use of each kind, for each cell."""

    def __init__(self, machine: Machine) -> None:
        super().__init__(machine)
        blocks = machine.launch.capacity
        # For each kind: the number of an entry, counted from one.
        self._last = np.zeros((FREE, blocks * QUARTERS, COLUMNS, 2), np.int32)
        self._entries: list[PastUse] = []

    def on_use(self, patch: Patch, use: TensorUse, tokens: Tokens) -> None:
        issuers = patch.issuers
        if self.machine.is_waived(issuers.site):
            return
        self._check(patch, use)
        first, pairs = len(self._entries) + 1, zip(tokens[STARTED].tolist(), tokens[ENDED].tolist())
        self._entries += [
            PastUse(pair, thread, issuers.site, use) for pair, thread in zip(pairs, issuers.threads.tolist())
        ]
        self._last[use.kind][_index(patch)] = (first + patch.owners)[:, None, None]

    def on_free(self, patch: Patch) -> None:
        self._check(patch, FREEING)
        self._last[:, patch.quarters, patch.columns] = 0

    def _check(self, patch: Patch, use: TensorUse) -> None:
        threads = patch.issuers.threads[patch.owners]
        for kind, need in NEEDS[use.kind].items():
            last = self._last[kind][_index(patch)]
            if not (is_new := last != 0).any():
                continue
            is_new[:, 1:] &= last[:, 1:] != last[:, :-1]  # Neighbours are mostly alike.
            rows, columns, halves = np.nonzero(is_new)
            to_check: dict[tuple[int, int], tuple[int, PastUse]] = {}
            for place, (own, number) in enumerate(zip(threads[rows].tolist(), last[rows, columns, halves].tolist())):
                entry = self._entries[number - 1]
                if entry.thread != own or not (need == STARTED or kind == use.kind):
                    to_check.setdefault((own, entry.tokens[need]), (place, entry))
            if not to_check:
                continue
            later_threads, tokens = np.array(list(to_check)).T
            if not (is_known := self.machine.service(Tracker).has_acquired(later_threads, tokens)).all():
                place, entry = list(to_check.values())[np.argmin(is_known)]
                raise self._race(patch, use, rows[place], patch.columns.start + columns[place], entry)

    def _race(self, patch: Patch, use: TensorUse, row: int, column: int, entry: PastUse) -> Hazard:
        issuers = patch.issuers
        _, thread, site, earlier = entry
        parties: list[Party] = [
            (issuers.thread(patch.owners[row]), f"{use.doing} it", issuers.site),
            (self.machine.name_of(thread), f"{earlier.done} it, and that may still be going on", site),
        ]
        cure = CURES.get(earlier.kind, AFTER_COMMIT if NEEDS[use.kind][earlier.kind] == ENDED else ONE_ISSUER)
        return Hazard(errors.DataRace, f"has a race on column {column} of tensor memory", parties, cure)


def _index(patch: Patch) -> tuple[Array | slice, slice, slice]:
    return patch.cells[0], patch.columns, slice(patch.lanes.start // HALF, ceil_div(patch.lanes.stop, HALF))
