"""Chooses the place in the source for a missing barrier: between two statements, or at the end of a loop's body."""

from collections.abc import Iterator
from typing import NamedTuple

from nbgpu.faults import Names, Site, Statement
from nbgpu.ptx.syntax import SourceLine

LOOPS = ("for", "while", "do")


class SourceAccess(NamedTuple):
    site: Site
    verb: str
    alike: set[SourceLine]  # The lines that do the same to the same kind of memory.


class Placement(NamedTuple):
    after: int  # A line.
    next: SourceAccess  # The one that must wait.
    before: int | None  # Its line, or None if it belongs to the loop's next round.
    within: Statement | None  # An `if` that some threads may skip, or a loop that has no braces.


class Split(NamedTuple):
    """An `if` or a `switch` that holds both accesses, in two arms or in its condition and an arm."""

    branch: Statement
    first: int  # The line that must come before the barrier.
    second: int
    is_condition: bool  # Whether the first is the condition's.


class PartialBarrier(NamedTuple):
    """A barrier that lies between the two accesses already, and so must leave out one of their threads."""

    line: int


def place_barrier(
    names: Names, earlier: SourceAccess, later: SourceAccess, barriers: set[SourceLine]
) -> Placement | Split | PartialBarrier | None:
    """Tries the function in which the two accesses part ways, and then each of its callers."""
    frames = []
    for pair in zip(reversed(earlier.site.trace), reversed(later.site.trace)):
        frames.append(pair)
        if pair[0] != pair[1]:
            break
    for start, end in reversed(frames):
        if start[0] == end[0] and (body := names.function_body(start)):
            is_backward = end[1] <= start[1]
            upper, lower = (later, earlier) if is_backward else (earlier, later)
            if found := _place_in(body, start[0], sorted((start[1], end[1])), upper, lower, is_backward, barriers):
                return found
    return None


def _place_in(
    body: Statement,
    file: str,
    lines: list[int],
    upper: SourceAccess,
    lower: SourceAccess,
    is_backward: bool,
    barriers: set[SourceLine],
) -> Placement | Split | PartialBarrier | None:
    """The barriers that are there already say more about which access came first than the order of the PTX does."""

    def has(sought: set[SourceLine], first: int, last: int) -> bool:
        return any(own == file and first <= line <= last for own, line in sought)

    paths = [list(_path(body, line)) for line in lines]
    common = [one for one, other in zip(*paths) if one is other]
    if not common:
        return None
    top, bottom = (path[min(len(common), len(path) - 1)] for path in paths)
    is_open = common[-1].keyword == "{" and top is not bottom and not has(barriers, top.last + 1, bottom.first - 1)
    loop = next((item for item in reversed(common) if item.keyword in LOOPS), None)
    branch = next((item for item in reversed(common) if item.keyword == "if"), None)
    if loop and not has(barriers, loop.first, top.first - 1) and not has(barriers, bottom.last + 1, loop.last):
        is_guarded = branch is not None and common.index(branch) > common.index(loop)
        if is_backward or is_guarded or not is_open:
            (inner,) = loop.parts
            has_braces = inner.keyword == "{" and inner.parts
            return Placement((inner.parts[-1] if has_braces else inner).last, upper, None, None if has_braces else loop)
    if common[-1].keyword == "{" and common[-2:][0].keyword == "switch":
        common, branch = common[:-1], common[-2]
    if common[-1] is branch and top is not bottom:
        is_write_second = top is not branch and upper.verb == "reads"
        first, second = reversed(lines) if is_write_second else lines
        return Split(branch, first, second, top is branch)
    if not is_open:
        between = (line for own, line in barriers if own == file and top.last < line < bottom.first)
        return None if is_backward else min(map(PartialBarrier, between), default=None)
    after = top.last
    for statement in (item for item in common[-1].parts if top.last < item.first and item.last < bottom.first):
        if has(lower.alike, statement.first, statement.last):
            break
        if has(upper.alike, statement.first, statement.last):  # One barrier then serves a second tile, or a halo.
            after = statement.last
    return Placement(after, lower, lines[1], branch)


def _path(statement: Statement, line: int) -> Iterator[Statement]:
    """Yields the statements that hold a line, from the outermost in."""
    if statement.first <= line <= statement.last:
        yield statement
        if part := next((item for item in statement.parts if _holds(item, line)), None):
            yield from _path(part, line)
        elif statement.keyword in LOOPS and (body := statement.parts[0]).keyword == "{":
            # Its condition runs in each round, like a statement at one end of its body.
            edge = body.last if statement.keyword == "do" else body.first
            yield from (body, Statement("", edge, edge, ()))


def _holds(statement: Statement, line: int) -> bool:
    """A block's brace may be on the line of a condition, which is not in the block."""
    if statement.keyword == "{":
        return any(_holds(item, line) for item in statement.parts)
    return statement.first <= line <= statement.last
