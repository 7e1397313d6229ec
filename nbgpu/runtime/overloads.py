"""Picks the overload, or the instance of a template, that suits a call's arguments."""

import bisect
import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from nbgpu import dtypes
from nbgpu.backend import Backend
from nbgpu.compiler import templates
from nbgpu.compiler.build import Entry
from nbgpu.compiler.cpp_types import KNOWN, Pointer, Scalar, dtype_of
from nbgpu.compiler.declarations import Declaration
from nbgpu.compiler.templates import Argument
from nbgpu.errors import ArgumentError, CompileError
from nbgpu.runtime.arguments.packing import Packing, in_order, split_keywords
from nbgpu.runtime.buffer import DeviceBuffer
from nbgpu.runtime.code import Code
from nbgpu.runtime.device_array import DeviceArray, StridedArray
from nbgpu.runtime.interop import frameworks
from nbgpu.runtime.launch.clauses import equal, integer
from nbgpu.runtime.launch.matcher import Clause
from nbgpu.runtime.pointer import ArrayPointer
from nbgpu.runtime.scalars import Mismatch
from nbgpu.runtime.tensor_map import TensorMap
from nbgpu.wording import counted

INT_MIN, INT_MAX = -(2**31), 2**31 - 1
INTEGER_LIMITS = (-(2**63), INT_MIN, INT_MAX + 1, 2**63, 2**64)  # Where an integer's C++ type changes.
# Where the range of some type of parameter ends.
SCALAR_LIMITS = sorted([0, *(sign * 2**bits for bits in (1, 7, 8, 15, 16, 31, 32, 63, 64, 128) for sign in (1, -1))])


def chooser(code: Code, backend: Backend, name: str, given: tuple[str, ...]) -> Callable[..., Entry]:
    """Returns `choose` for a call's arguments and keywords. A template's is chosen once for each set of types."""
    chosen: dict[object, Entry] = {}

    def find(args: Sequence[Any], named: Mapping[str, Any]) -> Entry:
        by_name = split_keywords(named)[1]
        if not code.is_template(name):  # An overload may refuse some values of a type that it takes.
            return choose(code, backend, name, given, args, by_name)
        key = (*map(_key, args), *map(_key, by_name.values()), *by_name)
        if key not in chosen:
            chosen[key] = choose(code, backend, name, given, args, by_name)
        return chosen[key]

    return find


def conditions(is_template: bool, value: Any) -> list[Clause]:
    """Returns the clauses that another value of this type must pass, for the same kernel to be chosen."""
    if type(value) is DeviceBuffer or (is_template and type(value) is float):  # Their packing tests enough.
        return []
    if type(value) is int and INT_MIN <= value <= INT_MAX:
        limits = INTEGER_LIMITS if is_template else SCALAR_LIMITS
        place = bisect.bisect(limits, value)
        return [integer(0, 0, range(limits[place - 1], limits[place]), required=int)]
    key = _magnitude if not is_template and isinstance(value, int | float | np.integer | np.floating) else _key
    return [equal(key(value), convert=key)]


def _magnitude(number: Any) -> tuple[int, bool]:
    """Returns what decides which parameters can hold a number."""
    plain = number.item() if isinstance(number, np.generic) else number
    return bisect.bisect(SCALAR_LIMITS, plain), plain % 1 == 0


def argument_type(value: Any) -> Argument:
    value = value.array if isinstance(value, ArrayPointer) else value
    with contextlib.suppress(Mismatch):  # The launch itself will say what is wrong with it.
        value = loan.strided or loan.array if (loan := frameworks.borrow(value, strided=True)) else value
    if isinstance(value, DeviceArray | StridedArray | np.ndarray):
        name = dtypes.CPP_NAMES.get(dtypes.native(value.dtype))
        return Argument(f"{name}*" if name else "", rank=len(value.shape))
    if isinstance(value, np.generic):
        name = dtypes.CPP_NAMES.get(value.dtype, "")
        return Argument(name, is_scalar=bool(name))
    if isinstance(value, bool | float):
        return Argument("bool" if isinstance(value, bool) else "double", is_scalar=True)
    if isinstance(value, int):
        wide = "long long" if value < 2**63 else "unsigned long long"
        return Argument("int" if INT_MIN <= value <= INT_MAX else wide, is_scalar=True)
    return Argument("")


def _key(value: Any) -> object:
    """Returns as much of an argument as the choice of a kernel depends on."""
    kind = type(value)
    if kind is int:
        return bisect.bisect(INTEGER_LIMITS, value)
    if kind is DeviceBuffer:
        return value.layout.kind
    if kind is TensorMap:
        return value.dtype, value.tiling.box, value.tiling.element_strides, value.swizzle
    if (dtype := getattr(value, "dtype", None)) is not None:
        return kind, dtype, getattr(value, "ndim", None)
    return kind if isinstance(value, (float, dict, tuple, type(None))) else argument_type(value)


