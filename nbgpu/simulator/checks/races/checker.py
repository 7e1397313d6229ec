"""The race checker, as a plugin."""

import struct

from nbgpu import errors
from nbgpu.faults import Site
from nbgpu.native import (
    U32,
    U64,
    Bool,
    Variable,
    count,
    function,
    minimum,
    otherwise,
    rare,
    ret,
    select,
    when,
)
from nbgpu.native.c_library import memmove, memset
from nbgpu.native.containers import allocate, allocate_sparse, entry_for
from nbgpu.simulator import limits
from nbgpu.simulator.analysis.linking import LinkedKernel
from nbgpu.simulator.analysis.routine import Routine
from nbgpu.simulator.checks.races import (
    barriers,
    granules,
    happens_before,
    loads,
    locks,
    operations,
    pages,
    releases,
    shadow,
    volatile,
)
from nbgpu.simulator.checks.races.common_cases import is_logged
from nbgpu.simulator.checks.races.facts import KernelFacts, Targets
from nbgpu.simulator.checks.races.findings import race_of
from nbgpu.simulator.checks.races.inline import check_inline
from nbgpu.simulator.checks.races.intervals import unraced_pcs, unraced_reads
from nbgpu.simulator.checks.races.operations import OperationTracker
from nbgpu.simulator.checks.races.records import (
    LANE_BITS,
    MOST_STRONG_PCS,
    MOST_WRITTEN_STORAGES,
    NOT_WRITTEN,
    PAGE_SHIFT,
    AccessKind,
    BlockOrder,
    LoggedRace,
    Overflow,
    Races,
    Shadow,
    ShadowPage,
    ThreadOrder,
    WarpOrder,
)
from nbgpu.simulator.checks.races.report import Race
from nbgpu.simulator.checks.tensor_hazards import TensorHazards
from nbgpu.simulator.checks.uninitialized import UninitializedUse
from nbgpu.simulator.engine.machine import Machine, items_of
from nbgpu.simulator.engine.plugin import Plugin
from nbgpu.simulator.exemptions import Exemption
from nbgpu.simulator.memory.translation import tlb_index
from nbgpu.simulator.state.access import Access, BoundedArray, Mode, Space, Storage, TlbEntry
from nbgpu.simulator.state.instrumentation import Fence, InlineAccess, Step, VectorRun
from nbgpu.simulator.state.records import TLB_ENTRIES, Block, Launch, Thread, Warp

FEWEST_EPOCH_BITS = 16
SPARE_ACCESSES, SPARE_IF_STRICT = 1 << 16, 1 << 24  # See `Races.spare_accesses`.
KINDS = {
    Mode.WRITES: AccessKind.WRITES,
    Mode.STRONG: AccessKind.STRONG,
    Mode.ASYNC: AccessKind.ASYNC,
    Mode.STARTS_COPY: AccessKind.COPYING,
}


