"""Puts together the guarded copy of one kernel."""

import collections
import re

from nbgpu.ptx import indices
from nbgpu.ptx.analysis.dominators import branch_targets
from nbgpu.ptx.guards.bounds import BoundsPassing
from nbgpu.ptx.guards.bulk import Rule
from nbgpu.ptx.guards.calls import Calls, is_literal
from nbgpu.ptx.guards.checks import LOOKUP_REGISTERS, Checks
from nbgpu.ptx.guards.hoisting import VersionedLoop, find_loops
from nbgpu.ptx.guards.layout import FIND, FUNCTIONS, STACK_ROOM, Guarded
from nbgpu.ptx.guards.merging import batches, merged_guard, postponed_checks
from nbgpu.ptx.guards.notes import PASSES_BEFORE_POLLING, Notes
from nbgpu.ptx.guards.spelling import opposite, spell
from nbgpu.ptx.guards.survey import AccessGuard, Guards, GuardSurvey
from nbgpu.ptx.matrices import WHOLE_WARP_FAMILIES
from nbgpu.ptx.opcode import Effect
from nbgpu.ptx.program import Function
from nbgpu.ptx.syntax import Address, Body, Instruction, Register, Symbol, Variable

OLDEST_VERSION = (8, 1)  # It lets the parameters pass 4 KB.
# The pragma applies to the next load, which may now be a guard's.
ANNOTATIONS = re.compile(r'^[ \t]*\.loc\s.*$|\.pragma\s+"used_bytes_mask[^;]*;', re.MULTILINE)


def guard(survey: GuardSurvey, is_repeat: bool = False) -> Guarded:
    """Returns the guarded copy. With `is_repeat`, for a launch like a clean one, it lacks the repeatable guards."""
    program, kernel = survey.program, survey.kernel
    variables = [item for name, item in program.variables.items() if name in survey.reachable]
    # Variables stay where they are, since pointers to them may be stored anywhere.
    borrowed = [item.name for item in variables if item.space in ("global", "const") and not _is_copyable(item)]
    guarded, bounds = Guarded(borrowed=borrowed, is_recursive=survey.is_recursive), BoundsPassing(survey)
    notes = Notes(guarded, must_finish=survey.must_finish)
    lines = [".version {}.{}".format(*max(program.version, OLDEST_VERSION)), f".target {program.target}"]
    lines += [".address_size 64", notes.declarations()]
    lines += [f".visible .global .align 8 .u64 {STACK_ROOM};"] * survey.is_recursive
    if program.address_taken:
        lines.append(f".visible .global .align 8 .u64 {FUNCTIONS}[{len(program.address_taken)}];")
        borrowed.append(FUNCTIONS)
    external = survey.reachable - program.functions.keys() - {"vprintf", "__assertfail"}
    lines += [f"{header};" for name, header in program.prototypes.items() if name in external]
    lines += [f"{bounds.header(function)};" for function in survey.functions if function is not kernel]
    lines += [_declaration(item, item.name in borrowed) for item in variables]
    for function in sorted(survey.functions, key=lambda function: function is kernel):
        guards = survey.repeats.remaining if is_repeat and function is kernel else survey.guards[function]
        lines.append(f"{bounds.header(function)}\n{{{_Rewriter(survey, function, guards, bounds, notes).body()}}}")
    guarded.text = _with_shared_aligned("\n".join(lines) + "\n", survey, variables)
    return guarded


def _with_shared_aligned(text: str, survey: GuardSurvey, variables: list[Variable]) -> str:
    """Declares shared arrays aligned for wide loads, if that moves none of them.

    The assembler assumes so by itself, but only for an array whose address no guard looks at.
    """
    inner = (item for function in survey.functions for item in function.body.variables.values())
    if any(item.space == "shared" and item.size_bytes % 16 for item in (*variables, *inner)):
        return text
    return re.sub(r"\.shared\s+\.align\s+[1248]\b", ".shared .align 16", text)


def _is_copyable(variable: Variable) -> bool:
    return is_literal(variable.name) and not re.search(r"(?<!\w)[A-Za-z_$]", variable.initializer)


def _declaration(variable: Variable, is_borrowed: bool) -> str:
    if variable.is_external or (variable.initializer and not is_borrowed):
        return f"{variable.declaration};"
    return f".{variable.space} .align {variable.alignment} .b8 {variable.name}[{max(variable.size_bytes, 1)}];"


