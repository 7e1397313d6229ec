"""Lets a `const float` be defined by another, as nvcc does.

In standard C++, `const float half_step = step / 2;` is no constant expression, even where `step` is a `const float`.
NVRTC then refuses it, since a GPU runs no initializers.
"""

import dataclasses
import re

from nbgpu.compiler.outline import Definition, DefinitionKind, outline
from nbgpu.compiler.unit import Unit

NEEDS_INITIALIZER = "dynamic initialization is not supported"
# A definition's tokens: a constant with no pointer in its type, and no call, string or list in its value.
PLAIN_CONSTANT = re.compile(r'(static )?const (\w+ )+= (?!.*(\w \(|["{]))')


def with_constexpr(unit: Unit) -> Unit:
    """Returns a unit in which the plain constants outside functions are `constexpr`."""
    return dataclasses.replace(unit, texts={name: _rewrite(text) for name, text in unit.texts.items()})


def _rewrite(text: str) -> str:
    pieces, position = [], 0
    for item in filter(_is_plain_constant, outline(text).definitions):
        pieces += [text[position : item.start], re.sub(r"\bconst\b", "constexpr", text[item.start : item.end], count=1)]
        position = item.end
    return "".join([*pieces, text[position:]])


def _is_plain_constant(item: Definition) -> bool:
    return (
        item.kind is DefinitionKind.OTHER and not item.parent and PLAIN_CONSTANT.match(" ".join(item.head)) is not None
    )
