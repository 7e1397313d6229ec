"""The code that a thread can reach from one resume point, less the paths that abort."""

import collections
import dataclasses
from collections.abc import Iterator
from typing import Any

from nbgpu.ptx.analysis.control_flow import BasicBlock, ordered
from nbgpu.ptx.analysis.liveness import Liveness
from nbgpu.simulator.vectorizer.parser import ENTRY, IrOperand, IrStatement, IrVariable, ParsedBlock, ParsedFunction


class NotVectorizable(Exception):
    """A region is too large, always aborts, or has a loop with two entries."""


@dataclasses.dataclass(eq=False)
class DominatorNode:
    """A block, or a whole loop, with the nodes that it immediately dominates in the order in which they run."""

    block: BasicBlock  # A loop's head.
    loop: list[BasicBlock] = dataclasses.field(default_factory=list)
    body: "DominatorNode | None" = None
    parent: "DominatorNode | None" = None
    depth: int = 0
    children: list["DominatorNode"] = dataclasses.field(default_factory=list)

    def ancestors(self, below: "DominatorNode | None") -> "Iterator[DominatorNode]":
        """Yields the node itself first."""
        node: DominatorNode | None = self
        while node and node is not below:
            yield node
            node = node.parent


class ResumeRegion:
    """Owns the blocks, whose instructions are `IrStatement`s, and what is known of their variables."""

    def __init__(self, function: ParsedFunction, label: str, most_statements: int) -> None:
        self.conditions: dict[BasicBlock, str] = {}
        blocks = self._link(_returning(_reachable(function, label, most_statements)))
        self.size, self.written = sum(len(block.instructions) for block in blocks), written_in(blocks)
        blocks = ordered(blocks[0], set(blocks))
        self.liveness: Any = Liveness(blocks)
        self.root = _dominator_tree(blocks)

    def _link(self, parsed: dict[str, ParsedBlock]) -> list[BasicBlock]:
        blocks = {label: BasicBlock(position=position) for position, label in enumerate(parsed)}
        for label, (statements, successors, condition) in parsed.items():
            block, own = blocks[label], list[Any](statements)
            block.instructions, block.successors = own, [blocks[item] for item in successors if item in blocks]
            if len(block.successors) < len(successors):
                opcode = "abort unless" if successors[0] in blocks else "abort if"
                own.append(IrStatement(opcode, operands=(IrOperand("i1", condition),)))
            elif condition:
                self.conditions[block] = condition
        return list(blocks.values())


def written_in(blocks: list[BasicBlock]) -> list[IrVariable]:
    statements: list[Any] = [statement for block in blocks for statement in block.instructions]
    return list(dict.fromkeys(slot for statement in statements for slot in statement.writes))


def _reachable(function: ParsedFunction, start: str, most_statements: int) -> dict[str, ParsedBlock]:
    prologue = function.block(ENTRY)
    assert prologue
    found, pending, size = {ENTRY: ParsedBlock(prologue.statements, (start,))}, list[str | None]([start]), 0
    while pending:
        if (label := pending.pop()) and label not in found and (block := function.block(label)):
            found[label] = block
            pending += reversed(block.successors)
            if (size := size + len(block.statements)) > most_statements:
                raise NotVectorizable
    return found


def _returning(blocks: dict[str, ParsedBlock]) -> dict[str, ParsedBlock]:
    """Leaves out the blocks from which every path aborts."""
    predecessors = collections.defaultdict[str | None, list[str]](list)
    for label, block in blocks.items():
        for successor in block.successors:
            predecessors[successor].append(label)
    returning = [label for label, block in blocks.items() if not block.successors]
    for label in returning:
        returning += predecessors.pop(label, ())
    if ENTRY not in (kept := set(returning)):
        raise NotVectorizable
    return {label: block for label, block in blocks.items() if label in kept}


def _dominator_tree(blocks: list[BasicBlock], is_loop: bool = False) -> DominatorNode:
    """In `blocks`, each loop is contiguous and ends with its latch, and every other jump leads forward."""
    loops = {block.loop[0]: block.loop for block in blocks[: len(blocks) - is_loop] if block.loop}
    nodes: dict[BasicBlock, DominatorNode] = {}
    for block in (block for block in blocks if block not in nodes):
        node = DominatorNode(block, loop := loops.get(block, []), _dominator_tree(loop, is_loop=True) if loop else None)
        nodes |= dict.fromkeys(loop or [block], node)
    root = nodes[blocks[0]]
    for block, node in nodes.items():
        if block is node.block and node.parent:  # All of its predecessors have been seen.
            node.depth = node.parent.depth + 1
            node.parent.children.append(node)
        for successor in block.successors:
            if (target := nodes.get(successor, root)) not in (node, root):
                if successor is not target.block:
                    raise NotVectorizable
                target.parent = _common_ancestor(node, target.parent or node)
    if not is_loop:
        _put_waits_last(nodes)
    return root


def _put_waits_last(nodes: dict[BasicBlock, DominatorNode]) -> None:
    """A thread that waits saves its registers, and stores need no undo log if no abort can follow them."""
    waiting, feeding = set[Any](), set[Any]()  # Some block under it waits; some leads to a later sibling.
    for block, node in nodes.items():
        if any(statement.opcode == "keep" for statement in block.instructions):
            waiting.update(node.ancestors(below=None))
        for target in (nodes[successor] for successor in block.successors if nodes[successor] is not node):
            feeding.update(node.ancestors(below=target.parent))
    for node in set(nodes.values()):
        node.children.sort(key=lambda child: child in waiting and child not in feeding)


def _common_ancestor(first: Any, second: Any) -> DominatorNode:
    while first is not second:
        first, second = (first.parent, second) if first.depth >= second.depth else (first, second.parent)
    return first
