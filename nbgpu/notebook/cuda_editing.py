"""What Tab and Shift-Tab give in a cell of CUDA C++.

The text is half written and would not compile, so it is read as tokens. In `x = gpu::warp::su`, the scope is
`gpu::warp`, the prefix is `su`, and the one completion is `sum`.
"""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from nbgpu.compiler.mangling import unqualified
from nbgpu.compiler.source import COMMENT, LITERAL, Source
from nbgpu.notebook import language, option_line, primitives
from nbgpu.notebook.cells import CudaCell
from nbgpu.notebook.symbols import Symbols, program_symbols, symbols

NOT_CODE = re.compile(rf"{COMMENT}|{LITERAL}", re.DOTALL)
IDENTIFIER = re.compile(r"\b[^\W\d]\w*")
# These read one line, up to the cursor.
AT_CURSOR = re.compile(r"(?:(?P<member>\.|->) *|(?<![\w:])(?P<scope>(?:\w*::)*))(?P<prefix>(?:[^\W\d]\w*)?)$")
CALLEE = re.compile(r"([\w:.]+?) *(?:<[^()]*>)? *$")
LONGEST_LINE = 500  # Only this much before the cursor is read.
COMPONENTS = dict.fromkeys("xyzw", "property")
INDEX_VARIABLE = re.compile(r"\b(?:threadIdx|blockIdx|blockDim|gridDim) *\. *\w*$")


class Choices(NamedTuple):
    typed: str  # What a choice replaces, just before the cursor.
    kinds: dict[str, str]  # Each choice, and its kind.


