"""Vector clocks, which map actors to epochs. A clock is a number, and never changes. Zero is the empty one.

Most clocks are never read: of a million threads that each fence and count, only the last looks at the others' data.
So `advance` only notes the change, and a clock's trie is built when it is first read. Tries share their nodes, since
copying whole clocks would take quadratic time along a chain of blocks.
"""

from nbgpu.native import (
    U32,
    U64,
    Bool,
    Embedded,
    Field,
    Inline,
    Items,
    Record,
    Variable,
    count,
    function,
    inline,
    loop,
    maximum,
    ret,
    select,
    store,
    when,
)
from nbgpu.native.containers import MIXER, Arena, Vector, push

DIGIT_BITS = 2
FAN_OUT = 1 << DIGIT_BITS
IS_CONTINUED = 1 << 31
RECENT_JOIN_BITS = 6
RECENT_CHANGES = 3  # A release changes that many entries, and a thread may repeat its release at every atomic.


class Clock(Record):
    """Another clock, with at least `epoch` for the `actor`."""

    actor = Field(U64)
    epoch = Field(U32)
    base = Field(U32)
    trie = Field(U32)  # Its root, once it is built.
    chain = Field(U32)  # The first of the chain of versions that it is in; and `IS_CONTINUED` once that goes on.


class TrieNode(Record):
    """An actor's digits, lowest first, lead from the root to its epoch."""

    children = Inline(U32, FAN_OUT)
    epoch = Field(U32)
    chain = Field(U32)  # As a clock's.


class RecentJoin(Record):
    """Two clocks, in one word, and their join."""

    pair = Field(U64)
    result = Field(U32)


class Clocks(Record):
    """Owns all of a launch's vector clocks, and the nodes of their tries."""

    arena = Field(Arena)
    clocks = Embedded(Vector)
    nodes = Embedded(Vector)
    unbuilt = Embedded(Vector)  # Scratch for `_build_trie`.
    recent_joins = Inline(RecentJoin, 1 << RECENT_JOIN_BITS)  # By a hash. Neighbouring threads repeat a few joins.

    def clock(self, number: U32) -> Clock:
        return Items(Clock, self.clocks.data)[number]

    def node(self, number: U32) -> TrieNode:
        return Items(TrieNode, self.nodes.data)[number]


def _derive(clocks: Clocks, items: Vector, kind: type[Clock | TrieNode], original: U32) -> U32:
    """Returns the number of a new clock or node, which must come to cover the original. Without memory, returns 0.

    The first that is derived from an item continues its chain. So of two in one chain, the later covers the other.
    """
    with when(items.length == 0, unlikely=True):
        push(clocks.arena, items, kind.stride)
    new = kind(push(clocks.arena, items, kind.stride))
    with when(clocks.arena.is_exhausted != 0, unlikely=True):
        ret(U32(0))
    number, old = U32(items.length) - 1, kind(items.data).after(original)
    new.chain = select((original == 0) | old.chain.has(IS_CONTINUED), number, old.chain)
    old.chain |= IS_CONTINUED
    return number


def _are_in_one_chain(first: Clock | TrieNode, second: Clock | TrieNode) -> Bool:
    return ~(first.chain ^ second.chain).has(~IS_CONTINUED)


@function
def advance(clocks: Clocks, clock: U32, actor: U64, epoch: U32) -> U32:
    """Returns the clock with at least this epoch for the actor."""
    with when(epoch == 0):
        ret(clock)
    recent = Variable(clock)
    for _ in range(RECENT_CHANGES):
        with when(recent.value != 0):
            change = clocks.clock(recent.value)
            with when((change.actor == actor) & (change.epoch >= epoch)):
                ret(clock)
            recent.value = change.base
    new = clocks.clock(number := _derive(clocks, clocks.clocks, Clock, clock))
    new.actor, new.epoch, new.base = actor, epoch, clock
    return number


@function
def epoch_of(clocks: Clocks, clock: U32, actor: U64) -> U32:
    return _look_up(clocks, _trie_of(clocks, clock), actor)


@inline
def join(clocks: Clocks, first: U32, second: U32) -> U32:
    """Returns the entry-wise maximum: `first` itself, if that covers `second`."""
    with when((first == 0) | (second == 0) | (first == second)):
        ret(select(first == 0, second, first))
    pair = U64(first) << 32 | second
    recent = clocks.recent_joins[pair * MIXER >> 64 - RECENT_JOIN_BITS]
    with when(recent.pair != pair):
        recent.pair, recent.result = pair, _join_anew(clocks, first, second)
    return recent.result


