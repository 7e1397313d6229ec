"""Finds what skipping passes of a loop would change, besides the kernel's results.

A sum that lacks some passes is wrong, and so is all that is computed from it, in registers or through memory. That does
no harm unless it decides a branch. In `while (error > limit) { for (...) error += ...; }` it decides when the kernel
ends, so the inner loop must run whole. The analysis is flow-insensitive, and takes arguments not to overlap.
"""

import collections
import enum
from collections.abc import Hashable, Iterable, Iterator

from nbgpu.measure.profiling.counted_loops import exits_of
from nbgpu.ptx.analysis.control_flow import BasicBlock
from nbgpu.ptx.opcode import Effect
from nbgpu.ptx.syntax import Address, Instruction, Symbol
from nbgpu.simulator.analysis.linking import LinkedKernel
from nbgpu.simulator.analysis.routine import Call, Routine

# A register or a parameter with its routine, an array, or one of the next two.
Node = Hashable
ANY_ARRAY, UNKNOWN_ARRAY = "any array", "an unknown array"
LIBRARY_PREFIX = "__internal_"  # Of the maths library's slow paths.


class Harm(enum.IntEnum):
    NONE = 0
    BRANCHES = 1  # Some branches may go another way, and inner loops may have other lengths.
    LENGTH = 2  # An outer or a later loop may have another length.


class Dependences:
    """Owns the graph of what flows into what, in a kernel and its functions."""

    def __init__(self, kernel: LinkedKernel) -> None:
        self._kernel = kernel
        self._dependents = collections.defaultdict[Node, list[Node]](list)
        for routine in kernel.routines.values():
            for instruction in routine.instructions:
                for sources, results in self._flows(routine, instruction):
                    for source in sources:
                        self._dependents[source] += results

    def callees(self, blocks: Iterable[BasicBlock]) -> set[Routine]:
        """Returns all the functions that may run during those blocks."""
        found, pending = set[Routine](), list(blocks)
        for block in pending:
            for call in (item for item in block.instructions if item.family == "call"):
                for callee in set(self._kernel.callees(call)) - found:
                    found.add(callee)
                    pending += callee.blocks
        return found

    def harm_of_skipping(self, routine: Routine, loop: list[BasicBlock], counters: Iterable[str]) -> Harm:
        """`counters` are the loop's induction variables, which stay right."""
        callees = self.callees(loop)
        if routine in callees:  # The loop would be entered again before it had ended.
            return Harm.LENGTH
        inside = [(routine, block) for block in loop] + [(own, block) for own in callees for block in own.blocks]
        written = {name for block in loop for item in block.instructions for name in item.writes}
        wrong: list[Node] = [(routine, name) for name in carried_by(routine, loop, written.difference(counters))]
        for own, block in inside:
            stores = (item for item in block.instructions if item.decoded.space != "param")
            wrong += (array for item in stores for array in _arrays(own, item, Effect.WRITES))
        reached, inner = self._reached(wrong), {block for _, block in inside}
        harms = (
            Harm.LENGTH if ended - inner and not own.function.name.startswith(LIBRARY_PREFIX) else Harm.BRANCHES
            for own in self._kernel.routines.values()
            for branch, ended in _branches(own)
            if any((own, name) in reached for name in branch.reads)
        )
        return max(harms, default=Harm.NONE)

    def _reached(self, nodes: list[Node]) -> set[Node]:
        reached = set(nodes)
        while nodes:
            nodes += (new := set(self._dependents[nodes.pop()]) - reached)
            reached |= new
        return reached

    def _flows(self, routine: Routine, instruction: Instruction) -> Iterator[tuple[list[Node], list[Node]]]:
        sources, results = ([(routine, name) for name in names] for names in (instruction.reads, instruction.writes))
        yield (
            [*sources, *_arrays(routine, instruction, Effect.READS)],
            [*results, *_arrays(routine, instruction, Effect.WRITES)],
        )
        for callee in self._kernel.callees(instruction) if instruction.family == "call" else ():
            call, function = Call.of(instruction), callee.function
            for given, own in zip(call.arguments, function.parameters):
                yield [(routine, getattr(given, "name", ""))], [(callee, own.name)]
            for given, own in zip(call.results, function.results):
                yield [(callee, own.name)], [(routine, getattr(given, "name", ""))]


def carried_by(routine: Routine, loop: list[BasicBlock], written: Iterable[str]) -> list[str]:
    """Returns those of the registers that a loop writes which one pass hands to the next."""
    return [name for name in written if routine.liveness.contains(routine.liveness.live_in[loop[0]], name)]


def only_reads(instructions: Iterable[Instruction]) -> bool:
    """Says whether some code could be all of a wait. An atomic may be an attempt at a lock."""
    return not any(item.family in ("st", "call", "bar", "barrier") for item in instructions)


def _arrays(routine: Routine, instruction: Instruction, effect: Effect) -> Iterator[Node]:
    """Yields what an instruction reads, or what it writes. An unknown array may be any other."""
    addresses = [
        item for item in instruction.operands if isinstance(item, Address) and instruction.decoded.does(effect)
    ]
    for address in addresses[:1] if effect is Effect.WRITES else addresses:
        base = routine.provenance.aliases.resolve(address).base
        if instruction.decoded.space == "param" and isinstance(base, Symbol):
            yield routine, base.name
            continue
        roots = routine.provenance.of(address)
        is_known = roots and all(root.symbol and (routine.function.is_kernel or not root.is_loaded) for root in roots)
        if effect is Effect.WRITES:
            yield from (ANY_ARRAY, *(roots if is_known else [UNKNOWN_ARRAY]))
        else:
            yield from (UNKNOWN_ARRAY, *roots) if is_known else [ANY_ARRAY]


def _branches(routine: Routine) -> Iterator[tuple[Instruction, set[BasicBlock]]]:
    """Yields each branch, with the latches of the loops that it may end. A loop that only waits is left out."""
    ended, waiting = collections.defaultdict[Instruction, set[BasicBlock]](set), set[BasicBlock]()
    for latch, facts in routine.loops.items():
        blocks = latch.loop or []
        instructions = (item for block in blocks for item in block.instructions)
        if facts.polls and only_reads(instructions):
            waiting.update(blocks)
        for branch in exits_of(blocks):
            ended[branch].add(latch)
    for block in routine.blocks:
        if len(block.successors) > 1 and block not in waiting:
            yield block.instructions[-1], ended[block.instructions[-1]]
