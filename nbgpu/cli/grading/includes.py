"""Keeps a submission from including the teacher's files, or a classmate's.

The compiler quotes the lines that it cannot read, so such a file could even end up in a student's feedback.
"""

import dataclasses
import os
import re
from collections.abc import Sequence
from pathlib import Path

from nbgpu.compiler.source import Source
from nbgpu.errors import CompileError

HEADER_SUFFIXES = (".h", ".hpp", ".cuh", ".inl")
CONTINUATION = r"(?:\\|\?\?/)[^\S\n]*\n"
SPLICE = f"(?>(?:{CONTINUATION})*)"  # The compiler joins lines before it reads words.
GAP = rf"(?>(?:[^\S\n]|{CONTINUATION}|/{SPLICE}\*(?s:.*?)\*{SPLICE}/)*)"
WORDS = "|".join(SPLICE.join(word) for word in ("include", "import", "embed"))
# It errs towards finding too many: it reads a directive inside a block comment or a raw string too.
DIRECTIVE = re.compile(rf"(?m)(?:^/?|\*/)[^\S\n]*+(?:\#|%{SPLICE}:|\?\?=){GAP}(?:{WORDS})(?P<rest>.*)")
PLAIN_NAME = re.compile(r'\s*(?:"(?P<quoted>[\w+ ./-]+)"|<(?P<angled>[\w+./-]+)>)')


def included_names(source: Source) -> list[str]:
    """Returns the headers that a source names, and refuses any that could lie outside the compiler's own folders."""
    names = []
    for directive in DIRECTIVE.finditer(source.code):
        plain = PLAIN_NAME.match(directive["rest"])
        name = plain["quoted"] or plain["angled"] if plain else ""
        if not name or name.startswith("/") or ".." in name:
            line = source.code.count("\n", 0, directive.start("rest")) + 1
            raise CompileError(
                f"a submission may include a header only by a plain, relative name\n  {source.quote(line)}", line
            )
        names.append(name)
    return names


def headers_for(source: Source, cells: dict[str, Source], folders: Sequence[Path]) -> dict[str, Source]:
    """Returns the header cells and header files that `source` includes, directly or not."""
    found: dict[str, Source] = {}
    unread = [source]
    while unread:
        for name in included_names(unread.pop()):
            if name not in found and (header := cells.get(name) or _header_file(name, folders)):
                found[name] = header
                unread.append(header)
    return found


def read_alone(path: Path) -> Source:
    """Returns a file's source, with no folder for the compiler to search."""
    return dataclasses.replace(Source.read(path), directory=None)


def _header_file(name: str, folders: Sequence[Path]) -> Source | None:
    for folder in folders if name.endswith(HEADER_SUFFIXES) else ():
        path = folder / name
        if os.path.isfile(path) and path.resolve().is_relative_to(folder.resolve()):
            return read_alone(path)
    return None
