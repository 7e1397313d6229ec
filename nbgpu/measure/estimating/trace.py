"""What the simulator saw some blocks do. It is all that an estimate knows of a launch, besides the machine code."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nbgpu.dtypes import Array
from nbgpu.faults import Dim
from nbgpu.ptx.syntax import Instruction

READS, WRITES, UPDATES = range(3)
LOCAL = 0  # The array that stands for local memory.

# In all of these, `warp` is the warp's place in its block plus `warps_per_block` times the block's among the traced.
# `step` is a place in that warp's path, and `ptx_line` tells the instruction.
REQUEST = np.dtype(
    [
        *((name, np.int32) for name in ("warp", "step", "ptx_line", "verb", "array", "width", "lanes")),
        *((name, np.int32) for name in ("addresses", "crowd")),  # Of an atomic: how many, and the most lanes at one.
        *((name, np.int64) for name in ("first", "count")),  # Its touches.
        ("gap", np.int64),  # How many lines its warp has fetched since its last request, in passes that were skipped.
    ]
)
SIGNAL = np.dtype([(name, np.int32) for name in ("warp", "step", "ptx_line", "address", "is_wait")])


def unique(values: Array) -> Array:
    """NumPy's own hashes them, which takes ten times as long for a million cache lines."""
    ordered = np.sort(values, axis=None)
    return ordered[np.append(True, ordered[1:] != ordered[:-1])[: len(ordered)]]


class SharedCost(NamedTuple):
    """Of an instruction's average request to shared memory."""

    passes: float
    conflicts: float
    crowd: float  # The lanes at each address.


@dataclass(frozen=True)
class WarpTrace:
    basic_blocks: list[list[Instruction]]  # Of the PTX.
    source_lines: Mapping[int, int | None]  # By line of the PTX.
    warps_per_block: int
    paths: list[Array]  # For each warp: the basic blocks that it ran, in order.
    lanes: list[Array]  # The active mask of each of those steps.
    requests: Array  # To global and local memory, in each warp's order.
    touches: Array  # A cache line's number, above a bit for each of its four sectors.
    signals: Array  # Arrivals at mbarriers and waits that succeeded, in an order that can happen.
    array_bytes: list[int]
    spans: Mapping[tuple[int, bool], int]  # The bytes across an array's reads or writes, traced or not.
    shared_costs: Mapping[int, Callable[[int], SharedCost]]  # By line of the PTX. Each takes the access's width.
    l1_passes: Mapping[int, float]  # By line of the PTX. L1 has the same banks as shared memory.
    # These three are by line of the PTX too.
    distinct_values: Mapping[int, float]  # Among the lanes of the average `match`, or read of constant memory.
    constant_spans: Mapping[int, range]  # The addresses that a read of constant memory has had.
    extra_paths: Mapping[int, float]  # How many a branch adds, on average.
    product_flops: Mapping[int, tuple[str, float]]  # The type and size of products whose opcode tells neither.
    grid: Dim
    places: Array  # For each block: its number in the grid.
    weights: Array  # How many blocks each stands for. One that ran only as another's neighbour has none.
    work_scale: float  # The whole sample's instructions, over what these blocks and weights make of them.
    warp_scales: Array  # For each warp: all its instructions, over those in its path.
    # By line of the PTX: how much more than that its own runs must be scaled. A trace that was cut short has too few of
    # a loop's passes, and so too much of what comes before and after them.
    line_scales: Mapping[int, float]

    @functools.cached_property
    def request_blocks(self) -> Array:
        return self.requests["warp"] // self.warps_per_block

    @functools.cached_property
    def request_weights(self) -> Array:
        """How many of the whole launch's requests each stands for."""
        lines, which = np.unique(self.requests["ptx_line"], return_inverse=True)
        scales = np.array([self.line_scales.get(line, 1) for line in lines.tolist()])[which]
        return self.weights[self.request_blocks] * self.work_scale * scales

    def touches_of(self, is_chosen: Array) -> tuple[Array, Array]:
        """Returns the touches of some requests, and the request of each."""
        chosen = np.flatnonzero(is_chosen)
        firsts, counts = self.requests["first"][chosen], self.requests["count"][chosen]
        places = np.repeat(firsts - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())
        return self.touches[places], np.repeat(chosen, counts)
