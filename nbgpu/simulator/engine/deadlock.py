"""Diagnoses deadlocks, and detects livelocks."""

import numpy as np

from nbgpu import errors
from nbgpu.dtypes import Array
from nbgpu.faults import Fault
from nbgpu.ptx.opcode import type_bytes
from nbgpu.simulator.engine import register_file
from nbgpu.simulator.engine.machine import Machine
from nbgpu.simulator.reports import Party, SyncFault
from nbgpu.simulator.state.records import ALL_LANES, State
from nbgpu.sizes import WARP_SIZE, WARPGROUP_SIZE, WARPGROUP_WARPS

MOST_PARTIES = 3
WARM_UP_ROUNDS = 4
NO_SIGNAL = "No running thread will change what it waits for."
NO_EXIT = "Nothing in the loop changes its condition. To wait for another thread, read with `volatile` or an atomic."
SAME_MASK = "Every lane that a mask names must make the same call with the same mask, unless it has exited."
SAME_BARRIER = "Every thread of a block must reach the same `__syncthreads()`: move it out of the branch or the loop."
TOO_FEW = "Fewer threads come to this barrier than its count asks for."
WHOLE_WARP = "It takes whole warps: let no lane skip it or return before it, and give blocks a multiple of 32 threads."
WHOLE_WARPGROUP = (
    "It takes a whole warpgroup, which is 128 threads that start at a multiple of 128: let none of them skip it."
)


class LivelockDetector:
    """Owns the hashes of the states that spinning threads have been in.

    The machine is deterministic: if memory does not change and the same few states keep recurring, they will for ever.
    """

    def __init__(self, machine: Machine, most_states: int) -> None:
        self._machine, self._most_states = machine, most_states
        self._states: set[int] = set()
        self._changes = machine.launch.changes
        self._rounds = self._repeated_rounds = 0

    @property
    def is_certain(self) -> bool:
        return self._repeated_rounds > 16 + 2 * len(self._states)

    def observe(self) -> bool:
        """Comes after each round. Returns False once the launch is plainly making progress."""
        machine, count = self._machine, len(self._states)
        self._rounds += 1
        if machine.launch.changes != self._changes:  # Warps that had not started may yet end.
            self._states, self._changes, self._repeated_rounds = set(), machine.launch.changes, 0
            return self._rounds <= WARM_UP_ROUNDS
        threads = machine.threads_in(State.SPINNING)
        positions = machine.lane_values("positions", threads)
        for position in np.unique(positions).tolist():
            location, own = machine.kernel.locate(position >> 1), threads[positions == position]
            routine, latch, values = location.routine, location.latch, []
            if latch and routine.loops[latch].reads_clock:
                return False
            for name in routine.loops[latch].inputs if latch else ():
                if routine.liveness.contains(routine.liveness.live_in[latch], name):  # type: ignore[index]
                    size = min(type_bytes(routine.types[name]) or 1, 8)
                    values.append(np.empty((len(own), size), np.uint8))
                    column = register_file.ColumnList([routine.slots.values[name]])
                    machine.call(register_file.gather, own, len(own), column.address, size, values[-1])
            self._states.add(hash((position, own.tobytes(), *(value.tobytes() for value in values))))
        self._repeated_rounds = self._repeated_rounds + 1 if len(self._states) == count else 0
        return len(self._states) <= self._most_states


