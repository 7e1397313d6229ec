"""A function's basic blocks, in an order that keeps each loop together."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass, field

from nbgpu.ptx.analysis.provenance import stack_offset
from nbgpu.ptx.opcode import Effect
from nbgpu.ptx.syntax import Body, Instruction, Register, Symbol, Vector, malformed

CARRY = Register("%carry", "pred")
ENDINGS = ("ret", "exit", "trap")
STACK_ARRAY = "stack+{}"


@dataclass(eq=False)
class BasicBlock:
    """Instructions that run one after another, of which only the last may jump."""

    instructions: list[Instruction] = field(default_factory=list)
    # The branch's targets, and lastly the block that it falls through to.
    successors: list["BasicBlock"] = field(default_factory=list)
    position: int = 0  # In the text.
    # A latch is the empty block through which a loop repeats. Only it has this: the loop's blocks.
    loop: list["BasicBlock"] | None = None


def basic_blocks(body: Body, line: int) -> list[BasicBlock]:
    """Returns the blocks that can be reached. Each loop is contiguous, and any other jump leads forward."""
    blocks = [BasicBlock()]
    starts: dict[int, BasicBlock] = {}
    jumps: list[tuple[BasicBlock, list[str]]] = []
    labelled = set(body.labels.values())

    def begin(falls_through: bool = True) -> BasicBlock:
        block = BasicBlock(position=len(blocks))
        blocks[-1].successors += [block] if falls_through else []
        blocks.append(block)
        return block

    end = Instruction("ret", (), None, body.instructions[-1].trace if body.instructions else (), line)
    for index, instruction in enumerate([*map(_explicit, body.instructions), end]):
        name, guard = instruction.decoded.name, instruction.guard
        if index in labelled:
            starts[index] = begin() if blocks[-1].instructions else blocks[-1]
        skipping = None
        if guard and name != "bra":  # A guard is a branch around the instruction.
            skipping = blocks[-1]
            opposite = guard._replace(negated=not guard.negated)
            skipping.instructions.append(Instruction("bra", (), opposite, instruction.trace, instruction.line))
            instruction = dataclasses.replace(instruction, guard=None)
            begin()
        blocks[-1].instructions.append(instruction)
        if name in ("bra", "brx"):
            last = instruction.operands[-1] if instruction.operands else None
            target = last.name if isinstance(last, Symbol) else ""
            jumps.append((blocks[-1], body.branch_tables.get(target, [target])))
        if skipping or instruction.decoded.does(Effect.JUMPS):
            following = begin(name not in ("bra", "brx", *ENDINGS) or instruction.guard is not None)
            if skipping:
                skipping.successors.insert(0, following)
    for block, labels in jumps:
        if missing := [label for label in labels if label not in body.labels]:
            raise malformed(f"there is no label {missing[0]!r}", block.instructions[-1].line)
        block.successors[:0] = [starts[body.labels[label]] for label in labels]
    entry = BasicBlock(successors=[blocks[0]], position=-1)
    return ordered(entry, {entry, *blocks})


def _explicit(instruction: Instruction) -> Instruction:
    """Spells out what an instruction uses without saying: the carry flag, and which local array it means."""
    operands = instruction.operands
    if (offset := stack_offset(instruction)) is not None:
        array = Symbol(STACK_ARRAY.format(offset))
        return dataclasses.replace(instruction, opcode="mov.b64", operands=(operands[0], array))
    if "cc" in instruction.decoded.modifiers and operands:
        operands = (Vector((operands[0], CARRY), "|"), *operands[1:])
    if instruction.decoded.name in ("addc", "subc", "madc"):
        operands = (*operands, CARRY)
    return instruction if operands is instruction.operands else dataclasses.replace(instruction, operands=operands)


def ordered(start: BasicBlock, members: set[BasicBlock]) -> list[BasicBlock]:
    """Orders the `members` that `start` reaches. No edge among them may lead back to `start`."""
    order: list[BasicBlock] = []
    for component in reversed(list(_components(start, members))):
        head = component[-1]  # The first to be entered.
        if len(component) == 1 and head not in head.successors:
            order.append(head)
            continue
        latch = BasicBlock(successors=[head], position=max(block.position for block in component))
        for block in component:
            block.successors = [latch if successor is head else successor for successor in block.successors]
        latch.loop = [*ordered(head, set(component)), latch]
        order += latch.loop
    return order


def _components(start: BasicBlock, members: set[BasicBlock]) -> Iterator[list[BasicBlock]]:
    """Tarjan's algorithm: yields each strongly connected set after all those that it leads to."""

    def successors(block: BasicBlock) -> Iterator[BasicBlock]:
        # The last in the text first, so that it comes out last.
        return iter(sorted((item for item in block.successors if item in members), key=lambda item: -item.position))

    numbers, lowest = {start: 0}, {start: 0}
    unplaced, path = [start], [(start, successors(start))]
    while path:
        block, unvisited = path[-1]
        for successor in unvisited:
            if successor not in numbers:
                numbers[successor] = lowest[successor] = len(numbers)
                unplaced.append(successor)
                path.append((successor, successors(successor)))
                break
            if successor in lowest:
                lowest[block] = min(lowest[block], numbers[successor])
        else:
            path.pop()
            if path:
                lowest[path[-1][0]] = min(lowest[path[-1][0]], lowest[block])
            if lowest[block] == numbers[block]:
                component = []
                while block in lowest:
                    component.append(unplaced.pop())
                    del lowest[component[-1]]
                yield component
