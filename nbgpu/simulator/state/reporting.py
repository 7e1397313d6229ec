"""Native code's ways of leaving a `LoggedEvent`."""

from typing import Any

from nbgpu.native import U32, U64, rare, ret, when
from nbgpu.native.containers import push
from nbgpu.simulator.state.events import EventKind, LoggedEvent
from nbgpu.simulator.state.records import Thread


def _fill(event: LoggedEvent, thread: Thread, *fields: Any) -> None:
    event.kind, event.pc, event.value, event.detail = fields
    event.block, event.thread = thread.block.number, thread.index


@rare
def log_event(thread: Thread, kind: U32, pc: U32, value: U64, detail: U64) -> None:
    launch = thread.launch
    _fill(LoggedEvent(push(launch.arena, launch.events, LoggedEvent.stride)), thread, kind, pc, value, detail)


@rare
def log_fault(thread: Thread, kind: U32, pc: U32, value: U64) -> None:
    """Counts a thread that is about to end. Only the lowest such thread's fault is kept."""
    launch, block = thread.launch, thread.block.number
    lowest = launch.fault
    is_lower = (block < lowest.block) | (block == lowest.block) & (lowest.thread > thread.index)
    with when((lowest.kind == 0) | is_lower):
        _fill(lowest, thread, kind, pc, value, 0)
    launch.fault_count += 1


@rare
def log_poison_use(thread: Thread, poison: U64, pc: U32, use: U32) -> None:
    """Logs only the first use, and none after a fault, since a faulted thread leaves values unwritten."""
    launch = thread.launch
    with when((launch.has_used_poison != 0) | (launch.fault_count != 0)):
        ret()
    launch.has_used_poison = 1
    log_event(thread, EventKind.POISON_USED, pc, poison, use)
