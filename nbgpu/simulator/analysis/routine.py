"""One PTX function, made ready for code generation."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from nbgpu.ptx.analysis.control_flow import STACK_ARRAY, BasicBlock, basic_blocks
from nbgpu.ptx.analysis.def_use import writers_of
from nbgpu.ptx.analysis.liveness import Liveness
from nbgpu.ptx.analysis.loops import Loop, describe_loop
from nbgpu.ptx.analysis.provenance import Provenance, stack_arrays
from nbgpu.ptx.program import Function
from nbgpu.ptx.syntax import FRAME_PREFIX, Immediate, Instruction, Operand, Register, Symbol, Vector
from nbgpu.ptx.variables import immediate_bits
from nbgpu.simulator.addresses import FRAME_ALIGNMENT
from nbgpu.simulator.analysis.registers import allocate_slots, register_types
from nbgpu.sizes import round_up

Rewrite = Callable[["Routine"], None]


class Call(NamedTuple):
    """The operands of a `call` instruction."""

    results: tuple[Operand, ...]
    callee: Operand
    arguments: tuple[Operand, ...]

    @staticmethod
    def of(instruction: Instruction) -> "Call":
        first, *rest = instruction.operands
        results, (callee, *rest) = (first.items, rest) if isinstance(first, Vector) else ((), instruction.operands)
        return Call(results, callee, rest[0].items if rest and isinstance(rest[0], Vector) else ())

    @property
    def name(self) -> str:
        """Empty for a call through a pointer."""
        return self.callee.name if isinstance(self.callee, Symbol) else ""


class Routine:
    """Owns the analyses of one function. Its `steps` are its instructions in order, and the latch of each loop."""

    def __init__(
        self,
        function: Function,
        linked: tuple[Function, ...],
        rewrites: Sequence[Rewrite],
        callee_polls: Callable[[Instruction], bool],
    ) -> None:
        self.function = function
        self.linked = linked  # All of its kernel's functions.
        self.provenance = Provenance(function.body)
        self.blocks = basic_blocks(function.body, function.line)
        for rewrite in rewrites:
            rewrite(self)
        self.liveness = Liveness(self.blocks)
        self.types = register_types(self.blocks)
        self.slots = allocate_slots(function, self.blocks, self.liveness, self.types)
        self.spans, self.frame_bytes = _frame_layout(function)
        self.loops: dict[BasicBlock, Loop] = {
            block: describe_loop(block.loop, callee_polls) for block in self.blocks if block.loop
        }
        self.instructions = [instruction for block in self.blocks for instruction in block.instructions]
        self.steps: list[Instruction | BasicBlock] = []
        self.starts: dict[BasicBlock, int] = {}
        for block in self.blocks:
            self.starts[block] = len(self.steps)
            self.steps += [block] if block.loop else block.instructions

    def local_array(self, address: Operand) -> str:
        """Returns the array of its own that an address is likeliest to be in, or "" for none."""
        roots = [root for root in self.provenance.of(address) if not root.is_loaded]
        names = {STACK_ARRAY.format(root.offset) if root.is_part else root.symbol for root in roots}
        return min(names & self.spans.keys(), default="")

    @functools.cached_property
    def constants(self) -> dict[str, int]:
        """The registers that only ever hold one number, such as a shuffle's mask. Code need not load them."""
        writers, found = writers_of(self.instructions), {}
        for instruction in self.instructions:
            match instruction.opcode, instruction.operands:
                case "mov.u32" | "mov.b32", (Register(name), Immediate() as number) if len(writers[name]) == 1:
                    found[name] = immediate_bits(number, "b32")
        return {name: bits for name, bits in found.items() if name not in self.maybe_unwritten}

    @functools.cached_property
    def maybe_unwritten(self) -> dict[str, int]:
        """The registers that some path reads before writing, each with the first step that reads it."""
        live = set(self.liveness.names_in(self.liveness.live_in[self.blocks[0]]))
        return {
            name: number
            for number, step in (reversed(list(enumerate(self.steps))) if live else ())
            if isinstance(step, Instruction)
            for name in step.reads
            if name in live
        }


def _frame_layout(function: Function) -> tuple[dict[str, range], int]:
    """The parameters of device functions live in local memory too."""
    spans, end = {}, 0
    own = [] if function.is_kernel else function.parameters + function.results
    for variable in [*own, *function.body.variables.values()]:
        if variable.space in ("local", "param"):
            start = round_up(end, variable.alignment)
            end = start + variable.size_bytes
            spans[variable.name] = range(start, end)
            if variable.name.startswith(FRAME_PREFIX):
                for offset, span in stack_arrays(function.body).items():
                    spans[STACK_ARRAY.format(offset)] = range(start + span.start, start + span.stop)
    return spans, round_up(end, FRAME_ALIGNMENT)
