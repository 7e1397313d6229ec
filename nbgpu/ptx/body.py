"""Parses the statements between a function's braces."""

import dataclasses
import re
from collections.abc import Iterable

from nbgpu.ptx import indices
from nbgpu.ptx.operands import NAME, parse_operands
from nbgpu.ptx.syntax import Body, Instruction, Operand, Register, SourceLine, Symbol, Vector, malformed
from nbgpu.ptx.variables import parse_variables

STATEMENT = re.compile(
    rf"""\s*+(?:
      (?P<brace>[{{}}])
    | \.loc\s+(?P<place>\d{{1,9}}\s+\d{{1,9}}\s+\d{{1,9}})
        (?:\s*,\s*function_name[^,\n]*,\s*inlined_at\s+(?P<caller>\d{{1,9}}\s+\d{{1,9}}\s+\d{{1,9}}))?
    | (?P<label>{NAME})\s*:(?!:)
    | (?P<directive>\.[^;]*);
    | (?://[ ])?  # The only comments that are left are index checks.
      (?:@\s*(?P<guard>!?\s*{NAME})\s+)?(?P<opcode>[a-z][\w.:]*+)(?P<operands>[^;]*);
    | (?P<end>\Z)
    )""",
    re.VERBOSE | re.ASCII,
)
REGISTERS = re.compile(r"\.reg\s*(?:\.v([24])\s*)?\.(\w+)(.*)", re.DOTALL)
IGNORED = (".pragma", ".callprototype", ".calltargets", ".local_maxnreg")
MAX_SCOPE_DEPTH = 256


def parse_body(text: str, first_line: int, files: dict[int, str], register_parameters: Iterable[Register]) -> Body:
    parser = _BodyParser(files)
    parser.scopes[0].registers.update({register.name: register.type for register in register_parameters})
    position, line = 0, first_line
    while True:
        match = STATEMENT.match(text, position)
        rest = text[position : match.end()] if match else text[position:]
        start_line = line + rest.count("\n", 0, len(rest) - len(rest.lstrip()))
        if not match:
            raise malformed(f"cannot read {rest.split(maxsplit=1)[0][:60]!r}", start_line)
        if match["end"] is not None:
            return parser.finish()
        parser.take(match, start_line)
        position, line = match.end(), line + rest.count("\n")


@dataclasses.dataclass
class _Scope:
    """The names that are declared between one pair of braces."""

    suffix: str
    registers: dict[str, str] = dataclasses.field(default_factory=dict)
    register_ranges: dict[str, str] = dataclasses.field(default_factory=dict)
    vectors: dict[str, int] = dataclasses.field(default_factory=dict)
    symbols: set[str] = dataclasses.field(default_factory=set)


