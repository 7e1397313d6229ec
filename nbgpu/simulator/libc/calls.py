"""Runs a call to one of the driver's functions."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from nbgpu import errors
from nbgpu.dtypes import Array
from nbgpu.faults import BadAccess, BadFormat, FailedAssert, ThreadFault
from nbgpu.printf import format_text
from nbgpu.ptx.syntax import Address, Operand, Symbol
from nbgpu.simulator import addresses
from nbgpu.simulator.analysis.routine import Call
from nbgpu.simulator.codegen.form import Form, Run
from nbgpu.simulator.codegen.table import Unknown
from nbgpu.simulator.engine.group import Accesses, Group, MemoryOperation
from nbgpu.simulator.libc.output import PrintfOutput
from nbgpu.simulator.memory.bulk import describe_address
from nbgpu.simulator.reports import LaneFault, PlainFault
from nbgpu.simulator.state.access import POISONED, Mode, Storage
from nbgpu.sizes import round_up

SMALLEST_BLOCK_BYTES = 16
LONGEST_STRING = 1 << 16


class HostPlace(NamedTuple):
    """Where the host keeps the byte at some address, and how many bytes of its array start there."""

    length: int = 0
    storage: Any = None  # A paged one has no bytes until it is first filled.
    offset: int = 0
    stride: int = 0  # For local memory: how much further on each next thread's is. The offset is thread 0's.


class CallingThread:
    """One thread that makes a call."""

    def __init__(self, group: Group, place: int, known: dict[int, HostPlace]) -> None:
        """The group's threads share `known`, since they mostly read the same addresses."""
        self.group, self.machine, self._place, self._known = group, group.machine, place, known
        self._number = group.threads.item(place)

    def fail(self, make: Callable[..., ThreadFault]) -> ThreadFault:
        """The calls made so far cannot be taken back, so the launch ends here."""
        return make(self.group.site, self.group.name_of(self._place))

    def read(self, address: int, size_bytes: int | None) -> bytes:
        """Reads a value, or with no size a string."""
        machine = self.machine
        room, storage, offset, stride = self._known.get(address) or self._find(address)
        if room:
            length, offset = min(size_bytes or LONGEST_STRING, room), offset + stride * self._number
            if storage.pages:
                machine.heap.fill_pages(np.arange(address, address + length))
            content = ctypes.string_at(storage.data + offset, length)
            if size_bytes is None and b"\0" in content:
                return content.partition(b"\0")[0]
            if length == size_bytes:
                # Only a value that was itself read from somewhere counts: a format that is too wide reads padding.
                if storage.validity and POISONED in ctypes.string_at(storage.validity + offset, length):
                    operation = MemoryOperation(None, Mode.READS, length, length)
                    own = self.group.part(np.array([self._place]))
                    Accesses(own, operation, np.array([address])).demand_written("is printed")
                return content
            address += length
        if size_bytes and (addresses.is_local(address) or address < 64):
            raise self.fail(BadFormat)
        raise self.fail(functools.partial(BadAccess, verb="reads", place=machine.place(self.group.pc, "", address)))

    def _find(self, address: int) -> HostPlace:
        launch, is_found = self.machine.launch, self.machine.call(describe_address, self._number, address)
        if not (is_found and launch.access.region_start <= address < launch.access.region_end):
            return HostPlace()
        storage, room = Storage.struct.from_address(launch.access.storage), launch.access.region_end - address
        stride = launch.stack_bytes if addresses.is_local(address) else 0
        found = HostPlace(room, storage, launch.access.offset - stride * self._number, stride)
        if not addresses.is_shared(address):
            self._known[address] = found
        return found


def print_formatted(caller: CallingThread, template: int, arguments: int) -> int:
    count = 0

    def take(size_bytes: int) -> bytes:
        nonlocal arguments, count
        start = round_up(arguments, size_bytes)
        arguments, count = start + size_bytes, count + 1
        return caller.read(start, size_bytes)

    output = caller.machine.service(PrintfOutput)
    if not template:
        return -1
    if output.is_full:
        output.drop(1)
        return 0
    text = format_text(caller.read(template, None), take, lambda at: caller.read(at, None) if at else b"(null)")
    if not caller.machine.poison_uses:
        output.write(text.decode(errors="replace"))
    return count


def fail_assert(caller: CallingThread, condition: int) -> int:
    text = caller.read(condition, None).decode(errors="replace")
    raise LaneFault(np.ones(caller.group.count, bool), functools.partial(FailedAssert, condition=text))


def allocate(caller: CallingThread, size_bytes: int) -> int:
    heap = caller.machine.heap
    if not 0 < size_bytes <= heap.malloc_limit - heap.malloc_bytes:
        return 0
    allocation = heap.allocate(size_bytes)
    heap.from_malloc[allocation.address] = allocation
    heap.malloc_bytes += max(size_bytes, SMALLEST_BLOCK_BYTES)
    caller.machine.point_at_heap()
    return allocation.address


def free(caller: CallingThread, address: int) -> int:
    heap = caller.machine.heap
    if allocation := heap.from_malloc.pop(address, None):
        heap.malloc_bytes -= max(allocation.size_bytes, SMALLEST_BLOCK_BYTES)
        heap.retire(allocation)
        caller.machine.point_at_heap()
    elif address:
        headline = "frees a pointer that malloc did not return, or frees one twice"
        raise caller.fail(
            functools.partial(PlainFault, kind=errors.OutOfBounds, headline=headline, cure="Free each block once.")
        )
    return 0


SYSTEM_CALLS: dict[str, tuple[Callable[..., int], int]] = {  # With how many arguments each uses.
    "vprintf": (print_formatted, 2),
    "__assertfail": (fail_assert, 1),
    "malloc": (allocate, 1),
    "free": (free, 1),
}


def system_call(form: Form) -> Run | None:
    """Returns the helper for a call of one of the driver's functions, or None for any other instruction."""
    if form.opcode.name != "call" or (call := Call.of(form.instruction)).name not in SYSTEM_CALLS:
        return None
    function, count = SYSTEM_CALLS[call.name]

    def locator(variable: Operand, mode: Mode) -> Callable[[Group], Accesses]:
        if not isinstance(variable, Symbol):
            raise Unknown("a call with its arguments in registers")
        width, read = len(form.routine.spans[variable.name]), form.address_reader(Address(variable), "param")
        operation = MemoryOperation(Address(variable), mode | Mode.UNOBSERVED, width, width)
        return lambda group: Accesses(group, operation, read(group))

    arguments = [locator(variable, Mode.READS) for variable in call.arguments[:count]]
    results = [locator(variable, Mode.WRITES) for variable in call.results]

    def run(group: Group) -> None:
        values = [_numbers(locate(group).read()[0]) for locate in arguments]
        outcomes, known = np.zeros(group.count, np.int64), dict[int, HostPlace]()
        for place in np.argsort(group.machine.workspace.blocks["number"][group.slots], kind="stable").tolist():
            outcomes[place] = function(CallingThread(group, place, known), *(column[place] for column in values))
        for accesses in (locate(group) for locate in results):
            accesses.write(outcomes.astype(f"i{accesses.operation.width}"))
        group.machine.launch.changes += 1  # A loop that prints is doing something.

    return run


def _numbers(rows: Array) -> list[int]:
    return rows.view(f"u{rows.shape[1]}")[:, 0].tolist()
