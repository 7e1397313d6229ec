"""The fast launch path: a function written for one signature.

The general path checks a launch, and leaves a plan for it under the launch's shape and the likenesses of its arrays.
A later call that finds a plan has only to pack its arguments and call the driver. Anything else, including any value
that does not fit, falls back to the general path, which does the explaining.

Each step here shows in a launch's time. So `__class__` stands for `type`, and the commonest launches find their plans
in nested dictionaries, which takes less than making and hashing a tuple.
"""

import contextlib
import functools
import struct
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from types import CodeType
from typing import Any

import numpy as np

from nbgpu.backend import Backend, Shortcut
from nbgpu.compiler.build import Entry
from nbgpu.compiler.cpp_types import Pointer, Scalar, Struct
from nbgpu.errors import Error
from nbgpu.ptx.tensor_maps import MAP_BYTES, use_of
from nbgpu.runtime.buffer import DeviceBuffer
from nbgpu.runtime.foreign import TO_READ, TO_WRITE, Glance
from nbgpu.runtime.tensor_map import TensorMap, encoded

MOST_PLANS, SHAPE_PARTS = 1024, 3
RECENT_MAPS = 16
MISSING = object()
CODES = {"i1": "b", "u1": "B", "i2": "h", "u2": "H", "i4": "i", "u4": "I", "i8": "q", "u8": "Q", "b1": "?"}
CODES |= {"f2": "e", "f4": "f", "f8": "d"}
# `struct` itself refuses an integer that does not fit, but would take a truth value or a float from anything.
CONDITIONS = dict.fromkeys("efd", "({0}.__class__ is float or type({0}) in reals)")
CONDITIONS |= {"?": "({0} is True or {0} is False)"}
POINTER, MAP = ARRAYS = ("8s", f"{MAP_BYTES}s")
REALS = frozenset({float, int, np.float16, np.float32, np.float64})

TEMPLATE = """
def launch({parameters}*extra, grid_dim=None, block_dim=None, shared_mem_bytes=0, **named):
    try:
        try:
            if not ({conditions}):
                raise TypeError  # Before `pack`, which would warn of a complex number.
            if {all_buffers} and not named:
                {plan} = local.nested[grid_dim][block_dim][shared_mem_bytes]{likenesses}
                pack(arguments, 0, {buffer_values})
            else:
                {glances}
                key = (grid_dim, block_dim, shared_mem_bytes, {keys} *named.items())
                {plan} = local.plans[key]
                pack(arguments, 0, {values})
            if not ({in_bounds} or ({integers}) in seen):
                raise LookupError
        except Exception:
            pass
        else:
            if not call(*bound):
                return
        given = [value for value in ({names}) if value is not MISSING]
        general([*given, *extra], named, grid_dim, block_dim, shared_mem_bytes)
    except Error as error:
        error.__traceback__ = None
        error.__suppress_context__ = True
        raise
"""

General = Callable[[Sequence[Any], Mapping[str, Any], Any, Any, Any], None]
ALL_PATHS: "weakref.WeakSet[FastPath]" = weakref.WeakSet()


def forget_plans() -> None:
    for path in list(ALL_PATHS):
        path.scope["local"] = threading.local()


