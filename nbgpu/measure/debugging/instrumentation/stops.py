"""Finds where a thread finishes a pass through a line of the user's, and marks those places.

A pass ends when the thread goes on to another line of the same function, or returns from it. So a call is part of its
line's pass, inlined or not. A loop that is written on one line makes a pass for each time round.
"""

import bisect
import collections
import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from nbgpu.compiler.scopes import DwarfLocation, Scope
from nbgpu.compiler.source import Source
from nbgpu.measure.debugging.instrumentation.listing import Listing
from nbgpu.measure.debugging.instrumentation.statements import statement_lines
from nbgpu.measure.debugging.instrumentation.variables import VariableLocation, bindings, locate
from nbgpu.ptx.analysis.provenance import stack_offset
from nbgpu.ptx.syntax import Immediate, Register, SourceLine

LOCATION = re.compile(r"\.loc\s+(\d+)\s+(\d+)")
JUMP_STATEMENT = re.compile(r"\b(break|continue|return|goto)\b")
MADE_UP = re.compile(r"__T\d+|__(range|begin|end)\d*$|__nbgpu_|$")  # The compiler's own variables, and ours.
SourceOf = Callable[[str], Source | None]


@dataclass(eq=False)
class Stop:
    """A line in one copy of a function: each inlined call, and each instance of a template, has its own."""

    number: int
    function: str
    source: Source
    line: int
    last_line: int  # Of its statement.
    caller: "Stop | None"  # If it is inlined.
    variables: dict[str, VariableLocation] = field(default_factory=dict)
    lost: list[str] = field(default_factory=list)  # The variables of which the compiler has kept nothing.
    is_reached: bool = False  # Some instruction of its own is on the line.

    def covers(self, line: int | None) -> bool:
        return line is not None and self.line <= line <= self.last_line

    @property
    def calls(self) -> list["Stop"]:
        """Itself, and then the calls that it is inlined in."""
        return [self, *(self.caller.calls if self.caller else ())]


class _Edge(NamedTuple):
    """A way from one instruction of a statement to the next such, over any that only join them."""

    start: int
    is_taken: bool
    end: int
    finishes: tuple[Stop, ...]


