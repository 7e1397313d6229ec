"""Chooses the blocks that stand for a large grid.

The first and the last blocks along each axis often do less than the rest, or more. So each corner, edge and face of
the grid is sampled on its own, and so is the inside.
"""

import itertools
import math
import random
from typing import NamedTuple

import numpy as np

from nbgpu.dtypes import Array
from nbgpu.faults import Dim, unflatten

FEWEST_INSIDE = 4


class BlockSample(NamedTuple):
    numbers: Array  # In rising order.
    weights: Array  # How many each stands for. They add up to the whole grid.


def spread_sample(grid: Dim, wanted: int) -> BlockSample:
    """Returns about `wanted` places, but at least one from each part of the grid. It is the same on every run."""
    generator, total = random.Random(0), math.prod(grid)
    parts = list(itertools.product(*map(_ends_and_middle, grid)))
    sizes = [math.prod(map(len, part)) for part in parts]
    chosen = {}
    for (xs, ys, zs), size in zip(parts, sizes):
        count = max(wanted * size // total, FEWEST_INSIDE if size == max(sizes) else 1)
        for place, weight in _picks(size, min(count, size), generator):
            x, y, z = unflatten(place, (len(xs), len(ys), len(zs)))
            chosen[xs[x] + grid[0] * (ys[y] + grid[1] * zs[z])] = weight
    numbers = sorted(chosen)
    return BlockSample(np.array(numbers), np.array([chosen[number] for number in numbers]))


def fewest_spread(grid: Dim) -> int:
    return len(spread_sample(grid, 1).numbers)


def thin_sample(grid: Dim, count: int) -> BlockSample:
    """Returns a few places with no regard for the edges, for blocks too long to run many. One alone is the middle."""
    total = math.prod(grid)
    middle = grid[0] // 2 + grid[0] * (grid[1] // 2 + grid[1] * (grid[2] // 2))
    picks = [(middle, total)] if count == 1 else sorted(_picks(total, count, random.Random(0)))
    return BlockSample(*np.array(picks).T)


def with_neighbours(sample: BlockSample, grid: Dim) -> tuple[BlockSample, Array]:
    """Adds a place near the middle and those just before it, with no weight. Returns their numbers too."""
    middle = int(thin_sample(grid, 1).numbers[0])
    strides = [stride for stride, size in zip((1, grid[0], grid[0] * grid[1]), grid) if size > 1]
    added = np.array([middle, *(middle - stride for stride in strides)])
    numbers = np.union1d(sample.numbers, added)
    weights = np.zeros(len(numbers), int)
    weights[np.searchsorted(numbers, sample.numbers)] = sample.weights
    return BlockSample(numbers, weights), added


def subsample(weights: Array, most: int) -> Array:
    """Returns the weights of a sample of the sample, with NaN for the places that it leaves out."""
    if len(weights) <= most:
        return weights.astype(float)
    marks = (np.arange(most) + np.random.default_rng(0).random(most)) * weights.sum() / most
    hits = np.bincount(np.searchsorted(np.cumsum(weights), marks), minlength=len(weights))
    return np.where(hits, hits * weights.sum() / most, np.nan)


def leading_sample(total: int, count: int) -> BlockSample:
    """Returns the first blocks, which is all that can run where each waits for those before it."""
    ends = [0, *(1 + (total - 1) * step // (count - 1) for step in range(count))]  # The very first stands for itself.
    return BlockSample(np.arange(count), np.diff(ends))


def _ends_and_middle(size: int) -> list[range]:
    return [part for part in (range(1), range(1, size - 1), range(max(size - 1, 1), size)) if part]


def _picks(size: int, count: int, generator: random.Random) -> list[tuple[int, int]]:
    """Cuts `range(size)` into slices, and returns a random place in each, with the slice's length.

    The second half mirrors the first, so that work which grows steadily across the grid comes out exactly.
    """
    if count == 1:
        return [(int(generator.random() * size), size)]
    half, pairs = size // 2, count // 2
    picks = [(half, 1)] if size % 2 else []
    for start, stop in itertools.pairwise(half * step // pairs for step in range(pairs + 1)):
        place = start + int(generator.random() * (stop - start))
        picks += [(place, stop - start), (size - 1 - place, stop - start)]
    return picks
