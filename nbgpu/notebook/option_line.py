"""Reads what follows a magic on its line."""

import argparse
import re
import shlex
import unicodedata
from collections.abc import Callable
from typing import NamedTuple, NoReturn

from nbgpu.compiler.options import Options, cpp_text, make_options, split_flags
from nbgpu.errors import ArgumentError

OPTIONS = {"-D": " NAME=VALUE", "-I": " DIR", "--arch": " sm_XX", "--fast-math": "", "--header": " NAME"}
USAGE = " ".join(f"[{option}{value}]" for option, value in OPTIONS.items()) + ", and NVRTC's own"
# Braces may nest once, as in `{sizes[f"{name}"]}`. Doubled braces stand for themselves.
FIELD = re.compile(r"\{\{|\}\}|\{((?>(?:[^{}]|\{[^{}]*\})*))\}|[{}]")
PLACEHOLDER = re.compile("\0(\\d+)\0")


class OptionLine(NamedTuple):
    defines: dict[str, str | None]
    include_dirs: list[str]
    arch: str | None
    fast_math: bool
    flags: list[str]  # The rest are NVRTC's.
    header: str | None
    paths: list[str]

    def options(self) -> Options:
        return make_options(self.defines, self.include_dirs, self.arch, self.fast_math, self.flags)


class _OptionParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ArgumentError(f"{message}\n  The options are {USAGE}.")


PARSER = _OptionParser(add_help=False, allow_abbrev=False)
PARSER.add_argument("-D", dest="defines", action="append", default=[])
PARSER.add_argument("-I", dest="include_dirs", action="append", default=[])
PARSER.add_argument("--arch", "-arch")
PARSER.add_argument("--fast-math", "--use_fast_math", action="store_true")
PARSER.add_argument("--header")


def read(line: str, evaluate: Callable[[str], object]) -> OptionLine:
    parsed, others = PARSER.parse_known_args(words_of(line, evaluate))
    flags, paths = split_flags(others)
    defines = {
        name: value if equals else None for name, equals, value in (str(item).partition("=") for item in parsed.defines)
    }
    if parsed.header is not None and not re.fullmatch(r'[^"<>\n\0]+', str(parsed.header) if parsed.header else ""):
        raise ArgumentError(f"{parsed.header!r} cannot be the name of a header")
    return OptionLine(defines, parsed.include_dirs, parsed.arch, parsed.fast_math, flags, parsed.header, paths)


def words_of(line: str, evaluate: Callable[[str], object]) -> list[str]:
    """Splits a line as a shell would. `evaluate` gives the value of each `{expression}`."""
    values: list[str] = []

    def substitute(match: re.Match[str]) -> str:
        if match[0] in ("{{", "}}"):
            return match[0][0]
        if match[1] is None:
            raise ArgumentError(
                f"the option line has an unmatched {match[0]}\n  Write {match[0] * 2} for the brace itself."
            )
        try:
            values.append(_text(evaluate(match[1].strip())))
        except Exception as error:
            raise ArgumentError(
                f"cannot evaluate {match[0]} in the option line: {type(error).__name__}: {error}"
            ) from None
        # The value goes in after splitting, so that its spaces and quotes stay text.
        return f"\0{len(values) - 1}\0"

    tidy = "".join(
        " " if character.isspace() else character
        for character in line
        if unicodedata.category(character) not in ("Cf", "Cs") and character != "\0"
    )
    return [PLACEHOLDER.sub(lambda match: values[int(match[1])], word) for word in _split(FIELD.sub(substitute, tidy))]


def _text(value: object) -> str:
    try:
        return cpp_text(value)
    except ArgumentError:
        return str(value)


def _split(line: str) -> list[str]:
    lexer = shlex.shlex(line, posix=True)
    lexer.whitespace_split = True
    lexer.escape = ""  # A backslash belongs to a Windows path.
    lexer.commenters = ""
    words = []
    try:
        for word in lexer:
            if word.startswith("#") or word == "//":
                break
            words.append(word)
    except ValueError:
        raise ArgumentError("the option line has a quote that is never closed") from None
    return words
