"""Takes a variable apart into the arrays of numbers that a table or a heat map can show."""

import functools
import re
from typing import NamedTuple

import numpy as np

from nbgpu.compiler.cpp_types import Pointer
from nbgpu.measure.debugging.arrays import Arrays
from nbgpu.measure.debugging.instrumentation.stops import Stop
from nbgpu.measure.debugging.moments import POINTED, Moment
from nbgpu.measure.debugging.values import Cells, Held, Masked, cells_of, decode, members_of, type_at
from nbgpu.views.debugging import heat_map

MOST_PARTS = 24  # Of one variable.
BRACKETS_OR_MEMBER = re.compile(r"\[[^][]*\]|\([^()]*\)|\.\w+")


class Part(NamedTuple):
    """A variable, or a member of one, that is made of numbers."""

    name: str
    held: Held
    cells: Cells
    values: Masked

    @staticmethod
    def of(name: str, held: Held, members: tuple[str, ...]) -> "Part":
        return Part(".".join((name, *members)), held, cells_of(held, members), decode(held, members))

    @staticmethod
    def find(moment: Moment, name: str) -> "Part | None":
        stem, *members = name.split(".")
        held = moment.find(stem)
        return Part.of(stem, held, tuple(members)) if held and tuple(members) in members_of(held.type) else None

    @property
    def own_start(self) -> str:
        """How a pointer parameter is shown while it points where it did. That is not worth a row."""
        return f"&{self.name.partition('.')[0]}[0]"

    @property
    def is_pointer(self) -> bool:
        return isinstance(type_at(self.held.type, self.name.split(".")[1:]), Pointer)

    def label(self, place: int) -> str:
        """Returns such as `tile[3][7]`."""
        index = np.unravel_index(place, self.values.shape)[self.cells.threads is not None :]
        return self.name.replace(POINTED, "") + "".join(f"[{at}]" for at in index)

    def words(self, values: Masked, arrays: Arrays, digits: int = 4) -> list[str]:
        kind = type_at(self.held.type, self.name.split(".")[1:])
        if not isinstance(kind, Pointer):
            return heat_map.texts(values, digits)
        describe = functools.cache(
            lambda address: arrays.describe(address, kind.target.size_bytes if kind.target else 1)
        )
        return [heat_map.UNKNOWN if address is None else describe(address) for address in values.ravel().tolist()]


def parts_of(name: str, held: Held) -> list[Part]:
    return [Part.of(name, held, members) for members in members_of(held.type)[:MOST_PARTS]]


def part_names(moment: Moment) -> list[str]:
    helds = ((name, held) for name in moment.names if (held := moment.find(name)))
    return [".".join((name, *members)) for name, held in helds for members in members_of(held.type)[:MOST_PARTS]]


def words_of(stop: Stop) -> list[str]:
    """Returns the names in a statement, in order."""
    return re.findall(r"[A-Za-z_]\w*", _text_of(stop))


def assigned_by(stop: Stop) -> str:
    """Returns the variable that a statement assigns first, outside any parentheses, or nothing."""
    text, count = _text_of(stop), 1
    while count:
        text, count = BRACKETS_OR_MEMBER.subn("", text)
    match = re.search(r"(\w+)\s*[-+*/%&|^]?=(?!=)", text)
    return match[1] if match else ""


def _text_of(stop: Stop) -> str:
    return " ".join(line.partition("//")[0] for line in stop.source.lines[stop.line - 1 : stop.last_line])
