"""Distributed shared memory's lifetime: a block must be sure to be running whenever another touches its memory."""

from nbgpu import errors
from nbgpu.native import (
    U32,
    U64,
    Bool,
    Embedded,
    Field,
    Indirect,
    Record,
    Variable,
    count,
    function,
    maximum,
    ret,
    select,
    when,
)
from nbgpu.native.containers import allocate
from nbgpu.simulator.checks.races.checker import races_of
from nbgpu.simulator.checks.races.happens_before import covers
from nbgpu.simulator.checks.races.shadow import stamp
from nbgpu.simulator.engine.machine import Machine
from nbgpu.simulator.engine.plugin import Plugin
from nbgpu.simulator.reports import Party, SyncFault
from nbgpu.simulator.state.access import Mode, Space
from nbgpu.simulator.state.instrumentation import VectorRun
from nbgpu.simulator.state.records import Block, Launch, Thread

TOO_EARLY = ("may not have started", "Call `gpu::cluster::sync()` before the first access to another block.")
TOO_LATE = ("may have ended", "Call `gpu::cluster::sync()` after the last access to another block.")


class RemoteAccess(Record):
    """A thread's latest access to the shared memory of one other block."""

    stamp = Field(U64)  # The race checker's shadow word. Zero for none.
    pc = Field(U32)
    arrivals = Field(U32)  # How often the thread had arrived at the cluster's barrier.


class Violation(Record):
    """The first access that came before its owner's start, or after its end."""

    is_found = Field(U32)
    pc = Field(U32)
    block = Field(U64)
    thread = Field(U64)
    owner = Field(U64)


class Lifetimes(Record):
    """The check's native state."""

    rounds = Indirect(U32)  # How many phases of the cluster's barrier each block has passed.
    accesses = Indirect(RemoteAccess)  # For each thread and rank.
    early = Embedded(Violation)
    late = Embedded(Violation)
    has_ended_cluster = Field(U32)  # The report waits for the offending cluster to end, since a race would say more.


class ClusterLifetime(Plugin):
    """Owns each thread's latest remote accesses, and checks them when the cluster ends."""

    state_bytes = Lifetimes.stride

    def inspect(self, machine: Machine) -> None:
        if machine.launch.cluster_size == 1 or machine.launch.fault_count:
            return
        state = Lifetimes.struct.from_address(machine.state_of(self))
        for found, (doubt, cure) in ((state.early, TOO_EARLY), (state.late, TOO_LATE)):
            if found.is_found and state.has_ended_cluster:
                location, owner = machine.kernel.locate(found.pc), machine.block_index(found.owner)
                doing = f"{location.instruction.decoded.verb} the shared memory of block {owner} at"
                parties: list[Party] = [(machine.thread_name(found.block, found.thread), doing, location.site)]
                raise SyncFault(errors.BadSync, f"uses the shared memory of a block that {doubt}", parties, cure)

    def on_block_start(self, block: Block) -> None:
        launch, state = block.launch, _state(block.launch)
        with when(launch.cluster_size > 1):
            with when(state.rounds.address == 0):
                state.rounds = allocate(launch.arena, U64(launch.capacity) * 4)
            with when(state.rounds.address != 0):
                state.rounds[block.slot] = 0

    def on_access(self, thread: Thread) -> None:
        with when(_is_recorded(thread), unlikely=True):
            _record_access(thread)

    def on_vectors(self, run: VectorRun) -> U64:
        return select(_is_recorded(run.first_thread), run.start, run.stop)

    def on_cluster_departure(self, thread: Thread) -> None:
        rounds, slot = _state(thread.launch).rounds, thread.block.slot
        with when(rounds.address != 0):
            rounds[slot] = maximum(rounds[slot], thread.warp.cluster_arrivals[thread.lane])

    def on_cluster_end(self, first: Block) -> None:
        with when(_state(first.launch).accesses.address != 0):
            _check_cluster(first)


def _state(launch: Launch) -> Lifetimes:
    return Lifetimes(ClusterLifetime.state_of(launch))


def _is_recorded(thread: Thread) -> Bool:
    """An mbarrier or an asynchronous copy is itself what the owner waits for."""
    access = thread.launch.access
    is_remote = (access.space == Space.SHARED) & (access.owner != U64(thread.block))
    return is_remote & ~access.has(Mode.MBARRIER | Mode.ASYNC)


def _record_violation(found: Violation, thread: Thread, pc: U32, owner: Block) -> None:
    with when(found.is_found == 0):
        found.is_found, found.pc = 1, pc
        found.block, found.thread, found.owner = thread.block.number, thread.index, owner.number


@function
def _record_access(thread: Thread) -> None:
    launch, state, races = thread.launch, _state(thread.launch), races_of(thread.launch)
    access, owner = launch.access, Block(launch.access.owner)
    with when(state.accesses.address == 0):
        threads = U64(launch.capacity) * launch.threads_per_block
        state.accesses = allocate(launch.arena, threads * launch.cluster_size * RemoteAccess.stride)
    with when(launch.arena.is_exhausted != 0):
        ret()
    with when((races.threads[thread.number].clock == 0) & (state.rounds[thread.block.slot] == 0)):
        _record_violation(state.early, thread, access.pc, owner)
    with when(~(access.has(Mode.WRITES) & access.has(Mode.STRONG))):  # That may be the signal which the owner awaits.
        latest = state.accesses[thread.number * launch.cluster_size + owner.rank]
        latest.stamp, latest.pc = stamp(races, thread, access.pc), access.pc
        latest.arrivals = thread.warp.cluster_arrivals[thread.lane]


@function
def _check_cluster(first: Block) -> None:
    """The owner must have passed a later round of the barrier, or be ordered after the access, as by an mbarrier."""
    launch, state, races = first.launch, _state(first.launch), races_of(first.launch)
    for index in count(launch.cluster_size * launch.threads_per_block):
        thread = first.threads[index]
        for rank in count(launch.cluster_size):
            latest, owner = state.accesses[thread.number * launch.cluster_size + rank], first.cluster[rank]
            with when((latest.stamp != 0) & (state.rounds[owner.slot] <= latest.arrivals)):
                is_awaited, tried = Variable(Bool(False)), Variable(U32(0))
                for own in count(launch.threads_per_block):
                    clock = races.threads[owner.threads[own].number].clock
                    with when(~is_awaited.value & (clock != tried.value)):
                        is_awaited.value, tried.value = covers(races, clock, latest.stamp), clock
                with when(~is_awaited.value):
                    _record_violation(state.late, thread, latest.pc, owner)
            latest.stamp = 0
    is_here = (state.early.is_found != 0) & (state.early.block - first.number < launch.cluster_size)
    state.has_ended_cluster |= U32(is_here) | state.late.is_found
