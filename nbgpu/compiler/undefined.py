"""Looks in a kernel's source for undefined behavior that the optimizer would hide, since the PTX has no trace of it.

It reads only words: the functions that a kernel reaches are those whose names it mentions.
"""

import functools
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from nbgpu.compiler.build import Build, CppBuild, Entry
from nbgpu.compiler.declarations import NESTING, declared_names
from nbgpu.compiler.mangling import unqualified
from nbgpu.compiler.outline import Definition, DefinitionKind, outline
from nbgpu.compiler.source import Source
from nbgpu.errors import CompileError
from nbgpu.ptx.program import Program

MOST_INSTRUCTIONS = 1000  # Unoptimized. The next three rule out what would take long to compile, and exceed it.
LARGEST_MODULE = 1 << 18  # In characters of PTX.
LARGE_LIBRARY = re.compile(r"[/\\](cub|cute|thrust|cuda[/\\]std|cooperative_groups)[/\\.]")
READY_MADE_KERNELS = Path(__file__).parents[1] / "kernels"
# These match a function's words, with one space between each two.
NOT_A_TYPE = r"(?!(?:return|else|do|goto|case|delete|using|typedef|static|extern|constexpr|__shared__) )"
LOCAL = re.compile(
    rf"(?:(?<=[;{{}}] )|(?<=for \( ))"
    rf"(?:{NOT_A_TYPE}[A-Za-z_]\w* (?::: |< [\w ,:]* > )?)+(?:\* )*(?=[A-Za-z_]\w* [;,=\[])"
)
SHARED = re.compile(r"__shared__ [^;]*;")
POINTER = re.compile(r"\* ((?:const |volatile |__restrict_* )*)(\w+) = ([^;]*);")
BARRIER = re.compile(r"\b(__syncthreads\w*|barrier|sync) \(")


class SourceFunction(NamedTuple):
    source: Source
    definition: Definition

    @property
    def body(self) -> str:
        return " ".join(self.definition.body)

    def line_of(self, pattern: str) -> int:
        match = re.compile(pattern).search(self.source.code, self.definition.start, self.definition.end)
        return 1 + self.source.code.count("\n", 0, match.start() if match else self.definition.start)


class RestrictedPointer(NamedTuple):
    name: str
    source: Source
    line: int


def unoptimized_program(entry: Entry) -> Program | None:
    """Returns a small kernel's `-G` build, if that may show what the optimizer has hidden."""
    build = entry.build
    if not isinstance(build, CppBuild) or "-G" in build.unit.options.flags:
        return None
    plain, is_ours = build.binary.program, build.source.directory == READY_MADE_KERNELS
    if is_ours or plain.instruction_count(entry.symbol) > MOST_INSTRUCTIONS // 2 or len(plain.text) > LARGEST_MODULE:
        return None
    if any(map(LARGE_LIBRARY.search, entry.function.files.values())) or not _has_doubtful_locals(entry):
        return None
    try:
        program = build.debug_program
    except CompileError:  # Inline PTX may need constants that only the optimizer works out.
        return None
    is_small = entry.symbol in program.functions and program.instruction_count(entry.symbol) <= MOST_INSTRUCTIONS
    return program if is_small else None


def _has_doubtful_locals(entry: Entry) -> bool:
    """Says whether it has a local array, or a variable whose first value does not surely come before its first use."""
    functions, pending = _functions(entry.build), [_short_name(entry)]
    for function in (item for name in pending for item in functions.get(name, ())):
        if any(_may_be_unset(function.body, start.end()) for start in LOCAL.finditer(function.body)):
            return True
        pending += sorted((functions.keys() & function.definition.body).difference(pending))
    return False


