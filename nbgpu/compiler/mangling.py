"""Reads the names that the compiler gives its symbols."""

import contextlib
import re

import pycxxfilt

from nbgpu.compiler.cpp_types import KNOWN, Parameter, Pointer

UNNAMED_SCOPE = re.compile(r"(\(anonymous namespace\)|_INTERNAL_\w+)::")
SIMPLE_PARAMETER = re.compile(r"([\w ]+?)( const)?( volatile)?(\*?)")


def demangle(symbol: str) -> str:
    """Returns such as `void ns::scale<float>(float*, int)`. An `extern "C"` name comes back as it is."""
    if symbol.startswith("_Z"):
        with contextlib.suppress(ValueError):
            return UNNAMED_SCOPE.sub("", pycxxfilt.demangle(symbol) or symbol)
    return symbol


def function_name(symbol: str) -> str:
    """Returns such as `ns::scale`."""
    return re.split(r"[<(]", demangle(symbol).removeprefix("void "))[0]


def simple_parameters(symbol: str) -> list[Parameter] | None:
    """Returns a kernel's parameter types, without names, if its symbol says all there is to know about them."""
    match = re.search(r"\(([^()]*)\)$", demangle(symbol))
    if not match:
        return None
    parameters = []
    for text in filter(None, match[1].split(", ")):
        parts = SIMPLE_PARAMETER.fullmatch(text)
        if not parts or (parts[1] not in KNOWN and parts[1] != "void"):
            return None
        name, const, _, star = parts.groups()
        kind = Pointer(f"{'const ' if const else ''}{name}*", KNOWN.get(name), bool(const)) if star else KNOWN[name]
        parameters.append(Parameter("", kind))
    return parameters