class RaceChecker(Plugin):
    """Owns the shadow memory and the vector clocks of one launch."""

    state_bytes = Races.stride
    exports = (*operations.EXPORTS, happens_before.next_epoch, is_logged, pages.copy_pages)
    services = (OperationTracker, TensorHazards)
    finds_races = True
    _warning: Race | None = None

    def start(self, machine: Machine) -> None:
        facts = self._facts = machine.kernel.derived(KernelFacts)
        races = self._races = Races.struct.from_address(machine.state_of(self))
        races.epoch_shift = facts.epoch_shift
        block_bits = min(max(machine.launch.block_count.bit_length(), 1), 64 - FEWEST_EPOCH_BITS - races.epoch_shift)
        races.block_shift = min(64 - block_bits, races.epoch_shift + 31)
        races.block_bits = -1 << races.block_shift
        races.shared_cell_shift = facts.shared_cell_shift
        races.near = LANE_BITS if facts.has_warp_barriers or facts.has_volatile_data else 0
        races.spare_accesses = 0 if facts.is_hierarchical else SPARE_IF_STRICT if self.is_strict else SPARE_ACCESSES
        races.is_hierarchical, races.has_private_shared_memory = facts.is_hierarchical, facts.has_private_shared_memory
        races.has_narrow_acquires, races.has_granules = facts.has_narrow_acquires, facts.has_granules
        races.is_unraced = machine.kernel.derived(unraced_pcs).ctypes.data
        self._list_written_storages(machine)

    def _list_written_storages(self, machine: Machine) -> None:
        """Reads of what nothing can write need no shadow."""
        races = self._races
        written: dict[int, int] = {}  # The cell shift of each storage.
        races.other_cell_shift = NOT_WRITTEN
        for targets, shift in self._facts.stores.items():
            found = _storages(machine, targets)
            if not (found or targets.may_be_scratch) or len(written) + len(found) > MOST_WRITTEN_STORAGES:
                races.other_cell_shift = min(races.other_cell_shift, shift)
                continue
            for storage in found:
                written[storage] = min(written.get(storage, shift), shift)
        sizes = (Storage.struct.from_address(storage).size_bytes for storage in written)
        threads = machine.launch.block_count * machine.launch.threads_per_block
        limits.require_room_to_write(lambda: machine.names.kernel, sizes, threads)
        races.written_count = len(written)
        all_strong = self._all_strong(machine, set(written))
        for entry, (storage, shift) in zip(races.written, written.items()):
            entry.storage, entry.cell_shift, entry.is_all_strong = storage, shift, storage in all_strong

    def _all_strong(self, machine: Machine, storages: set[int]) -> set[int]:
        """Returns the storages that no plain access can reach, such as a histogram's bins."""
        if not self._facts.has_strong_accesses or machine.kernel.pc_count > MOST_STRONG_PCS:
            return set()
        for targets in self._facts.plain_accesses:
            found = _storages(machine, targets)
            if not targets.are_all_known or not (found or targets.may_be_scratch):
                return set()
            storages.difference_update(found)
        return storages

    def inspect(self, machine: Machine) -> None:
        if not self._races.findings.length:
            return
        findings = items_of(self._races.findings, LoggedRace).tolist()
        self._races.findings.length = 0
        for race in (race_of(machine, self._races, finding) for finding in findings):
            held, sites = machine.held_fault, race.sites
            if isinstance(held, Race):
                held.is_only_in_warps &= race.relation != "block"
                if race.underlies(held):
                    machine.held_fault, race.is_only_in_warps = race, held.is_only_in_warps
            elif not self.is_strict and any(machine.is_waived(site) or loads.is_group_scratch(site) for site in sites):
                machine.tolerated_sites.update(sites)
            elif (race.counts_on_lockstep or race.relation == "refill") and not self.is_strict:
                machine.tolerated_sites.update(sites * race.counts_on_lockstep)
                self._warning = self._warning or race
            elif not isinstance(held, UninitializedUse) or held.may_come_from(race.place, sites):
                machine.held_fault = race

    def finish(self, machine: Machine) -> None:
        """Warns once for each pair of lines; but on every launch when waivers are off, as in an exercise's check."""
        if self._warning and not (self._warning.sites in machine.kernel.derived(_shown) and machine.heeds_comments):
            report = machine.names.error(self._warning)
            errors.warn(errors.KernelWarning(str(report), getattr(report, "line", None)))
            machine.kernel.derived(_shown).add(self._warning.sites)

    def rewrite(self, routine: Routine) -> None:
        uses = loads.Uses(routine.blocks)
        volatile.mark_data(routine)
        locks.weaken_releases(routine, uses)
        if not self.is_strict:
            loads.mark_acquiring(routine.blocks)
        loads.mark_loads(routine.blocks, routine.provenance, uses, exempts_peeks=not self.is_strict)

    def before_instruction(self, step: Step, address: U64 | None) -> None:
        if step.instruction.decoded.name == "st" and volatile.is_data(step.instruction):
            with when(step.thread.is_leader):  # The lanes that run this store together share a new epoch.
                happens_before.next_epoch(races_of(step.thread.launch), step.thread.block)

    def has_cells_for(self, step: Step) -> bool:
        return step.instruction not in step.kernel.derived(unraced_reads)

    def on_inline_access(self, access: InlineAccess) -> None:
        if access.space is not Space.LOCAL:
            check_inline(races_of(access.step.thread.launch), access)

    def on_block_start(self, block: Block) -> None:
        launch, races = block.launch, races_of(block.launch)
        with when(races.blocks.address == 0):
            _allocate(launch, races)
            with when(launch.arena.is_exhausted != 0):
                ret()
        order = races.blocks[block.slot]
        with when(order.has_clocks != 0):
            memset(races.threads[block.threads[0].number], 0, U64(launch.threads_per_block) * ThreadOrder.stride)
        with when((launch.shared_end > launch.shared_start) & (order.epoch != 0)):  # A new slot's cells are zeros.
            for own in (races.shared, races.coarse):
                start = block.shared_offset + launch.shared_start >> own.cell_shift
                stop = block.shared_offset + launch.shared_stride >> own.cell_shift
                with when(own.cells.address != 0):
                    memset(own.cells.address + start * 8, 0, (stop - start) * 8)
        order.epoch = 1
        order.barrier_epoch = order.barrier_pc = order.proxy_epoch = order.has_clocks = 0
        for index in count(launch.warps_per_block):
            warp = races.warps[block.warps[index].number]
            warp.barrier_epoch = warp.has_lane_epochs = warp.ordered_span = 0

    def on_block_switch(self, block: Block) -> None:
        happens_before.switch_block(races_of(block.launch), block)

    def on_translation(self, launch: Launch, tlb_index: U64, region: BoundedArray) -> None:
        races = races_of(launch)
        memmove(races.tlb[tlb_index], _shadow_of(launch, region.storage, NOT_WRITTEN), Shadow.stride)
        own = races.tlb[tlb_index]
        own.offset, own.cell_shift = region.offset, select(own.pages.address != 0, own.cell_shift, NOT_WRITTEN)
        with when(own.pages.address != 0):
            launch.tlb[tlb_index].end_quiet_reads()

    def on_access(self, thread: Thread) -> None:
        access, races = thread.launch.access, races_of(thread.launch)
        with when((own := _shadow_to_check(races, thread)) != 0):
            mine = shadow.word_of(races, thread, _kind_of(access), access.operation)
            with when((races.has_granules != 0) & (access.space == Space.SHARED)):
                granules.check_access(races, thread, mine)
            with otherwise():
                shadow.check_access(races, thread, own, mine)
        with when((access.space <= Space.SHARED) & access.has(Mode.STRONG) & ~access.has(Mode.ASYNC)):
            with when(access.has(Mode.WRITES)):
                releases.on_strong_write(races, thread)
            with when(access.has(Mode.IS_USED) & (races.flags.length != 0)):
                releases.on_strong_read(races, thread)

    def on_vectors(self, run: VectorRun) -> U64:
        races, stop = races_of(run.launch), Variable(run.stop)
        with when((own := _shadow_to_check(races, run.first_thread)) != 0):
            stop.value = granules.check_vectors(races, own, run)
        return stop.value

    def on_fence(self, thread: Thread, fence: U32) -> None:
        races = races_of(thread.launch)
        with when(fence == Fence.ASYNC_PROXY):
            releases.proxy_fence(races, thread.block)
        with when(fence <= Fence.WIDE):
            releases.fence(races, thread, fence == Fence.WIDE)
        with when((fence == Fence.MBARRIER_INIT) | (fence == Fence.WIDE) & (thread.launch.cluster_size > 1)):
            releases.release_to_cluster(races, thread, 1)  # Even a relaxed arrival then completes this release.

    def on_warp_exchange(self, warp: Warp) -> None:
        barriers.exchange_in_warp(races_of(warp.block.launch), warp)

    def on_warp_barrier(self, warp: Warp) -> None:
        barriers.warp_barrier(races_of(warp.block.launch), warp)

    def on_barrier_arrival(self, warp: Warp, number: U32) -> None:
        barriers.barrier_arrival(races_of(warp.block.launch), warp, number)

    def on_barrier(self, block: Block, number: U32, is_whole: Bool) -> None:
        barriers.barrier(races_of(block.launch), block, number, is_whole)

    def on_cluster_arrival(self, thread: Thread) -> None:
        releases.release_to_cluster(races_of(thread.launch), thread, 0)

    def on_cluster_departure(self, thread: Thread) -> None:
        releases.acquire_from_cluster(races_of(thread.launch), thread)