class FastPath:
    def __init__(self, entry: Entry, backend: Backend, general: General) -> None:
        codes = list(map(_code, entry.types))
        self._arrays = {index: _glances(entry, index, backend) for index, code in enumerate(codes) if code in ARRAYS}
        self._is_possible = all(codes)
        layout = "<"
        for code, offset in zip(codes, entry.function.parameter_offsets) if self._is_possible else ():
            layout += "x" * (offset - struct.calcsize(layout)) + code
        self.scope: dict[str, Any] = {"__name__": __name__, "MISSING": MISSING, "Error": Error, "reals": REALS}
        self.scope |= {f"argument_{index}_glances": glances for index, glances in self._arrays.items()}
        self.scope["DeviceBuffer"] = DeviceBuffer
        # Each thread packs into memory of its own, since the driver reads it with the interpreter's lock released.
        self.scope |= {"local": threading.local(), "pack": struct.Struct(layout).pack_into, "general": general}
        exec(_write_function(tuple(codes)), self.scope)
        self.launch: Callable[..., None] = self.scope["launch"]
        ALL_PATHS.add(self)

    def key(self, args: Sequence[Any], shape: Sequence[Any], options: Mapping[str, Any]) -> tuple[Any, ...] | None:
        """Returns what a plan for this launch would be kept under, if it can have one."""
        with contextlib.suppress(KeyError, TypeError):  # An array of another kind, or a dimension given as a list.
            likenesses = [glances[type(args[index])](args[index])[0] for index, glances in self._arrays.items()]
            key = (*shape, *likenesses, *options.items())
            hash(key)
            return key if self._is_possible else None
        return None

    def remember(
        self,
        key: tuple[Any, ...],
        arguments: bytearray,
        go: Shortcut,
        seen: object,
        ranges: Sequence[tuple[float, float]],
    ) -> None:
        """The plan holds for the integer arguments that are in `ranges`, and for the combinations of them in `seen`."""
        local = self.scope["local"]
        if not hasattr(local, "plans") or len(local.plans) >= MOST_PLANS:
            local.plans, local.nested = {}, {}
        local.plans[key] = (arguments, go.func, go.args, go, seen, *(bound for pair in ranges for bound in pair))
        if len(key) == SHAPE_PARTS + len(self._arrays):  # It has no options.
            branch = functools.reduce(lambda branch, part: branch.setdefault(part, {}), key[:-1], local.nested)
            branch[key[-1]] = local.plans[key]


def _code(kind: object) -> str:
    if isinstance(kind, Scalar):
        return CODES.get(kind.dtype.str[1:], "")
    if isinstance(kind, Struct) and kind.size_bytes == MAP_BYTES:
        return MAP
    return POINTER if isinstance(kind, Pointer) else ""


def _glances(entry: Entry, index: int, backend: Backend) -> Mapping[type, Glance]:
    if isinstance(kind := entry.types[index], Pointer):
        return TO_READ if kind.is_const else TO_WRITE
    arrays = TO_WRITE if use_of(entry.build.binary.program, entry.function, index, 0).may_be_written else TO_READ

    recent: dict[tuple[str, bytes], bytes] = {}  # Quicker than `encoded`, which hashes the whole tiling.

    def glance(map: TensorMap) -> tuple[object, bytes]:
        likeness, address = arrays[type(map._array)](map._array)
        if not (content := recent.get((map._likeness, address))):
            if len(recent) >= RECENT_MAPS:
                recent.clear()
            content = recent[map._likeness, address] = encoded(backend, map._tiling, int.from_bytes(address, "little"))
        return (likeness, map._likeness), content

    return {TensorMap: glance}


@functools.lru_cache(maxsize=256)
def _write_function(codes: tuple[str, ...]) -> CodeType:
    names = [f"argument_{index}" for index in range(len(codes))]
    arrays = [name for name, code in zip(names, codes) if code in ARRAYS]
    integers = [name for name, code in zip(names, codes) if code and code in "bBhHiIqQ?"]
    all_buffers = " and ".join(f"{name}.__class__ is DeviceBuffer" for name in arrays) or "True"

    def listed(pattern: str, subjects: Sequence[str]) -> str:
        return "".join(pattern.format(name) + ", " for name in subjects)

    source = TEMPLATE.format(
        parameters=listed("{}=MISSING", names) + ("/, " if names else ""),
        names=listed("{}", names),
        all_buffers="False" if MAP in codes else all_buffers,
        plan="arguments, call, bound, kept_alive, seen, " + listed("{0}_low, {0}_high", integers),
        likenesses="".join(f"[{name}._likeness]" for name in arrays),
        buffer_values=", ".join(f"{name}._packed_address" if name in arrays else name for name in names),
        glances="; ".join(f"{name}_key, {name}_address = {name}_glances[type({name})]({name})" for name in arrays),
        keys=listed("{}_key", arrays),
        values=", ".join(f"{name}_address" if name in arrays else name for name in names),
        conditions=" and ".join(
            ["not extra", *(CONDITIONS[code].format(name) for name, code in zip(names, codes) if code in CONDITIONS)]
        ),
        in_bounds=" and ".join(f"{name}_low <= {name} <= {name}_high" for name in integers) or "True",
        integers=listed("{}", integers),
    )
    return compile(source, "<launch>", "exec")
