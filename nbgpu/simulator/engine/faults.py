"""Turns the events that native code has logged into faults."""

import functools
from collections.abc import Callable
from typing import Any

from nbgpu import errors
from nbgpu.faults import BadAccess, BadCall, BadIndex, FailedAssert, Fault, ThreadFault
from nbgpu.ptx.indices import IndexCheck, verb_of
from nbgpu.ptx.program import argument_offsets
from nbgpu.simulator.engine.deadlock import SAME_BARRIER
from nbgpu.simulator.engine.group import Group
from nbgpu.simulator.engine.machine import Machine
from nbgpu.simulator.reports import LaneFault, Party, PlainFault, SyncFault
from nbgpu.simulator.state.events import EventKind
from nbgpu.simulator.state.records import State

HELPER_FAULT = 0xFF  # As the kind of the launch's lowest fault.
PLAIN: dict[int, Callable[..., ThreadFault]] = {
    EventKind.BAD_POINTER_CALL: functools.partial(BadCall, is_too_deep=False),
    EventKind.STACK_OVERFLOW: functools.partial(BadCall, is_too_deep=True),
    EventKind.TRAP: functools.partial(FailedAssert, condition=None),
    EventKind.BAD_JUMP: functools.partial(
        PlainFault,
        kind=errors.KernelFault,
        headline="jumps outside a table of branches",
        cure="Check the `switch` for a missing case.",
    ),
}


class ThreadFaults:
    """Owns a launch's first fault. A fault ends only its thread, and the lowest-numbered such thread is reported."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._of_helper: ThreadFault | None = None

    def end(self, group: Group, fault: LaneFault, team: int) -> None:
        """Ends the threads that a helper found at fault, each with its whole team of `team` threads."""
        machine, lowest = self._machine, self._machine.launch.fault
        failed = group.part(fault.mask)
        rank = machine.rank_of(failed.threads[0])
        if not lowest.kind or rank < (lowest.block, lowest.thread):
            lowest.kind, lowest.block, lowest.thread = HELPER_FAULT, *rank
            self._of_helper = fault.make(group.site, failed.name_of(0))
        machine.launch.fault_count += failed.count
        leaders = set(failed.leaders(team).tolist())
        is_ended = [leader in leaders for leader in group.leaders(team).tolist()]
        machine.move(group.threads[is_ended], State.HELPER, State.EXITED)

    def lowest(self, *, all_counted: bool) -> ThreadFault:
        event = self._machine.launch.fault
        fault = self._of_helper if self._of_helper and event.kind == HELPER_FAULT else self._native(event)
        fault.others, fault.all_counted = self._machine.launch.fault_count - 1, all_counted
        return fault

    def _native(self, event: Any) -> ThreadFault:
        machine, location = self._machine, self._machine.kernel.locate(event.pc)
        site, thread = location.site, machine.thread_name(event.block, event.thread)
        if event.kind in (EventKind.BAD_ACCESS, EventKind.BAD_SOURCE):
            verb = "reads" if event.kind == EventKind.BAD_SOURCE else location.instruction.decoded.verb
            return BadAccess(site, thread, verb=verb, place=machine.place(event.pc, verb, event.value))
        if event.kind == EventKind.BAD_INDEX:
            routine, check = location.routine, IndexCheck.of(location.instruction)
            return BadIndex(
                site,
                thread,
                verb=verb_of(location.instruction, routine.function.body, routine.provenance),
                address=event.value,
                roots=argument_offsets(machine.kernel.function, routine.provenance.of(check.pointer)),
                numbers=machine.launch.fault_details[: 2 * len(check.indices)],
            )
        if event.kind == EventKind.LEFT_OUT_OF_MASK:
            headline = f"uses the mask {event.value:#010x} in a lane that the mask leaves out"
            cure = "The mask must name exactly the lanes that make the call."
            return PlainFault(site, thread, kind=errors.BadSync, headline=headline, cure=cure)
        return PLAIN[event.kind](site, thread)


class BarrierMismatches:
    """Whole warps may meet at different `__syncthreads()`. That is a bug only if it leaves them out of step."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._by_block: dict[int, tuple[int, ...]] = {}

    @property
    def suspicion(self) -> Fault | None:
        """A mismatch that is reported in place of a race or an uninitialized value, which it would explain."""
        return self._fault(*self._by_block[min(self._by_block)]) if self._by_block else None

    def note(self, kind: int, pc: int, block: int, thread: int, value: int, detail: int) -> None:
        if kind == EventKind.WARP_AT_TWO_BARRIERS:
            raise self._fault(block, thread, pc, value, detail)
        if kind == EventKind.WARPS_AT_TWO_BARRIERS:
            self._by_block[block] = (block, thread, pc, value, detail)
        elif kind == EventKind.OUT_OF_STEP:
            raise self._fault(*self._by_block[block])

    def _fault(self, block: int, first: int, first_pc: int, second: int, second_pc: int) -> SyncFault:
        machine = self._machine
        sides = [(machine.kernel.locate(pc).site, index) for index, pc in ((first, first_pc), (second, second_pc))]
        in_order = sorted(sides, key=lambda side: side[0].trace[-1:])
        parties: list[Party] = [(machine.thread_name(block, index), "waits at", site) for site, index in in_order]
        return SyncFault(errors.BadSync, "has threads of one block at different barriers", parties, SAME_BARRIER)