class StrictRaceChecker(RaceChecker):
    """The same, with no exemptions."""

    is_strict = True


def _storages(machine: Machine, targets: Targets) -> list[int]:
    inside = (at for at in targets.argument_offsets if at + 8 <= len(machine.arguments))
    pointers = [struct.unpack_from("<Q", machine.arguments, at)[0] for at in inside]
    pointers += map(machine.variable_address, targets.variables)
    return list(filter(None, map(machine.heap.storage_at, pointers)))


def _shown(kernel: LinkedKernel) -> set[tuple[Site, Site]]:
    """The pairs of sites that this kernel has already warned of."""
    return set()


def races_of(launch: Launch) -> Races:
    return Races(RaceChecker.state_of(launch))


@rare
def _allocate(launch: Launch, races: Races) -> None:
    arena, blocks = launch.arena, U64(launch.capacity)
    races.clocks.arena, races.shared.cell_shift = arena, races.shared_cell_shift
    races.coarse.cell_shift = granules.GRANULE_SHIFT
    races.blocks = allocate(arena, blocks * BlockOrder.stride)
    races.warps = allocate(arena, blocks * launch.warps_per_block * WarpOrder.stride)
    races.threads = allocate_sparse(arena, blocks * launch.threads_per_block * ThreadOrder.stride)
    with when(launch.shared_end > launch.shared_start):
        for own, is_wanted in ((races.shared, Bool(True)), (races.coarse, races.has_granules != 0)):
            with when(is_wanted):
                cells = blocks * launch.shared_stride >> own.cell_shift
                own.cells, own.overflows = (allocate_sparse(arena, cells * size) for size in (8, Overflow.stride))


