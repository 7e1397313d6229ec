"""Moves guards out of innermost loops, by loop versioning: such a loop gets a second copy that lacks them.

An address that grows by the same stride in every pass stays inside its array for a number of passes that one division
gives, and so does a tensor's index inside its axis. After each pass of the guarded loop, a thread works that number
out, and spends so many passes in the fast copy. The trip count is never needed: a loop that would overrun returns to
its guarded copy just in time to be caught there.
"""

import collections
import re
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from nbgpu.ptx.analysis.dominators import FlowGraph, branch_targets
from nbgpu.ptx.guards.accesses import ORDINARY
from nbgpu.ptx.guards.merging import SimpleAccess, Span, aligned, simple_access_at, span_test, spans_of
from nbgpu.ptx.guards.spelling import load_address, spell
from nbgpu.ptx.guards.survey import Guards
from nbgpu.ptx.indices import OPCODE, IndexCheck
from nbgpu.ptx.opcode import type_bytes
from nbgpu.ptx.program import Function
from nbgpu.ptx.syntax import Address, Immediate, Instruction, Operand, Register, Symbol

MOST_PASSES = 1024  # In the fast copy, between two polls.
MOST_SPANS, DEEPEST_TERM = 32, 64
# Threads in different copies of a barrier or a shuffle would not meet.
COPYABLE = (*ORDINARY, "bra", "ret", "exit", "tex", OPCODE)
LINEAR = re.compile(r"(mov|cvta(\.to)?\.\w+|add|sub|shl|neg|(mul|mad)\.(lo|wide)|cvt\.[su](32|64))\.[bsu](32|64)")


class Term(NamedTuple):
    """An integer, as an expression of what the registers hold at the start of a pass."""

    instruction: Instruction | None  # None for the operand itself.
    operand: Operand
    sources: tuple[int, ...] = ()  # Places in the loop's list of terms.
    depth: int = 0


class Axis(NamedTuple):
    """One of a tensor's indices and its extent, as places in the loop's list of terms."""

    position: int
    extent: int


class VersionedLoop(NamedTuple):
    """A loop that gets a fast copy, which lacks the guards of the instructions in `hoisted`."""

    indices: range  # The last is the only branch back.
    text: range  # In the function's, from just after the label.
    hoisted: set[int]
    entry_test: str  # It leaves in `%g_ok` whether the next pass is safe, and in `%g_passes` how many more are.


def find_loops(function: Function, flow: FlowGraph, guards: Guards) -> Iterator[VersionedLoop]:
    body = function.body
    sources: dict[int, list[int]] = collections.defaultdict(list)
    for index, instruction in enumerate(body.instructions):
        for target in branch_targets(body, instruction):
            sources[target].append(index)
    for first, jumps in sources.items():
        indices = range(first, max(jumps) + 1)
        is_simple = [jump for jump in jumps if jump >= first] == [*indices[-1:]] and all(
            (body.instructions[index].decoded.is_pure or body.instructions[index].decoded.name in COPYABLE)
            and (index == first or all(first <= jump < index for jump in sources.get(index, ())))
            for index in indices
        )
        if indices and is_simple and (text := _text_of(function, indices)):
            terms = _ScalarEvolution(body.instructions, flow, indices)
            members = [
                item for index in indices if (item := simple_access_at(body, guards, index)) and terms.is_strided(item)
            ]
            groups = terms.group(members)[:MOST_SPANS]
            checks = [index for index in indices if index in guards and terms.axes_at(index)][:MOST_SPANS]
            if hoisted := {*checks, *(member.position for _, group in groups for member in group)}:
                axes = dict.fromkeys(axis for index in checks for axis in terms.axes_at(index))
                yield VersionedLoop(indices, text, hoisted, terms.entry_test(groups, axes))


def _text_of(function: Function, indices: range) -> range | None:
    """Returns nothing if the loop is not a whole number of scopes."""
    first, last = function.body.instructions[indices[0]], function.body.instructions[indices[-1]]
    earlier = function.body.instructions[indices[0] - 1].span[1] if indices[0] else 0
    label = spell(last.operands[0])
    if not (match := re.compile(rf"{re.escape(label)}\s*:").search(function.text, earlier, first.span[0])):
        return None
    depth = 0
    for token in re.findall(r"[{}]|\.reg\b", function.text[match.end() : last.span[1]]):
        depth += {"{": 1, "}": -1}.get(token, 0)
        if depth < 0 or (token == ".reg" and not depth):
            return None
    return None if depth else range(match.end(), last.span[1])