def diagnose(machine: Machine, slot: int | None = None) -> Fault:
    """`slot` is that of a block whose threads all wait for each other, if one is known."""
    spinning = _in_launch_order(machine, machine.threads_in(State.SPINNING) if slot is None else np.zeros(0, np.int64))
    if slot is None:
        states = (State.COLLECTIVE, State.WARPGROUP, State.BARRIER, State.CLUSTER, State.PARKED)
        waiting = spinning
        if not len(waiting):
            waiting = _in_launch_order(machine, np.concatenate([machine.threads_in(state) for state in states]))
        slot = int(waiting[0]) // machine.launch.threads_per_block
    parties, cure = _waiting_parties(machine, slot)
    services = machine.running_services
    others = parties[:1] + [party for service in services for party in service.suspects()]
    if fault := _short_warpgroup(machine, slot, bool(len(spinning))):
        return fault
    for service in sorted(services, key=lambda service: not service.parks_threads):
        if fault := service.diagnose(slot, others):
            return fault
    if not len(spinning):
        headline = "has threads that wait for others that will never come"
        return SyncFault(errors.BadSync, headline, parties[:MOST_PARTIES], cure)
    positions = machine.lane_values("positions", spinning[:WARP_SIZE]).tolist()
    locations = [machine.kernel.locate(position >> 1) for position in positions]
    place = next((place for place, location in enumerate(locations) if location.latch), 0)
    location = locations[place]
    polls = location.latch and location.routine.loops[location.latch].polls
    looping = (machine.name_of(spinning[place]), "goes round and round at", location.site)
    return SyncFault(errors.Deadlock, "can never finish", [looping, *others], NO_SIGNAL if polls else NO_EXIT)


def _in_launch_order(machine: Machine, threads: Array) -> Array:
    block_numbers = machine.workspace.blocks["number"][threads // machine.launch.threads_per_block]
    return threads[np.lexsort((threads, block_numbers))]


def _in_block(machine: Machine, state: State, slot: int) -> tuple[Array, Array]:
    """Returns the first thread at each place, and its pc."""
    threads = machine.threads_in(state)
    threads = threads[threads // machine.launch.threads_per_block == slot]
    pcs, first = np.unique(machine.lane_values("positions", threads) >> 1, return_index=True)
    return threads[first], pcs


def _waiting_parties(machine: Machine, slot: int) -> tuple[list[Party], str]:
    """Returns where the threads of one block wait, and the cure. A warp's wait holds up the block's, so comes first."""
    found, cure = [], ""
    for state in (State.COLLECTIVE, State.WARPGROUP, State.BARRIER, State.CLUSTER):
        for thread, pc in zip(*(column.tolist() for column in _in_block(machine, state, slot))):
            doing = "waits at"
            if state is State.COLLECTIVE:
                mask = machine.lane_values("masks", np.array([thread])).item()
                resolver = machine.lane_values("resolvers", np.array([thread])).item()
                has_mask = resolver != State.HELPER
                doing = f"waits for the lanes in {mask:#010x} at" if has_mask else "waits for the rest of its warp at"
                cure = SAME_MASK if has_mask else cure or WHOLE_WARP
            party = machine.name_of(thread), doing, machine.kernel.locate(pc).site
            found.append(((state is not State.COLLECTIVE, thread), party))
    parties: list[Party] = [party for _, party in sorted(found, key=lambda item: item[0])]
    return parties, cure or (SAME_BARRIER if parties[1:] else TOO_FEW)


def _short_warpgroup(machine: Machine, slot: int, has_pollers: bool) -> Fault | None:
    """Diagnoses a `wgmma` that lacks threads. While some poll, the missing ones may yet come, unless they exited."""
    launch, waiting = machine.launch, machine.threads_in(State.WARPGROUP)
    alive = machine.workspace.warps["alive"][slot * launch.warps_per_block :][: launch.warps_per_block]
    for thread, pc in zip(*(column.tolist() for column in _in_block(machine, State.WARPGROUP, slot))):
        index = thread % launch.threads_per_block
        own = alive[index // WARPGROUP_SIZE * WARPGROUP_WARPS :][:WARPGROUP_WARPS]
        if not has_pollers or (own == ALL_LANES).sum() < WARPGROUP_WARPS:
            first = thread - index % WARPGROUP_SIZE
            stop = min(first + WARPGROUP_SIZE, thread - index + launch.threads_per_block)
            team = waiting[(waiting >= first) & (waiting < stop)]
            count = (machine.lane_values("positions", team) >> 1 == pc).sum()
            headline = f"runs `wgmma` in only {count} of a warpgroup's {WARPGROUP_SIZE} threads"
            party = (machine.name_of(thread), "waits for the rest at", machine.kernel.locate(pc).site)
            return SyncFault(errors.BadSync, headline, [party], WHOLE_WARPGROUP)
    return None
