"""Repeats a launch on other NumPy arrays, in the cases that need none of `Staging`'s sorting out."""

import functools
import itertools
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nbgpu.compiler.cpp_types import ArrayView
from nbgpu.dtypes import DType
from nbgpu.recent import keep_latest
from nbgpu.runtime.arguments.aliasing import restrictions
from nbgpu.runtime.arguments.arena import StagingArena, uninterrupted
from nbgpu.runtime.arguments.views import host_form
from nbgpu.runtime.arguments.write_set import write_set
from nbgpu.runtime.host_arrays import bool_fields, device_form, overlaps_itself
from nbgpu.runtime.launch.prepare import PreparedLaunch
from nbgpu.runtime.pointer import ArrayPointer

ADDRESS = struct.Struct("<Q")
KEPT_BYTES, MOST_KEPT = 64 << 10, 16


def host_repeater(launch: PreparedLaunch, given: Sequence[Any], run: Callable[[], object]) -> Callable[..., bool]:
    """Returns a function of the host's arrays, which for this launch were those `given`. It stages them around a call
    of `run`, or declines with True if they may overlap. Raises `LookupError` if the arrays need converting."""
    backend, packing, record, upload = launch.backend, launch.packing, launch.plan().record, launch.upload
    if any(
        slot.map or array.dtype != dtype or (slot.type.is_const and packing.may_write(slot))
        for slot, array, dtype in packing.host_arguments
    ):
        raise LookupError
    slots = [slot for slot, *_ in packing.host_arguments]
    targets = [slot.offset for slot in slots]
    outputs = [index for index, slot in enumerate(slots) if not slot.type.is_const]
    forms = {
        index: form
        for index, (slot, _, dtype) in enumerate(packing.host_arguments)
        if (form := _host_form_function(slot.view, given[index], dtype))
    }
    strided_outputs = [i for i in outputs if i in forms or not packing.host_arguments[i].array.flags.c_contiguous]
    at_starts = [0] * len(slots)
    has_bools = any(bool_fields(dtype) for *_, dtype in packing.host_arguments)
    may_alias = not restrictions(launch.entry).pairs
    pairs = list(itertools.combinations(range(len(slots)), 2))
    # A small arena serves the next launch too, unless a pointer into it may have been saved, and so should dangle.
    kept_bytes = 0 if write_set(launch.entry).saves_pointers else KEPT_BYTES
    kept: dict[object, StagingArena] = {}

    def repeat(*values: Any) -> bool:
        arrays = contents = list(values)
        shifts = at_starts.copy() if forms else at_starts
        for index, form in forms.items():
            arrays[index], start, *_ = form(arrays[index])
            shifts[index] = start * arrays[index].itemsize
        sources: Sequence[int] = range(len(arrays))  # Of an array that is given twice, the first is staged.
        written = outputs
        for first, second in pairs:
            one, other = arrays[first], arrays[second]
            if one is other and may_alias:
                sources = [sources[first] if index == second else source for index, source in enumerate(sources)]
                contents = [x if sources[index] == index else np.empty(0, x.dtype) for index, x in enumerate(arrays)]
                written = sorted({sources[index] for index in outputs})
            elif (one is other or one.base is not None or other.base is not None) and np.may_share_memory(one, other):
                return True
        if strided_outputs and any(overlaps_itself(arrays[index]) for index in strided_outputs):
            return True
        key = (*written, *[content.nbytes.bit_length() for content in contents])
        if not ((arena := kept.get(key)) and arena.refit(contents)):
            arena = StagingArena(backend, contents, written, upload)
            if upload is None and sum(content.nbytes for content in contents) < kept_bytes:
                keep_latest(kept, key, arena, MOST_KEPT)
        arena.send([device_form(x, x.dtype) for x in contents] if has_bools else contents)
        for target, source, shift in zip(targets, sources, shifts):
            ADDRESS.pack_into(record, target, arena.memories[source].address + shift)
        if run():
            return True
        arena.wait()
        uninterrupted(lambda: [arena.read(index, arrays[index]) for index in written])
        return False

    return repeat


def _host_form_function(view: ArrayView | None, value: Any, dtype: DType) -> Callable[[Any], Sequence[Any]] | None:
    """For values that are not staged as they are: returns what gives the array to stage, and where to point in it."""
    if view and (view.layout == "left" or not (type(value) is np.ndarray and value.flags.c_contiguous)):
        return functools.partial(host_form, view, dtype=dtype)
    return tuple if isinstance(value, ArrayPointer) else None
