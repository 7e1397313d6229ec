"""All that a kernel can reach, numbered: its routines, instructions, variables and stacks."""

import bisect
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from nbgpu.faults import Site
from nbgpu.ptx.analysis.control_flow import BasicBlock
from nbgpu.ptx.analysis.loops import first_poll
from nbgpu.ptx.program import Program
from nbgpu.ptx.syntax import Instruction, SourceLine, Variable
from nbgpu.simulator.analysis.routine import Call, Rewrite, Routine
from nbgpu.simulator.analysis.shared import SharedLayout

Fact = TypeVar("Fact")
MOST_CALL_DEPTH = 512
MOST_RECURSIVE_STACK_BYTES = 64 << 10
LARGEST_INLINED = 1 << 16  # In pcs. The callers of a larger function share one range, or pcs would grow exponentially.


class Location(NamedTuple):
    """What a pc stands for."""

    routine: Routine
    step: int  # Its place among the routine's steps.
    instruction: Instruction  # For a latch, the one to blame if its loop never ends.
    site: Site

    @property
    def latch(self) -> BasicBlock | None:
        step = self.routine.steps[self.step]
        return step if isinstance(step, BasicBlock) else None


class LinkedKernel:
    """Owns the routines of one kernel. The kernel's own is the first."""

    def __init__(self, program: Program, symbol: str, rewrites: Sequence[Rewrite]) -> None:
        self.program, self.function = program, program.functions[symbol]
        self._reachable = functools.cache(program.reachable)
        self._derived: dict[object, Any] = {}
        self.names = self._reachable(symbol)
        called = [name for name, item in program.functions.items() if name in self.names and not item.is_kernel]
        names = [symbol, *called]
        functions = tuple(program.functions[name] for name in names)
        self.routines = {item.name: Routine(item, functions, rewrites, self._callee_polls) for item in functions}
        self.instructions = [item for routine in self.routines.values() for item in routine.instructions]
        self.opcode_names = {instruction.decoded.name for instruction in self.instructions}
        self.pointer_targets = [name for name in program.address_taken if name in self.routines]

        declared = [item for item in program.variables.values() if item.name in self.names]
        declared += [item for function in functions for item in function.body.variables.values()]
        self.variables: dict[str, Variable] = {
            item.name: item for item in declared if item.space in ("global", "const")
        }
        shared = [item for item in declared if item.space == "shared"]
        self.shared = SharedLayout(shared, list(functions), "%reserved_smem_offset_1" in self.names)
        spans = ((routine, name) for routine in self.routines.values() for name in routine.spans)
        self.local_numbers = {key: number for number, key in enumerate(spans)}

        # For each routine: the pc of each step, from the routine's base, and lastly how many it takes with its callees.
        self.offsets: dict[Routine, list[int]] = {}
        self._recursive = {
            name for name in names if any(name in self._reachable(item) for item in program.callees(name))
        }
        self._out_of_line = self._recursive | set(self.pointer_targets)
        self._number(symbol)
        for name in names[1:]:
            self._number(name)
        # The out-of-line ones come first, so that lanes inside them go before those that have returned.
        self.bases: dict[Routine, int] = {}
        self.pc_count = 0
        for routine in (self.routines[name] for name in (*names[1:], symbol) if name in self._out_of_line | {symbol}):
            self.bases[routine] = self.pc_count
            self.pc_count += self.offsets[routine][-1]
        self.locate: Callable[[int], Location] = functools.cache(self._locate)

    def derived(self, make: Callable[["LinkedKernel"], Fact]) -> Fact:
        """Returns `make(self)`, which is computed only once: another module's analysis of this kernel."""
        if make not in self._derived:
            self._derived[make] = make(self)
        return self._derived[make]

    @property
    def entry(self) -> Routine:
        return self.routines[self.function.name]

    @functools.cached_property
    def spaces_in_lockstep(self) -> tuple[str, ...]:
        """Old code reaches one shared array through both plain and volatile pointers. Either may be generic."""
        spaces = ("shared", "") if self.shared.addresses else ()
        has_volatile = any(
            item.decoded.order == "volatile" and item.decoded.space in spaces for item in self.instructions
        )
        return spaces if has_volatile else ()

    def callees(self, call: Instruction) -> list[Routine]:
        name = Call.of(call).name
        return [self.routines[item] for item in ([name] if name else self.pointer_targets) if item in self.routines]

    def recursion_bytes(self, routine: Routine) -> int:
        """Returns the least that a call takes of a GPU's stack, if it is recursive: its arrays and a return address."""
        arrays = (item.size_bytes for item in routine.function.body.variables.values() if item.space == "local")
        return sum(arrays) + 8 if routine.function.name in self._recursive else 0

    @functools.cached_property
    def stack_sizes(self) -> tuple[int, int]:
        """The words of its callees' registers, and the bytes of local memory, that a thread can need."""
        words: Callable[[Routine], int] = lambda routine: 0 if routine is self.entry else routine.slots.size  # noqa: E731
        frame_bytes: Callable[[Routine], int] = operator.attrgetter("frame_bytes")
        recursive = [self.routines[name] for name in self._recursive]
        if not recursive:
            return self._deepest(words), self._deepest(frame_bytes)
        more_words, more_bytes = (MOST_CALL_DEPTH * max(map(size, recursive)) for size in (words, frame_bytes))
        return (
            sum(map(words, self.routines.values())) + more_words,
            sum(map(frame_bytes, self.routines.values())) + min(more_bytes, MOST_RECURSIVE_STACK_BYTES),
        )

    def _deepest(self, size: Callable[[Routine], int]) -> int:
        @functools.cache
        def below(routine: Routine) -> int:
            calls = (item for item in routine.instructions if item.decoded.name == "call")
            return size(routine) + max((below(callee) for call in calls for callee in self.callees(call)), default=0)

        return below(self.entry)

    def _inlined(self, step: Instruction | BasicBlock) -> Routine | None:
        if not isinstance(step, Instruction) or step.decoded.name != "call":
            return None
        name = Call.of(step).name
        if name not in self.routines or name in self._out_of_line:
            return None
        self._number(name)
        return None if name in self._out_of_line else self.routines[name]

    def _number(self, name: str) -> None:
        if (routine := self.routines[name]) in self.offsets:
            return
        offsets = [0]
        for step in routine.steps:
            callee = self._inlined(step)
            offsets.append(offsets[-1] + 1 + (self.offsets[callee][-1] if callee else 0))
        self.offsets[routine] = offsets
        if offsets[-1] > LARGEST_INLINED:
            self._out_of_line.add(name)

    def _locate(self, pc: int) -> Location:
        routine = max((item for item, base in self.bases.items() if base <= pc), key=self.bases.__getitem__)
        offset, callers = pc - self.bases[routine], self._first_callers(routine)
        while True:
            index = bisect.bisect_right(self.offsets[routine], offset) - 1
            step = routine.steps[index]
            instruction = routine.loops[step].culprit if isinstance(step, BasicBlock) else step
            offset -= self.offsets[routine][index] + 1
            if offset < 0:
                return Location(routine, index, instruction, Site(instruction.trace + callers, instruction.line))
            routine, callers = self.callees(instruction)[0], instruction.trace + callers

    def _first_callers(self, routine: Routine) -> tuple[SourceLine, ...]:
        """Returns the shortest chain of calls that leads to an out-of-line routine."""
        traces: dict[Routine, tuple[SourceLine, ...]] = {self.entry: ()}
        queue = [self.entry]
        for caller in queue:
            if caller is routine:
                return traces[caller]
            for call in (item for item in caller.instructions if item.decoded.name == "call"):
                new = [callee for callee in self.callees(call) if callee not in traces]
                traces |= dict.fromkeys(new, call.trace + traces[caller])
                queue += new
        return ()

    def _callee_polls(self, call: Instruction) -> bool:
        name, functions = Call.of(call).name, self.program.functions
        callees = self._reachable(name) if name else self.names
        bodies = (functions[item].body for item in callees if item in functions and not functions[item].is_kernel)
        return any(first_poll(body.instructions, lambda _: False) for body in bodies)
