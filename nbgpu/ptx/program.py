"""Parses a PTX module. A function's body is parsed on first use, since a GPU launch needs only its parameters."""

import functools
import math
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from nbgpu.ptx import indices
from nbgpu.ptx.analysis.provenance import Root
from nbgpu.ptx.body import parse_body
from nbgpu.ptx.operands import NAME
from nbgpu.ptx.syntax import Body, Register, Variable, malformed
from nbgpu.ptx.variables import parse_variables
from nbgpu.sizes import round_up

ESCAPE = re.compile(rb"\\(?:([0-3][0-7]{2})|\\)")
COMMENT_OR_STRING = re.compile(r'//[^\n]*|/\*.*?(?:\*/|\Z)|"(?>(?:[^"\\\n]|\\.)*)"?', re.DOTALL)
ITEM = re.compile(
    rf"""\s*+(?:
      \.version\s+(?P<major>\d{{1,4}})\.(?P<minor>\d{{1,4}})
    | \.address_size\s+\d+
    | \.target\s+(?P<target>\w+)(?>(?:\s*,\s*\w+)*)
    | \.file\s+(?P<file>\d{{1,9}})\s+"(?P<path>(?>(?:[^"\\\n]|\\.)*))"(?>(?:\s*,\s*\d+)*)
    | \.section\s+\.(?P<section>\w+)\s*\{{(?P<contents>[^}}]*)\}}
    | (?:\.(?:visible|extern|weak)\s+)?\.(?P<kind>entry|func)\s*+(?:\.attribute\s*\([^)]*\)\s*+)?
        (?:\((?P<results>[^)]*)\)\s*+)?(?P<name>{NAME})\s*+(?:\((?P<parameters>[^)]*)\))?
        (?P<directives>(?>(?:\.pragma[^;]*;|[^{{;])*))(?P<opener>[{{;])
    | \.alias\s+(?P<alias>{NAME})\s*,\s*(?P<original>{NAME})\s*;
    | \.pragma[^;]*;
    | (?P<variable>\.[^;]*);
    | (?P<end>\Z)
    )""",
    re.VERBOSE | re.ASCII,
)
MOVED = re.compile(rf"mov\.\w+\s+[^,;]{{1,99}},\s*({NAME})")
BRACE = re.compile(r"[{}]")
DIRECTIVE = re.compile(r"\.(\w+)([\s\d,]*)")


@dataclass(eq=False)
class Function:
    """A kernel or a device function."""

    name: str
    is_kernel: bool
    parameters: list[Variable]
    results: list[Variable]
    directives: dict[str, tuple[int, ...]]  # Such as `maxntid`, from `__launch_bounds__`.
    text: str  # The body.
    line: int  # Where the body starts.
    files: dict[int, str]
    header: str

    @functools.cached_property
    def body(self) -> Body:
        in_registers = [
            Register(item.name, item.type) for item in self.parameters + self.results if item.space == "reg"
        ]
        return parse_body(self.text, self.line, self.files, in_registers)

    @functools.cached_property
    def parameter_offsets(self) -> list[int]:
        """Where each parameter lies among a kernel's packed arguments, and lastly where they end."""
        offsets, end = [], 0
        for parameter in self.parameters:
            offsets.append(round_up(end, parameter.alignment))
            end = offsets[-1] + parameter.size_bytes
        return [*offsets, end]

    @property
    def most_threads(self) -> int | None:
        """What `__launch_bounds__`, or a required shape, allows in a block."""
        sizes = self.directives.get("maxntid") or self.directives.get("reqntid")
        return math.prod(sizes) if sizes else None

    @functools.cached_property
    def offset_of(self) -> dict[str, int]:
        """The same offsets, by the parameters' names."""
        return {parameter.name: offset for parameter, offset in zip(self.parameters, self.parameter_offsets)}

    @functools.cached_property
    def mentions(self) -> frozenset[str]:
        """Every name in the body, found without parsing it."""
        return frozenset(re.findall(NAME, self.text))


