"""Leaves the host code out of a whole program, so that NVRTC can compile its kernels.

The device code is what is marked as such, and all that it mentions by name, directly or not. In a file that shows
signs of host code, every other definition is blanked out, and so are the includes that NVRTC cannot serve. Lines and
columns stay where they were.

A name proves little: a kernel's variable `init` keeps the host's function `init`, and a macro can paste a name that no
text spells. So the compiler has the last word. A function with no `__device__` in which it finds errors loses its body,
and whatever it misses is put back. If it then misses that body, the errors were real, and they are what the user sees.
"""

import dataclasses
import enum
import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from nbgpu.compiler import diagnostics, standard
from nbgpu.compiler.diagnostics import Diagnostic
from nbgpu.compiler.host_headers import include_in_place_of, is_host_header, is_unservable
from nbgpu.compiler.outline import Definition, DefinitionKind, Directive, Outline
from nbgpu.compiler.references import HOST_CODE, WORD, References
from nbgpu.compiler.source import TOKEN
from nbgpu.compiler.unit import MAIN_FILE, Unit

KNOWS_NVRTC = "__CUDACC_RTC__"  # A header that tests this hides its own host code.
INCLUDED = re.compile(r'#[ \t]*include[ \t]*[<"]([^>"\n]{1,4096})')
KEPT_DIRECTIVE = re.compile(r"#\s*(if|el|endif|define|undef|line)")
FILLED_VARIABLE = re.compile(r"\bcudaMemcpyToSymbol(?:Async)? \( (?>(?:\w+ :: )*)(\w+)")
WRONG_ANYWHERE = ("expected", "static assertion failed")  # Errors that nvcc would give too.
MOST_REVISIONS = 10
MOST_NAMED = 4


class Cut(enum.IntEnum):
    """How much of a definition is blanked out."""

    NOTHING = 0
    BODY = 1  # The function stays declared, so that a call to it cannot quietly go to another overload.
    WHOLE = 2


