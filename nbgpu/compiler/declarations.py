"""Reads the declarations of kernels, at the lines where the compiler says that there is one.

A template leaves no trace in the compiler's output until it is instantiated, so this is the only place to learn its
name. Once there is an instance, its signature comes from the compiler like any other.
"""

import itertools
from collections.abc import Collection, Iterator
from typing import NamedTuple

from nbgpu.compiler.outline import NOT_NAMES, Definition, DefinitionKind, outline

NESTING = {"(": 1, "[": 1, "{": 1, ")": -1, "]": -1, "}": -1}
QUALIFIERS = ("const", "volatile", "struct", "class", "enum", "typename")


class Declaration(NamedTuple):
    name: str  # With its namespaces. Empty where a macro wrote the declaration.
    is_template: bool
    parameter_names: tuple[str, ...]
    text: str
    words: tuple[str, ...]


def declarations(text: str, lines: Collection[int]) -> Iterator[Declaration]:
    file = outline(text)
    for item in file.definitions:
        is_marked = any(line in lines for line in range(file.line_of(item.start), file.line_of(item.head_end - 1) + 1))
        if is_marked and item.kind is not DefinitionKind.CLASS and "__device__" not in item.head:
            words = item.head[:-1] if item.head[-1] == ";" else item.head
            name, parameters = _name_and_parameters(words)
            yield Declaration(
                "::".join([*item.namespaces, name]) if name else "",
                "template" in words or "auto" in parameters,
                declared_names(parameters),
                text[item.start : item.head_end],
                tuple(words),
            )


def parameter_names(function: Definition) -> list[str]:
    """Returns the names that a function's parameters have. It may leave some out."""
    head = function.head if function.body else []
    return [
        word
        for before, word, after in zip(head, head[1:], head[2:])
        if after in (",", ")", "[") and (before in ("*", "&") or before.isidentifier()) and before not in QUALIFIERS
    ]


def declared_names(parameters: list[str]) -> tuple[str, ...]:
    """Takes the words that follow the opening bracket of a function's parameters."""
    return tuple(map(_declared_name, _declarators(parameters, ")")))


def template_parameters(declaration: Declaration) -> list[tuple[str, str]]:
    """Returns the name of each, with the word that it starts with, such as `typename` or `int`."""
    words = list(declaration.words)
    items = _declarators(words[words.index("template") + 2 :], ">") if "template" in words else []
    return [(_declared_name(item), item[0]) for item in items]


def parameter_types(declaration: Declaration) -> list[list[str]]:
    """Returns the words of each parameter's type, where that is an instance of a class template; else all its words."""
    items = _declarators(_name_and_parameters(list(declaration.words))[1], ")")
    ends = [max((index + 1 for index, word in enumerate(item) if word == ">"), default=0) for item in items]
    return [
        [word for word in (item[:end] if end and "*" not in item else item) if word != "__grid_constant__"]
        for item, end in zip(items, ends)
    ]


def _declarators(words: list[str], closer: str) -> list[list[str]]:
    """Splits a list of parameters at its own commas, up to `closer`, and drops their defaults."""
    items: list[list[str]] = [[]]
    is_default = False
    for word, is_outermost in _with_nesting(words):
        if is_outermost and word == closer:
            break
        if is_outermost and word == ",":
            items.append([])
            is_default = False
        elif is_default or (is_outermost and word == "="):
            is_default = True
        else:
            items[-1].append(word)
    return list(filter(None, items))


def _with_nesting(words: list[str]) -> Iterator[tuple[str, bool]]:
    """Says of each word whether every bracket before it is closed. The `<` of `<<` or `<=` is no bracket."""
    brackets = angles = 0
    for before, word, after in zip(["", *words], words, [*words[1:], ""]):
        yield word, not (brackets or angles)
        brackets += NESTING.get(word, 0)
        if not brackets:
            angles += word == "<" and before != "<" and after not in ("<", "=")
            angles -= word == ">" and angles > 0


def _declared_name(declarator: list[str]) -> str:
    """It is the last name outside brackets, except in `float (*rows)[4]`."""
    for place, (word, is_outermost) in enumerate(_with_nesting(declarator)):
        if is_outermost and word == "(" and declarator[place + 1 : place + 2] in (["*"], ["&"]):
            return _declared_name(list(itertools.takewhile(")".__ne__, declarator[place + 1 :])))
    names = [word for word, is_outermost in _with_nesting(declarator) if is_outermost and word.isidentifier()]
    return names[-1] if names else ""


def _name_and_parameters(words: list[str]) -> tuple[str, list[str]]:
    """The parameters are the last parentheses that follow a name: `__launch_bounds__(256)` comes earlier."""
    name, parameters = "", []
    depths = list(itertools.accumulate(NESTING.get(word, 0) for word in words))
    for index, word in enumerate(words):
        if word == "requires" and name:
            break
        if word == "(" and depths[index] == 1 and "void" in words[:index]:
            before = words[index - 1]
            if before.isidentifier() and not NOT_NAMES.fullmatch(before):
                start = index - 1
                while words[start - 1] == "::":
                    start -= 2
                name, parameters = "".join(words[start:index]), words[index + 1 : depths.index(0, index)]
    return name, parameters
