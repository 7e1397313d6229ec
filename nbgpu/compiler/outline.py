"""Splits C++ into its definitions, without preprocessing or parsing it.

Only brackets and a few keywords are read, so code that uses unknown types and macros splits as well as any. Every
branch of an `#if` is taken at once, except `#if 0`. The time grows with the length of the text, whatever it holds.
"""

import bisect
import enum
import functools
import re
from dataclasses import dataclass, field
from typing import NamedTuple

from nbgpu.compiler.source import COMMENT, TOKEN

MOST_NESTING = 64  # A scope that lies deeper is one definition.
OPENER_OF = {")": "(", "]": "[", "}": "{"}
CLASS_KEYS = {"struct", "class", "union", "enum"}
# Parentheses follow these, but they name no function.
NOT_NAMES = re.compile(r"__\w+__|__declspec|_Pragma|noexcept|alignas|decltype|sizeof|requires|explicit|static_assert")
KEYWORDS = {
    *("void", "bool", "char", "short", "int", "long", "float", "double", "signed", "unsigned", "auto", "const"),
    *("final", "override", "noexcept", "try", "throw", "requires", "template", "typename", *CLASS_KEYS),
}
SCOPE_MACRO = re.compile(r"([A-Z]+_){0,8}(BEGIN|END)(_[A-Z]+)*")  # As `NAMESPACE_BEGIN`, with no semicolon.
DIRECTIVE = re.compile(r"#\s*(\w*)\s*(.*)", re.DOTALL)


class DefinitionKind(enum.Enum):
    FUNCTION = enum.auto()
    CLASS = enum.auto()
    OTHER = enum.auto()  # A variable, an alias, an assertion, or the call of a macro.


@dataclass(eq=False)
class Definition:
    """One declaration in a namespace or a class. Its places are offsets in the text."""

    start: int
    parent: "Definition | None"  # The class that it is a member of.
    namespaces: tuple[str, ...]
    end: int = 0
    head_end: int = 0
    body_start: int | None = None  # For a function that has a body, with a constructor's initializers.
    kind: DefinitionKind = DefinitionKind.OTHER
    # What other code calls it. An operator or a class's specialization has none: it is used without being named.
    names: list[str] = field(default_factory=list)
    qualifier: str = ""  # The `Grid` of `void Grid::fill()`.
    head: list[str] = field(default_factory=list)  # Its tokens, but for a function's body and a class's members.
    body: list[str] = field(default_factory=list)


class Directive(NamedTuple):
    name: str  # Such as "define".
    text: str  # What follows the name, without comments.
    start: int
    end: int  # For `#if` and its like, the end of the `#endif`.


@dataclass
class _Conditional:
    """An `#if` whose `#endif` is still to come."""

    directive: int  # Its index among the directives.
    is_off: bool  # The present branch is `#if 0`, or lies within one.
    is_alternative: bool = False  # An earlier branch has been read.
    first_bracket: int = 0
    depth: int = 0


