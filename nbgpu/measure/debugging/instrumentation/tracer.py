"""The plugin that follows one replay: a block's steps, the accesses to one element, or the first NaN."""

import enum
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbgpu.dtypes import Array
from nbgpu.native import (
    S64,
    U8,
    U32,
    U64,
    Bool,
    Embedded,
    Field,
    Function,
    Inline,
    Record,
    count,
    function,
    integer_type,
    rare,
    ret,
    select,
    when,
)
from nbgpu.native.c_library import memmove, memset
from nbgpu.native.containers import Vector, push
from nbgpu.native.control import jump_if
from nbgpu.native.functions import INLINE
from nbgpu.simulator.codegen.emitter import Emitter
from nbgpu.simulator.codegen.table import constant, emitted, native_type, raw
from nbgpu.simulator.engine.machine import Machine, items_of
from nbgpu.simulator.engine.plugin import Plugin
from nbgpu.simulator.libc.output import Silence
from nbgpu.simulator.state.access import WIDEST_BYTES, BoundedArray, Mode, Space
from nbgpu.simulator.state.instrumentation import InlineAccess
from nbgpu.simulator.state.records import Block, Launch, Thread
from nbgpu.sizes import WARP_SIZE

MOST_WARPS = 32
MOST_UNREAD = 4096  # Steps or accesses, before Python takes them.
NEVER = 1 << 62


class Special(enum.IntEnum):
    """Each has a bit for either half of a pair of numbers."""

    NAN = 0b0011
    INFINITY = 0b1100


class FloatFormat(NamedTuple):
    bits: int
    length: int  # 2 for a pair.
    infinity: int


FORMATS = {
    "f16": FloatFormat(16, 1, 0x7C00),
    "bf16": FloatFormat(16, 1, 0x7F80),
    "f32": FloatFormat(32, 1, 0xFF << 23),
    "f16x2": FloatFormat(32, 2, 0x7C00),
    "bf16x2": FloatFormat(32, 2, 0x7F80),
    "f32x2": FloatFormat(64, 2, 0xFF << 23),
    "f64": FloatFormat(64, 1, 0x7FF << 52),
}


class LineStep(Record):
    """Some of the block's threads have finished a line."""

    stop = Field(U32)
    depth = Field(U32)  # In calls that are not inlined.
    threads = Inline(U32, MOST_WARPS)


class TraceEvent(Record):
    """An access to the watched bytes, or the making of a NaN or an infinity."""

    block = Field(U64)
    step = Field(U64)  # How many steps the followed block had finished.
    issued = Field(U64)  # The same, or for a `cp.async` how many when it started.
    barriers = Field(U64)  # How many that block had passed.
    offset = Field(S64)  # From the first of the watched bytes.
    thread = Field(U32)
    pc = Field(U32)
    width = Field(U32)
    data = Inline(U8, WIDEST_BYTES)


class Tracing(Record):
    block = Field(U64)  # The number of the one that is followed.
    has_started = Field(U32)
    slot = Field(U32)
    steps = Embedded(Vector)
    first_step = Field(U64)  # The number of the first in `steps`.
    settled = Field(U64)  # How many of them no more threads can join.
    pause_step = Field(U64)
    barriers = Field(U64)
    events = Embedded(Vector)
    space = Field(U32)
    watches_reads = Field(U32)
    rank = Field(U32)
    start = Field(U64)  # Of the watched bytes: their address on the host, or at first an offset in the block's memory.
    size_bytes = Field(U64)
    block_bytes = Field(U64)  # What `size_bytes` becomes once the block has started.
    copy_issued = Field(U64)  # Of the latest `cp.async` to those bytes.
    wanted = Field(U32)  # A `Special`.
    in_factors = Field(U32)  # Those that have gone into a matrix product.


class Watch(NamedTuple):
    """Some bytes: at an address of the device's, or at an offset in the block's shared memory or stacks."""

    space: Space
    start: int
    size_bytes: int
    includes_reads: bool = False
    rank: int | None = None  # In the cluster, of the block whose shared memory it is, if that may be another.


class Observer:
    """What a replay is for. Any method may raise `Enough`."""

    watch: Watch | None = None
    special: Special | None = None
    follows_block = True  # Otherwise it has no steps, and the launch runs to its end.
    pause_step = NEVER  # `on_steps` comes as soon as this step is done, with the block as that has left it.

    def on_start(self) -> None:
        """The machine code is ready."""

    def on_steps(self, machine: Machine, slot: int, first: int, steps: Array) -> None:
        pass

    def on_events(self, machine: Machine, events: Array) -> None:
        pass

    def on_end(self, machine: Machine, slot: int) -> None:
        """The block has ended, or the launch has faulted."""


class Enough(Exception):
    pass


def _tracing(launch: Launch) -> Tracing:
    return Tracing(StepTracer.state_of(launch))


