"""A snapshot of a source and of every header of the user's that it can reach.

NVRTC does not say which files it read. So we find the headers ourselves, and hand it copies under names of our own.
It then cannot read a user's file that the cache key does not cover, and a module compiles alike at any later time.
"""

import functools
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nbgpu.compiler.options import Options
from nbgpu.compiler.source import COMMENT, DIRECTIVE, LITERAL, UNDECODED, Source
from nbgpu.errors import CompileError

MAIN_FILE = "/nbgpu/source.cu"
MARK_INCLUDE = "nbgpu include"
# Takes the place of a literal that did not decode. The compiler then objects to it only where it is really used.
NOT_UTF8 = "nbgpu_not_utf8"
REWRITTEN = re.compile(rf"{COMMENT}|{DIRECTIVE}|{LITERAL}|{UNDECODED}", re.DOTALL)
UNDECODABLE = re.compile(rf"(?P<comment>{COMMENT})|{LITERAL}|{UNDECODED}", re.DOTALL)
INCLUDE = re.compile(
    rf"""(?P<start>^\#\s*include|__has_include(?=(?:_next)?\s*\())(?P<next>_next)?\b(?P<open>\s*\()?(?>(?:\s|{COMMENT})*)
    (?:"(?P<quoted>[^"\n]{{1,4096}})"|<(?P<angled>[^>\n]{{1,4096}})>|(?(open)(?!))(?P<macro>\w.*))""",
    re.VERBOSE | re.DOTALL,
)
PRE_INCLUDE = re.compile(r"--?(?:pre-)?include=(.+)")


