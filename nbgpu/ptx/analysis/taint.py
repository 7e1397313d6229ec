"""Works out what each value in a kernel depends on, and what decides whether each instruction runs.

Taint flows from an instruction's sources to its results, and from a branch to everything written under it. Its origins
are the bytes of the arguments, and `UNKNOWN`: memory, clocks, atomics, calls, and all else that may differ between two
launches with the same shape and arguments. A pointer taints only what would differ if its array were moved.
"""

import collections
from collections.abc import Collection, Iterable

from nbgpu.ptx.analysis.bases import Bases
from nbgpu.ptx.analysis.dominators import FlowGraph, callee_of
from nbgpu.ptx.analysis.provenance import propagate
from nbgpu.ptx.program import Function
from nbgpu.ptx.syntax import Address, Instruction, Operand, Symbol, Vector

UNKNOWN = range(0)
Taint = frozenset[range]
Node = str | int  # A register's name, or a block's number.

HIDDEN_SOURCES = ("addc", "subc", "madc", "stacksave")
# Their results repeat only as long as no lane can end early, as it may at a guard.
WARP_EXCHANGES = frozenset({"shfl", "vote", "redux", "match", "elect"})
FIXED_REGISTERS = (
    *("%tid", "%ntid", "%ctaid", "%nctaid", "%laneid", "%lanemask_", "%cluster", "%nclusterid"),
    *("%is_explicit_cluster", "%dynamic_smem_size"),
)


class Taints:
    """The `Taint` of each register and each basic block of one kernel."""

    def __init__(
        self,
        kernel: Function,
        flow: FlowGraph,
        bases: Bases,
        exiting: Collection[str | None],
        assumes_whole_warps: bool,
    ) -> None:
        """`exiting` names the callees that may end their thread; None stands for any call through a pointer."""
        self._instructions, self._flow = kernel.body.instructions, flow
        self._taints: dict[Node, Taint] = collections.defaultdict(frozenset)
        dependents: dict[Node, list[Node]] = collections.defaultdict(list)
        written = {name for instruction in self._instructions for name in instruction.writes}
        for index, instruction in enumerate(self._instructions):
            spans = bases.loaded_arguments(instruction)
            name = instruction.decoded.name
            is_pure = instruction.decoded.is_pure and not instruction.address and name not in HIDDEN_SOURCES
            is_pure |= assumes_whole_warps and name in WARP_EXCHANGES
            exposed = bases.exposed(instruction) if instruction.writes else set()
            origins = {range(offset, offset + 8) for offset in exposed}
            if not (spans or is_pure) or any(map(_varies, instruction.operands[1:])):
                origins.add(UNKNOWN)
            for number, name in enumerate(instruction.writes):
                is_number = spans and not bases.pointers_in(name)
                self._taints[name] |= origins | ({spans[number]} if is_number else set())
            sources: list[Node] = [*instruction.reads, flow.block_of[index]]
            for source in sources:
                dependents[source] += instruction.writes
            self._taints.update(dict.fromkeys(set(instruction.reads) - written, frozenset([UNKNOWN])))
            if instruction.family == "call" and callee_of(instruction) in exiting:
                self._taints[0] |= {UNKNOWN}
        for block, controllers in enumerate(flow.controllers):
            dependents[0].append(block)
            for source in self._deciders(controllers):
                dependents[source].append(block)
        propagate(self._taints, dependents)

    def of(self, index: int, registers: Iterable[str]) -> Taint:
        """Returns what decides whether an instruction runs, and what these of its registers then hold."""
        instruction, block = self._instructions[index], self._flow.block_of[index]
        nodes: list[Node] = [*registers, *([instruction.guard.name] if instruction.guard else [])]
        if barrier := _awaited(instruction):
            # However often a wait is tried again, it touches what the first try did.
            others = (item for item in self._flow.controllers[block] if not self._retries(item, barrier))
            nodes += [0, *self._deciders(others)]
        else:
            nodes.append(block)
        return frozenset().union(*(self._taints[node] for node in nodes))

    def _deciders(self, controllers: Iterable[int]) -> list[Node]:
        lasts = {block: self._instructions[self._flow.blocks[block][-1]] for block in controllers}
        return [*lasts, *(name for last in lasts.values() for name in last.reads)]

    def _retries(self, block: int, barrier: Address) -> bool:
        instructions = [self._instructions[index] for index in self._flow.blocks[block]]
        moves_it = any(name == getattr(barrier.base, "name", "") for item in instructions for name in item.writes)
        return not moves_it and any(_awaited(item) == barrier and not item.guard for item in instructions)


def _varies(operand: Operand) -> bool:
    match operand:
        case Symbol(name):
            return name.startswith("%") and not name.startswith(FIXED_REGISTERS)
        case Vector(items):
            return any(map(_varies, items))
    return False


def _awaited(instruction: Instruction) -> Address | None:
    return instruction.address if instruction.decoded.name in ("mbarrier.try_wait", "mbarrier.test_wait") else None