@function
def _join_anew(clocks: Clocks, first: U32, second: U32) -> U32:
    with when(_are_in_one_chain(clocks.clock(first), clocks.clock(second))):
        ret(maximum(first, second))
    tries = _trie_of(clocks, first), _trie_of(clocks, second)
    joined = _join_tries(clocks, *tries)
    for side, trie in zip((first, second), tries):
        with when(joined == trie):
            ret(side)
    clocks.clock(number := _derive(clocks, clocks.clocks, Clock, first)).trie = joined
    return number


@inline
def _trie_of(clocks: Clocks, clock: U32) -> U32:
    with when(clock == 0):
        ret(clock)
    with when(clocks.clock(clock).trie == 0):
        _build_trie(clocks, clock)
    return clocks.clock(clock).trie


@function
def _build_trie(clocks: Clocks, clock: U32) -> None:
    """Starts from the nearest base that has a trie.

    The bases that are 1, 2, 4 and so on changes back keep theirs too, so clocks may be read in any order in n log n.
    """
    unbuilt, base = clocks.unbuilt, Variable(clock)
    unbuilt.length = 0
    with loop() as bases:
        bases.leave_if((base.value == 0) | (clocks.clock(base.value).trie != 0))
        store(push(clocks.arena, unbuilt, 4), base.value)
        base.value = clocks.clock(base.value).base
    root, first_own = Variable(clocks.clock(base.value).trie), Variable(U32(clocks.nodes.length))
    for done in count(unbuilt.length):
        distance = unbuilt.length - 1 - done
        change = clocks.clock(Items(U32, unbuilt.data)[distance])
        root.value = _raise_epoch(clocks, root.value, change.actor, change.epoch, first_own.value)
        with when(~distance.has(distance - 1)):
            change.trie, first_own.value = root.value, clocks.nodes.length


@inline
def _look_up(clocks: Clocks, root: U32, actor: U64) -> U32:
    node, digits = Variable(root), Variable(actor)
    with loop() as path:
        with when(node.value == 0):
            ret(U32(0))
        path.leave_if(digits.value == 0)
        node.value = clocks.node(node.value).children[digits.value % FAN_OUT]
        digits.value >>= DIGIT_BITS
    return clocks.node(node.value).epoch


@inline
def _raise_epoch(clocks: Clocks, root: U32, actor: U64, epoch: U32, first_own: U32) -> U32:
    """Returns the new root. Nodes from `first_own` on are changed in place, and older ones are copied."""

    def changeable(number: U32) -> U32:
        result = Variable(number)
        with when((number == 0) | (number < first_own)):
            result.value = _derive(clocks, clocks.nodes, TrieNode, number)
            _fill(clocks.node(result.value), _contents(clocks.node(number)))
        return result.value

    with when(_look_up(clocks, root, actor) >= epoch):
        ret(root)
    new_root, digits = changeable(root), Variable(actor)
    node = Variable(new_root)
    with loop() as path:
        path.leave_if(digits.value == 0)
        digit = digits.value % FAN_OUT
        child = changeable(clocks.node(node.value).children[digit])
        clocks.node(node.value).children[digit], node.value = child, child
        digits.value >>= DIGIT_BITS
    clocks.node(node.value).epoch = epoch
    return new_root


@function
def _join_tries(clocks: Clocks, first: U32, second: U32) -> U32:
    with when((first == 0) | (second == 0) | (first == second)):
        ret(select(first == 0, second, first))
    with when(_are_in_one_chain(clocks.node(first), clocks.node(second))):
        ret(maximum(first, second))
    sides = [_contents(clocks.node(side)) for side in (first, second)]
    joined = [_join_tries(clocks, *pair) for pair in zip(sides[0][:-1], sides[1])]
    joined.append(maximum(sides[0][-1], sides[1][-1]))
    for side, own in zip((first, second), sides):
        difference = U32(0)
        for new, old in zip(joined, own):
            difference |= new ^ old
        with when(difference == 0):
            ret(side)
    _fill(clocks.node(number := _derive(clocks, clocks.nodes, TrieNode, first)), joined)
    return number


def _contents(node: TrieNode) -> list[U32]:
    return [*(node.children[digit] for digit in range(FAN_OUT)), node.epoch]


def _fill(node: TrieNode, contents: list[U32]) -> None:
    for digit in range(FAN_OUT):
        node.children[digit] = contents[digit]
    node.epoch = contents[-1]
