"""Vector clocks, as tries that share their nodes.

A clock maps actors to epochs, and is the number of its root; zero is the empty one. Copying whole clocks would take
quadratic time along a chain of blocks, where these copy one path. A node is changed in place only while one flag's
clock alone can reach it, that is, until the next `freeze`.
"""

from nbgpu.native import (
    U32,
    U64,
    Embedded,
    Field,
    Inline,
    Items,
    Record,
    Variable,
    function,
    inline,
    loop,
    maximum,
    ret,
    select,
    when,
)
from nbgpu.native.c_library import memmove
from nbgpu.native.containers import Arena, Vector, push

DIGIT_BITS = 2
FAN_OUT = 1 << DIGIT_BITS
WAS_COPIED = 1 << 31


class ClockNode(Record):
    """An actor's digits, lowest first, lead from the root to its epoch."""

    children = Inline(U32, FAN_OUT)
    epoch = Field(U32)
    lineage = Field(U32)  # A node's first copy keeps it. So of two nodes with one lineage, the later covers the other.


class Clocks(Record):
    """Owns the nodes of all of a launch's vector clocks."""

    arena = Field(Arena)
    nodes = Embedded(Vector)
    frozen = Field(U32)  # How many nodes can no longer change.
    last_merge = Inline(U32, 3)  # The last two clocks merged, and the result: neighbouring threads repeat it.

    def node(self, number: U32) -> ClockNode:
        return Items(ClockNode, self.nodes.data)[number]

    def freeze(self) -> None:
        self.frozen = U32(self.nodes.length)


@function
def _copy(clocks: Clocks, original: U32) -> U32:
    with when(clocks.nodes.length == 0):
        push(clocks.arena, clocks.nodes, ClockNode.stride)
    new = ClockNode(push(clocks.arena, clocks.nodes, ClockNode.stride))
    with when(clocks.arena.is_exhausted != 0):
        ret(U32(0))
    number, old = U32(clocks.nodes.length) - 1, clocks.node(original)
    memmove(new, old, ClockNode.stride)
    new.lineage = select((original == 0) | old.lineage.has(WAS_COPIED), number, old.lineage)
    old.lineage |= WAS_COPIED
    return number


@function
def epoch_of(clocks: Clocks, clock: U32, actor: U64) -> U32:
    node, digits = Variable(clock), Variable(actor)
    with loop() as path:
        with when(node.value == 0):
            ret(U32(0))
        path.leave_if(digits.value == 0)
        node.value = clocks.node(node.value).children[digits.value % FAN_OUT]
        digits.value >>= DIGIT_BITS
    return clocks.node(node.value).epoch


@function
def advance(clocks: Clocks, clock: U32, actor: U64, epoch: U32) -> U32:
    """Returns the clock with at least this epoch for the actor."""

    def changeable(number: U32) -> U32:
        result = Variable(number)
        with when((number == 0) | (number < clocks.frozen)):
            result.value = _copy(clocks, number)
            with when(result.value == 0):
                ret(U32(0))
        return result.value

    with when(epoch_of(clocks, clock, actor) >= epoch):
        ret(clock)
    root, digits = changeable(clock), Variable(actor)
    node = Variable(root)
    with loop() as path:
        path.leave_if(digits.value == 0)
        digit = digits.value % FAN_OUT
        child = changeable(clocks.node(node.value).children[digit])
        clocks.node(node.value).children[digit], node.value = child, child
        digits.value >>= DIGIT_BITS
    clocks.node(node.value).epoch = epoch
    return root


@function
def join(clocks: Clocks, first: U32, second: U32) -> U32:
    """Returns the entry-wise maximum: `first` itself, if that covers `second`. `second` must be frozen."""
    with when((first == 0) | (second == 0) | (first == second)):
        ret(select(first == 0, second, first))
    with when(~(clocks.node(first).lineage ^ clocks.node(second).lineage).has(~WAS_COPIED)):
        ret(maximum(first, second))
    sides = [
        [*(clocks.node(side).children[digit] for digit in range(FAN_OUT)), clocks.node(side).epoch]
        for side in (first, second)
    ]
    joined = [join(clocks, *pair) for pair in zip(sides[0][:-1], sides[1])] + [maximum(sides[0][-1], sides[1][-1])]
    for side, own in zip((first, second), sides):
        difference = U32(0)
        for new, old in zip(joined, own):
            difference |= new ^ old
        with when(difference == 0):
            ret(side)
    number = _copy(clocks, first)
    with when(number != 0):
        for digit in range(FAN_OUT):
            clocks.node(number).children[digit] = joined[digit]
        clocks.node(number).epoch = joined[-1]
    return number


@inline
def merge(clocks: Clocks, first: U32, second: U32) -> U32:
    """Joins any two clocks, into one that may be shared."""
    with when((second == 0) | (first == second)):
        ret(first)
    last = clocks.last_merge
    with when((last[0] != first) | (last[1] != second)):
        clocks.freeze()
        last[0], last[1], last[2] = first, second, join(clocks, first, second)
        clocks.freeze()
    return last[2]