class DeviceCode:
    """The part of a unit that goes to the compiler, as `unit`. `revise` corrects the choice from the errors."""

    def __init__(self, whole: Unit, more_code: str) -> None:
        """`more_code` is compiled along with the unit, and may name its definitions."""
        self.unit = self._whole = whole
        self._roots = set(WORD.findall(" ".join([more_code, whole.options.defines, *whole.options.flags])))
        self._roots |= {word.removeprefix("D") for word in self._roots}  # As in `-DTILE=16`.
        self._files: set[str] = set()  # Those that are cut down. The rest go to the compiler whole.
        self._cuts: dict[Definition, Cut] = {}
        self._skipped_headers: dict[str, None] = {}
        self._revisions = 0
        self._missed: set[Definition] = set()  # They were cut, and the compiler asked for them.
        self._broken: dict[Definition, Cut] = {}  # They were kept, and the compiler found errors in them.
        self._errors: dict[Definition, list[Diagnostic]] = {}  # Those errors.
        self._references = References({}, ())
        self._texts = {name: whole.texts[name] for name in whole.sources}
        own = {name: text for name, text in self._texts.items() if name == MAIN_FILE or KNOWS_NVRTC not in text}
        # A look at the bare text spares most cells the rest.
        suspects = [name for name, text in own.items() if _may_have_host_code(text)]
        self._has_host_code = bool(suspects) and _has_host_code(References(self._texts, suspects))
        if self._has_host_code:
            self._add_files(name for name, text in own.items() if name == MAIN_FILE or _may_serve_host(text))
            self._select()

    @property
    def missing_headers(self) -> list[str]:
        """The skipped headers that are nowhere to be found, and that device code might have needed."""
        return [name for name in self._skipped_headers if not is_host_header(name)]

    @property
    def summary(self) -> str:
        """A line that names what was skipped, and the variables that are therefore unset. It may be empty."""
        if self.unit is self._whole:
            return ""
        functions = [item.names[-1] for item, cut in self._cuts.items() if cut and item.body and item.names]
        missing = [f"{name} (not found)" for name in self.missing_headers]
        headers = missing + list(filter(is_host_header, self._skipped_headers))
        named = "; ".join(map(_some, filter(None, [sorted(functions, key="main".__ne__), headers])))
        skipped = f"Skipped the host code: {named}." if named else "Skipped the host code."
        code = " ".join(word for item, cut in self._cuts.items() if cut for word in item.body)
        variables = _some(FILLED_VARIABLE.findall(code))
        return f"{skipped} It would have filled {variables}: use `module.variable`." if variables else skipped

    def revise(self, errors: list[Diagnostic]) -> bool:
        """Changes what is skipped, if that might cure the errors. Says whether it did."""
        self._revisions += 1
        if not errors or self._revisions > MOST_REVISIONS:
            return False
        # With no sign of host code, an error is most likely a slip. But unused code may call the C library.
        has_kernels = any("__global__" in text for text in self._texts.values())
        if not (self._has_host_code or (has_kernels and diagnostics.names_missed(errors[0]))):
            return False
        before = self.unit.texts
        for step in (self._cut_more_files, self._restore_missed, self._cut_broken):
            if step(errors):
                self._select()
            if self.unit.texts != before:
                return True
        return False

    def real_errors(self, errors: list[Diagnostic]) -> list[Diagnostic]:
        """Where the last compilation missed a broken definition, gives the errors in that definition instead."""
        causes = [error for item in self._missed_among(self._errors, errors) for error in self._errors[item]]
        return causes + [error for error in errors if not self._missed_among(self._errors, [error])]

    def _add_files(self, names: Iterable[str]) -> None:
        self._files.update(names)
        self._references = References(self._texts, self._files)

    def _select(self) -> None:
        kept, mentioned = self._references.reach(self._roots, self._missed, self._words_kept)
        self._cuts.clear()
        self._skipped_headers.clear()
        texts = dict(self._whole.texts)
        for name, file in self._references.outlines.items():
            visible = [item for item in file.definitions if item.parent is None or item.parent in kept]
            self._cuts |= {item: self._cut_of(item) if item in kept else Cut.WHOLE for item in visible}
            spans = [_span(item, self._cuts[item]) for item in visible if self._cuts[item]]
            if self._has_host_code and (includes := list(_unservable_includes(file))):
                last_condition = self._references.last_open_condition(name, kept, mentioned, self._roots)
                for directive, header in includes:
                    if is_host_header(header) or directive.start > last_condition:
                        self._skipped_headers[header] = None
                        spans.append((directive.start, directive.end, include_in_place_of(header)))
            texts[name] = _blank(file.text, spans)
            if self._has_host_code and KNOWS_NVRTC not in file.text:  # Programs test this to tell CUDA from HIP.
                texts[name] = re.sub(r"\b__NVCC__\b", "__CUDACC__", texts[name])
        self.unit = self._whole if texts == self._whole.texts else dataclasses.replace(self._whole, texts=texts)

    def _words_kept(self, item: Definition) -> list[str]:
        return {Cut.NOTHING: item.head + item.body, Cut.BODY: item.head, Cut.WHOLE: []}[self._cut_of(item)]

    def _cut_of(self, item: Definition) -> Cut:
        """Returns what to cut from a definition that device code may be using."""
        references = self._references
        if item in self._broken:
            return self._broken[item]
        if item in self._missed or not references.is_removable(item):
            return Cut.NOTHING
        if references.is_host(item.head):
            return Cut.WHOLE
        return _least_cut(item) if references.is_host(item.body) else Cut.NOTHING

    def _cut_more_files(self, errors: list[Diagnostic]) -> bool:
        files = {name for error in errors for name, _ in diagnostics.places(error, self._whole)} - self._files
        if files:
            self._add_files(files)
        return bool(files)

    def _restore_missed(self, errors: list[Diagnostic]) -> bool:
        suspected = [item for item, cut in self._cuts.items() if cut and item not in self._broken]
        missed = self._missed_among(suspected, errors)
        self._missed.update(missed)
        return bool(missed)

    def _cut_broken(self, errors: list[Diagnostic]) -> bool:
        found: dict[Definition, list[tuple[Diagnostic, int]]] = defaultdict(list)
        for error in errors if self._has_host_code else ():
            # An error in a template is the fault of the first definition on its way that need not be device code.
            for name, line in diagnostics.places(error, self._whole):
                suspects = list(filter(None, map(self._removable_around, self._references.around(name, line))))
                for item in suspects:
                    found[item].append((error, line))
                if suspects:
                    break
        for item, own in found.items():
            (first, line), file = own[0], self._references.outlines[self._references.file_of[item]]
            # The lack of a `constexpr` function's body gives errors that do not name it.
            if not first.text.startswith(WRONG_ANYWHERE) and not (item.body and "constexpr" in item.head):
                is_in_head = self._cuts[item] is Cut.BODY or line < file.line_of(item.body_start or item.start)
                self._broken[item] = Cut.WHOLE if is_in_head else _least_cut(item)
                self._errors.setdefault(item, [error for error, _ in own])
        return bool(found)

    def _removable_around(self, item: Definition) -> Definition | None:
        """A class goes as a whole, for an error in its data."""
        if item.parent and item.parent.names and not self._references.is_removable(item):
            item = item.parent
        is_there = self._cuts.get(item, Cut.WHOLE) is not Cut.WHOLE
        return item if is_there and self._references.is_removable(item) else None

    def _missed_among(self, definitions: Iterable[Definition], errors: list[Diagnostic]) -> list[Definition]:
        names = {name for error in errors for name in diagnostics.names_missed(error)}
        return [item for item in definitions if not names.isdisjoint(item.head if _is_opaque(item) else item.names)]