class StopFinder:
    """Works on one function. It adds the stops that it finds to those of the program."""

    def __init__(self, listing: Listing, name: str, root: Scope | None, source_of: SourceOf, stops: list[Stop]) -> None:
        self._listing, self._name, self._source_of, self._stops = listing, name, source_of, stops
        self._paths: list[tuple[Scope, ...]] = [()] * len(listing.instructions)
        if root:
            self._enter(root, (root,))
            given = (item for item in root.variables if not item.line) if listing.function.is_kernel else ()
            for variable, parameter in zip(given, listing.function.parameters):
                variable.places = variable.places or [
                    DwarfLocation("", symbol=parameter.name)
                ]  # It is `__grid_constant__`.
        self._known: dict[object, Stop] = {}
        self._blocks = collections.defaultdict[Stop, dict[Scope, None]](dict)
        self._is_glue = list(self._find_glue())
        # For each instruction: the stop of each call that it is in, outermost first; and whether the last is its own.
        self.chains: list[tuple[Stop, ...]] = []
        self._is_users: list[bool] = []
        for index in range(len(listing.instructions)):
            self._add_chain(index)

    def mark(self) -> None:
        listing = self._listing
        self._keep_variables()
        cuts = dict(self._one_line_loops())
        own = [index for index, is_glue in enumerate(self._is_glue) if not is_glue]
        edges = [edge for index in own for edge in self._edges(index, cuts)]
        entries = collections.Counter(edge.end for edge in edges)
        ends = {edge.end for edge in edges if edge.finishes}
        for index in own:
            if index in ends or (entries[index] > 1 and self._is_users[index]):
                listing.before[index].append(listing.new(index, "trace.converge"))
        for index, group in itertools.groupby(edges, key=lambda edge: edge.start):
            self._mark_edges(index, list(group))

    def _enter(self, scope: Scope, path: tuple[Scope, ...]) -> None:
        labels = self._listing.labels
        span = range(labels.get(scope.start, 0), labels.get(scope.end, 0))
        self._paths[span.start : span.stop] = [path] * len(span)
        for child in scope.children:
            self._enter(child, (*path, child))

    def _find_glue(self) -> Iterator[bool]:
        """Says of each instruction whether it only joins statements. The compiler gives those any line at all."""
        listing = self._listing
        locations = [(match.start(), int(match[2])) for match in LOCATION.finditer(listing.function.text)]
        for index, instruction in enumerate(listing.instructions):
            place = bisect.bisect(locations, (instruction.span[0],))
            position, line = locations[place - 1] if place else (0, 0)
            if instruction.family == "bra" and not instruction.guard:
                first = listing.block_starts[index]
                is_fresh = not first or position >= listing.instructions[first - 1].span[1]
                yield not (line and is_fresh and self._is_jump_statement(instruction.trace[0]))
            elif instruction.family == "mov" and any(map(listing.is_phi, instruction.operands)):
                yield True
            else:
                yield stack_offset(instruction) is not None or not (line or listing.jumps(index))

    def _is_jump_statement(self, place: SourceLine) -> bool:
        source = self._source_of(place.file)
        return bool(source and JUMP_STATEMENT.search(source.line_text(place.line).partition("//")[0]))

    def _add_chain(self, index: int) -> None:
        instruction, path, files = self._listing.instructions[index], self._paths[index], self._listing.function.files
        starts = [place for place, scope in enumerate(path) if scope.function]
        calls = [path[start:stop] for start, stop in itertools.pairwise([*starts, len(path)])]
        if calls:  # A `-G` build tells of inlined calls only in its debug information.
            callers = [SourceLine(files.get(call[0].call[0], ""), call[0].call[1]) for call in calls[:0:-1]]
            instruction.trace = (*instruction.trace[:1], *callers)
        chain: tuple[Stop, ...] = ()
        source = None
        for (file, line), scopes in zip(instruction.trace[::-1], calls or itertools.repeat(())):
            if line and (source := self._source_of(file)):
                chain += (self._stop(scopes[0] if scopes else None, source, line, chain[-1] if chain else None),)
                if not self._is_glue[index]:
                    self._blocks[chain[-1]] |= dict.fromkeys(scopes)
                    chain[-1].is_reached = True
        self.chains.append(chain)
        self._is_users.append(source is not None)

    def _stop(self, call: Scope | None, source: Source, line: int, caller: Stop | None) -> Stop:
        # A wrapped kernel's source is not C++, and has no scopes.
        line, last_line = statement_lines(source).get(line, (line, line)) if call else (line, line)
        if (key := (call, source.label, line, caller)) not in self._known:
            name = call.function if call else self._name
            self._known[key] = Stop(len(self._stops), name, source, line, last_line, caller)
            self._stops.append(self._known[key])
        return self._known[key]

    def _keep_variables(self) -> None:
        scopes = {scope: None for blocks in self._blocks.values() for scope in blocks}
        locations = {variable: locate(self._listing, variable) for scope in scopes for variable in scope.variables}
        for stop, blocks in self._blocks.items():
            declared = (item for scope in blocks for item in scope.variables if item.line <= stop.last_line)
            for variable in sorted(declared, key=lambda item: item.line):
                location = locations[variable]
                if MADE_UP.match(variable.name):
                    stop.variables |= bindings(location, stop.source.line_text(variable.line)) if location else {}
                    continue
                stop.variables.pop(variable.name, None)  # An inner one hides it.
                if location:
                    stop.variables[variable.name] = location
                else:
                    stop.lost.append(variable.name)

    def _one_line_loops(self) -> Iterator[tuple[int, Stop]]:
        """Gives the instruction at which each starts a new pass: the first of a `for`'s increment, or the jump back."""
        listing, last_loop = self._listing, -1
        for index, chain in enumerate(self.chains):
            for head in (target for target in listing.targets(index) if last_loop < target <= index):
                inside = [at for at in range(head, index + 1) if not self._is_glue[at]]
                stop = self.chains[inside[0]][-1] if inside and self._is_users[inside[0]] else None
                if stop and stop in chain and all(stop in self.chains[at] for at in inside):
                    is_for, last_loop = re.search(r"\bfor\b", stop.source.line_text(stop.line)), index
                    yield listing.block_starts[index] if is_for else index, stop

    def _edges(self, index: int, cuts: dict[int, Stop]) -> Iterator[_Edge]:
        listing, chain = self._listing, self.chains[index]
        ways = [(True, target) for target in listing.targets(index) or [-1] * listing.jumps(index)]
        ways += [(False, index + 1)] * (listing.instructions[index].guard is not None or not ways)
        for is_taken, at in ways:
            passed = {at: None}
            while 0 <= at < len(self.chains) and self._is_glue[at]:
                at = next(iter(listing.targets(at)), at + 1)
                if at in passed:  # A loop with nothing in it.
                    break
                passed[at] = None
            staying = self.chains[at] if 0 <= at < len(self.chains) else ()
            repeated = [cuts[place] for place in passed if place in cuts]
            finishes = tuple(stop for stop in reversed(chain) if stop not in staying or stop in repeated)
            yield _Edge(index, is_taken, at, finishes)

    def _mark_edges(self, index: int, edges: list[_Edge]) -> None:
        listing = self._listing
        taken = max((edge.finishes for edge in edges if edge.is_taken), key=len, default=None)
        passed = next((edge.finishes for edge in edges if not edge.is_taken), None)
        guard: Register | None = None if taken == passed else listing.instructions[index].guard
        for stop in taken or ():
            listing.before[index].append(listing.new(index, "trace.finish", Immediate(stop.number), guard=guard))
        if taken and not listing.targets(index):  # The frame must outlast the step.
            listing.before[index].append(listing.new(index, "trace.converge", guard=listing.instructions[index].guard))
        for stop in passed or () if passed != taken else ():
            listing.after[index].append(listing.new(index, "trace.finish", Immediate(stop.number)))