class _ScalarEvolution:
    """Follows the integers of one loop through a pass, to find those that grow by the same stride in each."""

    def __init__(self, instructions: list[Instruction], flow: FlowGraph, indices: range) -> None:
        self._terms: list[Term] = []
        self._values: dict[str, int | None] = {}  # What each register that the pass has written holds, if known.
        self._leaves: dict[Operand, int] = {}
        # For the instructions that run in every pass: their addresses, and a tensor's indices and extents.
        self._addresses: dict[int, int | None] = {}
        self._axes: dict[int, list[tuple[int | None, int | None]]] = {}
        for index in indices:
            instruction = instructions[index]
            always_runs = not instruction.guard and flow.dominates(flow.block_of[index], flow.block_of[indices[-1]])
            if always_runs and instruction.address:
                self._addresses[index] = self._value(instruction.address.base)
            if always_runs and instruction.opcode == OPCODE:
                _, positions, extents = IndexCheck.of(instruction)
                self._axes[index] = list(zip(map(self._value, positions), map(self._value, extents)))
            self._values.update(dict.fromkeys(instruction.writes, self._result(instruction) if always_runs else None))
        self._widenings: list[int | None] = []
        self._is_fixed: list[bool] = []
        for term in self._terms:
            is_fixed = all(self._is_fixed[source] for source in term.sources)
            self._is_fixed.append(is_fixed and (bool(term.instruction) or self._carried(term) is None))
        for term in self._terms:
            self._widenings.append(self._count_widenings(term))

    def is_strided(self, member: SimpleAccess) -> bool:
        term = self._addresses.get(member.position)
        return term is not None and self._is_linear(term) and "@" not in member.access.arrays[0].symbol

    def axes_at(self, index: int) -> list[Axis]:
        """Returns those of an index check, if all its indices are linear in the pass and all its extents are fixed."""
        axes = []
        for position, extent in self._axes.get(index, ()):
            if position is None or extent is None or not (self._is_linear(position) and self._is_fixed[extent]):
                return []
            axes.append(Axis(position, extent))
        return axes

    def group(self, members: list[SimpleAccess]) -> list[tuple[int, list[SimpleAccess]]]:
        groups: dict[int, list[SimpleAccess]] = collections.defaultdict(list)
        for member in members:
            groups[self._addresses[member.position] or 0].append(member)
        return list(groups.items())

    def entry_test(self, groups: list[tuple[int, list[SimpleAccess]]], axes: Collection[Axis]) -> str:
        passes = [_Pass(self._terms, self._is_fixed, name) for name in ("first", "second", "last")]
        first, second, last = passes
        second.start = lambda term: first.compute(self._next(term))
        last.start = lambda term: last.extrapolate(first.compute(term), second.compute(term))
        tests, wrap_tests = [], []
        for position, extent in axes:
            now, following, limit = map(
                spell, (first.compute(position), second.compute(position), first.compute(extent))
            )
            tests.append(
                _INSIDE_AXIS.format(now, following, limit) + _SAFE_PASSES.format("") * (not self._is_fixed[position])
            )
        for term, members in groups:
            for span in spans_of(members):
                at_first, at_second = (span._replace(address=item.address(term, span)) for item in (first, second))
                stride = f"{load_address(at_second.address, span.space)}mov.u64 %g_value, %g_address;\n"
                tests.append(f"{stride}{span_test(at_first)}{_SAFE_PASSES.format(aligned(span.width))}")
        for term in dict.fromkeys([*(axis.position for axis in axes), *(term for term, _ in groups)]):
            if self._widenings[term]:  # It is linear only until the narrow value wraps.
                expected = last.extrapolate(first.compute(term), second.compute(term))
                bits = 8 * (type_bytes(expected.type) or 0)
                wrap_tests.append(f"setp.eq.and.b{bits} %g_ok, {spell(last.compute(term))}, {expected.name}, %g_ok;\n")
        start = f".reg .f32 %g_real<2>; mov.pred %g_ok, 1; mov.u32 %g_passes, {MOST_PASSES - 1};\n"
        return "".join(["{ ", start, *first.code, *second.code, *tests, *last.code, *wrap_tests, "}\n"])

    def _is_linear(self, term: int) -> bool:
        """Two wraps of 32-bit values could hide each other, so only one such value may be widened."""
        return self._widenings[term] in (0, 1)

    def _value(self, operand: Operand | None) -> int | None:
        match operand:
            case Register(name) if name in self._values:
                return self._values[name]
            case Register(name) | Symbol(name) if "@" in name or (isinstance(operand, Symbol) and name[0] == "%"):
                return None
            case Register() | Symbol() | Immediate(int(), 0):
                if operand not in self._leaves:
                    self._leaves[operand] = self._add(Term(None, operand))
                return self._leaves[operand]
        return None

    def _result(self, instruction: Instruction) -> int | None:
        if not LINEAR.fullmatch(instruction.opcode) or not isinstance(result := instruction.operands[0], Register):
            return None
        sources = [term for operand in instruction.operands[1:] if (term := self._value(operand)) is not None]
        depth = 1 + max((self._terms[source].depth for source in sources), default=0)
        if len(sources) < len(instruction.operands) - 1 or depth > DEEPEST_TERM:
            return None
        return self._add(Term(instruction, result, tuple(sources), depth))

    def _add(self, term: Term) -> int:
        self._terms.append(term)
        return len(self._terms) - 1

    def _carried(self, leaf: Term) -> str | None:
        """Returns the leaf's register, if the loop writes it."""
        return leaf.operand.name if isinstance(leaf.operand, Register) and leaf.operand.name in self._values else None

    def _next(self, leaf: int) -> int:
        """Returns what an induction variable holds at the end of a pass."""
        term = self._values[self._carried(self._terms[leaf]) or ""]
        assert term is not None
        return term

    def _is_induction_variable(self, leaf: Term) -> bool:
        """Says whether each pass adds the same to it."""
        place = self._values[self._carried(leaf) or ""]
        while place is not None and (term := self._terms[place]).instruction:
            moving = [source for source in term.sources if not self._is_fixed[source]]
            allowed = {"mov": term.sources, "add": term.sources, "sub": term.sources[:1], "mad": term.sources[2:]}
            place = moving[0] if len(moving) == 1 and moving[0] in allowed.get(term.instruction.family, ()) else None
        return place is not None and self._terms[place] is leaf

    def _count_widenings(self, term: Term) -> int | None:
        """Returns how many moving values are widened on the way to a term, or None if it is not linear in the pass."""
        if not term.instruction:
            return 0 if self._carried(term) is None or self._is_induction_variable(term) else None
        counts = [count for source in term.sources if (count := self._widenings[source]) is not None]
        family, opcode = term.instruction.family, term.instruction.opcode
        moving = [not self._is_fixed[source] for source in term.sources]
        is_product = family in ("mul", "mad") and all(moving[:2])
        if len(counts) < len(moving) or is_product or (family == "shl" and moving[1]):
            return None
        widens = ".wide." in opcode or (family in ("cvt", "cvta") and not opcode.endswith("global.u64"))
        return sum(counts) + (widens and any(moving[:2]))