@function
def finish_line(thread: Thread, stop: U32) -> None:
    tracing, warp = _tracing(thread.launch), thread.index // WARP_SIZE
    with when(thread.block.number != tracing.block):
        ret()
    for index in count(tracing.steps.length, start=tracing.settled):
        step = LineStep(tracing.steps.data).after(index)
        with when((step.stop == stop) & (step.depth == thread.depth) & ~step.threads[warp].has(thread.bit)):
            step.threads[warp] |= thread.bit
            ret()
    step = LineStep(push(thread.launch.arena, tracing.steps, LineStep.stride))
    memset(step, 0, LineStep.stride)
    step.stop, step.depth, step.threads[warp] = stop, thread.depth, thread.bit


@function
def _log(thread: Thread, pc: U32) -> TraceEvent:
    tracing = _tracing(thread.launch)
    event = TraceEvent(push(thread.launch.arena, tracing.events, TraceEvent.stride))
    event.block, event.step = thread.block.number, tracing.first_step + tracing.settled
    event.thread, event.pc, event.issued, event.barriers = thread.index, pc, event.step, tracing.barriers
    return event


@rare
def log_special(thread: Thread, pc: U32, made: U32) -> None:
    tracing = _tracing(thread.launch)
    with when(made.has(tracing.wanted)):
        _log(thread, pc)
        tracing.wanted = 0


@function
def _log_if_watched(thread: Thread) -> None:
    access, tracing = thread.launch.access, _tracing(thread.launch)
    offset = S64(access.host_address() - tracing.start)
    with when((offset < S64(tracing.size_bytes)) & (offset + S64(access.type.stop) > 0)):
        with when(access.has(Mode.STARTS_COPY)):
            tracing.copy_issued = tracing.first_step + tracing.settled
            ret()
        event = _log(thread, access.pc)
        event.offset, event.width = offset, access.type.stop
        event.issued = select(access.has(Mode.ENDS_COPY), tracing.copy_issued, event.step)
        memmove(event.data.address, access.data.address, WIDEST_BYTES)


class StepTracer(Plugin):
    state_bytes = Tracing.stride
    exports = (finish_line, log_special)
    services = (Silence,)
    keeps_block_in_step = True

    def __init__(self, block: int, observer: Observer, is_endless: Callable[[int], bool]) -> None:
        """`block` is the number of one among those that run. `is_endless` takes the warp instructions so far."""
        self._block, self._observer, self._is_endless = block, observer, is_endless

    def on_block_start(self, block: Block) -> None:
        tracing, launch = _tracing(block.launch), block.launch
        with when(block.number == tracing.block):
            tracing.has_started, tracing.slot = 1, block.slot
            with when(tracing.block_bytes != 0):
                stacks = launch.stacks.data + block.threads[0].stack_offset
                tracing.start += select(tracing.space == Space.SHARED, block.cluster[tracing.rank].shared_data, stacks)
                tracing.size_bytes = tracing.block_bytes

    def on_block_step(self, block: Block) -> None:
        tracing = _tracing(block.launch)
        length = tracing.settled = tracing.steps.length
        is_due = (tracing.first_step + length > tracing.pause_step) | (length + tracing.events.length >= MOST_UNREAD)
        block.launch.is_paused = is_due | (block.number == tracing.block) & (block.live_warps == 0)

    def on_barrier(self, block: Block, number: U32, is_whole: Bool) -> None:
        tracing = _tracing(block.launch)
        tracing.barriers += U64(is_whole & (block.number == tracing.block))

    def on_inline_access(self, access: InlineAccess) -> None:
        if access.space is not Space.LOCAL or Mode.WRITES in access.type.mode:
            tracing = _tracing(access.step.thread.launch)
            is_local = tracing.space == Space.LOCAL
            jump_if(
                (tracing.size_bytes != 0) & (is_local if access.space is Space.LOCAL else ~is_local), access.slow_path
            )

    def on_translation(self, launch: Launch, tlb_index: U64, region: BoundedArray) -> None:
        with when(_tracing(launch).watches_reads != 0):
            launch.tlb[tlb_index].end_quiet_reads()

    def on_access(self, thread: Thread) -> None:
        is_start = thread.launch.access.has(Mode.STARTS_COPY)
        with when((_tracing(thread.launch).watches_reads != 0) | is_start, unlikely=True):
            _log_if_watched(thread)

    def on_write(self, thread: Thread) -> None:
        with when(_tracing(thread.launch).size_bytes != 0):
            _log_if_watched(thread)

    def start(self, machine: Machine) -> None:
        (observer := self._observer).on_start()
        tracing = self._state = Tracing.struct.from_address(machine.state_of(self))
        machine.launch.stack_limit = NEVER  # These frames are larger than the kernel's own.
        tracing.block = self._block if observer.follows_block else NEVER
        tracing.pause_step, tracing.wanted = observer.pause_step, observer.special or 0
        if watch := observer.watch:
            tracing.space, tracing.watches_reads = watch.space, watch.includes_reads
            tracing.rank = self._block % machine.launch.cluster_size if watch.rank is None else watch.rank
            if watch.space is not Space.GLOBAL:
                tracing.start, tracing.block_bytes = watch.start, watch.size_bytes
            elif allocation := machine.heap.find(watch.start):
                tracing.start = allocation.position + watch.start - allocation.address
                tracing.size_bytes = watch.size_bytes

    def inspect(self, machine: Machine) -> None:
        self._hand_over(machine)
        if self._state.has_started and not machine.workspace.blocks["live_warps"][self._state.slot]:
            self._observer.on_end(machine, self._state.slot)
            raise Enough
        # Replays pause in different places, but must all end in the same one.
        if not machine.launch.is_paused and self._is_endless(machine.launch.warp_steps):
            self.on_abort(machine)
            raise Enough

    def on_abort(self, machine: Machine) -> None:
        self._hand_over(machine)
        if self._state.has_started:
            self._observer.on_end(machine, self._state.slot)

    def _hand_over(self, machine: Machine) -> None:
        tracing, observer = self._state, self._observer
        if tracing.events.length:
            events, tracing.events.length = items_of(tracing.events, TraceEvent).copy(), 0
            observer.on_events(machine, events)
        if tracing.steps.length:
            first, steps = tracing.first_step, items_of(tracing.steps, LineStep).copy()
            tracing.first_step, tracing.steps.length, tracing.settled = first + len(steps), 0, 0
            observer.on_steps(machine, tracing.slot, first, steps)
            tracing.pause_step = observer.pause_step

    def on_sums(
        self, machine: Machine, pc: int, threads: Array, operands: Sequence[Array], sums: Array, kind: str
    ) -> None:
        tracing = self._state
        if not tracing.wanted or kind not in FORMATS:
            return
        is_special = np.isnan if tracing.wanted == Special.NAN else np.isinf
        is_made = is_special(np.ascontiguousarray(sums).view(f"f{FORMATS[kind].bits // 8}")).reshape(len(threads), -1)
        if is_made.any() and not any(is_special(operand).any() for operand in operands):
            event, (block, thread) = (
                np.zeros(1, TraceEvent.dtype),
                machine.rank_of(threads[np.argmax(is_made.any(axis=1))]),
            )
            step = tracing.first_step + tracing.settled
            event[["block", "step", "issued", "thread", "pc"]] = block, step, step, thread, pc
            tracing.wanted = 0
            self._observer.on_events(machine, event)


