"""The variables of a block at one moment, copied out of a paused replay."""

import bisect
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nbgpu.compiler.cpp_types import KNOWN, CppType, FixedArray, Pointer, Scalar, Struct
from nbgpu.dtypes import Array
from nbgpu.measure.debugging.arrays import SHARED_OFFSETS, Arrays
from nbgpu.measure.debugging.instrumentation.readable import readable
from nbgpu.measure.debugging.instrumentation.stops import Stop
from nbgpu.measure.debugging.instrumentation.variables import VariableLocation
from nbgpu.measure.debugging.replay import TracedLaunch
from nbgpu.measure.debugging.values import Held, decode
from nbgpu.ptx.syntax import Instruction
from nbgpu.simulator import addresses
from nbgpu.simulator.analysis.routine import Routine
from nbgpu.simulator.engine.calls import Link
from nbgpu.simulator.engine.machine import Machine
from nbgpu.simulator.instructions.tensor.tcgen05.tensor_memory import TensorMemory
from nbgpu.simulator.memory.heap import bytes_at
from nbgpu.simulator.state.access import DEFINED

MOST_REFERRED_BYTES = 4 << 20  # Through one reference, for all threads together.
MOST_VARIABLE_BYTES = 1 << 20  # Of a module's variable.
POINTED = "[]"  # After the name of a pointer: the shared memory that it leads to.
TENSOR_MEMORY = "tensor_memory"  # The name that stands for it.
Planes = tuple[Array, Array]  # Bytes, and whether each is known.


class CallFrame(NamedTuple):
    stop: Stop
    variables: dict[str, Held]