@function
def _shadow_of(launch: Launch, storage: Storage, write_shift: U64) -> Shadow:
    """Returns a storage's shadow, with cells if anything may write it. `write_shift` is that of the current write."""
    races, arena = races_of(launch), launch.arena
    entry = entry_for(arena, races.shadows, storage, 0)
    with when(entry.value == 0):
        entry.value = allocate(arena, Shadow.stride)
    with when(arena.is_exhausted != 0):
        ret(Shadow(memset(arena.discard.address, 0, Shadow.stride)))
    own, shift = Shadow(entry.value), Variable(minimum(races.other_cell_shift, write_shift))
    for index in count(races.written_count):
        with when(races.written[index].storage == U64(storage)):
            shift.value = minimum(shift.value, races.written[index].cell_shift)
            own.is_all_strong = races.written[index].is_all_strong
    with when((own.pages.address == 0) & (shift.value != NOT_WRITTEN) & (storage.space == Space.GLOBAL)):
        cells = (storage.size_bytes >> shift.value) + 1
        own.cell_shift, own.pages = shift.value, allocate(arena, ((cells >> PAGE_SHIFT) + 1) * ShadowPage.stride)
    return own


def _kind_of(access: Access) -> U64:
    kind = U64(0)
    for mode, own_kind in KINDS.items():
        kind |= select(access.has(mode), U64(own_kind), 0)
    subsumes = access.has(Mode.MBARRIER) | Exemption.COUNTER_RESET.applies
    is_scoped = access.has(Mode.BLOCK_SCOPE) & access.has(Mode.WRITES) & (access.space == Space.GLOBAL)
    kind |= select(access.has(Mode.STRONG) & access.has(Mode.IS_USED) & subsumes, U64(AccessKind.SUBSUMES), 0)
    return kind | select(access.has(Mode.STRONG) & is_scoped, U64(AccessKind.BLOCK_SCOPED), 0)


def _shadow_to_check(races: Races, thread: Thread) -> Shadow:
    """Returns the shadow of the launch's access, or null if that needs no check."""
    launch, found = thread.launch, Variable(Shadow(0))
    access, own = launch.access, Variable(races.shared)
    with when((access.space <= Space.SHARED) & ((races.is_unraced[access.pc] == 0) | (thread.block.passed_key == 0))):
        width_shift, writes = U64(access.type.width.trailing_zeros()), access.has(Mode.WRITES)
        with when(access.space == Space.GLOBAL):
            own.value = races.tlb[tlb_index(access.address)]
            # A write that the provenance analysis did not foresee finds no cells.
            with when((own.value.pages.address == 0) & writes, unlikely=True):
                own.value = _shadow_of(launch, access.storage, minimum(width_shift, 2))
                memset(launch.tlb.address, 0, TLB_ENTRIES * TlbEntry.stride)
        # A write that is narrower than a cell would seem to race with writes of the cell's other bytes.
        # A whole `__shared__` variable has its cell to itself: see `room_around`.
        is_variable = (access.space == Space.SHARED) & (access.region_end - access.region_start == access.type.width)
        is_too_narrow = writes & (width_shift < own.value.cell_shift) & ~is_variable
        has_cells = own.value.cells.address | own.value.pages.address != 0
        found.value = select(has_cells & ~is_too_narrow & (access.type.used != 0), own.value, 0)
    return found.value