class _Pass:
    """Writes the code that computes terms as they will be in one pass, in registers of its own."""

    def __init__(self, terms: list[Term], is_fixed: list[bool], name: str) -> None:
        self._terms, self._is_fixed, self._name = terms, is_fixed, name
        self._results: dict[int, Operand] = {}
        self.code: list[str] = []
        # Gives an induction variable's value at the start of the pass.
        self.start: Callable[[int], Operand] = lambda term: terms[term].operand

    def compute(self, place: int) -> Operand:
        if place not in self._results:
            instruction, operand, sources, _ = self._terms[place]
            if instruction and isinstance(operand, Register):
                operands = ", ".join([spell(self.compute(source)) for source in sources])
                self._results[place] = result = self._register(operand)
                self.code.append(f"{instruction.opcode} {result.name}, {operands};\n")
            else:
                self._results[place] = operand if self._is_fixed[place] else self.start(place)
        return self._results[place]

    def address(self, place: int, span: Span) -> Address:
        base = self.compute(place)
        assert isinstance(base, Register | Symbol)
        return Address(base, span.address.offset)

    def extrapolate(self, first: Operand, second: Operand) -> Register:
        """Returns where a value that goes on like this will be after `%g_passes`."""
        assert isinstance(first, Register)
        count, result, bits = self._register(first), self._register(first), 8 * (type_bytes(first.type) or 0)
        self.code.append(
            f"cvt.u{bits}.u32 {count.name}, %g_passes; sub.s{bits} {result.name}, {spell(second)}, {spell(first)};\n"
            f"mad.lo.s{bits} {result.name}, {result.name}, {count.name}, {spell(first)};\n"
        )
        return result

    def _register(self, like: Register) -> Register:
        name = f"%g_{self._name}_{len(self.code)}_"
        self.code.append(f".reg .{like.type} {name};")
        return Register(name, like.type)


# Takes an index in the first and the second pass, and its extent. It leaves them as `span_test` leaves an address.
_INSIDE_AXIS = """
mov.u64 %g_address, {0}; mov.u64 %g_offset, {0}; mov.u64 %g_value, {1}; mov.u64 %g_limit, {2};
setp.lt.and.u64 %g_ok, %g_offset, %g_limit, %g_ok;
"""
# Takes the second pass's address in `%g_value`. The quotient is found in floats, a little too high, and then corrected.
_SAFE_PASSES = f"""
sub.s64 %g_value, %g_value, %g_address; cvt.u32.u64 %g_low, %g_value; {{}}
not.b64 %g_start, %g_offset; add.s64 %g_start, %g_start, %g_limit; setp.lt.s64 %g_test, %g_value, 0;
selp.b64 %g_start, %g_offset, %g_start, %g_test; abs.s64 %g_value, %g_value;
cvt.rn.f32.u64 %g_real0, %g_value; rcp.approx.ftz.f32 %g_real0, %g_real0; cvt.rn.f32.u64 %g_real1, %g_start;
mul.f32 %g_real0, %g_real0, %g_real1; mul.f32 %g_real0, %g_real0, 1.00001;
min.f32 %g_real0, %g_real0, {MOST_PASSES - 1}.0; cvt.rzi.u32.f32 %g_word, %g_real0;
cvt.u64.u32 %g_best, %g_word; mul.lo.u64 %g_best, %g_best, %g_value; setp.gt.u64 %g_test, %g_best, %g_start;
@%g_test sub.u32 %g_word, %g_word, 1; min.u32 %g_passes, %g_passes, %g_word;
"""
