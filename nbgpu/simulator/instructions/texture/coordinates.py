"""From a coordinate along one axis to the texels that it picks."""

from typing import NamedTuple

import numpy as np

from nbgpu.dtypes import Array

OUTSIDE = -1  # The index of the border.
ONE = 256  # Places between texels, and weights, are whole 256ths.
FARTHEST = 2.0**30  # A float beyond this is a whole number of periods, and outside any texture.
# A normalized coordinate is first cut to so many bits after the point: one more for each length that its axis passes.
NORMALIZED_BITS, LONG_AXES = 21, (8192, 65536)


class Footprint(NamedTuple):
    """The texels that each thread's sample covers, along one axis."""

    indices: list[Array]  # Of the texel, or of the two to blend.
    fraction: Array  # How far toward the second, out of `ONE`.


def footprint(coordinates: Array, size: int, mode: str, is_normalized: bool, is_linear: bool) -> Footprint:
    if coordinates.dtype.kind == "i":  # `tex1Dfetch` heeds no mode.
        return Footprint([_addressed(coordinates.astype(np.int64), size, "border")], np.zeros_like(coordinates))
    is_normal = np.abs(coordinates) >= np.finfo(np.float32).smallest_normal  # The rest, NaN too, count as zero.
    place = np.clip(np.where(is_normal, coordinates, 0).astype(np.float64), -FARTHEST, FARTHEST)
    if is_normalized:
        steps = 1 << NORMALIZED_BITS + sum(size > length for length in LONG_AXES)
        place = np.floor(place * steps) / steps * size
    elif mode != "border":
        mode = "clamp"
    if not is_linear:
        index = np.floor(place).astype(np.int64)
        return Footprint([_addressed(index, size, mode)], np.zeros_like(index))
    lower, fraction = np.divmod(np.floor((place - 0.5) * ONE + 0.5).astype(np.int64), ONE)
    if mode == "clamp":
        fraction[(lower < 0) | (lower >= size - 1)] = 0
    return Footprint([_addressed(index, size, mode) for index in (lower, lower + 1)], fraction)


def on_cube(x: Array, y: Array, z: Array) -> tuple[Array, Array, Array]:
    """Returns the face that each direction points at, and the normalized coordinates on it."""
    axes = 2 - np.argmax(np.abs([z, y, x]), axis=0)
    major = np.choose(axes, [x, y, z])
    faces, scale = 2 * axes + (major < 0), 0.5 / np.where(major == 0, 1, np.abs(major))
    across, down = np.choose(faces, [-z, z, x, x, x, -x]), np.choose(faces, [-y, -y, z, -z, -y, -y])
    return faces, across * scale + 0.5, down * scale + 0.5


def _addressed(index: Array, size: int, mode: str) -> Array:
    if mode == "wrap":
        return index % size
    if mode == "mirror":
        return np.minimum(index % (2 * size), 2 * size - 1 - index % (2 * size))
    return np.clip(index, 0, size - 1) if mode == "clamp" else np.where((index >= 0) & (index < size), index, OUTSIDE)
