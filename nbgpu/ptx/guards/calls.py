"""The guards of calls: `assert`, `printf`, pointers to functions and the stack's depth."""

import re

from nbgpu.ptx.analysis.dominators import callee_of
from nbgpu.ptx.guards.bounds import BoundsPassing
from nbgpu.ptx.guards.layout import (
    BAD_STRING,
    FUNCTIONS,
    PRINTF,
    PRINTF_BYTES,
    STACK_ROOM,
    GuardedArray,
    GuardSite,
)
from nbgpu.ptx.guards.notes import Notes
from nbgpu.ptx.guards.origins import arguments_of, stored_arguments
from nbgpu.ptx.guards.spelling import call, predicated, spell
from nbgpu.ptx.guards.survey import GuardSurvey
from nbgpu.ptx.program import Function
from nbgpu.ptx.syntax import Address, Immediate, Instruction, Operand, Symbol
from nbgpu.ptx.variables import initial_values

PRINTS_STRING = re.compile(r"%[^%a-gi-km-yA-KM-Z]*[jt]?s")


class Calls:
    """Rewrites the calls of one function."""

    def __init__(self, survey: GuardSurvey, function: Function, bounds: BoundsPassing, notes: Notes) -> None:
        self._survey, self._function, self._bounds, self._notes = survey, function, bounds, notes
        self._stored = stored_arguments(function)
        self._kept = {  # The arguments that guards look at, with the registers that hold them meanwhile.
            name: f"%g_kept{number}"
            for instruction in function.body.instructions
            if callee_of(instruction) in ("__assertfail", "vprintf")
            for number, name in enumerate(arguments_of(instruction)[:2])
        }

    def rewrite(self, instruction: Instruction, text: str) -> tuple[str, str]:
        """Returns the code that goes before any instruction, and the instruction itself."""
        program = self._survey.program
        match instruction.family, instruction.operands:
            case "st", (Address(Symbol(name)), value) if name in self._kept:
                return "", f"mov.b64 {self._kept[name]}, {spell(value)};"
            case "mov", (result, Symbol(name)) if name in program.address_taken:
                # A pointer always holds the plain function's address, so that both copies can use what either stored.
                load = f"ld.global.u64 {spell(result)}, {self._plain_address(name)};"
                return "", predicated(instruction.guard) + load
            case "call", _:
                return self._call(instruction, text)
        return "", text

    def _call(self, instruction: Instruction, text: str) -> tuple[str, str]:
        callee, site = callee_of(instruction), self._survey.site(self._function, instruction, "call")
        if callee == "__assertfail":
            return self._assert(instruction, site._replace(kind="assert")), ""
        if callee == "vprintf":
            stores = "".join(
                f"st.param.b64 [{spell(Symbol(name))}], {self._kept[name]}; " for name in arguments_of(instruction)
            )
            return self._printf(instruction, site), stores + text.replace("vprintf", PRINTF, 1)
        if callee and callee not in self._survey.program.functions:
            return "", text
        before = ""
        if self._survey.is_recursive:
            test = "stacksave.u64 %g_start; sub.s64 %g_start, %g_stack_start, %g_start;\n"
            test += f"ld.global.u64 %g_limit, [{STACK_ROOM}]; setp.lt.s64 %g_test, %g_start, %g_limit;"
            before = self._notes.unless(test, site._replace(kind="stack"))
        if callee:
            return before, self._bounds.passed_by(instruction, self._survey.program.functions[callee].name)
        pointer, test = spell(instruction.operands[instruction.has_result]), "mov.u64 %g_best, 0;\n"
        for name in self._survey.program.address_taken:
            test += f"ld.global.u64 %g_start, {self._plain_address(name)}; setp.eq.u64 %g_test, %g_start, {pointer};\n"
            test += f"@%g_test mov.u64 %g_best, {name};\n"
        before += self._notes.unless(f"{test}setp.ne.u64 %g_test, %g_best, 0;", site)
        return before, self._bounds.passed_by(instruction, "%g_best")

    def _plain_address(self, function: str) -> str:
        return f"[{FUNCTIONS}+{8 * self._survey.program.address_taken.index(function)}]"

    def _assert(self, instruction: Instruction, site: GuardSite) -> str:
        """The compiler may merge the calls of several asserts, so the message is told by its address."""
        code = self._notes.pick(site._replace(condition="..."))
        for array in self._arrays(instruction, 0)[0]:
            if (condition := self._text_of(array)) is not None:
                code += f"cvta.{array.space}.u64 %g_start, {array.symbol}; setp.eq.u64 %g_test, %g_start, %g_kept0;\n"
                code += f"@%g_test {self._notes.pick(site._replace(condition=condition))}"
        return code + self._notes.fail(None)

    def _printf(self, instruction: Instruction, site: GuardSite) -> str:
        code, (lists, is_unknown) = "", self._arrays(instruction, 1)
        has_none = not any(item.space == "local" for item in self._function.body.variables.values())
        has_none |= self._argument(instruction, 1) == Immediate(0)
        if has_none or not is_unknown:
            size_bytes = max((array.size_bytes for array in lists), default=0)
            test = f"{call(PRINTF_BYTES, ['%g_kept0'], ['%g_start'])}setp.le.u64 %g_test, %g_start, {size_bytes};"
            code = self._notes.unless(test, site._replace(kind="format"))
        formats, is_unknown = self._arrays(instruction, 0)
        texts = list(map(self._text_of, formats))
        if is_unknown or any(text is None or PRINTS_STRING.search(text) for text in texts):
            search = call(BAD_STRING, ["%g_kept0", "%g_kept1", "%g_launch", "%g_stack_top"], ["%g_best"])
            site = site._replace(kind="reads", width=1, element_bytes=1)
            code = self._notes.unless(f"{search}setp.eq.u64 %g_test, %g_best, 0;", site, "%g_best") + code
        return code

    def _argument(self, instruction: Instruction, number: int) -> Operand | None:
        return next((value for _, value in self._stored[arguments_of(instruction)[number]]), None)

    def _arrays(self, instruction: Instruction, number: int) -> tuple[list[GuardedArray], bool]:
        return self._survey.origins.arrays(self._function, self._argument(instruction, number))

    def _text_of(self, array: GuardedArray) -> str | None:
        variable = self._survey.program.variables.get(array.symbol)
        if not variable or not is_literal(variable.name):
            return None
        content = bytes(value & 255 for value in initial_values(variable) if isinstance(value, int))
        return content.partition(b"\0")[0].decode(errors="replace")


def is_literal(symbol: str) -> bool:
    """Strings and the math library's tables never change, so the guarded copy can have its own."""
    return symbol.startswith(("$", "__unnamed", "__cudart", "__const_$", "assertMessage", "printfFormat"))
