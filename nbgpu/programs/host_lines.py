"""Turns the addresses of host calls into the user's lines, and words the errors that blame them."""

import re
import subprocess
from collections.abc import Sequence
from typing import NamedTuple

from nbgpu.compiler.source import Source
from nbgpu.errors import HostFault, Quote
from nbgpu.programs.build import BuiltProgram

Calls = Sequence[int]  # Addresses within the program's library, innermost first.
LAUNCH_STUB = re.compile(r"__device_stub_|\.cudafe1\.stub\.c:")  # In a function's name, or in its file's.


class HostLine(NamedTuple):
    source: Source
    line: int

    def quote(self, lead: str = "") -> Quote:
        return Quote(lead + self.source.quote(self.line), self.source.label, self.source.code, self.line)

    def drops_result_of(self, function: str) -> bool:
        """Says whether the line calls `function` as a whole statement."""
        tokens = self.source.tokens
        starts = (index for index, token in enumerate(tokens) if token.text == function and token.line == self.line)
        return any(_starts_statement([token.text for token in tokens[:start]]) for start in starts)


class HostLines:
    def __init__(self, executable: BuiltProgram) -> None:
        self._executable = executable
        self._known: dict[tuple[int, ...], list[HostLine]] = {}

    def of(self, calls: Calls) -> list[HostLine]:
        """Returns the lines that the user wrote, innermost first."""
        key = tuple(calls)
        if key not in self._known:
            self._known[key] = self._look_up(calls) if calls else []
        return self._known[key]

    def quotes(self, calls: Calls, lead: str = "") -> list[Quote]:
        """Quotes the innermost line and, if that is in a helper, the calls that led to it."""
        lines = self.of(calls)
        chosen = dict.fromkeys([*lines[:2], *lines[-1:]])
        return [line.quote("called from " if number else lead) for number, line in enumerate(chosen)]

    def line(self, calls: Calls) -> int | None:
        """As for a kernel, an error's line is in one of the program's own files, not in a header."""
        return next((line for source, line in self.of(calls) if self._executable.project.is_given(source)), None)

    def fault(self, headline: str, calls: Calls, *details: str | Quote) -> HostFault:
        parts = [*self.quotes(calls), *details]
        text = "\n  ".join([headline, *(part.text if isinstance(part, Quote) else part for part in parts)])
        fault = HostFault(text, self.line(calls))
        fault.quotes = tuple(part for part in parts if isinstance(part, Quote))
        return fault

    def _look_up(self, calls: Calls) -> list[HostLine]:
        command = ["addr2line", "--functions", "--inlines", f"--exe={self._executable.library}", *map(hex, calls)]
        output = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace", check=False).stdout
        functions, places = output.splitlines()[::2], output.splitlines()[1::2]
        # A launch passes through stubs, and a host function that nvcc puts at the line of the kernel.
        stubs = [index for index, frame in enumerate(zip(functions, places)) if any(map(LAUNCH_STUB.search, frame))]
        first = stubs[-1] + 2 if stubs else 0
        lines = []
        for place in places[first:]:
            file, _, line = place.partition(" (discriminator")[0].rpartition(":")
            if line.isdecimal() and (source := self._executable.project.source_of(file)):
                lines.append(HostLine(source, int(line)))
        return lines


class HostCaller(NamedTuple):
    """The calls that queued some work. Their lines are looked up only for a report."""

    lines: HostLines
    calls: Calls

    @property
    def line(self) -> int | None:
        return self.lines.line(self.calls)

    def quotes(self, lead: str) -> list[Quote]:
        return self.lines.quotes(self.calls, lead)


def _starts_statement(before: list[str]) -> bool:
    if before[-1] != ")":
        return before[-1] in (";", "{", "}", "else", "do") or before[-1].startswith("#")
    depth = 0
    for index in reversed(range(len(before))):
        depth += {")": 1, "(": -1}.get(before[index], 0)
        if not depth:
            return before[index - 1] in ("if", "for", "while")
    return False
