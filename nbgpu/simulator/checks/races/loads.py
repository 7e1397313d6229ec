"""Marks the loads that look like bugs in the PTX, but are none in the source or are exempt."""

import dataclasses
import re
from collections.abc import Iterator
from typing import NamedTuple

from nbgpu.faults import Site
from nbgpu.ptx.analysis.control_flow import BasicBlock
from nbgpu.ptx.analysis.def_use import readers_of, writers_of
from nbgpu.ptx.analysis.provenance import Provenance
from nbgpu.ptx.syntax import Address, Instruction, Operand, Register, Symbol
from nbgpu.simulator.analysis.routine import Call

GROUP_SCRATCH = re.compile(r"[/\\]cooperative_groups(\.h|[/\\]details[/\\](reduce|scan)\.h)$")
LIBCUXX = re.compile(r"cuda[/\\]std")
DECIDERS = ("bra", "brx", "vote", "barrier")
SELF_CORRECTING = frozenset(("cas", "min", "max"))
# A `-G` build calls a function for each atomic, and works out each address anew.
CALLED_ATOMIC = re.compile(r"\datomic(CAS|Min|Max|Exch|And|Or|Xor|Inc|Dec)")
MOST_NUMBERED_DEPTH = 32


class Ahead(NamedTuple):
    """An atomic that may follow a load."""

    target: object  # For a compare-and-swap, its array; otherwise the `Uses.value_number` of its address.
    is_self_correcting: bool


def is_block_barrier(instruction: Instruction) -> bool:
    """Says whether it waits for the whole block, as `__syncthreads()` and `__syncthreads_or` do."""
    opcode = instruction.decoded
    has_count = len(instruction.operands) > (3 if "red" in opcode.modifiers else 1)
    return opcode.name == "barrier" and "arrive" not in opcode.modifiers and not has_count


def is_group_scratch(site: Site) -> bool:
    return any(GROUP_SCRATCH.search(file) for file, _ in site.trace[:1])


class Uses:
    """A routine's def-use chains: the instructions that read each register, and those that write it."""

    def __init__(self, blocks: list[BasicBlock]) -> None:
        instructions = [item for block in blocks for item in block.instructions]
        self.readers, self._writers = readers_of(instructions), writers_of(instructions)
        self._value_numbers: dict[object, object] = {}

    def source(self, operand: Operand | None) -> Operand | None:
        """Returns what a register only ever copies, or converts to another space; or else the operand itself."""
        match self._writers.get(operand.name) if isinstance(operand, Register) else None:
            case [Instruction(operands=(Register(), copied)) as writer] if writer.decoded.name in ("mov", "cvta"):
                return copied
        return operand

    def word(self, address: Address) -> tuple[Operand | None, int]:
        """Returns a key that is the same for two accesses through one pointer."""
        return self.source(address.base), address.offset

    def value_number(self, operand: Operand | None, depth: int = 0) -> object:
        """Returns a key that is the same for two values that are worked out alike."""
        if isinstance(operand, Address):
            base = self.value_number(operand.base, depth)
            return (base, operand.offset) if operand.offset else base
        writers = self._writers.get(operand.name, []) if isinstance(operand, Register) else []
        if len(writers) != 1 or len(writers[0].writes) != 1 or depth > MOST_NUMBERED_DEPTH:
            return operand
        if operand not in self._value_numbers:
            opcode, sources = (
                writers[0].decoded,
                [self.value_number(item, depth + 1) for item in writers[0].operands[1:]],
            )
            is_copy = opcode.name in ("mov", "cvta") and len(sources) == 1
            parts = frozenset(sources) if opcode.name in ("add", "mul", "and", "or", "xor") else tuple(sources)
            self._value_numbers[operand] = sources[0] if is_copy else hash((writers[0].opcode, parts))
        return self._value_numbers[operand]

    def comes_from_memory(self, operand: Operand) -> bool:
        """Says whether it is worked out from an array's element, other than by a comparison."""
        pending = [operand.name] if isinstance(operand, Register) else []
        seen = set(pending)
        for writer in (item for name in pending for item in self._writers.get(name, ())):
            if writer.decoded.name == "ld" and writer.decoded.space in ("global", "shared"):
                return True
            if writer.decoded.is_pure and writer.decoded.name != "setp":
                pending += (item for item in writer.reads if item not in seen)
                seen.update(writer.reads)
        return False

    def only_decide(self, load: Instruction, atomic: Instruction | None = None) -> bool:
        """Says whether the loaded value goes into nothing but branches; or else comparisons and such an atomic."""
        pending, seen = list(load.writes), set(load.writes)
        for name in pending:
            for reader in self.readers.get(name, ()):
                if atomic and (reader.decoded.name == "setp" or reader.opcode == atomic.opcode):
                    continue
                if reader.decoded.name not in DECIDERS and not reader.decoded.is_pure:
                    return False
                pending += (item for item in reader.writes if item not in seen)
                seen.update(reader.writes)
        return True