def restricted_shared_pointer(entry: Entry) -> RestrictedPointer | None:
    """Finds a `__restrict__` pointer to shared memory, in a function that writes through it and has a barrier."""
    if not entry.build.unit or not any("__restrict" in item.code for item in entry.build.unit.sources.values()):
        return None
    functions, seen = _functions(entry.build), set[tuple[Definition, frozenset[str]]]()
    pending = [(function, frozenset[str]()) for function in functions.get(_short_name(entry), ())]
    for function, passed in pending:
        if (function.definition, passed) in seen:
            continue
        seen.add((function.definition, passed))
        body, head = function.body, " ".join(function.definition.head)
        shared = {*passed, *re.findall(r"(\w+) [\[,;]", "".join(SHARED.findall(body)))}
        restricted = [name for name in sorted(passed) if re.search(rf"__restrict_* (const )?{name}\b", head)]
        for qualifiers, name, value in POINTER.findall(body):
            if _points_into(value.split(), shared):
                shared.add(name)
                restricted += [name] * ("__restrict" in qualifiers)
        for name in restricted if BARRIER.search(body) else ():
            if re.search(rf"\b{name} (\[ [^;=]* \] )+[-+*/|&^]? ?= (?!=)", body):
                return RestrictedPointer(name, function.source, function.line_of(rf"__restrict\w*[\s\w]*\b{name}\b"))
        for name, arguments in _calls(function.definition.body, functions):
            for callee in functions[name]:
                pairs = zip(_parameter_names(callee.definition, name), arguments)
                pending.append((callee, frozenset(own for own, value in pairs if _points_into(value, shared))))
    return None


def _short_name(entry: Entry) -> str:
    return unqualified(entry.name.partition("<")[0])


@functools.lru_cache(maxsize=4)
def _functions(build: Build) -> dict[str, list[SourceFunction]]:
    functions: dict[str, list[SourceFunction]] = {}
    for source in build.unit.sources.values() if build.unit else ():
        for definition in outline(source.code).definitions:
            for name in definition.names if definition.kind is DefinitionKind.FUNCTION and definition.body else ():
                functions.setdefault(name, []).append(SourceFunction(source, definition))
    return functions


def _may_be_unset(body: str, start: int) -> bool:
    """`start` is where the declarators of a local declaration begin."""
    end = body.find(";", start)
    for name, *rest in filter(None, _split(body[start:end].split())):
        if rest[:1] == ["["]:
            return True
        if not rest and name.isidentifier() and _may_be_read_first(name, body[end:].split()):
            return True
    return False


def _may_be_read_first(name: str, words: list[str]) -> bool:
    """`words` follow the variable's declaration. An assignment holds until the end of its own block."""
    depth, assigned_depth = 0, None
    for index, word in enumerate(words):
        depth += (word == "{") - (word == "}")
        if depth < 0:
            break
        if assigned_depth is not None and depth < assigned_depth:
            assigned_depth = None
        if word == name and assigned_depth is None:
            rest = list(itertools.takewhile(";".__ne__, words[index + 1 :]))
            starts_statement = words[index - 1] in ";{}" or words[index - 2 : index] == ["for", "("]
            if not starts_statement or rest[:1] != ["="] or name in rest:
                return True
            assigned_depth = depth
    return False


def _split(words: list[str]) -> list[list[str]]:
    """Splits a list at its own commas, and stops at the bracket that closes it."""
    items: list[list[str]] = [[]]
    for word, depth in zip(words, itertools.accumulate(NESTING.get(word, 0) for word in words)):
        if depth < 0:
            break
        if word == "," and not depth:
            items.append([])
        else:
            items[-1].append(word)
    return items


def _calls(words: list[str], functions: dict[str, list[SourceFunction]]) -> Iterator[tuple[str, list[list[str]]]]:
    for index, word in enumerate(words):
        if word in functions and "(" in (
            statement := list(itertools.takewhile(";".__ne__, words[index : index + 256]))
        ):
            yield word, _split(statement[statement.index("(") + 1 :])


def _parameter_names(function: Definition, name: str) -> tuple[str, ...]:
    words = function.head[function.head.index(name) :] if name in function.head else []
    return declared_names(words[words.index("(") + 1 :]) if "(" in words else ()


def _points_into(words: list[str], arrays: set[str]) -> bool:
    """An element's value is no pointer, and an index or an offset is no base."""
    words = list(itertools.takewhile(lambda word: word not in ("+", "-"), words))
    depths = itertools.accumulate((word == "[") - (word == "]") for word in words)
    return any(
        word in arrays and not depth and (after != "[" or before == "&")
        for before, word, after, depth in zip(["", *words], words, [*words[1:], ""], depths)
    )
