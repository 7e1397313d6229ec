"""Works out how much of the whole grid's traffic gets past L2.

L2 serves blocks that were never run, so it cannot be replayed. A block's own repeats are; what it shares with its
neighbours is measured on one block; and the rest follows from how much of each array a wave of blocks spans.
"""

import functools
import itertools
import math
from typing import NamedTuple

import numpy as np

from nbgpu.dtypes import Array
from nbgpu.measure.estimating.constants import Constants
from nbgpu.measure.estimating.placement import GridPlacement
from nbgpu.measure.estimating.replay import replay
from nbgpu.measure.estimating.trace import LOCAL, READS, WRITES, WarpTrace, unique
from nbgpu.sizes import LINE_BYTES, SECTOR_BYTES

# Masks of a line's sectors. DRAM is read by pairs.
PAIRS, SECTORS, WHOLE_LINE = (3, 12), (1, 2, 4, 8), (15,)
FEWEST_BLOCKS = 4  # Fewer tell little of where the others go.


class ArrayTraffic(NamedTuple):
    """The reads of one array, or the writes. Sizes are in bytes, and of the whole grid."""

    is_write: bool
    is_own: Array  # For each request.
    asked: float  # The sum of each block's footprint.
    unshared: float  # The same, less what each block's neighbours have just fetched.
    unshared_lines: float
    extent: float  # From its first byte to its last.
    wave_span: float  # The same, for the blocks that run at once.
    by_wave: float  # The sum of each wave's footprint, with what a block must fetch again.


def reach_dram(trace: WarpTrace, placement: GridPlacement, constants: Constants, burst: float) -> tuple[Array, Array]:
    """Returns the cycles of DRAM's time that each request takes, and the chance that it waits for DRAM."""
    requests, weights, l2_bytes = trace.requests, trace.request_weights, constants.l2_reuse_bytes
    lookups = tuple(_own_repeats(trace, l2_bytes, placement, burst, is_write) for is_write in (False, True))
    block_bytes = SECTOR_BYTES * sum(own["missed_sectors"] @ weights for own in lookups) / placement.blocks
    reach = max(placement.wave_blocks, l2_bytes / max(block_bytes, 1))
    streams = [
        _describe(trace, placement, bool(is_write), own, array, reach)
        for is_write, own in enumerate(lookups)
        for array in np.unique(requests["array"][(own["missed_sectors"] > 0) & (weights > 0)]).tolist()
    ]
    # Later waves find an array in L2 if all that the waves go back to fits there.
    revisited = sum(stream.wave_span for stream in streams if stream.asked > 1.5 * stream.extent)
    read_arrays = {requests["array"][stream.is_own][0] for stream in streams if not stream.is_write}
    moved, chances = np.zeros((2, len(requests))), np.zeros(len(requests))
    for stream in streams:
        own, found = stream.is_own, lookups[stream.is_write][stream.is_own]
        once, miss_rate = min(stream.asked, stream.extent), max(1 - l2_bytes / max(revisited, stream.wave_span), 0)
        # Neighbours that share most of their data run in step, and a whole wave waits for one fetch of it.
        is_in_step = stream.unshared < stream.asked / 2 or len(trace.places) < FEWEST_BLOCKS
        wanted = stream.by_wave if is_in_step else stream.asked
        total = min(stream.unshared, once + max(wanted - once, 0) * miss_rate)
        slowness = max(stream.unshared_lines * constants.dram_line_bytes / stream.unshared, 1)
        own_bytes = SECTOR_BYTES * found["missed_sectors"] * slowness * total / stream.asked
        moved[int(stream.is_write), own] += own_bytes
        if not stream.is_write:
            chances[own] = 1 - (1 - min(total / wanted, 1)) ** np.maximum(found["missed_lines"], found["is_in_flight"])
        elif requests["array"][own][0] not in read_arrays and total > l2_bytes:
            # A sector that is only partly written must be read before it leaves L2.
            written = (requests["lanes"] * requests["width"])[own] @ weights[own]
            moved[0, own] += own_bytes * (written < 0.9 * total)
    return _cycles(moved, weights, constants) * moved.sum(axis=0), chances


def _own_repeats(trace: WarpTrace, l2_bytes: float, placement: GridPlacement, burst: float, is_write: bool) -> Array:
    """Replays each block alone, in its share of L2. A small array is there for all, and takes none of that."""
    requests, blocks = trace.requests, trace.request_blocks
    is_chosen = (requests["array"] != LOCAL) & (requests["verb"] != (READS if is_write else WRITES))
    is_small = np.array(trace.array_bytes)[requests["array"]] < l2_bytes / 4
    in_turns = functools.partial(
        replay, flushes=True, burst=burst, warps_in_step=trace.warps_per_block, fetches_pairs=not is_write
    )
    small = in_turns(trace, is_chosen & is_small, blocks, l2_bytes)
    large = in_turns(trace, is_chosen & ~is_small, blocks, l2_bytes / placement.wave_blocks)
    return np.where(is_small, small, large)