@emitted(r"trace\.finish")
def finish(emitter: Emitter) -> None:
    finish_line(emitter.thread, constant(emitter.operands[0]))


@emitted(r"trace\.converge")
def converge(emitter: Emitter) -> None:
    emitter.converge()


@emitted(r"trace\.float\.(\w+)\.(\w+)")
def check_result(emitter: Emitter, kind: str, source_kind: str) -> None:
    def check(thread: Thread, pc: U32, result: Any, *sources: Any) -> None:
        with when((found := _specials([result], kind)) != 0, unlikely=True):
            given = _specials(sources, source_kind)
            log_special(thread, pc, found & ~(given | given << 2))

    result, *sources = emitter.operands[1:]
    values = [raw(emitter.read(result, kind)), *(raw(emitter.read(item, source_kind)) for item in sources)]
    name = f"{emitter.instruction.opcode}/{len(values)}"
    Function(name, [Thread, U32, *map(type, values)], None, check, INLINE)(emitter.thread, emitter.pc, *values)


@emitted(r"trace\.(factors|sums)\.(\w+)")
def check_product(emitter: Emitter, part: str, kind: str) -> None:
    """Once a NaN has gone into any product, none is blamed for making one."""

    def check(thread: Thread, pc: U32, *values: Any) -> None:
        tracing = _tracing(thread.launch)
        with when((found := _specials(values, kind)) != 0, unlikely=True):
            if part == "sums":
                log_special(thread, pc, found & ~tracing.in_factors)
            for special in Special if part == "factors" else ():
                tracing.in_factors |= select(found.has(special), U32(special), 0)

    values = [raw(emitter.read(item, kind)) for item in emitter.operands[1:]]
    name = f"{emitter.instruction.opcode}/{len(values)}"
    Function(name, [Thread, U32, *map(type, values)], None, check)(emitter.thread, emitter.pc, *values)


def _specials(values: Sequence[Any], kind: str) -> U32:
    """Returns the bits of `Special` for what any of the values holds. A lone number counts as both halves."""
    _, length, infinity = FORMATS[kind]
    bits, flags = native_type(kind).bits // length, [U32(0)]
    for value in values:
        for half in range(length):
            magnitude = integer_type(bits)(value >> half * bits) & (1 << bits - 1) - 1
            own = 0b11 if length == 1 else 1 << half
            flags.append(select(magnitude > infinity, U32(own), select(magnitude == infinity, U32(own << 2), 0)))
    return functools.reduce(operator.or_, flags)