def mark_loads(blocks: list[BasicBlock], provenance: Provenance, uses: Uses, *, exempts_peeks: bool) -> None:
    """Marks peeks before an atomic (`Exemption.PEEK`), updates of bit fields, and speculated loads."""
    atomics: dict[object, Instruction] = {}  # By address.
    ahead = _atomics_ahead(blocks, provenance, uses)
    for block in reversed(blocks):
        stored = {item.address for item in block.instructions if item.decoded.name == "st"}
        for index in reversed(range(len(block.instructions))):
            instruction = block.instructions[index]
            if (address := instruction.address) is None:
                continue
            atomic = atomics.get(uses.word(address))
            if instruction.decoded.name == "atom" and "add" not in instruction.decoded.modifiers:
                atomics[uses.word(address)] = instruction
            elif not _is_plain_load(instruction):
                continue
            elif exempts_peeks and (
                _is_peek(instruction, atomic, uses) or _is_far_peek(instruction, ahead[block], provenance, uses)
            ):
                block.instructions[index] = with_modifier(instruction, "relaxed")
            elif address in stored and _sets_bit_field(block, index):
                block.instructions[index] = with_modifier(instruction, "trusted")
            elif isinstance(address.base, Symbol):
                _sink_speculated(block, index, uses)


def mark_acquiring(blocks: list[BasicBlock]) -> None:
    """Lets atomics and volatile loads acquire (`Exemption.UNFENCED_READER`), unless libcu++ made them relaxed.

    For newer targets the compiler spells `atomicAdd` as relaxed too, which its user did not choose.
    """
    for block in blocks:
        for index, instruction in enumerate(block.instructions):
            name, order = instruction.decoded.name, instruction.decoded.order
            is_chosen = order == "relaxed" and any(LIBCUXX.search(file) for file, _ in instruction.trace)
            if (name, order) == ("ld", "volatile") or (name == "atom" and not is_chosen):
                block.instructions[index] = with_modifier(instruction, "acquiring")


def with_modifier(instruction: Instruction, modifier: str) -> Instruction:
    return dataclasses.replace(instruction, opcode=instruction.opcode.replace(".", f".{modifier}.", 1))


def _is_peek(load: Instruction, atomic: Instruction | None, uses: Uses) -> bool:
    if atomic is None:
        return False
    is_self_correcting = not SELF_CORRECTING.isdisjoint(atomic.decoded.modifiers)
    return "cas" in atomic.decoded.modifiers or uses.only_decide(load, atomic if is_self_correcting else None)


def _is_far_peek(load: Instruction, ahead: set[Ahead], provenance: Provenance, uses: Uses) -> bool:
    """The same, for an atomic whose address is in another register."""
    targets = {uses.value_number(load.address), *provenance.of(load.address)} if ahead else ()
    return any(item.target in targets and (item.is_self_correcting or uses.only_decide(load)) for item in ahead)


def _is_plain_load(instruction: Instruction) -> bool:
    opcode = instruction.decoded
    has_hints = len(opcode.modifiers) > 1 + bool(opcode.space) + (opcode.vector > 1)
    return opcode.name == "ld" and opcode.space in ("", "global", "shared") and not has_hints


