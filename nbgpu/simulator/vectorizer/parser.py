"""Reads the IR that `native` writes. It knows only the forms that vector code can run."""

import functools
import itertools
import re
from collections.abc import Mapping
from typing import NamedTuple

from nbgpu.native.functions import INLINE

TYPE = r"(?:i\d+|float|double)"
OPERAND = r"(?:%[\w.]+|\d\w*)"
TYPED = rf"{TYPE} {OPERAND}"
ARITHMETIC = re.compile(
    rf"(?:f?add|f?sub|f?mul|[usf]div|[us]rem|and|or|xor|shl|[la]shr|[if]cmp \w+) {TYPED}, {OPERAND}"
    rf"|(?:trunc|[sz]ext|fp(?:ext|trunc|to[su]i)|[su]itofp|bitcast) {TYPED} to {TYPE}"
    rf"|(?:fneg|select) {TYPED}(?:, {TYPED})*"
    rf"|call {TYPE} @llvm\.[\w.]+\({TYPED}(?:, {TYPED})*(?:, i1 false)?\)"
)
OPERANDS = re.compile(rf"({TYPE}|,) ({OPERAND})")
COUNTING_FLAG = re.compile(r"(@llvm\.ct[lt]z\..*), i1 0\)")
HINT = re.compile(r".*; (stride|false|uniform|streaming|miss) (.*)")
ACCESS = re.compile(rf"(load|store) ({TYPE}) ?({OPERAND})?, {TYPE}\* ({OPERAND})")
POINTER = re.compile(rf"inttoptr i64 ({OPERAND}) to {TYPE}\*")
WORD = re.compile(rf"getelementptr inbounds i64, i64\* {OPERAND}, i64 (\d+)|bitcast i64\* ({OPERAND}) to {TYPE}\*")
CALL = re.compile(r'(?:(%[\w.]+) = )?call (\w+) @"([^"]+)"\((.*)\)')
BRANCH = re.compile(rf"br (?:i1 ({OPERAND}), label %([\w.]+), )?label %([\w.]+)(, !prof)?")
LOCAL_NAME = re.compile(r"%[vabp]\d+|^b\d+(?=:)", re.MULTILINE)
ENTRY = "entry"


class IrOperand(NamedTuple):
    kind: str
    text: str


class IrVariable(NamedTuple):
    """A variable: on the function's stack, or a word of its `Exclusive` parameter."""

    name: str | int
    kind: str


class IrStatement(NamedTuple):
    """One instruction. Beside LLVM's opcodes there are `get` and `set` for variables, and those of the hints."""

    opcode: str
    result: str = ""
    operands: tuple[IrOperand, ...] = ()
    text: str = ""  # Arithmetic, with `{}` for each operand; or what a load gives.
    reads: tuple[IrVariable, ...] = ()
    writes: tuple[IrVariable, ...] = ()


class ParsedBlock(NamedTuple):
    """It returns if it has no successors. Of two, it takes the first if `condition` holds. None is an unlikely one."""

    statements: list[IrStatement]
    successors: tuple[str | None, ...]
    condition: str = ""


