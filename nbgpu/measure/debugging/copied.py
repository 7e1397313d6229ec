"""A launch whose call is long over, such as a graph's or a whole program's, set up again from a copy of its memory."""

from typing import cast

import numpy as np

from nbgpu.compiler.build import Entry
from nbgpu.measure.profiling.target import ProfileTarget
from nbgpu.runtime.devices import simulator_like
from nbgpu.runtime.regions import LaunchCopy
from nbgpu.simulator.module import SimulatedImage


class CopiedTarget(ProfileTarget):
    """Owns the launch's memory on the simulator. It has no `launch`."""

    def __init__(self, entry: Entry, copy: LaunchCopy) -> None:
        layout = copy.layout
        simulator, self.contents = simulator_like(layout.info), []
        image = simulator.load(entry.build.binary)
        self._memories = [
            image.variable(name) if name else simulator.allocate(size_bytes) for size_bytes, _, name in layout.regions
        ]
        for memory, content in zip(self._memories, copy.contents):
            simulator.upload(memory, np.frombuffer(content, np.uint8))
        arguments = layout.arguments_for(self._memories)
        self._describe(layout.info, entry, cast(SimulatedImage, image), layout.shape, arguments)
