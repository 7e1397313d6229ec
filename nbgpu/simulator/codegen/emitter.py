"""What an instruction uses to emit itself: its operands, and the ways in which a thread stops."""

import contextlib
import enum
from typing import Any

from nbgpu.native import S32, S64, U32, U64, Bool, Value, Variable, integer_type, ret, when
from nbgpu.native.control import jump, jump_if
from nbgpu.native.module import new_label, place
from nbgpu.native.records import Exclusive
from nbgpu.ptx.analysis.control_flow import BasicBlock
from nbgpu.ptx.syntax import SINK, Address, Immediate, Instruction, Operand, Register, Symbol
from nbgpu.ptx.variables import immediate_bits
from nbgpu.simulator.addresses import SHARED_BASE
from nbgpu.simulator.analysis.linking import LinkedKernel
from nbgpu.simulator.analysis.routine import Routine
from nbgpu.simulator.codegen import poison as rules
from nbgpu.simulator.codegen import special
from nbgpu.simulator.codegen.registers import Registers
from nbgpu.simulator.codegen.symbols import address_form, address_of
from nbgpu.simulator.codegen.table import Team, Unknown, native_type
from nbgpu.simulator.state.events import EventKind
from nbgpu.simulator.state.instrumentation import Step, instrumentation
from nbgpu.simulator.state.poison import Use
from nbgpu.simulator.state.records import ALL_LANES, STEPS_SHIFT, State, Thread
from nbgpu.simulator.state.reporting import log_fault
from nbgpu.simulator.vectorizer import hints

POINT_SHIFT, POSITION_SHIFT = 8, 32
MOST_INLINED_OUTSIDE_LOOPS = 128  # An inline access takes LLVM some milliseconds.


class Tier(enum.IntEnum):
    """A build of a kernel. All have the same registers and resume points, so a launch can go from one to the next."""

    UNOPTIMIZED = 0
    OPTIMIZED = 1
    LONG_LOOPS = 2  # Vector code also resumes a loop that was preempted. That takes half as long again to build.


def _hot_blocks(routine: Routine) -> set[BasicBlock]:
    in_loops = {inner for block in routine.blocks for inner in block.loop or ()}
    others = (item for block in routine.blocks if block not in in_loops for item in block.instructions)
    is_small = sum(item.address is not None for item in others) <= MOST_INLINED_OUTSIDE_LOOPS
    return set(routine.blocks) if is_small or not in_loops else in_loops


