"""The simulator's texture objects."""

import itertools
import weakref

from nbgpu.backend import Memory, Stream
from nbgpu.ptx.textures import Box, SamplerState, TexelLayout

_HANDLES = itertools.count(0x7E0001)  # Never small and never reused, so that a bad handle is caught.


class SimulatedTexture:
    """A texture object. Kernels read its memory in place, so a read after that is freed is a fault."""

    def __init__(self, memory: Memory, layout: TexelLayout, sampler: SamplerState) -> None:
        self.address, self.layout, self.sampler = memory.address, layout, sampler
        self.handle = next(_HANDLES)
        LIVE[self.handle] = self

    def refresh(self, box: Box, stream: Stream) -> None:
        pass


LIVE: weakref.WeakValueDictionary[int, SimulatedTexture] = weakref.WeakValueDictionary()  # By handle.
