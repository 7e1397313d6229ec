"""Lists the guards that a kernel needs, and finds those that a repeated launch can do without.

A guard is repeatable if neither its address nor whether it runs can depend on memory, a clock or an atomic. Once a
launch has passed it, so will every launch with the same shape, sizes, alignments and key arguments: those that
such an access depends on.
"""

import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from nbgpu.ptx import indices
from nbgpu.ptx.analysis.dominators import FlowGraph, aborts
from nbgpu.ptx.analysis.taint import UNKNOWN, Taints
from nbgpu.ptx.guards.accesses import MemoryOperand, memory_operands
from nbgpu.ptx.guards.bulk import Rule, bulk_steps
from nbgpu.ptx.guards.layout import GuardedArray, GuardSite
from nbgpu.ptx.guards.origins import Origins
from nbgpu.ptx.indices import IndexCheck, verb_of
from nbgpu.ptx.program import Function, Program, argument_offsets
from nbgpu.ptx.syntax import Instruction, SourceLine, Symbol, registers_in


class AccessGuard(NamedTuple):
    """The guard of one memory operand. If it `may_be_elsewhere`, the address is also looked up at run time."""

    memory: MemoryOperand
    arrays: list[GuardedArray]  # The candidates.
    may_be_elsewhere: bool
    site: GuardSite
    is_waived: bool = False  # A load that `// bounds: ok` allows outside its array. There it is skipped.


class IndexGuard(NamedTuple):
    """A tensor's indices, each of which must be inside its axis."""

    check: IndexCheck
    site: GuardSite


# By the index of their instruction. An `assert` or a trap has an empty list.
Guards = dict[int, list[AccessGuard | Rule | IndexGuard]]


class Repeats(NamedTuple):
    """What a launch needs once one like it has run clean."""

    remaining: Guards  # Those of the kernel's own guards that are not repeatable.
    key_arguments: list[range]  # The bytes of the arguments that the others depend on.


