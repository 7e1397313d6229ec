"""The plugin that finds a launch's access sets."""

import ctypes
import enum

import numpy as np

from nbgpu.native import (
    U8,
    U32,
    U64,
    Bool,
    Embedded,
    Field,
    Indirect,
    Record,
    Variable,
    function,
    select,
    when,
)
from nbgpu.native.c_library import memset
from nbgpu.native.containers import allocate, free_all
from nbgpu.native.control import jump_if
from nbgpu.simulator.engine.machine import Machine, items_of
from nbgpu.simulator.engine.plugin import Plugin
from nbgpu.simulator.memory.translation import tlb_index
from nbgpu.simulator.state.access import BoundedArray, Mode, Space
from nbgpu.simulator.state.instrumentation import InlineAccess, Step, VectorRun
from nbgpu.simulator.state.records import HASHED_TLB_ENTRIES, Block, Launch, Thread, Warp
from nbgpu.simulator.streams.access_set import AccessSet, ByteUse, in_allocation
from nbgpu.simulator.streams.facts import WAIT, LaunchFacts, Sites
from nbgpu.simulator.streams.planes import (
    EARLY,
    PAGE_SHIFT,
    ArrayPlanes,
    PlaneRuns,
    Planes,
    Run,
    array_for,
    list_runs,
    mark_bytes,
)
from nbgpu.simulator.streams.written import WriteShadow
from nbgpu.simulator.vectorizer import hints


class Waited(enum.IntEnum):
    """How far a dependent launch's block has come."""

    NONE = 0
    SOME = 1
    ALL = 2  # One thread has waited, and the block has passed a barrier since.


class RecorderState(Record):
    """The recorder's native state. An access is early if it comes before a dependent launch's wait."""

    is_on = Field(U32, is_constant=True)
    wants_all = Field(U32, is_constant=True)
    may_be_early = Field(U32)
    has_signals = Field(U32)  # Then one thread's wait counts for the whole launch.
    threads = Indirect(U8)  # Whether each has waited.
    blocks = Indirect(U8)
    planes = Embedded(Planes)


class ShadowKeeper(Plugin):
    """Records nothing, and leaves a kernel's code as it is. It comes last among the plugins, as it takes their arena.

    It has the runtime library's part of the `Recorder`, so that one library serves both.
    """

    state_bytes = RecorderState.stride
    exports = (free_all, list_runs)
    shadow: WriteShadow | None = None  # In place of the access sets.

    def __init__(self) -> None:
        self.access_sets: list[AccessSet] = []
        self.early_access_sets: list[AccessSet] = []

    def finish(self, machine: Machine) -> None:
        self.kernel, self.shadow = machine.kernel, WriteShadow(machine)

    def on_block_start(self, block: Block) -> None:
        launch, state = block.launch, _state(block.launch)
        with when((state.may_be_early != 0) & (state.threads.address == 0), unlikely=True):
            state.blocks = allocate(launch.arena, U64(launch.capacity))
            with when(state.blocks.address != 0):
                state.threads = allocate(launch.arena, U64(launch.capacity) * launch.threads_per_block)
            state.may_be_early = state.threads.address != 0
        with when(state.may_be_early != 0):
            state.blocks[block.slot] = Waited.NONE
            memset(state.threads.address + block.threads[0].number, 0, U64(launch.threads_per_block))

    def on_barrier(self, block: Block, number: U32, is_whole: Bool) -> None:
        state = _state(block.launch)
        with when(state.may_be_early != 0, unlikely=True), when(state.blocks[block.slot] != Waited.NONE):
            state.blocks[block.slot] = Waited.ALL

    def on_warp_barrier(self, warp: Warp) -> None:
        self.on_barrier(warp.block, U32(0), Bool(False))

    def on_translation(self, launch: Launch, tlb_index: U64, region: BoundedArray) -> None:
        state = _state(launch)
        with when(state.is_on != 0, unlikely=True):
            state.planes.tlb[tlb_index] = array_for(launch.arena, state.planes, region)
            with when(tlb_index < HASHED_TLB_ENTRIES):  # The library reads through these, with no `on_quiet_read`.
                launch.tlb[tlb_index].end_quiet_reads()

    def on_access(self, thread: Thread) -> None:
        with when(_state(thread.launch).is_on != 0, unlikely=True):
            _record(thread)

    def on_vectors(self, run: VectorRun) -> U64:
        return select((_state(run.launch).is_on != 0) & (run.launch.access.space != Space.SHARED), run.start, run.stop)