class _Rewriter:
    """Adds its guards to one function."""

    def __init__(
        self, survey: GuardSurvey, function: Function, guards: Guards, bounds: BoundsPassing, notes: Notes
    ) -> None:
        self._survey, self._function, self._guards = survey, function, guards
        self._bounds, self._notes = bounds, notes
        self._instructions, self._flow = function.body.instructions, survey.flows[function]
        self._checks = Checks(notes, survey.program.reaches_other_blocks)
        self._calls = Calls(survey, function, bounds, notes)
        self._last_stores = _last_parameter_stores(function.body)

    def body(self) -> str:
        function, notes = self._function, self._notes
        loops = [] if notes.must_finish else find_loops(function, self._flow, self._guards)
        pieces, index, position = [], 0, 0
        for loop in sorted(loops, key=lambda loop: loop.indices.start):
            earlier = range(index, loop.indices.start), range(position, loop.text.start)
            pieces += [self._rewrite(*earlier, self._guards), self._both_copies(loop)]
            index, position = loop.indices.stop, loop.text.stop
        rest = range(index, len(self._instructions)), range(position, len(function.text))
        whole = "".join([*pieces, self._rewrite(*rest, self._guards)])
        whole = self._bounds.with_prototypes(ANNOTATIONS.sub("", whole))
        start = notes.beginning() + ".reg .b32 %g_passes; .reg .b64 %g_kept<2>;\n" + LOOKUP_REGISTERS * (FIND in whole)
        # The bounds are loaded once the frame has been declared, and before any label.
        split = declarations.end() if (declarations := re.match(r"(\s*\.[^;]*;)*", whole)) else 0
        return f"{whole[:split]}{start}{self._bounds.loads(function, whole)}{whole[split:]}{notes.ending(whole)}"

    def _both_copies(self, loop: VersionedLoop) -> str:
        """The guarded copy runs one pass, and then the fast one as many as the entry test allows."""
        notes, closing = self._notes, self._instructions[loop.indices[-1]]
        stretch = loop.indices[:-1], range(loop.text.start, closing.span[0])
        kept = (index for index in loop.indices if index in self._guards and index not in loop.hoisted)
        others = {index: self._guards[index] for index in kept}
        fast = self._rewrite(*stretch, others)
        test, again, end = notes.label(), notes.label(), notes.label()
        for label in re.findall(r"(?m)^\s*([\w$]+)\s*:(?!:)", self._function.text[loop.text.start : loop.text.stop]):
            fast = re.sub(rf"(?<![\w$%.]){re.escape(label)}(?![\w$])", f"{label}_fast", fast)
        leave = f"@{opposite(closing.guard)} bra {end};\n" if closing.guard else ""
        has_more = f"setp.ne.and.u32 %g_test, %g_passes, 0, {spell(closing.guard)};" if closing.guard else ""
        return (
            f"{self._rewrite(*stretch, self._guards)}{leave}"
            f"{test}: {notes.poll(PASSES_BEFORE_POLLING // 2)}{loop.entry_test}"
            f"@!%g_ok bra {spell(closing.operands[0])};\n"
            f"{again}: {fast}{has_more or 'setp.ne.u32 %g_test, %g_passes, 0;'}\n"
            f"sub.u32 %g_passes, %g_passes, 1; @%g_test bra {again};\n{leave}bra {test};\n{end}:\n"
        )

    def _rewrite(self, indices: range, stretch: range, guards: Guards) -> str:
        """Returns a `stretch` of the text, which holds the instructions at `indices`."""
        text, body, notes = self._function.text, self._function.body, self._notes
        merged = self._merged(indices, guards)
        pieces, position = [], stretch.start
        held: dict[int, str] = collections.defaultdict(str)
        is_whole = False  # Whether no lane can have left the warp since the last vote.
        for index in indices:
            instruction = self._instructions[index]
            start, end = instruction.span
            before, replacement = self._guarded(index, text[start:end], {} if index in merged else guards)
            is_whole &= self._flow.blocks[self._flow.block_of[index]].start != index and instruction.family != "call"
            if instruction.family in WHOLE_WARP_FAMILIES and not notes.must_finish:
                before = before if is_whole else notes.whole_warp() + before
                is_whole = not instruction.guard
            elif before or merged.get(index):
                is_whole = False
            if before and instruction.guard:
                skip = notes.label()
                before = f"@{opposite(instruction.guard)} bra {skip};\n{before}{skip}:\n"
            if notes.must_finish:
                before, replacement = self._skippable(instruction, before, replacement)
            if any(target <= index for target in branch_targets(body, instruction)):
                before, replacement = self._polling(instruction, replacement)
            if index in self._last_stores and not before:
                held[self._last_stores[index]] += replacement
                replacement = ""
            pieces += [text[position:start], merged.get(index, before), held.pop(index, ""), replacement]
            position = end
        return "".join(pieces) + text[position : stretch.stop]

    def _merged(self, indices: range, guards: Guards) -> dict[int, str]:
        """Returns the code that goes before each instruction whose guard moves, or takes in others."""
        body, checks = self._function.body, self._checks
        found = () if self._notes.must_finish else batches(body, self._flow, guards, indices)
        by_start = {batch[0].position: batch for batch in found}
        postponed = postponed_checks(body, self._flow, guards, indices, by_start)
        merged = {index: "".join(map(checks.indexing, indexings)) for index, indexings in postponed.items()}
        for start, batch in by_start.items():
            merged |= {member.position: "" for member in batch}
            merged[start] = merged_guard(postponed.get(start, ()), batch, checks, self._notes)
        return merged

    def _guarded(self, index: int, text: str, guards: Guards) -> tuple[str, str]:
        """Returns the code that goes before an instruction, and the instruction itself."""
        instruction, notes = self._instructions[index], self._notes
        site = self._survey.site(self._function, instruction, "trap")
        if instruction.family == "trap":
            return notes.fail(site), ""
        # An index check is a comment, which would swallow any code that we put after it.
        before, text = self._calls.rewrite(instruction, "" if instruction.opcode == indices.OPCODE else text)
        for item in guards.get(index, ()):
            if isinstance(item, Rule):
                test = f"{item.code} cvt.s64.s32 %g_offset, %g_word;"
                before += notes.unless(test, site._replace(kind=item.name), "%g_offset")
                continue
            assert isinstance(item, AccessGuard)  # An index's guard is among those that `_merged` writes.
            if item.is_waived:
                skip = notes.label()
                before, text = before + self._checks.waived(item, skip), f"{text} {skip}:\n"
                continue
            before += self._checks.access(item)
            if instruction.family in ("ldmatrix", "stmatrix") and not item.memory.space:
                before += self._checks.in_shared(item)
            before += notes.whole_warp() * (instruction.family in WHOLE_WARP_FAMILIES)
        return before, text

    def _polling(self, branch: Instruction, text: str) -> tuple[str, str]:
        """For a branch that closes a loop."""
        if not (self._notes.must_finish and branch.guard):
            return self._notes.poll(), text
        end = self._notes.label()
        return f"{self._notes.poll()}@%g_is_stopped bra {end};\n", f"{text} {end}:\n"

    def _skippable(self, instruction: Instruction, before: str, text: str) -> tuple[str, str]:
        """For a program that must finish. A wait that is skipped counts as over."""
        is_asynchronous = _is_asynchronous(instruction)
        if not (before or is_asynchronous) or not text:
            return before, text
        skip, result = self._notes.label(), instruction.operands[0]
        is_wait = is_asynchronous and isinstance(result, Register) and result.type == "pred"
        before = f"mov.pred %g_skips, {'%g_is_finishing' if is_asynchronous else 0};\n{before}"
        before += f"@%g_skips mov.pred {spell(result)}, 1;\n" * is_wait
        return f"{before}@%g_skips bra {skip};\n", f"{text} {skip}:\n"


def _is_asynchronous(instruction: Instruction) -> bool:
    """Says whether it starts, signals or awaits work that other threads take part in."""
    opcode = instruction.decoded
    if opcode.name.startswith("mbarrier."):
        return opcode.name != "mbarrier.init"
    return opcode.does(Effect.ASYNC) and not opcode.does(Effect.COLLECTIVE)


def _last_parameter_stores(body: Body) -> dict[int, int]:
    """Gives each store to a parameter the index of the last one that it can wait for.

    The assembler loses a narrow field if a branch, such as a guard's, parts its store from its neighbor's.
    """
    labeled, found = set(body.labels.values()), {}
    last: dict[str, int] = {}
    next_write: dict[str, int] = {}
    for index, instruction in reversed(list(enumerate(body.instructions))):
        if index + 1 in labeled or instruction.family in ("bra", "brx", "call", "ret"):
            last.clear()
        match instruction.decoded.name, instruction.decoded.space, instruction.guard, instruction.operands:
            case "st", "param", None, (Address(Symbol(name)), _):
                if name not in last or any(next_write.get(item, last[name]) < last[name] for item in instruction.reads):
                    last[name] = index
                found[index] = last[name]
        next_write.update(dict.fromkeys(instruction.writes, index))
    return found