def _has_host_code(references: References) -> bool:
    headers = (header for file in references.outlines.values() for _, header in _unservable_includes(file))
    return references.has_host_code() or any(map(is_host_header, headers))


@functools.lru_cache(maxsize=1024)
def _may_have_host_code(text: str) -> bool:
    return bool(HOST_CODE.search(text)) or any(map(is_host_header, INCLUDED.findall(text)))


def _may_serve_host(text: str) -> bool:
    """Says whether a header has host code, or includes what only host code can use in full."""
    headers = INCLUDED.findall(text)
    return _may_have_host_code(text) or any(name in standard.EMPTY_HEADERS or is_unservable(name) for name in headers)


def _unservable_includes(file: Outline) -> Iterator[tuple[Directive, str]]:
    for directive in file.directives:
        if (match := INCLUDED.match(f"#{directive.name} {directive.text}")) and is_unservable(match[1]):
            yield directive, match[1]


def _is_opaque(item: Definition) -> bool:
    """Says whether any word of its head may be its name: it is an operator, or starts with a macro's call."""
    return item.kind is not DefinitionKind.CLASS and (
        not item.names or (item.names[0].isupper() and item.kind is DefinitionKind.FUNCTION)
    )


def _least_cut(item: Definition) -> Cut:
    # A member that is defined outside its class cannot be declared there. A destructor is called without being asked.
    return Cut.BODY if item.body and not item.qualifier and "~" not in item.head else Cut.WHOLE


def _span(item: Definition, cut: Cut) -> tuple[int, int, str]:
    """Returns the start and the end of what to blank out, and what to put first."""
    return (item.body_start, item.end, ";") if cut is Cut.BODY and item.body_start else (item.start, item.end, "")


def _blank(text: str, spans: list[tuple[int, int, str]]) -> str:
    """Keeps the line breaks, and the directives that what follows may depend on."""

    def blank(token: re.Match[str]) -> str:
        if KEPT_DIRECTIVE.match(token[0]):
            return token[0]
        return "\n".join(" " * len(line) for line in token[0].split("\n"))

    pieces, position = [], 0
    for start, end, first in sorted(spans):
        if start >= position:  # Otherwise it lies within the last one.
            pieces += [text[position:start], first, TOKEN.sub(blank, text[start:end]).removeprefix(" " * len(first))]
            position = end
    return "".join([*pieces, text[position:]])


def _some(names: list[str]) -> str:
    names = list(dict.fromkeys(names))
    return ", ".join(names[:MOST_NAMED]) + f" and {len(names) - MOST_NAMED} more" * (len(names) > MOST_NAMED)