class Emitter:
    """Owns the function of one routine while it is written. Operands must be read before any `when`."""

    def __init__(self, kernel: LinkedKernel, routine: Routine, thread: Thread, file: Exclusive, tier: Tier) -> None:
        self.kernel, self.routine, self.thread, self.tier = kernel, routine, thread, tier
        self.is_lockstep = any(plugin.needs_lockstep for plugin in instrumentation())
        self._freeing = next((plugin for plugin in instrumentation() if plugin.frees_threads), None)
        self.has_free_threads = not self.is_lockstep or self._freeing is not None
        self._hot_blocks = _hot_blocks(routine) if tier and self.has_free_threads else set()
        self.launch, self.warp, self.lane = thread.launch, thread.warp, thread.lane
        self.registers = Registers(routine, file)
        self.labels = {block: new_label() for block in routine.blocks}
        self.resume_points = [new_label()]
        self.hot_points = [0]  # Those from which vector code may be worth having.
        self.block: BasicBlock = routine.blocks[0]
        self.instruction: Instruction = routine.instructions[0]
        self.index = self.live_before = self.live_after = 0  # Of the step that is being emitted.
        self.uncounted_steps = 0
        self._is_entry = routine is kernel.entry
        self._base = None if self._is_entry else thread.base
        self.frame = U32(0) if self._is_entry else thread.frame
        self._steps, self._stop = Variable(U32(0)), Variable(U64)
        self._suspended, self._stopped, self._ended = new_label(), new_label(), new_label()

    @property
    def operands(self) -> tuple[Operand, ...]:
        return self.instruction.operands

    @property
    def inlines_accesses(self) -> bool:
        return self.block in self._hot_blocks

    @property
    def pc(self) -> U32:
        return self.pc_of(self.index)

    @property
    def step(self) -> Step:
        return Step(self.kernel, self.routine, self.instruction, self.thread, self.pc)

    def pc_of(self, index: int) -> U32:
        offset = self.kernel.offsets[self.routine][index]
        return U32(self.kernel.bases[self.routine] + offset) if self._base is None else self._base + offset

    def is_used(self, result: Operand) -> bool:
        return isinstance(result, Register) and self.routine.liveness.contains(self.live_after, result.name)

    def read(self, operand: Operand, kind: str) -> Any:
        wanted = native_type(kind)
        match operand:
            case Register():
                return self.registers.read(operand, kind)
            case Immediate():
                bits = immediate_bits(operand, kind)
                return Bool(bits != 0) if wanted is Bool else integer_type(wanted.bits)(bits).view(wanted)
            case Symbol(name) if name in special.CLOCKS:
                return wanted(special.CLOCKS[name](self.warp.clock + self.steps()))
            case Symbol(name) if name in special.REGISTERS:
                return wanted(special.REGISTERS[name](self.thread))
            case Symbol(name, offset):
                variable_at = self.launch.symbols.__getitem__
                found = address_of(self.kernel, self.routine, name, lambda: U64(self.frame), variable_at)
                return wanted(found + offset)
        raise Unknown

    def poison(self, operand: Operand, kind: str) -> U64 | None:
        """Returns an operand's poison, or None if that is known to be zero."""
        if not isinstance(operand, Register) or (poison := self.registers.poison(operand)) is None:
            return None
        bits = native_type(kind).bits
        return poison if bits == native_type(operand.type).bits else rules.within(poison, bits // 8)

    def write(self, operand: Operand, kind: str, value: Value, poison: U64 | None = None) -> None:
        if isinstance(operand, Register):
            self.registers.write(operand, kind, value, poison)
        elif operand != SINK:
            raise Unknown

    def demand(self, operand: Operand, kind: str, use: Use) -> Any:
        """Reads a value, and reports it if it is uninitialized."""
        if (poison := self.poison(operand, kind)) is not None and isinstance(operand, Register):
            rules.demand_defined(self.thread, poison, self.pc, use)
            if native_type(kind).bits == native_type(operand.type).bits:
                self.registers.trust(operand)
        return self.read(operand, kind)

    def address(self, operand: Address, space: str) -> U64:
        """Returns a generic address."""
        base, offset = operand.base or Immediate(0), operand.offset
        is_shared, is_narrow = address_form(self.kernel, base, space)
        if is_narrow:
            narrow = S32(self.demand(base, "u32", Use.GOES_INTO_AN_ADDRESS) + offset)
            if space == "local" and (array := self.routine.local_array(operand)):  # Triton cuts these to 32 bits.
                start: U64 = self.read(Symbol(array), "u64")
                return start + U64(S64(narrow - S32(start)))
            return U64(S64(narrow)) + SHARED_BASE * is_shared
        return self.demand(base, "u64", Use.GOES_INTO_AN_ADDRESS) + offset

    def steps(self) -> U32:
        """Returns how many instructions the thread has run since it resumed."""
        if self.uncounted_steps:
            self._steps.value += self.uncounted_steps
            self.uncounted_steps = 0
        return self._steps.value

    def settle(self, live: int) -> None:
        """Stores the `live` registers and the count of steps. It must come before any branch or suspension."""
        self.registers.flush(live)
        if self.uncounted_steps:
            self.steps()

    def converge(self, state: Any = State.READY, *, is_rare: bool = False) -> None:
        """Suspends the thread before the instruction, so that its warp reconverges there."""
        self._suspend(state, 0, self.live_before, is_hot=self.inlines_accesses and not is_rare)

    def unless_free(self, or_if: Bool | None = None) -> contextlib.AbstractContextManager[object]:
        """Encloses a `converge` that is only for lockstep. A plugin's free threads pass it by, unless `or_if` holds."""
        if not self._freeing:
            return contextlib.nullcontext()
        self.settle(self.live_before)
        is_bound = ~self._freeing.is_free(self.thread)
        return when(is_bound if or_if is None else is_bound | or_if, unlikely=True)

    def wait(self, state: State, live: int | None = None) -> None:
        """Suspends the thread in the midst of the instruction."""
        live = self.live_after & ~self.routine.liveness.set_of(self.instruction.writes) if live is None else live
        self._suspend(state, 1, live, is_hot=self.inlines_accesses)

    def join_collective(self, mask: U32, key: Any, resolver: Any, live: int | None = None) -> None:
        """Waits for the lanes in `mask` to arrive with the same key."""
        self.warp.masks[self.lane], self.warp.keys[self.lane], self.warp.resolvers[self.lane] = mask, key, resolver
        self.wait(State.COLLECTIVE, live)

    def call_helper(self, team: Team = Team.THREAD) -> None:
        live = self.live_before
        if team is Team.WARP:  # Only with the lanes that are at the very same place.
            self.join_collective(U32(ALL_LANES), self.pc | 1 << 31, State.HELPER, live)
        else:
            self.wait(State.HELPER if team is Team.THREAD else State.WARPGROUP, live)

    def new_resume_point(self) -> int:
        self.resume_points.append(new_label())
        return len(self.resume_points) - 1

    def stop(self, state: State) -> None:
        """Returns to the scheduler, and leaves the thread's position as it is."""
        self._stop.value = state
        jump(self._stopped)

    def end_unless(self, goes_on: Bool) -> None:
        jump_if(~goes_on, self._ended, unlikely=True)

    def fault_if(self, is_bad: Bool, kind: EventKind, value: Any = 0) -> None:
        with when(is_bad, unlikely=True):
            log_fault(self.thread, kind, self.pc, value)
            jump(self._ended)

    def finish(self) -> None:
        """Emits the ways out, which all the suspensions share."""
        place(self._suspended)
        hints.scalar_only()
        stop = self._stop.value
        self.warp.resume_points[self.lane] = U32(stop) >> POINT_SHIFT
        self.warp.positions[self.lane] = self.pc_of(0) * 2 + U32(stop >> POSITION_SHIFT)
        place(self._stopped)
        self._return(U32(self._stop.value) & (1 << POINT_SHIFT) - 1)
        place(self._ended)
        self._return(State.EXITED)

    def _return(self, state: Any) -> None:
        self.warp.outcomes[self.lane] = self._steps.value << STEPS_SHIFT | U32(state)
        ret()

    def _suspend(self, state: Any, has_begun: int, live: int, *, is_hot: bool) -> None:
        self.settle(live)
        point, position = self.new_resume_point(), 2 * self.kernel.offsets[self.routine][self.index] + has_begun
        if is_hot:  # Hot code has its own copy of what `finish` does, with constants.
            hints.keep(self.registers.words_of(live))
            self.hot_points.append(point)
            self.warp.resume_points[self.lane], self.warp.positions[self.lane] = point, self.pc_of(0) * 2 + position
            self._return(state)
            place(self.resume_points[point])
            return
        where = position << POSITION_SHIFT | point << POINT_SHIFT
        self._stop.value = where | state if isinstance(state, int) else U64(state) | where
        jump(self._suspended)
        place(self.resume_points[point])