@dataclass(eq=False)
class Unit:
    source: Source
    options: Options
    sources: dict[str, Source] = field(default_factory=dict)  # By the name that the compiler knows.
    texts: dict[str, str] = field(default_factory=dict)  # All that it gets, with includes pointing to those names.
    include_lines: dict[str, int] = field(default_factory=dict)  # The line of `source` that leads to each header.
    wanted: set[str] = field(default_factory=set)  # Every name that an include spells, found or not.
    names: dict[str | Path, str] = field(default_factory=dict)  # The compiler's name for each header cell and file.
    header_cells: Mapping[str, Source] = field(default_factory=dict)  # Kept only while a macro may still name one.

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"names": {}, "header_cells": {}} | state)
        if not state.get("is_complete", True):  # Release 0.1.0 took no snapshot where a macro named a header.
            vars(self).update(vars(snapshot(self.source, self.options, self.sources)))
        vars(self).pop("is_complete", None)

    def name_of(self, file: str) -> str | None:
        """Returns which of our files the compiler means. On Windows it may add a drive and turn the slashes."""
        name = "/nbgpu/" + file.replace("\\", "/").rpartition("nbgpu/")[2]
        return name if name in self.sources else None

    def source_of(self, file: str) -> Source | None:
        return self.sources.get(self.name_of(file) or "")

    def add_named_headers(self, includes: Iterable[tuple[str, int, str]]) -> bool:
        """Takes in the headers that macros turned out to name. Says whether any is new.

        Each of `includes` has the file and the line of an `#include MACRO`, and its expansion, such as `<a.h>`.
        """
        count = len(self.texts)
        # Copies of this unit with other options share these, and may be compiling in other threads.
        self.sources, self.texts, self.names = dict(self.sources), dict(self.texts), dict(self.names)
        for file, line, expansion in includes:
            if (includer := self.name_of(file)) and expansion.startswith(("<", '"')):
                self._alias(expansion[1:-1], expansion[0] == '"', includer, line)
        return len(self.texts) > count

    def add_source(self) -> None:
        self.sources[MAIN_FILE] = self.source
        self._read_new()
        for match in filter(None, map(PRE_INCLUDE.fullmatch, self.options.flags)):
            self._alias(match[1], True, MAIN_FILE, self.source.first_line)

    def _alias(self, spelled: str, is_quoted: bool, includer: str, line: int) -> None:
        """Serves a header under the name that the user spelled, where we cannot change that spelling."""
        if not (name := self._header(spelled, is_quoted, includer, line)):
            return
        if self.texts.setdefault(spelled, text := f'#include "{name}"\n') != text:
            raise CompileError(
                f"macros name two different headers as {spelled}\n  {self.sources[includer].quote(line)}\n"
                "  Include one of them directly, or rename it.",
                self.include_lines.get(includer, line),
            )
        self._read_new()

    def _read_new(self) -> None:
        while unread := [name for name in self.sources if name not in self.texts]:
            for name in unread:
                self.texts[name] = self._rewrite(name)

    def _rewrite(self, name: str) -> str:
        source = self.sources[name]
        source.refuse_swallowed_lines()
        if "include" not in source.code and not source.is_lossy:
            return source.code
        line, position = 1, 0

        def rewrite(match: re.Match[str]) -> str:
            nonlocal line, position
            text = match[0]
            if source.is_lossy and UNDECODED in text and re.match(r"[^#]|#\s*define", text):
                text = UNDECODABLE.sub(_mark_undecoded, text)
            if text[0] == "#" and "include" in text:
                line, position = line + source.code.count("\n", position, match.start()), match.start()
                text = INCLUDE.sub(functools.partial(self._redirect, includer=name, line=line), text)
            return text

        return REWRITTEN.sub(rewrite, source.code)

    def _redirect(self, match: re.Match[str], includer: str, line: int) -> str:
        if macro := match["macro"]:
            # Only the compiler can expand it. It logs the result, which is passed to `add_named_headers`.
            macro = re.sub(rf"{COMMENT}|\\\n", " ", macro, flags=re.DOTALL)
            here = f'#line {line} "{includer}"\n'
            name = f"{includer}.{line}"
            self.texts[name] = (
                f'{here}#pragma message("{MARK_INCLUDE} " NBGPU_SPELL({macro}))\n{here}#include {macro}\n'
            )
            target = f'"{name}"'
        else:
            spelled = match["quoted"] or match["angled"]
            found = self._header(spelled, bool(match["quoted"]), includer, line, is_next=bool(match["next"]))
            if not found and not match["next"]:
                return match[0]
            target = f'"{found}"' if found else f"<{spelled}>"
        return f"{match['start']}{match['open'] or ''} {target}" + "\n" * match[0].count("\n")

    def _header(self, spelled: str, is_quoted: bool, includer: str, line: int, is_next: bool = False) -> str | None:
        """Returns the compiler's name for a header of the user's, or None if they have none that is so spelled."""
        self.wanted.add(spelled)
        own_folder = self.sources[includer].directory if is_quoted else None
        folders = [*filter(None, [own_folder]), *self.options.include_dirs]
        paths = [Path(spelled)] if os.path.isabs(spelled) else [folder / spelled for folder in folders]
        choices: list[str | Path] = [spelled] * (spelled in self.header_cells)
        choices += dict.fromkeys(path.resolve() for path in paths if os.path.isfile(path))
        if is_next:
            passed = [index for index, choice in enumerate(choices) if self.names.get(choice) == includer]
            del choices[: max(passed, default=-1) + 1]
        if not choices:
            return None
        if (found := choices[0]) not in self.names:
            source = Source.read(found) if isinstance(found, Path) else self.header_cells[found]
            name = self.names[found] = f"/nbgpu/header_{len(self.names)}.h"
            self.sources[name] = source
            self.include_lines[name] = self.include_lines.get(includer, line)
        return self.names[found]


def snapshot(source: Source, options: Options, header_cells: Mapping[str, Source]) -> Unit:
    unit = Unit(source, options, header_cells=dict(header_cells) if source.sees_cells else {})
    unit.add_source()
    if not any(MARK_INCLUDE in text for text in unit.texts.values()):
        unit.header_cells = {}
    return unit


def _mark_undecoded(match: re.Match[str]) -> str:
    if match["comment"] or UNDECODED not in match[0]:
        return match[0]
    return f" {NOT_UTF8} " + "\\\n" * match[0].count("\n")
