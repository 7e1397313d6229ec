"""Guesses from its tokens which variables the functions of a source declare, to spare a compilation."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

OPENERS, CLOSERS = ("(", "[", "{"), (")", "]", "}")
NOT_TYPES = {"return", "else", "do", "case", "goto", "new", "delete", "using", "typedef", "extern", "asm", "template"}
TYPE_KEYWORDS = {"struct", "class", "union", "enum", "namespace"}
BEFORE_TYPE = {"::", *TYPE_KEYWORDS}
BEFORE_BODY = {")", "]", "const", "noexcept", "mutable", "override"}
NAME = re.compile(r"[A-Za-z_]\w*")


class Declared(NamedTuple):
    word: int  # The index of its name.
    is_shared: bool


def declared_in(words: Sequence[str]) -> Iterator[Declared]:
    """Gives the parameters and the local variables."""
    in_function, start = [False], 0  # For each open brace; and where the current statement starts.
    for index, word in enumerate(words):
        if word == "{":
            head = words[start:index]
            is_type = "(" not in head and not TYPE_KEYWORDS.isdisjoint(head)
            is_body = words[index - 1] in BEFORE_BODY or "->" in head
            in_function.append(not is_type and (in_function[-1] or is_body))
            if is_body and not is_type:
                yield from _parameters(words, start, index)
        elif word == "}" and in_function[1:]:
            in_function.pop()
        if word in ("{", "}", ";") or word.startswith("#") or (word == ":" and words[start] in ("case", "default")):
            start = index + 1
        if in_function[-1] and (start == index + 1 or (word == "(" and words[index - 1] in ("for", "if"))):
            yield from _declaration(words, index + 1)


def outermost(words: Sequence[str], start: int, wanted: tuple[str, ...]) -> Iterator[int]:
    """Gives the indices of the wanted words that are in no bracket which opens after `start`."""
    depth = 0
    for index in range(start, len(words)):
        if not depth and words[index] in wanted:
            yield index
        depth += (words[index] in OPENERS) - (words[index] in CLOSERS)


def _parameters(words: Sequence[str], start: int, body: int) -> Iterator[Declared]:
    for index in range(start, body):
        if words[index] in ("(", ",") and (name := _name_after_type(words, index + 1)) and words[name + 1] in ",)":
            yield Declared(name, False)


def _declaration(words: Sequence[str], start: int) -> Iterator[Declared]:
    if not (name := _name_after_type(words, start)):
        return
    is_shared = "__shared__" in words[start:name]
    yield Declared(name, is_shared)
    for index in outermost(words, name, (",", ";", *CLOSERS)):
        if words[index] != ",":
            return
        other = next(at for at in range(index + 1, len(words) + 1) if words[at : at + 1] != ["*"])
        if _is_declarator(words, other):
            yield Declared(other, is_shared)


def _name_after_type(words: Sequence[str], start: int) -> int | None:
    """Returns the index of `x` in such as `const Tile<4, 4>* x =`."""
    angles, index = 0, start
    while angles >= 0 and index + 1 < len(words) and (word := words[index]) not in (";", "{", "}", *NOT_TYPES):
        if word in ("alignas", "__align__", "decltype"):
            index = next(outermost(words, index + 2, CLOSERS), len(words))
        elif word in ("<", ">"):
            angles += 1 if word == "<" else -1
        elif not angles and index > start and words[index - 1] not in BEFORE_TYPE and _is_declarator(words, index):
            return index
        elif not angles and not (NAME.fullmatch(word) or word in ("::", "*", "&")):
            break
        index += 1
    return None


def _is_declarator(words: Sequence[str], index: int) -> bool:
    is_name = index + 1 < len(words) and NAME.fullmatch(words[index]) and words[index] not in ("if", "for", "constexpr")
    return bool(is_name) and words[index + 1] in ("=", ";", ",", "(", ")", "{", "[", ":")
