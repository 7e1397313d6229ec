"""Guesses which kernels a source declares, without the compiler, so that it works on code that does not compile."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from nbgpu.compiler.source import TOKEN


@dataclass
class TopLevel:
    """The top level of C++ that may be broken anywhere."""

    names: set[str] = field(default_factory=set)  # Words that may name a kernel or its namespace.
    macro_calls: set[str] = field(default_factory=set)
    includes: set[str] = field(default_factory=set)


def top_level(text: str) -> TopLevel:
    found = TopLevel()
    head: list[str] = []  # The tokens since the last `;` or brace.
    scopes: list[bool] = []  # For each open brace, whether kernels may be declared inside it.
    depth = 0  # Of the parentheses in `head`.
    for match in TOKEN.finditer(text + "\n;"):
        word = match[0]
        if word.startswith("#"):
            found.names |= top_level(word.replace("#", " ")).names if "__global__" in word else set()
            found.includes.update(re.findall(r'^#\s*include\s*("[^"]+")', word))
        elif word in (";", "{", "}"):
            is_scope = "namespace" in head or (head[:1] == ["extern"] and "(" not in head)
            if is_scope or "__global__" in head or (all(scopes) and "(" in head and "__device__" not in head):
                found.names.update(_outside_parentheses(head))
            if word == "{":
                scopes.append(is_scope)
            elif word == "}":
                del scopes[-1:]
            head, depth = [], 0
        elif not match["comment"]:
            head.append(word)
            depth += (word == "(") - (word == ")")
            if word == ")" and not depth and all(scopes) and _is_macro_call(head):
                found.names.update(head)
                found.macro_calls.add(" ".join(head))
                head = []
    return found


def _is_macro_call(head: list[str]) -> bool:
    return head[1:2] == ["("] and not head[0].startswith(("__", "static_assert"))


def _outside_parentheses(words: list[str]) -> Iterator[str]:
    """Leaves out the parameters, one of which may have the name of another cell's kernel."""
    depths = itertools.accumulate((word == "(") - (word == ")") for word in words)
    return (word for word, depth in zip(words, depths) if depth <= 0)