class _BodyParser:
    """Flattens nested scopes by giving each one's names a suffix."""

    def __init__(self, files: dict[int, str]) -> None:
        self.files = files
        self.body = Body()
        self.scopes: tuple[_Scope, ...] = (_Scope(""),)
        self.scope_count = 0
        self.trace: tuple[SourceLine, ...] = ()
        self.traces: dict[tuple[str, ...], tuple[SourceLine, ...]] = {}
        self.own_line: SourceLine | None = None  # The latest in the file that the function starts in.
        self.last_label = ""
        # A label may be used before it is defined, so operands wait until all scopes are complete.
        self.pending: list[tuple[re.Match[str], tuple[_Scope, ...], tuple[SourceLine, ...], int]] = []
        self.tables: list[tuple[str, str, tuple[_Scope, ...]]] = []

    def take(self, match: re.Match[str], line: int) -> None:
        scope = self.scopes[-1]
        if match["opcode"] == indices.OPCODE and len(self.trace) == 1 and self.own_line:
            # With `-G`, nothing says where a tensor's `operator()` was inlined.
            self.pending.append((match, self.scopes, (*self.trace, self.own_line), line))
        elif match["opcode"]:
            self.pending.append((match, self.scopes, self.trace, line))
        elif match["place"]:
            self.locate(match["place"], match["caller"])
        elif match["label"]:
            scope.symbols.add(match["label"])
            self.last_label = match["label"] + scope.suffix
            self.body.labels[self.last_label] = len(self.pending)
        elif match["directive"]:
            self.declare(match["directive"], line)
        elif match["brace"] == "{":
            if len(self.scopes) > MAX_SCOPE_DEPTH:
                raise malformed(f"scopes nest more than {MAX_SCOPE_DEPTH} deep", line)
            self.scope_count += 1
            self.scopes += (_Scope(f"@{self.scope_count}"),)
        else:
            self.scopes = self.scopes[:-1] or self.scopes

    def locate(self, place: str, caller: str | None) -> None:
        file, line, _ = key = tuple(place.split())
        callers: tuple[SourceLine, ...] = ()
        if caller:
            caller_key = tuple(caller.split())
            callers = self.traces.get(caller_key) or (self.source_line(*caller_key[:2]),)
        self.traces[key] = (self.source_line(file, line), *callers[: MAX_SCOPE_DEPTH - 1])
        if int(line) or callers:  # Line 0 is code that the compiler merged or moved: stay with the nearest known line.
            self.trace = self.traces[key]
            if not self.own_line or self.trace[-1].file == self.own_line.file:
                self.own_line = self.trace[-1]

    def source_line(self, file: str, line: str) -> SourceLine:
        return SourceLine(self.files.get(int(file), ""), int(line))

    def declare(self, text: str, line: int) -> None:
        scope = self.scopes[-1]
        if match := REGISTERS.match(text):
            for name in "".join(match[3].split()).split(","):
                stem, is_range, _ = name.partition("<")
                (scope.register_ranges if is_range else scope.registers)[stem] = match[2]
                if match[1]:
                    scope.vectors[stem] = int(match[1])
        elif text.startswith(".branchtargets"):
            self.tables.append((self.last_label, text.removeprefix(".branchtargets"), self.scopes))
        elif not text.startswith(IGNORED):
            for variable in parse_variables(text, line):
                scope.symbols.add(variable.name)
                variable.name += scope.suffix
                self.body.variables[variable.name] = variable

    def finish(self) -> Body:
        for label, targets, scopes in self.tables:
            self.body.branch_tables[label] = [_resolve(name.strip(), scopes).name for name in targets.split(",")]
        for match, scopes, trace, line in self.pending:
            operands = _operands(match["operands"], scopes, line)
            guard = _operands(match["guard"], scopes, line)[0] if match["guard"] else None
            if guard is not None and not isinstance(guard, Register):
                raise malformed(f"the guard {match['guard'][:60]} is not a register", line)
            span = (match.end() - len(match[0].lstrip()), match.end())
            self.body.instructions.append(Instruction(match["opcode"], operands, guard, trace, line, span))
        return self.body


def _operands(text: str, scopes: tuple[_Scope, ...], line: int) -> tuple[Operand, ...]:
    operands = parse_operands(text, lambda name: _resolve(name, scopes), line)
    return tuple(_split_vector(operand, scopes) for operand in operands)


def _resolve(name: str, scopes: tuple[_Scope, ...]) -> Register | Symbol:
    stem = name.partition(".")[0]
    for scope in reversed(scopes):
        if kind := scope.registers.get(stem) or scope.register_ranges.get(stem.rstrip("0123456789")):
            return Register(name + scope.suffix, kind)
        if name in scope.symbols:
            return Symbol(name + scope.suffix)
    return Symbol(name)


def _split_vector(operand: Operand, scopes: tuple[_Scope, ...]) -> Operand:
    """Spells out a `.v2` or `.v4` register as its components."""
    if isinstance(operand, Register):
        name = operand.name.partition("@")[0]
        for scope in reversed(scopes):
            if count := scope.vectors.get(name):
                return Vector(tuple(_resolve(f"{name}.{component}", scopes) for component in "xyzw"[:count]))
    return operand
