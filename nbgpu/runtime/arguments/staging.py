"""Takes a launch's NumPy arrays to the device, and brings the results back."""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from nbgpu.backend import Backend, Memory
from nbgpu.compiler.build import Entry
from nbgpu.dtypes import Array, as_bytes
from nbgpu.runtime.arguments.arena import StagingArena, Upload
from nbgpu.runtime.arguments.packing import HostArgument, Packing, mismatch_error
from nbgpu.runtime.host_arrays import device_form, overlaps_itself, share_memory
from nbgpu.runtime.scalars import Mismatch


class StagedCopy(NamedTuple):
    """What one piece of device memory starts with, and the arguments that lie in it, with their offsets."""

    content: Array
    members: list[tuple[HostArgument, int]]


class Staging:
    """One launch's host arrays, on the device."""

    def __init__(self, entry: Entry, backend: Backend, packing: Packing, upload: Upload | None = None) -> None:
        self._entry, self._packing = entry, packing
        for argument in packing.host_arguments:
            if _is_written(argument):
                self._check_writable(argument)
        self._copies = list(map(_staged_copy, self._groups(packing.host_arguments)))
        self._wanted = [
            index
            for index, (_, members) in enumerate(self._copies)
            if any(packing.may_write(argument.slot) for argument, _ in members)
        ]
        contents = [copy.content for copy in self._copies]
        self._arena = StagingArena(backend, contents, self._wanted, upload)
        self._arena.send(contents)
        self.memories: list[tuple[HostArgument, Memory]] = []
        for (content, members), whole in zip(self._copies, self._arena.memories):
            for argument, offset in members:
                size_bytes = argument.array.size * argument.device_dtype.itemsize
                memory = whole if size_bytes == content.nbytes else whole.view(offset, size_bytes)
                self.memories.append((argument, memory))
                packing.point(argument.slot, memory.address)

    def collect(self) -> Callable[[], None]:
        """Waits for the launch, and raises any fault. Only the function that it returns changes the user's arrays."""
        arena = self._arena
        arena.wait()
        steps: list[Callable[[], object]] = []
        for index in self._wanted:
            content, members = self._copies[index]
            if content is (first := members[0][0]).array and _is_written(first):
                steps.append(functools.partial(arena.read, index, content))
                continue
            result = arena.read(index, np.empty_like(content))
            for argument, offset in members:
                old, new = _part(content, offset, argument), _part(result, offset, argument)
                if _is_written(argument) or self._was_changed(argument, old, new, members):
                    steps.append(functools.partial(argument.array.__setitem__, ..., new))

        def deliver() -> None:
            for step in steps:
                step()

        return deliver

    def _was_changed(
        self, argument: HostArgument, old: Array, new: Array, members: list[tuple[HostArgument, int]]
    ) -> bool:
        """Says whether a write through a cast from `const` must be copied back."""
        if not self._packing.may_write(argument.slot) or np.array_equal(as_bytes(old), as_bytes(new)):
            return False
        if argument.array.flags.writeable and not overlaps_itself(argument.array):
            return True
        if any(_is_written(other) for other, _ in members):  # A writable view of the same memory brings it back.
            return False
        raise self._refuse(
            argument, "was written through a cast from `const`, but the array is read-only", "Pass a copy."
        )

    def _refuse(self, argument: HostArgument, problem: str, cure: str) -> Exception:
        return mismatch_error(self._entry, argument.slot.parameter, Mismatch(problem, cure, argument.slot.path))

    def _check_writable(self, argument: HostArgument) -> None:
        if overlaps_itself(argument.array):
            problem = "may be written, but elements of the array share memory, as in a broadcast"
        elif not argument.array.flags.writeable:
            problem = "may be written, but the array is read-only"
        else:
            return
        cure = "Make the map over a copy." if argument.slot.map else f"Pass a copy, or {argument.slot.to_make_const}."
        raise self._refuse(argument, problem, cure)

    def _groups(self, arguments: list[HostArgument]) -> list[list[HostArgument]]:
        """Returns the sets of arguments that must share device memory as they share the host's."""
        groups = {id(argument): [argument] for argument in arguments}
        for first, second in itertools.combinations(arguments, 2):
            if not np.may_share_memory(first.array, second.array) or groups[id(first)] is groups[id(second)]:
                continue
            can_share = _as_on_device(first) and _as_on_device(second) and _equally_aligned(first, second)
            if can_share or _same_view(first, second):
                merged = groups[id(first)] + groups[id(second)]
                groups.update({id(argument): merged for argument in merged})
            elif any(map(self._packing.writes, (first.slot, second.slot))) and share_memory(first.array, second.array):
                other = self._entry.parameters[first.slot.parameter].name + first.slot.path
                problem = f"overlaps `{other}` in a way that the device cannot copy: they differ in strides or layout"
                raise self._refuse(second, problem, "Pass a copy of one of them.")
        return list({id(group): group for group in groups.values()}.values())


def _staged_copy(group: list[HostArgument]) -> StagedCopy:
    _, array, dtype = group[0]
    if all(_same_view(group[0], argument) for argument in group):
        return StagedCopy(device_form(array, dtype), [(argument, 0) for argument in group])
    bounds = [byte_bounds(argument.array) for argument in group]
    # The elements keep their alignment.
    start = min(low for low, _ in bounds)
    start -= (start - max(group, key=_alignment).array.ctypes.data) % max(map(_alignment, group))
    content = np.zeros(max(high for _, high in bounds) - start, np.uint8)
    for (_, array, dtype), (low, high) in zip(group, bounds):
        content[low - start : high - start] = as_bytes(device_form(array, dtype))
    return StagedCopy(content, [(argument, low - start) for argument, (low, _) in zip(group, bounds)])


def _part(content: Array, offset: int, argument: HostArgument) -> Array:
    return np.ndarray(argument.array.shape, argument.device_dtype, content, offset)


def _is_written(argument: HostArgument) -> bool:
    return not argument.slot.type.is_const


def _as_on_device(argument: HostArgument) -> bool:
    return argument.array.flags.c_contiguous and argument.array.dtype == argument.device_dtype


def _alignment(argument: HostArgument) -> int:
    return argument.device_dtype.alignment


def _equally_aligned(first: HostArgument, second: HostArgument) -> bool:
    return (first.array.ctypes.data - second.array.ctypes.data) % min(_alignment(first), _alignment(second)) == 0


def _same_view(first: HostArgument, second: HostArgument) -> bool:
    def identity(argument: HostArgument) -> object:
        array = argument.array
        return array.ctypes.data, array.shape, array.strides, array.dtype, argument.device_dtype

    return first is second or identity(first) == identity(second)