@dataclass(eq=False)
class Program:
    """A PTX module: its text, and its functions and variables by name."""

    text: str
    version: tuple[int, int] = (0, 0)
    target: str = ""
    prototypes: dict[str, str] = field(default_factory=dict)
    functions: dict[str, Function] = field(default_factory=dict)
    variables: dict[str, Variable] = field(default_factory=dict)
    sections: dict[str, str] = field(default_factory=dict)

    @property
    def kernels(self) -> list[Function]:
        return [function for function in self.functions.values() if function.is_kernel]

    @property
    def reaches_other_blocks(self) -> bool:
        return "mapa." in self.text or ".shared::cluster" in self.text

    @functools.cached_property
    def address_taken(self) -> list[str]:
        """The functions that something holds a pointer to."""
        callable_names = [name for name, function in self.functions.items() if not function.is_kernel]
        if not callable_names:
            return []
        names = {name for item in self.variables.values() for name in re.findall(NAME, item.initializer)}
        names.update(name for item in self.functions.values() for name in MOVED.findall(item.text))
        return [name for name in callable_names if name in names]

    def instruction_count(self, symbol: str) -> int:
        """Counts the instructions of a kernel and of all that it calls."""
        return sum(len(function.body.instructions) for function in self.functions_reached(symbol))

    def is_recursive(self, kernel: str) -> bool:
        reached = (function.name for function in self.functions_reached(kernel))
        return any(name in self.reachable(callee) for name in reached for callee in self.callees(name))

    def callees(self, name: str) -> set[str]:
        function = self.functions[name]
        return {
            *(function.mentions & self.functions.keys()),
            *(self.address_taken if ".callprototype" in function.text else ()),
        }

    def functions_reached(self, entry: str) -> list[Function]:
        """Returns a function and all that it may call, each once, in the order of the text."""
        reachable = self.reachable(entry)
        return list(dict.fromkeys(function for name, function in self.functions.items() if name in reachable))

    def reachable(self, entry: str) -> set[str]:
        """Returns the names that a kernel can reach, through calls and through tables of addresses."""
        seen, unvisited = {entry}, [entry]
        while unvisited:
            name = unvisited.pop()
            found: frozenset[str] = frozenset()
            if function := self.functions.get(name):
                found = function.mentions | self.callees(name)
            elif variable := self.variables.get(name):
                found = frozenset(re.findall(NAME, variable.initializer))
            unvisited += found - seen
            seen |= found
        return seen


def parse(original: str) -> Program:
    """Parses a module's outline. Text that is not PTX is a `CompileError`."""
    program = Program(original)
    text = without_comments(original)
    files: dict[int, str] = {}
    position, line = 0, 1
    while True:
        match = ITEM.match(text, position)
        if not match:
            rest = text[position:].lstrip()
            raise malformed(
                f"cannot read {rest.split(maxsplit=1)[0][:60] if rest else ''!r}",
                text.count("\n") - rest.count("\n") + 1,
            )
        if match["end"] is not None:
            return program
        line += text.count("\n", position, match.end())
        position = match.end()
        if match["opener"] == "{":
            body = text[position : _closing_brace(text, position, line)]
            program.functions[match["name"]] = _function(match, body, line, files)
            position, line = position + len(body) + 1, line + body.count("\n")
        elif match["opener"]:
            program.prototypes[match["name"]] = match[0][:-1].strip()
        elif match["major"]:
            program.version = (int(match["major"]), int(match["minor"]))
        elif match["variable"]:
            program.variables.update({item.name: item for item in parse_variables(match["variable"], line)})
        elif match["file"]:
            files[int(match["file"])] = _unescaped(match["path"])
        elif match["section"]:
            program.sections[match["section"]] = program.sections.get(match["section"], "") + match["contents"]
        elif match["target"]:
            program.target = match["target"]
        elif match["alias"] and match["original"] in program.functions:
            program.functions[match["alias"]] = program.functions[match["original"]]


def argument_offsets(kernel: Function, roots: Iterable[Root]) -> frozenset[int]:
    """Returns the offsets, among the packed arguments, of the roots that are loaded from the kernel's parameters."""
    offsets = kernel.offset_of
    return frozenset(offsets[root.symbol] + root.offset for root in roots if root.is_loaded and root.symbol in offsets)


def without_comments(text: str) -> str:
    """Every line keeps its number. The comments that are index checks stay."""
    kept = ('"', f"// {indices.OPCODE} ")
    return COMMENT_OR_STRING.sub(lambda item: item[0] if item[0].startswith(kept) else "\n" * item[0].count("\n"), text)


def _closing_brace(text: str, start: int, line: int) -> int:
    depth = 1
    for brace in BRACE.finditer(text, start):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return brace.start()
    raise malformed("this function has no closing brace", line)


def _function(header: re.Match[str], body: str, line: int, files: dict[int, str]) -> Function:
    def variables(text: str | None) -> list[Variable]:
        return [parse_variables(item, line)[0] for item in (text or "").split(",") if item.strip()]

    directives = {
        name: tuple(map(int, re.findall(r"\d{1,9}", numbers)))
        for name, numbers in DIRECTIVE.findall(header["directives"])
    }
    parameters, results = variables(header["parameters"]), variables(header["results"])
    is_kernel, declaration = header["kind"] == "entry", header[0][:-1].strip()
    return Function(header["name"], is_kernel, parameters, results, directives, body, line, files, declaration)


def _unescaped(path: str) -> str:
    """Compilers write bytes beyond ASCII in octal."""
    return os.fsdecode(ESCAPE.sub(lambda match: bytes([int(match[1], 8)]) if match[1] else b"\\", os.fsencode(path)))