class Outline:
    """A file's definitions, in order and with each class before its members, and its directives."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.definitions: list[Definition] = []
        self.directives: list[Directive] = []
        self._line_starts = [0, *(match.end() for match in re.finditer("\n", text))]
        self._words: list[str] = []
        self._spans: list[tuple[int, int]] = []
        self._closers = self._pair(self._scan())
        self._split(0, len(self._words), None, (), 0)
        del self._words, self._spans, self._closers

    def line_of(self, offset: int) -> int:
        return bisect.bisect_right(self._line_starts, offset)

    def _scan(self) -> list[int]:
        """Reads the tokens and the directives. Returns the indices of the brackets that are to be paired."""
        conditionals: list[_Conditional] = []
        brackets: list[int] = []
        depth = 0
        for match in TOKEN.finditer(self.text):
            word = match[0]
            is_off = bool(conditionals) and conditionals[-1].is_off
            if word[0] == "#":
                parts = DIRECTIVE.match(re.sub(rf'("[^"\n]*")|{COMMENT}|\\\n', r"\1 ", word, flags=re.DOTALL))
                assert parts
                directive = Directive(parts[1], parts[2].strip(), *match.span())
                if conditionals and directive.name.startswith(("el", "endif")):
                    ended = conditionals.pop()
                    # Each branch may open the same function. The first one's brackets stand for them all.
                    if ended.is_alternative and ended.depth != depth:
                        depth = ended.depth
                        del brackets[ended.first_bracket :]
                    self.directives[ended.directive] = self.directives[ended.directive]._replace(end=match.end())
                    is_alternative = ended.is_alternative or not ended.is_off
                    is_off = bool(conditionals) and conditionals[-1].is_off
                else:
                    is_alternative = False
                if directive.name.startswith(("if", "el")):
                    is_off |= directive.text in ("0", "false")
                    conditionals.append(
                        _Conditional(len(self.directives), is_off, is_alternative, len(brackets), depth)
                    )
                    self.directives.append(directive)
                elif not is_off:
                    self.directives.append(directive)
            elif not (is_off or match["comment"] or word == "\\"):
                if word in "([{}])" and len(word) == 1:
                    brackets.append(len(self._words))
                    depth += -1 if word in OPENER_OF else 1
                self._words.append('""' if word[-1] == '"' else word)
                self._spans.append(match.span())
        return brackets

    def _pair(self, brackets: list[int]) -> dict[int, int]:
        """Returns the closer of each opener. Braces prevail over the other brackets, where they disagree."""
        closers: dict[int, int] = {}
        stack: list[int] = []
        braces: list[int] = []  # Their places in the stack.
        for index in brackets:
            word = self._words[index]
            if word not in OPENER_OF:
                braces += [len(stack)] * (word == "{")
                stack.append(index)
            elif word == "}" and braces:
                closers[stack[braces[-1]]] = index
                del stack[braces.pop() :]
            elif stack and self._words[stack[-1]] == OPENER_OF[word]:
                closers[stack.pop()] = index
        return closers | {stack[place]: len(self._words) - 1 for place in braces}

    def _split(self, index: int, end: int, parent: Definition | None, namespaces: tuple[str, ...], depth: int) -> None:
        """Adds the definitions among the tokens from `index` to `end`."""
        words = self._words
        while index < end:
            # A stray brace stays outside every definition, so that the compiler always gets to report it.
            if words[index] in (";", "}") or (SCOPE_MACRO.fullmatch(words[index]) and self._at(index + 1) != "("):
                index += 1
            elif words[index] in ("public", "protected", "private") and parent:
                index += 2
            elif (brace := self._scope_brace(index, end)) and depth < MOST_NESTING:
                name = "".join(words[index:brace]).partition("namespace")[2]
                self._split(
                    brace + 1, self._closers[brace], parent, (*namespaces, name) if name else namespaces, depth + 1
                )
                index = self._closers[brace] + 1
            else:
                index = self._define(Definition(self._spans[index][0], parent, namespaces), index, end, depth)

    def _scope_brace(self, index: int, end: int) -> int | None:
        """Returns the index of the brace, if a namespace or an `extern "C"` block starts here."""
        index += self._words[index] == "inline"
        if self._at(index) == "namespace":
            while index < end and (self._words[index] == "::" or self._words[index].isidentifier()):
                index += 1
        elif self._words[index : index + 2] == ["extern", '""']:
            index += 2
        else:
            return None
        return index if self._at(index) == "{" and index in self._closers else None

    def _define(self, definition: Definition, first: int, end: int, depth: int) -> int:
        """Fills in and adds the definition that starts at token `first`. Returns the index of the token after it."""
        words = self._words
        self.definitions.append(definition)
        if self._is_macro_call(first):
            return self._finish(definition, first, self._closers[first + 1] + 1)
        reader = _HeadReader(definition)
        body = members = None
        index = first
        while index < end and words[index] != "}":
            word, closer = words[index], self._closers.get(index, index)
            if word == ";":
                index += 1
                break
            if words[first] == "typedef" and word == self._at(closer + 1) == "(" and _is_name(words[closer - 1]):
                # A pointer to a function. A macro may hide its star, as in `typedef void (APIENTRYP Name)(int);`.
                definition.names.append(words[closer - 1])
                index = self._closers.get(closer + 1, closer) + 1
                continue
            reader.read(self._at(index - 1) if index > first else "", word, self._at(index + 1))
            if word == "(" and self._at(index + 1) in ("*", "&") and reader.is_in_declarator:
                definition.names += filter(_is_name, words[index:closer])  # A pointer to a function, or to an array.
            if (
                body is None
                and definition.kind is DefinitionKind.FUNCTION
                and word in ("{", ":", "try")
                and not reader.angles
            ):
                body = index
            if word == "{" and index in self._closers:
                if reader.class_key == "enum":
                    definition.names += filter(_is_name, words[index:closer])
                elif reader.class_key and definition.kind is DefinitionKind.OTHER and not reader.angles and not members:
                    definition.kind, members = DefinitionKind.CLASS, range(index + 1, closer)
                    if depth < MOST_NESTING:
                        self._split(index + 1, closer, definition, definition.namespaces, depth + 1)
                elif _starts_definition(self._at(closer + 1)):
                    index = closer + 1
                    break
            index = closer + 1
        if reader.is_unnamed:
            definition.names.clear()
        return self._finish(definition, first, index, body, members if depth < MOST_NESTING else None)

    def _finish(
        self, definition: Definition, first: int, end: int, body: int | None = None, members: range | None = None
    ) -> int:
        head_end = body or end
        if members:
            definition.head = self._words[first : members.start] + self._words[members.stop : end]
        else:
            definition.head, definition.body = self._words[first:head_end], self._words[head_end:end]
        definition.body_start = self._spans[body][0] if body else None
        definition.head_end, definition.end = self._spans[head_end - 1][1], self._spans[end - 1][1]
        return end

    def _is_macro_call(self, index: int) -> bool:
        """One that writes a whole function has no semicolon after it."""
        closer = self._closers.get(index + 1)
        if closer is None or self._words[index + 1] != "(" or not _is_name(self._words[index]):
            return False
        following = self._at(closer + 1)
        return following in ("", "}") or (
            following.isidentifier()
            and following not in ("const", "noexcept", "override", "final", "try", "requires")
            and self.line_of(self._spans[closer + 1][0]) > self.line_of(self._spans[closer][0])
        )

    def _at(self, index: int) -> str:
        return self._words[index] if index < len(self._words) else ""


class _HeadReader:
    """Finds a definition's kind and names, from those of its tokens that are outside all brackets."""

    def __init__(self, definition: Definition) -> None:
        self.definition = definition
        self.angles = 0  # How deep in template arguments the present token is.
        self.class_key = ""
        self.is_unnamed = False
        self._is_past_name = False  # In an initializer or a list of base classes.
        self._name = self._qualifier = ""  # The last name outside template arguments, and what came before its `::`.
        self._since_key = 0

    @property
    def is_in_declarator(self) -> bool:
        return not (self.angles or self._is_past_name or self.definition.kind is DefinitionKind.FUNCTION)

    def read(self, before: str, word: str, after: str) -> None:
        definition = self.definition
        self._since_key += 1
        if definition.kind is DefinitionKind.FUNCTION:
            return
        if self._is_past_name:
            self._is_past_name = word not in (",", "{")
        elif word == "operator" and not self.angles:
            definition.kind, definition.qualifier, self.is_unnamed = (
                DefinitionKind.FUNCTION,
                self._name * (before == "::"),
                True,
            )
        elif word == "<" and "<" not in (before, after) and after != "=":
            self.angles += 1
        elif self.angles:
            self.angles -= word == ">"
        elif word in CLASS_KEYS:
            self.class_key, self._since_key = self.class_key or word, 0
        elif word.isidentifier():
            self.is_unnamed |= word in ("virtual", "static_assert") or (before, word) == ("using", "namespace")
            if word != "final":
                self._name, self._qualifier = word * _is_name(word), self._name * (before in ("::", "~"))
            if after == ";" and self._name:
                definition.names.append(word)
        elif word in ("(", "[", "{", "=", ",", ":"):
            self._end_name(before, word, after)

    def _end_name(self, before: str, word: str, after: str) -> None:
        definition = self.definition
        self._is_past_name = word in ("=", ":")
        self.is_unnamed |= bool(self.class_key) and before == ">" and word in ("{", ":")
        is_attribute = self.class_key and self._since_key == 2  # As in `struct ALIGN(16) Pair`.
        if self._name and not (word == "(" and (after in ("*", "&") or is_attribute)):
            definition.names.append(self._name)
            if word == "(":
                definition.kind, definition.qualifier, self.class_key = DefinitionKind.FUNCTION, self._qualifier, ""
        self._name = ""


@functools.lru_cache(maxsize=1024)
def outline(text: str) -> Outline:
    return Outline(text)


def _is_name(word: str) -> bool:
    return word.isidentifier() and word not in KEYWORDS and not NOT_NAMES.fullmatch(word)


def _starts_definition(word: str) -> bool:
    """Says whether this token, after a closing brace, belongs to what comes next."""
    return word in ("", "}", "~", "[", "::") or (word.isidentifier() and word != "catch")
