"""Bytes, and the arrays that lie in them."""

from dataclasses import dataclass

import numpy as np

from nbgpu.dtypes import Array
from nbgpu.faults import Extent
from nbgpu.simulator.lanes import Lanes

ALIGNMENT = 32  # The widest access.
HOST_ALIGNMENT = 64  # JAX takes memory without a copy only if it is aligned so.


class Storage:
    """Global memory has one copy of its bytes, shared memory one per block, and local memory one per thread."""

    def __init__(self, space: str, size_bytes: int, copies: int = 1, *, is_initialized: bool = False) -> None:
        self.space, self.size_bytes, self.copies = space, size_bytes, copies
        self.stride = size_bytes + -size_bytes % ALIGNMENT
        spacious = np.zeros(self.stride * copies + HOST_ALIGNMENT, np.uint8)
        self.data = spacious[-spacious.ctypes.data % HOST_ALIGNMENT :][: self.stride * copies]
        # One for each byte that holds a value. None if all do. Untouched pages of zeros cost nothing.
        self.written: Array | None = None if is_initialized else np.zeros(self.data.size, np.uint8)
        self.origins: Array | None = None  # For each word that a copy left uninitialized: the poison that it came with.

    def first_bytes(self, lanes: Lanes) -> Array | None:
        """Returns where each lane's copy begins."""
        if self.copies == 1:
            return None
        return (lanes.blocks if self.space == "shared" else lanes.flat) * self.stride

    def flags(self) -> Array:
        """Returns `written`, for some of it to be cleared."""
        if self.written is None:
            self.written = np.ones(self.data.size, np.uint8)
        return self.written


@dataclass(eq=False)
class Region:
    """An array, with bounds of its own. `origin` is the address that the first byte of the storage would have."""

    storage: Storage
    origin: int
    address: int
    size_bytes: int
    symbol: str = ""
    is_writable: bool = True
    rank: int | None = None  # For shared memory: which block of the cluster, if the address names one.

    @property
    def extent(self) -> Extent:
        return Extent(self.storage.space, self.address, self.size_bytes, self.symbol)

    @property
    def span(self) -> slice:
        return slice(self.address - self.origin, self.address - self.origin + self.size_bytes)
