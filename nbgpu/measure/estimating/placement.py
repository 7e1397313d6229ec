"""How a grid's blocks spread over the SMs."""

import math
from typing import NamedTuple

import numpy as np

from nbgpu.dtypes import Array
from nbgpu.info import Info
from nbgpu.measure.estimating.trace import WarpTrace
from nbgpu.sizes import ceil_div

GOLDEN_RATIO = (math.sqrt(5) - 1) / 2
LEAST_L1_BYTES = 28 << 10
CARVE_OUTS_KIB = (0, 8, 16, 32, 64, 100, 132, 164, 196, 228)  # The parts of L1 that can serve as shared memory.


class GridPlacement(NamedTuple):
    blocks: int
    blocks_per_sm: int  # That the busiest SM runs in all.
    resident: int  # That it holds at once.
    wave_blocks: int  # That the GPU holds at once.
    active_sms: float  # How many such SMs the whole grid is worth.
    l1_bytes: int
    order: Array  # The traced blocks that stand for some, shuffled.

    def draw(self, weights: Array, count: int) -> Array:
        """Returns traced blocks for an SM to run. Any stretch of them has each about as often as its weight says."""
        ends = np.cumsum(weights[self.order]) / weights.sum()
        return self.order[np.searchsorted(ends, (0.5 + np.arange(count) * GOLDEN_RATIO) % 1).clip(max=len(ends) - 1)]


def place(trace: WarpTrace, info: Info, most_resident: int, shared_bytes: int) -> GridPlacement:
    blocks = math.prod(trace.grid)
    blocks_per_sm = ceil_div(blocks, info.sm_count)
    needed = most_resident * (shared_bytes + info.reserved_shared_bytes)
    carved = next((kib << 10 for kib in CARVE_OUTS_KIB if kib << 10 >= needed), needed)
    return GridPlacement(
        blocks=blocks,
        blocks_per_sm=blocks_per_sm,
        resident=min(most_resident, blocks_per_sm),
        wave_blocks=min(most_resident * info.sm_count, blocks),
        active_sms=blocks / blocks_per_sm,
        l1_bytes=LEAST_L1_BYTES + max(info.shared_memory_per_multiprocessor - carved, 0),
        order=np.random.default_rng(0).permutation(np.flatnonzero(trace.weights)),
    )