class Recorder(ShadowKeeper):
    """Records the accesses that come before a dependent launch's wait, or all accesses, or both."""

    shares_library_of = ShadowKeeper

    def __init__(self, *, wants_early: bool, wants_all: bool) -> None:
        super().__init__()
        self._wants_early, self._wants_all = wants_early, wants_all

    def start(self, machine: Machine) -> None:
        facts = machine.kernel.derived(LaunchFacts)
        self._wants_all |= facts.triggers  # Its reads, too, may overlap the next launch.
        state = self._state = RecorderState.struct.from_address(machine.state_of(self))
        if self._wants_early or self._wants_all:
            sites, planes = machine.kernel.derived(Sites), state.planes
            state.is_on, state.wants_all, state.may_be_early = True, self._wants_all, self._wants_early
            state.has_signals, planes.cell_shift = facts.has_signals, sites.cell_shift
            planes.sites, planes.pcs = sites.numbers.ctypes.data, sites.pcs.ctypes.data

    def finish(self, machine: Machine) -> None:
        self.kernel, planes, arena = machine.kernel, self._state.planes, machine.launch.arena
        machine.library[list_runs](ctypes.addressof(arena), ctypes.addressof(planes))
        if arena.is_exhausted:
            raise MemoryError
        if not self._wants_all:
            super().finish(machine)
        runs = items_of(planes.runs, Run).view(np.int64).reshape(-1, 3).T
        for address, kind, start, end in sorted(items_of(planes.groups, PlaneRuns).tolist()):
            if start < end and (allocation := machine.heap.find(address)):
                access_set = in_allocation(allocation, ByteUse(kind & ~EARLY), runs[:, start:end].copy())
                self.access_sets += [access_set] * self._wants_all
                self.early_access_sets += [access_set] * (kind >= EARLY)

    def before_instruction(self, step: Step, address: U64 | None) -> None:
        if step.instruction.opcode == WAIT:
            state, thread = _state(step.thread.launch), step.thread
            with when(state.may_be_early != 0):
                state.threads[thread.number] = 1
                state.blocks[thread.block.slot] |= Waited.SOME
                state.may_be_early = state.has_signals == 0

    def on_inline_access(self, access: InlineAccess) -> None:
        step, kind = access.step, access.type
        if access.tlb_index is None or not kind.used:
            return
        state, shift = _state(step.thread.launch), step.kernel.derived(Sites).cell_shift
        jump_if(_is_early(state, step.thread), access.slow_path, unlikely=True)
        with when(state.wants_all != 0):
            is_strong, has_block_scope = (Bool(mode in kind.mode) for mode in (Mode.STRONG, Mode.BLOCK_SCOPE))
            writes = access.writes if Mode.COMPARES in kind.mode else Bool(Mode.WRITES in kind.mode)
            use = _use(writes, is_strong, has_block_scope, Bool(False))
            plane = ArrayPlanes(state.planes.tlb[access.tlb_index]).planes[use]
            jump_if(plane.cells.address == 0, access.slow_path, unlikely=True)
            first, site = access.offset >> shift, state.planes.site_at(step.pc)
            for cell in (first + (byte >> shift) for byte in kind.span[:: 1 << shift]):
                with when(plane.cells[cell] < site):
                    jump_if(plane.pages[hints.uniform(cell, PAGE_SHIFT)] == 0, access.slow_path, unlikely=True)
                    plane.cells[cell] = site

    on_quiet_read = on_inline_access


def _state(launch: Launch) -> RecorderState:
    return RecorderState(ShadowKeeper.state_of(launch))


def _is_early(state: RecorderState, thread: Thread) -> Bool:
    is_early = Variable(state.may_be_early != 0)
    with when(is_early.value):
        is_early.value = (state.threads[thread.number] == 0) & (state.blocks[thread.block.slot] < Waited.ALL)
    return is_early.value


def _use(writes: Bool, is_strong: Bool, has_block_scope: Bool, is_early: Bool) -> U64:
    """Returns a plane's kind."""
    strong = select(is_strong & ~(has_block_scope & writes), U64(ByteUse.STRONG), 0)
    return select(writes, U64(ByteUse.WRITES), 0) | strong | select(is_early, U64(EARLY), 0)


@function
def _record(thread: Thread) -> None:
    launch, state = thread.launch, _state(thread.launch)
    access, is_early = launch.access, _is_early(state, thread)
    is_in_heap = (access.space == Space.GLOBAL) | (access.space == Space.CONST)
    with when(is_in_heap & (access.type.used != 0) & (is_early | (state.wants_all != 0))):
        kind = _use(access.has(Mode.WRITES), access.has(Mode.STRONG), access.has(Mode.BLOCK_SCOPE), is_early)
        array, start = ArrayPlanes(state.planes.tlb[tlb_index(access.address)]), access.address
        first, stop = start + access.type.first, start + access.type.stop
        mark_bytes(launch.arena, state.planes, array, kind, first, stop, access.pc)