def choose(
    code: Code, backend: Backend, name: str, given: tuple[str, ...], args: Sequence[Any], named: Mapping[str, Any]
) -> Entry:
    """`given` holds the template arguments that the user spelled out."""
    arch = code.architecture(backend)
    base = code.build(arch)
    compiled, declared = base.by_name.get(name, []), base.templates.get(name, [])
    refusals: list[ArgumentError] = []
    if not given and (entry := _best(compiled, args, named, refusals, exact=bool(declared))):
        return entry
    if compiled and not declared:
        raise ArgumentError(
            f"no overload of {name} takes these arguments\n" + "\n".join(f"{error}" for error in refusals)
        )
    if named and declared:
        args, named = in_order(name, declared[-1].parameter_names, args, named), {}
    types = [argument_type(value) for value in args]
    if declared:
        types = templates.with_views(declared[-1], given, types)
    for attempt in _attempts(types):
        try:
            build = code.build(arch, templates.deduced(name, given, attempt))
        except CompileError as error:
            if not templates.is_undetermined(error):
                raise
            continue
        new = [entry for entry in build.by_name.get(name, []) if entry.symbol not in base.entries]
        if entry := (new[0] if new else _best(compiled, args, named, refusals)):
            return entry
    for number, value in enumerate(args, 1):
        try:
            frameworks.borrow(value, strided=not types[number - 1].type.endswith("*"))
        except Mismatch as mismatch:
            raise ArgumentError(f"{name}: argument {number} {mismatch}") from None
    raise _misfit(name, given, declared, types)


def _misfit(name: str, given: tuple[str, ...], declared: list[Declaration], types: list[Argument]) -> ArgumentError:
    spelled = templates.spell(name, given)
    quoted = "".join(f"\n  {' '.join(item.text.split())}" for item in declared[-1:])
    counts = {len(item.parameter_names) for item in declared}
    if len(counts) == 1 and len(types) not in counts and "..." not in quoted:
        (count,) = counts
        return ArgumentError(f"{spelled} takes {counted(count, 'argument')}, but got {len(types)}{quoted}")
    return ArgumentError(
        f"{spelled}: the template does not fit, or is not determined by, "
        f"({', '.join(item.type or '...' for item in types)}){quoted}\n"
        f"  Check the arguments' types, or give the template's own in brackets: {name}[np.float32, 128](...)."
    )


def _attempts(types: list[Argument]) -> list[list[Argument]]:
    """An array may be meant for a `float4*`, or simply be wrong. If all do not fit, fewer may decide, or none."""
    arrays = [index for index, item in enumerate(types) if item.type and not item.is_scalar]
    kinds = list(dict.fromkeys(types[index] for index in arrays))
    alike = [[index for index in arrays if types[index] == kind] for kind in kinds]
    attempts = (
        tuple(item if index in deciding or index not in arrays else Argument("") for index, item in enumerate(types))
        for deciding in [arrays, *alike, *([index] for index in arrays), []]
    )
    return list(map(list, dict.fromkeys(attempts)))


def _best(
    entries: list[Entry],
    args: Sequence[Any],
    named: Mapping[str, Any],
    refusals: list[ArgumentError],
    exact: bool = False,
) -> Entry | None:
    """Returns the entry that takes the arguments with the fewest conversions; if `exact`, with none."""
    costs = {}
    for entry in entries:
        try:
            Packing(entry, None, args, named)
        except ArgumentError as refusal:
            refusals.append(refusal)
            continue
        ordered = in_order(entry.name, [item.name for item in entry.parameters], args, named) if named else args
        costs[entry] = sum(_cost(kind, value) for kind, value in zip(entry.types, ordered))
    ranked = sorted(costs, key=costs.__getitem__)
    if not ranked or (exact and costs[ranked[0]]):
        return None
    if len(ranked) > 1 and costs[ranked[0]] == costs[ranked[1]]:
        first, second = ranked[:2]
        cure = f'\n  Pick one by its symbol: module["{first.symbol}"] or module["{second.symbol}"].'
        raise ArgumentError(
            f"{first.name}: these arguments suit more than one overload\n  {first.signature}\n  {second.signature}"
            + cure * (first.build.unit is None)
        )
    return ranked[0]


def _cost(kind: object, value: Any) -> int:
    if isinstance(kind, Pointer) and (name := argument_type(value).type).endswith("*"):
        return 0 if kind.target and dtype_of(kind.target) == dtype_of(KNOWN[name[:-1]]) else 100
    natural = dtypes.SCALARS.get(argument_type(value).type)
    if isinstance(kind, Scalar) and natural is not None:
        return 0 if kind.dtype == natural else 1 if kind.dtype.kind == natural.kind else 3
    return 0