class ParsedFunction:
    """Owns the text of one function's blocks, and parses each when it is first asked for."""

    def __init__(self, definitions: Mapping[str, str], name: str) -> None:
        self._definitions, self._lines = definitions, dict[str, list[str]]()
        self._addresses: dict[str, str] = {}
        self._words: dict[str, int] = {}
        self._copies = itertools.count()
        self._add_blocks(ENTRY, definitions[name].partition("\n")[2])
        self.block = functools.cache(self._parse_block)

    def _add_blocks(self, first: str, text: str) -> None:
        parts = re.split(r"\n([\w.]+):\n", text)
        self._lines |= zip([first, *parts[1::2]], map(str.splitlines, parts[::2]))

    def _parse_block(self, label: str) -> ParsedBlock | None:
        """Returns None for a block that only scalar code can run."""
        *lines, last = self._lines[label]
        statements: list[IrStatement] = []
        for number, line in enumerate(lines):
            if call := CALL.fullmatch(line):
                callee = self._inline(call, [*lines[number + 1 :], last])
                return ParsedBlock(statements, (callee,)) if callee else None
            if (parsed := self._parse_line(line)) is None:
                return None
            statements += parsed
            if parsed and parsed[0].opcode == "miss":
                return ParsedBlock(statements, ())
        if not (branch := BRANCH.match(last)):
            return ParsedBlock(statements, ()) if last == "ret void" else None
        condition, taken, other, is_unlikely = branch.groups()
        if condition in (None, "0", "1"):
            return ParsedBlock(statements, (taken if condition == "1" else other,))
        return ParsedBlock(statements, (None if is_unlikely else taken, other), condition)

    def _parse_line(self, line: str) -> list[IrStatement] | None:
        result, _, text = line.rpartition(" = ")
        if ARITHMETIC.fullmatch(text := COUNTING_FLAG.sub(r"\1, i1 false)", text)):
            return [_arithmetic(result, text)]
        if found := ACCESS.match(text):
            return self._access(result, *found.groups(""))
        if found := POINTER.fullmatch(text):
            self._addresses[result] = found[1]
        elif found := WORD.fullmatch(text):
            self._words[result] = int(found[1]) if found[1] else self._words[found[2]]
        elif found := HINT.fullmatch(text):
            return [IrStatement(found[1], result, tuple(IrOperand(*item) for item in OPERANDS.findall(found[2])))]
        elif text.startswith("; keep"):
            words = (word.split(":") for word in text.split()[2:])
            return [IrStatement("keep", reads=tuple(IrVariable(int(slot), kind) for slot, kind in words))]
        elif text.startswith("ptrtoint") and "@" in text:
            return [IrStatement("ptrtoint", result, text=text)]
        elif not text.startswith("alloca"):
            return None
        return []

    def _access(self, result: str, opcode: str, kind: str, value: str, pointer: str) -> list[IrStatement]:
        stored = (IrOperand(kind, value),) if value else ()
        if pointer in self._addresses:
            return [IrStatement(opcode, result, (IrOperand("i64", self._addresses[pointer]), *stored), kind)]
        slots = (IrVariable(self._words.get(pointer, pointer), kind),)
        return [IrStatement("set", operands=stored, writes=slots) if value else IrStatement("get", result, reads=slots)]

    def _inline(self, call: re.Match[str], rest: list[str]) -> str | None:
        """Adds a copy of a function's blocks, which go on to the `rest` of the caller's. Returns its first label."""
        result, kind, name, arguments = call.groups("")
        header, _, body = self._definitions.get(name, "").partition("\n")
        if INLINE not in header:
            return None
        copy = next(self._copies)
        given = {f"%p{number}": item.split()[-1] for number, item in enumerate(filter(None, arguments.split(", ")))}
        start, end, returned = f"start.{copy}", f"end.{copy}", f"%returned.{copy}"
        body = LOCAL_NAME.sub(lambda found: given.get(found[0], f"{found[0]}.{copy}"), body)
        leaving = rf"store \1, {kind}* {returned}\n" * bool(result) + f"br label %{end}"
        self._add_blocks(start, re.sub(r"^ret (.*)", leaving, body, flags=re.MULTILINE))
        self._lines[end] = [f"{result} = load {kind}, {kind}* {returned}"] * bool(result) + rest
        return start


def _arithmetic(result: str, text: str) -> IrStatement:
    operands: list[IrOperand] = []

    def note(found: re.Match[str]) -> str:
        operands.append(IrOperand(operands[0].kind if found[1] == "," else found[1], found[2]))
        return f"{found[1]} {{}}"

    template = OPERANDS.sub(note, text)
    return IrStatement(text.partition(" ")[0], result, tuple(operands), template)
