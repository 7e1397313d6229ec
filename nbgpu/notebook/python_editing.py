"""What Tab, Shift-Tab and `?` give for a kernel in a cell of Python."""

import inspect
import re
from collections.abc import Mapping
from typing import Any

from nbgpu.compiler.mangling import unqualified
from nbgpu.errors import Error
from nbgpu.runtime.arguments.packing import LAUNCH_KEYWORDS
from nbgpu.runtime.kernel import Kernel
from nbgpu.runtime.module import Module

NOT_CODE = re.compile(r"""#.*|(?s:'''.*?(?:'''|\Z)|\"\"\".*?(?:\"\"\"|\Z))|'(?:\\.|[^'\\\n])*'?|"(?:\\.|[^"\\\n])*"?""")
# A dotted name, with any template arguments and `.simulate` after it.
SUBJECT = r"(?<![\w.])([\w.]+?)(?:\[[^][]*\])?(?:\.simulate)?"
LONGEST_CALLEE = 200


def kernel_called(name: str, namespace: Mapping[str, Any]) -> Kernel | None:
    """Looks up a dotted name, and runs none of the user's code to do it."""
    first, *attributes = name.split(".")
    value = namespace.get(first)
    for attribute in attributes:
        find = getattr if isinstance(value, Module) else inspect.getattr_static
        value = find(value, attribute, None)
    return value if isinstance(value, Kernel) else None


def launch_keywords(before: str, namespace: Mapping[str, Any]) -> tuple[str, list[str]]:
    """Returns the word that ends `before`, and the keywords that complete it if it starts an argument of a launch.

    A launch is a call of a kernel, or of a function whose first argument is one.
    """
    code = NOT_CODE.sub(lambda match: " " if match[0][0] == "#" else "''", before + "\0")
    open_brackets: list[int] = []
    for match in re.finditer(r"[][(){}]", code):
        if match[0] in "([{":
            open_brackets.append(match.start())
        else:
            del open_brackets[-1:]
    typed = re.search(r"[(,]\s*(\w*)\0$", code)
    if not typed or not open_brackets or code[start := open_brackets[-1]] != "(":
        return "", []
    subjects = [
        re.search(rf"{SUBJECT}\s*$", code[max(start - LONGEST_CALLEE, 0) : start]),
        re.match(rf"\(\s*{SUBJECT}\s*,", code[start:]),
    ]
    kernels = [kernel for match in subjects if match and (kernel := kernel_called(match[1], namespace))]
    given = re.findall(r"(\w+)\s*=", code[start:])
    names = [*LAUNCH_KEYWORDS, *_parameter_names(kernels[0])] if kernels else []
    return typed[1], [f"{name}=" for name in dict.fromkeys(names) if name.startswith(typed[1]) and name not in given]


def kernel_help(kernel: Kernel, with_source: bool) -> str:
    parts = []
    try:
        parts.append(kernel.__doc__ or repr(kernel))
        parts += [kernel.source.strip()] if with_source else []
    except Error as error:
        parts.append(f"{type(error).__name__}: {error}")
    return "\n\n".join(parts)


def _parameter_names(kernel: Kernel) -> list[str]:
    signatures = kernel_help(kernel, with_source=False).partition("\n\n")[0]
    parameters = " ".join(re.findall(rf"\b{unqualified(kernel.name)}\s*\(([^)]*\))", signatures))
    return re.findall(r"[\w>*&]\s*(?<!\w)([^\W\d]\w*)\s*[,)]", parameters)
