"""Launches whose caller vouches that only their leading arguments change, and those only in address or value."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from nbgpu.compiler.cpp_types import Scalar
from nbgpu.native.cpython import address_of
from nbgpu.runtime.arguments.packing import Strided
from nbgpu.runtime.interop.extractors import ADDRESS_TO_READ, ADDRESS_TO_WRITE
from nbgpu.runtime.launch.clauses import ADDRESSES, integer, number_clause
from nbgpu.runtime.launch.matcher import Clause, Handling, Matcher, Repeat
from nbgpu.runtime.launch.prepare import LoadedKernel, PreparedLaunch
from nbgpu.runtime.tensor_map import TensorMap, encoded, moved

RECENT_MAPS = 16


def fixed_launch(
    kernel: LoadedKernel, check: str, trailing: Sequence[Any], maps: Mapping[int, TensorMap], options: Mapping[str, Any]
) -> Callable[..., None]:
    """Returns a function of the leading arguments: scalars, and arrays that may be strided.

    Each array must keep its element type, shape, strides, alignment and stream. For an index in `maps` the function
    takes a bare array, and lays that map over it.
    """

    def launch(*leading: Any) -> PreparedLaunch:
        kinds = kernel.entry.types
        args = [value if isinstance(kind, Scalar) else Strided(value) for kind, value in zip(kinds, leading)]
        args = [moved(maps[index], value) if index in maps else value for index, value in enumerate(args)]
        prepared = PreparedLaunch(kernel, [*args, *trailing], options, check)
        prepared.run()
        return prepared

    def launch_and_remember(*leading: Any) -> None:
        prepared = launch(*leading)
        route, plan = prepared.route, prepared.plan()
        if route.is_captured or route.unordered_count or prepared.staging or prepared.copies:
            return
        with contextlib.suppress(LookupError):  # An array's type has no extractor.
            clauses = [
                _clause(prepared, index, type(value), maps.get(index))._replace(place=index, required=type(value))
                for index, value in enumerate(leading)
            ]
            unless, run = route.repeater(plan.relauncher())
            matcher.add(Repeat(len(leading), (), clauses, plan.record, plan.record[: plan.end_offset], run, 0, unless))

    matcher = Matcher(unmatched=launch_and_remember, declined=launch)
    return matcher.launch


def _clause(launch: PreparedLaunch, index: int, given: type, model: TensorMap | None) -> Clause:
    kind, offset = launch.entry.types[index], launch.entry.function.parameter_offsets[index]
    target = address_of(launch.plan().record) + offset
    if isinstance(kind, Scalar):
        return number_clause(kind, target, given)
    find_address = (ADDRESS_TO_WRITE if offset in launch.packing.written_offsets else ADDRESS_TO_READ)[given]
    if model is None:
        return integer(target, 8, ADDRESSES, convert=find_address)
    encode = functools.lru_cache(RECENT_MAPS)(functools.partial(encoded, launch.backend, model.tiling))
    return Clause(
        convert=find_address, children=[Clause(Handling.WRITE_BYTES, target, kind.size_bytes, convert=encode)]
    )
