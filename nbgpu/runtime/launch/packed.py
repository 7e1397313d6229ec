"""A launch of which only the packed arguments are at hand, and the memory that they point into."""

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from nbgpu.backend import BEFORE, Backend, Image, LaunchShape, Memory
from nbgpu.compiler.build import Entry
from nbgpu.errors import KernelFault
from nbgpu.runtime.arguments.device_copies import Span, overlapping
from nbgpu.runtime.launch.names import LaunchNames
from nbgpu.runtime.regions import ADDRESS, ArrayPlace, LaunchCopy, LaunchLayout, LaunchRegion
from nbgpu.runtime.variables import module_variables

MOST_COPIED_BYTES = 64 << 20  # For a fault to keep.
Parts = list[tuple[int, Memory]]  # The memories that a region is made of, and their starts in it.
# The debugger, which is in a higher layer, adds its function. It returns a trace of the copy, open at the fault.
TRACERS: list[Callable[[Entry, LaunchCopy, KernelFault], Any]] = []


class PackedLaunch(NamedTuple):
    backend: Backend
    image: Image
    entry: Entry
    shape: LaunchShape
    arguments: bytes
    arrays: Sequence[tuple[int, Memory]]  # The offset of each pointer among the arguments, and what it points into.

    def lay_out(self) -> tuple[LaunchLayout, list[Parts]]:
        program, symbol = self.entry.build.binary.program, self.entry.symbol
        regions, parts = [], []
        for members, first, end in overlapping(self.arrays, _span):
            places = [ArrayPlace(at, item.address, item.position - first, item.size_bytes) for at, item in members]
            regions.append(LaunchRegion(end - first, places))
            parts.append([(item.position - first, item) for _, item in members])
        for name in sorted(module_variables(program).keys() & program.reachable(symbol)):
            regions.append(LaunchRegion(program.variables[name].size_bytes, [], name))
            parts.append([(0, self.image.variable(name))])
        return LaunchLayout(self.backend.info, symbol, self.shape, self.arguments, regions), parts

    def copy(self) -> LaunchCopy:
        """The launch must have ended."""
        layout, parts = self.lay_out()
        contents = [bytearray(region.size_bytes) for region in layout.regions]
        for content, own in zip(contents, parts):
            for start, memory in own:
                content[start : start + memory.size_bytes] = self.backend.read_aside(memory)
        return LaunchCopy(layout, list(map(bytes, contents)))


class LoadedNames(LaunchNames):
    """The names of a launch of code that is loaded on a device. A log of launches may outlive that code."""

    def __init__(self, backend: Backend, image: weakref.ref[Image], entry: Entry, arguments: bytes) -> None:
        super().__init__(entry, arguments)
        self._launch = functools.partial(_found_again, backend, image, entry, arguments)

    def keep_launch(self, fault: KernelFault, shape: Any, sizes: Mapping[int, int]) -> None:
        find = functools.partial(self._launch, shape, sizes)
        fault.reopen = lambda fault: (launch := find()) and reopen_copy(launch.entry, launch.copy(), fault)


def reopen_copy(entry: Entry, copy: LaunchCopy, fault: KernelFault) -> Any:
    return TRACERS[0](entry, copy, fault)


def _found_again(
    backend: Backend,
    code: weakref.ref[Image],
    entry: Entry,
    arguments: bytes,
    shape: LaunchShape,
    sizes: Mapping[int, int],
) -> PackedLaunch | None:
    """Returns None if its code or one of its arrays has been freed."""
    image, arrays = code(), []
    for offset in (offset for offset in sizes if offset % ADDRESS.size == 0 and sizes[offset]):
        before_bytes = sizes.get(offset + BEFORE, 0)
        start = ADDRESS.unpack_from(arguments, offset)[0] - before_bytes
        if not (memory := backend.memory_at(start, before_bytes + sizes[offset])):
            return None
        arrays.append((offset, memory))
    return PackedLaunch(backend, image, entry, shape, arguments, arrays) if image else None


def _span(array: tuple[int, Memory]) -> Span:
    return "", array[1].position, array[1].position + array[1].size_bytes
