"""The threads that fill and empty pinned memory. They need no GPU."""

import time

import numpy as np

from nbgpu.cuda.parallel_copy import SMALLEST_PIECE_BYTES, ParallelCopier


def test_each_copy_is_whole_on_return_and_touches_nothing_else():
    rng, copier = np.random.default_rng(0), ParallelCopier(4)
    source = rng.integers(1, 256, 4 << 20, np.uint8)
    sizes = [1, 5, 70, SMALLEST_PIECE_BYTES, *rng.integers(1, 3 << 20, 60).tolist()]
    for number, size in enumerate(sizes):
        destination = np.zeros_like(source)
        first, start = rng.integers(1 << 20, size=2).tolist()
        if number % 2:  # It begins where a piece does.
            first = -destination.ctypes.data % SMALLEST_PIECE_BYTES
        if number % 20 == 0:  # The helpers fall asleep.
            time.sleep(0.02)
        copier.copy(destination.ctypes.data + first, source.ctypes.data + start, size, skips_caches=number % 3 > 0)
        assert np.array_equal(destination[first : first + size], source[start : start + size])
        assert np.count_nonzero(destination) == size
