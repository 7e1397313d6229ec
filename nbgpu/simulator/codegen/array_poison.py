"""Poison in NumPy's arrays, for helpers."""

import functools
from collections.abc import Sequence

import numpy as np

from nbgpu.dtypes import Array
from nbgpu.simulator.state.poison import ALL_BYTES, COMPUTED


def first_of(poisons: Sequence[Array | None]) -> Array:
    """Returns each element's poison from the first source that has any."""
    result = np.zeros((), np.int64)
    for poison in reversed(poisons):
        result = result if poison is None else np.where(poison != 0, poison, result)
    return result


def whole(poisons: Sequence[Array | None]) -> Array:
    poison = first_of(poisons)
    return np.where(poison != 0, poison | ALL_BYTES | COMPUTED, 0)


def with_flags(origin: Array, flags: Array) -> Array:
    return np.where(flags != 0, origin & ~ALL_BYTES | flags, 0)


def any_of(bad: Array) -> Array:
    """Returns `bad.max(axis=-1)`, at which NumPy is slow when that axis is as short as a value's bytes."""
    return functools.reduce(np.maximum, np.moveaxis(bad, -1, 0))


def of_bytes(bad: Array) -> Array:
    """Returns the poison of values from that of their bytes, which lie along the last axis."""
    flags = sum((bad[..., byte] != 0).view(np.uint8) << byte for byte in range(min(bad.shape[-1], 8)))
    return with_flags(any_of(bad), np.asarray(flags))


def to_bytes(poison: Array, size_bytes: int) -> Array:
    """The reverse. Each value's bytes take its place along the last axis."""
    spoiled = poison | ALL_BYTES
    return np.stack([spoiled * (poison >> byte & 1) for byte in range(size_bytes)], -1).reshape(*poison.shape[:-1], -1)
