"""Arithmetic on shapes and strides. Both count elements."""

import math

Sizes = tuple[int, ...]


def c_strides(shape: Sizes) -> Sizes:
    return (1,) if len(shape) == 1 else tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def is_dense(shape: Sizes, strides: Sizes, unit: int = 1) -> bool:
    """Says whether the elements lie in C order, with no gaps. Neighbours are then one `unit` of stride apart."""
    for size, step in zip(shape[::-1], strides[::-1]):
        if size != 1 and step != unit:
            return 0 in shape
        unit *= size
    return True


def reach(shape: Sizes, strides: Sizes) -> tuple[int, int]:
    """Returns how many elements lie below the first in memory, and how many from the lowest to the highest."""
    if 0 in shape:
        return 0, 0
    below = above = 0
    for size, step in zip(shape, strides):
        if step < 0:
            below -= (size - 1) * step
        else:
            above += (size - 1) * step
    return below, below + above + 1
