"""Reads the names that the compiler gives its symbols."""

import contextlib
import re

import pycxxfilt

from nbgpu.compiler.cpp_types import KNOWN, CppType, Parameter, Pointer
from nbgpu.compiler.views import match_view, view_of

UNNAMED_SCOPE = re.compile(r"(\(anonymous namespace\)|_INTERNAL_\w+)::")
SIMPLE_PARAMETER = re.compile(r"([\w ]+?)( const)?( volatile)?(\*?)")


def demangle(symbol: str) -> str:
    """Returns such as `void ns::scale<float>(float*, int)`. An `extern "C"` name comes back as it is."""
    if symbol.startswith("_Z"):
        with contextlib.suppress(ValueError):
            return UNNAMED_SCOPE.sub("", pycxxfilt.demangle(symbol) or symbol)
    return symbol


def with_unnamed_scopes_of(original: str, ptx: str) -> str:
    """Gives one build's PTX the symbols of another's. Those of an anonymous namespace differ each time."""
    for stem in ("_GLOBAL__N_", "_INTERNAL_"):
        own, wanted = (_length_prefixed(stem, text) for text in (ptx, original))
        ptx = ptx.replace(own, wanted) if own and wanted else ptx
    return ptx


def _length_prefixed(stem: str, text: str) -> str:
    match = re.search(rf"(\d\d){stem}", text)
    return text[match.start() : match.end(1) + int(match[1])] if match else ""


def function_name(symbol: str) -> str:
    """Returns such as `ns::scale`."""
    return re.split(r"[<(]", demangle(symbol).removeprefix("void "))[0]


def is_compilers_own(symbol: str) -> bool:
    """Says whether a variable is one that the compiler made, such as a string, or has a reserved name."""
    return symbol.startswith(("$", "__"))


def unqualified(name: str) -> str:
    """Returns `scale` for `ns::scale`."""
    return name.rpartition("::")[2]


def variable_name(symbol: str) -> str:
    """Returns the name that a variable has in its own scope. The symbol may have the suffix of an inner PTX scope."""
    return unqualified(demangle(symbol.partition("@")[0]))


def spelled_parameters(symbol: str) -> list[str] | None:
    """Returns the types of a kernel's parameters, with every alias resolved, if its symbol has them."""
    match = re.search(r"\(([^()]*)\)$", demangle(symbol))
    return _split_outside_brackets(match[1]) if match else None


def simple_parameters(symbol: str) -> list[Parameter] | None:
    """Returns a kernel's parameter types, without names, if its symbol says all there is to know about them."""
    if (spellings := spelled_parameters(symbol)) is None:
        return None
    parameters = [Parameter("", kind) for kind in map(_simple_type, spellings) if kind]
    return parameters if len(parameters) == len(spellings) else None


def _split_outside_brackets(text: str) -> list[str]:
    """Splits a list of types at its own commas."""
    parts: list[str] = []
    for piece in filter(None, text.split(", ")):
        is_open = bool(parts) and parts[-1].count("<") > parts[-1].count(">")
        parts.append(f"{parts.pop()}, {piece}" if is_open else piece)
    return parts


def _simple_type(text: str) -> CppType | None:
    if text.startswith(("gpu::", "cuda::std::")) and (view := match_view(text)):
        pointer = _simple_type(f"{view['element']}*")
        is_usual = "mdspan<" not in text or "::default_accessor<" in text  # Another accessor may hold more.
        return view_of(view, pointer) if isinstance(pointer, Pointer) and pointer.target and is_usual else None
    parts = SIMPLE_PARAMETER.fullmatch(text)
    if not parts or (parts[1] not in KNOWN and parts[1] != "void"):
        return None
    name, const, _, star = parts.groups()
    return Pointer(f"{'const ' if const else ''}{name}*", KNOWN.get(name), bool(const)) if star else KNOWN[name]
