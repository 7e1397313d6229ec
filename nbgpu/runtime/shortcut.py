"""The fast launch path: a function written for one signature.

The general path checks a launch, and leaves a plan for it under the launch's shape and the likenesses of its buffers.
A later call that finds a plan has only to pack its arguments and call the driver. Anything else, including any value
that does not fit, falls back to the general path, which does the explaining.
"""

import struct
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from nbgpu.backend import Shortcut
from nbgpu.compiler.build import Entry
from nbgpu.compiler.cpp_types import Pointer, Scalar
from nbgpu.errors import Error
from nbgpu.runtime.buffer import DeviceBuffer

MOST_PLANS = 1024
MISSING = object()
CODES = {"i1": "b", "u1": "B", "i2": "h", "u2": "H", "i4": "i", "u4": "I", "i8": "q", "u8": "Q", "b1": "?"}
CODES |= {"f2": "e", "f4": "f", "f8": "d"}
# `struct` itself refuses an integer that does not fit, but would take a truth value or a float from anything.
CONDITIONS = {"?": "({0} is True or {0} is False)"} | dict.fromkeys("efd", "(type({0}) is float or type({0}) in reals)")
REALS = frozenset({float, int, np.float16, np.float32, np.float64})

TEMPLATE = """
def launch({parameters}*extra, grid_dim=None, block_dim=None, shared_mem_bytes=0, **named):
    try:
        if {conditions}:
            try:
                arguments, go = local.plans[grid_dim, block_dim, shared_mem_bytes, {likenesses}]
                pack(arguments, 0, {values})
            except Exception:
                pass
            else:
                if not go()[0]:
                    return
        given = [value for value in ({names}) if value is not MISSING]
        general([*given, *extra], named, grid_dim, block_dim, shared_mem_bytes)
    except Error as error:
        error.__traceback__ = None
        error.__suppress_context__ = True
        raise
"""

General = Callable[[Sequence[Any], Mapping[str, Any], Any, Any, Any], None]


class Plans(threading.local):
    """Each thread packs into memory of its own, since the driver reads it with the interpreter's lock released."""

    def __init__(self) -> None:
        self.plans: dict[tuple[Any, ...], tuple[bytearray, Shortcut]] = {}


class FastPath:
    def __init__(self, entry: Entry, general: General) -> None:
        self._local = Plans()
        names = [f"argument_{index}" for index in range(len(entry.types))]
        codes = ["8s" if isinstance(kind, Pointer) else _code(kind) for kind in entry.types]
        self._pointers = [index for index, kind in enumerate(entry.types) if isinstance(kind, Pointer)]
        self._is_possible = all(codes)
        layout = "<"
        for code, offset in zip(codes, entry.function.parameter_offsets) if self._is_possible else ():
            layout += "x" * (offset - struct.calcsize(layout)) + code
        conditions = [CONDITIONS[code].format(name) for name, code in zip(names, codes) if code in CONDITIONS]
        source = TEMPLATE.format(
            parameters="".join(f"{name}=MISSING, " for name in names) + ("/, " if names else ""),
            names="".join(f"{name}, " for name in names),
            conditions=" and ".join(["not (extra or named)", *conditions]) if self._is_possible else "False",
            likenesses=", ".join(f"{names[index]}._likeness" for index in self._pointers),
            values=", ".join(
                f"{name}._packed_address" if index in self._pointers else name for index, name in enumerate(names)
            ),
        )
        scope: dict[str, Any] = {"__name__": __name__, "MISSING": MISSING, "Error": Error}
        scope |= {"local": self._local, "pack": struct.Struct(layout).pack_into, "reals": REALS}
        scope |= {"general": general}
        exec(compile(source, f"<launch of {entry.name}>", "exec"), scope)
        self.launch: Callable[..., None] = scope["launch"]

    def key(self, args: Sequence[Any], *shape: Any) -> tuple[Any, ...] | None:
        """Returns what a plan for this launch would be kept under, if it can have one."""
        if not self._is_possible or not all(isinstance(args[index], DeviceBuffer) for index in self._pointers):
            return None
        key = (*shape, *(args[index]._likeness for index in self._pointers))
        try:
            hash(key)
        except TypeError:  # A dimension given as a list.
            return None
        return key

    def remember(self, key: tuple[Any, ...], arguments: bytearray, shortcut: Shortcut) -> None:
        if len(self._local.plans) >= MOST_PLANS:
            self._local.plans.clear()
        self._local.plans[key] = (arguments, shortcut)


def _code(kind: object) -> str:
    return CODES.get(kind.dtype.str[1:], "") if isinstance(kind, Scalar) else ""