class GuardSurvey:
    """One kernel, the functions that it reaches, and their guards."""

    def __init__(
        self,
        program: Program,
        symbol: str,
        bounded: Sequence[int],
        waives: Callable[[GuardSite], bool] = lambda _: False,
    ) -> None:
        self._waives = waives
        self.program, self.kernel, self.bounded = program, program.functions[symbol], tuple(bounded)
        self.reachable = program.reachable(symbol)
        self.functions = [
            item for item in program.functions_reached(symbol) if item is self.kernel or not item.is_kernel
        ]
        self.is_recursive = program.is_recursive(symbol)
        text = "".join(function.text for function in self.functions)
        shares_memory = "barrier.cluster" in text and ("mapa." in text or "multicast" in text)
        self.must_finish = shares_memory or "tcgen05.alloc" in text  # See `Notes`.
        self.origins = Origins(program, self.kernel, self.functions, frozenset(bounded))
        self.flows = {function: FlowGraph(function.body) for function in self.functions}
        self._call_traces = {function: self._call_trace(function) for function in self.functions}
        self.guards = {function: dict(self._guards(function)) for function in self.functions}

    def site(self, function: Function, instruction: Instruction, kind: str) -> GuardSite:
        return GuardSite(instruction.trace + self._call_traces[function], instruction.line, kind)

    @functools.cached_property
    def repeats(self) -> Repeats:
        optimistic = self._repeats(assumes_whole_warps=True) if self._has_only_own_guards else None
        return optimistic if optimistic and not optimistic.remaining else self._repeats(assumes_whole_warps=False)

    @property
    def can_run_plain(self) -> bool:
        """Says whether a repeated launch needs no guard at all."""
        return self._has_only_own_guards and not self.repeats.remaining

    @property
    def _has_only_own_guards(self) -> bool:
        """Taint is not followed into calls, so a callee's guards always stay. So do those of the calls themselves."""
        in_callees = any(guards for function, guards in self.guards.items() if function is not self.kernel)
        return not (in_callees or self.is_recursive or self.origins.has_indirect_calls or "vprintf" in self.reachable)

    def _repeats(self, assumes_whole_warps: bool) -> Repeats:
        taints = Taints(self.kernel, self.flows[self.kernel], self.origins.bases, self._exiting(), assumes_whole_warps)
        remaining: Guards = {}
        key_arguments: set[range] = set()
        for index, guards in self.guards[self.kernel].items():
            accesses = [item for item in guards if isinstance(item, AccessGuard)]
            taint = taints.of(index, _deciding_registers(self.kernel.body.instructions[index], accesses))
            if UNKNOWN in taint or any(item.may_be_elsewhere or item.is_waived for item in accesses):
                remaining[index] = guards
            else:
                key_arguments.update(taint, *map(self._pointers_that_matter, accesses))
        if self.must_finish and not all(remaining.values()):  # A thread that runs on from a trap may go anywhere.
            remaining = self.guards[self.kernel]
        return Repeats(remaining, sorted(key_arguments, key=lambda span: (span.start, span.stop)))

    def _pointers_that_matter(self, access: AccessGuard) -> list[range]:
        """An access passes if it is in any of its candidates. With several, that depends on where they lie."""
        if len(access.arrays) == 1 and self.origins.bases.is_sure(access.memory.address):
            return []
        return [range(array.offset, array.offset + 8) for array in access.arrays if array.space == "argument"]

    def _exiting(self) -> Collection[str | None]:
        callees = [function for function in self.functions if function is not self.kernel]
        exits = {item.name for item in callees if any(each.family == "exit" for each in item.body.instructions)}
        return {None, *(item.name for item in callees if exits & self.program.reachable(item.name))} if exits else ()

    def _guards(self, function: Function) -> Iterator[tuple[int, list[AccessGuard | Rule | IndexGuard]]]:
        used = {name for instruction in function.body.instructions for name in instruction.reads}
        for index, instruction in enumerate(function.body.instructions):
            if instruction.opcode == indices.OPCODE:
                indexing = self._indexing(function, instruction)
                if not (indexing.site.kind == "reads" and self._waives(indexing.site)):
                    yield index, [indexing]
                continue
            steps = (
                *bulk_steps(function, instruction, self.origins, self.bounded),
                *memory_operands(instruction, used),
            )
            found = (item if isinstance(item, Rule) else self._access(function, instruction, item) for item in steps)
            guards: list[AccessGuard | Rule | IndexGuard] = [item for item in found if item]
            if guards or aborts(instruction):
                yield index, guards

    def _indexing(self, function: Function, instruction: Instruction) -> IndexGuard:
        check, provenance = IndexCheck.of(instruction), self.origins.provenance[function]
        site = self.site(function, instruction, verb_of(instruction, function.body, provenance))
        roots = argument_offsets(self.kernel, provenance.of(check.pointer))
        return IndexGuard(check, site._replace(rank=len(check.indices), roots=roots))

    def _access(self, function: Function, instruction: Instruction, memory: MemoryOperand) -> AccessGuard | None:
        """Returns nothing for an operand that needs no guard, or can have none."""
        if memory.space == "param" and (isinstance(memory.address.base, Symbol) or function is not self.kernel):
            return None
        arrays, may_be_elsewhere = self.origins.arrays(function, memory.address, memory.space)
        if function is not self.kernel and any(array.space == "param" for array in arrays):
            return None  # The assembler copies such a parameter to the stack, where we cannot name it.
        if memory.space == "param" and may_be_elsewhere:
            return None
        if (
            len(arrays) == 1
            and not (memory.pieces or memory.to_end)
            and self._is_surely_inside(function, memory, arrays[0])
        ):
            return None
        site = self.site(function, instruction, memory.verb)
        site = site._replace(width=memory.width, element_bytes=memory.element_bytes, ends_run=bool(memory.to_end))
        return AccessGuard(memory, arrays, may_be_elsewhere, site, instruction.family == "ld" and self._waives(site))

    def _is_surely_inside(self, function: Function, memory: MemoryOperand, array: GuardedArray) -> bool:
        base, offset, _ = self.origins.resolve(function, memory.address)
        variable = isinstance(base, Symbol) and self.origins.variables[function].get(base.name)
        if not variable or variable.alignment % memory.width or offset % memory.width:
            return False
        return 0 <= offset - array.offset <= array.size_bytes - memory.needed.stop

    def _call_trace(self, function: Function) -> tuple[SourceLine, ...]:
        """A function that is called from one place only can be blamed on that place."""
        trace: tuple[SourceLine, ...] = ()
        for _ in self.functions:
            callers = [item for item in self.origins.callers[function.name] if item[0] is not function]
            if len({call.trace for _, call in callers}) != 1:
                break
            function, trace = callers[0][0], trace + callers[0][1].trace
        return trace


def _deciding_registers(instruction: Instruction, accesses: list[AccessGuard]) -> list[str]:
    """Returns the registers that an instruction's guards test. The values that it stores are not among them."""
    if instruction.opcode == indices.OPCODE:
        return [name for operand in instruction.operands[1:] for name in registers_in(operand)]
    if instruction.family == "cp":
        return instruction.reads
    strides = [item.memory.pieces.stride for item in accesses if item.memory.pieces]
    operands = [*(item.memory.address for item in accesses), *strides]
    return [name for operand in operands for name in registers_in(operand)]