def _cycles(moved: Array, weights: Array, constants: Constants) -> float:
    """Returns the cycles for each byte, given those that each request reads and writes."""
    total = max(float(moved.sum(axis=0) @ weights), 1)
    reads = float(moved[0] @ weights) / total
    # A cold L2 is full of lines that must be written out first. A launch's own writes take their place.
    displaced = min(constants.l2_dirty_bytes / total, 0.5) * reads**2
    mixing = 4 * reads * (1 - reads)
    return (1 + displaced) * ((1 - mixing) / constants.dram_bytes + mixing / constants.dram_copy_bytes)


def _describe(
    trace: WarpTrace, placement: GridPlacement, is_write: bool, lookups: Array, array: int, reach: float
) -> ArrayTraffic:
    is_own = (trace.requests["array"] == array) & (lookups["count"] > 0)
    weights = trace.request_weights[is_own]
    asked = SECTOR_BYTES * float(lookups["missed_sectors"][is_own] @ weights)
    touches, owners = trace.touches_of(is_own)
    lines, blocks = touches >> 4, trace.request_blocks[owners]
    starts = np.flatnonzero(np.diff(blocks, prepend=-1))
    spans = np.maximum.reduceat(lines, starts) - np.minimum.reduceat(lines, starts) + 1
    block_span = LINE_BYTES * float(np.median(spans))
    # A fast-forwarded loop widens the span as the second half of its trace did.
    steps, traced = trace.requests["step"][owners], np.ptp(lines) + 1
    growth = min(math.log2(traced / (np.ptp(lines[steps <= np.median(steps)]) + 1)), 1)
    scale = max(weights.sum() / trace.weights[trace.request_blocks[is_own]].sum(), 1)
    seen = max(LINE_BYTES * traced * scale**growth, trace.spans.get((array, is_write), 0))
    # The sample may lack the grid's first and last blocks, so a wide span stands for the whole array.
    is_whole = 2 * seen > trace.array_bytes[array] or len(trace.places) < min(FEWEST_BLOCKS, placement.blocks)
    extent, waves = trace.array_bytes[array] if is_whole else seen, placement.blocks / placement.wave_blocks
    wave_span = min(block_span + max(extent - block_span, 0) / waves, extent)
    new_bytes, new_lines = (
        _unshared(trace, touches, blocks, masks, reach) for masks in (SECTORS if is_write else PAIRS, WHOLE_LINE)
    )
    asked_lines = float(lookups["new_lines"][is_own] @ weights)
    return ArrayTraffic(
        is_write,
        is_own,
        asked,
        asked * new_bytes,
        asked_lines * new_lines,
        extent,
        wave_span,
        min(asked, max(wave_span, asked / placement.blocks) * waves),
    )


def _unshared(trace: WarpTrace, touches: Array, blocks: Array, masks: tuple[int, ...], reach: float) -> float:
    """Returns what part of the average block's footprint is new, given the block just before it along each axis.

    Only those count that are within `reach` blocks of it.
    """

    def footprint(place: int) -> Array:
        own = touches[blocks == numbers[place], None]
        return unique(((own >> 4) * len(masks) + np.arange(len(masks)))[own & masks != 0])

    sizes, strides = trace.grid, (1, trace.grid[0], trace.grid[0] * trace.grid[1])
    axes = [axis for axis in range(3) if sizes[axis] > 1 and strides[axis] <= reach]
    numbers = {place: number for number, place in enumerate(trace.places.tolist())}
    middle = sum(size // 2 * stride for size, stride in zip(sizes, strides))
    if not axes or any(middle - step not in numbers for step in (0, *(strides[axis] for axis in axes))):
        return 1.0
    own = footprint(middle)
    is_old = {axis: np.isin(own, footprint(middle - strides[axis]), assume_unique=True) for axis in axes}
    total = 0.0
    for has_one in itertools.product((False, True), repeat=len(axes)):  # The first block along an axis has none before.
        share = math.prod((sizes[axis] - 1 if has else 1) / sizes[axis] for axis, has in zip(axes, has_one))
        old = np.count_nonzero(np.any([is_old[axis] for axis in itertools.compress(axes, has_one)], axis=0))
        total += share * (1 - old / max(len(own), 1))
    return total
