"""Splits a function's body into its statements, so that a report can say between which two a barrier belongs."""

import contextlib

from nbgpu.compiler.declarations import NESTING
from nbgpu.compiler.outline import MOST_NESTING, outline
from nbgpu.compiler.source import TOKEN
from nbgpu.faults import Statement

CONTROLS = ("if", "for", "while", "switch")
BEFORE_LAMBDA = ("", "=", "(", ",", "return")  # After any other word, a `[` starts an index.
PREFIXES = {"_Pragma": ")", "case": ":", "default": ":"}  # Each with the token that ends it.


def function_body(code: str, line: int) -> Statement | None:
    """Returns the body of the function that holds a line."""
    parts = outline(code)
    for item in parts.definitions:
        if item.body_start is not None and parts.line_of(item.start) <= line <= parts.line_of(item.end - 1):
            tokens = TOKEN.finditer(code, item.body_start, item.end)
            words = [(token[0], parts.line_of(token.start())) for token in tokens if not token["comment"]]
            with contextlib.suppress(IndexError):  # A macro or an `#if` has unbalanced its brackets.
                return _StatementParser([word for word in words if not word[0].startswith("#")]).statement(0)
    return None


class _StatementParser:
    """Owns the tokens that are still to be read, each with its line. The next one is the last in the list."""

    def __init__(self, words: list[tuple[str, int]]) -> None:
        self._words, self._line = words[::-1], 0

    def statement(self, depth: int) -> Statement:
        while self._peek() in PREFIXES:
            self._skip_past(PREFIXES[self._peek()])
        keyword, first = self._words[-1]
        keyword = "for" if self._is_at_loop_macro() else keyword
        parts: list[Statement] = []
        if depth > MOST_NESTING or keyword not in (*CONTROLS, "do", "{"):
            parts = self._skip_past("}" if keyword == "{" else ";", depth)
            keyword = ""
        elif keyword == "{":
            self._take()
            while self._peek() != "}":
                parts.append(self.statement(depth + 1))
            self._take()
        elif keyword == "do":
            self._take()
            parts.append(self.statement(depth + 1))
            self._skip_past(";")
        else:
            self._skip_past(")")
            parts.append(self.statement(depth + 1))
            if keyword == "if" and self._peek() == "else":
                self._take()
                parts.append(self.statement(depth + 1))
        return Statement(keyword, first, self._line, tuple(parts))

    def _is_at_loop_macro(self) -> bool:
        """Such as `FOR_EACH(i, n) {`."""
        words = (word for word, _ in reversed(self._words))
        if not next(words).isupper() or next(words, "") != "(":
            return False
        depth = 1
        while depth:
            depth += NESTING.get(next(words, ")"), 0)
        return next(words, "") == "{"

    def _peek(self) -> str:
        return self._words[-1][0]

    def _take(self) -> str:
        word, self._line = self._words.pop()
        return word

    def _skip_past(self, end: str, depth: int = MOST_NESTING) -> list[Statement]:
        """Returns the bodies of the lambdas on the way. An `end` inside brackets does not count."""
        word, brackets, bodies, may_be_lambda = "", 0, [], False
        while word != end or brackets:
            if may_be_lambda and self._peek() == "{" and depth < MOST_NESTING:
                bodies.append(self.statement(depth + 1))
                word, may_be_lambda = "", False
                continue
            may_be_lambda |= self._peek() == "[" and word in BEFORE_LAMBDA
            word = self._take()
            brackets += NESTING.get(word, 0)
        return bodies