class CudaEditor:
    """One cell, with the cursor at `position` in its body. `header_cells` are those that it may include."""

    def __init__(self, cell: CudaCell, position: int, header_cells: Mapping[str, Source]) -> None:
        self._cell, self._position, self._header_cells = cell, position, header_cells
        self._symbols = program_symbols() if cell.magic == "gpu_program" else symbols()
        self._headers = [source.text for name, source in header_cells.items() if f'"{name}"' in cell.body]
        self._code = _blank_comments_and_literals(cell.body)
        self._line = cell.body[:position].rpartition("\n")[2][-LONGEST_LINE:]
        self._used = re.findall(r"\busing\s+namespace\s+([\w:]+)", self._code)
        self._aliases = dict(re.findall(r"\b(?:namespace|using)\s+(\w+)\s*=\s*([\w:]+)", self._code))
        self._aliases |= {name: full for full, name in re.findall(r"\busing\s+([\w:]+::(\w+))\s*;", self._code)}

    def complete(self) -> Choices:
        if match := re.match(r'\s*#\s*include\s*([<"])([^>"]*)$', self._line):
            own = [f"nbgpu/{path.name}" for path in primitives.HEADERS]
            return _starting(match[2], dict.fromkeys(own if match[1] == "<" else self._header_cells, "path"))
        if match := re.match(r"\s*#\s*(pragma\s+)?(\w*)$", self._line):
            return _starting(match[2], dict.fromkeys(language.PRAGMAS if match[1] else language.DIRECTIVES, "keyword"))
        is_in_code = _blank_comments_and_literals(self._cell.body[: self._position] + "x").endswith("x")
        if not is_in_code or not (match := AT_CURSOR.search(self._line)) or re.search(r"\b\d+\.\w*$", self._line):
            return Choices("", {})
        start = self._position - len(match["prefix"])
        rest = re.sub(r"^\w+", "", self._code[start:])  # The word that is being typed is no choice.
        others = ";".join([self._code[:start], rest, *map(_blank_comments_and_literals, self._headers)])
        if match["member"]:
            kinds = dict.fromkeys("xyz", "property") if INDEX_VARIABLE.search(self._line) else self._members(others)
        elif scope := match["scope"].strip(":"):
            kinds = {name: kind for full in self._meanings(scope) for name, kind in _inside(full, self._symbols)}
            kinds = kinds or dict.fromkeys(_own_in_scope(scope, others, self._symbols), "instance")
        else:
            known = {name: kind for full in self._meanings("") for name, kind in _inside(full, self._symbols)}
            free = re.sub(r"(?:\.|->|::)\s*\w+|#\s*include.*|#\s*\w+", " ", others)
            macros = re.findall(r"-D\s*(\w+)", self._cell.options)
            kinds = {name: known.get(name, "instance") for name in (*IDENTIFIER.findall(free), *macros)} | known
        return _starting(match["prefix"], kinds)

    def help(self) -> str | None:
        """Describes the name at the cursor, or else the function whose arguments the cursor is among."""
        after = re.match(r"[\w:]*", self._code[self._position :])
        before = re.search(r"[\w:.]*$", self._line.replace("->", "."))
        assert before and after  # Both patterns match nothing at all.
        name, callee = before[0] + after[0], self._enclosing_call()
        if name and self._code[self._position + len(after[0]) :].startswith("("):
            callee = name
        return self._documented(name) or self._documented(callee) or self._declared(callee) or self._declared(name)

    def _meanings(self, name: str) -> list[str]:
        """Returns the full names that `name` may stand for, given the cell's `using` lines and aliases."""
        first, separator, rest = name.strip(":").partition("::")
        name = self._aliases.get(first, first) + separator + rest
        return [name, *(f"{scope}::{name}".strip(":") for scope in self._used)]

    def _classes(self) -> list[str]:
        """Returns the primitives' classes that the cell names."""
        names = {full for name in set(re.findall(r"[\w:]+", self._code)) for full in self._meanings(name)}
        return sorted(name for name in names & self._symbols.keys() if self._symbols[name][0].kind == "class")

    def _members(self, code: str) -> dict[str, str]:
        """Without types, any member that the cell declares or uses may be meant."""
        bodies = re.findall(r"\b(?:struct|class|union)\b[^{};()]*\{((?>(?:[^{}]++|\{[^{}]*+\})*))", code)
        own = [*re.findall(r"(?:\.|->)\s*([^\W\d]\w*)", code), *re.findall(r"\b(\w+)\s*[;,(\[=]", " ".join(bodies))]
        documented = {name: kind for full in self._classes() for name, kind in _inside(full, self._symbols)}
        return dict.fromkeys(filter(str.isidentifier, own), "property") | documented | COMPONENTS

    def _enclosing_call(self) -> str:
        depth = 0
        for index in range(self._position - 1, -1, -1):
            character = self._code[index]
            depth += (character == ")") - (character == "(")
            if character in ";{}":
                break
            if depth < 0:
                match = CALLEE.search(self._code[max(index - LONGEST_LINE, 0) : index].replace("->", "."))
                if match and match[1] not in language.KEYWORDS:
                    return match[1]
                depth = 0
        return ""

    def _documented(self, name: str) -> str | None:
        owner, _, member = name.rpartition(".")
        names = [*(f"{full}::{member}" for full in self._classes()), owner] if "." in name else self._meanings(name)
        found = next((self._symbols[full] for full in names if full in self._symbols), [])
        return "\n\n".join(symbol.help for symbol in found if symbol.signatures or symbol.comment) or None

    def _declared(self, name: str) -> str | None:
        """Returns the lines that first have one of the cell's own names, with the comment above them."""
        word = re.split(r"[:.]", name)[-1]
        if not word.isidentifier() or word in self._symbols:
            return None
        for text in (*self._headers, self._cell.body):
            if match := re.search(rf"\b{word}\b(?:\s*\([^;{{]*\))?", _blank_comments_and_literals(text)):
                lines = text[: match.end()].split("\n")
                lines[-1] += text[match.end() :].partition("\n")[0]
                first = text.count("\n", 0, match.start())
                while first and lines[first - 1].lstrip().startswith(("//", "template")):
                    first -= 1
                return "\n".join(lines[first:]).strip()
        return None


def complete_options(line: str) -> Choices:
    """`line` is the magic's, up to the cursor."""
    return _starting(line.rpartition(" ")[2], dict.fromkeys(option_line.OPTIONS, "param"))


def _starting(typed: str, kinds: Mapping[str, str]) -> Choices:
    return Choices(typed, {name: kind for name, kind in kinds.items() if name.startswith(typed)})


def _inside(scope: str, known: Symbols) -> Iterator[tuple[str, str]]:
    """Yields the names directly inside a namespace or a class, with their kinds."""
    for full, found in known.items():
        owner, _, name = full.rpartition("::")
        if owner == scope and name.isidentifier() and name != unqualified(scope):
            yield name, found[0].kind


def _own_in_scope(scope: str, code: str, known: Symbols) -> list[str]:
    """Returns what the cell has after `scope::`, and all its words if it declares that scope itself."""
    last = unqualified(scope)
    declared = re.search(rf"\b(?:namespace|struct|class|enum)\s+{last}\b[^;{{]*\{{(.*)", code, re.DOTALL)
    words = IDENTIFIER.findall(declared[1]) if declared else []
    return [*re.findall(rf"\b{last}::(\w+)", code), *(word for word in words if word not in known)]


def _blank_comments_and_literals(text: str) -> str:
    return NOT_CODE.sub(lambda match: re.sub(r".", " ", match[0]), text)