def _atomics_ahead(blocks: list[BasicBlock], provenance: Provenance, uses: Uses) -> dict[BasicBlock, set[Ahead]]:
    """Returns the compare-and-swaps and the called atomics that may follow each block, with no barrier between.

    In a loop that probes a hash table, the compiler works out the address once for the peek and again for the swap.
    """

    def atomics(block: BasicBlock) -> Iterator[Ahead]:
        for index, item in enumerate(block.instructions):
            if "cas" in item.decoded.modifiers:
                yield from (Ahead(root, True) for root in provenance.of(item.address))
            elif item.decoded.name == "call" and (match := CALLED_ATOMIC.search((call := Call.of(item)).name)):
                passes = (own for own in reversed(block.instructions[:index]) if own.decoded.name == "st")
                store = next((own for own in passes if own.address and own.address.base in call.arguments[:1]), None)
                pointer = store.operands[1] if store else None
                targets = provenance.of(pointer) if match[1] == "CAS" else [uses.value_number(pointer)]
                yield from (Ahead(target, match[1].lower() in SELF_CORRECTING) for target in targets)

    entering = {block: set(atomics(block)) for block in blocks}
    leaving: dict[BasicBlock, set[Ahead]] = {block: set() for block in blocks}
    has_changed = any(entering.values())
    while has_changed:
        has_changed = False
        for block in reversed(blocks):
            found = set[Ahead]().union(*(entering[successor] for successor in block.successors))
            has_changed |= found != leaving[block]
            leaving[block] = found
            if not any(item.decoded.name.startswith("barrier") for item in block.instructions):
                entering[block] |= found
    return leaving


def _sets_bit_field(block: BasicBlock, start: int) -> bool:
    """Says whether a loaded word has some bits replaced, and goes back. The others need not have been written."""
    load = block.instructions[start]
    derived, steps = set(load.writes), set[str]()
    for instruction in block.instructions[start + 1 :]:
        if derived.isdisjoint(instruction.reads):
            continue
        if instruction.decoded.name not in ("and", "or", "bfi"):
            goes_back = instruction.decoded.name == "st" and instruction.operands[0] == load.operands[1]
            return goes_back and ("bfi" in steps or steps >= {"and", "or"} or "and constant" in steps)
        derived.update(instruction.writes)
        is_constant_mask = instruction.decoded.name == "and" and len(instruction.reads) == 1
        steps.add("and constant" if is_constant_mask else instruction.decoded.name)
    return False


def _sink_speculated(block: BasicBlock, start: int, uses: Uses) -> None:
    """The compiler turns `if (c) v = shared` into a load and a `selp`. Only threads that select the value read."""
    load = block.instructions[start]
    derived, seen = set(load.writes), 0
    selections: list[tuple[int, Register]] = []
    for index, instruction in enumerate(block.instructions[start + 1 :], start + 1):
        if not (count := sum(name in derived for name in instruction.reads)):
            continue
        seen += count
        if condition := _selects(instruction, derived):
            selections.append((index, condition))
        elif instruction.decoded.is_pure:
            derived.update(instruction.writes)
        else:
            return
    if selections and seen == sum(len(uses.readers.get(name, ())) for name in derived) and len(load.writes) == 1:
        for index, condition in reversed(selections):
            opcode = load.opcode.replace("ld.", "ld.selected.", 1)
            selected = dataclasses.replace(load, opcode=opcode, operands=(load.operands[1], condition))
            block.instructions.insert(index, selected)
        block.instructions[start] = with_modifier(load, "unobserved")


def _selects(instruction: Instruction, derived: set[str]) -> Register | None:
    """Returns the predicate under which the instruction takes a derived value, if it takes it under one."""

    def is_derived(operand: Operand) -> bool:
        return isinstance(operand, Register) and operand.name in derived

    match instruction.decoded.name, instruction.decoded.types, instruction.operands[1:]:
        case "selp", _, (first, second, Register() as condition) if is_derived(first) != is_derived(second):
            negated = is_derived(second)
        case "and" | "or" as name, ("pred",), (Register() as first, Register() as second):
            condition, negated = second if is_derived(first) else first, name == "or"
        case _:
            return None
    return None if is_derived(condition) else condition._replace(negated=condition.negated != negated)