@dataclass(eq=False)
class Moment:
    is_active: Array  # For each thread: whether it took the step.
    frames: list[CallFrame]  # The innermost call first.
    size_bytes: int
    _shared: Planes
    _module_variables: dict[str, Array]
    _arrays: Arrays
    tensor_memory: Held | None  # While the block holds some.

    @property
    def shared_names(self) -> list[str]:
        return list(dict.fromkeys([*(item.name for item in self._arrays.shared), *self._pointed]))

    @property
    def names(self) -> list[str]:
        in_frames = (name for frame in self.frames for name in frame.variables)
        others = [*self.shared_names, *self._module_variables, *[TENSOR_MEMORY] * bool(self.tensor_memory)]
        return list(dict.fromkeys([*in_frames, *others]))

    def find(self, name: str) -> Held | None:
        """A name that the innermost call lacks may be a shared array's, a caller's, or the module's."""
        if name.endswith(POINTED):
            return self._pointed.get(name)
        shared = self._arrays.shared_named(name, tuple(frame.stop.function.partition("<")[0] for frame in self.frames))
        for frame in self.frames[: 1 if shared else None]:
            if name in frame.variables:
                return frame.variables[name]
        if shared:
            return self._read_shared(self._arrays.type_of(shared), shared.offset)
        held = self._arrays.outside_functions(name, self._module_variables)
        return held or (self.tensor_memory if name == TENSOR_MEMORY else None)

    @functools.cached_property
    def _pointed(self) -> dict[str, Held]:
        """Kernels often cut up an array with pointers. A piece ends at its call's next pointer, or with the array."""
        found = {}
        for frame in reversed(self.frames):
            starts = {name: item for name, held in frame.variables.items() if (item := _shared_start(held))}
            for name, (target, start) in starts.items():
                ends = [item.offset + item.size_bytes for item in self._arrays.shared if item.offset <= start]
                later = [other for _, other in starts.values() if other >= start + target.size_bytes]
                if (count := (min([max(ends, default=0), *later]) - start) // target.size_bytes) > 0:
                    kind = target if count == 1 and isinstance(target, Struct) else FixedArray("", target, (count,))
                    found[name + POINTED] = self._read_shared(kind, start)
        return found

    def _read_shared(self, kind: CppType, start: int) -> Held:
        data, is_known = (plane[start : start + kind.size_bytes] for plane in self._shared)
        return Held(kind, data, is_known, start)


def capture(replay: TracedLaunch, machine: Machine, slot: int, stop: Stop | None, is_active: Array) -> Moment:
    """The active threads are in one call, at `stop`. With no stop, that call is a library's."""
    calls = list(_calls(replay, machine, slot * len(is_active) + int(np.argmax(is_active)), stop))
    memory = _BlockMemory(machine, slot, max((start + routine.frame_bytes for _, routine, start in calls), default=0))
    frames = []
    for own_stop, routine, start in calls:
        # Any thread has the kernel's own variables. Elsewhere in the stack, the others have those of other calls.
        threads = None if routine is machine.kernel.entry and not own_stop.caller else is_active
        found = {
            name: memory.variable(location, routine, start, threads) for name, location in own_stop.variables.items()
        }
        frames.append(CallFrame(own_stop, {name: held for name, held in found.items() if held}))
    found_in_module = {
        name: machine.heap.find(machine.variable_address(symbol)) for name, symbol in replay.arrays.variables.items()
    }
    contents = {
        name: item.buffer.data[item.span].copy()
        for name, item in found_in_module.items()
        if item and item.size_bytes <= MOST_VARIABLE_BYTES
    }
    size_bytes = memory.size_bytes + sum(map(len, contents.values()))
    cells = _tensor_memory(machine, slot)
    size_bytes += 2 * cells.data.nbytes if cells else 0
    return Moment(is_active, frames, size_bytes, memory.shared, contents, replay.arrays, cells)


def _tensor_memory(machine: Machine, slot: int) -> Held | None:
    """Its cells have no type. They mostly hold sums, which are mostly floats."""
    if TensorMemory not in machine.services:
        return None
    cells, is_known = machine.service(TensorMemory).contents(slot)
    kind = FixedArray("", KNOWN["float"], cells.shape)
    return Held(kind, cells.ravel().view(np.uint8), is_known.repeat(cells.itemsize)) if cells.size else None


def stop_at(replay: TracedLaunch, routine: Routine, offset: int) -> Stop | None:
    """Returns the line at an offset from a routine's first pc."""
    step = routine.steps[bisect.bisect_right(replay.kernel.offsets[routine], offset) - 1]
    instruction = step if isinstance(step, Instruction) else routine.loops[step].culprit
    return replay.traced.stop_at.get(instruction.line)


def _calls(
    replay: TracedLaunch, machine: Machine, thread: int, stop: Stop | None
) -> Iterator[tuple[Stop, Routine, int]]:
    """Gives each call that a thread is in, inlined or not, with the start of its frame."""
    routines = list(machine.kernel.routines.values())
    registers, number, start, depth = machine.workspace.threads[["registers", "routine", "frame", "depth"]].item(thread)
    while True:
        while stop:
            yield stop, routines[number], start
            stop = stop.caller
        if not depth:
            return
        link = Link.struct.from_address(registers)
        registers, number, start, depth = link.registers, link.routine, link.frame, depth - 1
        stop = stop_at(replay, routines[number], (link.position >> 1) - link.base)


class _BlockMemory:
    """Owns copies of a block's stacks and shared memory."""

    def __init__(self, machine: Machine, slot: int, stack_bytes: int) -> None:
        self._machine, launch = machine, machine.launch
        count = self._count = launch.threads_per_block
        stride = launch.stack_bytes
        data, validity = (
            bytes_at(plane + slot * count * stride, count * stride).reshape(count, stride)[:, :stack_bytes]
            for plane in (launch.stacks.data, launch.stacks.validity)
        )
        self._stacks = data.copy(), validity == DEFINED
        data, validity = (
            bytes_at(plane + slot * launch.shared_stride, launch.shared_end)
            for plane in (launch.shared.data, launch.shared.validity)
        )
        self.shared = data.copy(), validity == DEFINED
        self.size_bytes = 2 * (self._stacks[0].nbytes + data.nbytes)

    def variable(self, location: VariableLocation, routine: Routine, frame: int, threads: Array | None) -> Held | None:
        size_bytes, function, start = 8 if location.is_reference else location.type.size_bytes, routine.function, None
        offsets = function.offset_of
        if location.symbol in routine.spans:
            start = frame + routine.spans[location.symbol].start + location.number
            data, is_known = (plane[:, start : start + size_bytes] for plane in self._stacks)
        elif location.symbol in offsets:
            data, is_known = self._for_all(
                self._machine.arguments[offsets[location.symbol] + location.number :][:size_bytes]
            )
        elif not location.symbol:
            data, is_known = self._for_all((location.number % (1 << 8 * size_bytes)).to_bytes(size_bytes, "little"))
        else:
            return None
        if data.shape[1] != size_bytes or not size_bytes:
            return None
        is_known = is_known if threads is None else is_known & threads[:, None]
        if not location.is_reference:
            return Held(location.type, data, is_known, start)
        return self._referred(
            location, np.ascontiguousarray(data).view(np.int64)[:, 0], np.asarray(is_known.all(axis=1))
        )

    def _for_all(self, content: bytes) -> Planes:
        shape = self._count, len(content)
        return np.broadcast_to(np.frombuffer(content, np.uint8), shape), np.broadcast_to(True, shape)

    def _referred(self, location: VariableLocation, pointers: Array, is_bound: Array) -> Held | None:
        size_bytes, distinct = location.type.size_bytes, np.unique(pointers[is_bound]).tolist()
        if len(distinct) == 1 and addresses.is_local(distinct[0]):
            start = _stack_offset(distinct[0])
            data, is_known = (plane[:, start : start + size_bytes] for plane in self._stacks)
            return (
                Held(location.type, data, is_known & is_bound[:, None], start) if data.shape[1] == size_bytes else None
            )
        if len(distinct) == 1 and addresses.is_shared(distinct[0]) and not isinstance(location.type, Scalar | Pointer):
            planes = self._read(distinct[0], size_bytes, slice(None))
            return planes and Held(location.type, *planes, _shared_offset(distinct[0]))
        if self._count * size_bytes > MOST_REFERRED_BYTES:
            return None
        data, is_known = (np.zeros((self._count, size_bytes), dtype) for dtype in (np.uint8, bool))
        self.size_bytes += 2 * data.nbytes
        for address in distinct:
            own = is_bound & (pointers == address)
            if planes := self._read(address, size_bytes, own):
                data[own], is_known[own] = planes
        return Held(location.type, data, is_known)

    def _read(self, address: int, size_bytes: int, threads: Array | slice) -> Planes | None:
        """Returns None for an address that leads to nothing, or into another block."""
        machine, window, validity = self._machine, address >> addresses.WINDOW_BITS, None
        if addresses.is_local(address):
            start, (data, validity) = _stack_offset(address), (plane[threads] for plane in self._stacks)
        elif addresses.is_shared(address):
            start, (data, validity) = _shared_offset(address), self.shared
        elif addresses.FIRST_PARAMETER <= window < addresses.FIRST_GLOBAL:
            start, data = address - addresses.middle_of(window), np.frombuffer(machine.arguments, np.uint8)
        elif allocation := machine.heap.find(address):
            start, data = address - allocation.address, allocation.buffer.data[allocation.span]
            if (states := allocation.buffer.validity) is not None:
                data, start, validity = data[start:], 0, states[allocation.span][start:][:size_bytes] == DEFINED
        else:
            return None
        if start < 0 or (data := data[..., start : start + size_bytes]).shape[-1] != size_bytes:
            return None
        return data, np.ones(data.shape, bool) if validity is None else validity[..., start : start + size_bytes]


def _shared_start(held: Held) -> tuple[CppType, int] | None:
    """Returns the target and offset of a pointer into the block's shared memory, if the threads agree on it."""
    if not isinstance(held.type, Pointer) or not held.type.target or not held.type.target.size_bytes:
        return None
    match np.unique(decode(held).compressed()).tolist():
        case [address] if addresses.is_shared(address) and (start := _shared_offset(address)) >= 0:
            return readable(held.type.target), start
    return None


def _shared_offset(address: int) -> int:
    """Returns -1 for an address in another block."""
    address -= addresses.SHARED_BASE
    return address % SHARED_OFFSETS if address >> addresses.RANK_SHIFT in (0, addresses.OWN_FIELD) else -1


def _stack_offset(address: int) -> int:
    _, frame, frame_address = addresses.split_local(address)
    return frame + address - frame_address
