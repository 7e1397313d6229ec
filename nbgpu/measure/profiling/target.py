"""A launch that is bound to its arguments, to be replayed on the simulator as often as need be."""

import functools
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np

from nbgpu.backend import LaunchShape, Memory
from nbgpu.compiler.build import Entry
from nbgpu.dtypes import Array
from nbgpu.errors import ArgumentError
from nbgpu.faults import Dim
from nbgpu.info import Info
from nbgpu.runtime.arguments.packing import Slot
from nbgpu.runtime.devices import simulator_like
from nbgpu.runtime.interop.stream_order import refuse_in_capture
from nbgpu.runtime.kernel import Kernel, launch_given_to
from nbgpu.runtime.launch.names import LaunchNames
from nbgpu.simulator.engine.plugin import Plugin
from nbgpu.simulator.memory.heap import Allocation
from nbgpu.simulator.memory.paging import DeferredBytes, PrivateHeap
from nbgpu.simulator.module import SimulatedImage

MOST_CHANNELS = 4


class ProfileTarget:
    def __init__(self, tool: str, kernel: Kernel, args: Sequence[Any], named: Mapping[str, Any]) -> None:
        kernel, args, named = launch_given_to(tool, kernel, args, named)
        home = kernel.home()
        refuse_in_capture(home, f"`{tool}`")
        self.contents: list[DeferredBytes] = []
        self.launch = launch = kernel.prepare(
            simulator_like(home.info), args, named, "always", home=home, upload=self._upload_later
        )
        self._packing = launch.packing
        image = cast(SimulatedImage, launch.kernel.image)
        self._describe(home.info, launch.entry, image, launch.shape, bytes(launch.packing.bytes))
        for device in {copy.home for copy in launch.copies}:
            device.synchronize()
        for copy in launch.copies:
            self.contents.append(
                DeferredBytes(cast(Allocation, copy.copy), functools.partial(copy.read, among=launch.copies))
            )

    def _describe(self, info: Info, entry: Entry, image: SimulatedImage, shape: LaunchShape, arguments: bytes) -> None:
        self.info, self.entry, self.image, self.shape, self.arguments = info, entry, image, shape, arguments
        self.cluster_dim = shape.cluster_dim or (1, 1, 1)
        self.cluster_size = math.prod(self.cluster_dim)
        x, y, z = (grid // size for grid, size in zip(shape.grid_dim, self.cluster_dim))
        self.clusters = x, y, z
        self.threads_per_block = math.prod(shape.block_dim)
        self.names = LaunchNames(entry, arguments)

    def shape_at(self, address: int) -> tuple[int, ...]:
        """Returns the shape of the argument that starts there, or else (). An image's rows hold its channels."""
        arrays: list[tuple[Slot, Any]] = [
            *((slot, array) for slot, array, _ in self._packing.host_arguments),
            *self._packing.buffers,
        ]
        starts = (self._packing.address_in(slot) for slot, _ in arrays)
        shape = next((tuple(array.shape) for start, (_, array) in zip(starts, arrays) if start == address), ())
        is_image = len(shape) > 2 and shape[-1] <= MOST_CHANNELS
        return (*shape[:-2], shape[-2] * shape[-1]) if is_image else shape

    def block_index(self, block: Any) -> Dim:
        """Takes a block as the user gives it: a number or a tuple."""
        given, grid = list(block) if isinstance(block, tuple | list) else [block], self.shape.grid_dim
        x, y, z, *extra = given + [0] * (3 - len(given))
        if extra or not all(isinstance(at, numbers.Integral) and 0 <= int(at) < n for at, n in zip((x, y, z), grid)):
            raise ArgumentError(f"{self.entry.name}: there is no block {block!r} in a grid of {grid}")
        return int(x), int(y), int(z)

    def cluster_and_rank(self, block: Dim) -> tuple[int, int]:
        """Returns the number of a block's cluster, and its own place in that."""
        cluster, within = np.divmod(block, self.cluster_dim)
        return (
            int(np.ravel_multi_index(tuple(cluster), self.clusters, order="F")),
            int(np.ravel_multi_index(tuple(within), self.cluster_dim, order="F")),
        )

    def blocks_of(self, clusters: Array) -> Array:
        """Returns the number in the grid of each block of some clusters, in the order in which they start."""
        corners = np.unravel_index(clusters[:, None], self.clusters, order="F")
        within = np.unravel_index(np.arange(self.cluster_size), self.cluster_dim, order="F")
        places = tuple(corner * size + own for corner, size, own in zip(corners, self.cluster_dim, within))
        return np.ravel_multi_index(places, self.shape.grid_dim, order="F").ravel()

    def replay(self, plugins: Sequence[Plugin], clusters: Array | None = None) -> None:
        """Runs some clusters, or all. In a launch with no clusters, each block is one.

        What the other blocks would have written is missing, so races and uninitialized values go unreported.
        """
        private = functools.partial(PrivateHeap, contents=self.contents)
        chosen = None if clusters is None else np.ascontiguousarray(clusters, np.int64)
        arguments = bytes(self._packing.bytes)
        self.image.run(self.entry.symbol, self.shape, arguments, lambda: self.names, plugins, private, chosen)

    def _upload_later(self, destination: Memory, source: Array) -> None:
        """A sample reads little of a large array."""

        def read(part: Array, offset: int) -> None:
            np.copyto(part, source[offset : offset + len(part)])

        self.contents.append(DeferredBytes(cast(Allocation, destination), read))
