"""Gives a kernel the parameter with its launch's number and sizes, and passes those on to the functions it calls."""

import re

from nbgpu.ptx.guards.layout import BEFORE, looks_up
from nbgpu.ptx.guards.spelling import predicated, spell
from nbgpu.ptx.guards.survey import AccessGuard, GuardSurvey
from nbgpu.ptx.program import Function
from nbgpu.ptx.syntax import Instruction, Symbol, Vector

BOUNDS = "nbgpu_bounds"
PROTOTYPE = re.compile(r"(\.callprototype\s*(?:\([^)]*\))?\s*_\s*)(?:\(([^)]*)\))?")


class BoundsPassing:
    """The registers that hold a launch's number and its arrays. Callees get theirs in a last parameter.

    A first one would move the callee's own arguments to R12 and up. The assembler of CUDA 13.0 stages a divergent
    shuffle's operands there, and overwrites its mask.
    """

    def __init__(self, survey: GuardSurvey) -> None:
        self._survey, self._looks_up = survey, False
        callees = (function for function in survey.functions if function is not survey.kernel)
        guards = (group for function in callees for group in survey.guards[function].values())
        arrays = (array for group in guards for item in group if isinstance(item, AccessGuard) for array in item.arrays)
        offsets = sorted({array.offset for array in arrays if array.space == "argument"})
        self._passed = ["%g_launch", "%g_stack_top", *["%g_stack_start"] * survey.is_recursive]
        self._passed += [f"%g_{part}_{offset}" for offset in offsets for part in ("start", "size")]

    def header(self, function: Function) -> str:
        pattern = rf"(?<![\w$.])({re.escape(function.name)}(?![\w$])\s*)(?:\(([^)]*)\))?"
        if function is not self._survey.kernel:
            return re.sub(pattern, lambda match: self._with_bounds(match, BOUNDS), function.header, count=1)
        last = f".param .align 8 .b8 {BOUNDS}[{8 + 8 * len(self._survey.bounded)}]"
        return re.sub(pattern, lambda match: _listed(match[1], match[2], last), function.header, count=1)

    def with_prototypes(self, body: str) -> str:
        return PROTOTYPE.sub(lambda match: self._with_bounds(match, "_"), body)

    def loads(self, function: Function, body: str) -> str:
        """Returns the code that begins a function. The kernel's must be asked for last."""
        self._looks_up |= looks_up(body)
        if function is self._survey.kernel:
            return self._kernel_loads(body)
        loads = "".join(f"ld.param.u64 {name}, [{BOUNDS}+{8 * index}];\n" for index, name in enumerate(self._passed))
        return f".reg .b64 {', '.join(self._passed[1:])};\n{loads}"

    def passed_by(self, instruction: Instruction, target: str) -> str:
        """Returns the call, to `target`, with the bounds among its arguments."""
        operands, place = list(map(spell, instruction.operands)), int(instruction.has_result)
        given = instruction.operands[place + 1 : place + 2]
        arguments = given[0].items if given and isinstance(given[0], Vector) else None
        end = place + 1 + (arguments is not None)
        operands[place:end] = [target, spell(Vector((*(arguments or ()), Symbol("nbgpu_passed")), "("))]
        stores = "".join(
            f"st.param.b64 [nbgpu_passed+{8 * index}], {name};\n" for index, name in enumerate(self._passed)
        )
        call = f"{predicated(instruction.guard)}{instruction.opcode} {', '.join(operands)};"
        return f"{{ {self._parameter('nbgpu_passed')};\n{stores}{call} }}"

    def _parameter(self, name: str) -> str:
        return f".param .align 8 .b8 {name}[{8 * len(self._passed)}]"

    def _with_bounds(self, match: re.Match[str], name: str) -> str:
        return _listed(match[1], match[2], self._parameter(name))

    def _kernel_loads(self, body: str) -> str:
        kernel, bounded = self._survey.kernel, self._survey.bounded
        places = {offset: f"[{BOUNDS}+{8 + 8 * index}]" for index, offset in enumerate(bounded)}
        code = [f".reg .b64 %g_stack_top, %g_stack_start; ld.param.u64 %g_launch, [{BOUNDS}];\n"]
        for offset in sorted(set(map(int, re.findall(r"%g_size_(\d+)", body)))):
            code.append(f".reg .b64 %g_size_{offset}; ld.param.u64 %g_size_{offset}, {places[offset]};\n")
        for offset in sorted(set(map(int, re.findall(r"%g_start_(\d+)", body)))):
            first, name = [item for item in zip(kernel.parameter_offsets, kernel.parameters) if item[0] <= offset][-1]
            start, size = f"%g_start_{offset}", f"%g_size_{offset}"
            code.append(f".reg .b64 {start}; ld.param.u64 {start}, [{name.name}+{offset - first}];\n")
            if before := places.get(offset + BEFORE):
                code.append(f"ld.param.u64 %g_limit, {before}; sub.s64 {start}, {start}, %g_limit;\n")
                code.append(f"add.s64 {size}, {size}, %g_limit;\n")
        if self._survey.is_recursive:
            code.append("stacksave.u64 %g_stack_start;\n")
        if frame := next((item for item in kernel.body.variables.values() if item.space == "local"), None):
            code.append(
                f"mov.u64 %g_stack_top, {frame.name}; add.s64 %g_stack_top, %g_stack_top, {frame.size_bytes};\n"
            )
        else:
            code.append("stacksave.u64 %g_stack_top;\n" if self._looks_up else "mov.u64 %g_stack_top, 0;\n")
        return "".join(code)


def _listed(start: str, *parameters: str | None) -> str:
    return f"{start}({', '.join(item for item in parameters if item and item.strip())})"
